"""`linear(dropout(input))`, for a narrow output, or for the first of two Linears in a row."""

import dataclasses
from typing import Generic

import torch

from gems_dropout.fusion.patterns.pattern import Around, Outcome, Pattern
from gems_dropout.fusion.saved_inputs import Watch
from gems_dropout.fusion.steps import DropoutStep, LinearStep, linear
from gems_dropout.ops.common.structs import Struct, T
from gems_dropout.ops.fused.dropout_linear import DROPOUT_LINEAR, LinearCall
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import arithmetic_type, autocast_type, uses_tf32
from gems_dropout.runtime.plan import TensorSpec
from gems_dropout.runtime.targets import target
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask
from gems_dropout.tiling.strides import preserved_strides

MAX_NARROW_OUTPUTS = 128  # A wider Linear gains no more by this than by `enable()`.


@dataclasses.dataclass
class Projected(Struct, Generic[T]):
    input: T
    kept: T  # the input or its copy
    weight: T
    bias: T | None
    dropped_dtype: torch.dtype
    autocast: torch.dtype | None
    tf32: bool

    def checked(self: "Projected[TensorSpec]") -> tuple[torch.dtype, TensorSpec]:
        """The product's dtype, and the tensor that stock would have dropped."""
        input, weight, bias, dtype = self.input, self.weight, self.bias, self.dropped_dtype
        if not weight or weight.shape[1:] != input.shape[-1:] or (bias and bias.shape != weight.shape[:1]):
            raise Declined("the shapes of its input and its Linear do not go together")
        dtypes = {dtype, weight.dtype, (bias or weight).dtype}
        if len({arithmetic_type(each) for each in (input.dtype, *dtypes)}) > 1 or (
            len(dtypes) > 1 and not self.autocast
        ):
            raise Declined("the dtypes of its input and its Linear do not go together")
        cast = TensorSpec(input.slot, dtype, input.shape, preserved_strides(input.shape, input.strides))
        return self.autocast or dtype, input if dtype == input.dtype else cast

    def as_call(self: "Projected[TensorSpec]", device: torch.device) -> StandingIn:
        if not target.chip(device).has_tensor_cores:
            raise Declined("on a GPU below sm_80, stock is quicker")
        dtype, dropped = self.checked()
        return StandingIn(LinearCall(self.kept, self.weight, self.bias, dtype, self.tf32), dropped)


_fused = on_stocks_mask("dropout, linear", DROPOUT_LINEAR, Projected)


def drop_into(step: LinearStep, input: torch.Tensor, p: float, watch: Watch, *, dtype: torch.dtype) -> Outcome:
    """`linear(dropout(input.to(dtype)))`."""
    autocast = autocast_type(input)

    def run(kept: torch.Tensor) -> Outcome:
        return _fused(
            p,
            input=input,
            kept=kept,
            weight=step.weight,
            bias=step.bias,
            dropped_dtype=dtype,
            autocast=autocast,
            tf32=uses_tf32(autocast or dtype),
        )

    return watch.saving(input, run) if step.weight.requires_grad else run(input)


def _run(input: torch.Tensor, around: Around, dropout: DropoutStep, step: LinearStep) -> Outcome:
    return drop_into(step, input, dropout.p, around.watch, dtype=input.dtype)


def _run_both(input: torch.Tensor, around: Around, dropout: DropoutStep, down: LinearStep, up: LinearStep) -> Outcome:
    hidden = _run(input, around, dropout, down)
    return hidden if isinstance(hidden, Declined) else linear(hidden, up.weight, up.bias)


def _is_narrow(dropout: DropoutStep, step: LinearStep) -> bool:
    weight = step.weight
    is_known = isinstance(weight, torch.Tensor) and not torch.nn.parameter.is_lazy(weight)
    return is_known and weight.dim() == 2 and 0 < len(weight) <= MAX_NARROW_OUTPUTS


LINEAR = Pattern("dropout, linear", (DropoutStep, LinearStep), _run, _is_narrow, lead=None)
# An adapter of any rank, as the layers for quantised bases write it.
TWO_LINEARS = Pattern(LINEAR.name, (DropoutStep, LinearStep, LinearStep), _run_both, lead=None)
