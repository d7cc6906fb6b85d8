"""A call that differs from a warm one in a single respect gets a plan of its own."""

import contextlib
import functools
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gems_dropout
from gems_dropout import functional
from gems_dropout.ops.common.redrawing import Keeps, Serving
from gems_dropout.rng.stock_stream import Revision
from gems_dropout.runtime.language import tl
from gems_dropout.runtime.plan import H100, Draft, TensorSpec
from gems_dropout.runtime.replayers.planned_function import forget_plans
from gems_dropout.stock.table import OPS
from helpers import DEVICE, assert_same, values


def outcome(*, shape=(8, 8), strides=(8, 1), offset=0, dtype=torch.float32, p=0.3, needs_grad=True, **setting):
    around, mode = setting.pop("around", lambda drop, input: drop(input)), setting.pop("mode", contextlib.nullcontext)
    input = values(256, dtype=dtype).as_strided(shape, strides, offset).requires_grad_(needs_grad)
    gems_dropout.reset_stats()
    torch.manual_seed(1)  # `generator_at` would empty the cache of plans.
    with gems_dropout.use_gems(**{"min_elements": 0} | setting), mode():
        output = around(lambda input: torch.dropout(input, p, True), input)
    return output, output.stride(), output.requires_grad, dict(gems_dropout.stats())


CHANGES = {
    "shape": {"shape": (4, 8)},
    "strides": {"strides": (1, 8)},
    "alignment": {"offset": 1},
    "dtype": {"dtype": torch.float64},
    "p": {"p": 0.6},
    "needing a gradient": {"needs_grad": False},
    "grad mode": {"mode": torch.no_grad},
    "hooks": {"around": functools.partial(checkpoint, use_reentrant=False)},
    "min_elements": {"min_elements": 65},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_warm_plan_is_not_taken_for_another_call(change):
    cold = outcome(**CHANGES[change])
    forget_plans()
    other = outcome()
    assert_same(outcome(**CHANGES[change]), cold)
    assert other[1:] != cold[1:] or not torch.equal(other[0], cold[0])


def test_backward_frees_what_was_saved():
    input = values(4, 8).requires_grad_().clone()
    output, memory = functional.fused_dropout(input, activation="gelu"), weakref.ref(input.untyped_storage())
    del input
    assert memory() is not None
    output.sum().backward()
    gc.collect()
    assert memory() is None
    with pytest.raises(RuntimeError, match="second time"):
        output.sum().backward()


def constants_in(part):
    if isinstance(part, tuple):
        return [each for item in part for each in constants_in(item)]
    return [part.value] if isinstance(part, tl.constexpr) else []


@pytest.mark.parametrize(("stride", "is_far"), [(2**20, False), (2**31, True)])
def test_a_few_elements_that_lie_far_apart_get_64_bit_indices(stride, is_far):
    input = TensorSpec(0, torch.float16, (3, 8), (stride, 1))
    plan = OPS["dropout"].plan(
        Draft(H100, DEVICE, 3), Serving(Revision.BLOCK_PER_VISIT, Keeps.NOTHING), input, 0.1, True
    )
    assert any(each is tl.int64 for each in constants_in(plan.launches[0].arguments)) == is_far
