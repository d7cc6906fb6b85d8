import math

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

import adapters
import reference
from accuracy import assert_accurate, results_of
from contracts import assert_refused
from gems_dropout.functional import dropout_linear
from helpers import DEVICE, DTYPES, arrangements, assert_same, leaf, saved_by, shapes, values, with_gradient

pytestmark = pytest.mark.dropout_linear

KERNELS = {"dropout_linear_kernel", "dropout_linear_backward_kernel"}
MASKING = "dropout_linear_masking_kernel"


def pair(p=0.3, training=True):
    def eager(input, weight, bias=None):
        hidden = reference.portable_dropout(input, p, 9) if training else input
        return F.linear(hidden, weight.to(input.dtype), None if bias is None else bias.to(input.dtype))

    return lambda input, weight, bias=None: dropout_linear(input, weight, bias, p, training, key=9), eager


def operands(shape, rank, dtype, device=DEVICE, parameter_dtype=None):
    sizes = {"weight": (rank, shape[-1]), "bias": (rank,)}
    parameters = {name: values(*size, dtype=parameter_dtype or dtype, seed=len(size)) for name, size in sizes.items()}
    return {name: each.to(device) for name, each in ({"input": values(*shape, dtype=dtype)} | parameters).items()}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rank", [16, 40, 128, 520])
def test_error_is_at_most_twice_eagers(device, large_products, rank, dtype):
    assert_accurate(*pair(), operands((3, 70, 328), rank, dtype, device))


@pytest.mark.parametrize("rank", [16, 72])
def test_few_long_rows_are_shared_out_by_columns(launches, rank):
    tensors = operands((5, 1032), rank, torch.bfloat16)
    assert_accurate(*pair(), tensors)
    del tensors["bias"]
    launches.clear()
    pair()[0](**tensors)
    assert "dropout_column_sums_kernel" in launches


@pytest.mark.parametrize(
    ("dtype", "rank", "chip", "expected"),
    [
        (torch.bfloat16, 64, {}, KERNELS),
        (torch.bfloat16, 65, {}, {MASKING}),
        (torch.float32, 16, {}, {MASKING, "dropout_linear_backward_kernel"}),
        (torch.float16, 16, {"has_tensor_cores": False}, {MASKING}),
        (torch.float32, 136, {"shared_memory_bytes": 64 * 1024}, {MASKING}),
    ],
)
def test_the_route_follows_from_the_rank_the_dtype_and_the_chip(launches, set_chip, dtype, rank, chip, expected):
    set_chip(**chip)
    assert_accurate(*pair(), operands((70, 136), rank, dtype))
    assert {each for each in launches if each.startswith("dropout_linear")} == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_fp32_parameters_go_with_a_16_bit_input(device, dtype):
    assert_accurate(*pair(), operands((150, 264), 24, dtype, device, parameter_dtype=torch.float32))


@pytest.mark.parametrize(
    ("shape", "rank"), [((70, 1), 1), ((33, 7), 3), ((9, 1001), 17), ((3000, 64), 8), ((128,), 127)], ids=str
)
def test_any_row_count_width_and_rank(device, shape, rank):
    assert_accurate(*pair(), operands(shape, rank, torch.float64, device))


@hypothesis.given(shapes(1), st.sampled_from([1, 5, 16, 20]), st.data())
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
@pytest.mark.parametrize(("rank", "kernel"), [(5, "dropout_linear_backward_kernel"), (20, MASKING)])
def test_the_other_operands_may_be_frozen(launches, needed, rank, kernel):
    tensors = operands((20, 24), rank, torch.float32)
    results = [
        with_gradient(lambda x, f=f: f(**tensors | {needed: x}), tensors[needed].requires_grad_()) for f in pair()
    ]
    torch.testing.assert_close(*results)
    assert kernel in launches


@pytest.mark.parametrize(("p", "training"), [(0.0, True), (0.3, False)])
def test_no_dropout_takes_the_composition(launches, p, training):
    tensors = operands((20, 24), 4, torch.float32)
    assert_same(*[list(results_of(function, tensors).values()) for function in pair(p, training)])
    assert not launches


def test_a_mask_that_keeps_everything_leaves_bare_products(launches):
    """Only a LoRA layer gives the planners such a mask."""
    adapters.assert_accurate(adapters.lora(None, "fp32", lora_dropout=0), "fp32", even_at_zero=True)
    assert launches and not {MASKING, *KERNELS} & set(launches)


def test_at_p_1_the_bias_is_left():
    tensors = operands((20, 24), 5, torch.float32)
    torch.testing.assert_close(*[results_of(function, tensors) for function in pair(1.0)])


@pytest.mark.parametrize(("shape", "rank"), [((0, 8), 4), ((4, 0), 4), ((4, 8), 0)], ids=str)
def test_empty_operands(shape, rank):
    assert_same(*[list(results_of(function, operands(shape, rank, torch.float32)).values()) for function in pair()])


@pytest.mark.parametrize("rank", [3, 300])
def test_no_dropped_copy_is_saved_and_a_frozen_weight_needs_no_input(rank):
    input, weight = leaf(6, 8), leaf(rank, 8)
    saved = saved_by(lambda: dropout_linear(input, weight))
    assert [each.data_ptr() for each in saved if each.numel() > 1] == [input.data_ptr(), weight.data_ptr()]
    assert [each.shape for each in saved_by(lambda: dropout_linear(input, weight.detach()))] == [(rank, 8), (1,)]


def test_the_gradients_repeat_bit_for_bit(launches):
    tensors = operands((3000, 72), 16, torch.bfloat16, parameter_dtype=torch.float32)
    assert_same(*[list(results_of(pair()[0], tensors).values()) for _ in range(2)])
    assert set(launches) >= KERNELS


@pytest.mark.parametrize("rank", [16, 72])
def test_autocast_chooses_the_dtype(device, large_products, rank):
    def cast(function):
        return torch.autocast(device.type, torch.bfloat16)(function)

    assert_accurate(*map(cast, pair()), operands((70, 136), rank, torch.float32, device))


def test_an_infinite_gradient_keeps_its_sign_through_the_bf16_terms(launches):
    tensors, grad = operands((4, 8), 20, torch.float32), values(4, 20)
    grad[:, 0] = math.inf
    ours, plain = (with_gradient(lambda x, f=f: f(x, tensors["weight"]), leaf(4, 8), grad)[1] for f in pair())
    assert_same(ours, plain)
    assert ours.isnan().any() and ours.isinf().any() and MASKING in launches


def test_a_dropped_infinity_gives_nan(device):
    input = torch.full((64, 1), math.inf, device=device)
    ours, plain = (function(input, torch.ones(1, 1, device=device)) for function in pair())
    assert_same(ours, plain)
    assert ours.isnan().any() and ours.isinf().any()


@pytest.mark.parametrize(
    ("precision", "has_tf32", "least", "most"),
    [("highest", True, 0, 1e-6), ("high", True, 1e-4, 4e-4), ("high", False, 0, 1e-6)],
)
def test_fp32_follows_the_tf32_setting_where_the_chip_has_tf32(set_chip, precision, has_tf32, least, most):
    set_chip(has_tf32=has_tf32)
    tensors = operands((64, 256), 16, torch.float32)
    exact = results_of(pair()[1], tensors, torch.float64)
    results_of(pair()[0], tensors)  # A plan from before the change must not be replayed.
    torch.set_float32_matmul_precision(precision)
    try:
        ours = results_of(pair()[0], tensors)
    finally:
        torch.set_float32_matmul_precision("highest")
    # The forward is then cuBLAS's, which knows its own chip.
    for name in ("input", "weight") if precision == "high" and not has_tf32 else (0, "input", "weight"):
        assert least < (ours[name] - exact[name]).norm() / exact[name].norm() < most


def test_with_tf32_a_high_rank_is_no_less_accurate_than_tf32(tf32):
    tensors = operands((64, 256), 72, torch.float32)
    ours, exact = results_of(pair()[0], tensors), results_of(pair()[1], tensors, torch.float64)
    assert all((ours[name] - truth).norm() < 4e-4 * truth.norm() for name, truth in exact.items())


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


def test_the_raw_op_takes_any_rank(launches):
    input, weight, mask = values(4, 8), values(129, 8), (torch.tensor([1], device=DEVICE), 0.5, [8, 1], 0)
    output = torch.ops.gems_dropout.dropout_linear(input, weight, None, torch.float32, *mask)
    torch.testing.assert_close(output, reference.portable_dropout(input, 0.5, 1) @ weight.T)
    assert MASKING in launches


@pytest.mark.parametrize(("weight", "bias"), [((3, 7), (3,)), ((3, 8), (2,))])
def test_the_raw_ops_never_read_out_of_bounds(weight, bias):
    mask = torch.tensor([1], device=DEVICE), 0.5, [8, 1], 0
    with pytest.raises(RuntimeError, match="a fused kernel"):
        torch.ops.gems_dropout.dropout_linear(values(4, 8), values(*weight), values(*bias), torch.float32, *mask)
    with pytest.raises(RuntimeError, match="a fused kernel"):
        torch.ops.gems_dropout.dropout_linear_backward(values(4, *bias), values(4, 8), values(*weight), None, 0, *mask)
