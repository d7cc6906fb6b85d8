"""Each pattern draws stock's masks, in every dtype and layout, and is as accurate as stock."""

import copy
import functools

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from torch import nn

import gems_dropout
import reference
from fusing import assert_close_to, assert_faithful, patterns_run, seeded, sites, step, stock
from gems_dropout.rng.stock_stream import Revision
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.reasons import MISMATCH
from gems_dropout.runtime.replayers.planned_function import forget_plans
from gems_dropout.stock import selfcheck
from gems_dropout.stock.probes import Kind
from gems_dropout.stock.table import OPS
from helpers import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    THREADS,
    arrangements,
    assert_same,
    captured,
    generator_at,
    leaf,
    probabilities,
    replays,
    saved_by,
    shapes,
    values,
)

WIDTH = 72


class Block(nn.Module):
    def __init__(self, *, has_linear=True, width=WIDTH, norm=nn.LayerNorm, activation=nn.GELU, p=0.3):
        super().__init__()
        self.dense = nn.Linear(width, width) if has_linear else nn.Identity()
        self.activate, self.dropout, self.norm, self.down = (
            activation(),
            nn.Dropout(p),
            norm(width),
            nn.Linear(width, 16),
        )


class Normed(Block):
    def forward(self, x, residual):
        return self.norm(self.dropout(self.dense(x)) + residual)


class Added(Block):
    def forward(self, x, residual):
        return self.dropout(self.dense(x)) + residual


class AddedTo(Block):
    def forward(self, x, residual):
        return residual + self.dropout(self.dense(x))


class Activated(Block):
    def forward(self, x, residual):
        return self.dropout(self.activate(self.dense(x)))


class Hidden(Block):
    def forward(self, x, residual):
        return self.down(self.dropout(self.activate(self.dense(x))))


class Projected(Block):
    def forward(self, x, residual):
        return self.down(self.dropout(x))


CASES = {
    "layer norm": (Normed, {}, "dropout, residual, norm", "dropout_add_norm"),
    "rms norm": (Normed, {"norm": nn.RMSNorm}, "dropout, residual, norm", "dropout_add_norm"),
    "residual": (Added, {}, "dropout, residual", "fused_dropout"),
    "residual first": (AddedTo, {}, "dropout, residual", "fused_dropout"),
    "gelu": (Activated, {}, "activation, dropout", "fused_dropout"),
    "relu": (Hidden, {"activation": nn.ReLU}, "activation, dropout", "fused_dropout"),
    "linear": (Projected, {}, "dropout, linear", "dropout_linear"),
}
every_case = pytest.mark.parametrize("case", CASES)
ROUTES_OVER_PRODUCTS = {
    ("linear", torch.float32): ("dropout_linear_masking_kernel", "addmm", "dropout_linear_backward_kernel"),
    ("linear", torch.float64): ("dropout_linear_masking_kernel", "addmm", "sum"),
}


def block(case, **options):
    make, own_options, _, _ = CASES[case]
    return seeded(make, **own_options | options)


def pair(*shape, dtype=torch.float32):
    return values(*shape, dtype=dtype), values(*shape, dtype=dtype, seed=1)


@every_case
@pytest.mark.parametrize("dtype", [*DTYPES, "autocast"], ids=str)
def test_error_is_at_most_twice_stocks(launches, case, dtype):
    autocast, dtype = (torch.bfloat16, torch.float32) if dtype == "autocast" else (None, dtype)
    model, inputs = block(case).to(dtype), pair(3, 50, WIDTH, dtype=dtype)
    fused = assert_faithful(model, *inputs, against_fp64=True, autocast=autocast)
    _, _, pattern, kernel = CASES[case]
    assert patterns_run(fused) == {pattern}
    in_one_pass = f"{kernel}_kernel", f"{kernel}_backward_kernel"
    assert set(ROUTES_OVER_PRODUCTS.get((case, autocast or dtype), in_one_pass)) <= set(launches)


@pytest.mark.parametrize(
    "activation",
    [nn.ReLU, nn.SiLU, nn.LeakyReLU, lambda: nn.GELU("tanh"), lambda: nn.ReLU(inplace=True)],
    ids=["relu", "silu", "leaky", "tanh", "in place"],
)
def test_each_activation(activation):
    assert patterns_run(assert_faithful(block("gelu", activation=activation), *pair(9, WIDTH)))


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_a_norm_without_parameters(norm):
    model = block("layer norm", norm=lambda width: norm(width, elementwise_affine=False))
    assert patterns_run(assert_faithful(model, *pair(9, WIDTH))) == {"dropout, residual, norm"}


def test_rms_norms_default_eps_is_stocks():
    model = block("rms norm", has_linear=False).bfloat16()
    fused, inputs = (
        gems_dropout.fuse(copy.deepcopy(model)),
        [each / 3000 for each in pair(9, WIDTH, dtype=torch.bfloat16)],
    )
    ours, theirs = (step(each, *inputs, backend=stock).outputs for each in (fused, model))
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)
    assert patterns_run(fused)


@hypothesis.given(shapes(1), st.sampled_from(DTYPES), probabilities, st.sampled_from(list(Revision)), st.data())
def test_any_layout_gets_the_mask_of_the_reference(shape, dtype, p, revision, data):
    input, residual = (data.draw(arrangements(len(shape))).tensor(shape, dtype) for _ in range(2))
    for tensor, value in ((input, 1), (residual, 0)):
        tensor.as_strided((tensor.untyped_storage().nbytes() // dtype.itemsize,), (1,), 0).fill_(value)
    model = gems_dropout.fuse(block("residual", has_linear=False, p=p))
    gpu = reference.Gpu(5, 8, THREADS)
    keep, advance = reference.fused_keep(input, 1 - p, gpu, packed=revision is Revision.PACKED)
    verdicts = {Kind(OPS["dropout"], DEVICE, dtype, width): revision for width in (1, 2, 4, 8)}
    with pytest.MonkeyPatch.context() as patch, generator_at(5, 8) as generator:
        patch.setattr(selfcheck, "verdicts", verdicts)
        forget_plans()
        output = model(input.requires_grad_(), residual)
        (grad,) = torch.autograd.grad(output, input, torch.ones(shape, dtype=dtype, device=DEVICE))
        assert generator.get_offset() == 8 + advance
    assert_same([output != 0, grad != 0], [keep, keep])
    assert patterns_run(model)


@pytest.mark.parametrize("case", [name for name in CASES if name != "rms norm"])
@pytest.mark.parametrize("layout", [*LAYOUTS, "sequence_first"])
def test_masks_and_strides_are_stocks_in_every_layout(case, layout):
    lay_out = LAYOUTS.get(layout, lambda x: x.transpose(0, 1).contiguous().transpose(0, 1))
    model = block(case, has_linear=False, width=24)
    fused = assert_faithful(model, *pair(3, 8, 10, 24), call=lambda model, x, residual: model(lay_out(x), residual))
    assert patterns_run(fused)


@every_case
def test_a_tensor_of_several_visits(case):
    inputs = pair(THREADS * 17 // WIDTH, WIDTH, dtype=torch.bfloat16)
    assert patterns_run(assert_faithful(block(case).bfloat16(), *inputs, against_fp64=True))


@every_case
def test_it_needs_no_backend_and_works_beside_it(case):
    model, inputs = gems_dropout.fuse(block(case)), pair(9, WIDTH)
    alone, beside = step(model, *inputs), step(model, *inputs, backend=gems_dropout.use_gems)
    assert_same([*alone.outputs, *alone.gradients.values()], [*beside.outputs, *beside.gradients.values()])
    assert alone.offset == beside.offset > 0 and patterns_run(model)


@every_case
def test_backward_uses_its_own_forward_when_calls_interleave(case):
    def gradients(model):
        inputs, outputs = [leaf(10, WIDTH), leaf(20, WIDTH)], []
        with generator_at(4), stock():
            for input, p in zip(inputs, (0.75, 0.5), strict=True):
                model.dropout.p = p
                outputs.append(model(input, input.detach()))
            return [torch.autograd.grad(y.sin().sum(), x)[0] for x, y in zip(inputs, outputs, strict=True)]

    model = gems_dropout.fuse(block(case))
    torch.testing.assert_close(gradients(model), gradients(block(case)), rtol=1e-4, atol=1e-4)
    assert sites(model)[""].fused_calls == 2


@every_case
def test_second_derivatives_reach_every_parameter(case):
    def penalty(model, x, residual):
        (grad,) = torch.autograd.grad(model(x, residual).sin().sum(), x, create_graph=True)
        return grad.square()

    assert patterns_run(assert_faithful(block(case).double(), *pair(5, WIDTH, dtype=torch.float64), call=penalty))


@every_case
@pytest.mark.parametrize("trained", ["dense.bias", "norm.weight", "down.weight", None])
def test_any_part_may_be_frozen(case, trained):
    model = block(case)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name == trained)
    fused = assert_faithful(model, *pair(9, WIDTH), call=lambda model, x, r: model(x.detach(), r) * r[:, :1])
    assert patterns_run(fused)


@every_case
def test_without_gradients_the_result_is_the_same(case):
    model, inputs = gems_dropout.fuse(block(case)), pair(9, WIDTH)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), generator_at(3):
            output = model(*inputs)
        assert_same([output], step(model, *inputs).outputs)
    assert patterns_run(model)


def test_after_relu_only_the_output_is_saved():
    model, input = gems_dropout.fuse(block("relu", width=WIDTH)), leaf(50, WIDTH)
    storages = {each.untyped_storage().data_ptr() for each in saved_by(lambda: model(input, None)) if len(each) == 50}
    assert len(storages) == 2 and input.data_ptr() in storages


def test_an_output_that_leaves_the_module_may_be_changed_in_place():
    model = block("gelu", activation=nn.ReLU)
    assert patterns_run(assert_faithful(model, *pair(9, WIDTH), call=lambda model, x, r: model(x, r).add_(r)))


@pytest.mark.parametrize("case", ["residual", "gelu", "linear"])
def test_a_dropped_infinity_gives_nan(case):
    model, input = block(case, has_linear=False, width=1), torch.full((64, 1), torch.inf, device=DEVICE)
    outputs = []
    for each in (gems_dropout.fuse(copy.deepcopy(model)), model):
        if case == "gelu":
            each.activate = nn.ReLU()
        with generator_at(1), stock():
            outputs.append(each(input, torch.zeros_like(input)))
    assert_same(*outputs)
    assert outputs[0].isnan().any() and outputs[0].isinf().any()


class Marked(torch.Tensor):
    pass


UNFIT = {
    "broadcast": (lambda x, r: (x, r[:1]), "shape"),
    "a subclass": (lambda x, r: (x, r.as_subclass(Marked)), "not plain"),
    "a number": (lambda x, r: (x, 1.5), "shape"),
    "fp64 residual": (lambda x, r: (x, r.double()), "float64"),
    "empty": (lambda x, r: (x[:0], r[:0]), "nothing to draw"),
}


@pytest.mark.parametrize("name", UNFIT)
def test_what_no_kernel_takes_gives_stocks_bits_and_a_reason(name):
    change, reason = UNFIT[name]
    model = block("residual")
    fused = gems_dropout.fuse(copy.deepcopy(model))
    ours, theirs = (step(each, *pair(9, WIDTH), call=lambda m, x, r: m(*change(x, r))) for each in (fused, model))
    assert_same([*ours.outputs, *ours.gradients.values()], [*theirs.outputs, *theirs.gradients.values()])
    assert reason in sites(fused)[""].reason and sites(fused)[""].unfused_calls == 1


@pytest.mark.parametrize("case", ["layer norm", "linear"])
def test_what_stock_refuses_is_still_refused(case):
    model = gems_dropout.fuse(block(case, has_linear=False))
    for inputs in (pair(4, WIDTH + 1), pair(4, WIDTH, dtype=torch.float64)):
        with pytest.raises(RuntimeError):
            model(*inputs)
    model.dropout.p = 1.5
    with pytest.raises(ValueError, match="dropout probability"):
        model(*pair(4, WIDTH))


def test_a_failed_self_check_leaves_the_mask_to_stock(monkeypatch):
    monkeypatch.setattr(selfcheck, "verdicts", {Kind(OPS["dropout"], DEVICE, torch.float32, 4): Declined(MISMATCH)})
    model = gems_dropout.fuse(block("residual"))
    model(*pair(8, WIDTH))
    assert "self-check" in sites(model)[""].reason


@every_case
@pytest.mark.parametrize("transform", ["vmap", "jvp"])
def test_transforms_run_the_modules_own_code(case, transform):
    def run(model):
        torch.manual_seed(0)
        if transform == "vmap":
            return torch.vmap(model, randomness="different")(*pair(3, 4, WIDTH))
        return torch.func.jvp(model, pair(4, WIDTH), pair(4, WIDTH))

    assert_same(run(gems_dropout.fuse(block(case))), run(block(case)))


@pytest.mark.gpu
@pytest.mark.native
@every_case
def test_cuda_graphs_replay_stocks_fresh_masks(case):
    def graphed(model):
        x, residual = leaf(64, WIDTH), values(64, WIDTH, seed=1)

        def run():
            output = model(x, residual)
            return output, *torch.autograd.grad(output.sin().sum(), x)

        return replays(*captured(run), seed=2)

    model = gems_dropout.fuse(block(case))
    ours = graphed(model)
    torch.testing.assert_close(ours, graphed(block(case)), rtol=1e-4, atol=1e-4)
    assert not torch.equal(ours[0][0], ours[1][0]) and patterns_run(model)


@pytest.mark.parametrize("hooked", ["linear", "dropout"])
def test_what_a_hook_changes_counts_in_the_same_call(hooked):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.dropout, self.residual = nn.Linear(8, 8), nn.Dropout(0.1), values(9, 8)

        def forward(self, x):
            return self.dropout(self.linear(x)) + self.residual

    def change(block, child, arguments, output):
        block.dropout.p, block.residual = 0.7, 3 * arguments[0]

    model, fused = seeded(Block), gems_dropout.fuse(seeded(Block))
    for each in (model, fused):
        getattr(each, hooked).register_forward_hook(functools.partial(change, each))
    assert_close_to(*[step(each, values(9, 8, seed=2), backend=stock) for each in (fused, model)])
    assert f"its child {hooked} is hooked" in sites(fused)[""].reason
