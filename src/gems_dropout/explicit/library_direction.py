"""One direction of a fused op, as a `torch.library` op on a key's mask."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gems_dropout.explicit.keep_mask import KeyedMask
from gems_dropout.explicit.library import Operator
from gems_dropout.explicit.slabs import slabs
from gems_dropout.ops.fused.description import Direction, Drop, KernelCall, Results, results_by_formula
from gems_dropout.ops.fused.planning import plan_direction
from gems_dropout.rng.portable_stream import PortablePattern, inverse_keep, portable_mask
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import Draft, Plan
from gems_dropout.runtime.replayers.planned_function import from_planner

_MASK_SCHEMA = "Tensor? key, float p, SymInt[] strides, SymInt start"


def _drop_for(call: KernelCall, mask: KeyedMask) -> Drop:
    return Drop(None, 1.0) if mask.key is None else Drop(mask.keep(call.mask_shape), inverse_keep(mask.p))


class LibraryDirection:
    """An op cannot return None, so a result that a call does not make is a placeholder with no elements."""

    def __init__(
        self,
        name: str,
        direction: Direction,
        *,
        fixed: Mapping[str, object] | None = None,
        differentiate: Callable[..., object] | None = None,
    ) -> None:
        """`fixed` has fields that this op sets, whatever it is given."""
        self._direction, self._fixed, count = direction, fixed or {}, direction.schema_results
        self.fields = tuple([argument.split()[-1] for argument in direction.schema.split(",")])
        self._launch = from_planner(name, self._plan)
        results = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
        schema = f"{name}({direction.schema}, {_MASK_SCHEMA}) -> {results}"
        computations = [functools.partial(self._as_op, each) for each in (self._run, self._empty, self._formula)]
        self.operator = Operator(schema, *computations, differentiate=differentiate)  # type: ignore[misc]

    def __call__(self, call: KernelCall, mask: KeyedMask) -> Results[torch.Tensor]:
        results = self.operator(*[getattr(call, name) for name in self.fields], *mask)
        return results if isinstance(results, tuple) else (results,)

    def unpacked(self, arguments: Sequence) -> tuple[Any, KeyedMask]:
        """The call and the mask, from the op's arguments."""
        call, mask = self._direction.call(*arguments[: len(self.fields)]), KeyedMask(*arguments[len(self.fields) :])
        return call.replaced(**self._fixed) if self._fixed else call, mask

    def _as_op(self, compute: Callable[..., Results[torch.Tensor]], first: torch.Tensor, *rest: object) -> object:
        results = compute(*self.unpacked((first, *rest)))
        tensors = tuple([first.new_empty(0) if each is None else each for each in results])
        return tensors[0] if len(tensors) == 1 else tensors

    def _empty(self, call: KernelCall, mask: KeyedMask) -> Results[torch.Tensor]:
        first = getattr(call, self.fields[0])
        return [each and first.new_empty(each.shape, dtype=each.dtype) for each in call.results()]

    def _formula(self, call: KernelCall, mask: KeyedMask) -> Results[torch.Tensor]:
        return results_by_formula(call, _drop_for(call, mask))

    def _plan(self, draft: Draft, *arguments: Any) -> Plan:
        *fields, key, p, strides, start = arguments
        mask = portable_mask(draft, PortablePattern(tuple(strides), start), p, key)
        return draft.finish(*plan_direction(self._direction, draft, mask, self._direction.call(*fields)))

    def _run(self, call: KernelCall, mask: KeyedMask) -> Results[torch.Tensor]:
        parameters = {name: getattr(call, name) for name in self._direction.parameters}
        packed = call.replaced(**{name: each.contiguous() for name, each in parameters.items() if each is not None})
        results = self._launch(None, *packed.completed().flat(), *mask)
        if type(results) is Declined:
            return self._by_slabs(call, mask) if self._direction.rows else self._formula(call, mask)
        return results if isinstance(results, tuple) else (results,)

    def _by_slabs(self, call: KernelCall, mask: KeyedMask) -> Results[torch.Tensor]:
        results, described = self._empty(call, mask), call.results()
        rows = {name: each for name in self._direction.rows if (each := getattr(call, name)) is not None}
        cuts = slabs(call.mask_shape, getattr(call, self.fields[0]).device, mask.strides, mask.start, whole_rows=True)
        for number, (slab, first) in enumerate(cuts):
            piece = call.replaced(**{name: each[slab] for name, each in rows.items()})
            parts = self._formula(piece, mask._replace(start=first))
            for result, description, part in zip(results, described, parts, strict=True):
                if result is None or description is None or part is None:
                    continue
                if description.is_sum:
                    (result if number else result.zero_()).add_(part)
                else:
                    result[slab] = part
        return results
