"""The verdict finds a gain that is there, under the noise of real jobs, and none that is not."""

import random
import re

import pytest

from gems_dropout.comparing.meters import Reading
from gems_dropout.comparing.results import Pair, Side, estimate

OURS = Side("ours", inductor="--inductor")


def job(seed, *, time=1.0, memory=1.0, sizes=(512,), jitter=0.01, evaluates=0.0):
    draw = random.Random(seed)

    def step(time, memory):
        size, has_evaluated = draw.choice(sizes), draw.random() < evaluates
        milliseconds = time * (20 + size / 4) * draw.lognormvariate(0, jitter) + 900 * has_evaluated
        return Reading(milliseconds, int(memory * (2**30 + size * 2**20)), size, has_evaluated)

    return [Pair([step(1, 1) for _ in range(3)], [step(time, memory) for _ in range(3)]) for _ in range(10)]


NUISANCES = {
    "none": {},
    "varying lengths": {"sizes": range(200, 1000)},
    "evaluation in between": {"evaluates": 0.3},
    "evaluation in every step": {"evaluates": 1.0, "jitter": 0.0},
}


@pytest.mark.parametrize("nuisance", [*NUISANCES][:3])
def test_a_gain_is_found_within_the_stated_noise(nuisance):
    found = [estimate(job(seed, time=0.92, memory=0.8, **NUISANCES[nuisance]), OURS) for seed in range(40)]
    assert sum(abs(each.ours_ms / each.stock_ms - 0.92) <= each.noise for each in found) >= 37
    assert all(
        each.noise < 0.03 and "less time and" in each.verdict and "less memory" in each.verdict for each in found
    )


@pytest.mark.parametrize("nuisance", NUISANCES)
def test_no_gain_is_made_up(nuisance):
    verdicts = [estimate(job(seed, **{"jitter": 0.1, **NUISANCES[nuisance]}), OURS).verdict for seed in range(40)]
    assert sum(not re.search(r"(less|more) (time|memory)(?! \(within)", each) for each in verdicts) >= 37


def test_a_step_that_compiled_does_not_count():
    pairs = job(0, time=0.5, jitter=0.0)
    for pair in pairs[:4]:
        pair.ours[:2] = [each._replace(milliseconds=9000, has_compiled=True) for each in pair.ours[:2]]
    assert estimate(pairs, OURS).verdict == "Against stock, a step takes 50% less time and the same memory."


def test_it_prints_as_a_table_and_admits_a_loss():
    assert str(estimate(job(0, time=1.25, memory=0.5, jitter=0.0), OURS)).splitlines() == [
        "       step, ms  peak, MiB",
        "stock     148.0    1,536.0",
        "ours      185.0      768.0",
        "noise: 0.0% of a step",
        "Against stock, a step takes 25% more time and 50% less memory.",
    ]


def test_memory_is_given_even_if_its_change_lies_within_the_noise():
    pairs = job(0, time=1.04, jitter=0.0)
    for at, pair in enumerate(pairs):
        pair.ours[:] = [each._replace(peak_bytes=each.peak_bytes * (0.6, 1.35)[at % 2]) for each in pair.ours]
    found = estimate(pairs, OURS)
    assert found.verdict.endswith("4% more time and 10% less memory (within the noise).") and found.is_slower


@pytest.mark.parametrize(("lead", "waits"), [(0.02, True), (0.5, False)])
def test_a_step_that_waits_for_the_host_is_told_what_would_help(lead, waits):
    pairs = job(0)
    for pair in pairs:
        pair.ours[:] = [each._replace(lead_ms=lead * each.milliseconds) for each in pair.ours]
    assert estimate(pairs, OURS).verdict.endswith("Try a larger batch or --inductor.") == waits
