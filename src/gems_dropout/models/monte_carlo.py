"""`mc_dropout`: dropout stays on while all else acts as in eval."""

import contextlib
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from gems_dropout.explicit import forcing
from gems_dropout.models import training_flag
from gems_dropout.models.dropping_modules import Role, has_positive_probability, means_dropout, role_of
from gems_dropout.models.flag_reads import Purpose, purpose_of_read, purposes_in
from gems_dropout.models.scripted import DroppingMethod
from gems_dropout.runtime.private import torch_private

Model = TypeVar("Model", bound=torch.nn.Module)

_FUNCTIONAL = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)
_ATEN = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
# Each takes the input, p, and then this keyword.
_FLAG_NAMES: dict[object, str] = {
    **dict.fromkeys(_FUNCTIONAL, "training"),
    **dict.fromkeys([getattr(torch, name + ending) for name in _ATEN for ending in ("", "_")], "train"),
}
_BACKWARDS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
MAX_READS = 4096

_purposes: dict[tuple[CodeType, int], Purpose] = {}
_open_blocks = threading.local()


def _purpose(reader: FrameType) -> Purpose:
    place = reader.f_code, reader.f_lasti
    if (purpose := _purposes.get(place)) is None:
        if len(_purposes) >= MAX_READS:
            _purposes.clear()
        purpose = _purposes[place] = purpose_of_read(*place, reader.f_globals)
    return purpose


@torch_private.run_while_tracing
def _all_reads_mean_dropout(owner: type, role_name: str) -> bool | None:
    answers = {means_dropout(Role[role_name], purpose) for purpose in purposes_in(owner)}
    return None if len(answers) > 1 else True in answers


@torch_private.run_while_tracing  # The graph is kept apart by its thread's function modes.
def _has_block_on_this_thread() -> bool:
    return getattr(_open_blocks, "count", 0) > 0


def _is_on_the_stack(frame: FrameType) -> bool:
    return any(each is frame for each, _ in traceback.walk_stack(sys._getframe()))


class _Call(NamedTuple):
    """Of a module that has been entered."""

    is_the_models: bool
    is_replicating: bool  # DataParallel runs the model's replicas in threads of its own.
    frame: FrameType | None  # A compiler has none.


class _Block:
    """Turns on the dropout that this thread runs, except inside another model's modules."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.has_dropped = self.is_in_backward = False
        self._modules, self._thread = [*model.modules()], threading.get_ident()
        # By id, since Dynamo cannot reach a module both as a key and as what it compiles.
        self._roles = {id(module): role_of(module) for module in self._modules}
        scripted = [each for each in self._modules if isinstance(each, getattr(torch.jit, "ScriptModule", ()))]
        self._scripted: dict[object, dict[str, DroppingMethod]] = {
            torch_private.scripted_owner(each): {} for each in scripted
        }
        self._running: list[_Call] = []

    def _is_on_its_thread(self) -> bool:
        """Autograd's threads count while they work for it, since a checkpoint recomputes there."""
        if torch.compiler.is_dynamo_compiling():
            return _has_block_on_this_thread()
        return threading.get_ident() == self._thread or (self.is_in_backward and torch_private.in_backward())

    def _forget_ended_calls(self) -> None:
        """`leave` is never told of one that `KeyboardInterrupt` has ended."""
        if not torch.compiler.is_dynamo_compiling() and threading.get_ident() == self._thread:
            while self._running and (frame := self._running[-1].frame) and not _is_on_the_stack(frame):
                self._running.pop()

    @property
    def _is_replicating(self) -> bool:
        return any(call.is_replicating for call in self._running[-1:])

    def enter(self, module: torch.nn.Module, arguments: object) -> None:
        if self._is_on_its_thread():
            self._forget_ended_calls()
            replicates = isinstance(module, torch.nn.DataParallel) and id(module.module) in self._roles
            frame = None if torch.compiler.is_dynamo_compiling() else sys._getframe(1)
            is_inside = self._is_replicating
            self._running.append(_Call(is_inside or id(module) in self._roles, is_inside or replicates, frame))

    def leave(self, module: torch.nn.Module, arguments: object, output: object) -> None:
        if self._is_on_its_thread() and self._running:
            self._running.pop()

    def dropping_version(self, method: Any) -> DroppingMethod | None:
        if not self._is_on_its_thread() or (methods := self._scripted.get(method.owner)) is None:
            return None
        if method.name not in methods:
            methods[method.name] = DroppingMethod(method)
        self.has_dropped |= methods[method.name].drops
        return methods[method.name]

    def covers(self, module: torch.nn.Module) -> bool:
        if self._is_replicating and torch_private.is_replica(module):
            return True
        return self._is_on_its_thread() and id(module) in self._roles

    def switches_on(self, module: torch.nn.Module, reader: FrameType) -> bool:
        """A name says nothing of a read by other code, which may be saving the flag to restore it."""
        is_own_code = reader.f_locals.get("self") is module
        role = (self._roles.get(id(module)) or role_of(module)) if is_own_code else Role.UNKNOWN
        purpose = _purpose(reader)
        if Purpose.DROPOUT in purpose and not means_dropout(role, purpose):
            message = "mc_dropout: this read of `training` decides more than dropout, so it stays as it is"
            warnings.warn_explicit(message, RuntimeWarning, reader.f_code.co_filename, reader.f_lineno)
        return self._noted(module, means_dropout(role, purpose))

    def switches_all_on(self, module: torch.nn.Module) -> bool | None:
        is_on = _all_reads_mean_dropout(type(module), self._roles[id(module)].name)
        return is_on and self._noted(module, is_on)

    def _noted(self, module: torch.nn.Module, is_on: bool) -> bool:
        if is_on and has_positive_probability(module):
            self.has_dropped = True
        return is_on

    def training_for(self, p: object, training: object) -> object:
        self._forget_ended_calls()
        if not self._is_on_its_thread() or (self._running and not self._running[-1].is_the_models):
            return training
        if p != 0:
            self.has_dropped = True
        return True


class _Forcing(torch.overrides.TorchFunctionMode):
    """It has no state of its own: Dynamo cannot follow a mode that a hook changes too."""

    def __init__(self, block: _Block) -> None:
        super().__init__()
        self._block = block

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            self._block.training_for(args[4] if len(args) > 4 else kwargs.get("dropout_p", 0), True)
        elif flag := _FLAG_NAMES.get(func):
            p = args[1] if len(args) > 1 else kwargs["p"]
            if len(args) > 2:
                args = (*args[:2], self._block.training_for(p, args[2]), *args[3:])
            else:
                kwargs = {**kwargs, flag: self._block.training_for(p, kwargs[flag])}
        elif func in _BACKWARDS:
            self._block.is_in_backward = True
            try:
                return func(*args, **kwargs)
            finally:
                self._block.is_in_backward = False
        return func(*args, **kwargs)


@contextlib.contextmanager
def mc_dropout(model: Model) -> Iterator[Model]:
    """Keep dropout active within the block, for Monte Carlo estimates. Batch norm and the like stay as they are."""
    block, blocks_before = _Block(model), getattr(_open_blocks, "count", 0)
    with contextlib.ExitStack() as stack:
        _open_blocks.count = blocks_before + 1
        stack.callback(setattr, _open_blocks, "count", blocks_before)
        stack.enter_context(training_flag.asking(block))
        stack.enter_context(register_module_forward_pre_hook(block.enter))
        stack.enter_context(register_module_forward_hook(block.leave, always_call=True))
        forcing.blocks.append(block.training_for)
        stack.callback(forcing.blocks.remove, block.training_for)
        with _Forcing(block):
            yield model
    if not block.has_dropped:
        warnings.warn(
            "mc_dropout: nothing was dropped in this block, so its samples have no spread. "
            "The model has no dropout with p above 0, or was not called.",
            RuntimeWarning,
            stacklevel=3,
        )
