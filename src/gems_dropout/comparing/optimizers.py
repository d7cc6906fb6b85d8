"""Compares inside a job that knows nothing of it, going by the job's optimizers."""

import dataclasses
import sys
import traceback
from collections.abc import Callable
from types import FrameType

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gems_dropout.comparing.meters import Meter
from gems_dropout.comparing.results import COMPILED, Comparison
from gems_dropout.comparing.rounds import LEAST_STEPS, STEPS, Rounds
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.wording import counted

NO_STEPS = "nothing was compared, because no optimizer of torch.optim took a step."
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
        if result.is_slower:
            self._rounds.switch_to_stock()
            result = dataclasses.replace(
                result, verdict=f"{result.verdict} Since it is slower, the job goes on with stock."
            )
        self._announce(result)

    def so_far(self) -> str | None:
        """For a job that has ended: what its steps show, or why they show nothing. None if that was announced."""
        if self._is_over:
            return None
        if self._has_compiled_step or not self.steps_done:
            return f"{COMPILED}." if self._has_compiled_step else NO_STEPS
        took = f"the job took {counted(self.steps_done, 'optimizer step')}"
        if self.steps_done < LEAST_STEPS:
            return f"nothing was compared, because {took}, and a first figure needs {LEAST_STEPS}."
        return f"a step of this job, roughly, since {took} of the {STEPS} that comparing needs\n{self._rounds.result()}"
