"""The one thing that a fused module has and an unfused one lacks: a mark in its `__dict__`, which takes its calls."""

import collections
import dataclasses
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from gems_dropout.fusion.advice import Advice, Obstacle
from gems_dropout.fusion.capture import peft_lora
from gems_dropout.fusion.capture.cache import Alike, Cache, has_served_tensor
from gems_dropout.fusion.capture.graphs import Call, CapturedGraph
from gems_dropout.fusion.capture.guards import is_watched, obstacle_in_the_process
from gems_dropout.fusion.capture.journals import Journal
from gems_dropout.fusion.compiling import hook
from gems_dropout.fusion.entries import MARK, forward_of, give_entry, has_entry, owner_of_forward
from gems_dropout.fusion.pausing import pauses
from gems_dropout.fusion.records import Record
from gems_dropout.fusion.settings import Settings
from gems_dropout.fusion.tallies import Tally, count, tallies_for
from gems_dropout.runtime.checkpoints import checkpoints_note, in_checkpoint
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.private.torch_private import hidden_from_dynamo, run_while_tracing, saved_tensor_hooks
from gems_dropout.runtime.targets import target

Owner = tuple[str, str]  # the module and the name of the class that defines `forward`

_clock = itertools.count()
_last_compiled: dict[Owner, int] = {}  # when a compiler last traced a fused module's `forward`


@run_while_tracing
def _note_compiled(module_name: str, class_name: str, *guarded: bool) -> None:
    """Dynamo guards what it passes here, so that is all that `compiling/` may go by."""
    _last_compiled[module_name, class_name] = next(_clock)


class Mark:
    """It does not lead to its module, so a replica or a shallow copy can share it. Other copies get a new one."""

    def __init__(self, record: Record, owner: Owner, cache: Cache) -> None:
        self.record, self._owner, self._cache, self._made_at = record, owner, cache, next(_clock)
        self.graph: CapturedGraph | None = None  # that ran last
        self._function: Any = None
        self._alike = Alike()
        self._watched: tuple[Callable[[], Any], str] = (lambda: None), ""  # the module that last stood in the way
        self._tallies: dict[object, list[Tally]] = {}  # by the graph, and which of its calls declined
        cache.population[owner] += 1
        hook.install()

    def enter(self, arguments: tuple, keywords: dict) -> tuple[object] | None:
        """The result of the `forward` that calls this, or None if that is to run its own code."""
        if is_compiling():
            return _note_compiled(*self._owner, self.record.settings.even_at_zero, arguments[0].training)
        if pauses and not saved_tensor_hooks():  # The time spent here counts as stock's in a comparison.
            return None
        return self._enter(arguments, keywords)

    @hidden_from_dynamo
    def _enter(self, arguments: tuple, keywords: dict) -> tuple[object] | None:
        module, code = arguments[0], sys._getframe(2).f_code
        if self._function is None or self._function.__code__ is not code:
            if getattr(function := forward_of(type(module)), "__code__", None) is not code:
                return None  # It is a base class's.
            self._function = function
        if not module.__dict__["training"]:
            self.record.eval_calls += 1
            return None
        call = Call(self._function, arguments, keywords)
        if self._owner in peft_lora.OWNERS and self._as_in_forward(module, call, peft_lora.hides_its_base):
            call = peft_lora.after_its_base(call)
            return self._run(module, call) or (call.function(*call.arguments),)
        return self._run(module, call)

    def _as_in_forward(self, module: torch.nn.Module, call: Call, decide: Callable[[Call], Any]) -> Any:
        """`decide(call)`, or in a checkpoint's recomputation what that gave in its forward."""
        journal, is_recomputing = checkpoints_note(Journal) if saved_tensor_hooks() else (None, False)
        if is_recomputing:
            return journal and journal.recall(module)
        way = None if pauses else decide(call)
        if journal:
            journal.note(module, self, way)
        return way

    def _run(self, module: torch.nn.Module, call: Call) -> tuple[object] | None:
        graph = self._as_in_forward(module, call, self._graph_for)
        if type(graph) is not CapturedGraph:
            self._note_own_code(module, graph)
            return None
        graph.take_declines()
        if torch_private.is_plain_thread():
            result = graph.result_of(call)
        else:  # A mode has come since the checkpoint's forward.
            with torch_private.dispatch_modes_removed():
                result = graph.result_of(call)
        if result is None:
            self._note_own_code(module, "its graph raised an error")
        else:
            self._count(module, graph)
        return result

    def _graph_for(self, call: Call) -> CapturedGraph | str:
        """Or why there is none."""
        if reason := obstacle_in_the_process():
            return reason
        given, graph = {"function": call.function, "arguments": call.arguments, "keywords": call.keywords}, self.graph
        found = graph if graph and graph.holds(given) else self._alike.graph_for(given) or self._new_graph(call)
        if isinstance(found, str):
            return found
        if found.has_side_effects and in_checkpoint():  # A recomputation ends before they would be replayed.
            return "it changes Python objects within a checkpoint"
        return found.failure or found

    def _new_graph(self, call: Call) -> CapturedGraph | str:
        module, (watched, name) = call.arguments[0], self._watched
        if reason := self._alike.refusal_of(call, self):
            return reason
        if not has_served_tensor(call):
            return f"none of its tensors is on a {target.device_type} device"
        if watched() is None or not is_watched(watched()):
            children = ((name, each) for name, each in module.named_modules() if name and is_watched(each))
            name, child = next(children, ("", None))
            self._watched = (lambda: None) if child is None else weakref.ref(child), name
        if name and torch_private.is_compiled(self._watched[0]()):
            return f"its child {name} is compiled"
        if name:
            return Obstacle.of(f"its child {name} is hooked", Advice.UNHOOK)
        settings = self.record.settings
        self._alike = alike = self._cache.alike(module, settings)
        known = alike.refusal_of(call, self) or alike.graph_for(call._asdict())
        return known or self._cache.capture(call, alike, self, owner=self._owner, settings=settings)

    def _note_own_code(self, module: torch.nn.Module, reason: str | None) -> None:
        """There is no reason during a pause, which is not counted."""
        if not reason:
            return
        record = self.record
        if reason != record.reason:
            for each in filter(None, map(mark_of, module.modules())):
                each.record.parents_reason = each.record.parents_reason if each is self else reason
        record.reason = reason
        record.unfused_calls += 1

    def _count(self, module: torch.nn.Module, graph: CapturedGraph) -> None:
        self.graph, declines = graph, graph.take_declines()
        way = (graph, *[(call, declined.reason) for call, declined in declines.items()]) if declines else graph
        if (tallies := self._tallies.get(way)) is None:
            tallies = self._tallies[way] = tallies_for(module, graph.outlines, declines, self.record.settings)
        count(tallies)

    @property
    def was_compiled(self) -> bool:
        """Since it was made, for its module or another fused one of that class."""
        return _last_compiled.get(self._owner, -1) > self._made_at

    def twin(self, module: torch.nn.Module, token: str) -> object:
        """A class that format 3 stored by value has an older entry in its code, which calls this."""
        if is_compiling() or has_entry(function := forward_of(type(module))):
            return None
        give_entry(function)
        return function if sys._getframe(1).f_code.co_name == function.__code__.co_name else None

    def __reduce__(self) -> tuple:
        if self.record.is_automatic:  # The program never asked for this package, so its pickle must not need it.
            return collections.OrderedDict, ()
        return restore_mark, (*self._owner, self.record.name, dataclasses.asdict(self.record.settings))


def owner_of(kind: type) -> Owner:
    owner = owner_of_forward(kind)
    return owner.__module__, owner.__qualname__


def mark_of(module: torch.nn.Module) -> Mark | None:
    return vars(module).get(MARK) or None


_cache_of_restored: Callable[[], Cache | None] = lambda: None  # noqa: E731


def restore_mark(module_name: str, class_name: str, name: str, settings: dict[str, bool]) -> Mark:
    """Pickles name this function, so its name, its module and its arguments stay. It imports nothing that they name."""
    global _cache_of_restored
    found: object = sys.modules.get(module_name)
    for part in class_name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, torch.nn.Module):
        give_entry(forward_of(found))
    if not ((cache := _cache_of_restored()) and cache.is_unused):  # One model's marks come before any of them runs.
        _cache_of_restored = weakref.ref(cache := Cache())
    return Mark(Record(name, Settings(**settings)), (module_name, class_name), cache)


torch.serialization.add_safe_globals([restore_mark])
