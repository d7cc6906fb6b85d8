"""The one private name of transformers that the package knows. It only serves a guess."""

import torch


def attention_implementation(module: torch.nn.Module) -> str | None:
    """That which the module's config asks for, such as "eager" or "sdpa"."""
    config = vars(module).get("config")
    return getattr(config, "_attn_implementation", None) if type(config).__module__.startswith("transformers") else None
