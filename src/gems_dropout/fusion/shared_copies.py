"""Copies of an input that may be a buffer. Those of sites in a row become one if it turns out to be none."""

import functools
import threading
import weakref
from typing import NamedTuple

import torch

from gems_dropout.runtime.private import torch_private


class _Copied(NamedTuple):
    input: weakref.ref
    version: int
    copy: weakref.ref


_latest = threading.local()


def _merge(copy: weakref.ref, earlier: weakref.ref, storage: weakref.ref) -> None:
    if (duplicate := copy()) is not None and (first := earlier()) is not None:
        duplicate.data = first


def mergeable_copy(input: torch.Tensor, site: object) -> torch.Tensor:
    """A buffer outlives the pass. What is freed sooner is an intermediate, which `site` has seen left alone."""
    copy, version = input.clone(), torch_private.version(input)
    earlier, sites = getattr(_latest, "copied", None), getattr(_latest, "sites", ())
    if earlier and earlier.input() is input and earlier.version == version and id(site) not in sites:
        merge = functools.partial(_merge, weakref.ref(copy), earlier.copy)
        vars(copy)["on_inputs_end"] = weakref.ref(input.untyped_storage(), merge)
        _latest.sites.add(id(site))
    else:
        _latest.copied, _latest.sites = _Copied(weakref.ref(input), version, weakref.ref(copy)), {id(site)}
    return copy
