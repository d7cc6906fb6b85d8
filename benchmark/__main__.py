"""Measures every op beside its peers, writes results.json, and prints tables and draws plots from it."""

import argparse
import gc
import importlib.metadata
import importlib.util
import itertools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
import triton
from tqdm import tqdm

import gems_dropout
from benchmark import compiled, host, jobs, kernels, plots, processes, report, sdpa_calls, steps, targets
from benchmark.cases import CASES, FULL_SIZE
from benchmark.contenders import OURS, peer_versions
from benchmark.kernels import Job
from benchmark.sdpa_calls import SDPA_PARTS
from benchmark.workloads import LIBRARIES

PARTS = ("host", "steps", "jobs", "compiled", "ranks", "attention", *SDPA_PARTS, "kernels", "sweep")


def _jobs(part: str, pattern: str) -> list[Job]:
    cases = [case for case in CASES.values() if pattern in case.name]
    if part != "sweep":
        cases = [case for case in cases if case.part == part]
        return [Job(case.name, dtype, FULL_SIZE, False) for case in cases for dtype in case.dtypes]
    return [Job(case.name, "bfloat16", 2**power, True) for case in cases if case.swept for power in range(10, 31, 4)]


def _compile_in_parallel(jobs: list[Job], calls: list[sdpa_calls.Call]) -> None:
    """The fused cases, which take longest, start first. A sweep's largest sizes would not fit side by side."""
    full_size = [job for job in reversed(jobs) if not job.sweeping]
    swept = [job for job in jobs if job.sweeping and job.count <= FULL_SIZE]
    # By size, so that no two workers compile one case at once.
    jobs = [*full_size, *sorted(swept, key=lambda job: job.count)]
    workers = min(os.cpu_count() or 1, 12, torch.cuda.mem_get_info()[0] // (6 * 2**30)) or 1
    with processes.compilers(workers) as pool:
        done = itertools.chain(pool.map(kernels.warm_up, jobs), pool.map(sdpa_calls.warm_up, calls))
        list(tqdm(done, "compiling", len(jobs) + len(calls)))


def _machine() -> dict[str, str]:
    ours = {"PyTorch": torch.__version__, "Triton": triton.__version__, OURS: gems_dropout.__version__}
    libraries = filter(importlib.util.find_spec, ("transformers", "peft", "timm", *LIBRARIES.values()))
    models = {name: importlib.metadata.version(name) for name in libraries}
    return {"GPU": torch.cuda.get_device_name(), **ours, **peer_versions(), **models}


def _checked_out_commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    result = shutil.which("git") and subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    return result.stdout.strip() if result else None


def _measure(parts: list[str], pattern: str, file: Path, commit: str) -> None:
    """Each part replaces its like in the file, and the other parts stay."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Idle pools would disturb the host's times.
    results = json.loads(file.read_text()) if file.exists() else {}
    run = {"commit": commit, **_machine()}
    if not gems_dropout.runtime.is_native():
        print("These figures are the Python replayer's.", file=sys.stderr)
    cases = {part: _jobs(part, pattern) for part in ("ranks", "attention", "kernels", "sweep") if part in parts}
    calls = {part: [each for each in SDPA_PARTS[part] if pattern in each.name] for part in SDPA_PARTS if part in parts}

    def matching(names: Iterable[str]) -> list[str]:
        return [name for name in names if pattern in name]

    if cases or calls:
        _compile_in_parallel([*itertools.chain(*cases.values())], [*itertools.chain(*calls.values())])
    for part in parts:
        if part == "host":
            results[part] = host.measure()
        elif part == "jobs":
            results[part] = [*jobs.measure()]
        elif part == "compiled":
            results[part] = [*compiled.measure(matching(compiled.MODELS))]
        elif part in SDPA_PARTS:
            results[part] = [row for call in tqdm(calls[part], part) for row in sdpa_calls.measure(call)]
        else:
            measure, items = (
                (steps.measure, matching(steps.MODELS)) if part == "steps" else (kernels.measure, cases[part])
            )
            results[part] = [row for item in tqdm(items, part) for row in measure(item)]
        results.setdefault("runs", {})[part] = run
        rounded = json.dumps(json.loads(json.dumps(results), parse_float=lambda digits: round(float(digits), 2)))
        file.write_text(rounded.replace("}, {", "},\n{") + "\n")
        gc.collect()  # The next part may need all of the GPU's memory.
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmark", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--case", default="", metavar="TEXT", help="only the ops and workloads whose names contain this"
    )
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), metavar="DIRECTORY")
    parser.add_argument("--commit", default=_checked_out_commit(), help="what the results name; by default git says")
    parser.add_argument("--redraw", action="store_true", help="measure nothing, and use the JSON that is there")
    options = parser.parse_args()
    file = options.output / "results.json"
    if not options.redraw:
        if gems_dropout.device == "cpu" or not torch.cuda.is_available():
            sys.exit("The benchmark needs a GPU, with Triton's interpreter off.")
        if not any(options.case in name for name in (*CASES, *steps.MODELS, *[each.name for each in sdpa_calls.CALLS])):
            parser.error(f"no case's name contains {options.case!r}")
        if not options.commit:
            parser.error("this is no git checkout, so name its commit with --commit")
        options.output.mkdir(parents=True, exist_ok=True)
        _measure(options.parts, options.case, file, options.commit)
    results = json.loads(file.read_text())
    print(report.markdown(results), targets.verdict(results), sep="\n\n")
    plots.draw(results, options.output)
    if any(row["contender"].startswith(OURS) for row in report.failures(results)):
        sys.exit("gems_dropout failed a case.")


if __name__ == "__main__":
    main()
