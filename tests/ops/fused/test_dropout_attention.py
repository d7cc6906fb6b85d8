import functools
import math
from unittest import mock

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

import fusing
import gems_dropout
import reference
from accuracy import results_of
from compiled_runs import assert_formula_stands_in
from contracts import assert_refused
from gems_dropout.functional import dropout_attention
from gems_dropout.ops.attention import launching, tilings
from gems_dropout.ops.fused.dropout_attention.written_out import WrittenOutCall
from gems_dropout.rng import philox
from gems_dropout.runtime.compiling import driver_parameters
from gems_dropout.runtime.replayers.loaded_plan import LoadedPlan
from helpers import DEVICE, DTYPES, ON_GPU, arrangements, assert_same, saved_by, values, with_gradient
from sdpa import KERNELS, assert_defined, defined, operands, picking, relative_errors, weights_shape

pytestmark = pytest.mark.dropout_attention

BIAS_KERNEL = "dropout_attention_bias_kernel"


def pair(p=0.3, *, mask=None, **settings):
    def ours(q, k, v, bias=mask):
        return dropout_attention(q, k, v, p, bias=bias, key=9, **settings)

    def exact(q, k, v, bias=mask):
        keep = reference.portable_keep(weights_shape({"q": q, "k": k}), p, 9)
        return defined(q, k, v, bias, keep=keep, p=p, **settings)

    return ours, exact


def on(device, tensors):
    return {name: each.to(device) for name, each in tensors.items()}


@pytest.mark.parametrize("causal", [False, True])
def test_it_is_the_formula_on_the_keys_mask(device, causal):
    assert_defined(*pair(causal=causal, scale=0.3), on(device, operands(queries=9, keys=13, bias=(2, 1, 1, 13))))


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("bias", [None, (2, 1, 150, 200)], ids=["plain", "biased"])
def test_error_is_at_most_twice_that_of_sdpas_fused_backends(launches, dtype, bias):
    tensors = operands((2, 1), 150, 200, 64, dtype)
    mask = bias and values(*bias, dtype=dtype, seed=5)
    ours = relative_errors(*pair(mask=mask), tensors)
    with picking("efficient") if DEVICE.type == "cuda" else torch.nn.attention.sdpa_kernel(FUSED_ON_A_CPU):
        stock = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask)  # noqa: E731
        theirs = relative_errors(stock, pair(0.0, mask=mask)[1], tensors)
    assert all(ours[name] <= 2 * each for name, each in theirs.items()), (ours, theirs)
    assert set(launches) == KERNELS


FUSED_ON_A_CPU = torch.nn.attention.SDPBackend.FLASH_ATTENTION


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 33), (33, 65), (65, 1), (130, 131), (260, 129), (3, 1025)])
@pytest.mark.parametrize("causal", [False, True])
def test_any_lengths(launches, queries, keys, causal):
    tensors = operands((2,), queries, keys, 16, torch.float16)
    ours, exact = (
        results_of(each, tensors, dtype) for each, dtype in zip(pair(causal=causal), (None, torch.float64), strict=True)
    )
    torch.testing.assert_close(ours, exact, rtol=4e-3, atol=2e-2, check_dtype=False)
    assert set(launches) == KERNELS


@pytest.mark.parametrize(("depth", "width"), [(1, 1), (8, 8), (63, 63), (80, 80), (192, 128), (256, 256), (32, 256)])
def test_any_head_dimensions_up_to_256(launches, depth, width):
    assert_defined(*pair(), operands((2,), 33, 65, depth, torch.float16, width=width))
    assert set(launches) >= KERNELS


@pytest.mark.parametrize(
    "tensors",
    [
        lambda: operands(dtype=torch.float64, bias=(40,)),
        lambda: operands(depth=320, dtype=torch.float16),
        lambda: operands(depth=160),
        lambda: operands((1, 4), shared=(2, 2), dtype=torch.float64),
        lambda: operands((), 3, 4, dtype=torch.float64),
    ],
    ids=["fp64", "wide", "wide fp32", "more keys", "one matrix"],
)
def test_anything_else_takes_the_formula_with_the_same_mask(launches, tensors):
    assert_defined(*pair(), tensors())
    assert not KERNELS & set(launches)


@pytest.mark.parametrize(("queries", "keys"), [(2, 0), (0, 2)])
def test_an_empty_sequence_gives_zeros(queries, keys):
    results = results_of(pair()[0], operands((2,), queries, keys))
    assert results[0].shape == (2, queries, 16) and not any(each.any() for each in results.values())


@hypothesis.given(st.lists(st.sampled_from([1, 2]), max_size=3), st.sampled_from([1, 5, 8]), st.data())
def test_operands_may_be_strided_and_broadcast(batch, queries, data):
    def strided(shape, seed, *, whole):
        shape = [size if at >= len(shape) - whole or data.draw(st.booleans()) else 1 for at, size in enumerate(shape)]
        shape = shape[data.draw(st.integers(0, len(shape) - whole)) :]
        return data.draw(arrangements(len(shape))).tensor(shape, torch.float32, seed)

    keys, causal = data.draw(st.sampled_from([8, 35])), data.draw(st.booleans())
    tensors = {
        "q": strided((*batch, queries, 6), 0, whole=len(batch) + 2),
        "k": strided((*batch, keys, 6), 1, whole=2),
        "v": strided((*batch, keys, 6), 2, whole=2),
        "bias": strided((*batch, queries, keys), 3, whole=0),
    }
    torch.testing.assert_close(*[results_of(each, tensors) for each in pair(causal=causal)], rtol=1e-4, atol=1e-4)


def test_memory_beyond_an_operand_has_no_effect(launches):
    def amid_nans(tensor):
        around = tensor.new_full((*tensor.shape[:-2], tensor.shape[-2] + 2, 48), math.nan)
        return around[..., 1:-1, : tensor.shape[-1]].copy_(tensor)

    tensors = operands(keys=33, bias=(20, 33))
    surrounded = {name: amid_nans(each) for name, each in tensors.items()}
    assert_same(*[list(results_of(pair()[0], each).values()) for each in (surrounded, tensors)])
    assert set(launches) >= KERNELS


@pytest.mark.parametrize("shared", [(2, 2), (2, 1), (3,), (1, 6)], ids=str)
def test_each_query_head_of_a_group_has_its_keys_and_a_mask_of_its_own(device, shared):
    assert_defined(*pair(), on(device, operands((2, 6), 4, 9, shared=shared, bias=(6, 1, 9))))


def test_keys_and_values_may_be_grouped_differently(launches):
    assert_defined(*pair(), operands((6,), 4, 9, shared=(2,)) | {"v": values(3, 9, 16)})
    assert set(launches) >= KERNELS


@pytest.mark.parametrize(
    "shape", [(2, 3, 5, 12), (1, 3, 5, 12), (2, 1, 5, 12), (5, 12), (2, 1, 1, 12), (5, 1), ()], ids=str
)
def test_only_the_bias_may_train_and_is_never_expanded(launches, shape):
    tensors = operands((2, 3), 5, 12, bias=shape)
    bias = tensors.pop("bias").requires_grad_()
    ours, exact = (with_gradient(lambda x, f=f: f(**tensors, bias=x), bias) for f in pair(causal=True))
    torch.testing.assert_close(ours, exact)
    assert (BIAS_KERNEL in launches) == (shape[-1:] == (12,) and shape != (2, 3, 5, 12))
    assert shape[-2:] != (5, 12) or not ours[1].triu(1).any()


@pytest.mark.parametrize("shape", [(2, 260, 140), (1, 260, 140), (2, 1, 140)], ids=str)
@pytest.mark.parametrize("multiprocessors", [1, 132])
def test_a_bias_of_several_tiles_gets_its_gradient_in_skipped_ones_too(set_chip, shape, multiprocessors):
    set_chip(multiprocessors=multiprocessors)
    assert_defined(*pair(causal=True), operands((2,), 260, 140, 16, torch.float16, bias=shape))


@pytest.mark.parametrize("shape", [(2, 1, 1, 300), (4, 300), (2, 1, 4, 1)], ids=str)
def test_a_bool_bias_is_true_where_a_key_counts(device, shape):
    mask = (values(*shape) > -0.5).to(device)
    mask[..., :200] &= shape[-1] == 1  # A row may begin with a whole tile that is masked.
    assert_defined(*pair(mask=mask), on(device, operands((2, 1), 4, 300)))


def counting(queries, keys, dtype=torch.float32, **settings):
    """Each output is the mean of the values 1, 2, 3 and so on that its query sees."""
    zeros = functools.partial(torch.zeros, dtype=dtype, device=DEVICE)
    numbers = torch.arange(1, keys + 1).to(DEVICE, dtype)[:, None]
    return dropout_attention(zeros(queries, 1), zeros(keys, 1), numbers, 0.0, **settings).flatten().tolist()


def test_causal_starts_at_the_first_key_and_no_scale_reaches_a_mask():
    assert counting(2, 5, causal=True) == [1, 1.5] and counting(5, 2, causal=True) == [1, 1.5, 1.5, 1.5, 1.5]
    for scale in (0, -1):
        assert counting(4, 4, torch.float16, causal=True, scale=scale) == [1, 1.5, 2, 2.5]
    assert counting(1, 2, bias=torch.tensor([0, math.log(3)], device=DEVICE), scale=0.125) == pytest.approx([1.75])
    assert counting(2, 2, torch.float16, bias=torch.full((2, 2), -math.inf, device=DEVICE).triu(1)) == [1, 1.5]


@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=str)
@pytest.mark.parametrize("masked", ["False", "-inf", "least"])
def test_a_row_with_no_key_gives_zero_and_one_under_the_least_number_is_uniform(launches, dtype, masked):
    filler = {"False": False, "-inf": -math.inf, "least": torch.finfo(dtype).min}[masked]
    bias = torch.full((1, 4), filler, dtype=torch.bool if filler is False else dtype, device=DEVICE)
    q, k, v = (each.requires_grad_() for each in operands((), 1, 4, 16, dtype).values())
    output = dropout_attention(
        q / 1024, k, v * 0 + torch.arange(1, 5).to(v)[:, None] + (v - v.detach()), 0.0, bias=bias
    )
    grad_q, grad_v = torch.autograd.grad(output.sum(), (q, v))
    expected = ([2.5], [0.25], True) if masked == "least" else ([0], [0], False)
    assert (output.unique().tolist(), grad_v.unique().tolist(), bool(grad_q.any())) == expected and launches


def test_a_row_under_the_least_number_gets_the_gradient_of_a_uniform_one(launches):
    tensors, least = operands((), 3, 40), torch.full((3, 40), torch.finfo().min, device=DEVICE)
    ours = results_of(pair(mask=least)[0], tensors)
    uniform = results_of(pair()[1], tensors | {"q": tensors["q"] * 0})
    torch.testing.assert_close([ours[each] for each in (0, "q", "v")], [uniform[each] for each in (0, "q", "v")])
    assert launches


@pytest.mark.parametrize("logit", [-120, -1e5, 1e9])
@pytest.mark.parametrize(("queries", "keys", "seen"), [(192, 192, None), (1, 128, None), (2, 300, 0), (2, 300, 290)])
def test_extreme_logits_give_the_values_and_finite_gradients(launches, logit, queries, keys, seen):
    ones = functools.partial(torch.ones, dtype=torch.float16, device=DEVICE)
    mask = None if seen is None else (torch.arange(keys, device=DEVICE) - seen).div(10).floor() == 0
    tensors = {"q": ones(queries, 16), "k": ones(keys, 16), "v": ones(keys, 16)}
    results = results_of(lambda q, k, v: dropout_attention(q, k, v, 0.0, bias=mask, scale=logit / 16), tensors)
    assert (results[0] == 1).all() and results["v"].isfinite().all() and launches
    assert not any(each.isnan().any() for each in results.values())


def test_a_nan_under_a_mask_reaches_the_output_as_in_stock(device):
    mask = torch.arange(40, device=device) < 39
    for name, expected in (("k", [True] * 16), ("v", [True] + [False] * 15)):
        tensors = on(device, operands(()))
        tensors[name][39, 0] = math.nan
        assert pair(mask=mask)[0](**tensors).isnan().tolist() == [expected] * 20


def _masks_with_whole_tiles_unseen():
    key, query = torch.arange(300, device=DEVICE), torch.arange(260, device=DEVICE)[:, None]
    return {"padding": key < 70, "causal": key <= query, "a hole": (key < 5) | (key == 299), "everything": key < 0}


def test_a_bias_that_many_matrices_share_is_transposed_for_the_keys(launches):
    assert_defined(*pair(causal=True), operands((2, 4), 21, 40, bias=(21, 40)))
    assert list(launches).count("dropout_attention_copy_kernel") == 1


as_bools_and_added = pytest.mark.parametrize(
    "form", [torch.clone, lambda mask: torch.where(mask, 0.0, -math.inf)], ids=["bool", "added"]
)


@as_bools_and_added
@pytest.mark.parametrize("name", _masks_with_whole_tiles_unseen())
def test_masked_tiles_change_no_result(launches, name, form):
    tensors = operands((), 260, 300, dtype=torch.float16)
    assert_defined(*pair(mask=form(_masks_with_whole_tiles_unseen()[name])), tensors)
    assert set(launches) >= KERNELS


@as_bools_and_added
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_nan_in_a_masked_tile_reaches_what_it_reaches_in_the_formula(name, form):
    tensors, mask = operands((), 260, 300, dtype=torch.float16), form(_masks_with_whole_tiles_unseen()["padding"])
    tensors[name][-1, 0] = math.nan
    ours, exact = pair(mask=mask)
    found, expected = results_of(ours, tensors), results_of(exact, tensors, torch.float64)
    assert_same(*[[each.isnan() for each in results.values()] for results in (found, expected)])


@pytest.mark.skipif(ON_GPU, reason="It counts calls under the interpreter.")
@as_bools_and_added
def test_masked_tiles_are_not_computed(monkeypatch, form):
    def draws_with(mask):
        with mock.patch.object(philox, "block", wraps=philox.block) as block:
            results_of(pair(mask=mask)[0], operands((), 260, 300, dtype=torch.float16))
        return block.call_count

    monkeypatch.setattr(launching, "MAX_STORED_BYTES", 0)
    # Each kernel has 3 x 3 tiles, and each program keeps at least one.
    assert draws_with(form(_masks_with_whole_tiles_unseen()["padding"])) / draws_with(None) == (3 + 3 + 5) / 27


@pytest.mark.parametrize(("p", "training"), [(0.0, True), (0.3, False), (1.0, True)])
def test_nothing_or_everything_may_be_dropped(device, p, training):
    ours = functools.partial(dropout_attention, p=p, training=training, key=9)
    assert_defined(ours, pair(p * training)[1], on(device, operands()))


def test_backward_draws_its_forwards_mask_where_causal_skips_tiles(launches):
    identity = torch.eye(130, 136, dtype=torch.float16, device=DEVICE).expand(2, 130, 136)
    zeros = torch.zeros(2, 130, 16, dtype=torch.float16, device=DEVICE)
    attend = functools.partial(dropout_attention, zeros, zeros, p=0.3, causal=True)
    output, grad = with_gradient(attend, identity.clone().requires_grad_(), identity)
    assert torch.equal(output[..., :130] != 0, grad[..., :130].mT != 0) and set(launches) >= KERNELS


def test_beyond_its_bound_backward_stores_no_bits_and_gives_the_same(monkeypatch):
    tensors, key = operands(bias=(20, 40)), torch.tensor([9], device=DEVICE)
    expected = results_of(pair()[0], tensors)
    monkeypatch.setattr(launching, "MAX_STORED_BYTES", 0)
    anew = results_of(lambda q, k, v, bias: dropout_attention(q, k, v, 0.3, bias=bias, key=key), tensors)
    assert_same(list(anew.values()), list(expected.values()))


def test_nothing_of_the_scores_size_is_saved():
    tensors = {name: each.requires_grad_() for name, each in operands((2,), 100, 120, 8, bias=(120,)).items()}
    assert max(each.numel() for each in saved_by(lambda: pair()[0](**tensors))) == tensors["k"].numel()


@pytest.mark.gpu
def test_memory_grows_with_the_length_and_not_with_its_square():
    def peak(length):
        tensors = operands((1, 4), length, length, 64, torch.bfloat16, bias=(length,))
        leaves = [each.requires_grad_() for each in tensors.values()]
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        output = pair()[0](*leaves)
        grads, most = torch.autograd.grad(output, leaves, output), torch.cuda.max_memory_allocated()
        assert all(each.isfinite().all() for each in grads)
        return (most - before) / leaves[0].nbytes

    assert peak(32768) < 6


@pytest.mark.gpu
def test_positions_beyond_32_bits_and_many_samples():
    batch, length = 65537, 256
    q, k, v = (each.expand(batch, -1, -1) for each in operands((1,), length, length, 16, torch.float16).values())
    keep = reference.portable_keep((length, length), 0.3, 9, first=(batch - 1) * length**2)
    leaf = v.clone().requires_grad_()
    output, grad = with_gradient(lambda v: pair()[0](q, k, v), leaf, q)
    exact = with_gradient(
        lambda v: defined(q[0].double(), k[0].double(), v, keep=keep, p=0.3), leaf[0].double(), q[0].double()
    )
    torch.testing.assert_close((output[-1], grad[-1]), exact, rtol=4e-3, atol=4e-3, check_dtype=False)


def test_the_gradients_repeat_bit_for_bit(launches):
    tensors = operands((2, 4), 140, 140, 16, torch.float16, shared=(2, 2), bias=(140, 140))
    assert_same(*[list(results_of(pair()[0], tensors).values()) for _ in range(2)])
    assert set(launches) >= KERNELS | {BIAS_KERNEL}


def test_autocast_chooses_the_dtype(device):
    tensors = on(device, operands())
    with torch.autocast(device.type, torch.bfloat16):
        output = pair()[0](**tensors)
    assert output.dtype == torch.bfloat16
    torch.testing.assert_close(output.float(), pair()[1](**tensors), rtol=0.03, atol=0.03)


@pytest.mark.parametrize(("has_tf32", "least", "most"), [(True, 1e-4, 1e-3), (False, 0, 2e-6)])
def test_fp32_follows_the_tf32_setting_where_the_chip_has_tf32(set_chip, tf32, has_tf32, least, most):
    set_chip(has_tf32=has_tf32, has_tensor_cores=has_tf32, shared_memory_bytes=64 * 1024)
    assert all(least < each < most for each in relative_errors(*pair(), operands()).values())


def test_double_backward_reaches_every_operand():
    def second(function):
        def gradients(**tensors):
            return torch.autograd.grad(function(**tensors).square().sum(), [*tensors.values()], create_graph=True)

        return gradients

    tensors = operands((4,), 3, 5, shared=(2,), bias=(5,))
    torch.testing.assert_close(*[results_of(second(each), tensors) for each in pair(causal=True)], rtol=1e-3, atol=1e-3)


def test_the_kernels_take_what_the_formula_saved(monkeypatch, launches):
    """As when only the forward's kernel fails to load."""

    def forward_by_formula(**tensors):
        with monkeypatch.context() as patch:
            patch.setattr("gems_dropout.ops.attention.attending.MAX_WIDTH", 0)
            return pair()[0](**tensors)

    assert_defined(forward_by_formula, pair()[1], operands())
    assert KERNELS - set(launches) == {"dropout_attention_kernel"}


def test_all_lengths_share_a_few_variants(monkeypatch):
    variants = set()

    def noting(loaded, plan, *rest):
        variants.update(driver_parameters(each).variant for each in plan.launches if hasattr(each, "kernel"))
        load(loaded, plan._replace(launches=()), *rest)

    load = LoadedPlan.__init__
    monkeypatch.setattr(LoadedPlan, "__init__", noting)
    for length in range(2, 202):
        mask = torch.ones(2, 1, 1, length, dtype=torch.bool, device=DEVICE)
        results_of(pair(length / 500, mask=mask)[0], operands((2, 2), length, length, 16, torch.float16))
    assert 3 <= len(variants) <= 10


@pytest.mark.parametrize("shared_memory_bytes", [2**16, 227 * 1024], ids=["small", "large"])
@pytest.mark.parametrize("depth", [64, 128, 256])
def test_a_gpus_tiles_give_the_same_results(monkeypatch, depth, shared_memory_bytes):
    def as_on_a_gpu(kernel, problem, chip, *rest):
        return tilings.tiling_for(
            kernel, problem, chip._replace(interpreted=False, shared_memory_bytes=shared_memory_bytes), *rest
        )

    monkeypatch.setattr(launching, "tiling_for", lambda *arguments, **_: as_on_a_gpu(*arguments))
    assert_defined(*pair(causal=True), operands((2,), 70, 75, depth, torch.float16, bias=(70, 75)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"k": values(3, 8, 5)}, "^k must have q's head dimension"),
        (lambda: {"v": values(3, 7, 4)}, "^v must have a row for each of 8 keys"),
        (lambda: {"v": values(8)}, "^v needs at least 2 dimensions"),
        (lambda: {"k": values(2, 8, 4)}, "^k's batch shape .* do not divide"),
        (lambda: {"v": None}, "^v must be a tensor"),
        (lambda: {"v": values(3, 8, 4).half()}, "^v has dtype"),
        (lambda: {"k": values(3, 8, 4).to("meta")}, "^k is on device"),
        (lambda: {"bias": values(7)}, "^bias's shape"),
        (lambda: {"bias": values(2, 3, 2, 8)}, "^bias's shape"),
        (lambda: {"bias": values(8).long()}, "^bias must be a floating-point"),
        (lambda: {"scale": values(1)}, "^scale must be a number"),
        (lambda: {"causal": "yes"}, "^causal must be"),
        (lambda: {"p": 2}, "^p has to be between"),
    ],
)
def test_a_mismatch_is_named(options, message):
    call = functools.partial(dropout_attention, **{"k": values(3, 8, 4), "v": values(3, 8, 4)} | options())
    assert_refused((ValueError, TypeError), message, call, values(3, 2, 4))


def test_the_raw_ops_never_read_out_of_bounds(launches):
    mask, (q, k, v) = (torch.tensor([1], device=DEVICE), 0.5, [40, 1], 0), operands(()).values()
    with pytest.raises(RuntimeError):
        torch.ops.gems_dropout.dropout_attention(q, k, v[:7], None, False, None, *mask)
    torch.ops.gems_dropout.dropout_attention_backward(q, q, k, v, None, False, None, q, values(3), False, *mask)
    assert not KERNELS & set(launches)


# The calls that only `fuse` makes


class WrittenOut(torch.nn.Module):
    def __init__(self, steps, shape):
        super().__init__()
        (batch, heads, queries, keys), self.steps, self.drop = shape, steps, torch.nn.Dropout(0.2)
        self.bias = torch.nn.Parameter(torch.randn(heads, queries, keys))
        self.register_buffer("padding", torch.randn(batch, 1, 1, keys))
        self.register_buffer("future", torch.ones(queries, keys, dtype=torch.bool).triu(1))

    def forward(self, q, k, v):
        return self.drop(self.steps(self, q @ k.mT * 0.3).softmax(-1)) @ v


STEPS = {
    "none": lambda m, s: s,
    "a trained bias and a mask": lambda m, s: s + m.padding + m.bias,
    "two trained biases": lambda m, s: s + m.bias + m.bias[0],
    "a bias of the scores' size": lambda m, s: s + m.bias * m.padding,
    "causal": lambda m, s: s.masked_fill(m.future, -math.inf),
    "a bias, then causal": lambda m, s: torch.where(~m.future, s + m.bias, -math.inf),
    "a finite fill": lambda m, s: (s + m.bias).masked_fill(m.future, -2.0),
    "rows that are wholly filled": lambda m, s: s.masked_fill(m.future.flip(-1) | m.future, -6e4),
}


def written_out(steps, shape, dtype=torch.float32):
    lengths = shape[2], shape[3], shape[3]
    inputs = [values(*shape[:2], length, 16, dtype=dtype, seed=seed) for seed, length in enumerate(lengths)]
    return fusing.seeded(WrittenOut, steps, shape).to(dtype), inputs


@pytest.mark.parametrize("precision", [torch.float32, torch.float16, "autocast"], ids=str)
@pytest.mark.parametrize("steps", STEPS)
def test_written_out_attention_has_stocks_mask_and_at_most_twice_its_error(launches, steps, precision):
    dtype, autocast = (torch.float32, torch.bfloat16) if precision == "autocast" else (precision, None)
    model, inputs = written_out(STEPS[steps], (2, 2, 37, 51), dtype)
    fused = fusing.assert_faithful(
        model, *inputs, against_fp64=dtype != torch.float32 or bool(autocast), autocast=autocast
    )
    assert fusing.patterns_run(fused) == {"attention"} and "dropout_attention_keys_kernel" in launches


@pytest.mark.parametrize("steps", ["causal", "a finite fill"])
def test_written_out_attention_over_many_tiles(monkeypatch, steps):
    monkeypatch.setattr(tilings, "INTERPRETED", tilings.Tiling(32, 32, stages=1))
    model, inputs = written_out(STEPS[steps], (1, 1, 130, 130))
    assert fusing.patterns_run(fusing.assert_faithful(model, *inputs)) == {"attention"}


@pytest.mark.parametrize("steps", ["a trained bias and a mask", "a finite fill"])
def test_written_out_attention_has_a_second_derivative(steps):
    def gradients(model, *inputs):
        found = torch.autograd.grad(model(*inputs).square().sum(), [*inputs, model.bias], create_graph=True)
        return [each.contiguous() for each in found]

    model, inputs = written_out(STEPS[steps], (2, 2, 9, 12))
    assert fusing.patterns_run(fusing.assert_faithful(model, *inputs, call=gradients)) == {"attention"}


@pytest.mark.parametrize(
    ("steps", "dtype"),
    [
        (lambda m, s: s.masked_fill(m.future | (m.padding[0, 0] < 9), -math.inf), torch.float32),
        (lambda m, s: s + torch.full_like(m.padding, -math.inf), torch.float16),
    ],
)
def test_a_written_out_row_of_minus_infinity_gives_nan(steps, dtype):
    model, inputs = written_out(steps, (1, 1, 3, 4), dtype)
    assert gems_dropout.fuse(model)(*inputs).isnan().all() and fusing.patterns_run(model) == {"attention"}


@pytest.mark.parametrize(("score", "is_nan"), [(0.0, False), (-20.0, True)])
def test_a_written_out_mask_overflows_in_fp16_as_stocks_does(score, is_nan):
    model, (q, k, v) = written_out(lambda m, s: s + m.padding, (1, 1, 3, 4), torch.float16)
    model.padding.fill_(torch.finfo(torch.float16).min)
    q, k = torch.ones_like(q), torch.full_like(k, score / 16 / 0.3)
    assert model(q, k, v).isnan().all() == is_nan == gems_dropout.fuse(model)(q, k, v).isnan().any()
    assert fusing.patterns_run(model) == {"attention"}


def test_a_nan_in_a_key_that_is_filled_over_stays_out_of_the_output():
    model, (q, k, v) = written_out(STEPS["causal"], (1, 1, 3, 4))
    k[..., 3, 0] = math.nan
    assert gems_dropout.fuse(model)(q, k, v).isfinite().all() and fusing.patterns_run(model) == {"attention"}


def test_in_compiled_code_the_formula_can_stand_in_for_the_forward_kernel(monkeypatch, launches):
    q, k, v, bias = (each.requires_grad_() for each in operands(bias=(20, 40)).values())
    lowest = torch.zeros(20, 40, device=DEVICE).index_fill(0, torch.tensor(3, device=DEVICE), torch.finfo().min)
    steps = {"second_bias": lowest, "seen": values(2, 1, 20, 40) > -1, "filler": -9.0}
    assert_formula_stands_in(monkeypatch, launches, WrittenOutCall(q, k, v, bias, False, 0.3, **steps))
