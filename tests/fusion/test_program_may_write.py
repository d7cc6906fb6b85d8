"""A fused call keeps nothing for backward that the program could write, unless stock keeps it too."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gems_dropout
from adapters import INPUTS, lora
from fusing import Calls, assert_close_to, assert_faithful, fused_function, patterns_run, seeded, step, stock
from helpers import DEVICE, assert_same, generator_at, leaf, saved_by, values


def attention(q, k, v, bias):
    return F.dropout((q @ k.mT + bias).softmax(-1), 0.2) @ v


def lora_by_hand(x, base, down, up):
    return F.linear(x, base) + F.linear(F.linear(F.dropout(x, 0.2), down), up) * 2


def drop_path(x, scale, residual):
    return residual + x * scale * x.new_empty(8, 1).bernoulli_(0.5).div_(0.5)


# Each takes square matrices.
FUNCTIONS = {
    "dropout, linear": lambda x, weight: F.linear(F.dropout(x, 0.2), weight),
    "relu": lambda x: F.dropout(x.relu(), 0.2),
    "linear, gelu": lambda x, weight, bias: F.dropout(F.gelu(F.linear(x, weight, bias[0])), 0.2),
    "linear, relu": lambda x, weight, bias: F.dropout(F.linear(x, weight, bias[0]).relu(), 0.2),
    "norm": lambda x, r, weight, bias: F.layer_norm(F.dropout(x, 0.2) + r, (8,), weight[0], bias[0]),
    "lora": lora_by_hand,
    "drop path": lambda x, scale, residual: drop_path(x, scale[0], residual),
    "attention": attention,
    "given scores": lambda scores, v, bias: F.dropout((scores + bias).softmax(-1), 0.2) @ v,
    "sdpa": lambda q, k, v, bias: F.scaled_dot_product_attention(
        q[None, None], k[None, None], v[None, None], bias, 0.2
    ),
}


def gradients(model, count, *, written, frozen, autocast):
    """None if autograd refuses. The output comes after the inputs."""
    leaves = [leaf(8, 8, seed=at).requires_grad_(at != frozen) for at in range(count)]
    inputs = [each * 1 for each in leaves]
    with generator_at(3), stock(), torch.autocast(DEVICE.type, torch.float16, enabled=autocast):
        torch.manual_seed(3)
        output = model(*inputs)
    if not output.requires_grad:
        return None
    loss = (output.float() * values(8, 8, seed=9)).sum()
    with torch.no_grad():
        [*inputs, output][written].mul_(-3)
    try:
        return torch.autograd.grad(loss, [each for each in leaves if each.requires_grad])
    except RuntimeError:
        return None


@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "autocast"])
@pytest.mark.parametrize("frozen", [None, 0])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_input_and_the_output_may_be_written_if_stock_allows_it(name, frozen, autocast):
    function, options = FUNCTIONS[name], {"frozen": frozen, "autocast": autocast}
    fused, count = fused_function(function), function.__code__.co_argcount
    for written in range(count + 1):
        ours, theirs = (gradients(each, count, written=written, **options) for each in (fused, Calls(function)))
        for mine, other in zip(ours, theirs, strict=True) if theirs else ():
            assert (mine - other).norm() <= (2e-2 if autocast else 1e-4) * other.norm()
    assert patterns_run(fused)


@pytest.mark.parametrize(
    "write", [lambda x: x.data.clamp_(-0.5, 0.5), lambda x: x.clamp_(-0.5, 0.5)], ids=["unseen", "in place"]
)
def test_a_write_that_begins_in_a_later_step(write):
    def call(model, x):
        output = model(hidden := x * 1)
        write(hidden)
        return output

    make = lambda: nn.Sequential(nn.Dropout(0.1), nn.Linear(1024, 4))  # noqa: E731
    fused, input = gems_dropout.fuse(seeded(make)), values(257, 1024)
    step(fused, input)
    assert_close_to(*[step(each, input, call=call, backend=stock) for each in (fused, seeded(make))])
    assert patterns_run(fused)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight: (F.linear(F.dropout(y := x * 1), weight), y.view(-1).mul_(2))[0],
        lambda x, weight: (F.linear(F.dropout(y := x * 1), weight), y.data.mul_(2))[0],
        lambda x, weight: F.linear(F.dropout(x.reshape(8, 8).contiguous()), weight) + x.detach().mul_(2),
    ],
)
def test_a_write_within_the_graph(function):
    inputs, call = (values(8, 8), values(8, 8, seed=1)), lambda model, x, weight: model(x * 1, weight)
    fused = fused_function(function)
    assert_close_to(*[step(each, *inputs, call=call, backend=stock) for each in (fused, Calls(function))])
    assert patterns_run(fused)


def test_two_matches_share_no_copy_of_a_tensor_that_is_written_between_them():
    def function(x, weight):
        first = F.linear(F.dropout(y := x * 1), weight)
        y.view(-1).mul_(-2)
        return first * F.linear(F.dropout(y), weight), y

    fused = assert_faithful(Calls(function), values(8, 8), values(8, 8, seed=1))
    assert gems_dropout.fused_code(fused).count("fused_dropout_linear(") == 2


def test_an_op_that_copies_for_some_strides_alone_is_not_trusted_to():
    """A fake tensor's strides may not be the real one's."""
    fused = assert_faithful(Calls(lambda x, w: F.linear(F.dropout(x.T.contiguous()), w)), values(8, 8), values(8, 8))
    assert "copy_to_save(" in gems_dropout.fused_code(fused)


def test_a_checkpoint_copies_only_when_it_recomputes(monkeypatch):
    def call(model, x):
        def region(x):
            output = model(hidden := x * 1)
            return output + hidden.mul_(2).sin()[:, :1]

        output = checkpoint(region, x, use_reentrant=False)
        in_forward.append(len(copies))
        return output

    fused, input, copies, in_forward = gems_dropout.fuse(lora()), values(9, INPUTS), [], []
    expected, clone = step(lora(), input, call=call, backend=stock), torch.Tensor.clone
    step(fused, input, call=call)
    monkeypatch.setattr(torch.Tensor, "clone", lambda tensor: copies.append(tensor.shape) or clone(tensor))
    assert_close_to(step(fused, input, call=call, backend=stock), expected)
    assert in_forward[-1] == 0 and copies == [input.shape] and patterns_run(fused)


def test_features_from_inference_mode_may_feed_a_trained_layer():
    def call(model):
        with torch.inference_mode():
            features = values(9, INPUTS) * 1
        return model(features)

    fused = gems_dropout.fuse(lora())
    assert_close_to(*[step(each, call=call, backend=stock) for each in (fused, lora())])
    assert patterns_run(fused)


def test_what_the_graph_keeps_to_itself_is_not_copied_and_an_input_is_copied_once():
    def twice(x, *weights):
        return lora_by_hand(x, *weights) * lora_by_hand(x, *weights)

    def storages(function):
        fused, tensors = fused_function(function), [leaf(50, 8), values(4, 8), leaf(2, 8), leaf(4, 2)]
        saved = [each for each in saved_by(lambda: fused(*tensors)) if each.shape == (50, 8)]
        return {each.data_ptr() == tensors[0].data_ptr() for each in saved}, len({each.data_ptr() for each in saved})

    assert storages(twice) == storages(lambda x, *weights: twice(x.exp(), *weights)) == ({False}, 1)


def test_undropped_weights_have_stocks_gradient_at_masked_keys():
    def function(x, mask):
        weights = (x @ x.mT).masked_fill(mask, -torch.inf).softmax(-1)
        return F.dropout(weights, 0.3) @ x, weights

    def gradient(model):
        with generator_at(3), stock():
            output, weights = model(leaf(2, 6, 4), torch.ones(6, 6, device=DEVICE).triu(1).bool())
            return torch.autograd.grad(output.square().sum(), weights)

    assert_same(gradient(fused_function(function)), gradient(Calls(function)))
