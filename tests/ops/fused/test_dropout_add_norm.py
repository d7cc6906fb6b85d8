import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

import reference
from accuracy import assert_accurate, results_of
from contracts import assert_refused
from fusing import fused_function
from gems_dropout.functional import dropout_add_norm
from helpers import DEVICE, DTYPES, arrangements, assert_same, saved_by, shapes, values, with_gradient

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


@pytest.mark.parametrize("width", [2, 7, 768, 1001, 3072, 3073, 5120, 16384])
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


@pytest.mark.parametrize(
    "changed",
    [
        lambda: {"residual": values(3, 6, 8, dtype=torch.bfloat16)},
        lambda: {"residual": values(6, 1)},
        lambda: {"residual": values(2, 3, 1, 8)},
        lambda: {"input_bias": values(8).expand(3, 6, 8)},
        lambda: {"input_bias": values(1, 8, dtype=torch.float16)},
    ],
)
def test_operands_promote_and_broadcast_as_in_the_plain_composition(device, changed):
    tensors = operands((3, 6, 8), torch.float32, device) | {name: each.to(device) for name, each in changed().items()}
    torch.testing.assert_close(*[results_of(function, tensors) for function in pair("layer", prenorm=True)])


@both_norms
def test_no_weight(device, norm):
    fused, eager = pair(norm)
    tensors, ones = operands((6, 8), torch.float32, device, ("input", "residual")), torch.ones(8, device=device)
    ours = results_of(lambda **given: fused(weight=None, **given), tensors)
    torch.testing.assert_close(ours, results_of(lambda **given: eager(weight=ones, **given), tensors))


@pytest.mark.parametrize("needed", ALL)
def test_one_operand_alone_may_need_a_gradient(needed):
    tensors = operands((6, 8), torch.float32)
    results = [
        with_gradient(lambda x, f=f: f(**tensors | {needed: x}), tensors[needed].requires_grad_())
        for f in pair("layer")
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [(torch.bfloat16, torch.float32), (torch.float32, torch.float16), (torch.float16, torch.float64)],
    ids=str,
)
def test_out_dtype_is_rounded_once(device, dtype, out_dtype):
    def fused(input, weight, residual):
        return dropout_add_norm(input, residual, weight, p=0.3, key=9, out_dtype=out_dtype)

    tensors = operands((6, 64), dtype, device, ALL[:3]) | {"residual": values(6, 64).to(device)}
    ours, exact = results_of(fused, tensors), results_of(pair("layer")[1], tensors, torch.float64)
    torch.testing.assert_close(ours, {name: each.to(ours[name].dtype) for name, each in exact.items()})
    assert (ours[0].dtype, ours["input"].dtype) == (out_dtype, dtype)


@both_norms
@pytest.mark.parametrize("how", ["eager", "op", "second derivative"])
def test_sums_beyond_fp16_have_finite_gradients_and_save_no_more(device, norm, how):
    def fused(input, weight, residual):
        if how != "op":
            return pair(norm)[0](input, weight, residual)
        mask = torch.tensor([9], device=device), 0.3, [64, 1], 0
        settings = 1e-5, norm == "layer", torch.float16, False
        return torch.ops.gems_dropout.dropout_add_norm(input, residual, weight, None, None, *settings, *mask)[0]

    def gradients(function, dtype):
        leaves = [each.to(dtype).requires_grad_() for each in tensors.values()]
        grad = (100 * values(6, 64, seed=5)).half().to(device, dtype)
        return torch.autograd.grad(function(*leaves), leaves, grad, create_graph=how == "second derivative")

    tensors = operands((6, 64), torch.float16, device, ALL[:3])
    for name in ("input", "residual"):
        tensors[name][::2] = tensors[name][::2] * 1000 + 40000
    for ours, exact in zip(gradients(fused, torch.float16), gradients(pair(norm)[1], torch.float64), strict=True):
        assert ((ours - exact).norm(dim=-1) < 2e-3 * exact.norm(dim=-1)).all()
    saved = saved_by(lambda: fused(*[each.requires_grad_() for each in tensors.values()]))
    assert sum(each.nbytes for each in saved) == 2 * 6 * 64 + 4 * 6 * 2 + 2 * 64 + 8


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
        (lambda: {"weight": 1.0}, "^weight must be a tensor"),
        (lambda: {"input_bias": values(8).double()}, "^input_bias has dtype"),
        (lambda: {"residual": values(4, 8).to("meta")}, "^residual is on device"),
        (lambda: {"norm": "batch"}, "norm 'batch'.*layer, rms"),
        (lambda: {"out_dtype": torch.int32}, "^out_dtype"),
        (lambda: {"eps": -1.0}, "^eps"),
    ],
)
def test_a_mismatch_is_named(options, message):
    given = {"residual": None, "weight": values(8)} | options()
    assert_refused((ValueError, TypeError), message, lambda x: dropout_add_norm(x, **given), values(4, 8))


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("is_twice", [False, True], ids=["kernel", "second derivative"])
def test_fuse_can_scale_the_inputs_columns(launches, is_trained, is_twice):
    def fused(input, residual, weight, scale):
        return fused_function(plain)(input, residual, weight, scale)

    def plain(input, residual, weight, scale):
        noise = input.new_empty(6, 1, 1).bernoulli_(0.5).div_(0.5)
        return torch.nn.functional.layer_norm(input * scale * noise + residual, (24,), weight)

    def outcome(function):
        torch.manual_seed(0)
        output, leaves = function(*tensors), tensors[: 3 + is_trained]
        grads = torch.autograd.grad(output.sin().sum(), leaves, create_graph=is_twice)
        return output, torch.autograd.grad(sum(each.square().sum() for each in grads), leaves) if is_twice else grads

    shapes = (6, 5, 24), (6, 5, 24), (24,), (24,)
    tensors = [
        values(*shape, dtype=torch.float64, seed=at).requires_grad_(at < 3 + is_trained)
        for at, shape in enumerate(shapes)
    ]
    torch.testing.assert_close(outcome(fused), outcome(plain))
    assert "dropout_add_norm_backward_kernel" in launches
