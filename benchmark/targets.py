"""What the project holds itself to on an H100. A run ends with the figures that miss."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from benchmark import compiled
from benchmark.cases import CASES, EVEN_ATTENTION, ODD_ATTENTION
from benchmark.contenders import COMPILED, OURS, STOCK
from benchmark.report import DIRECTIONS, by_workload, copies, grouped
from benchmark.sdpa_calls import CALLS
from benchmark.steps import ATTENTION, FUSE, INDUCTOR, RECOMPUTED, STOCK_AGAIN

STEPS = {  # time and peak over stock's
    ("bert 32x512", OURS): (1.0, 0.965),
    ("lora 8x1024", FUSE): (0.75, 0.83),
    ("lora r16 checkpointed", FUSE): (0.72, 0.95),
    ("lora r64", FUSE): (0.78, 0.84),
    ("lora r16, p 0", FUSE): (0.81, 0.92),
    ("lora r128, no autocast", FUSE): (0.70, 0.75),
    ("lora r16 1x512", FUSE): (0.68, 0.96),
    ("roberta lora r64 fp32", FUSE): (0.95, 0.78),
    ("qlora, bf16 adapters", FUSE): (0.90, None),
    ("lora, bf16 adapters", FUSE): (0.85, None),
    ("lora with Liger", FUSE): (0.74, None),
    ("encoder 128x256", FUSE): (0.85, 0.74),
    ("bert 32x512", FUSE): (0.93, 0.97),
    ("bert 32x128", FUSE): (0.95, 0.98),
    ("t5 32x512", FUSE): (0.96, 0.925),
    ("vit 128", FUSE): (0.94, 0.89),
    ("bert 32x512, eager attention", FUSE): (0.48, 0.50),
    ("gpt, written out 32x512", FUSE): (0.45, 0.43),
    ("mpnet 64x384", FUSE): (0.50, 0.56),
    ("deberta 16x512", FUSE): (0.82, 0.78),
    ("gpt, sdpa 64x512", FUSE): (0.87, 0.96),
    ("gpt2 16x1024", FUSE): (0.98, 0.99),
    ("convnext 128", FUSE): (0.94, 1.0),
    ("swin 128", FUSE): (0.96, 1.0),
    ("deit3-large 128, 0.4 throughout, skipping", FUSE): (0.62, 0.68),
    ("bert 64x512", FUSE): (0.68, 0.96),
    ("t5 96x512, row-major bias", FUSE): (0.78, 0.93),
    ("gpt2 4x512", FUSE): (0.98, None),
    ("mpnet 32x80", FUSE): (0.98, None),
    ("bert 32x512", RECOMPUTED): (1.1, 1.0),
    ("t5 32x512", RECOMPUTED): (1.1, 0.765),
    ("bert 32x512, eager attention", RECOMPUTED): (1.1, 0.8),
    ("bert 64x512", ATTENTION): (0.76, 0.98),
    ("t5 96x512, row-major bias", ATTENTION): (0.83, 0.95),
    ("gpt, sdpa 64x512", ATTENTION): (0.96, 0.96),
}
WITH_INDUCTOR = {  # time and peak over eager stock's
    "bert 64x512": (0.58, 0.88),
    "t5 96x512, row-major bias": (0.52, 0.72),
    "mpnet 64x384": (0.42, 0.50),
    "encoder 128x256": (0.58, 0.79),
    "lora 8x1024": (0.50, 0.72),
    "deit3-large 128, 0.4 throughout, skipping": (0.52, 0.68),
}
FIRST_STEP_SECONDS = 30


class Figure(NamedTuple):
    name: str
    found: float
    target: float | None


def _steps(rows: list[dict]) -> Iterator[Figure]:
    """Where no target is listed, each way in must be no slower than the one before, within the noise."""
    for name, group in by_workload(rows).items():
        time, peak = (
            {key: row[of] / group[STOCK][of] for key, row in group.items()} for of in ("step_ms", "peak_bytes")
        )
        noise = abs(time[STOCK_AGAIN] - 1)
        usual = {OURS: 1 + noise, FUSE: time[OURS] + noise}
        for variant in group:
            most_time, most_peak = STEPS.get((name, variant), (usual.get(variant), None))
            yield Figure(f"{name}, {variant}, time", time[variant], most_time)
            yield Figure(f"{name}, {variant}, peak", peak[variant], most_peak)


def _compiled(rows: list[dict]) -> Iterator[Figure]:
    """Neither way may lose to plain `torch.compile`, whole or by blocks."""
    for name, group in by_workload(rows).items():
        ours, stock = group[INDUCTOR], group[STOCK]
        noise = abs(group[STOCK_AGAIN]["step_ms"] / stock["step_ms"] - 1)
        for of, target, slack in zip(("step_ms", "peak_bytes"), WITH_INDUCTOR[name], (noise, 0), strict=True):
            yield Figure(f"{name}, {INDUCTOR}, {of}", ours[of] / stock[of], target)
            best_peer = min(group[each][of] for each in compiled.PEERS)
            for way in compiled.OURS:
                yield Figure(f"{name}, {way}, {of} over {COMPILED}'s", group[way][of] / best_peer, 1 + slack)
        yield Figure(f"{name}, {INDUCTOR}, first step", ours["first_step_seconds"], FIRST_STEP_SECONDS)


def _jobs(rows: list[dict]) -> Iterator[Figure]:
    yield from (Figure(row["figure"], row["found"], row["target"]) for row in rows)


def _kernels(rows: list[dict]) -> Iterator[Figure]:
    for row in rows:
        case = CASES[row["case"]]
        floor = 1 + 0.5 / getattr(torch, row["dtype"]).itemsize if case.stores_mask else 1
        for direction, found, target in zip(DIRECTIONS, copies(row), case.targets, strict=False):
            if row["contender"] == OURS and target and not (case.outputs and row["dtype"] == "float32"):
                yield Figure(f"{case.name}, {row['dtype']}, {direction}", found, target * floor)


def _products(rows: list[dict]) -> Iterator[Figure]:
    """Forward and backward together, over stock's."""
    yield from _kernels(rows)
    for (case, dtype), group in grouped(rows, lambda row: (row["case"], row["dtype"])).items():
        yield Figure(f"{case}, {dtype}", sum(copies(group[OURS])) / sum(copies(group[STOCK])), 1.0)


def _attention(rows: list[dict]) -> Iterator[Figure]:
    yield from _products(rows)
    ours = [row for row in rows if (row["contender"], row["dtype"]) == (OURS, "bfloat16")]
    times = {row["case"]: row["forward_us"] + row["backward_us"] for row in ours}
    if ODD_ATTENTION.name in times and EVEN_ATTENTION.name in times:
        yield Figure("attention, 509 keys over 512", times[ODD_ATTENTION.name] / times[EVEN_ATTENTION.name], 1.25)


def _sdpa_calls(rows: list[dict]) -> Iterator[Figure]:
    """A call that is left to stock runs stock's kernels, so its device time would only show the noise."""
    targets = {call.name: call.target for call in CALLS}
    for case, group in grouped(rows, lambda row: row["case"]).items():
        target = targets[case] or (1.0 if group[OURS]["is_served"] else None)
        yield Figure(f"SDPA, {case}", group[OURS]["device_us"] / group[STOCK]["device_us"], target)


def _sweep(rows: list[dict]) -> Iterator[Figure]:
    timed = (row for row in rows if "wall_us" in row)
    for (case, count), group in grouped(timed, lambda row: (row["case"], row["count"])).items():
        if OURS in group:
            yield Figure(f"{case}, {count} elements", group[OURS]["wall_us"] / group[STOCK]["wall_us"], 1.0)


def _host(host: dict) -> Iterator[Figure]:
    yield from (Figure(row["call"], row[OURS] / row[STOCK], row["target"]) for row in host["calls"])
    yield from (Figure(row["cost"], row["us"], row["target"]) for row in host["costs"])


def verdict(results: dict) -> str:
    parts = {
        "steps": _steps,
        "compiled": _compiled,
        "jobs": _jobs,
        "ranks": _products,
        "attention": _attention,
        "sdpa_calls": _sdpa_calls,
        "kernels": _kernels,
        "sweep": _sweep,
        "host": _host,
    }
    figures = [each for part, of in parts.items() if part in results for each in of(results[part]) if each.target]
    missed = [each for each in figures if round(each.found, 3) > round(each.target, 3)]
    lines = [f"Missed: {name}: {found:.3f}, where the target is {target:.3f}" for name, found, target in missed]
    return "\n".join([*lines, f"{len(figures) - len(missed)} of {len(figures)} targets are met."])
