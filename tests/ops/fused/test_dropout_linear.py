import math

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

import reference
from accuracy import assert_accurate, results_of
from contracts import assert_refused
from gems_dropout.functional import dropout_linear
from gems_dropout.runtime.targets import target
from helpers import DEVICE, DTYPES, arrangements, assert_same, leaf, saved_by, shapes, values, with_gradient

pytestmark = pytest.mark.dropout_linear

KERNELS = {"dropout_linear_kernel", "dropout_linear_backward_kernel"}


def pair(p=0.3, training=True):
    def eager(input, weight, bias=None):
        hidden = reference.portable_dropout(input, p, 9) if training else input
        return F.linear(hidden, weight.to(input.dtype), None if bias is None else bias.to(input.dtype))

    return lambda input, weight, bias=None: dropout_linear(input, weight, bias, p, training, key=9), eager


def operands(shape, rank, dtype, device=DEVICE, parameter_dtype=None):
    sizes = {"weight": (rank, shape[-1]), "bias": (rank,)}
    parameters = {name: values(*size, dtype=parameter_dtype or dtype, seed=len(size)) for name, size in sizes.items()}
    return {name: each.to(device) for name, each in ({"input": values(*shape, dtype=dtype)} | parameters).items()}


@pytest.mark.once
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rank", [16, 40, 128])
def test_error_is_at_most_twice_eagers(device, rank, dtype):
    assert_accurate(*pair(), operands((3, 70, 328), rank, dtype, device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_fp32_parameters_go_with_a_16_bit_input(device, dtype):
    assert_accurate(*pair(), operands((150, 264), 24, dtype, device, parameter_dtype=torch.float32))


@pytest.mark.parametrize(
    ("shape", "rank"), [((70, 1), 1), ((33, 7), 3), ((9, 1001), 17), ((3000, 64), 8), ((128,), 127)], ids=str
)
def test_any_row_count_width_and_rank(device, shape, rank):
    assert_accurate(*pair(), operands(shape, rank, torch.float64, device))


@hypothesis.given(shapes(1), st.sampled_from([1, 5, 16]), st.data())
def test_strided_operands_give_the_plain_composition_exactly(shape, rank, data):
    def integers(shape, seed):
        tensor = data.draw(arrangements(len(shape))).tensor(shape, torch.float32, seed)
        tensor.as_strided((tensor.untyped_storage().nbytes() // 4,), (1,), 0).mul_(2).round_()  # Sums are then exact.
        return tensor

    tensors = [integers(size, at).requires_grad_() for at, size in enumerate([shape, (rank, shape[-1]), (rank,)])]
    grad = integers((*shape[:-1], rank), 3)
    outputs = [function(*tensors) for function in pair(0.5)]
    for ours, plain in zip(*[(each, *torch.autograd.grad(each, tensors, grad)) for each in outputs], strict=True):
        assert torch.equal(ours, plain)


@pytest.mark.parametrize("needed", ["input", "weight", "bias"])
def test_the_other_operands_may_be_frozen(launches, needed):
    tensors = operands((20, 24), 5, torch.float32)
    results = [
        with_gradient(lambda x, f=f: f(**tensors | {needed: x}), tensors[needed].requires_grad_()) for f in pair()
    ]
    torch.testing.assert_close(*results)
    assert set(launches) >= KERNELS


@pytest.mark.parametrize(("p", "training", "rank"), [(0.0, True, 4), (0.3, False, 4), (0.3, True, 129)])
def test_no_dropout_and_wide_outputs_take_the_composition(launches, p, training, rank):
    tensors = operands((20, 24), rank, torch.float32)
    assert_same(*[list(results_of(function, tensors).values()) for function in pair(p, training)])
    assert not KERNELS & set(launches)


def test_at_p_1_the_bias_is_left():
    tensors = operands((20, 24), 5, torch.float32)
    torch.testing.assert_close(*[results_of(function, tensors) for function in pair(1.0)])


@pytest.mark.parametrize(("shape", "rank"), [((0, 8), 4), ((4, 0), 4), ((4, 8), 0)], ids=str)
def test_empty_operands(shape, rank):
    assert_same(*[list(results_of(function, operands(shape, rank, torch.float32)).values()) for function in pair()])


def test_no_dropped_copy_is_saved_and_a_frozen_weight_needs_no_input():
    input, weight = leaf(6, 8), leaf(3, 8)
    saved = saved_by(lambda: dropout_linear(input, weight))
    assert [each.data_ptr() for each in saved if each.numel() > 1] == [input.data_ptr(), weight.data_ptr()]
    assert [each.shape for each in saved_by(lambda: dropout_linear(input, weight.detach()))] == [(3, 8), (1,)]


def test_the_gradients_repeat_bit_for_bit(launches):
    tensors = operands((3000, 72), 16, torch.bfloat16, parameter_dtype=torch.float32)
    assert_same(*[list(results_of(pair()[0], tensors).values()) for _ in range(2)])
    assert set(launches) >= KERNELS


def test_autocast_chooses_the_dtype(device):
    def cast(function):
        return torch.autocast(device.type, torch.bfloat16)(function)

    assert_accurate(*map(cast, pair()), operands((70, 136), 16, torch.float32, device))


def test_a_dropped_infinity_gives_nan(device):
    input = torch.full((64, 1), math.inf, device=device)
    ours, plain = (function(input, torch.ones(1, 1, device=device)) for function in pair())
    assert_same(ours, plain)
    assert ours.isnan().any() and ours.isinf().any()


@pytest.mark.parametrize(
    ("precision", "has_tf32", "least", "most"),
    [("highest", True, 0, 1e-6), ("high", True, 1e-4, 4e-4), ("high", False, 0, 1e-6)],
)
def test_fp32_follows_the_tf32_setting_where_the_chip_has_tf32(monkeypatch, precision, has_tf32, least, most):
    chip = target.chip(DEVICE)._replace(has_tf32=has_tf32)
    monkeypatch.setattr(target, "chip", lambda device: chip)
    tensors = operands((64, 256), 16, torch.float32)
    exact = results_of(pair()[1], tensors, torch.float64)
    results_of(pair()[0], tensors)  # A plan from before the change must not be replayed.
    torch.set_float32_matmul_precision(precision)
    try:
        ours = results_of(pair()[0], tensors)
    finally:
        torch.set_float32_matmul_precision("highest")
    for name in (0, "input", "weight"):
        assert least < (ours[name] - exact[name]).norm() / exact[name].norm() < most


def test_double_backward_reaches_every_operand():
    tensors = [each.requires_grad_() for each in operands((3, 5), 2, torch.float64).values()]
    assert torch.autograd.gradgradcheck(pair()[0], tensors, fast_mode=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"weight": values(3, 7)}, r"^weight must have the shape \(outputs, 8\)"),
        (lambda: {"weight": values(8)}, "^weight must have the shape"),
        (lambda: {"weight": None}, "^weight must be a tensor"),
        (lambda: {"weight": values(3, 8).double()}, "^weight has dtype"),
        (lambda: {"weight": values(3, 8).to("meta")}, "^weight is on device"),
        (lambda: {"weight": values(3, 8), "bias": values(8)}, "^bias must have the shape"),
        (lambda: {"weight": values(3, 8), "p": 2}, "^p has to be between"),
    ],
)
def test_a_mismatch_is_named(options, message):
    assert_refused((ValueError, TypeError), message, lambda x: dropout_linear(x, **options()), values(4, 8))


def test_the_raw_op_leaves_a_rank_above_the_kernels_to_its_formula(launches):
    input, weight, mask = values(4, 8), values(129, 8), (torch.tensor([1], device=DEVICE), 0.5, [8, 1], 0)
    output = torch.ops.gems_dropout.dropout_linear(input, weight, None, torch.float32, *mask)
    torch.testing.assert_close(output, reference.portable_dropout(input, 0.5, 1) @ weight.T)
    assert "dropout_linear_kernel" not in launches


@pytest.mark.parametrize(("weight", "bias"), [((3, 7), (3,)), ((3, 8), (2,))])
def test_the_raw_ops_never_read_out_of_bounds(weight, bias):
    mask = torch.tensor([1], device=DEVICE), 0.5, [8, 1], 0
    with pytest.raises(RuntimeError, match="a fused kernel"):
        torch.ops.gems_dropout.dropout_linear(values(4, 8), values(*weight), values(*bias), torch.float32, *mask)
    with pytest.raises(RuntimeError, match="a fused kernel"):
        torch.ops.gems_dropout.dropout_linear_backward(values(4, *bias), values(4, 8), values(*weight), None, 0, *mask)
