"""Who runs a case. FlagGems and flash-attention take part where they are installed."""

import contextlib
import functools
import importlib
import importlib.util
import types
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch._functorch.config
from torch.nn.attention import SDPBackend

import gems_dropout
from benchmark.cases import Case, P

OURS = "gems_dropout"
OURS_COMPILED = "gems_dropout, compiled"
STOCK = "stock"
COMPILED = "torch.compile"
CUDNN = "cuDNN"
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
PEER_MODULES = {"FlagGems": "flag_gems", "flash-attention": "flash_attn"}

torch._functorch.config.donated_buffer = False  # One backward is timed many times.


class Contender(NamedTuple):
    function: Callable[..., torch.Tensor]
    context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext


@contextlib.contextmanager
def enabled(**options) -> Iterator[None]:
    """Unlike `use_gems`, this leaves nothing registered while stock is timed."""
    gems_dropout.enable(**options)
    try:
        yield
    finally:
        gems_dropout.disable()


@functools.cache
def peer_versions() -> dict[str, str]:
    installed = {name: module for name, module in PEER_MODULES.items() if importlib.util.find_spec(module)}
    return {name: importlib.import_module(module).__version__ for name, module in installed.items()}


def _peer(case: Case) -> Contender:
    if case.peer == "FlagGems":
        import flag_gems

        return Contender(case.stock, lambda: flag_gems.use_gems(include=["dropout", "dropout_backward"]))
    from flash_attn.ops.triton.layer_norm import layer_norm_fn

    return Contender(lambda x, residual, *affine: layer_norm_fn(x, *affine, residual=residual, eps=1e-5, dropout_p=P))


@functools.cache
def _compiled(function: Callable[..., torch.Tensor], dtype: str, dynamic: bool) -> Callable[..., torch.Tensor]:
    def call(*arguments):
        return function(*arguments)

    # Dynamo counts recompilations by code object, so each case gets its own.
    own = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    return torch.compile(own, fullgraph=True, dynamic=dynamic)


def contenders(case: Case, dtype: str, *, sweeping: bool) -> dict[str, Contender]:
    found = {STOCK: Contender(case.stock)}
    found[OURS] = Contender(case.explicit) if case.explicit else Contender(case.stock, enabled)
    if case.outputs and not sweeping:  # The products are held to stock alone.
        return found
    if case.name == "explicit" and not sweeping:
        found[OURS_COMPILED] = Contender(_compiled(case.explicit, dtype, False))
    found[COMPILED] = Contender(_compiled(case.stock, dtype, sweeping))
    if case.peer and importlib.util.find_spec(PEER_MODULES[case.peer]):
        found[case.peer] = _peer(case)
    return found
