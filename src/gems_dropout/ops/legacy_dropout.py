"""`aten::_fused_dropout`, the older form of `native_dropout`."""

import torch

from gems_dropout.ops.arguments import check_input
from gems_dropout.ops.native_dropout import draw_with_mask


def _fused_dropout(
    input: torch.Tensor, p: float, generator: torch.Generator | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and its uint8 mask. Here `p` is the probability of *keeping* an element."""
    if not 0 < p <= 1:
        raise RuntimeError(f"the keep probability p has to be above 0 and at most 1, but got {p}")
    check_input("input", input)
    if generator is not None and generator.device.type != input.device.type:
        raise RuntimeError(f"generator is on {generator.device}, but input is on {input.device}")
    return draw_with_mask(generator, input, float(p), torch.uint8)
