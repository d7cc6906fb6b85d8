"""What a fused `forward` runs. It puts a pattern's calls off as links, and then `finish` looks at them together.

Each call is judged by what it is at that moment. Where no kernel fits, the calls are made as they were written.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gems_dropout.fusion.patterns.pattern import Around, Pattern
from gems_dropout.fusion.records import NOT_DROPPING, records
from gems_dropout.fusion.steps import Add, Dropout, Linear, Step, step_of
from gems_dropout.runtime import torch_private
from gems_dropout.runtime.targets import target

NOT_PLAIN = f"its tensors are not plain {target.device_type} tensors, or a mode or transform is active"


class Link:
    """`function(*arguments, **keywords)`, not yet called. The argument at `position` may be another link."""

    __slots__ = ("function", "input", "keywords", "others", "position")

    def __init__(self, position: int, function: Any, /, *arguments: Any, **keywords: Any) -> None:
        self.position, self.function, self.keywords = position, function, keywords
        self.input, self.others = arguments[position], arguments[:position] + arguments[position + 1 :]

    def call(self, input: Any) -> Any:
        return self.function(*self.others[: self.position], input, *self.others[self.position :], **self.keywords)

    def step(self) -> Step | str:
        step = step_of(self.function, self.others, self.keywords)
        if not self.position:
            return step
        is_sum = type(step) is Add and not step.inplace
        return Add(self.others[0], is_residual_first=True) if is_sum else "a function has been replaced"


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
    if not isinstance(p, float | int) or type(training) is not bool:
        return "its dropout's p is no number, or its training no bool"
    if p == 0 or not training:
        return NOT_DROPPING
    if inplace:
        return "its dropout works in place"
    return None if 0 < p < 1 else "its dropout's p is not between 0 and 1"


def _through_linear(link: Link, input: torch.Tensor) -> tuple[Any, Any, bool]:
    """The result of the call before a pattern, its bias if the kernel is to sum that gradient, and if it was bare."""
    step = link.step()
    if type(step) is not Linear or type(step.weight) not in torch_private.PLAIN_CLASSES:
        return link.call(input), None, False
    weight, bias = step
    is_summed = type(bias) is torch.nn.Parameter and bias.requires_grad and bias.shape == weight.shape[:1]
    if is_summed and torch.is_grad_enabled():
        return F.linear(input, weight, bias.detach()), bias, True
    return F.linear(input, weight, bias), None, True


def _attempt(match: Match, input: Any, links: list[Link]) -> tuple[Any, list[Link], str | None]:
    """How far it got, the links that are left, and why."""
    pattern, bias, is_bare = match.pattern, None, False
    if reason := reason_against(input):
        return input, links, reason
    own_links = links[-len(pattern.kinds) :]
    steps: list[Any] = [link.step() for link in own_links]
    if reason := reason_against_steps(steps, pattern.kinds):
        return input, links, reason
    if len(links) > len(own_links):
        input, bias, is_bare = _through_linear(links[0], input)
    result = None
    if type(input) in torch_private.PLAIN_CLASSES:
        result = pattern.run(input, Around(bias, is_bare, match.owns_output), *steps)
    if type(result) is torch.Tensor:
        return result, [], None
    if bias is not None:
        input = input + -(bias.detach() - bias).to(input.dtype)  # Adding -0 changes no bit, but gives a gradient.
    return input, own_links, result or NOT_PLAIN


def finish(match: Match, module: torch.nn.Module, last: Link) -> Any:
    links = [last]
    while type(links[0].input) is Link:
        links.insert(0, links[0].input)
    value = links[0].input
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
