"""Markdown tables from a run's JSON."""

import itertools
import math
from collections.abc import Callable, Iterable

from benchmark import compiled
from benchmark.contenders import COMPILED, OURS, STOCK
from benchmark.steps import DROPOUT_OFF, FUSE, FUSED, RECOMPUTED, STOCK_AGAIN

HEADLINE = {OURS: "enable()", FUSE: "+ fuse", RECOMPUTED: "+ recompute_outputs()", DROPOUT_OFF: "Dropout off"}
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


def kernel_table(rows: list[dict]) -> str:
    names = list(dict.fromkeys([OURS, *(row["contender"] for row in rows)]))
    lines = [
        [*key, *(_cell(group.get(name)) for name in names)]
        for key, group in grouped(rows, lambda row: (row["case"], row["dtype"])).items()
    ]
    return _table(["Copies, forward / backward", "dtype", *names], lines)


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


def step_table(rows: list[dict]) -> str:
    def ratios(row: dict | None, stock: dict) -> str:
        return " / ".join(f"{row[each] / stock[each]:.3f}" for each in ("step_ms", "peak_bytes")) if row else ""

    def calls(row: dict) -> str:
        return f"{row['served']} of {row['served'] + row['handed_back']}"

    times, checks, others = [], [], []
    for name, group in grouped(rows, lambda row: row["model"], "variant").items():
        stock = group[STOCK]
        absolute = f"{stock['step_ms']:.1f} ms, {stock['peak_bytes'] / 2**30:.2f} GiB"
        noise = f"{group[STOCK_AGAIN]['step_ms'] / stock['step_ms']:.3f}"
        times.append([name, absolute, noise, *(ratios(group.get(variant), stock) for variant in HEADLINE)])
        is_equal = all(row.get("equals_stock", True) for row in group.values())
        checks.append([name, calls(group[OURS]), calls(group[FUSE]), "yes" if is_equal else "no"])
        others += [[f"{name}, {each}", ratios(group[each], stock)] for each in (COMPILED, FUSED) if each in group]
    tables = [
        _table(["Time / peak over stock's", "Stock", "Stock again", *HEADLINE.values()], times),
        _table(["Calls in a step", "Served", "Ran fused", "Stock's loss"], checks),
        *[_table(["With the explicit API", "Time / peak over stock's"], others)] * bool(others),
    ]
    return "\n\n".join(tables)


def compiled_table(rows: list[dict]) -> str:
    lines = []
    for name, group in grouped(rows, lambda row: row["model"], "variant").items():
        theirs, ours = group[COMPILED], group[compiled.EAGER_MASKS]
        ratios = [f"{ours[each] / theirs[each]:.3f}" for each in ("step_ms", "peak_bytes", "compile_seconds")]
        stock = f"{theirs['step_ms']:.1f} ms, {theirs['peak_bytes'] / 2**30:.2f} GiB, {theirs['compile_seconds']:.0f} s"
        distance = f"{ours['distance']:.2f} ({theirs['distance']:.2f})"
        offset = "yes" if ours["has_eagers_offset"] else "no"
        lines.append([name, stock, *ratios, str(ours["served"]), distance, offset])
    columns = ["Time", "Peak", "Cold compile", "Served", "From eager's gradient", "Eager's offset"]
    return _table(["Over torch.compile's", "torch.compile", *columns], lines)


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
    return [
        row
        for row in itertools.chain(*[results.get(part, ()) for part in ("ranks", "attention", "kernels", "sweep")])
        if "error" in row
    ]


def markdown(results: dict) -> str:
    tables = {
        "kernels": kernel_table,
        "ranks": product_table,
        "attention": product_table,
        "sweep": lambda rows: f"{sweep_table(rows)}\n\n{growth(rows)}",
        "steps": step_table,
        "compiled": compiled_table,
        "host": host_table,
    }
    runs = [f"{part}: " + ", ".join(map(" ".join, run.items())) for part, run in results["runs"].items()]
    errors = {
        f"{row['contender']} failed on {row['case']}: {row['error'].splitlines()[0]}" for row in failures(results)
    }
    return "\n\n".join(
        ["\n".join(runs), *(table(results[part]) for part, table in tables.items() if part in results), *sorted(errors)]
    )
