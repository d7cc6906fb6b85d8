"""A fused model that was pickled with format 2 opens, and runs fused."""

import torch

from fusing import assert_close_to, patterns_run, step, stock
from golden.format_2 import write
from helpers import DEVICE


def test_a_pickled_fused_model_has_its_weights_and_runs_fused():
    fused, results = (torch.load(write.FOLDER / name, weights_only=False) for name in ("fused.pt", "results.pt"))
    torch.testing.assert_close(
        fused.eval()(results["input"]), results["outputs"]["fused, in eval"], rtol=1e-5, atol=1e-5
    )
    fused, twin = torch.load(write.FOLDER / "fused.pt", weights_only=False).to(DEVICE), write.unfused_model().to(DEVICE)
    twin.load_state_dict(fused.state_dict())
    assert_close_to(*[step(each, results["input"].to(DEVICE), backend=stock) for each in (fused, twin)])
    patterns = {"dropout, residual, norm", "activation, dropout", "dropout, residual", "dropout, linear"}
    assert patterns_run(fused) == patterns
