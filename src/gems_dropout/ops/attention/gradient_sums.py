"""The kernel writes a broadcast operand's gradient for each matrix, and aten adds those up in a fixed order."""

import math

from gems_dropout.ops.common.rowwise import Spec, empty_rows
from gems_dropout.runtime.plan import AtenCall, Draft, Ints
from gems_dropout.tiling.batches import broadcast_to
from gems_dropout.tiling.strides import row_major


class GradientSums:
    def __init__(self, draft: Draft) -> None:
        self._draft, self.calls = draft, list[AtenCall]()

    def terms_of(self, gradient: Spec, frame: Ints, at_hand: Spec = None) -> Spec:
        """Where the kernel is to write them, unless they are `at_hand` anyway."""
        if not gradient or gradient.shape == frame:
            return gradient
        if gradient.numel == math.prod(frame):
            return gradient._replace(shape=frame, strides=row_major(frame))
        terms = (at_hand or empty_rows(self._draft, gradient.dtype, frame))._replace(
            shape=frame, strides=row_major(frame)
        )
        strides = broadcast_to(gradient, frame).strides
        summed = [dim for dim, stride in enumerate(strides) if not stride]
        shape = tuple([size for dim, size in enumerate(frame) if dim not in summed])
        total = gradient._replace(shape=shape, strides=tuple(filter(None, strides)))
        self.calls.append(AtenCall("sum", "IntList_out", {"self": terms, "dim": summed, "out": total}))
        return None if at_hand else terms
