"""Protects an input that a kernel saves for backward and stock does not, so that the program may go on to write it.

A copy is always right, but would cost a large input all that fusing it gains. So a site saves copies until a backward
pass has shown that its inputs are left alone, and from then on checks that they still are.
"""

import functools
import weakref
from collections.abc import Callable

import torch

from gems_dropout.fusion.records import Record
from gems_dropout.fusion.shared_copies import mergeable_copy
from gems_dropout.runtime.declining import NOT_PLAIN, Declined
from gems_dropout.runtime.locks import fork_safe_lock
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.targets import awaited_item, is_capturing, target
from gems_dropout.runtime.versions import version_counter

MAX_BYTES_ALWAYS_COPIED = 2**20  # Up to here, sparing the copy would gain little.

Outcome = torch.Tensor | Declined
Run = Callable[[torch.Tensor], Outcome]


class _WithHistoryOf(torch.autograd.Function):
    """Each site gets a node of its own, so that gradients are summed in the order of a step that saves no copies."""

    @staticmethod
    def forward(ctx: object, input: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: object, *grads: torch.Tensor) -> tuple:
        return *grads, None


class _Trial:
    """An input beside its copy, until it is known whether the program wrote it. The graph owns it."""

    def __init__(self, input: torch.Tensor) -> None:
        self.input, self.watches = weakref.ref(input), set["Watch"]()
        self._alias, self._version = input.detach(), torch_private.version(input)
        self.copy = self._alias.clone()
        self._bytes = input.untyped_storage().nbytes()

    def is_unchanged(self) -> bool:
        """The values tell of a write through `.data` or NumPy."""
        alias = self._alias
        with torch_private.modes_suspended():
            is_whole = torch_private.version(alias) == self._version and alias.untyped_storage().nbytes() == self._bytes
            return is_whole and bool(awaited_item((alias == self.copy).all()))

    def is_abandoned(self) -> bool:
        return torch_private.has_one_tensor(self._alias.untyped_storage())

    def end(self) -> None:
        if _trials.pop(id(self), None):
            for watch in () if self.is_unchanged() else self.watches:
                watch.is_written = True
            del self.copy, self._alias


_trials: weakref.WeakValueDictionary[int, _Trial] = weakref.WeakValueDictionary()  # that have not ended
_lock = fork_safe_lock()


def _trial_of(input: torch.Tensor) -> _Trial:
    """Sites that read one tensor share its copy, and an input is let go once nobody can write it."""
    for trial in list(_trials.values()):
        if trial.input() is input and trial.is_unchanged():
            return trial
        if trial.is_abandoned():
            trial.end()
    trial = _Trial(input)
    _trials[id(trial)] = trial
    return trial


def _is_shown_to_others(input: torch.Tensor) -> bool:
    """Memory that another library owns, or NumPy has been shown, cannot be resized."""
    return not input.untyped_storage().resizable()


class Watch:
    """For one site."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self.is_written = self._has_been_tried = False

    def saving(self, input: torch.Tensor, run: Run, on_a_copy: Callable[[], Outcome] | None = None) -> Outcome:
        """`run(kept)`, which has the input's values and history. `on_a_copy()` is a quicker `run(input.clone())`."""
        if not torch.is_grad_enabled():
            return run(input)
        if not (target.serves(input) and torch_private.is_plain_thread()):
            return NOT_PLAIN
        needs_copy = self.is_written or input.nbytes <= MAX_BYTES_ALWAYS_COPIED or _is_shown_to_others(input)
        if needs_copy or (not self._has_been_tried and is_capturing(input.device)):
            return on_a_copy() if on_a_copy else run(input.clone())
        if self._has_been_tried and not torch_private.base_of(input).grad_fn:
            return run(mergeable_copy(input, self))
        if self._has_been_tried:
            in_backward = functools.partial(self._check, version_counter(input), torch_private.version(input))
            outcome = run(input)
        else:
            with _lock:
                trial = _trial_of(input)
                trial.watches.add(self)
                copy = _WithHistoryOf.apply(input, trial.copy)
            outcome, in_backward = run(copy), functools.partial(self._conclude, trial)
        if isinstance(outcome, torch.Tensor) and outcome.grad_fn:
            outcome.grad_fn.register_prehook(in_backward)
        return outcome

    def _conclude(self, trial: _Trial, grads: object) -> None:
        with _lock:
            trial.end()
        torch_private.after_backward(self._end_trials)

    def _end_trials(self) -> None:
        """Those of forward passes that await their backward too, since a checkpoint may yet recompute them."""
        with _lock:
            for trial in [each for each in _trials.values() if self in each.watches]:
                trial.end()
        self._has_been_tried = True

    def _check(self, version: Callable[[], int], saved_version: int, grads: object) -> None:
        """Autograd makes no such check under saved-tensor hooks."""
        if version() != saved_version:
            self.is_written, name = True, self._record.name
            raise RuntimeError(
                f"gems_dropout: the fused module {name!r} saved its dropout's input, which was changed in place before "
                "backward. No earlier step did that, so no copy was kept and this backward pass is void. Later steps "
                f"keep one. To rule this out, call fuse(model, exclude=[{name!r}])"
            )
