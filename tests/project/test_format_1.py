"""What users stored with the first format opens, and gives what it gave."""

import pytest
import torch

from golden.format_1 import write
from helpers import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Dropout2d reads")


def stored(name, **options):
    return torch.load(write.FOLDER / name, **options)


def assert_gives_the_stored_output(name, module, *more):
    results = stored("results.pt")
    torch.manual_seed(1)
    output = module(results["input"], *more)
    torch.testing.assert_close(output, results["outputs"][name], rtol=1e-5, atol=1e-5)
    return output


def test_pickled_modules():
    modules = stored("modules.pt", weights_only=False)
    assert modules.keys() == write.modules().keys()
    for name, module in modules.items():
        assert_gives_the_stored_output(name, module)


def test_state_dicts():
    for name, module in write.modules().items():
        module.load_state_dict(stored("state_dicts.pt")[name])
        assert_gives_the_stored_output(name, module)


def test_an_exported_program_runs_our_ops_in_both_directions():
    program = torch.export.load(write.FOLDER / "exported.pt2")
    ops = ("dropout", "dropout_add_norm", "fused_dropout", "keep_mask", "key_from_int")
    assert {f"gems_dropout.{op}.default" for op in ops} <= {str(node.target) for node in program.graph.nodes}
    module = program.module()
    output, _ = assert_gives_the_stored_output("exported", module, stored("results.pt")["key"])
    assert all(grad.any() for grad in torch.autograd.grad(output.square().sum(), list(module.parameters())))


def test_masks_for_given_and_drawn_keys(device):
    expected, found = stored(f"masks_{device.type}.pt"), write.masks(device)
    assert found.keys() == expected.keys() and all(0.5 < mask.float().mean() < 0.9 for mask in expected.values())
    assert_same(list(found.values()), list(expected.values()))
