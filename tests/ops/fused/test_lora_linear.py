"""The op behind a fused LoRA layer, on each of its routes. Only `fuse` calls it, so these tests go through peft."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gems_dropout
from adapters import INPUTS, PRECISIONS, assert_accurate, layer, lora
from compiled_runs import assert_formula_stands_in
from fusing import assert_close_to, assert_faithful, patterns_run, step, stock
from gems_dropout.ops.fused.lora_linear import LoraCall
from helpers import DEVICE, assert_same, captured, leaf, replays, saved_by, values

pytestmark = pytest.mark.lora_linear

PRODUCT_KERNELS = {"dropout_linear_kernel", "dropout_linear_backward_kernel", "dropout_product_kernel"}


class Wrapped(nn.Linear):
    def forward(self, input):
        return super().forward(input) * 1


@pytest.mark.once
@pytest.mark.parametrize("rank", [8, 136])
@pytest.mark.parametrize("base", [nn.Linear, Wrapped])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_error_is_at_most_twice_stocks(large_products, precision, base, rank):
    assert_accurate(lora(base, precision, r=rank), precision)


@pytest.mark.parametrize("precision", ["bf16", "fp32 under autocast"])
def test_a_small_batch_leaves_only_the_bases_products_to_cublas(launches, precision):
    assert_accurate(lora(None, precision), precision)
    assert [each for each in launches if each.startswith("add")] == ["addmm_"] * 2


@pytest.mark.once
@pytest.mark.parametrize("precision", ["bf16", "fp32 over bf16", "fp32 over fp16"])
def test_an_update_that_outweighs_the_base_is_as_accurate(precision):
    assert_accurate(lora(None, precision, lora_alpha=8000), precision)


@pytest.mark.parametrize("precision", ["fp32 over bf16", "fp32 over fp16"])
def test_fp32_adapters_over_16_bits_take_no_fp32_product_of_cublas(launches, large_products, precision):
    assert_accurate(lora(None, precision, r=24), precision, rows=(600,))
    assert list(launches).count("dropout_product_kernel") == 5 and list(launches).count("addmm_") == 2


@pytest.mark.once
@pytest.mark.parametrize("base", [nn.Linear, Wrapped])
@pytest.mark.parametrize("precision", ["bf16", "fp32 over fp16", "fp32 under autocast"])
def test_without_tensor_cores_every_product_is_cublass(launches, set_chip, precision, base):
    set_chip(has_tensor_cores=False, has_tf32=False)
    assert_accurate(lora(base, precision), precision)
    assert not PRODUCT_KERNELS & set(launches) and sum(each.startswith("addmm") for each in launches) >= 6


@pytest.mark.once
@pytest.mark.parametrize("base", [nn.Linear, Wrapped])
@pytest.mark.parametrize("precision", ["fp32", "fp32 over bf16", "fp32 over bf16 under autocast"])
def test_at_p_0_nothing_is_drawn(launches, precision, base):
    assert_accurate(lora(base, precision, lora_dropout=0), precision, even_at_zero=True)
    assert not any(each.startswith("dropout_linear") for each in launches)


TRAINED = ("input", "lora_A", "lora_B", "base_layer.weight", "base_layer.bias")


@pytest.mark.parametrize("trained", [*itertools.combinations(TRAINED, 1), TRAINED], ids=" ".join)
def test_any_operand_may_be_trained_alone(trained):
    model = lora(None, "fp32 under autocast")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(each in name for each in trained))
    assert_accurate(model, "fp32 under autocast", call=lambda model, x: model(x if "input" in trained else x.detach()))


def test_transposed_weights_and_an_expanded_gradient():
    model = lora()
    for parameter in model.requires_grad_().parameters():
        parameter.data = parameter.data.t().contiguous().t()
    assert patterns_run(assert_faithful(model, values(3, 5, INPUTS), call=lambda model, x: model(x).sum()))


@pytest.mark.parametrize("base", [nn.Linear, Wrapped])
@pytest.mark.parametrize("is_linear", [False, True])
@pytest.mark.parametrize("precision", ["fp64", "fp32 under autocast"])
def test_a_second_derivative_reaches_every_operand(precision, base, is_linear):
    def penalty(model, x):
        output = model(x).to(x.dtype)
        loss = (output if is_linear else output.sin()).sum()
        return sum(
            each.square().sum() for each in torch.autograd.grad(loss, [x, *model.parameters()], create_graph=True)
        )

    dtypes, model = PRECISIONS[precision], lora(base, precision).requires_grad_()
    fused, input = gems_dropout.fuse(lora(base, precision).requires_grad_()), values(5, INPUTS, dtype=dtypes.base)
    ours, theirs = (step(each, input, call=penalty, autocast=dtypes.autocast, backend=stock) for each in (fused, model))
    for name, gradient in theirs.gradients.items():
        assert (ours.gradients[name] - gradient).norm() <= (5e-3 if dtypes.autocast else 1e-12) * gradient.norm()
    assert patterns_run(fused)


@pytest.mark.parametrize("precision", ["fp32", "fp32 over bf16", "fp32 under autocast"])
@pytest.mark.parametrize("rank", [8, 136])
def test_a_layer_is_one_autograd_node(precision, rank):
    dtypes, model = PRECISIONS[precision], gems_dropout.fuse(lora(None, precision, r=rank))
    with torch.autocast(DEVICE.type, dtypes.autocast, enabled=bool(dtypes.autocast)):
        output = model(leaf(5, INPUTS, dtype=dtypes.base))
    parents = [type(each).__name__ for each, _ in output.grad_fn.next_functions if each]
    assert parents[0] in ("AccumulateGrad", "CloneBackward0") and parents[1:] == ["AccumulateGrad"] * 2


def test_under_autocast_weights_may_be_updated_before_backward():
    def call(model, x):
        output = model(x)
        with torch.no_grad():
            for parameter in layer(model).parameters():
                parameter.mul_(2)
        return output

    ours, theirs = (
        step(each, values(5, INPUTS), call=call, autocast=torch.float16, backend=stock)
        for each in (gems_dropout.fuse(lora()), lora())
    )
    torch.testing.assert_close(ours.gradients, theirs.gradients, rtol=0.01, atol=0.01)


def test_a_checkpoints_recomputation_ends_before_the_last_layers_own_product(monkeypatch):
    def call(model, x):
        return checkpoint(model, x, use_reentrant=False)

    fused, input = gems_dropout.fuse(lora()), values(5, INPUTS)
    assert_close_to(*[step(each, input, call=call, backend=stock) for each in (fused, lora())])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        step(fused, input, call=call, backend=stock)
    shapes = [each.input_shapes[2] for each in profile.events() if each.name == "aten::addmm_"]
    assert shapes.count(list(layer(fused).weight.shape[::-1])) == 1


def test_results_repeat_bit_for_bit():
    model, input = gems_dropout.fuse(lora(None, "fp32 over bf16")), values(700, INPUTS, dtype=torch.bfloat16)
    first, second = (step(model, input) for _ in range(2))
    assert_same([*first.outputs, *first.gradients.values()], [*second.outputs, *second.gradients.values()])


@pytest.mark.gpu
@pytest.mark.native
@pytest.mark.parametrize("rank", [8, 136])
def test_a_graph_replays_stocks_masks(rank):
    def results(model):
        x = leaf(50, INPUTS)
        trained = [x, *[each for each in model.parameters() if each.requires_grad]]
        return replays(*captured(lambda: [y := model(x), *torch.autograd.grad(y.sin().sum(), trained)]), seed=1)

    fused = gems_dropout.fuse(lora(r=rank))
    torch.testing.assert_close(results(fused), results(lora(r=rank)), rtol=1e-4, atol=1e-4)
    assert patterns_run(fused)


@pytest.mark.parametrize("rank", [8, 136])
@pytest.mark.parametrize("precision", ["fp32 over bf16", "fp32 over bf16 under autocast"])
def test_only_the_input_itself_is_saved(precision, rank):
    model, input = lora(None, precision, r=rank), leaf(50, INPUTS, dtype=torch.bfloat16)
    model = gems_dropout.fuse(torch.nn.Sequential(torch.nn.Tanh(), layer(model)))
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bool(PRECISIONS[precision].autocast)):
        saved = [each for each in saved_by(lambda: model(input)) if each.shape == input.shape]
    assert len(saved) == 2 and saved[0].data_ptr() == saved[1].data_ptr()  # The first is the Tanh's.


@pytest.mark.parametrize("has_weight", [True, False])
def test_in_compiled_code_the_formula_can_stand_in_for_the_forward_kernels(monkeypatch, launches, has_weight):
    input, down, up = leaf(5, INPUTS), leaf(4, INPUTS, seed=1), leaf(9, 4, seed=2)
    base = (leaf(9, INPUTS, seed=3), leaf(9), None) if has_weight else (None, None, leaf(5, 9))
    call = LoraCall(input, down, up, *base, scaling=0.5, dtype=torch.float32, tf32=False)
    assert_formula_stands_in(monkeypatch, launches, call, like=input)
