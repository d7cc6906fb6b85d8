"""The graphs of one fused model, and the bounds on capturing more. They count work and not time, so runs repeat."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable

import torch

from gems_dropout.fusion.advice import Advice, Obstacle
from gems_dropout.fusion.capture.graphs import Call, CapturedGraph
from gems_dropout.fusion.capture.turns import capturing
from gems_dropout.fusion.settings import Settings
from gems_dropout.runtime.targets import target

MAX_GRAPHS_FOR_A_MODULE = 8
MAX_REFUSALS = 3  # of modules that are built alike
# Layers that differ in a number, as in their place in a KV cache, get a graph each while that costs little in all.
MAX_ODD_LAYERS, MAX_INSTRUCTIONS_FOR_ALL_LAYERS = 2, 20_000
MAX_INSTRUCTIONS_FOR_A_MODEL, INSTRUCTIONS_FOR_A_REFUSAL = 100_000, 1_000

_FOR_A_KV_CACHE = Obstacle.of("each layer would need a graph of its own for the KV cache", Advice.NO_CACHE)


@dataclasses.dataclass
class Alike:
    """What is known of the modules that are built alike."""

    graphs: tuple[CapturedGraph, ...] = ()  # the newest first
    history: dict | None = None
    captures: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)  # by the mark's id
    refusals: dict[Hashable, str] = dataclasses.field(default_factory=dict)
    why_closed: str | None = None

    def graph_for(self, given: dict) -> CapturedGraph | None:
        return next((each for each in self.graphs if each.holds(given)), None)

    def refusal_of(self, call: Call, mark: object) -> str | None:
        return self.why_closed or (self.refusals.get(_circumstances(call, mark)) if self.refusals else None)


def _circumstances(call: Call, mark: object) -> tuple:
    """A refusal comes without guards, so it is tried again where these differ."""
    values = (*call.arguments[1:], *call.keywords.values())
    kinds = [each.shape if type(each) is torch.Tensor and not each.is_nested else type(each) for each in values]
    return id(mark), tuple(kinds), torch.is_grad_enabled(), torch.is_autocast_enabled(target.device_type)


def _has_kv_cache(call: Call) -> bool:
    """One of transformers'."""
    kinds = [kind for each in (*call.arguments, *call.keywords.values()) for kind in type(each).__mro__]
    return any((kind.__module__, kind.__name__) == ("transformers.cache_utils", "Cache") for kind in kinds)


def has_served_tensor(call: Call) -> bool:
    values = itertools.chain(call.arguments, call.keywords.values(), call.arguments[0].parameters())
    return any(isinstance(each, torch.Tensor) and target.serves(each) for each in values)


class Cache:
    def __init__(self) -> None:
        self.population = collections.Counter[tuple[str, str]]()  # of marks, by the class that defines `forward`
        self._alike: dict[Hashable, Alike] = {}
        self._instructions = 0

    @property
    def is_unused(self) -> bool:
        return not self._alike

    def alike(self, module: torch.nn.Module, settings: Settings) -> Alike:
        """The parameters' shapes tell a model's stages apart, so that only sizes that change become symbolic."""
        classes = [type(each).__qualname__ for each in module.modules()]
        shapes = [each.shape for each in module.parameters() if not torch.nn.parameter.is_lazy(each)]
        return self._alike.setdefault((settings, *classes, *shapes), Alike())

    def _why_not(self, call: Call, alike: Alike, mark: int, owner: tuple[str, str]) -> str | None:
        if self._instructions > MAX_INSTRUCTIONS_FOR_A_MODEL:
            return "the model has reached its bound on capturing"
        if alike.captures[mark] >= MAX_GRAPHS_FOR_A_MODULE:
            return f"what it reads keeps changing, and it has had {MAX_GRAPHS_FOR_A_MODULE} graphs"
        is_one_more = mark not in alike.captures and len(alike.captures) >= MAX_ODD_LAYERS
        if is_one_more and self.population[owner] * alike.graphs[0].cost > MAX_INSTRUCTIONS_FOR_ALL_LAYERS:
            return _FOR_A_KV_CACHE if _has_kv_cache(call) else "each layer would need a graph of its own"
        return None

    def capture(
        self, call: Call, alike: Alike, mark: object, *, owner: tuple[str, str], settings: Settings
    ) -> CapturedGraph | str:
        from gems_dropout.fusion.capture import tracing  # It imports Dynamo.

        with capturing():
            if found := alike.graph_for(call._asdict()):  # by another thread
                return found
            if reason := self._why_not(call, alike, id(mark), owner):
                alike.why_closed = reason
                return reason
            alike.history = alike.history or tracing.dynamo_private.new_history()
            graph = tracing.trace(call, settings, alike.history, hidden=type(mark))
            if isinstance(graph, CapturedGraph):
                alike.graphs = (graph, *alike.graphs)
                alike.captures[id(mark)] += 1
                self._instructions += graph.cost
                return graph
            alike.refusals[_circumstances(call, mark)] = graph.reason
            alike.why_closed = graph.reason if len(alike.refusals) >= MAX_REFUSALS else None
            self._instructions += INSTRUCTIONS_FOR_A_REFUSAL
            return graph.reason
