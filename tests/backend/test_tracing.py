"""TorchScript, `torch.compile` and `torch.export` under the override."""

import contextlib

import pytest
import torch

import gems_dropout
from helpers import assert_same, leaf, rng_state, served, values, with_gradient

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


class Block(torch.nn.Module):
    def __init__(self, dropout=torch.nn.Dropout):
        super().__init__()
        self.dropout = dropout(0.3)

    def forward(self, input):
        return self.dropout(input * 2)


def switched(is_on):
    return gems_dropout.use_gems(min_elements=0) if is_on else contextlib.nullcontext()


def seeded_step(module):
    torch.manual_seed(5)
    return *with_gradient(module, leaf(4, 8, 16)), rng_state()


@pytest.mark.torchscript
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_equals_eager_on_every_run(backend, how):
    module = (
        torch.jit.script(Block()) if how == "script" else torch.jit.trace(Block(), leaf(4, 8, 16), check_trace=False)
    )
    expected = seeded_step(Block())
    gems_dropout.reset_stats()
    for _ in range(5):
        assert_same(seeded_step(module), expected)
    assert served() >= 5


@pytest.mark.torchscript
def test_scripted_backward_is_differentiable(backend):
    module, input, incoming = torch.jit.script(Block()), leaf(64), leaf(64, seed=1)
    for _ in range(5):
        output = module(input)
        (grad,) = torch.autograd.grad(output, input, incoming, create_graph=True)
        torch.testing.assert_close(torch.autograd.grad(grad.sum(), incoming)[0], (output != 0) * 2 / 0.7)


@pytest.mark.torchscript
def test_scripted_eval_is_the_identity(backend):
    module, input = torch.jit.script(torch.nn.Dropout(0.3)).eval(), leaf(64)
    for _ in range(5):
        assert_same(with_gradient(module, input, torch.ones_like(input)), (input, torch.ones_like(input)))


@pytest.mark.parametrize("dropout", [torch.nn.Dropout, torch.nn.Dropout1d, torch.nn.AlphaDropout])
def test_compiling_before_during_and_after_gives_one_result(compiler, dropout):
    results = []
    for compiled_under in (False, True, False):
        torch.compiler.reset()
        module = compiler(Block(dropout), fullgraph=True)
        for run_under in (compiled_under, not compiled_under):
            with switched(run_under):
                results.append(seeded_step(module))
    for result in results:
        assert_same(result, results[0])
    assert 0.1 < (results[0][1] == 0).float().mean() < 0.6


def test_dropout_after_a_graph_break_is_served(backend, compiler):
    def function(input):
        return torch.compiler.disable(Block())(input + 1) + 1

    assert_same(seeded_step(compiler(function, backend="eager")), seeded_step(function))
    assert served("dropout") == 2


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_stocks_graph(strict):
    def operators(is_on):
        with switched(is_on):
            program = torch.export.export(Block(), (values(4, 8),), strict=strict)
            return [[str(node.target) for node in each.graph.nodes] for each in (program, program.run_decompositions())]

    assert operators(False) == operators(True) == operators(False)
    assert "aten.native_dropout.default" in operators(True)[1]
