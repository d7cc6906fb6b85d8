"""Markdown tables from a run's JSON."""

import itertools
import math
from collections.abc import Callable, Iterable

from benchmark import compiled, inductor
from benchmark.contenders import COMPILED, CUDNN, OURS, STOCK
from benchmark.sdpa_calls import AT_ZERO
from benchmark.steps import (
    ATTENTION,
    ATTENTION_AND_FUSE,
    DROPOUT_OFF,
    FUSE,
    FUSED,
    HAND_WRITTEN,
    RECOMPUTED,
    STOCK_AGAIN,
)
from benchmark.workloads import GROUPS

HEADLINE = {OURS: "enable()", FUSE: "+ fuse", RECOMPUTED: "+ recompute_outputs()", DROPOUT_OFF: "Dropout off"}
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


def steps_by_group(rows: list[dict]) -> dict[str, dict[str, dict]]:
    """By group, workload and variant."""
    measured = by_workload(rows)
    names = {**GROUPS, "Blocks": [*GROUPS["Blocks"], HAND_WRITTEN]}
    groups = {title: {name: measured[name] for name in each if name in measured} for title, each in names.items()}
    return {title: group for title, group in groups.items() if group}


def _ratios(row: dict, base: dict) -> str:
    return " / ".join(f"{row[each] / base[each]:.3f}" for each in ("step_ms", "peak_bytes"))


def _absolute(row: dict) -> str:
    return f"{row['step_ms']:.1f} ms, {row['peak_bytes'] / 2**30:.2f} GiB"


def _stock_and_noise(variants: dict) -> list[str]:
    return [_absolute(variants[STOCK]), f"{variants[STOCK_AGAIN]['step_ms'] / variants[STOCK]['step_ms']:.3f}"]


def _step_cells(variants: dict) -> list[str]:
    ratios = [_ratios(variants[each], variants[STOCK]) for each in HEADLINE]
    calls = [f"{row['served']} of {row['served'] + row['handed_back']}" for row in (variants[OURS], variants[FUSE])]
    return [*_stock_and_noise(variants), *ratios, *calls]


def step_tables(rows: list[dict]) -> str:
    columns = ["Stock", "Stock again", *HEADLINE.values(), "In Triton", "Ran fused"]
    tables = [
        _table([title, *columns], [[name, *_step_cells(variants)] for name, variants in group.items()])
        for title, group in steps_by_group(rows).items()
    ]
    if by_hand := by_workload(rows).get(HAND_WRITTEN):
        lines = [[each, _ratios(by_hand[each], by_hand[STOCK])] for each in (COMPILED, FUSED)]
        tables.append(_table([HAND_WRITTEN, "Time / peak over stock's"], lines))
    return "\n\n".join(tables)


def _with_first_steps(models: dict[str, dict], shown: tuple[str, ...]) -> str:
    def cell(row: dict, stock: dict) -> str:
        first_step = f", {row['first_step_seconds']:.0f} s" if "first_step_seconds" in row else ""
        return _ratios(row, stock) + first_step

    lines = [
        [name, *_stock_and_noise(variants), *(cell(variants[each], variants[STOCK]) for each in shown)]
        for name, variants in models.items()
        if STOCK in variants
    ]
    columns = ["Stock", "Stock again", *(HEADLINE.get(each, each) for each in shown)]
    return _table(["Time / peak over stock's, first step", *columns], lines)


def compiled_tables(rows: list[dict]) -> str:
    models, lines = by_workload(rows), []
    for name, variants in models.items():
        theirs, ours = variants[COMPILED], variants[compiled.EAGER_MASKS]
        ratios = [f"{ours[each] / theirs[each]:.3f}" for each in compiled.MEASURES]
        distance = f"{ours['distance']:.2f} ({theirs['distance']:.2f})"
        offset = "yes" if ours["has_eagers_offset"] else "no"
        absolute = f"{_absolute(theirs)}, {theirs['first_step_seconds']:.0f} s"
        lines.append([name, absolute, *ratios, str(ours["served"]), distance, offset])
    columns = ["Time", "Peak", "First step", "In Triton", "From eager's gradient", "Eager's offset"]
    beside_fuse = _with_first_steps(models, (OURS, DROPOUT_OFF, FUSE, COMPILED, compiled.EAGER_MASKS))
    return beside_fuse + "\n\n" + _table(["Over torch.compile's", "torch.compile", *columns], lines)


def inductor_table(rows: list[dict]) -> str:
    return _with_first_steps(by_workload(rows), (*inductor.OURS, *inductor.PEERS))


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


def sdpa_variants(variants: dict) -> list[dict]:
    """Stock, with attention=True, and with all that we have."""
    is_compiled = COMPILED in variants
    names = (
        (COMPILED, compiled.WITH_ATTENTION, compiled.WITH_BOTH)
        if is_compiled
        else (STOCK, ATTENTION, ATTENTION_AND_FUSE)
    )
    return [variants[each] for each in names]


def sdpa_step_table(rows: list[dict]) -> str:
    def cells(variants: dict) -> list[str]:
        stock, ours, most = sdpa_variants(variants)
        first = _stock_and_noise(variants) if STOCK in variants else [_absolute(stock), ""]
        ratios = [_ratios(each, stock) for each in (ours, most, variants[CUDNN], variants[DROPOUT_OFF])]
        return [*first, *ratios, f"{ours['served']} of {ours['served'] + ours['handed_back']}"]

    columns = ["Stock", "Stock again", ATTENTION, "+ fuse, or compiled=True", CUDNN, HEADLINE[DROPOUT_OFF], "In Triton"]
    return _table(
        ["Time / peak over stock's", *columns], [[name, *cells(each)] for name, each in by_workload(rows).items()]
    )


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
    wrong_calls = [row for row in results.get("sdpa_calls", ()) if not row.get("equals_stock", True)]
    wrong_steps = [
        {"contender": f"{OURS} ({row['variant']})", "case": row["model"], "error": "its loss is not stock's"}
        for row in (*results.get("steps", ()), *results.get("sdpa_steps", ()), *results.get("inductor", ()))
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
        "sdpa_steps": sdpa_step_table,
        "sweep": lambda rows: f"{sweep_table(rows)}\n\n{growth(rows)}",
        "steps": step_tables,
        "compiled": compiled_tables,
        "inductor": inductor_table,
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
