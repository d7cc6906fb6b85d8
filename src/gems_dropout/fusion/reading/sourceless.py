"""A tree for a function whose source is gone, as at the prompt, from one run on stand-ins that note each operation.

That run is the whole truth only if the function cannot branch, so any other is refused by its bytecode.
"""

import ast
import dis
import inspect
import re
import types
from typing import Any

# What is left can only load, compute, call and return, and a stand-in sees all of that.
_STRAIGHT = re.compile(
    r"RESUME|NOP|PUSH_NULL|PRECALL|KW_NAMES|EXTENDED_ARG|POP_TOP|COPY_FREE_VARS|RETURN_VALUE|BUILD_TUPLE|BUILD_SLICE"
    r"|(LOAD|STORE)_FAST\w*|LOAD_(GLOBAL|DEREF|CONST|SMALL_INT|ATTR|METHOD)|CALL(_METHOD|_FUNCTION)?(_KW)?"
    r"|(BINARY|INPLACE)_\w+|UNARY_NEGATIVE"
)
_OPERATORS = {"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "truediv": ast.Div, "matmul": ast.MatMult}


class _Log:
    def __init__(self) -> None:
        self.statements: list[ast.stmt] = []

    def node(self, value: Any) -> ast.expr:
        if type(value) is _StandIn:
            return ast.Name(object.__getattribute__(value, "name"), ast.Load())
        if type(value) is tuple:
            return ast.Tuple(list(map(self.node, value)), ast.Load())
        if type(value) is slice:
            return ast.Slice(*map(self.node, (value.start, value.stop, value.step)))
        return ast.Constant(value)

    def note(self, expression: ast.expr) -> "_StandIn":
        name = f"_value_{len(self.statements)}"
        self.statements.append(ast.Assign([ast.Name(name, ast.Store())], expression))
        return _StandIn(self, name)


def _log(value: "_StandIn") -> _Log:
    return object.__getattribute__(value, "log")


class _StandIn:
    def __init__(self, log: _Log, name: str) -> None:
        self.log, self.name = log, name

    def __getattribute__(self, name: str) -> "_StandIn":
        return _log(self).note(ast.Attribute(_log(self).node(self), name, ast.Load()))

    def __getitem__(self, index: Any) -> "_StandIn":
        return _log(self).note(ast.Subscript(_log(self).node(self), _log(self).node(index), ast.Load()))

    def __neg__(self) -> "_StandIn":
        return _log(self).note(ast.UnaryOp(ast.USub(), _log(self).node(self)))

    def __call__(self, /, *arguments: Any, **keywords: Any) -> "_StandIn":
        log = _log(self)
        named = [ast.keyword(name, log.node(value)) for name, value in keywords.items()]
        return log.note(ast.Call(log.node(self), list(map(log.node, arguments)), named))


def _define(name: str, kind: type[ast.operator]) -> None:
    def apply(self: _StandIn, other: Any) -> _StandIn:
        return _log(self).note(ast.BinOp(_log(self).node(self), kind(), _log(self).node(other)))

    def apply_reflected(self: _StandIn, other: Any) -> _StandIn:
        return _log(self).note(ast.BinOp(_log(self).node(other), kind(), _log(self).node(self)))

    def apply_in_place(self: _StandIn, other: Any) -> _StandIn:
        log = _log(self)
        result = log.note(log.node(self))
        log.statements.append(
            ast.AugAssign(ast.Name(ast.unparse(log.node(result)), ast.Store()), kind(), log.node(other))
        )
        return result

    for prefix, method in (("", apply), ("r", apply_reflected), ("i", apply_in_place)):
        setattr(_StandIn, f"__{prefix}{name}__", method)


for _name, _kind in _OPERATORS.items():
    _define(_name, _kind)


def tree_from_running(function: Any, *, otherwise: Exception) -> ast.FunctionDef:
    code, log = function.__code__, _Log()
    is_straight = all(_STRAIGHT.fullmatch(each.opname) for each in dis.get_instructions(code))
    is_plain = code.co_argcount == len(inspect.signature(function, follow_wrapped=False).parameters)
    if not (is_straight and is_plain) or "super" in code.co_names:
        raise otherwise
    parameters = code.co_varnames[: code.co_argcount]
    outer = {name: _StandIn(log, name) for name in code.co_names}
    cells = tuple(types.CellType(_StandIn(log, name)) for name in code.co_freevars)
    try:
        result = types.FunctionType(code, outer, closure=cells)(*[_StandIn(log, name) for name in parameters])
    except Exception:
        raise otherwise from None
    tree: Any = ast.parse(f"def forward({', '.join(parameters)}): pass").body[0]
    tree.body = [*log.statements, ast.Return(log.node(result))]
    return tree
