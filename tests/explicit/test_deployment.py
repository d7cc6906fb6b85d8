"""In eval, a model with our modules leaves Python without this package."""

import copy
import io

import onnx.reference
import pytest
import torch

from gems_dropout import nn
from helpers import assert_same

pytestmark = [
    pytest.mark.once,
    pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::DeprecationWarning", "ignore::FutureWarning"),
]


class Network(torch.nn.Module):
    def __init__(self, activation="gelu_new"):
        super().__init__()
        unfused = [torch.nn.Dropout(0.2, True), torch.nn.Dropout1d(), torch.nn.AlphaDropout(), nn.DropPath(0.1)]
        self.stem = nn.convert(torch.nn.Sequential(torch.nn.Linear(8, 8), *unfused))
        self.activate = nn.FusedDropoutBias(0.1, 8, activation, generator=torch.Generator())
        self.add = nn.FusedDropoutBias(0.1)
        self.before = nn.DropoutAddNorm(8, 0.1, norm="rms", prenorm=True, residual_in_fp32=True)
        self.after = nn.DropoutAddNorm(8, 0.1, out_dtype=torch.float32)
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter)

    def forward(self, input):
        hidden = self.add(self.activate(self.stem(input)), input)
        hidden, total = self.before(hidden, input)
        return self.after(hidden, total, input_bias=input[0, 0])


def through_onnx(model, input, *, dynamo):
    if dynamo:
        graph = torch.onnx.export(model, (input,), dynamo=True, verbose=False).model_proto
    else:
        torch.onnx.export(model, (input,), file := io.BytesIO(), dynamo=False)
        graph = onnx.load_from_string(file.getvalue())
    evaluator = onnx.reference.ReferenceEvaluator(graph)
    operators = str({node.domain for node in graph.graph.node})
    return lambda x: torch.from_numpy(evaluator.run(None, {graph.graph.input[0].name: x.numpy()})[0]), operators


def with_operators(module):
    text = str([str(node.target) for node in module.graph.nodes if node.op != "get_attr"] + [module.code])
    return module, text


def with_kinds(module):
    torch.jit.save(module, io.BytesIO())  # This refuses calls into Python.
    return module, str([node.kind() for node in module.inlined_graph.nodes()])


WAYS = {
    "fx": lambda model, input: with_operators(torch.fx.symbolic_trace(model)),
    "script": lambda model, input: with_kinds(torch.jit.script(model)),
    "trace": lambda model, input: with_kinds(torch.jit.trace(model, input)),
    "onnx": lambda model, input: through_onnx(model, input, dynamo=True),
    "onnx by tracing": lambda model, input: through_onnx(model, input, dynamo=False),
}


def marked(ways):
    return [pytest.param(way, marks=[pytest.mark.torchscript] * (way in ("script", "trace"))) for way in ways]


def attributes_of(model):
    """TorchScript leaves `__overloads__` on any module."""
    return [set(vars(each)) - {"__overloads__"} for each in model.modules()]


@pytest.mark.parametrize("way", marked(WAYS))
def test_eval_gives_standard_ops_and_leaves_the_model_unchanged(way):
    model, input = Network().eval(), torch.randn(3, 5, 8)
    before = copy.deepcopy(model), attributes_of(model)
    deployed, operators = WAYS[way](model, torch.randn(3, 5, 8))
    torch.testing.assert_close(deployed(input), before[0](input))
    assert "gems_dropout" not in operators
    assert attributes_of(model) == before[1]
    assert_same(model(input), before[0](input))


@pytest.mark.parametrize("way", marked(["fx", "script", "trace", "onnx"]))
@pytest.mark.parametrize("part", ["stem", "activate", "after"])
@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
def test_training_is_refused_in_plain_words(way, part):
    model, input = Network().eval(), torch.randn(3, 5, 8)
    getattr(model, part).train()
    with pytest.raises(Exception, match="Call eval"):
        WAYS[way](model, input)[0](input)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "gelu", "silu", "squared_relu", "star_relu", "smelu"])
@pytest.mark.torchscript
def test_every_activation_is_scripted(activation):
    module, input = nn.FusedDropoutBias(0.1, None, activation).eval(), 3 * torch.randn(5, 8)
    torch.testing.assert_close(torch.jit.script(module)(input), module(input))
