"""Says of each module how its dropouts ran."""

import dataclasses
import enum
from collections.abc import Iterable

import torch

from gems_dropout.fusion.analysis import analyse
from gems_dropout.fusion.droppings import INSIDE_ATTENTION, Dropping
from gems_dropout.fusion.guards.callees import is_bare, why_not_bare
from gems_dropout.fusion.installing import NOT_FUSED
from gems_dropout.fusion.marks import children_at, mark_of
from gems_dropout.fusion.patterns.attention import NAME as ATTENTION
from gems_dropout.fusion.records import NOT_DROPPING, Record, records
from gems_dropout.fusion.reporting.advice import explained
from gems_dropout.fusion.settings import DEFAULTS

_REPLACED = "its class's forward has been replaced: call fuse() again"
_COMPILED = "it ran unfused, under torch.compile or torch.export"


class Route(str, enum.Enum):
    FUSED = "fused"
    BACKEND = "backend"  # It is not fused, and is served if the backend is on.
    STOCK = "stock"  # It is out of the backend's reach too.
    IDLE = "idle"  # It drops nothing.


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


def _forecast(module: torch.nn.Module, record: Record) -> Record:
    """For a module that has not trained yet."""
    for dropping in [each for each in record.droppings if not each.is_off]:
        for child in [child for keys in dropping.parts for child in children_at(module, keys) if not is_bare(child)]:
            return dataclasses.replace(record, last_fallback=why_not_bare(child), fallback_place=dropping.place)
    return record


def record_for(module: torch.nn.Module) -> Record:
    """As the module is now."""
    if not (mark := mark_of(module)):
        if id(module) in records:
            return records[id(module)]
        fusion = analyse(module, DEFAULTS)
        return Record(reason=NOT_FUSED if fusion.patterns else fusion.reason, droppings=fusion.droppings)
    record = mark.read(module).record
    if not mark.is_current(module):
        return dataclasses.replace(record, patterns=(), reason=_REPLACED)
    if record.fused_calls or record.unfused_calls:
        return record
    return dataclasses.replace(record, last_fallback=_COMPILED) if mark.was_compiled else _forecast(module, record)


def _own_droppings(record: Record) -> list[Dropping]:
    """Without the one that a parent has joined, and with attention as the calls have found it."""
    own = [each for each in record.droppings if not (each.is_last and record.is_joined)]
    is_written_out = [each.obstacle == INSIDE_ATTENTION and ATTENTION in record.patterns for each in own]
    return [
        Dropping(each.place, is_off=each.is_off) if it else each for each, it in zip(own, is_written_out, strict=True)
    ]


def _obstacles(record: Record, live: list[Dropping]) -> dict[str, str | None]:
    """Each with the first place that it stands in the way of."""
    first = live[0].place if live else None
    if record.reason:
        return {record.reason: first}
    found: dict[str, str | None] = {}
    if record.last_fallback:
        found[record.last_fallback] = record.fallback_place or first
    # What was foreseen for a pattern no longer counts once that has run.
    for each in live:
        if each.obstacle and not (each.parts and record.fused_calls):
            found.setdefault(each.obstacle, each.place)
    for cause in record.why_whole.values():
        found.setdefault(f"it computes its dropped samples, because {cause}", first)
    return found


def _route(record: Record, live: list[Dropping]) -> Route:
    if record.fused_calls and not record.reason:
        return Route.FUSED
    placed = [each for each in live if not each.obstacle]
    has_dropped_nothing = record.last_fallback == NOT_DROPPING.reason and len(placed) == len(live)
    if has_dropped_nothing or (record.droppings and not live and not record.last_fallback):
        return Route.IDLE
    if record.patterns and (placed or not live) and not record.last_fallback:
        return Route.FUSED
    return Route.BACKEND if not live or any(each.is_atens for each in live) else Route.STOCK


def site_of(name: str, record: Record | None) -> Site | None:
    """None for a module that holds no dropout."""
    if not record or not ((droppings := _own_droppings(record)) or record.patterns or record.reason):
        return None
    live = [each for each in droppings if not each.is_off]
    route = _route(record, live)
    if route is Route.IDLE:
        reason = record.reason or NOT_DROPPING.reason
    else:
        reason = "; ".join(explained(place, obstacle) for obstacle, place in _obstacles(record, live).items())
    calls = record.fused_calls, record.unfused_calls, record.eval_calls
    return Site(name, "; ".join(dict.fromkeys(record.patterns)) or None, reason or None, *calls, route.value)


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
