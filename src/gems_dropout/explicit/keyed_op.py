"""A fused op on a key's mask. From its description this makes the eager call, the library ops and their autograd."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from gems_dropout.explicit.call_checks import check_call
from gems_dropout.explicit.eager import EagerFunction
from gems_dropout.explicit.keep_mask import KeyedMask
from gems_dropout.explicit.key_tensors import Key
from gems_dropout.explicit.library_direction import LibraryDirection
from gems_dropout.explicit.sharding import shards_of
from gems_dropout.ops.fused.description import Arguments, BackwardCall, FusedOp, Results
from gems_dropout.ops.fused.planning import PendingBackward, plan_fused
from gems_dropout.rng.keys import KeySource
from gems_dropout.rng.mask import Mask
from gems_dropout.rng.portable_stream import PortablePattern, portable_mask
from gems_dropout.runtime.declining import NOT_PLAIN, Declined
from gems_dropout.runtime.plan import Draft, Draw, Ints, Plan
from gems_dropout.runtime.private.torch_private import applier, hidden_from_dynamo
from gems_dropout.tiling.strides import row_major


class Dropping(NamedTuple):
    """What decides a call's mask, as the user gave it."""

    key: Key | None
    generator: torch.Generator | None
    p: float
    training: bool


class _KeysMask(NamedTuple):
    key: KeySource | None
    p: float
    strides: Ints
    library_backward: LibraryDirection

    def draw(self, draft: Draft, *, is_needed_again: bool) -> Mask:
        return portable_mask(draft, PortablePattern(self.strides), self.p, self.key, is_needed_again=is_needed_again)

    def backward(self, call: BackwardCall, draw: Draw, *held: torch.Tensor) -> Results[torch.Tensor]:
        return self.library_backward(call, KeyedMask(held[0] if held else None, self.p, self.strides, 0))


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keyed: "KeyedOp", compute: Callable, *arguments: object) -> tuple[torch.Tensor, ...]:
        op, (call, mask), results = keyed.op, keyed.forward.unpacked(arguments), compute(*arguments)
        results = results if isinstance(results, tuple) else (results,)
        needs_grad = dict(zip(keyed.forward.fields, ctx.needs_input_grad[2:], strict=False))
        ctx.keyed, ctx.mask = keyed, mask._replace(key=None)
        ctx.needed = {name for name in op.inputs if needs_grad[name]}
        gradient_fields = op.gradient_fields[: len(results)]
        ctx.pending, saved = PendingBackward.of(call.backward(results, ctx.needed), gradient_fields)
        ctx.save_for_backward(*saved, mask.key)
        ctx.mark_non_differentiable(*results[len(gradient_fields) :])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        keyed, gradients = ctx.keyed, {}
        if any(grad is not None for grad in grads):
            call, (key,) = ctx.pending.filled((*grads[: len(ctx.pending.gradient_fields)], *ctx.saved_tensors))
            call = call.without_plan()
            gradients = call.gradients(keyed.backward(call, ctx.mask._replace(key=key)))
        wanted = [gradients.get(name) if name in ctx.needed else None for name in keyed.forward.fields]
        return None, None, *wanted, *[None] * len(ctx.mask)


_apply = applier(_Differentiated)


class KeyedOp:
    def __init__(self, op: FusedOp) -> None:
        self.op = op
        self._eager = EagerFunction(op.name, op.arguments, self._plan, tensors=op.inputs)
        self.forward = LibraryDirection(op.name, op.forward, differentiate=self._differentiate)
        self.backward = LibraryDirection(f"{op.name}_backward", op.backward)
        if op.for_backward:
            self._for_backward = LibraryDirection(
                f"{op.name}_for_backward",
                op.forward,
                fixed=op.for_backward,
                differentiate=lambda compute, *arguments: _apply(self, compute, *arguments),
            )

    def _plan(self, draft: Draft, arguments: Arguments, key: KeySource | None, p: float) -> Plan:
        call = arguments.as_call()
        return plan_fused(self.op, draft, call, _KeysMask(key, p, row_major(call.mask_shape), self.backward))

    def _differentiate(self, compute: Callable, *arguments: object) -> torch.Tensor | tuple[torch.Tensor, ...]:
        asked_for = self.forward.unpacked(arguments)[0].results()
        made = _apply(self, self._for_backward.operator if None in asked_for else compute, *arguments)
        results = [each if is_asked else made[0].new_empty(0) for each, is_asked in zip(made, asked_for, strict=True)]
        return results[0] if len(results) == 1 else tuple(results)

    def eagerly(self, arguments: Any, dropping: Dropping) -> Any:
        """The outputs from a plan, or `Declined`. Either way the arguments have been checked."""
        key, generator, p, training = dropping
        result = NOT_PLAIN if is_compiling() else self._eager(key, generator, p, training, arguments.flat())
        if type(result) is Declined:
            check_call(arguments.input, p, key, generator)
            arguments.check()
        return result

    def through_library(self, call: Any, dropping: Dropping, *, whole_rows: bool = False) -> list[torch.Tensor]:
        """The outputs, on any device and under any mode."""
        shards = shards_of(call.input, whole_rows=whole_rows)
        local = {name: shards.local(getattr(call, name)) for name in self.op.forward.rows}
        local |= {name: shards.local_parameter(getattr(call, name)) for name in self.op.forward.parameters}
        for name, own_dims in self.op.forward.own_dims.items():
            local[name] = shards.local_broadcast(getattr(call, name), own_dims)
        strides = row_major(call.mask_shape)
        is_dropping = dropping.training and dropping.p != 0 and call.input.numel() != 0
        key = shards.own_key(dropping.key, dropping.generator) if is_dropping else None
        results = self.forward(
            call.replaced(**local), KeyedMask(key, float(dropping.p), strides, shards.start(strides))
        )
        outputs = zip(results, call.results(), self.op.gradient_fields, strict=False)
        return [
            shards.join(each, described.shape)
            for each, described, _ in outputs
            if described is not None and each is not None
        ]
