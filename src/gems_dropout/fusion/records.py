"""What the report says of each module that `fuse` has seen. A record leads to no module, class or function."""

import dataclasses
from collections.abc import Callable

from gems_dropout.fusion.droppings import Dropping
from gems_dropout.fusion.settings import DEFAULTS, Settings
from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.targets import target

NOT_DROPPING = Declined("nothing was dropped, as at p = 0")
_IN_THE_REPORT = {
    reasons.NOT_PLAIN: f"its tensors are not plain {target.device_type} tensors, or a mode or transform is active"
}


@dataclasses.dataclass(eq=False)
class Record:
    name: str = ""  # the module's in the model that was fused
    settings: Settings = DEFAULTS
    patterns: tuple[str, ...] = ()
    reason: str | None = None  # why the module as a whole is not fused
    droppings: tuple[Dropping, ...] = ()
    is_automatic: bool = False  # `gems-dropout run` has fused it, and the program has not.
    is_joined: bool = False  # Its last dropout is part of a pattern of its parent's.
    why_whole: dict[int | None, str] = dataclasses.field(default_factory=dict)  # for each branch that skips nothing
    last_fallback: str | None = None
    fallback_place: str | None = None
    fused_calls: int = 0
    unfused_calls: int = 0
    eval_calls: int = 0
    kernels_run: int = 0
    kernels_missed: int = 0

    def note(self, declined: Declined | None, place: str | None = None) -> None:
        """A kernel ran, or was declined. A dropout that is off needs none, so that is no miss."""
        if declined is None:
            self.kernels_run += 1
        elif declined is not NOT_DROPPING:
            self.kernels_missed += 1
            self.last_fallback, self.fallback_place = _IN_THE_REPORT.get(declined.reason, declined.reason), place

    def note_whole(self, branch: int, declined: Declined | None) -> None:
        """Why that branch computed its dropped samples, or that it need not."""
        if declined is None:
            self.why_whole.pop(branch, None)
        else:
            self.why_whole[branch] = _IN_THE_REPORT.get(declined.reason, declined.reason)

    def reach(self, pattern: str) -> "Record":
        """A call has come to that pattern, which may not have been foreseen."""
        if pattern not in self.patterns:
            self.patterns, self.reason = (*self.patterns, pattern), None
        return self

    def note_idle_call(self) -> None:
        if self.patterns:
            self.unfused_calls += 1
            self.last_fallback = self.last_fallback or NOT_DROPPING.reason

    def counting(self, forward: Callable[..., object]) -> Callable[..., object]:
        def counted(*arguments: object, **keywords: object) -> object:
            run, missed, has_returned = self.kernels_run, self.kernels_missed, False
            try:
                result = forward(*arguments, **keywords)
                has_returned = True
                return result
            finally:  # A checkpoint ends its recomputation by raising, perhaps before any kernel is noted.
                if self.kernels_missed > missed:
                    self.unfused_calls += 1
                elif self.kernels_run > run:
                    self.fused_calls += 1
                elif has_returned:
                    self.note_idle_call()

        return counted


records: dict[int, Record] = {}  # by the module's id, for as long as it lives
