"""One spelling for each op that a pattern may have, so that no pattern lists spellings."""

import operator
import re
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from gems_dropout.ops.fused.fused_dropout.activation_constants import LEAK
from gems_dropout.runtime.private.dynamo_private import is_higher_order
from gems_dropout.runtime.private.inductor_private import is_plain_value
from gems_dropout.runtime.private.torch_private import tree_leaves

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_OPERATORS_IN_PLACE = {operator.iadd: "add_", operator.imul: "mul_", operator.itruediv: "div_"}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_BATCHED_MATMUL = re.compile(r"(\.{3}|[a-zA-Z]*)([a-zA-Z])([a-zA-Z]),\1(?:\3([a-zA-Z])|([a-zA-Z])\3)->\1\2(?:\4|\5)")


class Operation(NamedTuple):
    name: str
    arguments: tuple = ()


UNKNOWN = Operation("")


def example(value: object) -> Any:
    """What Dynamo had for it while tracing: a fake tensor, a symbolic number, or the constant itself."""
    return value.meta.get("example_value") if isinstance(value, Node) else value


def is_number(value: object) -> bool:
    return isinstance(example(value), _NUMBERS)


def is_tensor(value: object) -> bool:
    return isinstance(example(value), torch.Tensor)


def is_opaque(node: Node) -> bool:
    """Whether it holds a graph of its own, or meets a tensor that is not plain or a size that depends on data."""
    if "is_opaque" not in node.meta:
        values = tree_leaves([*map(example, (node, *node.all_input_nodes))])
        is_a_graph = node.op in ("get_attr", "call_module") or is_higher_order(node.target)
        node.meta["is_opaque"] = is_a_graph or not all(map(is_plain_value, values))
    return node.meta["is_opaque"]


def spelling(node: Node) -> str:
    """The name of the method, or of PyTorch's or Python's own function. Empty for any other."""
    target: Any = node.target
    if node.op == "call_method":
        return target
    if type(target) is types.BuiltinFunctionType and re.match(r"torch|_operator", target.__module__ or ""):
        return _OPERATORS_IN_PLACE.get(target, target.__name__)
    # `functools.wraps` copies neither the globals nor the code's name.
    is_pytorchs = type(target) is types.FunctionType and target.__globals__ in (vars(F), vars(torch.functional))
    return target.__code__.co_name if is_pytorchs else ""


def _dropout(node: Node, input: Node, p: Any = 0.5, training: object = True, inplace: object = False) -> Operation:
    if not training or (not isinstance(p, Node) and p == 0):
        return Operation("dropout that is off", (input,))
    # A rate that is a node has been guarded to lie between 0 and 1.
    return Operation("dropout", (input, p)) if is_number(p) and 0 < example(p) < 1 and not inplace else UNKNOWN


def _sdpa(
    node: Node,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: Any = 0.0,
    is_causal: object = False,
    *,
    scale: object = None,
    enable_gqa: object = False,
) -> Operation:
    if not (is_number(dropout_p) and 0 < example(dropout_p) < 1):
        return Operation("attention that drops nothing") if dropout_p == 0 else UNKNOWN
    return Operation("sdpa", (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa))


def _activation(name: str) -> Callable[..., Operation]:
    return lambda node, input, inplace=False: Operation("activation", (input, name))


def _gelu(node: Node, input: Node, *, approximate: str = "none") -> Operation:
    return Operation("activation", (input, _GELUS[approximate]))


def _leaky_relu(node: Node, input: Node, negative_slope: object = LEAK, inplace: object = False) -> Operation:
    return Operation("activation", (input, "leaky_relu")) if negative_slope == LEAK else UNKNOWN


def _layer_norm(
    node: Node, input: Node, normalized_shape: object, weight: object = None, bias: object = None, eps: object = 1e-5
) -> Operation:
    return Operation("norm", (input, True, normalized_shape, weight, bias, eps))


def _rms_norm(
    node: Node, input: Node, normalized_shape: object, weight: object = None, eps: object = None
) -> Operation:
    return Operation("norm", (input, False, normalized_shape, weight, None, eps))


def _cast(
    node: Node, input: Node, *targets: object, dtype: object = None, device: object = None, non_blocking: object = False
) -> Operation:
    is_on_one_device = is_tensor(node) and example(node).device == example(input).device
    is_cast = is_on_one_device and not any(each is True for each in targets)  # That may ask for a copy.
    return Operation("cast", (input,)) if is_cast else UNKNOWN


def _view(node: Node, input: Node, *sizes: object, shape: object = None) -> Operation:
    return Operation("view", (input,)) if example(node).dtype == example(input).dtype else UNKNOWN


def _softmax(node: Node, input: Node, dim: object = None, *rest: object, **named: object) -> Operation:
    return Operation("softmax", (input,)) if dim in (-1, example(input).dim() - 1) and "out" not in named else UNKNOWN


def _matmul(node: Node, input: Node, other: Node) -> Operation:
    are_matrices = min(example(each).dim() for each in (input, other)) > 1
    return Operation("matmul", (input, other, False)) if are_matrices else UNKNOWN


def _einsum(node: Node, equation: object, left: Node, right: Node) -> Operation:
    """Its last argument says whether the right factor is transposed."""
    found = type(equation) is str and _BATCHED_MATMUL.fullmatch(equation.replace(" ", ""))
    letters = "".join(found.groups("")).lstrip(".") if found else ""
    is_matmul = found and len(set(letters)) == len(letters) and example(left).dim() == example(right).dim()
    return Operation("matmul", (left, right, bool(found[5]))) if found and is_matmul else UNKNOWN


def _baddbmm(node: Node, input: Node, batch1: Node, batch2: Node, *, beta: object = 1, alpha: object = 1) -> Operation:
    return Operation("baddbmm", (input, batch1, batch2, alpha)) if beta == 1 else UNKNOWN


def _constant(value: Any) -> Any:
    """The number from which a tensor of no dimensions was just made."""
    if is_tensor(value) and not example(value).dim() and len(value.users) == 1 and not example(value).requires_grad:
        made_of = {"tensor": value.args[:1], "full": value.args[1:2]}.get(spelling(value))
        if made_of and type(made_of[0]) in (int, float) and example(value).is_floating_point():
            return torch.tensor(made_of[0], dtype=example(value).dtype, device="cpu").item()
    return value


def _masked_fill(node: Node, input: object, mask: object, value: object) -> Operation:
    """A fill's last argument is the mask's value where it fills."""
    return Operation("fill", (input, mask, _constant(value), True))


def _where(node: Node, first: Node, second: object, other: object) -> Operation:
    condition, input = (second, first) if node.op == "call_method" else (first, second)
    if is_tensor(input) and example(input).dim():
        return Operation("fill", (input, condition, _constant(other), False))
    return _masked_fill(node, other, condition, input)


def _mean(node: Node, input: Node, dim: object = None, keepdim: object = False) -> Operation:
    return Operation("row mean", (input,)) if dim in (-1, (-1,), [-1]) and keepdim else UNKNOWN


def _unary(name: str) -> Callable[..., Operation]:
    return lambda node, input: Operation(name, (input,))


def _binary(name: str) -> Callable[..., Operation]:
    return lambda node, input, other: Operation(name, (input, other))


_SPELLINGS: dict[str, Callable[..., Operation]] = {
    "dropout": _dropout,
    "scaled_dot_product_attention": _sdpa,
    **dict.fromkeys(["add", "add_"], _binary("add")),
    **dict.fromkeys(["mul", "mul_"], _binary("mul")),
    **dict.fromkeys(["div", "div_", "truediv"], _binary("div")),
    "linear": lambda node, input, weight, bias=None: Operation("linear", (input, weight, bias)),
    **dict.fromkeys(["relu", "relu_"], _activation("relu")),
    "silu": _activation("silu"),
    "gelu": _gelu,
    "leaky_relu": _leaky_relu,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    **dict.fromkeys(["to", "type", "type_as", "float", "half", "bfloat16", "double"], _cast),
    **dict.fromkeys(["view", "reshape", "contiguous", "flatten", "unflatten", "squeeze", "unsqueeze"], _view),
    "clone": _unary("clone"),
    "softmax": _softmax,
    **dict.fromkeys(["matmul", "bmm"], _matmul),
    "einsum": _einsum,
    "baddbmm": _baddbmm,
    **dict.fromkeys(["masked_fill", "masked_fill_"], _masked_fill),
    "where": _where,
    **dict.fromkeys(["empty", "new_empty"], lambda *sizes, **settings: Operation("empty")),
    "rand": lambda *sizes, dtype=None, device=None: Operation("rand"),
    "bernoulli_": lambda node, input, p: Operation("bernoulli", (input, p)),
    **dict.fromkeys(["floor", "floor_"], _unary("floor")),
    "square": _unary("square"),
    "pow": lambda node, input, exponent: Operation("square", (input,)) if exponent == 2 else UNKNOWN,
    "mean": _mean,
    "rsqrt": _unary("rsqrt"),
}


def operation_of(value: object) -> Operation:
    if not (isinstance(value, Node) and is_tensor(value) and (read := _SPELLINGS.get(spelling(value)))) or is_opaque(
        value
    ):
        return UNKNOWN
    try:
        return read(value, *value.args, **value.kwargs)
    except TypeError:  # It has settings that no kernel has.
        return UNKNOWN
