"""The device, its generator and kernel launches: the only package that names a vendor."""

from gems_dropout.runtime.device import torch_device_fn
from gems_dropout.runtime.generator import philox_backend_seed_offset

__all__ = ["philox_backend_seed_offset", "torch_device_fn"]
