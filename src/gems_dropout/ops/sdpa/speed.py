"""Which calls our kernels speed up."""

from gems_dropout.ops.sdpa.calls import Backend, SdpaCall
from gems_dropout.runtime.plan import Chip


def is_quicker(call: SdpaCall, chip: Chip) -> bool:
    return chip.has_tensor_cores and (chip.is_hopper or call.backend is not Backend.FLASH_ATTENTION)
