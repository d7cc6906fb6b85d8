"""All that differs between a GPU, Triton's interpreter and a machine without Triton, behind the one object `target`."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import struct
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gems_dropout.runtime import language
from gems_dropout.runtime.compiling import compile_kernel, compile_side_by_side, driver_parameters
from gems_dropout.runtime.language import CompiledKernel
from gems_dropout.runtime.locks import fork_safe_lock
from gems_dropout.runtime.plan import H100, Chip, Drawn, Launch, TensorSpec
from gems_dropout.runtime.private import torch_private, triton_private

Start = Callable[[Sequence[int]], None]  # takes each slot's address, then the fields of the draw


class DriverCall(NamedTuple):
    """A launch as `cuLaunchKernel` takes it."""

    function: int
    grid: tuple[int, int]
    threads: int
    shared_bytes: int
    words: bytes  # eight for each parameter
    patches: list[tuple[int, int]]


class LoadedLaunch(NamedTuple):
    """A launch that is ready to run. It owns its kernel, which Triton unloads when the last owner goes."""

    launch: Launch
    compiled: CompiledKernel = None
    driver_call: DriverCall | None = None  # None leaves it to Triton's own launcher.


def _filler(
    part: tuple, as_pointer: Callable[[int, torch.dtype], torch.Tensor] | None
) -> Callable[[Sequence], tuple] | None:
    """A function that gives `part` with a call's addresses and draw filled in, or None if it has neither."""
    leaves = [(at, item.slot, item.dtype) for at, item in enumerate(part) if type(item) in (TensorSpec, Drawn)]
    tuples = [(at, item) for at, item in enumerate(part) if isinstance(item, tuple) and type(item) is not TensorSpec]
    branches = [(at, fill) for at, item in tuples if (fill := _filler(item, as_pointer))]
    kind = type(part)

    def filled(values: Sequence[int]) -> tuple:
        items = list(part)
        for at, slot, dtype in leaves:
            items[at] = as_pointer(values[slot], dtype) if as_pointer and dtype else values[slot]
        for at, fill in branches:
            items[at] = fill(values)
        return tuple.__new__(kind, items)

    return filled if leaves or branches else None


def _empty_each(buffers: Sequence[TensorSpec], device: torch.device) -> list[torch.Tensor]:
    return [torch.empty_strided(each.shape, each.strides, dtype=each.dtype, device=device) for each in buffers]


def _may_have_gpu() -> bool:
    """Where only the driver could count the GPUs, its being installed has to do."""
    if not (torch.version.cuda or torch.version.hip):
        return False
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else torch_private.gpu_count_without_driver()
    if count >= 0:
        return count > 0
    if torch.version.hip:
        return os.path.exists("/dev/kfd")
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _has_tf32(properties: Any) -> bool:
    """Whether stock's products round to TF32 here once that is allowed."""
    if torch.version.hip:
        return properties.gcnArchName.startswith("gfx94")
    return properties.major >= 8 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def _has_tensor_cores(properties: Any) -> bool:
    return (
        properties.gcnArchName.startswith(("gfx90a", "gfx94", "gfx95")) if torch.version.hip else properties.major >= 8
    )


class Gpu:
    device_type = "cuda"
    device_module: Any = torch.cuda
    has_stock = True
    rounds_to_bf16 = True
    adds_in_pairs = True
    # Under the Python replayer a step with smaller tensors waits for the host, where stock is cheaper.
    python_min_elements = 2**24

    def __init__(self) -> None:
        # By device and variant.
        self.kernels: dict[tuple, tuple[CompiledKernel, triton_private.Handle | None, struct.Struct]] = {}
        self._ahead: dict[tuple, CompiledKernel | None] = {}  # Those are not loaded yet.
        self._was_seen = False
        self._waiting: list[Callable[[], None]] = []

    def serves(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda

    def is_present(self) -> bool:
        """This starts the driver on a MIG slice and without NVML."""
        return torch.cuda.device_count() > 0

    def lack(self) -> str | None:
        """Why no kernel can run. This leaves the driver alone, so a script can still fork or choose its GPUs."""
        self._was_seen = self._was_seen or _may_have_gpu()
        return None if self._was_seen else "there is no GPU, and Triton's interpreter is off"

    def when_a_gpu_starts(self, callback: Callable[[], None]) -> None:
        """For while there is a `lack`. A process may be shown its GPUs after its imports, as Ray's workers are."""
        if not self._waiting:
            torch_private.when_cuda_starts(self._on_start)
        if callback not in self._waiting:
            self._waiting.append(callback)

    def _on_start(self) -> None:
        self._was_seen = True
        for callback in [] if self.lack() else self._waiting:
            callback()

    def current_device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    def name(self) -> str:
        return torch.cuda.get_device_name()

    @staticmethod
    @functools.cache
    def chip(device: torch.device) -> Chip:
        properties = torch.cuda.get_device_properties(device)
        return Chip(
            properties.multi_processor_count,
            properties.max_threads_per_multi_processor,
            shared_memory_bytes=getattr(properties, "shared_memory_per_block_optin", 48 * 1024),
            max_warps=1024 // properties.warp_size,
            has_tf32=_has_tf32(properties),
            has_tensor_cores=_has_tensor_cores(properties),
            is_nvidias=not torch.version.hip,
            is_hopper=not torch.version.hip and properties.major == 9,
        )

    own_chip = chip

    def is_capturing(self, device: torch.device) -> bool:
        """Whether work sent to this device is being recorded into a graph."""
        if device.index == torch_private.current_device_index():
            return torch.cuda.is_current_stream_capturing()
        with torch.cuda.device(device):
            return torch.cuda.is_current_stream_capturing()

    def default_generator(self, device: torch.device) -> torch.Generator:
        return torch.cuda.default_generators[device.index]

    def new_generator(self, device: torch.device, seed: int, offset: int) -> torch.Generator:
        generator = torch.Generator(device).manual_seed(seed)
        generator.set_offset(offset)
        return generator

    def allocate(self, buffers: Sequence[TensorSpec], device: torch.device) -> list[torch.Tensor]:
        if device.index != torch_private.current_device_index():
            return _empty_each(buffers, device)
        return [torch_private.empty_strided_cuda(shape, strides, dtype) for _, dtype, shape, strides, _, _ in buffers]

    def compile_ahead(self, launches: Iterable[Launch], device: torch.device) -> None:
        """This only saves time. What fails here fails again in `load`, which has someone to tell."""
        with contextlib.suppress(Exception), torch.cuda.device(device):
            named = {(device, driver_parameters(each).variant): each for each in launches}
            if new := {key: each for key, each in named.items() if key not in self.kernels and key not in self._ahead}:
                gpu = language.triton.runtime.driver.active.get_current_target()
                self._ahead.update(zip(new, compile_side_by_side(new.values(), gpu), strict=True))

    def load(self, launch: Launch, device: torch.device, upcoming: Iterable[Launch]) -> LoadedLaunch:
        """If its kernel has to be compiled, those that are `upcoming` are too."""
        variant, values, patches = driver_parameters(launch)
        kernel = self.kernels.get((device, variant))
        if kernel is None:
            if (device, variant) not in self._ahead:
                self.compile_ahead(upcoming, device)
            with torch.cuda.device(device):
                compiled = self._ahead.pop((device, variant), None) or compile_kernel(launch)
                handle = triton_private.load(compiled, len(values))
            packing = struct.Struct("".join("d" if isinstance(value, float) else "Q" for value in values))
            kernel = self.kernels.setdefault((device, variant), (compiled, handle, packing))
        compiled, handle, packing = kernel
        if handle is None:
            return LoadedLaunch(launch, compiled)
        function, threads, shared_bytes, trailing = handle
        words = packing.pack(*values) + trailing
        return LoadedLaunch(launch, compiled, DriverCall(function, launch.grid, threads, shared_bytes, words, patches))

    def starter(self, loaded: LoadedLaunch, device: torch.device) -> Start:
        """Starts the kernel from Python, on the device's current stream."""
        fill, run = _filler(loaded.launch.arguments, None), triton_private.runner(loaded.compiled, loaded.launch.grid)
        index = device.index
        assert fill

        def start(values: Sequence[int]) -> None:
            if index == torch_private.current_device_index():
                return run(torch_private.current_stream_handle(index), fill(values))
            with torch.cuda.device(index):
                return run(torch_private.current_stream_handle(index), fill(values))

        return start


class WithoutTriton(Gpu):
    """Every tensor takes the plain operations."""

    def serves(self, tensor: torch.Tensor) -> bool:
        return False

    def lack(self) -> str | None:
        return language.absence


@dataclasses.dataclass
class EmulatedGenerator:
    """Stands in for a GPU's generator."""

    seed: int
    offset: int
    chip: Chip

    def initial_seed(self) -> int:
        return self.seed

    def get_offset(self) -> int:
        return self.offset

    def set_offset(self, offset: int) -> None:
        self.offset = offset


class _CpuModule:
    """`torch.cpu`, with the device guard that FlagGems-style launchers expect."""

    device = contextlib.nullcontext

    def __getattr__(self, name: str) -> object:
        return getattr(torch.cpu, name)


def _borrowed(address: int, dtype: torch.dtype) -> torch.Tensor:
    """A tensor that owns no memory. The interpreter's reference cycles would keep a real one alive."""
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)


class Interpreter:
    """Runs the kernels on CPU tensors, as an H100 would unless `emulate_cuda` names another GPU."""

    device_type = "cpu"
    device_module: Any = _CpuModule()
    has_stock = False  # The CPU's own dropout follows another stream.
    rounds_to_bf16 = False  # It truncates, and misreads subnormals.
    adds_in_pairs = False
    python_min_elements = 0  # A call that went to stock would change its mask.

    def __init__(self) -> None:
        self.emulated: list[EmulatedGenerator] = []  # for all threads, as a GPU's generator is
        self._lock = fork_safe_lock()  # The interpreter keeps the running program's index in a global.

    def serves(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu

    def is_present(self) -> bool:
        return True

    def lack(self) -> str | None:
        return None

    def when_a_gpu_starts(self, callback: Callable[[], None]) -> None:
        pass

    def current_device(self) -> torch.device:
        return torch.device("cpu")

    def name(self) -> str:
        return "CPU interpreter"

    def chip(self, device: torch.device) -> Chip:
        return self.emulated[-1].chip if self.emulated else self.own_chip(device)

    def own_chip(self, device: torch.device) -> Chip:
        return H100._replace(interpreted=True)

    def is_capturing(self, device: torch.device) -> bool:
        return False

    def default_generator(self, device: torch.device) -> torch.Generator | EmulatedGenerator:
        return self.emulated[-1] if self.emulated else torch.default_generator

    def new_generator(self, device: torch.device, seed: int, offset: int) -> EmulatedGenerator:
        return EmulatedGenerator(seed, offset, self.own_chip(device))

    def allocate(self, buffers: Sequence[TensorSpec], device: torch.device) -> list[torch.Tensor]:
        return _empty_each(buffers, device)

    def compile_ahead(self, launches: Iterable[Launch], device: torch.device) -> None:
        pass

    def load(self, launch: Launch, device: torch.device, upcoming: Iterable[Launch]) -> LoadedLaunch:
        return LoadedLaunch(launch)

    def starter(self, loaded: LoadedLaunch, device: torch.device) -> Start:
        launch, fill = loaded.launch, _filler(loaded.launch.arguments, _borrowed)
        assert fill

        def start(values: Sequence[int]) -> None:
            with self._lock, np.errstate(all="ignore"), torch_private.modes_suspended():
                launch.kernel[launch.grid](*fill(values))

        return start


def _choose() -> Gpu | Interpreter:
    if language.absence:
        return WithoutTriton()
    return Interpreter() if language.triton.knobs.runtime.interpret else Gpu()


target = _choose()
AnyGenerator = torch.Generator | EmulatedGenerator


@functools.cache
def warn_of_lack(outcome: str) -> None:
    """Once for each outcome."""
    warnings.warn(
        f"gems_dropout: {outcome}, because {target.lack()}. Stock dropout runs.", RuntimeWarning, stacklevel=1
    )


def is_capturing(device: torch.device) -> bool:
    """For any device."""
    return device.type == target.device_type and target.is_capturing(device)


def awaited_item(tensor: torch.Tensor) -> float:
    """`tensor.item()` by way of an event, because programs that forbid synchronising forbid the other ways to wait."""
    on_host = tensor.to("cpu", non_blocking=True)
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).record_event().synchronize()
    return on_host.item()
