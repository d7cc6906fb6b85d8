"""Markdown tables from a run's JSON."""

import itertools
import math
from collections.abc import Callable, Iterable

import torch

from benchmark.cases import CASES
from benchmark.contenders import ALWAYS, OURS, STOCK

DIRECTIONS = ("forward", "backward")


def grouped(rows: Iterable[dict], key: Callable[[dict], object], by: str = "contender") -> dict[object, dict]:
    groups: dict[object, dict] = {}
    for row in rows:
        groups.setdefault(key(row), {})[row[by]] = row
    return groups


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def copies(row: dict) -> list[float]:
    return [row[f"{each}_us"] / row["copy_us"] for each in DIRECTIONS if f"{each}_us" in row]


def total_wall(row: dict) -> float:
    return row["forward_wall_us"] + row["backward_wall_us"]


def _cell(row: dict | None) -> str:
    return "" if row is None else "failed" if "error" in row else " / ".join(f"{each:.2f}" for each in copies(row))


def _target(row: dict) -> str:
    case = CASES[row["case"]]
    floor = 1 + 0.5 / getattr(torch, row["dtype"]).itemsize if case.stores_mask else 1
    targets = [target * floor for target in case.targets if target]
    is_missed = any(round(found, 2) > round(target, 2) for found, target in zip(copies(row), targets, strict=False))
    return " / ".join(f"{target:.2f}" for target in targets) + " (missed)" * is_missed


def kernel_table(rows: list[dict]) -> str:
    names = list(dict.fromkeys([OURS, *(row["contender"] for row in rows)]))
    lines = [
        [*key, _target(group[OURS]), *(_cell(group.get(name)) for name in names)]
        for key, group in grouped(rows, lambda row: (row["case"], row["dtype"])).items()
    ]
    return _table(["Copies, forward / backward", "dtype", "Target", *names], lines)


def sweep_table(rows: list[dict], contender: str) -> str:
    groups = grouped((row for row in rows if "error" not in row), lambda row: (row["case"], row["count"]))
    ratios = {
        key: total_wall(group[contender]) / total_wall(group[STOCK])
        for key, group in groups.items()
        if contender in group
    }
    counts = sorted({count for _, count in ratios})
    lines = [
        [case, *(f"{ratios[case, count]:.2f}" if (case, count) in ratios else "" for count in counts)]
        for case in dict.fromkeys(case for case, _ in ratios)
    ]
    return _table([f"Wall time over stock's: {contender}", *(f"2^{count.bit_length() - 1}" for count in counts)], lines)


def growth(rows: list[dict]) -> str:
    """Whether device time is linear in size, where the tensor is far larger than the cache."""
    small, large = 2**26, 2**30
    ours = grouped(
        (row for row in rows if row["contender"] == OURS and "error" not in row), lambda row: row["case"], "count"
    )
    ratios = [
        sizes[large][f"{each}_us"] / sizes[small][f"{each}_us"]
        for sizes in ours.values()
        for each in DIRECTIONS
        if small in sizes and large in sizes
    ]
    worst = max(ratios, default=math.nan)
    return f"From 2^26 elements to {large // small} times as many, device time grows at most {worst:.1f} times."


def step_table(rows: list[dict]) -> str:
    lines = [
        [
            f"{name}, {row['shape'][0]} x {row['shape'][1]}" if variant == STOCK else "",
            variant,
            f"{row['step_ms']:.1f} ({row['step_ms'] / group[STOCK]['step_ms']:.3f})",
            f"{row['peak_bytes'] / 2**30:.2f} ({row['peak_bytes'] / group[STOCK]['peak_bytes']:.3f})",
            {True: "yes", False: "no", None: ""}[row.get("gradients_equal")],
        ]
        for name, group in grouped(rows, lambda row: row["model"], "variant").items()
        for variant, row in group.items()
    ]
    return _table(["Model", "Variant", "Step, ms (of stock's)", "Peak, GiB (of stock's)", "Stock's gradients"], lines)


def host_table(host: dict) -> str:
    lines = [
        [f"{label}: {name}", f"{value:.1f} {unit}", f"{value / host[part][STOCK]:.2f}"]
        for part, label, unit in (("small_call_us", "4,096 elements", "µs"), ("cpu_ms", "2^22 on the CPU", "ms"))
        for name, value in host[part].items()
    ]
    return _table(
        ["Host", "Time", "Of stock's"], [*lines, ["First call's self-check", f"{host['self_check_ms']:.1f} ms", ""]]
    )


def failures(results: dict) -> list[dict]:
    return [row for row in itertools.chain(results.get("kernels", ()), results.get("sweep", ())) if "error" in row]


def markdown(results: dict) -> str:
    tables = {
        "kernels": kernel_table,
        "sweep": lambda rows: f"{sweep_table(rows, OURS)}\n\n{sweep_table(rows, ALWAYS)}\n\n{growth(rows)}",
        "steps": step_table,
        "host": host_table,
    }
    machine = ", ".join(f"{name} {value}" for name, value in results["machine"].items())
    errors = {
        f"{row['contender']} failed on {row['case']}: {row['error'].splitlines()[0]}" for row in failures(results)
    }
    return "\n\n".join(
        [machine, *(table(results[part]) for part, table in tables.items() if part in results), *sorted(errors)]
    )
