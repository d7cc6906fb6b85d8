"""From a launch's arguments to the variant of its kernel that takes them.

A variant is fixed by each tensor's dtype and 16-byte alignment, by which indices fit in 32 bits, and by the
constants. Nothing is tuned at run time, which would rerun in-place kernels.
"""

import concurrent.futures
import contextlib
import functools
import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from gems_dropout.runtime import progress
from gems_dropout.runtime.language import CompiledKernel, tl, triton
from gems_dropout.runtime.locks import fork_safe_lock
from gems_dropout.runtime.plan import ALIGNMENT, Drawn, Launch, TensorSpec, Unsigned
from gems_dropout.runtime.private import triton_private

TRITON_TYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.int64: tl.int64,
    torch.int32: tl.int32,
    torch.int16: tl.int16,
    torch.uint8: tl.uint8,
    torch.bool: tl.uint8,
}
_SIGNATURE_NAMES = {tl.int64: "i64", tl.int32: "i32", tl.int16: "i16", tl.uint8: "u8"}
_Constant = tl.constexpr
_LEAVES = frozenset({TensorSpec, Drawn, float, Unsigned})

_numbers = itertools.count()
# That tenth of compiling is Python. It parses source and changes warning filters, which two threads may not do at once.
_front_end_lock = fork_safe_lock()


@functools.lru_cache(maxsize=None, typed=True)  # The values are the source's own few.
def constant(value: object) -> tl.constexpr:
    """A kernel argument that is compiled in. Its number stands for it in a variant, since hashing it is slow."""
    made = tl.constexpr(value)
    made.number = next(_numbers)
    return made


class DriverParameters(NamedTuple):
    """A launch's arguments as the driver takes them: flat, and without the constants."""

    variant: tuple
    values: list[int | float]
    patches: list[tuple[int, int]]  # a position in `values`, and the slot whose address or draw goes there


def _flatten(parts: tuple, variant: list, values: list, patches: list) -> None:
    # This is the inner loop of a first call, so the commonest kinds come first.
    for part in parts:
        kind = type(part)
        if kind is _Constant:
            variant.append(part.number)
        elif kind is int:
            variant.append("i32" if part < 2**31 else "i64")
            values.append(part)
        elif part is None:
            variant.append(None)
        elif kind not in _LEAVES:
            variant += kind, len(part)
            _flatten(part, variant, values, patches)
        elif kind is TensorSpec or kind is Drawn:
            variant += kind, part.dtype, kind is TensorSpec and not part.misalignment
            patches.append((len(values), part.slot))
            values.append(0)
        else:
            variant.append(kind)
            values.append(part)


def driver_parameters(launch: Launch) -> DriverParameters:
    variant = [id(launch.kernel), launch.warps, launch.fuse_products, launch.registers]
    values: list[int | float] = []
    patches: list[tuple[int, int]] = []
    _flatten(launch.arguments, variant, values, patches)
    return DriverParameters(tuple(variant), values, patches)


def _like(original: tuple, items: list) -> tuple:
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


def _pointer_type(dtype: torch.dtype) -> str:
    element = TRITON_TYPES[dtype]
    return "*" + _SIGNATURE_NAMES.get(element, element.name)


def _source_of(launch: Launch) -> Any:
    constants: dict[tuple[int, ...], object] = {}
    attributes: dict[tuple[int, ...], list] = {}

    def type_of(part: object, path: tuple[int, ...]) -> str | tuple:
        if part is None or isinstance(part, tl.constexpr):
            constants[path] = getattr(part, "value", None)
            return "constexpr"
        if isinstance(part, TensorSpec):
            if not part.misalignment:
                attributes[path] = [["tt.divisibility", ALIGNMENT]]
            return _pointer_type(part.dtype)
        if isinstance(part, tuple):
            return _like(part, [type_of(item, (*path, at)) for at, item in enumerate(part)])
        if isinstance(part, Drawn):
            return _pointer_type(part.dtype) if part.dtype else "u64"
        if isinstance(part, float | Unsigned):
            return "fp64" if isinstance(part, float) else "u64"
        assert isinstance(part, int)
        return "i32" if part < 2**31 else "i64"

    signature = dict(zip(launch.kernel.arg_names, type_of(launch.arguments, ()), strict=True))
    return triton.compiler.ASTSource(launch.kernel, signature, constants, attributes)


def compile_kernel(launch: Launch, gpu: object = None) -> CompiledKernel:
    """Compile for the current GPU, or without one for a `GPUTarget`."""
    options = {"num_warps": launch.warps, "enable_fp_fusion": launch.fuse_products, "maxnreg": launch.registers}
    with contextlib.ExitStack() as turn:
        turn.enter_context(_front_end_lock)
        source = _source_of(launch)
        triton_private.after_front_end(source, turn.close)
        return triton.compile(source, target=gpu, options=options)


def compile_side_by_side(launches: Collection[Launch], gpu: object) -> list[CompiledKernel | None]:
    """For a `GPUTarget`. None stands for one that fails. No thread is left when this returns."""
    with concurrent.futures.ThreadPoolExecutor(thread_name_prefix="gems_dropout compiler") as pool:
        futures = [pool.submit(compile_kernel, each, gpu) for each in launches]
        for source in {repr(each.signature): each for each in map(_source_of, launches)}.values():
            pool.submit(triton_private.build_launcher, source)
        for future in futures:
            with progress.preparing("kernel"):
                while not concurrent.futures.wait([future], progress.TICK_SECONDS).done:
                    progress.tick()
    return [None if each.exception() else each.result() for each in futures]
