"""Follows a value from the operation that makes it to the one that takes it, through variables too."""

import ast
from typing import NamedTuple

from gems_dropout.fusion.reading.lowering import Instruction, Kind

# The names of Python's operators, as in `operator.add` and `Tensor.__add__`.
OPERATOR_NAMES: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.USub: "neg",
    ast.Invert: "invert",
    ast.Subscript: "getitem",
}
RESHAPES = frozenset({"reshape", "view", "flatten", "unsqueeze"})  # methods of a tensor


def operator_name(instruction: Instruction) -> str | None:
    return OPERATOR_NAMES.get(type(getattr(instruction.node, "op", instruction.node)))


class Operation(NamedTuple):
    """A call, an operator or a tensor's method, seen as something that is done to one of its operands."""

    result: Instruction
    input: Instruction
    callee: Instruction | str  # The latter names a method of `torch.Tensor`.
    others: tuple[Instruction, ...]
    keywords: tuple[tuple[str, Instruction], ...] = ()
    is_input_second: bool = False

    @property
    def first(self) -> Instruction:
        """The first that touches the input: a method is looked up before it is called."""
        assert self.input.user
        return self.input.user


def operations_making(result: Instruction) -> list[Operation]:
    """Each way to see the instruction as an operation."""
    if result.kind is Kind.CALL:
        callee, *given = result.operands
        count = len(result.node.args)
        arguments = tuple(given[:count])
        keywords = tuple(zip([each.arg for each in result.node.keywords], given[count:], strict=True))
        ways = [Operation(result, arguments[0], callee, arguments[1:], keywords)] if arguments else []
        if count == 2 and not keywords:
            ways.append(Operation(result, arguments[1], callee, arguments[:1], is_input_second=True))
        if callee.kind is Kind.ATTRIBUTE:
            ways.append(Operation(result, callee.operands[0], callee.node.attr, arguments, keywords))
        return ways
    if isinstance(result.node, ast.BinOp) and (name := operator_name(result)):
        left, right = result.operands
        method = f"__i{name}__" if result.kind is Kind.IN_PLACE_OPERATOR else f"__{name}__"
        return [
            Operation(result, left, method, (right,)),
            Operation(result, right, method, (left,), is_input_second=True),
        ]
    return []


def handed_on(value: Instruction) -> Instruction:
    """The load that brings the value back from the variable that it is put in, or else the value."""
    while value.user and value.user.kind is Kind.STORE and value.user.partner:
        value = value.user.partner
    return value


def origin_of(value: Instruction) -> Instruction:
    """The reverse of `handed_on`."""
    while value.kind is Kind.LOAD and value.partner:
        (value,) = value.partner.operands
    return value


def next_operation(value: Instruction) -> Operation | None:
    """The first that takes the value. Whether it is the only one is for a window to show."""
    user = (value := handed_on(value)).user
    if user and user.kind is Kind.ATTRIBUTE:
        user = user.user
    return next((each for each in operations_making(user) if each.input is value), None) if user else None
