"""Counts a run of a graph for each module within it."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from gems_dropout.fusion.entries import MARK
from gems_dropout.fusion.lifetimes import keep_by_id
from gems_dropout.fusion.records import Dropping, Outline, Record, Route, records
from gems_dropout.fusion.settings import Settings
from gems_dropout.runtime.declining import Declined


class Tally(NamedTuple):
    """What one run adds to the record of one module."""

    record: Record
    droppings: tuple[Dropping, ...]
    is_fused: bool
    fallback: Dropping | None = None


def _record_of(module: torch.nn.Module, settings: Settings) -> Record:
    mark = vars(module).get(MARK)
    return mark.record if mark else records.get(id(module)) or keep_by_id(records, module, Record(settings=settings))


def tallies_for(
    root: torch.nn.Module, outlines: Mapping[str, Outline], declines: Mapping[Any, Declined], settings: Settings
) -> list[Tally]:
    tallies = []
    for name, module in [each for each in root.named_modules(remove_duplicate=False) if each[0] in outlines]:
        record, droppings = _record_of(module, settings), outlines[name](declines)
        record.droppings, record.reason = record.droppings or (), None
        missed = [each for each in droppings if each.pattern and each.route is not Route.FUSED]
        is_fused = not missed and any(each.pattern for each in droppings)
        tallies += [Tally(record, droppings, is_fused, *missed[-1:])] * bool(droppings or not name)
    return tallies


def count(tallies: Iterable[Tally]) -> None:
    for record, droppings, is_fused, fallback in tallies:
        record.droppings, record.reason, record.fallback = droppings, None, fallback or record.fallback
        record.fused_calls += is_fused
        record.unfused_calls += not is_fused
