import concurrent.futures
import inspect
import io
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

import gems_dropout
from benchmark.workloads import enable_checkpointing
from gems_dropout import functional, nn
from helpers import DEVICE, assert_same, served, values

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
    enable_checkpointing(model)  # In training, that switches the cache off.
    input = values(2, 40) if name == "wav2vec2" else torch.arange(4, 16, device=DEVICE).view(2, 6)
    return model, lambda: model(input)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", CONFIGS)
def test_real_models_spread_and_keep_their_cache(name, attention):
    model, run = build(name, 0.3, attention)
    expected = run()
    with warnings.catch_warnings(), nn.mc_dropout(model):
        warnings.simplefilter("error", RuntimeWarning)
        model.eval()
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
        module.eval()  # as `Trainer.predict` does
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


attend = F.scaled_dot_product_attention


def attend_by_flag(x, rate, is_training):
    return attend(x, x, x, None, rate * is_training)


def attend_for(module, x):
    return attend(x, x, x, dropout_p=module.rate if module.training else 0.0)


class Block(torch.nn.Module):
    """Every way below also has LayerDrop and batch norm, on the same flag."""

    def __init__(self, way, rate=0.5):
        super().__init__()
        self.way, self.rate = way, rate
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("variance", torch.ones(4))

    def forward(self, x):
        if self.training and torch.rand(()) < 2:
            return x * torch.nan
        return getattr(self, self.way)(F.batch_norm(x, self.mean, self.variance, training=self.training))

    def inline(self, x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=self.rate if self.training else 0.0)

    def by_a_variable(self, x):
        rate = 0.0
        if self.training:
            rate = self.rate
        assert rate < 1
        return attend(x, x, x, dropout_p=rate)

    def by_branches(self, x):
        if not self.training:
            return attend(x, x, x)
        return attend(x, x, x, dropout_p=self.rate)

    def by_options(self, x):
        options = {"dropout_p": float(self.training) * self.rate}
        return attend(x, x, x, **options)

    @property
    def rate_now(self):
        return self.rate if self.training else 0.0

    def by_a_property(self, x):
        return attend(x, x, x, dropout_p=self.rate_now)

    def by_a_helper(self, x):
        return attend_by_flag(x, self.rate, self.training)

    def by_a_function_of_the_module(self, x):
        return attend_for(self, x)

    def by_a_gate(self, x):
        if self.training:
            x = F.dropout(x, self.rate)
        return x

    def for_two_purposes(self, x):
        is_training = self.training
        return attend(x, x, x, dropout_p=self.rate * is_training) + (torch.rand(()) if is_training else 0)


def has_spread(model):
    first, second = (model(values(6, 4, 8)) for _ in range(2))
    assert not first.isnan().any()
    return not torch.equal(first, second)


@pytest.mark.filterwarnings("error:mc_dropout")
@pytest.mark.parametrize("way", [name for name in vars(Block) if name.startswith(("inline", "by_"))])
def test_a_block_of_any_name_is_found_by_its_code_and_its_other_uses_stay_off(way):
    model = Block(way).to(DEVICE).eval()
    with nn.mc_dropout(model):
        assert has_spread(model) and not model.mean.any()
    assert not has_spread(model)


@pytest.mark.filterwarnings("error:mc_dropout")
def test_a_block_without_source_is_found_too():
    names = dict(globals())
    exec(inspect.getsource(Block), names)
    model = names["Block"]("inline").to(DEVICE).eval()
    with nn.mc_dropout(model):
        assert has_spread(model) and not model.mean.any()


def test_one_read_for_two_purposes_stays_off_and_is_named():
    model = Block("for_two_purposes").to(DEVICE).eval()
    with pytest.warns(RuntimeWarning) as caught, nn.mc_dropout(model):
        assert not has_spread(model)
    assert "decides more than dropout" in str(caught[0].message) and caught[0].filename == __file__


class Attending(torch.nn.Module):
    def forward(self, x):
        return attend(x, x, x, dropout_p=0.5 if self.training else 0.0)


def flags(model):
    return {each.training for each in model.modules()}


def test_the_flags_are_what_the_program_last_set():
    model = torch.nn.Sequential(Attending(), torch.nn.Dropout(), nn.DropoutAddNorm(8)).to(DEVICE).eval()
    with nn.mc_dropout(model):
        assert flags(model) == {False} and has_spread(model)
        model.train()
    assert flags(model) == {True}
    with nn.mc_dropout(model):
        assert has_spread(model.eval())
    assert flags(model) == {False} and "training" not in vars(torch.nn.Module)


def test_overlapping_blocks_of_two_threads_and_a_thread_outside_them():
    def first():
        with nn.mc_dropout(model):
            for _ in range(2):
                barrier.wait()
            found = has_spread(model)
        barrier.wait()
        return found

    def second():
        with nn.mc_dropout(model):
            for _ in range(3):
                barrier.wait()
            return has_spread(model)

    model = torch.nn.Sequential(Attending(), torch.nn.Dropout(), nn.Dropout()).eval()
    barrier = threading.Barrier(3, timeout=60)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = pool.submit(first), pool.submit(second)
        barrier.wait()
        outside = has_spread(model), flags(model)
        for _ in range(2):
            barrier.wait()
        assert [job.result() for job in jobs] == [True, True] and outside == (False, {False})
    assert flags(model) == {False} and not has_spread(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_blocks_dropout(reentrant):
    model, input = torch.nn.Dropout().eval(), torch.ones(64, device=DEVICE, requires_grad=True)
    with nn.mc_dropout(model):
        output = checkpoint(model, input, use_reentrant=reentrant)
        output.sum().backward()
    assert_same(input.grad, output)
    assert (output == 0).any()


def test_data_parallels_replicas_drop_in_their_own_threads():
    class Replicating(torch.nn.DataParallel):
        def forward(self, input):
            with concurrent.futures.ThreadPoolExecutor() as pool:
                return pool.submit(self.module._replicate_for_data_parallel(), input).result()

    model = Replicating(torch.nn.Dropout()).eval()
    with nn.mc_dropout(model):
        assert has_spread(model)


@pytest.mark.parametrize("is_whole", [True, False], ids=["one purpose, in one graph", "several purposes"])
def test_compiled_attention_drops_on_the_blocks_thread_alone(compiler, is_whole):
    model = (Attending() if is_whole else Block("inline")).to(DEVICE).eval()
    compiled = compiler(lambda x: model(x), backend="aot_eager", fullgraph=is_whole)
    assert not has_spread(compiled)
    with nn.mc_dropout(model), concurrent.futures.ThreadPoolExecutor() as pool:
        assert not pool.submit(has_spread, compiled).result() and has_spread(compiled)
    assert not has_spread(compiled)


@pytest.mark.filterwarnings("error:mc_dropout")
@pytest.mark.parametrize("way", ["wrapped", "in place", "as a child", "whole graph"])
def test_a_model_that_is_itself_compiled(compiler, way):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), Attending(), torch.nn.Dropout(), nn.Dropout()).to(DEVICE).eval()
    if way == "in place":
        model.compile(backend="aot_eager")
    else:
        model = compiler(model, backend="aot_eager", fullgraph=way == "whole graph")
    model = torch.nn.Sequential(model) if way == "as a child" else model
    for _ in range(2):
        assert not has_spread(model)
        with nn.mc_dropout(model):
            assert has_spread(model)


def test_an_interrupted_call_of_another_model_leaves_nothing_behind():
    def interrupt(input, training):
        raise KeyboardInterrupt

    with nn.mc_dropout(torch.nn.Dropout().eval()):
        with pytest.raises(KeyboardInterrupt):
            Calls(interrupt)(values(8))
        assert (F.dropout(values(64), training=False) == 0).any()


class Scriptable(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = torch.nn.BatchNorm1d(4), 0

    def forward(self, x, rate: float = 0.5):
        self.calls += 1
        if self.training and bool(torch.rand(()) < 2):
            return x * torch.nan
        return F.scaled_dot_product_attention(x, x, self.norm(x), dropout_p=rate if self.training else 0.0)


class ScriptableDropPath(torch.nn.Module):
    def forward(self, x):
        return x * torch.rand_like(x).round() if self.training else x


SCRIPTED = {
    "dropout": lambda: torch.jit.script(torch.nn.Dropout()),
    "traced in eval": lambda: torch.jit.trace(torch.nn.Dropout().eval(), values(6, 4, 8)),
    "attention": lambda: torch.jit.script(Scriptable()),
    "named for it": lambda: torch.jit.script(ScriptableDropPath()),
    "encoder": lambda: torch.jit.script(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
}


@pytest.mark.torchscript
@pytest.mark.filterwarnings("error:mc_dropout")
@pytest.mark.parametrize("kind", SCRIPTED)
def test_a_scripted_child_drops_on_the_blocks_thread_alone(kind):
    model, other = (torch.nn.Sequential(SCRIPTED[kind]()).to(DEVICE).eval() for _ in range(2))
    with torch.no_grad(), nn.mc_dropout(model), concurrent.futures.ThreadPoolExecutor() as pool:
        assert has_spread(model) and not has_spread(other) and not pool.submit(has_spread, model).result()
    assert not has_spread(model) and flags(model) == {False}


@pytest.mark.torchscript
def test_a_scripted_module_keeps_its_arguments_its_state_and_its_statistics():
    model, input = torch.jit.script(Scriptable()).to(DEVICE).eval(), values(6, 4, 8)
    expected = model(input)
    with nn.mc_dropout(model):
        assert_same(model(rate=0.0, x=input), expected)
        with pytest.raises(RuntimeError, match="missing value for argument 'x'"):
            model(rate=0.0)
    assert model.calls == 2 and model.norm.num_batches_tracked == 0


@pytest.mark.torchscript
def test_torchscript_can_be_made_and_loaded_on_any_thread_while_a_block_is_open():
    def scripted_and_loaded():
        torch.jit.save(torch.jit.script(torch.nn.Dropout().eval()), file := io.BytesIO())
        return torch.jit.load(io.BytesIO(file.getvalue())).training

    with nn.mc_dropout(torch.nn.Dropout().eval()) as model, concurrent.futures.ThreadPoolExecutor() as pool:
        assert has_spread(model) and [scripted_and_loaded(), pool.submit(scripted_and_loaded).result()] == [False] * 2
