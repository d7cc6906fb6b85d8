"""Compares inside a job that knows nothing of it, going by the job's optimizers."""

import sys
import traceback
from collections.abc import Callable
from types import FrameType

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gems_dropout.comparing.meters import Meter
from gems_dropout.comparing.results import COMPILED, Comparison
from gems_dropout.comparing.rounds import STEPS, Rounds
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.wording import counted

NO_STEPS = "nothing was compared, because no optimizer of torch.optim took a step"
CAPTURED = "nothing was compared, because the optimizer's step is captured in a CUDA graph"


def _is_nested(step: FrameType) -> bool:
    """One optimizer may call another. A pair of hooks could not count that, since an error skips the second."""
    return sum(frame.f_code is step.f_code for frame, _ in traceback.walk_stack(step)) > 1


class JobComparison:
    """A step ends when the first optimizer steps, and then each time that one steps for a second time."""

    def __init__(self, rounds: Rounds, announce: Callable[[Comparison], None]) -> None:
        self._rounds, self._announce = rounds, announce
        self.steps_done = 0
        self._stepped: set[int] = set()  # the optimizers' ids, since the last step ended
        self._is_over = self._has_compiled_step = False
        # It stays, and then does nothing: a hook that removed itself would break the optimizer's loop over them.
        register_optimizer_step_post_hook(self._after)

    def _after(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        if torch.compiler.is_compiling():
            self._has_compiled_step = True
            return
        if self._is_over or _is_nested(sys._getframe(1)):
            return
        if not self._stepped or id(optimizer) in self._stepped:
            self._stepped.clear()
            self._end_step(optimizer)
        self._stepped.add(id(optimizer))

    def _end_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.steps_done += 1
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if torch_private.is_any_captured(parameters):
            return self._end(Comparison(COMPILED))
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return self._end(Comparison(CAPTURED))
        self._rounds.end_step(lambda: Meter(parameters))
        if self._rounds.is_done:
            self._end(self._rounds.result())

    def _end(self, result: Comparison) -> None:
        self._rounds.close()
        self._is_over = True
        self._announce(result)

    def why_unfinished(self) -> str | None:
        if self._is_over:
            return None
        if self._has_compiled_step:
            return COMPILED
        if not (done := self.steps_done):
            return NO_STEPS
        return f"the job was too short to compare: it took {counted(done, 'optimizer step')}, and {STEPS} are needed"
