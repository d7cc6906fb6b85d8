"""Writes a region's rehearsal: a function of the names that it reads, in which each operation goes through a `Stage`.

For `if mask is not None: scores = scores + mask[0]` that reads:

    if (mask is not None):
        scores = stage.operate("add", scores, stage.operate("getitem", mask, 0))
"""

import ast
import functools
from collections.abc import Sequence

from gems_dropout.fusion.guards.rehearsing import Rehearsal
from gems_dropout.fusion.reading.lowering import PREFIX, Instruction, Kind
from gems_dropout.fusion.reading.method import Method
from gems_dropout.fusion.reading.operations import OPERATOR_NAMES
from gems_dropout.fusion.reading.regions import Region
from gems_dropout.fusion.reading.source import MAX_FUNCTIONS

_STAGE = f"{PREFIX}stage"
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
_IDENTITIES = {ast.Is: "is", ast.IsNot: "is not"}


class _Unrehearsable(Exception):
    pass


def _on_stage(method: str, *arguments: str) -> str:
    return f"{_STAGE}.{method}({', '.join(arguments)})"


class _Writer:
    def __init__(self, method: Method, scores: str) -> None:
        self._mangled = method.definition.mangled
        self.inputs, self._assigned = {scores: None}, {scores}
        self.variables: dict[str, None] = {}  # that it may assign

    def _operator(self, operator: ast.AST, *operands: ast.expr, prefix: str = "") -> str:
        if (name := (OPERATOR_NAMES | _COMPARISONS).get(type(operator))) is None:
            raise _Unrehearsable
        return _on_stage("operate", repr(prefix + name), *map(self._expression, operands))

    def _constant(self, node: ast.expr) -> str:
        return _on_stage("constant", self._expression(node))

    def _expression(self, node: ast.expr | None) -> str:
        match node:
            case None:
                return "None"
            case ast.Constant():
                return ast.unparse(node)
            case ast.Name(name):
                if name not in self._assigned:
                    self.inputs[name] = None
                return name
            case ast.Attribute(owner, name):
                return _on_stage("attribute", self._expression(owner), repr(self._mangled(name)))
            case ast.UnaryOp(ast.Not(), operand):
                return f"(not {self._constant(operand)})"
            case ast.UnaryOp(operator, operand):
                return self._operator(operator, operand)
            case ast.Compare(first, [ast.Is() | ast.IsNot() as test], [ast.Constant() as second]):
                return f"({self._expression(first)} {_IDENTITIES[type(test)]} {self._expression(second)})"
            case ast.BinOp(first, between, second) | ast.Compare(first, [between], [second]):
                return self._operator(between, first, second)
            case ast.Subscript(container, index):
                return self._operator(node, container, index)
            case ast.BoolOp(joint, operands):
                return f"({(' and ' if isinstance(joint, ast.And) else ' or ').join(map(self._constant, operands))})"
            case ast.IfExp(condition, first, second):
                return f"({self._expression(first)} if {self._constant(condition)} else {self._expression(second)})"
            case ast.Slice(lower, upper, step):
                return _on_stage("slice", *map(self._expression, (lower, upper, step)))
            case ast.Starred(items):
                return f"*{self._constant(items)}"
            case ast.Tuple(parts):
                return f"({''.join(f'{self._expression(each)}, ' for each in parts)})"
            case ast.List(parts):
                return f"[{', '.join(map(self._expression, parts))}]"
            case ast.Call(callee, arguments, keywords) if all(each.arg for each in keywords):
                named = [f"{each.arg}={self._expression(each.value)}" for each in keywords]
                return _on_stage("call", *map(self._expression, (callee, *arguments)), *named)
        raise _Unrehearsable

    def _assignment(self, names: Sequence[str], targets: str, value: str) -> list[str]:
        self._assigned.update(names)
        self.variables |= dict.fromkeys(each for each in names if not each.startswith(PREFIX))
        return [f"{targets} = {value}"]

    def _branch(self, statements: Sequence[ast.stmt]) -> tuple[list[str], set[str]]:
        """And what is assigned by its end. One that cannot be rehearsed matters only if it is taken."""
        before, inputs = set(self._assigned), dict(self.inputs)
        try:
            lines = [line for each in statements for line in self._statement(each)]
        except _Unrehearsable:
            lines, self.inputs = [_on_stage("unsure")], inputs
        assigned, self._assigned = self._assigned, before
        return [f"    {line}" for line in lines or ["pass"]], assigned

    def _statement(self, node: ast.stmt) -> list[str]:
        match node:
            case ast.Assign([ast.Name(name)], value):
                return self._assignment([name], name, self._expression(value))
            case ast.Assign([ast.Tuple(targets) as target], value) if all(type(each) is ast.Name for each in targets):
                return self._assignment([*map(ast.unparse, targets)], ast.unparse(target), self._constant(value))
            case ast.Assign([ast.Attribute(owner, name)], value):
                return [_on_stage("store", self._expression(owner), repr(self._mangled(name)), self._expression(value))]
            case ast.AugAssign(ast.Name(name) as variable, operator, value):
                return self._assignment([name], name, self._operator(operator, variable, value, prefix="i"))
            case ast.Expr(value):
                return [self._expression(value)]
            case ast.Assert(test):
                return [f"if not {self._constant(test)}: {_on_stage('unsure')}"]
            case ast.If(test, body, otherwise):
                header, (first, in_first), (second, in_second) = (
                    self._constant(test),
                    *map(self._branch, (body, otherwise)),
                )
                self._assigned = in_first & in_second
                return [f"if {header}:", *first, "else:", *second]
        raise _Unrehearsable

    def instruction(self, each: Instruction) -> list[str]:
        if isinstance(node := each.node, ast.stmt):
            return self._statement(node)
        if each.kind is Kind.IN_PLACE_OPERATOR:
            value = self._operator(node.op, node.left, node.right, prefix="i")
        else:
            value = self._expression(node)
        return self._assignment([each.temporary], each.temporary, value)


@functools.lru_cache(maxsize=MAX_FUNCTIONS)
def rehearsal_of(method: Method, region: Region) -> Rehearsal | None:
    """None if it could never come to its end."""
    writer = _Writer(method, region.scores)
    try:
        lines = [line for each in region.instructions for line in writer.instruction(each)]
    except _Unrehearsable:
        return None
    names: dict = {}
    text = "\n    ".join([f"def rehearse({_STAGE}, {', '.join(writer.inputs)}):", *lines, "return locals()"])
    exec(compile(text, "<gems_dropout's rehearsal>", "exec"), names)
    return Rehearsal(
        function=names["rehearse"],
        inputs=tuple(writer.inputs),
        outputs=tuple(region.needed(method, writer.variables)),
        released=tuple(region.released(method, writer.variables)),
        result=region.last.temporary,
    )
