"""Tells from the code what one read of a module's `training` flag decides."""

import ast
import dis
import enum
import functools
import inspect
import itertools
import linecache
import re
import types
from collections.abc import Iterable, Iterator, Mapping

MAX_FILES = 64
MAX_CALL_DEPTH = 3

_ATTENTION = "scaled_dot_product_attention"
_ATTENTIONS_P = 4  # among its arguments
_DROPS = re.compile(r"(?<!layer)(?<!layer_)drop|stochastic_depth|^multi_head_attention_forward$|^(lstm|gru|rnn_\w+)$")
DOES_MORE = re.compile(r"^(rand|uniform|bernoulli|normal_?$)|(batch|instance)_norm|checkpoint|rrelu")
_CONVERTS = frozenset({"bool", "float", "int"})


class Purpose(enum.Flag):
    NONE = 0
    DROPOUT = enum.auto()
    UNKNOWN = enum.auto()
    OTHER = enum.auto()  # such as LayerDrop, or running statistics


def any_of(purposes: Iterable[Purpose]) -> Purpose:
    return functools.reduce(Purpose.__or__, purposes, Purpose.NONE)


def _as_number(purpose: Purpose) -> Purpose:
    """A number that reaches a dropout is its probability, whatever unknown code also looks at it."""
    return purpose & ~Purpose.UNKNOWN if Purpose.DROPOUT in purpose else purpose


class _File:
    def __init__(self, text: str) -> None:
        self.nodes = list(ast.walk(ast.parse(text)))
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self.functions = [each for each in self.nodes if isinstance(each, ast.FunctionDef)]
        self.flag_reads = [each for each in self.nodes if isinstance(each, ast.Attribute) and each.attr == "training"]

    def scope_of(self, node: ast.AST) -> ast.AST:
        while not isinstance(node, ast.FunctionDef | ast.Module):
            node = self.parents[node]
        return node


_parsed = functools.lru_cache(maxsize=MAX_FILES)(_File)


def _file_of(code: types.CodeType, names: Mapping[str, object]) -> _File:
    try:
        return _parsed("".join(linecache.getlines(code.co_filename, dict(names))))
    except SyntaxError:
        return _parsed("")


class _Flow:
    """Follows a value forward through one file, whose globals are `names`."""

    def __init__(self, file: _File, names: Mapping[str, object], depth: int = 0) -> None:
        self._file, self._names, self._depth = file, names, depth
        self._followed: set[tuple[ast.AST, str]] = set()

    def of_value(self, node: ast.AST) -> Purpose:
        match parent := self._file.parents[node]:
            case ast.keyword(str(name)):
                return self._of_argument(self._file.parents[parent], name)
            case ast.Call(args=arguments) if node in arguments:
                return self._of_argument(parent, arguments.index(node))  # type: ignore[arg-type]
            case ast.Dict(keys, values) if node in values:
                return self._of_key(keys[values.index(node)])  # type: ignore[arg-type]
            case ast.If(test) if node is test:
                return self._of_branches(parent)
            case ast.Return():
                return self._of_result(self._file.scope_of(parent))
            case ast.Assign() | ast.AnnAssign() | ast.AugAssign() | ast.NamedExpr():
                return self._of_targets(parent) | (
                    self.of_value(parent) if isinstance(parent, ast.expr) else Purpose.NONE
                )
            case ast.IfExp(_, first, second) if ast.Call in (type(first), type(second)):
                dropping = any_of(map(self._of_operand, (first, second)))
                return self._other_effects(parent) | _as_number(dropping | self.of_value(parent))
            case ast.IfExp() | ast.BinOp():
                return self._other_effects(parent) | _as_number(self.of_value(parent))
            case ast.BoolOp() | ast.UnaryOp() | ast.Compare() | ast.Tuple():
                return self._other_effects(parent) | self.of_value(parent)
        return Purpose.UNKNOWN

    def _of_key(self, key: ast.AST | None) -> Purpose:
        return Purpose.DROPOUT if isinstance(key, ast.Constant) and _DROPS.search(str(key.value)) else Purpose.UNKNOWN

    def _of_variable(self, scope: ast.AST, name: str) -> Purpose:
        if (scope, name) in self._followed:
            return Purpose.NONE
        self._followed.add((scope, name))
        found = [each for each in ast.walk(scope) if name in (getattr(each, "id", None), getattr(each, "attr", None))]
        return any_of(self.of_value(each) for each in found if type(getattr(each, "ctx", None)) is ast.Load)

    def _of_targets(self, assignment: ast.AST) -> Purpose:
        purpose = Purpose.NONE
        for target in getattr(assignment, "targets", None) or [assignment.target]:  # type: ignore[attr-defined]
            for each in getattr(target, "elts", [target]):
                if isinstance(each, ast.Name):
                    purpose |= self._of_variable(self._file.scope_of(assignment), each.id)
                else:
                    purpose |= self._of_key(getattr(each, "slice", None))
        return purpose

    def _of_result(self, function: ast.AST) -> Purpose:
        """For a helper or a property, which this file uses by its name."""
        name = getattr(function, "name", "forward")
        if name == "forward" or (function, "") in self._followed:
            return Purpose.UNKNOWN
        self._followed.add((function, ""))
        uses = [each for each in self._file.nodes if name in (getattr(each, "id", None), getattr(each, "attr", None))]
        results = [call if getattr(call := self._file.parents[each], "func", None) is each else each for each in uses]
        return any_of(map(self.of_value, results)) or Purpose.UNKNOWN

    def _resolved(self, node: ast.AST) -> object:
        if isinstance(node, ast.Attribute):
            owner = self._resolved(node.value)
            return vars(owner).get(node.attr) if isinstance(owner, types.ModuleType) else None
        return self._names.get(node.id) if isinstance(node, ast.Name) else None

    def _callee_name(self, call: ast.AST) -> str:
        function = getattr(call, "func", call)
        found, written = self._resolved(function), getattr(function, "attr", None) or getattr(function, "id", "")
        return getattr(found, "__name__", written) if inspect.isroutine(found) else written

    def _of_argument(self, call: ast.AST, place: int | str) -> Purpose:
        name = self._callee_name(call)
        is_attentions_p = place in ("p", _ATTENTIONS_P) and name.endswith("attention")
        if is_attentions_p or _DROPS.search(name) or _DROPS.search(str(place)):
            return Purpose.DROPOUT
        if DOES_MORE.search(name):
            return Purpose.OTHER
        return self.of_value(call) if name in _CONVERTS else self._of_parameter(call, name, place)

    def _of_parameter(self, call: ast.AST, name: str, place: int | str) -> Purpose:
        function, file, names = self._resolved(getattr(call, "func", call)), self._file, self._names
        if inspect.isfunction(function := inspect.unwrap(function) if callable(function) else None):
            file, names = _file_of(function.__code__, function.__globals__), function.__globals__
        purpose = Purpose.NONE
        for definition in file.functions if self._depth < MAX_CALL_DEPTH else ():
            parameters = [each.arg for each in (*definition.args.posonlyargs, *definition.args.args)]
            by_position = dict(enumerate(parameters[parameters[:1] == ["self"] :]))
            parameter = place if isinstance(place, str) else by_position.get(place)
            if definition.name == name and parameter:
                purpose |= _Flow(file, names, self._depth + 1)._of_variable(definition, parameter)
        return purpose or Purpose.UNKNOWN

    def _other_effects(self, node: ast.AST) -> Purpose:
        calls = [each for each in ast.walk(node) if isinstance(each, ast.Call)]
        return Purpose.OTHER if any(DOES_MORE.search(self._callee_name(each)) for each in calls) else Purpose.NONE

    def _of_operand(self, node: ast.AST | None) -> Purpose:
        """Of computing it at all. Attention that does not drop is the other branch of one that does."""
        if not isinstance(node, ast.Call):
            return any_of(map(self._of_operand, ast.iter_child_nodes(node))) if node else Purpose.NONE
        name, keywords = self._callee_name(node), [each.arg or "" for each in node.keywords]
        if any(map(_DROPS.search, [name, *keywords])) or (name == _ATTENTION and len(node.args) > _ATTENTIONS_P):
            return Purpose.DROPOUT
        return Purpose.NONE if name in (_ATTENTION, *_CONVERTS) else Purpose.UNKNOWN

    def _of_statement(self, statement: ast.stmt) -> Purpose:
        match statement:
            case ast.Assign(value=value) | ast.AnnAssign(value=value):
                is_computed = isinstance(value, ast.Call) and self._callee_name(value) not in _CONVERTS
                return self._of_operand(value) if is_computed else _as_number(self._of_targets(statement))
            case ast.Return(ast.Call() | ast.Name() as value):
                return self._of_operand(value)
            case ast.Return():
                return _as_number(self._of_result(self._file.scope_of(statement))) & ~Purpose.UNKNOWN
            case ast.If(_, body, orelse):
                return any_of(map(self._of_statement, body + orelse))
        return Purpose.NONE if isinstance(statement, ast.Pass) else Purpose.UNKNOWN

    def _of_branches(self, choice: ast.If) -> Purpose:
        """A branch that returns makes the rest of its block the other branch."""
        statements = choice.body + choice.orelse
        if other := any_of(map(self._other_effects, [choice.test, *statements])):
            return other | any_of(map(self._of_statement, statements))
        block = getattr(self._file.parents[choice], "body", [])
        if isinstance(statements[-1], ast.Return) and not choice.orelse and choice in block:
            rest = block[block.index(choice) + 1 :]
            is_short = len(rest) == 1
            statements = statements + rest if is_short else [*statements, ast.Expr(choice.test)]
        return any_of(map(self._of_statement, statements))


def _guessed_from_bytecode(code: types.CodeType, offset: int) -> Purpose:
    """Without source, a read on a line that names attention or chooses a 0 counts, if the function attends."""
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    named = [each.argval for each in dis.get_instructions(code) if lines.get(each.offset) == lines.get(offset)]
    if any(isinstance(name, str) and DOES_MORE.search(name) for name in named):
        return Purpose.OTHER
    is_near = any(name in (0, _ATTENTION) or _DROPS.search(str(name)) for name in named)
    return Purpose.DROPOUT if is_near and _ATTENTION in code.co_names else Purpose.UNKNOWN


def purpose_of_read(code: types.CodeType, offset: int, names: Mapping[str, object]) -> Purpose:
    """For the instruction at `offset` in the code, whose globals are `names`."""
    file = _file_of(code, names)
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    reads = [each for each in file.flag_reads if each.end_lineno == line]
    if hasattr(code, "co_positions"):  # since Python 3.11
        column = next(itertools.islice(code.co_positions(), offset // 2, None))[3]
        reads = [each for each in reads if each.end_col_offset == column] or reads
    if not reads:
        return _guessed_from_bytecode(code, offset)
    return any_of(_Flow(file, names).of_value(each) for each in reads)


def purposes_in(owner: type) -> Iterator[Purpose]:
    """Those of all the reads in the class's methods and properties."""
    for member in [each for base in owner.__mro__[:-1] for each in vars(base).values()]:
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function) and "training" in (function := inspect.unwrap(function)).__code__.co_names:
            for each in dis.get_instructions(function):
                if (each.opname, each.argval) == ("LOAD_ATTR", "training"):
                    yield purpose_of_read(function.__code__, each.offset, function.__globals__)
