"""The options with which Inductor gives a graph eager's masks. Its global configuration is never changed."""

import functools
import hashlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from gems_dropout.compiled import ordering
from gems_dropout.compiled.origins import graph_modules
from gems_dropout.compiled.unpacking import replace_dropouts
from gems_dropout.runtime.plan import ALIGNMENT
from gems_dropout.runtime.private import inductor_private, torch_private
from gems_dropout.runtime.replayers.native import loading
from gems_dropout.runtime.targets import target

PACKAGE = Path(__file__).parents[1]


@functools.cache
def source_digest() -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(PACKAGE.rglob("*.py")))).hexdigest()


def _own_functions(module: GraphModule) -> dict[str, str]:
    """Those that the graph calls, as PyTorch's caches name them, each with what it depends on."""
    targets = [node.target for each in graph_modules(module) for node in each.graph.nodes]
    own = [each for each in targets if str(getattr(each, "__module__", None)).startswith("gems_dropout.")]
    return {f"{each.__module__}.{each.__name__}": source_digest() for each in own}


def options_for(module: GraphModule, inputs: list, ops: frozenset[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The given ones, and those that draw these ops' masks."""
    # Inductor's caches do not tell inputs apart by their alignment, on which a mask depends.
    offsets = [
        each.storage_offset() for each in inputs if isinstance(each, torch.Tensor) and each.layout == torch.strided
    ]
    alignments = [offset % ALIGNMENT if type(offset) is int else None for offset in offsets]
    key = repr((source_digest(), sorted(ops), target.device_type, loading.module is None, alignments))
    passes: dict[str, Any] = {
        "joint_custom_pre_pass": functools.partial(replace_dropouts, ops),
        "post_grad_custom_post_pass": ordering.keep_order,
    }
    return {
        **given,
        "fallback_random": True,  # Other random ops move the generator too, so they have to do it as in eager.
        "reorder_for_locality": False,  # It would move draws before their order is fixed.
        **inductor_private.with_cacheable(given, _own_functions(module)),
        **{name: inductor_private.with_pass(name, given, ours, key) for name, ours in passes.items()},
    }


@functools.cache
def is_available() -> bool:
    """The first call imports Inductor, and warns if need be."""
    missing = inductor_private.missing_names()
    if not missing and not torch_private.save_under_memory_budgets(ordering.marked_as_saved):
        missing = ["the partitioner's choose_saved_values_set"]
    if missing:
        warnings.warn(
            f"gems_dropout: Inductor draws masks of its own, and gets none of our kernels, because this PyTorch lacks "
            f"{', '.join(missing)}.",
            RuntimeWarning,
            stacklevel=1,
        )
    return not missing
