"""From each of the four calls to what the kernels take."""

import math

import torch

from gems_dropout.ops.attention.backward_kernels import Incoming, Softmax
from gems_dropout.ops.attention.forward_kernel import Written
from gems_dropout.ops.attention.launching import Launcher, Wanted
from gems_dropout.ops.attention.logits import Filling, Logits
from gems_dropout.ops.attention.problem import Problem
from gems_dropout.ops.attention.tiles import PreciseOutput
from gems_dropout.ops.common.rowwise import Spec
from gems_dropout.ops.fused.softmax_dropout_matmul.folded import FoldedBackward, FoldedCall, Folding
from gems_dropout.ops.fused.softmax_dropout_matmul.formulas import (
    AttentionBackward,
    AttentionCall,
    have_kernel_shapes,
    logits_type,
)
from gems_dropout.rng.mask import Mask
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import Draft, Ints, TensorSpec
from gems_dropout.tiling.batches import Matrices, broadcast_to, matrices

_Keyed = AttentionCall[TensorSpec] | AttentionBackward[TensorSpec]


def _matrices(tensor: Spec, frame: Ints | None = None) -> Matrices | None:
    return matrices(broadcast_to(tensor, frame) if frame else tensor) if tensor else None


def _precise(steps: Spec, units: Spec) -> PreciseOutput:
    return PreciseOutput(_matrices(steps), units, constant(steps is not None and steps.dtype == torch.int16))


def _incoming(grad: TensorSpec, grad_weights: Spec) -> Incoming:
    return Incoming(matrices(grad), _matrices(grad_weights), has_weights=constant(grad_weights is not None))


def _launcher(draft: Draft, mask: Mask, call: _Keyed) -> Launcher:
    if not have_kernel_shapes(call.input, call.values, call.bias) or call.dtype == torch.float64:
        raise Declined("no kernel takes these shapes or fp64")
    return Launcher(draft, mask, Problem(call.input.shape, call.values.shape[-1], call.dtype, call.tf32))


def _logits(call: _Keyed) -> Logits:
    scores, bias, filling = call.input, _matrices(call.bias, call.input.shape), Filling()
    if bias and bias.pointer.dtype == torch.bool:
        filling, bias = Filling(bias, fills_if=constant(False), is_first=constant(False), value=-math.inf), None
    narrow_steps = 2 if logits_type(scores, call.bias) == scores.dtype else 1
    scale = None if call.scale == 1 else call.scale
    return Logits(matrices(scores), scale=scale, bias=bias, filling=filling, narrow_steps=constant(narrow_steps))


def forward(draft: Draft, mask: Mask, call: AttentionCall[TensorSpec], output: TensorSpec, *others: Spec) -> None:
    weights, tops, inverses, steps, units = others
    written = Written(dropped=_matrices(weights), tops_ptr=tops, inverses_ptr=inverses)
    precise = _precise(steps, units)
    _launcher(draft, mask, call).forward(output, written, precise, _logits(call), call.values)


def _check_saved(call: AttentionBackward[TensorSpec]) -> None:
    """The library op's callers may pass anything."""
    rows, weights = call.input.shape[:-1], call.grad_weights or call.input
    are_per_row = all(
        each.shape == rows and each.dtype == torch.float32 for each in (call.tops, call.inverses, call.units)
    )
    are_like_output = call.grad.shape == call.steps.shape == (*rows, call.values.shape[-1])
    if not (are_per_row and are_like_output and weights.shape == call.input.shape):
        raise RuntimeError("a fused kernel needs gradients and saved tensors that go with its forward's results")


def backward(draft: Draft, mask: Mask, call: AttentionBackward[TensorSpec], *results: Spec) -> None:
    launcher, (grad_input, grad_values, grad_bias) = _launcher(draft, mask, call), results
    _check_saved(call)
    launcher.backward(
        Wanted(grad_values, [(grad_bias, call.input.shape), (None, ())], scores=grad_input),
        _incoming(call.grad, call.grad_weights),
        _precise(call.steps, call.units),
        Softmax(_logits(call), tops_ptr=call.tops, inverses_ptr=call.inverses),
        call.values,
    )


def _scale_and_filling(steps: Folding, mask: Spec, filler: Spec = None) -> Logits:
    """All that backward needs of the logits."""
    filling = Filling(
        mask=_matrices(mask, steps.mask_frame),
        fills_if=constant(steps.fills_if),
        is_first=constant(steps.fills_first),
        value=None if filler else steps.filler,
        value_ptr=filler,
    )
    return Logits(
        scale=None if steps.scale == 1 else steps.scale, filling=filling, narrow_steps=constant(steps.narrow_steps)
    )


def folded_forward(draft: Draft, mask: Mask, call: FoldedCall[TensorSpec], output: TensorSpec, *others: Spec) -> None:
    steps, (weights, signed, precise_steps, precise_units) = call.steps, others
    logits = _scale_and_filling(steps, call.mask, call.filler)._replace(
        scores=matrices(call.input),
        bias=_matrices(call.bias, steps.bias_frame),
        second_bias=_matrices(call.second_bias, steps.second_bias_frame),
    )
    written = Written(dropped=_matrices(weights), signed=_matrices(signed))
    launcher = Launcher(draft, mask, steps.problem(output.shape[-1]))
    launcher.forward(output, written, _precise(precise_steps, precise_units), logits, call.values)


def folded_backward(draft: Draft, mask: Mask, call: FoldedBackward[TensorSpec], *results: Spec) -> None:
    if call.grad_signed:
        raise Declined("only the formula takes a second derivative")
    steps, (grad_input, grad_values, grad_bias, grad_second_bias) = call.steps, results
    Launcher(draft, mask, steps.problem(call.grad.shape[-1])).backward(
        Wanted(grad_values, [(grad_bias, steps.bias_frame), (grad_second_bias, steps.second_bias_frame)], grad_input),
        _incoming(call.grad, call.grad_weights),
        _precise(call.precise_steps, call.precise_units),
        Softmax(_scale_and_filling(steps, call.mask), signed=matrices(call.signed)),
        call.values,
    )
