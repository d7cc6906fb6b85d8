"""peft's LoRA layer: `base(x) + B(A(dropout(cast(x)))) * scaling`, without the cast, the dropped copy or the sums.

Every private name of peft that the package knows is in this file.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gems_dropout.fusion.adapters.digests import check_unchanged
from gems_dropout.fusion.entries import as_written
from gems_dropout.fusion.fusions import Fusion
from gems_dropout.fusion.guards.callees import is_dropout, step_of, unhooked
from gems_dropout.fusion.guards.inert import attribute
from gems_dropout.fusion.guards.journals import forwards_verdict
from gems_dropout.fusion.guards.objections import is_bare_linear, objection_to
from gems_dropout.fusion.patterns.linear import LINEAR, drop_into
from gems_dropout.fusion.patterns.pattern import Outcome
from gems_dropout.fusion.records import NOT_DROPPING, Record
from gems_dropout.fusion.saved_inputs import Watch
from gems_dropout.fusion.steps import DropoutStep, IdentityStep, LinearStep, linear
from gems_dropout.runtime.declining import NOT_PLAIN, Declined
from gems_dropout.runtime.floats import autocast_type, cast
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.private.torch_private import reshaped_anew
from gems_dropout.runtime.targets import target

CLASS = "peft.tuners.lora.layer.Linear"
_DIGESTS = {
    "forward": {"1ad9ce3e34fa", "7fe74df885fb"},  # since peft 0.16 and 0.18
    "_cast_input_dtype": {"2d3aaaa82d88"},
    "_check_forward_args": {"c22e97ad8e08"},
}
_CHILDREN = ("base_layer", "lora_dropout", "lora_A", "lora_B")
_NO_PLAIN_ADAPTER = Declined("it has no single plain adapter that is active and unmerged")
_METHOD_REPLACED = Declined("one of its methods has been replaced")
_MORE_ARGUMENTS = Declined("it was given more than its input")


def _only_adapter(layer: Any) -> str | None:
    if layer.disable_adapters or layer.merged:
        return None
    known = layer.lora_A.keys()
    names = [name for name in layer.active_adapters if name in known]
    return names[0] if len(names) == 1 and names[0] not in layer.lora_variant else None


class _Call(NamedTuple):
    layer: Any
    adapter: str
    x: torch.Tensor

    @property
    def scaling(self) -> Any:
        return self.layer.scaling[self.adapter]

    def summed(self, result: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """As peft does it."""
        scaling = self.scaling
        return (result + self.layer.lora_B[self.adapter](hidden) * scaling).to(result.dtype)


class _Route(NamedTuple):
    """Which of the Linears that no kernel replaces are bare. The others are called as modules."""

    folds_base: bool
    folds_up: bool

    @classmethod
    def of(cls, steps: "_Steps") -> "_Route":
        return cls(is_bare_linear(steps.base), is_bare_linear(steps.up))


class _Steps(NamedTuple):
    """What each of the layer's children would do now."""

    base: Any
    dropout: Any
    down: Any
    up: Any

    @classmethod
    def of(cls, call: _Call) -> "_Steps":
        layer, name, _ = call
        base, dropouts, downs, ups = (attribute(layer, each, is_its_turn=True) for each in _CHILDREN)
        return cls(step_of(base), step_of(dropouts[name]), step_of(downs[name]), step_of(ups[name]))

    def objection(self, x: torch.Tensor) -> Declined | None:
        if type(self.dropout) is IdentityStep:
            return NOT_DROPPING
        is_plain = torch_private.is_plain_tensor(x) and target.serves(x) and torch_private.is_plain_thread()
        return objection_to((self.dropout, self.down), (DropoutStep, LinearStep)) if is_plain else NOT_PLAIN

    def on(self, route: _Route) -> "_Steps":
        """With None for each Linear that is to be called."""
        base = self.base if route.folds_base and type(self.base) is LinearStep else None
        return _Steps(
            base, self.dropout, self.down, self.up if route.folds_up and type(self.up) is LinearStep else None
        )


def _factors(hidden: torch.Tensor, up: LinearStep | None, scaling: object) -> tuple | None:
    """The update's two matrices, if one `addmm` can do its product, its scaling and the sum."""
    if not up or up.bias is not None or type(scaling) not in (float, int):
        return None
    return hidden.view(-1, hidden.shape[-1]), cast(up.weight, hidden.dtype).t()


def _is_summable(result: torch.Tensor, hidden: torch.Tensor) -> bool:
    is_alike = type(result) is torch.Tensor and (result.dtype, result.shape[:-1]) == (hidden.dtype, hidden.shape[:-1])
    return is_alike and result.is_contiguous()


def _with_base(x: torch.Tensor, base: LinearStep, factors: tuple, scaling: float) -> torch.Tensor:
    """The update comes first, since the large product hides the reading of it."""
    hidden, _ = factors
    if base.bias is None:
        result = torch.addmm(hidden.new_empty(()), *factors, beta=0, alpha=scaling)
    else:
        result = torch.addmm(cast(base.bias, hidden.dtype), *factors, alpha=scaling)
    result.addmm_(cast(x, hidden.dtype).reshape(-1, x.shape[-1]), cast(base.weight, hidden.dtype).t())
    return reshaped_anew(result, (*x.shape[:-1], result.shape[-1]))


def _codes_of_helpers(layer: Any) -> list:
    return [getattr(each, "__code__", None) for each in (layer._cast_input_dtype, layer._check_forward_args)]


def _dropped_dtype(layer: Any, down: Any, x: torch.Tensor) -> torch.dtype:
    return down.weight.dtype if getattr(layer, "cast_input_dtype_enabled", True) else x.dtype


class _Twin:
    def __init__(self, owner: Any, record: Record) -> None:
        self._original, self._helpers = as_written(owner.forward), _codes_of_helpers(owner)
        self._record, self._watch = record, Watch(record)

    def __call__(self, layer: Any, x: torch.Tensor, /, *arguments: object, **keywords: object) -> object:
        outcome: Outcome
        if _codes_of_helpers(layer) != self._helpers:
            outcome = _METHOD_REPLACED
        elif arguments or keywords:
            outcome = _MORE_ARGUMENTS
        elif (name := _only_adapter(layer)) is None:
            outcome = _NO_PLAIN_ADAPTER
        else:
            outcome = self._guarded(_Call(layer, name, x), self._run)
        if isinstance(outcome, Declined):
            self._record.note(outcome)
            return self._original(layer, x, *arguments, **keywords)
        return outcome

    def _guarded(self, call: _Call, run: Callable[[_Call, _Steps], Outcome]) -> Outcome:
        steps = _Steps.of(call)
        verdict = steps.objection(call.x) or (NOT_PLAIN if torch_private.has_function_mode() else _Route.of(steps))
        if torch_private.saved_tensor_hooks() and (earlier := forwards_verdict(self._record, verdict)):
            if isinstance(earlier, Declined):
                return earlier
            with torch_private.dispatch_modes_removed():
                steps = _Steps(*map(unhooked, steps))
                return steps.objection(call.x) or run(call, steps.on(earlier))
        return verdict if isinstance(verdict, Declined) else run(call, steps.on(verdict))

    def _drop(self, call: _Call, steps: _Steps, alias: torch.Tensor | None = None) -> Outcome:
        dtype = _dropped_dtype(call.layer, steps.down, call.x)
        hidden = drop_into(steps.down, call.x, steps.dropout.p, self._watch, dtype=dtype, alias=alias)
        if not isinstance(hidden, Declined):
            self._record.note(None)
        return hidden

    def _run(self, call: _Call, steps: _Steps) -> Outcome:
        """If it is declined, nothing has run."""
        if steps.base:
            return self._over_bare_base(call, steps)
        layer, name, x = call
        result = layer.base_layer(x)  # It may draw or change anything, so the guards look again.
        outcome = self._guarded(call, functools.partial(self._onto, result))
        if not isinstance(outcome, Declined):
            return outcome
        self._record.note(outcome)
        down = layer.lora_A[name]
        return call.summed(result, down(layer.lora_dropout[name](layer._cast_input_dtype(x, down.weight.dtype))))

    def _onto(self, result: torch.Tensor, call: _Call, steps: _Steps) -> Outcome:
        if isinstance(hidden := self._drop(call, steps), Declined):
            return hidden
        if _is_summable(result, hidden) and (factors := _factors(hidden, steps.up, call.scaling)):
            return reshaped_anew(
                torch.addmm(result.view(-1, result.shape[-1]), *factors, alpha=call.scaling), result.shape
            )
        return call.summed(result, hidden)

    def _over_bare_base(self, call: _Call, steps: _Steps) -> Outcome:
        # The base's gradient comes back through the alias, so that the kernel adds it on its way.
        x, base = call.x, steps.base
        alias = x.detach() if x.requires_grad and torch.is_grad_enabled() else None
        if isinstance(hidden := self._drop(call, steps, alias), Declined):
            return hidden
        x = x if alias is None else alias
        is_alike = autocast_type(x) or all(
            each is None or each.dtype == hidden.dtype for each in (x, base.weight, base.bias)
        )
        if is_alike and (factors := _factors(hidden, steps.up, call.scaling)):
            return _with_base(x, base, factors, call.scaling)
        return call.summed(linear(x, base.weight, base.bias), hidden)


def adapt(module: Any, owner: Any) -> Fusion:
    if not any(is_dropout(step_of(each)) for each in module.lora_dropout.children()):
        return Fusion()
    check_unchanged(owner, _DIGESTS)
    return Fusion((LINEAR.name,), twins={owner.forward: functools.partial(_Twin, owner)})
