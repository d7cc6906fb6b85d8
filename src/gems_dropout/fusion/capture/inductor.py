"""`inductor=True`: compiles a captured graph, if the compiled one can keep `fuse`'s promise."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from gems_dropout.compiled import options
from gems_dropout.compiled.layouts import note_eager_layouts, restore_layouts
from gems_dropout.compiled.origins import note_origins
from gems_dropout.compiled.saving import Writable, keeping_strides
from gems_dropout.fusion.capture.outlines import Outliner
from gems_dropout.fusion.capture.rates import pass_floats_as_tensors
from gems_dropout.fusion.matching.dry_runs import saved_by_stock
from gems_dropout.fusion.matching.effects import memory_of, note_effects
from gems_dropout.fusion.matching.matcher import fuse_graph
from gems_dropout.fusion.matching.operations import example, is_tensor
from gems_dropout.fusion.matching.subgraphs import Program, program_of, subgraph
from gems_dropout.fusion.matching.switches import SWITCHES, undone
from gems_dropout.fusion.patterns.compiled import patterns_ahead_of_inductor
from gems_dropout.fusion.settings import Settings
from gems_dropout.runtime import progress
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private import dynamo_private, inductor_private
from gems_dropout.runtime.replayers.native import loading
from gems_dropout.stock.table import OPS

_OPTIONS = {
    "shape_padding": False,  # Whether a matmul is padded goes by a timing, and changes its result's strides.
    "triton.cudagraphs": False,  # A later replay would overwrite a result.
    # Under autocast nearly half of a block's launches cast a weight or its gradient, and the host sets the pace.
    "combo_kernels": True,
    "combo_kernels_pointwise_only": True,  # Combining reductions fails on changing sizes.
}
SECOND_DERIVATIVE = (
    "gems_dropout: a block that was compiled by fuse(model, inductor=True) has no second derivative, which "
    "create_graph=True asks for. Leave out inductor=True, or --inductor"
)


def _refuse_second_derivative(grads: object) -> None:
    """PyTorch would raise only for some graphs, and leave the block's share out for the others."""
    if torch.is_grad_enabled():
        raise RuntimeError(SECOND_DERIVATIVE)


def _results_of(graph: Graph) -> tuple:
    return graph.output_node().args[0]  # type: ignore[return-value]


class Unsuited(Declined):
    """The graph stands in the way, and a part of it may not."""


def _check(graph: Graph) -> None:
    """A compiled graph is one node to autograd, so a hook on one result would miss what comes through another."""
    if len({each for each in _results_of(graph) if is_tensor(each) and example(each).requires_grad}) > 1:
        raise Unsuited("several of its results need gradients")
    if any(each.writers for each in memory_of(graph.find_nodes(op="placeholder"))):
        raise Unsuited("it writes its inputs or buffers")


class _Split(NamedTuple):
    compiled: Graph
    fetch: Graph  # gives its inputs
    sources: list[Node]  # of those


def _without_floats(graph: Graph) -> _Split:
    on_host, tensors = pass_floats_as_tensors(graph)
    placeholders = graph.find_nodes(op="placeholder")
    calls = [each for each in graph.nodes if each.op.startswith("call")]
    sources = [*[each for each in placeholders if each not in on_host], *tensors]
    compiled = subgraph([each for each in calls if each not in on_host], sources, _results_of(graph))
    fetch = subgraph([each for each in calls if each in on_host], placeholders, tuple(sources))
    return _Split(compiled, fetch, sources)


def _example_of_rate(node: Any) -> Tensor:
    return torch.zeros((), dtype=node.args[1], device="cpu")


def _by_inductor(module: GraphModule, inputs: list, writable: Writable) -> Callable[..., Any]:
    for node in module.graph.nodes:
        node.target = SWITCHES.get(node.target, node.target)
    restore_layouts(module)
    chosen = options.options_for(module, inputs, frozenset(OPS), _OPTIONS)
    last = "post_grad_custom_post_pass"
    chosen[last] = inductor_private.with_pass(last, chosen, writable.save_copies, repr(writable))
    with undone():
        return inductor_private.compile_both_passes(module, inputs, chosen)


def _compiled(captured: GraphModule, inputs: list, settings: Settings, outliner: Outliner) -> Program:
    note_origins(captured)
    note_eager_layouts(captured)
    graph = inductor_private.copy_of(captured.graph)
    given, saved = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True)), saved_by_stock(graph)
    writable_outputs = tuple(each not in saved for each in _results_of(graph))
    outliner.note_droppings(graph.nodes)
    outliner.note_fused_calls(fuse_graph(graph, patterns_ahead_of_inductor(lambda node: settings)))
    outliner.note_compiled()
    split = _without_floats(graph)
    module, fetch = GraphModule({}, split.compiled), program_of(split.fetch).run
    text = module.code
    examples = [given[each] if each in given else _example_of_rate(each) for each in split.sources]
    writable = Writable(tuple(each in given and each not in saved for each in split.sources), writable_outputs)
    compiled = _by_inductor(module, examples, writable)

    def run(*inputs: object) -> object:
        with keeping_strides():
            results = compiled(*fetch(*inputs))
        for node in inductor_private.compiled_nodes(results):
            node.register_prehook(_refuse_second_derivative)
        return results

    return Program(run, text)


def compiled_program(captured: GraphModule, inputs: list, settings: Settings, outliner: Outliner) -> Program:
    """For a graph that Dynamo is capturing. Otherwise it raises `Declined`."""
    if not options.is_available():
        raise Declined("this PyTorch lacks a hook into Inductor")
    loading.is_native()
    note_effects(captured.graph)
    _check(captured.graph)
    progress.say("compiling a block with Inductor, which takes some seconds unless it is cached")
    try:
        return _compiled(captured, inputs, settings, outliner)
    except Exception as error:
        raise Declined(f"Inductor failed: {dynamo_private.cause_of(error)}") from None
