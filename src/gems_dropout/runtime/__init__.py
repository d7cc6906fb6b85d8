"""The target, its generator, plans and their two replayers: the only package that names a vendor."""

from gems_dropout.runtime.replayers.native.loading import is_native
from gems_dropout.runtime.seed_offset import philox_backend_seed_offset
from gems_dropout.runtime.targets import target

torch_device_fn = target.device_module

__all__ = ["is_native", "philox_backend_seed_offset", "torch_device_fn"]
