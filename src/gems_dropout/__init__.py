"""Triton dropout for PyTorch: stock's bits at the speed of a memory copy, with no mask held for backward."""

from gems_dropout import functional, nn, ops, runtime, testing
from gems_dropout.backend.stats import OpStats, reset_stats, stats
from gems_dropout.backend.switch import all_registered_keys, all_registered_ops, disable, enable, only_enable, use_gems
from gems_dropout.comparing.script import compare
from gems_dropout.fusion.installing import fuse, unfuse
from gems_dropout.fusion.reporting.code import fused_code
from gems_dropout.fusion.reporting.report import fusion_report
from gems_dropout.recompute.scope import recompute_outputs
from gems_dropout.runtime.targets import target
from gems_dropout.version import __version__

device: str

__all__ = [
    "OpStats",
    "__version__",
    "all_registered_keys",
    "all_registered_ops",
    "compare",
    "device",
    "disable",
    "enable",
    "functional",
    "fuse",
    "fused_code",
    "fusion_report",
    "nn",
    "only_enable",
    "ops",
    "recompute_outputs",
    "reset_stats",
    "runtime",
    "stats",
    "testing",
    "unfuse",
    "use_gems",
]


def __getattr__(name: str) -> str:
    """`device` is looked up late, so that a script can still choose its GPUs after the import."""
    if name != "device":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return target.device_type if target.is_present() else "cpu"
