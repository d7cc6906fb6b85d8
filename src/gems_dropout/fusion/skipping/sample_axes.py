"""Where the samples lie in the results of an aten op, if the op treats each sample alone.

The rules say what is known to do so. Any other op that meets a sample raises `Declined`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gems_dropout.runtime.declining import Declined

PER_SAMPLE = "its branch uses a tensor with a part for each sample, which cannot be subset"


class Axis(NamedTuple):
    """Element `i` along `dim` belongs to sample `i // inner`, modulo the number of samples."""

    dim: int
    inner: int = 1


class Operand(NamedTuple):
    name: str
    shape: Sequence[int]
    axis: Axis | None  # None if it does not depend on the samples


class Call(NamedTuple):
    name: str  # aten's, without the overload
    arguments: Mapping[str, Any]
    operands: Sequence[Operand]
    samples: int

    def require(self, condition: object) -> None:
        if not condition:
            raise Declined(f"its branch's {self.name} may mix samples")

    def sole(self) -> tuple[Sequence[int], Axis]:
        """Those of the first operand, which must be the only one with samples."""
        first, *others = self.operands
        self.require(first.axis and not any(each.axis for each in others))
        assert first.axis
        return first.shape, first.axis


Rule = Callable[[Call, Sequence[int]], Axis]  # takes the shape of a result


def _lined_up(call: Call, shape: Sequence[int]) -> Axis:
    """The operands broadcast."""
    places = {(len(each.shape) - each.axis.dim, each.axis.inner) for each in call.operands if each.axis}
    call.require(len(places) == 1)
    ((back, inner),) = places
    if any(not each.axis and len(each.shape) >= back and each.shape[-back] != 1 for each in call.operands):
        raise Declined(PER_SAMPLE)
    return Axis(len(shape) - back, inner)


def _reshaped(call: Call, shape: Sequence[int]) -> Axis:
    before, axis = call.sole()
    call.require(math.prod(before) == math.prod(shape))
    stride = axis.inner * math.prod(before[axis.dim + 1 :])
    dim = max(dim for dim in range(len(shape)) if math.prod(shape[dim:]) > stride)
    inner, remainder = divmod(stride, math.prod(shape[dim + 1 :]))
    call.require(not remainder and shape[dim] % (inner * call.samples) == 0)
    return Axis(dim, inner)


def _permuted(call: Call, shape: Sequence[int]) -> Axis:
    (_, axis), rank, arguments = call.sole(), len(shape), call.arguments
    order = [dim % rank for dim in arguments.get("dims", range(rank))]
    if call.name != "permute":
        first, second = arguments.get("dim0", 0), arguments.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return axis._replace(dim=order.index(axis.dim))


def _along(call: Call, shape: Sequence[int]) -> Axis:
    """It works along the dimensions that it names, or else along all. The result may lack those."""
    before = call.operands[0].shape
    axis = _lined_up(call, before) if call.name == "cat" else call.sole()[1]
    named = call.arguments.get("dim", call.arguments.get("dims"))
    dims = {dim % len(before) for dim in ([named] if isinstance(named, int) else named or range(len(before)))}
    call.require(axis.dim not in dims or (call.name == "slice" and shape == before))
    return axis._replace(dim=axis.dim - sum(dim < axis.dim for dim in dims)) if len(shape) < len(before) else axis


def _stacked(call: Call, shape: Sequence[int]) -> Axis:
    axis = _lined_up(call, call.operands[0].shape)
    return axis._replace(dim=axis.dim + (call.arguments["dim"] % len(shape) <= axis.dim))


def _normalised(call: Call, shape: Sequence[int]) -> Axis:
    before, axis = call.sole()
    call.require(axis.dim < len(before) - len(call.arguments["normalized_shape"]))
    return axis


def _padded(call: Call, shape: Sequence[int]) -> Axis:
    before, axis = call.sole()
    at = 2 * (len(before) - 1 - axis.dim)
    call.require(not any(call.arguments["pad"][at : at + 2]))
    return axis


def _multiplied(call: Call, shape: Sequence[int]) -> Axis:
    """Samples lie along the left matrix's rows, along the right one's columns, or in whole matrices of both."""
    *addend, left, right = call.operands
    rank, axis = len(shape), left.axis or right.axis
    if rank == 3 and axis and axis.dim == 0:
        return _lined_up(call, shape)
    call.require(axis and not (left.axis and right.axis) and axis.dim == rank - (2 if left.axis else 1))
    return _lined_up(call._replace(operands=[Operand("product", shape, axis), *addend]), shape)


def _batched(call: Call, shape: Sequence[int]) -> Axis:
    """Its first dimension is a batch."""
    _, axis = call.sole()
    call.require(axis.dim == 0 and not call.arguments.get("training"))
    return axis


def _attended(call: Call, shape: Sequence[int]) -> Axis:
    axis = _lined_up(call, call.operands[0].shape)
    call.require(axis.dim == 0 and len(call.operands[0].shape) == 4)
    return axis


_NAMES: dict[Rule, str] = {
    _lined_up: "_to_copy alias detach clone copy_ expand fill_ full_like masked_fill masked_fill_ ones_like zero_ "
    "zeros_like where gelu gelu_ hardswish hardswish_ hardtanh_ leaky_relu_ silu_ _prelu_kernel",
    _reshaped: "view _unsafe_view _reshape_alias squeeze unsqueeze",
    _permuted: "permute transpose t",
    _along: "_softmax _log_softmax _safe_softmax sum mean amax amin max min var var_mean std linalg_vector_norm "
    "logsumexp cumsum roll flip slice select index_select split split_with_sizes unbind cat glu",
    _stacked: "stack",
    _normalised: "native_layer_norm _fused_rms_norm",
    _padded: "constant_pad_nd",
    _multiplied: "mm addmm bmm baddbmm",
    _batched: "convolution avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices upsample_nearest2d "
    "upsample_bilinear2d reflection_pad2d replication_pad2d native_group_norm native_batch_norm cudnn_batch_norm",
    _attended: "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
# Their first result alone has samples. The others are statistics or seeds.
_FIRST_RESULT_ALONE = (_batched, _attended)


def axes_of_results(call: Call, shapes: Sequence[Sequence[int]], *, is_pointwise: bool) -> list[Axis]:
    """For a call in which an operand has samples. Any result that gets no axis must never be used."""
    rule = _lined_up if is_pointwise else _RULES.get(call.name)
    call.require(rule)
    assert rule
    return [rule(call, shape) for shape in (shapes[:1] if rule in _FIRST_RESULT_ALONE else shapes)]


def axis_of_constant(call: Call, shape: Sequence[int]) -> Axis | None:
    """For a call without samples. What it repeats along a first dimension may stand for the samples, all alike."""
    before = call.operands[0].shape if call.name == "expand" else shape
    is_repeated = shape and (len(before) < len(shape) or before[0] < shape[0])
    return Axis(0, shape[0] // call.samples) if is_repeated and shape[0] % call.samples == 0 else None
