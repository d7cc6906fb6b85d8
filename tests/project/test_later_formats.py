"""What users stored with the later formats opens, and gives what it gave. Fused models are in `tests/fusion/`."""

import pytest
import torch

from golden.format_2 import write as format_2
from golden.format_3 import write as format_3
from golden.format_4 import write as format_4

WRITERS = {2: format_2, 3: format_3, 4: format_4}


def stored(format, name):
    return torch.load(WRITERS[format].FOLDER / name, weights_only=False)


def assert_gives_the_stored_output(format, name, module, *more):
    results = stored(format, "results.pt")
    torch.manual_seed(1)
    output = module(results["input"], *more)
    torch.testing.assert_close(output, results["outputs"][name], rtol=1e-5, atol=1e-5)
    return output


@pytest.mark.parametrize(
    ("format", "name"), [(format, name) for format in (2, 3) for name in WRITERS[format].modules()]
)
def test_a_pickled_module(format, name, no_kernels):
    module, made_now = stored(format, "modules.pt")[name], WRITERS[format].modules()[name]
    assert_gives_the_stored_output(format, name, module)
    assert repr(module) == repr(made_now) and module.state_dict().keys() == made_now.state_dict().keys()
    assert [each.training for each in module.modules()] == [each.training for each in made_now.modules()]


@pytest.mark.parametrize(
    ("format", "op"), [(2, "dropout_linear"), (3, "softmax_dropout_matmul"), (4, "dropout_attention")]
)
def test_an_exported_op_runs_in_both_directions(format, op):
    program, results = torch.export.load(WRITERS[format].FOLDER / "exported.pt2"), stored(format, "results.pt")
    assert [str(node.target) for node in program.graph.nodes].count(f"gems_dropout.{op}.default") == 2
    module = program.module()
    output = assert_gives_the_stored_output(format, "exported", module, results["key"])
    gradients = torch.autograd.grad(output.square().sum(), list(module.parameters()))
    torch.testing.assert_close(gradients, results["gradients"], rtol=1e-4, atol=1e-4)
