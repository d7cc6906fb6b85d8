"""A stand-in for attention's scores, which notes what is done to them and computes nothing.

Each method does what PyTorch's of that name would, or raises `Unsure`: for what the kernel cannot fold in, and for what
PyTorch would refuse.
"""

import copy
import enum
import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gems_dropout.fusion.unsure import Unsure
from gems_dropout.runtime.floats import autocast_type
from gems_dropout.runtime.plan import Ints
from gems_dropout.runtime.private.torch_private import is_plain_tensor

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_NUMBERS = (float, int)
_BATCHED_PRODUCT = re.compile(r"(\.{3}|[a-zA-Z]*)([a-zA-Z])([a-zA-Z]),\1\3([a-zA-Z])->\1\2\4")


class Phase(enum.Enum):
    SCORES = enum.auto()  # still the program's own tensor, or a view of it
    LOGITS = enum.auto()
    SOFTMAX = enum.auto()
    DROPPED = enum.auto()


class Term(NamedTuple):
    tensor: Any
    frame: Ints  # the scores' shape when it met them


class Fill(NamedTuple):
    mask: Term
    fills_if: bool
    is_first: bool  # whether no bias had been added by then
    value: Any
    dtype: torch.dtype  # to which the value is rounded


class Product(NamedTuple):
    weights: "Traced"
    values: Tensor
    dtype: torch.dtype


def _require(condition: object) -> None:
    if not condition:
        raise Unsure


def _fits(shape: Ints, into: Ints) -> bool:
    return len(shape) <= len(into) and all(a in (1, b) for a, b in zip(reversed(shape), reversed(into), strict=False))


class Traced:
    phase = Phase.SCORES
    scale = 1.0
    biases: tuple[Term, ...] = ()
    fill: Fill | None = None
    narrow_steps = 0
    dropped_dtype: torch.dtype | None = None
    is_detached = is_aliased = False
    # Each of these is equal for two that PyTorch would give the same memory, or make from the same softmax.
    memory: object = None
    softmax_call: object = None
    lineage: tuple["Traced", ...] = ()  # the earlier ones from which it was made

    def __init__(self, scores: Tensor) -> None:
        _require(scores.dtype in _DTYPES and scores.dim() >= 2 and scores.numel())
        self.scores, self.shape, self.dtype, self.device = scores, scores.shape, scores.dtype, scores.device
        self.ndim = len(self.shape)

    def _successor(self) -> "Traced":
        made = copy.copy(self)
        made.lineage += (self,)
        return made

    def _new(self) -> "Traced":
        _require(not self.is_detached)
        made = self._successor()
        made.memory, made.is_aliased = object(), False
        if made.phase is Phase.SCORES:
            made.phase = Phase.LOGITS
        return made

    def _alias(self) -> "Traced":
        self.is_aliased = True
        return self._successor()

    def _changed(self, *, in_place: bool) -> "Traced":
        """What a step ahead of the softmax is noted in. A write must not be seen through any other tensor."""
        _require(self.phase is Phase.LOGITS or (self.phase is Phase.SCORES and not in_place))
        _require(not (in_place and self.is_aliased))
        return self if in_place else self._new()

    def _term(self, tensor: Any, dtypes: tuple[torch.dtype, ...]) -> Term:
        _require(is_plain_tensor(tensor) and tensor.dtype in dtypes and tensor.device == self.device)
        _require(_fits(tensor.shape, self.shape))
        return Term(tensor, tuple(self.shape))

    def _note_rounding(self, step: int) -> "Traced":
        if self.dtype == self.scores.dtype:
            self.narrow_steps = step
        return self

    def mul(self, other: Any, *, in_place: bool = False) -> "Traced":
        _require(type(other) in _NUMBERS and (other == 1 or not (self.biases or self.fill or self.scale != 1)))
        made = self._changed(in_place=in_place)
        made.scale *= other
        return made if other == 1 else made._note_rounding(1)

    def div(self, other: Any, *, in_place: bool = False) -> "Traced":
        _require(type(other) in _NUMBERS)
        return self.mul(1 / other, in_place=in_place)

    def add(self, other: Any, *, in_place: bool = False) -> "Traced":
        _require(len(self.biases) < 2 and (not self.fill or self.fill.is_first))
        term, made = self._term(other, _DTYPES), self._changed(in_place=in_place)
        made.biases += (term,)
        if other.dim() and not in_place:
            made.dtype = torch.promote_types(made.dtype, other.dtype)
        return made._note_rounding(1 + len(made.biases))

    def masked_fill(self, mask: Any, value: Any, *, in_place: bool = False, fills_if: bool = True) -> "Traced":
        if type(value) in _NUMBERS:
            _require(math.isinf(value) or abs(value) <= torch.finfo(self.dtype).max)
        else:
            _require(
                is_plain_tensor(value) and not value.dim() and not value.requires_grad and value.dtype == self.dtype
            )
            value = value if value.device == self.device else value.item()
        _require(not self.fill)
        term, made = self._term(mask, (torch.bool,)), self._changed(in_place=in_place)
        made.fill = Fill(term, fills_if, not self.biases, value, self.dtype)
        return made

    def where(self, condition: Any, other: Any) -> "Traced":
        return self.masked_fill(condition, other, fills_if=False)

    def softmax(self, dim: Any, dtype: Any = None) -> "Traced":
        _require(type(dim) is int and dim in (-1, self.ndim - 1) and dtype in (None, torch.float32, self.dtype))
        made = self._changed(in_place=False)
        made.phase, made.softmax_call = Phase.SOFTMAX, made.memory
        is_widened = self.device.type == "cuda" and torch.is_autocast_enabled("cuda")
        made.dtype = dtype or (torch.float32 if is_widened else self.dtype)
        return made

    def dropout(self) -> "Traced":
        _require(self.phase is Phase.SOFTMAX)
        made = self._new()
        made.phase, made.dropped_dtype = Phase.DROPPED, self.dtype
        return made

    def to(self, dtype: Any) -> "Traced":
        if type(dtype) is Traced or is_plain_tensor(dtype):
            _require(dtype.device == self.device)
            dtype = dtype.dtype
        if dtype is self.dtype or (type(dtype) is torch.device and dtype == self.device):
            return self
        is_weights = self.phase in (Phase.SOFTMAX, Phase.DROPPED)
        _require(type(dtype) is torch.dtype and dtype in (_DTYPES if is_weights else (torch.float32,)))
        made = self._new()
        made.dtype = dtype
        return made

    def view(self, *sizes: Any) -> "Traced":
        """Only such as leave each matrix whole."""
        sizes = tuple(sizes[0]) if len(sizes) == 1 and type(sizes[0]) in (tuple, list, torch.Size) else sizes
        _require(all(type(each) is int and (each > 0 or each == -1) for each in sizes) and sizes.count(-1) < 2)
        count = self.scores.numel()
        shape = torch.Size([count // -math.prod(sizes) if each == -1 else each for each in sizes])
        _require(shape.numel() == count and shape[-2:] == self.shape[-2:])
        made = self.contiguous()._alias()
        made.shape, made.ndim = shape, len(shape)
        return made

    def contiguous(self) -> "Traced":
        _require(self.phase in (Phase.SOFTMAX, Phase.DROPPED) or self.scores.is_contiguous())
        return self

    def detach(self) -> "Traced":
        made = self._alias()
        made.is_detached = True
        return made

    def size(self, dim: Any = None) -> object:
        return self.shape if dim is None else self.shape[dim]

    def matmul(self, values: Any) -> Product:
        _require(is_plain_tensor(values) and values.dim() >= 2 and values.shape[-2] == self.shape[-1])
        _require(values.dtype in _DTYPES and _fits(values.shape[:-2], self.shape[:-2]) and not self.is_detached)
        autocast = autocast_type(values)
        _require(autocast or values.dtype == self.dtype)
        return Product(self, values, autocast or values.dtype)

    def bmm(self, values: Any) -> Product:
        product = self.matmul(values)
        _require(self.ndim == 3 and values.shape[:-2] == self.shape[:-2])
        return product

    def einsum(self, equation: Any, values: Any) -> Product:
        found = type(equation) is str and _BATCHED_PRODUCT.fullmatch(equation.replace(" ", ""))
        product, letters = self.matmul(values), "".join(found.groups()).lstrip(".") if found else ""
        _require(found and len(set(letters)) == len(letters) and values.shape[:-2] == self.shape[:-2])
        _require(equation.lstrip().startswith(".") or len(letters) == self.ndim + 1)
        return product


def _cast_to(dtype: torch.dtype) -> Any:
    return lambda traced: traced.to(dtype)


def _in_place(method: Any) -> Any:
    return lambda traced, *arguments: method(traced, *arguments, in_place=True)


# By the names of a tensor's methods. These may come ahead of the softmax, and change the scores.
FOLDED = {
    **dict.fromkeys(["mul", "__mul__", "__rmul__"], lambda traced, other: traced.mul(other)),
    **dict.fromkeys(["div", "__truediv__"], lambda traced, other: traced.div(other)),
    **dict.fromkeys(["add", "__add__", "__radd__"], lambda traced, other: traced.add(other)),
    **dict.fromkeys(["mul_", "__imul__"], _in_place(Traced.mul)),
    **dict.fromkeys(["div_", "__itruediv__"], _in_place(Traced.div)),
    **dict.fromkeys(["add_", "__iadd__"], _in_place(Traced.add)),
    "masked_fill": lambda traced, mask, value: traced.masked_fill(mask, value),
    "masked_fill_": _in_place(Traced.masked_fill),
    "where": Traced.where,
    **dict.fromkeys(["to", "type"], Traced.to),
    "type_as": lambda traced, other: traced.to(other),
    **{name: _cast_to(getattr(torch, name)) for name in ("float", "half", "bfloat16")},
}
PASSED_THROUGH = {
    **dict.fromkeys(["view", "reshape"], Traced.view),
    "view_as": lambda traced, other: traced.view(other.shape if type(other) is Traced or is_plain_tensor(other) else 0),
    "contiguous": Traced.contiguous,
}
PRODUCTS = {"matmul": Traced.matmul, "__matmul__": Traced.matmul, "bmm": Traced.bmm}
METHODS = {
    **FOLDED,
    **PASSED_THROUGH,
    **PRODUCTS,
    "softmax": Traced.softmax,
    "detach": Traced.detach,
    "size": Traced.size,
    "dim": lambda traced: traced.ndim,
}
DESCRIPTIONS = frozenset({"shape", "dtype", "device", "ndim"})
