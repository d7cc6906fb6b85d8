"""A write that autograd cannot see gives stock's gradient or an error, and never another gradient."""

import contextlib
import math

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

import gems_dropout
from gems_dropout import functional, recompute_outputs
from gems_dropout.recompute.fingerprints import Auditor
from helpers import BITS, DEVICE, DTYPES, arrangements, assert_same, leaf, run_python, shapes

pytestmark = pytest.mark.usefixtures("backend")

DROPS = {"backend": lambda x: F.dropout(x, 0.3), "explicit": lambda x: functional.dropout(x, 0.3)}
VOID = "recompute_outputs.. rebuilt"


def nudge(tensor, where):
    """The least change to one element."""
    tensor.data.view(BITS[tensor.element_size()])[where] += 1


def through_numpy(input, output, where):
    output.detach().numpy()[where] = 7


WRITES = {
    "to the output": lambda input, output, where: output.data.mul_(2),
    "to one element": lambda input, output, where: nudge(output, where),
    "to a dropped element": lambda input, output, where: nudge(output, tuple((output == 0).nonzero()[0])),
    "to the input": lambda input, output, where: input.data[where].mul_(2),
    "through NumPy": through_numpy,
}


def gradient(drop, write, scope):
    torch.manual_seed(1)
    scores, weight = leaf(4, 8, 8), leaf(8, 8, seed=1)
    with scope():
        input = scores.softmax(-1)
        output = drop(input)
        write(input, output, tuple(output.nonzero()[-1].tolist()))
        loss = (output @ weight).square().sum()
    del input, output
    return torch.autograd.grad(loss, [scores, weight])


@pytest.mark.parametrize("drop", DROPS)
@pytest.mark.parametrize("write", WRITES)
def test_a_hidden_write_is_an_error(drop, write):
    if write == "through NumPy" and DEVICE.type != "cpu":
        pytest.skip("NumPy shares only a CPU's memory")
    with pytest.raises(RuntimeError, match=VOID):
        gradient(DROPS[drop], WRITES[write], recompute_outputs)
    assert_same(*[gradient(DROPS[drop], lambda *_: None, each) for each in (recompute_outputs, contextlib.nullcontext)])


@pytest.mark.parametrize("write", ["to one element", "to the input"])
def test_under_other_hooks_it_gives_stocks_gradient(write):
    @contextlib.contextmanager
    def offloading():
        with torch.autograd.graph.save_on_cpu(), recompute_outputs():
            yield

    scopes = offloading, torch.autograd.graph.save_on_cpu
    assert_same(*[gradient(DROPS["backend"], WRITES[write], scope) for scope in scopes])


@pytest.mark.parametrize("drop", DROPS)
@pytest.mark.parametrize("write", ["to one element", "to the input"])
def test_an_output_that_is_still_alive_gives_stocks_gradient(drop, write):
    alive = []

    def write_and_keep(input, output, where):
        WRITES[write](input, output, where)
        alive.append(output)

    scopes = recompute_outputs, contextlib.nullcontext
    assert_same(*[gradient(DROPS[drop], write_and_keep, scope) for scope in scopes])


def test_a_write_to_a_cast_is_an_error():
    scores, weight = leaf(4, 8, 8), leaf(8, 8, dtype=torch.bfloat16)
    with recompute_outputs():
        cast = F.dropout(scores.softmax(-1), 0.3).bfloat16()
        nudge(cast, (0, 0, 0))
        loss = (cast @ weight).sum()
    del cast
    with pytest.raises(RuntimeError, match=VOID):
        loss.backward()


def test_nans_and_infinities_are_no_write():
    input = leaf(64)
    input.data[::2], input.data[1::4] = math.nan, math.inf
    with recompute_outputs():
        loss = F.dropout(input, 0.5).square().sum()
    loss.backward()
    assert gems_dropout.stats()["dropout"].outputs_rebuilt == 1 and input.grad[::2].isnan().all()


@pytest.mark.once
@hypothesis.given(shapes(1), st.sampled_from(DTYPES), st.data())
def test_any_one_bit_shows(device, shape, dtype, data):
    tensor, auditor = data.draw(arrangements(len(shape), overlapping=False)).tensor(shape, dtype).to(device), Auditor()
    expected = auditor.fingerprint(tensor)
    auditor.compare(tensor, expected)
    where = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    bit = data.draw(st.integers(0, 8 * dtype.itemsize - 1))
    tensor.view(BITS[dtype.itemsize])[where] ^= -(2**bit) if bit == 8 * dtype.itemsize - 1 else 2**bit
    with pytest.raises(RuntimeError, match=VOID):
        auditor.compare(tensor, expected)


WRITING_IN_ONE_STEP = """
import sys, torch, gems_dropout
gems_dropout.enable(min_elements=0)
scores = torch.randn(2**12, 2**12, device="cuda", requires_grad=True)
for step in range(8):
    with gems_dropout.recompute_outputs():
        output = torch.nn.functional.dropout(scores.softmax(-1), 0.3)
        if step == int(sys.argv[1]):
            output.data[7, 7] += 1
        loss = output.square().sum()
    del output
    loss.backward()
    print("step", step, scores.grad.sum().item(), flush=True)
"""


@pytest.mark.gpu
@pytest.mark.once
@pytest.mark.parametrize(("step", "is_stopped_by_gpu"), [(1, False), (5, True)])
def test_no_gradient_of_a_large_step_is_seen_after_a_hidden_write(step, is_stopped_by_gpu):
    result = run_python("-c", WRITING_IN_ONE_STEP, step)
    assert result.returncode and "recompute_outputs() rebuilt" in result.stdout + result.stderr
    assert f"step {step - 1} " in result.stdout and f"step {step} " not in result.stdout
    assert ("device-side assert" in result.stderr) == is_stopped_by_gpu
