"""Plots from a run's JSON."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmark.compiled import EAGER_MASKS
from benchmark.contenders import COMPILED, OURS, STOCK
from benchmark.report import HEADLINE, copies, grouped
from benchmark.steps import DROPOUT_OFF, FUSE, RECOMPUTED, STOCK_AGAIN

COLOURS = {
    OURS: "#0072b2",
    STOCK: "#777777",
    COMPILED: "#e69f00",
    "FlagGems": "#009e73",
    "flash-attention": "#cc79a7",
}
VARIANT_COLOURS = {
    STOCK_AGAIN: "#000000",
    OURS: "#0072b2",
    FUSE: "#009e73",
    RECOMPUTED: "#cc79a7",
    DROPOUT_OFF: "#bbbbbb",
}
HEADLINE_WORKLOADS = (
    "lora 8x1024",
    "lora r256",
    "bert 32x512, eager attention",
    "mpnet 64x384",
    "encoder 128x256",
    "gpt, sdpa 64x512",
    "bert 32x512",
    "t5 32x512",
    "deit3 128",
    "deit3-large 128, skipping",
)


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


def _bars(axes: Axes, groups: dict, base: str, colours: dict[str, str], of: str) -> None:
    """Each variant over `base`, as a bar that starts at 1."""
    height = 0.8 / max(len(colours), 2)
    for at, group in enumerate(groups.values()):
        for slot, (variant, colour) in enumerate(colours.items()):
            ratio, place = group[variant][of] / group[base][of], at + height * (slot - (len(colours) - 1) / 2)
            bar = axes.barh(place, ratio - 1, height, left=1, color=colour, label=HEADLINE.get(variant, variant))
            axes.bar_label(bar, [f"{ratio:.2f}"], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(0.1, 0.01)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.yaxis.set_inverted(True)


def _steps(results: dict, path: Path) -> None:
    eager = [row for row in results["steps"] if row["model"] in HEADLINE_WORKLOADS]
    panels = [(eager, STOCK, VARIANT_COLOURS, "stock's")]
    if "compiled" in results:
        panels.append((results["compiled"], COMPILED, {EAGER_MASKS: COLOURS[COMPILED]}, "torch.compile's"))
    figure = Figure((11, 9), layout="constrained")
    grid = figure.subplots(
        len(panels), 2, sharex="col", sharey="row", squeeze=False, height_ratios=[6, 1][: len(panels)]
    )
    for pair, (rows, base, colours, whose) in zip(grid, panels, strict=True):
        for axes, (of, title) in zip(pair, {"step_ms": "Step time", "peak_bytes": "Peak memory"}.items(), strict=True):
            _bars(axes, grouped(rows, lambda row: row["model"], "variant"), base, colours, of)
            axes.set_xlabel(f"{title} over {whose}")
            axes.tick_params(labelbottom=True)
    _finish(figure, f"Whole training steps on an {results['runs']['steps']['GPU']} (left is better)", path)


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
        ("host", "replayers", _replayers),
    ]:
        if part in results:
            plot(results[part], results["runs"][part]["GPU"], directory / f"{name}.png")
