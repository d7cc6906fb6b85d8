"""`drop_path(input * scale) + residual`, as timm, torchvision and transformers write it. The scale is optional."""

import dataclasses
import functools
import operator

import torch
from torch.fx import Node

from gems_dropout.fusion.matching import formulas as words
from gems_dropout.fusion.matching.formulas import NONE, Either, Name, Term, optional, term_of
from gems_dropout.fusion.matching.matches import Match, Pattern, Replacement
from gems_dropout.fusion.matching.operations import example, is_number, is_tensor
from gems_dropout.fusion.patterns.residual import Added, added
from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.drop_path_add import DROP_PATH_ADD, DropPathCall
from gems_dropout.ops.fused.operands import sum_dtype
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.plan import TensorSpec
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask
from gems_dropout.stock.sample_masks import SampleDraw
from gems_dropout.tiling.strides import product_strides

NAME = "drop path, residual"


def drop_path(input: Term, keep: Name, noise: Name, rescaled: Name, uniform: Name) -> Term:
    """`keep` is the probability of keeping a sample."""
    ones_and_zeros = noise(words.bernoulli(words.empty(), keep))
    return Either(
        input * Either(rescaled(ones_and_zeros / keep), ones_and_zeros),
        (input / keep) * noise(words.floor(uniform(words.rand()) + keep)),
    )


def formula(input: Term, scale: Name, product: Name, residual: Name) -> Term:
    return term_of(drop_path, input=product(optional(lambda each: each * scale, input))) + residual


def drawn(match: Match) -> dict[str, object] | None:
    """The fields of `Scaled` beyond those of `Added`. None unless the match is stochastic depth."""
    dropped, noise, scale = example(match.product), example(match.noise), example(match.scale)
    if not (is_tensor(match.input) and is_number(match.keep) and 0 < example(match.keep) < 1):
        return None
    has_one_kind = (noise.dtype, noise.device, noise.dim()) == (dropped.dtype, dropped.device, dropped.dim())
    if not (has_one_kind and dropped.dim() and all(size == 1 for size in noise.shape[1:])):
        return None
    if scale is not None:
        is_for_channels = is_tensor(scale) and scale.dim() and sum(bool(size != 1) for size in scale.shape) <= 1
        is_for_channels = is_for_channels and (scale.dim() < dropped.dim() or scale.shape[0] == 1)
        if not (is_for_channels and example(match.input).shape == dropped.shape):
            return None
    recipe = "floor" if match.uniform else "bernoulli" if match.rescaled else "unscaled"
    if noise.shape[0] != dropped.shape[0]:
        recipe = "batch" if recipe == "bernoulli" and noise.shape[0] == 1 else ""
    return {"scale": match.scale, "recipe": recipe} if recipe else None


def operands_of(match: Match, total: Node) -> dict[str, object] | None:
    """p, and the fields of `Scaled`."""
    if not (fields := drawn(match)):
        return None
    fields |= added(match, total)
    if match.scale:  # Stock saves it only for the input's gradient.
        fields["scale"] = match.kept(match.scale, unless=example(match.input).requires_grad)
    return {"p": match.call(operator.sub, 1, match.keep) if isinstance(match.keep, Node) else 1 - match.keep, **fields}


@dataclasses.dataclass
class Scaled(Added[T]):
    scale: T | None
    recipe: str | None  # one of `sample_masks.RECIPES`, or None for a dropout

    def dropped(self: "Scaled[TensorSpec]") -> TensorSpec:
        """The tensor that the library would have dropped."""
        input = self.input
        if not self.recipe:
            return input
        dtype = torch.promote_types(input.dtype, (self.scale or input).dtype)
        if arithmetic_type(dtype) != arithmetic_type(input.dtype):
            raise Declined(f"its scale is {dtype}, and its input {input.dtype}")
        return input._replace(
            dtype=dtype, strides=product_strides(input.shape, input.strides, input.shape, input.strides)
        )


@dataclasses.dataclass
class _Joined(Scaled[T]):
    # Given these, the input holds the samples that are kept, and nothing is drawn.
    slots: T | None
    samples: T | None

    def as_call(self: "_Joined[TensorSpec]", device: torch.device) -> StandingIn:
        dropped = self.dropped()._replace(shape=self.residual.shape)
        dtype, strides = sum_dtype(dropped, self.residual), self.sum_strides(dropped)
        call = DropPathCall(self.input, self.scale, self.residual, dtype, strides, self.slots, self.samples)
        return StandingIn(call, dropped, functools.partial(SampleDraw, str(self.recipe), is_applied=bool(self.slots)))


joined = on_stocks_mask(NAME, DROP_PATH_ADD, _Joined, masks=("slots", "samples"))


def _replacement(match: Match) -> Replacement | None:
    operands = operands_of(match, match.root)
    return Replacement(joined, {**operands, "slots": None, "samples": None}) if operands else None


# The second is for a scale that the kernel declines.
PATTERNS = [Pattern(NAME, term_of(formula), _replacement), Pattern(NAME, term_of(formula, scale=NONE), _replacement)]
