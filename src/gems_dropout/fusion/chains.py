"""What a fused `forward` runs. It puts a pattern's calls off as links, and then `finish` looks at them together.

Each call is judged by what it is at that moment. Where no kernel fits, the calls are made as they were written.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gems_dropout.fusion.patterns.pattern import Around, Bias, Pattern
from gems_dropout.fusion.records import NOT_DROPPING, records
from gems_dropout.fusion.steps import Add, Dropout, Linear, Step, step_of
from gems_dropout.runtime import torch_private
from gems_dropout.runtime.targets import target
from gems_dropout.runtime.torch_private import PLAIN_CLASSES

NOT_PLAIN = f"its tensors are not plain {target.device_type} tensors, or a mode or transform is active"


class Link(tuple):
    """A call that is not yet made: `(position, function, arguments, keywords)`.

    The argument at `position` is its input, and may be another link. A plain tuple is the quickest to make.
    """

    __slots__ = ()

    def call(self, input: Any) -> Any:
        position, function, arguments, keywords = self
        return function(*arguments[:position], input, *arguments[position + 1 :], **keywords)

    def step(self) -> Step | str:
        position, function, arguments, keywords = self
        if not position:
            return step_of(function, arguments[1:], keywords)
        is_sum = function in (operator.add, torch.add) and len(arguments) == 2 and not keywords
        return Add(arguments[0], is_residual_first=True) if is_sum else "a function has been replaced"


class Match(NamedTuple):
    pattern: Pattern
    owns_output: bool


def reason_against(input: Any) -> str | None:
    """What can be said before any step is read."""
    is_plain = torch_private.is_plain_tensor(input) and target.serves(input) and torch_private.is_plain_thread()
    return None if is_plain and not torch_private.has_function_mode() else NOT_PLAIN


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


def _is_foldable(bias: Any, input: torch.Tensor, weight: torch.Tensor, steps: list[Any]) -> bool:
    """A residual of another shape is sure to be refused, and the Linear would then run twice."""
    if type(bias) is not torch.nn.Parameter or bias.shape != weight.shape[:1]:
        return False
    residual = steps[1].residual if type(steps[1]) is Add else None
    return residual is None or getattr(residual, "shape", None) == (*input.shape[:-1], len(bias))


def _attempt(match: Match, input: Any, links: list[Link]) -> tuple[Any, list[Link], str | None]:
    """How far it got, the links that are left, and why."""
    pattern, made, bias, is_bare = match.pattern, input, None, False
    own_links = links[-len(pattern.kinds) :]
    has_linear = len(links) > len(own_links)
    # A kernel's call makes the dearer checks itself, but a Linear before it has to be spared in time.
    if has_linear or type(input) is not torch.Tensor or input.is_nested or torch_private.has_function_mode():
        reason = reason_against(input)
        if reason:
            return input, links, reason
    steps: list[Any] = list(map(Link.step, own_links))
    if reason := reason_against_steps(steps, pattern.kinds):
        return input, links, reason
    if has_linear:
        linear: Any = links[0].step()
        is_bare = type(linear) is Linear and type(linear.weight) in PLAIN_CLASSES
        if not is_bare:
            made = links[0].call(input)
        elif not _is_foldable(linear.bias, input, linear.weight, steps):
            made = F.linear(input, *linear)
        else:
            bias = linear.bias
            made = F.linear(input, linear.weight, None if pattern.bias is Bias.ADDED else bias.detach())
    result = (
        pattern.run(made, Around(bias, is_bare, match.owns_output), *steps) if type(made) in PLAIN_CLASSES else None
    )
    if type(result) is torch.Tensor:
        return result, [], None
    return (made, own_links, result or NOT_PLAIN) if bias is None else (input, links, result or NOT_PLAIN)


def finish(match: Match, module: torch.nn.Module, value: Any) -> Any:
    """The result of a link, and of those before it."""
    links: list[Link] = []
    while type(value) is Link:
        links.insert(0, value)
        value = value[2][value[0]]
    if not torch.compiler.is_compiling():
        value, links, reason = _attempt(match, value, links)
        records[module].note(reason)
    for link in links:
        value = link.call(value)
    return value


def twin_of(original: Any, twin: Callable[..., Any], module: torch.nn.Module, method: Any) -> Any:
    """A helper method's rewritten form, unless the method has been replaced since it was read."""
    if getattr(method, "__func__", None) is original and method.__self__ is module:
        return twin.__get__(module)
    if not torch.compiler.is_compiling():
        records[module].note(f"its {original.__name__} has been replaced: call fuse() again")
    return method
