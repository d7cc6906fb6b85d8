"""Dropout on the portable stream: one key gives one mask on any device, dtype, layout and sharding.

A `key` is an int, taken modulo 2^64, or a one-element int64 tensor on the input's device. Without one, a call draws
its key from `generator` or from the default generator. Backward keeps only the key. Nothing here needs `enable()`.
"""

from collections.abc import Sequence

import torch

from gems_dropout.explicit import call_checks, forcing
from gems_dropout.explicit.keep_mask import KEEP_MASK
from gems_dropout.explicit.key_tensors import Key, key_tensor
from gems_dropout.explicit.keyed_op import Dropping, KeyedOp
from gems_dropout.explicit.library import is_plain_eager
from gems_dropout.explicit.portable_dropout import (
    ALPHA,
    CHANNELS,
    DROPOUT,
    EAGER_DROPOUT,
    EAGER_DROPOUT_,
    INVERTED,
    SAMPLES,
    UNSCALED,
    DropoutArguments,
    PortableDropout,
    drop_in_place,
)
from gems_dropout.explicit.sharding import replicated_like, shards_of, splits_products
from gems_dropout.ops.common.checks import check_floating
from gems_dropout.ops.fused import operands
from gems_dropout.ops.fused.dropout_add_norm import DROPOUT_ADD_NORM, NormArguments
from gems_dropout.ops.fused.dropout_attention import DROPOUT_ATTENTION, DropoutAttentionCall
from gems_dropout.ops.fused.dropout_attention.formulas import for_each_head
from gems_dropout.ops.fused.dropout_linear import DROPOUT_LINEAR, LinearCall
from gems_dropout.ops.fused.fused_dropout import FUSED_DROPOUT, FusedDropoutCall
from gems_dropout.ops.fused.softmax_dropout_matmul import SOFTMAX_DROPOUT_MATMUL, AttentionArguments
from gems_dropout.ops.fused.softmax_dropout_matmul.formulas import plain_logits
from gems_dropout.recompute.scope import current_scope
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import autocast_type, cast, uses_tf32
from gems_dropout.runtime.targets import target
from gems_dropout.tiling.strides import row_major

__all__ = [
    "alpha_dropout",
    "drop_path",
    "dropout",
    "dropout_add_norm",
    "dropout_attention",
    "dropout_linear",
    "feature_alpha_dropout",
    "feature_dropout",
    "fused_dropout",
    "keep_mask",
    "softmax_dropout_matmul",
]

_FUSED_DROPOUT = KeyedOp(FUSED_DROPOUT)
_DROPOUT_ADD_NORM = KeyedOp(DROPOUT_ADD_NORM)
_DROPOUT_ATTENTION = KeyedOp(DROPOUT_ATTENTION)
_DROPOUT_LINEAR = KeyedOp(DROPOUT_LINEAR)
_SOFTMAX_DROPOUT_MATMUL = KeyedOp(SOFTMAX_DROPOUT_MATMUL)


def _drop(
    input: torch.Tensor,
    p: float,
    training: bool,
    inplace: bool,
    *,
    key: Key | None,
    generator: torch.Generator | None,
    form: str = INVERTED,
    shared_dims: object = (),
    masked_dims: int | None = None,
) -> torch.Tensor:
    if forcing.blocks:
        training = forcing.training_for(p, training)
    if training and not torch.compiler.is_compiling():
        eagerly = EAGER_DROPOUT_ if inplace else EAGER_DROPOUT
        output = eagerly(key, generator, p, True, (input, inplace, form, shared_dims, masked_dims))
        if type(output) is not Declined:
            return output
    call_checks.check_call(input, p, key, generator)
    arguments = DropoutArguments(input, inplace, form, shared_dims, masked_dims)
    strides = arguments.mask_strides()
    if not training or p == 0 or input.numel() == 0:
        return input
    if inplace:
        call_checks.check_inplace(input)
    shards = shards_of(input)
    own_key, dropout = shards.own_key(key, generator), PortableDropout(float(p), form, strides, shards.start(strides))
    if inplace and is_plain_eager(input, own_key) and not target.serves(input):
        return drop_in_place(input, own_key, dropout)
    output = shards.join(DROPOUT(shards.local(input), own_key, *dropout), input.shape)
    if inplace:
        return input.copy_(output)
    if is_plain_eager(input, output) and (scope := current_scope()):
        scope.offer(arguments.aten_name(), output, input, lambda input: DROPOUT(input, own_key, *dropout))
    return output


def dropout(
    input: torch.Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    shared_dims: Sequence[int] = (),
    key: Key | None = None,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Zero elements with probability `p` and scale the rest by `1 / (1 - p)`. The mask repeats along `shared_dims`."""
    return _drop(input, p, training, inplace, key=key, generator=generator, shared_dims=shared_dims)


def feature_dropout(
    input: torch.Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    key: Key | None = None,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Dropout of whole channels of a (samples, channels, ...) tensor."""
    return _drop(input, p, training, inplace, key=key, generator=generator, masked_dims=CHANNELS)


def alpha_dropout(
    input: torch.Tensor,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    key: Key | None = None,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Dropout that keeps a SELU network's mean and variance. As in torch, `training` is off by default."""
    return _drop(input, p, training, inplace, key=key, generator=generator, form=ALPHA)


def feature_alpha_dropout(
    input: torch.Tensor,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    key: Key | None = None,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Alpha dropout of whole channels. As in torch, `training` is off by default."""
    return _drop(input, p, training, inplace, key=key, generator=generator, form=ALPHA, masked_dims=CHANNELS)


def drop_path(
    input: torch.Tensor,
    p: float = 0.0,
    training: bool = True,
    *,
    scale_by_keep: bool = True,
    key: Key | None = None,
    generator: torch.Generator | None = None,
    drop_prob: float | None = None,
) -> torch.Tensor:
    """Stochastic depth: dropout of whole samples. `drop_prob` is timm's name for `p`."""
    p, form = call_checks.either_probability(p, drop_prob), INVERTED if scale_by_keep else UNSCALED
    return _drop(input, p, training, False, key=key, generator=generator, form=form, masked_dims=SAMPLES)


def keep_mask(shape: Sequence[int], p: float, key: Key, *, device: torch.device | str | None = None) -> torch.Tensor:
    """The bool mask that `key` gives, True where kept. By default it is made where a tensor key lies."""
    call_checks.check_probability(p)
    call_checks.check_shape(shape)
    if device is None:
        device = key.device if isinstance(key, torch.Tensor) else torch.empty(0).device
    call_checks.check_key(key, torch.device(device))
    return KEEP_MASK(key_tensor(key, torch.device(device)), list(shape), float(p), row_major(shape), 0)


def _dropping(p: float, training: bool, key: Key | None, generator: torch.Generator | None) -> Dropping:
    return Dropping(key, generator, p, forcing.training_for(p, training) if forcing.blocks else training)


def fused_dropout(
    input: torch.Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    key: Key | None = None,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """`dropout(activation(input + bias)) + residual` in one pass, with the mask `keep_mask(input.shape, p, key)`.

    The activations are relu, leaky_relu, gelu, gelu_tanh, silu, squared_relu, star_relu and smelu, also under
    transformers' names for them. `bias` and `residual` may broadcast.
    """
    if bias is None and activation is None and residual is None:
        return dropout(input, p, training, key=key, generator=generator)
    arguments, dropping = FusedDropoutCall(input, bias, residual, activation), _dropping(p, training, key, generator)
    if type(output := _FUSED_DROPOUT.eagerly(arguments, dropping)) is not Declined:
        return output
    if not arguments.has_kernel_shapes():
        input, bias = operands.with_bias(input, bias)
        apart = residual if residual is not None and operands.widens(residual, input) else None
        inner = operands.expanded(residual, input) if apart is None else None
        output = fused_dropout(
            input, p, training, bias=bias, activation=activation, residual=inner, key=key, generator=generator
        )
        return output if apart is None else output + apart
    return _FUSED_DROPOUT.through_library(arguments.as_call(), dropping)[0]


def dropout_add_norm(
    input: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None = None,
    p: float = 0.5,
    training: bool = True,
    *,
    input_bias: torch.Tensor | None = None,
    norm: str = "layer",
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    key: Key | None = None,
    generator: torch.Generator | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`norm(dropout(input + input_bias) + residual)` over the last dimension, in one pass.

    `norm` is "layer" or "rms". The output has `out_dtype`, or the input's. `prenorm` also returns the sum before the
    norm, which has the dtype that adding gives, or with `residual_in_fp32` at least fp32.
    """
    arguments = NormArguments(
        input, residual, weight, bias, input_bias, norm, eps, prenorm, residual_in_fp32, out_dtype
    )
    return _add_and_normalise(arguments, _dropping(p, training, key, generator))


def _add_and_normalise(
    arguments: NormArguments[torch.Tensor], dropping: Dropping
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    if type(result := _DROPOUT_ADD_NORM.eagerly(arguments, dropping)) is not Declined:
        return result
    input, residual, weight, out_dtype = arguments.input, arguments.residual, arguments.weight, arguments.out_dtype
    if not arguments.has_kernel_shapes():
        input, input_bias = operands.with_bias(input, arguments.input_bias)
        if residual is not None and operands.widens(residual, input):
            out_dtype = out_dtype or (residual if residual.dtype == torch.float64 else input).dtype
            input = fused_dropout(input, bias=input_bias, **dropping._asdict()) + residual
            residual, input_bias, dropping = None, None, dropping._replace(p=0.0)
        if weight is None:
            weight = torch.ones(input.shape[-1], dtype=input.dtype, device=input.device)
        residual = operands.expanded(residual, input)
        shaped = arguments.replaced(input=input, residual=residual, weight=weight, input_bias=input_bias)
        return _add_and_normalise(shaped.replaced(out_dtype=out_dtype), dropping)
    # The library op's output has its input's dtype, and widening that first changes no value.
    out_dtype = out_dtype or input.dtype
    call = arguments.as_call().replaced(input=cast(input, torch.promote_types(input.dtype, out_dtype)))
    output, *total = _DROPOUT_ADD_NORM.through_library(call, dropping, whole_rows=True)
    return (cast(output, out_dtype), total[0]) if arguments.prenorm else cast(output, out_dtype)


def dropout_linear(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    p: float = 0.5,
    training: bool = True,
    *,
    key: Key | None = None,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """`linear(dropout(input), weight, bias)`. No dropped copy is saved for backward.

    The product and the output have autocast's dtype, or without autocast the input's.
    """
    check_floating("input", input)
    dtype, dropping = autocast_type(input, input.device.type) or input.dtype, _dropping(p, training, key, generator)
    call = LinearCall(input, weight, bias, dtype, not torch.compiler.is_compiling() and uses_tf32(dtype))
    if type(output := _DROPOUT_LINEAR.eagerly(call, dropping)) is not Declined:
        return output
    is_for_kernel = dropping.training and p != 0 and weight.numel() and input.numel()
    if is_for_kernel and not splits_products(input, weight):
        return _DROPOUT_LINEAR.through_library(call, dropping)[0]
    weight, bias = (replicated_like(each, input) for each in (weight, bias))
    hidden = dropout(input, **dropping._asdict())
    return torch.nn.functional.linear(hidden, cast(weight, dtype), None if bias is None else cast(bias, dtype))


def softmax_dropout_matmul(
    scores: torch.Tensor,
    values: torch.Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    scale: float | None = None,
    bias: torch.Tensor | None = None,
    return_weights: bool = False,
    key: Key | None = None,
    generator: torch.Generator | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`dropout(softmax(scores * scale + bias, -1)) @ values`, which saves nothing of the scores' size but the scores.

    A bool `bias` is True where a key counts. The output has autocast's dtype, or without autocast that of the values.
    `return_weights` also returns the dropped weights.
    """
    check_floating("scores", scores)
    check_floating("values", values)
    autocast, dropping = autocast_type(scores, scores.device.type), _dropping(p, training, key, generator)
    dtype, widens_softmax = autocast or values.dtype, autocast is not None and scores.device.type != "cpu"
    tf32 = not torch.compiler.is_compiling() and uses_tf32(dtype)
    arguments = AttentionArguments(scores, values, bias, scale, return_weights, autocast, widens_softmax, tf32)
    if type(result := _SOFTMAX_DROPOUT_MATMUL.eagerly(arguments, dropping)) is not Declined:
        return result
    call = arguments.as_call()
    if arguments.has_kernel_shapes() and scores.numel():
        output, *weights = _SOFTMAX_DROPOUT_MATMUL.through_library(call, dropping)
        return (output, weights[0]) if return_weights else output
    dropped = dropout(plain_logits(scores, call.scale, bias).softmax(-1), **dropping._asdict())
    output = cast(dropped, dtype) @ cast(values, dtype)
    return (output, dropped) if return_weights else output


def dropout_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    bias: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    key: Key | None = None,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """`dropout(softmax(q @ k.mT * scale + bias, -1)) @ v`, which neither makes nor saves anything of the scores' size.

    The mask is `keep_mask((..., queries, keys), p, key)`. The rest is as in SDPA: a bool `bias` is True where a key
    counts, `causal` lets query `i` see the keys up to `i`, and a query that sees none gives 0. `k` and `v` may have
    fewer heads than `q`.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_floating(name, tensor)
    if dtype := autocast_type(q, q.device.type):
        q, k, v = (each if each.dtype == torch.float64 else cast(each, dtype) for each in (q, k, v))
    tf32, dropping = not torch.compiler.is_compiling() and uses_tf32(q.dtype), _dropping(p, training, key, generator)
    call = DropoutAttentionCall(q, k, v, bias, causal, scale, tf32)
    if type(output := _DROPOUT_ATTENTION.eagerly(call, dropping)) is not Declined:
        return output
    if not call.has_kernel_shapes():
        q = q.expand(*call.batch_shape(), -1, -1)
        call = call.replaced(input=q, keys=for_each_head(k, q.shape[-3:-2]), values=for_each_head(v, q.shape[-3:-2]))
    return _DROPOUT_ATTENTION.through_library(call, dropping)[0]
