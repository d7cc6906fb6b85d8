"""Under the user's own `torch.compile`, attention and LoRA run in our kernels, and all masks are eager's."""

import contextlib
import copy
import functools
from unittest import mock

import peft
import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
import transformers
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import gems_dropout
import sdpa
from adapters import INPUTS, LAYER, PRECISIONS, lora
from families import call, family
from fusing import (
    Calls,
    assert_close_to,
    exact_step,
    patterns_run,
    seeded,
    sites,
    step,
    stock,
    without_cudnn,
)
from gems_dropout.compiled import fused_ops, options
from gems_dropout.fusion.compiling import hook
from gems_dropout.rng.sdpa_streams import EfficientPattern
from gems_dropout.runtime.declining import NOT_PLAIN
from gems_dropout.runtime.private import inductor_private
from gems_dropout.runtime.replayers.native import loading
from gems_dropout.runtime.targets import target
from helpers import DEVICE, ON_GPU, leaf, rng_state, values

pytestmark = [pytest.mark.native, pytest.mark.usefixtures("compiler")]

ATTENTION_KERNEL, LORA_KERNEL = "dropout_attention_kernel", "dropout_linear_kernel"
FACTORS = [values(2, 2, 20, 16, seed=seed) for seed in range(3)]
whole = functools.partial(torch.compile, fullgraph=True)


@contextlib.contextmanager
def switched():
    with without_cudnn(), gems_dropout.use_gems(compiled=True):
        yield


def compiled_copy(model, *inputs, compile=whole, call=None, backend=without_cudnn, fuse=gems_dropout.fuse, **options):
    """After one step in which it has agreed with the eager model. No switch is on."""
    own = fuse(copy.deepcopy(model))
    compiled, call = compile(own), call or (lambda model, *inputs: model(*inputs))
    compiled = own if compiled is None else compiled
    ours = step(own, *inputs, call=lambda own, *inputs: call(compiled, *inputs), backend=backend, **options)
    assert_close_to(ours, step(model, *inputs, call=call, backend=stock, **options))
    return own


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.2)


def by_blocks(model):
    for layer in model.encoder.layer:
        layer.compile(fullgraph=True)


def attention_calls(model):
    return [site.fused_calls for site in sites(model).values() if "attention" in (site.pattern or "")]


WAYS = {"whole": whole, "in place": lambda model: model.compile(fullgraph=True), "by blocks": by_blocks}


@pytest.mark.parametrize(
    ("way", "is_fused"), [("whole", True), ("in place", True), ("by blocks", True), ("by blocks", False)]
)
def test_each_way_to_compile_runs_the_kernels_and_counts_for_each_layer(launches, way, is_fused):
    counters.clear()
    settings = {} if is_fused else {"fuse": lambda model: model, "backend": switched}
    layers = 2 if way == "by blocks" else 1
    model = family("bert", "sdpa", num_hidden_layers=layers)
    model.pooler = None  # Compiled code would give it zeros for a gradient.
    if not is_fused or way == "by blocks":
        model.embeddings.dropout.p = 0  # It is not compiled, and only the switch would give it a GPU's masks here.
    own = compiled_copy(model, compile=WAYS[way], call=call, **settings)
    assert attention_calls(own) == [1] * layers and patterns_run(own) == {"attention", "inductor"}
    assert list(launches).count(ATTENTION_KERNEL) >= layers * (1 if ON_GPU else 2)  # Here the reference runs it too.
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


@pytest.mark.parametrize("name", ["gpt2", "mpnet"])
def test_attention_that_is_written_out(launches, name):
    model = family(name)
    model.pooler = None
    own = compiled_copy(model, call=call)
    assert attention_calls(own) == [1] and ATTENTION_KERNEL in launches


def llama_with_lora():
    def make():
        settings = {"r": 4, "lora_dropout": 0.1, "target_modules": ["q_proj", "down_proj"]}
        return peft.get_peft_model(family("llama", "sdpa"), peft.LoraConfig(**settings))

    return seeded(make)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapted = lora()

    def forward(self, x):
        hidden = self.adapted(x)
        return attend(hidden, hidden, hidden).sin()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_recomputes_the_fused_calls_on_their_own_masks(launches, is_reentrant):
    model, input = Adapted(), values(2, 2, 10, INPUTS) / 2
    own = gems_dropout.fuse(copy.deepcopy(model))
    compiled = whole(lambda model, x: checkpoint(model, x, use_reentrant=is_reentrant))
    step(own, input, call=compiled, backend=without_cudnn)  # The self-check may run the kernel too.
    launches.clear()
    ours = step(own, input, call=compiled, backend=without_cudnn)
    assert [list(launches).count(each) for each in (ATTENTION_KERNEL, "dropout_draw_kernel")] == [2, 2]
    assert_close_to(ours, step(model, input, backend=stock))
    assert patterns_run(own) == {"attention", "dropout, linear"}


@pytest.mark.parametrize("budget", [0.0, 0.3])
def test_every_memory_budget_uses_the_forwards_masks(budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert patterns_run(compiled_copy(Calls(lambda q, k, v: attend(attend(q, k, v).sin(), k, v)), *FACTORS))


def test_changing_lengths_compile_once():
    model = llama_with_lora()
    own = gems_dropout.fuse(copy.deepcopy(model))
    compiled = whole(own, dynamic=True)
    for at, length in enumerate([11, 7, 20]):
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            ours = step(own, call=lambda _, length=length: call(compiled, length=length), backend=without_cudnn)
        assert_close_to(ours, step(model, call=functools.partial(call, length=length), backend=stock))
    assert patterns_run(own) == {"attention", "dropout, linear"} and attention_calls(own) == [3]


@pytest.mark.parametrize("backend", ["flash", "efficient"])
def test_sdpa_has_the_mask_of_the_backend_that_stock_picks(backend):
    factors, model = [each.half() for each in FACTORS], gems_dropout.fuse(Calls(attend))
    keep, advance = sdpa.stocks_keep(backend, (2, 2, 20, 20), 0.2, seed=3)
    ours = step(torch.compile(model), *factors, backend=lambda: sdpa.picking(backend, is_traced=True))
    defined = step(Calls(functools.partial(sdpa.defined, keep=keep, p=0.2)), *factors, dtype=torch.float64)
    torch.testing.assert_close(ours[:2], defined[:2], rtol=0.01, atol=0.01, check_dtype=False)
    assert ours.offset == advance and gems_dropout.stats()[sdpa.NAME].triton_calls == 1


def test_masks_grouped_heads_and_a_trained_bias():
    def both(q, k, v, bias):
        seen = (bias[0, :1] > -1).expand(2, 4, 20, 20)
        first = F.scaled_dot_product_attention(q, k, v, seen, 0.2, enable_gqa=True)
        second = F.scaled_dot_product_attention(q, first, first, bias, 0.3, scale=0.5)
        return F.scaled_dot_product_attention(second, q, q, None, 0.1, is_causal=True)

    assert patterns_run(compiled_copy(Calls(both), values(2, 4, 20, 16), *FACTORS[1:], values(4, 20, 20))) == {
        "attention"
    }


def test_pytorchs_own_attention_layer_is_opened(launches):
    layer = seeded(nn.TransformerEncoderLayer, 32, 2, 32, batch_first=True)
    padding = torch.arange(8, device=DEVICE) > torch.tensor([[7], [4]], device=DEVICE)
    own = compiled_copy(
        layer,
        values(2, 8, 32),
        compile=functools.partial(whole, dynamic=True),
        call=lambda model, x: model(x, src_key_padding_mask=padding),
    )
    assert sites(own)["self_attn"].pattern == "attention" and patterns_run(own)


def test_the_layer_may_attend_to_other_tensors_and_return_its_weights():
    def call(model, query, key, value):
        return model(query, key, value, need_weights=False)[0], *model(query, query, query)

    layer = seeded(nn.MultiheadAttention, 16, 2, dropout=0.2)
    own = compiled_copy(layer, *[values(5, 2, 16, seed=seed) for seed in range(3)], call=call)
    assert sites(own)[""].fused_calls == 2 and gems_dropout.stats().triton_calls >= 2


@pytest.mark.parametrize("precision", ["fp32 over bf16", "fp32 under autocast"])
def test_lora_errs_at_most_twice_as_much_as_stock(launches, precision):
    dtypes, model = PRECISIONS[precision], lora(None, precision)
    own, input = gems_dropout.fuse(copy.deepcopy(model)), values(3, 50, INPUTS, dtype=dtypes.base)
    compiled = whole(own)
    ours = step(own, input, call=lambda _, x: compiled(x), autocast=dtypes.autocast)
    assert launches and patterns_run(own) == {"dropout, linear"}
    theirs = step(model, input, autocast=dtypes.autocast, backend=stock)
    assert_close_to(ours, theirs, exact_step(model, input, autocast=dtypes.autocast))


def test_loras_mask_follows_its_inputs_layout_and_alignment():
    def several(model, x):
        return [model(each) for each in (x.transpose(0, 1), x.flatten()[1:][: 4 * INPUTS].view(4, -1), x[:, :2])]

    def compile(model):
        return whole(functools.partial(several, model))

    model, input = lora(), values(3, 4, INPUTS)
    own = gems_dropout.fuse(copy.deepcopy(model))
    ours = step(own, input, call=lambda own, x: compile(own)(x))
    assert_close_to(ours, step(model, input, call=several, backend=stock))
    assert patterns_run(own) == {"dropout, linear"}


def test_autocast_within_the_graph_counts_in_a_checkpoint(launches):
    def forward(model, x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return checkpoint(model, x, use_reentrant=False)

    model, input = lora(), values(5, INPUTS)
    own = gems_dropout.fuse(copy.deepcopy(model))
    ours, theirs = step(own, input, call=whole(forward)), step(model, input, call=forward, backend=stock)
    assert ours.offset == theirs.offset and ours.outputs[0].dtype == torch.bfloat16 and LORA_KERNEL in launches
    torch.testing.assert_close(ours[:2], theirs[:2], rtol=0.05, atol=0.1)


def test_even_at_zero_holds_in_training_alone(launches):
    fuse = functools.partial(gems_dropout.fuse, even_at_zero=True)
    own = compiled_copy(lora(lora_dropout=0), values(5, INPUTS), fuse=fuse)
    assert launches and sites(own)[LAYER].fused_calls == 1
    launches.clear()
    whole(own.eval())(values(5, INPUTS))
    whole(gems_dropout.fuse(own.train()))(values(5, INPUTS))
    assert not launches


@pytest.mark.parametrize("backend", [without_cudnn, switched])
def test_an_excluded_module_keeps_stocks_attention_on_the_same_masks(backend):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Calls(attend), Calls(attend)

        def forward(self, q, k, v):
            return self.second(self.first(q, k, v), k, v)

    own = compiled_copy(Both(), *FACTORS, fuse=functools.partial(gems_dropout.fuse, exclude=["first"]), backend=backend)
    assert [sites(own)[name].fused_calls for name in ("first", "second")] == [0, 1]


def test_after_a_graph_break_the_rest_is_still_a_fused_models():
    def broken(q, k, v):
        first = F.dropout(q, 0.3)
        torch._dynamo.graph_break()
        return F.dropout(attend(first, k, v), 0.4)

    compiled_copy(Calls(broken), *FACTORS, compile=torch.compile)
    assert sum(each.triton_calls for each in gems_dropout.stats().values()) >= 3


class Centring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean()

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean()


def test_nodes_that_cannot_be_seen_into_stop_only_the_matches_that_reach_across_them():
    def function(q, k, v):
        weights = F.dropout((q @ k.mT).softmax(-1), 0.2)
        first = weights @ Centring.apply(v)
        rows = q[q.sum(-1) > 0]
        return attend(first, k, v) + rows.sum() / 100

    own = compiled_copy(Calls(function), *FACTORS)
    assert sites(own)[""].pattern == "inductor; attention"


def test_a_graph_that_picks_sdpas_backend_is_inductors_and_the_report_says_why():
    def function(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            return attend(q, k, v)

    assert "whose effects are not known" in sites(compiled_copy(Calls(function), *FACTORS))[""].reason


@pytest.fixture
def graphs(monkeypatch):
    """The code of each graph that Inductor would get. None of them runs."""

    def compile_fx(module, inputs, **options):
        found.append(module.code)
        return lambda *inputs: [torch.zeros(1)]

    found = []
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    return found


def written_out(q, k, v):
    return F.dropout((q @ k.mT / 4).masked_fill(q[0, 0, :, :1] > 1, -1e4).softmax(-1), 0.2) @ v


def scaled_after_its_bias(q, k, v):
    return F.dropout(((q @ k.mT + q[..., :1]) * 2).softmax(-1)) @ v


@pytest.mark.parametrize(
    ("make", "inputs", "reason"),
    [
        (lambda: Calls(written_out), [values(1, 1, 4, 320)] * 3, "no attention kernel"),
        (lora, [values(0, INPUTS)], "unsupported"),
        (lambda: Calls(scaled_after_its_bias), FACTORS, None),
    ],
)
def test_what_no_kernel_takes_is_inductors(graphs, make, inputs, reason):
    model = make()
    whole(gems_dropout.fuse(model))(*inputs)
    (site,) = gems_dropout.fusion_report(model)
    assert site.pattern == "inductor" and "fused_call" not in graphs[0]
    assert reason in site.reason if reason else site.reason is None


def test_on_a_gpu_the_kernels_need_the_native_replayer(graphs, monkeypatch):
    monkeypatch.setattr(loading, "is_native", lambda: False), monkeypatch.setattr(target, "has_stock", True)
    whole(model := gems_dropout.fuse(Calls(attend)))(*FACTORS)
    assert "native replayer" in sites(model)[""].reason and "fused_call" not in graphs[0]


def test_a_length_past_the_end_of_the_backends_stream_is_compiled_anew(graphs, monkeypatch):
    monkeypatch.setattr(EfficientPattern, "MAX_WEIGHTS", 2000)
    compiled = whole(gems_dropout.fuse(Calls(lambda x: attend(x, x, x))))
    with sdpa.picking("efficient", is_traced=True):
        for length in (10, 12, 20, 30):
            compiled(values(2, 2, length, 16))
    assert ["fused_call" in each for each in graphs] == [True, True, False]


@pytest.mark.parametrize("kind", ["lora", "written out", "efficient"])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_if_a_kernel_cannot_run_its_formula_has_the_same_mask(monkeypatch, kind, direction):
    model, inputs = (lora(), [values(5, INPUTS)]) if kind == "lora" else (Calls(written_out), FACTORS)
    compiled = whole(gems_dropout.fuse(Calls(attend) if kind == "efficient" else model))
    picking = functools.partial(sdpa.picking, "efficient", is_traced=True)
    by_kernels = step(compiled, *inputs, backend=picking)
    for op in fused_ops._OPS.values():
        monkeypatch.setattr(getattr(op, direction), "_planned", lambda *_: NOT_PLAIN)
    assert_close_to(step(compiled, *inputs, backend=picking), by_kernels)
    assert patterns_run(compiled._orig_mod)


def test_a_second_process_would_find_the_graph_in_the_cache():
    for hits in (None, 1):
        torch.compiler.reset(), counters.clear()
        own = compiled_copy(lora(), values(5, INPUTS))
        assert patterns_run(own) and hits in (None, counters["aot_autograd"]["autograd_cache_hit"])


def test_a_model_that_is_not_fused_or_does_not_train_is_left_to_inductor(launches):
    fused = gems_dropout.fuse(Calls(lambda q, k, v: attend(q, k, v) * 2)).eval()
    whole(Calls(attend))(*FACTORS), whole(fused)(*FACTORS)
    assert not launches


def test_trainer_compiles_a_fused_model(tmp_path, launches, request):
    # On a GPU, Trainer turns TF32 on for the process, and Dynamo copies that to the setting for matmuls.
    for backend in (torch.backends, torch.backends.cuda.matmul):
        request.addfinalizer(functools.partial(setattr, backend, "fp32_precision", backend.fp32_precision))
    config = family("bert", "sdpa").config
    model = gems_dropout.fuse(seeded(transformers.BertForSequenceClassification, config))
    settings = {"max_steps": 2, "per_device_train_batch_size": 2, "report_to": [], "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path, torch_compile=True, disable_tqdm=True, **settings)
    data = [{"input_ids": [3, 4, 5, 6, at], "labels": at % 2} for at in range(4)]
    with without_cudnn():
        transformers.Trainer(model, arguments, train_dataset=data).train()
    assert attention_calls(model) == [2] and list(launches).count(ATTENTION_KERNEL) >= 2


@pytest.mark.gpu
def test_reduce_overhead_draws_afresh_on_each_replay():
    def steps(model):
        torch.manual_seed(1)
        factors, results = [leaf(2, 2, 20, 16, seed=seed) for seed in range(3)], []
        for _ in range(5):
            with without_cudnn():
                output = model(*factors)
            results.append([each.clone() for each in (output, *torch.autograd.grad(output.sin().sum(), factors))])
        return results, rng_state()

    counters.clear()
    model = gems_dropout.fuse(Calls(attend))
    torch.testing.assert_close(steps(whole(model, mode="reduce-overhead")), steps(attend), rtol=1e-3, atol=1e-3)
    assert not counters["inductor"]["cudagraph_skips"] and attention_calls(model) == [5]


def test_ddp_may_split_the_graph(tmp_path):
    def block():
        return nn.Sequential(nn.Linear(16, 2**14), nn.Linear(2**14, 16), Calls(lambda x: attend(x, x, x)))

    def compile(model):
        return torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))

    with mock.patch.object(options, "options_for", wraps=options.options_for) as spy:
        torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
        try:
            own = compiled_copy(seeded(lambda: Calls(nn.Sequential(block(), block()))), FACTORS[0], compile=compile)
        finally:
            torch.distributed.destroy_process_group()
    assert attention_calls(own) == [1, 1] and spy.call_count > 1


def test_counting_starts_anew_after_unfuse():
    compiled = whole(model := gems_dropout.fuse(lora()))
    for _ in range(2):
        compiled(values(5, INPUTS))
        assert sites(model)[LAYER].fused_calls == 1
        gems_dropout.fuse(gems_dropout.unfuse(model))


def test_a_pytorch_that_lacks_the_hook_gets_a_warning(monkeypatch):
    monkeypatch.delattr(torch, "_TorchCompileInductorWrapper")
    for owner, name in (hook, "install"), (options, "is_available"), (inductor_private, "_get"):
        monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)
    with pytest.warns(RuntimeWarning, match="masks of its own.*_TorchCompileInductorWrapper"):
        gems_dropout.enable(compiled=True)
    assert "dropout" in gems_dropout.all_registered_keys()
