"""What a fused `forward` runs. It puts a pattern's calls off as links, and then `finish` runs one kernel for them.

Each call is judged by what it is at that moment. Where no kernel fits, the calls are made as they were written.
Between two layers this code leaves the processor's caches, so the way to a kernel is kept short.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling

from gems_dropout.fusion.patterns.pattern import Around, Bias, Pattern
from gems_dropout.fusion.records import NOT_DROPPING, records
from gems_dropout.fusion.steps import Add, Dropout, Linear, Step, bare_linear, step_of
from gems_dropout.runtime.targets import target
from gems_dropout.runtime.torch_private import PLAIN_CLASSES, has_function_mode, is_plain_thread

NOT_PLAIN = f"its tensors are not plain {target.device_type} tensors, or a mode or transform is active"


class Link(tuple):
    """Calls that are not yet made: `(input, linear, steps, last call)`. A plain tuple is the quickest to make.

    `linear` is the bare Linear ahead of the pattern, or None. The call is `(position, function, arguments, keywords)`,
    and its argument at `position` is the input or the link before.
    """

    __slots__ = ()


class Refused(NamedTuple):
    """The result of a pattern's calls so far, once one of them has had to be made."""

    result: Any
    reason: str


class Match(NamedTuple):
    pattern: Pattern
    around: Around


def reason_against(step: Step | str, kind: type) -> str | None:
    """Why no kernel can stand in for a call, where a pattern has a step of that kind."""
    if type(step) is not kind:
        return step if isinstance(step, str) else "its children have changed: call fuse() again"
    if type(step) is not Dropout:
        return None
    p, training, inplace = step
    if not isinstance(p, (float, int)) or type(training) is not bool:
        return "its dropout's p is no number, or its training no bool"
    if p == 0 or not training:
        return NOT_DROPPING
    if inplace:
        return "its dropout works in place"
    return None if 0 < p < 1 else "its dropout's p is not between 0 and 1"


def _made(value: Any, linears_result: Any = None) -> Any:
    """Makes the calls as they were written, but for a Linear whose result is given."""
    if type(value) is not Link:
        return value.result if type(value) is Refused else value
    _, _, steps, call = value
    return linears_result if linears_result is not None and not steps else _call(call, linears_result)


def _call(call: tuple, linears_result: Any = None) -> Any:
    position, function, arguments, keywords = call
    input = _made(arguments[position], linears_result)
    return function(*arguments[:position], input, *arguments[position + 1 :], **keywords)


def _defer(at: int, kind: type, position: int, function: Any, arguments: tuple, keywords: dict) -> Link | Refused:
    """A call that is not the pattern's, such as a hooked one, may change what comes after it. It is made at once."""
    before, call = arguments[position], (position, function, arguments, keywords)
    input, linear, steps, _ = before if type(before) is Link else (before, None, (), None)
    step: Step | str
    if type(before) is Refused:
        step = before.reason
    elif len(steps) != at:
        step = "a method that it calls has been replaced: call fuse() again"
    elif is_dynamo_compiling():
        step = "it is being compiled"
    elif (function is operator.add or function is torch.add) and len(arguments) == 2 and not keywords:
        step = Add(arguments[1 - position], position == 1)
    else:
        step = "a function has been replaced" if position else step_of(function, arguments[1:], keywords)
    if reason := reason_against(step, kind):
        return Refused(_call(call), reason)
    return Link((input, linear, (*steps, step), call))


def _defer_linear(position: int, function: Any, arguments: tuple, keywords: dict) -> Any:
    """For the Linear ahead of a pattern, which goes on without it unless it is bare."""
    linear = None if is_dynamo_compiling() else bare_linear(function, arguments[1:], keywords)
    if linear is None:
        return function(*arguments, **keywords)
    return Link((arguments[0], linear, (), (position, function, arguments, keywords)))


def deferrers(pattern: Pattern, taken: range) -> list[Callable[..., Any]]:
    """What stands in for each call that a match has taken."""
    own = [functools.partial(_defer, at, kind) for at, kind in enumerate(pattern.kinds)]
    return [_defer_linear, *own] if len(taken) > len(own) else [*own]


def _foldable_bias(linear: Linear, input: torch.Tensor, second: Step) -> Any:
    """A residual of another shape is sure to be refused, and the Linear would then run twice."""
    weight, bias = linear
    if type(bias) is not torch.nn.Parameter or bias.shape != (width := weight.shape[:1]):
        return None
    fits = type(second) is not Add or getattr(second.residual, "shape", None) == input.shape[:-1] + width
    return bias if fits else None


def _run_after_linear(match: Match, last: Link) -> torch.Tensor | Refused | str | None:
    (pattern, around), (input, linear, steps, _) = match, last
    # A kernel's call checks these itself, but the Linear has to be spared in time.
    if not (target.serves(input) and is_plain_thread()):
        return None
    bias = _foldable_bias(linear, input, steps[1])
    if bias is not None:
        hidden = F.linear(input, linear.weight, None if pattern.bias is Bias.ADDED else bias.detach())
        return pattern.run(hidden, Around(bias, True, around.owns_output), *steps)
    hidden = F.linear(input, *linear)
    result = pattern.run(hidden, Around(None, True, around.owns_output), *steps)
    return result if type(result) is torch.Tensor else Refused(_made(last, hidden), result or NOT_PLAIN)


def finish(match: Match, module: torch.nn.Module, last: Link | Refused) -> Any:
    """The result of a pattern's last call."""
    if is_dynamo_compiling():
        return _made(last)
    outcome: Any = last
    if type(last) is Link:
        input, linear, steps, _ = last
        if type(input) not in PLAIN_CLASSES or input.is_nested or has_function_mode():
            outcome = None
        else:
            outcome = _run_after_linear(match, last) if linear else match.pattern.run(input, match.around, *steps)
    if type(outcome) is torch.Tensor:
        records[id(module)].kernels_run += 1
        return outcome
    result, reason = outcome if type(outcome) is Refused else (_made(last), outcome or NOT_PLAIN)
    records[id(module)].note(reason)
    return result


def twin_of(original: Any, twin: Callable[..., Any], module: torch.nn.Module, method: Any) -> Any:
    """A helper method's rewritten form, unless the method has been replaced since it was read."""
    if getattr(method, "__func__", None) is original and method.__self__ is module:
        return twin.__get__(module)
    if not is_dynamo_compiling():
        records[id(module)].note(f"its {original.__name__} has been replaced: call fuse() again")
    return method
