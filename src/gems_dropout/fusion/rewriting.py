"""Makes a module's fused `forward`: its own code, in which the calls of each pattern have become links.

All else stays as it was written, so every branch, attribute and argument counts on each call.
"""

import ast
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gems_dropout.fusion.chains import Match, deferrers, finish, twin_of
from gems_dropout.fusion.matching import NO_PATTERN, best_match
from gems_dropout.fusion.patterns.pattern import Around
from gems_dropout.fusion.reading import source
from gems_dropout.fusion.reading.flow import Method, Use, assigned_name, operands, reads
from gems_dropout.fusion.records import Fusion
from gems_dropout.fusion.steps import AddStep, DropoutStep, IdentityStep, LinearStep, relu_method, step_of

MAX_HELPER_DEPTH = 3


def _methods(module: torch.nn.Module, method: Method, depth: int = 0) -> Iterator[Method]:
    """The method, and each helper once for each place that names it."""
    yield method
    for node in method.nodes() if depth < MAX_HELPER_DEPTH else ():
        found = method.lookup.first(node) if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Load else None
        if type(found) is types.MethodType and found.__self__ is module and not _is_pytorchs(found):
            try:
                helper = Method(module, found.__func__, caller=Use(method, node))
            except source.Unreadable:
                continue
            yield from _methods(module, helper, depth + 1)


def _is_pytorchs(method: types.MethodType) -> bool:
    return method.__func__ is getattr(torch.nn.Module, method.__name__, None)


def _callee(node: ast.AST) -> Any:
    """The function behind a sum or a tensor's method, or None for an ordinary call."""
    if isinstance(node, ast.Call):
        return None if node.args else relu_method
    return operator.iadd if isinstance(node, ast.AugAssign) else operator.add


def _guessed_step(use: Use) -> Any:
    node, lookup = use.node, use.method.lookup
    others = [lookup.first(each) for at, each in enumerate(operands(node)) if at != use.position]
    keywords = {each.arg: lookup.first(each.value) for each in getattr(node, "keywords", ())}
    functions = [_callee(node)] if _callee(node) else lookup.candidates(node.func)  # type: ignore[attr-defined]
    steps = [step_of(function, others, keywords, heeds_hooks=False) for function in functions]
    step = next((each for each in steps if type(each) is DropoutStep), steps[0] if steps else None)
    return step if not use.position or type(step) is AddStep else None


def _goes_only_to_a_linear(use: Use) -> bool:
    """Whether the result is held in a variable, at most cast or passed on, until a Linear takes it."""
    method, following = use.method, use.method.use_of(use.node)
    if following:
        step = _guessed_step(following)
        return type(step) is LinearStep or (type(step) is IdentityStep and _goes_only_to_a_linear(following))
    statement = method.parents[use.node]
    name = assigned_name(statement) or ""
    for later in method.following(statement) if name else ():
        for read in reads(later, name):
            match method.parents[read]:
                case ast.Attribute(attr="dtype" | "shape" | "device"):
                    pass
                case ast.Attribute(attr="to") as cast if assigned_name(method.parents[method.parents[cast]]) == name:
                    pass
                case ast.Call(args=[_]) as call if method.parents[call] is later:
                    is_last = assigned_name(later) == name or not method.is_read_after(name, later)
                    return is_last and type(_guessed_step(Use(method, call))) is LinearStep
                case _:
                    return False
    return False


class _Chains:
    """The patterns in one module's methods."""

    def __init__(self, methods: list[Method]) -> None:
        self.links: dict[ast.AST, Use] = {}
        self.deferrers: dict[ast.AST, Callable[..., Any]] = {}
        self.ends: dict[ast.AST, Match] = {}
        starts = [Use(method, node) for method in methods for node in method.nodes() if operands(node)]
        dropouts = [use for use in starts if type(_guessed_step(use)) is DropoutStep]
        self.has_dropout = bool(dropouts)
        self._next = {use.node: use.method.use_of(use.node) for use in starts} if dropouts else {}
        self._previous = {
            after.node: use for use in starts if (after := self._next.get(use.node)) and not after.position
        }
        for dropout in dropouts:
            self._match(dropout)

    def _match(self, dropout: Use) -> None:
        uses = [dropout]
        while (before := self._previous.get(uses[0].node)) and before.node not in self.links:
            uses.insert(0, before)
        at = len(uses) - 1
        while (after := self._next.get(uses[-1].node)) and after.node not in self.links:
            uses.append(after)

        def is_changed_later(index: int) -> bool:
            return uses[index].method.is_changed_in_place(operands(uses[index].node)[0])

        if found := best_match([_guessed_step(use) for use in uses], at, is_changed_later=is_changed_later):
            pattern, taken = found
            self.links |= {uses[index].node: uses[index] for index in taken}
            self.deferrers.update(zip([uses[index].node for index in taken], deferrers(pattern, taken), strict=True))
            last = uses[taken[-1]]
            self.ends[last.node] = Match(pattern, Around(owns_output=_goes_only_to_a_linear(last)))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, method: Method, chains: _Chains, twins: dict[ast.AST, Callable[..., Any]]) -> None:
        self._method, self._chains, self._twins = method, chains, twins
        self.constants: dict[str, Any] = {}

    def _named(self, value: Any) -> ast.Name:
        name = f"_gems_dropout_{len(self.constants)}"
        self.constants[name] = value
        return ast.Name(name, ast.Load())

    def _through(self, function: Callable[..., Any], value: Any) -> ast.Call:
        return ast.Call(self._named(function), [ast.Name(self._method.self_name, ast.Load()), value], [])

    def _link(self, node: Any) -> ast.Call:
        given = operands(node)
        if isinstance(node, ast.AugAssign):
            given[0] = ast.Name(ast.unparse(node.target), ast.Load())
        function = self._named(_callee(node)) if _callee(node) else node.func
        parts = source.call_as_data(function, given, getattr(node, "keywords", []))
        position = ast.Constant(self._chains.links[node].position)
        return ast.Call(self._named(self._chains.deferrers[node]), [position, *parts], [])

    def visit(self, node: Any) -> Any:
        changed: Any = self.generic_visit(node)
        if node in self._twins:
            changed = self._through(self._twins[node], node)
        if node in self._chains.links:
            changed = ast.copy_location(self._link(node), node)
            if node in self._chains.ends:
                changed = self._through(functools.partial(finish, self._chains.ends[node]), changed)
            if isinstance(node, ast.AugAssign):
                changed = ast.Assign([node.target], changed)
        return ast.copy_location(changed, node)


def _type_tested(method: Method) -> Iterator[int]:
    for node in ast.walk(method.tree):
        match node:
            case ast.Call(ast.Name("type"), [value]) | ast.Attribute(value, "__class__"):
                if getattr(method.parents[node], "attr", None) != "__name__":
                    yield from map(id, method.lookup.candidates(value))


def rewrite(module: torch.nn.Module, forward: Any) -> Fusion:
    """Without a reason, the module has no dropout that could be seen."""
    methods = list(_methods(module, Method(module, forward)))
    chains = _Chains(methods)
    type_tested = frozenset().union(*map(_type_tested, methods))
    if not chains.ends:
        return Fusion(reason=NO_PATTERN if chains.has_dropout else None, type_tested=type_tested)
    names = {end: match.pattern.name for end, match in chains.ends.items()}
    live = [name for end, name in names.items() if not chains.links[end].method.is_switched_off(end)]
    twins: dict[ast.AST, Callable[..., Any]] = {}
    for method in reversed(methods):  # Helpers come before their callers, and `forward` is the last.
        rewriter = _Rewriter(method, chains, twins)
        tree = rewriter.visit(method.tree)
        if rewriter.constants:
            twin = source.redecorated(method.function, source.function_from(method.inner, tree, rewriter.constants))
            if method.caller:
                twins[method.caller.node] = functools.partial(twin_of, method.function, twin)
    return Fusion(twin, tuple(live or names.values()), type_tested=type_tested)
