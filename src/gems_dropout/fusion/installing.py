"""`fuse` and `unfuse`."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeVar

import torch

from gems_dropout.fusion import excluding
from gems_dropout.fusion.advice import Advice, Obstacle
from gems_dropout.fusion.capture.cache import Cache
from gems_dropout.fusion.capture.choosing import Survey, expected_droppings, survey
from gems_dropout.fusion.entries import MARK, can_have_entry, forward_of, give_entry
from gems_dropout.fusion.lifetimes import keep_by_id
from gems_dropout.fusion.marks import Mark, mark_of, owner_of
from gems_dropout.fusion.records import EXCLUDED, Record, records
from gems_dropout.fusion.settings import Settings
from gems_dropout.runtime import language
from gems_dropout.runtime.targets import warn_of_lack

Model = TypeVar("Model", bound=torch.nn.Module)

NOT_FUSED = Obstacle.of("fuse() has not been called on it", Advice.FUSE)
CHILD_EXCLUDED = "it holds a module that is excluded"
BY_BLOCKS = "it lies outside the repeated blocks, which are captured one by one"


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")


def _excluded(model: torch.nn.Module, exclude: Iterable[str]) -> set[torch.nn.Module]:
    named = dict(model.named_modules(remove_duplicate=False))
    excluded: set[torch.nn.Module] = set()
    for pattern in excluding.checked(exclude):
        if not (modules := excluding.excluded_by(pattern, named, type(model).__name__)):
            raise ValueError(f"exclude has {excluding.no_match(pattern, excluding.nearest(pattern, named))}")
        excluded |= modules
    return excluded


def why_not_captured(module: torch.nn.Module, found: Survey, excluded: Collection[torch.nn.Module] = ()) -> str | None:
    if module in excluded:
        return EXCLUDED
    if found.is_captured_by_blocks:
        return BY_BLOCKS
    if excluded and any(each in excluded for each in module.modules()):
        return CHILD_EXCLUDED
    forward = forward_of(type(module))
    has_own_forward = can_have_entry(forward) and forward is not torch.nn.Module.forward
    return language.absence or (None if has_own_forward else "its forward is no method in Python")


def fuse_modules(
    named: Mapping[str, torch.nn.Module],
    settings: Settings,
    excluded: Collection[torch.nn.Module] = (),
    *,
    is_automatic: bool = False,
) -> None:
    """These alone, and not their children. One that is fused again goes on counting."""
    surveys, cache = dict[torch.nn.Module, Survey](), Cache()
    chosen = {name: each for name, each in named.items() if survey(each, surveys).may_drop or surveys[each].expected}
    reasons = {each: why_not_captured(each, surveys[each], excluded) for each in chosen.values()}
    # Whatever may fail has come before the first change.
    marks = {each: vars(each).pop(MARK, None) for each in named.values()}
    for name, module in chosen.items():
        mark, found = marks[module], surveys[module]
        inherited = dataclasses.replace(mark.record) if mark else Record()
        record = records.get(id(module)) or keep_by_id(records, module, inherited)
        record.name, record.settings, record.is_automatic = name, settings, is_automatic
        record.expected, record.droppings, record.reason = found.expected, None, reasons[module]
        record.fallback = record.parents_reason = None
        if found.may_drop and not record.reason:
            give_entry(forward_of(type(module)))
            vars(module)[MARK] = Mark(record, owner_of(type(module)), cache)


def asked_settings(module: torch.nn.Module) -> Settings | None:
    """Those with which the program has fused it."""
    mark = mark_of(module)
    return mark.record.settings if mark and not mark.record.is_automatic else None


def is_ruled_out(module: torch.nn.Module) -> bool:
    """Whether the program has left it unfused for a reason that does not lie in the module itself."""
    record = records.get(id(module))
    return record is not None and not record.is_automatic and record.reason in (EXCLUDED, CHILD_EXCLUDED, NOT_FUSED)


def fuse(
    model: Model,
    *,
    exclude: Iterable[str] = (),
    even_at_zero: bool = False,
    skip_dropped: bool = False,
    inductor: bool = False,
) -> Model:
    """Make the model run its dropouts and the work around them in single kernels, on the masks that stock draws.

    The model is changed in place and returned. `exclude` takes qualified module names, with shell wildcards, and
    leaves those modules and all inside them unfused. With `even_at_zero`, LoRA layers that drop nothing are fused too,
    so their results in training differ from those in eval by rounding. With `skip_dropped`, stochastic depth's branches
    leave out the samples that it drops, so an inf or a NaN in those no longer reaches the sum. With `inductor`, the
    blocks are compiled, which takes some seconds and rules out second derivatives. `fusion_report` shows the outcome.
    """
    check_model(model)
    settings, excluded = Settings(even_at_zero, skip_dropped, inductor), _excluded(model, exclude)
    if language.absence:
        warn_of_lack("fuse() does nothing")
    fuse_modules(dict(model.named_modules()), settings, excluded)
    return model


def unfuse(model: Model) -> Model:
    """Make each module of the model run its own code again. The report's counts start anew."""
    check_model(model)
    for module in model.modules():
        if vars(module).pop(MARK, None) or id(module) in records:
            keep_by_id(records, module, Record(reason=NOT_FUSED, expected=expected_droppings(module)))
    return model


@contextlib.contextmanager
def fusion_set_aside(model: torch.nn.Module) -> Iterator[None]:
    """Within this block the model is as if `fuse` had never seen it. Afterwards it has its marks and counts again."""

    def take(module: torch.nn.Module) -> tuple:
        return vars(module).pop(MARK, None), records.pop(id(module), None)

    before = {module: take(module) for module in model.modules()}
    try:
        yield
    finally:
        for module, (mark, record) in before.items():
            take(module)
            vars(module).update({MARK: mark} if mark else {})
            records.update({id(module): record} if record else {})
