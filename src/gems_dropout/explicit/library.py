"""Defines an op with every registration that PyTorch's modes need."""

from collections.abc import Callable
from typing import Any

import torch

from gems_dropout.runtime import torch_private

_library = torch.library.Library("gems_dropout", "DEF")


def is_plain_eager(*arguments: Any) -> bool:
    """Whether nothing traces, wraps or transforms a call, so that it may skip the dispatcher."""
    if torch.compiler.is_compiling() or not torch_private.is_plain_thread():
        return False
    for argument in arguments:  # `all` with a generator costs a microsecond more.
        if isinstance(argument, torch.Tensor) and not torch_private.is_plain_tensor(argument):
            return False
    return True


class Operator:
    """An op in the `gems_dropout` namespace.

    `run` computes it and `fake` gives its results' shapes. `formula` is the same op in differentiable tensor
    operations, for `torch.func` and forward AD. `differentiate` applies its `autograd.Function`; an op without one
    is differentiated through its formula. `torch.library.custom_op` would refuse the former and drop the latter's
    tangents.
    """

    def __init__(
        self,
        schema: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        formula: Callable[..., Any] | None = None,
        differentiate: Callable[..., Any] | None = None,
    ) -> None:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.op = getattr(torch.ops.gems_dropout, name).default
        self._run, self._formula, self._differentiate = run, formula, differentiate or formula
        _library.impl(name, self._backend_kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, fake, lib=_library)
        if formula:
            _library.impl(name, self._autograd_kernel, "Autograd")
            _library.impl(name, formula, "FuncTorchBatched")
            _library.impl(name, formula, "Batched")

    def __call__(self, *arguments: Any) -> Any:
        if is_plain_eager(*arguments):
            return self._differentiate(*arguments) if self._needs_grad(arguments) else self._run(*arguments)  # type: ignore[misc]
        return self.op(*arguments)

    def below_autograd(self, *arguments: Any) -> Any:
        if is_plain_eager(*arguments):
            return self._run(*arguments)
        with torch_private.below_autograd():
            return self.op(*arguments)

    @staticmethod
    def _needs_grad(arguments: tuple) -> bool:
        return torch.is_grad_enabled() and any(
            isinstance(each, torch.Tensor) and each.requires_grad for each in arguments
        )

    @torch_private.hidden_from_dynamo
    def _backend_kernel(self, *arguments: Any) -> Any:
        return self._run(*arguments)

    @torch_private.hidden_from_dynamo
    def _autograd_kernel(self, *arguments: Any) -> Any:
        assert self._formula and self._differentiate
        if torch_private.is_transformed():
            return self._formula(*arguments)
        return self._differentiate(*arguments) if self._needs_grad(arguments) else self.below_autograd(*arguments)
