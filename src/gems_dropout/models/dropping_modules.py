"""What a module's class name and attributes say about its dropout, where its code says nothing."""

import enum
import re

import torch

from gems_dropout.models.flag_reads import Purpose

_SUFFIX = r"(\d+[dD]?|V\d+|Nd|Layer)?$"
_DROPS = "(Dropout|DropPath|DropBlock|DropConnect|StochasticDepth)"
_ATTENDS = "(Attention|Attn|MHA)"
# With one of these, the flag also moves running statistics, skips layers or turns a cache off.
_OTHER_USES = ("track_running_stats", "layerdrop", "gradient_checkpointing")
_PROBABILITIES = ("p", "prob", "drop_prob", "dropout", "dropout_p", "attention_dropout")


class Role(enum.Enum):
    DROPS = enum.auto()  # Its flag means dropout and nothing else.
    ATTENDS = enum.auto()  # Its flag means dropout, except where its code shows another use.
    UNKNOWN = enum.auto()


def means_dropout(role: Role, purpose: Purpose) -> bool:
    """For one read of the flag."""
    return purpose is Purpose.DROPOUT or role is Role.DROPS or (role is Role.ATTENDS and Purpose.OTHER not in purpose)


def _is_named(module: torch.nn.Module, pattern: str) -> bool:
    return any(re.search(pattern, each.__name__) for each in type(module).__mro__)


def role_of_name(name: str) -> Role:
    """For a class in TorchScript. In eval, torch's encoder takes a path that has no dropout."""
    if re.search(_DROPS + _SUFFIX, name):
        return Role.DROPS
    return Role.ATTENDS if re.search(f"({_ATTENDS}|TransformerEncoder){_SUFFIX}", name) else Role.UNKNOWN


def role_of(module: torch.nn.Module) -> Role:
    """A name such as `AttentionPool` or `DropoutAddNorm` counts too, but not that of a whole network."""
    if any(hasattr(module, name) for name in _OTHER_USES):
        return Role.UNKNOWN
    if isinstance(module, torch.nn.RNNBase) or _is_named(module, _DROPS + _SUFFIX):
        return Role.DROPS
    if _is_named(module, _DROPS) and all(isinstance(each, torch.nn.Dropout) for each in module.children()):
        return Role.DROPS
    is_innermost_attention = (
        _is_named(module, _ATTENDS)
        and any("drop" in name for name in dir(module))
        and not any(_is_named(each, _ATTENDS) for each in module.modules() if each is not module)
    )
    return Role.ATTENDS if is_innermost_attention or _is_named(module, _ATTENDS + _SUFFIX) else Role.UNKNOWN


def has_positive_probability(module: torch.nn.Module) -> bool:
    if getattr(module, "num_layers", None) == 1 and isinstance(module, torch.nn.RNNBase):
        return False  # It drops between layers.
    return any(isinstance(p := getattr(module, name, None), float | int) and p > 0 for name in _PROBABILITIES)
