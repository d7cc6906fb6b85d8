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
from gems_dropout.fusion.reporting.sites import Site, added, record_for, site_of
from gems_dropout.runtime.wording import counted, table

MAX_IDLE_NAMES = 4

_OF_SDPA = re.compile(r"scaled_dot_product_attention|its attention")  # the place with which a reason begins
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


def _idle_line(sites: Sequence[Site]) -> str:
    names = shared_names([site.name for site in sites])
    unlisted = len(names) - MAX_IDLE_NAMES
    listed = ", ".join(names[:MAX_IDLE_NAMES]) + f" and {unlisted} more" * (unlisted > 0)
    option = ". fuse(model, even_at_zero=True) fuses LoRA layers anyway"
    has_option = any("even_at_zero" in (site.reason or "") for site in sites)
    return f"{counted(len(sites), 'site')} dropped nothing, as at p = 0: {listed}" + option * has_option


class Report(list[Site]):
    def totals(self, *, is_served: bool | None = None, is_sdpa_served: bool = False) -> str:
        """`is_served` says whether the backend served what is not fused, if that is known."""
        counts = collections.Counter(Route(site.route) for site in self)
        fused, backend, stock = (counts[each] for each in (Route.FUSED, Route.BACKEND, Route.STOCK))
        first = f"{counted(fused, 'dropout site')} fused"
        pending = f", {counts[Route.PENDING]} not run yet" * bool(counts[Route.PENDING])
        if is_served is None:
            return f"{first}, {backend} left to the backend, {stock} to stock{pending}"
        in_attention = sum(site.route == Route.STOCK and bool(_OF_SDPA.match(site.reason or "")) for site in self)
        served = backend * is_served + in_attention * is_sdpa_served
        return f"{first}, {served} served, {stock + backend - served} left to stock{pending}"

    def rows(self) -> str:
        rows = []
        for name, group in _alike([site for site in self if site.route != Route.IDLE]):
            all_of = functools.reduce(added, group)
            calls = all_of.fused_calls, all_of.unfused_calls, all_of.eval_calls
            pattern = all_of.pattern or "not fused" * (all_of.route != Route.PENDING)
            rows.append((name, pattern, *calls, len(group), all_of.reason or ""))
        lines = [table(("module", "pattern", "fused", "unfused", "eval", "sites", "why not"), rows)] if rows else []
        idle = [site for site in self if site.route == Route.IDLE]
        return "\n".join([*lines, _idle_line(idle)] if idle else lines)

    def __str__(self) -> str:
        return f"{self.totals()}\n{self.rows()}" if self else "(no module holds a dropout)"

    __repr__ = __str__


def fusion_report(model: torch.nn.Module) -> Sequence[Site]:
    """What is fused, what is not and why, and how often each module ran fused. `print` shows it as a table."""
    check_model(model)
    return Report(filter(None, [site_of(name, record_for(module)) for name, module in model.named_modules()]))
