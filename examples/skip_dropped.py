"""Trains a small timm model with stochastic depth twice, the second time without computing its dropped samples.

It plots both loss curves and both step times. Without a GPU, set TRITON_INTERPRET=1 and pass --tiny: the curves then
agree as well, and the times say nothing.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import timm
import torch
from matplotlib.figure import Figure
from tqdm import trange

import gems_dropout

CLASSES, RATE = 10, 0.4


class Sizes(NamedTuple):
    batch: int
    image: int
    width: int
    depth: int


class Run(NamedTuple):
    losses: list[float]
    milliseconds: list[float]


def train(sizes: Sizes, steps: int, *, skips: bool) -> Run:
    """On pictures that show one of ten patterns under noise."""
    torch.manual_seed(0)
    device = torch.device(gems_dropout.device)
    shape = {"embed_dim": sizes.width, "depth": sizes.depth, "num_heads": max(sizes.width // 64, 1)}
    model = timm.models.VisionTransformer(
        sizes.image, 8, num_classes=CLASSES, init_values=0.1, drop_path_rate=RATE, **shape
    ).to(device)
    if skips:
        gems_dropout.fuse(model, skip_dropped=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    patterns = torch.randn(CLASSES, 3, sizes.image, sizes.image, device=device)
    run = Run([], [])
    for _ in trange(steps, desc="skipping" if skips else "stock"):
        started = time.perf_counter()
        labels = torch.randint(CLASSES, (sizes.batch,), device=device)
        images = patterns[labels] + 4 * torch.randn(sizes.batch, *patterns.shape[1:], device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.losses.append(loss.item())
        run.milliseconds.append((time.perf_counter() - started) * 1e3)
    if skips:
        print(gems_dropout.fusion_report(model))
    return run


def plot(runs: dict[str, Run], file: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    losses, times = figure.subplots(1, 2)
    for (name, run), style in zip(runs.items(), ("-", "--"), strict=True):
        losses.plot(run.losses, style, label=name)
        times.plot(run.milliseconds, style)
    losses.set(xlabel="step", ylabel="loss")
    times.set(xlabel="step", ylabel="step time, ms", ylim=(0, 2 * statistics.median(runs["stock"].milliseconds)))
    losses.legend()
    figure.savefig(file)


def main(arguments: list[str] | None = None) -> dict[str, Run]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tiny", action="store_true", help="a model that Triton's interpreter can train")
    parser.add_argument("--plot", type=Path, default=Path("skip_dropped.png"))
    options = parser.parse_args(arguments)
    sizes = Sizes(8, 16, 32, 2) if options.tiny else Sizes(256, 128, 384, 12)
    runs = {name: train(sizes, options.steps, skips=name != "stock") for name in ("stock", "skip_dropped=True")}
    for name, run in runs.items():
        print(f"{name}: last loss {run.losses[-1]:.4f}, median step {statistics.median(run.milliseconds):.1f} ms")
    plot(runs, options.plot)
    print(f"The plot is in {options.plot}.")
    return runs


if __name__ == "__main__":
    main()
