"""A stand-in for attention's scores, which notes what is done to them and computes nothing.

Each method does what PyTorch's of that name would, or raises `Unsure`: for what the kernel cannot fold in, and for what
PyTorch would refuse. This runs on every call, so the commonest methods call few others.
"""

import enum
import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gems_dropout.fusion.unsure import Unsure
from gems_dropout.ops.common.checks import broadcasts
from gems_dropout.runtime.floats import autocast_type
from gems_dropout.runtime.plan import Ints
from gems_dropout.runtime.private.torch_private import PLAIN_CLASSES, is_plain_tensor

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_NUMBERS = (float, int)
_broadcasts = functools.lru_cache(maxsize=256)(broadcasts)
_BATCHED_PRODUCT = re.compile(r"(\.{3}|[a-zA-Z]*)([a-zA-Z])([a-zA-Z]),\1\3([a-zA-Z])->\1\2\4")


class Phase(enum.Enum):
    SCORES = enum.auto()  # still the program's own tensor, or a view of it
    LOGITS = enum.auto()
    SOFTMAX = enum.auto()
    DROPPED = enum.auto()


_AHEAD_OF_SOFTMAX = (Phase.SCORES, Phase.LOGITS)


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
        self.scores, self.device = scores, scores.device
        self.shape = shape = scores.shape
        self.dtype = self.scores_dtype = scores.dtype
        if self.dtype not in _DTYPES or len(shape) < 2 or 0 in shape:
            raise Unsure

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _successor(self, phase: Phase, *, shares_memory: bool = False) -> "Traced":
        made = object.__new__(Traced)
        made.__dict__ = {**self.__dict__, "phase": phase, "lineage": (*self.lineage, self)}
        if shares_memory:
            self.is_aliased = made.is_aliased = True
        elif self.is_detached:
            raise Unsure
        else:
            made.memory, made.is_aliased = object(), False
        return made

    def _changed(self, in_place: bool) -> "Traced":
        """What a step ahead of the softmax is noted in. A write must not be seen through any other tensor."""
        if self.phase not in _AHEAD_OF_SOFTMAX or (in_place and (self.is_aliased or self.phase is Phase.SCORES)):
            raise Unsure
        return self if in_place else self._successor(Phase.LOGITS)

    def _term(self, tensor: Any, dtypes: tuple[torch.dtype, ...]) -> Term:
        is_usual = type(tensor) in PLAIN_CLASSES and tensor.dtype in dtypes and tensor.device == self.device
        if not (is_usual and _broadcasts(tensor.shape, self.shape)):
            raise Unsure
        return Term(tensor, tuple(self.shape))

    def mul(self, other: Any, *, in_place: bool = False) -> "Traced":
        if type(other) not in _NUMBERS or (other != 1 and (self.biases or self.fill or self.scale != 1)):
            raise Unsure
        made = self._changed(in_place)
        made.scale *= other
        if other != 1 and made.dtype is made.scores_dtype:
            made.narrow_steps = 1
        return made

    def div(self, other: Any, *, in_place: bool = False) -> "Traced":
        return self.mul(1 / other if type(other) in _NUMBERS else None, in_place=in_place)

    def add(self, other: Any, *, in_place: bool = False) -> "Traced":
        if len(self.biases) == 2 or (self.fill and not self.fill.is_first):
            raise Unsure
        term, made = self._term(other, _DTYPES), self._changed(in_place)
        made.biases += (term,)
        if other.dtype is not made.dtype and other.dim() and not in_place:
            made.dtype = torch.float32
        if made.dtype is made.scores_dtype:
            made.narrow_steps = 1 + len(made.biases)
        return made

    def masked_fill(self, mask: object, value: Any, *, in_place: bool = False, fills_if: bool = True) -> "Traced":
        if type(value) in _NUMBERS:
            is_taken = math.isinf(value) or abs(value) <= torch.finfo(self.dtype).max
        else:
            is_taken = is_plain_tensor(value) and value.dtype == self.dtype and not (value.dim() or value.requires_grad)
            value = value.item() if is_taken and value.device != self.device else value
        if self.fill or not is_taken:
            raise Unsure
        term, made = self._term(mask, (torch.bool,)), self._changed(in_place)
        made.fill = Fill(term, fills_if, not self.biases, value, self.dtype)
        return made

    def where(self, condition: Any, other: object) -> "Traced":
        return self.masked_fill(condition, other, fills_if=False)

    def softmax(self, dim: object, dtype: object = None) -> "Traced":
        is_last = type(dim) is int and (dim == -1 or dim == self.ndim - 1)
        if not is_last or dtype not in (None, torch.float32, self.dtype) or self.phase not in _AHEAD_OF_SOFTMAX:
            raise Unsure
        made = self._successor(Phase.SOFTMAX)
        made.softmax_call = made.memory
        made.dtype = dtype or (
            torch.float32 if self.scores.is_cuda and torch.is_autocast_enabled("cuda") else self.dtype
        )
        return made

    def dropout(self) -> "Traced":
        if self.phase is not Phase.SOFTMAX:
            raise Unsure
        made = self._successor(Phase.DROPPED)
        made.dropped_dtype = self.dtype
        return made

    def to(self, dtype: Any) -> "Traced":
        if type(dtype) is Traced or type(dtype) in PLAIN_CLASSES:
            dtype = dtype.dtype if dtype.device == self.device else None
        if dtype is self.dtype or (type(dtype) is torch.device and dtype == self.device):
            return self
        is_ahead = self.phase in _AHEAD_OF_SOFTMAX
        if type(dtype) is not torch.dtype or dtype not in ((torch.float32,) if is_ahead else _DTYPES):
            raise Unsure
        made = self._successor(Phase.LOGITS if is_ahead else self.phase)
        made.dtype = dtype
        return made

    def view(self, *sizes: Any) -> "Traced":
        """Only such as leave each matrix whole."""
        sizes = tuple(sizes[0]) if len(sizes) == 1 and type(sizes[0]) in (tuple, list, torch.Size) else sizes
        _require(all(type(each) is int and (each > 0 or each == -1) for each in sizes) and sizes.count(-1) < 2)
        count = self.scores.numel()
        shape = torch.Size([count // -math.prod(sizes) if each == -1 else each for each in sizes])
        _require(shape.numel() == count and shape[-2:] == self.shape[-2:])
        made = self.contiguous()._successor(self.phase, shares_memory=True)
        made.shape = shape
        return made

    def contiguous(self) -> "Traced":
        _require(self.phase not in _AHEAD_OF_SOFTMAX or self.scores.is_contiguous())
        return self

    def detach(self) -> "Traced":
        made = self._successor(self.phase, shares_memory=True)
        made.is_detached = True
        return made

    def size(self, dim: Any = None) -> object:
        return self.shape if dim is None else self.shape[dim]

    def matmul(self, values: Any) -> Product:
        if type(values) not in PLAIN_CLASSES or self.is_detached:
            raise Unsure
        shape, dtype, autocast = values.shape, values.dtype, autocast_type(values)
        is_batched = shape[-2] == self.shape[-1] and _broadcasts(shape[:-2], self.shape[:-2])
        if not is_batched or dtype not in _DTYPES or not (autocast or dtype is self.dtype):
            raise Unsure
        return Product(self, values, autocast or dtype)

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


def _cast_to(dtype: torch.dtype) -> Callable[[Traced], object]:
    return lambda traced: traced.to(dtype)


def _in_place(method: Callable[..., object]) -> Callable[..., object]:
    return lambda traced, *arguments: method(traced, *arguments, in_place=True)


Methods = dict[str, Callable[..., object]]  # by the names of a tensor's methods

# These may come ahead of the softmax, and change the scores.
FOLDED: Methods = {
    **dict.fromkeys(["mul", "__mul__", "__rmul__"], Traced.mul),
    **dict.fromkeys(["div", "__truediv__"], Traced.div),
    **dict.fromkeys(["add", "__add__", "__radd__"], Traced.add),
    **dict.fromkeys(["mul_", "__imul__"], _in_place(Traced.mul)),
    **dict.fromkeys(["div_", "__itruediv__"], _in_place(Traced.div)),
    **dict.fromkeys(["add_", "__iadd__"], _in_place(Traced.add)),
    "masked_fill": Traced.masked_fill,
    "masked_fill_": _in_place(Traced.masked_fill),
    "where": Traced.where,
    **dict.fromkeys(["to", "type"], Traced.to),
    "type_as": lambda traced, other: traced.to(other),
    **{name: _cast_to(getattr(torch, name)) for name in ("float", "half", "bfloat16")},
}
PASSED_THROUGH: Methods = {
    **dict.fromkeys(["view", "reshape"], Traced.view),
    "view_as": lambda traced, other: traced.view(other.shape if type(other) is Traced or is_plain_tensor(other) else 0),
    "contiguous": Traced.contiguous,
}
PRODUCTS: Methods = {"matmul": Traced.matmul, "__matmul__": Traced.matmul, "bmm": Traced.bmm}
METHODS: Methods = {
    **FOLDED,
    **PASSED_THROUGH,
    **PRODUCTS,
    "softmax": Traced.softmax,
    "detach": Traced.detach,
    "size": Traced.size,
    "dim": lambda traced: traced.ndim,
}
DESCRIPTIONS = frozenset({"shape", "dtype", "device", "ndim"})
