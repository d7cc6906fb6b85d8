"""A compiled dropout gets eager's mask, whatever has laid its tensor out."""

import functools
import os

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

from compiled_runs import assert_like_eager
from helpers import DEVICE, LAYOUTS, values

pytestmark = [pytest.mark.usefixtures("compiler"), pytest.mark.once]


# Each takes four dimensions to four.
STEPS = {
    "cat with itself": lambda x: torch.cat([x, x], 0),
    "cat of channels": lambda x: torch.cat([x, x + 1], 1),
    "cat of one": lambda x: torch.cat([x], 2),
    "cat with an empty one": lambda x: torch.cat([x, x[:0]], 0),
    "stack": lambda x: torch.stack([x[0], x[0]], 1),
    "transpose": lambda x: x.transpose(1, 3),
    "permute": lambda x: x.permute(2, 0, 3, 1),
    "channels last": LAYOUTS["channels_last"],
    "contiguous": lambda x: x.contiguous(),
    "clone": lambda x: x.clone(),
    "every second": lambda x: x[..., ::2],
    "all but the first": lambda x: x[-(len(x) - 1) :],
    "expand": lambda x: x[:, :1].expand_as(x),
    "reshape": lambda x: x.flatten(2).unflatten(2, (x.shape[3], -1)),
    "repeat": lambda x: x.repeat(1, 2, 1, 1),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 2),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(1, 2),
    "pad": lambda x: F.pad(x, (1, 1)),
    "replicate": lambda x: F.pad(x, (1, 0, 0, 1), "replicate"),
    "interpolate": lambda x: F.interpolate(x, scale_factor=2.0),
    "pool": lambda x: F.max_pool2d(x, 1),
    "index": lambda x: x[:, [0, 0]],
    "index_select": lambda x: x.index_select(2, x.new_zeros(2, dtype=torch.int64)),
    "where": lambda x: torch.where(x > 0, x.contiguous(), x),
    "masked_fill": lambda x: x.masked_fill(x < 0, 1.0),
    "broadcast": lambda x: x[:1, :, :1, :1] + x,
    "softmax": lambda x: x.softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]) + 3,
    "batch_norm": lambda x: F.batch_norm(x, x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])),
    "group_norm": lambda x: F.group_norm(x, 1) + 3,
    "pool in one dimension": lambda x: F.max_pool1d(x.flatten(2), 1).unflatten(2, x.shape[2:]),
    "channel_shuffle": lambda x: F.channel_shuffle(LAYOUTS["channels_last"](x), 1),
    "logsigmoid": F.logsigmoid,
    "a chunk of a roll": lambda x: x.roll(1, 0).chunk(2, 2)[-1] * 2,
    "tril": lambda x: x.tril() + 1,
    "cumsum": lambda x: x.cumsum(2),
    "matmul": lambda x: x @ x.mT,
    "cast": lambda x: x.double().float(),
    "dropout": lambda x: F.dropout(x, 0.1),
}
DROPS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "alpha": lambda x: F.alpha_dropout(x, 0.3, True),
    "in place": lambda x: F.dropout(x * 2, 0.3, inplace=True),
}
chains = st.tuples(
    st.sampled_from(list(LAYOUTS)),
    st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4),
    st.sampled_from(list(DROPS)),
)


def through(x, steps, drop):
    for step in steps:
        x = STEPS[step](x)
    return DROPS[drop](x)


def assert_chains_like_eager(chains):
    inputs = [LAYOUTS[layout](values(2, 3, 4, 6)) for layout, _, _ in chains]

    def graph(*inputs):
        return [through(x, steps, drop) for x, (_, steps, drop) in zip(inputs, chains, strict=True)]

    torch.compiler.reset()
    assert sum(assert_like_eager(graph, *inputs, strides=False).values()) >= len(chains)


@pytest.mark.parametrize("layout", ["channels_last", "transposed"])
def test_each_step(layout):
    assert_chains_like_eager([(layout, [step], "dropout") for step in STEPS])


@hypothesis.settings(max_examples=int(os.environ.get("GEMS_DROPOUT_GRAPHS", 3)))
@hypothesis.given(st.lists(chains, min_size=10, max_size=10))
def test_generated_graphs(chains):
    assert_chains_like_eager(chains)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_layout_survives_a_graph_break_and_dynamic_shapes(mode):
    def broken(x):
        x = torch.cat([x, x], 0)
        torch._dynamo.graph_break()
        return F.dropout(x, 0.3)

    with mode():
        input = LAYOUTS["channels_last"](values(2, 3, 4, 6)).requires_grad_(mode is torch.enable_grad)
        assert assert_like_eager(broken, input, compiled=torch.compile(broken, dynamic=True)) == {"dropout": 1}


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_input_may_come_at_another_alignment(dynamic):
    def function(x):
        return F.dropout(x, 0.3)

    compiled, memory = torch.compile(function, fullgraph=True, dynamic=dynamic), values(80)
    for offset in (0, 1, 2, 4, 9):
        with torch.compiler.set_stance("fail_on_recompile" if offset > 2 else "default"):
            assert assert_like_eager(function, memory[offset : offset + 64], compiled=compiled, tolerance=0)


def test_a_slice_may_start_where_an_argument_says():
    def function(x, start):
        return F.dropout((x * 2)[start : start + 64], 0.3)

    compiled, memory = torch.compile(function, fullgraph=True, dynamic=True), values(80)
    for start in (4, 3, 6, 8, 5):
        calls = [functools.partial(each, start=start) for each in (function, compiled)]
        assert assert_like_eager(calls[0], memory, compiled=calls[1], tolerance=0)


def test_trying_calls_on_zeros_leaves_no_trace():
    norm = torch.nn.BatchNorm1d(6, device=DEVICE)

    def function(x):
        chosen = torch.multinomial(x[0].abs().t(), 1)
        return F.dropout(norm(x.mT) + torch.rand_like(x.mT), 0.3), chosen.float()

    assert assert_like_eager(function, values(2, 4, 6), strides=False) == {"dropout": 1}
    assert norm.num_batches_tracked == 2
