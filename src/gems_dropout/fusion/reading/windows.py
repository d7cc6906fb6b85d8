"""A window is a run of instructions that holds a chain of operations, and otherwise only what guards can look at."""

import ast
import dataclasses
import functools
from collections.abc import Sequence

from gems_dropout.fusion.reading.lowering import Instruction, Kind
from gems_dropout.fusion.reading.method import Method
from gems_dropout.fusion.reading.operations import Operation, operator_name
from gems_dropout.fusion.reading.source import MAX_FUNCTIONS

MAX_LENGTH = 64  # instructions

_READS = (Kind.CONSTANT, Kind.LOAD, Kind.ATTRIBUTE, Kind.GROUP)


@dataclasses.dataclass(frozen=True)
class Stretch:
    """Adjacent instructions of one block."""

    first: Instruction
    last: Instruction  # Its result is the stretch's.

    @property
    def instructions(self) -> list[Instruction]:
        return self.first.block.instructions[self.first.index : self.last.index + 1]

    def holds(self, instruction: Instruction | None) -> bool:
        return instruction is not None and self.first.index <= instruction.index <= self.last.index

    @property
    def earlier_operands(self) -> list[Instruction]:
        return [operand for each in self.instructions for operand in each.operands if not self.holds(operand)]

    @property
    def later_operands(self) -> list[Instruction]:
        """Those that are evaluated in the stretch for what follows it, as `self.norm` may be."""
        return [each for each in self.instructions[:-1] if each.user and not self.holds(each.user)]


@dataclasses.dataclass(frozen=True)
class Window(Stretch):
    operations: tuple[Operation, ...]

    @property
    def skipped_variables(self) -> list[str]:
        """A kernel leaves these without their values."""
        return [each.variable for each in self.instructions if each.kind is Kind.STORE]


def _has_only_reads_besides(window: Window) -> bool:
    own = {window.first, *[each for operation in window.operations for each in (operation.first, operation.result)]}
    stored = set()
    for each in window.instructions:
        if each.kind is Kind.STORE:
            stored.add(each.variable)
            if not window.holds(each.partner) and each.operands[0].kind is not Kind.CONSTANT:
                return False
        elif each.kind is Kind.LOAD and each.variable in stored and not each.partner:
            return False  # Its second use
        elif each not in own and each.kind not in _READS and not (each.kind is Kind.OPERATOR and operator_name(each)):
            return False
    return True


def _misses_no_variable(method: Method, window: Window) -> bool:
    last, skipped = window.last, set(window.skipped_variables)
    if any(map(method.is_shared, skipped)):
        return False
    if last.user and last.user.kind is Kind.STORE:
        skipped.discard(last.user.variable)
    return not any(method.liveness.is_read_after(last, variable) for variable in skipped)


@functools.lru_cache(maxsize=MAX_FUNCTIONS)
def _checked(method: Method, window: Window) -> Window | None:
    is_short = window.last.index - window.first.index < MAX_LENGTH
    return window if is_short and _has_only_reads_besides(window) and _misses_no_variable(method, window) else None


def window_over(
    method: Method, operations: Sequence[Operation], *, after: Instruction | None = None, is_returned: bool = False
) -> Window | None:
    """None unless the operations are all that happens from the first to the last, and none but that is seen again.

    A chain may also begin in a helper, whose call is `after`. There it `is_returned`.
    """
    last = method.returned if is_returned else operations[-1].result
    assert last
    return _checked(method, Window(after or operations[0].first, last, tuple(operations)))


def _passes_on(node: ast.AST, variable: str) -> set[ast.AST]:
    """The read of the variable by which the node only describes it, or casts it into itself."""
    match node:
        case ast.Attribute(read, "dtype" | "shape" | "device"):
            return {read}
        case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(read, "to"))) if name == variable:
            return {read}
    return set()


def _is_only_passed_on(statement: ast.stmt, variable: str) -> bool:
    nodes = list(ast.walk(statement))
    harmless = set().union(*[_passes_on(each, variable) for each in nodes])
    written_in_place = {each.target for each in nodes if isinstance(each, ast.AugAssign)}
    names = [each for each in nodes if isinstance(each, ast.Name) and each.id == variable]
    return all(each in harmless or (isinstance(each.ctx, ast.Store) and each not in written_in_place) for each in names)


def _call_on(value: Instruction) -> Instruction | None:
    user = value.user
    return user if user and user.kind is Kind.CALL and user.node.args and user.operands[1:] == [value] else None


@functools.lru_cache(maxsize=MAX_FUNCTIONS)
def only_taker(method: Method, value: Instruction) -> Instruction | None:
    """The call that takes the value as its one argument, if no other code can get hold of it."""
    user = value.user
    if user is None or user.kind is not Kind.STORE:
        return _call_on(value)
    variable, nearby = user.variable, user.block.instructions[user.index + 1 : user.index + MAX_LENGTH]
    for statement in () if method.is_shared(variable) else dict.fromkeys(each.statement for each in nearby):
        if any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(statement)):
            return None
        if not _is_only_passed_on(statement, variable):
            loads = [each for each in nearby if each.statement is statement and each.kind is Kind.LOAD]
            load = next((each for each in loads if each.variable == variable), None)
            return _call_on(load) if load and not method.liveness.is_read_after(load, variable) else None
    return None
