"""`norm(dropout(input) + residual)`, or the same with stochastic depth. In a pre-norm block it also gives the sum."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from gems_dropout.fusion.matching import formulas as words
from gems_dropout.fusion.matching.formulas import Either, Name, Term, cast, norm, optional, term_of, view
from gems_dropout.fusion.matching.matches import Match, Pattern, Replacement
from gems_dropout.fusion.matching.normalise import shape_of
from gems_dropout.fusion.matching.operations import example, is_number, is_tensor
from gems_dropout.fusion.patterns import drop_path, residual
from gems_dropout.fusion.patterns.biases import with_and_without_linear
from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.dropout_add_norm import SCALED_ADD_NORM, NormCall
from gems_dropout.ops.fused.dropout_add_norm.planners import MAX_ROW
from gems_dropout.ops.fused.operands import sum_dtype
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import FLOAT_TYPES, arithmetic_type
from gems_dropout.runtime.plan import TensorSpec
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask
from gems_dropout.stock.sample_masks import SampleDraw
from gems_dropout.tiling.strides import is_dense


def _written_out(input: Term, weight: Name, eps: Name, variance: Name) -> Term:
    """RMSNorm, as T5 and Llama have it."""
    wide = optional(cast, input)
    return weight * optional(cast, wide * words.rsqrt(variance(words.row_mean(words.square(wide))) + eps))


def _normalised(total: Term, rows: Name, centred: Name, shape: Name, weight: Name, bias: Name, eps: Name) -> Term:
    input = rows(optional(view, Name("total")(total)))
    return Either(norm(input, centred, shape, weight, bias, eps), term_of(_written_out, input=input))


def formula(input: Term) -> Term:
    return term_of(_normalised, total=term_of(residual.formula, input=input))


def with_drop_path() -> Term:
    return term_of(_normalised, total=term_of(drop_path.formula))


@functools.lru_cache(maxsize=256)
def _stocks_dtype(
    device: torch.device, centred: bool, autocast: torch.dtype | None, *dtypes: torch.dtype | None
) -> torch.dtype | None:
    """For the dtypes of sum, weight and bias. Stock is asked, since its rules vary by device and release."""
    tensors: list = [each and torch.ones(1, dtype=each, device=device) for each in dtypes]
    total, weight, bias = tensors
    try:
        return (torch.layer_norm(total, (1,), weight, bias) if centred else torch.rms_norm(total, (1,), weight)).dtype
    except RuntimeError:
        return None


@dataclasses.dataclass
class _Normalised(drop_path.Scaled[T]):
    input_bias: T | None
    autocast: torch.dtype | None
    centred: bool
    weight: T
    has_own_weight: bool  # Otherwise that is ones.
    bias: T | None
    eps: float | None
    result_dtype: torch.dtype | None  # if it is written out
    keeps_sum: bool
    is_for_a_linear: bool  # which would cast the result under autocast

    def as_call(self: "_Normalised[TensorSpec]", device: torch.device) -> StandingIn:
        dropped = self.dropped()
        strides = self.sum_strides(dropped)
        if (self.keeps_sum or not self.centred) and not is_dense(dropped.shape, strides, range(len(strides))):
            raise Declined("its sum is not row-major")  # RMSNorm's result would follow it.
        total_dtype, wide = sum_dtype(dropped, self.residual), arithmetic_type(self.input.dtype)
        dtypes = total_dtype, self.weight.dtype if self.has_own_weight else None, self.bias.dtype if self.bias else None
        dtype = self.result_dtype or _stocks_dtype(device, self.centred, self.autocast, *dtypes)
        if dtype is None or {arithmetic_type(each) for each in (dtype, *dtypes) if each} != {wide}:
            raise Declined("the dtypes of its sum and its norm do not go together")
        call = NormCall(
            input=self.input,
            residual=self.residual,
            weight=self.weight,
            bias=self.bias,
            input_bias=self.input_bias,
            eps=torch.finfo(wide).eps if self.eps is None else float(self.eps),
            centred=self.centred,
            total_dtype=total_dtype,
            keep_total=self.keeps_sum,
            output_dtype=self.autocast if self.is_for_a_linear and self.autocast else dtype,
            input_scale=self.scale,
        )
        return StandingIn(call, dropped, functools.partial(SampleDraw, self.recipe) if self.recipe else None)


_fused = on_stocks_mask("dropout, residual, norm", SCALED_ADD_NORM, _Normalised)


def reshaped_norm(*, shape: Sequence[int], gives_sum: bool, **operands: Any) -> Any:
    """For a sum that is reshaped on its way into the norm."""
    results = _fused(**operands)
    if type(results) is Declined:
        return results
    return tuple([each.view(shape) for each in results]) if gives_sum else results[0].view(shape)


def _is_over_rows(match: Match, row: torch.Size) -> bool:
    if not match.variance:
        return isinstance(match.shape, Sequence) and tuple(map(example, match.shape)) == row
    is_wide = example(match.variance).dtype == arithmetic_type(example(match.total).dtype)
    return is_wide and is_number(match.eps) and all(example(each).dtype in FLOAT_TYPES for each in match.nodes)


def _replacement(match: Match) -> Replacement | None:
    row, factors = example(match.total).shape[-1:], [each for each in (match.weight, match.scale) if each is not None]
    if not (row and row[0] <= MAX_ROW and example(match.rows).shape[-1:] == row and _is_over_rows(match, row)):
        return None
    if not all(is_tensor(each) and example(each).shape == row for each in factors):
        return None
    # The kernel adds the norm's share of the sum's gradient where no hook would see it.
    if match.exposed and not (match.exposed == [match.rows] and match.is_private(match.total)):
        return None
    if match.noise:
        operands = drop_path.operands_of(match, match.total)
    else:
        operands = {"p": match.p, **residual.added(match, match.total), "scale": None, "recipe": None}
    if not operands:
        return None
    operands |= {
        "input_bias": match.input_bias,
        "autocast": match.autocast,
        "centred": bool(match.centred),
        "weight": match.weight or match.root.graph.call_method("new_ones", (match.residual, match.shape)),
        "has_own_weight": match.weight is not None,
        "bias": match.bias,
        "eps": match.eps,
        "result_dtype": match.variance and example(match.root).dtype,
        "keeps_sum": bool(match.exposed),
        "is_for_a_linear": example(match.root).dtype != torch.float64 and match.goes_only_into_a_linear(match.root),
    }
    if match.rows is match.total:
        return Replacement(_fused, operands)
    operands |= {"keeps_sum": True, "shape": shape_of(match.rows), "gives_sum": bool(match.exposed)}
    return Replacement(reshaped_norm, operands)


_AFTER_DROPOUT = Pattern("dropout, residual, norm", term_of(formula), _replacement, may_expose=True)
PATTERNS = [
    *with_and_without_linear(_AFTER_DROPOUT, formula, adds_bias=True),
    Pattern("drop path, residual, norm", with_drop_path(), _replacement, may_expose=True),
]
