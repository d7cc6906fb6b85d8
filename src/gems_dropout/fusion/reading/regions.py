"""A region is a run of instructions from attention's scores to their product with the values. It may hold `if`s."""

import ast
import dataclasses
from collections.abc import Collection

from gems_dropout.fusion.reading.lowering import Instruction, Kind
from gems_dropout.fusion.reading.method import Method
from gems_dropout.fusion.reading.operations import Operation
from gems_dropout.fusion.reading.windows import Stretch


@dataclasses.dataclass(frozen=True)
class Region(Stretch):
    """Its last instruction is the product."""

    scores: str  # the variable that holds them before the first instruction, or holds a method of theirs
    dropout: Operation | None = None  # if a guard can tell beforehand whether that drops anything

    def contains(self, instruction: Instruction) -> bool:
        """Also in one of its `if`s."""
        return any(instruction.written in ast.walk(each.written) for each in self.instructions)

    def needed(self, method: Method, assigned: Collection[str]) -> list[str]:
        """Those of its variables and temporaries that can be read afterwards, but for its result."""
        last = self.last
        overwritten = last.user.variable if last.user and last.user.kind is Kind.STORE else None
        is_read = method.liveness.is_read_after
        variables = [
            each for each in assigned if each != overwritten and (method.is_shared(each) or is_read(last, each))
        ]
        return variables + [each.temporary for each in self.later_operands]

    def released(self, method: Method, assigned: Collection[str]) -> list[str]:
        """The variables whose values it may have let go of, and that nothing reads again."""
        earlier = [each.temporary for each in self.earlier_operands]
        needed = self.needed(method, assigned)
        return earlier + [each for each in assigned if each not in needed and not method.is_shared(each)]


Regions = tuple[Region, ...]  # that end in one product, the widest first
