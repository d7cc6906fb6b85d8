"""Gives the weights that a fused attention returns the gradient that they have in stock.

There the output is made from the weights, so a hook, `retain_grad` and `autograd.grad` see the product's share of their
gradient. Our kernel never writes that share. So it is computed apart in a backward pass in which somebody can see it.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gems_dropout.runtime.private import torch_private


class Attended(NamedTuple):
    """The fused op's results, and what its product took."""

    output: Tensor
    weights: Tensor
    signed: Tensor
    values: Tensor
    scale: float  # the dropout's


def _is_watched(weights: Tensor | None, hooks: dict) -> bool:
    """The weights are None once nobody holds them."""
    return bool(hooks) or (weights is not None and (weights.retains_grad or not torch_private.is_plain_backward()))


class _MadeFromWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, weights: Tensor, values: Tensor, attended: Attended) -> Tensor:
        ctx.save_for_backward(attended.signed, values)
        ctx.shape, ctx.scale = weights.shape, attended.scale
        ctx.weights, ctx.hooks = weakref.ref(weights), torch_private.future_hooks(weights)
        return output.detach()

    @staticmethod
    @torch_private.hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple:
        if not _is_watched(ctx.weights(), ctx.hooks):
            return grad, None, None, None
        signed, values = ctx.saved_tensors
        signed, grad_weights = signed[..., : values.shape[-2]], grad @ values.mT
        grad_values = (signed.clamp(min=0).mT @ grad * ctx.scale).sum_to_size(values.shape)
        return grad.new_zeros(()).expand_as(grad), grad_weights.reshape(ctx.shape), grad_values, None


_apply = torch_private.applier(_MadeFromWeights)


def output_made_from_weights(attended: Attended) -> Tensor:
    return _apply(attended.output, attended.weights, attended.values, attended)
