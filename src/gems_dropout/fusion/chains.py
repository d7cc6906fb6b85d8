"""What a fused `forward` runs. It puts a pattern's calls off as links, and then `finish` looks at them together.

Each call is judged by what it is at that moment. Where no kernel fits, the calls are made as they were written.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling

from gems_dropout.fusion.patterns.pattern import Around, Bias, Pattern
from gems_dropout.fusion.records import NOT_DROPPING, records
from gems_dropout.fusion.steps import Add, Dropout, Linear, Step, bare_linear, step_of
from gems_dropout.runtime import torch_private
from gems_dropout.runtime.targets import target
from gems_dropout.runtime.torch_private import PLAIN_CLASSES

NOT_PLAIN = f"its tensors are not plain {target.device_type} tensors, or a mode or transform is active"


class Link(tuple):
    """A call that is not yet made: `(step, position, function, arguments, keywords)`.

    The argument at `position` is its input, and may be another link. A plain tuple is the quickest to make.
    """

    __slots__ = ()

    def call(self, input: Any) -> Any:
        _, position, function, arguments, keywords = self
        return function(*arguments[:position], input, *arguments[position + 1 :], **keywords)


class Refused(NamedTuple):
    """The result of a pattern's calls so far, once one of them has had to be made."""

    result: Any
    reason: str


class Match(NamedTuple):
    pattern: Pattern
    owns_output: bool


def reason_against_steps(steps: Sequence[Any], kinds: tuple[type, ...]) -> str | None:
    if tuple(map(type, steps)) != kinds:
        return next((step for step in steps if type(step) is str), "its children have changed: call fuse() again")
    p, training, inplace = steps[kinds.index(Dropout)]
    if not isinstance(p, (float, int)) or type(training) is not bool:
        return "its dropout's p is no number, or its training no bool"
    if p == 0 or not training:
        return NOT_DROPPING
    if inplace:
        return "its dropout works in place"
    return None if 0 < p < 1 else "its dropout's p is not between 0 and 1"


def _made(value: Any) -> Any:
    if type(value) is Link:
        return value.call(_made(value[3][value[1]]))
    return value.result if type(value) is Refused else value


def defer(position: int, function: Any, arguments: tuple, keywords: dict) -> Link | Refused:
    """A call that is no known step, such as a hooked one, may change what comes after it. So it is made at once."""
    step: Step | str
    if type(arguments[position]) is Refused:
        step = arguments[position].reason
    elif is_dynamo_compiling():
        step = "it is being compiled"
    elif not position:
        step = step_of(function, arguments[1:], keywords)
    elif (function is operator.add or function is torch.add) and len(arguments) == 2 and not keywords:
        step = Add(arguments[0], True)
    else:
        step = "a function has been replaced"
    link = Link((step, position, function, arguments, keywords))
    return Refused(_made(link), step) if type(step) is str else link


def defer_linear(position: int, function: Any, arguments: tuple, keywords: dict) -> Any:
    """For the Linear ahead of a pattern, which goes on without it unless it is bare."""
    linear = None if is_dynamo_compiling() else bare_linear(function, arguments[1:], keywords)
    return Link((linear, position, function, arguments, keywords)) if linear else function(*arguments, **keywords)


def deferrers(pattern: Pattern, taken: range) -> list[Callable[..., Any]]:
    """What stands in for each call that a match has taken."""
    return [defer_linear] * (len(taken) - len(pattern.kinds)) + [defer] * len(pattern.kinds)


def _foldable_bias(linear: Linear, input: torch.Tensor, steps: list[Any]) -> Any:
    """A residual of another shape is sure to be refused, and the Linear would then run twice."""
    weight, bias = linear
    if type(bias) is not torch.nn.Parameter or bias.shape != (width := weight.shape[:1]):
        return None
    if type(steps[1]) is Add and getattr(steps[1].residual, "shape", None) != input.shape[:-1] + width:
        return None
    return bias


def _attempt(match: Match, last: Link) -> tuple[Any, str | None]:
    """The result, and why no kernel made it."""
    pattern, links, steps = match.pattern, [], []
    input: Any = last
    while type(input) is Link:
        links.insert(0, input)
        steps.insert(0, input[0])
        input = input[3][input[1]]
    linear = steps.pop(0) if len(steps) > len(pattern.kinds) else None
    # A kernel's call makes the dearer checks itself, but a Linear before it has to be spared in time.
    is_plain = type(input) in PLAIN_CLASSES and not input.is_nested and not torch_private.has_function_mode()
    if not is_plain or (linear and not (target.serves(input) and torch_private.is_plain_thread())):
        return _made(last), NOT_PLAIN
    if reason := reason_against_steps(steps, pattern.kinds):
        return _made(last), reason
    bias = _foldable_bias(linear, input, steps) if linear else None
    if bias is not None:
        input = F.linear(input, linear.weight, None if pattern.bias is Bias.ADDED else bias.detach())
    elif linear:
        input = F.linear(input, *linear)
    result = pattern.run(input, Around(bias, linear is not None, match.owns_output), *steps)
    if type(result) is torch.Tensor:
        return result, None
    if bias is not None:
        return _made(last), result or NOT_PLAIN
    for link in links[-len(steps) :]:
        input = link.call(input)
    return input, result or NOT_PLAIN


def finish(match: Match, module: torch.nn.Module, last: Link | Refused) -> Any:
    """The result of a pattern's last call."""
    if is_dynamo_compiling():
        return _made(last)
    result, reason = _attempt(match, last) if type(last) is Link else last
    records[module].note(reason)
    return result


def twin_of(original: Any, twin: Callable[..., Any], module: torch.nn.Module, method: Any) -> Any:
    """A helper method's rewritten form, unless the method has been replaced since it was read."""
    if getattr(method, "__func__", None) is original and method.__self__ is module:
        return twin.__get__(module)
    if not is_dynamo_compiling():
        records[module].note(f"its {original.__name__} has been replaced: call fuse() again")
    return method
