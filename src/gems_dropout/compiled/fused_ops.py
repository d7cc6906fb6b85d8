"""Makes `torch.library` ops on stock's mask from a fused op's description, for Inductor to call.

Each direction is a pure function of a drawn seed and offset, and its schema is that of its call's fields.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gems_dropout.compiled.draws import (
    ATTENTION_STREAMS,
    DRAW_STATE,
    PLANNED_FIELDS,
    SCHEMA,
    Dropped,
    define,
    keep_from,
    mask_for,
)
from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.description import Direction, Drop, FusedOp, KernelCall, Result, Results
from gems_dropout.ops.fused.dropout_attention import DROPOUT_ATTENTION
from gems_dropout.ops.fused.dropout_attention.laid_out import LaidOutBackward, LaidOutCall
from gems_dropout.ops.fused.dropout_attention.written_out import WrittenOutBackward, WrittenOutCall
from gems_dropout.ops.fused.lora_linear import LORA_LINEAR, LoraBackward, LoraCall
from gems_dropout.ops.fused.planning import PendingBackward, plan_direction
from gems_dropout.rng.mask import Mask, State
from gems_dropout.rng.stock_stream import StockPattern
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import cast
from gems_dropout.runtime.plan import ALIGNMENT, Ints, Plan, TensorSpec
from gems_dropout.runtime.replayers.loaded_plan import draft_for
from gems_dropout.runtime.replayers.planned_function import PlannedFunction
from gems_dropout.tiling.strides import row_major

_TYPES: dict[Any, str] = {T: "Tensor", bool: "bool", float: "float", torch.dtype: "ScalarType", Ints: "SymInt[]"}  # type: ignore[misc]
_TYPES |= {kind | None: f"{name}?" for kind, name in _TYPES.items()}
_MASK_SCHEMA = "Tensor? state, " + re.sub(r"(\w+)(,|$)", r"mask_\1\2", SCHEMA)
_MASK_FIELDS = len(Dropped._fields)


def _scale(dropped: Dropped) -> float:
    return 1 / (1 - dropped.probability if dropped.op in ATTENTION_STREAMS else dropped.probability)


def _results(call: Any) -> Sequence[Result | None]:
    specs = {name: TensorSpec.of_fake(-1, each) for name, each in vars(call).items() if isinstance(each, Tensor)}
    return call.replaced(**specs).results()


def _empty(call: KernelCall, device: torch.device) -> list[Tensor | None]:
    def empty(result: Result) -> Tensor:
        strides = result.strides or row_major(result.shape)
        return torch.empty_strided(result.shape, strides, dtype=result.dtype, device=device)

    return [each and empty(each) for each in _results(call)]


class _Direction:
    """Its op gives those results that the call makes. Without a state nothing is dropped."""

    def __init__(self, name: str, direction: Direction, call: type) -> None:
        self._direction, self.call = direction, call
        self._planned = PlannedFunction(name, self._decide, builds=False)
        fields = ", ".join(f"{_TYPES[each.type]} {each.name}" for each in dataclasses.fields(call))
        self._op = define(f"{name}({_MASK_SCHEMA}, {fields}) -> Tensor[]", self._run, self._fake, is_random=False)

    def __call__(self, state: Tensor | None, dropped: Dropped, call: KernelCall) -> Results[Tensor]:
        described = _results(call)
        made = iter(self._op(state, *dropped, *call.flat()) if any(described) else ())
        return [each and next(made) for each in described]

    def _decide(self, *arguments: object) -> Plan:
        draft, (_, state, *fields) = draft_for(*arguments)
        fields = [tuple(each) if type(each) is list else each for each in fields]
        dropped = Dropped(*fields[:PLANNED_FIELDS], device=draft.device, site=0)  # type: ignore[misc]
        if state:
            mask = mask_for(draft, dropped).again(state)._replace(scale=_scale(dropped))
        else:
            mask = Mask(StockPattern(tuple(dropped.strides), threads=1), State())
        results = plan_direction(self._direction, draft, mask, self.call(*fields[PLANNED_FIELDS:]))
        return draft.finish(*filter(None, results))._replace(advance=0)

    def _run(self, state: Tensor | None, *arguments: Any) -> list[Tensor]:
        dropped, fields = Dropped(*arguments[:_MASK_FIELDS]).settled(), arguments[_MASK_FIELDS:]
        results = self._planned(None, state, *dropped[:PLANNED_FIELDS], *fields)
        if type(results) is not Declined:
            return [*results] if type(results) is tuple else [results]
        call, drop = self.call(*fields), Drop(None if state is None else keep_from(state, dropped), _scale(dropped))
        with torch.autocast(dropped.device.type, enabled=False):
            pairs = zip(_empty(call, dropped.device), call.formula(drop), strict=True)
            return [result.copy_(value) for result, value in pairs if result is not None]

    def _fake(self, state: Tensor | None, *arguments: Any) -> list[Tensor]:
        results = _empty(self.call(*arguments[_MASK_FIELDS:]), Dropped(*arguments[:_MASK_FIELDS]).device)
        return [each for each in results if each is not None]


class _CompiledOp:
    def __init__(self, name: str, op: FusedOp, forward: type, backward: type) -> None:
        self.name, self.inputs = name, op.inputs
        self.forward = _Direction(name, op.forward, forward)
        self.backward = _Direction(f"{name}_backward", op.backward, backward)


_OPS = {
    each.name: each
    for each in (
        _CompiledOp("compiled_sdpa", DROPOUT_ATTENTION, LaidOutCall, LaidOutBackward),
        _CompiledOp("compiled_attention", DROPOUT_ATTENTION, WrittenOutCall, WrittenOutBackward),
        _CompiledOp("compiled_lora", LORA_LINEAR, LoraCall, LoraBackward),
    )
}
NAMES = {each.forward.call: name for name, each in _OPS.items()}  # by the class of the forward's call


class _Differentiated(torch.autograd.Function):
    """It runs only while the joint graph is traced."""

    @staticmethod
    def forward(ctx: Any, op: _CompiledOp, state: Tensor | None, dropped: Dropped, call: Any, *inputs: object) -> Any:
        results = op.forward(state, dropped, call)
        ctx.needed = {name for name, is_needed in zip(op.inputs, ctx.needs_input_grad[4:], strict=True) if is_needed}
        ctx.op, ctx.dropped = op, dropped
        ctx.pending, saved = PendingBackward.of(call.backward(results, ctx.needed), ["grad"])
        ctx.save_for_backward(*saved, state)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        call, (state,) = ctx.pending.filled((grad, *ctx.saved_tensors))
        gradients = call.gradients(ctx.op.backward(state, ctx.dropped, call))
        return *[None] * 4, *[gradients[name] if name in ctx.needed else None for name in ctx.op.inputs]


def fused_call(
    *, name: str, fields: dict, stream: str, probability: Any, dtype: torch.dtype, like: Tensor | None, shape: Ints
) -> Tensor:
    """A node of Dynamo's graph, which tracing turns into a draw and that op. Its result has that shape.

    Stock would have dropped `like` as `dtype`, or without it a row-major tensor. `probability` is a number or a
    tensor on the host, or None if nothing is dropped.
    """
    op, rate = _OPS[name], probability if isinstance(probability, Tensor) else None
    call = op.forward.call(**fields)
    like = like if like is None else cast(like.detach(), dtype)
    dropped = Dropped(
        op=stream,
        probability=1.0 if probability is None or rate is not None else float(probability),
        dtype=dtype,
        shape=[*call.mask_shape],
        strides=[*(row_major(call.mask_shape) if like is None else like.stride())],
        offset=0 if like is None else like.storage_offset() % ALIGNMENT,
        order=[],
        device=call.input.device,
        site=0,
        rate=rate,
    )
    state = None if probability is None else DRAW_STATE(*dropped)
    output = _Differentiated.apply(op, state, dropped, call, *[getattr(call, each) for each in op.inputs])
    # A copy that Inductor removes. The program may write the result in place, and autograd has saved it.
    return output.clone().reshape(shape)
