"""Makes a method's twin: its own code, in which each window is first offered to a kernel.

For `dropout(hidden) + self.table` that reads:

    try:
        steps = step_of(dropout), makers[Tensor.__add__](attribute(self, "table"))
    except Unsure:
        outcome = attempts[0].decline()
    else:
        outcome = attempts[0].run(hidden, steps)
    result = outcome if type(outcome) is Tensor else dropout(hidden) + self.table
"""

import ast
import copy
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gems_dropout.fusion.guards import callees, inert
from gems_dropout.fusion.guards.crossings import Finished
from gems_dropout.fusion.guards.rehearsing import UNFOLDABLE
from gems_dropout.fusion.reading import source
from gems_dropout.fusion.reading.lowering import PREFIX, Block, Instruction, Kind, as_statements, places_of_blocks
from gems_dropout.fusion.reading.method import Method
from gems_dropout.fusion.reading.operations import Operation, operator_name
from gems_dropout.fusion.reading.regions import Regions
from gems_dropout.fusion.reading.windows import Window
from gems_dropout.fusion.records import NOT_DROPPING
from gems_dropout.fusion.twins.placing import Placement
from gems_dropout.fusion.twins.rehearsals import rehearsal_of
from gems_dropout.fusion.unsure import Unsure
from gems_dropout.runtime.private.torch_private import hidden_from_dynamo

# A twin has these in its closure.
_SUPPLIES = {
    **{each.__name__: each for each in (callees.step_of, callees.step_on_second)},
    **{each.__name__: each for each in (inert.attribute, inert.computed, inert.at_hand)},
    **{each.__name__: each for each in (torch.Tensor, Finished, type, slice, dict)},
    "makers": callees.makers,
    "unsure": (Unsure, NameError, TypeError),
    "NOT_DROPPING": NOT_DROPPING,
    "UNFOLDABLE": UNFOLDABLE,
}
_CELLS = {PREFIX + name: types.CellType(each) for name, each in _SUPPLIES.items()}


class _Guard:
    """The text that evaluates a window's operands before any of its operations."""

    def __init__(self, window: Window, method: Method) -> None:
        self._window, self._mangled = window, method.definition.mangled

    def _attribute(self, read: Instruction, owner: str) -> str:
        return f"{PREFIX}attribute({owner}, {self._mangled(read.node.attr)!r})"

    def _operand(self, operand: Instruction, *, may_wait: bool = False) -> str:
        if operand.index < self._window.first.index:
            return operand.temporary
        parts = [self._operand(each, may_wait=operand.kind is Kind.OPERATOR) for each in operand.operands]
        match operand.kind:
            case Kind.LOAD if operand.partner and self._window.holds(operand.partner):
                return self._operand(*operand.partner.operands, may_wait=may_wait)
            case Kind.ATTRIBUTE:
                return self._attribute(operand, *parts)
            case Kind.OPERATOR:
                computed = f"{PREFIX}computed({operator_name(operand)!r}, {', '.join(parts)})"
                return computed if may_wait else f"{PREFIX}at_hand({computed})"
            case Kind.GROUP if isinstance(node := operand.node, ast.Slice):
                bounds = [parts.pop(0) if each else "None" for each in (node.lower, node.upper, node.step)]
                return f"{PREFIX}slice({', '.join(bounds)})"
            case Kind.GROUP:
                return f"[{', '.join(parts)}]" if isinstance(operand.node, ast.List) else _tuple(parts)
        return ast.unparse(operand.node)

    def _step(self, operation: Operation) -> str:
        is_method = isinstance(operation.callee, str)
        callee = f"{PREFIX}Tensor.{operation.callee}" if is_method else self._operand(operation.callee)  # type: ignore[arg-type]
        parts = [self._operand(each, may_wait=len(operation.others) == 1) for each in operation.others]  # a residual
        parts += [f"{name}={self._operand(each)}" for name, each in operation.keywords]
        if operation.is_input_second:
            return f"{PREFIX}step_on_second({callee}, {parts[0]})"
        return f"{PREFIX}makers[{callee}]({', '.join(parts)})" if parts else f"{PREFIX}step_of({callee})"

    def steps(self) -> list[str]:
        return [*map(self._step, self._window.operations)]

    def takers(self, callees: Sequence[Instruction]) -> str:
        return _tuple([f"{PREFIX}step_of({self._operand(each)})" for each in callees])

    def later_operands(self) -> str:
        return "".join(f"{each.temporary} = {self._operand(each)}; " for each in self._window.later_operands)


def _tuple(parts: Sequence[str]) -> str:
    return f"({''.join(f'{each}, ' for each in parts)})"


def _taking(result: str, window: Window) -> str:
    """The window's end, once a kernel has run. What the window would have let go of is let go of."""
    unused = [*window.skipped_variables, *[each.temporary for each in window.earlier_operands], f"{PREFIX}outcome"]
    return f"{window.last.temporary} = {result}; {' = '.join(unused)} = None"


class Changes(NamedTuple):
    """How a twin differs from its method. Its `attempts` are in this order."""

    placements: tuple[Placement, ...] = ()
    regions: tuple[Regions, ...] = ()
    detours: tuple[Instruction, ...] = ()


class _Rewriter:
    def __init__(self, method: Method, changes: Changes) -> None:
        placements, starts = changes.placements, [each for regions in changes.regions for each in regions]
        self._method, self._detours = method, set(changes.detours)
        self._starts = {each.widest.first: each for each in placements}
        self._regions = {each[0].first: each for each in changes.regions}
        attempted = [*[window for window, _ in windows_of(placements)], *starts, *changes.detours]
        self._attempts = {each: f"{PREFIX}attempts[{at}]" for at, each in enumerate(attempted)}
        in_windows = [each for placement in placements for each in placement.widest.instructions]
        at_borders = [each for region in starts for each in (region.first, region.last) if each.operands]
        self._taken_apart = {each.statement for each in (*in_windows, *at_borders, *changes.detours)}
        self._callees = {each.callee for placement in placements for each in placement.widest.operations}

    def _as_written(self, instructions: Sequence[Instruction]) -> list[ast.stmt]:
        made = []
        for each in instructions:
            if each.statement not in self._taken_apart:
                made += [] if each.user else [self._with_new_blocks(each.statement)]
                continue
            statements: Any = as_statements(each)
            if each.kind is Kind.ATTRIBUTE and each in self._callees:
                name = self._method.definition.mangled(each.node.attr)
                text = f"{each.temporary} = {PREFIX}attribute({each.operands[0].temporary}, {name!r}, True)"
                statements[:1] = source.statements_at(each.node, text)
            elif each in self._detours:
                callee = each.operands[0].temporary
                made += source.statements_at(each.node, f"{callee} = {self._attempts[each]}.instead_of({callee})")
            made += statements
        return made

    def _attempt(self, placement: Placement, window: Window) -> list[ast.stmt]:
        guard, attempt = _Guard(window, self._method), self._attempts[window]
        steps = _tuple(guard.steps() + [f"*{PREFIX}rest()"] * placement.is_continued)
        input, takers = window.operations[0].input.temporary, guard.takers(placement.takers)
        return source.statements_at(
            window.last.node,
            f"try: {guard.later_operands()}{PREFIX}outcome = {steps}; {PREFIX}takers = {takers}\n"
            f"except {PREFIX}unsure: {PREFIX}outcome = {attempt}.decline()\n"
            f"else: {PREFIX}outcome = {attempt}.run({input}, {PREFIX}outcome, {PREFIX}takers)",
        )

    def _either(self, placement: Placement, window: Window, otherwise: list[ast.stmt]) -> list[ast.stmt]:
        outcome = f"{PREFIX}outcome"
        taking = f"return {PREFIX}Finished({outcome})" if placement.is_continued else _taking(outcome, window)
        (choice,) = source.statements_at(window.last.node, f"if {PREFIX}type({outcome}) is {PREFIX}Tensor: {taking}")
        choice.orelse = otherwise
        return [choice]

    def _pattern(self, placement: Placement) -> list[ast.stmt]:
        window, wider = placement.window, placement.with_linear
        attempt, choice = (
            self._attempt(placement, window),
            self._either(placement, window, self._as_written(window.instructions)),
        )
        if wider is None:
            return attempt + choice
        (retry,) = source.statements_at(window.last.node, f"if {PREFIX}outcome is not {PREFIX}NOT_DROPPING: pass")
        retry.body = attempt
        linear = self._as_written(wider.instructions[: window.first.index - wider.first.index])
        return self._attempt(placement, wider) + self._either(placement, wider, [*linear, retry, *choice])

    def _crossing(self, window: Window) -> list[ast.stmt]:
        guard, call, outcome = _Guard(window, self._method), window.first, f"{PREFIX}outcome"
        declared = "".join(f"nonlocal {each.temporary}; " for each in window.later_operands)
        rest, calling, choice = source.statements_at(
            call.node,
            f"def {PREFIX}next_steps(): {declared}{guard.later_operands()}return {_tuple(guard.steps())}\n"
            f"{outcome} = {self._attempts[window]}.run({call.node.func.id}, {PREFIX}next_steps)\n"
            f"if {PREFIX}type({outcome}) is {PREFIX}Finished: {_taking(f'{outcome}.result', window)}\n"
            f"else: {call.temporary} = {outcome}; del {outcome}, {', '.join(each.temporary for each in call.operands)}",
        )
        calling.value.args += call.node.args
        calling.value.keywords = call.node.keywords
        choice.orelse += self._as_written(window.instructions[1:])
        return [rest, calling, choice]

    def _attention(self, regions: Regions, *, is_retry: bool = False) -> list[ast.stmt]:
        """If the widest is not taken, it runs as written up to the next one's start."""
        (region, *shorter), outcome = regions, f"{PREFIX}outcome"
        rehearsal, attempt = rehearsal_of(self._method, region), self._attempts[region]
        assert rehearsal
        taking = [f"if {name!r} in {outcome}: {name} = {outcome}[{name!r}]" for name in rehearsal.outputs]
        taking += [f"{rehearsal.result} = {outcome}[{rehearsal.result!r}]"]
        taking += [f"{' = '.join([*rehearsal.released, outcome])} = None"]
        retry, *offer, choice = source.statements_at(
            region.last.node,
            f"if {outcome} is {PREFIX}UNFOLDABLE: pass\n"
            f"try: {outcome} = {_tuple(rehearsal.inputs)}\n"
            f"except {PREFIX}unsure: {outcome} = {attempt}.decline()\n"
            f"else: {outcome} = {attempt}.run(*{outcome})\n"
            + "\n    ".join([f"if {PREFIX}type({outcome}) is {PREFIX}dict:", *taking]),
        )
        stop = shorter[0].first.index - region.first.index if shorter else None
        choice.orelse = self._as_written(region.instructions[:stop])
        choice.orelse += self._attention(tuple(shorter), is_retry=True) if shorter else []
        retry.body = offer
        return [retry, choice] if is_retry else [*offer, choice]

    def _with_new_blocks(self, statement: Any) -> ast.stmt:
        """The tree that was read stays as it is."""
        copies = {holder: copy.copy(holder) for holder, _ in places_of_blocks(statement)}
        for holder, field in places_of_blocks(statement):
            setattr(copies[holder], field, self.statements(self._method.blocks[holder, field]))
        made: Any = copies.get(statement) or copy.copy(statement)
        for field in {"handlers", "cases"} & {*made._fields}:
            setattr(made, field, [copies[each] for each in getattr(made, field)])
        return made

    def statements(self, block: Block) -> list[ast.stmt]:
        made, resume_at = [], 0
        for each in block.instructions:
            if placement := self._starts.get(each):
                made += self._pattern(placement) if placement.pattern else self._crossing(placement.window)
                resume_at = placement.window.last.index + 1
            elif regions := self._regions.get(each):
                made += self._attention(regions)
                resume_at = regions[0].last.index + 1
            elif each.index >= resume_at:
                made += self._as_written([each])
        return made


def windows_of(placements: Sequence[Placement]) -> Iterator[tuple[Window, Placement]]:
    return ((window, each) for each in placements for window in (each.with_linear, each.window) if window)


@functools.lru_cache(maxsize=source.MAX_FUNCTIONS)
def twins_code(method: Method, changes: Changes) -> types.CodeType:
    tree = copy.copy(method.tree)
    tree.body = _Rewriter(method, changes).statements(method.blocks[method.tree, "body"])
    if any(each.is_continued for each in changes.placements):
        tree.args = copy.copy(tree.args)
        tree.args.kwonlyargs = [*tree.args.kwonlyargs, ast.arg(f"{PREFIX}rest")]
        tree.args.kw_defaults = [*tree.args.kw_defaults, None]
    try:
        return source.compiled(method.definition, tree, [*_CELLS, f"{PREFIX}attempts"])
    except SyntaxError as error:  # Python limits how many blocks may lie within each other.
        raise source.Unreadable(f"{method.definition.qualname} cannot be rewritten: {error.msg}") from None


def twin_of(function: Any, code: types.CodeType, attempts: Sequence[object]) -> Any:
    cells = _CELLS | {f"{PREFIX}attempts": types.CellType(tuple(attempts))}
    return hidden_from_dynamo(source.function_like(function, code, cells))
