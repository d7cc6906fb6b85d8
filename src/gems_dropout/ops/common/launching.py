"""Makes an aten op's planner a launcher that anyone can call, and checks its arguments in stock's words."""

from collections.abc import Callable
from typing import Any

import torch

from gems_dropout.ops.common.redrawing import Keeps, Serving
from gems_dropout.rng.stock_stream import Revision
from gems_dropout.runtime import language, reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import FLOAT_TYPES
from gems_dropout.runtime.plan import Draft, Plan
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.replayers.callers import as_stock
from gems_dropout.runtime.replayers.loaded_plan import draft_for
from gems_dropout.runtime.replayers.native import loading
from gems_dropout.runtime.replayers.planned_function import PlannedFunction
from gems_dropout.runtime.targets import target

_revisions: dict[torch.device, Revision] = {}


def check_atens_p(p: float) -> None:
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")


def check_memory(name: str, tensor: torch.Tensor) -> None:
    if language.absence:
        raise RuntimeError(f"the launchers run kernels, but {language.absence}. gems_dropout.functional needs none")
    if not target.serves(tensor):
        raise RuntimeError(
            f"{name} is on {tensor.device}, but the kernels run on {target.device_type} tensors here "
            "(TRITON_INTERPRET=1 selects the CPU)"
        )
    if not torch_private.is_plain_tensor(tensor):
        raise RuntimeError(f"{name} must be an ordinary strided tensor, not a subclass, sparse, nested or negated one")


def check_input(name: str, tensor: torch.Tensor) -> None:
    check_memory(name, tensor)
    if tensor.dtype not in FLOAT_TYPES:
        raise RuntimeError(f"{name} must be a floating-point tensor of 16, 32 or 64 bits, but got {tensor.dtype}")


def check_circumstances(draft: Draft) -> None:
    """Decline unless a plan may stand in for stock's op on this thread now."""
    if not torch_private.is_plain_thread():
        raise Declined(reasons.TRANSFORM)
    if draft.is_captured and loading.module is None:
        raise Declined(reasons.GRAPH_CAPTURE)  # Python cannot read the generator's offset during capture.


def _stocks_revision(draft: Draft) -> Revision:
    """The later one reserves eight words for a vector of eight."""
    if target.has_stock and draft.device not in _revisions:
        if draft.is_captured:
            raise Declined(reasons.GRAPH_CAPTURE, is_lasting=False)
        generator = target.new_generator(draft.device, seed=0, offset=0)
        as_stock(torch.ops.aten._fused_dropout, torch.empty(8, dtype=torch.half, device=draft.device), 0.5, generator)
        _revisions[draft.device] = Revision.PACKED if generator.get_offset() == 8 else Revision.BLOCK_PER_VISIT
    return _revisions.get(draft.device, Revision.BLOCK_PER_VISIT)


class Launcher:
    """Runs `planner(draft, serving, *arguments)` for aten's arguments, or aten's own op if the call is declined."""

    def __init__(self, aten_name: str, planner: Callable[..., Plan]) -> None:
        self._aten_name, self._planner = aten_name, planner
        self._planned = PlannedFunction(aten_name, self._decide, builds=False)

    def _decide(self, *arguments: object) -> Plan:
        draft, (_, input, *rest) = draft_for(*arguments)
        check_circumstances(draft)
        serving = Serving(_stocks_revision(draft), Keeps.DRAW if input.needs_grad else Keeps.NOTHING)
        return self._planner(draft, serving, input, *rest)

    def __call__(self, *arguments: object, generator: torch.Generator | None = None) -> Any:
        result = self._planned(generator, *arguments)
        return getattr(torch.ops.aten, self._aten_name)(*arguments) if type(result) is Declined else result
