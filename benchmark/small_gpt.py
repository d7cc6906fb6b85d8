"""A GPT as courses and papers' code write it."""

import math

import torch
from torch import nn

P = 0.1
MAX_LENGTH = 1024


class WrittenOut(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.project_in, self.project_out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.drop_weights, self.drop_output = nn.Dropout(P), nn.Dropout(P)
        self.register_buffer("is_future", torch.ones(MAX_LENGTH, MAX_LENGTH, dtype=torch.bool).triu(1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        length = x.shape[1]
        queries, keys, values = self.project_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = queries @ keys.transpose(-2, -1) / math.sqrt(keys.shape[-1])
        scores = scores.masked_fill(self.is_future[:length, :length], float("-inf"))
        weights = self.drop_weights(scores.softmax(-1))
        return self.drop_output(self.project_out((weights @ values).transpose(1, 2).flatten(2)))


class Sdpa(WrittenOut):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.project_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        p = self.drop_weights.p if self.training else 0.0
        mixed = nn.functional.scaled_dot_product_attention(*heads, dropout_p=p, is_causal=True)
        return self.drop_output(self.project_out(mixed.transpose(1, 2).flatten(2)))


class Block(nn.Module):
    def __init__(self, attention: nn.Module, width: int) -> None:
        super().__init__()
        self.first_norm, self.attention, self.second_norm = nn.LayerNorm(width), attention, nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(P))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.first_norm(x))
        return x + self.mlp(self.second_norm(x))
