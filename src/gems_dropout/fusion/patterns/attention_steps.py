"""The steps of attention that is written out, from the scores on, which both of its patterns share."""

import dataclasses
import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from gems_dropout.fusion.matching.formulas import ANY, Either, Name, Term, cast, dropout, fill, softmax, view
from gems_dropout.fusion.matching.matches import Match
from gems_dropout.fusion.matching.operations import example, is_number, is_tensor, operation_of
from gems_dropout.ops.attention.attending import KERNEL_TYPES


def _on_scores(scores: Term) -> Term:
    return Either(scores * ANY, scores / ANY, scores + ANY, fill(scores, ANY, ANY, ANY), cast(scores), view(scores))


def _on_weights(weights: Term) -> Term:
    return Either(cast(weights), view(weights))


def formula(
    scores: Term, ahead: Name, weights: Name, between: Name, p: Name, dropped: Name, after: Name, values: Name
) -> Term:
    weights_ = weights(softmax(ahead.repeating(Name("scores")(scores), _on_scores)))
    dropped_ = dropped(dropout(between.repeating(weights_, _on_weights), p))
    return after.repeating(dropped_, _on_weights) @ values


class Operand(NamedTuple):
    tensor: Node
    frame: Node  # the scores when it met them, whose shape views may change


class Fill(NamedTuple):
    mask: Operand
    fills_if: bool
    is_first: bool  # No bias had been added by then.
    value: Any


@dataclasses.dataclass
class Steps:
    """Those ahead of the softmax, in the order that the kernels have: a scale, then biases, with a fill on one side."""

    scales: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)  # each an operator and a number
    biases: list[Operand] = dataclasses.field(default_factory=list)
    fill: Fill | None = None
    narrow_steps: int = 0  # as `Logits` has it

    def scale(self, match: Match) -> Any:
        scale: Any = 1.0
        for apply, number in self.scales:
            is_symbolic = isinstance(scale, Node) or isinstance(number, Node)
            scale = match.call(apply, scale, number) if is_symbolic else apply(scale, number)
        return scale

    def take_in(self, node: Node, before: Node, scores_dtype: torch.dtype) -> bool:
        """False if no kernel has that step here."""
        name, arguments = operation_of(node)
        result, other = example(node), arguments[-1] if arguments[0] is before else arguments[0]
        if name in ("view", "cast"):
            return name == "view" or result.dtype == torch.float32
        if result.shape != example(before).shape:
            return False
        if name == "fill":
            return self._take_in_fill(node, before)
        if name == "add":
            is_taken = is_tensor(other) and example(other).dtype in KERNEL_TYPES and len(self.biases) < 2
            is_taken = is_taken and not (self.fill and not self.fill.is_first)
            self.biases.append(Operand(other, node))
        else:
            is_taken = is_number(other) and not (self.biases or self.fill) and (name == "mul" or example(other) != 0)
            self.scales.append((operator.mul if name == "mul" else operator.truediv, other))
        if result.dtype == scores_dtype:
            self.narrow_steps = 1 + len(self.biases)
        return is_taken

    def _take_in_fill(self, node: Node, before: Node) -> bool:
        _, mask, value, fills_if = operation_of(node).arguments
        dtype, filler, earlier = example(before).dtype, example(value), self.fill
        if is_tensor(value):
            is_taken = filler.dtype == dtype and filler.device == example(node).device
            is_taken = is_taken and not (filler.dim() or filler.requires_grad)
        else:  # Stock raises for one that overflows.
            is_taken = type(value) in (int, float) and (math.isinf(value) or abs(value) <= torch.finfo(dtype).max)
        self.fill = Fill(Operand(mask, node), fills_if, not self.biases, value)
        return is_taken and not earlier and example(mask).dtype == torch.bool and example(node).dtype == dtype


def weights_in_product(match: Match) -> Node:
    return match.after[-1] if match.after else match.dropped


def steps_of(match: Match) -> Steps | None:
    """None unless the kernels have them all, and each view leaves each matrix whole."""
    chain = [match.scores, *match.ahead, match.weights, *match.between, match.dropped, *match.after]
    if not is_tensor(match.scores) or example(match.scores).dim() < 2:
        return None
    scores, output = example(match.scores), example(match.root)
    if any(example(each).shape[-2:] != scores.shape[-2:] or example(each).dtype not in KERNEL_TYPES for each in chain):
        return None
    if output.dtype not in KERNEL_TYPES or output.shape[:-1] != example(weights_in_product(match)).shape[:-1]:
        return None
    steps = Steps()
    is_taken = all(steps.take_in(node, before, scores.dtype) for before, node in zip(chain, match.ahead, strict=False))
    return steps if is_taken else None


def saved_mask(match: Match, fill: Fill) -> Node:
    """Stock saves it for the gradient of what it fills."""
    return match.kept(fill.mask.tensor, unless=example(fill.mask.frame).requires_grad)
