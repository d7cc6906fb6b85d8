"""Every use of a private PyTorch name.

Where a release lacks one, its stand-in takes the public route, or gives the answer that sends the call to stock.
"""

import collections
import contextlib
import functools
import inspect
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType, FunctionType
from typing import Any, TypeVar

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves

Function = TypeVar("Function", bound=Callable[..., Any])
Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

missing: list[str] = []


def _find(path: str, stand_in: object = None) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        missing.append(path)
        return stand_in


current_device_index: Callable[[], int] = _find("_C._cuda_getDevice", torch.cuda.current_device)
current_stream_handle: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)

# Negative where the vendor's management library cannot tell.
gpu_count_without_driver: Callable[[], int] = _find(
    "cuda._device_count_amdsmi" if torch.version.hip else "cuda._device_count_nvml", lambda: -1
)

# For a process that has not started CUDA. The callback must not queue another.
when_cuda_starts: Callable[[Callable[[], None]], None] = _find("cuda._lazy_call", lambda callback: None)

# On the current GPU, at a third of the public function's cost.
empty_strided_cuda: Callable[[tuple, tuple, torch.dtype], torch.Tensor] = _find(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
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
    names += [kind + backend for kind in ("", "Autograd", "Autocast") for backend in ("CPU", "CUDA")]
    return ~functools.reduce(int.__or__, (_KeySet(getattr(_DispatchKey, name)).raw_repr() for name in names))


UNUSUAL_KEYS = _unusual_keys() if CAN_INSPECT_CALLS else -1
PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)


def is_plain_call(keyset: Any, tensor: torch.Tensor) -> bool:
    """False for dispatch modes, wrapper subclasses, and fake, sparse, nested, batched or negated tensors."""
    if not CAN_INSPECT_CALLS or keyset.raw_repr() & UNUSUAL_KEYS:
        return False
    return type(tensor) in PLAIN_CLASSES or not _keys_of(tensor).raw_repr() & UNUSUAL_KEYS


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Whether the tensor is nothing but strided memory."""
    return CAN_INSPECT_CALLS and type(tensor) in PLAIN_CLASSES and not _keys_of(tensor).raw_repr() & UNUSUAL_KEYS


_FakeTensor = _find("_subclasses.FakeTensor")


def is_fake(value: object) -> bool:
    return type(value) is _FakeTensor


def is_plain_thread() -> bool:
    """False under a dispatch mode, a tracer, a `torch.func` transform or forward AD."""
    return CAN_INSPECT_CALLS and not _thread_keys().raw_repr() & UNUSUAL_KEYS and _forward_ad._current_level < 0


_transforms_active = _find("_C._are_functorch_transforms_active", lambda: True)


def is_transformed() -> bool:
    """Whether `torch.func` or forward AD is at work, which a plain `autograd.Function` cannot follow."""
    return _transforms_active() or getattr(_forward_ad, "_current_level", 0) >= 0


_without_dispatch_modes = _find("_C._DisableTorchDispatch", contextlib.nullcontext)
_without_transforms = _find("_C._DisableFuncTorch", contextlib.nullcontext)


@contextlib.contextmanager
def _without_modes() -> Iterator[None]:
    with _without_dispatch_modes(), _without_transforms():
        yield


def modes_suspended() -> contextlib.AbstractContextManager:
    """Within this block a new tensor is real memory, whatever mode or transform is active."""
    return contextlib.nullcontext() if is_plain_thread() else _without_modes()


_disable_current_modes = _find("utils._python_dispatch._disable_current_modes", contextlib.nullcontext)


def dispatch_modes_removed() -> contextlib.AbstractContextManager:
    """Within this block the thread is as if no dispatch mode had been entered."""
    return contextlib.nullcontext() if is_plain_thread() else _disable_current_modes()


below_autograd = _find("_C._AutoDispatchBelowAutograd", torch.no_grad)

# Autograd

_FunctionBase = _find("_C._FunctionBase")


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for calls outside `torch.func`, without the Python that looks for transforms."""
    return function.apply if _FunctionBase is None else super(torch.autograd.Function, function).apply  # type: ignore[misc]


_graph_task = _find("_C._current_graph_task_id", lambda: -1)
backward_retains_graph: Callable[[], bool] = _find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
_storage_owners = _find("_C._storage_Use_Count")
has_storage: Callable[[torch.Tensor], bool] = _find("_C._has_storage", is_plain_tensor)
after_backward: Callable[[Callable[[], None]], None] = _find(
    "autograd.Variable._execution_engine.queue_callback", lambda callback: callback()
)


def _assert_on_host(condition: torch.Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


# A false tensor stops the GPU with the message, of under 255 bytes, and the host does not wait.
assert_on_device: Callable[[torch.Tensor, str], None] = _find("_assert_async", _assert_on_host)


def backward_passes() -> int:
    """In this process so far. Each has a number, so one more is run to see that."""
    seen = list[int]()
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        leaf.register_hook(lambda grad: seen.append(_graph_task()))
        leaf.backward()
    return seen[0]


def in_backward() -> bool:
    return _graph_task() != -1


# False during `autograd.grad` and `backward(inputs=...)`, which may ask for the gradient of any tensor.
is_plain_backward: Callable[[], bool] = _find("autograd._is_checkpoint_valid", lambda: False)
_run_backward = _find("autograd.graph._engine_run_backward")


def waits_for_backward(innermost: FrameType) -> bool:
    """For another thread's frame."""
    return innermost.f_code is getattr(_run_backward, "__code__", None)


saved_tensor_hooks: Callable[[], Hooks | None] = (
    functools.partial(_top_hooks, False) if CAN_INSPECT_CALLS else lambda: None
)


def checkpoint_frame() -> tuple[Any, bool]:
    """The record that PyTorch keeps of the innermost checkpoint, or None, and whether that is recomputing."""
    hooks = saved_tensor_hooks()
    if not hooks or type(pack := getattr(hooks[0], "__wrapped__", hooks[0])) is not FunctionType:
        return None, False
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    is_recomputing = "target_frame_ref" in cells
    cell = cells.get("target_frame_ref" if is_recomputing else "frame")
    frame = cell and (cell.cell_contents() if is_recomputing else cell.cell_contents)
    return frame if hasattr(frame, "recompute_fn") else None, is_recomputing


def ends_recomputation(error: Exception) -> bool:
    """A checkpoint raises this once it has all that backward needs. Copies of its module have the same name."""
    return type(error).__name__ == "_StopRecomputationError"


def thread_state() -> tuple:
    """What a signature holds of the thread. Hooks count by their code, since each checkpoint makes new closures."""
    hooks = saved_tensor_hooks()
    code = hooks and (getattr(hooks[1], "__code__", None) or type(getattr(hooks[1], "__self__", hooks[1])))
    return torch.is_grad_enabled(), is_plain_thread(), code


def call_in_backward_graph(tracer: Any, function: Callable[..., Any], arguments: tuple, results: Sequence) -> Sequence:
    """Add a call to the graph that compiled autograd is tracing. It has a result for each of `results`."""
    return tracer.proxy_call(function, arguments, results)


def autograd_refuses_writing(tensor: torch.Tensor) -> bool:
    """Whether an in-place op would raise. `mark_dirty` says so too, but only after the kernel has written."""
    if tensor.is_inference():
        return not torch.is_inference_mode_enabled()
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    if tensor._base is None:
        return tensor.is_leaf
    return tensor._base.is_leaf or not CAN_INSPECT_CALLS or _creation_meta(tensor) != _ORDINARY_VIEW


def write_state(tensor: torch.Tensor) -> tuple[bool, bool]:
    """What a signature holds of a tensor that may be changed in place."""
    return autograd_refuses_writing(tensor), tensor.is_inference()


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


def producer_saves(tensor: torch.Tensor) -> bool:
    """Whether the op that made the tensor holds it for backward, as softmax and ReLU do."""
    return hasattr(type(tensor.grad_fn), "_saved_result")


def storage_id(storage: torch.UntypedStorage) -> int:
    """The address of the C++ object, which is unique while that lives."""
    return storage._cdata


def has_one_tensor(storage: torch.UntypedStorage) -> bool:
    """Whether a single tensor keeps this storage alive. Its Python object is the second owner counted."""
    return _storage_owners is not None and _storage_owners(storage._cdata) <= 2


# Registration


_python_overrides: set[str] = _find("library._impls", set())


def override_name(op: str, key: str) -> str:
    return f"aten/{op}/{key}"


def any_overridden(names: Iterable[str]) -> bool:
    """Whether a Python library has claimed one of these places in the dispatcher."""
    return not _python_overrides.isdisjoint(names)


def disclaim(names: Iterable[str]) -> None:
    """Let another library register over these kernels."""
    _python_overrides.difference_update(names)


def emptied(library: torch.library.Library) -> torch.library.Library:
    """Unregister the library's kernels, and give an empty one. Each new `Library` leaks a little, so this reuses it."""
    try:
        library.m.reset()  # type: ignore[union-attr]
        library._op_impls.clear()
    except AttributeError:
        return type(library)(library.ns, library.kind)  # Dropping the last reference unregisters too.
    return library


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


def run_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def graphs_compiled() -> int:
    """By `torch.compile` so far. Asking does not import it."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return counters["stats"]["unique_graphs"] if "stats" in counters else 0


def is_any_captured(parameters: Iterable[torch.Tensor]) -> bool:
    """Whether `torch.compile` has taken one of them into a graph."""
    return any("_dynamo_static_input_type" in vars(each) for each in parameters)


def is_compiled(module: torch.nn.Module) -> bool:
    return bool(vars(module).get("_compiled_call_impl")) or "_orig_mod" in vars(module)[CHILDREN]


is_profiling: Callable[[], bool] = _find("_C._autograd._profiler_enabled", lambda: False)
USES_CXX11_ABI: bool = _find("_C._GLIBCXX_USE_CXX11_ABI", True)


def dispatch_mode(handle: Callable[..., object]) -> contextlib.AbstractContextManager:
    """Within this block, `handle(op, *arguments, **keywords)` runs in place of each aten op."""

    class Mode(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Skipping would import Dynamo, which takes seconds.

        def __torch_dispatch__(
            self, func: object, types: object, args: tuple = (), kwargs: dict | None = None
        ) -> object:
            return handle(func, *args, **(kwargs or {}))

    return Mode()


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def named_arguments(op: Any, arguments: Sequence[object], keywords: dict[str, object]) -> dict[str, Any]:
    """With the defaults, in the order of the op's schema."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, arguments, strict=False)) | keywords


def written_arguments(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


def activation_memory_budget() -> float:
    from torch._functorch import config

    return config.activation_memory_budget


def save_under_memory_budgets(nodes_in: Callable[[torch.fx.Graph], list]) -> bool:
    """Make the partitioner also save the forward ones of `nodes_in(joint_graph)`. False if that cannot be done."""
    from torch._functorch import partitioners

    choose = getattr(partitioners, "choose_saved_values_set", None)
    if choose is None or list(inspect.signature(choose).parameters) != ["joint_graph", "node_info", "memory_budget"]:
        return False

    @functools.wraps(choose)
    def choose_more(joint_graph: torch.fx.Graph, node_info: Any, memory_budget: float = 1) -> list:
        chosen = choose(joint_graph, node_info, memory_budget)
        added = filter(node_info.is_required_fw, nodes_in(joint_graph)) if memory_budget < 1 else ()
        return list(dict.fromkeys([*chosen, *added]))

    partitioners.choose_saved_values_set = choose_more
    return True


_function_mode_count = _find("_C._len_torch_function_stack", lambda: 1)
_function_modes = _find("overrides._get_current_function_mode_stack", lambda: [None])


def future_hooks(tensor: Any) -> dict:
    """The dict that `register_hook` will fill, which outlives the tensor. That has a `grad_fn`, and no hooks yet."""
    if not hasattr(tensor.grad_fn, "_register_hook_dict"):
        return {"unknown": None}
    hooks = tensor._backward_hooks = collections.OrderedDict()
    tensor.grad_fn._register_hook_dict(tensor)
    return hooks


def has_function_mode() -> bool:
    """Whether a `TorchFunctionMode` expects to see each call. The one that sets the default device does not count."""
    return _function_mode_count() > 0 and any(type(mode) is not DeviceContext for mode in _function_modes())


_PLAIN_ARGUMENTS = frozenset({*PLAIN_CLASSES, type(None), bool, int, float, str, list, torch.dtype, torch.device})


def skip_dispatcher(op: Any, kernel: Callable[..., object]) -> None:
    """Where the dispatcher would only hand a call from Python on to `kernel`, the op's only one, it goes there at once.

    Boxing twenty arguments twice takes longer than a launch. The op takes no list of tensors, and has no defaults.
    """
    dispatch = getattr(op, "_op", None)

    @hidden_from_dynamo
    def call(*arguments: object, **keywords: object) -> object:
        is_seen = torch.is_grad_enabled() or not is_plain_thread() or has_function_mode()
        if is_seen or keywords or not _PLAIN_ARGUMENTS.issuperset(map(type, arguments)):
            return dispatch(*arguments, **keywords)  # type: ignore[misc]
        return kernel(*arguments)

    op._op = call


def builtin(name: str) -> Any:
    """PyTorch's own function for a name such as `torch.relu`, `F.gelu` or `Tensor.add`, whatever stands there now."""
    family, _, function = name.partition(".")
    holder = {"torch": "_VariableFunctions", "F": "_nn", "Tensor": "TensorBase"}[family]
    return _find(f"_C.{holder}.{function}", object())


# Modules

_HOOK_KINDS = ("forward", "forward_pre", "backward", "backward_pre")
GLOBAL_HOOKS = [_find(f"nn.modules.module._global_{kind}_hooks", True) for kind in _HOOK_KINDS]
MODULE_CALL = _find("nn.Module._wrapped_call_impl")  # what `Module.__call__` is, unless a tracer has replaced it
PARAMETERS, CHILDREN = "_parameters", "_modules"  # keys of a module's `__dict__`


_CALL_IMPL = _find("nn.Module._call_impl.__code__")


def running_modules() -> list[torch.nn.Module]:
    """Those that this thread is within."""
    return [frame.f_locals["self"] for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is _CALL_IMPL]


def is_replica(module: torch.nn.Module) -> bool:
    return "_is_replica" in module.__dict__


_HOOKS = operator.itemgetter(*[f"_{kind}_hooks" for kind in _HOOK_KINDS])


def has_hooks(module: torch.nn.Module) -> bool:
    return any(_HOOKS(module.__dict__))


def process_group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


# TorchScript


def function_from_graph(name: str, graph: Any) -> Any:
    return torch._C._create_function_from_graph(name, graph)


def scripted_argument_names(node: Any) -> list[str]:
    is_op = node.kind().startswith("aten::") and node.schema().startswith("aten::")
    return [each.name for each in torch._C.parse_schema(node.schema()).arguments] if is_op else []


def scripted_owner(module: torch.nn.Module) -> object:
    """What its methods give as their `owner`."""
    return module._c


# Attention

_sdpa_priorities = _find("_C._get_sdp_priority_order", list)
_sdpa_choice = _find("_fused_sdp_choice")


def backend_settings(device_type: str) -> tuple:
    """All beside its arguments that decides how stock runs a call of SDPA."""
    cuda = torch.backends.cuda
    return (
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
        torch.get_deterministic_debug_mode(),
        torch.is_autocast_enabled(device_type),
        *_sdpa_priorities(),
    )


def sdpa_backend(**arguments: object) -> str | None:
    """The name, in `SDPBackend`, of the one that stock picks. None if there is none."""
    try:
        return _sdpa_choice and torch.nn.attention.SDPBackend(_sdpa_choice(**arguments)).name
    except RuntimeError:
        return None
