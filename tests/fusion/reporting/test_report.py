"""The report can be read: each thing that drops has a row, and each reason says where, what and what to do."""

import ast
import functools
import inspect
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gems_dropout
from fusing import seeded, sites
from gems_dropout.fusion.reporting import advice
from helpers import DEVICE, values
from stochastic_depth import timms

pytestmark = pytest.mark.once
INPUT = values(2, 4, 8)


def mlp(p=0.1, **settings):
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(p, **settings), nn.Tanh())


def lines(model):
    return [" ".join(line.split()) for line in str(gems_dropout.fusion_report(model)).splitlines()]


def line_of(function, text):
    source, first = inspect.getsourcelines(function)
    return f"at test_report.py:{first + next(at for at, line in enumerate(source) if text in line)}"


def deep():
    layers = [nn.Sequential(mlp(), mlp(0.0)) for _ in range(32)]
    return seeded(nn.Sequential, nn.Sequential(*layers), nn.Sequential(nn.Dropout()))


def test_equal_layers_share_a_row_and_evaluation_is_counted_apart():
    model = gems_dropout.fuse(deep())
    model(INPUT)
    model.eval()(INPUT)
    totals, header, fused, unfused, idle = lines(model)
    assert totals == "32 dropout sites fused, 1 left to the backend, 0 to stock"
    assert (
        header == "module pattern fused unfused eval sites why not" and fused == "0.*.0 activation, dropout 32 0 32 32"
    )
    assert unfused.startswith("1 not fused 0 0 0 1 its child 0: no pattern fits") and "residual sum" in unfused
    assert idle == "32 sites dropped nothing, as at p = 0: 0.*.1" and len(sites(model)) == 65


def test_each_printed_name_works_in_exclude():
    def make():
        return nn.Sequential(nn.ModuleDict({"w[0]": mlp(), "w[1]": mlp(), "wa": mlp(0.0)}), nn.Dropout())

    printed = [line.split(" not fused")[0].split(" activation")[0] for line in lines(gems_dropout.fuse(make()))[2:4]]
    assert printed == ["(the model)", "0.w[[]*]"]
    for name, count in [*zip(printed, (4, 2), strict=True), ("Sequential.0.w[1]", 1)]:
        report = gems_dropout.fusion_report(gems_dropout.fuse(make(), exclude=[name]))
        assert sum("excluded" in (site.reason or "") for site in report) == count


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("q_proj", "*.q_proj"), ("layers.0.q_prj", "layers.0.q_proj"), ("qproj", "*.q_proj"), ("z", None)],
)
def test_a_name_that_matches_nothing_suggests_the_nearest(name, nearest):
    model = nn.ModuleDict({"layers": nn.ModuleList([nn.ModuleDict({"q_proj": nn.Tanh()})])})
    with pytest.raises(ValueError) as raised:
        gems_dropout.fuse(model, exclude=[name])
    assert str(raised.value).endswith(f"Did you mean {nearest!r}?" if nearest else "matches no module's name")


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.channels, self.path, self.drop, self.rate = nn.Dropout1d(0.1), timms(0.1), nn.Dropout(0.1), 0.1
        self.rnn = nn.LSTM(8, 8, 2, dropout=0.1)

    def forward(self, x):
        x = x + self.drop(x)
        x = self.path(self.channels(x)).sin()
        x = F.alpha_dropout(x, 0.1, self.training)
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=self.rate if self.training else 0.0)
        return self.rnn(x)[0]


def test_all_that_drops_has_a_row_with_its_line_before_the_first_call():
    found = sites(gems_dropout.fuse(seeded(Everything)))
    assert found[""].pattern == "dropout, residual" and found["rnn"].route == "stock" and "RNN" in found["rnn"].reason
    for call, obstacle in {
        "self.channels": "only torch.nn.Dropout, F.dropout and stochastic depth are fused, and this is torch.nn",
        "self.path": "no pattern fits",
        "F.alpha_dropout": "only torch.nn.Dropout",
        "F.scaled_dot_product_attention": "it drops inside attention's own kernel",
    }.items():
        assert f"{call} {line_of(Everything.forward, call)}: {obstacle}" in found[""].reason
    assert "enable(attention=True)" in found[""].reason


def fused_llama(rate, layers):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=8, attention_dropout=rate, **sizes)
    return gems_dropout.fuse(transformers.LlamaModel(config))


def test_the_totals_count_sdpas_sites_as_served_only_if_it_was():
    totals = gems_dropout.fusion_report(fused_llama(0.1, layers=2)).totals
    assert totals(is_served=True).endswith("0 served, 2 left to stock")
    assert totals(is_served=True, is_sdpa_served=True).endswith("2 served, 0 left to stock")


def test_attention_that_drops_nothing_is_idle_and_with_a_rate_is_left_to_stock():
    def routes(rate):
        return {name: site.route for name, site in sites(fused_llama(rate, layers=1)).items()}

    assert [routes(0.0), routes(0.1)] == [{"layers.0.self_attn": "idle"}, {"layers.0.self_attn": "stock"}]


def test_what_can_be_known_before_the_first_call_is_said_then_and_evaluation_leaves_it():
    model = seeded(nn.Sequential, mlp(), mlp(inplace=True), mlp(1.0), mlp())
    model[0][2].register_forward_hook(lambda *_: None)
    gems_dropout.fuse(model)
    expected = [
        "Dropout is hooked, wrapped or compiled. Remove the hook",
        "in place. Set inplace=False",
        "between 0 and 1",
    ]
    for call in (lambda: None, lambda: model(INPUT), lambda: model.eval()(INPUT)):
        call()
        *unfused, fused = sites(model).values()
        assert all(
            text in site.reason and site.route == "backend" for text, site in zip(expected, unfused, strict=True)
        )
        assert (fused.reason, fused.route) == (None, "fused")


class Joins(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Tanh(), nn.Dropout())

    def forward(self, x, other):
        return other + self.mlp(x)


def test_a_fallback_names_its_call_and_line():
    model = gems_dropout.fuse(Joins())
    model(INPUT, INPUT[0])
    assert sites(model)[""].reason.startswith(f"self.mlp {line_of(Joins.forward, 'mlp')}: its residual does not have")


def adapted(**settings):
    base = nn.Sequential(nn.Linear(8, 8)).to(DEVICE)
    return gems_dropout.fuse(peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"], **settings), base))


def test_dora_is_called_dora_before_and_after_a_call():
    model = adapted(use_dora=True, lora_dropout=0.1)
    assert "DoRA" in sites(model)["0"].reason
    model(INPUT)
    assert "lora_dropout at layer.py:" in sites(model)["0"].reason and "DoRA" in sites(model)["0"].reason


def test_idle_lora_layers_mention_the_option():
    assert lines(adapted())[1:] == [
        "1 site dropped nothing, as at p = 0: 0. fuse(model, even_at_zero=True) fuses LoRA layers anyway"
    ]


def test_a_compiled_model_is_said_to_have_run_unfused(compiler):
    class Compiled(Joins):
        def forward(self, x):
            return x + self.mlp(x)

    model = gems_dropout.fuse(Compiled())
    compiler(model, backend="eager", fullgraph=True)(INPUT)
    assert "it ran unfused, under torch.compile" in sites(model)[""].reason and not sites(model)[""].fused_calls


def test_stats_print_as_a_table_without_rows_of_zeros(backend):
    assert str(gems_dropout.stats()) == "(no dropout call reached the backend)"
    for training in (True, False, False):
        torch.dropout(values(2**20).requires_grad_(), 0.1, training)
    torch.feature_dropout(INPUT, 0.1, False)
    found = gems_dropout.stats()
    assert [" ".join(line.split()) for line in repr(found).splitlines()] == [
        "op Triton stock MiB not saved why stock",
        "dropout 1 0 1.0",
        "3 calls had nothing to draw, as in eval or at p = 0",
    ]
    assert isinstance(found, dict) and found["alpha_dropout"] == gems_dropout.OpStats()


def test_a_forward_without_source_still_has_a_row_for_its_children():
    namespace = {"nn": nn}
    exec("class Typed(nn.Sequential):\n def forward(self, x): return self[1](self[0](x))", namespace)
    for child in (nn.Dropout(), nn.Dropout2d()):
        (site,) = sites(gems_dropout.fuse(namespace["Typed"](nn.Tanh(), child))).values()
        assert site.reason.startswith("its child 1: the source of Typed.forward is missing") and site.route == "backend"


@functools.cache
def _texts_in(file):
    """Its strings, without the docstrings."""
    nodes = [*ast.walk(ast.parse(file.read_text()))]
    docstrings = {each.value for each in nodes if isinstance(each, ast.Expr)}
    return [str(each.value) for each in nodes if isinstance(each, ast.Constant) and each not in docstrings]


@pytest.mark.parametrize("words", advice.BY_WORDS)
def test_the_words_that_pick_an_advice_are_still_in_some_reason(words):
    files = [each for each in Path(gems_dropout.__file__).parent.rglob("*.py") if each != Path(advice.__file__)]
    assert any(words in text for file in files for text in _texts_in(file))
