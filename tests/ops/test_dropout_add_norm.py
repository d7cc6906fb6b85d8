import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

import reference
from accuracy import assert_accurate, results_of
from contracts import assert_refused
from gems_dropout.functional import dropout_add_norm
from helpers import DEVICE, DTYPES, arrangements, assert_same, shapes, values, with_gradient

pytestmark = pytest.mark.dropout_add_norm

ALL = ("input", "weight", "residual", "bias", "input_bias")
both_norms = pytest.mark.parametrize("norm", ["layer", "rms"])


def pair(norm, p=0.3, training=True, prenorm=False):
    def fused(input, weight, residual=None, bias=None, input_bias=None):
        options = {"input_bias": input_bias, "norm": norm, "prenorm": prenorm, "key": 9}
        return dropout_add_norm(input, residual, weight, bias, p, training, **options)

    def eager(input, weight, residual=None, bias=None, input_bias=None):
        total = input if input_bias is None else input + input_bias
        total = reference.portable_dropout(total, p, 9) if training else total.clone()
        total = total if residual is None else total + residual
        if norm == "layer":
            output = F.layer_norm(total, weight.shape, weight, bias)
        else:
            output = F.rms_norm(total, weight.shape, weight, 1e-5) + (0 if bias is None else bias)
        return (output, total) if prenorm else output

    return fused, eager


def operands(shape, dtype, device=DEVICE, names=ALL):
    return {
        name: values(*(shape if name in ("input", "residual") else shape[-1:]), dtype=dtype, seed=at).to(device)
        for at, name in enumerate(names)
    }


@both_norms
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mean", [0, 100])
def test_error_is_at_most_twice_eagers(device, norm, dtype, mean):
    tensors = operands((3, 21, 136), dtype, device)
    tensors["residual"] += mean
    assert_accurate(*pair(norm, prenorm=True), tensors)


@both_norms
@pytest.mark.parametrize("extra", [(), ("residual",), ("bias",), ("input_bias",)], ids="-".join)
@pytest.mark.parametrize(("p", "training"), [(0.3, True), (0.0, True), (0.3, False)])
def test_each_part_is_optional_and_applies_without_dropout(norm, extra, p, training):
    assert_accurate(*pair(norm, p, training), operands((40, 72), torch.float64, names=ALL[:2] + extra))


@pytest.mark.parametrize("width", [2, 7, 768, 1001, 5120, 16384])
def test_any_width(device, width):
    assert_accurate(*pair("layer"), operands((11, width), torch.float64 if width < 5000 else torch.bfloat16, device))


@both_norms
@pytest.mark.parametrize("shape", [(3, 16390), (20000, 16), (128,)], ids=str)
def test_the_widest_the_tallest_and_a_single_row(norm, shape):
    assert_accurate(*pair(norm), operands(shape, torch.float64))


@hypothesis.settings(max_examples=10)
@hypothesis.given(shapes(1).filter(lambda shape: shape[-1] > 2), st.data())
def test_strided_inputs_and_gradients(shape, data):
    input, residual, grad = (
        data.draw(arrangements(len(shape))).tensor(shape, torch.float64, seed) for seed in range(3)
    )
    weight = values(2 * shape[-1], dtype=torch.float64)[::2]
    input.requires_grad_()
    torch.testing.assert_close(
        *[with_gradient(lambda x, f=f: f(x, weight, residual), input, grad) for f in pair("layer")]
    )


@pytest.mark.parametrize("shape", [(0, 8), (4, 0)], ids=str)
def test_empty_inputs(shape):
    results = results_of(pair("layer")[0], operands(shape, torch.float32))
    assert results[0].shape == results["input"].shape == shape and not results["weight"].any()


def test_residual_in_fp32_and_fp32_parameters(device):
    input, residual = (values(6, 64, dtype=torch.bfloat16, seed=seed).to(device).requires_grad_() for seed in (0, 1))
    weight = values(64).to(device).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        output, total = dropout_add_norm(input, residual, weight, prenorm=True, residual_in_fp32=True, key=9)
        _, carried = dropout_add_norm(output, total, weight, prenorm=True)
    assert_same(total, reference.portable_dropout(input.float(), 0.5, 9) + residual)
    torch.testing.assert_close(output, F.layer_norm(total, (64,), weight).bfloat16())
    gradients = torch.autograd.grad(carried.square().sum(), (input, residual, weight))
    assert [each.dtype for each in (carried, *gradients)] == [torch.float32, *[torch.bfloat16] * 2, torch.float32]


def test_parameter_gradients_repeat_bit_for_bit():
    assert_same(*[list(results_of(pair("layer")[0], operands((3000, 64), torch.float32)).values()) for _ in range(2)])


def test_without_a_gradient_the_output_is_the_same():
    tensors = operands((40, 72), torch.float32)
    torch.testing.assert_close(pair("layer")[0](**tensors), results_of(pair("layer")[0], tensors)[0])


@both_norms
def test_double_backward_reaches_every_operand(norm):
    tensors = [each.requires_grad_() for each in operands((3, 5), torch.float64).values()]
    assert torch.autograd.gradgradcheck(pair(norm, prenorm=True)[0], tensors, fast_mode=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"weight": values(7)}, "^weight must have the shape"),
        (lambda: {"weight": None}, "^weight must be a tensor"),
        (lambda: {"input_bias": values(8).half()}, "^input_bias has dtype"),
        (lambda: {"residual": values(4, 8).to("meta")}, "^residual is on device"),
        (lambda: {"norm": "batch"}, "norm 'batch'.*layer, rms"),
        (lambda: {"eps": -1.0}, "^eps"),
    ],
)
def test_a_mismatch_is_named(options, message):
    given = {"residual": None, "weight": values(8)} | options()
    assert_refused((ValueError, TypeError), message, lambda x: dropout_add_norm(x, **given), values(4, 8))
