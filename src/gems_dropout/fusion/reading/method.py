"""All that is read from one function, once for all instances of its class."""

import ast
import functools

from gems_dropout.fusion.reading import source
from gems_dropout.fusion.reading.liveness import Liveness
from gems_dropout.fusion.reading.lowering import Block, Instruction, Kind, lowered
from gems_dropout.fusion.reading.paths import Path, Paths
from gems_dropout.fusion.reading.source import Definition, Unreadable

_SEE_VARIABLES = frozenset({"locals", "f_locals", "eval", "exec", "breakpoint"})
_SEE_VARIABLES_BY_DEFAULT = frozenset({"vars", "dir"})


def _inspects_its_variables(node: ast.AST) -> bool:
    match node:
        case ast.Name(name) | ast.Attribute(attr="locals" | "f_locals" as name):
            return name in _SEE_VARIABLES
        case ast.Call(ast.Name(name), []):
            return name in _SEE_VARIABLES_BY_DEFAULT
    return False


class Method:
    def __init__(self, definition: Definition, *, is_wrapper: bool) -> None:
        """A decorator's wrapper may take its module among its `*arguments`."""
        self.definition, self.tree = definition, source.tree_of(definition)
        nodes, code = list(ast.walk(self.tree)), definition.code
        if not (code.co_argcount or is_wrapper) or any(map(_inspects_its_variables, nodes)):
            raise Unreadable(f"{definition.qualname} inspects its own variables, or names no self")
        self.blocks = lowered(self.tree)
        self.liveness, self.paths = Liveness(self.blocks), Paths(definition, self.tree)
        declared = [each.names for each in nodes if isinstance(each, ast.Global | ast.Nonlocal)]
        self._shared = {definition.mangled(name) for names in (code.co_cellvars, *declared) for name in names}
        self.calls: dict[Path, list[Instruction]] = {}  # by what may be called
        for block in self.blocks.values():
            for each in block.instructions:
                for path in self.paths.of(each.written.func) if each.kind in (Kind.CALL, Kind.STARRED_CALL) else ():
                    self.calls.setdefault(path, []).append(each)
        # A helper may also be handed to other code, which calls it.
        named = [path for each in nodes if isinstance(each, ast.Attribute) for path in self.paths.of(each)]
        self.own_attributes = [path for path in dict.fromkeys(named) if path.is_own_attribute]

    @property
    def body(self) -> Block:
        return self.blocks[self.tree, "body"]

    @property
    def self_name(self) -> str | None:
        code = self.definition.code
        return code.co_varnames[0] if code.co_argcount else None

    def is_shared(self, variable: str) -> bool:
        """Whether other functions can see it."""
        return self.definition.mangled(variable) in self._shared

    @property
    def returned(self) -> Instruction | None:
        """What the last statement returns."""
        last = self.body.instructions[-1]
        return last.operands[0] if isinstance(last.node, ast.Return) and last.operands else None


@functools.lru_cache(maxsize=source.MAX_FUNCTIONS)
def _method_or_reason(definition: Definition, is_wrapper: bool) -> Method | str:
    try:
        return Method(definition, is_wrapper=is_wrapper)
    except Unreadable as error:
        return str(error)


def read_definition(definition: Definition, *, is_wrapper: bool = False) -> Method:
    if isinstance(method := _method_or_reason(definition, is_wrapper), str):
        raise Unreadable(method)
    return method


def read(function: object) -> Method:
    return read_definition(Definition.of(function), is_wrapper=hasattr(function, "__wrapped__"))
