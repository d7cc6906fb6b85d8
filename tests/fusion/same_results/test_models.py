"""Real small models: the patterns are found, and nothing else about the model changes."""

import copy
import functools
import gc
import io
import pickletools
import weakref
import zipfile

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import gems_dropout
from fusing import (
    assert_close_to,
    assert_faithful,
    assert_identical,
    patterns_run,
    seeded,
    sites,
    step,
    stock,
    vision_library,
)
from gems_dropout.fusion.entries import MARK
from helpers import DEVICE, ON_GPU, assert_same, graphed_callable, output_of, rng_state, saved_by, values

NORM, ACTIVATION, LINEAR = "dropout, residual, norm", "activation, dropout", "dropout, linear"
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def tokens():
    return (torch.arange(24, device=DEVICE).view(2, 12) * 7 % 50 + 2,)


def language_model(name, **settings):
    config = getattr(transformers, name).config_class(vocab_size=64, use_cache=False, **settings)
    return seeded(getattr(transformers, name), config)


def with_lora(model, **settings):
    settings = {"r": 4, "lora_dropout": 0.2, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings)).train()


def logits(model, input):
    return model(input_ids=input, **{"decoder_input_ids": input} if model.config.is_encoder_decoder else {})[0]


def transformer(**settings):
    return seeded(nn.Transformer, 32, 2, 1, 1, 64, **settings), (values(5, 4, 32), values(5, 4, 32, seed=1)), None


def vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, hidden_dropout_prob=0.1, **SIZES)
    return seeded(transformers.ViTModel, config), (values(2, 3, 8, 8),), None


def timm_vit():
    make = vision_library("timm").models.VisionTransformer
    model = seeded(make, img_size=8, patch_size=4, embed_dim=32, depth=1, num_heads=2, proj_drop_rate=0.1)
    return model, (values(2, 3, 8, 8),), None


def torchvision_vit():
    model = seeded(vision_library("torchvision").models.VisionTransformer, 8, 4, 1, 2, 32, 64, dropout=0.1)
    return model, (values(2, 3, 8, 8),), None


def sequential():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 8), nn.Dropout(), nn.Linear(8, 3))


T5 = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
BART = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 1), ("ffn_dim", 64))}
MODELS = {
    "bert": (lambda: (language_model("BertForMaskedLM", **SIZES), tokens(), logits), {NORM}),
    "roberta": (lambda: (language_model("RobertaModel", **SIZES), tokens(), logits), {NORM}),
    "bart": (lambda: (language_model("BartModel", d_model=32, **BART), tokens(), logits), {NORM}),
    "t5": (lambda: (language_model("T5ForConditionalGeneration", **T5), tokens(), logits), {ACTIVATION, NORM}),
    "vit": (vit, {NORM}),
    "lora": (lambda: (with_lora(language_model("LlamaForCausalLM", **SIZES)), tokens(), logits), {LINEAR}),
    "transformer": (functools.partial(transformer, batch_first=True), {NORM, ACTIVATION}),
    "norm first": (functools.partial(transformer, norm_first=True, activation="gelu"), {NORM, ACTIVATION}),
    "sequential": (lambda: (seeded(sequential), (values(9, 8),), None), {ACTIVATION, LINEAR}),
    "timm": (timm_vit, {ACTIVATION}),
    "torchvision": (torchvision_vit, {ACTIVATION, NORM}),
}
every_model = pytest.mark.parametrize("name", MODELS)
some_models = pytest.mark.parametrize("name", ["bert", "lora", "transformer", "sequential"])


def built(name):
    return MODELS[name][0]()


@every_model
@pytest.mark.no_cover
def test_the_patterns_are_found_and_draw_stocks_masks(name):
    model, inputs, call = built(name)
    fused = assert_faithful(model, *inputs, call=call)
    ran = [site for site in gems_dropout.fusion_report(fused) if site.fused_calls]
    assert {each for site in ran for each in site.pattern.split("; ")} >= MODELS[name][1]
    assert not any(site.unfused_calls for site in ran)


@every_model
@pytest.mark.no_cover
def test_under_autocast_a_model_keeps_its_masks_dtypes_and_strides(name):
    model, inputs, call = built(name)
    fused = gems_dropout.fuse(copy.deepcopy(model))
    ours, theirs = (step(each, *inputs, call=call, autocast=torch.bfloat16, backend=stock) for each in (fused, model))
    assert [(each.dtype, each.stride()) for each in ours.outputs] == [
        (each.dtype, each.stride()) for each in theirs.outputs
    ]
    assert ours.offset == theirs.offset and any(site.fused_calls for site in sites(fused).values())
    assert (ours.outputs[0] - theirs.outputs[0]).norm() < 0.03 * theirs.outputs[0].norm()


@some_models
@pytest.mark.no_cover
def test_names_parameters_and_classes_stay_and_unfuse_restores(name):
    def outside(model):
        parameters = [(key, id(each)) for key, each in model.named_parameters(remove_duplicate=False)]
        attributes = [{key: id(value) for key, value in vars(each).items() if key != MARK} for each in model.modules()]
        classes = [(type(each), type(each).forward) for each in model.modules()]
        return list(model.state_dict()), parameters, attributes, classes, repr(model)

    model, inputs, call = built(name)
    expected = step(model, *inputs, call=call)
    before, keys = outside(model), [[*vars(each)] for each in model.modules()]
    assert gems_dropout.fuse(gems_dropout.fuse(model)) is model and outside(model) == before
    step(model, *inputs, call=call)
    assert any(site.fused_calls for site in gems_dropout.fusion_report(model)) and outside(model) == before
    assert gems_dropout.unfuse(model) is model
    assert outside(model) == before and [[*vars(each)] for each in model.modules()] == keys
    assert_identical(step(model, *inputs, call=call), expected)
    assert not any(site.pattern for site in gems_dropout.fusion_report(model))


@some_models
@pytest.mark.parametrize("how", ["eval", "p = 0", "no kernels"])
def test_where_no_kernel_runs_the_bits_are_stocks(request, launches, name, how):
    model, inputs, call = built(name)
    if how == "no kernels":
        if ON_GPU:
            model, inputs = model.cpu(), [each.cpu() for each in inputs]
        else:
            request.getfixturevalue("no_kernels")
    for module in model.train(how != "eval").modules() if how != "no kernels" else ():
        for key in ("p", "dropout", "activation_dropout") if how == "p = 0" else ():
            if isinstance(getattr(module, key, None), float):
                setattr(module, key, 0.0)
    fused = gems_dropout.fuse(copy.deepcopy(model))
    assert_identical(*[step(each, *inputs, call=call) for each in (fused, model)])
    counted = [
        site.eval_calls if how == "eval" else site.unfused_calls and site.reason for site in sites(fused).values()
    ]
    assert not launches and any(counted)


@pytest.mark.parametrize("name", ["t5", "transformer", "sequential"])
def test_after_relu_only_the_output_is_saved(name):
    def saved_bytes(model):
        saved = saved_by(lambda: call(model, *inputs) if call else model(*inputs))
        return sum({each.untyped_storage().data_ptr(): each.nbytes for each in saved if is_hidden(each)}.values())

    def is_hidden(tensor):
        return tensor.dim() > 1 and tensor.shape[-1] == width and tensor.numel() == rows * width

    model, inputs, call = built(name)
    rows, width, layers = {"t5": (24, 64, 2), "transformer": (20, 64, 2), "sequential": (9, 32, 1)}[name]
    with gems_dropout.use_gems(min_elements=0):
        assert saved_bytes(model) == 2 * saved_bytes(gems_dropout.fuse(model)) == 2 * layers * rows * width * 4


def test_nested_tensors_give_stocks_bits():
    def run(model):
        torch.manual_seed(0)
        return model(torch.nested.nested_tensor([values(3, 8), values(5, 8)], layout=torch.jagged)).values()

    assert_same(run(gems_dropout.fuse(seeded(sequential))), run(seeded(sequential)))


def test_the_encoders_fast_path_is_kept():
    model = seeded(nn.TransformerEncoder, nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    padding = torch.arange(4, device=DEVICE) >= torch.tensor([[4], [2]], device=DEVICE)
    with torch.no_grad():
        outputs = [
            each(values(2, 4, 32), src_key_padding_mask=padding)
            for each in (gems_dropout.fuse(copy.deepcopy(model)), model)
        ]
    assert_same(*outputs)
    assert not outputs[0][1, 2:].any()


@some_models
def test_copies_and_casts_stay_fused_and_apart(name):
    model, inputs, call = built(name)
    gems_dropout.fuse(model)
    duplicate = copy.deepcopy(model).to(torch.float64)
    step(duplicate, *inputs, call=call, dtype=torch.float64)
    assert patterns_run(duplicate) and not any(site.fused_calls for site in gems_dropout.fusion_report(model))


def test_a_pickle_names_the_original_class_and_fuses_again_in_a_new_process(tmp_path):
    model, inputs, _ = built("transformer")
    torch.save((gems_dropout.fuse(model), inputs), tmp_path / "model.pt")
    with zipfile.ZipFile(tmp_path / "model.pt") as archive:
        pickletools.dis(archive.read("model/data.pkl"), listing := io.StringIO())
    ours = {line.split("'")[1] for line in listing.getvalue().splitlines() if "gems_dropout." in line}
    assert (
        ours == {"gems_dropout.fusion.marks restore_mark"}
        and "transformer TransformerEncoderLayer" in listing.getvalue()
    )
    program = f"""
import sys, torch
model, inputs = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
torch.manual_seed(1)
print(model(*inputs).square().sum().item())
import gems_dropout
print([site.fused_calls for site in gems_dropout.fusion_report(model) if site.pattern])
print(sorted({{"peft", "timm", "transformers"}} & set(sys.modules)))
"""
    torch.manual_seed(1)
    assert output_of("-c", program).splitlines() == [str(model(*inputs).square().sum().item()), "[1, 1, 1, 1, 1]", "[]"]


@pytest.mark.parametrize("name", ["bert", "lora"])
def test_save_pretrained_writes_the_same_files(tmp_path, name):
    model, _, _ = built(name)
    model.save_pretrained(tmp_path / "stock")
    gems_dropout.fuse(model).save_pretrained(tmp_path / "fused")
    stocks, ours = (
        {file.name: file.read_bytes() for file in (tmp_path / each).iterdir()} for each in ("stock", "fused")
    )
    assert ours == stocks


def test_an_optimizer_made_earlier_trains_along_stocks_curve():
    def losses(prepare):
        model, inputs, _ = built("bert")
        optimizer, found = torch.optim.SGD(model.parameters(), lr=0.05), []
        prepare(model)
        with stock():
            for _ in range(4):
                loss = model(*inputs, labels=inputs[0]).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                found.append(loss.item())
        return found

    fused = losses(gems_dropout.fuse)
    assert fused == pytest.approx(losses(lambda model: None), rel=1e-4) and fused[-1] < fused[0]


@some_models
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.no_cover
def test_checkpointing_equals_the_plain_run(name, reentrant):
    def gradients(wrap):
        model, inputs, call = built(name)
        gems_dropout.fuse(model)
        torch.manual_seed(2)

        def loss(scale):
            return (scale * (call(model, *inputs) if call else model(*inputs))).sin().sum()

        wrap(loss, torch.ones((), device=DEVICE, requires_grad=True)).backward()
        assert any(site.fused_calls for site in sites(model).values())
        return [each.grad for each in model.parameters() if each.grad is not None], rng_state()

    checkpointed = functools.partial(checkpoint, use_reentrant=reentrant)
    assert_same(gradients(checkpointed), gradients(lambda loss, scale: loss(scale)))


@some_models
@pytest.mark.no_cover
def test_compiling_needs_no_graph_break_and_gives_the_unfused_models_result(compiler, name):
    model, inputs, call = built(name)
    fused = gems_dropout.fuse(copy.deepcopy(model))
    compiled = [compiler(each, fullgraph=True, backend="aot_eager") for each in (fused, model)]
    assert_identical(*[step(each, *inputs, call=call) for each in compiled])


@pytest.mark.parametrize(
    "how", ["export", "fx", *[pytest.param(how, marks=pytest.mark.torchscript) for how in ("script", "trace")]]
)
def test_a_captured_model_has_stocks_ops(how):
    input = values(9, 8)
    capture = {
        "export": lambda model: torch.export.export(model, (input,)).module(),
        "fx": torch.fx.symbolic_trace,
        "script": lambda model: torch.jit.script(model),
        "trace": lambda model: torch.jit.trace(model, input, check_trace=False),
    }[how]
    captured = capture(gems_dropout.fuse(seeded(sequential))), seeded(sequential)
    assert_same(*[(torch.manual_seed(0), each(input))[1] for each in captured])


@pytest.mark.torchscript
def test_a_fused_layer_can_be_scripted():
    layer = functools.partial(seeded, nn.TransformerEncoderLayer, 8, 2, 16)
    scripted = [torch.jit.script(each) for each in (gems_dropout.fuse(layer()), layer())]
    assert scripted[0].code.count("ff_block") == scripted[1].code.count("ff_block") > 0
    assert_same(*[(torch.manual_seed(0), each(values(9, 8)))[1] for each in scripted])


def test_unusual_children_are_passed_over():
    script = getattr(torch.jit, "script", torch.fx.symbolic_trace)
    ways = script, torch.compile, torch.fx.symbolic_trace
    model = nn.ModuleList([*[way(sequential()) for way in ways], nn.Module(), nn.LSTM(4, 4, 2, dropout=0.1)])
    model += [nn.Sequential(nn.Dropout(), each) for each in (nn.LazyLinear(3), script(nn.Linear(3, 3)), None)]
    gems_dropout.fuse(model.to(DEVICE))
    for _ in range(2):
        assert model[5](values(4, 3)).shape == model[6](values(4, 3)).shape == model[2](values(4, 8)).shape
    assert sites(model)["2"].fused_calls == 2 and "RNN" in sites(model)["4"].reason


@some_models
@pytest.mark.no_cover
def test_a_fused_model_can_be_freed(name):
    model, inputs, call = built(name)
    step(gems_dropout.fuse(model), *inputs, call=call)
    modules = list(map(weakref.ref, model.modules()))
    del model
    gc.collect()
    assert not any(module() is not None for module in modules)


def hook(child):
    child.register_forward_hook(lambda module, arguments, output: output * 2)


def hook_backward(child):
    child.register_full_backward_hook(lambda module, grads, _: tuple(2 * each for each in grads))


def offload(child):
    import accelerate

    accelerate.cpu_offload(child.requires_grad_(False), execution_device=DEVICE)


CHANGES = {
    "p": (lambda site: setattr(site.dropout, "p", 0.6), True),
    "eps": (lambda site: setattr(site.LayerNorm, "eps", 0.5), True),
    "weight": (lambda site: setattr(site.LayerNorm, "weight", nn.Parameter(values(32))), True),
    "hooked Linear": (lambda site: hook(site.dense), False),
    "offloaded Linear": (lambda site: offload(site.dense), False),
    "parametrised Linear": (lambda site: nn.utils.parametrizations.weight_norm(site.dense), True),
    "dropout in eval": (lambda site: site.dropout.eval(), False),
    "dropout in place": (lambda site: setattr(site.dropout, "inplace", True), False),
    "hooked dropout": (lambda site: hook(site.dropout), False),
    "backward hook": (lambda site: hook_backward(site.dropout), False),
    "hooked norm": (lambda site: site.LayerNorm.register_forward_pre_hook(lambda _, given: given[0].sin()), False),
    "offloaded norm": (lambda site: offload(site.LayerNorm), False),
    "other child": (lambda site: setattr(site, "LayerNorm", nn.Tanh()), True),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.no_cover
def test_a_change_after_fuse_is_honoured(change):
    (model, inputs, call), (apply, stays_fused) = built("bert"), CHANGES[change]
    fused, path = gems_dropout.fuse(copy.deepcopy(model)), "bert.encoder.layer.0.output"
    step(fused, *inputs, call=call)
    for each in (fused, model):
        apply(each.get_submodule(path))
    assert_close_to(*[step(each, *inputs, call=call, backend=stock) for each in (fused, model)])
    site = sites(fused)[path]
    assert (site.fused_calls, site.unfused_calls, bool(site.reason)) == ((2, 0, False) if stays_fused else (1, 1, True))


def test_global_hooks_and_function_modes_see_every_call():
    class Seeing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    model, seen = gems_dropout.fuse(seeded(sequential)), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(values(9, 8))
    assert seen == [*model, model]
    with Seeing():
        model(values(9, 8))
    assert seen.count(nn.functional.dropout) == 2
    with DEVICE:
        model(torch.ones(9, 8))
    assert (sites(model)[""].fused_calls, sites(model)[""].unfused_calls) == (1, 2)


def test_lora_added_after_fuse_is_taken_in():
    model, inputs, call = built("bert")
    pair = gems_dropout.fuse(copy.deepcopy(model)), model
    fused, model = ((torch.manual_seed(0), with_lora(each))[1] for each in pair)
    expected = step(model, *inputs, call=call, backend=stock)
    assert_close_to(step(fused, *inputs, call=call, backend=stock), expected)
    assert patterns_run(fused) >= {NORM, LINEAR}


def test_a_sequential_may_be_sliced_and_extended():
    model = seeded(sequential)
    fused = gems_dropout.fuse(copy.deepcopy(model))
    for change in (lambda each: each[:3], lambda each: each.insert(1, nn.Tanh())):
        assert_close_to(*[step(change(each), values(9, 8), backend=stock) for each in (fused, model)])
    assert sites(fused)[""].fused_calls == 1


def test_a_changed_sequential_class_runs_as_it_is_now(monkeypatch):
    def forward(self, input):
        return functools.reduce(lambda value, module: 2 * module(value), self, input)

    monkeypatch.setattr(nn.Sequential, "forward", forward)
    assert "no pattern fits" in sites(assert_faithful(seeded(sequential), values(9, 8)))[""].reason


@pytest.mark.parametrize("exclude", [["bert.encoder.layer.0.attention"], "*.attention.output", ["*attention*.dropout"]])
def test_exclude(exclude):
    model, inputs, call = built("bert")
    call(gems_dropout.fuse(gems_dropout.fuse(model), exclude=exclude), *inputs)
    report = sites(model)
    assert [name for name, site in report.items() if site.pattern == NORM] == ["bert.encoder.layer.0.output"]
    assert "excluded" in report["bert.encoder.layer.0.attention.output"].reason


def test_bad_arguments_are_named_and_change_nothing():
    model = seeded(sequential)
    for function in (gems_dropout.fuse, gems_dropout.unfuse, gems_dropout.fusion_report):
        with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, but got list"):
            function([model])
    with pytest.raises(ValueError, match="'head', which matches no module's name"):
        gems_dropout.fuse(model, exclude=["0", "head"])
    with pytest.raises(TypeError, match="qualified names"):
        gems_dropout.fuse(model, exclude=[model[0]])
    assert "has not been called" in sites(model)[""].reason


def test_an_exact_name_in_exclude_wins_over_its_wildcards():
    model = nn.ModuleDict({"w[0]": sequential(), "w0": sequential(), "w1": sequential()})
    for name, excluded in (("w[0]", "w[0]"), ("w[1]", "w1")):
        report = sites(gems_dropout.fuse(model, exclude=[name]))
        assert [name for name, site in report.items() if "excluded" in site.reason] == [excluded]


def test_if_fuse_fails_the_model_is_as_it_was():
    class Stubborn(nn.Tanh):
        def named_children(self):
            if is_stubborn:
                raise RuntimeError("no")
            return super().named_children()

    model, is_stubborn = nn.Sequential(sequential(), Stubborn(), sequential()), True
    with pytest.raises(RuntimeError, match="no"):
        gems_dropout.fuse(model)
    is_stubborn = False
    assert all("has not been called" in site.reason for site in gems_dropout.fusion_report(model))


@pytest.mark.gpu
def test_data_parallels_replicas_run_fused():
    model = gems_dropout.fuse(seeded(sequential))
    nn.parallel.replicate(model, [0])[0](values(9, 8)).sum().backward()
    assert patterns_run(model) and model[0].bias.grad.any()


@pytest.mark.gpu
@pytest.mark.native
def test_graphed_callables_equal_stocks():
    def run(model):
        graphed = graphed_callable(model, values(64, 8))
        torch.manual_seed(0)
        outputs = [graphed(values(64, 8)).clone() for _ in range(2)]
        return outputs, torch.autograd.grad(outputs[1].sin().sum(), list(model.parameters()))

    fused = gems_dropout.fuse(seeded(sequential))
    torch.testing.assert_close(run(fused), run(seeded(sequential)), rtol=1e-4, atol=1e-4)
    assert patterns_run(fused)
