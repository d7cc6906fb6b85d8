"""`mc_dropout`: dropout stays on while all else acts as in eval."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from gems_dropout.explicit import forcing
from gems_dropout.models.dropping_modules import drops_by_its_flag, has_positive_probability

Model = TypeVar("Model", bound=torch.nn.Module)

_FUNCTIONAL = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)
_ATEN = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
# Each takes the input, p, and then this keyword.
_FLAG_NAMES: dict[Any, str] = {
    **dict.fromkeys(_FUNCTIONAL, "training"),
    **dict.fromkeys([getattr(torch, name + ending) for name in _ATEN for ending in ("", "_")], "train"),
}


class _Forcing(torch.overrides.TorchFunctionMode):
    """Turns on the dropout functions that this thread calls, except inside another model's modules."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.flagged = {module for module in model.modules() if drops_by_its_flag(module)}
        self.has_dropped = False
        self._own, self._thread = set(model.modules()), threading.get_ident()
        self._running: list[bool] = []  # for each module that has been entered, whether it is the model's

    def enter(self, module: torch.nn.Module, arguments: Any) -> None:
        if module in self.flagged and has_positive_probability(module):
            self.has_dropped = True
        if self._is_on_its_thread():
            self._running.append(module in self._own)

    def leave(self, module: torch.nn.Module, arguments: Any, output: Any) -> None:
        if self._is_on_its_thread() and self._running:
            self._running.pop()

    def training_for(self, p: Any, training: Any) -> Any:
        if not self._is_on_its_thread() or (self._running and not self._running[-1]):
            return training
        if p != 0:
            self.has_dropped = True
        return True

    def _is_on_its_thread(self) -> bool:
        return torch.compiler.is_compiling() or threading.get_ident() == self._thread

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            self.training_for(args[4] if len(args) > 4 else kwargs.get("dropout_p", 0), True)
        elif flag := _FLAG_NAMES.get(func):
            p = args[1] if len(args) > 1 else kwargs["p"]
            if len(args) > 2:
                args = (*args[:2], self.training_for(p, args[2]), *args[3:])
            else:
                kwargs = {**kwargs, flag: self.training_for(p, kwargs[flag])}
        return func(*args, **kwargs)


@contextlib.contextmanager
def mc_dropout(model: Model) -> Iterator[Model]:
    """Keep dropout active within the block, for Monte Carlo estimates. Batch norm and the like stay as they are."""
    mode = _Forcing(model)
    with contextlib.ExitStack() as stack:
        for module in mode.flagged:
            stack.callback(setattr, module, "training", module.training)
            module.training = True
        stack.enter_context(register_module_forward_pre_hook(mode.enter))
        stack.enter_context(register_module_forward_hook(mode.leave, always_call=True))
        forcing.blocks.append(mode.training_for)
        stack.callback(forcing.blocks.remove, mode.training_for)
        with mode:
            yield model
    if not mode.has_dropped:
        warnings.warn(
            "mc_dropout: nothing was dropped in this block, so its samples have no spread. "
            "The model has no dropout with p above 0, or was not called.",
            RuntimeWarning,
            stacklevel=3,
        )
