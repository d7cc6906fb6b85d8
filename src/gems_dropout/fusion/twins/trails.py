"""Guesses attention's regions, by following each product's first factor back to a softmax and beyond."""

import ast
import enum
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from gems_dropout.fusion import traced
from gems_dropout.fusion.guards.callees import is_dropout, step_of_call, unhooked
from gems_dropout.fusion.guards.stage import TRACED_FUNCTIONS, is_einsum
from gems_dropout.fusion.reading.lowering import Block, Instruction, Kind, places_of_blocks
from gems_dropout.fusion.reading.method import Method
from gems_dropout.fusion.reading.operations import Operation, operations_making
from gems_dropout.fusion.reading.regions import Region, Regions
from gems_dropout.fusion.reading.windows import is_all_reads
from gems_dropout.fusion.steps import IdentityStep, SoftmaxStep
from gems_dropout.fusion.twins.lookup import Lookup
from gems_dropout.fusion.twins.rehearsals import rehearsal_of

MAX_STEPS = 24  # from a product back to its scores
MAX_GAP = 128  # instructions from one step to the next
MAX_STARTS = 5


class Role(enum.Flag):
    NONE = 0
    FOLDED = enum.auto()
    SOFTMAX = enum.auto()
    DROPOUT = enum.auto()
    PRODUCT = enum.auto()


class _Use(NamedTuple):
    """One way to see an instruction as a step."""

    role: Role
    input: Instruction
    holder: Instruction  # Its result is the input, or the input's method.


class _Passed(NamedTuple):
    instruction: Instruction
    holder: str
    role: Role


class _Trail(NamedTuple):
    """Within one block, the latest step first. An `if` is one step, with the roles of all in it."""

    steps: tuple[_Passed, ...] = ()
    entry: str | None = None  # the variable in which the value enters the block
    ends_at_a_product: bool = False

    def after(self, step: _Passed) -> "_Trail":
        return self._replace(steps=(step, *self.steps))

    @property
    def roles(self) -> Role:
        return functools.reduce(operator.or_, [step.role for step in self.steps], Role.NONE)


def _role_of_method(name: str) -> Role | None:
    tables = {Role.FOLDED: traced.FOLDED, Role.NONE: traced.PASSED_THROUGH, Role.PRODUCT: traced.PRODUCTS}
    return Role.SOFTMAX if name == "softmax" else next((role for role, names in tables.items() if name in names), None)


def _may_change(statement: ast.AST, variable: str) -> bool:
    for node in ast.walk(statement):
        match node:
            case ast.Name(name, ast.Store()) | ast.Expr(ast.Call(ast.Attribute(ast.Name(name)))) if name == variable:
                return True
    return False


class _Trails:
    def __init__(self, method: Method, lookup: Lookup) -> None:
        self._method, self._lookup = method, lookup
        self._known: dict[Instruction, _Trail] = {}

    def _uses_by_function(self, function: object, arguments: list[Instruction]) -> Iterator[_Use]:
        name = TRACED_FUNCTIONS.get(id(function))
        steps = [step_of_call(function, *rest) for rest in ((), (-1,), (0.5, True))]
        kinds = {type(unhooked(step)) for step in steps}
        if name == "where" or is_einsum(function):
            yield from (_Use(Role.FOLDED if name else Role.PRODUCT, each, each) for each in arguments[1:])
        elif name or any(map(is_dropout, steps)) or kinds & {SoftmaxStep, IdentityStep}:
            role = Role.SOFTMAX if SoftmaxStep in kinds else Role.NONE if IdentityStep in kinds else Role.DROPOUT
            yield from (_Use(_role_of_method(name) or role if name else role, each, each) for each in arguments[:1])

    def uses(self, value: Instruction) -> list[_Use]:
        if value.kind not in (Kind.CALL, Kind.STARRED_CALL):
            ways = [(_role_of_method(str(each.callee)), each) for each in operations_making(value)]
            return [_Use(role, each.input, each.input) for role, each in ways if role]
        callee, arguments = value.operands[0], value.operands[1 : 1 + len(value.node.args)]
        if functions := self._lookup.candidates(callee.written):
            return [use for each in functions for use in self._uses_by_function(each, arguments)]
        if callee.kind is Kind.CALL and self._lookup.first(callee.written.func) is torch.nn.Softmax:  # made on the spot
            return [_Use(Role.SOFTMAX, each, each) for each in arguments]
        if callee.kind is Kind.ATTRIBUTE and (role := _role_of_method(callee.node.attr)) is not None:
            is_given_scores = role is Role.SOFTMAX and len(arguments) == 1 and arguments[0].kind is Kind.LOAD
            return [
                _Use(role, callee.operands[0], callee),
                *[_Use(role, each, each) for each in arguments if is_given_scores],
            ]
        # What a function is handed, or finds in a module that it is handed, is known only when it runs.
        is_handed = callee.kind is Kind.LOAD or (callee.kind is Kind.ATTRIBUTE and callee.operands[0].kind is Kind.LOAD)
        return [_Use(Role.DROPOUT, each, each) for each in arguments if is_handed and len(arguments) == 1]

    def of(self, value: Instruction, steps_left: int) -> _Trail:
        if value not in self._known:
            self._known[value] = self._of(value, steps_left - 1) if steps_left else _Trail()
        return self._known[value]

    def _of(self, value: Instruction, steps_left: int) -> _Trail:
        if value.kind is Kind.LOAD:
            return self._of_variable(value.variable, value.block, value.index, steps_left + 1)
        uses = self.uses(value)
        if any(use.role is Role.PRODUCT for use in uses):
            return _Trail(ends_at_a_product=True)
        trails = [self.of(use.input, steps_left).after(_Passed(value, use.holder.temporary, use.role)) for use in uses]
        return max(
            trails, key=lambda each: (each.ends_at_a_product, len(each.steps), bool(each.entry)), default=_Trail()
        )

    def _through_if(self, choice: Instruction, variable: str, steps_left: int) -> _Passed | None:
        blocks = [self._method.blocks[place] for place in places_of_blocks(choice.node)]
        trails = [self._of_variable(variable, each, len(each.instructions), steps_left) for each in blocks]
        entries = [variable] * (len(blocks) < 2) + [each.entry for each in trails if each.entry]
        roles = _Trail(tuple(step for each in trails for step in each.steps)).roles
        return _Passed(choice, variable if variable in entries else entries[0], roles) if entries else None

    def _of_variable(self, variable: str, block: Block, stop: int, steps_left: int) -> _Trail:
        for each in reversed(block.instructions[max(stop - MAX_GAP, 0) : stop] if steps_left else ()):
            if each.kind is Kind.STORE and each.variable == variable:
                return self.of(each.operands[0], steps_left)
            if isinstance(each.node, ast.Expr) and _may_change(each.written, variable):
                return self.of(each.operands[0], steps_left)  # a method that works in place
            if isinstance(each.node, ast.If) and _may_change(each.node, variable):
                step = self._through_if(each, variable, steps_left - 1)
                return (
                    self._of_variable(step.holder, block, each.index, steps_left - 1).after(step) if step else _Trail()
                )
        return _Trail(entry=variable)


def _dropout_in(steps: Sequence[_Passed]) -> Operation | None:
    for step in steps:
        for each in operations_making(step.instruction)[:1] if step.role is Role.DROPOUT else ():
            others = [operand for operand in step.instruction.operands if operand is not each.input]
            if each.input.temporary == step.holder and all(map(is_all_reads, others)):
                return each
    return None


def _regions_ending_in(product: Instruction, trail: _Trail, method: Method) -> Regions:
    at = next((at for at, step in enumerate(trail.steps) if Role.SOFTMAX in step.role), None)
    if at is None or not any(Role.DROPOUT in step.role for step in trail.steps[: at + 1]):
        return ()
    earlier = [step for step in trail.steps[at + 1 :] if Role.FOLDED in step.role]
    starts = [*reversed(earlier[: MAX_STARTS - 1]), trail.steps[at]]
    regions = [Region(step.instruction, product, step.holder, _dropout_in(trail.steps[:at])) for step in starts]
    return tuple([each for each in regions if rehearsal_of(method, each)])


def regions_in(method: Method, lookup: Lookup) -> Iterator[Regions]:
    """Those of different products do not overlap."""
    trails = _Trails(method, lookup)
    for block in method.blocks.values():
        free_from = 0
        for each in filter(_may_be_a_product, block.instructions):
            factor = next((use.input for use in trails.uses(each) if use.role is Role.PRODUCT), None)
            found = _regions_ending_in(each, trails.of(factor, MAX_STEPS), method) if factor else ()
            if found := tuple([region for region in found if region.first.index >= free_from]):
                yield found
                free_from = each.index + 1


def _may_be_a_product(instruction: Instruction) -> bool:
    match instruction.written:
        case ast.Call(ast.Attribute(attr=name) | ast.Name(name)) if instruction.kind is Kind.CALL:
            return name == "einsum" or name in traced.PRODUCTS
    return isinstance(getattr(instruction.node, "op", None), ast.MatMult)
