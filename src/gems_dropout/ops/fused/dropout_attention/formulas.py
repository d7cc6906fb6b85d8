"""The op's two calls, and what they compute in plain operations. The queries are their `input`."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Sequence
from typing import Generic

import torch
from torch import Tensor

from gems_dropout.ops.attention.problem import group_of
from gems_dropout.ops.common.checks import broadcast_together, broadcasts, check_floating, is_distributed
from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.description import Arguments, BackwardCall, Drop, ForwardCall, Result, Results
from gems_dropout.ops.fused.operands import check_pairing
from gems_dropout.runtime.floats import arithmetic_type, uses_tf32, widened


def scale_of(scale: float | None, head_dimension: int) -> float:
    return 1 / math.sqrt(max(head_dimension, 1)) if scale is None else float(scale)


def _group(tensor: Tensor, heads: Sequence[int]) -> int:
    """`heads` has the queries' number of them, if they have that dimension."""
    return heads[0] // tensor.shape[-3] if heads and tensor.dim() > 2 and tensor.shape[-3] > 1 else 1


def for_each_head(tensor: Tensor, heads: Sequence[int]) -> Tensor:
    group = _group(tensor, heads)
    return tensor.repeat_interleave(group, -3) if group > 1 else tensor


def _summed_like(grad: Tensor, tensor: Tensor) -> Tensor:
    group = _group(tensor, grad.shape[-3:-2])
    return (grad.unflatten(-3, (-1, group)).sum(-3) if group > 1 else grad).sum_to_size(tensor.shape)


def logits_of(call: "DropoutAttentionCall[Tensor] | DropoutAttentionBackward[Tensor]") -> Tensor:
    queries, bias = widened(call.input), call.bias
    keys = for_each_head(widened(call.keys), queries.shape[-3:-2])
    logits = widened(queries @ keys.mT) * scale_of(call.scale, queries.shape[-1])
    if bias is not None:
        logits = widened(logits, torch.where(bias, 0.0, -math.inf) if bias.dtype == torch.bool else bias)
    if call.causal:
        query, key = (torch.arange(size, device=logits.device) for size in logits.shape[-2:])
        logits = logits.masked_fill(key > query[:, None], -math.inf)
    return logits


def _without_empty_rows(logits: Tensor) -> tuple[Tensor, Tensor]:
    """And which queries see no key. Their logits are 0, so that no derivative is NaN."""
    is_empty = (logits == -math.inf).all(-1, keepdim=True)
    return logits.masked_fill(is_empty, 0), is_empty


@dataclasses.dataclass
class DropoutAttentionBackward(BackwardCall, Generic[T]):
    grad: T
    input: T
    keys: T
    values: T
    bias: T | None
    causal: bool
    scale: float | None
    output: T
    logsumexp: T
    bias_needs_grad: bool
    tf32: bool = False
    grad_weights: T | None = None  # SDPA's math backend returns them. Only the formula takes this.

    @property
    def mask_shape(self) -> Sequence[int]:
        return *self.input.shape[:-1], self.keys.shape[-2]

    def results(self) -> Sequence[Result | None]:
        tensors = self.input, self.keys, self.values, self.bias if self.bias_needs_grad else None
        return [None if each is None else Result(each.dtype, each.shape) for each in tensors]

    def completed(self) -> "DropoutAttentionBackward[T]":
        return self.replaced(tf32=uses_tf32(self.input.dtype))

    def softmax(self: "DropoutAttentionBackward[Tensor]") -> Tensor:
        """Not from the logsumexp, which a second derivative would take for a constant."""
        logits, is_empty = _without_empty_rows(logits_of(self))
        return logits.softmax(-1).masked_fill(is_empty, 0)

    def unless_filled(self, grad_logits: Tensor) -> Tensor:
        return grad_logits

    def formula(self: "DropoutAttentionBackward[Tensor]", drop: Drop) -> Results[Tensor]:
        softmax, grad, heads = self.softmax(), widened(self.grad), self.input.shape[-3:-2]
        keys, values = (for_each_head(widened(each), heads) for each in (self.keys, self.values))
        grad_softmax = drop(widened(grad @ values.mT, self.grad_weights))
        grad_logits = self.unless_filled(softmax * (grad_softmax - (softmax * grad_softmax).sum(-1, keepdim=True)))
        grad_scores = grad_logits * scale_of(self.scale, self.input.shape[-1])
        return (
            grad_scores @ keys,
            _summed_like(widened(grad_scores.mT @ widened(self.input)), self.keys),
            _summed_like(widened(drop(softmax).mT @ grad), self.values),
            grad_logits.sum_to_size(self.bias.shape) if self.bias is not None and self.bias_needs_grad else None,
        )

    def gradients(self, results: Results) -> dict[str, object]:
        return dict(zip(("input", "keys", "values", "bias"), results, strict=True))


def _check_beside(name: str, tensor: Tensor, queries: Tensor) -> None:
    check_pairing(name, tensor, queries)
    if is_distributed(queries) and not is_distributed(tensor):
        raise ValueError(f"q is a DTensor, so {name} must be one too")


@dataclasses.dataclass
class DropoutAttentionCall(ForwardCall, Arguments, Generic[T]):
    input: T
    keys: T
    values: T
    bias: T | None
    causal: bool
    scale: float | None
    tf32: bool = False

    @property
    def mask_shape(self) -> Sequence[int]:
        return *self.input.shape[:-1], self.keys.shape[-2]

    def batch_shape(self) -> Sequence[int]:
        """Of the result. Raises if the operands' do not go together."""
        batch = tuple(self.input.shape[:-2])
        heads = batch[-1] if batch else 1
        for name, tensor in (("k", self.keys), ("v", self.values)):
            own = tuple(tensor.shape[:-2])
            is_grouped = len(own) > 0 and 1 < own[-1] < heads and heads % own[-1] == 0
            own = (*own[:-1], 1) if is_grouped else own
            if not broadcast_together(own, batch):
                raise ValueError(
                    f"{name}'s batch shape {tuple(tensor.shape[:-2])} does not broadcast with {batch}, "
                    "and its heads do not divide q's"
                )
            batch = tuple(torch.broadcast_shapes(own, batch))
        return batch

    def check(self: "DropoutAttentionCall[Tensor]") -> None:
        queries, keys, values, bias = self.input, self.keys, self.values, self.bias
        for name, tensor in (("q", queries), ("k", keys), ("v", values)):
            check_floating(name, tensor)
            if tensor.dim() < 2:
                raise ValueError(f"{name} needs at least 2 dimensions, but has the shape {tuple(tensor.shape)}")
            if tensor.dtype != queries.dtype:
                raise TypeError(f"{name} has dtype {tensor.dtype}, but q has {queries.dtype}")
            _check_beside(name, tensor, queries)
        if keys.shape[-1] != queries.shape[-1]:
            raise ValueError(f"k must have q's head dimension, {queries.shape[-1]}, but has {keys.shape[-1]}")
        if values.shape[-2] != keys.shape[-2]:
            raise ValueError(f"v must have a row for each of {keys.shape[-2]} keys, but has {values.shape[-2]}")
        if not isinstance(self.causal, bool):
            raise TypeError(f"causal must be True or False, but got {type(self.causal).__name__}")
        if self.scale is not None and not isinstance(self.scale, (float, int, torch.SymFloat, numbers.Real)):
            raise TypeError(f"scale must be a number, but got {type(self.scale).__name__}")
        shape = (*self.batch_shape(), queries.shape[-2], keys.shape[-2])
        if bias is not None:
            if not (isinstance(bias, Tensor) and bias.dtype == torch.bool):
                check_floating("bias", bias)
            if not broadcasts(tuple(bias.shape), shape):
                raise ValueError(f"bias's shape {tuple(bias.shape)} does not broadcast to the weights', {shape}")
            _check_beside("bias", bias, queries)
        if any(each.is_shard() and each.dim >= queries.dim() - 2 for each in getattr(queries, "placements", ())):
            raise ValueError("q may be sharded by batch or by head, but not on its last two dimensions")

    def has_kernel_shapes(self) -> bool:
        return group_of(self.input.shape, self.keys.shape, self.values.shape) is not None

    def completed(self) -> "DropoutAttentionCall[T]":
        return self.replaced(tf32=uses_tf32(self.input.dtype))

    def results(self) -> Sequence[Result | None]:
        dtype, rows = self.input.dtype, self.input.shape[:-1]
        return Result(dtype, (*rows, self.values.shape[-1])), Result(arithmetic_type(dtype), rows)

    def formula(self: "DropoutAttentionCall[Tensor]", drop: Drop) -> Results[Tensor]:
        logits, is_empty = _without_empty_rows(logits_of(self))
        values = for_each_head(widened(self.values), self.input.shape[-3:-2])
        output = drop(logits.softmax(-1).masked_fill(is_empty, 0)) @ values
        return output, logits.detach().logsumexp(-1).masked_fill(is_empty[..., 0], 0)

    def backward(self, results: Results, needed: Collection[str]) -> DropoutAttentionBackward:
        output, logsumexp = results
        return DropoutAttentionBackward(
            grad=None,  # type: ignore[type-var]
            input=self.input,
            keys=self.keys,
            values=self.values,
            bias=self.bias,
            causal=self.causal,
            scale=self.scale,
            output=output,
            logsumexp=logsumexp,
            bias_needs_grad="bias" in needed,
            tf32=self.tf32,
        )
