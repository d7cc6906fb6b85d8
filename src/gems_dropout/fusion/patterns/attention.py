"""`dropout(softmax(queries @ keys, -1)) @ values`, with a scale, biases and a fill. No tensor has the scores' size."""

import dataclasses
import operator
from typing import Any, Generic

import torch
from torch.fx import Node

from gems_dropout.fusion.matching.effects import live_users
from gems_dropout.fusion.matching.formulas import Either, Name, Term, baddbmm, matmul, term_of
from gems_dropout.fusion.matching.matches import Match, Pattern, Replacement
from gems_dropout.fusion.matching.normalise import shape_of
from gems_dropout.fusion.matching.operations import example, is_tensor, spelling
from gems_dropout.fusion.patterns import attention_steps
from gems_dropout.fusion.patterns.attention_steps import Operand, Steps, saved_mask, steps_of, weights_in_product
from gems_dropout.fusion.patterns.sdpa import NAME
from gems_dropout.ops.attention.attending import Operands, problem_of
from gems_dropout.ops.common.structs import Struct, T
from gems_dropout.ops.fused.dropout_attention import DROPOUT_ATTENTION
from gems_dropout.ops.fused.dropout_attention.laid_out import GradientOrders
from gems_dropout.ops.fused.dropout_attention.written_out import WrittenOutCall
from gems_dropout.ops.sdpa.speed import beats_given_scores
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import cast, copy_as, rounded, uses_tf32
from gems_dropout.runtime.plan import Ints, TensorSpec
from gems_dropout.runtime.targets import target
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask
from gems_dropout.tiling.strides import compacted, row_major


def formula(queries: Name, keys: Name, has_keys_in_rows: Name, addend: Name, alpha: Name) -> Term:
    scores = Either(matmul(queries, keys, has_keys_in_rows), baddbmm(addend, queries, keys, alpha))
    return term_of(attention_steps.formula, scores=scores)


@dataclasses.dataclass
class Attended(Struct, Generic[T]):
    input: T  # the queries
    keys: T
    values: T
    bias: T | None
    second_bias: T | None
    seen: T | None
    filler: float
    logits_dtype: torch.dtype
    scale: float
    dropped_dtype: torch.dtype
    order: Ints | None  # in memory, of the output's dimensions
    tf32: bool

    def as_call(self: "Attended[TensorSpec]", device: torch.device) -> StandingIn:
        factors = self.input, self.keys, self.values
        problem = problem_of(Operands(*factors, self.bias), diagonal=None, tf32=self.tf32)
        if not beats_given_scores(problem, target.chip(device)):
            raise Declined("stock is quicker for matrices of this size and number")
        call = WrittenOutCall(
            *factors,
            bias=self.bias,
            causal=False,
            scale=self.scale,
            tf32=self.tf32,
            second_bias=self.second_bias,
            seen=self.seen,
            filler=rounded(self.filler, self.logits_dtype),
            rounds_sums=self.logits_dtype == torch.float16 and self.bias is not None,
            output_order=self.order,
            **GradientOrders.like(*factors),
        )
        dropped = TensorSpec(-1, self.dropped_dtype, problem.shape, row_major(problem.shape))
        return StandingIn(call, dropped, spares_dropped=True)


_fused = on_stocks_mask(NAME, DROPOUT_ATTENTION, Attended, masks=("seen",))


def _as_saved(match: Match, tensor: Node, dtype: torch.dtype, *, given: Node | None = None) -> Node:
    """`given` is a view of it."""
    if match.needs_copy(tensor):
        return match.call(copy_as, given or tensor, dtype)
    return given or tensor if example(tensor).dtype == dtype else match.call(cast, given or tensor, dtype)


def _has_its_frames_shape(operand: Operand) -> bool:
    return example(operand.tensor).shape == example(operand.frame).shape


def _working_frame(match: Match, operands: list[Operand]) -> Node | None:
    """The scores in the shape that all operands suit. One that broadcasts suits only the shape that it met."""
    frames = [each.frame for each in operands if not _has_its_frames_shape(each)] or [match.scores]
    frame, weights = example(frames[0]).shape, example(weights_in_product(match)).shape
    scores = example(match.scores).shape
    queries, keys, values = map(example, (match.queries, match.keys, match.values))
    are_whole = queries.shape[:-2] == scores[:-2] and (frame == scores or keys.shape[:-2] == scores[:-2])
    are_whole = are_whole and (frame == weights or values.shape[:-2] == weights[:-2])
    return frames[0] if are_whole and all(example(each).shape == frame for each in frames) else None


def _in_frame(match: Match, tensor: Node, frame: Node, own_frame: Node) -> Node:
    if example(frame).shape == example(own_frame).shape:
        return tensor
    return match.call(torch.reshape, tensor, (*shape_of(frame)[:-2], *shape_of(tensor)[-2:]))


def _order_in_memory(match: Match) -> Ints | None:
    """That which the output is about to be copied into, so that no copy is made."""
    (permuted, *others), order = live_users(match.root), [*range(example(match.root).dim())]
    dims: Any = permuted.args[1:] if len(permuted.args) != 2 else permuted.args[1]
    users = live_users(permuted)
    if others or len(users) != 1 or spelling(users[0]) not in ("contiguous", "reshape", "flatten") or permuted.kwargs:
        return None
    if spelling(permuted) == "transpose":
        order[dims[0]], order[dims[1]] = order[dims[1]], order[dims[0]]
    elif spelling(permuted) == "permute":
        order = [order[each] for each in dims]
    return tuple(order) if order[-1] == len(order) - 1 and example(users[0]).is_contiguous() else None


def _biases(match: Match, steps: Steps, frame: Node) -> list[Node | None]:
    """Each is saved in the dtype to which stock rounds the sum. Only the first may need a gradient."""
    saved = []
    for tensor, own_frame in sorted(steps.biases, key=lambda each: not example(each.tensor).requires_grad):
        dtype = example(own_frame if example(own_frame).dtype.itemsize == 2 else tensor).dtype
        given = match.call(compacted, _in_frame(match, tensor, frame, own_frame))
        saved.append(_as_saved(match, tensor, dtype, given=given))
    if len(saved) == 2 and all(example(each.tensor).requires_grad for each in steps.biases):
        saved = [match.call(operator.add, *saved)]
    return [*saved, None, None][:2]


def _seen(match: Match, steps: Steps, frame: Node) -> Node | None:
    if not (fill := steps.fill):
        return None
    mask = fill.mask.tensor if fill.fills_if else saved_mask(match, fill)
    mask = match.call(compacted, _in_frame(match, mask, frame, fill.mask.frame))
    return match.call(torch.logical_not, mask) if fill.fills_if else mask


def _all_steps(match: Match) -> Steps | None:
    """With those of a `baddbmm`. None unless these kernels have them."""
    steps = steps_of(match)
    if not steps or example(match.scores).dtype != example(match.root).dtype:
        return None
    if match.addend:
        if steps.scales or len(steps.biases) == 2:
            return None
        steps.scales.append((operator.mul, match.alpha))
        steps.biases.insert(0, Operand(match.addend, match.scores))
    fill = steps.fill
    is_fill_last = not fill or not fill.is_first or len(steps.biases) == bool(match.addend)
    return steps if is_fill_last and not (fill and is_tensor(fill.value)) else None


def attention(*, shape: Ints | None, copies_output: bool, **operands: Any) -> Any:
    output = _fused(**operands)
    if type(output) is Declined:
        return output
    output = output.reshape(shape) if shape else output
    return output.clone() if copies_output else output


def _replacement(match: Match) -> Replacement | None:
    steps = _all_steps(match)
    frame = steps and _working_frame(match, [*steps.biases, *([steps.fill.mask] if steps.fill else [])])
    if not (steps and frame):
        return None
    dtype, weights = example(match.root).dtype, weights_in_product(match)
    queries, keys, values = (
        _as_saved(match, tensor, dtype, given=_in_frame(match, tensor, frame, own_frame))
        for tensor, own_frame in ((match.queries, match.scores), (match.keys, match.scores), (match.values, weights))
    )
    bias, second_bias = _biases(match, steps, frame)
    logits = steps.fill.mask.frame if steps.fill else steps.biases[-1].frame if bias else frame
    is_reshaped, copies_output = example(frame).shape != example(weights).shape, match.needs_copy(match.root)
    operands = {
        "p": match.p,
        "input": queries,
        "keys": keys if match.has_keys_in_rows else match.call(torch.transpose, keys, -2, -1),
        "values": values,
        "bias": bias,
        "second_bias": second_bias,
        "seen": _seen(match, steps, frame),
        "filler": float(steps.fill.value) if steps.fill else 0.0,
        "logits_dtype": example(logits).dtype,
        "scale": steps.scale(match),
        "dropped_dtype": example(match.dropped).dtype,
        "order": None if is_reshaped or not match.is_private(match.root) else _order_in_memory(match),
        "tf32": uses_tf32(dtype),
        "shape": shape_of(match.root) if is_reshaped else None,
        "copies_output": copies_output,
    }
    return Replacement(attention, operands)


PATTERNS = [Pattern(NAME, term_of(formula), _replacement)]
