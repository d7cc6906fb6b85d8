"""`gems_dropout::dropout`: every unfused dropout of the portable stream, each of which is its own backward."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import torch

from gems_dropout.explicit.call_checks import check_inplace, checked_dims
from gems_dropout.explicit.eager import EagerFunction
from gems_dropout.explicit.keep_mask import KeyedMask
from gems_dropout.explicit.library import Operator
from gems_dropout.explicit.slabs import slabs
from gems_dropout.ops.alpha_dropout import SELU_SATURATION, Alpha, alpha_scale
from gems_dropout.ops.common.checks import check_rank
from gems_dropout.ops.common.elementwise import empty_like
from gems_dropout.ops.common.scaling import Arithmetic, Scale
from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.description import Arguments
from gems_dropout.recompute.scope import current_scope, offering
from gems_dropout.rng.keys import KeySource
from gems_dropout.rng.mask import Mask
from gems_dropout.rng.portable_stream import PortablePattern, inverse_keep, portable_mask
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.plan import Derivative, Draft, Plan, Rebuild, TensorSpec
from gems_dropout.runtime.private.torch_private import applier, hidden_from_dynamo
from gems_dropout.runtime.replayers.planned_function import from_planner
from gems_dropout.tiling.strides import row_major

# Exported programs hold these words, so they stay as they are.
INVERTED = "inverted"
UNSCALED = "unscaled"
ALPHA = "alpha"
ALPHA_GRADIENT = "alpha_gradient"

SAMPLES, CHANNELS = 1, 2  # how many leading dimensions the mask of such a dropout has


class PortableDropout(NamedTuple):
    """The op's arguments after its input and key. `strides` and `start` are those of a `PortablePattern`."""

    p: float
    form: str
    strides: Sequence[int]
    start: int

    def arithmetic(self, dtype: torch.dtype) -> Arithmetic:
        p = self.p
        if p == 1 or self.form == INVERTED:
            return Scale(inverse_keep(p))
        if self.form == UNSCALED:
            return Scale(1.0)
        scale = alpha_scale(p)
        if self.form == ALPHA_GRADIENT:
            return Scale(scale)
        if self.form != ALPHA:
            raise ValueError(f"unknown form of dropout: {self.form!r}")
        return Alpha(scale, SELU_SATURATION * scale * p, SELU_SATURATION * scale * (p - 1), arithmetic_type(dtype))

    def gradient(self) -> "PortableDropout":
        return self._replace(form=ALPHA_GRADIENT) if self.form == ALPHA else self

    def launch(
        self, draft: Draft, output: TensorSpec, input: TensorSpec, key: KeySource, *, is_needed_again: bool = False
    ) -> Mask:
        pattern = PortablePattern(tuple(self.strides), self.start)
        mask = portable_mask(draft, pattern, self.p, key, is_needed_again=is_needed_again)
        self.arithmetic(input.dtype).apply(draft, mask, output, input)
        return mask

    def plan(self, draft: Draft, input: TensorSpec, key: KeySource, output: TensorSpec | None = None) -> Plan:
        self.launch(draft, output := output or empty_like(draft, input), input, key)
        return draft.finish(output)

    def formula(self, input: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        keep = KeyedMask(key, self.p, self.strides, self.start).keep(input.shape)
        return self.arithmetic(input.dtype).formula(keep, input)

    def fill(self, output: torch.Tensor, input: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        """By plain operations, into `output`, which may be `input`."""
        with torch.no_grad():
            for slab, first in slabs(input.shape, input.device, self.strides, self.start):
                output[slab] = self._replace(start=first).formula(input[slab], key)
        return output


_launch = from_planner("dropout", lambda draft, input, key, *rest: PortableDropout(*rest).plan(draft, input, key))


def _run(input: torch.Tensor, key: torch.Tensor, *rest: Any) -> torch.Tensor:
    output = _launch(None, input, key, *rest)
    return PortableDropout(*rest).fill(torch.empty_like(input), input, key) if type(output) is Declined else output


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: torch.Tensor, key: torch.Tensor, dropout: PortableDropout, compute: Callable | None
    ) -> torch.Tensor:
        """Without `compute` it works in place."""
        ctx.save_for_backward(key)
        ctx.dropout = dropout
        if compute:
            return compute(input, key, *dropout)
        ctx.mark_dirty(input)
        return dropout.fill(input, input, key)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return DROPOUT(grad, *ctx.saved_tensors, *ctx.dropout.gradient()), None, None, None


_apply = applier(_Dropout)
DROPOUT = Operator(
    "dropout(Tensor input, Tensor key, float p, str form, SymInt[] strides, SymInt start) -> Tensor",
    run=_run,
    fake=lambda input, *rest: torch.empty_like(input),
    formula=lambda input, key, *rest: PortableDropout(*rest).formula(input, key),
    differentiate=lambda compute, input, key, *rest: _apply(input, key, PortableDropout(*rest), compute),
)


def drop_in_place(input: torch.Tensor, key: torch.Tensor, dropout: PortableDropout) -> torch.Tensor:
    """For a plain eager call on a device that has no kernels."""
    if input.requires_grad and torch.is_grad_enabled():
        return _apply(input, key, dropout, None)
    torch.autograd.graph.increment_version(input)
    return dropout.fill(input, input, key)


@dataclasses.dataclass
class DropoutArguments(Arguments, Generic[T]):
    input: T
    inplace: bool
    form: str
    shared_dims: object
    masked_dims: int | None  # `SAMPLES` or `CHANNELS`, in place of `shared_dims`

    def mask_strides(self) -> Sequence[int]:
        shape = self.input.shape
        if self.masked_dims is None:
            return row_major(shape, checked_dims(len(shape), self.shared_dims))
        check_rank(shape, 2 if self.masked_dims == CHANNELS else 0)
        return row_major(shape, list(range(self.masked_dims, len(shape))))

    def aten_name(self) -> str:
        """The op under which `stats()` reports such a call's rebuilt outputs."""
        return "feature_" * (self.masked_dims == CHANNELS) + "alpha_" * (self.form == ALPHA) + "dropout"

    def check(self: "DropoutArguments[torch.Tensor]") -> None:
        self.mask_strides()
        if self.inplace:
            check_inplace(self.input)


def _plan_eagerly(draft: Draft, arguments: DropoutArguments[TensorSpec], key: KeySource | None, p: float) -> Plan:
    input = arguments.input
    if key is None:
        return draft.finish(input)
    forward = PortableDropout(p, arguments.form, arguments.mask_strides(), start=0)
    output, backward = input if arguments.inplace else empty_like(draft, input), forward.gradient()
    is_needed_again = input.needs_grad or current_scope() is not None
    held = forward.launch(draft, output, input, key, is_needed_again=is_needed_again).held
    derivative = Derivative(
        (input,), (output,), held, backward.plan, formula=lambda draw, grad, key: [DROPOUT(grad, key, *backward)]
    )
    rebuild = Rebuild(
        input,
        held,
        lambda draft, input, key: forward.plan(
            draft, input, key, draft.empty(input.dtype, input.shape, output.strides)
        ),
        formula=lambda draw, input, key: DROPOUT(input, key, *forward),
    )
    plan = draft.finish(
        output,
        written=input if arguments.inplace else None,
        derivative=derivative if input.needs_grad else None,
        rebuild=None if arguments.inplace else rebuild,
    )
    return offering(plan, arguments.aten_name())


EAGER_DROPOUT = EagerFunction("dropout", DropoutArguments, _plan_eagerly, tensors=("input",))
EAGER_DROPOUT_ = EagerFunction("dropout_", DropoutArguments, _plan_eagerly, tensors=("input",), writes=True)
