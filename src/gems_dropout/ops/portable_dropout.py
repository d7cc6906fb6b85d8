"""The unfused dropouts of the portable stream, each of which is its own backward."""

from typing import Any, NamedTuple

import torch

from gems_dropout.ops.alpha_dropout import SELU_SATURATION, alpha_scale
from gems_dropout.ops.elementwise import Alpha, Scale, empty_like, write_mask
from gems_dropout.rng.portable import PortablePattern, inverse_keep, portable_mask
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.plan import Draft, Plan, Rebuild, TensorSpec
from gems_dropout.tiling.strides import Ints, row_major

# Exported programs hold these words, so they stay as they are.
INVERTED = "inverted"
UNSCALED = "unscaled"
ALPHA = "alpha"
ALPHA_GRADIENT = "alpha_gradient"


class PortableDropout(NamedTuple):
    """The op's arguments after its input and key. `strides` and `start` are those of a `PortablePattern`."""

    p: float
    form: str
    strides: Ints
    start: int

    def arithmetic(self, dtype: torch.dtype) -> Scale | Alpha:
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

    def plan(
        self,
        draft: Draft,
        input: TensorSpec,
        key: Any,
        *,
        output: TensorSpec | None = None,
        is_needed_again: bool = False,
    ) -> Plan:
        """`output` may be the input. With `is_needed_again`, `rebuild.held` holds the key."""
        pattern = PortablePattern(self.strides, self.start)
        mask = portable_mask(draft, pattern, self.p, key, is_needed_again=is_needed_again)
        output = self.arithmetic(input.dtype).apply(draft, mask, output or empty_like(draft, input), input)

        def plan_rebuild(draft: Draft, input: TensorSpec, key: TensorSpec) -> Plan:
            return self.plan(draft, input, key, output=draft.empty(output.dtype, output.shape, output.strides))

        rebuild = Rebuild(plan_rebuild, input, mask.held)
        return draft.finish(output, written=input if output is input else None, rebuild=rebuild)


def plan_keep_mask(draft: Draft, key: TensorSpec, shape: Ints, p: float, strides: Ints, start: int) -> Plan:
    mask = portable_mask(draft, PortablePattern(strides, start), p, key)
    return draft.finish(write_mask(draft, mask, draft.empty(torch.bool, shape, row_major(shape))))
