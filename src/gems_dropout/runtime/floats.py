"""Float conversions, in kernels and on the host, that round alike on a GPU and under the interpreter."""

import torch

from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.targets import target

FLOAT_TYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})

_BF16_BY_HAND = tl.constexpr(not target.rounds_to_bf16)
_ADDS_ONE_BY_ONE = tl.constexpr(not target.adds_in_pairs)


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widened(first: torch.Tensor, addend: torch.Tensor | None = None) -> torch.Tensor:
    """The tensor or the sum, in the first one's arithmetic type."""
    first = first.to(arithmetic_type(first.dtype))
    return first if addend is None else first + addend.to(first.dtype)


def either(keep: torch.Tensor, kept: float, dropped: float, dtype: torch.dtype) -> torch.Tensor:
    return torch.where(keep, torch.full((), kept, dtype=dtype, device=keep.device), dropped)


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Unlike `to`, this leaves nothing in an exported program where the dtype is right already."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def copy_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype, copy=True)


def autocast_type(input: torch.Tensor, kind: str = target.device_type) -> torch.dtype | None:
    """The dtype to which autocast would cast this input of a matrix product now, on that `kind` of device."""
    is_cast = kind != "meta" and torch.is_autocast_enabled(kind) and input.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else None


def uses_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def rounded(value: float, dtype: torch.dtype) -> float:
    """`value` as a kernel would store it: rounded to the arithmetic type, then to `dtype`."""
    return torch.tensor(value, dtype=arithmetic_type(dtype), device="cpu").to(dtype).item()


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """To the arithmetic type: fp64 stays, the rest becomes fp32."""
    if _BF16_BY_HAND and value.dtype == tl.bfloat16:
        value = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif value.dtype != tl.float64:
        value = value.to(tl.float32)
    return value


@triton.jit
def narrow(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To `DTYPE`, rounding to nearest even."""
    if _BF16_BY_HAND and DTYPE == tl.bfloat16:  # noqa: SIM300
        bits = value.to(tl.uint32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        value = tl.where(value != value, 0x7FFF, nearest).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return value.to(DTYPE)


@triton.jit
def choose(keep: tl.tensor, kept: tl.tensor, dropped: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """One of two scalars for each element. A bare `tl.where` would round them to fp32 in the interpreter."""
    return tl.where(keep.to(tl.int1), tl.full((), kept, DTYPE), tl.full((), dropped, DTYPE))


@triton.jit
def factor(value: tl.tensor, DTYPE: tl.constexpr, TF32: tl.constexpr) -> tl.tensor:
    """`value`, rounded as a matrix product in `DTYPE` takes it."""
    if TF32:
        # Triton would cut the bits off, which more than doubles cuBLAS's error.
        nearest = (value.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
        value = tl.where(value != value, value, nearest.to(tl.float32, bitcast=True))
    else:
        if value.dtype != DTYPE:
            value = narrow(widen(value), DTYPE)
        if _BF16_BY_HAND:
            value = widen(value)
    return value


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """`total + left @ right`, for two `factor`s."""
    if TF32:
        total = tl.dot(left, right, total, input_precision="tf32")
    elif left.dtype == tl.float32:
        # One long chain of sums would err more than cuBLAS does. A plain `+` is folded back into that chain.
        total = tl.fma(tl.dot(left, right, input_precision="ieee"), tl.full((), 1, tl.float32), total)
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def sum_of_rows(value: tl.tensor) -> tl.tensor:
    """As one row. A GPU adds them in pairs, and the interpreter one by one, which takes fp64 to err as little."""
    if _ADDS_ONE_BY_ONE:
        total = tl.sum(value.to(tl.float64), 0, keep_dims=True).to(value.dtype)
    else:
        total = tl.sum(value, 0, keep_dims=True)
    return total


@triton.jit
def quotient(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """Correctly rounded, where fp32's `/` may be two units off."""
    if denominator.dtype == tl.float32:
        result = tl.div_rn(numerator, denominator)
    else:
        result = numerator / denominator
    return result


@triton.jit
def square_root(value: tl.tensor) -> tl.tensor:
    """Correctly rounded."""
    if value.dtype == tl.float32:
        result = tl.sqrt_rn(value)
    else:
        result = tl.sqrt(value)
    return result
