"""Markdown tables from a run's JSON."""

import itertools
import math
from collections.abc import Callable, Iterable

import torch

from benchmark import compiled
from benchmark.cases import CASES
from benchmark.contenders import COMPILED, OURS, STOCK
from benchmark.steps import FUSE, FUSE_TARGETS, STOCK_AGAIN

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


def sweep_table(rows: list[dict]) -> str:
    groups = grouped((row for row in rows if "error" not in row), lambda row: (row["case"], row["count"]))
    ratios = {key: group[OURS]["wall_us"] / group[STOCK]["wall_us"] for key, group in groups.items() if OURS in group}
    counts = sorted({count for _, count in ratios})
    lines = [
        [case, *(f"{ratios[case, count]:.2f}" if (case, count) in ratios else "" for count in counts)]
        for case in dict.fromkeys(case for case, _ in ratios)
    ]
    return _table(["Wall time over stock's", *(f"2^{count.bit_length() - 1}" for count in counts)], lines)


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
    lines = []
    for name, group in grouped(rows, lambda row: row["model"], "variant").items():
        stock, noise = group.pop(STOCK), group.pop(STOCK_AGAIN)
        heading = [
            name,
            f"{stock['step_ms']:.1f} ms, {stock['peak_bytes'] / 2**30:.2f} GiB",
            f"{noise['step_ms'] / stock['step_ms']:.3f}",
        ]
        for variant, row in group.items():
            ratios = [f"{row[each] / stock[each]:.3f}" for each in ("step_ms", "peak_bytes")]
            targets = FUSE_TARGETS.get(name, ()) if variant == FUSE else ()
            is_missed = any(float(found) > target for found, target in zip(ratios, targets, strict=False))
            target = " / ".join(f"{each:.2f}" for each in targets) + " (missed)" * is_missed
            served = f"{row['served']} of {row['served'] + row['handed_back']}" if "served" in row else ""
            is_equal = {True: "yes", False: "no", None: ""}[row.get("equals_stock")]
            lines.append([*heading, variant, *ratios, target, served, is_equal])
            heading = [""] * len(heading)
    header = ["Workload", "Stock", "Stock again", "Variant", "Time", "Peak", "Target", "Served", "Stock's loss"]
    return _table(header, lines)


def compiled_table(rows: list[dict]) -> str:
    lines = []
    for name, group in grouped(rows, lambda row: row["model"], "variant").items():
        theirs, ours = group[COMPILED], group[compiled.EAGER_MASKS]
        targets = zip(("step_ms", "peak_bytes", "compile_seconds"), compiled.MODELS[name].targets, strict=True)
        cells = [_against(ours[each] / theirs[each], target, 3) for each, target in targets]
        stock = f"{theirs['step_ms']:.1f} ms, {theirs['peak_bytes'] / 2**30:.2f} GiB, {theirs['compile_seconds']:.0f} s"
        ratios = [f"{found} ({target.replace(' (missed)', ', missed')})" for found, target in cells]
        distance = f"{ours['distance']:.2f}" + ", other offset" * (not ours["has_eagers_offset"])
        lines.append([name, stock, *ratios, str(ours["served"]), distance])
    header = ["Workload", "torch.compile", "Time (target)", "Peak", "Cold compile", "Served", "From eager's gradient"]
    return _table(header, lines)


def _against(found: float, target: float | None, digits: int) -> list[str]:
    verdict = "" if target is None else f"{target:.{digits}f}" + " (missed)" * (round(found, digits) > target)
    return [f"{found:.{digits}f}", verdict]


def host_table(host: dict) -> str:
    calls = [
        [row["call"], f"{row[STOCK]:.1f}", f"{row[OURS]:.1f}", *_against(row[OURS] / row[STOCK], row["target"], 2)]
        for row in host["calls"]
    ]
    costs = [[row["cost"], *_against(row["us"], row["target"], 0)] for row in host["costs"]]
    cpu = [[f"{host['cpu_ms'][name]:.0f} ms" for name in (STOCK, OURS)]]
    tables = [
        _table(["Forward on 4,096 elements", "Stock, µs", "Ours, µs", "Ratio", "Target"], calls),
        _table(["Host time", "µs", "Target"], costs),
        _table(["2^22 elements on one CPU thread: F.dropout", "functional.dropout"], cpu),
    ]
    return "\n\n".join(tables)


def failures(results: dict) -> list[dict]:
    return [row for row in itertools.chain(results.get("kernels", ()), results.get("sweep", ())) if "error" in row]


def markdown(results: dict) -> str:
    tables = {
        "kernels": kernel_table,
        "sweep": lambda rows: f"{sweep_table(rows)}\n\n{growth(rows)}",
        "steps": step_table,
        "compiled": compiled_table,
        "host": host_table,
    }
    machine = ", ".join(f"{name} {value}" for name, value in results["machine"].items())
    errors = {
        f"{row['contender']} failed on {row['case']}: {row['error'].splitlines()[0]}" for row in failures(results)
    }
    return "\n\n".join(
        [machine, *(table(results[part]) for part, table in tables.items() if part in results), *sorted(errors)]
    )
