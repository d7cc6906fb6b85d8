"""Fuses each model of a program that never calls `fuse`, when the program next calls a module."""

import functools
import itertools
import sys
import traceback
import warnings
import weakref
from collections.abc import Container, Sequence

import torch
from torch.nn.modules import module as registry

from gems_dropout.fusion import excluding
from gems_dropout.fusion.capture.turns import is_capturing
from gems_dropout.fusion.entries import MARK
from gems_dropout.fusion.installing import asked_settings, fuse_modules, is_ruled_out
from gems_dropout.fusion.records import Record, records
from gems_dropout.fusion.reporting.sites import Site, merged, record_for, site_of
from gems_dropout.fusion.settings import DEFAULTS, Settings
from gems_dropout.runtime.private.torch_private import CHILDREN


def _only_holds(module: torch.nn.Module) -> bool:
    return type(module).forward is torch.nn.Module.forward


def _is_compilers_turn() -> bool:
    """A compiler makes modules of its own."""
    return torch.compiler.is_compiling() or is_capturing()


def _is_a_compilers(module: torch.nn.Module) -> bool:
    """A compiler's graph takes the parameters as its inputs."""
    return isinstance(module, torch.fx.GraphModule) and not [*module.parameters()]


def _is_in_a_forward() -> bool:
    return any(frame.f_code.co_name == "forward" for frame, _ in traceback.walk_stack(sys._getframe()))


class AutomaticFusion:
    """It notes the modules that get a child or a parameter, or are unpickled.

    Only while some are waiting does it stand in for `Module.__call__`. A global hook would come too late for the
    module that is being called.
    """

    def __init__(self, settings: Settings = DEFAULTS, exclude: Sequence[str] = ()) -> None:
        self._settings, self._exclude = settings, exclude
        self.unmatched: dict[str, str | None] = dict.fromkeys(exclude)  # with the nearest name that has been seen
        self._living: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._waiting: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._names: dict[int, str] = {}  # of the living modules that have been looked at, by id
        self._ended: dict[str, list[Site]] = {}  # by name
        self._stand_in: object = None
        self._watch()

    def _watch(self) -> None:
        load, dump = torch.nn.Module.__setstate__, torch.nn.Module.__getstate__

        @functools.wraps(dump)
        def get_state(module: torch.nn.Module) -> object:
            """A pickle has no trace of what the program never asked for."""
            return {name: each for name, each in dump(module).items() if name != MARK or asked_settings(module)}

        @functools.wraps(load)
        def set_state(module: torch.nn.Module, state: object) -> None:
            load(module, state)
            self._note(module)

        def note_owner(module: torch.nn.Module, name: str, parameter: object) -> None:
            if not _is_compilers_turn() and id(module) not in self._names and not _only_holds(module):
                self._note(module)

        def note_parent(module: torch.nn.Module, name: str, child: object) -> None:
            if not _is_compilers_turn() and not self._only_regroups(module, name, child):
                self._note(module)

        torch.nn.Module.__setstate__ = set_state  # type: ignore[method-assign, assignment]
        torch.nn.Module.__getstate__ = get_state  # type: ignore[method-assign, assignment]
        registry.register_module_module_registration_hook(note_parent)
        registry.register_module_parameter_registration_hook(note_owner)
        self._await_call()

    def _only_regroups(self, module: torch.nn.Module, name: str, child: object) -> bool:
        """As a slice of a container does, which many models take in each forward."""
        if id(child) not in self._names:
            return False
        if id(module) in self._names:
            return vars(module)[CHILDREN].get(name) is child
        return _only_holds(module) or _is_in_a_forward()

    def _note(self, module: torch.nn.Module) -> None:
        if not _is_compilers_turn():
            self._waiting[id(module)] = module
            self._await_call()

    def _await_call(self) -> None:
        call = torch.nn.Module.__call__
        if call is self._stand_in:
            return

        def stand_in(module: torch.nn.Module, /, *arguments: object, **keywords: object) -> object:
            if not _is_compilers_turn() and torch.nn.Module.__call__ is stand_in:
                torch.nn.Module.__call__ = call  # type: ignore[method-assign]
                self._fuse_waiting(module)
            return call(module, *arguments, **keywords)

        torch.nn.Module.__call__ = self._stand_in = stand_in  # type: ignore[method-assign]

    def _fuse_waiting(self, called: torch.nn.Module) -> None:
        waiting, self._waiting = dict(self._waiting), weakref.WeakValueDictionary()
        if id(called) not in self._names:
            waiting[id(called)] = called
        inner = {id(child) for module in waiting.values() for child in module.children()}
        for model in [module for key, module in waiting.items() if key not in inner and not _is_a_compilers(module)]:
            try:
                self._fuse(model, changed=waiting)
            except Exception as error:
                warnings.warn(f"gems_dropout: a {type(model).__name__} is not fused: {error!r}", RuntimeWarning, 1)

    def _excluded(self, named: dict[str, torch.nn.Module], prefix: str) -> set[torch.nn.Module]:
        """`prefix` is the model's own name, which may lie within that of a model that was fused earlier."""
        outermost, *inner = prefix.split(".")
        ancestors = {".".join(inner[:count]): named[prefix] for count in range(len(inner))}
        within = ancestors | {name.partition(".")[2]: each for name, each in named.items()}
        excluded: set[torch.nn.Module] = set()
        for pattern in self._exclude:
            if modules := excluding.excluded_by(pattern, within, outermost):
                self.unmatched.pop(pattern, None)
                excluded |= modules
            elif pattern in self.unmatched:
                self.unmatched[pattern] = self.unmatched[pattern] or excluding.nearest(pattern, within)
        return excluded

    def _fuse(self, model: torch.nn.Module, changed: Container[int]) -> None:
        prefix = self._names.get(id(model), type(model).__name__)
        named = dict(model.named_modules(prefix=prefix))
        excluded = self._excluded(named, prefix)
        by_settings: dict[Settings | None, dict[str, torch.nn.Module]] = {}
        for name, module in named.items():
            if (id(module) in changed or id(module) not in self._names) and not is_ruled_out(module):
                by_settings.setdefault(asked_settings(module), {})[name] = module
        for settings, due in by_settings.items():
            fuse_modules(due, settings or self._settings, excluded, is_automatic=settings is None)
        for name, module in named.items():
            if (key := id(module)) not in self._names:
                self._names[key], self._living[key] = name, module
                weakref.finalize(module, self._end, key, records.get(key)).atexit = False

    def _end(self, key: int, record: Record | None) -> None:
        name = self._names.pop(key)
        if site := site_of(name, records.get(key, record)):
            self._ended[name] = merged([*self._ended.get(name, ()), site])

    def sites(self) -> list[Site]:
        modules = [(self._names[key], each) for key, each in list(self._living.items()) if key in records]
        living = [site_of(name, record_for(each)) for name, each in modules]
        return merged([*itertools.chain(*self._ended.values()), *filter(None, living)])

    def reset_counts(self) -> None:
        self._ended = {}
        for record in list(records.values()):
            record.fused_calls = record.unfused_calls = record.eval_calls = 0
