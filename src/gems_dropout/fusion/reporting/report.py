"""`fusion_report`, and its table."""

import collections
import functools
import glob
import re
from collections.abc import Sequence

import torch

from gems_dropout.fusion.excluding import ROOT
from gems_dropout.fusion.installing import check_model
from gems_dropout.fusion.records import Route
from gems_dropout.fusion.reporting.sites import NOT_RUN, Site, added, record_for, site_of
from gems_dropout.runtime.wording import counted, table_rows, wrapped

MAX_IDLE_NAMES = 4
MAX_NAME_LENGTH = 52  # It leaves room for the longest pattern.

_NUMBERS = re.compile(r"(\d+)")


def _shared_name(names: Sequence[str]) -> str:
    """With a star for each number in which they differ."""
    if len(names) == 1:
        return names[0] or ROOT
    columns = zip(*map(_NUMBERS.split, names), strict=True)
    return "".join(glob.escape(column[0]) if len(set(column)) == 1 else "*" for column in columns)


def shared_names(names: Sequence[str]) -> list[str]:
    """One for each group of those that differ only in numbers."""
    groups = collections.defaultdict(list)
    for name in names:
        groups[tuple(_NUMBERS.split(name)[::2])].append(name)
    return [*map(_shared_name, groups.values())]


def _alike(sites: Sequence[Site]) -> list[tuple[str, list[Site]]]:
    """Those that differ only in the numbers in their names and in their counts, by the name that they share."""
    groups = collections.defaultdict(list)
    for site in sites:
        is_idle = site.route == Route.IDLE
        groups[tuple(_NUMBERS.split(site.name)[::2]), is_idle or (site.pattern, site.reason, site.route)].append(site)
    return [(_shared_name([site.name for site in group]), group) for group in groups.values()]


def _shortened(name: str) -> str:
    """With a star for its first parts, so that `exclude` still takes it."""
    parts = name.split(".")
    shorter = (".".join(["*", *parts[at:]]) for at in range(1, len(parts)))
    return next((each for each in (name, *shorter) if len(each) <= MAX_NAME_LENGTH), name)


def _idle_line(sites: Sequence[Site]) -> str:
    names = [*map(_shortened, shared_names([site.name for site in sites]))]
    unlisted = len(names) - MAX_IDLE_NAMES
    listed = ", ".join(names[:MAX_IDLE_NAMES]) + f" and {unlisted} more" * (unlisted > 0)
    line = f"{counted(len(sites), 'site')} dropped nothing, as at p = 0: {listed}"
    return wrapped(". ".join([line, *dict.fromkeys(site.advice for site in sites if site.advice)]))


class Report(list[Site]):
    def totals(self) -> str:
        counts = collections.Counter(Route(site.route) for site in self)
        if counts[Route.IDLE] == len(self):
            return "no dropout site dropped anything"
        pending = f", and {counts[Route.PENDING]} not run yet" * bool(counts[Route.PENDING])
        return f"{counts[Route.FUSED]} of {counted(len(self) - counts[Route.IDLE], 'dropout site')} fused{pending}"

    def rows(self) -> str:
        """Below each stands what is not fused there, and why."""
        rows, reasons = [], [""]
        for name, group in _alike([site for site in self if site.route != Route.IDLE]):
            all_of = functools.reduce(added, group)
            calls = all_of.fused_calls, all_of.unfused_calls, all_of.eval_calls
            is_pending = all_of.route == Route.PENDING
            rows.append(
                (_shortened(name), len(group), *calls, all_of.pattern or (NOT_RUN if is_pending else "not fused"))
            )
            reasons.append("" if is_pending or not all_of.reason else wrapped(all_of.reason, first="    "))
        table = table_rows(("module", "sites", "fused", "unfused", "eval", "pattern"), rows) if rows else [""]
        lines = [line for pair in zip(table, reasons, strict=True) for line in pair if line]
        idle = [site for site in self if site.route == Route.IDLE]
        return "\n".join([*lines, _idle_line(idle)] if idle else lines)

    def __str__(self) -> str:
        return f"{self.totals()}\n{self.rows()}" if self else "(no module holds a dropout)"

    __repr__ = __str__


def fusion_report(model: torch.nn.Module) -> Sequence[Site]:
    """What is fused, what is not and why, and how often each module ran fused. `print` shows it as a table."""
    check_model(model)
    return Report(filter(None, [site_of(name, record_for(module)) for name, module in model.named_modules()]))
