"""Says of each module how its dropouts ran."""

import dataclasses
from collections.abc import Iterable

import torch

from gems_dropout.fusion.capture.choosing import INSIDE_AN_RNN, expected_droppings, survey
from gems_dropout.fusion.entries import forward_of, has_entry
from gems_dropout.fusion.installing import BY_BLOCKS, NOT_FUSED
from gems_dropout.fusion.marks import mark_of
from gems_dropout.fusion.records import NO_PATTERN, NOT_DROPPING, Dropping, Record, Route, records
from gems_dropout.fusion.reporting.advice import explained

NOT_RUN = "not run yet"
AT_ZERO = "nothing was dropped, so it keeps peft's bits: fuse(model, even_at_zero=True) fuses it anyway"
_REPLACED = "its class's forward has been replaced: call fuse() again"
_COMPILED = "it ran unfused, under torch.compile or torch.export"


@dataclasses.dataclass(frozen=True)
class Site:
    """A module that is fused or drops. A training call counts as fused if each of its patterns that dropped did so."""

    name: str
    pattern: str | None  # None if it is not fused; several are joined by semicolons.
    reason: str | None  # what is not fused and why, or why it last fell back
    fused_calls: int
    unfused_calls: int
    eval_calls: int = 0
    route: str = Route.FUSED.value


def record_for(module: torch.nn.Module) -> Record:
    """As the module is now."""
    mark = mark_of(module)
    record = mark.record if mark else records.get(id(module)) or Record(reason=NOT_FUSED)
    if not mark and record.reason == NOT_FUSED and survey(module, {}).is_captured_by_blocks:
        record = dataclasses.replace(record, reason=BY_BLOCKS)  # as in a copy of a fused model
    if not record.expected and record.droppings is None:
        record = dataclasses.replace(record, expected=expected_droppings(module))
    if not mark:
        return record
    if (mark.graph or record.droppings is None) and not has_entry(forward_of(type(module))):
        return dataclasses.replace(record, reason=_REPLACED)
    is_compiled = mark.was_compiled and not (record.fused_calls or record.unfused_calls)
    return dataclasses.replace(record, reason=_COMPILED) if is_compiled else record


def _with_obstacle(dropping: Dropping, record: Record) -> Dropping:
    if dropping.obstacle == INSIDE_AN_RNN:
        return dropping
    if record.reason:
        route = Route.BACKEND if dropping.route is Route.FUSED else dropping.route
        return dropping._replace(route=route, obstacle=record.reason)
    if record.droppings is None:
        return Dropping(dropping.place, Route.PENDING)
    if dropping.obstacle == NO_PATTERN and (reason := record.parents_reason):
        return dropping._replace(obstacle=f"{NO_PATTERN}, and a module around it ran as it is written: {reason}")
    return dropping


def site_of(name: str, record: Record | None) -> Site | None:
    """None for a module that holds no dropout."""
    if not record or not (record.droppings or (record.expected and (record.reason or record.droppings is None))):
        return None
    calls = record.fused_calls, record.unfused_calls, record.eval_calls
    live = [_with_obstacle(each, record) for each in record.droppings or record.expected if each.route != Route.IDLE]
    if not live:
        is_lora = any("lora" in each.place for each in record.expected) and not record.settings.even_at_zero
        return Site(name, None, AT_ZERO if is_lora else NOT_DROPPING, *calls, Route.IDLE.value)
    places: dict[str, str] = {}
    for each in [*live, *filter(None, [record.fallback])]:
        places.setdefault(each.obstacle or "", each.place)
    reason = "; ".join(explained(place, obstacle) for obstacle, place in places.items() if obstacle)
    route = next(each for each in Route if any(dropping.route is each for dropping in live))
    patterns = "; ".join(dict.fromkeys(each.pattern for each in live if each.pattern))
    return Site(name, patterns or None, NOT_RUN if route is Route.PENDING else reason or None, *calls, route.value)


def added(first: Site, second: Site) -> Site:
    """The calls of both. The one that trained more says how it ran."""
    chosen = max(first, second, key=lambda site: (site.fused_calls, site.unfused_calls))
    return dataclasses.replace(
        chosen,
        reason=chosen.reason or next((each.reason for each in (first, second) if each.unfused_calls), None),
        fused_calls=first.fused_calls + second.fused_calls,
        unfused_calls=first.unfused_calls + second.unfused_calls,
        eval_calls=first.eval_calls + second.eval_calls,
    )


def merged(sites: Iterable[Site]) -> list[Site]:
    """With one for the sites of one name and pattern."""
    rows: dict[tuple, Site] = {}
    for site in sites:
        key = site.name, site.pattern
        rows[key] = added(rows[key], site) if key in rows else site
    return [*rows.values()]
