"""Plots from a run's JSON."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from benchmark.contenders import COMPILED, OURS, STOCK
from benchmark.report import copies, grouped

COLOURS = {
    OURS: "#0072b2",
    STOCK: "#777777",
    COMPILED: "#e69f00",
    "FlagGems": "#009e73",
    "flash-attention": "#cc79a7",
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
        axes = figure.add_subplot(math.ceil(len(cases) / 4), 4, at, title=case, xlabel="elements")
        for name, colour in COLOURS.items():
            line = [row for row in rows if (row["case"], row["contender"]) == (case, name) and "error" not in row]
            if line:
                axes.loglog(
                    [row["count"] for row in line], [row["wall_us"] for row in line], ".-", color=colour, label=name
                )
        axes.set_xscale("log", base=2)
    _finish(figure, f"Wall time of forward plus backward in µs, bf16, on an {gpu}", path)


def draw(results: dict, directory: Path) -> None:
    for part, plot in (("kernels", _kernels), ("sweep", _sweep)):
        if part in results:
            plot(results[part], results["machine"]["GPU"], directory / f"{part}.png")
