"""Follows the sum of a pre-norm block into its norm, and the norm's result into the call that takes it."""

import ast
import dataclasses
import functools

from gems_dropout.fusion.reading.lowering import Block, Instruction, Kind
from gems_dropout.fusion.reading.method import Method
from gems_dropout.fusion.reading.operations import RESHAPES, handed_on, operator_name
from gems_dropout.fusion.reading.source import MAX_FUNCTIONS
from gems_dropout.fusion.reading.windows import MAX_LENGTH, Window, call_on, is_all_reads, is_plain_test, is_read

_DESCRIPTIONS = ("shape", "dtype", "device", "ndim")


@dataclasses.dataclass(frozen=True)
class Ahead:
    """A call that a window's kernel may do ahead of its turn. The guards must pass all that lies between."""

    call: Instruction
    reads: tuple[Instruction, ...]
    reshapes: tuple[Instruction, ...]  # calls, on the sum
    tests: tuple[ast.expr, ...]  # of `if`s, which must not be taken
    taker: Instruction | None  # the callee that alone gets the call's result


def _roots(read: Instruction) -> set[str]:
    return read.mentioned.union(*map(_roots, read.operands))


class _Holders:
    """The variables and instructions that hold the sum, as the code goes on."""

    def __init__(self, method: Method, total: Instruction) -> None:
        self._method = method
        self.pending = {total}
        self.variables: set[str] = set()

    def step(self, each: Instruction) -> list[Instruction]:
        """Gives the operands by which the instruction does more with the sum than move it."""
        used = [operand for operand in each.operands if operand in self.pending]
        self.pending.difference_update(used)
        if each.kind is Kind.LOAD and each.variable in self.variables:
            self.pending.add(each)
        elif each.kind is Kind.STORE and not self._method.is_shared(each.variable):
            (self.variables.add if used else self.variables.discard)(each.variable)
            used = []
        self.variables = {name for name in self.variables if self._method.liveness.is_read_after(each, name)}
        return used

    def is_hidden_in(self, each: Instruction) -> bool:
        return each.kind in (Kind.OPAQUE, Kind.STARRED_CALL) and not self.variables.isdisjoint(each.mentioned)


def _is_a_residual_alone(holders: _Holders, later: list[Instruction]) -> bool:
    """The kernel adds the norm's share of the sum's gradient itself, so no hook or `retain_grad` may get the sum."""
    for each in later:
        if not holders.pending and not holders.variables:
            break
        if holders.is_hidden_in(each):
            return False
        used = holders.step(each)
        is_added = isinstance(each.node, ast.BinOp) and operator_name(each) == "add"
        is_written = each.kind is Kind.IN_PLACE_OPERATOR and each.operands[0] in used
        is_described = each.kind is Kind.ATTRIBUTE and each.node.attr in _DESCRIPTIONS
        if used and (is_written or not (is_added or is_described)):
            return False
    return not holders.pending and not holders.variables


def _has_handlers(block: Block | None) -> bool:
    """An exception could lead from it to other code of the method."""
    while block and isinstance(block.holder, ast.If | ast.For | ast.While):
        block = block.outer
    return bool(block and block.outer)


def _sole_call(method: Method, value: Instruction) -> Instruction | None:
    """The next call, if it takes the value as its one argument and nothing else does."""
    load = handed_on(value)
    call = call_on(load)
    between = value.block.instructions[value.index + 1 : call.index] if call else []
    stores = [each for each in between if each.kind is Kind.STORE]
    if not call or len(stores) > (load is not value) or not all(is_read(each) or each in stores for each in between):
        return None
    is_seen = load.kind is Kind.LOAD and (
        method.is_shared(load.variable) or method.liveness.is_read_after(load, load.variable)
    )
    return None if is_seen else call


@functools.lru_cache(maxsize=MAX_FUNCTIONS)
def call_ahead(method: Method, window: Window) -> Ahead | None:
    """The first call that takes the window's result, if that is otherwise only a residual."""
    total, holders = window.last, _Holders(method, window.last)
    later = total.block.instructions[total.index + 1 : total.index + 2 * MAX_LENGTH]
    assigned = set().union(*[each.assigned for each in window.instructions])
    reads, reshapes, tests = list[Instruction](), list[Instruction](), list[ast.expr]()

    def is_at_hand(read: Instruction) -> bool:
        return is_all_reads(read) and assigned.isdisjoint(_roots(read))

    for at, each in enumerate([] if _has_handlers(total.block) else later):
        used, node = holders.step(each), each.node
        if each.kind is Kind.CALL and used and call_on(used[0]) is each and is_at_hand(each.operands[0]):
            taker = call.operands[0] if (call := _sole_call(method, each)) else None
            assigned |= each.user.assigned if each.user else set()
            taker = taker if taker and is_at_hand(taker) else None
            reads = [read for read in reads if read.user not in reads and read not in (each.operands[0], taker)]
            ahead = Ahead(each, tuple(reads), tuple(reshapes), tuple(tests), taker)
            return ahead if _is_a_residual_alone(holders, later[at + 1 :]) else None
        if each.kind is Kind.ATTRIBUTE and used and node.attr in RESHAPES:
            holders.pending.add(each)
        elif each.kind is Kind.CALL and used == each.operands[:1] and used[0].kind is Kind.ATTRIBUTE:
            if node.keywords or not all(map(is_at_hand, each.operands[1:])):
                return None
            holders.pending.add(each)
            reshapes.append(each)
        elif used:
            return None
        elif isinstance(node, ast.If) and not node.orelse and is_plain_test(node.test):
            if any(getattr(name, "id", None) in assigned for name in ast.walk(node.test)):
                return None
            tests.append(node.test)
        elif each.kind is Kind.STORE:
            assigned.add(each.variable)
        elif each.kind not in (Kind.LOAD, Kind.CONSTANT):
            if not is_at_hand(each):
                return None
            reads.append(each)
    return None


def first_taker(method: Method) -> str | None:
    """The attribute of `self` that a `forward` calls on its input before all else, and that alone gets it."""
    code = method.definition.code
    for each in method.body.instructions if code.co_argcount > 1 else ():
        if each.kind is Kind.LOAD and each.variable == code.co_varnames[1]:
            is_seen_again = method.is_shared(each.variable) or method.liveness.is_read_after(each, each.variable)
            match not is_seen_again and (call := _sole_call(method, each)) and call.written.func:
                case ast.Attribute(ast.Name(method.self_name), name):
                    return method.definition.mangled(name)
            return None
        if not is_read(each):
            break
    return None
