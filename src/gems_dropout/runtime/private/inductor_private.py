"""Every use of a private name of Inductor and Dynamo. Importing this imports neither, which takes seconds."""

import copy
import functools
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from unittest import mock

import torch
from torch.fx import Node

from gems_dropout.runtime.private.torch_private import base_of, is_fake, is_plain_tensor

Options = Mapping[str, Any]  # of Inductor

_NAMES = {
    "compile": "torch._inductor.compile_fx:compile_fx",
    "float pass": "torch._functorch._aot_autograd.graph_compile:_apply_tensorify_python_scalars",
    "donated buffers": "torch._functorch._aot_autograd.graph_compile:collect_bw_donated_buffer_idxs",
    "autograd config": "torch._functorch.config",
    "backend": "torch:_TorchCompileInductorWrapper",
    "config": "torch._inductor.config",
    "pass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "order": "torch._inductor.fx_passes.control_dependencies:preserve_node_ordering",
    "ordered set": "torch.utils._ordered_set:OrderedSet",
    "saving draw": "torch._prims.rng_prims:run_and_save_rng_state",
    "unchecked index": "torch:ops.aten._unsafe_index.Tensor",
    "fake mode": "torch._guards:detect_fake_mode",
    "install guard": "torch._dynamo.guards:install_guard",
    "guard manager": "torch._dynamo.guards:GuardBuilder.get_guard_manager",
}
_CACHEABLE = "unsafe_marked_cacheable_functions"
_PASSES = ("joint_custom_pre_pass", "post_grad_custom_post_pass")
_SETTINGS = ("fallback_random", "reorder_for_locality", "shape_padding", _CACHEABLE, *_PASSES)
_AUTOGRAD_SETTINGS = {
    "force_non_lazy_backward_lowering": True,
    "donated_buffer": True,
    "backward_pass_autocast": "off",
}
# These describe one node's value, and are not handed on.
_OWN_NOTES = ("val", "tensor_meta", "eager_input_vals", "unbacked_bindings", "example_value")


@functools.cache
def _get(name: str) -> Any:
    return pkgutil.resolve_name(_NAMES[name])


def missing_names() -> list[str]:
    missing = []
    settings = [f"{_NAMES['config']}:{name}" for name in _SETTINGS]
    settings += [f"{_NAMES['autograd config']}:{name}" for name in _AUTOGRAD_SETTINGS]
    for path in [*_NAMES.values(), *settings]:
        try:
            pkgutil.resolve_name(path)
        except (AttributeError, ImportError):
            missing.append(path.replace(":", "."))
    return missing


def around_each_compile(
    wrapper: Callable[[torch.fx.GraphModule, list, Options, Callable[[Options], Any]], Any],
) -> None:
    """`torch.compile` will call `wrapper(graph, example inputs, its options, inductor)`. Export does not.

    `inductor(options)` compiles that graph as it is by then.
    """
    original = _get("backend").__call__

    @functools.wraps(original)
    def compile_wrapped(backend: Any, graph: torch.fx.GraphModule, inputs: list, **keywords: object) -> Any:
        def inductor(options: Options) -> Any:
            adjusted = copy.copy(backend)
            adjusted.config = options
            return original(adjusted, graph, inputs, **keywords)

        return wrapper(graph, inputs, backend.config, inductor)

    _get("backend").__call__ = compile_wrapped


def compile_both_passes(graph: torch.fx.GraphModule, inputs: list, options: Options) -> Callable[..., Any]:
    """For a graph that Dynamo is capturing. Its backward is compiled now, and suits any later call of `backward`."""
    with (
        _get("autograd config").patch(_AUTOGRAD_SETTINGS),
        # It would have Dynamo start again, and pin each float that the graph does not take as it expects.
        mock.patch(_NAMES["float pass"].replace(":", "."), lambda module: None),
        # With any, `retain_graph=True` raises. So it does if they are switched off for this block alone.
        mock.patch(_NAMES["donated buffers"].replace(":", "."), lambda *graphs: []),
    ):
        return _get("compile")(graph, inputs, config_patches=options)


def compiled_nodes(results: Iterable[object]) -> list[Any]:
    """Those in autograd's graph, for what a compiled graph has returned."""
    nodes = [base_of(each).grad_fn for each in results if isinstance(each, torch.Tensor)]
    return [each for each in nodes if type(each).__name__ == "CompiledFunctionBackward"]


def is_forward(graph: torch.fx.Graph) -> bool:
    """Of a partitioned graph. Its outputs are then the program's, followed by what it saves."""
    return all(each.name.startswith("primals_") for each in graph.find_nodes(op="placeholder"))


def with_cacheable(options: Options, functions: Mapping[str, str]) -> Options:
    """The option that lets graphs be cached that call these functions, or those that the user has named."""
    return {_CACHEABLE: {**options.get(_CACHEABLE, getattr(_get("config"), _CACHEABLE)), **functions}}


def with_pass(setting: str, options: Options, ours: Callable[[torch.fx.Graph], None], key: str) -> Any:
    """The user's passes for that setting, and then ours. `key` becomes a part of the key of Inductor's caches."""
    theirs = options.get(setting, getattr(_get("config"), setting))
    # A release that knows lists of passes may give them further arguments, so there it calls them itself.
    takes_lists = hasattr(pkgutil.resolve_name(_get("pass").__module__), "get_custom_graph_passes")
    earlier = [] if theirs is None else list(theirs) if isinstance(theirs, list | tuple) else [theirs]
    inner = [] if takes_lists else earlier

    class Pass(_get("pass")):  # type: ignore[misc]
        def __call__(self, graph: torch.fx.Graph) -> None:
            for each in (*inner, ours):
                each(graph)

        def uuid(self) -> object:
            keys = [each.uuid() if isinstance(each, _get("pass")) else None for each in inner]
            return (key, *keys) if all(keys) else None  # None switches the caches off.

    return [*earlier, Pass()] if takes_lists else Pass()


def draw_and_save_state() -> Any:
    """The op that a checkpoint wraps a random op in."""
    return _get("saving draw")


def unchecked_index() -> Any:
    return _get("unchecked index")


def run_after(graph: torch.fx.Graph, earlier: dict[Node, Node]) -> None:
    _get("order")(graph, {node: _get("ordered set")([other]) for node, other in earlier.items()})


def add_node(before: Node, op: Any, arguments: tuple, keywords: dict[str, Any]) -> Node:
    """A call with its fake result, and with the other notes of the node that it precedes."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, arguments, keywords)
    values, named = torch.fx.map_arg((arguments, keywords), lambda each: each.meta["val"])
    with _get("fake mode")([each.meta["val"] for each in before.all_input_nodes]):
        node.meta["val"] = op(*values, **named)
    node.meta.update({name: note for name, note in before.meta.items() if name not in _OWN_NOTES})
    return node


def traced_value(node: Node) -> object:
    """For a node of Dynamo's graph."""
    return node.meta.get("example_value")


def _is_plain(value: Any) -> bool:
    if not is_fake(value) or value.layout != torch.strided or value.is_nested:
        return False
    return not any(map(depends_on_data, (*value.shape, *value.stride(), value.storage_offset())))


def is_plain_value(value: object) -> bool:
    """For a leaf of a traced value: a plain tensor, a number that does not depend on data, or a constant."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return not depends_on_data(value)
    return not isinstance(value, torch.Tensor) or _is_plain(value) or is_plain_tensor(value)


def copy_of(graph: torch.fx.Graph) -> torch.fx.Graph:
    """Of Dynamo's, which it may stand for."""
    new, copies = torch.fx.Graph(), dict[Node, Node]()
    for node in graph.nodes:
        copies[node] = new.node_copy(node, copies.__getitem__)
        vars(copies[node]).update({name: each for name, each in vars(node).items() if name == "_dynamo_source"})
    return new


def plain_results(node: Node) -> list[torch.Tensor]:
    """The node's fake tensors, if all its results are plain ones whose sizes do not depend on data."""
    value = traced_value(node)
    results = list(value) if isinstance(value, tuple | list) else [value]
    return results if all(map(_is_plain, results)) else []  # type: ignore[return-value]


def guard_input(placeholder: Node, holds: Callable[[torch.Tensor], bool], words: str) -> None:
    """Make Dynamo compile anew when this does not hold for the input."""

    def add_guard(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(
            lambda value: isinstance(value, torch.Tensor) and holds(value), [f"{guard.name} {words}"], guard.user_stack
        )

    if source := getattr(placeholder, "_dynamo_source", None):
        _get("install guard")(source.make_guard(add_guard))


def depends_on_data(size: Any) -> bool:
    return type(size) is not int and size.node.hint is None


def typical_size(size: Any) -> int:
    """What a symbolic size was when it was traced, without fixing it to that. One that depends on data is large."""
    return size if type(size) is int else 2**31 if depends_on_data(size) else size.node.hint
