"""Prints what stock's dropout gives on this GPU: by default the fingerprints that the interpreter's self-check uses."""

import argparse
import functools
import json
import sys
from pathlib import Path

import torch

import recordings
from gems_dropout.runtime.targets import target
from gems_dropout.stock import attention_probes, probes
from gems_dropout.stock.table import OPS


def machine() -> dict[str, str]:
    return {"torch": torch.__version__, "device": target.name()}


def fingerprints(device: torch.device) -> str:
    found = {
        kind.name: probes.fingerprint(kind, functools.partial(probes.call_stock, op), probes.RECORDED_THREADS)
        for op in OPS.values()
        for kind in probes.kinds_of(op, device)
    }
    for kind in attention_probes.kinds_on(device):
        found[kind.name] = attention_probes.fingerprint(
            kind, functools.partial(attention_probes.call_stock, kind.backend)
        )
    return json.dumps(machine() | {"fingerprints": found}, indent=1)


def cases_like(file: Path, device: torch.device) -> str:
    chip, generator = target.chip(device), target.default_generator(device)
    size = {"multiprocessors": chip.multiprocessors, "threads_per_multiprocessor": chip.threads_per_multiprocessor}
    lines = [machine() | size]
    for case in recordings.read(file)[1]:
        generator.manual_seed(case["seed"]).set_offset(case["offset"])
        results = recordings.replay(case, getattr(torch, case["op"]), device)
        lines.append(case | {"offset_after": generator.get_offset()} | results)
    return "\n".join(json.dumps(line, separators=(",", ":")) for line in lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--like", type=Path, metavar="FILE", help="record the calls of this recording instead")
    like = parser.parse_args().like
    if not (target.has_stock and target.is_present()):
        sys.exit("Recording needs a GPU.")
    print(cases_like(like, target.current_device()) if like else fingerprints(target.current_device()))
