"""The direct call of the unfused dropouts."""

from typing import Any, NamedTuple

import torch

from gems_dropout.explicit import arguments
from gems_dropout.explicit.direct.calls import Direct
from gems_dropout.explicit.dropout import DROPOUT, counted_as
from gems_dropout.ops.portable_dropout import PortableDropout
from gems_dropout.recompute.scope import current_scope, offering
from gems_dropout.runtime.plan import Derivative, Draft, Plan, TensorSpec
from gems_dropout.tiling.strides import row_major


class _Call(NamedTuple):
    inplace: bool
    form: str
    shared_dims: Any
    shared_from: int | None

    def fits(self, input: torch.Tensor) -> bool:
        arguments.shared_dims(input.shape, self.shared_dims, self.shared_from)
        if self.inplace:
            arguments.check_inplace(input)
        return True

    def plan(self, draft: Draft, input: TensorSpec, key: Any, p: float) -> Plan:
        if key is None:
            return draft.finish(input)
        shared = arguments.shared_dims(input.shape, self.shared_dims, self.shared_from)
        forward = PortableDropout(p, self.form, row_major(input.shape, shared), start=0)
        is_needed_again = input.needs_grad or current_scope() is not None
        plan = forward.plan(draft, input, key, output=input if self.inplace else None, is_needed_again=is_needed_again)
        assert plan.rebuild and plan.results[0]
        if input.needs_grad:
            backward = forward.gradient()
            derivative = Derivative(
                inputs=(input,),
                outputs=(plan.results[0],),
                saved=plan.rebuild.held,
                plan=backward.plan,
                formula=lambda draw, grad, key: [DROPOUT(grad, key, *backward)],
            )
            plan = plan._replace(derivative=derivative)
        return plan if self.inplace else offering(plan, counted_as(self.form, self.shared_from))


DIRECT_DROPOUT = Direct("dropout", _Call)
DIRECT_DROPOUT_IN_PLACE = Direct("dropout_", _Call, writes=True)
