"""One op's place in PyTorch's dispatcher, and the kernel that sits there."""

import collections
import warnings
from collections.abc import Callable
from typing import Any

import torch

from gems_dropout import recompute
from gems_dropout.backend import reasons
from gems_dropout.backend.eligibility import reason_from_arguments, reason_from_circumstances
from gems_dropout.backend.record import Recorder
from gems_dropout.backend.selfcheck import revision_for
from gems_dropout.backend.serve import serve
from gems_dropout.backend.stats import counters
from gems_dropout.backend.table import Family, Op
from gems_dropout.backend.threads import caller, has_other_callers
from gems_dropout.runtime import torch_private
from gems_dropout.runtime.device import DISPATCH_KEY, is_capturing
from gems_dropout.runtime.floats import FLOAT_TYPES
from gems_dropout.runtime.generator import generator_lock, rewound_on_error
from gems_dropout.runtime.torch_private import PLAIN_CLASSES
from gems_dropout.streams.stock import Revision

# A thread on its way into a kernel that has just been unregistered crashes unless a handle keeps the kernel alive.
_retired_kernels: collections.deque[Any] = collections.deque(maxlen=4096)


def _stock_kernel(name: str, key: str) -> Callable[..., Any]:
    try:
        return torch.library.get_kernel(f"aten::{name}", key).call_boxed
    except RuntimeError:
        # The older pair has no CPU kernel, and a CPU-only build has no GPU kernels.
        def absent(*arguments: Any) -> None:
            raise NotImplementedError(f"aten::{name} has no stock {key} kernel to take this call")

        return absent


class Override:
    def __init__(self, op: Op) -> None:
        self.op = op
        self.is_on = False
        self.min_elements = 0
        self.recorders: tuple[Recorder, ...] = ()
        # A composite op overridden at the backend key alone loses its gradient, so that key comes last and goes first.
        self._keys = ("Autograd" + DISPATCH_KEY, DISPATCH_KEY) if op.family is Family.REPLAYED else (DISPATCH_KEY,)
        self._libraries: dict[str, torch.library.Library] = {}

    def check_available(self) -> None:
        for key in self._keys:
            if key not in self._libraries and torch_private.has_python_override(self.op.name, key):
                raise RuntimeError(
                    f"another library already overrides aten::{self.op.name} for {key}. Switch that override off, "
                    f"or leave the op to it with unused=[{self.op.name!r}]"
                )

    def switch_on(self) -> None:
        if not self._libraries:
            stock = {key: _stock_kernel(self.op.name, key) for key in self._keys}
            for key in self._keys:
                library = self._libraries[key] = torch.library.Library("aten", "IMPL")
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                    library.impl(self.op.name, self._kernel(stock[key]), key, with_keyset=True)
                torch_private.route_tracing(self.op.name, key, around_override=True)
        self.is_on = True

    def switch_off(self) -> None:
        self.is_on = False
        # The dispatcher's table is not thread-safe. While other threads use it, the kernel stays and passes calls on.
        if not self._libraries or has_other_callers():
            return
        for key in reversed(self._keys):
            _retired_kernels.append(torch.library.get_kernel(f"aten::{self.op.name}", key))
            torch_private.destroy(self._libraries.pop(key))
            torch_private.route_tracing(self.op.name, key, around_override=False)

    def _kernel(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        op, is_inplace, stock_calls = self.op, self.op.is_inplace, counters[self.op.name].stock_calls

        @torch_private.hidden_from_dynamo
        def kernel(keyset: Any, input: torch.Tensor, second: Any, third: Any = None) -> Any:
            if caller.wants_stock or not self.is_on:
                return stock(keyset, input, second, third)
            # Small calls pay for every look, so they get only those that keep a refused call from drawing.
            count = input.numel() if type(input) in PLAIN_CLASSES else None
            if (
                type(count) is int  # Comparing a symbolic size would specialise a traced program on it.
                and count < self.min_elements
                and input.dtype in FLOAT_TYPES
                and recompute.active.scope is None  # Its caller has asked for memory, which only a served call saves.
                and not (is_inplace and reason_from_arguments(op, keyset, input, second, third))
            ):
                stock_calls[reasons.SMALL] += 1
                try:
                    caller.wants_stock = True  # Stock's `dropout` calls `native_dropout`, which need not look.
                    with generator_lock:
                        return stock(keyset, input, second, third)
                finally:
                    caller.wants_stock = False
            reason = reason_from_arguments(op, keyset, input, second, third) or reason_from_circumstances(op, input)
            if reason is None:
                revision = revision_for(op, input)
                if revision is not None:
                    return self._serve(revision, input, second, third)
                reason = reasons.MISMATCH
            stock_calls[reason] += 1
            if reason in (reasons.UNSUPPORTED, reasons.UNWRITABLE) and not is_capturing(input.device):
                with rewound_on_error(input.device):  # Stock draws first and objects afterwards.
                    return stock(keyset, input, second, third)
            return stock(keyset, input, second, third)

        return kernel

    def _serve(self, revision: Revision, input: torch.Tensor, second: Any, third: Any) -> Any:
        result, bytes_not_saved = serve(self.op, revision, input, second, third)
        live = counters[self.op.name]
        live.triton_calls += 1
        live.bytes_not_saved += bytes_not_saved
        for recorder in self.recorders:
            recorder.log(self.op.name)
        return result
