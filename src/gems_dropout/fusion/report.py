"""`fusion_report`."""

import dataclasses
from collections.abc import Sequence

import torch

from gems_dropout.fusion.analysis import analyse
from gems_dropout.fusion.classes import record_of, unfused_class
from gems_dropout.fusion.records import Fusion, Record, records
from gems_dropout.fusion.switch import NOT_FUSED, check_model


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
    if unfused_class(module):
        return record_of(module)
    if id(module) in records:
        return records[id(module)]
    fusion = analyse(module, type(module))
    return Record(Fusion(reason=NOT_FUSED if fusion.forward else fusion.reason))


def fusion_report(model: torch.nn.Module) -> Sequence[Site]:
    """What is fused, what is not and why, and how often each module ran fused. `print` shows it as a table."""
    check_model(model)
    report = Report()
    for name, module in model.named_modules():
        record = _record_for(module)
        if record.fusion.forward or record.fusion.reason:
            pattern = "; ".join(dict.fromkeys(record.fusion.patterns)) or None
            reason = record.fusion.reason or record.last_fallback
            report.append(Site(name, pattern, reason, record.fused_calls, record.unfused_calls))
    return report
