"""Stochastic depth runs fused on each library's own mask."""

import copy
import inspect
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gems_dropout
from fusing import assert_close_to, assert_faithful, module_from, patterns_run, seeded, sites, step, vision_library
from gems_dropout.runtime.replayers import loaded_plan
from gems_dropout.runtime.targets import target
from helpers import DEVICE, assert_same, captured, leaf, parents_of, replays, values
from stochastic_depth import LIBRARIES, WIDTH, Parts, Plain, PostNorm, PreNorm, Residual, Scaled, timms

every_library = pytest.mark.parametrize("library", LIBRARIES)
PATTERNS = {Plain: "", Scaled: "", PostNorm: ", norm", PreNorm: ", norm"}


def pair(*shape, dtype=torch.float32):
    return [values(*shape or (8, 5, WIDTH), dtype=dtype, seed=seed) for seed in (0, 1)]


@every_library
@pytest.mark.parametrize("make", PATTERNS)
def test_each_form_draws_its_librarys_mask(launches, make, library):
    model = seeded(make, LIBRARIES[library])
    after_stock = [step(model, *pair()), torch.rand(3, device=DEVICE)][1]
    assert patterns_run(assert_faithful(model, *pair())) == {f"drop path, residual{PATTERNS[make]}"}
    kernel = "dropout_add_norm" if PATTERNS[make] else "drop_path_add"
    assert {f"{kernel}_kernel", f"{kernel}_backward_kernel"} <= set(launches)
    step(gems_dropout.fuse(model), *pair())
    assert_same(torch.rand(3, device=DEVICE), after_stock)


@pytest.mark.parametrize("library", ["timm", "transformers"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", [Plain, Scaled])
def test_the_mask_is_drawn_in_the_dtype_that_the_library_would_drop(make, dtype, library):
    """A number that is rounded to 16 bits can fall on the other side. A scale makes it fp32."""
    model, ones = seeded(make, LIBRARIES[library], p=0.3), torch.ones(2048, WIDTH, dtype=dtype, device=DEVICE)
    ours, theirs = (step(each, ones, ones * 0) for each in (gems_dropout.fuse(copy.deepcopy(model)), model))
    assert_same(ours.outputs[0] != 0, theirs.outputs[0] != 0)
    torch.testing.assert_close(ours.outputs, theirs.outputs)


@pytest.mark.parametrize("make", [Scaled, PreNorm])
def test_under_autocast_it_is_as_accurate_as_stock(make):
    model, (input, residual) = seeded(make), pair(16, 40, WIDTH)
    inputs = input.bfloat16(), residual
    exact = step(copy.deepcopy(model).double(), *inputs, dtype=torch.float64, call=with_fp32_noise)
    fused = gems_dropout.fuse(copy.deepcopy(model))
    assert_close_to(
        *[step(each, *inputs, autocast=torch.bfloat16) for each in (fused, model)], exact._replace(offset=0)
    )
    assert patterns_run(fused)


def with_fp32_noise(model, *inputs):
    """fp64 would draw another mask."""
    noise = model.path(torch.ones(len(inputs[0]), 1, 1, device=DEVICE))
    model.path.forward = lambda x: x * noise
    return model(*inputs)


def test_the_scale_is_part_of_the_kernel():
    fused, (input, residual) = gems_dropout.fuse(seeded(Scaled)), (leaf(8, 5, WIDTH), leaf(8, 5, WIDTH))
    assert {node.variable for node in parents_of(fused(input, residual))} == {input, residual, fused.gamma}


@pytest.mark.parametrize("make", [Scaled, PreNorm])
def test_second_derivatives(make):
    def penalty(model, *inputs):
        (grad,) = torch.autograd.grad(model(*inputs).sin().sum(), inputs[0], create_graph=True)
        return grad.square()

    assert patterns_run(assert_faithful(seeded(make).double(), *pair(dtype=torch.float64), call=penalty))


@every_library
@pytest.mark.parametrize("p", [0.0, 1.0])
def test_a_rate_of_0_or_1_is_the_librarys_own_code(launches, library, p):
    model = seeded(PreNorm, LIBRARIES[library], p=p)
    ours, theirs = (step(each, *pair()) for each in (gems_dropout.fuse(copy.deepcopy(model)), model))
    assert_same([*ours.outputs, *ours.gradients.values()], [*theirs.outputs, *theirs.gradients.values()])
    assert not launches


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (7,), (7, 1), (7, 3), (7, 2, 3, 2, 3)], ids=str)
def test_axis_0_is_dropped_in_any_shape(shape):
    assert_faithful(seeded(Plain), *pair(*shape))


def test_an_inf_in_a_dropped_sample_gives_nan():
    model, (input, residual) = seeded(Scaled), pair()
    ours, theirs = (step(each, input * math.inf, residual) for each in (gems_dropout.fuse(copy.deepcopy(model)), model))
    assert_same(ours.outputs, theirs.outputs)
    assert 0 < ours.outputs[0].isnan().float().mean() < 1


class Convolutional(Parts):
    def __init__(self):
        super().__init__()
        self.shortcut = nn.Identity()

    def forward(self, x, residual):
        if self.gamma is not None:
            x = x.mul(self.gamma.reshape(1, -1, 1, 1))
        return self.path(x) + self.shortcut(residual)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_scale_behind_an_if_is_taken_in_while_it_is_there(layout):
    model, inputs = seeded(Convolutional), [each.contiguous(memory_format=layout) for each in pair(8, WIDTH, 3, 3)]
    fused = assert_faithful(model, *inputs)
    parents = [type(node).__name__ for node in parents_of(fused(*inputs))]
    assert ("MulBackward0" in parents) == (layout is torch.contiguous_format)
    fused.gamma = model.gamma = None
    assert_close_to(step(fused, *inputs), step(model, *inputs))
    assert patterns_run(fused) == {"drop path, residual"}


@pytest.mark.parametrize("scale", [0.5, torch.tensor(0.5), values(5, 1), values(WIDTH).double()])
def test_a_scale_that_no_kernel_takes_runs_as_written_and_the_rest_is_fused(scale):
    model = seeded(Scaled)
    fused = gems_dropout.fuse(copy.deepcopy(model))
    for each in (model, fused):
        del each.gamma
        each.gamma = scale.to(DEVICE) if isinstance(scale, torch.Tensor) else scale
    assert_close_to(step(fused, *pair()), step(model, *pair()))
    assert patterns_run(fused) == {"drop path, residual"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_recompute_the_mask(reentrant):
    def gradients(model):
        torch.manual_seed(0)
        inputs = [each.requires_grad_() for each in pair()]
        checkpoint(model, *inputs, use_reentrant=reentrant).sin().sum().backward()
        return [each.grad for each in (*inputs, *model.parameters())]

    fused = gems_dropout.fuse(seeded(PreNorm))
    torch.testing.assert_close(gradients(fused), gradients(seeded(PreNorm)), rtol=1e-4, atol=1e-4)
    assert patterns_run(fused)


@pytest.mark.gpu
@pytest.mark.native
@every_library
def test_a_graph_draws_stocks_masks_on_each_replay(library):
    def results(model):
        input, residual = [each.requires_grad_() for each in pair()]
        graph = captured(lambda: [out := model(input, residual), *torch.autograd.grad(out.sin().sum(), input)])
        return replays(*graph, seed=4)

    fused = gems_dropout.fuse(seeded(PreNorm, LIBRARIES[library]), skip_dropped=True)
    torch.testing.assert_close(results(fused), results(seeded(PreNorm, LIBRARIES[library])), rtol=1e-4, atol=1e-4)
    assert sites(fused)[""].fused_calls == 2 and "captured" in sites(fused)[""].reason


CALLER = """
import torch
{function}

class Block(torch.nn.Module):
    def forward(self, x, residual):
        return residual + drop_path(x, {arguments})
"""


@pytest.mark.parametrize(
    ("change", "arguments", "is_fused"),
    [
        (("random_tensor", "noise"), "0.4, self.training", True),
        (("drop_prob", "rate"), "training=True, rate=0.4, scale_by_keep=False", True),
        (("1 - drop_prob", "1 - drop_prob / 2"), "0.4, self.training", True),
        (("div_(keep_prob)", "div_(keep_prob / 2)"), "0.4, self.training", False),
    ],
)
def test_a_copy_counts_under_other_names_and_not_with_other_code(tmp_path, launches, change, arguments, is_fused):
    function = inspect.getsource(vision_library("timm").layers.drop_path).replace(*change)
    made = module_from(CALLER.format(function=function, arguments=arguments), tmp_path / "copied.py")
    assert_faithful(made.Block(), *pair())
    assert ("drop_path_add_kernel" in launches) == is_fused


def test_arguments_that_the_function_refuses_still_raise(tmp_path):
    function = inspect.getsource(vision_library("timm").layers.drop_path)
    made = module_from(CALLER.format(function=function, arguments="0.4, True, rate=1"), tmp_path / "copied.py")
    with pytest.raises(TypeError, match="rate"):
        gems_dropout.fuse(made.Block())(*pair())


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_replaced_draw_runs(monkeypatch, launches, library):
    model = seeded(Plain, LIBRARIES[library])
    fused = gems_dropout.fuse(copy.deepcopy(model))
    monkeypatch.setattr(torch, "rand", torch.ones)
    monkeypatch.setattr(torch.Tensor, "bernoulli_", torch.Tensor.fill_)
    assert_close_to(step(fused, *pair()), step(model, *pair()))
    assert not launches and "replaced" in sites(fused)[""].reason


def test_a_drop_path_without_a_residual_is_reported():
    fused = assert_faithful(nn.Sequential(timms(0.1), nn.Tanh()), values(4, 8))
    assert "no pattern fits" in sites(fused)[""].reason


@pytest.mark.parametrize("make", [Scaled, PreNorm])
def test_under_transforms_the_librarys_code_runs(launches, make):
    def transformed(model):
        torch.manual_seed(0)
        mapped = torch.vmap(model, randomness="different")(*pair(2, 4, 5, WIDTH))
        return mapped, *torch.func.jvp(model, tuple(pair()), tuple(pair()))

    assert_same(transformed(gems_dropout.fuse(seeded(make), skip_dropped=True)), transformed(seeded(make)))
    assert not launches


@pytest.mark.filterwarnings("ignore:gems_dropout. a kernel could not")
@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("direction", ["_kernel", "_backward_kernel"])
def test_a_kernel_that_cannot_be_loaded_changes_no_result(monkeypatch, direction, skips):
    def load(launch, *rest, load=target.load):
        if launch.kernel.fn.__name__ == f"drop_path_add{direction}":
            failures.append(launch)
            raise RuntimeError("planted")
        return load(launch, *rest)

    model, failures = seeded(Residual), []
    monkeypatch.setattr(target, "load", load)
    for name in ("failed_variants", "_warned_of"):
        monkeypatch.setattr(loaded_plan, name, set())
    fused, expected = gems_dropout.fuse(copy.deepcopy(model), skip_dropped=skips), step(model, pair()[0])
    for _ in range(3):
        assert_close_to(step(fused, pair()[0]), expected)
    assert failures
