"""Drawn keys: in the kernel, under compile, and as `torch.randint` gives them."""

import pytest
import torch
import torch._functorch.config

import reference
from gems_dropout import functional
from gems_dropout.explicit.portable_dropout import PortableDropout
from gems_dropout.rng import keys
from gems_dropout.runtime.plan import Draft, Draw, spec_of
from gems_dropout.runtime.replayers import python_replayer
from gems_dropout.runtime.replayers.loaded_plan import LoadedPlan
from gems_dropout.runtime.targets import target
from helpers import DEVICE, IS_NATIVE, assert_same, generator_at, leaf, saved_by, values, with_gradient

FUNCTIONS = {
    "dropout": lambda x, **key: functional.dropout(x, 0.5, **key),
    "in place": lambda x, **key: functional.dropout(x.clone(), 0.5, inplace=True, **key),
    "feature alpha": lambda x, **key: functional.feature_alpha_dropout(x, 0.5, True, **key),
    "fused": lambda x, **key: functional.fused_dropout(x, 0.5, activation="silu", **key),
    "norm": lambda x, **key: functional.dropout_add_norm(x, None, torch.ones_like(x[0]), p=0.5, **key),
}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def randint(generator=None):
    return torch.randint(-(2**63), 2**63 - 1, (1,), device=DEVICE, generator=generator)


@every_function
@pytest.mark.parametrize("is_private", [False, True])
@pytest.mark.parametrize("seed", [0, 7 + 2**32, 2**64 - 1])
def test_a_drawn_key_and_the_generators_advance_are_randints(function, is_private, seed):
    def run(draw):
        generator = torch.Generator(DEVICE).manual_seed(seed) if is_private else torch.manual_seed(seed) and None
        steps = [with_gradient(lambda x: function(x, **draw(generator)), leaf(6, 8)) for _ in range(3)]
        return steps, randint(generator)

    assert_same(run(lambda generator: {"generator": generator}), run(lambda generator: {"key": randint(generator)}))


@pytest.mark.gpu
@every_function
def test_the_native_replayer_draws_it_in_the_kernel(function):
    input = leaf(6, 8)
    function(input)
    with generator_at(5, 2**34 - 4) as generator, torch.profiler.profile() as profile:
        key = saved_by(lambda: function(input))
    assert any(event.name == "aten::randint" for event in profile.events()) != IS_NATIVE
    assert generator.get_offset() == 2**34
    with generator_at(5, 2**34 - 4):
        assert_same([each for each in key if each.dtype == torch.int64], [randint()])


@pytest.mark.gpu
@pytest.mark.parametrize("extra", [0, 8])
def test_the_key_is_the_same_on_either_side_of_the_limit(extra):
    input = torch.ones(keys.MAX_ELEMENTS_TO_DRAW_FOR + extra, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    with generator_at(5):
        drawn = with_gradient(functional.dropout, input, input.detach())
    with generator_at(5):
        assert_same(drawn, [functional.dropout(input, key=randint())] * 2)


@pytest.mark.gpu
def test_a_pytorch_with_another_randint_is_followed(monkeypatch):
    monkeypatch.setattr("gems_dropout.explicit.eager._matches_randint", {})
    monkeypatch.setattr(torch, "randint", lambda *_, device, **__: torch.full((1,), 3, device=device))
    assert_same(functional.dropout(values(99)), reference.portable_dropout(values(99), 0.5, 3))


def test_the_kernels_key_is_the_first_two_words_of_the_draw():
    input, seed, offset = values(99), 2**63 + 9, 2**34 + 4
    draft, dropout = Draft(target.own_chip(DEVICE), DEVICE, arguments=1), PortableDropout(0.5, "inverted", (1,), 0)
    result = draft.empty(input.dtype, (99,), (1,))
    mask = dropout.launch(draft, result, spec_of(0, input), keys.ToBeDrawn(in_kernel=True), is_needed_again=True)
    plan = draft.finish(result, *mask.held)
    runnable = LoadedPlan(plan._replace(advance=0), DEVICE)
    output, key = python_replayer.run(runnable, [input], draw=Draw(seed, offset))
    high, low, _, _ = reference.philox(seed, offset // 4).tolist()
    assert (key.item(), plan.advance) == ((high << 32 | low) - 2**63, 4)
    assert_same(output, reference.portable_dropout(input, 0.5, key.item()))


@pytest.mark.parametrize(
    ("name", "budget"), [*[(name, 0.0) for name in FUNCTIONS], ("dropout", 0.1), ("norm", 0.5), ("dropout", 1.0)]
)
def test_a_compiled_backward_has_its_forwards_mask_at_every_memory_budget(compiler, name, budget):
    def network(input, weight):
        hidden = FUNCTIONS[name](input @ weight)
        return hidden @ weight, hidden.detach()

    def with_mask(input, weight, key):
        return FUNCTIONS[name](input @ weight, key=key) @ weight

    leaves = leaf(16, 16), leaf(16, 16, seed=1)
    settings = torch._functorch.config.patch(activation_memory_budget=budget, enable_autograd_cache=False)
    # Eager's `randint` then runs, whose key is known.
    with settings, torch._inductor.config.patch(fallback_random=True):
        torch.manual_seed(1)
        output, _ = compiler(network, fullgraph=True)(*leaves)
        gradients = torch.autograd.grad(output.sum(), leaves)
    torch.manual_seed(1)
    expected = with_mask(*leaves, randint())
    torch.testing.assert_close((output, *gradients), (expected, *torch.autograd.grad(expected.sum(), leaves)))


def test_so_has_one_with_inductors_own_random_numbers(compiler):
    input = torch.ones(64, 64, device=DEVICE, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0.0, enable_autograd_cache=False):
        compiled = compiler(lambda x: functional.dropout(functional.dropout(x)), fullgraph=True)
        output, grad = with_gradient(compiled, input, torch.ones_like(input))
    assert_same(grad, output)
    assert 0.7 < (output == 0).float().mean() < 0.8
