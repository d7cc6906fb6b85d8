"""`base(input) + up(down(dropout(input))) * scaling`. Reading never finds this; the adapter for peft does."""

import dataclasses
from typing import NamedTuple

import torch

from gems_dropout.fusion.patterns.linear import Projected
from gems_dropout.fusion.patterns.pattern import Outcome
from gems_dropout.fusion.saved_inputs import Watch
from gems_dropout.fusion.steps import LinearStep
from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.lora_linear import LORA_LINEAR, LoraCall
from gems_dropout.ops.fused.lora_linear.formulas import stored_type
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import arithmetic_type, autocast_type, uses_tf32
from gems_dropout.runtime.plan import TensorSpec
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask

_NO_BASE = LinearStep(None)


@dataclasses.dataclass
class _Adapted(Projected[T]):
    up: T
    base_weight: T | None
    base_bias: T | None
    base_result: T | None
    scaling: float
    copies_input: bool

    def as_call(self: "_Adapted[TensorSpec]", device: torch.device) -> StandingIn:
        dtype, dropped = self.checked()
        input, up, outputs = self.input, self.up, self.up.shape[:1]
        shapes = [
            (up, (*outputs, self.weight.shape[0])),
            (self.base_weight, (*outputs, input.shape[-1])),
            (self.base_bias, outputs),
            (self.base_result, (*input.shape[:-1], *outputs)),
        ]
        if not up.numel or any(each and each.shape != shape for each, shape in shapes):
            raise Declined("the shapes of its Linears do not go together")
        others = [each for each in (up, self.base_weight, self.base_bias, self.base_result) if each]
        is_mixed = any(arithmetic_type(each.dtype) != arithmetic_type(dtype) for each in others)
        if is_mixed or not (self.autocast or up.dtype == dtype):
            raise Declined("the dtypes of its Linears do not go together")
        call = LoraCall(
            input=self.kept,
            down=self.weight,
            up=up,
            weight=self.base_weight,
            bias=self.base_bias,
            addend=self.base_result,
            scaling=self.scaling,
            dtype=dtype,
            tf32=self.tf32,
            copies_input=self.copies_input,
        )
        return StandingIn(call, dropped)


_fused = on_stocks_mask("LoRA", LORA_LINEAR, _Adapted)


class Update(NamedTuple):
    """What an adapter adds to its base's result. p may be 0."""

    input: torch.Tensor
    dropped_dtype: torch.dtype
    p: float
    down: torch.Tensor
    up: torch.Tensor
    scaling: float

    def takes_in(self, base: LinearStep) -> bool:
        """Whether the base multiplies the input in the dtype in which the adapter saves it."""
        if autocast_type(input := self.input):
            return True
        dtype = stored_type(input.dtype, self.dropped_dtype)
        return input.dtype == dtype == base.weight.dtype and (base.bias is None or base.bias.dtype == dtype)

    def added(self, watch: Watch, *, base: LinearStep = _NO_BASE, result: torch.Tensor | None = None) -> Outcome:
        """To the product of a bare `base`, or to the `result` of another."""
        input, autocast = self.input, autocast_type(self.input)
        dtype = autocast or self.dropped_dtype

        def run(kept: torch.Tensor, copies_input: bool = False) -> Outcome:
            return _fused(
                self.p,
                input=input,
                kept=kept,
                weight=self.down,
                bias=None,
                dropped_dtype=self.dropped_dtype,
                autocast=autocast,
                tf32=uses_tf32(dtype),
                up=self.up,
                base_weight=base.weight,
                base_bias=base.bias,
                base_result=result,
                scaling=self.scaling,
                copies_input=copies_input,
            )

        is_needed = self.down.requires_grad or (base.weight is not None and base.weight.requires_grad)
        if is_needed and stored_type(input.dtype, dtype) == input.dtype:
            return watch.saving(input, run, on_a_copy=lambda: run(input, copies_input=True))
        return run(input)
