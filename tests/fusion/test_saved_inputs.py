"""A program may write a tensor that a kernel has saved and stock has not."""

import contextlib
import functools
import weakref

import numpy as np
import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gems_dropout
from fusing import assert_close_to, patterns_run, seeded, step, stock
from gems_dropout.fusion import saved_inputs
from gems_dropout.runtime.private.torch_private import dispatch_mode
from helpers import DEVICE, assert_same, leaf, saved_by, values


@pytest.fixture(params=["large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(saved_inputs, "MAX_BYTES_ALWAYS_COPIED", 0)


def lora():
    config = peft.LoraConfig(r=2, lora_dropout=0.5, target_modules=["0"])
    return peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(8, 8)))


LAYERS = {
    "head": lambda: nn.Sequential(nn.Dropout(), nn.Linear(8, 8)),
    "relu": lambda: nn.Sequential(nn.ReLU(), nn.Dropout()),
    "lora": lora,
}
WRITES = {
    "sum": lambda hidden, result: hidden.add_(result),
    "relu": lambda hidden, result: hidden.relu_() + result,
    "view": lambda hidden, result: hidden[1].zero_() + result,
    "data": lambda hidden, result: hidden.data[2, 3].fill_(9) + result,
}
HOOKS = functools.partial(torch.autograd.graph.saved_tensors_hooks, torch.Tensor.detach, lambda tensor: tensor)


def under_hooks(function, x):
    with HOOKS():
        return function(x)


WAYS = {
    "plain": lambda function, x: function(x),
    "hooks": under_hooks,
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
}


def pair(layer):
    return gems_dropout.fuse(seeded(LAYERS[layer])), seeded(LAYERS[layer])


def writing(write, way="plain"):
    def call(model, x):
        return WAYS[way](lambda x: write(hidden := x * 1, model(hidden)).sin(), x)

    return call


def assert_alike(models, call):
    assert_close_to(*[step(each, values(6, 8), call=call, backend=stock) for each in models])


@pytest.mark.parametrize("size", ["small", "large"], indirect=True)
@pytest.mark.parametrize(("layer", "write"), [*[("head", each) for each in WRITES], ("relu", "sum"), ("lora", "sum")])
@pytest.mark.parametrize("way", WAYS)
def test_a_write_in_every_step_gives_the_twins_gradients(size, layer, write, way):
    models = pair(layer)
    for _ in range(2):
        assert_alike(models, writing(WRITES[write], way))
    assert patterns_run(models[0])


@pytest.mark.parametrize(("layer", "has_history"), [("head", False), ("head", True), ("lora", False)])
@pytest.mark.parametrize("shared_by", [pytest.param("numpy", marks=pytest.mark.interpreter), "dlpack"])
def test_a_buffer_may_be_refilled_at_any_step(size, layer, has_history, shared_by):
    def refilling(model, x):
        outside = np.ones((6, 8), "f") if shared_by == "numpy" else torch.ones(6, 8, device=DEVICE)
        buffer = torch.from_numpy(outside) if shared_by == "numpy" else torch.from_dlpack(outside)
        first = model(buffer.add_(x) if has_history else buffer)
        outside[:] = 5
        return first + model(buffer)

    models = pair(layer)
    for call in (None, writing(lambda hidden, result: result), refilling):
        assert_alike(models, call)
    assert patterns_run(models[0])


def test_a_small_input_may_be_written_at_any_step():
    models = pair("head")
    for write in (lambda hidden, result: result, WRITES["data"], WRITES["sum"]):
        assert_alike(models, writing(write))


@pytest.mark.parametrize("way", WAYS)
def test_a_first_write_in_a_later_step_names_the_module_and_is_survived_from_then_on(size, way):
    models = [nn.Sequential(each) for each in pair("head")]
    gems_dropout.fuse(models[0])
    assert_alike(models, writing(lambda hidden, result: result, way))
    with pytest.raises(RuntimeError, match=r"module '0' saved .* exclude=\['0'\]"):
        assert_alike(models, writing(WRITES["sum"], way))
    assert_alike(models, writing(WRITES["sum"], way))


def test_a_write_counts_even_if_another_pass_goes_backward_first(size):
    def call(model, x):
        written = writing(WRITES["sum"], "checkpoint")(model, x)
        torch.autograd.grad(model(x * 1).sum(), x)
        return written

    assert_alike(pair("head"), call)


def test_the_first_step_holds_one_tensor_for_an_input_that_several_sites_read(size):
    heads, x = gems_dropout.fuse(nn.ModuleList(seeded(LAYERS["head"]) for _ in range(4))), leaf(6, 8)
    hidden, outputs = x * 1, []
    storage = weakref.ref(hidden.untyped_storage())
    saved = saved_by(lambda: outputs.extend(each(hidden) for each in heads[:3]))
    assert len({each.data_ptr() for each in saved if each.shape == x.shape} - {hidden.data_ptr()}) == 1
    hidden = x * 2
    assert storage() is not None
    outputs.append(heads[3](hidden))
    assert storage() is None


def test_later_steps_hold_one_tensor_for_a_frozen_layers_output_and_one_for_each_filling_of_a_buffer(size):
    heads = gems_dropout.fuse(nn.ModuleList(seeded(LAYERS["head"]) for _ in range(3)))

    def saved_inputs(input):
        return [each for each in saved_by(lambda: [head(input) for head in heads]) if each.shape == input.shape]

    buffer = values(6, 8)
    sum(head(buffer) for head in heads).sum().backward()
    assert len({each.data_ptr() for each in saved_inputs(buffer)} - {buffer.data_ptr()}) == 3
    assert len({each.data_ptr() for each in saved_inputs(buffer * 2)}) == 1


@pytest.mark.parametrize("context", [torch.no_grad, contextlib.nullcontext])
def test_nothing_is_copied_where_nothing_is_saved(monkeypatch, context):
    model = gems_dropout.fuse(seeded(LAYERS["head"]).requires_grad_(context is torch.no_grad))
    model(leaf(6, 8))
    monkeypatch.setattr(torch.Tensor, "clone", None)
    with context():
        model(leaf(6, 8))
    assert patterns_run(model)


def test_during_capture_a_copy_is_saved_and_nothing_waits(size, monkeypatch):
    monkeypatch.setattr(saved_inputs, "is_capturing", lambda device: True)
    monkeypatch.setattr(saved_inputs, "_Trial", None)
    assert_alike(pair("head"), writing(WRITES["sum"]))


def test_an_output_is_not_saved_for_a_linear_that_may_write_it():
    def make():
        return nn.Sequential(nn.Linear(8, 200), nn.ReLU(), nn.Dropout(), nn.Linear(200, 200))

    models = gems_dropout.fuse(seeded(make)), seeded(make)
    for each in models:
        each[3].register_forward_pre_hook(lambda _, given: given[0].sub_(1))
    assert_alike(models, None)
    assert patterns_run(models[0])


def test_the_first_step_has_the_bits_of_a_later_one(size):
    def call(heads, x):
        hidden = x * 1
        return sum(each(hidden) for each in heads) * hidden.sin()

    heads = gems_dropout.fuse(nn.ModuleList(seeded(LAYERS["head"]) for _ in range(3)))
    first, later = ([*step(heads, values(60, 8), call=call).gradients.values()] for _ in range(2))
    assert_same(first, later)


def test_a_mode_sees_no_copy():
    model, seen = gems_dropout.fuse(seeded(LAYERS["head"])), []
    with dispatch_mode(lambda op, *arguments, **keywords: seen.append(op) or op(*arguments, **keywords)):
        model(leaf(6, 8))
    assert torch.ops.aten.addmm.default in seen and torch.ops.aten.clone.default not in seen


@pytest.mark.gpu
def test_the_first_step_suits_a_program_that_forbids_synchronising(size):
    model, x = gems_dropout.fuse(seeded(LAYERS["head"])), leaf(6, 8)
    model(x)  # for the self-check
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(x * 1).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert patterns_run(model)
