"""Modules whose `forward(self, s, v)` has a given body, for scores `s` and values `v`."""

import textwrap

import torch

from fusing import module_from, seeded
from helpers import values

NAME = "softmax, dropout, matmul"
SHAPE = (2, 3, 10, 24)

_SOURCE = """
import math
import weakref

import torch
import torch.nn.functional as F
from torch import nn


def attend(scores, values, mask, dropout=None, scale=0.5):
    scores = scores * scale
    if mask is not None:
        scores = scores.masked_fill(mask, -1e4)
    weights = scores.softmax(dim=-1)
    if dropout is not None:
        weights = dropout(weights)
    return torch.matmul(weights, values)


def pick(function):
    return function


TABLE = {{"plain": attend}}


class Tools:
    attend = staticmethod(attend)


class Attention(nn.Module):
    def __init__(self, batch, heads, queries, keys):
        super().__init__()
        self.drop, self.softmax, self.same = nn.Dropout(0.2), nn.Softmax(dim=-1), nn.Identity()
        self.bias = nn.Parameter(torch.randn(heads, queries, keys))
        self.register_buffer("padding", torch.randn(batch, 1, 1, keys))
        self.register_buffer("future", torch.ones(queries, keys, dtype=torch.bool).triu(keys // 2 + 1))

    def forward(self, s, v):
{body}
"""


def attention_from(body, file, shape=SHAPE):
    return seeded(module_from(_SOURCE.format(body=textwrap.indent(body, " " * 8)), file).Attention, *shape)


def operands(shape=SHAPE, dtype=torch.float32, width=8):
    return values(*shape, dtype=dtype), values(*shape[:2], shape[3], width, dtype=dtype, seed=1)


def steps_left_to_stock(model):
    """The aten ops of one forward that take a tensor as large as the scores. A mode would make the fusion fall back."""
    scores, rows = operands()
    model(scores, rows)  # It is captured for inputs that need no gradient.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        model(scores, rows)
    outermost = [each for each in profile.events() if each.name.startswith("aten::") and not each.cpu_parent]
    large = [
        each for each in outermost if any(torch.Size(size).numel() == scores.numel() for size in each.input_shapes)
    ]
    return {each.name.removeprefix("aten::") for each in large} - {"detach", "view"}
