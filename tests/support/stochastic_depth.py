"""The libraries' stochastic depth, and blocks around it."""

import functools

import torch
from torch import nn

from fusing import vision_library

WIDTH = 24


def timms(p, **settings):
    return vision_library("timm").layers.DropPath(p, **settings)


def torchvisions(p, mode="row"):
    return vision_library("torchvision").ops.StochasticDepth(p, mode)


def transformers_copy(p):
    from transformers.models.beit.modeling_beit import BeitDropPath

    return BeitDropPath(p)


LIBRARIES = {
    "timm": timms,
    "timm, unscaled": functools.partial(timms, scale_by_keep=False),
    "torchvision": torchvisions,
    "torchvision, batch": functools.partial(torchvisions, mode="batch"),
    "transformers": transformers_copy,
}


class Parts(nn.Module):
    def __init__(self, library=timms, p=0.4):
        super().__init__()
        self.path, self.gamma = library(p), nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.first, self.norm, self.second = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)


class Plain(Parts):
    def forward(self, x, residual):
        return residual + self.path(x)


class Scaled(Parts):
    def forward(self, x, residual):
        return self.path(self.gamma * x) + residual


class PostNorm(Parts):
    def forward(self, x, residual):
        return self.norm(residual + self.path(x * self.gamma))


class PreNorm(Parts):
    def forward(self, x, residual):
        x = residual + self.path(self.first(x) * self.gamma)
        return x + self.second(self.norm(x))


class Residual(nn.Module):
    """`branch` is a module, or a function of the block and its input."""

    def __init__(self, branch=None, library=timms, p=0.5):
        super().__init__()
        self.dense, self.path, self.gamma = nn.Linear(WIDTH, WIDTH), library(p), nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.branch = branch or nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())

    def forward(self, x, *others):
        return x + self.path(self.gamma * self.branch(self.dense(x), *others))


class Does(nn.Module):
    """Calls `function(self, *arguments)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *arguments):
        return self.function(self, *arguments)
