"""`dropout(softmax(scores, -1)) @ values`, for scores that an odd step has made, or weights that are needed."""

import dataclasses
import functools
from typing import Any, Generic

import torch
from torch import Tensor
from torch.fx import Node

from gems_dropout.fusion.matching.effects import memory_of
from gems_dropout.fusion.matching.formulas import term_of
from gems_dropout.fusion.matching.matches import Match, Pattern, Replacement
from gems_dropout.fusion.matching.normalise import shape_of
from gems_dropout.fusion.matching.operations import example, is_tensor
from gems_dropout.fusion.patterns import attention_steps
from gems_dropout.fusion.patterns.attention_steps import Operand, Steps, saved_mask, steps_of, weights_in_product
from gems_dropout.fusion.patterns.returned_weights import Attended, output_made_from_weights
from gems_dropout.ops.attention.problem import MAX_WIDTH
from gems_dropout.ops.common.structs import Struct, T
from gems_dropout.ops.fused.softmax_dropout_matmul import FOLDED_ATTENTION, FoldedCall
from gems_dropout.ops.fused.softmax_dropout_matmul.folded import Folding
from gems_dropout.ops.fused.softmax_dropout_matmul.speed import Work, check_speed
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import rounded, uses_tf32
from gems_dropout.runtime.plan import Ints, TensorSpec
from gems_dropout.runtime.targets import target
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask
from gems_dropout.tiling.batches import broadcast_to
from gems_dropout.tiling.rows import row_runs
from gems_dropout.tiling.strides import row_major

NAME = "softmax, dropout, matmul"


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
        problem = self.problem(self.values.shape[-1])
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


def softmax_dropout_matmul(*, p: float, values: Tensor, copies_values: bool, **operands: Any) -> Any:
    dtype, shape = operands["dtype"], operands["shape"]
    # Where stock saves a copy, a view would keep the queries and keys alive.
    if copies_values or values.dtype != dtype or not _has_one_run(values.shape, values.stride(), shape[:-2]):
        values = values.to(dtype, memory_format=torch.contiguous_format, copy=True)
    result = _fused(p, values=values, **operands)
    if type(result) is not tuple:
        return result
    output, weights, signed = result
    if not any(each is not None and each.requires_grad for each in map(operands.get, ("input", "bias", "second_bias"))):
        return output, weights.detach()
    if weights.requires_grad:
        output = output_made_from_weights(Attended(output, weights, signed, values, 1 / (1 - p)))
    return output, weights


def _with_frame(name: str, operand: Operand | None) -> dict[str, object]:
    return {name: operand and operand.tensor, f"{name}_frame": shape_of(operand.frame) if operand else ()}


def _filling(match: Match, steps: Steps) -> dict[str, object]:
    fill = steps.fill
    is_a_tensor = fill is not None and is_tensor(fill.value)
    return {
        **_with_frame("mask", fill and fill.mask._replace(tensor=saved_mask(match, fill))),
        "fills_if": not fill or fill.fills_if,
        "fills_first": bool(fill and fill.is_first and steps.biases),
        "filler": float(fill.value) if fill and not is_a_tensor else 0.0,
        "filler_tensor": fill.value if fill and is_a_tensor else None,
        "filler_dtype": example(fill.mask.frame).dtype if fill else torch.float32,
    }


def _replacement(match: Match) -> Replacement | None:
    """Of the weights, those after the dropout may be needed elsewhere, in one shape and dtype."""
    steps, returned = steps_of(match), match.exposed[0] if match.exposed else None
    if not steps or len(match.exposed) > 1 or returned not in (None, match.dropped, *match.after):
        return None
    if any(each.writers for each in memory_of(match.exposed)):  # Stock may save these very weights.
        return None
    bias, second_bias, *_ = *steps.biases, None, None
    dtype, shape = example(match.root).dtype, shape_of(weights_in_product(match))
    operands = {
        "p": match.p,
        "input": match.scores,
        "values": match.values,
        "copies_values": match.needs_copy(match.values),
        "shape": shape,
        "scale": steps.scale(match),
        **_with_frame("bias", bias),
        **_with_frame("second_bias", second_bias),
        **_filling(match, steps),
        "narrow_steps": steps.narrow_steps,
        "dropped_dtype": example(match.dropped).dtype,
        "weights_shape": shape_of(returned) if returned else (),
        "weights_dtype": example(returned).dtype if returned else None,
        "dtype": dtype,
        "tf32": uses_tf32(dtype),
        "has_changing_lengths": any(isinstance(each, Node) for each in shape[-2:]),
    }
    return Replacement(softmax_dropout_matmul, operands)


PATTERNS = [Pattern(NAME, term_of(attention_steps.formula), _replacement, may_expose=True)]
