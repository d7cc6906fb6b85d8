"""Modules over `gems_dropout.functional`. Each takes an optional `generator`, and each `forward` an optional `key`."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch

from gems_dropout import functional
from gems_dropout.explicit import arguments
from gems_dropout.explicit.keys import Key
from gems_dropout.ops.activations import ACTIVATIONS

__all__ = [
    "AlphaDropout",
    "DropPath",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "DropoutAddNorm",
    "FeatureAlphaDropout",
    "FusedDropoutBias",
    "convert",
    "mc_dropout",
]

Model = TypeVar("Model", bound=torch.nn.Module)


class _Keyed(torch.nn.Module):
    p: float
    generator: torch.Generator | None = None

    def _randomness(self, key: Key | None) -> dict[str, Any]:
        """A call's own key wins over the module's generator."""
        return {"key": key, "generator": self.generator if key is None else None}


class _DropIn(_Keyed):
    """Comes before one of torch's dropout modules among a class's bases."""

    inplace: bool

    def __init__(self, p: float = 0.5, inplace: bool = False, *, generator: torch.Generator | None = None) -> None:
        arguments.check_probability(p)
        super().__init__(p, inplace)
        self.generator = generator

    def _drop_channels(self, input: torch.Tensor, key: Key | None, *, batched: bool) -> torch.Tensor:
        if batched:
            return functional.feature_dropout(input, self.p, self.training, self.inplace, **self._randomness(key))
        shared = tuple(range(1, input.dim()))
        return functional.dropout(
            input, self.p, self.training, self.inplace, shared_dims=shared, **self._randomness(key)
        )


class Dropout(_DropIn, torch.nn.Dropout):
    def forward(self, input: torch.Tensor, *, key: Key | None = None) -> torch.Tensor:
        return functional.dropout(input, self.p, self.training, self.inplace, **self._randomness(key))


class Dropout1d(_DropIn, torch.nn.Dropout1d):
    def forward(self, input: torch.Tensor, *, key: Key | None = None) -> torch.Tensor:
        if input.dim() not in (2, 3):
            raise RuntimeError(f"dropout1d: Expected 2D or 3D input, but received a {input.dim()}D input")
        return self._drop_channels(input, key, batched=input.dim() == 3)


class Dropout2d(_DropIn, torch.nn.Dropout2d):
    def forward(self, input: torch.Tensor, *, key: Key | None = None) -> torch.Tensor:
        if input.dim() != 4 and not torch.compiler.is_compiling():
            warnings.warn(f"Dropout2d reads a {input.dim()}-D input as (samples, channels, ...)", stacklevel=1)
        return self._drop_channels(input, key, batched=True)


class Dropout3d(_DropIn, torch.nn.Dropout3d):
    def forward(self, input: torch.Tensor, *, key: Key | None = None) -> torch.Tensor:
        return self._drop_channels(input, key, batched=input.dim() == 5)


# torch's two alpha modules accept `inplace` and ignore it, so a model may rely on its input surviving.
class AlphaDropout(_DropIn, torch.nn.AlphaDropout):
    def forward(self, input: torch.Tensor, *, key: Key | None = None) -> torch.Tensor:
        return functional.alpha_dropout(input, self.p, self.training, **self._randomness(key))


class FeatureAlphaDropout(_DropIn, torch.nn.FeatureAlphaDropout):
    def forward(self, input: torch.Tensor, *, key: Key | None = None) -> torch.Tensor:
        return functional.feature_alpha_dropout(input, self.p, self.training, **self._randomness(key))


class _Standalone(_Keyed):
    def __init__(self, p: float, generator: torch.Generator | None) -> None:
        arguments.check_probability(p)
        super().__init__()
        self.p, self.generator = p, generator


class DropPath(_Standalone):
    """Stochastic depth: drops whole samples."""

    def __init__(self, p: float = 0.0, scale_by_keep: bool = True, *, generator: torch.Generator | None = None) -> None:
        super().__init__(p, generator)
        self.scale_by_keep = scale_by_keep

    def forward(self, input: torch.Tensor, *, key: Key | None = None) -> torch.Tensor:
        return functional.drop_path(
            input, self.p, self.training, scale_by_keep=self.scale_by_keep, **self._randomness(key)
        )

    def extra_repr(self) -> str:
        return f"p={self.p}, scale_by_keep={self.scale_by_keep}"


class FusedDropoutBias(_Standalone):
    """`dropout(activation(input + bias)) + residual`. The bias starts at zero; `bias_shape=None` means no bias."""

    def __init__(
        self,
        p: float = 0.5,
        bias_shape: int | None = None,
        activation: str | None = None,
        *,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if activation is not None:
            arguments.check_choice("activation", activation, ACTIVATIONS)
        super().__init__(p, generator)
        self.activation = activation
        self.bias = (
            None if bias_shape is None else torch.nn.Parameter(torch.zeros(bias_shape, device=device, dtype=dtype))
        )

    def reset_parameters(self) -> None:
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(
        self, input: torch.Tensor, residual: torch.Tensor | None = None, *, key: Key | None = None
    ) -> torch.Tensor:
        return functional.fused_dropout(
            input,
            self.p,
            self.training,
            bias=self.bias,
            activation=self.activation,
            residual=residual,
            **self._randomness(key),
        )

    def extra_repr(self) -> str:
        return f"p={self.p}, bias_shape={None if self.bias is None else len(self.bias)}, activation={self.activation}"


class DropoutAddNorm(_Standalone):
    """`norm(dropout(input) + residual)`, with the state dict of a LayerNorm or an RMSNorm.

    By default it has a bias where that module does: for `norm="layer"` and not for `norm="rms"`.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        p: float = 0.5,
        eps: float = 1e-5,
        *,
        norm: str = "layer",
        bias: bool | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        arguments.check_choice("norm", norm, arguments.NORMS)
        arguments.check_eps(eps)
        shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
        if len(shape) != 1:
            raise ValueError(f"normalized_shape must be the last dimension alone, but got {shape}")
        super().__init__(p, generator)
        self.eps, self.norm, self.prenorm, self.residual_in_fp32 = eps, norm, prenorm, residual_in_fp32
        self.weight = torch.nn.Parameter(torch.ones(shape, device=device, dtype=dtype))
        has_bias = norm == "layer" if bias is None else bias
        self.bias = torch.nn.Parameter(torch.zeros_like(self.weight)) if has_bias else None

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(
        self,
        input: torch.Tensor,
        residual: torch.Tensor | None = None,
        *,
        input_bias: torch.Tensor | None = None,
        key: Key | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        return functional.dropout_add_norm(
            input,
            residual,
            self.weight,
            self.bias,
            self.p,
            self.training,
            input_bias=input_bias,
            norm=self.norm,
            eps=self.eps,
            prenorm=self.prenorm,
            residual_in_fp32=self.residual_in_fp32,
            **self._randomness(key),
        )

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, p={self.p}, eps={self.eps}, norm={self.norm!r}, prenorm={self.prenorm}"


_REPLACEMENTS: dict[type, type] = {
    ours.__bases__[-1]: ours for ours in (Dropout, Dropout1d, Dropout2d, Dropout3d, AlphaDropout, FeatureAlphaDropout)
}

# The last four apply dropout by their own flag, or skip their dropout modules in eval.
_MODULES_WITH_DROPOUT = (
    _Keyed,
    *_REPLACEMENTS,
    torch.nn.MultiheadAttention,
    torch.nn.RNNBase,
    torch.nn.TransformerEncoder,
    torch.nn.TransformerEncoderLayer,
)


def convert(model: Model) -> Model:
    """Turn the model's torch dropout modules into ours, in place. Subclasses of torch's are left alone."""
    for module in model.modules():
        # Changing the class keeps hooks, flags and every reference to the module.
        module.__class__ = _REPLACEMENTS.get(type(module), type(module))
    return model


@contextlib.contextmanager
def mc_dropout(model: Model) -> Iterator[Model]:
    """Keep dropout active within the block, for Monte Carlo estimates. Batch norm stays as it is."""
    flags = {module: module.training for module in model.modules() if isinstance(module, _MODULES_WITH_DROPOUT)}
    try:
        for module in flags:
            module.training = True
        yield model
    finally:
        for module, training in flags.items():
            module.training = training
