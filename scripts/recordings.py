"""Recorded calls of stock's GPU dropout. docs/architecture.md gives the file format."""

import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gems_dropout.tiling.strides import extent

Case = dict[str, Any]
Dropout = Callable[[torch.Tensor, float, bool], torch.Tensor]


def read(path: Path) -> tuple[dict[str, Any], list[Case]]:
    """What the file says about the GPU, and its cases."""
    header, *cases = map(json.loads, path.read_text().splitlines())
    return header, cases


def _digest(tensor: torch.Tensor) -> str:
    row_major = tensor.detach().cpu().contiguous().flatten()
    return hashlib.sha256(row_major.view(torch.uint8).numpy().tobytes()).hexdigest()[:16]


def _values(case: Case, step: int, device: torch.device) -> torch.Tensor:
    values = (torch.arange(math.prod(case["shape"]), device=device) * step % 251 + 1) / 16
    return values.to(getattr(torch, case["dtype"])).view(case["shape"])


def replay(case: Case, dropout: Dropout, device: torch.device) -> Case:
    """Run a case forward and backward from the generator's present state, and describe the results."""
    leaf = _values(case, 7, device).requires_grad_()
    reach = 1 + extent(case["shape"], case["strides"])
    input = leaf.new_zeros(reach).as_strided(case["shape"], case["strides"], int(case["layout"] == "offset_1"))
    output = dropout(input.copy_(leaf), case["p"], True)
    (grad,) = torch.autograd.grad(output, leaf, _values(case, 11, device))
    mask = grad != 0
    return {
        "out_strides": list(output.stride()),
        "kept": int(mask.sum()),
        "mask_head": "".join(str(int(kept)) for kept in mask.flatten()[:32].tolist()),
        "mask": _digest(mask),
        "out": _digest(output),
        "grad": _digest(grad),
    }


class _MaskPair(torch.autograd.Function):
    """Calls the backward op itself, which autograd does not do for the older pair."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, p: float, is_legacy: bool) -> torch.Tensor:
        output, ctx.mask = torch._fused_dropout(input, 1 - p) if is_legacy else torch.native_dropout(input, p, True)
        ctx.op = torch.ops.aten._masked_scale if is_legacy else torch.ops.aten.native_dropout_backward
        ctx.scale = 1 / (1 - p)
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.op(grad, ctx.mask, ctx.scale), None, None


def through_mask(*, is_legacy: bool) -> Dropout:
    """`torch.dropout` from the ops that return and read a mask, so that its recordings serve them too."""
    return lambda input, p, train: _MaskPair.apply(input, p, is_legacy)
