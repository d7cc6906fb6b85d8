"""The words in which a pattern is written. A formula is a function whose parameters name what it matches."""

import abc
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.fx import Node

from gems_dropout.fusion.matching.operations import operation_of

MAX_REPEATS = 8


class Found(NamedTuple):
    """So far, in the search from a formula's result to its operands."""

    names: Mapping[str, Any] = {}
    nodes: tuple[Node, ...] = ()
    operands: tuple[Node, ...] = ()

    def naming(self, name: str, value: object) -> Iterator["Found"]:
        if name not in self.names:
            yield self._replace(names={**self.names, name: value})
        elif self.names[name] == value:
            yield self


class Term(abc.ABC):
    @abc.abstractmethod
    def matches(self, value: Any, found: Found) -> Iterator[Found]:
        """Each way in which it does, the best first."""

    def __add__(self, other: "Term") -> "Term":
        return Either(Call("add", self, other), Call("add", other, self))

    def __mul__(self, other: "Term") -> "Term":
        return Either(Call("mul", self, other), Call("mul", other, self))

    def __truediv__(self, other: "Term") -> "Term":
        return Call("div", self, other)

    def __matmul__(self, other: "Term") -> "Term":
        return Call("matmul", self, other, Constant(False))


class Constant(Term):
    def __init__(self, value: object) -> None:
        self._value = value

    def matches(self, value: Any, found: Found) -> Iterator[Found]:
        return iter([found] * (value is self._value))


class Name(Term):
    """Any operand. `name(term)` names the node that the term matches."""

    def __init__(self, name: str | None, term: Term | None = None) -> None:
        self._name, self._term = name, term

    def __call__(self, term: Term) -> Term:
        return Name(self._name, term)

    def matches(self, value: Any, found: Found) -> Iterator[Found]:
        for named in found.naming(self._name, value) if self._name else [found]:
            if self._term:
                yield from self._term.matches(value, named)
            else:
                yield named._replace(operands=(*named.operands, *[value] * isinstance(value, Node)))

    def repeating(self, start: Term, step: Callable[[Term], Term]) -> Term:
        """`step(step(... start))`, as often as it goes. This names the steps' nodes, in their order."""
        return _Repeated(str(self._name), start, step, MAX_REPEATS)


ANY, NONE = Name(None), Constant(None)


class Call(Term):
    def __init__(self, name: str, *arguments: Term) -> None:
        self._name, self._arguments = name, arguments

    def _matches_from(self, at: int, values: tuple, found: Found) -> Iterator[Found]:
        if at == len(values):
            yield found
            return
        for further in self._arguments[at].matches(values[at], found):
            yield from self._matches_from(at + 1, values, further)

    def matches(self, value: Any, found: Found) -> Iterator[Found]:
        name, arguments = operation_of(value)
        if name == self._name:
            yield from self._matches_from(0, arguments, found._replace(nodes=(*found.nodes, value)))


class Either(Term):
    def __init__(self, *terms: Term) -> None:
        self._terms = terms

    def matches(self, value: Any, found: Found) -> Iterator[Found]:
        for term in self._terms:
            yield from term.matches(value, found)


class _Repeated(Term):
    def __init__(self, name: str, start: Term, step: Callable[[Term], Term], most: int) -> None:
        self._name, self._start, self._step, self._most = name, start, step, most

    def matches(self, value: Any, found: Found) -> Iterator[Found]:
        later = found.names.get(self._name, ())
        if self._most:
            earlier = _Repeated(self._name, self._start, self._step, self._most - 1)
            with_this_step = found._replace(names={**found.names, self._name: (value, *later)})
            yield from self._step(earlier).matches(value, with_this_step)
        yield from self._start.matches(value, found._replace(names={**found.names, self._name: later}))


def _word(name: str) -> Callable[..., Term]:
    return lambda *arguments: Call(name, *arguments)


# `operations.py` has their arguments.
dropout, sdpa, linear, activation, norm = map(_word, ("dropout", "sdpa", "linear", "activation", "norm"))
cast, view, softmax, matmul, baddbmm, fill = map(_word, ("cast", "view", "softmax", "matmul", "baddbmm", "fill"))
empty, rand, bernoulli, floor = map(_word, ("empty", "rand", "bernoulli", "floor"))
square, row_mean, rsqrt, clone = map(_word, ("square", "row mean", "rsqrt", "clone"))


def optional(step: Callable[[Term], Term], input: Term) -> Term:
    return Either(step(input), input)


def term_of(formula: Callable[..., Term], **given: Term) -> Term:
    """With a `Name` for each parameter that is not given. One formula may thus be part of another."""
    return formula(**{name: Name(name) for name in inspect.signature(formula).parameters} | given)
