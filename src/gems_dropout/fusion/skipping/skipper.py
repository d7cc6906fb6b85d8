"""Runs one branch of stochastic depth on the samples that will be kept, once that is known to change nothing.

The first call in each state runs whole, under observation. Each new number of samples is then rehearsed, and must do
the very same for each sample.
"""

import collections
import contextlib
import dataclasses
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gems_dropout.fusion.guards.attempts import UNSURE, factor_of
from gems_dropout.fusion.guards.callees import Found, unhooked, withheld
from gems_dropout.fusion.guards.journals import decided_in_forward
from gems_dropout.fusion.guards.objections import objection_to
from gems_dropout.fusion.patterns.drop_path import DROP_PATH, joined
from gems_dropout.fusion.records import NOT_DROPPING, Record
from gems_dropout.fusion.skipping.observing import Observation, casts_uncached
from gems_dropout.fusion.skipping.states import State
from gems_dropout.fusion.skipping.subsets import LEAST_SIZE, Subset
from gems_dropout.fusion.steps import IdentityStep, ScaleStep
from gems_dropout.fusion.unsure import Unsure
from gems_dropout.runtime.declining import NOT_PLAIN, Declined
from gems_dropout.runtime.generator import stocks_generator
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.targets import is_capturing, target
from gems_dropout.stock.foresight import kept_next
from gems_dropout.stock.sample_masks import RECIPES

MAX_STATES = 16  # that are remembered for one branch
NO_BRANCH = "its branch is not a stretch of its own code that makes only what is dropped"

_NONE_DROPPED = Declined("no sample is dropped")
_GOES_BY_SIZE = "its code goes by the number of samples"
_CHANGED = Declined("it did something new in its last call")

Function = Callable[..., Any]


@dataclasses.dataclass(slots=True)
class Whole:
    """The branch has run on all samples, and nothing after it has."""

    result: object


@dataclasses.dataclass
class _Proof:
    """What is known of the branch in one state."""

    objection: str | None = None
    trace: list | None = None  # None until it has been observed
    dtype: torch.dtype = torch.float32  # of its result
    sizes: set[int] = dataclasses.field(default_factory=set)  # that have been rehearsed
    nodes: int | None = None  # that a run adds to autograd's graph


@dataclasses.dataclass
class _Verdict:
    proof: _Proof
    subset: Subset | None = None  # Without one, the branch is to be observed.
    is_void: bool | None = None  # whether its run was thrown away, once that is known


def _batched(inputs: Sequence[object], residual: Tensor) -> list[int]:
    """The places of those that may have a part for each sample."""
    tensors = [(at, each) for at, each in enumerate(inputs) if isinstance(each, Tensor)]
    plain = [
        (at, each) for at, each in tensors if torch_private.is_plain_tensor(each) and each.device == residual.device
    ]
    return [at for at, each in plain if each.shape[:1] == residual.shape[:1]]


def _subset_of(inputs: Sequence[Any], residual: Tensor, subset: Subset) -> tuple[list, Tensor]:
    """And the residual that goes with them."""
    taken, batched, whole = [*inputs], _batched(inputs, residual), residual
    parts = {id(inputs[at]): inputs[at] for at in batched}
    for key, each in parts.items():
        if each is residual:
            whole, parts[key] = subset.split(residual)
        else:
            parts[key] = subset.of_tensor(each)
    for at in batched:
        taken[at] = parts[id(inputs[at])]
    return taken, whole


def _objection_to(steps: Sequence, inputs: Sequence[object]) -> Declined | None:
    *lead, drop, add = steps
    leads = [IdentityStep if type(each) is IdentityStep else ScaleStep for each in lead]
    if declined := objection_to([drop, add, *lead], (*DROP_PATH.kinds, *leads)):
        return declined
    residual = add.residual
    is_plain = torch_private.is_plain_tensor(residual) and target.serves(residual) and isinstance(inputs[0], Module)
    if not is_plain or not torch_private.is_plain_thread() or torch_private.has_function_mode():
        return NOT_PLAIN
    if is_capturing(residual.device):
        return Declined("a graph is being captured")
    if residual.dim() < 2 or len(residual) < LEAST_SIZE or not residual.numel():
        return Declined(f"it has fewer than {LEAST_SIZE} samples")
    return None if _batched(inputs, residual) else Declined("no input has the samples along its first dimension")


def _scale_of(lead: Sequence[object]) -> Tensor | None:
    return next((factor_of(each) for each in lead if type(each) is ScaleStep), None)


def _dropped_dtype(dtype: torch.dtype, scale: Tensor | None) -> torch.dtype:
    return dtype if scale is None else torch.promote_types(dtype, scale.dtype)


@contextlib.contextmanager
def _surviving() -> Iterator[None]:
    """For code on a subset. If it fails there, it still gets its chance on the whole batch."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception:
        pass


class Skipper:
    """If it declines, nothing has been drawn or written, and the twin runs the branch."""

    def __init__(self, record: Record, attributes: Collection[str] | None) -> None:
        self._record, self._attributes = record, attributes
        self._proofs: collections.OrderedDict[tuple, _Proof] = collections.OrderedDict()
        self._new_states = 0  # in a row

    def run(self, branch: Function, steps: Sequence, inputs: Sequence[Any]) -> Tensor | Whole | Declined:
        """`steps` follow the branch: perhaps a scale, then the drop and the sum. A tensor is that sum."""
        verdict, is_recomputing = decided_in_forward(self._record, lambda: self._decide(branch, steps, inputs))
        if isinstance(verdict, Declined):
            return verdict if is_recomputing else self.decline(verdict)
        steps = [*map(unhooked, steps)]
        outcome: Tensor | Declined = _CHANGED
        with torch_private.dispatch_modes_removed():
            if verdict.subset is None:
                result, found = self._observe(branch, inputs, steps[-1].residual)
                if not is_recomputing:
                    vars(verdict.proof).update(vars(found))
                    self._record.note_whole(id(self), Declined(found.objection) if found.objection else None)
                return Whole(result)
            generator = stocks_generator(verdict.subset.slots.device)
            state = generator.get_state()
            # A checkpoint ends its recomputation by raising.
            with contextlib.nullcontext() if is_recomputing and not verdict.is_void else _surviving():
                outcome = self._skip(branch, steps, inputs, verdict, state)
        if isinstance(outcome, Declined):
            generator.set_state(state)
            verdict.is_void = True
            vars(verdict.proof).update(vars(_Proof(None if outcome is _CHANGED else outcome.reason)))
            return self.decline(outcome)
        self._record.note(None)
        self._record.note_whole(id(self), None)
        return outcome

    def decline(self, declined: Declined = UNSURE) -> Declined:
        if declined not in (NOT_DROPPING, _NONE_DROPPED):
            self._record.note_whole(id(self), declined)
        return declined

    def unless_skipping(self, norm: Found) -> Found:
        """For the branch's norm, which an earlier kernel could take for all samples."""
        return norm if id(self) in self._record.why_whole else withheld("its branch skips samples", norm)

    def _proof_for(self, key: tuple) -> _Proof:
        proof = self._proofs.pop(key, None)
        self._new_states = 0 if proof else self._new_states + 1
        self._proofs[key] = proof = proof or _Proof()
        if len(self._proofs) > MAX_STATES:
            self._proofs.popitem(last=False)
        if self._new_states > MAX_STATES:  # Observing would slow every call.
            raise Declined("its shapes or its modules' attributes are new in each call")
        return proof

    def _decide(self, branch: Function, steps: Sequence, inputs: Sequence[Any]) -> _Verdict | Declined:
        if declined := _objection_to(steps, inputs):
            return declined
        try:
            return self._verdict(branch, steps, inputs)
        except Declined as declined:
            return Declined(declined.reason)  # Its traceback would keep the inputs alive.
        except Unsure:
            return UNSURE

    def _verdict(self, branch: Function, steps: Sequence, inputs: Sequence[Any]) -> _Verdict | Declined:
        *lead, drop, add = steps
        state, residual = State(inputs, self._attributes), add.residual
        if (proof := self._proof_for((state.key, residual.shape))).objection:
            return Declined(proof.objection)
        if proof.trace is None:
            return _Verdict(proof)
        with torch.no_grad():  # A recomputation does not come by here, so nothing may be saved.
            dtype = _dropped_dtype(proof.dtype, _scale_of(lead))
        is_kept = kept_next(residual.device, RECIPES[drop.recipe], dtype, drop.p, len(residual))
        if is_kept.all():
            return _NONE_DROPPED
        subset = Subset.of(is_kept, residual.device)
        if (size := len(subset.taken)) not in proof.sizes:
            with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing):
                taken, _ = _subset_of(inputs, residual, subset)
                rehearsal = Observation(taken, _batched(inputs, residual), state.tensors)
                with _surviving():
                    rehearsal.run(branch)
            proof.objection = rehearsal.objection or (None if rehearsal.trace == proof.trace else _GOES_BY_SIZE)
            proof.sizes.add(size)
        return Declined(proof.objection) if proof.objection else _Verdict(proof, subset)

    def _observe(self, branch: Function, inputs: Sequence[Any], residual: Tensor) -> tuple[object, _Proof]:
        before = State(inputs, self._attributes, minds_hooks=False)
        observation = Observation(inputs, _batched(inputs, residual), before.tensors)
        result, objection = observation.run(branch), observation.objection
        after = State(inputs, self._attributes, minds_hooks=False)
        if after.key != before.key or any(map(operator.is_not, after.tensors, before.tensors)):
            objection = "it changes the attributes of a module"
        elif not objection and result.shape != residual.shape:
            objection = "its residual does not have the shape of its result"
        return result, _Proof(objection) if objection else _Proof(None, observation.trace, result.dtype)

    def _skip(
        self, branch: Function, steps: Sequence, inputs: Sequence[Any], verdict: _Verdict, state: Tensor
    ) -> Tensor | Declined:
        """A global variable, say, may have changed what the branch does. Then its run is void."""
        *lead, drop, add = steps
        proof, subset, generator = verdict.proof, verdict.subset, stocks_generator(add.residual.device)
        assert subset
        taken, residual = _subset_of(inputs, add.residual, subset)
        nodes = torch_private.nodes_made()
        with casts_uncached():
            result = branch(*taken)
        nodes = torch_private.nodes_made() - nodes
        if verdict.is_void is None:
            proof.nodes = nodes if proof.nodes is None else proof.nodes
            is_alike = type(result) is Tensor and result.dtype == proof.dtype and nodes == proof.nodes
            verdict.is_void = not (is_alike and torch.equal(state, generator.get_state()))
        if verdict.is_void:
            return _CHANGED
        scale, add = _scale_of(lead), dataclasses.replace(add, residual=residual)
        total = joined(result, scale, drop, add, slots=subset.slots, samples=subset.samples)
        if not isinstance(total, Declined):
            recipe = RECIPES[drop.recipe]
            numbers = total.new_empty(recipe.count(len(total)), dtype=_dropped_dtype(result.dtype, scale))
            recipe.drawn(numbers, drop.p)  # The generator moves as the library's own draw moves it.
        return total
