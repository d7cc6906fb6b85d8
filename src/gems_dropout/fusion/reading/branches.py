"""A branch is the run of instructions that makes a drop path's input, and nothing else that is seen again."""

import ast
import dataclasses
import functools

from gems_dropout.fusion.reading.lowering import Instruction, Kind
from gems_dropout.fusion.reading.method import Method
from gems_dropout.fusion.reading.source import MAX_FUNCTIONS
from gems_dropout.fusion.reading.windows import Stretch, Window, is_read

# These act alike in a function of their own.
_MOVABLE = (
    ast.Assign,
    ast.AugAssign,
    ast.AnnAssign,
    ast.Expr,
    ast.If,
    ast.For,
    ast.With,
    ast.Assert,
    ast.Raise,
    ast.Pass,
)


@dataclasses.dataclass(frozen=True)
class Branch(Stretch):
    inputs: tuple[str, ...]  # the variables that it reads, with `self` first
    result: str
    attributes: frozenset[str] | None  # of `self` that it names. None if it hands `self` on.


def _start_of(value: Instruction) -> int:
    return _start_of(value.operands[0]) if value.operands else value.index


def _last_of(window: Window) -> tuple[Instruction, str] | None:
    """The branch's last instruction, and the name that holds its result."""
    input = window.operations[0].input
    if input.kind is not Kind.LOAD:
        between = input.block.instructions[input.index + 1 : window.first.index]
        return (input, input.temporary) if all(map(is_read, between)) else None
    earlier = window.first.block.instructions[: window.first.index]
    last = next((each for each in reversed(earlier) if not is_read(each)), None)
    return (last, input.variable) if last and not last.user and input.variable in last.assigned else None


def _named_afterwards(last: Instruction, window: Window) -> set[str]:
    """From the branch's end to the window's, apart from the chain's own value."""
    chain, following = (
        {each.input for each in window.operations},
        last.block.instructions[last.index + 1 : window.last.index],
    )
    named = [each.mentioned for each in following if each not in chain and each.kind is not Kind.STORE]
    return set().union(*named) - ({window.input} if window.condition else set())


def _can_move(method: Method, window: Window, stretch: Stretch, needed: set[str]) -> bool:
    *inner, _ = instructions = stretch.instructions
    statements = [node for each in instructions for node in ast.walk(each.node) if isinstance(node, ast.stmt)]
    if not all(isinstance(each, _MOVABLE) for each in statements) or any(
        each.user and not stretch.holds(each.user) for each in inner
    ):
        return False
    assigned, taker = set().union(*[each.assigned for each in instructions]), window.last.user
    overwritten = taker.assigned if taker and taker.kind is Kind.STORE else set()
    is_seen = [method.liveness.is_read_after(window.last, each) for each in assigned - overwritten]
    return not (any(is_seen) or any(map(method.is_shared, assigned)) or assigned & {*needed, method.self_name})


def _attributes(method: Method, stretch: Stretch) -> frozenset[str] | None:
    nodes = {node for each in stretch.instructions for node in ast.walk(each.written)}
    selves = {each for each in nodes if isinstance(each, ast.Name) and each.id in (method.self_name, "super")}
    named = {each.value: each.attr for each in nodes if isinstance(each, ast.Attribute) and each.value in selves}
    return frozenset(map(method.definition.mangled, named.values())) if len(named) == len(selves) else None


@functools.lru_cache(maxsize=MAX_FUNCTIONS)
def branch_before(
    method: Method, window: Window, uncut: frozenset[Instruction], barred: frozenset[Instruction]
) -> Branch | None:
    """The longest that begins at no instruction that is `uncut`, and holds none that is `barred`."""
    if not (found := _last_of(window)) or not method.self_name:
        return None
    (last, result), best = found, None
    instructions, needed = last.block.instructions, _named_afterwards(last, window)
    start = _start_of(last)
    while _can_move(method, window, stretch := Stretch(instructions[start], last), needed):
        if not barred.isdisjoint(stretch.instructions):
            break
        best = best if stretch.first in uncut else stretch
        if not start or instructions[start - 1].user:
            break
        start = _start_of(instructions[start - 1])
    if not best or all(map(is_read, best.instructions)):
        return None
    code = method.definition.code
    own = {*code.co_varnames, *code.co_cellvars} - {method.self_name}
    read = [each for each in method.liveness.read_first(best.instructions) if method.definition.mangled(each) in own]
    return Branch(best.first, last, (method.self_name, *read), result, _attributes(method, best))
