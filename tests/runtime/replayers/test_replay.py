"""What both replayers promise, whatever the op."""

import concurrent.futures
import gc
import json
import sys
import weakref

import pytest
import torch
import triton

import gems_dropout
from gems_dropout import functional
from gems_dropout.ops.common.redrawing import Keeps, Serving
from gems_dropout.rng.stock_stream import Revision
from gems_dropout.runtime.plan import H100, MAX_PLANS, Draft, TensorSpec
from gems_dropout.runtime.replayers import python_replayer
from gems_dropout.runtime.replayers.loaded_plan import LoadedPlan
from gems_dropout.runtime.replayers.native import loading
from gems_dropout.runtime.targets import target
from gems_dropout.stock import probes
from gems_dropout.stock.table import OPS
from helpers import (
    DEVICE,
    IS_NATIVE,
    ON_GPU,
    assert_like_stock,
    assert_same,
    generator_at,
    leaf,
    output_of,
    rng_state,
    served,
    values,
    with_gradient,
)


def test_a_plan_is_data_that_needs_no_tensor():
    input = TensorSpec(0, torch.bfloat16, (2**20, 8), (8, 1), needs_grad=True)
    plan = OPS["dropout"].plan(Draft(H100, DEVICE, 3), Serving(Revision.BLOCK_PER_VISIT, Keeps.DRAW), input, 0.1, True)
    (launch,), (output,) = plan.launches, plan.buffers
    assert (plan.advance, launch.grid, plan.derivative.saved) == (32, (2112, 4), ())
    assert plan.results == (output,) and output == TensorSpec(3, torch.bfloat16, (2**20, 8), (8, 1))


def our_python_in(step, monkeypatch):
    """The files of the package that run in a warm step. The interpreter's launches and seeds have to be Python."""
    step()
    if not ON_GPU:
        monkeypatch.setattr(LoadedPlan, "start", lambda loaded, at, values: None)
        monkeypatch.setattr(LoadedPlan, "reserve", lambda prepared, generator: (0, 0))
    files = []
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_globals["__name__"]))
        try:
            step()
        finally:
            sys.setprofile(None)
    return {name for name in files if name.startswith("gems_dropout")}


@pytest.mark.parametrize("name", OPS)
def test_a_warm_call_runs_no_python(backend, monkeypatch, name):
    def step():
        results = getattr(torch.ops.aten, name).default(input.clone(), *rest)
        if not OPS[name].is_legacy:
            (results[0] if name == "native_dropout" else results).sum().backward()
        torch.dropout(input, 0.5, False)

    input, *rest = probes.example_arguments(OPS[name], leaf(4, 8), 0.5)
    assert bool(our_python_in(step, monkeypatch)) != IS_NATIVE and served(name) >= 2


@pytest.mark.native
def test_the_explicit_functions_plan_nothing_when_warm(monkeypatch, launches):
    def step():
        hidden = functional.fused_dropout(functional.dropout(input, key=1), bias=bias, activation="gelu", key=2)
        functional.dropout_add_norm(hidden, input, bias, bias, key=3).sum().backward()

    input, bias = leaf(4, 8), leaf(8)
    entrances = {
        "gems_dropout.functional",
        "gems_dropout.explicit.eager",
        "gems_dropout.explicit.keyed_op",
        "gems_dropout.ops.common.structs",
        "gems_dropout.ops.fused.fused_dropout.formulas",
        "gems_dropout.ops.fused.dropout_add_norm.formulas",
        "gems_dropout.runtime.replayers.planned_function",
    }
    assert our_python_in(step, monkeypatch) == entrances and len(launches) == 16


@pytest.mark.native
@pytest.mark.once
def test_both_replayers_give_the_same_bits_and_stats():
    program = """
import contextlib, hashlib, json, torch, gems_dropout
from torch.utils.checkpoint import checkpoint
from gems_dropout import functional
def note(*tensors):
    digests.extend(hashlib.sha256(each.detach().cpu().numpy().tobytes()).hexdigest() for each in tensors)
digests, device = [], gems_dropout.device
torch.manual_seed(0)
gems_dropout.enable(min_elements=50)
for op in (torch.dropout, torch.dropout_, torch.feature_dropout, torch.alpha_dropout_, torch.native_dropout):
    for rows in (0, 2, 16):
        for p, train in ((0.3, True), (0.3, False), (0.0, True), (1.0, True), (2.0, True)):
            x = torch.randn(rows, 8, device=device, requires_grad=True)
            def call(x):
                result = op(x, p, train)
                return result[0] if op is torch.native_dropout else result
            for run in (lambda: call(x), lambda: call(x.long()), lambda: call(torch._neg_view(x * 2)).resolve_neg(),
                        lambda: checkpoint(lambda x: call(x * 2).sin(), x, use_reentrant=False)):
                with contextlib.suppress(RuntimeError):
                    y = run()
                    note(y, *torch.autograd.grad(y.sum(), x))
x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((16, 8), 8))
y = functional.dropout_add_norm(functional.fused_dropout(functional.dropout(x), bias=bias), x, bias)
note(y, *torch.autograd.grad(y.sin().sum(), (x, bias)), torch.rand(4, device=device))
print(json.dumps([gems_dropout.runtime.is_native(), digests, {k: vars(v) for k, v in gems_dropout.stats().items()}]))
"""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        outputs = pool.map(lambda flag: output_of("-c", program, env={"GEMS_DROPOUT_NATIVE": flag}), "10")
        native, python = map(json.loads, outputs)
    assert (native[0], python[0]) == (True, False) and native[1] == python[1]
    for name in OPS:
        assert native[2][name] == python[2][name], name
    assert len(native[2]["dropout_"]["stock_calls"]) == 5 and native[2]["dropout_"]["triton_calls"]


def test_the_cache_is_bounded_and_spares_a_pending_backward(backend, monkeypatch):
    made, prepare = weakref.WeakSet(), LoadedPlan.__init__
    monkeypatch.setattr(LoadedPlan, "__init__", lambda prepared, *rest: made.add(prepared) or prepare(prepared, *rest))
    input = leaf(64)
    output = torch.dropout(input, 0.5, True)
    for length in range(2 * MAX_PLANS):
        functional.dropout(input[:1].expand(length + 1), 0.0)
    assert (loading.module.plan_count() if IS_NATIVE else len(python_replayer.plans)) == MAX_PLANS
    gc.collect()
    assert len(made) == MAX_PLANS + 1
    assert_same(torch.autograd.grad(output.sum(), input)[0], (output != 0) * 2.0)


@pytest.mark.parametrize("function", [torch.dropout, torch.feature_dropout, torch.native_dropout])
def test_running_out_of_memory_leaves_the_generator_alone(backend, function):
    with generator_at(1, 8) as generator:
        with pytest.raises(RuntimeError, match=r"out of memory|allocate memory"):
            function(values(1, 1, 1).expand(2, 4, 2**46), 0.5, True)
        assert generator.get_offset() == 8 and not served()


@pytest.mark.parametrize("function", [torch.nn.functional.dropout, functional.dropout], ids=["backend", "explicit"])
def test_a_freed_storage_is_never_read(backend, function):
    input = values(64).clone()
    input.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        function(input)


@pytest.mark.parametrize("name", ["dropout", "alpha_dropout_"])
def test_compiled_autograd_uses_each_steps_own_mask(compiler, name):
    def program(op):
        gradients = []
        for _ in range(3):
            input = leaf(8, 8)
            loss = op(input.clone(), 0.5, True).sum()
            with torch._dynamo.compiled_autograd._enable(compiler(backend="eager")):
                loss.backward()
            gradients.append(input.grad)
        return gradients

    assert_like_stock(program, name)


def test_a_profile_has_readable_names(backend):
    def step():
        return with_gradient(lambda x: functional.dropout(torch.dropout(x, 0.5, True)), leaf(64))

    step()
    with torch.profiler.profile() as profile:
        step()
        torch.cuda.synchronize() if ON_GPU else None
    expected = {"aten::dropout", "gems_dropout::dropout", "GemsDropoutBackward", *["dropout_scale_kernel"] * ON_GPU}
    assert expected <= {event.name for event in profile.events()}


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["chained", "assigned"])
def test_tritons_launch_hooks_fire_while_they_are_set(backend, how):
    def step():
        torch.manual_seed(1)
        return with_gradient(lambda x: torch.dropout(x, 0.5, True), leaf(64))

    def hook(metadata):
        names.append(metadata.get()["name"])

    names, knobs, expected = [], triton.knobs.runtime, step()
    with knobs.scope():
        if how == "assigned":
            knobs.launch_enter_hook = hook
        else:
            knobs.launch_enter_hook.add(hook)
        hooked = step()
        if how == "chained":
            knobs.launch_enter_hook.remove(hook)
    assert_same((hooked, step()), (expected, expected))
    assert names == ["dropout_scale_kernel"] * 2


@pytest.mark.gpu
def test_a_plan_owns_its_kernels(backend, monkeypatch):
    monkeypatch.setattr(target, "kernels", {})
    input = values(64)
    first = functional.dropout(input, key=1)
    (kernel,) = [weakref.ref(compiled) for compiled, _, _ in target.kernels.values()]
    target.kernels.clear()
    gc.collect()
    assert kernel() is not None
    assert_same(functional.dropout(input, key=1), first)


def test_python_reserves_in_one_step_where_pytorch_can():
    class Generator:
        device = DEVICE

        def philox_state(self, increment):
            return torch.tensor(-1), torch.tensor(increment), None

    state = rng_state()
    assert gems_dropout.runtime.philox_backend_seed_offset(7, Generator()) == (2**64 - 1, 8)
    assert_same(rng_state(), state)
