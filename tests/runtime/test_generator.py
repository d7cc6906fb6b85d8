import concurrent.futures
import time

import pytest
import torch
import torch.nn.functional as F

import gems_dropout
from gems_dropout.runtime import philox_backend_seed_offset
from gems_dropout.runtime.replayers.loaded_plan import LoadedPlan
from gems_dropout.runtime.targets import target
from helpers import DEVICE, assert_same, generator_at, output_of, rng_state, served, set_rng_state, values

pytestmark = pytest.mark.usefixtures("backend")


def draw(count=256):
    return F.dropout(values(count))


def test_the_seeds_value_decides():
    outputs = []
    for seed in (7, 7 + 2**32, 2**64 - 1):
        with generator_at(seed):
            outputs.append(draw())
        ballast = torch.empty(10000, device=DEVICE)
        with generator_at(seed):
            assert_same(draw(), outputs[-1])
        del ballast
    assert len({tuple(output.tolist()) for output in outputs}) == 3 and served() == 6


def test_a_restored_state_repeats_the_call():
    state, first = rng_state(), draw()
    with torch.random.fork_rng():
        second = draw()
    assert_same(draw(), second)
    set_rng_state(state)
    assert_same(draw(), first)
    assert not torch.equal(first, second) and served() == 4


def test_reseeding_reproduces_every_time_without_planning(monkeypatch):
    first = draw()
    monkeypatch.setattr(LoadedPlan, "__init__", None)
    for _ in range(100):
        torch.manual_seed(0)
        assert_same(draw(), first)
    assert served() == 101


@pytest.mark.gpu
def test_lengths_and_probabilities_share_a_few_kernels():
    compiled = len(target.kernels)
    for length in range(1000, 1200):
        F.dropout(values(length), 0.01 + length % 50 / 51)
    assert len(target.kernels) - compiled <= 6 and served() == 200


@pytest.mark.parametrize("inplace", [False, True])
def test_the_first_call_of_a_process_is_like_any_other(inplace):
    program = f"""
import torch, gems_dropout
gems_dropout.enable(min_elements=0)
for _ in range(2):
    torch.manual_seed(3)
    x = torch.ones(64, device=gems_dropout.device)
    print(torch.nn.functional.dropout(x, inplace={inplace}).tolist(), torch.rand_like(x).tolist())
print(sum(op.triton_calls for op in gems_dropout.stats().values()))
"""
    first, second, calls = output_of("-c", program).splitlines()
    assert first == second and calls == "2"


def test_the_increment_is_rounded_up_to_whole_blocks():
    with generator_at(2**64 - 1, 8) as generator:
        assert [philox_backend_seed_offset(n) for n in (1, 8, 0)] == [(2**64 - 1, offset) for offset in (8, 12, 20)]
        with pytest.raises(ValueError, match="increment"):
            philox_backend_seed_offset(-4)
        assert generator.get_offset() == 20


def test_threads_reserve_apart():
    with generator_at(1), concurrent.futures.ThreadPoolExecutor(4) as pool:
        offsets = list(pool.map(lambda _: philox_backend_seed_offset(4)[1], range(4000)))
        masks = list(pool.map(lambda _: tuple((draw() != 0).tolist()), range(40)))
    assert sorted(offsets) == list(range(0, 16000, 4))
    assert len(set(masks)) == served() == 40


def test_reading_and_moving_the_offset_are_one_step_for_other_threads():
    class Slow:
        device, offset = DEVICE, 0

        def initial_seed(self):
            return 0

        def get_offset(self):
            offset = self.offset
            time.sleep(0.01)
            return offset

        def set_offset(self, offset):
            self.offset = offset

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        reserved = pool.map(philox_backend_seed_offset, [4] * 8, [Slow()] * 8)
    assert sorted(offset for _, offset in reserved) == list(range(0, 32, 4))


@pytest.mark.interpreter
@pytest.mark.parametrize("options", [{"offset": 3}, {"multiprocessors": 0}])
def test_emulation_checks_its_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))), gems_dropout.testing.emulate_cuda(0, **options):
        pass
