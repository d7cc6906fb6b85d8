"""Tells the modules whose `training` flag means dropout and nothing else, in any library."""

import re

import torch

_SUFFIX = r"(\d+[dD]?|V\d+|Nd|Layer)?$"
_DROPS = "(Dropout|DropPath|DropBlock|DropConnect|StochasticDepth)"
_ATTENDS = "(Attention|Attn|MHA)"
# With one of these, the flag also moves running statistics, skips layers or turns a cache off.
_OTHER_USES = ("track_running_stats", "layerdrop", "gradient_checkpointing")
_PROBABILITIES = ("p", "prob", "drop_prob", "dropout", "dropout_p", "attention_dropout")


def _is_named(module: torch.nn.Module, pattern: str) -> bool:
    return any(re.search(pattern, each.__name__) for each in type(module).__mro__)


def drops_by_its_flag(module: torch.nn.Module) -> bool:
    if any(hasattr(module, name) for name in _OTHER_USES):
        return False
    if isinstance(module, torch.nn.RNNBase) or _is_named(module, f"({_DROPS}|{_ATTENDS}){_SUFFIX}"):
        return True
    # A name such as `AttentionPool` or `DropoutAddNorm`, but not that of a whole network.
    if _is_named(module, _DROPS):
        return not any(True for _ in module.children())
    return (
        _is_named(module, _ATTENDS)
        and any("drop" in name for name in dir(module))
        and not any(_is_named(each, _ATTENDS) for each in module.modules() if each is not module)
    )


def has_positive_probability(module: torch.nn.Module) -> bool:
    if getattr(module, "num_layers", None) == 1 and isinstance(module, torch.nn.RNNBase):
        return False  # It drops between layers.
    return any(isinstance(p := getattr(module, name, None), float | int) and p > 0 for name in _PROBABILITIES)
