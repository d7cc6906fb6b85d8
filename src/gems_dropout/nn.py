"""Modules over `gems_dropout.functional`. Each takes an optional `generator`, and each `forward` an optional `key`.

TorchScript compiles every `forward`, except for the branches that `torch.jit.is_scripting()` rules out.
"""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, TypedDict, TypeVar

import torch

from gems_dropout import functional
from gems_dropout.explicit import call_checks, deployment
from gems_dropout.explicit.key_tensors import Key
from gems_dropout.models.convert import adopt
from gems_dropout.models.monte_carlo import mc_dropout
from gems_dropout.ops.fused.dropout_add_norm.formulas import check_norm_settings
from gems_dropout.ops.fused.fused_dropout.activations import activation_named
from gems_dropout.runtime.floats import FLOAT_TYPES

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


class _Options(TypedDict):
    p: float
    training: bool
    key: Key | None
    generator: torch.Generator | None


class _Keyed(torch.nn.Module):
    __jit_ignored_attributes__ = ("generator",)  # TorchScript could not save it.

    p: float
    generator: Any = None

    def _options(self, key: Key | None) -> _Options:
        """A call's own key wins over the module's generator."""
        (p, training), generator = self._setting(), self.generator if key is None else None
        p = p if type(p) is float or not isinstance(p, torch.Tensor) else float(p)
        return {"p": p, "training": training, "key": key, "generator": generator}

    def _setting(self) -> tuple[float, bool]:
        return self.p, self.training

    def __deepcopy__(self, memo: dict[int, object]) -> "_Keyed":
        """Copies share the generator. With a clone each, the layers of a stack would all draw one mask."""
        memo[id(self.generator)] = self.generator
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(torch.nn.Module.__getstate__(self), memo))
        return twin


class _Unfused(_Keyed):
    def forward(self, input: torch.Tensor, key: Key | None = None) -> torch.Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if not deployment.is_being_captured(input):
                return self._drop(input, key)
        deployment.refuse_training(self.training)
        return input

    def _drop(self, input: torch.Tensor, key: Key | None) -> torch.Tensor:
        raise NotImplementedError


class _DropIn(_Unfused):
    """Comes before one of torch's dropout modules among a class's bases."""

    inplace: bool

    def __init__(self, p: float = 0.5, inplace: bool = False, *, generator: torch.Generator | None = None) -> None:
        checked = call_checks.module_probability(float(p) if isinstance(p, torch.Tensor) else p)
        super().__init__(p if isinstance(p, torch.Tensor) else checked, inplace)
        self.generator = generator

    def _drop(self, input: torch.Tensor, key: Key | None) -> torch.Tensor:
        """A tensor that has no portable mask gets what torch's module does, unless a certain mask was asked for."""
        has_mask = input.dtype in FLOAT_TYPES and input.layout == torch.strided and not input.is_nested
        if has_mask or (self.training and (key is not None or self.generator is not None)):
            return self._drop_portably(input, self._options(key))
        return super(_Keyed, self).forward(input)

    def _drop_portably(self, input: torch.Tensor, options: _Options) -> torch.Tensor:
        raise NotImplementedError

    def _drop_channels(self, input: torch.Tensor, options: _Options, *, batched: bool) -> torch.Tensor:
        if batched:
            return functional.feature_dropout(input, inplace=self.inplace, **options)
        return functional.dropout(input, inplace=self.inplace, shared_dims=tuple(range(1, input.dim())), **options)


class Dropout(_DropIn, torch.nn.Dropout):
    def _drop_portably(self, input: torch.Tensor, options: _Options) -> torch.Tensor:
        return functional.dropout(input, inplace=self.inplace, **options)


class Dropout1d(_DropIn, torch.nn.Dropout1d):
    def _drop_portably(self, input: torch.Tensor, options: _Options) -> torch.Tensor:
        if input.dim() not in (2, 3):
            raise RuntimeError(f"dropout1d: Expected 2D or 3D input, but received a {input.dim()}D input")
        return self._drop_channels(input, options, batched=input.dim() == 3)


class Dropout2d(_DropIn, torch.nn.Dropout2d):
    def _drop_portably(self, input: torch.Tensor, options: _Options) -> torch.Tensor:
        if input.dim() != 4 and not torch.compiler.is_compiling():
            warnings.warn(f"Dropout2d reads a {input.dim()}-D input as (samples, channels, ...)", stacklevel=1)
        return self._drop_channels(input, options, batched=True)


class Dropout3d(_DropIn, torch.nn.Dropout3d):
    def _drop_portably(self, input: torch.Tensor, options: _Options) -> torch.Tensor:
        return self._drop_channels(input, options, batched=input.dim() == 5)


# torch's two alpha modules accept `inplace` and ignore it, so a model may rely on its input surviving.
class AlphaDropout(_DropIn, torch.nn.AlphaDropout):
    def _drop_portably(self, input: torch.Tensor, options: _Options) -> torch.Tensor:
        return functional.alpha_dropout(input, **options)


class FeatureAlphaDropout(_DropIn, torch.nn.FeatureAlphaDropout):
    def _drop_portably(self, input: torch.Tensor, options: _Options) -> torch.Tensor:
        return functional.feature_alpha_dropout(input, **options)


class DropPath(_Unfused):
    """Stochastic depth: drops whole samples. `drop_prob` is timm's name for `p`."""

    __jit_unused_properties__ = ("drop_prob",)

    def __init__(
        self,
        p: float = 0.0,
        scale_by_keep: bool = True,
        *,
        generator: torch.Generator | None = None,
        drop_prob: float | None = None,
    ) -> None:
        p = call_checks.either_probability(p, drop_prob)
        p = call_checks.module_probability(p)
        super().__init__()
        self.p, self.scale_by_keep, self.generator = p, scale_by_keep, generator

    @property
    def drop_prob(self) -> float:
        return self.p

    @drop_prob.setter
    def drop_prob(self, p: float) -> None:
        self.p = p

    def _drop(self, input: torch.Tensor, key: Key | None) -> torch.Tensor:
        return functional.drop_path(input, scale_by_keep=self.scale_by_keep, **self._options(key))

    def extra_repr(self) -> str:
        return f"p={self.p}, scale_by_keep={self.scale_by_keep}"


class _Fused(_Keyed):
    """Its child `dropout` is never called. It holds p and the flag, for code that sets them on every `nn.Dropout`."""

    __jit_unused_properties__ = ("p",)

    def __init__(self, p: float, generator: torch.Generator | None) -> None:
        p = call_checks.module_probability(p)
        super().__init__()
        self.dropout, self.generator = torch.nn.Dropout(p), generator

    @property
    def p(self) -> float:
        return self._setting()[0]

    @p.setter
    def p(self, p: float) -> None:
        self.dropout.p = p

    def _setting(self) -> tuple[float, bool]:
        child = self.dropout  # Some code puts an `Identity` in a dropout's place.
        return getattr(child, "p", 0.0), child.training

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "training" and hasattr(self, "dropout"):
            self.dropout.training = value

    def __setstate__(self, state: dict[str, object]) -> None:
        """Formats 1 and 2 hold p in the module itself."""
        super().__setstate__(state)
        if "p" in vars(self):
            self.dropout = torch.nn.Dropout().train(self.training)
            self.p = vars(self).pop("p")


class FusedDropoutBias(_Fused):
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
        super().__init__(p, generator)
        self.activation = activation_named(activation) or None
        self.bias = (
            None if bias_shape is None else torch.nn.Parameter(torch.zeros(bias_shape, device=device, dtype=dtype))
        )

    def reset_parameters(self) -> None:
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(
        self, input: torch.Tensor, residual: torch.Tensor | None = None, key: Key | None = None
    ) -> torch.Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if not deployment.is_being_captured(input):
                return self._drop(input, residual, key)
        deployment.refuse_training(self.training)
        return deployment.fused_without_dropout(input, self.bias, self.activation, residual)

    def _drop(self, input: torch.Tensor, residual: torch.Tensor | None, key: Key | None) -> torch.Tensor:
        options = self._options(key)
        return functional.fused_dropout(input, bias=self.bias, activation=self.activation, residual=residual, **options)

    def extra_repr(self) -> str:
        return f"p={self.p}, bias_shape={None if self.bias is None else len(self.bias)}, activation={self.activation}"


class DropoutAddNorm(_Fused):
    """`norm(dropout(input) + residual)`, with the state dict of a LayerNorm or an RMSNorm.

    By default it has a bias where that module does: for `norm="layer"` and not for `norm="rms"`.
    """

    __constants__ = ("prenorm", "out_dtype")  # TorchScript then knows what `forward` returns.
    out_dtype: Any = None  # for pickles that lack it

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
        out_dtype: torch.dtype | None = None,
    ) -> None:
        check_norm_settings(norm, eps, out_dtype)
        shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
        if len(shape) != 1:
            raise ValueError(f"normalized_shape must be the last dimension alone, but got {shape}")
        super().__init__(p, generator)
        self.eps, self.norm, self.prenorm, self.residual_in_fp32 = eps, norm, prenorm, residual_in_fp32
        self.out_dtype = out_dtype
        self.weight = torch.nn.Parameter(torch.ones(shape, device=device, dtype=dtype))
        has_bias = norm == "layer" if bias is None else bias
        self.bias = torch.nn.Parameter(torch.zeros_like(self.weight)) if has_bias else None

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(  # type: ignore[no-untyped-def]
        self,
        input: torch.Tensor,
        residual: torch.Tensor | None = None,
        input_bias: torch.Tensor | None = None,
        key: Key | None = None,
    ):
        """The output, and with `prenorm` the sum as well. Annotating that would give TorchScript a union."""
        if not torch.jit.is_scripting():  # noqa: SIM102
            if not deployment.is_being_captured(input):
                return self._drop(input, residual, input_bias, key)
        deployment.refuse_training(self.training)
        total = deployment.sum_before_norm(input, input_bias, residual, self.residual_in_fp32)
        output = deployment.normalised(total, self.weight, self.bias, self.norm, self.eps)
        output = output.type_as(input) if self.out_dtype is None else output.to(self.out_dtype)
        if self.prenorm:
            return output, total
        else:
            return output

    def _drop(
        self, input: torch.Tensor, residual: torch.Tensor | None, input_bias: torch.Tensor | None, key: Key | None
    ) -> Any:
        return functional.dropout_add_norm(
            input,
            residual,
            self.weight,
            self.bias,
            input_bias=input_bias,
            norm=self.norm,
            eps=self.eps,
            prenorm=self.prenorm,
            residual_in_fp32=self.residual_in_fp32,
            out_dtype=self.out_dtype,
            **self._options(key),
        )

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, p={self.p}, eps={self.eps}, norm={self.norm!r}, prenorm={self.prenorm}"


def convert(model: Model) -> Model:
    """Turn the model's torch dropout modules into ours, in place. Subclasses of torch's are left alone."""
    adopt(model, (Dropout, Dropout1d, Dropout2d, Dropout3d, AlphaDropout, FeatureAlphaDropout))
    return model
