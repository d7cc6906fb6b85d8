"""Takes each direction's quickest route, by a rule that was measured on an H100."""

from types import ModuleType

import torch

from gems_dropout.ops.common.rowwise import Spec, check_sizes
from gems_dropout.ops.fused.dropout_linear import by_products, one_pass
from gems_dropout.ops.fused.dropout_linear.formulas import LinearBackward, LinearCall
from gems_dropout.rng.mask import Mask
from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import Draft, TensorSpec

# The highest ranks at which one pass is quicker, by the bits that a product takes of each factor.
ONE_PASS_FORWARD = {16: 64, 19: 64}
ONE_PASS_BACKWARD = {16: 64, 19: 16, 32: 16}


def _route(ranks: dict[int, int], draft: Draft, mask: Mask, rank: int, dtype: torch.dtype, tf32: bool) -> ModuleType:
    bits = 19 if tf32 and draft.chip.has_tf32 else 8 * dtype.itemsize
    takes_one_pass = draft.chip.has_tensor_cores and mask.state.threshold is not None and rank <= ranks.get(bits, 0)
    return one_pass if takes_one_pass else by_products


def project(draft: Draft, mask: Mask, call: LinearCall[TensorSpec], output: TensorSpec) -> None:
    """The mask may keep everything."""
    route = _route(ONE_PASS_FORWARD, draft, mask, call.weight.shape[0], call.dtype, call.tf32)
    route.forward(draft, mask, call, output)


def project_back(draft: Draft, mask: Mask, call: LinearBackward[TensorSpec], *results: Spec) -> None:
    # Without TF32, one pass has no tensor cores, which the other route has for an input of 16 bits.
    is_mixed = call.grad.dtype.itemsize > (call.input_dtype or (call.input or call.grad).dtype).itemsize
    route = _route({} if is_mixed else ONE_PASS_BACKWARD, draft, mask, call.weight.shape[0], call.grad.dtype, call.tf32)
    route.backward(draft, mask, call, *results)


def _check(mask: Mask, input: Spec, weight: TensorSpec, output: TensorSpec) -> None:
    """The library ops' callers may pass anything."""
    if mask.state.threshold is None or not weight.numel:
        raise Declined(reasons.NOTHING_TO_DRAW)
    expected = output.shape[-1], (input or weight).shape[-1]
    if weight.shape != expected or (input and input.shape[:-1] != output.shape[:-1]):
        raise RuntimeError(
            f"a fused kernel needs a weight of the shape {expected}, and an output row for each input row"
        )


def forward(draft: Draft, mask: Mask, call: LinearCall[TensorSpec], output: TensorSpec) -> None:
    _check(mask, call.input, call.weight, output)
    check_sizes(output.shape[-1], call.bias)
    project(draft, mask, call, output)


def backward(draft: Draft, mask: Mask, call: LinearBackward[TensorSpec], *results: Spec) -> None:
    _check(mask, call.input, call.weight, call.grad)
    project_back(draft, mask, call, *results)
