"""Which device Triton serves in this process, and what that device is like."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret
GPU_TYPE = "cuda"
DEVICE_TYPE = "cpu" if INTERPRETED else GPU_TYPE
DISPATCH_KEY = DEVICE_TYPE.upper()


class _InterpreterDevice:
    """`torch.cpu`, with the device guard that FlagGems-style launchers expect."""

    device = contextlib.nullcontext

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name)


torch_device_fn: Any = _InterpreterDevice() if INTERPRETED else torch.cuda


class Capacity(NamedTuple):
    """The two numbers by which stock sizes its grid, and so lays out its random numbers."""

    multiprocessors: int
    threads_per_multiprocessor: int


H100 = Capacity(multiprocessors=132, threads_per_multiprocessor=2048)


def has_gpu() -> bool:
    """Unlike `is_available`, this leaves the driver alone, so a script can still fork or choose its GPUs."""
    return torch.cuda.device_count() > 0


@functools.cache
def is_gpu(device: torch.device) -> bool:
    """Cached, because `device.type` formats a new string each time."""
    return device.type == GPU_TYPE


def is_served(tensor: torch.Tensor) -> bool:
    """Whether Triton kernels can run on this tensor's device."""
    return tensor.is_cpu if INTERPRETED else tensor.is_cuda


def current_device() -> torch.device:
    return torch.device("cpu") if INTERPRETED else torch.device(GPU_TYPE, torch.cuda.current_device())


@functools.cache
def capacity(device: torch.device) -> Capacity:
    if not is_gpu(device):
        return H100
    properties = torch.cuda.get_device_properties(device)
    return Capacity(properties.multi_processor_count, properties.max_threads_per_multi_processor)


def max_warps() -> int:
    """A program has at most 1,024 threads, and AMD's warps hold 64."""
    return 16 if torch.version.hip else 32


def is_capturing(device: torch.device) -> bool:
    """Whether work sent to this device is being recorded into a graph."""
    if not is_gpu(device):
        return False
    if torch.cuda.device_count() == 1:
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@functools.cache
def shared_memory_bytes(device: torch.device) -> int:
    """What one program may use."""
    if not is_gpu(device):
        return 227 * 1024
    properties = torch.cuda.get_device_properties(device)
    return getattr(properties, "shared_memory_per_block_optin", 48 * 1024)
