"""peft's LoRA layer: `base(x) + B(A(dropout(cast(x)))) * scaling`, without the cast, the dropped copy or the sums.

Every private name of peft that the package knows is in this file.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from gems_dropout.explicit.operands import cast
from gems_dropout.fusion.adapters.guard import check_unchanged
from gems_dropout.fusion.chains import NOT_PLAIN, reason_against
from gems_dropout.fusion.patterns.linear import LINEAR, drop_into
from gems_dropout.fusion.records import Fusion, records
from gems_dropout.fusion.steps import Dropout, Identity, Linear, bare_linear, step_of
from gems_dropout.runtime import torch_private
from gems_dropout.runtime.floats import autocast_type
from gems_dropout.runtime.targets import target

CLASS = "peft.tuners.lora.layer.Linear"
_DIGESTS = {
    "forward": {"1ad9ce3e34fa", "7fe74df885fb"},  # since peft 0.16 and 0.18
    "_cast_input_dtype": {"2d3aaaa82d88"},
    "_check_forward_args": {"c22e97ad8e08"},
}

Outcome = tuple[Any, str | None]  # the layer's result, or None if nothing has run, and why the kernel did not


def _only_adapter(layer: Any) -> str | None:
    if layer.disable_adapters or layer.merged:
        return None
    known = layer.lora_A.keys()
    names = [name for name in layer.active_adapters if name in known]
    return names[0] if len(names) == 1 and names[0] not in layer.lora_variant else None


def _factors(hidden: torch.Tensor, up: torch.nn.Module, scaling: Any) -> tuple | None:
    """The update's two matrices, if one `addmm` can do its product, its scaling and the sum."""
    linear = bare_linear(up)
    if not linear or linear.bias is not None or type(scaling) not in (float, int):
        return None
    return hidden.view(-1, hidden.shape[-1]), cast(linear.weight, hidden.dtype).t()


def _over_bare_base(base: Linear, x: Any, drop: Callable[..., Any], up: Any, scaling: Any) -> Outcome:
    # The base's gradient comes back through the alias, so that the kernel adds it on its way.
    alias = x.detach() if x.requires_grad and torch.is_grad_enabled() else None
    hidden = drop(alias=alias)
    if type(hidden) is not torch.Tensor:
        return None, hidden or NOT_PLAIN
    x, dtype = x if alias is None else alias, hidden.dtype
    is_alike = autocast_type(x) or all(each is None or each.dtype == dtype for each in (x, *base))
    factors = _factors(hidden, up, scaling) if is_alike else None
    if factors is None:
        result = F.linear(x, *base)
        return (result + up(hidden) * scaling).to(result.dtype), None
    # The update comes first, since the large product hides the reading of it.
    if base.bias is None:
        result = torch.addmm(hidden.new_empty(()), *factors, beta=0, alpha=scaling)
    else:
        result = torch.addmm(cast(base.bias, dtype), *factors, alpha=scaling)
    result.addmm_(cast(x, dtype).reshape(-1, x.shape[-1]), cast(base.weight, dtype).t())
    return result.view(*x.shape[:-1], -1), None


def _is_summable(result: Any, hidden: torch.Tensor) -> bool:
    is_alike = type(result) is torch.Tensor and (result.dtype, result.shape[:-1]) == (hidden.dtype, hidden.shape[:-1])
    return is_alike and result.is_contiguous()


def _attempt(layer: Any, x: Any) -> Outcome:
    name = _only_adapter(layer)
    if name is None:
        return None, "it has no single plain adapter that is active and unmerged"
    is_plain = torch_private.is_plain_tensor(x) and target.serves(x) and torch_private.is_plain_thread()
    if not is_plain or torch_private.has_function_mode():
        return None, NOT_PLAIN
    dropout, down, up, scaling = layer.lora_dropout[name], layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
    steps: list[Any] = [step_of(dropout), step_of(down)]
    if type(steps[0]) is Identity:
        steps[0] = Dropout(p=0)
    if reason := reason_against(steps[0], Dropout) or reason_against(steps[1], Linear):
        return None, reason
    dtype = steps[1].weight.dtype if getattr(layer, "cast_input_dtype_enabled", True) else x.dtype
    drop = functools.partial(drop_into, steps[1], x, steps[0].p, dtype=dtype)
    if base := bare_linear(layer.base_layer):
        return _over_bare_base(base, x, drop, up, scaling)
    result = layer.base_layer(x)  # It may draw random numbers, and peft calls it first.
    hidden = drop()
    if type(hidden) is not torch.Tensor:
        hidden, reason = down(dropout(x.to(dtype))), hidden or NOT_PLAIN
    elif _is_summable(result, hidden) and (factors := _factors(hidden, up, scaling)):
        return torch.addmm(result.view(-1, result.shape[-1]), *factors, alpha=scaling).view(result.shape), None
    return (result + up(hidden) * scaling).to(result.dtype), reason


def _forward(original: Any, helpers: list, layer: Any, /, x: Any, *arguments: Any, **keywords: Any) -> Any:
    result = None
    if [getattr(each, "__func__", None) for each in (layer._cast_input_dtype, layer._check_forward_args)] != helpers:
        reason: str | None = "one of its methods has been replaced"
    elif arguments or keywords:
        reason = "it was given more than its input"
    else:
        result, reason = _attempt(layer, x)
    records[id(layer)].note(reason)
    return original(layer, x, *arguments, **keywords) if result is None else result


def adapt(module: Any, owner: Any) -> Fusion:
    if all(type(step_of(each, heeds_hooks=False)) is not Dropout for each in module.lora_dropout.children()):
        return Fusion()
    check_unchanged(owner, _DIGESTS)
    helpers = [owner._cast_input_dtype, owner._check_forward_args]
    return Fusion(functools.partial(_forward, owner.forward, helpers), (LINEAR.name,))
