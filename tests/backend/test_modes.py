"""Whatever a program does, it gets what stock would give it."""

import functools

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import gems_dropout
from gems_dropout.runtime.reasons import NOT_PLAIN, TRANSFORM
from helpers import (
    DEVICE,
    ON_GPU,
    assert_like_stock,
    assert_same,
    leaf,
    rng_state,
    served,
    values,
    with_gradient,
)

every_kind = pytest.mark.parametrize("name", ["dropout", "dropout_", "feature_dropout", "alpha_dropout"])


def layer(op):
    return lambda input: op(input.sin(), 0.3, True).square()


def assert_equals_stock(program, name):
    """For modes in which it depends on PyTorch whether the call reaches the backend at all."""
    torch.manual_seed(5)
    expected = program(getattr(torch, name)), rng_state()
    torch.manual_seed(5)
    with gems_dropout.use_gems(min_elements=0):
        assert_same((program(getattr(torch, name)), rng_state()), expected)


@every_kind
def test_forward_ad(name):
    def program(op):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(layer(op)(forward_ad.make_dual(values(6, 8), values(6, 8, seed=1)))))

    assert_like_stock(program, name, reason=TRANSFORM)


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x + 1,)),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "jacfwd": lambda f, x: torch.func.jacfwd(f, randomness="same")(x),
    "vmap same": lambda f, x: torch.vmap(f, randomness="same")(x),
    "vmap different": lambda f, x: torch.vmap(f, randomness="different")(x),
    "vmap over something else": lambda f, x: torch.vmap(lambda row: row + f(x), randomness="same")(x),
    "per-sample gradients": lambda f, x: torch.vmap(torch.func.grad(lambda x: f(x).sum()), randomness="different")(x),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
}


@every_kind
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torch_func(name, transform):
    assert_equals_stock(lambda op: TRANSFORMS[transform](layer(op), values(3, 4, 8)), name)


@every_kind
def test_vmap_refuses_randomness_by_default(backend, name):
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(layer(getattr(torch, name)))(values(3, 4, 8))


@every_kind
@pytest.mark.parametrize("how", ["is_grads_batched", "vmap", "subclass", "dual"])
def test_special_gradients_of_a_served_call(name, how):
    def program(op):
        input, grads = leaf(4, 8), values(3, 4, 8, seed=1)
        backward = functools.partial(torch.autograd.grad, op(input.clone(), 0.5, True), input)
        if how == "subclass":
            (pair,) = backward(TwoTensor(grads[0].clone(), grads[1].clone()))
            return pair.a, pair.b
        if how == "dual":
            with forward_ad.dual_level():
                return tuple(forward_ad.unpack_dual(backward(forward_ad.make_dual(*grads[:2]), create_graph=True)[0]))
        return torch.vmap(backward)(grads) if how == "vmap" else backward(grads, is_grads_batched=True)

    assert_like_stock(program, name)


@every_kind
def test_autocast(name):
    def program(op):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return with_gradient(lambda x: op(x @ values(8, 8), 0.3, True), leaf(6, 8))

    assert_like_stock(program, name)


@pytest.mark.gpu
def test_kernels_run_on_the_current_stream():
    def program(op):
        input, stream = torch.zeros(2**20, device=DEVICE), torch.cuda.Stream()
        op(input, 0.5, True)  # Compiling would outlast the sleep.
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            output = op(input.add_(1), 0.5, True)
        stream.synchronize()
        return output

    assert_like_stock(program)


class Spy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


@every_kind
def test_a_dispatch_mode_sees_stocks_ops(name):
    def program(op):
        input = leaf(6, 8)
        with Spy() as spy:
            return with_gradient(layer(op), input), spy.seen

    assert_like_stock(program, name, reason=NOT_PLAIN)


@every_kind
def test_wrapper_subclasses_and_negated_views(name):
    def program(op):
        pair = op(TwoTensor(values(6, 8), values(6, 8, seed=1)), 0.3, True)
        return pair.a, pair.b, op(torch._neg_view(values(6, 8)), 0.3, True).resolve_neg()

    assert_equals_stock(program, name)


def test_a_python_subclass_keeps_its_type(backend):
    class Tagged(torch.Tensor):
        pass

    assert type(torch.dropout(values(8).as_subclass(Tagged), 0.5, True)) is Tagged


@every_kind
def test_fake_and_meta_tensors_draw_nothing(backend, name):
    input, state = leaf(6, 8), rng_state()
    with FakeTensorMode() as mode:
        fake = layer(getattr(torch, name))(mode.from_tensor(input))
    meta = layer(getattr(torch, name))(input.to("meta"))
    assert fake.shape == meta.shape == (6, 8) and fake.requires_grad and meta.requires_grad
    assert not served() and torch.equal(rng_state(), state)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(layout):
    def program(op):
        return op(torch.nested.nested_tensor([values(3, 8), values(5, 8)], layout=layout), 0.3, True).unbind()

    if ON_GPU:
        assert_equals_stock(program, "dropout")
    else:  # The values inside are a plain tensor, which Triton may serve.
        with gems_dropout.use_gems():
            for output, input in zip(program(torch.dropout), [values(3, 8), values(5, 8)], strict=True):
                assert (output == 0).any() and torch.allclose(output, input * (output != 0) / 0.7)


def test_layers_that_call_dropout_from_cpp(backend):
    input = leaf(1, 2, 8, 8)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.nn.functional.scaled_dot_product_attention(input, input, input, dropout_p=0.5).sum().backward()
    assert served("dropout") == 1 and input.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forking_data_loader(backend):
    torch.dropout(values(8), 0.5, True)
    loader = torch.utils.data.DataLoader(
        torch.ones(4, 64),
        num_workers=2,
        collate_fn=lambda rows: torch.dropout(rows[0], 0.5, True),
        multiprocessing_context="fork",
        timeout=120,
    )
    assert [set(batch.tolist()) for batch in loader] == [{0, 2}] * 4
