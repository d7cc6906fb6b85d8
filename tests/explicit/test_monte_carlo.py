import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers

import gems_dropout
from gems_dropout import functional, nn
from helpers import DEVICE, assert_same, served, values

pytestmark = pytest.mark.once

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 16, "vocab_size": 32}
BART = {"d_model": 16, "vocab_size": 32, "encoder_layerdrop": 0.5, "decoder_layerdrop": 0.5, "attention_dropout": 0.0}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
WAV2VEC2 = {"conv_dim": (8,), "conv_stride": (2,), "conv_kernel": (4,), "num_conv_pos_embedding_groups": 2}
WAV2VEC2 |= {"mask_time_prob": 0.5, "mask_time_length": 2, "layerdrop": 0.5, "hidden_dropout": 0.0, **SIZES}

CONFIGS = {
    "bart": lambda p: transformers.BartConfig(dropout=p, **BART),
    "llama": lambda p: transformers.LlamaConfig(attention_dropout=p, **SIZES),
    "bert": lambda p: transformers.BertConfig(attention_probs_dropout_prob=p, hidden_dropout_prob=0.0, **SIZES),
    "wav2vec2": lambda p: transformers.Wav2Vec2Config(attention_dropout=p, activation_dropout=0.0, **WAV2VEC2),
}


def build(name, p, attention):
    model = transformers.AutoModel.from_config(CONFIGS[name](p), attn_implementation=attention).to(DEVICE).eval()
    model.gradient_checkpointing_enable()  # In training, that switches the cache off.
    input = values(2, 40) if name == "wav2vec2" else torch.arange(4, 16, device=DEVICE).view(2, 6)
    return model, lambda: model(input)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", CONFIGS)
def test_real_models_spread_and_keep_their_cache(name, attention):
    model, run = build(name, 0.3, attention)
    expected = run()
    with warnings.catch_warnings(), nn.mc_dropout(model):
        warnings.simplefilter("error", RuntimeWarning)
        first, second = run(), run()
    assert not torch.equal(first[0], second[0]) and first.keys() == expected.keys()
    assert_same(run()[0], expected[0])


@pytest.mark.parametrize("name", CONFIGS)
def test_with_every_p_at_0_the_output_is_evals_and_a_warning_says_so(name):
    model, run = build(name, 0.0, "sdpa")
    expected = run()[0]
    with pytest.warns(RuntimeWarning, match="nothing was dropped"), nn.mc_dropout(model):
        assert_same([run()[0] for _ in range(4)], [expected] * 4)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, input):
        return self.function(input.clone(), self.training)


class StochasticDepth(Calls):
    p = 0.5


def by_flag(input, training):
    return input * torch.rand_like(input).round() if training else input


@pytest.mark.parametrize(
    "module",
    [
        Calls(lambda x, training: F.dropout(x, training=training)),
        Calls(lambda x, training: F.dropout1d(x, 0.5, training, True)),
        Calls(lambda x, training: F.alpha_dropout(x, 0.5, training)),
        Calls(lambda x, training: torch.dropout_(x, 0.5, training)),
        Calls(lambda x, training: torch.feature_dropout(x, p=0.5, train=training)),
        Calls(lambda x, training: functional.dropout(x, 0.5, training)),
        Calls(lambda x, training: functional.fused_dropout(x, 0.5, training, activation="relu")),
        Calls(lambda x, training: functional.dropout_add_norm(x, None, None, training=training)),
        StochasticDepth(by_flag),
        nn.DropPath(0.5),
        nn.DropoutAddNorm(8),
        torch.nn.GRU(8, 8, 2, dropout=0.5),
        torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1),
    ],
    ids=lambda module: type(module).__name__,
)
@pytest.mark.filterwarnings("error:mc_dropout")
def test_every_way_to_drop_is_switched_on(module):
    module.to(DEVICE).eval()
    with torch.no_grad(), nn.mc_dropout(module):
        first, second = (module(values(32, 4, 8))[:32] for _ in range(2))
    assert not all(map(torch.equal, first, second)) and not any(each.training for each in module.modules())


def test_other_uses_of_the_flag_and_other_models_stay_as_in_eval():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), Calls(by_flag), torch.nn.Dropout(0.0)).to(DEVICE).eval()
    teacher, input = torch.nn.Sequential(torch.nn.Dropout(), nn.Dropout()).eval(), values(6, 8)
    expected = model(input)
    with pytest.raises(KeyError), nn.mc_dropout(model):
        assert_same((model(input), teacher(input)), (expected, input))
        raise KeyError
    assert not any(module.training for module in model.modules()) and model[0].num_batches_tracked == 0
    assert F.dropout(input, training=False) is functional.dropout(input, training=False) is input


def test_the_backend_serves_the_forced_calls():
    model = Calls(lambda x, training: F.dropout(x, training=training)).eval()
    with gems_dropout.use_gems(min_elements=0), nn.mc_dropout(model):
        assert (model(values(64)) == 0).any() and served("dropout") == 1


def test_a_compiled_model(compiler):
    model = torch.nn.Sequential(Calls(lambda x, training: F.dropout(x, training=training)), nn.Dropout(0.1)).eval()
    compiled, input = compiler(lambda x: model(x), backend="aot_eager"), values(999)
    assert_same(compiled(input), input)
    with nn.mc_dropout(model):
        assert 0.45 < (compiled(input) == 0).float().mean() < 0.65
    assert_same(compiled(input), input)
