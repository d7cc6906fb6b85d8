"""Dropout on the portable stream: one key gives one mask on any device, dtype, layout and sharding.

A `key` is an int, taken modulo 2^64, or a one-element int64 tensor on the input's device. Without one, a call draws
its key from `generator` or from the default generator. Backward keeps only the key. Nothing here needs `enable()`.
"""

from collections.abc import Sequence

import torch

from gems_dropout import recompute
from gems_dropout.explicit import arguments
from gems_dropout.explicit.dropout import ALPHA, DROPOUT, INVERTED, UNSCALED, drop_in_place, fill
from gems_dropout.explicit.dropout_add_norm import DROPOUT_ADD_NORM
from gems_dropout.explicit.fused_dropout import FUSED_DROPOUT
from gems_dropout.explicit.keep_mask import KEEP_MASK
from gems_dropout.explicit.keys import Key, key_tensor
from gems_dropout.explicit.library import is_plain_eager
from gems_dropout.explicit.sharding import Whole, shards_of
from gems_dropout.ops.activations import ACTIVATIONS
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.tiling.strides import row_major

__all__ = [
    "alpha_dropout",
    "drop_path",
    "dropout",
    "dropout_add_norm",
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
    form: str,
    shared: Sequence[int],
    key: Key | None,
    generator: torch.Generator | None,
) -> torch.Tensor:
    if not training or p == 0 or input.numel() == 0:
        return input
    if inplace:
        arguments.check_inplace(input)
    shards = shards_of(input)
    strides = row_major(input.shape, shared)
    settings = (_own_key(shards, key, generator), float(p), form, strides, shards.start(strides))
    if inplace and is_plain_eager(input, settings[0]):
        return drop_in_place(input, *settings)
    output = shards.join(DROPOUT(shards.local(input), *settings))
    if inplace:
        return input.copy_(output)
    if not torch.compiler.is_compiling() and (scope := recompute.active.scope) and is_plain_eager(input, output):
        scope.offer(output, input, lambda output, input: fill(output, input, *settings))
    return output


def _spatial_dims(input: torch.Tensor) -> list[int]:
    arguments.check_rank(input, 2)
    return list(range(2, input.dim()))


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
    arguments.check_call(input, p, key, generator)
    shared = arguments.distinct_dims(shared_dims, input.dim()) if shared_dims != () else ()
    return _drop(input, p, training, inplace, INVERTED, shared, key, generator)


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
    arguments.check_call(input, p, key, generator)
    return _drop(input, p, training, inplace, INVERTED, _spatial_dims(input), key, generator)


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
    arguments.check_call(input, p, key, generator)
    return _drop(input, p, training, inplace, ALPHA, (), key, generator)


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
    arguments.check_call(input, p, key, generator)
    return _drop(input, p, training, inplace, ALPHA, _spatial_dims(input), key, generator)


def drop_path(
    input: torch.Tensor,
    p: float = 0.0,
    training: bool = True,
    *,
    scale_by_keep: bool = True,
    key: Key | None = None,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Stochastic depth: dropout of whole samples."""
    arguments.check_call(input, p, key, generator)
    form = INVERTED if scale_by_keep else UNSCALED
    return _drop(input, p, training, False, form, list(range(1, input.dim())), key, generator)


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

    The activations are relu, leaky_relu, gelu, gelu_tanh, silu, squared_relu, star_relu and smelu.
    """
    if bias is None and activation is None and residual is None:
        return dropout(input, p, training, key=key, generator=generator)
    arguments.check_call(input, p, key, generator)
    arguments.check_rank(input, 1)
    arguments.check_operand("bias", bias, input, per_column=True)
    arguments.check_operand("residual", residual, input, per_column=False)
    if activation is not None:
        arguments.check_choice("activation", activation, ACTIVATIONS)
    shards = shards_of(input)
    tensors = shards.local(input), shards.local_parameter(bias), shards.local(residual)
    return shards.join(FUSED_DROPOUT(*tensors, activation or "", *_row_mask(shards, p, training, key, generator)))


def dropout_add_norm(
    input: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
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
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`norm(dropout(input + input_bias) + residual)` over the last dimension, in one pass.

    `norm` is "layer" or "rms". `prenorm` also returns the sum before the norm, which has the residual's dtype, or
    with `residual_in_fp32` at least fp32.
    """
    arguments.check_call(input, p, key, generator)
    arguments.check_rank(input, 1)
    arguments.check_choice("norm", norm, arguments.NORMS)
    arguments.check_eps(eps)
    arguments.check_floating("weight", weight)
    arguments.check_operand("residual", residual, input, per_column=False)
    for name, parameter in (("weight", weight), ("bias", bias), ("input_bias", input_bias)):
        arguments.check_operand(name, parameter, input, per_column=True)
    shards = shards_of(input, whole_rows=True)
    total_dtype = input.dtype if residual is None else residual.dtype
    output, total, _ = DROPOUT_ADD_NORM(
        shards.local(input),
        shards.local(residual),
        *[shards.local_parameter(parameter) for parameter in (weight, bias, input_bias)],
        float(eps),
        norm == "layer",
        arithmetic_type(total_dtype) if residual_in_fp32 else total_dtype,
        bool(prenorm) or (input.requires_grad and torch.is_grad_enabled()),
        *_row_mask(shards, p, training, key, generator),
    )
    return (shards.join(output), shards.join(total)) if prenorm else shards.join(output)
