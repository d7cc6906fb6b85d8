"""Comparing switches between stock and us while training goes on, and leaves all as it found it."""

import collections
import copy

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import gems_dropout
from fusing import mlp, seeded, sites
from gems_dropout.comparing import meters
from gems_dropout.comparing.optimizers import JobComparison
from gems_dropout.comparing.results import Side
from gems_dropout.comparing.rounds import LEAST_STEPS, STEPS, Rounds
from helpers import ON_GPU, rng_state, values


class Trainer:
    def __init__(self, model):
        self.model, self.optimizer, self.ways = model, torch.optim.SGD(model.parameters(), lr=0.01), []

    def backward(self, rows=2):
        output = self.model(values(rows, 8))
        self.ways.append(("Gems" in output.grad_fn.name(), bool(gems_dropout.all_registered_keys())))
        output.square().sum().backward()

    def __call__(self):
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def test_compare_takes_turns_and_leaves_the_switch_and_the_model_as_they_were():
    step = Trainer(model := seeded(mlp))
    result = gems_dropout.compare(model, step)
    assert collections.Counter(step.ways) == {(True, True): 46, (False, False): 45} and STEPS < 100
    assert result.stock_ms > 0 and result.ours_ms > 0 and bool(result.ours_peak_bytes) == ON_GPU
    assert not gems_dropout.all_registered_keys() and "has not been called" in sites(model)[""].reason
    assert not model[0].bias._post_accumulate_grad_hooks and not nn.modules.module._global_forward_pre_hooks


@pytest.mark.native
def test_compare_takes_inductor_and_knows_the_steps_that_compiled(compiler, monkeypatch):
    def changing():
        step.backward(rows=2 if len(step.ways) < 40 else 3)
        patterns.add(sites(model)[""].pattern)

    step, patterns, timed = Trainer(model := seeded(mlp)), set(), []
    end_step = meters.Meter.end_step
    monkeypatch.setattr(meters.Meter, "end_step", lambda meter: timed.append(end_step(meter)) or timed[-1])
    result = gems_dropout.compare(model, changing, inductor=True)
    assert result.ours_ms and patterns == {"inductor"} and sum(each.has_compiled for each in timed[8:]) == 1


def test_a_fused_model_keeps_its_own_fusion_also_if_the_step_raises(backend):
    def failing():
        step()
        assert len(step.ways) < 4

    step = Trainer(model := gems_dropout.fuse(seeded(mlp)))
    step()
    with pytest.raises(AssertionError):
        gems_dropout.compare(model, failing, exclude=["2"])
    step()
    assert step.ways[-2:] == [(False, False), (True, True)] and sites(model)[""].fused_calls == 2


@pytest.mark.gpu
def test_the_steps_train_as_they_would_have():
    def outcome(run):
        step = Trainer(seeded(mlp))
        run(step)
        return [*step.model.parameters()], rng_state()

    plain = outcome(lambda step: [step() for _ in range(STEPS)])
    torch.testing.assert_close(outcome(lambda step: gems_dropout.compare(step.model, step)), plain)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "waits"), [(2, True), (2**24, False)])
def test_the_verdict_says_if_the_step_waits_for_the_host(rows, waits):
    model, input = seeded(mlp), torch.ones(rows, 8, device="cuda")
    verdict = gems_dropout.compare(model, lambda: model(input).sum().backward()).verdict
    assert ("waits for the CPU" in verdict) == ("a larger batch or inductor=True" in verdict) == waits


def test_bad_arguments_are_named_before_any_step():
    step = Trainer(model := seeded(mlp))
    for arguments, settings, message in [
        ((step, step), {}, "must be a torch.nn.Module"),
        ((model, None), {}, "step must be a function"),
        ((model, step), {"exclud": ["0"]}, "exclud"),
    ]:
        with pytest.raises(TypeError, match=message):
            gems_dropout.compare(*arguments, **settings)
    assert not step.ways and not gems_dropout.all_registered_keys()


def test_a_compiled_step_is_said_to_be_so(compiler):
    model = seeded(mlp)
    compiled = compiler(lambda: model(values(2, 8)), backend="eager")
    assert "torch.compile" in gems_dropout.compare(model, compiled).verdict
    assert "torch.compile" in str(gems_dropout.compare(compiler(model), lambda: 1 / 0))


@pytest.fixture
def in_a_job(monkeypatch, backend):
    """The comparison, and the results that it announces."""
    for kind in ("pre", "post"):
        monkeypatch.setitem(
            register_optimizer_step_post_hook.__globals__,
            f"_global_optimizer_{kind}_hooks",
            collections.OrderedDict(),
        )
    results, rounds = [], Rounds(Side("ours"))
    yield JobComparison(rounds, results.append), results
    rounds.close()


class Nesting(torch.optim.SGD):
    def step(self):
        super().step()


def test_accumulation_several_optimizers_varying_lengths_and_evaluation(in_a_job, monkeypatch):
    """On a clock by which a row takes stock 1 ms and us 0.8, and an evaluation a second."""
    (comparison, results), now = in_a_job, [0.0]
    monkeypatch.setattr(meters.Meter, "_now", lambda meter: meters._Moment(now[0]))
    step = Trainer(model := gems_dropout.fuse(seeded(mlp)))
    other = Nesting(copy.deepcopy(model).parameters(), lr=0.1)
    for number in range(STEPS + 1):
        for rows in (1 + number * 7 % 5, 1 + number % 3):
            step.backward(rows)
            now[0] += rows * (0.0008 if all(step.ways[-1]) else 0.001)
        step.optimizer.step()
        other.step()
        if number % 4 == 1:
            with torch.no_grad():
                model(values(9, 8))
            now[0] += 1
        assert len(results) == (number >= STEPS - 1)
    assert results[0].verdict.startswith("Against stock, a step takes 20% less time") and results[0].noise < 1e-6
    assert set(step.ways) == {(True, True), (False, False)} and all(step.ways[-1]) and not comparison.so_far()


def test_a_job_that_is_short_or_compiled_gets_a_line(in_a_job, compiler):
    (comparison, results), step = in_a_job, Trainer(seeded(mlp))
    assert "no optimizer" in comparison.so_far()
    for _ in range(LEAST_STEPS - 1):
        step()
    assert "took 8 optimizer steps, and a first figure needs 9" in comparison.so_far()
    step()
    assert "noise: not known from so few steps" in comparison.so_far()
    for _ in range(16):
        step()
    assert "% of a step" in comparison.so_far() and not results
    compiler(step.model, backend="eager")(values(2, 8)).sum().backward()
    step.optimizer.step()
    assert "torch.compile" in results[0].verdict and gems_dropout.all_registered_keys()


def test_a_compiled_optimizer_gets_that_line_too(in_a_job, compiler):
    (comparison, results), step = in_a_job, Trainer(seeded(mlp))
    step.backward()
    compiler(lambda: step.optimizer.step(), backend="eager")()
    assert "torch.compile" in (comparison.so_far() or results[0].verdict)


def test_compiled_code_that_trains_nothing_stops_no_comparison(in_a_job, compiler):
    (_, results), trainer = in_a_job, Trainer(seeded(mlp))
    teacher = compiler(seeded(mlp).eval(), backend="eager")

    def step():
        teacher(values(2, 8))
        trainer()

    for _ in range(STEPS):
        step()
    torch.compiler.reset()
    assert results[0].stock_ms and gems_dropout.compare(trainer.model, step).stock_ms


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_step_that_raises_is_left_out(in_a_job, error):
    def failing():
        step.backward()
        raise error

    (_, results), step = in_a_job, Trainer(seeded(mlp))
    for number in range(STEPS):
        if number % 9 == 0:
            with pytest.raises(error):
                step.optimizer.step(failing)
        assert not results
        step()
    assert results[0].stock_ms and bool(gems_dropout.all_registered_keys()) != results[0].is_slower
