"""Shows from its graph that a branch treats each sample alone, and makes the graph that takes any number of them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from gems_dropout.fusion.matching.dry_runs import AtenOp, Step, dry_run, tensors_in
from gems_dropout.fusion.matching.operations import spelling
from gems_dropout.fusion.matching.subgraphs import Program, program_of
from gems_dropout.fusion.skipping.sample_axes import Axis, Call, Operand, axes_of_results, axis_of_constant
from gems_dropout.fusion.skipping.subsets import LEAST_SIZE, Subset
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private.dynamo_private import hint

_RESHAPES = {"view": "view", "reshape": "reshape", "unflatten": "reshape", "expand": "expand", "broadcast_to": "expand"}
_OTHER_COUNTS = (11, 13)  # which few other sizes are multiples of
_GOES_BY_SIZE = "its branch goes by the number of samples"

# Takes a branch and the places of its inputs that have samples, and gives what runs in its place.
Compiler = Callable[[Program, Sequence[int]], Callable[..., Any]]


class _Layout(NamedTuple):
    """Of a tensor, for any number of samples."""

    axis: Axis | None
    shape: tuple[int, ...]  # for one sample


class _Follower:
    def __init__(self, batched: Sequence[Tensor]) -> None:
        self._count, self._axes = len(batched[0]), dict[int, Axis | None]({id(each): Axis(0) for each in batched})

    def _follow(self, op: AtenOp, *, may_expand: bool) -> None:
        given = [(name, each) for name, value in op.arguments.items() for each in tensors_in(value)]
        operands = [Operand(name, each.shape, self._axes.get(id(each))) for name, each in given]
        call, shapes = Call(op.name, op.arguments, operands, self._count), [each.shape for each in op.results]
        if any(each.axis for each in operands) and not op.name.startswith("new_"):
            axes: list = axes_of_results(call, shapes, is_pointwise=torch.Tag.pointwise in op.overload.tags)
        else:
            axes = [axis_of_constant(call, shape) if may_expand else None for shape in shapes]
        if any(self._axes.get(id(each)) is None for each in op.written) and any(axes):
            raise Declined("its branch writes samples into a tensor that had none")
        self._axes.update(zip(map(id, op.results), axes, strict=False))

    def layouts(self, step: Step) -> list[_Layout]:
        """Of its results."""
        has_samples, results = any(self._axes.get(id(each)) for each in step.operands), tensors_in(step.result)
        for op in step.ops:
            self._follow(op, may_expand=has_samples or spelling(step.node) in _RESHAPES)
        if step.result is not None and not results and has_samples:
            raise Declined(_GOES_BY_SIZE)
        return [*map(self._layout, results)]

    def _layout(self, tensor: Tensor) -> _Layout:
        axis = self._axes.get(id(tensor))
        shape = [size // self._count if axis and dim == axis.dim else size for dim, size in enumerate(tensor.shape)]
        return _Layout(axis, tuple(shape))


def _layouts(steps: Sequence[Step], batched: Sequence[int]) -> dict[Node, list[_Layout]]:
    follower = _Follower([steps[at].result for at in batched])
    return {step.node: follower.layouts(step) for step in steps}


def _for_any_count(graph: Graph, layouts: dict[Node, list[_Layout]]) -> tuple[Graph, dict[Node, Node]]:
    """A copy, whose last input is the number of samples, and each node's copy. Only reshapes go by that number."""
    resized, copies = Graph(), dict[Node, Node]()
    for node in graph.find_nodes(op="placeholder"):
        copies[node] = resized.node_copy(node)
    count = resized.placeholder("samples")
    for node in [each for each in graph.nodes if each.op != "placeholder"]:
        axis, shape = layouts[node][0] if layouts.get(node) else (None, ())
        method = _RESHAPES.get(spelling(node))
        if axis and method and not any(isinstance(each, torch.dtype) for each in node.args):
            sizes: list = [*shape]
            sizes[axis.dim] = resized.call_function(operator.mul, (count, shape[axis.dim]))
            copies[node] = resized.call_method(method, (copies[node.all_input_nodes[0]], sizes))
        else:
            copies[node] = resized.node_copy(node, copies.__getitem__)
    return resized, copies


def _taking_a_subset(graph: Graph, batched: Sequence[int], residual_at: int | None) -> None:
    """Its last two inputs become a `Subset` and the residual, which it gives back too. Each part is freed in time."""
    *inputs, count = graph.find_nodes(op="placeholder")
    with graph.inserting_before(count.next):
        subset, residual = graph.placeholder("subset"), graph.placeholder("residual")
        for at in batched:
            users = [*inputs[at].users]
            if at == residual_at:  # One kernel will then add its two gradients.
                both = graph.call_method("split", (subset, residual))
                residual, part = (graph.call_function(operator.getitem, (both, which)) for which in (0, 1))
            else:
                part = graph.call_method("of_tensor", (subset, inputs[at]))
            inputs[at].replace_all_uses_with(part, users.__contains__)
    output = graph.output_node()
    output.args = ((output.args[0], residual),)


def _calling_compiled(graph: Graph, batched: Sequence[int], compiler: Compiler) -> Graph:
    """One with the same inputs. The compiled branch takes the number of samples from a tensor."""
    outer, (*inputs, count) = Graph(), graph.find_nodes(op="placeholder")
    given = [*map(outer.node_copy, (*inputs, count))]
    with graph.inserting_after(count):
        count.replace_all_uses_with(graph.call_method("size", (inputs[batched[0]], 0)))
    graph.erase_node(count)
    compiled = compiler(program_of(graph), batched)

    def compiled_branch(*parts: object) -> object:
        return compiled(*parts)

    outer.output(outer.call_function(compiled_branch, tuple(given[:-1])))
    return outer


class Branch:
    def __init__(self, graph: Graph, may_have_samples: Sequence[bool], compiler: Compiler | None) -> None:
        self._graph, self._may_have_samples, self.compiler = graph, may_have_samples, compiler
        for node in graph.nodes:
            node.meta = {}  # Dynamo's fake tensors

    def _proved(self, inputs: Sequence[Any], residual: Tensor) -> tuple[Graph, list[int]]:
        count = hint(residual.shape[0])
        if residual.dim() < 2 or count < LEAST_SIZE or 0 in map(hint, residual.shape):
            raise Declined(f"it has fewer than {LEAST_SIZE} samples")
        has_rows = [
            is_able and each.dim() and hint(each.shape[0]) == count and each.device == residual.device
            for is_able, each in zip(self._may_have_samples, inputs, strict=True)
        ]
        if not (batched := [at for at, it in enumerate(has_rows) if it]):
            raise Declined("no input of its branch has the samples along its first dimension")
        layouts = _layouts(dry_run(self._graph, inputs), batched)
        (result,) = self._graph.output_node().all_input_nodes
        if layouts[result][0].axis != Axis(0):
            raise Declined("its branch's result does not have the samples along its first dimension")
        resized, copies = _for_any_count(self._graph, layouts)
        # A number of samples that is written anywhere else shows at another.
        other_count, places = _OTHER_COUNTS[count == _OTHER_COUNTS[0]], resized.find_nodes(op="placeholder")

        def resize(node: Node, fake: Any) -> Any:
            if places.index(node) not in batched:
                return fake
            return Subset(*[fake.new_zeros(other_count, dtype=torch.int32)] * 3).of_tensor(fake)

        try:
            others = _layouts(dry_run(resized, [*inputs, other_count], change=resize), batched)
        except Exception:
            raise Declined(_GOES_BY_SIZE) from None
        if any(others[copies[node]] != each for node, each in layouts.items()):
            raise Declined(_GOES_BY_SIZE)
        return resized, batched

    def check(self, inputs: Sequence[Any], residual: Tensor) -> None:
        """For the sizes that these have now."""
        self._proved(inputs, residual)

    def on_subsets(self, inputs: Sequence[Any], residual: Tensor) -> Callable[..., tuple[Tensor, Tensor]]:
        """A function of inputs of these sizes, a subset's size, the subset and the residual."""
        graph, batched = self._proved(inputs, residual)
        graph = _calling_compiled(graph, batched, self.compiler) if self.compiler else graph
        _taking_a_subset(graph, batched, next((at for at in batched if inputs[at] is residual), None))
        return program_of(graph).run
