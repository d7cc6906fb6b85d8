"""A fused model that was pickled with an earlier format opens, and runs fused. Format 2 named classes of ours."""

import dataclasses
import pickle

import pytest
import torch

import gems_dropout
from fusing import assert_close_to, patterns_run, step, stock
from gems_dropout.fusion.installing import asked_settings
from golden.format_2 import write as format_2
from golden.format_3 import write as format_3
from golden.format_3 import write_fused
from golden.format_4 import write as format_4
from helpers import DEVICE, values


@pytest.mark.parametrize("folder", [format_2.FOLDER, format_3.FOLDER], ids=lambda folder: folder.name)
def test_a_pickled_fused_model_has_its_weights_and_runs_fused(folder):
    fused, results = (torch.load(folder / name, weights_only=False) for name in ("fused.pt", "results.pt"))
    torch.testing.assert_close(
        fused.eval()(results["input"]), results["outputs"]["fused, in eval"], rtol=1e-5, atol=1e-5
    )
    fused, unfused = torch.load(folder / "fused.pt", weights_only=False).to(DEVICE), format_2.unfused_model().to(DEVICE)
    unfused.load_state_dict(fused.state_dict())
    assert_close_to(*[step(each, results["input"].to(DEVICE), backend=stock) for each in (fused, unfused)])
    patterns = {"dropout, residual, norm", "activation, dropout", "dropout, residual", "dropout, linear"}
    assert patterns_run(fused) >= patterns - {"dropout, residual"}  # A norm may now join that.


def test_format_3_keeps_the_settings_and_names_nothing_of_ours_that_is_unsafe():
    file = format_3.FOLDER / "fused.pt"
    settings = dataclasses.asdict(asked_settings(torch.load(file, weights_only=False)))
    assert settings == format_3.SETTINGS | {"inductor": False}
    assert b"gems_dropout.fusion.marks\nrestore_mark" in file.read_bytes()
    assert all(name.startswith("torch.") for name in torch.serialization.get_unsafe_globals_in_checkpoint(file))


@pytest.mark.usefixtures("compiler")
def test_format_4_is_still_compiled_by_inductor():
    fused, results = (torch.load(format_4.FOLDER / name, weights_only=False) for name in ("fused.pt", "results.pt"))
    assert dataclasses.asdict(asked_settings(fused)).items() >= format_4.SETTINGS.items()
    torch.testing.assert_close(
        fused.eval()(results["input"]), results["outputs"]["fused, in eval"], rtol=1e-5, atol=1e-5
    )
    (unfused := format_2.unfused_model()).load_state_dict(fused.state_dict())
    steps = [step(each.to(DEVICE).train(), results["input"].to(DEVICE), backend=stock) for each in (fused, unfused)]
    assert_close_to(*steps)
    assert "inductor" in patterns_run(fused)


def assert_whole(fused, unfused, name):
    """It gives what it gave, and trains as the unfused model does."""
    results = torch.load(format_3.FOLDER / "fused_results.pt")
    torch.testing.assert_close(fused.eval()(results["input"]), results["outputs"][name], rtol=1e-5, atol=1e-5)
    unfused.load_state_dict(fused.state_dict())
    steps = [step(each.to(DEVICE).train(), results["input"].to(DEVICE), backend=stock) for each in (fused, unfused)]
    assert_close_to(*steps)


@pytest.mark.parametrize("name", write_fused.MODELS)
def test_each_setting_of_format_3_fuses_what_it_fused(name):
    fused = torch.load(format_3.FOLDER / f"fused_{name}.pt", weights_only=False)
    make, settings = write_fused.MODELS[name]
    assert_whole(fused, make(), name)
    fused_now = gems_dropout.fuse(make().to(DEVICE), **settings)
    step(fused_now, values(*format_2.SHAPE), backend=stock)
    ran = [{site.name for site in gems_dropout.fusion_report(each) if site.fused_calls} for each in (fused, fused_now)]
    assert ran[0] >= ran[1] != set()
    kept = {dataclasses.astuple(found) for each in fused.modules() if (found := asked_settings(each))}
    assert kept == {(name == "even_at_zero", name == "skip_dropped", False)}


@pytest.mark.skipif(not write_fused.BY_VALUE.exists(), reason="another Python wrote the pickle's bytecode")
def test_a_scripts_own_fused_class_that_was_stored_by_value():
    fused = pickle.loads(write_fused.BY_VALUE.read_bytes())
    assert type(fused) is not write_fused.Block
    assert_whole(fused, write_fused.Block(), "own class")
    assert patterns_run(fused) == {"dropout, residual, norm"}
