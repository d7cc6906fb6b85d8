"""Triton, as the kernels import it. Where it does not exist, as on macOS, they can still be defined, and never run."""

import types
from typing import Any

Kernel = Any  # a function under `triton.jit`, whose class depends on the target
CompiledKernel = Any
KernelArgument = Any  # a number, an address or None on the host, which a kernel sees as a tensor

absence: str | None = None  # why there is no Triton


class _Constant:
    def __init__(self, value: object) -> None:
        self.value = value


class _Names:
    """A class for each of the language's names, which serves as an annotation or a dtype."""

    constexpr = _Constant

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, type(name, (), {}))


try:
    import triton
    import triton.language as tl
except ImportError as error:
    absence = f"Triton cannot be imported ({error})"
    triton, tl = types.SimpleNamespace(jit=lambda kernel: kernel), _Names()

__all__ = ["CompiledKernel", "Kernel", "KernelArgument", "absence", "tl", "triton"]
