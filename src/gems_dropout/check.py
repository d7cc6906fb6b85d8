"""`gems-dropout check`: shows whether every op gives stock's bits on this machine."""

import functools

import torch
import triton
import triton.testing

from gems_dropout import recordings
from gems_dropout.backend import selfcheck
from gems_dropout.backend.stats import stats
from gems_dropout.backend.switch import use_gems
from gems_dropout.backend.table import OPS, Family, Op
from gems_dropout.runtime.device import INTERPRETED, current_device, torch_device_fn
from gems_dropout.runtime.floats import FLOAT_TYPES
from gems_dropout.streams.stock import STOCK_VECTOR_BYTES
from gems_dropout.testing import emulate_cuda
from gems_dropout.version import __version__

TIMED_SHAPE = (64, 256, 64, 64)


def _against_recordings(op: Op) -> dict[str, bool]:
    has_own = op.family is Family.REPLAYED
    dropout = getattr(torch, op.name) if has_own else recordings.through_mask(is_legacy=op.is_legacy)
    verdicts = {}
    for case in recordings.read(recordings.PACKAGED)[1]:
        if case["op"] == (op.name if has_own else "dropout"):
            served = stats()[op.name].triton_calls
            with use_gems(), emulate_cuda(case["seed"], case["offset"]) as generator:
                found = recordings.replay(case, dropout, current_device()) | {"offset_after": generator.offset}
            was_served = stats()[op.name].triton_calls > served
            verdicts[f"{case['dtype']} {case['layout']}"] = was_served and case | found == case
    return verdicts


def _against_stock(op: Op) -> dict[str, bool]:
    kinds = [
        selfcheck.Kind(op, current_device(), dtype, width)
        for dtype in sorted(FLOAT_TYPES, key=str)
        for width in ((1, 2, 4, 8) if op.has_widths else (1,))
        if width * dtype.itemsize <= STOCK_VECTOR_BYTES
    ]
    return {f"{kind.dtype} by {kind.width}": selfcheck.probe(kind) is not None for kind in kinds}


def _speeds(op: Op) -> str:
    input = torch.randn(TIMED_SHAPE, dtype=torch.float16, device=current_device())
    call = functools.partial(selfcheck.call_stock, op, *selfcheck.example_arguments(op, input, 0.001))
    stock = triton.testing.do_bench(call, return_mode="median")
    with use_gems(min_elements=0):
        ours = triton.testing.do_bench(call, return_mode="median")
    return f"{ours * 1000:7.0f} us, stock {stock * 1000:5.0f} us"


def check() -> bool:
    """Print a line for each op. True if all of them match."""
    print(f"gems_dropout {__version__}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    if INTERPRETED:
        header, _ = recordings.read(recordings.PACKAGED)
        print(f"Device: CPU interpreter, against values that PyTorch {header['torch']} gave on {header['device']}")
    else:
        print(f"Device: {torch_device_fn.get_device_name()}. Times are for one fp16 call on {TIMED_SHAPE}")
    all_match = True
    for op in OPS.values():
        verdicts = _against_recordings(op) if INTERPRETED else _against_stock(op)
        failed = [name for name, matches in verdicts.items() if not matches]
        if failed or not verdicts:
            all_match = False
            print(f"{op.name:<24}MISMATCH: {', '.join(failed) or 'nothing to compare with'}", flush=True)
        else:
            print(f"{op.name:<24}ok, {len(verdicts):>2} cases{'' if INTERPRETED else _speeds(op)}", flush=True)
    return all_match
