"""The small model that the recipes train, and the line with which each rank ends."""

import os

import torch

import gems_dropout

STEPS = 3


def model() -> torch.nn.Sequential:
    return torch.nn.Sequential(*[torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(2)])


def batches() -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(torch.randn(4 * STEPS, 6, 16), batch_size=4)


def loss(output: torch.Tensor) -> torch.Tensor:
    return output[..., 0].square().mean()


def print_triton_calls() -> None:
    calls = sum(op.triton_calls for op in gems_dropout.stats().values())
    print(f"rank {os.environ.get('LOCAL_RANK', 0)}: Triton ran {calls} calls\n", end="", flush=True)
