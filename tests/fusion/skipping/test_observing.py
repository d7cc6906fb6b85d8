"""Which branches are shown to treat each sample alone. Either way the results are the unfused model's."""

import random

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gems_dropout
from fusing import seeded, sites
from gems_dropout.fusion.skipping.observing import Observation
from helpers import DEVICE, rng_state, values
from stochastic_depth import WIDTH, Does, Residual

pytestmark = pytest.mark.once
BATCH = 8  # as many as the tokens, so that no size tells the samples apart
INPUT = values(BATCH, 8, WIDTH)
TABLE, KEPT = values(8, WIDTH, seed=3), []


class Centring(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: grad - grad.mean(0))


class Subclass(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def maps(x):
    return x.view(len(x), 2, 4, WIDTH)


def written(x):
    (x := x.clone())[:, 0] = 0
    return x


def counting(module, x):
    module.calls += 1
    return x


ALONE = {
    "pointwise": lambda m, x: torch.where(x > 0, F.silu(x), x * TABLE) * torch.tensor(2.0),
    "reductions": lambda m, x: x.softmax(1) + x.sum(1)[:, None] + x.transpose(0, 1).var(0).unsqueeze(1),
    "pieces": lambda m, x: torch.cat(x.roll(1, 1).chunk(2, -1)[::-1], -1) + torch.stack(x.unbind(1)).transpose(0, 1),
    "padding": lambda m, x: F.pad(x, (0, 0, 1, 0))[:, 1:] + written(x) + x.new_ones(WIDTH),
    "products": lambda m, x: (x @ x.mT) @ x + TABLE[:, :8] @ x + (TABLE.T @ TABLE @ x.flatten(0, 1).T).T.view(x.shape),
    "attention": lambda m, x: F.scaled_dot_product_attention(*[maps(x)] * 3, TABLE[:4, :4]).reshape(x.shape),
    "multihead": lambda m, x: m.multihead(x, x, x)[0],
    "convolution": lambda m, x: F.avg_pool2d(F.group_norm(m.conv(maps(x)), 2), 3, 1, 1).reshape(x.shape),
    "rms norm": lambda m, x: F.rms_norm(x, (WIDTH,)),
}
NOT_ALONE = {
    "a mean over the batch": (lambda m, x: x - x.mean(0), "mean may mix"),
    "a mean that is weighted by 0": (lambda m, x: x + 0 * x.detach().mean(), "mean may mix"),
    "attention over the batch": (lambda m, x: m.multihead(*[x.transpose(0, 1)] * 3)[0].transpose(0, 1), "may mix"),
    "a roll": (lambda m, x: x.roll(1, 0), "roll may mix"),
    "a transpose": (lambda m, x: x + x.transpose(0, 1), "add may mix"),
    "a transposed result": (lambda m, x: x.transpose(0, 1), "along its first dimension"),
    "pairs": (lambda m, x: x.view(4, 2, -1).flip(1).view(x.shape), "view may mix"),
    "one sample": (lambda m, x: x * x[0], "select may mix"),
    "a slice": (lambda m, x: x * x[:1], "slice may mix"),
    "a norm over all": (lambda m, x: F.layer_norm(x, x.shape), "layer_norm may mix"),
    "a product over the batch": (lambda m, x: (TABLE[:, :8] @ x.flatten(1)).view(x.shape), "mm may mix"),
    "padding of the batch": (lambda m, x: F.pad(x, (0, 0, 0, 0, 1, -1)), "pad_nd may mix"),
    "an unknown op": (lambda m, x: x.sort(-1)[0], "sort may mix"),
    "batch norm": (lambda m, x: m.batch_norm(x), "batch norm"),
    "batch statistics": (lambda m, x: F.batch_norm(x, None, None, training=True), "batch_norm may mix"),
    "a sample's number": (lambda m, x: x + torch.arange(len(x), device=DEVICE)[:, None, None], "part for each sample"),
    "the batch size": (lambda m, x: x / len(x), "number of samples"),
    "the batch size in a tensor": (lambda m, x: x / torch.tensor(len(x)), "number of samples"),
    "a choice by the batch size": (lambda m, x: x * (m.conv.bias if len(x) < 8 else m.other)[0], "number of samples"),
    "a fixed batch size": (lambda m, x: x.view(8, 8, WIDTH), "number of samples"),
    "dropout": (lambda m, x: F.dropout(x), "random numbers"),
    "noise": (lambda m, x: x * torch.rand_like(x), "random numbers"),
    "Python's generator": (lambda m, x: x.flip(0) if random.random() > 2 else x, "random numbers"),
    "NumPy's generator": (lambda m, x: x.flip(0) if np.random.rand() > 2 else x, "random numbers"),
    "a value": (lambda m, x: x if m.other.sum() > 0 else -x, "goes by the values"),
    "a buffer": (lambda m, x: x * m.steps.add_(1), "did not make"),
    "a buffer, for fewer samples": (lambda m, x: x * (m.steps.add_(1) if len(x) < 8 else 1), "did not make"),
    "a global tensor": (lambda m, x: x * TABLE.mul_(1), "did not make"),
    "an attribute": (counting, "attributes of a module"),
    "a kept tensor": (lambda m, x: KEPT.append(x.sin()) or x * 1, "keeps a tensor"),
    "a hook": (lambda m, x: x.register_hook(lambda grad: grad.flip(0)) and x, "register_hook"),
    "an address": (lambda m, x: x.data_ptr() and x, "data_ptr"),
    "memory for a kernel": (lambda m, x: x.new_empty(WIDTH).zero_() + x, "an empty tensor"),
    "a backward of its own": (lambda m, x: Centring.apply(x).mul_(2), "backward of its own"),
    "a subclass": (lambda m, x: x * TABLE.as_subclass(Subclass), "not plain"),
    "an op of a library": (lambda m, x: x * torch.ops.prims.neg(TABLE), "cannot be told what becomes"),
    "a sparse tensor": (lambda m, x: x * TABLE.to_sparse().to_dense(), "cannot be followed"),
}


def outcomes(function, *, is_fused):
    def make():
        children = {"multihead": nn.MultiheadAttention(WIDTH, 2, batch_first=True), "conv": nn.Conv2d(2, 2, 1)}
        others = {"other": nn.Parameter(torch.ones(2)), "steps": torch.zeros((), device=DEVICE), "calls": 0}
        return Residual(Does(function, batch_norm=nn.BatchNorm1d(8), **children, **others))

    model = gems_dropout.fuse(seeded(make), skip_dropped=True) if is_fused else seeded(make)
    random.seed(0)
    found = []
    for _ in range(3):
        output = model(INPUT)
        found += [output, torch.autograd.grad(output.sin().sum(), [*model.parameters()], materialize_grads=True)]
    return model, (found, rng_state(), random.random(), model.state_dict(), model.branch.steps, model.branch.calls)


def reason_for(function):
    (fused, ours), (_, theirs) = (outcomes(function, is_fused=each) for each in (True, False))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    return sites(fused)[""].reason


@pytest.mark.parametrize("case", ALONE)
def test_it_is_skipped(launches, case):
    assert reason_for(ALONE[case]) is None


@pytest.mark.parametrize("case", NOT_ALONE)
def test_it_runs_whole_and_the_report_says_why(case):
    function, cause = NOT_ALONE[case]
    assert cause in reason_for(function)


def _step(random, rank):
    first, second = random.randrange(rank), random.randrange(rank)
    return random.choice(
        [
            lambda x: x.transpose(first, second),
            lambda x: x.flatten(min(first, second), max(first, second)),
            lambda x: x.unflatten(first, (2, -1)),
            lambda x: x.unflatten(first, (-1, 2)),
            lambda x: x.cumsum(first),
            lambda x: x.sum(first) if rank > 1 else x,
            lambda x: x * x.transpose(first, second),
            lambda x: torch.stack([x, -x], first),
            lambda x: x @ x.mT,
            lambda x: x.narrow(first, 0, 2),
        ]
    )


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.randoms(use_true_random=True))
def test_whatever_passes_has_no_gradient_across_samples(random):
    steps, x = [], values(4, 4, 2, 4)
    probe = x
    for _ in range(random.randint(1, 5)):
        try:
            probe = (step := _step(random, probe.dim()))(probe)
            steps.append(step)
        except (RuntimeError, IndexError):
            pass

    def branch(x):
        for step in steps:
            x = step(x)
        return x

    observation = Observation([x.requires_grad_()], [0], [])
    output = observation.run(branch)
    if observation.objection is None:
        (grad,) = torch.autograd.grad(output[1].sin().sum(), x)
        assert not grad[[0, 2, 3]].any()
