import functools
import math

import numpy as np
import pytest
import torch

import reference
from contracts import assert_refused
from gems_dropout import functional
from gems_dropout.explicit.slabs import CPU_SLAB
from helpers import DEVICE, assert_same, leaf, rng_state, saved_by, values, with_gradient

FORMS = {
    "dropout": (functional.dropout, {}),
    "variational": (functools.partial(functional.dropout, shared_dims=(-3,)), {"shared": (1,)}),
    "feature": (functional.feature_dropout, {"shared": (2, 3)}),
    "alpha": (functional.alpha_dropout, {"alpha": True}),
    "feature alpha": (functional.feature_alpha_dropout, {"shared": (2, 3), "alpha": True}),
    "drop_path": (functional.drop_path, {"shared": (1, 2, 3)}),
    "unscaled": (functools.partial(functional.drop_path, scale_by_keep=False), {"shared": (1, 2, 3), "scaled": False}),
}
every_form = pytest.mark.parametrize("form", FORMS)


@every_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_output_and_gradient_match_the_reference(device, form, dtype):
    (function, options), input = FORMS[form], values(9, 6, 5, 8, dtype=dtype).to(device).requires_grad_()
    grad = values(*input.shape, dtype=dtype, seed=1).to(device)
    expected = with_gradient(lambda x: reference.portable_dropout(x, 0.3, 8, **options), input, grad)
    assert_same(with_gradient(lambda x: function(x, 0.3, True, key=8), input, grad), expected)
    if form not in ("drop_path", "unscaled"):
        assert_same(with_gradient(lambda x: function(x.clone(), 0.3, True, True, key=8), input, grad), expected)


@every_form
def test_only_the_key_is_saved(device, form):
    input = leaf(9, 6, 5, 8).to(device)
    assert [each.shape for each in saved_by(lambda: FORMS[form][0](input, 0.3, True))] == [(1,)]


@every_form
def test_eval_p_0_and_empty_give_the_input_itself(form):
    function, input, empty, state = FORMS[form][0], values(2, 3, 4, 5), values(0, 3, 4, 5), rng_state()
    assert function(input, 0.5, False) is function(input, 0.0, True) is input
    assert function(empty, 0.5, True) is empty
    assert_same(rng_state(), state)


@pytest.mark.parametrize("p", [0.1, 1.0])
def test_dropped_infinities_become_nan(device, p):
    output = functional.dropout(
        torch.tensor([math.inf, -math.inf, math.nan, -1], device=device).repeat(99, 1), p, key=1
    )
    dropped = ~reference.portable_keep((99, 4), p, 1)
    assert_same(output[:, :2].isnan(), dropped[:, :2])
    assert output[:, 2].isnan().all() and output[:, 3].signbit().all()


def test_alpha_dropout_keeps_mean_and_deviation_and_survives_p_1():
    output = functional.alpha_dropout(values(1_000_000), 0.2, True)
    assert abs(output.mean()) < 0.01 and abs(output.std() - 1) < 0.01
    assert not functional.alpha_dropout(values(64), 1.0, True).any()


def test_without_a_key_it_follows_manual_seed(device):
    def calls(seed):
        torch.manual_seed(seed)
        return [tuple(functional.dropout(values(99).to(device)).tolist()) for _ in range(2)]

    assert calls(7) == calls(7)
    assert len({*calls(7), *calls(7 + 2**31), *calls(2**64 - 1)}) == 6


def test_a_generator_or_a_key_spares_the_default_generator():
    generator, state = torch.Generator(DEVICE), rng_state()
    first, again = (functional.dropout(values(99), generator=generator.manual_seed(3)) for _ in range(2))
    assert torch.equal(first, again) and not torch.equal(first, functional.dropout(values(99), generator=generator))
    functional.dropout(values(99), key=1)
    assert_same(rng_state(), state)


@pytest.mark.parametrize("key", [np.int32(-7), np.int64(2**40), np.uint64(2**64 - 1)], ids=repr)
def test_a_numpy_integer_is_a_key(device, key):
    input = values(99).to(device)
    assert_same(functional.dropout(input, key=key), reference.portable_dropout(input, 0.5, int(key)))
    assert_same(functional.keep_mask((99,), 0.5, key, device=device), reference.portable_keep((99,), 0.5, int(key)))


def test_a_setting_in_a_tensor_is_read_on_every_call():
    input, flag = values(99), torch.tensor(True, device=DEVICE)
    assert (functional.fused_dropout(input, 0.5, flag, activation="linear") == 0).any()
    assert_same(functional.fused_dropout(input, 0.5, flag.logical_not_(), activation="linear"), input)


def test_stepping_a_key_tensor_before_backward_is_safe(device):
    input, key = leaf(99).to(device), torch.tensor(3, device=device)
    output = functional.dropout(input, key=key)
    key += 1
    assert_same(torch.autograd.grad(output.sum(), input)[0], reference.portable_keep((99,), 0.5, 3) * 2.0)


def test_plain_operations_take_bounded_memory(no_kernels):
    input = torch.ones(16 * CPU_SLAB + 3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        output = functional.dropout(input, inplace=True, key=1)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 9 * CPU_SLAB
    assert_same(output != 0, reference.portable_keep(input.shape, 0.5, 1))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"p": -0.1}, ValueError, "^p "),
        ({"p": 1.5}, ValueError, "^p "),
        ({"p": math.nan}, ValueError, "^p "),
        ({"p": "0.5"}, TypeError, "^p "),
        ({"key": 1.0}, TypeError, "^key"),
        ({"key": True}, TypeError, "^key"),
        ({"key": torch.zeros(1)}, TypeError, "^key"),
        ({"key": torch.zeros(2, dtype=torch.int64)}, ValueError, "^key must have one element"),
        ({"key": torch.zeros(1, dtype=torch.int64, device="meta")}, ValueError, "^key is on meta"),
        ({"key": 1, "generator": torch.Generator()}, ValueError, "key or generator"),
        ({"generator": 1}, TypeError, "^generator"),
        ({"shared_dims": (1, -1)}, ValueError, "^shared_dims.*repeats"),
        ({"shared_dims": (2,)}, ValueError, "^shared_dims.*out of range"),
        ({"shared_dims": (0.0,)}, TypeError, "^shared_dims"),
    ],
)
def test_a_bad_argument_is_named_before_anything_changes(training, options, error, message):
    assert_refused(
        error, message, lambda x: functional.dropout(x, training=training, inplace=True, **options), values(4, 8)
    )


def test_a_bad_input_is_named_before_anything_changes():
    in_place = functools.partial(functional.dropout, inplace=True)
    assert_refused(TypeError, "^input", in_place, values(8).long())
    assert_refused(ValueError, "^input needs at least 2", functional.feature_dropout, values(8))
    assert_refused(RuntimeError, "leaf", in_place, leaf(8))
    assert_refused(RuntimeError, "more than one element", in_place, values(1).expand(8))
    with pytest.raises(ValueError, match=r"^shape"):
        functional.keep_mask((-1,), 0.5, 1)
    with pytest.raises(TypeError, match=r"^key"):
        functional.keep_mask((1,), 0.5, None)
