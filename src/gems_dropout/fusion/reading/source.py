"""From a function to its syntax tree, and from a changed tree back to a function."""

import ast
import dis
import functools
import hashlib
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

MAX_SOURCES = 1024
# These depend on the rest of the file, or on nothing that the function does.
_IMMATERIAL = frozenset({"PUSH_NULL", "NOP", "EXTENDED_ARG"})
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


class Unreadable(Exception):
    """Says why a function cannot be rewritten."""


class SourceMissing(Unreadable):
    pass


def _nested(code: types.CodeType, name: str) -> types.CodeType:
    return [each for each in code.co_consts if isinstance(each, types.CodeType) and each.co_name == name][-1]


def private_prefix(function: Any) -> str:
    """What Python puts before a name such as `__helper` in this method."""
    path = function.__qualname__.split(".")
    return "_" + path[-2].lstrip("_") if len(path) > 1 and path[-2].isidentifier() else ""


def _compiled(function: Any, tree: ast.FunctionDef, constants: list[str]) -> types.CodeType:
    """The enclosing function supplies the closure, and the class mangles private names as the real one did."""
    owner = "__" + private_prefix(function)
    names = ", ".join([*function.__code__.co_freevars, *constants])
    module: Any = ast.parse(f"def enclosing({names}):\n class {owner}: pass")
    module.body[0].body[0].body = [tree]
    code = compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec", dont_inherit=True)
    return _nested(_nested(_nested(code, "enclosing"), owner), tree.name)


def _behaviour(code: types.CodeType) -> Iterator[Any]:
    """The bytecode, without what differs when a function is compiled on its own."""
    instructions = list(dis.get_instructions(code))
    counts = itertools.accumulate((each.opname not in _IMMATERIAL for each in instructions), initial=0)
    ordinals = dict(zip([each.offset for each in instructions], counts, strict=False))
    yield code.co_varnames
    for each in instructions:
        argument = code.co_consts[each.arg or 0] if each.opcode in dis.hasconst else each.argval
        if isinstance(argument, types.CodeType):
            yield from _behaviour(argument)
        elif each.opname not in _IMMATERIAL and "<locals>" not in str(argument):
            yield (
                each.opname.replace("LOAD_METHOD", "LOAD_ATTR"),
                ordinals[argument] if each.opcode in _JUMPS else argument,
            )


def _parsed(text: str, first_line: int) -> ast.FunctionDef:
    is_indented = text[0].isspace()  # Removing the indentation would change strings of several lines.
    tree: Any = ast.parse("if 1:\n" * is_indented + text).body[0]
    return ast.increment_lineno(tree.body[0] if is_indented else tree, first_line - 1 - is_indented)


@functools.lru_cache(maxsize=MAX_SOURCES)
def _text_of(function: Any, code: types.CodeType) -> tuple[str, int]:
    try:
        lines, first_line = inspect.getsourcelines(code)
        tree = _parsed("".join(lines), first_line)
        if type(tree) is ast.FunctionDef and list(_behaviour(_compiled(function, tree, []))) == list(_behaviour(code)):
            return "".join(lines), first_line
    except (OSError, SyntaxError, IndexError):
        pass
    raise SourceMissing(f"the source of {function.__qualname__} is missing, or is not the code that runs")


def tree_of(function: Any) -> ast.FunctionDef:
    """A tree of the caller's own, without the docstring."""
    if not inspect.isfunction(function) or inspect.isgeneratorfunction(function):
        raise Unreadable("its forward is no plain Python function")
    tree = _parsed(*_text_of(function, function.__code__))
    if ast.get_docstring(tree) is not None:
        tree.body = tree.body[1:] or [ast.Pass()]
    return tree


def digest(function: Any) -> str:
    """Changes with what the function does, and not with its comments, annotations or layout."""
    body = "\n".join(map(ast.unparse, tree_of(function).body))
    return hashlib.sha256(body.encode()).hexdigest()[:12]


def _like(function: Any, code: types.CodeType, cells: list[types.CellType]) -> Any:
    made = types.FunctionType(code, function.__globals__, None, function.__defaults__, tuple(cells))
    made.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(made, function)


def function_from(function: Any, tree: ast.FunctionDef, constants: dict[str, Any]) -> Callable[..., Any]:
    """`tree` with the function's globals, closure and defaults. Tracebacks show the function's own lines."""
    code = _compiled(function, tree, list(constants))
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells |= {name: types.CellType(value) for name, value in constants.items()}
    return _like(function, code, [cells[name] for name in code.co_freevars])


def call_as_data(function: ast.expr, arguments: list[ast.expr], keywords: list[ast.keyword]) -> list[ast.expr]:
    """Expressions for the function, a tuple and a dict, which evaluate all that the call would, in its order."""
    keys: list[ast.expr | None] = [None if each.arg is None else ast.Constant(each.arg) for each in keywords]
    return [function, ast.Tuple(arguments, ast.Load()), ast.Dict(keys, [each.value for each in keywords])]


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _decorated(function: Any) -> Any:
    inner = getattr(function, "__wrapped__", None)
    is_held = inner is not None and any(
        contents(cell) is inner for cell in getattr(function, "__closure__", None) or ()
    )
    return inner if is_held else None


def undecorated(function: Any) -> Any:
    inner = _decorated(function)
    return function if inner is None else undecorated(inner)


def redecorated(function: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """The function's decorators around `replacement`."""
    inner = _decorated(function)
    if inner is None:
        return replacement
    new_cell = types.CellType(redecorated(inner, replacement))
    cells = [new_cell if contents(cell) is inner else cell for cell in function.__closure__]
    return _like(function, function.__code__, cells)
