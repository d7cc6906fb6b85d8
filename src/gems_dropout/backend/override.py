"""What answers in an op's place: a Python kernel, and over it the native one if that is in use."""

import abc
from collections.abc import Callable
from typing import Any

import torch

from gems_dropout.backend.attention import attention_decider_for
from gems_dropout.backend.call_log import Recorder
from gems_dropout.backend.decision import decider_for
from gems_dropout.backend.eligibility import is_identity, is_small
from gems_dropout.backend.registration import AtenKernel, Registration
from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined, Handback
from gems_dropout.runtime.generator import rewound_on_error
from gems_dropout.runtime.plan import Counter
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.private.torch_private import hidden_from_dynamo
from gems_dropout.runtime.replayers import python_replayer
from gems_dropout.runtime.replayers.callers import as_stock, caller, has_other_callers
from gems_dropout.runtime.replayers.loaded_plan import Decider, LoadedPlan
from gems_dropout.runtime.replayers.native import loading
from gems_dropout.runtime.targets import is_capturing, target
from gems_dropout.stock.counters import counters
from gems_dropout.stock.table import ATTENTION_OPS, SDPA, AtenOp, AttentionOp


def _to_stock(handback: Handback, stock: AtenKernel, keyset: object, arguments: tuple) -> object:
    if handback is Handback.STOCK_THROUGHOUT:
        return as_stock(stock, keyset, *arguments)
    if handback is Handback.REWOUND and not is_capturing(arguments[0].device):
        with rewound_on_error(arguments[0].device):
            return stock(keyset, *arguments)
    return stock(keyset, *arguments)


class Override(abc.ABC):
    def __init__(self, op: Any, decider_for: Callable[[Any, int], Decider]) -> None:
        self.op, self._decider_for = op, decider_for
        self.is_on = False
        self._min_elements, self._decider = 0, decider_for(op, 0)
        self._recorders: tuple[Recorder, ...] = ()
        self._stock_calls = counters[self._decider.counted_as].stock_calls
        is_counted = reasons.NOT_PLAIN in self._decider.counted
        self._not_plain_calls = self._stock_calls[reasons.NOT_PLAIN] if is_counted else Counter()
        self._registration = Registration(op, self._kernel_over)
        self.places = self._registration.names
        self._native: Any = None

    def check_available(self) -> None:
        if torch_private.any_overridden(self.places):
            setting = "attention=False" if self.op.name in ATTENTION_OPS else f"unused=[{self.op.name!r}]"
            raise RuntimeError(
                f"another library already overrides aten::{self.op.name} for {' or '.join(self._registration.keys)}. "
                f"Switch that override off, or leave the op to it with {setting}"
            )

    def switch_on(self, min_elements: int, recorders: tuple[Recorder, ...]) -> None:
        if min_elements != self._min_elements:
            self._min_elements, self._decider = min_elements, self._decider_for(self.op, min_elements)
        if not self._registration.is_registered:
            self._register()
        self.is_on, self._recorders = True, recorders
        if self._native:
            self._native.switch_on(min(min_elements, 2**63 - 1), bool(recorders))

    def switch_off(self, *, may_idle: bool) -> None:
        """An idle override stays registered and passes calls on."""
        if self.is_on:
            self.is_on, self._recorders = False, ()
            if self._native:
                self._native.switch_off()
        # The dispatcher's table is not thread-safe, so the override also idles while other threads use it.
        if not may_idle and self._registration.is_registered and not has_other_callers():
            self.unregister()

    def unregister(self) -> None:
        if self._registration.is_registered:
            if self._native:
                self._registration.keep_kernels_a_while()
                self._native.uncover()
            self._registration.unregister()

    def _register(self) -> None:
        if self._native is None and loading.module is not None:
            self._native = loading.module.Override(
                name=f"aten::{self.op.name}",
                keys=self._registration.keys,
                decider=self._decide_for_native,
                record=self._record,
                not_plain_calls=self._not_plain_calls.address,
            )
        self._registration.register()
        if self._native:
            self._native.cover()

    @hidden_from_dynamo
    def _decide_for_native(self, min_elements: int, *arguments: object) -> LoadedPlan | Declined:
        return self._decider_for(self.op, min_elements)(*arguments)

    @hidden_from_dynamo
    def _record(self) -> None:
        for recorder in self._recorders:
            recorder.log(self._decider.counted_as)

    @abc.abstractmethod
    def _kernel_over(self, stock: AtenKernel) -> AtenKernel: ...

    def _replay(self, stock: AtenKernel, keyset: object, arguments: tuple, signature: list | None) -> object:
        if signature is None:
            self._not_plain_calls.value += 1
            return stock(keyset, *arguments)
        verdict = python_replayer.verdict_for(self._decider, arguments, signature)
        if isinstance(verdict, Declined):
            return _to_stock(verdict.handback, stock, keyset, arguments)
        if verdict.plan.condition and not verdict.applies():
            return stock(keyset, *arguments)
        results = python_replayer.run(
            verdict, arguments, arguments[-1] if type(arguments[-1]) is torch.Generator else None
        )
        if self._recorders:
            self._record()
        return results[0] if len(results) == 1 else tuple(results)


class DropoutOverride(Override):
    def __init__(self, op: AtenOp) -> None:
        super().__init__(op, decider_for)

    def _kernel_over(self, stock: AtenKernel) -> AtenKernel:
        """The decider would say the same of small calls and of the identity, but asking costs as much as they do."""
        op, small_calls = self.op, self._stock_calls[reasons.SMALL]

        @hidden_from_dynamo
        def kernel(keyset: object, *arguments: object) -> object:
            if caller.wants_stock or not self.is_on:
                return stock(keyset, *arguments)
            is_unchanged, least = is_identity(op, arguments), self._min_elements
            if is_unchanged or not (least and is_small(op, least, arguments)):
                return self._answer(stock, keyset, arguments, is_unchanged)
            small_calls.value += 1
            if self._native:
                return as_stock(stock, keyset, *arguments)
            try:  # The same without its three frames, since this is most of the Python replayer's calls.
                caller.wants_stock = True
                return stock(keyset, *arguments)
            finally:
                caller.wants_stock = False

        return kernel

    def _answer(self, stock: AtenKernel, keyset: object, arguments: tuple, is_unchanged: bool) -> object:
        input, signature = arguments[0], None
        if torch_private.is_plain_call(keyset, input):
            if is_unchanged:
                self._stock_calls[reasons.NOTHING_TO_DRAW].value += 1
                return input
            signature = python_replayer.signature_of(arguments, checks_tensors=False)
        if signature and self.op.is_inplace:
            signature.append(torch_private.write_state(input))
        return self._replay(stock, keyset, arguments, signature)


class AttentionOverride(Override):
    def __init__(self, op: AttentionOp) -> None:
        super().__init__(op, attention_decider_for)

    def _kernel_over(self, stock: AtenKernel) -> AtenKernel:
        op = getattr(torch.ops.aten, self.op.name).default

        @hidden_from_dynamo
        def kernel(keyset: object, *arguments: Any, **keywords: object) -> object:
            def as_given(keyset: object, *in_order: object) -> object:
                return stock(keyset, *arguments, **keywords)

            if caller.wants_stock or not self.is_on:
                return as_given(keyset)
            named = torch_private.named_arguments(op, arguments, keywords)
            if named["dropout_p"] == 0:  # Decoding brings a new length with every call.
                self._stock_calls[reasons.NOTHING_TO_DRAW].value += self.op.name == SDPA
                return as_given(keyset)
            in_order, signature = tuple(named.values()), None
            if torch_private.is_plain_call(keyset, named["query"]):
                signature = python_replayer.signature_of(in_order, checks_tensors=False)
            settings = torch_private.backend_settings(target.device_type)
            return self._replay(as_given, keyset, in_order, signature and [*signature, settings])

        return kernel
