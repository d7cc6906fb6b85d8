"""Which variables may yet be read after each instruction. In doubt they may.

A set of variables is an int with a bit for each.
"""

import ast
import collections
import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gems_dropout.fusion.reading.lowering import Block, Instruction, own_nodes, places_of_blocks

_ALL = -1
_LOOPS = (ast.For, ast.While)


class _Effect(NamedTuple):
    """Of running some code to its end."""

    reads: int = 0  # perhaps, before it has assigned them
    overwrites: int = 0  # for certain

    def live_before(self, live_after: int) -> int:
        return self.reads | live_after & ~self.overwrites


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


class Liveness:
    """It sets each instruction's `live_after`."""

    def __init__(self, blocks: Mapping[tuple[ast.AST, str], Block]) -> None:
        self._blocks, numbers = blocks, itertools.count()
        self._bits: dict[str, int] = collections.defaultdict(lambda: 1 << next(numbers))
        self._effects: dict[Instruction | Block, _Effect] = {}
        for block in reversed([*blocks.values()]):  # Inner ones come first.
            self._summarise(block)
        self._mark(next(iter(blocks.values())), live=0, always=0)

    def is_read_after(self, instruction: Instruction, variable: str) -> bool:
        return bool(instruction.live_after & self._bits[variable])

    def read_first(self, instructions: Sequence[Instruction]) -> list[str]:
        """The variables that these may read before they have assigned them."""
        live = functools.reduce(lambda live, each: self._effects[each].live_before(live), reversed(instructions), 0)
        return [name for name, bit in self._bits.items() if live & bit]

    def _inner_blocks(self, instruction: Instruction) -> list[Block]:
        return [self._blocks[place] for place in places_of_blocks(instruction.node)]

    def _read_by(self, instruction: Instruction) -> int:
        """Outside its blocks. Deleting a variable needs it as reading does."""
        nodes = [*own_nodes(instruction.node)]
        names = {each.id for each in nodes if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Store)}
        return _union(self._bits[name] for name in names - {each.temporary for each in instruction.operands})

    def _effect_of(self, instruction: Instruction) -> _Effect:
        inner = [self._effects[block] for block in self._inner_blocks(instruction)]
        reads = self._read_by(instruction) | _union(each.reads for each in inner)
        match instruction.node:
            case ast.Return() | ast.Raise():
                return _Effect(reads, _ALL)
            case ast.Assign([target]):
                targets = target.elts if isinstance(target, ast.Tuple) else [target]
                return _Effect(reads, _union(self._bits[each.id] for each in targets if isinstance(each, ast.Name)))
            case ast.If() if len(inner) == 2:
                return _Effect(reads, inner[0].overwrites & inner[1].overwrites)
        return _Effect(reads)

    def _summarise(self, block: Block) -> None:
        reads = overwrites = 0
        for instruction in reversed(block.instructions):
            effect = self._effects[instruction] = self._effect_of(instruction)
            reads, overwrites = effect.live_before(reads), overwrites | effect.overwrites
        self._effects[block] = _Effect(reads, overwrites)

    def _mark_inner_blocks(self, instruction: Instruction, live: int, always: int) -> None:
        statement, blocks = instruction.node, self._inner_blocks(instruction)
        if isinstance(statement, _LOOPS):
            live |= self._effects[instruction].reads
            if any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(statement)):
                always |= live
        for block in blocks:
            if isinstance(statement, (ast.If, *_LOOPS)):
                self._mark(block, live, always)
            else:  # In `try` and `with`, an exception can lead from any point to another block, or past them all.
                others = _union(self._effects[each].reads for each in blocks if each is not block)
                self._mark(block, live, always | live | others | self._read_by(instruction))

    def _mark(self, block: Block, live: int, always: int) -> None:
        """`live` may be read after the block's end, and `always` after any point in it."""
        for instruction in reversed(block.instructions):
            instruction.live_after = live | always
            self._mark_inner_blocks(instruction, live, always)
            live = self._effects[instruction].live_before(live)
