"""Prints recordings of stock's dropout on this GPU: by default the cases that `gems-dropout check` replays."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from gems_dropout import recordings
from gems_dropout.backend.table import OPS, Family
from gems_dropout.runtime.device import capacity

CALLS = [
    ("float32", "contiguous", [5, 7, 3, 3], [63, 9, 3, 1]),
    ("float16", "channels_last", [4, 16, 6, 6], [576, 1, 96, 16]),
    ("bfloat16", "row_slice", [4, 12, 24], [576, 48, 1]),
    ("float64", "offset_1", [6, 10, 5], [50, 5, 1]),
]
LARGE_CALL = ("bfloat16", "contiguous", [600, 1000, 4], [4000, 4, 1])  # An H100's threads draw more than once.


def default_cases() -> Iterator[recordings.Case]:
    for op in OPS.values():
        if op.family is Family.REPLAYED:
            for dtype, layout, shape, strides in CALLS + [LARGE_CALL] * (op.name in ("dropout", "dropout_")):
                tensor = {"shape": shape, "dtype": dtype, "layout": layout, "strides": strides}
                yield {"op": op.name, **tensor, "p": 0.3, "seed": 2**63 + 5, "offset": 2**34 - 4}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--like", type=Path, metavar="FILE", help="record the calls of this recording instead")
    like = parser.parse_args().like
    if not torch.cuda.is_available():
        sys.exit("Recording needs a GPU.")
    device = torch.device("cuda", torch.cuda.current_device())
    generator = torch.cuda.default_generators[device.index]
    lines = [{"torch": torch.__version__, "device": torch.cuda.get_device_name(), **capacity(device)._asdict()}]
    for case in recordings.read(like)[1] if like else default_cases():
        generator.manual_seed(case["seed"]).set_offset(case["offset"])
        results = recordings.replay(case, getattr(torch, case["op"]), device)
        lines.append(case | {"offset_after": generator.get_offset()} | results)
    print("\n".join(json.dumps(line, separators=(",", ":")) for line in lines))
