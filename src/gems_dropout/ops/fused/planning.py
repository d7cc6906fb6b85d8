"""Plans any fused op and its derivative from its description, with the mask as a parameter."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from gems_dropout.ops.common.rowwise import Spec
from gems_dropout.ops.fused.description import BackwardCall, Direction, ForwardCall, FusedOp, KernelCall, Results
from gems_dropout.rng.mask import Mask
from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import Derivative, Draft, Draw, Plan, TensorSpec
from gems_dropout.tiling.strides import is_dense, row_major


class MaskSource(Protocol):
    """A key's stream, or stock's."""

    def draw(self, draft: Draft, *, is_needed_again: bool) -> Mask: ...

    def backward(self, call: BackwardCall, draw: Draw, *held: torch.Tensor) -> Results[torch.Tensor]:
        """The call's results under that mask, for a backward that has no plan."""


class PendingBackward(NamedTuple):
    """A backward's call between the two passes, when autograd holds its tensors."""

    emptied: BackwardCall
    gradient_fields: tuple[str, ...]
    saved_fields: tuple[str, ...]

    @classmethod
    def of(cls, call: BackwardCall, gradient_fields: Sequence[str]) -> tuple["PendingBackward", list]:
        """And the tensors to save."""
        saved = {name: each for name, each in vars(call).items() if isinstance(each, TensorSpec | torch.Tensor)}
        return cls(call.replaced(**dict.fromkeys(saved)), tuple(gradient_fields), tuple(saved)), [*saved.values()]

    def filled(self, tensors: Sequence) -> tuple[BackwardCall, Sequence]:
        """From the gradients, the saved tensors, and what the mask holds, which is given back."""
        names = self.gradient_fields + self.saved_fields
        return self.emptied.replaced(**dict(zip(names, tensors, strict=False))), tensors[len(names) :]


def plan_direction(direction: Direction, draft: Draft, mask: Mask, call: KernelCall) -> list[Spec]:
    """Allocates the call's results, and adds its launches."""
    if 0 in call.mask_shape:
        raise Declined(reasons.NOTHING_TO_DRAW)
    for name in direction.parameters:
        if (each := getattr(call, name)) and not is_dense(each.shape, each.strides, range(len(each.shape))):
            raise Declined(f"its {name} is not contiguous")
    results = [
        each and draft.empty(each.dtype, tuple(each.shape), each.strides or row_major(each.shape))
        for each in call.results()
    ]
    direction.plan(draft, mask, call, *results)
    return results


def plan_fused(op: FusedOp, draft: Draft, call: ForwardCall, source: MaskSource, *, always_alike: bool = False) -> Plan:
    """With `always_alike`, a call that needs no gradient runs the same kernel, and so rounds alike."""
    specs: dict[str, Spec] = {name: getattr(call, name) for name in op.inputs}
    inputs = {name: each if each and each.needs_grad else None for name, each in specs.items()}
    needed, asked_for = {name for name, each in inputs.items() if each}, call.results()
    if (needed or always_alike) and None in asked_for:
        call = call.replaced(**op.for_backward)
    mask = source.draw(draft, is_needed_again=bool(needed) and call.needs_mask_again())
    results = plan_direction(op.forward, draft, mask, call)
    outputs = dict(zip(op.gradient_fields, results, strict=False))
    returned = [each for each, asked in zip(outputs.values(), asked_for, strict=False) if asked and asked.is_returned]
    if not needed:
        return draft.finish(*returned)
    present = {name: each for name, each in outputs.items() if each}
    pending, saved = PendingBackward.of(call.backward(results, needed), list(present))

    def wanted(call: BackwardCall, results: Results) -> list:
        gradients = call.gradients(results)
        return [gradients[name] if name in needed else None for name in inputs]

    def plan(draft: Draft, *tensors: Spec) -> Plan:
        call, held = pending.filled(tensors)
        return draft.finish(*wanted(call, plan_direction(op.backward, draft, mask.again(*held), call)))

    def formula(draw: Draw, *tensors: torch.Tensor | None) -> list[torch.Tensor | None]:
        call, held = pending.filled(tensors)
        return wanted(call := call.without_plan(), source.backward(call, draw, *held))

    derivative = Derivative(tuple(inputs.values()), tuple(present.values()), (*saved, *mask.held), plan, formula)
    return draft.finish(*returned, derivative=derivative)
