"""FlagGems' way for a user's own kernel to reserve random numbers."""

import torch

from gems_dropout.runtime import reasons
from gems_dropout.runtime.generator import may_collide, reserve
from gems_dropout.runtime.replayers.native.loading import is_native
from gems_dropout.runtime.targets import target


def philox_backend_seed_offset(increment: int, generator: torch.Generator | None = None) -> tuple[int, int]:
    """Return the generator's `(seed, offset)`, and advance it by `increment` rounded up to a multiple of 4."""
    if increment < 0:
        raise ValueError(f"increment must not be negative, but got {increment}")
    device = target.current_device() if generator is None else generator.device
    if may_collide(device) and not is_native():
        raise RuntimeError(f"random numbers cannot be reserved safely, because {reasons.OTHER_THREADS}")
    return reserve(device, -(-increment // 4) * 4, generator)
