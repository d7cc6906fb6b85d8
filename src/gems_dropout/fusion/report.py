"""`fusion_report`."""

import dataclasses
from collections.abc import Iterable, Sequence

import torch

from gems_dropout.fusion.analysis import analyse
from gems_dropout.fusion.installing import NOT_FUSED, check_model
from gems_dropout.fusion.marks import mark_of
from gems_dropout.fusion.records import Record, records
from gems_dropout.fusion.settings import DEFAULTS
from gems_dropout.fusion.twins.matching import NO_PATTERN

_REPLACED = "its class's forward has been replaced: call fuse() again"


@dataclasses.dataclass(frozen=True)
class Site:
    """A module that is fused or holds dropout. A call counts as fused if each of its patterns that dropped did so."""

    name: str
    pattern: str | None  # None if it is not fused; several are joined by semicolons.
    reason: str | None  # why it is not fused, or why it last fell back
    fused_calls: int
    unfused_calls: int


class Report(list[Site]):
    def __str__(self) -> str:
        if not self:
            return "(no module holds a dropout)"
        rows = [("module", "pattern", "fused", "unfused", "why not")]
        for site in self:
            counts = str(site.fused_calls), str(site.unfused_calls)
            rows.append((site.name or "(the model)", site.pattern or "not fused", *counts, site.reason or ""))
        name, pattern = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{a:<{name}}  {b:<{pattern}}  {c:>7}  {d:>7}  {e}".rstrip() for a, b, c, d, e in rows)

    __repr__ = __str__


def _record_for(module: torch.nn.Module) -> Record:
    if mark := mark_of(module):
        record = mark.read(module).record
        return record if mark.is_current(module) else dataclasses.replace(record, patterns=(), reason=_REPLACED)
    if id(module) in records:
        return records[id(module)]
    fusion = analyse(module, DEFAULTS)
    return Record(reason=NOT_FUSED if fusion.patterns else fusion.reason)


def site_of(name: str, record: Record | None) -> Site | None:
    """None for a module that holds no dropout."""
    if not record or not (record.patterns or record.reason) or (record.is_joined and record.reason == NO_PATTERN):
        return None
    pattern = "; ".join(dict.fromkeys(record.patterns)) or None
    whole = next((f"it computes its dropped samples, because {each}" for each in record.why_whole.values()), None)
    return Site(name, pattern, record.reason or whole or record.last_fallback, record.fused_calls, record.unfused_calls)


def merged(sites: Iterable[Site]) -> Report:
    """With one row for the sites of one name and pattern."""
    rows: dict[tuple, Site] = {}
    for site in sites:
        if other := rows.get(key := (site.name, site.pattern)):
            counts = site.fused_calls + other.fused_calls, site.unfused_calls + other.unfused_calls
            site = Site(*key, site.reason or other.reason, *counts)
        rows[key] = site
    return Report(rows.values())


def fusion_report(model: torch.nn.Module) -> Sequence[Site]:
    """What is fused, what is not and why, and how often each module ran fused. `print` shows it as a table."""
    check_model(model)
    return Report(filter(None, [site_of(name, _record_for(module)) for name, module in model.named_modules()]))
