"""Writes the text that evaluates a window's operands before any of its operations."""

import ast
from collections.abc import Collection, Sequence

from gems_dropout.fusion.reading.lowering import PREFIX, Instruction, Kind
from gems_dropout.fusion.reading.method import Method
from gems_dropout.fusion.reading.operations import Operation, operator_name
from gems_dropout.fusion.reading.sums import Ahead
from gems_dropout.fusion.reading.windows import Stretch, Window


def tuple_of(parts: Sequence[str]) -> str:
    return f"({''.join(f'{each}, ' for each in parts)})"


class GuardText:
    def __init__(self, window: Window, method: Method, start: Instruction | None = None) -> None:
        """The guard stands ahead of `start`, which is the window's first unless a branch comes before that."""
        self._window, self._start, self._mangled = window, start or window.first, method.definition.mangled

    def _attribute(self, owner: str, name: str) -> str:
        return f"{PREFIX}attribute({owner}, {self._mangled(name)!r})"

    def operand(self, operand: Instruction, *, may_wait: bool = False) -> str:
        if operand.block is self._start.block and operand.index < self._start.index:
            return operand.temporary
        parts = [self.operand(each, may_wait=operand.kind is Kind.OPERATOR) for each in operand.operands]
        match operand.kind:
            case Kind.LOAD if operand.partner and operand.partner in self._window.instructions:
                return self.operand(*operand.partner.operands, may_wait=may_wait)
            case Kind.ATTRIBUTE:
                return self._attribute(parts[0], operand.node.attr)
            case Kind.OPERATOR | Kind.CALL:
                opening = "called(" if operand.kind is Kind.CALL else f"computed({operator_name(operand)!r}, "
                computed = f"{PREFIX}{opening}{', '.join(parts)})"
                return computed if may_wait else f"{PREFIX}at_hand({computed})"
            case Kind.GROUP if isinstance(node := operand.node, ast.Slice):
                bounds = [parts.pop(0) if each else "None" for each in (node.lower, node.upper, node.step)]
                return f"{PREFIX}slice({', '.join(bounds)})"
            case Kind.GROUP:
                return f"[{', '.join(parts)}]" if isinstance(operand.node, ast.List) else tuple_of(parts)
        return ast.unparse(operand.node)

    def _read(self, node: ast.expr) -> str:
        return (
            self._attribute(self._read(node.value), node.attr) if isinstance(node, ast.Attribute) else ast.unparse(node)
        )

    def _test(self, test: ast.expr) -> str:
        match test:
            case ast.UnaryOp(_, operand):
                return f"not ({self._test(operand)})"
            case ast.Compare(value, [operator]):
                return f"{self._read(value)} {'is' if isinstance(operator, ast.Is) else 'is not'} None"
        return f"{PREFIX}flag({self._read(test)})"

    def _step(self, operation: Operation) -> str:
        is_method = isinstance(operation.callee, str)
        callee = f"{PREFIX}Tensor.{operation.callee}" if is_method else self.operand(operation.callee)  # type: ignore[arg-type]
        parts = [self.operand(each, may_wait=len(operation.others) == 1) for each in operation.others]  # a residual
        parts += [f"{name}={self.operand(each)}" for name, each in operation.keywords]
        if operation.is_input_second:
            return f"{PREFIX}step_on_second({callee}, {parts[0]})"
        return f"{PREFIX}makers[{callee}]({', '.join(parts)})" if parts else f"{PREFIX}step_of({callee})"

    def steps(self, identities: Collection[Operation]) -> str:
        steps: list[str] = []
        for each in reversed(self._window.operations):
            step = self._step(each)
            steps.insert(0, f"{PREFIX}behind({step}, {steps.pop(0)})" if each in identities else step)
        if condition := self._window.condition:
            steps[0] = f"{steps[0]} if {self._test(condition)} else {PREFIX}IdentityStep()"
        return tuple_of(steps)

    def takers(self, callees: Sequence[Instruction]) -> str:
        return tuple_of([f"{PREFIX}step_of({self.operand(each)})" for each in callees])

    def norm_ahead(self, ahead: Ahead, skipper: str | None) -> str:
        """Makes the norm and its taker the `takers`. `skipper` is that of a branch that holds the norm."""
        checks = [self.operand(each) for each in ahead.reads]
        for callee, *sizes in [each.operands for each in ahead.reshapes]:
            checks.append(f"{PREFIX}check_reshaping({', '.join([repr(callee.node.attr), *map(self.operand, sizes)])})")
        norm = f"{PREFIX}step_of({self.operand(ahead.call.operands[0])})"
        norm = f"{skipper}.unless_skipping({norm})" if skipper else norm
        if ahead.tests:
            norm = f"{PREFIX}UNSURE if {' or '.join(map(self._test, ahead.tests))} else {norm}"
        taker = [f"{PREFIX}opening_step({self.operand(ahead.taker)})"] if ahead.taker else []
        return (
            f"try: {'; '.join([*checks, f'{PREFIX}takers = {tuple_of([norm, *taker])}'])}\n"
            f"except {PREFIX}unsure: {PREFIX}takers = ({PREFIX}UNSURE,)"
        )

    def later_operands(self) -> str:
        later = Stretch(self._start, self._window.last).later_operands
        return "".join(f"{each.temporary} = {self.operand(each)}; " for each in later)
