"""The tests that ops of one kind share. Each op's own file inherits them."""

import contextlib
import functools
import math

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import gems_dropout
import recordings
import reference
from gems_dropout import ops
from gems_dropout.rng import stock_stream
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.reasons import KERNEL_FAILED
from gems_dropout.runtime.replayers import loaded_plan
from gems_dropout.runtime.replayers.planned_function import forget_plans
from gems_dropout.stock import selfcheck
from gems_dropout.stock.table import OPS
from helpers import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    ON_GPU,
    ROOT,
    THREADS,
    arrangements,
    assert_like_stock,
    assert_same,
    generator_at,
    leaf,
    probabilities,
    rng_state,
    saved_by,
    served,
    shapes,
    values,
    with_gradient,
)

_, GOLDEN = recordings.read(ROOT / "tests/golden/stock_cuda.jsonl")
RECORDED_THREADS = 132 * 2048


def assert_golden(recorded_op, dtype, dropout, served_op):
    if ON_GPU and THREADS != RECORDED_THREADS:
        pytest.skip("recorded on a GPU of another size")
    cases = [case for case in GOLDEN if case["op"] == recorded_op and getattr(torch, case["dtype"]) == dtype]
    if not cases:
        pytest.skip("not recorded in this dtype")
    for case in cases:
        with gems_dropout.use_gems(min_elements=0), generator_at(case["seed"], case["offset"], RECORDED_THREADS) as rng:
            found = recordings.replay(case, dropout, DEVICE) | {"offset_after": rng.get_offset()}
        if served_op == recorded_op + "_":
            del found["out_strides"]
        assert found == {name: case[name] for name in found}, case
    assert served(served_op) == len(cases)


def assert_refused(error, match, call, input):
    before = input.clone(), rng_state()
    with pytest.raises(error, match=match):
        call(input)
    assert_same((input, rng_state()), before)


def assert_differentiable_as_atens(launcher, aten, *, has_tangents=True):
    """First and second derivatives of a branch beside its input, and forward AD. The reference is the backend's op."""

    def derivatives(op, dtype):
        torch.manual_seed(1)
        input = leaf(6, 8, 4, dtype=dtype)
        loss = (input + op(input * 1)).square().sum()
        (first,) = torch.autograd.grad(loss, input, retain_graph=True)
        (again,) = torch.autograd.grad(loss, input, create_graph=True)
        return first, again, *torch.autograd.grad(again.square().sum(), input)

    def tangent(op):
        torch.manual_seed(1)
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(op(forward_ad.make_dual(values(6, 8, 4), values(6, 8, 4, seed=1)))))

    for dtype in (torch.float32, torch.bfloat16):
        with contextlib.nullcontext() if ON_GPU else gems_dropout.use_gems():
            expected = derivatives(aten, dtype)
        assert_same(derivatives(launcher, dtype), expected)
    if has_tangents:
        assert_same(tangent(launcher), tangent(aten))


class DropoutContract:
    """For the ops whose backward regenerates the mask."""

    name: str

    @property
    def inplace(self):
        return self.name.endswith("_")

    @property
    def least_rank(self):
        return 2 if self.name.startswith("feature") else 0

    def assert_matches(self, make_input, p, grad=None):
        """With the reference, and on a GPU with live stock too, which also settles the gradient's strides."""

        def run(op):
            base = make_input().detach().requires_grad_()
            # A non-leaf with the same strides and alignment.
            memory = base.as_strided((base.untyped_storage().nbytes() // base.element_size(),), (1,), 0).detach()
            input = memory.requires_grad_().clone().as_strided(base.shape, base.stride(), base.storage_offset())
            with generator_at(2**63 + 11, 2**34 - 4) as generator:
                output, advance = op(input)
                advance += generator.get_offset() - (2**34 - 4)
            assert (output is input) == self.inplace
            incoming = values(*input.shape, dtype=input.dtype, seed=1) if grad is None else grad
            (gradient,) = torch.autograd.grad(output, memory if self.inplace else input, incoming)
            return output, gradient, advance, output.stride(), gradient.stride()

        def aten(input):
            return getattr(torch, self.name)(input, p, True), 0

        gems_dropout.reset_stats()
        with gems_dropout.use_gems(min_elements=0):
            actual = run(aten)
        assert served(self.name) == 1
        gpu = reference.Gpu(2**63 + 11, 2**34 - 4, THREADS)
        assert_same(actual[:4], run(lambda input: reference.stock_dropout(self.name, input, p, gpu))[:4])
        if ON_GPU:
            assert_same(actual, run(aten))

    @pytest.mark.once
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_recorded_cases(self, dtype):
        # In place, the alpha ops draw and round as they do out of place.
        recorded = self.name.removesuffix("_") if "alpha" in self.name else self.name
        assert_golden(recorded, dtype, getattr(torch, self.name), self.name)

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_generated_calls(self, dtype):
        @hypothesis.settings(max_examples=10)
        @hypothesis.given(shapes(self.least_rank), probabilities, st.data())
        def check(shape, p, data):
            place = data.draw(arrangements(len(shape), overlapping=not self.inplace))
            grad = data.draw(arrangements(len(shape))).tensor(shape, dtype, seed=1)
            self.assert_matches(lambda: place.tensor(shape, dtype), p, grad)

        check()

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_values_land_in_their_places_and_the_gradient_may_lie_otherwise(self, layout):
        tensor = functools.partial(values, 4, 8, 6, 16, dtype=torch.bfloat16)
        if not (self.inplace and layout == "expanded"):
            self.assert_matches(lambda: LAYOUTS[layout](tensor()), 0.3)
        self.assert_matches(tensor, 0.3, LAYOUTS[layout](tensor(seed=1)))

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_the_gradient_has_stocks_strides(self, layout):
        def strides():
            input = LAYOUTS["transposed"](leaf(2, 4, 3, 8)).clone()
            before = input if not self.inplace else input.clone()
            output = getattr(torch, self.name)(before, 0.3, True)
            return torch.autograd.grad(output, input, grad)[0].stride()

        grad = LAYOUTS[layout](values(2, 4, 3, 8, seed=1))
        expected = strides()
        if self.name == "dropout" and not ON_GPU:  # The one op that stock computes in another way on a CPU.
            is_channels_last = layout.startswith("channels_last")
            expected = (96, 1, 32, 4) if is_channels_last else (96, 24, 8, 1)
        with gems_dropout.use_gems(min_elements=0):
            assert strides() == expected and served(self.name) == 1

    @pytest.mark.parametrize(("dtype", "extra"), [(torch.float16, 8), (torch.float32, 2), (torch.float64, 1)])
    def test_threads_draw_several_blocks(self, dtype, extra):
        self.assert_matches(lambda: values(9 * THREADS + extra, 1, dtype=dtype), 0.015)

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_dropped_infinities_become_nan_and_subnormals_survive(self, dtype):
        limits = torch.finfo(dtype)
        special = [math.inf, -math.inf, math.nan, -1, limits.tiny / 4, limits.max, -0.0, 0.0]
        input = torch.tensor(special, dtype=dtype, device=DEVICE).repeat(64, 1)
        self.assert_matches(lambda: input, 0.1)
        with gems_dropout.use_gems(min_elements=0):
            assert getattr(torch, self.name)(input.clone(), 1.0, True)[:, :3].isnan().all()

    def test_nothing_is_saved(self, backend):
        input = leaf(4, 8, 16).clone()
        assert saved_by(lambda: getattr(torch, self.name)(input, 0.5, True)) == []
        stock_bytes = {"dropout": 512}.get(self.name, 4 * (32 if self.least_rank else 512))
        assert gems_dropout.stats()[self.name].bytes_not_saved == stock_bytes

    @pytest.mark.parametrize("order", [(0, 1), (1, 0)])
    def test_backward_uses_its_own_forward_when_calls_interleave(self, order):
        def program(op):
            inputs = leaf(10, 10), leaf(10, 20)
            outputs = op(inputs[0].clone(), 0.75, True), op(inputs[1].clone(), 0.5, True)
            return outputs, [torch.autograd.grad(outputs[at].sum(), inputs[at]) for at in order]

        assert_like_stock(program, self.name)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    def test_double_backward(self, dtype):
        def program(op):
            input = leaf(6, 8, 4, dtype=dtype)
            (grad,) = torch.autograd.grad(op(input.clone(), 0.3, True).square().sum(), input, create_graph=True)
            return grad, torch.autograd.grad(grad.square().sum(), input)

        assert_like_stock(program, self.name)

    @pytest.mark.parametrize("create_graph", [False, True])
    def test_a_checkpoint_gets_stocks_tensor_and_changes_no_bit(self, backend, create_graph):
        def run(function):
            torch.manual_seed(1)
            output = function(input)
            return output, torch.autograd.grad(output, input, values(6, 8, 4, seed=1), create_graph=create_graph)

        def layer(input):
            return getattr(torch, self.name)(input.clone(), 0.3, True)

        input = leaf(6, 8, 4)
        checkpointed = run(lambda input: checkpoint(layer, input, use_reentrant=False))
        assert (served(self.name), gems_dropout.stats()[self.name].bytes_not_saved) == (2, 0)
        assert_same(checkpointed, run(layer))

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_plain_operations_give_the_kernels_backward_and_rebuilt_output(self, backend, monkeypatch, dtype):
        def gradient(before_backward):
            input = leaf(3, 4, 6, dtype=dtype)
            with generator_at(5), gems_dropout.recompute_outputs():
                loss = getattr(torch, self.name)(hidden := input.clone(), 0.3, True).square().sum()
            forget_plans()
            before_backward()
            return torch.autograd.grad(loss, input), hidden

        def decline(launch, *rest):
            declined.append(launch)
            raise Declined(KERNEL_FAILED)

        monkeypatch.setattr(selfcheck, "verdicts", dict(selfcheck.verdicts))
        declined, expected = [], gradient(lambda: None)
        assert_same(gradient(lambda: monkeypatch.setattr(loaded_plan, "_load", decline)), expected)
        assert declined

    def test_a_batch_of_gradients_shares_the_mask(self, backend):
        input, grads = leaf(6, 8, 4), values(3, 6, 8, 4, seed=1)
        output = getattr(torch, self.name)(input.clone(), 0.5, True)
        apart = [torch.autograd.grad(output, input, grad, retain_graph=True)[0] for grad in grads]
        assert_same(torch.autograd.grad(output, input, grads, is_grads_batched=True)[0], torch.stack(apart))
        assert served(self.name) == 1

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_without_autograd(self, mode):
        assert_like_stock(mode()(lambda op: op(values(6, 8, 4), 0.3, True)), self.name)

    @pytest.mark.parametrize("needs_grad", [False, True])
    def test_the_version_moves_only_in_place(self, backend, needs_grad):
        input = values(4, 8).requires_grad_(needs_grad).clone()
        version = input._version
        output = getattr(torch, self.name)(input, 0.5, True)
        assert (input._version > version) == (output.data_ptr() == input.data_ptr()) == self.inplace
        assert served(self.name) == 1

    @pytest.mark.parametrize(("shape", "p", "train"), [((4, 8), 0.5, False), ((4, 8), 0.0, True), ((0, 8), 0.5, True)])
    def test_eval_p_0_and_empty_give_the_input_itself(self, backend, shape, p, train):
        input, state = values(*shape), rng_state()
        assert getattr(torch, self.name)(input, p, train) is input
        assert_same(rng_state(), state)

    def test_p_1_is_stocks(self):
        assert_like_stock(lambda op: op(values(4, 8), 1.0, True), self.name, reason="nothing to draw")

    @pytest.mark.parametrize("p", [-0.1, 1.1, math.nan])
    def test_a_bad_p_is_refused(self, backend, p):
        assert_refused(RuntimeError, "probability", lambda x: getattr(torch, self.name)(x, p, True), values(4, 8))

    def test_integers_are_refused_as_stock_refuses_them(self):
        input, op = torch.ones(4, 8, dtype=torch.int32, device=DEVICE), getattr(torch, self.name)
        with pytest.raises(RuntimeError) as refusal:
            op(input.clone(), 0.5, True)
        with gems_dropout.use_gems(min_elements=0):
            assert_refused(refusal.type, str(refusal.value)[:20], lambda x: op(x, 0.5, True), input)


class NoiseContract(DropoutContract):
    """For those that stock computes with a noise tensor, each of which has a launcher in `ops`."""

    def test_the_launcher_and_its_twin_match_the_reference(self, launches):
        for name in {self.name, self.name.removesuffix("_") + "_", self.name.removesuffix("_")} - {"dropout"}:
            input = values(5, 7, 3)
            expected, advance = reference.stock_dropout(name, input.clone(), 0.4, reference.Gpu(3, 8, THREADS))
            with generator_at(3, 8) as generator:
                output = getattr(ops, name)(input, 0.4)
            assert_same((output, generator.get_offset()), (expected, 8 + advance))
            assert (output is input) == bool(input._version) == name.endswith("_")
        assert launches

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_the_formula_has_stocks_roundings(self, dtype):
        input, gpu = values(5, 7, 3, dtype=dtype), reference.Gpu(3, 8, THREADS)
        ones = torch.ones_like(input).requires_grad_()
        _, kept = with_gradient(lambda x: reference.stock_dropout(self.name, x * 1, 0.4, gpu)[0], ones)
        output = OPS[self.name].noise.arithmetic(0.4, dtype).formula(kept != 0, input)
        assert_same(output, reference.stock_dropout(self.name, input, 0.4, gpu)[0])

    def test_the_launchers_edges_draw_nothing(self):
        op, input, state = getattr(ops, self.name), values(4, 8), rng_state()
        assert op(input, 0.5, False) is op(input, 0.0) is input
        assert op(input[:0], 0.5).shape == (0, 8)
        assert_same((op(input.clone(), 1.0), rng_state()), (input * 0, state))

    def test_the_launcher_checks_its_arguments(self):
        op = getattr(ops, self.name)
        assert_refused(RuntimeError, "probability", lambda x: op(x, math.nan), values(4, 8))
        assert_refused(RuntimeError, "floating-point", lambda x: op(x, 0.5), values(4, 8).long())
        assert_refused(RuntimeError, "meta", lambda x: op(x.to("meta"), 0.5), values(4, 8))
        assert_refused(RuntimeError, "ordinary", lambda x: op(x.to_sparse(), 0.5), values(4, 8))

    def test_the_launcher_has_atens_derivatives(self):
        assert_differentiable_as_atens(
            lambda x: getattr(ops, self.name)(x, 0.3), lambda x: getattr(torch, self.name)(x, 0.3, True)
        )
        input = leaf(4, 8)
        for p, factor in ((1.0, 0.0), (0.0, 1.0)):
            (grad,) = torch.autograd.grad(getattr(ops, self.name)(input * 1, p).sum(), input)
            assert_same(grad, torch.full_like(input, factor))

    def test_noise_that_stock_draws_in_parts_goes_to_stock(self, monkeypatch):
        assert_like_stock(lambda op: op(values(2, 8), 0.5, True), self.name)  # The self-check must not meet the limit.
        monkeypatch.setattr(stock_stream, "MAX_NOISE_BYTES", 64)
        ops_and_torch = [getattr(namespace, self.name) for namespace in (ops, torch)]
        assert_same(*[(torch.manual_seed(1), op(values(4, 8), 0.5, True))[1] for op in ops_and_torch])
        assert_like_stock(lambda op: op(values(4, 8), 0.5, True), self.name, reason="more than 2 GiB of noise")


class InPlaceContract:
    @pytest.mark.parametrize(
        ("make", "message"),
        [
            (lambda: values(1, 8).expand(4, 8), "more than one element"),
            (lambda: leaf(4, 8), "leaf Variable"),
            (lambda: leaf(4, 8)[1:], "view of a leaf"),
            (lambda: leaf(4, 8).clone().split(2)[0], "multiple views"),
        ],
    )
    def test_a_write_that_stock_refuses_changes_nothing(self, backend, make, message):
        assert_refused(RuntimeError, message, lambda x: getattr(torch, self.name)(x, 0.5, True), make())
        assert_refused(RuntimeError, "Clone", lambda x: getattr(ops, self.name)(x, 0.5), make())

    def test_an_inference_tensor_is_refused_outside_inference_mode(self, backend):
        with torch.inference_mode():
            input = values(4, 8).clone()
        assert_refused(RuntimeError, "inference", lambda x: getattr(ops, self.name)(x, 0.5), input)
        assert_refused(RuntimeError, "inference", lambda x: getattr(torch, self.name)(x, 0.5, True), input)

    def test_the_launcher_refuses_overlap(self):
        op = getattr(ops, self.name)
        assert_refused(RuntimeError, "more than one element", lambda x: op(x, 0.5), values(1, 8).expand(4, 8))


class FeatureContract:
    @pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
    def test_seven_by_seven_maps(self, layout):
        self.assert_matches(lambda: LAYOUTS[layout](values(8, 24, 7, 7, dtype=torch.float16)), 0.5)

    @pytest.mark.parametrize("namespace", [torch, ops])
    def test_one_dimension_is_refused(self, backend, namespace):
        op = getattr(namespace, self.name)
        assert_refused(RuntimeError, "at least 2 dimensions", lambda x: op(x, 0.5, True), values(8))


class ReturnsMaskContract:
    """`aten(input, p)` and `launcher(input, p)` take the probability of dropping."""

    name: str
    mask_type: torch.dtype

    @pytest.mark.once
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_recorded_cases(self, dtype):
        assert_golden("dropout", dtype, recordings.through_mask(is_legacy=self.name.startswith("_")), self.name)

    @hypothesis.given(shapes(), st.sampled_from(DTYPES), probabilities, st.data())
    def assert_generated(self, shape, dtype, p, data):
        input, gpu = data.draw(arrangements(len(shape))).tensor(shape, dtype), reference.Gpu(9, 12, THREADS)
        keep, advance = reference.fused_keep(input, 1 - p, gpu)
        output, _ = reference.stock_dropout("dropout", input, p, gpu)

        def run(op):
            with generator_at(9, 12) as generator:
                results = op(input, p)
            return results, [each.stride() for each in results], generator.get_offset()

        expected = (output, keep.to(self.mask_type)), [torch.empty_like(input).stride()] * 2, 12 + advance
        gems_dropout.reset_stats()
        with gems_dropout.use_gems(min_elements=0):
            assert_same(run(self.aten), expected)
        assert served(self.name) == 1
        assert_same(run(self.launcher), expected)
        if ON_GPU:
            assert_same(run(self.aten), expected)

    def test_generated_calls(self):
        self.assert_generated()

    def test_the_launcher_has_atens_derivatives(self):
        both = [lambda x, op=op: op(x, 0.25)[0] for op in (self.launcher, self.aten)]
        assert_differentiable_as_atens(*both, has_tangents=self.mask_type == torch.bool)

    def test_p_0_still_draws(self):
        with generator_at(1) as generator:
            assert_same(self.launcher(values(64), 0.0)[0], values(64))
        assert generator.get_offset() == 4

    def test_an_empty_tensor_draws_nothing(self):
        state = rng_state()
        assert [each.shape for each in self.launcher(values(0, 3), 0.5)] == [(0, 3)] * 2
        assert_same(rng_state(), state)

    @pytest.mark.parametrize("p", [-0.1, 1.1, math.nan])
    def test_the_launcher_checks_its_arguments(self, p):
        assert_refused(RuntimeError, "probability", lambda x: self.launcher(x, p), values(8))
        assert_refused(RuntimeError, "floating-point", lambda x: self.launcher(x, 0.5), values(8).long())


class ReadsMaskContract:
    name: str
    mask_type: torch.dtype

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_generated_calls(self, dtype):
        op = getattr(torch.ops.aten, self.name)

        @hypothesis.settings(max_examples=10)
        @hypothesis.given(shapes(), st.floats(0.5, 20), st.data())
        def check(shape, scale, data):
            input = data.draw(arrangements(len(shape))).tensor(shape, dtype)
            place = data.draw(arrangements(len(shape))).tensor(shape, torch.float32, seed=1)
            memory = torch.arange(place.untyped_storage().nbytes() // 4, device=DEVICE) % 7 % 3
            mask = memory.to(self.mask_type).as_strided(shape, place.stride(), place.storage_offset())
            gems_dropout.reset_stats()
            with gems_dropout.use_gems(min_elements=0):
                actual = op(input, mask, scale)
            assert served(self.name) == 1
            expected = (reference.wide(input) * mask * scale).to(dtype)
            assert_same((actual, getattr(ops, self.name)(input, mask, scale)), (expected, expected))
            if ON_GPU:
                live = op(input, mask, scale)
                assert_same((actual, actual.stride()), (live, live.stride()))

        check()

    @pytest.mark.parametrize(("layout", "strides"), [("channels_last", (96, 1, 32, 4)), ("transposed", (96, 24, 8, 1))])
    def test_the_result_keeps_channels_last_and_no_other_order(self, layout, strides):
        input = LAYOUTS[layout](values(2, 4, 3, 8))
        assert getattr(ops, self.name)(input, (input > 0).to(self.mask_type), 2.0).stride() == strides

    def test_the_launcher_has_the_derivatives_of_atens_newer_op(self):
        mask = values(6, 8, 4, seed=2) > 0
        assert_differentiable_as_atens(
            lambda x: getattr(ops, self.name)(x, mask.to(self.mask_type), 1.3),
            lambda x: torch.ops.aten.native_dropout_backward(x, mask, 1.3),
            has_tangents=False,
        )

    def test_a_mask_broadcasts_and_a_tensor_may_be_empty(self):
        input, mask = values(4, 8), (values(8, seed=1) > 0).to(self.mask_type)
        assert_same(getattr(ops, self.name)(input, mask, 2.0), input * mask * 2)
        assert getattr(ops, self.name)(input[:0], mask, 2.0).shape == (0, 8)

    @pytest.mark.parametrize("shape", [(4, 7), (3, 8), (2, 4, 8)])
    def test_a_mask_of_another_shape_is_never_read(self, shape):
        mask = torch.ones(shape, dtype=self.mask_type, device=DEVICE)
        assert_refused(RuntimeError, "must match", lambda x: getattr(ops, self.name)(x, mask, 2.0), values(4, 8))

    def test_a_mask_of_another_dtype_is_refused(self):
        assert_refused(RuntimeError, "should be", lambda x: getattr(ops, self.name)(x, x, 2.0), values(4, 8))

    @pytest.mark.gpu
    @pytest.mark.parametrize(("shape", "dtype"), [((4, 7), None), ((4, 8), torch.float32)])
    def test_the_backend_refuses_a_bad_mask_as_stock_does(self, shape, dtype):
        op, mask = getattr(torch.ops.aten, self.name), torch.ones(shape, dtype=dtype or self.mask_type, device=DEVICE)
        with pytest.raises(RuntimeError) as refusal:
            op(values(4, 8), mask, 2.0)
        with gems_dropout.use_gems(min_elements=0):
            assert_refused(RuntimeError, str(refusal.value)[:15], lambda x: op(x, mask, 2.0), values(4, 8))
