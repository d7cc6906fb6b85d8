"""The report can be read: each thing that drops has a row, and each reason says where, what and what to do."""

import collections
import inspect
import re

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gems_dropout
from fusing import seeded, sites
from helpers import DEVICE, values
from stochastic_depth import timms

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
    totals, header, fused, unfused, reason, idle = lines(model)
    assert totals == "32 of 33 dropout sites fused" and header == "module sites fused unfused eval pattern"
    assert (fused, unfused) == ("0.*.0 32 32 0 32 activation, dropout", "1 1 0 1 1 not fused")
    assert reason.endswith("a dropout that comes after an input of its block, and goes to the end of its block")
    assert idle == "32 sites dropped nothing, as at p = 0: 0.*.1" and len(sites(model)) == 65


def test_each_printed_name_works_in_exclude():
    def make():
        return nn.Sequential(nn.ModuleDict({"w[0]": mlp(), "w[1]": mlp(), "wa": mlp(0.0)}), nn.Dropout())

    printed = [re.split(r" \d ", line)[0] for line in lines(gems_dropout.fuse(make()))[2:4]]
    assert printed == ["(the model)", "0.w[[]*]"]
    for name, count in [*zip(printed, (3, 2), strict=True), ("Sequential.0.w[1]", 1)]:
        report = gems_dropout.fusion_report(gems_dropout.fuse(make(), exclude=[name]))
        assert sum("it is excluded" in (site.reason or "") for site in report) == count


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

    def forward(self, x):
        x = x + self.drop(x)
        x = self.path(self.channels(x)).sin()
        x = F.alpha_dropout(x, 0.1, self.training)
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=self.rate if self.training else 0.0)
        x = F.dropout(x * 1, inplace=True)
        return F.dropout(x, 1.0)


def test_all_that_drops_has_a_row_with_its_line():
    model = gems_dropout.fuse(seeded(nn.ModuleList, [Everything(), nn.Tanh(), nn.LSTM(8, 8, 2, dropout=0.1)]).double())
    assert (sites(model)["0"].route, sites(model)["0"].reason) == ("pending", "not run yet")
    model[0](INPUT.double())
    found = sites(model)
    assert found["0"].pattern == "dropout, residual" and found["2"].route == "stock" and "RNN" in found["2"].reason
    for call, obstacle in {
        "self.channels": "only plain dropout and stochastic depth are fused, and this is dropout1d",
        "F.alpha_dropout": "only plain dropout and stochastic depth are fused, and this is alpha_dropout",
        "F.scaled_dot_product_attention": "no attention kernel takes fp64",
        "inplace=True": "it works in place; ",
        "1.0": "its p is not between 0 and 1",
    }.items():
        assert f"{line_of(Everything.forward, call)}: {obstacle}" in found["0"].reason
    assert "its child path at drop.py" in found["0"].reason


def test_a_parent_that_cannot_be_captured_is_named_where_it_could_have_joined_a_dropout():
    class Checks(Joins):
        def forward(self, x):
            return x + self.mlp(x) if x.sum() < 99 else x

    model = gems_dropout.fuse(Checks())
    model(INPUT)
    assert "A module around it ran as it is written: Dynamo cannot capture it whole" in sites(model)["mlp"].reason
    assert line_of(Checks.forward, "x.sum()") in sites(model)["mlp"].reason


def test_the_code_that_runs_can_be_printed():
    model = gems_dropout.fuse(deep())
    assert gems_dropout.fused_code(model) == "# No module has run a graph yet."
    model(INPUT)
    first, last = gems_dropout.fused_code(model).split("\n\n")
    assert first.startswith("# 0.*\ndef forward(") and first.count("fused_linear_activation_dropout(") == 1
    assert last.startswith("# 1\n") and "stock_dropout(" in last


def fused_llama(rate, layers):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=8, attention_dropout=rate, **sizes)
    model = gems_dropout.fuse(seeded(transformers.LlamaModel, config))
    with torch.overrides.BaseTorchFunctionMode():  # No graph runs, and no kernel.
        model(torch.ones(1, 3, dtype=torch.long, device=DEVICE))
    return model


def test_sdpa_that_runs_as_it_is_written_is_led_to_its_switch():
    assert "enable(attention=True)" in sites(fused_llama(0.1, layers=1))["layers.0.self_attn"].advice


def test_attention_that_drops_nothing_is_idle_and_with_a_rate_is_left_to_stock():
    def routes(rate):
        return {name: site.route for name, site in sites(fused_llama(rate, layers=1)).items()}

    assert [routes(0.0), routes(0.1)] == [{"layers.0.self_attn": "idle"}, {"layers.0.self_attn": "stock"}]


class Joins(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Tanh(), nn.Dropout())

    def forward(self, x, other):
        return other + self.mlp(x)


def test_a_fallback_names_its_call_and_line():
    model = gems_dropout.fuse(Joins())
    model(INPUT, INPUT[0])
    assert f"{line_of(Joins.forward, 'mlp')}: its residual does not have" in sites(model)["mlp"].reason


def adapted(**settings):
    base = nn.Sequential(nn.Linear(8, 8)).to(DEVICE)
    return gems_dropout.fuse(peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"], **settings), base))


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
    assert "it ran unfused, under torch.compile" in sites(model)["mlp"].reason and not sites(model)["mlp"].fused_calls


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


def test_a_reason_names_the_ops_around_a_dropout_and_advises_only_what_a_user_can_do():
    model = gems_dropout.fuse(seeded(nn.Sequential, nn.ELU(), nn.Dropout(), nn.Tanh(), nn.Dropout(inplace=True)))
    model(INPUT)
    first, second = sites(model)[""].reason.split("; ")
    assert first.endswith("comes after elu, and goes to tanh") and second.endswith("Set that child's inplace to False")


def test_long_names_and_reasons_fit_120_columns_and_the_names_still_work_in_exclude():
    def make():
        model = Everything()
        for name in ("attention", "a_layer_of_the_decoder", "the_language_model", "a_wrapper_for_adapters"):
            model = nn.Sequential(collections.OrderedDict({name: model}))
        return seeded(lambda: model).double()

    model = gems_dropout.fuse(make())
    model(INPUT.double())
    printed = str(gems_dropout.fusion_report(model)).splitlines()
    assert max(map(len, printed)) <= 120 and printed[2].startswith("*.")
    (site,) = gems_dropout.fusion_report(gems_dropout.fuse(make(), exclude=printed[2].split()[:1]))
    assert site.advice == "Take it out of exclude"


def test_the_totals_of_a_model_whose_rates_are_all_0_say_so():
    model = gems_dropout.fuse(seeded(nn.TransformerEncoderLayer, 8, 2, 16, dropout=0.0))
    model(values(2, 3, 8))
    assert str(gems_dropout.fusion_report(model)).startswith("no dropout site dropped anything\n")
