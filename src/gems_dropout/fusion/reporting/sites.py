"""Says of each module how its dropouts ran."""

import dataclasses
from collections.abc import Iterable

import torch

from gems_dropout.fusion.advice import Advice, Obstacle, advice_for
from gems_dropout.fusion.capture.choosing import INSIDE_AN_RNN, expected_droppings, survey
from gems_dropout.fusion.entries import forward_of, has_entry
from gems_dropout.fusion.installing import BY_BLOCKS, NOT_FUSED
from gems_dropout.fusion.marks import mark_of
from gems_dropout.fusion.records import NOT_DROPPING, Dropping, NoPattern, Record, Route, records

NOT_RUN = "not run yet"
_REPLACED = Obstacle.of("its class's forward has been replaced", Advice.FUSE_AGAIN)
_COMPILED = "it ran unfused, under torch.compile without Inductor, or under torch.export"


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
    advice: str | None = None  # the first that the reason gives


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
        anyway = dropping.advice if dropping.advice is Advice.ATTENTION else None
        return dropping._replace(route=route, obstacle=Obstacle.of(record.reason, advice_for(record.reason) or anyway))
    if record.droppings is None:
        return Dropping(dropping.place, Route.PENDING)
    if isinstance(dropping.obstacle, NoPattern) and (reason := record.parents_reason):
        both = f"{dropping.obstacle}. A module around it ran as it is written: {reason}"
        return dropping._replace(obstacle=Obstacle.of(both, advice_for(reason)))
    return dropping


def _words(advice: Advice | None, record: Record) -> str | None:
    return advice.words(is_automatic=record.is_automatic) if advice else None


def _sentences(*parts: str | None) -> str:
    return ". ".join(filter(None, parts))


def site_of(name: str, record: Record | None) -> Site | None:
    """None for a module that holds no dropout."""
    if not record or not (record.droppings or (record.expected and (record.reason or record.droppings is None))):
        return None
    calls = record.fused_calls, record.unfused_calls, record.eval_calls
    live = [_with_obstacle(each, record) for each in record.droppings or record.expected if each.route != Route.IDLE]
    if not live:
        is_lora = any(each.advice is Advice.EVEN_AT_ZERO for each in record.expected)
        advice = _words(Advice.EVEN_AT_ZERO if is_lora and not record.settings.even_at_zero else None, record)
        return Site(name, None, _sentences(NOT_DROPPING, advice), *calls, Route.IDLE.value, advice)
    places: dict[str, str] = {}
    for each in [*live, *filter(None, [record.fallback])]:
        places.setdefault(each.obstacle or "", each.place)
    advised = {obstacle: _words(advice_for(obstacle), record) for obstacle in places if obstacle}
    reason = "; ".join(_sentences(f"{places[obstacle]}: {obstacle}", each) for obstacle, each in advised.items())
    route = next(each for each in Route if any(dropping.route is each for dropping in live))
    patterns = "; ".join(dict.fromkeys(each.pattern for each in live if each.pattern))
    reason = NOT_RUN if route is Route.PENDING else reason
    return Site(name, patterns or None, reason or None, *calls, route.value, next(filter(None, advised.values()), None))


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
