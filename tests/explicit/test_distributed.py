import concurrent.futures
import json

import pytest

import ranks
from helpers import LOOPBACK, ROOT, output_of, run_python


@pytest.mark.once
def test_every_check_passes_on_every_rank(tmp_path):
    def start(rank):
        return run_python("-X", "faulthandler", ranks.__file__, rank, tmp_path, env=LOOPBACK)

    with concurrent.futures.ThreadPoolExecutor(ranks.WORLD) as pool:
        processes = list(pool.map(start, range(ranks.WORLD)))
    for rank, process in enumerate(processes):
        report = tmp_path / f"{rank}.json"
        errors = json.loads(report.read_text()) if report.exists() else {}
        assert not any(errors.values()), "\n".join(filter(None, errors.values()))
        assert process.returncode == 0 and errors.keys() == ranks.CHECKS.keys(), process.stderr[-3000:]


@pytest.mark.once
def test_the_torchrun_example_matches_one_process():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    output = output_of(*launcher, "--rdzv-endpoint=127.0.0.1:0", ROOT / "examples/sequence_parallel.py", env=LOOPBACK)
    losses = [
        [float(word.rstrip(",")) for word in line.split()[3::3]] for line in output.splitlines() if "step" in line
    ]
    assert len(losses) == 5 and losses[-1][0] < losses[0][0]
    assert all(abs(sharded - whole) < 1e-4 for sharded, whole in losses)
