"""`fuse` and `unfuse`."""

import fnmatch
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

import torch

from gems_dropout.fusion.analysis import analyse, own_children
from gems_dropout.fusion.classes import class_for, unfused_class
from gems_dropout.fusion.records import Fusion, Record, records, remember
from gems_dropout.fusion.steps import step_of
from gems_dropout.runtime import language
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.targets import warn_of_lack

Model = TypeVar("Model", bound=torch.nn.Module)

NOT_FUSED = "fuse() has not been called on it"
EXCLUDED = "it is excluded"
CHILD_EXCLUDED = "a child that a kernel might stand in for is excluded"
TYPE_TESTED = "a forward looks at its exact class, which fusing would change"


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")


def _excluded(model: torch.nn.Module, exclude: Any) -> set[torch.nn.Module]:
    patterns = list(exclude) if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"exclude must hold modules' qualified names, but got {exclude!r}")
    named = dict(model.named_modules(remove_duplicate=False))
    excluded: set[torch.nn.Module] = set()
    for pattern in patterns:
        matches = [module for name, module in named.items() if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"exclude has {pattern!r}, which matches no name in model.named_modules()")
        excluded.update(*[module.modules() for module in matches])
    return excluded


def _objection(
    module: torch.nn.Module, excluded: Collection[torch.nn.Module], type_tested: frozenset[int]
) -> str | None:
    if module in excluded:
        return EXCLUDED
    if any(
        type(step_of(child, heeds_hooks=False)) is not Declined for child in own_children(module) if child in excluded
    ):
        return CHILD_EXCLUDED
    return TYPE_TESTED if id(module) in type_tested else None


def _install(fusions: dict[torch.nn.Module, Fusion]) -> None:
    """All or nothing."""
    classes = {module: class_for(module, is_fused=bool(fusion.forward)) for module, fusion in fusions.items()}
    before = {}
    try:
        for module, new_class in classes.items():
            if new_class is not type(module):
                old_class, module.__class__ = type(module), new_class
                before[module] = old_class
    except BaseException:
        for module, old_class in before.items():
            module.__class__ = old_class
        raise
    for module, fusion in fusions.items():
        if id(module) in records:
            records[id(module)].fusion = fusion
        elif fusion.forward or fusion.reason:
            remember(module, Record(fusion))


def fuse_modules(modules: Iterable[torch.nn.Module], excluded: Collection[torch.nn.Module] = ()) -> None:
    """These alone, and not their children."""
    fusions = {module: analyse(module, unfused_class(module) or type(module)) for module in modules}
    type_tested = frozenset().union(*[fusion.type_tested for fusion in fusions.values()])
    for module, fusion in fusions.items():
        if fusion.forward and (reason := language.absence or _objection(module, excluded, type_tested)):
            fusions[module] = Fusion(reason=reason)
    _install(fusions)


def is_ruled_out(module: torch.nn.Module) -> bool:
    """Whether it was left unfused for a reason that does not lie in the module itself."""
    record = records.get(id(module))
    return record is not None and record.fusion.reason in (EXCLUDED, CHILD_EXCLUDED, NOT_FUSED, TYPE_TESTED)


def fuse(model: Model, *, exclude: Iterable[str] = ()) -> Model:
    """Make the model run its dropouts and the work around them in single kernels, on the masks that stock draws.

    The model is changed in place and returned. `exclude` takes qualified module names, with shell wildcards, and
    leaves those modules and all inside them unfused. `fusion_report` shows the outcome.
    """
    check_model(model)
    excluded = _excluded(model, exclude)
    if language.absence:
        warn_of_lack("fuse() does nothing")
    fuse_modules(model.modules(), excluded)
    return model


def unfuse(model: Model) -> Model:
    """Give each module of the model its own class and `forward` back."""
    check_model(model)
    seen = [module for module in model.modules() if unfused_class(module) or id(module) in records]
    _install(dict.fromkeys(seen, Fusion(reason=NOT_FUSED)))
    for module in seen:
        remember(module, Record(Fusion(reason=NOT_FUSED)))  # The counts start again.
    return model
