import functools
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gems_dropout
from gems_dropout import functional
from gems_dropout.runtime.reasons import NOT_PLAIN
from helpers import (
    DEVICE,
    LAYOUTS,
    ON_GPU,
    assert_like_stock,
    assert_same,
    generator_at,
    leaf,
    reasons,
    rng_state,
    served,
    stock,
    with_gradient,
)

every_kind = pytest.mark.parametrize("name", ["dropout", "dropout_", "feature_dropout", "alpha_dropout"])
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]),
    },
}


def layer(op):
    return lambda input: op(input.sin(), 0.3, True).square()


def checkpointed(function):
    return lambda input: checkpoint(function, input, use_reentrant=False)


@every_kind
@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("on_during", ["both", "forward", "backward"])
def test_checkpointing_equals_the_plain_run(name, kind, on_during):
    if kind == "reentrant" and on_during != "both" and not ON_GPU:
        pytest.skip("stock's CPU stream is not the kernels'")

    def run(function, phases):
        def switched(phase):
            return gems_dropout.use_gems(min_elements=0) if phases in (phase, "both") else torch.enable_grad()

        torch.manual_seed(5)
        input = leaf(6, 8)
        with switched("forward"):
            output = function(input)
        with switched("backward"):
            output.sum().backward()
        return output, input.grad, rng_state()

    op, is_served = getattr(torch, name), kind != "selective" and (ON_GPU or on_during != "backward")
    expected = run(layer(stock(name) if is_served else op), "neither")
    assert_same(run(lambda x: checkpoint(layer(op), x, **CHECKPOINTS[kind]), on_during), expected)
    assert bool(served(name)) == is_served and (NOT_PLAIN in reasons(name)) == (kind == "selective")


@every_kind
@pytest.mark.parametrize("layout", ["channels_last", "transposed"])
def test_layouts_and_second_derivatives(name, layout):
    def program(op):
        input = LAYOUTS[layout](leaf(2, 4, 3, 8, dtype=torch.bfloat16))
        function = checkpointed(layer(op)) if op is getattr(torch, name) else layer(op)
        (grad,) = torch.autograd.grad(function(input).sum(), input, create_graph=True)
        return with_gradient(function, input), grad, torch.autograd.grad(grad.square().sum(), input)

    assert_like_stock(program, name)


def test_a_block_inside_a_checkpoint_covers_the_same_calls_again():
    def function(input):
        with gems_dropout.use_gems(min_elements=0):
            input = torch.dropout(input.sin(), 0.3, True)
        return torch.dropout(input, 0.3, True).square()

    results = [torch.manual_seed(1) and with_gradient(each, leaf(6, 8)) for each in (checkpointed(function), function)]
    assert_same(*results)
    assert served("dropout") == 3


def test_the_generator_ends_where_the_plain_run_leaves_it(backend):
    def run(function):
        with generator_at(3) as generator:
            return with_gradient(function, leaf(6, 8)), generator.get_offset()

    assert_same(run(checkpointed(layer(torch.dropout))), run(layer(torch.dropout)))


def saved_under_hooks_from(module, call):
    saved, namespace = [], types.ModuleType(module)
    exec("def unpack(tensor): return tensor", vars(namespace))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, namespace.unpack):
        call()
    return [each.dtype for each in saved]


@pytest.mark.parametrize("module", ["utils.checkpointing", "my.torch.utils.checkpoint"])
def test_a_users_hooks_are_not_taken_for_a_checkpoints(backend, module):
    assert saved_under_hooks_from(module, lambda: torch.dropout(leaf(8), 0.5, True)) == [] and served() == 1
    private = torch.Generator(DEVICE)
    assert saved_under_hooks_from(module, lambda: functional.dropout(leaf(8), generator=private)) == [torch.int64]


@every_kind
def test_deepspeeds_checkpoint_gets_what_stock_saves(name):
    def saves():
        module = "deepspeed.runtime.activation_checkpointing.checkpointing"
        return saved_under_hooks_from(module, lambda: layer(getattr(torch, name))(leaf(6, 8)))

    expected = saves()
    with gems_dropout.use_gems(min_elements=0):
        assert saves() == expected and bool(served(name)) == ON_GPU


def test_a_checkpoint_that_reruns_forward_as_megatrons_does(backend):
    class Rerun(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input):
            ctx.input, ctx.state = input.detach().requires_grad_(), rng_state()
            return layer(torch.dropout)(input)

        @staticmethod
        def backward(ctx, grad):
            with torch.random.fork_rng(), torch.enable_grad():
                (torch.cuda.set_rng_state if ON_GPU else torch.set_rng_state)(ctx.state)
                return with_gradient(layer(torch.dropout), ctx.input, grad)[1]

    assert_same(*[torch.manual_seed(1) and with_gradient(f, leaf(6, 8)) for f in (Rerun.apply, layer(torch.dropout))])
    assert served("dropout") == 3
