"""Shows that a rebuilt output is the one that was saved. A write through `.data` or NumPy leaves no other trace."""

import functools
import itertools
import math
import zlib
from collections.abc import Iterator

import torch

from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import widen
from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.plan import ALIGNMENT, Draft, Launch, Plan, TensorSpec
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.replayers.loaded_plan import draft_for
from gems_dropout.runtime.replayers.planned_function import PlannedFunction
from gems_dropout.runtime.targets import target
from gems_dropout.tiling.indexing import index_type
from gems_dropout.tiling.strides import extent, memory_order, unshared
from gems_dropout.tiling.vectors import Layout, Space, Span, layout, locate, span, span_tile

Fingerprint = torch.Tensor | int  # from the kernel, or from the host

AWAITED_PASSES = 2  # of each size
LEAST_UNAWAITED_ELEMENTS = 2**24  # The host has no lead to lose in a smaller pass.
_VOID = (
    "recompute_outputs() rebuilt a dropout's output that is not the one that was saved, so this backward pass is void. "
    "The input or the output was written through .data, NumPy or a kernel, which autograd cannot see"
)

VECTORS_PER_THREAD = 8
SPREAD = tl.constexpr(0x3C6EF372)  # even, so that each weight is odd


@triton.jit
def dropout_fingerprint_kernel(
    sums_ptr: tl.tensor, alarm_ptr: tl.tensor, input_ptr: tl.tensor, compares: tl.tensor, vectors: Span, place: Layout
) -> None:
    """Each program sums its elements' bits times odd weights, modulo 2^64, so any one change shows for certain."""
    index, valid = span_tile(vectors)
    value = widen(tl.load(input_ptr + locate(index, place), valid, 0.0))
    if value.dtype == tl.float64:
        bits = value.to(tl.uint64, bitcast=True)
        bits ^= bits >> 32  # Two flipped signs would cancel otherwise.
    else:
        bits = value.to(tl.uint32, bitcast=True)
    bits = tl.where(value == value, bits, 1)  # NaNs are all alike.
    position = (index * place.width + tl.arange(0, place.width)[None, :]).to(tl.uint32)
    weight = tl.mul(position, SPREAD, sanitize_overflow=False) | 1
    total = tl.sum(tl.sum(bits.to(tl.uint64) * weight.to(tl.uint64), 1), 0).to(tl.int64, bitcast=True)
    if compares:
        tl.store(alarm_ptr, 1, total != tl.load(sums_ptr + tl.program_id(0)))
    else:
        tl.store(sums_ptr + tl.program_id(0), total)


def _plan(draft: Draft, input: TensorSpec, alarm: TensorSpec, expected: TensorSpec | None) -> Plan:
    """One variant of the kernel takes and compares, so where the first has run, the second can."""
    shape, order = unshared(input.shape, input.strides), memory_order(input.strides)
    count, reach = math.prod(shape), index_type(input.numel, extent(shape, input.strides))
    width = math.gcd(ALIGNMENT // input.dtype.itemsize, count)
    space = Space(shape, order, width, reach, draft.chip.interpreted, count)
    vectors = span(space, count // width, width, per_thread=VECTORS_PER_THREAD)
    sums = expected or draft.empty(torch.int64, (vectors.programs,), (1,))
    arguments = (sums, alarm, input, int(bool(expected)), vectors, layout(shape, input.strides, order, width))
    draft.launches.append(Launch(dropout_fingerprint_kernel, (vectors.programs, 1), arguments))
    return draft.finish(sums)


def _decide(*arguments: object) -> Plan:
    draft, (_, *specs) = draft_for(*arguments)
    return _plan(draft, *specs)


_by_kernel = PlannedFunction("fingerprint", _decide, builds=False)


def _on_host(tensor: torch.Tensor) -> int:
    values = torch.where(tensor.isnan(), math.nan, tensor).cpu().contiguous().flatten()
    return zlib.crc32(values.view(torch.uint8).numpy().data)


@functools.lru_cache(maxsize=1024)
def _passes_with(elements: int) -> Iterator[int]:
    return itertools.count()


class Auditor:
    """A GPU raises the alarm in the host's memory, which is read as backward ends.

    Waiting for that costs a step the host's lead over the GPU, over a tenth of its time. So once a large pass has
    gone well, the GPU reads the alarm itself in the later ones, and stops before anything can use their gradients.
    """

    def __init__(self) -> None:
        self._alarm: torch.Tensor | None = None
        self._last_comparisons: dict[tuple[int, int], tuple[torch.cuda.Stream, torch.cuda.Event]] = {}
        self._elements = 0  # that this backward has compared

    def fingerprint(self, tensor: torch.Tensor) -> Fingerprint:
        with torch_private.modes_suspended():
            if target.serves(tensor):
                if self._alarm is None:
                    self._alarm = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=tensor.is_cuda)
                if type(sums := _by_kernel(None, tensor, self._alarm, None)) is not Declined:
                    return sums
            return _on_host(tensor.detach())

    def compare(self, tensor: torch.Tensor, expected: Fingerprint) -> None:
        if isinstance(expected, int):
            return self._conclude(_on_host(tensor) != expected)
        _by_kernel(None, tensor, self._alarm, expected)
        if tensor.is_cuda:
            place = (index := tensor.get_device()), torch_private.current_stream_handle(index)
            if place not in self._last_comparisons:
                self._last_comparisons[place] = torch.cuda.current_stream(index), torch.cuda.Event()
            stream, event = self._last_comparisons[place]
            event.record(stream)
            if torch_private.in_backward():
                self._elements += tensor.numel()
                return torch_private.after_backward(self._end_backward)
        self._conclude()

    def _end_backward(self) -> None:
        elements, self._elements = self._elements, 0
        if elements >= LEAST_UNAWAITED_ELEMENTS and next(_passes_with(elements)) >= AWAITED_PASSES:
            self._leave_to_the_gpu()
        elif elements:
            self._conclude()

    def _leave_to_the_gpu(self) -> None:
        assert self._alarm is not None
        while self._last_comparisons:
            _, (stream, event) = self._last_comparisons.popitem()
            with torch_private.modes_suspended():
                torch.cuda.current_stream(stream.device).wait_event(event)
                torch_private.assert_on_device(self._alarm.to(stream.device, non_blocking=True) == 0, _VOID)

    def _conclude(self, differs: bool = False) -> None:
        while self._last_comparisons:
            _, (_, event) = self._last_comparisons.popitem()
            event.synchronize()
        if self._alarm is not None and self._alarm.item():
            differs = True
            self._alarm.zero_()
        if differs:
            _passes_with.cache_clear()
            raise RuntimeError(f"{_VOID}. Write with ordinary in-place operations, or outside the block")
