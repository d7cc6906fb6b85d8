"""`dropout(softmax(scores, -1)) @ values`, with the steps ahead of the softmax that a rehearsal has traced."""

import dataclasses
import functools
from typing import Any, Generic

import torch
from torch import Tensor

from gems_dropout.fusion.patterns.attention_speed import Work, check_speed
from gems_dropout.fusion.returned_weights import Attended, output_made_from_weights
from gems_dropout.fusion.traced import Fill, Phase, Product, Term, Traced
from gems_dropout.ops.attention.problem import MAX_WIDTH, Problem
from gems_dropout.ops.common.structs import Struct, T
from gems_dropout.ops.fused.softmax_dropout_matmul import FOLDED_ATTENTION, FoldedCall
from gems_dropout.ops.fused.softmax_dropout_matmul.folded import Folding
from gems_dropout.runtime.declining import NOT_PLAIN, Declined
from gems_dropout.runtime.floats import rounded, uses_tf32
from gems_dropout.runtime.plan import Ints, TensorSpec
from gems_dropout.runtime.private.torch_private import is_plain_tensor
from gems_dropout.runtime.targets import target
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask
from gems_dropout.tiling.batches import broadcast_to
from gems_dropout.tiling.rows import row_runs
from gems_dropout.tiling.strides import row_major

NAME = "softmax, dropout, matmul"

_NO_TERM = Term(None, ())
_NO_FILL = Fill(_NO_TERM, fills_if=True, is_first=False, value=0.0, dtype=torch.float32)


@dataclasses.dataclass
class _Attended(Folding, Struct, Generic[T]):
    input: T
    values: T
    bias: T | None
    second_bias: T | None
    mask: T | None
    filler_tensor: T | None
    filler_dtype: torch.dtype
    dropped_dtype: torch.dtype

    def as_call(self: "_Attended[TensorSpec]", device: torch.device) -> StandingIn:
        if not 0 < self.values.shape[-1] <= MAX_WIDTH:
            raise Declined(f"its values are empty, or more than {MAX_WIDTH} wide")
        problem = Problem(self.shape, self.values.shape[-1], self.dtype, self.tf32)
        count = (self.scale != 1) + sum(each is not None for each in (self.bias, self.second_bias, self.mask))
        check_speed(Work(problem, target.chip(device), folded_steps=count, dropped_dtype=self.dropped_dtype))
        steps = self.replaced(filler=rounded(self.filler, self.filler_dtype))
        call = FoldedCall(self.input, self.values, self.bias, self.second_bias, self.mask, self.filler_tensor, steps)
        dropped = TensorSpec(-1, self.dropped_dtype, self.shape, row_major(self.shape))
        return StandingIn(call, dropped, spares_dropped=True)


_fused = on_stocks_mask(NAME, FOLDED_ATTENTION, _Attended, masks=("mask",))


@functools.lru_cache(maxsize=256)
def _has_one_run(shape: Ints, strides: Ints, batch: Ints) -> bool:
    """Whether stock multiplies by such values as they lie."""
    spec = broadcast_to(TensorSpec(-1, torch.float32, shape, strides), (*batch, *shape[-2:]))
    return len(row_runs(spec.shape[:-1], spec.strides[:-1])) == 1


def attend(product: Product, p: float, returned: Traced | None) -> tuple[Tensor, Tensor | None] | Declined:
    """The output, and the `returned` weights if there are any."""
    traced, values, dtype = product
    if not is_plain_tensor(values):
        return NOT_PLAIN
    # Where stock saves a copy, the program may write the values, and a view does not keep the queries and keys alive.
    if values.dtype != dtype or not _has_one_run(values.shape, values.stride(), traced.shape[:-2]):
        values = values.to(dtype, memory_format=torch.contiguous_format, copy=True)
    outcome = _run(traced, values, p, returned)
    if type(outcome) is not tuple:
        return (outcome, None) if type(outcome) is Tensor else outcome
    assert returned
    output, weights, signed = outcome
    if returned.is_detached or not (
        traced.scores.requires_grad or any(each.tensor.requires_grad for each in traced.biases)
    ):
        return output, weights.detach()
    if weights.requires_grad and (returned is traced or returned in traced.lineage):
        attended = Attended(output, weights, signed, values, 1 / (1 - p), returned.phase is Phase.DROPPED)
        output = output_made_from_weights(attended)
    return output, weights


def _run(traced: Traced, values: Tensor, p: float, returned: Traced | None) -> Any:
    fill = traced.fill or _NO_FILL
    bias, second_bias, *_ = *traced.biases, _NO_TERM, _NO_TERM
    is_filler_a_tensor = isinstance(fill.value, Tensor)
    return _fused(
        p,
        input=traced.scores,
        values=values,
        shape=tuple(traced.shape),
        scale=float(traced.scale),
        bias=bias.tensor,
        bias_frame=bias.frame,
        second_bias=second_bias.tensor,
        second_bias_frame=second_bias.frame,
        mask=fill.mask.tensor,
        mask_frame=fill.mask.frame,
        fills_if=fill.fills_if,
        fills_first=fill.is_first and bool(traced.biases),
        filler=0.0 if is_filler_a_tensor else float(fill.value),
        filler_tensor=fill.value if is_filler_a_tensor else None,
        filler_dtype=fill.dtype,
        narrow_steps=traced.narrow_steps,
        dropped_dtype=traced.dropped_dtype,
        weights_shape=tuple(returned.shape) if returned else (),
        weights_dtype=returned.dtype if returned else None,
        weights_are_dropped=not returned or returned.phase is Phase.DROPPED,
        dtype=values.dtype,
        tf32=uses_tf32(values.dtype),
    )
