"""Dropout on the portable stream: one key gives one mask on any device, dtype, layout and sharding.

A `key` is an int, taken modulo 2^64, or a one-element int64 tensor on the input's device. Without one, a call draws
its key from `generator` or from the default generator. Backward keeps only the key. Nothing here needs `enable()`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from gems_dropout.explicit import arguments, forcing, operands
from gems_dropout.explicit.direct.dropout import DIRECT_DROPOUT, DIRECT_DROPOUT_IN_PLACE
from gems_dropout.explicit.direct.dropout_add_norm import DIRECT_DROPOUT_ADD_NORM
from gems_dropout.explicit.direct.dropout_linear import DIRECT_DROPOUT_LINEAR
from gems_dropout.explicit.direct.fused_dropout import DIRECT_FUSED_DROPOUT
from gems_dropout.explicit.dropout import DROPOUT, counted_as, drop_in_place
from gems_dropout.explicit.dropout_add_norm import DROPOUT_ADD_NORM, Forward, total_dtype
from gems_dropout.explicit.dropout_linear import DROPOUT_LINEAR
from gems_dropout.explicit.fused_dropout import FUSED_DROPOUT
from gems_dropout.explicit.keep_mask import KEEP_MASK
from gems_dropout.explicit.keys import Key, key_tensor
from gems_dropout.explicit.library import is_plain_eager
from gems_dropout.explicit.sharding import Whole, replicated_like, shards_of, splits_products
from gems_dropout.ops.dropout_linear import takes_rank
from gems_dropout.ops.portable_dropout import ALPHA, INVERTED, UNSCALED
from gems_dropout.recompute.scope import current_scope
from gems_dropout.runtime.floats import autocast_type, uses_tf32
from gems_dropout.runtime.targets import target
from gems_dropout.tiling.strides import row_major

__all__ = [
    "alpha_dropout",
    "drop_path",
    "dropout",
    "dropout_add_norm",
    "dropout_linear",
    "feature_alpha_dropout",
    "feature_dropout",
    "fused_dropout",
    "keep_mask",
]


def _own_key(shards: Whole, key: Key | None, generator: torch.Generator | None) -> torch.Tensor:
    """A key that belongs to this call alone."""
    if key is None:
        if generator is not None:
            arguments.check_not_checkpointed()
        return shards.draw_key(generator)
    if isinstance(key, torch.Tensor):
        return key.clone()  # The caller may step it before backward runs.
    return key_tensor(key, shards.input.device)


def _drop(
    input: torch.Tensor,
    p: float,
    training: bool,
    inplace: bool,
    *,
    key: Key | None,
    generator: torch.Generator | None,
    form: str = INVERTED,
    shared_dims: Any = (),
    shared_from: int | None = None,
) -> torch.Tensor:
    if forcing.blocks:
        training = forcing.training_for(p, training)
    if training and not torch.compiler.is_compiling():
        direct = DIRECT_DROPOUT_IN_PLACE if inplace else DIRECT_DROPOUT
        output = direct(key, generator, input, p, True, inplace, form, shared_dims, shared_from)
        if output is not None:
            return output
    arguments.check_call(input, p, key, generator)
    shared = arguments.shared_dims(input.shape, shared_dims, shared_from)
    if not training or p == 0 or input.numel() == 0:
        return input
    if inplace:
        arguments.check_inplace(input)
    shards = shards_of(input)
    strides = row_major(input.shape, shared)
    settings = (_own_key(shards, key, generator), float(p), form, strides, shards.start(strides))
    if inplace and is_plain_eager(input, settings[0]) and not target.serves(input):
        return drop_in_place(input, *settings)
    output = shards.join(DROPOUT(shards.local(input), *settings))
    if inplace:
        return input.copy_(output)
    if is_plain_eager(input, output) and (scope := current_scope()):
        layout = output.shape, output.stride()
        op = counted_as(form, shared_from)
        scope.offer(op, output, input, lambda input: input.new_empty_strided(*layout).copy_(DROPOUT(input, *settings)))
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
    return _drop(input, p, training, inplace, key=key, generator=generator, shared_from=2)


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
    return _drop(input, p, training, inplace, key=key, generator=generator, form=ALPHA, shared_from=2)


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
    p, form = arguments.either_probability(p, drop_prob), INVERTED if scale_by_keep else UNSCALED
    return _drop(input, p, training, False, key=key, generator=generator, form=form, shared_from=1)


def keep_mask(shape: Sequence[int], p: float, key: Key, *, device: torch.device | str | None = None) -> torch.Tensor:
    """The bool mask that `key` gives, True where kept. By default it is made where a tensor key lies."""
    arguments.check_probability(p)
    arguments.check_shape(shape)
    if device is None:
        device = key.device if isinstance(key, torch.Tensor) else torch.empty(0).device
    arguments.check_key(key, torch.device(device))
    return KEEP_MASK(key_tensor(key, torch.device(device)), list(shape), float(p), row_major(shape), 0)


def _row_mask(shards: Whole, p: float, training: bool, key: Key | None, generator: torch.Generator | None) -> tuple:
    strides = row_major(shards.input.shape)
    is_dropping = training and p != 0 and shards.input.numel() != 0
    return _own_key(shards, key, generator) if is_dropping else None, float(p), strides, shards.start(strides)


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
    if forcing.blocks:
        training = forcing.training_for(p, training)
    if not torch.compiler.is_compiling():
        output = DIRECT_FUSED_DROPOUT(key, generator, input, p, training, bias, residual, activation)
        if output is not None:
            return output
    arguments.check_call(input, p, key, generator)
    arguments.check_fused(input, bias, residual, activation)
    if not operands.have_kernel_shapes(input, residual, bias):
        input, bias = operands.with_bias(input, bias)
        options: dict[str, Any] = {"bias": bias, "activation": activation, "key": key, "generator": generator}
        if residual is not None and operands.widens(residual, input):
            return fused_dropout(input, p, training, **options) + residual
        return fused_dropout(input, p, training, residual=operands.expanded(residual, input), **options)
    shards = shards_of(input)
    tensors = shards.local(input), shards.local_parameter(bias), shards.local(residual)
    mask = _row_mask(shards, p, training, key, generator)
    return shards.join(FUSED_DROPOUT(*tensors, arguments.activation_named(activation), *mask))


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
    if forcing.blocks:
        training = forcing.training_for(p, training)
    if not torch.compiler.is_compiling():
        tensors, settings = (residual, weight, bias, input_bias), (norm, eps, prenorm, residual_in_fp32, out_dtype)
        result = DIRECT_DROPOUT_ADD_NORM(key, generator, input, p, training, *tensors, *settings)
        if result is not None:
            return result
    arguments.check_call(input, p, key, generator)
    arguments.check_norm(input, residual, weight, bias, input_bias, norm=norm, eps=eps, out_dtype=out_dtype)
    if weight is None or not operands.have_kernel_shapes(input, residual, input_bias):
        input, input_bias = operands.with_bias(input, input_bias)
        if residual is not None and operands.widens(residual, input):
            out_dtype = out_dtype or (residual if residual.dtype == torch.float64 else input).dtype
            input = fused_dropout(input, p, training, bias=input_bias, key=key, generator=generator) + residual
            residual, input_bias, p = None, None, 0.0
        return dropout_add_norm(
            input,
            operands.expanded(residual, input),
            torch.ones(input.shape[-1], dtype=input.dtype, device=input.device) if weight is None else weight,
            bias,
            p,
            training,
            input_bias=input_bias,
            norm=norm,
            eps=eps,
            prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
            key=key,
            generator=generator,
            out_dtype=out_dtype,
        )
    shards, out_dtype = shards_of(input, whole_rows=True), out_dtype or input.dtype
    own_key, p, strides, start = _row_mask(shards, p, training, key, generator)
    call = Forward(
        # The op's output has its input's dtype, and widening that first changes no value.
        input=shards.local(operands.cast(input, torch.promote_types(input.dtype, out_dtype))),
        residual=shards.local(residual),
        weight=shards.local_parameter(weight),
        bias=shards.local_parameter(bias),
        input_bias=shards.local_parameter(input_bias),
        eps=float(eps),
        centred=norm == "layer",
        total_dtype=total_dtype(input, residual, residual_in_fp32),
        keep_total=bool(prenorm),
        key=own_key,
        p=p,
        strides=strides,
        start=start,
    )
    output, total, _ = DROPOUT_ADD_NORM(*call)
    output = shards.join(operands.cast(output, out_dtype))
    return (output, shards.join(total)) if prenorm else output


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
    """`linear(dropout(input), weight, bias)`. Up to 128 outputs take one pass, and no dropped copy is made or saved.

    The product and the output have autocast's dtype, or without autocast the input's.
    """
    if forcing.blocks:
        training = forcing.training_for(p, training)
    arguments.check_floating("input", input)
    arguments.check_probability(p)
    dtype, is_dropping = autocast_type(input, input.device.type) or input.dtype, training and p != 0
    if is_dropping and not torch.compiler.is_compiling():
        output = DIRECT_DROPOUT_LINEAR(key, generator, input, p, True, weight, bias, dtype, uses_tf32(dtype))
        if output is not None:
            return output
    arguments.check_call(input, p, key, generator)
    arguments.check_linear(input, weight, bias)
    if not (is_dropping and takes_rank(weight.shape[0]) and input.numel()) or splits_products(input, weight):
        hidden = dropout(input, p, training, key=key, generator=generator)
        weight, bias = (replicated_like(each, input) for each in (weight, bias))
        return torch.nn.functional.linear(
            hidden, operands.cast(weight, dtype), None if bias is None else operands.cast(bias, dtype)
        )
    shards = shards_of(input)
    tensors = shards.local(input), shards.local_parameter(weight), shards.local_parameter(bias)
    output = DROPOUT_LINEAR(*tensors, dtype, *_row_mask(shards, p, training, key, generator))
    return shards.join(output, width=weight.shape[0])
