"""An encoder written by hand, with and without our fused modules."""

import torch
import torch.nn.functional as F
from torch import nn

import gems_dropout
from benchmark.cases import P
from benchmark.workloads import Workload


class EncoderLayer(nn.Module):
    """BERT-base's sizes, with SDPA and with dropout after the GELU too."""

    def __init__(self, fused: bool, width: int = 768, heads: int = 12) -> None:
        super().__init__()
        self.fused, self.heads = fused, heads
        self.project_in, self.project_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 4 * width, bias=not fused), nn.Linear(4 * width, width)
        self.activate = gems_dropout.nn.FusedDropoutBias(P, 4 * width, "gelu") if fused else nn.GELU()
        self.norms = nn.ModuleList(
            gems_dropout.nn.DropoutAddNorm(width, P, out_dtype=torch.float32) if fused else nn.LayerNorm(width)
            for _ in "12"
        )

    def add_norm(self, which: int, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return self.norms[which](x, residual) if self.fused else self.norms[which](F.dropout(x, P) + residual)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.project_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = self.add_norm(0, self.project_out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)), x)
        hidden = self.activate(self.widen(x))
        return self.add_norm(1, self.narrow(hidden if self.fused else F.dropout(hidden, P)), x)


def hand_written_encoder(*, fused: bool = False, compiled: bool = False) -> Workload:
    model, input = nn.Sequential(*[EncoderLayer(fused) for _ in range(12)]), torch.randn(32, 512, 768)
    for layer in model if compiled else ():
        layer.compile(dynamic=False)
    return Workload(model, lambda: model(input).sin().mean())
