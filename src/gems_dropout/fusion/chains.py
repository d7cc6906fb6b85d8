"""What a fused `forward` runs. It puts a pattern's calls off as links, and then `finish` runs one kernel for them.

Each call is judged by what it is at that moment. Where no kernel fits, the calls are made as they were written.
Between two layers this code leaves the processor's caches, so the way to a kernel is kept short.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling

from gems_dropout.fusion.patterns.pattern import Around, Bias, Outcome, Pattern
from gems_dropout.fusion.records import NOT_DROPPING, records
from gems_dropout.fusion.steps import AddStep, DropoutStep, LinearStep, Step, bare_linear, step_of
from gems_dropout.runtime.declining import NOT_PLAIN, Declined
from gems_dropout.runtime.private.torch_private import PLAIN_CLASSES, has_function_mode, is_plain_thread
from gems_dropout.runtime.targets import target

CHILDREN_CHANGED = Declined("its children have changed: call fuse() again")
_METHOD_REPLACED = Declined("a method that it calls has been replaced: call fuse() again")
_FUNCTION_REPLACED = Declined("a function has been replaced")
_COMPILING = Declined("it is being compiled")


@dataclasses.dataclass(slots=True)
class Link:
    """A pattern's calls so far, none of which has been made. The last is `function(*arguments, **keywords)`."""

    input: torch.Tensor
    linear: LinearStep | None  # the bare Linear ahead of the pattern
    steps: tuple[Step, ...]
    position: int  # of the argument that is the input, or the link before
    function: Callable[..., object]
    arguments: tuple
    keywords: dict

    def make(self, linears_result: torch.Tensor | None = None) -> object:
        """Makes the calls as they were written, but for a Linear whose result is given."""
        if linears_result is not None and not self.steps:
            return linears_result
        return _call(self.position, self.function, self.arguments, self.keywords, linears_result)


class Unfused(NamedTuple):
    """The result of a pattern's calls so far, once one of them has had to be made."""

    result: object
    declined: Declined


class Match(NamedTuple):
    pattern: Pattern
    around: Around


def objection_to(step: Step | Declined, kind: type) -> Declined | None:
    """Why no kernel can stand in for a call, where a pattern has a step of that kind."""
    if type(step) is not kind:
        return step if isinstance(step, Declined) else CHILDREN_CHANGED
    if type(step) is not DropoutStep:
        return None
    p, training, inplace = step
    if not isinstance(p, (float, int)) or type(training) is not bool:
        return Declined("its dropout's p is no number, or its training no bool")
    if p == 0 or not training:
        return NOT_DROPPING
    if inplace:
        return Declined("its dropout works in place")
    return None if 0 < p < 1 else Declined("its dropout's p is not between 0 and 1")


def _call(
    position: int, function: Callable, arguments: tuple, keywords: dict, linears_result: torch.Tensor | None = None
) -> object:
    input = arguments[position]
    input = input.make(linears_result) if type(input) is Link else input.result if type(input) is Unfused else input
    return function(*arguments[:position], input, *arguments[position + 1 :], **keywords)


def _defer(at: int, kind: type, position: int, function: Callable, arguments: tuple, keywords: dict) -> Link | Unfused:
    """A call that is not the pattern's, such as a hooked one, may change what comes after it. It is made at once."""
    before = arguments[position]
    input, linear, steps = (before.input, before.linear, before.steps) if type(before) is Link else (before, None, ())
    step: Any
    if type(before) is Unfused:
        step = before.declined
    elif len(steps) != at:
        step = _METHOD_REPLACED
    elif is_dynamo_compiling():
        step = _COMPILING
    elif (function is operator.add or function is torch.add) and len(arguments) == 2 and not keywords:
        step = AddStep(arguments[1 - position], position == 1)
    else:
        step = _FUNCTION_REPLACED if position else step_of(function, arguments[1:], keywords)
    if (declined := objection_to(step, kind)) is not None:
        return Unfused(_call(position, function, arguments, keywords), declined)
    return Link(input, linear, (*steps, step), position, function, arguments, keywords)


def _defer_linear(position: int, function: Callable, arguments: tuple, keywords: dict) -> object:
    """For the Linear ahead of a pattern, which goes on without it unless it is bare."""
    linear = None if is_dynamo_compiling() else bare_linear(function, arguments[1:], keywords)
    if linear is None:
        return function(*arguments, **keywords)
    return Link(arguments[0], linear, (), position, function, arguments, keywords)


def deferrers(pattern: Pattern, taken: range) -> list[Callable]:
    """What stands in for each call that a match has taken."""
    own = [functools.partial(_defer, at, kind) for at, kind in enumerate(pattern.kinds)]
    return [_defer_linear, *own] if len(taken) > len(own) else [*own]


def _foldable_bias(linear: LinearStep, input: torch.Tensor, second: Step) -> torch.Tensor | None:
    """A residual of another shape is sure to be refused, and the Linear would then run twice."""
    weight, bias = linear
    if type(bias) is not torch.nn.Parameter or bias.shape != (width := weight.shape[:1]):
        return None
    fits = type(second) is not AddStep or getattr(second.residual, "shape", None) == input.shape[:-1] + width
    return bias if fits else None


def _run_after_linear(match: Match, last: Link, linear: LinearStep) -> Outcome | Unfused:
    (pattern, around), input, steps = match, last.input, last.steps
    # A kernel's call checks these itself, but the Linear has to be spared in time.
    if not (target.serves(input) and is_plain_thread()):
        return NOT_PLAIN
    bias = _foldable_bias(linear, input, steps[1])
    if bias is not None:
        hidden = F.linear(input, linear.weight, None if pattern.bias is Bias.ADDED else bias.detach())
        return pattern.run(hidden, Around(bias, True, around.owns_output), *steps)
    hidden = F.linear(input, linear.weight, linear.bias)
    outcome = pattern.run(hidden, Around(None, True, around.owns_output), *steps)
    return Unfused(last.make(hidden), outcome) if type(outcome) is Declined else outcome


def finish(match: Match, module: torch.nn.Module, last: Link | Unfused) -> object:
    """The result of a pattern's last call."""
    if type(last) is Link:
        outcome: Any
        if type(last.input) not in PLAIN_CLASSES or last.input.is_nested or has_function_mode():
            outcome = NOT_PLAIN
        elif last.linear:
            outcome = _run_after_linear(match, last, last.linear)
        else:
            outcome = match.pattern.run(last.input, match.around, *last.steps)
        if type(outcome) is torch.Tensor:
            records[id(module)].kernels_run += 1
            return outcome
        last = outcome if type(outcome) is Unfused else Unfused(last.make(), outcome)
    assert isinstance(last, Unfused)
    if not is_dynamo_compiling():
        records[id(module)].note(last.declined)
    return last.result


def twin_of(original: Callable, twin: Callable, module: torch.nn.Module, method: Any) -> object:
    """A helper method's rewritten form, unless the method has been replaced since it was read."""
    if getattr(method, "__func__", None) is original and method.__self__ is module:
        return twin.__get__(module)
    if not is_dynamo_compiling():
        records[id(module)].note(Declined(f"its {original.__name__} has been replaced: call fuse() again"))
    return method
