"""SDPA and its backends' ops give attention by its definition, on the mask of the backend that stock picks."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F

import gems_dropout
from accuracy import results_of
from gems_dropout.ops.attention.attending import Operands, Saved, problem_of
from gems_dropout.ops.sdpa import fused_backends
from gems_dropout.ops.sdpa.calls import Backend, SdpaCall
from gems_dropout.runtime.reasons import NO_ATTENTION_KERNEL, NOT_QUICKER
from gems_dropout.runtime.replayers.planned_function import from_planner
from helpers import DEVICE, DTYPES, assert_same, generator_at, reasons, saved_by, served, values
from sdpa import (
    BACKENDS,
    KERNELS,
    NAME,
    assert_defined,
    aten,
    by_atens_op,
    by_sdpa,
    defined,
    defined_weights,
    operands,
    relative_errors,
    serving,
    stocks_keep,
    weights_shape,
)

pytestmark = pytest.mark.scaled_dot_product_attention

P, SEED, OFFSET = 0.3, 2**63 + 11, 2**33 + 12
every_way = pytest.mark.parametrize("way", [by_sdpa, by_atens_op], ids=["sdpa", "aten"])
every_backend = pytest.mark.parametrize("backend", BACKENDS)
with_a_bias = pytest.mark.parametrize("backend", ["efficient", "math"])


def halves(*sizes, **options):
    return operands(*sizes, **{"depth": 64, "dtype": torch.float16} | options)


def pair(backend, way=by_sdpa, *, mask=None, **settings):
    def seeded(q, k, v, bias=mask):
        advance = stocks_keep(backend, weights_shape({"q": q, "k": k}), P, SEED, OFFSET)[1]
        with generator_at(SEED, OFFSET) as generator:
            output = way(backend, q, k, v, bias, p=P, **settings)
            assert generator.get_offset() == OFFSET + advance
        return output

    def exact(q, k, v, bias=mask):
        keep = stocks_keep(backend, weights_shape({"q": q, "k": k}), P, SEED, OFFSET)[0]
        diagonal = (k.shape[-2] - q.shape[-2]) * (backend == "flash")
        return defined(q, k, v, bias, keep=keep, p=P, diagonal=diagonal, **settings)

    return seeded, exact


def assert_served(functions, tensors):
    with serving():
        assert_defined(*functions, tensors)
    assert served(NAME) == 1 and not reasons(NAME)


@every_way
@every_backend
@pytest.mark.parametrize("causal", [False, True])
def test_stocks_mask_and_advance(launches, backend, way, causal):
    assert_served(pair(backend, way, causal=causal, scale=0.2), halves((2, 1), 140, 140))
    assert set(launches) >= KERNELS


@every_way
@with_a_bias
@pytest.mark.parametrize("shape", [(2, 2, 20, 35), (1, 2, 20, 35), (2, 1, 1, 35), (20, 40)], ids=str)
def test_a_bias_gets_its_gradient(backend, way, shape):
    assert_served(pair(backend, way), halves(keys=shape[-1], bias=shape))


@with_a_bias
@pytest.mark.parametrize("shape", [(2, 1, 1, 35), (2, 2, 20, 35), (20, 35)], ids=str)
def test_a_bool_mask(backend, shape):
    assert_served(pair(backend, mask=values(*shape) > -1), halves(keys=35))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16], ids=str)
def test_a_mask_for_whole_queries(dtype):
    assert_served(pair("math", mask=(values(2, 1, 20, 1) > -1).to(dtype).expand(2, 2, 20, 40)), halves())


@with_a_bias
def test_fp32_and_values_of_another_head_dimension(backend):
    assert_served(pair(backend), operands(depth=32, width=48))


@pytest.mark.parametrize("keys", [33, 34], ids=["odd", "even"])
@pytest.mark.parametrize("batch", [(), (3,), (1, 3, 1)], ids=str)
def test_the_math_backend_at_any_rank_and_vector_width(batch, keys):
    assert_served(pair("math"), halves(batch, 5, keys))


@every_way
@pytest.mark.parametrize("backend", ["flash", "math"])
@pytest.mark.parametrize("heads", [1, 2])
def test_grouped_heads(backend, way, heads):
    assert_served(pair(backend, way), halves((2, 6), shared=(2, heads)))


def test_flashs_own_op_aligns_causal_with_the_last_key():
    assert_served(pair("flash", by_atens_op, causal=True), halves((1, 2), 70, 200))


def test_a_permuted_bias_as_t5_has_it_is_never_expanded(launches):
    tensors = halves((3, 2), bias=(20, 40, 2))
    tensors["bias"] = tensors["bias"].permute(2, 0, 1)[None]
    assert_served(pair("math"), tensors)
    assert "dropout_attention_bias_kernel" in launches


@every_backend
def test_nothing_of_the_scores_size_is_saved(backend):
    tensors = {name: each.requires_grad_() for name, each in halves((2, 2), 200, 200).items()}
    mask = None if backend == "flash" else (values(2, 1, 1, 200) > -1).expand(2, 1, 200, 200)
    with serving():
        saved = saved_by(lambda: pair(backend, mask=mask)[0](**tensors))
    assert max(each.untyped_storage().nbytes() for each in saved) == tensors["q"].nbytes and served(NAME)


@with_a_bias
def test_what_stock_does_not_save_may_be_written_before_backward(backend):
    def writing(q, k, v):
        tensors, mask = [each.clone() for each in (q, k, v)], values(2, 1, 1, 40) > -1
        output = pair(backend, mask=mask)[0](*tensors)
        for each in [mask, *tensors] if backend == "math" else [mask]:
            each.zero_()
        return output.mul_(1) if backend == "math" else output

    assert_served((writing, pair(backend, mask=values(2, 1, 1, 40) > -1)[1]), halves())


def test_the_math_op_returns_its_weights_and_takes_their_gradient():
    def ours(q, k, v, bias):
        with generator_at(SEED):
            return aten._scaled_dot_product_attention_math(q, k, v, bias, P)

    def exact(q, k, v, bias):
        weights = defined_weights(q, k, bias, keep=stocks_keep("math", (2, 2, 20, 40), P, SEED)[0], p=P)
        return weights @ v, weights

    tensors = operands(bias=(40,))
    assert_served((ours, exact), tensors)
    only_weights = [
        lambda q, f=f: f(**{name: each.to(q) for name, each in tensors.items()} | {"q": q})[1] for f in (ours, exact)
    ]
    with serving():
        assert_defined(*only_weights, {"q": tensors["q"]})


def second_derivative(function):
    def gradients(q, k, v, bias=None):
        tensors = [each for each in (q, k, v, bias) if each is not None]
        return torch.autograd.grad(function(q, k + q.mean(), v, bias).square().sum(), tensors, create_graph=True)

    return gradients


@pytest.mark.parametrize(
    ("backend", "bias"), [("math", (2, 1, 35)), ("math", (2, 2, 20, 35)), ("efficient", (20, 35)), ("flash", None)]
)
def test_a_second_derivative(backend, bias):
    tensors = halves(keys=35) if backend == "flash" else operands(keys=35, depth=32, bias=bias)
    with serving():
        errors = relative_errors(*map(second_derivative, pair(backend)), tensors)
    assert served(NAME) == 1 and all(each < (5e-3 if backend == "flash" else 1e-5) for each in errors.values()), errors


@pytest.mark.parametrize("shape", [(1, 35), (20, 1), (2, 1, 20, 35)], ids=str)
def test_a_second_derivative_under_a_bool_mask(shape):
    ways = pair("math", mask=values(*shape) > -0.5)
    with serving():
        errors = relative_errors(*map(second_derivative, ways), operands(keys=35, depth=32))
    assert served(NAME) == 1 and all(each < 1e-5 for each in errors.values()), errors


@every_backend
def test_making_a_graph_of_the_gradients_takes_the_kernels_and_a_batch_of_them_the_formula(launches, backend):
    leaves = [each.requires_grad_() for each in halves().values()]
    with serving():
        output = pair(backend)[0](*leaves)
    launches.clear()
    expected = torch.autograd.grad(output, leaves, output.detach(), create_graph=True)
    assert set(launches) == KERNELS - {"dropout_attention_kernel"}
    batched = torch.autograd.grad(output, leaves, output.detach()[None], is_grads_batched=True)
    torch.testing.assert_close([each[0] for each in batched], list(expected), rtol=5e-3, atol=5e-3)


@every_way
@every_backend
def test_gradients_repeat_bit_for_bit_and_are_the_same_either_way(backend, way):
    tensors = halves((1, 2), 140, 140)
    with serving():
        first, second = (list(results_of(pair(backend, way)[0], tensors).values()) for _ in range(2))
        assert_same(first, second)
        if backend != "math":  # That op takes a second pass for its weights.
            assert_same(first, list(results_of(pair(backend)[0], tensors).values()))


@pytest.mark.parametrize("backend", ["flash", "efficient"])
def test_the_fused_ops_results_are_laid_out_as_compilers_expect(backend):
    def layouts(device):
        q, k, v = (each.transpose(1, 2).contiguous().transpose(1, 2).to(device) for each in halves(keys=35).values())
        if backend == "flash":
            results = aten._scaled_dot_product_flash_attention(q, k, v, P)
            rest = (*results[:6], P, False, *results[6:8])
            gradients = aten._scaled_dot_product_flash_attention_backward(q, q, k, v, *rest)
        else:
            bias = q.new_zeros(2, 2, 20, 40)[..., :35]
            results = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, P)
            gradients = aten._scaled_dot_product_efficient_attention_backward(q, q, k, v, bias, *results, P, [True] * 4)
        return [
            (each.shape, each.stride(), each.dtype) if torch.is_tensor(each) else each
            for each in (*results, *gradients)
        ]

    with serving():
        assert layouts(DEVICE) == layouts("meta") and served(NAME) == 1


def test_the_efficient_op_without_a_logsumexp():
    with serving(), generator_at(SEED, OFFSET):
        output, logsumexp, *draw = aten._scaled_dot_product_efficient_attention(*halves().values(), None, False, P)
    assert logsumexp.shape == (2, 2, 0) and [int(each) % 2**64 for each in draw] == [SEED, OFFSET]
    torch.testing.assert_close(output, pair("efficient")[1](**halves()), rtol=5e-3, atol=5e-3)


@pytest.mark.interpreter
@pytest.mark.parametrize("backend", ["flash", "efficient"])
def test_a_backward_op_reads_no_draw_that_is_not_one(backend):
    (q, k, v), logsumexp, wrong = halves().values(), values(2, 2, 32), torch.zeros(3)
    with serving(), pytest.raises(NotImplementedError, match="no stock CPU kernel"):
        if backend == "flash":
            aten._scaled_dot_product_flash_attention_backward(
                q, q, k, v, q, logsumexp, None, None, 20, 40, P, False, wrong, wrong
            )
        else:
            aten._scaled_dot_product_efficient_attention_backward(
                q, q, k, v, None, q, logsumexp, wrong, wrong, P, [True] * 4
            )


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.scaled_dot_product_attention(*operands(dtype=torch.float64).values(), dropout_p=P),
        lambda: F.scaled_dot_product_attention(*operands((2,), depth=320).values(), dropout_p=P),
        lambda: F.scaled_dot_product_attention(*operands((1,), shared=(2,)).values(), dropout_p=P),
    ],
    ids=["fp64", "wide", "more keys"],
)
def test_what_no_kernel_takes_gets_stocks_bits(call):
    results = []
    for attention in (False, True):
        with generator_at(SEED), serving(attention=attention):
            results.append(call())
    assert_same(*results)
    assert gems_dropout.stats()[NAME].stock_calls == {NO_ATTENTION_KERNEL: 1} and served("dropout") == 2


def test_on_a_gpu_that_was_not_timed_flash_is_left_alone(set_chip):
    set_chip(is_hopper=False)
    with serving():
        by_sdpa("efficient", **halves(), p=P)
        with contextlib.suppress(NotImplementedError):  # A CPU has no kernel to fall back to.
            by_atens_op("flash", **halves(), p=P)
    assert gems_dropout.stats()[NAME] == gems_dropout.OpStats(1, {NOT_QUICKER: 1})


# Beside live stock


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("case", ["plain", "causal", "biased", "one key", "peaked"])
def test_error_is_at_most_twice_that_of_stocks_fused_backends(dtype, case):
    backend = "flash" if case in ("plain", "causal") and dtype != torch.float32 else "efficient"
    tensors = operands(
        (2, 3), 333, 1 if case == "one key" else 333, 64, dtype, bias=(1, 3, 333, 333) if case == "biased" else None
    )
    mask = 40 * (torch.arange(333, device=DEVICE) == 0).to(dtype)[None] if case == "peaked" else None
    functions = pair(backend, mask=mask, causal=case == "causal")
    theirs = relative_errors(*functions, tensors)
    with serving():
        ours = relative_errors(*functions, tensors)
    assert served(NAME) == 1 and all(ours[name] <= 2 * each for name, each in theirs.items()), (ours, theirs)


@pytest.mark.gpu
@every_backend
@pytest.mark.parametrize("layout", ["contiguous", "heads inside", "packed"])
def test_strides_are_stocks(backend, layout):
    packed = values(2, 20, 3, 2, 64, dtype=torch.float16).permute(2, 0, 3, 1, 4)
    arranged = {"contiguous": torch.Tensor.contiguous, "heads inside": torch.Tensor.clone, "packed": lambda each: each}
    tensors = {name: arranged[layout](each) for name, each in zip("qkv", packed, strict=True)}
    theirs = pair(backend)[0](**tensors)
    with serving():
        assert pair(backend)[0](**tensors).stride() == theirs.stride() and served(NAME) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flash", "efficient"])
@pytest.mark.parametrize("ours", ["forward", "backward"])
def test_either_direction_of_a_fused_op_may_be_stocks(launches, backend, ours):
    seeded, exact = pair(backend, by_atens_op)

    def forward(**tensors):
        with serving(attention=ours == "forward"):
            return seeded(**tensors)

    with serving(attention=ours == "backward"):
        assert_defined(forward, exact, halves(keys=35))
    assert ("dropout_attention_keys_kernel" in launches) == (ours == "backward")
    assert bool(served(NAME)) == (ours == "forward")


def test_as_in_a_graph_the_efficient_ops_pass_their_draw_on_the_device():
    class AsIfCaptured(SdpaCall):
        def draw(self, draft):
            mask, draft.is_captured = super().draw(draft), True
            return mask

    def plan_forward(draft, *factors):
        return fused_backends.plan_efficient(draft, call_on(factors), computes_logsumexp=True)

    def plan_backward(draft, output, logsumexp, seed, offset, *factors):
        options = {"draw": (seed, offset), "is_draw_on_host": False, "bias_needs_grad": False}
        return fused_backends.plan_efficient_backward(
            draft, call_on(factors), output, Saved(logsumexp, output), **options
        )

    def call_on(factors):
        specs = Operands(*factors, None)
        return AsIfCaptured(Backend.EFFICIENT_ATTENTION, specs, problem_of(specs, diagonal=None), P, 0.125)

    tensors = [each.requires_grad_() for each in halves().values()]
    with generator_at(SEED, OFFSET), torch.no_grad():
        results = from_planner("forward", plan_forward)(None, *tensors)
        found = from_planner("backward", plan_backward)(None, *results, *tensors)[:3]
    assert [each.item() % 2**64 for each in results[2:]] == [SEED, OFFSET]
    with serving():
        assert_same(found, torch.autograd.grad(pair("efficient", by_atens_op)[0](*tensors), tensors, results[0]))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flash", "efficient"])
def test_memory_at_32768_tokens(backend):
    tensors = halves((1, 4 if backend == "flash" else 1), 32768, 32768, bias=None if backend == "flash" else (1, 32768))
    leaves, attend = [each.requires_grad_() for each in tensors.values()], functools.partial(by_sdpa, backend, p=P)
    with serving():
        # The self-check takes memory too.
        attend(*[each[..., :8, :] if each.dim() > 2 else each[:, :8] for each in leaves])
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        output = attend(*leaves)
        torch.autograd.grad(output, leaves, output)
    assert served(NAME) == 2 and torch.cuda.max_memory_allocated() - before < 6 * leaves[0].nbytes + 2**27
