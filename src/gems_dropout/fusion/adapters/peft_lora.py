"""peft's LoRA layer: `base(x) + B(A(dropout(cast(x)))) * scaling`, without the cast, the dropped copy or the sums.

Every private name of peft that the package knows is in this file.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from gems_dropout.fusion.adapters.digests import check_unchanged
from gems_dropout.fusion.chains import Unfused, objection_to
from gems_dropout.fusion.patterns.linear import LINEAR, drop_into
from gems_dropout.fusion.patterns.pattern import Outcome
from gems_dropout.fusion.records import NOT_DROPPING, Fusion, records
from gems_dropout.fusion.steps import DropoutStep, IdentityStep, LinearStep, bare_linear, step_of
from gems_dropout.runtime.declining import NOT_PLAIN, Declined
from gems_dropout.runtime.floats import autocast_type, cast
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.targets import target

CLASS = "peft.tuners.lora.layer.Linear"
_DIGESTS = {
    "forward": {"1ad9ce3e34fa", "7fe74df885fb"},  # since peft 0.16 and 0.18
    "_cast_input_dtype": {"2d3aaaa82d88"},
    "_check_forward_args": {"c22e97ad8e08"},
}


def _only_adapter(layer: Any) -> str | None:
    if layer.disable_adapters or layer.merged:
        return None
    known = layer.lora_A.keys()
    names = [name for name in layer.active_adapters if name in known]
    return names[0] if len(names) == 1 and names[0] not in layer.lora_variant else None


def _factors(hidden: torch.Tensor, up: torch.nn.Module, scaling: object) -> tuple | None:
    """The update's two matrices, if one `addmm` can do its product, its scaling and the sum."""
    linear = bare_linear(up)
    if not linear or linear.bias is not None or type(scaling) not in (float, int):
        return None
    return hidden.view(-1, hidden.shape[-1]), cast(linear.weight, hidden.dtype).t()


def _over_bare_base(
    base: LinearStep, x: torch.Tensor, drop: Callable[..., Outcome], up: torch.nn.Module, scaling: float
) -> Outcome:
    # The base's gradient comes back through the alias, so that the kernel adds it on its way.
    alias = x.detach() if x.requires_grad and torch.is_grad_enabled() else None
    hidden = drop(alias=alias)
    if isinstance(hidden, Declined):
        return hidden
    x, dtype = x if alias is None else alias, hidden.dtype
    is_alike = autocast_type(x) or all(each is None or each.dtype == dtype for each in (x, *base))
    factors = _factors(hidden, up, scaling) if is_alike else None
    if factors is None:
        result = F.linear(x, *base)
        return (result + up(hidden) * scaling).to(result.dtype)
    # The update comes first, since the large product hides the reading of it.
    if base.bias is None:
        result = torch.addmm(hidden.new_empty(()), *factors, beta=0, alpha=scaling)
    else:
        result = torch.addmm(cast(base.bias, dtype), *factors, alpha=scaling)
    result.addmm_(cast(x, dtype).reshape(-1, x.shape[-1]), cast(base.weight, dtype).t())
    return result.view(*x.shape[:-1], -1)


def _is_summable(result: torch.Tensor, hidden: torch.Tensor) -> bool:
    is_alike = type(result) is torch.Tensor and (result.dtype, result.shape[:-1]) == (hidden.dtype, hidden.shape[:-1])
    return is_alike and result.is_contiguous()


def _attempt(layer: Any, x: torch.Tensor) -> Outcome | Unfused:
    """If it is declined, nothing has run."""
    name = _only_adapter(layer)
    if name is None:
        return Declined("it has no single plain adapter that is active and unmerged")
    is_plain = torch_private.is_plain_tensor(x) and target.serves(x) and torch_private.is_plain_thread()
    if not is_plain or torch_private.has_function_mode():
        return NOT_PLAIN
    dropout, down, up, scaling = layer.lora_dropout[name], layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
    dropping: Any = step_of(dropout)
    linear: Any = step_of(down)
    if type(dropping) is IdentityStep:
        return NOT_DROPPING
    if declined := objection_to(dropping, DropoutStep) or objection_to(linear, LinearStep):
        return declined
    dtype = linear.weight.dtype if getattr(layer, "cast_input_dtype_enabled", True) else x.dtype
    drop = functools.partial(drop_into, linear, x, dropping.p, dtype=dtype)
    if base := bare_linear(layer.base_layer):
        return _over_bare_base(base, x, drop, up, scaling)
    result = layer.base_layer(x)  # It may draw random numbers, and peft calls it first.
    hidden = drop()
    if isinstance(hidden, Declined):
        return Unfused((result + up(down(dropout(x.to(dtype)))) * scaling).to(result.dtype), hidden)
    if _is_summable(result, hidden) and (factors := _factors(hidden, up, scaling)):
        return torch.addmm(result.view(-1, result.shape[-1]), *factors, alpha=scaling).view(result.shape)
    return (result + up(hidden) * scaling).to(result.dtype)


def _forward(
    original: Callable, helpers: list, layer: Any, /, x: torch.Tensor, *arguments: object, **keywords: object
) -> object:
    outcome: Outcome | Unfused
    if [getattr(each, "__func__", None) for each in (layer._cast_input_dtype, layer._check_forward_args)] != helpers:
        outcome = Declined("one of its methods has been replaced")
    elif arguments or keywords:
        outcome = Declined("it was given more than its input")
    else:
        outcome = _attempt(layer, x)
    if type(outcome) is Declined:
        records[id(layer)].note(outcome)
        return original(layer, x, *arguments, **keywords)
    result, declined = outcome if type(outcome) is Unfused else (outcome, None)
    records[id(layer)].note(declined)
    return result


def adapt(module: Any, owner: Any) -> Fusion:
    if all(type(step_of(each, heeds_hooks=False)) is not DropoutStep for each in module.lora_dropout.children()):
        return Fusion()
    check_unchanged(owner, _DIGESTS)
    helpers = [owner._cast_input_dtype, owner._check_forward_args]
    return Fusion(functools.partial(_forward, owner.forward, helpers), (LINEAR.name,))
