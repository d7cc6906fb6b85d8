"""One op's place in PyTorch's dispatcher."""

import collections
import functools
import threading
import time
import warnings
from collections.abc import Callable

import torch

from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.targets import target
from gems_dropout.stock.rivals import OwnLibrary
from gems_dropout.stock.table import AtenOp, AttentionOp

AtenKernel = Callable[..., object]  # kernel(keyset, *arguments)

# A thread on its way into a kernel that has just been unregistered crashes unless a handle keeps the kernel alive.
RETIREMENT_SECONDS = 2
_retired_kernels: collections.deque[tuple[float, object]] = collections.deque(maxlen=4096)


def _stock_kernel(name: str, key: str) -> AtenKernel:
    try:
        return torch.library.get_kernel(f"aten::{name}", key).call_boxed
    except RuntimeError:
        # The older pair and fused attention have no CPU kernel, and a CPU-only build has no GPU kernels.
        def absent(*arguments: object, **keywords: object) -> None:
            raise NotImplementedError(f"aten::{name} has no stock {key} kernel to take this call")

        return absent


class Registration:
    """Registers `kernel_over(stock)`, a function of `(keyset, *arguments)`, at each of the op's keys."""

    def __init__(self, op: AtenOp | AttentionOp, kernel_over: Callable[[AtenKernel], AtenKernel]) -> None:
        key = target.device_type.upper()
        # A composite op overridden at the backend key alone loses its gradient, so that key comes last and goes first.
        self.keys = ("Autograd" + key, key) if op.is_composite else (key,)
        if isinstance(op, AttentionOp):  # With a kernel at the backend key, `torch.export` would not decompose it.
            self.keys = self.keys[:1]
        self.names = frozenset(torch_private.override_name(op.name, key) for key in self.keys)
        self.is_registered = False
        self._op, self._kernel_over = op.name, kernel_over

    @functools.cached_property
    def _kernels(self) -> dict[str, AtenKernel]:
        return {key: self._kernel_over(_stock_kernel(self._op, key)) for key in self.keys}

    @functools.cached_property
    def _libraries(self) -> dict[str, torch.library.Library]:
        return {key: OwnLibrary("aten", "IMPL") for key in self.keys}

    def register(self) -> None:
        for key, kernel in self._kernels.items():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                self._libraries[key].impl(self._op, kernel, key, with_keyset=True)
            torch_private.route_tracing(self._op, key, around_override=True)
        torch_private.disclaim(self.names)
        self.is_registered = True

    def keep_kernels_a_while(self) -> None:
        """Call this before the topmost kernels go."""
        now, is_alone = time.monotonic(), threading.active_count() == 1
        while _retired_kernels and (is_alone or _retired_kernels[0][0] < now - RETIREMENT_SECONDS):
            _retired_kernels.popleft()
        if not is_alone:
            _retired_kernels.extend((now, torch.library.get_kernel(f"aten::{self._op}", key)) for key in self.keys)

    def unregister(self) -> None:
        self.keep_kernels_a_while()
        for key in reversed(self.keys):
            self._libraries[key] = torch_private.emptied(self._libraries[key])
            torch_private.route_tracing(self._op, key, around_override=False)
        self.is_registered = False
