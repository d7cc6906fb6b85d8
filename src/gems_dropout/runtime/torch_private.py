"""Every use of a private PyTorch name.

Where a release lacks one, its stand-in takes the public route, or gives the answer that sends the call to stock.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from gems_dropout.runtime.device import GPU_TYPE

Function = TypeVar("Function", bound=Callable[..., Any])
Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

missing: list[str] = []


def _find(path: str, stand_in: Any = None) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        missing.append(path)
        return stand_in


current_device_index: Callable[[], int] = _find("_C._cuda_getDevice", torch.cuda.current_device)
current_stream_handle: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)

# Dispatch keys

_DispatchKey = _find("_C.DispatchKey")
_KeySet = _find("_C.DispatchKeySet")
_keys_of = _find("_C._dispatch_keys")
_thread_keys = _find("_C._dispatch_tls_local_include_set")
_top_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
_creation_meta = _find("_C._autograd._get_creation_meta")
_ORDINARY_VIEW = _find("_C._autograd.CreationMeta.DEFAULT")
_forward_ad = torch.autograd.forward_ad

# Without any one of these, no call can be shown to be safe to serve.
CAN_INSPECT_CALLS = all(
    found is not None
    for found in (
        *(_DispatchKey, _KeySet, _keys_of, _thread_keys, _top_hooks, _creation_meta, _ORDINARY_VIEW),
        _find("_C.DispatchKeySet.raw_repr"),
        _find("autograd.forward_ad._current_level"),
    )
)


def _unusual_keys() -> int:
    names = ["ADInplaceOrView", "BackendSelect"]
    names += [kind + backend for kind in ("", "Autograd", "Autocast") for backend in ("CPU", GPU_TYPE.upper())]
    return ~functools.reduce(int.__or__, (_KeySet(getattr(_DispatchKey, name)).raw_repr() for name in names))


_UNUSUAL_KEYS = _unusual_keys() if CAN_INSPECT_CALLS else -1
PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)


def is_plain_call(keyset: Any, tensor: torch.Tensor) -> bool:
    """False for dispatch modes, subclasses, and fake, sparse, nested, batched or negated tensors."""
    return CAN_INSPECT_CALLS and type(tensor) in PLAIN_CLASSES and not keyset.raw_repr() & _UNUSUAL_KEYS


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Whether the tensor is nothing but strided memory."""
    return CAN_INSPECT_CALLS and is_plain_call(_keys_of(tensor), tensor)


def is_plain_thread() -> bool:
    """False under a dispatch mode, a tracer, a `torch.func` transform or forward AD."""
    return CAN_INSPECT_CALLS and not _thread_keys().raw_repr() & _UNUSUAL_KEYS and _forward_ad._current_level < 0


_transforms_active = _find("_C._are_functorch_transforms_active", lambda: True)


def is_transformed() -> bool:
    """Whether `torch.func` or forward AD is at work, which a plain `autograd.Function` cannot follow."""
    return _transforms_active() or getattr(_forward_ad, "_current_level", 0) >= 0


_mode_guards = [_find(f"_C.{name}", contextlib.nullcontext) for name in ("_DisableTorchDispatch", "_DisableFuncTorch")]


@contextlib.contextmanager
def modes_suspended() -> Iterator[None]:
    """Within this block a new tensor is real memory, whatever mode or transform is active."""
    with contextlib.ExitStack() as stack:
        for guard in _mode_guards:
            stack.enter_context(guard())
        yield


below_autograd = _find("_C._AutoDispatchBelowAutograd", torch.no_grad)

# Autograd

_FunctionBase = _find("_C._FunctionBase")


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for calls outside `torch.func`, without the Python that looks for transforms."""
    return function.apply if _FunctionBase is None else super(torch.autograd.Function, function).apply  # type: ignore[misc]


_graph_task = _find("_C._current_graph_task_id", lambda: -1)
backward_retains_graph: Callable[[], bool] = _find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
_storage_owners = _find("_C._storage_Use_Count")


def in_backward() -> bool:
    return _graph_task() != -1


def saved_tensor_hooks() -> Hooks | None:
    return _top_hooks(False) if CAN_INSPECT_CALLS else None


def in_checkpoint() -> bool:
    """Whether saved tensors go to non-reentrant checkpointing, PyTorch's or one modelled on it."""
    hooks = saved_tensor_hooks()
    if hooks is None:
        return False
    name = f"{getattr(hooks[1], '__module__', '')}.{getattr(hooks[1], '__qualname__', '')}"
    return any(mark in name for mark in (".checkpoint", "_checkpoint_hook", "_recomputation_hook"))


def autograd_refuses_writing(tensor: torch.Tensor) -> bool:
    """Whether an in-place op would raise. `mark_dirty` says so too, but only after the kernel has written."""
    if tensor.is_inference():
        return not torch.is_inference_mode_enabled()
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    if tensor._base is None:
        return tensor.is_leaf
    return tensor._base.is_leaf or not CAN_INSPECT_CALLS or _creation_meta(tensor) != _ORDINARY_VIEW


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def has_one_tensor(storage: torch.UntypedStorage) -> bool:
    """Whether a single tensor keeps this storage alive. Its Python object is the second owner counted."""
    return _storage_owners is not None and _storage_owners(storage._cdata) <= 2


# Registration


def has_python_override(name: str, key: str) -> bool:
    return f"aten/{name}/{key}" in getattr(torch.library, "_impls", ())


def destroy(library: torch.library.Library) -> None:
    # Without `_destroy`, dropping the last reference unregisters the kernels.
    getattr(library, "_destroy", lambda: None)()


def route_tracing(name: str, key: str, *, around_override: bool) -> None:
    """Make `torch.compile` and `torch.export` decompose an aten op at `key` as they do without an override."""
    op = getattr(torch.ops.aten, name).default
    python_kernels = getattr(op, "py_kernels", {})
    if _DispatchKey and (decomposition := python_kernels.get(_DispatchKey.CompositeImplicitAutograd)):
        if around_override:
            python_kernels[getattr(_DispatchKey, key)] = decomposition
        else:
            python_kernels.pop(getattr(_DispatchKey, key), None)
    # A stale entry would silently cut the op out of the next compiled backward.
    getattr(op, "_dispatch_cache", {}).clear()


_set_frame_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
_FrameStrategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
_SKIP_FRAME = _find("_C._dynamo.eval_frame._FrameAction.SKIP")


def hidden_from_dynamo(function: Function) -> Function:
    """For callbacks from C++: like `torch.compiler.disable`, but free per call and without importing Dynamo."""
    if None in (_set_frame_strategy, _FrameStrategy, _SKIP_FRAME):
        return torch.compiler.disable(function)
    _set_frame_strategy(function.__code__, _FrameStrategy(_SKIP_FRAME, _SKIP_FRAME))
    return function


# Seeding

_seed_tracker = _find("xpu._lazy_seed_tracker")


def last_seeding() -> object:
    """A value that changes with every call of `torch.manual_seed`, even one that repeats the seed.

    That function queues a new callback for each device type that is not in use.
    """
    queued = getattr(_seed_tracker, "manual_seed_all_cb", None)
    return torch.initial_seed(), queued and queued[0]


def process_group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
