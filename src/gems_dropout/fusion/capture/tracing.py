"""Captures one call as a graph with fused calls in it, or says why no graph would be faithful."""

import contextlib
import dis
import functools
import os
import re
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from gems_dropout.fusion.capture.choosing import expected_droppings
from gems_dropout.fusion.capture.compiled_branches import BranchCompiler
from gems_dropout.fusion.capture.graphs import Call, CapturedGraph
from gems_dropout.fusion.capture.guards import own_guard
from gems_dropout.fusion.capture.inductor import Unsuited, compiled_program
from gems_dropout.fusion.capture.lookahead import compile_kernels_of
from gems_dropout.fusion.capture.outlines import Outliner
from gems_dropout.fusion.capture.peepholes import apply_peepholes
from gems_dropout.fusion.catalogue import patterns_for
from gems_dropout.fusion.matching import matcher
from gems_dropout.fusion.matching.effects import check_effects_are_known, effects_of, memory_of
from gems_dropout.fusion.matching.operations import is_opaque, operation_of
from gems_dropout.fusion.matching.subgraphs import Program, program_of, subgraph
from gems_dropout.fusion.matching.switches import undone
from gems_dropout.fusion.settings import Settings
from gems_dropout.runtime import progress
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private import dynamo_private, torch_private
from gems_dropout.runtime.replayers.callers import as_stock

MAX_INSTRUCTIONS = 50_000  # in one capture. A transformer's block has about 1,000, which take half a second.

_RATE = re.compile(r"(\.p|\['p'\]|drop\w*(?:'\])?)$")
_TAKES_A_RATE = re.compile(r"dropout|bernoulli_|scaled_dot_product_attention")
_HANDLERS = frozenset({"PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"})


def _traceable(function: Any) -> types.FunctionType:
    """Dynamo knows PyTorch's by identity and by file, and makes one node of it."""
    copy = types.FunctionType(function.__code__.replace(co_filename="<torch.nn.functional>"), function.__globals__)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return copy


def _check_value(value: Any) -> None:
    owner = value.__self__ if isinstance(value, types.MethodType | types.BuiltinMethodType) else value
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        # Dynamo would trace its backward once, and give it no second derivative.
        raise Declined(f"it calls {owner.__name__}, an autograd.Function")
    if isinstance(value, torch.Tensor) and not torch_private.is_plain_tensor(value):
        raise Declined(f"it has a tensor that is not plain, a {type(value).__name__}")
    if isinstance(value, torch.Generator):
        raise Declined("it has a generator of its own")
    if dynamo_private.is_compiled_function(value):
        raise Declined("it calls compiled code")
    if type(value) is type(functools.cache(print)) and not re.match(r"(torch|transformers|peft)\b", value.__module__):
        raise Declined(f"it calls {value.__name__}, whose cache Dynamo would pass over")


def _check_node(node: Node) -> None:
    check_effects_are_known(node)
    if node.op != "output" and is_opaque(node):
        name = getattr(node.target, "__name__", node.target)
        raise Declined(f"its graph has {name}, whose effects are not known")


class _Rules(dynamo_private.Rules):
    def __init__(self, module: torch.nn.Module, settings: Settings, hidden: type) -> None:
        self._module, self._settings, self._hidden = module, settings, hidden
        self.instructions, self.refusal = 0, list[str]()
        self.graph, self.text, self.outliner = Graph(), "", Outliner(module)
        self.is_by_inductor = False
        self.has_picked_backend = False  # of an SDPA that drops, once and for all

    @contextlib.contextmanager
    def _noting_refusal(self) -> Any:
        """Dynamo may catch it, or raise another error in its place."""
        try:
            yield
        except Declined as declined:
            self.refusal.append(declined.reason)
            raise

    def seen_as(self, value: object) -> object:
        with self._noting_refusal():
            _check_value(value)
        if type(value) is types.FunctionType and value.__globals__ is vars(F):
            return _traceable(value) if value.__code__.co_name == "multi_head_attention_forward" else value
        return None if type(value) is self._hidden else value

    def is_rate(self, name: str, value: Any) -> bool:
        return 0 < value < 1 and bool(_RATE.search(name))

    def takes_any_rate(self, target: object) -> bool:
        return bool(_TAKES_A_RATE.fullmatch(getattr(target, "__name__", None) or str(target)))

    def count_instruction(self) -> None:
        progress.tick()
        self.instructions += 1
        if self.instructions > MAX_INSTRUCTIONS:
            self.refusal.append(f"it runs more than {MAX_INSTRUCTIONS:,} instructions of Python")
            raise Declined(self.refusal[-1])

    def _by_inductor(self, module: GraphModule, inputs: list) -> Program | None:
        try:
            program = compiled_program(module, inputs, self._settings, outliner := Outliner(self._module))
        except Declined as declined:
            reason = f"it is not compiled, because {declined.reason}"
            if isinstance(declined, Unsuited) and not expected_droppings(self._module):
                with self._noting_refusal():  # All that drops is in its children, which may be compiled.
                    raise Declined(reason) from None
            self.outliner.note_shortfall(reason)
            return None
        self.outliner, self.is_by_inductor = outliner, True
        self.has_picked_backend = any(operation_of(each).name == "sdpa" for each in module.graph.nodes)
        return program

    def compiled(self, module: GraphModule, inputs: list) -> Callable[..., object]:
        with self._noting_refusal():
            for node in module.graph.nodes:
                _check_node(node)
            placeholders = module.graph.find_nodes(op="placeholder")
            state = {*map(id, self._module.parameters()), *map(id, self._module.buffers())}
            for node, input in zip(placeholders, inputs, strict=True):
                node.meta["is_state"] = id(input) in state
            calls = [each for each in module.graph.nodes if each.op.startswith("call")]
            calls = [each for each in calls if each.target is not dynamo_private.LOG_API_USAGE]
            self.graph = graph = subgraph(calls, placeholders, module.graph.output_node().args[0])
            self.outliner.note_droppings(graph.nodes)
            patterns = patterns_for(self._settings, BranchCompiler if self._settings.inductor else None)
            self.outliner.note_fused_calls(fused := matcher.fuse_graph(graph, patterns))
            apply_peepholes(graph, may_round=bool(fused))
        skips = any(match.branch for match in fused.values())  # Its branches are then compiled, each by itself.
        if self._settings.inductor and not skips and (program := self._by_inductor(module, inputs)):
            self.text = program.text
            return program.run
        run, self.text = program_of(graph)
        has_switches = any(effects_of(each).is_switch for each in graph.nodes)
        return undone(only_on_error=True)(run) if has_switches else run


def _handles_errors(codes: Iterable[types.CodeType]) -> bool:
    programs = {each for each in codes if not each.co_filename.startswith(torch.__path__[0] + os.sep)}
    return any(each.opname in _HANDLERS for code in programs for each in dis.get_instructions(code))


def _take_declines() -> dict:
    if declines := matcher.thread.declines:
        matcher.thread.declines = {}
    return declines


def trace(call: Call, settings: Settings, history: dict, hidden: type) -> CapturedGraph | Declined:
    """`history` is that of modules that are built alike. What is of the class `hidden` is traced as None."""
    rules = _Rules(call.arguments[0], settings, hidden)
    try:
        frame = as_stock(dynamo_private.capture, *call, rules, history)
    except Exception as error:
        rules.refusal.append(f"Dynamo cannot capture it whole: {dynamo_private.cause_of(error)}")
    if rules.refusal:
        return Declined(rules.refusal[0])
    if frame.draws_in_python:
        return Declined("it draws from Python's generator")
    nodes, inputs = rules.graph.nodes, rules.graph.find_nodes(op="placeholder")
    writes_inputs = any(each.writers for each in memory_of(inputs))
    if writes_inputs and (frame.has_side_effects or _handles_errors(frame.traced_code)):
        return Declined("it writes its inputs or buffers, so it could not run again to deal with an error")
    if not rules.is_by_inductor:
        compile_kernels_of(rules.graph)
    classes = {type(each) for each in call.arguments[0].modules()}
    return CapturedGraph(
        run=frame.call,
        dynamos_guards=frame.holds,
        own_guard=own_guard(classes, frame.traced_code, has_picked_backend=rules.has_picked_backend),
        dead_objects=frame.dead_objects,
        take_declines=_take_declines,
        draws_on=tuple({device for each in nodes for device in effects_of(each).draws_on}),
        has_side_effects=frame.has_side_effects,
        writes_inputs=writes_inputs,
        outlines=rules.outliner.outlines(),
        text=rules.text,
        stacks={each.name: each.stack_trace for each in nodes if each.stack_trace and each not in inputs},
        cost=rules.instructions,
    )
