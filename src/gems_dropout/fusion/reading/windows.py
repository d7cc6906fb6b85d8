"""A window is a run of instructions that holds a chain of operations, and otherwise only what guards can look at."""

import ast
import dataclasses
import functools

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
    inert_calls: frozenset[Instruction] = frozenset()  # guessed to hand an operand on, or to reshape it
    # A statement that puts the chain's value in a variable: it unpacks a callee's tuple, or is an `if` that holds
    # the first operation.
    opener: Instruction | None = None

    @property
    def condition(self) -> ast.expr | None:
        """Under which the first operation is done."""
        return self.opener.node.test if self.opener and isinstance(self.opener.node, ast.If) else None

    @property
    def input(self) -> str:
        """The name of the chain's value before the window."""
        input = self.operations[0].input
        return input.variable if self.condition else input.temporary

    @property
    def skipped_variables(self) -> list[str]:
        """A kernel leaves these without their values."""
        opened = [self.input] if self.condition else self.opener.unpacked[:1] if self.opener else []
        return opened + [each.variable for each in self.instructions if each.kind is Kind.STORE]


def is_read(instruction: Instruction) -> bool:
    """Whether a guard may be able to evaluate it ahead of its turn."""
    return instruction.kind in _READS or (instruction.kind is Kind.OPERATOR and bool(operator_name(instruction)))


def is_all_reads(instruction: Instruction) -> bool:
    return is_read(instruction) and all(map(is_all_reads, instruction.operands))


def is_plain_test(test: ast.AST) -> bool:
    """Whether a guard may evaluate the test of an `if`: it is a flag, or compares with None."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return is_plain_test(operand)
        case ast.Compare(value, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
            test = value
    while isinstance(test, ast.Attribute):
        test = test.value
    return isinstance(test, ast.Name)


def next_load(statement: Instruction, variable: str) -> Instruction | None:
    """If that is the variable's next mention."""
    nearby = statement.block.instructions[statement.index + 1 : statement.index + MAX_LENGTH]
    found = next((each for each in nearby if variable in each.mentioned), None)
    return found if found and found.kind is Kind.LOAD else None


def _has_only_reads_besides(window: Window) -> bool:
    own = {window.first, *[each for operation in window.operations for each in (operation.first, operation.result)]}
    stored: set[str] = set()
    for each in window.instructions:
        if each is window.opener:
            stored |= each.assigned
            own.add(next_load(each, window.skipped_variables[0]) or each)
        elif each.kind is Kind.STORE:
            stored.add(each.variable)
            if not window.holds(each.partner) and each.operands[0].kind is not Kind.CONSTANT:
                return False
        elif each not in own and each not in window.inert_calls:
            is_second_use = each.kind is Kind.LOAD and each.variable in stored and not each.partner
            if is_second_use or not is_read(each):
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
def is_sound(method: Method, window: Window) -> bool:
    """Whether the operations are all that happens in it, and none but its result is seen again."""
    is_short = window.last.index - window.first.index < MAX_LENGTH
    return is_short and _has_only_reads_besides(window) and _misses_no_variable(method, window)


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


def call_on(value: Instruction) -> Instruction | None:
    user = value.user
    return user if user and user.kind is Kind.CALL and user.node.args and user.operands[1:] == [value] else None


@functools.lru_cache(maxsize=MAX_FUNCTIONS)
def only_taker(method: Method, value: Instruction) -> Instruction | None:
    """The call that takes the value as its one argument, if no other code can get hold of it."""
    user = value.user
    if user is None or user.kind is not Kind.STORE:
        return call_on(value)
    variable, nearby = user.variable, user.block.instructions[user.index + 1 : user.index + MAX_LENGTH]
    for statement in () if method.is_shared(variable) else dict.fromkeys(each.statement for each in nearby):
        if any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(statement)):
            return None
        if not _is_only_passed_on(statement, variable):
            loads = [each for each in nearby if each.statement is statement and each.kind is Kind.LOAD]
            load = next((each for each in loads if each.variable == variable), None)
            return call_on(load) if load and not method.liveness.is_read_after(load, variable) else None
    return None
