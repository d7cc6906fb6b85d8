"""What is known of each module that `fuse` has seen. It is kept apart, so that the module's own state has no mark."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.targets import target

NOT_DROPPING = Declined("nothing was dropped, as in eval or at p = 0")
_IN_THE_REPORT = {
    reasons.NOT_PLAIN: f"its tensors are not plain {target.device_type} tensors, or a mode or transform is active"
}


class Fusion(NamedTuple):
    """A module's fused `forward` and the names of its patterns, or else the reason why it has none."""

    forward: Callable | None = None
    patterns: tuple[str, ...] = ()
    reason: str | None = None
    original: object = None  # the `forward` that this was made from
    type_tested: frozenset[int] = frozenset()  # the ids of the modules whose exact class that `forward` looks at


@dataclasses.dataclass
class Record:
    fusion: Fusion
    last_fallback: str | None = None
    fused_calls: int = 0
    unfused_calls: int = 0
    kernels_run: int = 0
    kernels_missed: int = 0

    def note(self, declined: Declined | None) -> None:
        """A kernel ran, or was declined. A dropout that is off needs none, so that is no miss."""
        if declined is None:
            self.kernels_run += 1
        elif declined is not NOT_DROPPING:
            self.kernels_missed += 1
            self.last_fallback = _IN_THE_REPORT.get(declined.reason, declined.reason)

    def call(self, original: Callable, module: torch.nn.Module, arguments: tuple, keywords: dict) -> object:
        forward, run, missed = self.fusion.forward, self.kernels_run, self.kernels_missed
        if forward is None or not module.training:
            forward = original
        elif original is not self.fusion.original:
            forward = original
            self.note(Declined("its class's forward has been replaced: call fuse() again"))
        has_returned = False
        try:
            result = forward(module, *arguments, **keywords)
            has_returned = True
            return result
        finally:  # A checkpoint ends its recomputation by raising, perhaps before any kernel is noted.
            if self.kernels_missed > missed:
                self.unfused_calls += 1
            elif self.kernels_run > run:
                self.fused_calls += 1
            elif has_returned:
                self.unfused_calls += 1
                self.last_fallback = NOT_DROPPING.reason


records: dict[int, Record] = {}  # by the module's id, which is quicker than a weak key


def remember(module: torch.nn.Module, record: Record) -> Record:
    """For as long as the module lives."""
    if id(module) not in records:
        weakref.finalize(module, records.pop, id(module), None).atexit = False
    records[id(module)] = record
    return record
