"""`fused_code`."""

import re

import torch

from gems_dropout.fusion.installing import check_model
from gems_dropout.fusion.marks import mark_of
from gems_dropout.fusion.reporting.report import shared_names


def fused_code(model: torch.nn.Module) -> str:
    """The graphs that the model's modules ran last, as Python. Modules that ran the same one share its listing."""
    check_model(model)
    names_by_text: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if (mark := mark_of(module)) and mark.graph and not mark.record.reason:
            names_by_text.setdefault(re.sub(r";  \w+( = \w+)* = None", "", mark.graph.text).strip(), []).append(name)
    listings = [f"# {', '.join(shared_names(names))}\n{text}" for text, names in names_by_text.items()]
    return "\n\n".join(listings) or "# No module has run a graph yet."
