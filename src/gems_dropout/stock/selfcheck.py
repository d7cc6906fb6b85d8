"""Compares each kind of call with stock before serving it, because stock's stream varies by version and vendor."""

import collections
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from gems_dropout.ops.common.redrawing import Keeps, Serving
from gems_dropout.rng.stock_stream import Revision
from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.generator import reserve
from gems_dropout.runtime.locks import fork_safe_lock
from gems_dropout.runtime.plan import Draw, Plan
from gems_dropout.runtime.replayers import callers
from gems_dropout.runtime.replayers.loaded_plan import draft_for
from gems_dropout.runtime.replayers.native import loading
from gems_dropout.runtime.replayers.planned_function import PlannedFunction
from gems_dropout.runtime.targets import AnyGenerator, target
from gems_dropout.stock import attention_probes, probes
from gems_dropout.stock.attention_probes import AttentionKind
from gems_dropout.stock.probes import Kind
from gems_dropout.stock.table import OPS, AtenOp

MAX_CALLS_BETWEEN_TRIES = 1024
ATTENTION_TRIES = 3

AnyKind = Kind | AttentionKind

verdicts: dict[AnyKind, Revision | Declined] = {}
_calls_unchecked: collections.Counter[AnyKind] = collections.Counter()
_warned: set[torch.device] = set()
_lock = fork_safe_lock()


def _plan(source: int, name: str, revision: int, *arguments: object) -> Plan:
    draft, (_, _, _, *described) = draft_for(source, name, revision, *arguments)
    draft.chip = target.own_chip(draft.device)
    return OPS[name].plan(draft, Serving(Revision(revision), Keeps.NOTHING), *described)


_replay = PlannedFunction("self_check", lambda *call: _plan(*call)._replace(advance=0), counted=(), builds=False)


def _matching_revision(kind: Kind, stock: str, replay: Callable[..., object]) -> Revision | None:
    def call(revision: int, generator: AnyGenerator, arguments: tuple) -> object:
        advance = _plan(0, kind.op.name, revision, *arguments).advance
        results = replay(Draw(*reserve(kind.device, advance, generator)), kind.op.name, revision, *arguments)
        if isinstance(results, Declined):
            raise Declined(results.reason)
        return results

    for revision in Revision:
        if probes.fingerprint(kind, functools.partial(call, revision.value)) == stock:
            return revision
    return None


def _plan_attention(source: int, *arguments: Any) -> Plan:
    draft, (_, *described) = draft_for(source, *arguments)
    draft.chip = target.own_chip(draft.device)
    return attention_probes.plan_probe(draft, *described)


_replay_attention = PlannedFunction(
    "self_check", lambda *call: _plan_attention(*call)._replace(advance=0), counted=(), builds=False
)


def _attention_matches(kind: AttentionKind) -> bool:
    def attend(generator: AnyGenerator, *factors: torch.Tensor) -> torch.Tensor:
        advance = _plan_attention(0, kind.backend.value, *factors).advance
        output = _replay_attention(Draw(*reserve(kind.device, advance, generator)), kind.backend.value, *factors)
        if isinstance(output, Declined):
            raise Declined(output.reason)
        return output

    ours = attention_probes.fingerprint(kind, attend)
    if not target.has_stock:
        return ours == probes.recorded()["fingerprints"][kind.name]
    stock = functools.partial(attention_probes.call_stock, kind.backend)
    try:  # Another thread's draw may fall into a try.
        return any(attention_probes.fingerprint(kind, stock) == ours for _ in range(ATTENTION_TRIES))
    except RuntimeError as error:  # Stock itself does not take such a call.
        if _is_out_of_memory(error):
            raise
        return False


def _is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def _compare(kind: AnyKind) -> tuple[Revision | None, bool]:
    """The revision that gives stock's bits and offset, and whether only the Python replayer gave them."""
    callers.want_stock(True)
    if isinstance(kind, AttentionKind):  # Its streams have had one revision.
        return Revision.BLOCK_PER_VISIT if _attention_matches(kind) else None, False
    stock = probes.stock_fingerprint(kind)
    revision = _matching_revision(kind, stock, _replay)
    if revision is not None or loading.module is None:
        return revision, False
    revision = _matching_revision(kind, stock, _replay.in_python)
    return revision, revision is not None


def probe(kind: AnyKind) -> Revision | Declined:
    """It runs in a new thread, which none of the caller's hooks, modes and streams reach."""
    outcomes: list = []

    def compare() -> None:
        try:
            outcomes.append(_compare(kind))
        except Exception as error:
            outcomes.append(error)

    # An executor would refuse work once the main thread has ended.
    thread = threading.Thread(target=compare, name="gems_dropout self-check")
    thread.start()
    thread.join()
    if isinstance(outcomes[0], Declined):
        return Declined(outcomes.pop().reason)
    if isinstance(outcomes[0], Exception):
        raise outcomes.pop()  # Left in the list, it would hold itself and the probe's tensors through its traceback.
    revision, is_native_wrong = outcomes[0]
    if is_native_wrong:
        loading.retire(f"it failed the self-check for {kind.name}")
    return Declined(reasons.MISMATCH) if revision is None else revision


def _warn_of_mismatch(kind: AnyKind) -> None:
    # Once for each device: a handed-back `dropout` reaches `native_dropout`, which mismatches for the same cause.
    if kind.device not in _warned:
        _warned.add(kind.device)
        name = kind.name if isinstance(kind, AttentionKind) else kind.op.name
        warnings.warn(
            f"gems_dropout: this PyTorch's {name} gives other bits than ours for {kind.dtype} on "
            f"{kind.device}, so such calls go to stock. `gems-dropout check` lists every op that differs.",
            RuntimeWarning,
            stacklevel=1,
        )


def _try_probing(kind: AnyKind) -> None:
    """While memory is short, tries grow rarer."""
    calls = _calls_unchecked[kind] + 1
    if calls.bit_count() == 1 or calls % MAX_CALLS_BETWEEN_TRIES == 0:
        try:
            verdicts[kind] = probe(kind)
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
    if kind not in verdicts:
        _calls_unchecked[kind] = calls
    elif getattr(verdicts[kind], "reason", None) == reasons.MISMATCH:
        _warn_of_mismatch(kind)


def revision_of(kind: AnyKind, *, may_probe: bool) -> Revision:
    """After probing the kind if need be. Unless that has found a revision, the call is declined."""
    if kind not in verdicts and may_probe:
        with _lock:
            if kind not in verdicts:
                _try_probing(kind)
    if kind not in verdicts:
        raise Declined(reasons.POSTPONED if may_probe else reasons.GRAPH_CAPTURE, is_lasting=False)
    if isinstance(verdict := verdicts[kind], Declined):
        raise Declined(verdict.reason)
    return verdict


def has_failed(op: AtenOp, device: torch.device, dtype: torch.dtype) -> bool:
    """For a compiler, which has to know before any call. The widest vectors stand for the rest."""
    kind = max((each for each in probes.kinds_of(op, device) if each.dtype == dtype), key=lambda each: each.width)
    try:
        revision_of(kind, may_probe=True)
    except Declined as declined:
        return declined.is_lasting
    return False
