import functools
import math

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from torch.utils._pytree import tree_leaves

import attention
import gems_dropout
import reference
from accuracy import assert_accurate, results_of
from contracts import assert_refused
from fusing import assert_faithful, patterns_run
from gems_dropout.functional import keep_mask, softmax_dropout_matmul
from gems_dropout.ops.attention import launching, tilings
from helpers import DEVICE, DTYPES, arrangements, assert_same, leaf, saved_by, values, with_gradient

pytestmark = pytest.mark.softmax_dropout_matmul

KERNELS = {f"dropout_attention{each}_kernel" for each in ("", "_queries", "_keys")}
KERNEL_DTYPES = DTYPES[:3]


def pair(p=0.3, training=True, *, scale=None, return_weights=False, mask=None):
    def eager(scores, values, bias=mask):
        logits = scores if scale is None else scores * scale
        if bias is not None:
            logits = logits.masked_fill(~bias, -math.inf) if bias.dtype == torch.bool else logits + bias
        weights = logits.softmax(-1)
        if training:
            weights = weights * reference.portable_dropout(torch.ones_like(weights), p, 9).ne(0) / (1 - p or 1)
        output = (weights if torch.is_autocast_enabled(scores.device.type) else weights.to(values.dtype)) @ values
        return (output, weights) if return_weights else output

    def fused(scores, values, bias=mask):
        options = {"scale": scale, "bias": bias, "return_weights": return_weights, "key": 9}
        return softmax_dropout_matmul(scores, values, p, training, **options)

    return fused, eager


def operands(shape, width, dtype=torch.float32, device=DEVICE, *, bias=None, batch=None):
    sizes = {"scores": shape, "values": (*(shape[:-2] if batch is None else batch), shape[-1], width), "bias": bias}
    present = [(name, size) for name, size in sizes.items() if size is not None]
    return {name: values(*size, dtype=dtype, seed=at).to(device) for at, (name, size) in enumerate(present)}


def assert_agree(functions, tensors):
    ours, plain = (results_of(function, tensors) for function in functions)
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("return_weights", [False, True])
def test_error_is_at_most_twice_eagers(device, dtype, return_weights):
    tensors = operands((2, 1, 150, 200), 40, dtype, device, bias=(2, 1, 1, 200))
    assert_accurate(*pair(scale=0.7, return_weights=return_weights), tensors)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("return_weights", [False, True])
def test_peaked_rows_and_values_with_a_common_part_are_as_accurate(dtype, return_weights):
    """The scores' gradient is then a small difference of large numbers."""
    tensors = operands((200, 64), 32, dtype)
    peaked = tensors | {
        "scores": tensors["scores"] + 12 * torch.eye(64, dtype=dtype, device=DEVICE)[torch.arange(200) % 64]
    }
    assert_accurate(*pair(return_weights=return_weights), peaked)
    assert_accurate(*pair(training=False, return_weights=return_weights), tensors | {"values": tensors["values"] + 8})


@pytest.mark.parametrize("keys", [1, 3, 50, 127, 1025, 4097, pytest.param(16385, marks=pytest.mark.gpu)])
def test_any_number_of_keys(launches, keys):
    assert_agree(pair(), operands((3, keys), 8))
    assert set(launches) == KERNELS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [1, 80, 256])
def test_any_width_up_to_256(launches, width, dtype):
    assert_accurate(*pair(), operands((70, 90), width, dtype))
    assert set(launches) == KERNELS


@pytest.mark.parametrize(
    "tensors",
    [
        lambda: operands((2, 5, 6), 3, torch.float64, bias=(6,)),
        lambda: operands((5, 6), 257),
        lambda: operands((5, 6), 3, batch=(2,)),
        lambda: operands((5, 6), 3, bias=(2, 5, 6)),
        lambda: operands((2, 0, 6), 3),
        lambda: operands((2, 5, 0), 3),
    ],
    ids=["fp64", "wide", "more values", "more biases", "no queries", "no keys"],
)
def test_anything_else_takes_the_formula_with_the_same_mask(launches, tensors):
    assert_agree(pair(scale=2, return_weights=True), tensors())
    assert not KERNELS & set(launches)


@hypothesis.given(st.lists(st.sampled_from([1, 2]), max_size=3), st.sampled_from([1, 5, 8]), st.data())
def test_operands_may_be_strided_and_broadcast(batch, queries, data):
    def strided(shape, seed, *, whole=0):
        shape = [size if at >= len(shape) - whole or data.draw(st.booleans()) else 1 for at, size in enumerate(shape)]
        shape = shape[data.draw(st.integers(0, len(shape) - whole)) :]
        return data.draw(arrangements(len(shape))).tensor(shape, torch.float32, seed)

    shape = *batch, queries, data.draw(st.sampled_from([2, 8, 35]))
    tensors = {
        "scores": strided(shape, 0, whole=len(shape)),
        "values": strided((*batch, shape[-1], data.draw(st.sampled_from([3, 8]))), 1, whole=2),
        "bias": strided(shape, 2),
    }
    assert_agree(pair(scale=data.draw(st.sampled_from([None, 0.3]))), tensors)


def test_each_query_head_of_a_group_has_a_mask_of_its_own(launches):
    tensors = operands((2, 3, 4, 40), 8, batch=(2, 1))
    assert_agree(pair(), tensors)
    _, weights = pair(return_weights=True)[0](**tensors)
    assert torch.equal(weights != 0, keep_mask(weights.shape, 0.3, 9, device=DEVICE)) and set(launches) >= KERNELS


@pytest.mark.parametrize("shape", [(2, 1, 1, 12), (3, 5, 12), (5, 1), (2, 3, 5, 12), ()], ids=str)
def test_only_the_bias_may_train(device, shape):
    tensors = operands((2, 3, 5, 12), 4, device=device, bias=shape)
    bias = tensors.pop("bias").requires_grad_()
    ours, plain = (
        with_gradient(lambda x, f=f: f(**tensors, bias=x), bias, values(2, 3, 5, 4).to(device)) for f in pair()
    )
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("needed", ["scores", "values"])
def test_the_other_operand_may_be_frozen(launches, needed):
    tensors = operands((5, 12), 4)
    leaf = tensors[needed].requires_grad_()
    torch.testing.assert_close(*[with_gradient(lambda x, f=f: f(**tensors | {needed: x}), leaf) for f in pair()])
    assert "dropout_attention_keys_kernel" in launches


def test_a_bool_bias_is_true_where_a_key_counts_and_a_row_without_one_is_nan(device):
    mask = torch.ones(4, 300, dtype=torch.bool, device=device).tril(200).flip(-1)
    mask[0, :200] = False  # A row may begin with a whole tile that is masked.
    tensors = operands((4, 300), 4, device=device)
    assert_agree(pair(mask=mask), tensors)
    mask[2] = False
    for return_weights in (False, True):
        assert_agree(pair(mask=mask, return_weights=return_weights), tensors)
    assert pair(mask=mask)[0](**tensors).isnan().any(-1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_a_row_that_is_wholly_masked_by_the_least_number_is_uniform(launches, dtype):
    scores, bias = leaf(1, 4, dtype=dtype), torch.full((4,), torch.finfo(dtype).min, dtype=dtype, device=DEVICE)
    output, weights = softmax_dropout_matmul(scores, values(4, 2, dtype=dtype), 0.0, bias=bias, return_weights=True)
    assert weights.tolist() == [[0.25] * 4] and torch.autograd.grad(output.sum(), scores)[0].all() and launches


def test_an_fp16_sum_overflows_as_stocks_does(launches):
    scores, bias = values(2, 4, dtype=torch.float16), torch.full((4,), -65504, dtype=torch.float16, device=DEVICE)
    scores[1] -= 20
    _, weights = softmax_dropout_matmul(scores, scores.T, 0.0, bias=bias, return_weights=True)
    assert weights[0].tolist() == [0.25] * 4 and weights[1].isnan().all() and launches


def test_fp16_scores_overflow_as_stocks_do_under_a_scale_that_needs_no_rounding(launches):
    scores = torch.tensor([[1.0] * 4, [2e4] * 4], dtype=torch.float16, device=DEVICE)
    _, weights = softmax_dropout_matmul(scores, torch.ones_like(scores.T), 0.0, scale=4, return_weights=True)
    assert weights[0].tolist() == [0.25] * 4 and weights[1].isnan().all() and launches


def test_the_returned_weights_are_dropped_and_may_alone_carry_the_gradient(device):
    _, weights = pair(0.2, return_weights=True)[0](**operands((40, 1), 2, device=device))
    assert weights.unique().tolist() == [0, 1.25]
    only_weights = [lambda scores, f=f: f(scores, values(6, 2).to(device))[1] for f in pair(return_weights=True)]
    assert_agree(only_weights, {"scores": values(5, 6).to(device)})


@pytest.mark.parametrize(("p", "training"), [(0.0, True), (0.3, False), (1.0, True)])
def test_nothing_or_everything_may_be_dropped(device, p, training):
    assert_agree(pair(p, training), operands((5, 12), 4, device=device))


def test_nothing_of_the_scores_size_is_saved_but_the_scores():
    scores, bias = leaf(2, 32, 64, dtype=torch.bfloat16), leaf(64, dtype=torch.bfloat16)
    saved = saved_by(lambda: softmax_dropout_matmul(scores, leaf(2, 64, 4, dtype=torch.bfloat16), bias=bias))
    assert [each.data_ptr() for each in saved if each.numel() > scores.numel() / 8] == [scores.data_ptr()]


def test_the_output_may_be_written_before_backward():
    assert_agree([lambda f=f, **tensors: f(**tensors).mul_(2) for f in pair()], operands((5, 12), 4))


def test_the_gradients_repeat_bit_for_bit(launches):
    tensors = operands((2, 140, 140), 16, torch.bfloat16, bias=(140,), batch=())
    assert_same(*[list(results_of(pair()[0], tensors).values()) for _ in range(2)])
    assert set(launches) >= KERNELS


@pytest.mark.parametrize("bias_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast_chooses_the_dtypes(device, bias_dtype):
    tensors = operands((2, 40, 72), 16, device=device, bias=(40, 72))
    tensors |= {"scores": tensors["scores"].bfloat16(), "bias": tensors["bias"].to(bias_dtype)}
    assert_accurate(*map(torch.autocast(device.type, torch.bfloat16), pair(return_weights=True)), tensors)


@pytest.mark.parametrize(("has_tf32", "least", "most"), [(True, 1e-4, 6e-4), (False, 0, 1e-6)])
def test_fp32_follows_the_tf32_setting_where_the_chip_has_tf32(set_chip, tf32, has_tf32, least, most):
    set_chip(has_tf32=has_tf32, has_tensor_cores=has_tf32, shared_memory_bytes=64 * 1024)
    tensors = operands((40, 72), 16)
    ours, exact = results_of(pair()[0], tensors), results_of(pair()[1], tensors, torch.float64)
    assert all(least < (ours[name] - truth).norm() / truth.norm() < most for name, truth in exact.items())


def test_double_backward_reaches_every_operand():
    def second(function):
        def gradients(**tensors):
            output, weights = function(**tensors)
            return torch.autograd.grad(
                output.square().sum() + weights.square().sum(), [*tensors.values()], create_graph=True
            )

        return gradients

    assert_agree(map(second, pair(scale=0.5, return_weights=True)), operands((2, 3, 5), 2, bias=(5,)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_kernel_takes_what_the_formula_saved(monkeypatch, launches, dtype):
    """As when only the forward's kernel fails to load."""

    def forward_by_formula(**tensors):
        with monkeypatch.context() as patch:
            patch.setattr("gems_dropout.runtime.targets.target.serves", lambda tensor: False)
            patch.setattr("gems_dropout.ops.fused.softmax_dropout_matmul.planners.have_kernel_shapes", lambda *_: False)
            return pair()[0](**tensors)

    assert_accurate(forward_by_formula, pair()[1], operands((40, 72), 16, dtype))
    assert KERNELS - set(launches) == {"dropout_attention_kernel"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"values": values(7, 2)}, "^values must have a row for each of 8 keys"),
        (lambda: {"values": values(8)}, "^values needs at least 2 dimensions"),
        (lambda: {"values": values(2, 8, 2)}, "^values' batch shape"),
        (lambda: {"values": None}, "^values must be a tensor"),
        (lambda: {"values": values(8, 2).double()}, "^values has dtype"),
        (lambda: {"values": values(8, 2).to("meta")}, "^values is on device"),
        (lambda: {"bias": values(7)}, "^bias's shape"),
        (lambda: {"bias": values(8).long()}, "^bias must be a floating-point"),
        (lambda: {"scale": values(1)}, "^scale must be a number"),
        (lambda: {"p": 2}, "^p has to be between"),
    ],
)
def test_a_mismatch_is_named(options, message):
    call = functools.partial(softmax_dropout_matmul, **{"values": values(8, 2)} | options())
    assert_refused((ValueError, TypeError), message, call, values(3, 4, 8))


def test_the_raw_backward_never_reads_out_of_bounds():
    mask, rows = (torch.tensor([1], device=DEVICE), 0.5, [8, 1], 0), values(3)
    tensors = values(4, 2), None, values(4, 8), values(8, 2), None, rows, rows, values(4, 2), rows
    with pytest.raises(RuntimeError, match="a fused kernel"):
        torch.ops.gems_dropout.softmax_dropout_matmul_backward(*tensors, 1.0, torch.float32, True, True, False, *mask)


@pytest.mark.gpu
def test_positions_beyond_32_bits():
    scores = values(1, 1, 64, dtype=torch.bfloat16).expand(2**15 + 1, 1024, 64)
    output = softmax_dropout_matmul(scores, torch.ones(64, 1, dtype=torch.bfloat16, device=DEVICE), 0.5, key=9)
    keep = torch.ops.gems_dropout.keep_mask(torch.tensor([9], device=DEVICE), [1024, 64], 0.5, [64, 1], 2**31)
    torch.testing.assert_close(output[-1, :, 0], (scores[0].float().softmax(-1) * keep * 2).sum(-1).bfloat16())


# The calls that only `fuse` makes

FOLDED = """
s = s * 0.3 + self.bias
s = s + self.padding
w = s.masked_fill(self.future, -math.inf).softmax(-1)
{ending}
"""
ENDINGS = {
    "plain": "return self.drop(w) @ v",
    "cast back": "return self.drop(w.to(v.dtype)) @ v",
    "dropped weights": "w = self.drop(w)\nreturn w @ v, w",
}
PRECISIONS = {"fp32": (torch.float32, None), "fp16": (torch.float16, None), "autocast": (torch.float32, torch.bfloat16)}


def assert_fused_accurately(body, file, shape, precision="fp32", *, frozen=()):
    (dtype, autocast), model = PRECISIONS[precision], attention.attention_from(body, file, shape)
    inputs = attention.operands(shape, autocast or dtype)
    call = lambda model, *inputs: model(*[each.detach() if at in frozen else each for at, each in enumerate(inputs)])  # noqa: E731
    fused = assert_faithful(model.to(dtype), *inputs, against_fp64=True, autocast=autocast, call=call)
    assert patterns_run(fused) == {attention.NAME}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("ending", ENDINGS)
def test_fused_error_is_at_most_twice_stocks(tmp_path, launches, ending, precision):
    assert_fused_accurately(FOLDED.format(ending=ENDINGS[ending]), tmp_path / "a.py", (2, 1, 70, 136), precision)
    assert set(launches) >= KERNELS


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "shape", [(1, 1, 37, 51), (2, 1, 37, 51), (2, 2, 17, 51), (2, 4, 9, 127), (1, 2, 6, 1025)], ids=str
)
def test_stocks_mask_at_each_of_its_vector_widths(tmp_path, shape, precision):
    assert_fused_accurately("return self.drop(s.softmax(-1)) @ v", tmp_path / "a.py", shape, precision)


@pytest.mark.parametrize("frozen", [(), (0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize(
    "steps",
    [
        "s + self.bias",
        "s.masked_fill(self.future, -2.0) + self.bias",
        "s + self.padding + self.bias.expand_as(s)",
        "s * 2",
    ],
)
def test_a_fused_call_gives_each_operand_its_gradient(tmp_path, steps, frozen):
    body = f"return self.drop(({steps}).softmax(-1)) @ v, self.bias * 1"
    assert_fused_accurately(body, tmp_path / "a.py", (2, 3, 20, 24), frozen=frozen)


@pytest.mark.parametrize(("filler", "weight"), [("torch.finfo(s.dtype).min", 0.25), ("-math.inf", math.nan)])
def test_a_row_that_is_wholly_filled_in_gives_stocks_weights_and_no_gradient(tmp_path, launches, filler, weight):
    body = f"w = self.drop(s.masked_fill(self.future == self.future, {filler}).softmax(-1))\nreturn w @ v, w"
    model = gems_dropout.fuse(attention.attention_from(body, tmp_path / "a.py", (1, 1, 1, 4)))
    scores = leaf(1, 1, 1, 4)
    model.drop.p = 1e-9
    output, weights = model(scores, values(1, 1, 4, 2))
    assert_same(weights, torch.full_like(weights, weight))
    assert not torch.autograd.grad(output.sum(), scores)[0].any() and set(launches) >= KERNELS


def test_a_filler_may_be_a_tensor(tmp_path):
    body = "s = torch.where(self.future, self.padding[0, 0, 0, 0], s)\nreturn self.drop(s.softmax(-1)) @ v"
    assert_fused_accurately(body, tmp_path / "a.py", (2, 3, 20, 24))


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_fused_call_has_stocks_second_derivative(tmp_path, ending):
    def gradients(model, *inputs):
        results = tree_leaves(model(*inputs))[-1]
        return torch.autograd.grad(results.square().sum(), [inputs[0], model.bias], create_graph=True)

    model = attention.attention_from(FOLDED.format(ending=ENDINGS[ending]), tmp_path / "a.py")
    assert patterns_run(assert_faithful(model, *attention.operands(), call=gradients)) == {attention.NAME}


@pytest.fixture
def gpus_tiles(monkeypatch):
    def as_on_a_gpu(kernel, problem, chip, *arguments, **keywords):
        return tilings.tiling_for(kernel, problem, chip._replace(interpreted=False), *arguments, **keywords)

    monkeypatch.setattr(launching, "tiling_for", as_on_a_gpu)


@pytest.mark.parametrize(("keys", "width"), [(72, 16), (71, 16), (72, 128), (71, 128), (71, 256)])
def test_a_gpus_tiles_give_the_same_results(gpus_tiles, keys, width):
    assert_accurate(*pair(), operands((70, keys), width, torch.float16))


@pytest.mark.parametrize("keys", [72, 71])
@pytest.mark.parametrize("results", ["w @ v", "w @ v, w"])
def test_a_gpus_tiles_give_a_fused_call_the_same_results(gpus_tiles, tmp_path, keys, results):
    body, shape = f"w = self.drop((s + self.bias).softmax(-1))\nreturn {results}", (1, 1, 70, keys)
    model = attention.attention_from(body, tmp_path / "a.py", shape).half()
    fused = assert_faithful(model, *attention.operands(shape, torch.float16), against_fp64=True)
    assert patterns_run(fused) == {attention.NAME}
