"""`gems-dropout check`: shows whether every op gives stock's bits on this machine."""

import functools
import platform

import torch

from gems_dropout.backend.switch import use_gems
from gems_dropout.runtime import language, reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.language import triton
from gems_dropout.runtime.replayers.native import compiler, loading
from gems_dropout.runtime.targets import target
from gems_dropout.stock import attention_probes, probes, selfcheck
from gems_dropout.stock.table import OPS, AtenOp
from gems_dropout.version import __version__

TIMED_SHAPE = (64, 256, 64, 64)


def _speeds(op: AtenOp) -> str:
    input = torch.randn(TIMED_SHAPE, dtype=torch.float16, device=target.current_device())
    call = functools.partial(getattr(torch.ops.aten, op.name), *probes.example_arguments(op, input, 0.001))
    stock = triton.testing.do_bench(call, return_mode="median")
    with use_gems(min_elements=0):
        ours = triton.testing.do_bench(call, return_mode="median")
    return f"{ours * 1000:7.0f} us, stock {stock * 1000:5.0f} us"


def _verdict(failure: Declined) -> str:
    return "MISMATCH" if failure.reason == reasons.MISMATCH else failure.reason


def _print_versions() -> None:
    of_triton = "no Triton" if language.absence else f"Triton {triton.__version__}"
    print(f"gems_dropout {__version__}, PyTorch {torch.__version__}, {of_triton}")
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda or 'not built in'}"
    print(f"Python {platform.python_version()} on {platform.platform()}, {toolkit}")
    print(f"Compiler: {compiler.compiler_version()}")


def check() -> bool:
    """Describe the machine, with a line for each op and each of SDPA's masks. True unless one differs from stock."""
    _print_versions()
    if language.absence:
        print(f"Device: {target.name() if target.is_present() else 'CPU'}")
        print(f"Replayer: none, because {language.absence}. The explicit API runs plain operations.")
        return True
    if target.has_stock:
        print(f"Device: {target.name()}. Times are for one fp16 call on {TIMED_SHAPE}")
    else:
        recorded = probes.recorded()
        print(f"Device: {target.name()}, against values that PyTorch {recorded['torch']} gave on {recorded['device']}")
    loading.is_native()
    all_match = True
    for op in OPS.values():
        kinds = probes.kinds_of(op, target.current_device())
        if failed := {kind: found for kind in kinds if isinstance(found := selfcheck.probe(kind), Declined)}:
            all_match = False
            cases = ", ".join(f"{kind.dtype} by {kind.width}" for kind in failed)
            print(f"{op.name:<24}{_verdict(next(iter(failed.values())))}: {cases}", flush=True)
        else:
            print(f"{op.name:<24}ok, {len(kinds):>2} cases{_speeds(op) if target.has_stock else ''}", flush=True)
    for stream in attention_probes.kinds_on(target.current_device()):
        found = selfcheck.probe(stream)
        all_match &= not isinstance(found, Declined)
        print(f"{stream.name:<24}{_verdict(found) if isinstance(found, Declined) else 'ok'}", flush=True)
    # Last, since a probe may have retired it.
    if loading.is_native():
        print(f"Library: {loading.module.__file__}, which has passed its self-check\nReplayer: native")
    else:
        print(f"Replayer: Python, because {loading.refusal}")
    return all_match
