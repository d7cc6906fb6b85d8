"""Writes the straight code that tells, on each call, which step a module of one class would do.

It holds neither the class nor its globals.
"""

import ast
import functools
import types
from collections.abc import Sequence

import torch

from gems_dropout.fusion.guards import drop_paths, inert
from gems_dropout.fusion.reading import source
from gems_dropout.fusion.unsure import Unsure
from gems_dropout.runtime.private.torch_private import IS_ONLY_FORWARD, PARAMETERS

_READER = """
def read(module):
    forward, own = (owner := type(module)).forward, module.__dict__
    if forward.__code__ is not code:
        return read_anew(module)
    step = {step}
    return step if owner.__call__ is MODULE_CALL and {is_only_forward} else hooked(module, step)
"""


class _StepText:
    """The code that gives the step, if `forward` just returns a function of its input, which flags may choose."""

    def __init__(self, owner: type, definition: source.Definition) -> None:
        self._owner, self._definition, code = owner, definition, definition.code
        self._input = code.co_varnames[1] if code.co_argcount == code.co_nlocals == 2 else None

    def _own_attribute(self, name: str) -> str:
        in_general = f"attribute(module, {name!r})"
        if inert.is_class_attribute(self._owner, name) or not inert.has_usual_lookup(self._owner):
            return in_general
        parameters = f"own[{PARAMETERS!r}]"
        as_parameter = f"{parameters}[{name!r}] if {name!r} in {parameters} else {in_general}"
        return f"(module.{name} if {name!r} in own else {as_parameter})"

    def _operand(self, node: ast.AST) -> str:
        definition = self._definition
        module, *others = *definition.code.co_varnames, *definition.code.co_freevars
        match node:
            case ast.Constant():
                return ast.unparse(node)
            case ast.Name(name) if name not in (module, *others):
                return f"forward.__globals__[{name!r}]"
            case ast.Attribute(ast.Name(id), name) if id == module:
                return self._own_attribute(definition.mangled(name))
            case ast.Attribute(value, name):
                holder, name = self._operand(value), definition.mangled(name)
                in_general = f"attribute(holder, {name!r})"
                return f"(holder.__dict__[{name!r}] if type(holder := {holder}) is ModuleType else {in_general})"
        raise Unsure

    def _call(self, callee: str, arguments: Sequence[ast.expr], keywords: Sequence[ast.keyword]) -> str:
        if not all(each.arg for each in keywords):
            raise Unsure
        parts = [*map(self._operand, arguments), *[f"{each.arg}={self._operand(each.value)}" for each in keywords]]
        return f"makers[{callee}]({', '.join(parts)})"

    def _value(self, node: ast.expr | None) -> str:
        match node:
            case ast.Name(self._input):
                return "IdentityStep()"
            case ast.Call(ast.Attribute(ast.Name(self._input), name), rest, keywords) if hasattr(torch.Tensor, name):
                return f"({self._call(f'Tensor.{name}', rest, keywords)} or declined)"
            case ast.Call(function, [ast.Name(self._input), *rest], keywords):
                return self._call(self._operand(function), rest, keywords)
            case ast.BinOp(ast.Name(self._input), ast.Mult(), other) | ast.BinOp(
                other, ast.Mult(), ast.Name(self._input)
            ):
                return self._call("Tensor.__mul__", [other], [])
            case ast.IfExp(test, first, second):
                return f"({self._value(first)} if flag({self._operand(test)}) else {self._value(second)})"
        raise Unsure

    def of_body(self, statements: Sequence[ast.stmt]) -> str:
        match statements:
            case [ast.Return(value), *_] | [
                ast.Assign([ast.Name(self._input)], value),
                ast.Return(ast.Name(self._input)),
            ]:
                return self._value(value)
            case [ast.If(test, first, second), *rest] if len(rest) <= 1:
                either = self.of_body([*first, *rest]), self.of_body([*second, *rest])
                return f"({either[0]} if flag({self._operand(test)}) else {either[1]})"
        raise Unsure

    def of_drop_path(self) -> str:
        return f"drop_path(forward, {', '.join(map(self._own_attribute, drop_paths.FORWARDS_SETTINGS))})"


def _step_text(owner: type, forward: object) -> str:
    text = _StepText(owner, definition := source.Definition.of(forward))
    return (
        text.of_drop_path() if drop_paths.is_known_forward(forward) else text.of_body(source.tree_of(definition).body)
    )


@functools.lru_cache(maxsize=source.MAX_FUNCTIONS)
def _compiled(step: str) -> types.CodeType:
    return compile(_READER.format(step=step, is_only_forward=IS_ONLY_FORWARD), "<gems_dropout's guard>", "exec")


def reader_for(owner: type) -> types.CodeType:
    """Running it defines `read(module)`. `callees.py` supplies its other names."""
    try:
        return _compiled(_step_text(owner, inert.class_attribute(owner, "forward")))
    except (source.Unreadable, Unsure):
        return _compiled("declined")
