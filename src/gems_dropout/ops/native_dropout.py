"""`aten::native_dropout`, which returns its mask."""

import functools

import torch

from gems_dropout.ops import elementwise
from gems_dropout.ops.arguments import check_input, check_probability
from gems_dropout.ops.kernels.native_dropout import native_dropout_kernel
from gems_dropout.rng.stock import Revision, draw_fused
from gems_dropout.runtime.floats import arithmetic_type, rounded
from gems_dropout.runtime.plan import Draft, Plan, TensorSpec
from gems_dropout.runtime.planned import launcher


@functools.lru_cache(maxsize=1024)
def forward_scale(keep_probability: float, dtype: torch.dtype) -> float:
    """Stock's forward rounds the probability before it divides, and its backward does not."""
    return 1 / rounded(keep_probability, arithmetic_type(dtype))


def plan_with_mask(
    draft: Draft,
    input: TensorSpec,
    keep_probability: float,
    mask_type: torch.dtype,
    revision: Revision = Revision.BLOCK_PER_VISIT,
) -> Plan:
    output = elementwise.empty_like(draft, input)
    mask = draft.empty(mask_type, output.shape, output.strides)
    if input.numel:
        drawn = draw_fused(draft, input, keep_probability, revision)
        scale = forward_scale(keep_probability, input.dtype)
        elementwise.launch(draft, native_dropout_kernel, drawn, (output, input), mask, scale)
    return draft.finish(output, mask)


draw_with_mask = launcher("native_dropout", plan_with_mask)


def dropout(input: torch.Tensor, p: float, train: bool | None = True) -> tuple[torch.Tensor, torch.Tensor]:
    """`aten::native_dropout`: the output and its bool mask. `train=None` trains."""
    check_probability(p)
    check_input("input", input)
    if train is not None and not train:
        return input.detach().clone(), torch.ones_like(input, dtype=torch.bool)
    if p == 1:
        return torch.zeros_like(input), torch.zeros_like(input, dtype=torch.bool)
    return draw_with_mask(None, input, float(1.0 - p), torch.bool)
