"""Markdown tables from a run's JSON."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from benchmark import compiled
from benchmark.contenders import CUDNN, OURS, STOCK
from benchmark.sdpa_calls import AT_ZERO, SDPA_PARTS
from benchmark.steps import ATTENTION, FUSE, RECOMPUTED, STOCK_AGAIN
from benchmark.workloads import GROUPS

TITLES = {OURS: "enable()", FUSE: "fuse", RECOMPUTED: "recompute_outputs()", CUDNN: "Stock with cuDNN"}
DIRECTIONS = ("forward", "backward")


def grouped(rows: Iterable[dict], key: Callable[[dict], object], by: str = "contender") -> dict[object, dict]:
    groups: dict[object, dict] = {}
    for row in rows:
        groups.setdefault(key(row), {})[row[by]] = row
    return groups


def by_workload(rows: Iterable[dict]) -> dict[str, dict]:
    """And then by variant."""
    return grouped(rows, lambda row: row["model"], "variant")


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    """A column that is empty throughout is left out."""
    columns = [(title, "---", *cells) for title, *cells in zip(header, *rows, strict=True) if any(cells)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))


def copies(row: dict) -> list[float]:
    return [row[f"{each}_us"] / row["copy_us"] for each in DIRECTIONS if f"{each}_us" in row]


def _cell(row: dict | None) -> str:
    return "" if row is None else "failed" if "error" in row else " / ".join(f"{each:.2f}" for each in copies(row))


def kernel_table(rows: list[dict]) -> str:
    names = list(dict.fromkeys([OURS, *(row["contender"] for row in rows)]))
    groups = grouped((row for row in rows if row["dtype"] == "bfloat16"), lambda row: row["case"])
    lines = [[case, *(_cell(group.get(name)) for name in names)] for case, group in groups.items()]
    return _table(["Copies, forward / backward", *names], lines)


def product_table(rows: list[dict]) -> str:
    def cells(by_contender: dict) -> list[str]:
        ours, stock = by_contender[OURS], by_contender[STOCK]
        return [_cell(ours), _cell(stock), f"{sum(copies(ours)) / sum(copies(stock)):.2f}"]

    dtypes, groups = (
        [*dict.fromkeys(row["dtype"] for row in rows)],
        grouped(rows, lambda row: (row["case"], row["dtype"])),
    )
    lines = [
        [case, *[cell for dtype in dtypes for cell in cells(groups[case, dtype])]]
        for case in dict.fromkeys(row["case"] for row in rows)
    ]
    return _table(
        ["Copies, forward / backward", *[each for dtype in dtypes for each in (dtype, STOCK, "Ratio")]], lines
    )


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


def steps_by_group(rows: list[dict]) -> dict[str, dict[str, dict]]:
    """By group, workload and variant."""
    measured = by_workload(rows)
    groups = {title: {name: measured[name] for name in each if name in measured} for title, each in GROUPS.items()}
    return {title: group for title, group in groups.items() if group}


def _ratios(row: dict, base: dict) -> str:
    return " / ".join(f"{row[each] / base[each]:.3f}" for each in ("step_ms", "peak_bytes"))


def _steps_table(title: str, workloads: dict[str, dict], shown: Sequence[str]) -> str:
    def cell(row: dict | None, stock: dict) -> str:
        is_compiled = row and row["variant"] in (*compiled.OURS, *compiled.PEERS)
        return (_ratios(row, stock) if row else "") + (f", {row['first_step_seconds']:.0f} s" if is_compiled else "")

    def cells(variants: dict) -> list[str]:
        stock = variants[STOCK]
        absolute = f"{stock['step_ms']:.1f} ms, {stock['peak_bytes'] / 2**30:.2f} GiB"
        noise = f"{variants[STOCK_AGAIN]['step_ms'] / stock['step_ms']:.3f}"
        return [", ".join(stock["sdpa"]), absolute, noise, *(cell(variants.get(each), stock) for each in shown)]

    header = [title, "Stock's SDPA", "Stock", "Stock again", *(TITLES.get(each, each) for each in shown)]
    return _table(header, [[name, *cells(variants)] for name, variants in workloads.items()])


def step_tables(rows: list[dict]) -> str:
    shown = (OURS, FUSE, ATTENTION, CUDNN, RECOMPUTED)
    return "\n\n".join(_steps_table(title, group, shown) for title, group in steps_by_group(rows).items())


def compiled_table(rows: list[dict]) -> str:
    return _steps_table("Compiled", by_workload(rows), (CUDNN, FUSE, *compiled.PEERS, *compiled.OURS))


def sdpa_call_table(rows: list[dict]) -> str:
    def cells(group: dict) -> list[str]:
        ours, stock = group[OURS], group[STOCK]
        times = [
            f"{group[each]['device_us'] / stock['device_us']:.2f}" if each in group else ""
            for each in (OURS, CUDNN, AT_ZERO)
        ]
        wall_time, peaks = ours["wall_us"] / stock["wall_us"], [each["peak_bytes"] / 2**20 for each in (ours, stock)]
        served = "yes" if ours["is_served"] else "no"
        return [f"{stock['device_us']:.0f}", *times, f"{wall_time:.2f}", "{:.0f} ({:.0f})".format(*peaks), served]

    columns = ["Stock, µs", "Ours", CUDNN, "Stock at p = 0", "Our wall time", "Peak, MiB (stock's)", "In Triton"]
    lines = [[case, *cells(group)] for case, group in grouped(rows, lambda row: row["case"]).items()]
    return _table(["Device time over stock's", *columns], lines)


def host_table(host: dict) -> str:
    calls = [
        [row["call"], f"{row[STOCK]:.1f}", f"{row[OURS]:.1f}", f"{row[OURS] / row[STOCK]:.2f}"] for row in host["calls"]
    ]
    cpu = [[f"{host['cpu_ms'][name]:.0f} ms" for name in (STOCK, OURS)]]
    tables = [
        _table(["Forward on 4,096 elements", "Stock, µs", "Ours, µs", "Ratio"], calls),
        _table(["Host time", "µs"], [[row["cost"], f"{row['us']:.0f}"] for row in host["costs"]]),
        _table(["2^22 elements on one CPU thread: F.dropout", "functional.dropout"], cpu),
    ]
    return "\n\n".join(tables)


def failures(results: dict) -> list[dict]:
    kernels = itertools.chain(*[results.get(part, ()) for part in ("ranks", "attention", "kernels", "sweep")])
    wrong_calls = [row for part in SDPA_PARTS for row in results.get(part, ()) if not row.get("equals_stock", True)]
    wrong_steps = [
        {"contender": f"{OURS} ({row['variant']})", "case": row["model"], "error": "its loss is not stock's"}
        for row in (*results.get("steps", ()), *results.get("compiled", ()))
        if not row.get("equals_stock", True)
    ]
    errors = [row for row in kernels if "error" in row]
    return [*errors, *[row | {"error": "its results are not stock's"} for row in wrong_calls], *wrong_steps]


def markdown(results: dict) -> str:
    tables = {
        "kernels": kernel_table,
        "ranks": product_table,
        "attention": product_table,
        "sdpa_calls": sdpa_call_table,
        "sweep": lambda rows: f"{sweep_table(rows)}\n\n{growth(rows)}",
        "steps": step_tables,
        "compiled": compiled_table,
        "jobs": lambda rows: _table(["Whole jobs", "Found"], [[row["figure"], f"{row['found']:.1f}"] for row in rows]),
        "host": host_table,
    }
    runs = [f"{part}: " + ", ".join(map(" ".join, run.items())) for part, run in results["runs"].items()]
    errors = {
        f"{row['contender']} failed on {row['case']}: {row['error'].splitlines()[0]}" for row in failures(results)
    }
    return "\n\n".join(
        ["\n".join(runs), *(table(results[part]) for part, table in tables.items() if part in results), *sorted(errors)]
    )
