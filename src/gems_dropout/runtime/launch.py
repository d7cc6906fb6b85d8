"""Compiles kernels from explicit signatures and starts them with little host work.

A kernel's arguments come in three groups, in this order:

- tensors, or None, which specialise it on dtype and 16-byte alignment;
- scalars, which change with each call and never specialise it: ints arrive as uint64, floats as fp64;
- geometry, fixed when the `Launch` is made: ints, `tl.constexpr`s, and tuples of those.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from gems_dropout.runtime import torch_private, triton_private
from gems_dropout.runtime.device import INTERPRETED
from gems_dropout.runtime.locks import fork_safe_lock

Tensors = Sequence[torch.Tensor | None]
Path = tuple[int, ...]

ALIGNMENT = 16
TRITON_TYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.int64: tl.int64,
    torch.uint8: tl.uint8,
    torch.bool: tl.uint8,
}
_SIGNATURE_NAMES = {tl.int64: "i64", tl.uint8: "u8"}

_interpreter_lock = fork_safe_lock()  # The interpreter keeps the running program's index in a global.


class Launch:
    """One kernel with its grid and geometry. Make it once per shape and call it many times."""

    def __init__(
        self, kernel: Any, grid: tuple[int, int], geometry: tuple, *, warps: int = 4, fuse_products: bool = False
    ) -> None:
        self.kernel = kernel
        self.grid = grid
        self.geometry = geometry
        # Fusing a product into a sum skips a rounding, which the bit-exact kernels need.
        self.options = (("num_warps", warps), ("enable_fp_fusion", fuse_products))
        self._starters: dict[tuple, triton_private.Starter] = {}

    def __call__(self, tensors: Tensors, scalars: tuple = ()) -> None:
        """Run on the current stream of the first tensor's device, where all the tensors must lie."""
        if INTERPRETED:
            with _interpreter_lock, np.errstate(all="ignore"):
                self.kernel[self.grid](*map(_address_of, tensors), *scalars, *self.geometry)
            return
        device = tensors[0].get_device()  # type: ignore[union-attr]
        if device != torch_private.current_device_index():
            with torch.cuda.device(device):
                return self(tensors, scalars)
        pointers: list[int | None] = []
        kinds: list[tuple | None] = []
        for tensor in tensors:
            pointers.append(pointer := None if tensor is None else tensor.data_ptr())
            kinds.append(None if tensor is None else (tensor.get_device(), tensor.dtype, pointer % ALIGNMENT == 0))  # type: ignore[operator]
        start = self._starters.get(variant := tuple(kinds))
        if start is None:
            # Triton checks tensors, but not the bare addresses that it is given here.
            if len(devices := {tensor.device for tensor in tensors if tensor is not None}) > 1:
                raise RuntimeError(f"a kernel's tensors must be on one device, but got {sorted(map(str, devices))}")
            start = self._starters[variant] = triton_private.starter(self.compile(tensors, scalars, device), self.grid)
        start(torch_private.current_stream_handle(device), *pointers, *scalars, *self.geometry)

    def compile(self, tensors: Tensors, scalars: tuple, device: int | None = None, target: Any = None) -> Any:
        """Compile for the current GPU, whose index is `device`, or without a GPU for a `GPUTarget`."""
        constants: dict[Path, Any] = {}
        types = [
            *[_tensor_type(tensor, (at,), constants) for at, tensor in enumerate(tensors)],
            *[_scalar_type(scalar) for scalar in scalars],
        ]
        types += [_geometry_type(part, (at,), constants) for at, part in enumerate(self.geometry, len(types))]
        aligned = tuple(
            at for at, tensor in enumerate(tensors) if tensor is not None and tensor.data_ptr() % ALIGNMENT == 0
        )
        return _compile(self.kernel, tuple(types), tuple(constants.items()), aligned, self.options, device, target)


@functools.cache
def _compile(
    kernel: Any, types: tuple, constants: tuple, aligned: Path, options: tuple, device: int | None, target: Any
) -> Any:
    # `device` only keys the cache: a compiled kernel is loaded on one device.
    attributes = {(at,): [["tt.divisibility", ALIGNMENT]] for at in aligned}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), dict(constants), attributes)
    return triton.compile(source, target=target, options=dict(options))


def _address_of(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """A tensor that owns no memory. The interpreter's reference cycles would keep a real one alive."""
    if tensor is None:
        return None
    return torch.frombuffer((ctypes.c_char * tensor.element_size()).from_address(tensor.data_ptr()), dtype=tensor.dtype)


def _like(original: tuple, items: list) -> tuple:
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


def _tensor_type(tensor: torch.Tensor | None, path: Path, constants: dict[Path, Any]) -> str:
    if tensor is None:
        constants[path] = None
        return "constexpr"
    element = TRITON_TYPES[tensor.dtype]
    return "*" + _SIGNATURE_NAMES.get(element, element.name)


def _scalar_type(scalar: Any) -> str | tuple:
    if isinstance(scalar, tuple):
        return _like(scalar, [_scalar_type(item) for item in scalar])
    return "fp64" if isinstance(scalar, float) else "u64"


def _geometry_type(part: Any, path: Path, constants: dict[Path, Any]) -> str | tuple:
    if isinstance(part, tuple):
        return _like(part, [_geometry_type(item, (*path, at), constants) for at, item in enumerate(part)])
    if isinstance(part, tl.constexpr):
        constants[path] = part.value
        return "constexpr"
    return "i32" if part < 2**31 else "i64"
