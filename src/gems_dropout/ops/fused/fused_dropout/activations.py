"""The activations of `fused_dropout` and their derivatives, in plain operations."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from gems_dropout.ops.common.checks import check_choice
from gems_dropout.ops.fused.fused_dropout import activation_constants as constants


def _smelu_slope(x: torch.Tensor) -> torch.Tensor:
    return ((x + constants.SMELU_BETA) / (2 * constants.SMELU_BETA)).clamp(0, 1)


def _silu_slope(x: torch.Tensor) -> torch.Tensor:
    gate = x.sigmoid()
    return gate * (1 + x * (1 - gate))


def activated(x: torch.Tensor, name: str) -> torch.Tensor:
    """An empty name means none. TorchScript compiles this, so it is no table."""
    if name == "relu":
        return F.relu(x)
    if name == "leaky_relu":
        return F.leaky_relu(x, constants.LEAK)
    if name == "gelu" or name == "gelu_tanh":
        return F.gelu(x, approximate="none" if name == "gelu" else "tanh")
    if name == "silu":
        return F.silu(x)
    if name == "squared_relu":
        return x.relu().square()
    if name == "star_relu":
        return x.relu().square() * constants.STAR_SCALE + constants.STAR_SHIFT
    if name == "smelu":
        return torch.where(x >= constants.SMELU_BETA, x, _smelu_slope(x).square() * constants.SMELU_BETA)
    if name != "":
        raise ValueError(f"unknown activation: {name}")
    return x


# Each is itself differentiable, for double backward.
SLOPES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": lambda x: torch.ones_like(x).masked_fill(x <= 0, 0),
    "leaky_relu": lambda x: torch.full_like(x, constants.LEAK).masked_fill(x > 0, 1),
    "gelu": lambda x: torch.ops.aten.gelu_backward(torch.ones_like(x), x),
    "gelu_tanh": lambda x: torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate="tanh"),
    "silu": _silu_slope,
    "squared_relu": lambda x: 2 * x.relu(),
    "star_relu": lambda x: x.relu() * (2 * constants.STAR_SCALE),
    "smelu": _smelu_slope,
}
ACTIVATIONS = tuple(SLOPES)
# As transformers and others spell them. The empty name is the op's word for none.
ACTIVATION_ALIASES = {
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"),
    "gelu_python": "gelu",
    "swish": "silu",
    "relu2": "squared_relu",
    "linear": "",
}


def activation_named(name: str | None) -> str:
    """The op's word for it."""
    if name is None:
        return ""
    check_choice("activation", name, [*ACTIVATIONS, *ACTIVATION_ALIASES])
    return ACTIVATION_ALIASES.get(name, name)
