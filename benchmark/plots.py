"""Plots from a run's JSON."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmark.compiled import BY_BLOCKS
from benchmark.contenders import COMPILED, CUDNN, OURS, STOCK
from benchmark.report import TITLES, by_workload, copies, grouped, steps_by_group
from benchmark.sdpa_calls import AT_ZERO, SDPA_PARTS, STOCKS_BACKENDS
from benchmark.steps import FUSE, INDUCTOR

COLOURS = {
    OURS: "#0072b2",
    STOCK: "#777777",
    COMPILED: "#e69f00",
    "FlagGems": "#009e73",
    "flash-attention": "#cc79a7",
}
FUSE_COLOUR = "#009e73"
MARKERS = {  # beside `fuse`'s bar
    OURS: {"marker": "o", "color": COLOURS[OURS], "markersize": 4},
    COMPILED: {"marker": "D", "color": COLOURS[COMPILED], "markersize": 6},
    BY_BLOCKS: {"marker": "D", "color": COLOURS[COMPILED], "markersize": 6, "fillstyle": "none"},
    INDUCTOR: {"marker": "*", "color": "black", "markersize": 9},
}


def _finish(figure: Figure, title: str, path: Path) -> None:
    handles = {line.get_label(): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=len(handles), frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def _kernels(rows: list[dict], gpu: str, path: Path) -> None:
    shown = [row for row in rows if row["dtype"] == "bfloat16" and "backward_us" in row and row["contender"] in COLOURS]
    main = ("dropout", "column slice", "in place", "alpha", "feature", "explicit")
    groups = grouped((row for row in shown if row["case"] in main or "4096" in row["case"]), lambda row: row["case"])
    figure = Figure((9, 6), layout="constrained")
    axes = figure.subplots()
    for at, group in enumerate(groups.values()):
        for slot, name in enumerate(sorted(group, key=list(COLOURS).index)):
            bar = axes.barh(at + 0.2 * (slot - 1.5), sum(copies(group[name])), 0.2, color=COLOURS[name], label=name)
            axes.bar_label(bar, fmt="%.2f", padding=2, fontsize=7)
    axes.set_yticks(range(len(groups)), [name.removesuffix(", width 4096") for name in groups])
    axes.set_xlabel("Forward plus backward, in copies of the tensor (lower is better)")
    axes.invert_yaxis()
    _finish(figure, f"2^27 bf16 elements on an {gpu}", path)


def _sweep(rows: list[dict], gpu: str, path: Path) -> None:
    cases = list(dict.fromkeys(row["case"] for row in rows))
    figure = Figure((13, 3 * math.ceil(len(cases) / 4) + 1), layout="constrained")
    for at, case in enumerate(cases, 1):
        axes = figure.add_subplot(math.ceil(len(cases) / 4), 4, at, xlabel="elements")
        axes.set_title(case, fontsize=10)
        for name, colour in COLOURS.items():
            line = [row for row in rows if (row["case"], row["contender"]) == (case, name) and "error" not in row]
            if line:
                axes.loglog(
                    [row["count"] for row in line], [row["wall_us"] for row in line], ".-", color=colour, label=name
                )
        axes.set_xscale("log", base=2)
    _finish(figure, f"Wall time of forward plus backward in µs, bf16, on an {gpu}", path)


def _group(axes: Axes, workloads: dict[str, dict], compiled: dict[str, dict], of: str) -> None:
    """`fuse` is a bar that starts at stock's 1. Each ratio is over the stock that it was timed beside."""
    for at, (name, variants) in enumerate(workloads.items()):
        ratio = variants[FUSE][of] / variants[STOCK][of]
        axes.barh(at, ratio - 1, 0.6, left=1, color=FUSE_COLOUR, alpha=0.55, label="enable() + fuse")
        axes.text(1.06, at, f"{ratio:.2f}", va="center", fontsize=9)
        for variant, style in MARKERS.items():
            if variant in (run := variants if variant == OURS else compiled.get(name, {})):
                axes.plot(run[variant][of] / run[STOCK][of], at, ls="", label=TITLES.get(variant, variant), **style)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(workloads)), list(workloads), fontsize=9)
    axes.set(xlim=(0.35, 1.13), ylim=(len(workloads) - 0.4, -0.6))
    axes.grid(axis="x", alpha=0.3)


def _steps(results: dict, path: Path) -> None:
    groups = steps_by_group(results["steps"])
    compiled = by_workload(results.get("compiled", ()))
    heights = [len(each) for each in groups.values()]
    figure = Figure((11, 2 + 0.26 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(groups), 2, sharex=True, sharey="row", squeeze=False, height_ratios=heights)
    for column, (of, title) in zip(grid.T, {"step_ms": "Step time", "peak_bytes": "Peak memory"}.items(), strict=True):
        for axes, workloads in zip(column, groups.values(), strict=True):
            _group(axes, workloads, compiled, of)
        column[0].set_title(f"{title} over stock's")
    for (axes, _), title in zip(grid, groups, strict=True):
        axes.set_ylabel(title, fontweight="bold")
    figure.align_ylabels()
    _finish(figure, f"Whole training steps on an {results['runs']['steps']['GPU']} (left is better)", path)


def _attention(rows: list[dict], gpu: str, path: Path) -> None:
    figure, measured = Figure((11, 4.5), layout="constrained"), grouped(rows, lambda row: row["case"])
    lines = {
        STOCK: ("stock, with cuDNN off", {"color": COLOURS[STOCK]}),
        AT_ZERO: ("the same without dropout", {"color": COLOURS[STOCK], "linestyle": ":"}),
        CUDNN: (CUDNN, {"color": COLOURS[COMPILED]}),
        OURS: (OURS, {"color": COLOURS[OURS]}),
    }
    for axes, (mask, backend) in zip(figure.subplots(1, 2, sharey=True), STOCKS_BACKENDS.items(), strict=True):
        calls = [each for each in SDPA_PARTS["sdpa_lengths"] if each.mask == mask and each.name in measured]
        for contender, (label, style) in lines.items():
            times = [measured[each.name][contender]["device_us"] / 1e3 for each in calls]
            axes.loglog([each.shape[2] for each in calls], times, marker=".", label=label, **style)
        axes.set_xscale("log", base=2)
        axes.set(title=f"{mask}, for which stock takes {backend} attention", xlabel="length", ylabel="ms")
        axes.grid(alpha=0.3)
    _finish(figure, f"SDPA with its backward: 32,768 tokens, 12 heads of 64, p = 0.1, bf16, on an {gpu}", path)


def _replayers(host: dict, gpu: str, path: Path) -> None:
    figure = Figure((11, 4.5), layout="constrained")
    absolute, relative = figure.subplots(1, 2, sharex=True)
    for at, (name, sizes) in enumerate(grouped(host["sizes"], lambda row: row["replayer"], "count").items()):
        ours, stock = ([row[each] for row in sizes.values()] for each in (OURS, STOCK))
        if not at:
            absolute.loglog(list(sizes), stock, ".-", color=COLOURS[STOCK], label=STOCK)
        absolute.loglog(list(sizes), ours, ".-", color=f"C{at}", label=name)
        relative.plot(list(sizes), [mine / theirs for mine, theirs in zip(ours, stock, strict=True)], ".-", c=f"C{at}")
    relative.axhline(1, color=COLOURS[STOCK])
    absolute.set(xlabel="elements", ylabel="µs")
    relative.set(xlabel="elements", ylabel="over stock's, in the same process")
    absolute.set_xscale("log", base=2)
    _finish(figure, f"Wall time of F.dropout with its backward, bf16, on an {gpu}", path)


def draw(results: dict, directory: Path) -> None:
    if "steps" in results:
        _steps(results, directory / "steps.png")
    for part, name, plot in [
        ("kernels", "kernels", _kernels),
        ("sweep", "sweep", _sweep),
        ("sdpa_lengths", "attention", _attention),
        ("host", "replayers", _replayers),
    ]:
        if part in results:
            plot(results[part], results["runs"][part]["GPU"], directory / f"{name}.png")
