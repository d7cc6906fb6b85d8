"""A pre-norm block's sum and its norm come from one kernel, where nothing could tell."""

import textwrap

import pytest
import torch

import gems_dropout
from fusing import assert_faithful, module_from, patterns_run, seeded, stock
from helpers import DEVICE, generator_at, saved_by, values

PROGRAM = """
import torch
from torch import nn

class Opens(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 16), nn.Tanh()

    def forward(self, x):
        x = self.first(x)
        return self.last(x)

class UsesItTwice(Opens):
    def forward(self, x):
        return self.first(x) * x

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.norm, self.dense = nn.Dropout(0.3), nn.LayerNorm(16), nn.Linear(16, 16)
        self.opens, self.twice = Opens(), UsesItTwice()
        self.nested = nn.Sequential(nn.Sequential(nn.Linear(16, 16), nn.Tanh()))
        self.off, self.on, self.absent = False, True, None

    def forward(self, h, x, other=None):
        x = x + self.drop(h)
{rest}
"""
INPUTS = values(4, 6, 16), values(4, 6, 16, seed=1)


@pytest.fixture
def block(tmp_path):
    def make(rest):
        return seeded(module_from(PROGRAM.format(rest=textwrap.indent(rest, " " * 8)), tmp_path / "block.py").Block)

    return make


@pytest.mark.parametrize(
    "rest",
    [
        "return x + self.dense(self.norm(x))",
        "residual = x\nx = self.norm(x)\nx = self.dense(x)\nx += residual\nreturn x",
        "if other is not None:\n    x = x * other\nreturn self.dense(self.norm(x)) + x",
        "if not self.on:\n    return x\nif self.off:\n    return h\nreturn self.dense(self.norm(x)) + x",
        "x = x.reshape(2, -1, 16)\ny = self.norm(x)\nreturn x + y * x.shape[0]",
        "return self.norm(x.view(-1, 16))",
        "self.norm.eps = 1.0\nreturn x * self.norm(x)",
    ],
)
def test_one_kernel_gives_both(block, launches, rest):
    assert patterns_run(assert_faithful(block(rest), *INPUTS)) == {"dropout, residual, norm"}
    assert "dropout_add_norm_backward_kernel" in launches and "fused_dropout_kernel" not in launches


@pytest.mark.parametrize(
    "rest",
    [
        "return x, self.norm(x)",  # A hook on it would miss the norm's share of its gradient.
        "self.kept = x\nreturn x + self.norm(x)",
        "y = self.norm(x.detach())\nreturn x + y",
        "x = x * 2\nreturn x + self.norm(x)",
        "return x + self.norm(x.view(4, 16, 6).mT)",
        "with torch.no_grad():\n    y = self.norm(x)\nreturn x + y",
        "y = x.exp()\nreturn torch.layer_norm(x, (16,), y[0, 0])",
        "return x + self.dense(x)",
    ],
)
def test_otherwise_the_norm_runs_in_its_turn(block, launches, rest):
    assert_faithful(block(rest), *INPUTS)
    assert "fused_dropout_kernel" in launches and "dropout_add_norm_kernel" not in launches


_WRITTEN_OUT = {
    "t5": "y = self.norm.weight * (x * torch.rsqrt(x.to(torch.float32).pow(2).mean(-1, keepdim=True) + 1e-6))",
    "llama": "y = x.float()\ny = (y * (1e-5 + y.square().mean(-1, True)).rsqrt()).to(x.dtype) * self.norm.weight",
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("norm", _WRITTEN_OUT)
def test_an_rms_norm_that_is_written_out(block, norm, dtype):
    model, inputs = block(f"{_WRITTEN_OUT[norm]}\nreturn x + y").to(dtype), [each.to(dtype) for each in INPUTS]
    fused = assert_faithful(model, *inputs, against_fp64=dtype != torch.float32)
    assert patterns_run(fused) == {"dropout, residual, norm"}


@pytest.mark.parametrize(
    "rest",
    [
        "return self.norm.weight * (x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + 1e-6))",
        "return self.norm.weight * (x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6))",
        "return self.norm.weight * (x * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6))",
        "return self.norm.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + h.abs()))",
        "return self.norm.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).to(torch.int32) + x",
        "return h * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))",
        "return 2 * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))",
        "v = x.pow(2).mean(-1, keepdim=True)\nreturn self.norm.weight * (x * torch.rsqrt(v + 1e-6)) + v",
    ],
)
def test_what_only_looks_like_an_rms_norm(block, rest):
    assert patterns_run(assert_faithful(block(rest), *INPUTS)) == {"dropout, residual"}


@pytest.mark.parametrize(
    ("rest", "is_unbound"),
    [
        ("a, b = x.tanh().view(2, -1)\nreturn a * b", True),
        ("y = (x * 2).view(2, -1)\na, b = y[0], y[1]\na += 1\nreturn a * b", False),
        ("y = x.tanh().view(2, -1)\nreturn y[0], y[1]", False),
        ("y = x.tanh()\nreturn y[0] * y[1]", False),
        ("y = x.tanh().view(2, -1)\nwith torch.no_grad():\n    a = y[0]\nreturn a * y[1]", False),
    ],
)
def test_a_tensor_that_is_unpacked_has_one_gradient(block, rest, is_unbound):
    assert ("unbind" in gems_dropout.fused_code(assert_faithful(block(rest), *INPUTS))) == is_unbound


_TWO_LINEARS = "y = x.tanh()\na = self.dense(y)\n{}\nreturn a * self.opens.first(y)"


@pytest.mark.parametrize(
    ("between", "p", "is_shared"),
    [
        ("", 0.3, True),
        ("a = a + self.twice.first(y).detach()", 0.3, True),
        ("", 0.0, False),  # Nothing is fused, so every bit stays.
        ("y = y + 1\na = a + nn.functional.linear(y, self.dense.weight.detach())\ny += 1", 0.3, False),
        ("with torch.no_grad():\n    a = a + self.twice.first(y)", 0.3, False),
    ],
)
def test_linears_share_one_cast_of_their_input(block, between, p, is_shared):
    model = block(_TWO_LINEARS.format(between))
    model.drop.p = p
    fused = assert_faithful(model, *INPUTS, against_fp64=True, autocast=torch.bfloat16)
    assert ("shared_cast" in gems_dropout.fused_code(fused)) == is_shared


def test_a_shared_cast_is_saved_once_and_has_a_second_derivative(block):
    models, found = [block(_TWO_LINEARS.format("")) for _ in range(2)], []
    for model in gems_dropout.fuse(models[0]), models[1]:
        x, outputs = INPUTS[1].clone().requires_grad_(), []
        with generator_at(3), stock(), torch.autocast(DEVICE.type, torch.bfloat16):
            saved = saved_by(lambda: outputs.append(model(INPUTS[0], x)))  # noqa: B023
        (grad,) = torch.autograd.grad(outputs[0].sum(), x, create_graph=True)
        storages = {each.untyped_storage().data_ptr() for each in saved if each.numel() == x.numel()}
        found.append((len(storages), *torch.autograd.grad(grad.square().sum(), x)))
    assert found[0][0] == found[1][0] - 1
    assert (found[0][1] - found[1][1]).norm() < 0.02 * found[1][1].norm()


def test_a_sum_that_is_written_after_its_norm_stays_apart(block):
    """Under autocast on a GPU the norm saves a cast, so stock allows this."""
    fused = gems_dropout.fuse(block("y = self.norm(x)\nx += y\nreturn x"))
    fused(*INPUTS)
    assert patterns_run(fused) == {"dropout, residual"}


def test_a_reshape_that_changes_the_rows_fails_as_it_would_unfused(block):
    with pytest.raises(RuntimeError, match="normalized_shape"):
        gems_dropout.fuse(block("x = x.reshape(-1, 32)\nreturn x + self.norm(x)"))(*INPUTS)


def test_a_hooked_norm_is_called(block, launches):
    model, seen = block("return x + self.dense(self.norm(x))"), []
    model.norm.register_forward_hook(lambda module, arguments, output: seen.append(output))
    assert_faithful(model, *INPUTS)
    assert len(seen) == 2 and "dropout_add_norm_kernel" not in launches


def test_a_norm_whose_result_gets_no_gradient(block):
    assert patterns_run(assert_faithful(block("y = self.norm(x)\nreturn x + y.detach()"), *INPUTS))


@pytest.mark.parametrize(
    ("taker", "is_narrowed"),
    [*[(name, True) for name in ("dense", "opens", "nested")], *[(name, False) for name in ("twice", "opens.last")]],
)
def test_the_norm_writes_16_bits_if_a_linear_alone_would_cast_them(block, taker, is_narrowed):
    fused = assert_faithful(
        block(f"return x + self.{taker}(self.norm(x))"), *INPUTS, against_fp64=True, autocast=torch.bfloat16
    )
    assert f"is_for_a_linear = {is_narrowed}" in gems_dropout.fused_code(fused)
