"""A whole call of SDPA or of its math backend, with a derivative of our own.

Here a mask is seen before stock has converted and expanded it, so a bias's gradient has only the bias's size.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gems_dropout.ops.attention.aligning import PACKED, aligned_copy, compact, unpacked
from gems_dropout.ops.attention.attending import Operands, Saved, as_matrix, can_load, loadable_bias
from gems_dropout.ops.common.redrawing import Redrawing
from gems_dropout.ops.common.rowwise import Spec, empty_rows
from gems_dropout.ops.fused.description import Drop, results_by_formula
from gems_dropout.ops.fused.dropout_attention.formulas import DropoutAttentionBackward
from gems_dropout.ops.fused.softmax_dropout_matmul.formulas import precise_results
from gems_dropout.ops.sdpa.calls import Backend, SdpaCall
from gems_dropout.rng.mask import Mask
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import Derivative, Draft, Draw, Plan, TensorSpec
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.replayers.planned_function import from_planner
from gems_dropout.tiling.strides import row_major

Tensors = Sequence[torch.Tensor | None]


def _to_save(draft: Draft, call: SdpaCall) -> Operands:
    """The program may write an operand that stock does not save, so that is copied, unless it has the scores' size."""
    (*factors, bias), is_math = call.operands, call.backend is Backend.MATH
    if is_math:
        factors = [each and aligned_copy(draft, each) for each in factors]
    if bias and (is_math or not can_load(bias)) and (call.protects_any_bias or _source(bias).numel < call.weight_count):
        bias = loadable_bias(draft, _source(bias), call.problem.shape[-1])
    return Operands(*factors, bias)  # type: ignore[arg-type, call-arg]


class _WithPlainDerivative(torch.autograd.Function):
    """Gives the kernels' gradients a derivative, which takes the scores' memory only if it is used."""

    @staticmethod
    def forward(ctx: Any, gradients: Tensors, formula: Callable[..., Tensors], *tensors: torch.Tensor | None) -> tuple:
        ctx.formula = formula
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple:
        with torch.enable_grad():
            # Through views, one tensor's dependence on another does not count.
            tensors = [None if each is None else each.view_as(each) for each in ctx.saved_tensors]
            pairs = zip(ctx.formula(*tensors), grads, strict=True)
            used = {each: grad for each, grad in pairs if grad is not None and each.requires_grad}
        needed = [each for each, is_needed in zip(tensors, ctx.needs_input_grad[2:], strict=True) if is_needed]
        options = {"create_graph": torch.is_grad_enabled(), "allow_unused": True}
        found = iter(torch.autograd.grad([*used], needed, [*used.values()], **options) if used else ())  # type: ignore[arg-type]
        return None, None, *[next(found, None) if is_needed else None for is_needed in ctx.needs_input_grad[2:]]


class _Backward:
    """It takes the gradients of the output and the `others`, then the operands, `Saved`, and what the mask holds.

    The `others` are any returned weights, and the copies of operands, which get a gradient in a second derivative.
    """

    def __init__(self, call: SdpaCall, mask: Mask, others: Sequence[str]) -> None:
        self._call, self._mask, self._others = call, mask, others
        self._redraw = Redrawing(mask, call.problem.shape, row_major(call.problem.shape))
        self._needed = [each is not None and each.needs_grad for each in call.operands]

    def _split(self, arguments: Sequence) -> tuple[dict[str, Any], Any, Any, Sequence]:
        grads, rest = dict(zip(("output", *self._others), arguments, strict=False)), arguments[1 + len(self._others) :]
        return grads, Operands(*rest[:4]), Saved(*rest[4:7]), rest[7:]

    def _wanted(self, gradients: Sequence) -> list:
        return [each if is_needed else None for each, is_needed in zip(gradients, self._needed, strict=True)]

    def plan(self, draft: Draft, *arguments: Spec) -> Plan:
        (grads, operands, saved, held), call = self._split(arguments), self._call
        if any(grads[name] for name in self._others):
            raise Declined("only the formula takes these gradients")
        bias = call.operands.bias
        gradients = call.empty_gradients(
            draft, bias_strides=row_major(bias.shape) if bias and bias.needs_grad else None
        )
        attention = call.attention(draft, self._mask.again(*held))
        attention.backward(_as_loaded(operands, call), grads["output"], saved, gradients)
        return draft.finish(*self._wanted(gradients))

    @functools.cached_property
    def _by_kernels(self) -> Callable[..., Any]:
        return from_planner("attention_backward", self.plan)

    def _unpadded(self, tensor: torch.Tensor | None, at: int) -> torch.Tensor | None:
        original = self._call.operands[at]
        if tensor is not None and tensor.dtype == PACKED:
            return unpacked(tensor, self._call.problem.shape[-1])
        if tensor is None or original is None or tensor.shape == original.shape:
            return tensor
        tensor = tensor[..., : (original if at < 3 else _source(original)).shape[-1]]
        return tensor.reshape(original.shape) if original.needs_grad else tensor

    def _plainly(self, draw: Draw, held: Tensors, grad: torch.Tensor, grad_weights: Any, *operands: Any) -> Tensors:
        call, (queries, keys, values, bias) = self._call, map(self._unpadded, operands, range(4))
        backward = DropoutAttentionBackward(
            *(grad, queries, keys, values, bias),
            causal=call.problem.diagonal is not None,
            scale=call.scale,
            output=None,
            logsumexp=None,
            bias_needs_grad=self._needed[3],
            grad_weights=grad_weights,
        )  # type: ignore[type-var]
        keep = self._redraw(draw, grad.device, *held)  # type: ignore[arg-type]
        return self._wanted(results_by_formula(backward, Drop(keep, self._mask.scale)))

    def formula(self, draw: Draw, *arguments: torch.Tensor | None) -> Tensors:
        grads, operands, saved, held = self._split(arguments)
        plainly = functools.partial(self._plainly, draw, held)
        grad = (
            torch.zeros_like(saved.output, dtype=self._call.problem.dtype)
            if grads["output"] is None
            else grads["output"]
        )
        found: Any = None
        if grads.get("weights") is None and torch_private.is_plain_thread():
            with torch.no_grad():
                found = self._by_kernels(draw, grad, *[None] * len(self._others), *operands, *saved, *held)
        if isinstance(found, tuple):
            found = _WithPlainDerivative.apply(found, plainly, grad, None, *operands)
        else:
            found = plainly(grad, grads.get("weights"), *operands)
        of_copies = [self._unpadded(grads.get(name), at) for at, name in enumerate(Operands._fields)]
        return [each if more is None else each + more for each, more in zip(found, of_copies, strict=True)]


def _source(bias: TensorSpec) -> TensorSpec:
    return as_matrix(bias if bias.needs_grad else compact(bias))


def _as_loaded(operands: Operands, call: SdpaCall) -> Operands:
    """A bias's one column stands for all, and not for the first of a padded row."""
    bias, original = operands.bias, call.operands.bias
    is_added = bias is not None and bias.dtype.is_floating_point
    if bias and original and is_added and _source(original).shape[-1] == 1 and bias.shape != original.shape:
        return operands._replace(bias=bias._replace(shape=(*bias.shape[:-1], 1)))
    return operands


def plan_whole(draft: Draft, call: SdpaCall, *, returns_weights: bool = False) -> Plan:
    problem, inputs = call.problem, tuple([each if each and each.needs_grad else None for each in call.operands])
    mask, output = call.draw(draft, is_needed_again=any(inputs)), call.empty_output(draft)
    weights = empty_rows(draft, problem.dtype, problem.shape) if returns_weights else None
    operands = _to_save(draft, call) if any(inputs) else call.operands
    saved = Saved(empty_rows(draft, torch.float32, problem.shape[:-1]), output)
    if any(inputs) and call.backend is Backend.MATH:  # Nor does that save its output.
        steps, units = (empty_rows(draft, each.dtype, tuple(each.shape)) for each in precise_results(output))  # type: ignore[arg-type]
        saved = saved._replace(output=steps, units=units)
    call.attention(draft, mask).forward(_as_loaded(operands, call), output, saved, weights)
    results = (output, weights) if weights else (output,)
    if not any(inputs):
        return draft.finish(*results)
    others = {"weights": weights} if weights else {}
    others |= {
        name: own
        for name, own, input in zip(Operands._fields, operands, inputs, strict=True)
        if input and own and own != input
    }
    backward = _Backward(call, mask, [*others])
    derivative = Derivative(
        inputs, (output, *others.values()), (*operands, *saved, *mask.held), backward.plan, backward.formula
    )
    return draft.finish(*results, derivative=derivative)
