"""`skip_dropped` gives the unfused results without computing what is dropped, where the graph proves that it may."""

import copy
import math
import pickle
import random

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import gems_dropout
from fusing import assert_close_to, counting_captures, seeded, sites, step
from gems_dropout.fusion.skipping import subsets
from gems_dropout.runtime.declining import Declined
from helpers import DEVICE, assert_same, leaf, rng_state, values
from stochastic_depth import LIBRARIES, WIDTH, Does, Parts, Residual

BATCH = 8  # as many as the tokens, so that no size tells the samples apart
INPUT, TABLE = values(BATCH, 8, WIDTH), values(8, WIDTH, seed=3)


def pair(make=Residual):
    return gems_dropout.fuse(seeded(make), skip_dropped=True), seeded(make)


def trained(model, seed, input=INPUT, call=lambda model, x: model(x)):
    torch.manual_seed(seed), random.seed(seed)
    model.zero_grad()
    x = input.clone().requires_grad_()
    output = call(model, x * 1)
    output.sin().sum().backward()
    return output, x.grad, [each.grad for each in model.parameters()], rng_state(), model.state_dict()


def assert_alike(models, seeds=range(2), **options):
    for seed in seeds:
        ours, theirs = (trained(each, seed, **options) for each in models)
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
        assert ours[0].stride() == theirs[0].stride()


def kept(model, seed, batch=BATCH):
    torch.manual_seed(seed)
    return model.path(torch.ones(batch, device=DEVICE)) != 0


def reason(model):
    return sites(model)[""].reason


@pytest.fixture
def subset_sizes(monkeypatch):
    """The number of samples in each subset that a branch has been given."""
    sizes, of = [], subsets.Subset.of
    monkeypatch.setattr(subsets.Subset, "of", lambda *given: sizes.append(len((subset := of(*given)).taken)) or subset)
    return sizes


@pytest.mark.parametrize("library", LIBRARIES)
def test_from_its_first_call_on_a_branch_computes_the_kept_samples_alone(library):
    models = pair(lambda: Residual(library=LIBRARIES[library]))
    for seed in range(4):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            trained(models[0], seed)
        shapes = [each.input_shapes[0] for each in profile.events() if each.name == "aten::gelu_backward"]
        assert [each[0] for each in shapes] == [max(kept(models[1], seed).sum(), 2)]
    assert_alike(models)
    assert reason(models[0]) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_the_host_finds_the_librarys_mask_in_each_dtype(subset_sizes, dtype, library):
    fused, model = (each.to(dtype) for each in pair(lambda: Residual(nn.Tanh(), LIBRARIES[library], p=0.3)))
    input = values(1000, WIDTH, dtype=dtype)
    for seed in range(3):
        theirs, ours = (trained(each, seed, input)[0] for each in (model, fused))
        assert_same((ours == input).all(1), (theirs == input).all(1))
    assert max(subset_sizes, default=1000) < 800 or (dtype == torch.float64 and "cannot work out" in reason(fused))


def test_by_default_every_sample_is_computed(subset_sizes):
    trained(fused := gems_dropout.fuse(seeded(Residual)), 0)
    assert not subset_sizes and sites(fused)[""].fused_calls
    with pytest.raises(TypeError, match="skip_dropped must be True or False"):
        gems_dropout.fuse(fused, skip_dropped="yes")


class Conditioned(Parts):
    def forward(self, x, gain):
        return x + self.path(self.first(x).tanh() * gain)


def test_a_dropped_samples_nan_reaches_neither_the_sum_nor_a_gradient():
    fused, model = pair(Conditioned)
    poison = torch.where(kept(model, 1), 1.0, math.nan).view(-1, 1, 1)
    ours, theirs = (trained(each, 1, call=lambda model, x: model(x, poison)) for each in (fused, model))
    assert theirs[0].isnan().any() and all(each.isfinite().all() for each in (*ours[:2], fused.first.weight.grad))


def test_an_argument_with_a_part_for_each_sample_is_subset_too(subset_sizes):
    gains = leaf(BATCH, 1, 1)
    torch.testing.assert_close(
        *[torch.autograd.grad([torch.manual_seed(0), each(INPUT, gains)][1].sum(), gains) for each in pair(Conditioned)]
    )
    assert subset_sizes


def test_with_every_sample_dropped_the_parameters_get_zeros(subset_sizes):
    assert_alike(models := pair(lambda: Residual(p=0.9999)))
    assert subset_sizes == [2, 2] and all(not each.grad.any() for each in models[0].parameters())


def test_the_number_of_batch_sizes_is_bounded():
    counts = range(0, 1001, 7)
    sizes = [len(subsets.Subset.of((torch.arange(1000) < count).numpy(), DEVICE).taken) for count in counts]
    assert len(set(sizes)) <= subsets.MAX_SIZES + 1 and all(0 <= a - b < 32 for a, b in zip(sizes, counts, strict=True))


class Twice(Parts):
    def forward(self, x):
        x = x + self.path(self.first(x))
        return x + self.path(self.second(self.norm(x)))


class FromAnother(Parts):
    def forward(self, x):
        h = self.norm(x)
        return h.sin() + (x + self.path(self.first(h)))


class PostNorm(Parts):
    def forward(self, x):
        return self.norm(x + self.path(self.first(x)))


@pytest.mark.parametrize(("make", "branches"), [(Twice, 2), (FromAnother, 1), (PostNorm, 1)])
def test_a_branch_is_all_that_makes_the_dropped_tensor_and_nothing_else(subset_sizes, make, branches):
    assert_alike(models := pair(lambda: make(p=0.6)))
    assert len(subset_sizes) == 2 * branches and reason(models[0]) is None


def maps(x):
    return x.view(len(x), 2, 4, WIDTH)


def written(x):
    (x := x.clone())[:, 0] = 0
    return x


def into_zeros(x):
    zeros = torch.zeros(x.shape, device=DEVICE)
    zeros[:] = x
    return zeros


ALONE = {
    "pointwise": lambda m, x: torch.where(x > 0, F.silu(x), x * m.table) * torch.tensor(2.0),
    "reductions": lambda m, x: x.softmax(1) + x.sum(1)[:, None] + x.transpose(0, 1).var(0).unsqueeze(1),
    "pieces": lambda m, x: torch.cat(x.roll(1, 1).chunk(2, -1)[::-1], -1) + torch.stack(x.unbind(1)).transpose(0, 1),
    "padding": lambda m, x: F.pad(x, (0, 0, 1, 0))[:, 1:] + written(x) + x.new_ones(WIDTH),
    "products": lambda m, x: (
        (x @ x.mT) @ x + m.table[:, :8] @ x + (m.table.T @ m.table @ x.flatten(0, 1).T).T.view(x.shape)
    ),
    "attention": lambda m, x: F.scaled_dot_product_attention(*[maps(x)] * 3, m.table[:4, :4]).reshape(x.shape),
    "multihead": lambda m, x: m.multihead(x, x, x)[0],
    "convolution": lambda m, x: F.avg_pool2d(F.group_norm(m.conv(maps(x)), 2), 3, 1, 1).reshape(x.shape),
    "rms norm": lambda m, x: F.rms_norm(x, (WIDTH,)),
    "a token for each sample": lambda m, x: torch.cat([m.table[:1].expand(len(x), -1, -1), x[:, 1:]], 1),
    "the batch size as a number": lambda m, x: x / len(x) if len(x) > 7 else x,
    "a fixed batch size": lambda m, x: x.view(8, 8, WIDTH),
    "Python's own effects": lambda m, x: setattr(m, "calls", m.calls + 1) or x,
}
NOT_ALONE = {
    "a mean over the batch": (lambda m, x: x + 0 * x.detach().mean(), "mean may mix"),
    "attention over the batch": (lambda m, x: m.multihead(*[x.transpose(0, 1)] * 3)[0].transpose(0, 1), "may mix"),
    "a roll": (lambda m, x: x.roll(1, 0), "roll may mix"),
    "a transpose": (lambda m, x: x + x.transpose(0, 1), "add may mix"),
    "a transposed result": (lambda m, x: x.transpose(0, 1), "along its first dimension"),
    "pairs": (lambda m, x: x.view(4, 2, -1).flip(1).view(x.shape), "view may mix"),
    "one sample": (lambda m, x: x * x[0], "select may mix"),
    "a slice": (lambda m, x: x * x[:1], "slice may mix"),
    "a slice of all": (lambda m, x: x[:8] * 1, "number of samples"),
    "a norm over all": (lambda m, x: F.layer_norm(x, x.shape), "layer_norm may mix"),
    "a product over the batch": (lambda m, x: (m.table[:, :8] @ x.flatten(1)).view(x.shape), "mm may mix"),
    "padding of the batch": (lambda m, x: F.pad(x, (0, 0, 0, 0, 1, -1)), "pad_nd may mix"),
    "an unknown op": (lambda m, x: x.sort(-1)[0], "sort may mix"),
    "batch norm": (lambda m, x: m.batch_norm(x), "writes a buffer"),
    "batch statistics": (lambda m, x: F.batch_norm(x, None, None, training=True), "batch_norm may mix"),
    "a sample's number": (lambda m, x: x + torch.arange(len(x), device=DEVICE)[:, None, None], "part for each sample"),
    "a buffer with a row for each": (lambda m, x: x + m.table[:, None], "part for each sample"),
    "a write into zeros": (lambda m, x: into_zeros(x), "part for each sample"),
    "noise": (lambda m, x: x * torch.rand_like(x), "random numbers"),
    "a tensor that is kept": (lambda m, x: setattr(m, "last", x) or x, "needed elsewhere"),
    "a tensor that is not from the batch": (lambda m, x: m.table.expand_as(x) * 1, "no input of its branch"),
}


def with_branch(function):
    def make():
        children = {"multihead": nn.MultiheadAttention(WIDTH, 2, batch_first=True), "conv": nn.Conv2d(2, 2, 1)}
        branch = Does(function, batch_norm=nn.BatchNorm1d(8), calls=0, **children)
        branch.register_buffer("table", TABLE)
        return Residual(branch)

    return pair(make)


@pytest.mark.parametrize("case", ALONE)
def test_it_is_skipped(subset_sizes, case):
    assert_alike(models := with_branch(ALONE[case]))
    assert len(subset_sizes) == 2 and reason(models[0]) is None and models[0].branch.calls == models[1].branch.calls


@pytest.mark.parametrize("case", NOT_ALONE)
def test_it_runs_whole_and_the_report_says_why(subset_sizes, case):
    function, cause = NOT_ALONE[case]
    assert_alike(models := with_branch(function))
    assert cause in reason(models[0]) and not subset_sizes and sites(models[0])[""].fused_calls == 2


def test_one_graph_skips_at_each_length(subset_sizes):
    models = with_branch(lambda m, x: x.unflatten(2, (2, -1)).flip(2).view(x.shape))
    for length in (8, 6, 4):
        assert_alike(models, seeds=[0], input=values(BATCH, length, WIDTH))
    assert len(subset_sizes) == sites(models[0])[""].fused_calls == 3


def _step(random, rank):
    first, second = random.randrange(rank), random.randrange(rank)
    return random.choice(
        [
            lambda x: x.transpose(first, second),
            lambda x: x.flatten(min(first, second), max(first, second)),
            lambda x: x.unflatten(first, (2, -1)),
            lambda x: x.cumsum(first),
            lambda x: x * x.transpose(first, second),
            lambda x: torch.stack([x, -x], first).mean(second),
            lambda x: x @ x.mT @ x,
            lambda x: x.roll(1, first),
        ]
    )


@hypothesis.settings(max_examples=40)
@hypothesis.given(st.randoms(use_true_random=True))
def test_any_chain_of_ops_gives_the_unfused_result(random):
    steps, probe = [], maps(INPUT)
    for _ in range(random.randint(1, 4)):
        try:
            probe = (step := _step(random, probe.dim()))(probe)
        except (RuntimeError, IndexError):
            continue
        steps.append(step)

    def branch(module, x):
        y = maps(x)
        for step in steps:
            y = step(y).tanh()
        return y.reshape(x.shape)

    hypothesis.assume(probe.numel() == INPUT.numel())
    assert_alike(with_branch(branch), seeds=[1])


def test_each_size_has_its_own_proof(subset_sizes):
    """With the batch as a symbol, one graph has both."""
    models = pair(lambda: Residual(Does(lambda _, x: x.view(-1, 4, WIDTH).cumsum(1).view(x.shape))))
    for batch, length, skips in ((6, 4, True), (10, 8, True), (12, 12, True), (14, 6, False)):
        subset_sizes.clear()
        assert_alike(models, [1], input=values(batch, length, WIDTH))
        assert bool(subset_sizes) == skips
    assert "view may mix" in reason(models[0])


def test_a_size_whose_proof_fails_runs_whole_in_the_same_graph(subset_sizes):
    """At one length the positions look as if they were the samples."""

    def call(model, x):
        return model(x, torch.arange(x.shape[1], device=DEVICE)[:, None])

    class Positioned(Residual):
        def forward(self, x, positions):
            return x + self.path((x + positions).tanh())

    models = pair(Positioned)
    with counting_captures() as captured:
        for batch, length, skips in ((6, 4, True), (10, 7, True), (9, 9, False), (12, 5, True)):
            subset_sizes.clear()
            assert_alike(models, [1], input=values(batch, length, WIDTH), call=call)
            assert bool(subset_sizes) == skips
    assert len(captured) == 2


def _is_odd(draw):
    raise Declined("the stream is odd")


@pytest.mark.parametrize(
    ("name", "stand_in", "words"),
    [("is_capturing", lambda device: True, "CUDA graph"), ("NextDraw.kept", _is_odd, "the stream is odd")],
)
def test_where_the_host_cannot_know_the_mask_the_branch_runs_whole(monkeypatch, subset_sizes, name, stand_in, words):
    monkeypatch.setattr(f"gems_dropout.fusion.skipping.skipper.{name}", stand_in)
    assert_alike(models := pair())
    assert words in reason(models[0]) and not subset_sizes


def test_a_change_that_makes_a_branch_mix_samples_counts_at_once():
    models = with_branch(lambda m, x: x - x.mean(0) if m.calls else x)
    assert_alike(models)
    for each in models:
        each.branch.calls = 1
    assert_alike(models)
    assert "mean may mix" in reason(models[0])


def test_no_code_of_the_users_runs_an_extra_time():
    def make():
        generator = np.random.default_rng(0)
        return Residual(Does(lambda _, x: x * float(generator.uniform(0.5, 1.5))))

    assert_alike(pair(make), range(3))


def test_under_a_cache_of_parametrisations():
    def call(model, x):
        with parametrize.cached():
            return model(x)

    assert_alike(pair(lambda: Residual(parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)))), call=call)


def test_one_sample_and_a_channels_last_batch(subset_sizes):
    models = pair(lambda: Residual(nn.Tanh()))
    assert_alike(models, input=INPUT[:1])
    assert "fewer than 2 samples" in reason(models[0])
    assert_alike(models, input=values(8, 3, 5, WIDTH).transpose(1, 2))
    assert len(subset_sizes) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_both_checkpoint_modes_skip_in_both_passes(subset_sizes, reentrant):
    assert_alike(pair(), [0], call=lambda model, x: checkpoint(lambda x: model(x).cos(), x, use_reentrant=reentrant))
    assert len(subset_sizes) == 2 and subset_sizes[0] == subset_sizes[1] < BATCH


def test_under_autocast_and_with_second_derivatives(subset_sizes):
    def penalty(model, x):
        (grad,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return grad.square()

    assert_alike(pair(), call=penalty)
    ours, theirs = (step(each, INPUT, autocast=torch.bfloat16) for each in pair())
    assert_close_to(ours, theirs, exact=step(seeded(Residual), INPUT))
    assert len(subset_sizes) == 3


def test_a_pickle_skips_too(subset_sizes):
    fused, model = pair()
    assert_alike((pickle.loads(pickle.dumps(fused)), model))
    assert len(subset_sizes) == 2


@pytest.mark.gpu
def test_it_needs_no_more_memory_than_stock_from_the_first_step_on():
    def chunked(module, x):
        return torch.cat([module.mlp(each) for each in x.chunk(16, 1)], 1)

    def peak(model):
        torch.cuda.reset_peak_memory_stats()
        with torch.no_grad():
            model(input)
        return torch.cuda.max_memory_allocated()

    mlp = lambda: nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))  # noqa: E731
    (fused, model), input = pair(lambda: Residual(Does(chunked, mlp=mlp()), p=0.1)), values(32, 4096, WIDTH)
    assert [peak(model), peak(model)][1] >= peak(fused) and reason(fused) is None


@pytest.mark.gpu
def test_the_host_never_waits_and_memory_does_not_creep():
    fused, _ = pair()
    input, reserved = values(128, 512, WIDTH), []
    trained(gems_dropout.fuse(copy.deepcopy(fused)), 0, input)  # Loading a kernel waits.
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(300):
            fused(input).sum().backward()
            reserved.append(torch.cuda.memory_reserved())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert reason(fused) is None and reserved[-1] <= reserved[100] + 20 * 2**20
