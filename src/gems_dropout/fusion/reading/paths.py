"""Where an expression's value may come from, as in `self.layers[...].dropout`. This only serves guesses."""

import ast
import collections
import enum
from typing import NamedTuple

from gems_dropout.fusion.reading.source import Definition

MAX_PATHS = 8  # for one expression
MAX_ALIASES = 4  # that are followed, one through the other


class Root(enum.Enum):
    SELF = enum.auto()
    SUPER = enum.auto()
    OUTER = enum.auto()  # the closure or the globals, whose first key is the name


class Path(NamedTuple):
    root: Root
    keys: tuple[str | None, ...] = ()  # attributes' names, and None for any item

    @property
    def is_own_attribute(self) -> bool:
        return self.root is not Root.OUTER and len(self.keys) == 1 and self.keys[0] is not None

    def then(self, key: str | None) -> "Path":
        return Path(self.root, (*self.keys, key))


class Paths:
    def __init__(self, definition: Definition, tree: ast.FunctionDef) -> None:
        self._definition = definition
        self._self = definition.code.co_varnames[0] if definition.code.co_argcount else None
        self._locals = {*definition.code.co_varnames, *definition.code.co_cellvars}
        self._of_variables: dict[str, list[Path]] = {}
        self._assigned: dict[str, list[ast.expr]] = collections.defaultdict(list)
        for node in ast.walk(tree):
            match node:
                case ast.Assign([ast.Name(name)], value):
                    self._assigned[name].append(value)
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                    for target, value in zip(targets, values, strict=False):
                        self._assigned[getattr(target, "id", "")].append(value)
                case ast.For(ast.Name(name), container):
                    self._assigned[name].append(ast.Subscript(container, ast.Constant(0)))
                case ast.For(ast.Tuple(targets), container):
                    item = ast.Subscript(ast.Subscript(container, ast.Constant(0)), ast.Constant(0))
                    for target in targets:
                        self._assigned[getattr(target, "id", "")].append(item)

    def _of_variable(self, name: str, aliases: int) -> list[Path]:
        if name not in self._of_variables and aliases < MAX_ALIASES:
            self._of_variables[name] = []  # It may be assigned from itself.
            found = [path for value in self._assigned[name] for path in self.of(value, aliases + 1)]
            self._of_variables[name] = [*dict.fromkeys(found)][:MAX_PATHS]
        return self._of_variables.get(name, [])

    def of(self, node: ast.AST, aliases: int = 0) -> list[Path]:
        match node:
            case ast.Name(name) if name == self._self:
                return [Path(Root.SELF)]
            case ast.Name(name):
                return self._of_variable(name, aliases) if name in self._locals else [Path(Root.OUTER, (name,))]
            case ast.Attribute(owner, name):
                return [path.then(self._definition.mangled(name)) for path in self.of(owner, aliases)]
            case ast.Subscript(container):
                return [path.then(None) for path in self.of(container, aliases)]
            case ast.Call(ast.Name("super")):
                return [Path(Root.SUPER)]
        return []
