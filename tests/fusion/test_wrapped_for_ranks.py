import concurrent.futures

import pytest

from helpers import LOOPBACK, ROOT, output_of


@pytest.mark.parametrize(("backend", "world"), [("gloo", 2), pytest.param("nccl", 1, marks=pytest.mark.gpu)])
def test_ddp_and_fsdp2_train_fused_models_as_stocks(tmp_path, backend, world):
    def start(rank):
        return output_of(ROOT / "tests/support/fused_ranks.py", backend, world, rank, tmp_path, env=LOOPBACK)

    with concurrent.futures.ThreadPoolExecutor(world) as pool:
        assert len(list(pool.map(start, range(world)))) == world
