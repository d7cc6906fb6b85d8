"""`compare`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tqdm.auto import trange

from gems_dropout.backend.switch import all_registered_keys, use_gems
from gems_dropout.comparing.meters import Meter
from gems_dropout.comparing.results import COMPILED, Comparison, Side
from gems_dropout.comparing.rounds import STEPS, Rounds
from gems_dropout.fusion.installing import check_model, fuse, fusion_set_aside
from gems_dropout.fusion.marks import mark_of
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.targets import target


@contextlib.contextmanager
def _ours(model: torch.nn.Module, settings: dict[str, Any]) -> Iterator[None]:
    """What the program has switched on or fused stays as it is, unless there are settings."""
    with contextlib.ExitStack() as stack:
        if settings or not any(map(mark_of, model.modules())):
            stack.enter_context(fusion_set_aside(model))
            fuse(model, **settings)
        if not all_registered_keys():
            stack.enter_context(use_gems())
        yield


def _side_of(model: torch.nn.Module) -> Side:
    has_inductor = any(mark.record.settings.inductor for mark in map(mark_of, model.modules()) if mark)
    return Side("gems_dropout", None if has_inductor else "inductor=True")


def compare(model: torch.nn.Module, step: Callable[[], object], **fuse_settings: Any) -> Comparison:
    """Time `step()`, one training step of the model, with stock and with `fuse` and the backend, in turns.

    It runs 91 steps, which train the model as they would without this. The result prints as a table with a verdict.
    The backend's switch and the model's fusion are left as they were.
    """
    check_model(model)
    if not callable(step):
        raise TypeError(f"step must be a function that runs one training step, but got {type(step).__name__}")
    if lack := target.lack():
        return Comparison(f"nothing was compared, because {lack}")
    if any(map(torch_private.is_compiled, model.modules())):
        return Comparison(COMPILED)
    graphs, meter = torch_private.graphs_compiled(), functools.partial(Meter, [*model.parameters()])
    with _ours(model, fuse_settings), contextlib.closing(Rounds(_side_of(model))) as rounds:
        for _ in trange(STEPS, desc="comparing", leave=False):
            step()
            if torch_private.graphs_compiled() > graphs and torch_private.is_any_captured(model.parameters()):
                return Comparison(COMPILED)
            rounds.end_step(meter)
    return rounds.result()
