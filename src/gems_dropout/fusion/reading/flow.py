"""Follows a value through a method, as long as it goes to one place alone and nothing can happen on the way.

Only then may the call that makes the value be put off until it gets there.
"""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from gems_dropout.fusion.reading import source
from gems_dropout.fusion.reading.lookup import Lookup
from gems_dropout.fusion.reading.sourceless import tree_from_running

_LEAVES = (ast.Name, ast.Constant, ast.expr_context, ast.operator, ast.unaryop, ast.cmpop, ast.boolop)
_ARITHMETIC = (
    ast.BinOp,
    ast.UnaryOp,
    ast.Compare,
    ast.BoolOp,
    ast.IfExp,
    ast.Tuple,
    ast.List,
    ast.Subscript,
    ast.Slice,
)
# Each of these evaluates its parts once, from left to right.
_STRAIGHT = (ast.Call, ast.BinOp, ast.Tuple, ast.keyword, ast.Attribute, ast.Subscript)
_SIMPLE_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Expr)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SEE_LOCALS = frozenset({"locals", "vars", "eval", "exec"})


class Use(NamedTuple):
    """A call or a sum in a method, and which of its operands the value is."""

    method: "Method"
    node: ast.AST
    position: int = 0


def reads(node: ast.AST, name: str) -> list[ast.Name]:
    inside = list(ast.walk(node))
    updated = [each.target for each in inside if isinstance(each, ast.AugAssign)]
    names = [each for each in inside if isinstance(each, ast.Name) and each.id == name]
    return [each for each in names if isinstance(each.ctx, ast.Load) or each in updated]


def assigned_name(statement: ast.AST) -> str | None:
    match statement:
        case (
            ast.Assign([ast.Name(name)])
            | ast.AugAssign(ast.Name(name))
            | ast.AnnAssign(ast.Name(name), value=ast.expr())
        ):
            return name
    return None


def operands(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.BinOp(left, ast.Add(), right) | ast.AugAssign(ast.Name() as left, ast.Add(), right):
            return [left, right]
        case ast.Call(ast.Attribute(value, "relu"), [], []):
            return [value]
        case ast.Call(_, arguments) if not any(isinstance(each, ast.Starred) for each in arguments):
            return arguments
    return []


class Method:
    """One of a module's methods, as it is called from one place."""

    def __init__(self, module: torch.nn.Module, function: Any, caller: Use | None = None) -> None:
        self.function, self.caller = function, caller
        self.inner = source.undecorated(function)
        try:
            self.tree = source.tree_of(self.inner)
        except source.SourceMissing as missing:
            self.tree = tree_from_running(self.inner, otherwise=missing)
        code = self.inner.__code__
        self.self_name = code.co_varnames[0] if code.co_argcount else ""
        names = [each for each in ast.walk(self.tree) if isinstance(each, ast.Name)]
        is_rebound = any(each.id == self.self_name and not isinstance(each.ctx, ast.Load) for each in names)
        if not self.self_name or is_rebound or _SEE_LOCALS & {each.id for each in names}:
            raise source.Unreadable(f"{function.__qualname__} inspects its own variables, or has no fixed self")
        self.lookup = Lookup(module, self.inner, self.tree)
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        declared = [each.names for each in ast.walk(self.tree) if isinstance(each, ast.Global | ast.Nonlocal)]
        self._shared = set(code.co_cellvars).union(*declared)

    def nodes(self, node: ast.AST | None = None) -> Iterator[ast.AST]:
        """Those of the method's own scope, operands first."""
        for child in self.tree.body if node is None else ast.iter_child_nodes(node):
            if not isinstance(child, _SCOPES + _COMPREHENSIONS):
                yield from self.nodes(child)
                yield child

    def following(self, statement: ast.AST) -> list[ast.stmt]:
        """The rest of the statement's block."""
        for _, block in ast.iter_fields(self.parents[statement]):
            if isinstance(block, list) and statement in block:
                return block[block.index(statement) + 1 :]
        return []

    def is_read_after(self, name: str, statement: ast.AST) -> bool:
        """Whether what the variable holds after the statement may yet be read. In doubt it may."""
        if isinstance(statement, ast.Return):
            return False
        for later in self.following(statement):
            if reads(later, name) or any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(later)):
                return True
            if isinstance(later, ast.Return) or assigned_name(later) == name:
                return False
        parent = self.parents[statement]
        if isinstance(parent, ast.For | ast.While):
            first = [each for each in parent.body if reads(each, name) or assigned_name(each) == name][:1]
            heading = [each for each in ast.iter_child_nodes(parent) if each not in parent.body]
            if any(reads(each, name) for each in (*heading, *first)):
                return True
        return parent is not self.tree and self.is_read_after(name, parent)

    def is_changed_in_place(self, operand: ast.AST) -> bool:
        """Whether the operand is a variable that the method visibly writes into."""
        for node in ast.walk(self.tree) if isinstance(operand, ast.Name) else ():
            match node:
                case ast.AugAssign(written) | ast.Subscript(written, ctx=ast.Store()):
                    pass
                case ast.Call(ast.Attribute(written, name)) if name.endswith("_"):
                    pass
                case _:
                    continue
            if ast.unparse(written) == ast.unparse(operand):
                return True
        return False

    def _is_inert(self, node: ast.AST) -> bool:
        """Whether it certainly draws no random number and changes no tensor."""
        return all(
            isinstance(each, _LEAVES + _ARITHMETIC + (ast.keyword,))
            or (isinstance(each, ast.Attribute) and not self.lookup.runs_code(each))
            for each in ast.walk(node)
        )

    def _comes_first(self, node: ast.AST) -> bool:
        """Whether its statement gets to the node for certain, and before anything else happens."""
        parent = self.parents[node]
        siblings = list(ast.iter_child_nodes(parent))
        if not all(map(self._is_inert, siblings[: siblings.index(node)])):
            return False
        return isinstance(parent, _SIMPLE_STATEMENTS) or (isinstance(parent, _STRAIGHT) and self._comes_first(parent))

    def _is_guarded(self, node: ast.AST) -> bool:
        """Inside `try`, a handler could see a variable at any point."""
        return hasattr(node, "handlers") or (node is not self.tree and self._is_guarded(self.parents[node]))

    def _only_read(self, name: str, statement: ast.AST) -> ast.Name | None:
        for later in () if name in self._shared or self._is_guarded(statement) else self.following(statement):
            if found := reads(later, name):
                is_last = assigned_name(later) == name or not self.is_read_after(name, later)
                return found[0] if len(found) == 1 and is_last and self._comes_first(found[0]) else None
            if (
                not isinstance(later, ast.Assign)
                or assigned_name(later) in (None, name)
                or not self._is_inert(later.value)
            ):
                return None
        return None

    def _is_only_return(self, node: ast.AST) -> bool:
        return node is self.tree.body[-1] and [each for each in self.nodes() if type(each) is ast.Return] == [node]

    def is_switched_off(self, node: ast.AST) -> bool:
        """Whether it lies in a branch that a flag, such as `norm_first`, rules out at present."""
        if node is self.tree:
            return self.caller is not None and self.caller.method.is_switched_off(self.caller.node)
        parent = self.parents[node]
        if isinstance(parent, ast.If) and type(flag := self.lookup.first(parent.test)) is bool:
            return node in (parent.orelse if flag else parent.body) or self.is_switched_off(parent)
        return self.is_switched_off(parent)

    def use_of(self, node: ast.AST) -> Use | None:
        """The one call or sum that gets the node's value."""
        parent = node if isinstance(node, ast.AugAssign) else self.parents[node]
        if isinstance(parent, ast.Attribute) and operands(self.parents[parent]) == [node]:
            return Use(self, self.parents[parent])
        if node in (given := operands(parent)):
            position = given.index(node)  # type: ignore[arg-type]
            later = [*given[position + 1 :], *getattr(parent, "keywords", ())]
            is_written_to = isinstance(parent, ast.AugAssign) and position
            return Use(self, parent, position) if all(map(self._is_inert, later)) and not is_written_to else None
        if (name := assigned_name(parent)) and (parent is node or not isinstance(parent, ast.AugAssign)):
            read = self._only_read(name, parent)
            return self.use_of(read) if read else None
        if self.caller and self.inner is self.function and self._is_only_return(parent):
            call = self.caller.method.parents[self.caller.node]
            return self.caller.method.use_of(call) if getattr(call, "func", None) is self.caller.node else None
        return None
