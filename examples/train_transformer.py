"""Trains a small byte-level transformer on a text file. It is plain PyTorch and knows nothing of gems_dropout."""

import argparse
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
VOCABULARY = 256


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, p: float) -> None:
        super().__init__()
        self.heads = heads
        self.project_in = nn.Linear(width, 3 * width)
        self.dropout = nn.Dropout(p)
        self.project_out = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        future = x.new_full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
        weights = (query * query.shape[-1] ** -0.5 @ key.mT + future).softmax(-1)
        return self.project_out((self.dropout(weights) @ value).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, p: float) -> None:
        super().__init__()
        self.attention = Attention(width, heads, p)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.attention_norm, self.output_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(p)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.attention_norm(self.dropout(self.attention(x)) + x)
        hidden = self.dropout(F.gelu(self.widen(x)))
        return self.output_norm(self.dropout(self.narrow(hidden)) + x)


class Transformer(nn.Module):
    def __init__(self, options: argparse.Namespace, block: type[Block] = Block) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, options.width)
        self.positions = nn.Parameter(torch.randn(options.length, options.width) / 2)
        self.blocks = nn.Sequential(*[block(options.width, options.heads, options.p) for _ in range(options.layers)])
        self.head = nn.Linear(options.width, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions))


class Run(NamedTuple):
    losses: list[float]
    step_seconds: float
    peak_bytes: int | None


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--text", type=Path, help="by default, Python's own help pages")
    parser.add_argument("--p", type=float, default=0.1, help="the dropout probability")
    sizes = {"steps": 100, "batch": 64, "length": 512, "width": 512, "heads": 8, "layers": 4}
    if not ON_GPU:
        sizes = {"steps": 50, "batch": 8, "length": 32, "width": 64, "heads": 4, "layers": 2}
    for name, size in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=size, help=f"default: {size}")
    options = parser.parse_args()
    if options.text and not (options.text.is_file() and options.text.stat().st_size > options.length):
        parser.error(f"--text must be a file of more than {options.length} bytes")
    return options


def build(options: argparse.Namespace, block: type[Block] = Block) -> Transformer:
    torch.manual_seed(0)
    return Transformer(options, block).to(DEVICE, torch.bfloat16 if ON_GPU else torch.float32)


def train(model: Transformer, options: argparse.Namespace, label: str = "training") -> Run:
    text = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    windows = torch.tensor(list(text), device=DEVICE).unfold(0, options.length + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.15 / options.width)
    losses, seconds = [], []
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    for _ in (progress := tqdm(range(options.steps), desc=label)):
        started = time.perf_counter()
        batch = windows[torch.randint(len(windows), (options.batch,))]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return Run(losses, statistics.median(seconds), torch.cuda.max_memory_allocated() if ON_GPU else None)


def print_side_by_side(runs: dict[str, Run]) -> None:
    def row(label: str, cells: list[str]) -> None:
        print(f"{label:<20}" + "".join(f"{cell:>22}" for cell in cells))

    row("", list(runs))
    steps = len(next(iter(runs.values())).losses)
    for step in sorted({0, *(quarter * (steps - 1) // 4 for quarter in range(1, 5))}):
        row(f"loss at step {step + 1}", [f"{run.losses[step]:.7f}" for run in runs.values()])
    row("step time, ms", [f"{run.step_seconds * 1000:.2f}" for run in runs.values()])
    if ON_GPU:
        row("peak memory, MiB", [f"{run.peak_bytes / 2**20:.0f}" for run in runs.values()])


if __name__ == "__main__":
    options = parse_options(__doc__)
    print_side_by_side({DEVICE.type: train(build(options), options)})
