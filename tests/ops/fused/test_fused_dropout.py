import math

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F
import transformers.activations

import reference
from accuracy import assert_accurate, results_of
from contracts import assert_refused
from fusing import assert_faithful, patterns_run, seeded
from gems_dropout.functional import fused_dropout
from gems_dropout.ops.fused.fused_dropout.activations import ACTIVATION_ALIASES
from helpers import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    arrangements,
    assert_same,
    leaf,
    probabilities,
    saved_by,
    shapes,
    values,
    with_gradient,
)

pytestmark = pytest.mark.fused_dropout

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "squared_relu": lambda x: F.relu(x) ** 2,
    "star_relu": lambda x: 0.8944 * F.relu(x) ** 2 - 0.4472,
    "smelu": lambda x: torch.where(x >= 2, x, (x.clamp(min=-2) + 2) ** 2 / 8),
}


def pair(activation, p=0.3, training=True):
    def eager(input, bias=None, residual=None):
        hidden = ACTIVATIONS[activation](input if bias is None else input + bias)
        hidden = reference.portable_dropout(hidden, p, 9) if training else hidden
        return hidden if residual is None else hidden + residual

    return lambda input, **rest: fused_dropout(input, p, training, activation=activation, key=9, **rest), eager


def operands(shape, dtype, device=DEVICE, names=("input", "bias", "residual")):
    sizes = {"input": shape, "bias": shape[-1:], "residual": shape}
    return {name: values(*sizes[name], dtype=dtype, seed=at).to(device) for at, name in enumerate(names)}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_error_is_at_most_twice_eagers(device, activation, dtype):
    assert_accurate(*pair(activation), operands((3, 21, 136), dtype, device))


@pytest.mark.parametrize("names", [("input",), ("input", "bias"), ("input", "residual")], ids="-".join)
@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize(("p", "training"), [(0.3, True), (0.0, True), (1.0, True), (0.3, False)])
def test_each_part_is_optional_and_applies_without_dropout(activation, names, p, training):
    assert_accurate(*pair(activation, p, training), operands((40, 72), torch.bfloat16, names=names))


@pytest.mark.parametrize("shape", [(70, 1), (33, 7), (9, 1001), (3, 16390), (3000, 64), (128,)], ids=str)
def test_any_width(device, shape):
    assert_accurate(*pair("silu"), operands(shape, torch.float64, device))


@hypothesis.given(shapes(1), probabilities, st.data())
def test_strided_inputs_give_the_plain_composition_exactly(shape, p, data):
    input, residual, grad = (
        data.draw(arrangements(len(shape))).tensor(shape, torch.float32, seed) for seed in range(3)
    )
    bias = values(2 * shape[-1])[::2]
    fused, eager = pair(None, p)
    input.requires_grad_()
    assert_same(
        *[with_gradient(lambda x, f=f: f(x, bias=bias, residual=residual), input, grad) for f in (fused, eager)]
    )


@pytest.mark.parametrize("shape", [(0, 8), (4, 0)], ids=str)
def test_empty_inputs(shape):
    assert_same(*[list(results_of(f, operands(shape, torch.float32)).values()) for f in pair("gelu")])


def test_the_bias_gradient_is_summed_in_fp32_and_repeats(device):
    tensors = operands((3000, 16), torch.bfloat16, device) | {"bias": values(16).to(device)}
    first, again = (results_of(pair(None)[0], tensors)["bias"] for _ in range(2))
    assert_same(first, again)
    torch.testing.assert_close(
        first, results_of(pair(None)[1], tensors, torch.float64)["bias"].float(), atol=1e-3, rtol=0
    )


def test_fp32_parameters_under_autocast():
    bias, residual = leaf(8), leaf(6, 8)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        hidden = fused_dropout(leaf(6, 8) @ leaf(8, 8), bias=bias, activation="gelu")
        output = fused_dropout(hidden, residual=residual)
    output.sum().backward()
    assert (hidden.dtype, output.dtype, bias.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)


@pytest.mark.parametrize(
    "changed",
    [
        lambda: {"residual": values(3, 6, 8, dtype=torch.bfloat16)},
        lambda: {"residual": values(3, 6, 8, dtype=torch.float64)},
        lambda: {"residual": values(6, 1)},
        lambda: {"residual": values(2, 3, 1, 8)},
        lambda: {"bias": values(8, dtype=torch.float16)},
        lambda: {"bias": values(8).expand(3, 6, 8)},
        lambda: {"bias": values(1, 1, 8), "residual": values(8)},
        lambda: {"bias": values(3, 1, 1)},
    ],
)
def test_operands_promote_and_broadcast_as_in_the_plain_composition(device, changed):
    tensors = operands((3, 6, 8), torch.float32, device) | {name: each.to(device) for name, each in changed().items()}
    ours, plain = (results_of(function, tensors) for function in pair("silu"))
    torch.testing.assert_close(ours[0], plain[0], rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(ours, plain, **({"rtol": 1e-5, "atol": 1e-5} if ours[0].dtype == torch.float64 else {}))


@pytest.mark.parametrize("name", ACTIVATION_ALIASES)
def test_transformers_names_mean_what_they_mean_there(name):
    input = 3 * values(6, 8)
    torch.testing.assert_close(fused_dropout(input, 0.0, activation=name), transformers.activations.ACT2FN[name](input))


@pytest.mark.parametrize("needed", ["input", "bias", "residual"])
def test_one_operand_alone_may_need_a_gradient(needed):
    tensors = operands((6, 8), torch.float32)
    results = [
        with_gradient(lambda x, f=f: f(**tensors | {needed: x}), tensors[needed].requires_grad_()) for f in pair("gelu")
    ]
    torch.testing.assert_close(*results)


def test_with_no_activation_only_the_key_is_saved():
    saved = saved_by(lambda: fused_dropout(leaf(6, 8), bias=leaf(8), residual=leaf(6, 8)))
    assert [each.dtype for each in saved] == [torch.int64]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_extreme_values_behave_as_in_eager(activation):
    input = torch.tensor([math.nan, -1e4, -200, -30, 0, 30, 200, 1e4], device=DEVICE).bfloat16()
    ours, exact = (results_of(f, {"input": input, "bias": torch.zeros_like(input)}) for f in pair(activation, 0.0))
    torch.testing.assert_close(ours[0], exact[0], equal_nan=True)
    torch.testing.assert_close(ours["input"][1:], exact["input"][1:])


@pytest.mark.parametrize("activation", [None, "gelu", "smelu"])
def test_double_backward_reaches_every_operand(activation):
    tensors = [each.requires_grad_() for each in operands((3, 5), torch.float64).values()]
    function = pair(activation)[0]
    assert torch.autograd.gradgradcheck(lambda x, b, r: function(x, bias=b, residual=r), tensors, fast_mode=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"bias": values(7)}, "^bias must have the shape"),
        (lambda: {"bias": values(8).double()}, "^bias has dtype"),
        (lambda: {"bias": values(8).to("meta")}, "^bias is on device"),
        (lambda: {"residual": values(3, 8)}, "^residual must have the shape"),
        (lambda: {"activation": "mish"}, "activation 'mish'.*silu"),
    ],
)
def test_a_mismatch_is_named(options, message):
    assert_refused((ValueError, TypeError), message, lambda x: fused_dropout(x, **options()), values(4, 8))


@pytest.mark.parametrize(("bias", "residual"), [((7,), (4, 8)), ((8,), (3, 8))])
def test_the_raw_op_never_reads_out_of_bounds(bias, residual):
    with pytest.raises(RuntimeError, match="a fused kernel"):
        torch.ops.gems_dropout.fused_dropout(values(4, 8), values(*bias), values(*residual), "", None, 0.0, [8, 1], 0)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("activation", [torch.nn.ReLU, torch.nn.GELU])
def test_on_stocks_mask_the_results_lie_as_stocks(layout, activation):
    model = seeded(lambda: torch.nn.Sequential(activation(), torch.nn.Dropout(0.3), torch.nn.Linear(6, 200)))
    assert patterns_run(assert_faithful(model, LAYOUTS[layout](values(2, 3, 4, 6)))) == {"activation, dropout"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bias": 1.0}, TypeError, "bias must be a tensor"),
        ({"residual": torch.ones(8, dtype=torch.int32)}, TypeError, "residual must be a floating-point"),
        ({"input": torch.ones((), device=DEVICE), "activation": "relu"}, ValueError, "at least 1 dimensions"),
    ],
)
def test_an_operand_that_is_no_rows_of_floats_is_refused(options, error, message):
    assert_refused(error, message, lambda input: fused_dropout(**{"input": input} | options), values(4, 8))


def test_a_dtensor_goes_only_with_another():
    class Distributed(torch.Tensor):
        placements, device_mesh = (), None

    plain, distributed = values(4, 8), values(4, 8).as_subclass(Distributed)
    for input, residual, message in [(plain, distributed, "input must be one"), (distributed, plain, "one too")]:
        with pytest.raises(ValueError, match=message):
            fused_dropout(input, residual=residual)
