"""Few graphs serve a whole run, and no model makes capturing go on for ever."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gems_dropout
from fusing import (
    assert_close_to,
    counting_captures,
    fused_function,
    patterns_run,
    seeded,
    sites,
    step,
    stock,
    vision_library,
)
from gems_dropout.fusion.capture import cache, tracing
from gems_dropout.runtime import progress
from helpers import DEVICE, values
from stochastic_depth import WIDTH, Residual


class Layer(nn.Module):
    def __init__(self, number=0, width=8):
        super().__init__()
        self.number, self.dense, self.dropout, self.norm = (
            number,
            nn.Linear(width, width),
            nn.Dropout(0.1),
            nn.LayerNorm(width),
        )

    def forward(self, x):
        return self.norm(x + self.dropout(self.dense(x.view(x.size(0), -1, x.size(-1)) + self.number)))


def captures(model, inputs, before=lambda at: None):
    gems_dropout.fuse(model)
    with counting_captures() as captured:
        for at, input in enumerate(inputs):
            before(at)
            model(input.requires_grad_())
    return captured


def test_alike_blocks_share_one_graph_and_all_further_lengths_a_second():
    model = seeded(nn.Sequential, *[Layer() for _ in range(12)])
    assert captures(model, [values(2, length, 8) for length in range(3, 9)]) == [Layer] * 2 and patterns_run(model)


def test_a_block_that_finds_a_graph_is_not_shown_as_a_wait():
    model = seeded(nn.Sequential, *[Layer() for _ in range(12)])
    with mock.patch.object(progress, "preparing", wraps=progress.preparing) as preparing:
        assert captures(model, [values(2, 3, 8)]) == [Layer]
    assert preparing.call_args_list.count(mock.call("graph")) == 1 and patterns_run(model)


def test_rates_that_differ_between_layers_and_steps_cost_no_graph():
    def change(at):
        for number, block in enumerate(model):
            block.path.drop_prob = (1 + at + number) / 20

    model = seeded(nn.Sequential, *[Residual() for _ in range(8)])
    assert captures(model, [values(4, WIDTH) for _ in range(5)], change) == [Residual] and patterns_run(model)


def test_a_rate_that_changes_is_the_one_that_is_drawn_with():
    make = lambda: seeded(nn.TransformerEncoderLayer, 8, 2, 8)  # noqa: E731
    fused, model = gems_dropout.fuse(make()), make()
    with counting_captures() as captured:
        for p in (0.1, 0.5, 0.9):
            for each in (fused, model):
                each.dropout.p = each.dropout1.p = each.self_attn.dropout = p
            assert_close_to(*[step(each, values(5, 2, 8), backend=stock) for each in (fused, model)])
    assert len(captured) == 1 and len(patterns_run(fused)) == 3


def test_the_stages_of_a_model_keep_fixed_sizes():
    sizes = {"embed_dim": 8, "depths": (2, 2), "num_heads": (2, 2), "window_size": 2}
    model = seeded(vision_library("timm").models.SwinTransformer, 32, num_classes=4, drop_path_rate=0.5, **sizes)
    assert len(captures(model, [values(2, 3, 32, 32)] * 2)) == 5 and "Size" not in gems_dropout.fused_code(model)


def test_a_few_layers_that_differ_in_a_number_get_a_graph_each():
    config = transformers.GPT2Config(n_layer=4, n_embd=8, n_head=2, vocab_size=9, bos_token_id=0, eos_token_id=0)
    model = gems_dropout.fuse(seeded(transformers.GPT2Model, config))
    result = model(torch.ones(2, 3, dtype=torch.long, device=DEVICE), use_cache=True)
    assert result.past_key_values.get_seq_length(3) == 3 and sites(model)["h.3"].fused_calls == 1


def test_many_such_layers_give_way_to_their_children(monkeypatch):
    class Numbered(nn.Module):
        def __init__(self, number):
            super().__init__()
            self.number, self.layer = number, Layer()

        def forward(self, x):
            return self.layer(x * self.number)

    monkeypatch.setattr(cache, "MAX_INSTRUCTIONS_FOR_ALL_LAYERS", 1000)
    model = seeded(nn.Sequential, *map(Numbered, range(30)))
    assert captures(model, [values(2, 3, 8)] * 2) == [Numbered, Numbered, Layer] and patterns_run(model)


def test_a_module_whose_number_changes_in_each_call_is_given_up():
    model = seeded(Layer)
    found = captures(model, [values(2, 3, 8)] * 20, lambda at: setattr(model, "number", at))
    assert len(found) == cache.MAX_GRAPHS_FOR_A_MODULE and "keeps changing" in sites(model)[""].reason


def test_what_cannot_be_captured_is_tried_a_few_times():
    model = fused_function(lambda x: x + F.dropout(x) if x.sum() else x)
    assert len(captures(model, [values(length, 8) for length in (2, 2, *range(2, 20))])) == cache.MAX_REFUSALS


def test_a_model_of_ever_other_blocks_stops_at_its_bound(monkeypatch):
    monkeypatch.setattr(cache, "MAX_INSTRUCTIONS_FOR_A_MODEL", 200)
    model = gems_dropout.fuse(seeded(nn.ModuleList, [Layer(width=width) for width in range(2, 9)]))
    for layer in model:
        layer(values(2, 3, layer.dense.in_features))
    assert sites(model)["0"].fused_calls and "bound on capturing" in sites(model)["6"].reason


def test_a_long_loop_is_refused(monkeypatch):
    def function(x):
        for _ in range(1000):
            x = x + 1
        return x + F.dropout(x)

    monkeypatch.setattr(tracing, "MAX_INSTRUCTIONS", 500)
    (model := fused_function(function))(values(4, 8))
    assert "more than 500 instructions" in sites(model)[""].reason


@pytest.mark.parametrize(
    "function", [lambda x, held: x + F.dropout(held[0]), lambda x, held: F.dropout(held[0]).item()]
)
def test_capturing_keeps_no_argument_alive(function):
    model, held = fused_function(function), [values(1)]
    reference = weakref.ref(held[0])
    gc.disable()
    try:
        model(values(1), held)
        held.clear()
        assert reference() is None
    finally:
        gc.enable()
