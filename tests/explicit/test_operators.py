"""The explicit functions are real PyTorch ops, in every mode."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch.utils.checkpoint import checkpoint

import reference
from gems_dropout import functional
from helpers import DEVICE, assert_at_chance, assert_same, captured, leaf, replays, rng_state, values, with_gradient


def parameter(input):
    return 1 + torch.arange(input.shape[-1], dtype=input.dtype, device=input.device) / 8


def rows_for(x):
    return torch.arange(x.shape[-2], device=x.device)[:, None] * parameter(x)


def weight_for(input):
    return torch.stack([parameter(input), parameter(input) * 2 - 3, -parameter(input)])


FUNCTIONS = {
    "dropout": lambda x, **key: functional.dropout(x, 0.3, **key),
    "in place": lambda x, **key: functional.dropout(x.clone(), 0.3, inplace=True, **key),
    "feature alpha": lambda x, **key: functional.feature_alpha_dropout(x, 0.3, True, **key),
    "fused": lambda x, **key: functional.fused_dropout(x, 0.3, bias=parameter(x), activation="gelu", **key),
    "norm": lambda x, **key: functional.dropout_add_norm(x, None, parameter(x), p=0.3, **key),
    "linear": lambda x, **key: functional.dropout_linear(x, weight_for(x), None, 0.3, **key),
    "attention": lambda x, **key: functional.softmax_dropout_matmul(x, weight_for(x).T, 0.3, bias=parameter(x), **key),
    "whole attention": lambda x, **key: functional.dropout_attention(x, x, rows_for(x), 0.3, causal=True, **key),
}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def key_of(number):
    return torch.tensor([number], device=DEVICE)


def op_arguments():
    rows, columns, mask = lambda: leaf(6, 8), lambda: leaf(8), (key_of(3), 0.3, [8, 1], 0)
    total = values(6, 8)
    moments = torch.stack([total.mean(-1), (total.var(-1, correction=0) + 1e-5).rsqrt()], -1)
    attended = values(6, 3), None, total, values(8, 3), None, values(6), values(6), values(6, 3), values(6)
    factors, keys_mask = (values(6, 4), values(8, 4), values(8, 4, seed=1)), (True, None, *mask)
    return {
        "dropout_attention": (*[each.clone().requires_grad_() for each in factors], columns(), *keys_mask),
        "dropout_attention_backward": (factors[0], *factors, None, True, None, factors[0], values(6), False, *mask),
        "keep_mask": (key_of(3), [6, 8], 0.3, [8, 1], 0),
        "key_from_int": (1, 2, DEVICE),
        "dropout": (rows(), key_of(3), 0.3, "alpha", [1, 0], 0),
        "fused_dropout": (rows(), columns(), rows(), "silu", *mask),
        "fused_dropout_backward": (total, total, values(8), "silu", torch.float32, True, *mask),
        "dropout_add_norm": (rows(), rows(), columns(), columns(), None, 1e-5, True, torch.float32, True, *mask),
        "dropout_add_norm_backward": (total, None, total, moments, values(8), 1e-5, True, torch.float32, 2, *mask),
        "dropout_linear": (rows(), leaf(3, 8), leaf(3), torch.float32, *mask),
        "dropout_linear_backward": (values(6, 3), total, values(3, 8), torch.float32, True, *mask),
        "softmax_dropout_matmul": (rows(), leaf(8, 3), columns(), 0.5, torch.float32, torch.float32, *mask),
        "softmax_dropout_matmul_backward": (*attended, 0.5, torch.float32, True, True, False, *mask),
    }


@pytest.mark.parametrize("name", op_arguments())
def test_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.gems_dropout, name).default, op_arguments()[name])
    assert set(results.values()) == {"SUCCESS"}


@every_function
def test_compiled_equals_eager_at_any_shape_without_recompiling(compiler, launches, function):
    compiled = compiler(lambda x, key: function(x, key=key), fullgraph=True, dynamic=True)
    for at, shape in enumerate([(5, 6, 8), (7, 3, 20)]):
        expected = with_gradient(lambda x, at=at: function(x, key=at), leaf(*shape))
        launches.clear()
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            assert_same(with_gradient(lambda x, at=at: compiled(x, key_of(at)), leaf(*shape)), expected)
        assert len(launches) >= 2


def test_compiled_int_keys_keep_all_64_bits(compiler):
    compiled = compiler(lambda x, key: functional.dropout(x, key=key), fullgraph=True)
    for key in (1, 2, 2**40 + 3, -5, 2**64 - 1):
        assert_same(compiled(values(99), key), reference.portable_dropout(values(99), 0.5, key))


def test_compiled_calls_without_a_key_are_never_merged(compiler):
    compiled = compiler(lambda x: (functional.dropout(x), functional.dropout(x)), fullgraph=True)
    input = torch.ones(4096, device=DEVICE, requires_grad=True)
    (first, second), (third, _) = compiled(input), compiled(input)
    assert_at_chance(first, second, 0.5)
    assert_at_chance(first, third, 0.5)
    assert_same(torch.autograd.grad((first + 3 * second).sum(), input)[0], first + 3 * second)


@every_function
@pytest.mark.parametrize("strict", [False, True])
def test_export(function, strict):
    class Module(torch.nn.Module):
        def forward(self, input, key):
            return function(input, key=key), function(input)

    dynamic = ({0: torch.export.Dim.DYNAMIC}, None)
    program = torch.export.export(Module(), (values(5, 6, 8), key_of(1)), dynamic_shapes=dynamic, strict=strict)
    (keyed, first), (_, second) = (program.module()(values(9, 6, 8), key_of(2)) for _ in range(2))
    assert_same(keyed, function(values(9, 6, 8), key=2))
    assert not torch.equal(first, second)


@pytest.mark.gpu
@every_function
def test_cuda_graphs_replay_fresh_masks_with_their_gradients(launches, function):
    input = leaf(16, 16, 32)
    grad = values(*function(input).shape, seed=1)
    graph = captured(lambda: with_gradient(function, input, grad))
    assert len(launches) >= 4  # Triton ran during capture too.
    first, again = replays(*graph, seed=1), replays(*graph, seed=1)
    assert_same(first, again)
    assert len({tuple(output.flatten().tolist()) for output, _ in first}) == 3
    torch.manual_seed(1)
    assert_same(first, [with_gradient(function, input, grad) for _ in range(3)])


@pytest.mark.gpu
@every_function
@pytest.mark.parametrize("options", [{}, {"key": 5}], ids=str)
def test_no_host_synchronisation(function, options):
    input, grad = leaf(4, 6, 8), values(4, 6, 3 if function in (FUNCTIONS["linear"], FUNCTIONS["attention"]) else 8)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert with_gradient(lambda x: function(x, **options), input, grad)[1].shape == input.shape
    finally:
        torch.cuda.set_sync_debug_mode("default")


def step(function):
    torch.manual_seed(2)
    input = leaf(4, 6, 8)
    function(input).square().sum().backward()
    return input.grad, rng_state()


@every_function
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_equals_the_plain_run(function, reentrant):
    assert_same(step(lambda x: checkpoint(function, x, use_reentrant=reentrant)), step(function))


def test_compiled_checkpointing_keeps_its_mask(compiler):
    compiled = compiler(
        lambda x: checkpoint(lambda x: functional.dropout(x).sin(), x, use_reentrant=False), fullgraph=True
    )
    output, grad = with_gradient(compiled, leaf(999), torch.ones(999, device=DEVICE))
    assert_same(output == 0, grad == 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_private_generator_in_a_checkpoint_points_to_key(reentrant):
    generator = torch.Generator(DEVICE)
    with pytest.raises(RuntimeError, match="key="):
        step(lambda x: checkpoint(lambda x: functional.dropout(x, generator=generator), x, use_reentrant=reentrant))


@every_function
def test_derivatives_of_every_order_and_direction(function):
    input, keyed = leaf(2, 3, 4, dtype=torch.float64), lambda x: function(x, key=3)
    assert torch.autograd.gradcheck(keyed, input, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(keyed, input, check_fwd_over_rev=True, fast_mode=True)


@every_function
def test_torch_func_agrees_with_autograd(function):
    input, tangent, keyed = values(2, 3, 4), values(2, 3, 4, seed=1), lambda x: function(x, key=3)
    jacobian = torch.autograd.functional.jacobian(keyed, input)
    torch.testing.assert_close(torch.func.jacrev(keyed)(input), jacobian)
    torch.testing.assert_close(torch.func.jvp(keyed, (input,), (tangent,))[1], torch.tensordot(jacobian, tangent, 3))


def test_a_tangent_has_the_primals_drawn_mask():
    with forward_ad.dual_level():
        primal, tangent = forward_ad.unpack_dual(functional.dropout(forward_ad.make_dual(values(99), values(99))))
    assert_same(tangent, primal)
    assert (primal == 0).any()


@every_function
def test_vmap(function):
    rows = values(8, 8, 8).expand(3, 8, 8, 8)
    same, different = (torch.vmap(function, randomness=kind)(rows) for kind in ("same", "different"))
    assert torch.equal(same[0], same[1]) and not torch.equal(different[0], different[1])
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(function)(rows)
    keyed = torch.vmap(lambda x, key: function(x, key=key))(rows, torch.arange(3, device=DEVICE))
    torch.testing.assert_close(keyed, torch.stack([function(rows[0], key=key) for key in range(3)]))


@every_function
def test_meta_tensors_and_inference_mode(function):
    assert function(values(4, 6, 8).to("meta")).is_meta
    with torch.inference_mode():
        output = function(values(4, 6, 8), key=1)
    assert_same(output, function(values(4, 6, 8), key=1))
