"""`attention=True` in every mode. `tests/ops/test_scaled_dot_product_attention.py` has the results themselves."""

import contextlib
import functools
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import gems_dropout
from fusing import assert_close_to, seeded, step
from gems_dropout.rng.sdpa_streams import EfficientPattern, FlashPattern
from gems_dropout.runtime import reasons as why
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.targets import target
from gems_dropout.stock import selfcheck
from helpers import (
    DEVICE,
    IS_NATIVE,
    ON_GPU,
    assert_same,
    captured,
    leaf,
    output_of,
    reasons,
    replays,
    rng_state,
    served,
    values,
    with_gradient,
)
from sdpa import BACKENDS, NAME, by_atens_op, by_sdpa, operands, picking, serving

every_backend = pytest.mark.parametrize("backend", BACKENDS)
P = 0.3


def input():
    return leaf(2, 2, 24, 64, dtype=torch.float16)


def attend(x, p=P):
    return F.scaled_dot_product_attention(x, x * 0.5, x + 1, dropout_p=p)


def stock_calls():
    return gems_dropout.stats()[NAME].stock_calls


def test_it_is_off_unless_asked_for_and_each_switch_takes_it():
    switches = [gems_dropout.enable, functools.partial(gems_dropout.only_enable, include=[])]
    with picking("math"):
        for count, switch in enumerate(switches):
            switch(min_elements=0)
            attend(input())
            assert served(NAME) == count and NAME not in gems_dropout.all_registered_keys()
            switch(attention=True, min_elements=0)
            attend(input())
            assert served(NAME) == count + 1 and NAME in gems_dropout.all_registered_keys()
    assert not gems_dropout.all_registered_ops() and NAME in str(gems_dropout.stats())
    with pytest.raises(TypeError, match="attention must be True or False"):
        gems_dropout.use_gems(attention="yes")


@pytest.mark.native
@pytest.mark.gpu
@every_backend
@pytest.mark.parametrize("way", [by_sdpa, by_atens_op], ids=["sdpa", "aten"])
def test_a_warm_call_runs_no_python(backend, way):
    x, files = input(), set()
    with serving(), torch.autograd.set_multithreading_enabled(False):
        for profile in (None, lambda frame, event, argument: files.add(frame.f_code.co_filename)):
            sys.setprofile(profile)
            try:
                with_gradient(lambda x: way(backend, x, x, x, p=P), x)
            finally:
                sys.setprofile(None)
    assert served(NAME) == 2 and not [each for each in files if each.startswith(gems_dropout.__path__[0])]


def test_at_p_0_stock_runs_and_new_lengths_are_not_decided_anew(monkeypatch):
    expected = attend(input(), 0.0)
    with serving():
        assert_same(attend(input(), 0.0), expected)
        monkeypatch.setattr("gems_dropout.backend.attention.Declined", None)
        attend(input()[:, :, :7], 0.0)
    assert stock_calls() == {why.NOTHING_TO_DRAW: 2} and not served(NAME)


def test_each_call_is_counted_once_with_its_reason():
    def reason_for(*contexts, **settings):
        gems_dropout.reset_stats()
        with serving(**settings), contextlib.ExitStack() as stack:
            for each in contexts:
                stack.enter_context(each)
            attend(input())
        return None if served(NAME) else dict(stock_calls())

    assert reason_for(picking("math")) is None
    assert reason_for(sdpa_kernel(SDPBackend.MATH)) == {why.MATH_ALONE: 1} and served("dropout") == 1
    assert reason_for(picking("math")) is None
    assert reason_for(picking("math"), min_elements=10**6) == {why.SMALL: 1}
    assert reason_for(picking("math"), FlopCounterMode(display=False)) == {why.NOT_PLAIN: 1}
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        assert reason_for(picking("math")) == {why.NO_ATTENTION_KERNEL: 1}
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)


@pytest.mark.gpu
def test_cudnns_calls_stay_stocks_and_the_reason_says_how_to_let_us_serve():
    with serving(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        attend(input(), 0.25)
    assert stock_calls() == {why.CUDNN: 1} and "enable_cudnn_sdp(False)" in why.CUDNN and not served(NAME)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"key": values(2, 2, 40, 8)},
        lambda: {"key": values(2, 2, 40, 16).half()},
        lambda: {"attn_mask": values(20, 40).double()},
        lambda: {"attn_mask": values(20, 41)},
        lambda: {"attn_mask": values(20, 40), "is_causal": True},
        lambda: {"query": values(2, 4, 20, 16)},
        lambda: {"query": values(2, 3, 20, 16), "enable_gqa": True},
        lambda: {"dropout_p": 1.5},
    ],
)
def test_bad_input_gets_stocks_error_and_draws_nothing(options):
    arguments = dict(zip(("query", "key", "value"), operands().values(), strict=True)) | {"dropout_p": P} | options()
    with picking("math"):
        with pytest.raises(RuntimeError) as stocks:
            F.scaled_dot_product_attention(**arguments)
        state = rng_state()
        with serving(), pytest.raises(RuntimeError) as ours:
            F.scaled_dot_product_attention(**arguments)
    assert str(ours.value).splitlines()[0] == str(stocks.value).splitlines()[0] and torch.equal(rng_state(), state)


def outcome(function, *, forward=serving, backward=serving):
    torch.manual_seed(1)
    x = input()
    with forward():
        output = function(x)
    with backward():
        output.float().square().sum().backward()
    return output, x.grad, rng_state()


@every_backend
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_equals_the_plain_run(backend, reentrant):
    with picking(backend):
        assert_same(outcome(lambda x: checkpoint(attend, x, use_reentrant=reentrant)), outcome(attend))
    assert served(NAME) == 3


@every_backend
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_switch_may_go_off_before_backward(backend, is_checkpointed):
    function = functools.partial(checkpoint, attend, use_reentrant=False) if is_checkpointed else attend
    with picking(backend):
        assert_same(outcome(function, backward=contextlib.nullcontext), outcome(attend))


@pytest.mark.parametrize("backend", BACKENDS if ON_GPU else ["math"])
def test_the_switch_may_come_on_before_a_checkpoint_recomputes(backend):
    without = functools.partial(serving, attention=False)
    with picking(backend):
        mixed = outcome(
            lambda x: checkpoint(attend, x, use_reentrant=False), forward=contextlib.nullcontext if ON_GPU else without
        )
        torch.testing.assert_close(mixed, outcome(attend), rtol=2e-2, atol=5e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flash", "efficient"])
def test_selective_checkpointing(backend):
    contexts = functools.partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE
    )
    with picking(backend):
        found = outcome(lambda x: checkpoint(attend, x, use_reentrant=False, context_fn=contexts))
        assert_same(found, outcome(attend))


@every_backend
@pytest.mark.parametrize("mode", [torch.no_grad, gems_dropout.recompute_outputs])
def test_other_modes_give_the_same_output(backend, mode):
    with picking(backend), serving():
        expected = outcome(attend)[0]
        torch.manual_seed(1)
        with mode():
            assert_same(attend(input()), expected)
    assert served(NAME) == 2


@pytest.mark.parametrize("backend", BACKENDS if ON_GPU else ["math"])
def test_inference_mode_has_the_same_mask_and_the_fused_backends_are_served(backend):
    with picking(backend), serving():
        expected = outcome(attend)[0]
        torch.manual_seed(1)
        with torch.inference_mode():
            torch.testing.assert_close(attend(input()), expected, rtol=5e-3, atol=5e-3)
    assert served(NAME) == 1 + (backend != "math")


def test_transforms_get_stocks_rules():
    with picking("math"), serving():
        torch.func.grad(lambda x: attend(x).sum())(values(2, 2, 8, 16))
        torch.vmap(attend, randomness="different")(values(2, 2, 2, 8, 16))
        with torch.autograd.forward_ad.dual_level():
            dual = attend(torch.autograd.forward_ad.make_dual(values(2, 2, 8, 16), values(2, 2, 8, 16)))
            assert torch.autograd.forward_ad.unpack_dual(dual).tangent is not None
    assert not served(NAME) and why.TRANSFORM in reasons(NAME)


@pytest.mark.gpu
@every_backend
@pytest.mark.parametrize("way", [by_sdpa, by_atens_op], ids=["sdpa", "aten"])
def test_cuda_graphs_replay_stocks_fresh_masks(backend, way):
    x, grad = input(), input().detach()
    function = functools.partial(with_gradient, lambda x: way(backend, x, x, x, p=P), x, grad)
    with serving():
        graph = captured(function)
    assert served(NAME) == 1 + IS_NATIVE
    first = replays(*graph, seed=1)
    torch.manual_seed(1)
    torch.testing.assert_close(first, [list(function()) for _ in range(3)], rtol=2e-2, atol=2e-2)


@pytest.mark.gpu
@every_backend
def test_no_host_synchronisation(backend):
    x, grad = input(), input().detach()
    with serving(), picking(backend):
        attend(x)  # The self-check reads its results.
        torch.cuda.set_sync_debug_mode("error")
        try:
            with_gradient(attend, x, grad)
            with_gradient(lambda x: by_atens_op(backend, x, x, x, p=P), x, grad)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert served(NAME) == 3


@pytest.mark.once
@pytest.mark.parametrize("backend", ["flash", "efficient"])
@pytest.mark.parametrize("mode", ["default", pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_compiled_code_calls_the_fused_ops(compiler, launches, backend, mode):
    def function(x):
        return attend(x) if ON_GPU else by_atens_op(backend, x, x * 0.5, x + 1, p=P)

    # That cache's key lacks the choice of backend.
    with picking(backend), serving(), torch._functorch.config.patch(enable_autograd_cache=False):
        compiled, expected = compiler(function, fullgraph=True, dynamic=mode == "default", mode=mode), outcome(function)
        for call in range(4):
            launches.clear()
            found = outcome(compiled)
            if call != 1:  # Inductor captures in it and replays at once. `helpers._wait_for_capture` has the trouble.
                torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-2)
            assert "dropout_attention_keys_kernel" in launches or mode != "default"
    assert served(NAME) >= 3


@pytest.mark.once
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("p", [0.0, P])
def test_a_compiler_and_an_export_see_the_graphs_that_they_see_without_us(compiler, mode, p):
    class Attending(torch.nn.Module):
        def forward(self, x):
            return attend(x, p)

    def graphs():
        seen = []
        noting = aot_autograd(fw_compiler=lambda graph, _: seen.append(graph.code) or graph)
        torch.compiler.reset()
        with mode():
            compiler(Attending(), backend=noting, fullgraph=True)(input())
            return seen, torch.export.export(Attending(), (input(),)).run_decompositions().graph_module.code

    expected = graphs()
    with serving():
        assert graphs() == expected


@pytest.mark.once
def test_compiled_autograd(compiler):
    with picking("efficient"), serving():
        expected = outcome(attend)
        backward = functools.partial(torch._dynamo.compiled_autograd._enable, compiler(backend="eager"))
        assert_same(outcome(attend, backward=backward), expected)


@pytest.mark.once
@pytest.mark.parametrize("pattern", [FlashPattern, EfficientPattern])
@pytest.mark.parametrize("fault", ["threshold", "advance"])
def test_the_self_check_leaves_another_stream_to_stock(monkeypatch, pattern, fault):
    backend, right = "flash" if pattern is FlashPattern else "efficient", getattr(pattern(), fault)
    monkeypatch.setattr(selfcheck, "verdicts", {})
    monkeypatch.setattr(selfcheck, "_warned", set())
    monkeypatch.setattr(pattern, fault, lambda self, argument: right(argument) // 8 * 4)
    x, state = input(), rng_state()
    without_a_cpu_kernel = contextlib.suppress(NotImplementedError)
    with serving(), pytest.warns(RuntimeWarning, match=f"{backend} attention gives other bits"), without_a_cpu_kernel:
        found = by_atens_op(backend, x, x, x, p=P)
    assert stock_calls() == {why.MISMATCH: 1} and not served(NAME)
    if ON_GPU:
        torch.cuda.set_rng_state(state)
        assert_same(found, by_atens_op(backend, x, x, x, p=P))


@every_backend
def test_the_first_call_draws_as_later_ones_do(monkeypatch, backend):
    monkeypatch.setattr(selfcheck, "verdicts", {})
    with picking(backend):
        assert_same(outcome(attend), outcome(attend))


@pytest.mark.filterwarnings("ignore:gems_dropout. a kernel could not be compiled")
@every_backend
def test_a_backward_whose_kernel_fails_keeps_its_mask(monkeypatch, backend):
    @contextlib.contextmanager
    def failing():
        monkeypatch.setattr("gems_dropout.runtime.replayers.loaded_plan.failed_variants", set())
        monkeypatch.setattr(target, "load", lambda *_: 1 / 0)
        yield
        monkeypatch.undo()

    with picking(backend):
        found = outcome(attend, backward=failing)
        assert why.KERNEL_FAILED in reasons(NAME)
        gems_dropout.runtime.replayers.planned_function.forget_plans()
        torch.testing.assert_close(found, outcome(attend), rtol=1e-2, atol=5e-2)


@pytest.mark.once
def test_another_librarys_attention_wins():
    program = f"""
import pytest, torch, gems_dropout
gems_dropout.enable(attention=True)
theirs = torch.library.Library("aten", "IMPL")
with pytest.warns(RuntimeWarning, match="another library"):
    theirs.impl("_scaled_dot_product_flash_attention", print, "{DEVICE.type.upper()}", allow_override=False)
with pytest.raises(RuntimeError, match="attention=False"):
    gems_dropout.enable(attention=True)
print(len(gems_dropout.all_registered_keys()))
"""
    assert output_of("-c", program) == "12\n"


SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 16, "vocab_size": 32}
T5_SIZES = {"vocab_size": 32, "d_model": 16, "num_layers": 2, "num_heads": 2}
MODELS = {
    "bert": lambda: transformers.BertModel(transformers.BertConfig(**SIZES)),
    "t5": lambda: transformers.T5EncoderModel(transformers.T5Config(d_kv=32, d_ff=16, **T5_SIZES)),
    "llama": lambda: transformers.LlamaModel(
        transformers.LlamaConfig(attention_dropout=0.1, num_key_value_heads=1, use_cache=False, **SIZES)
    ),
}


@pytest.mark.once
@pytest.mark.parametrize("name", MODELS)
def test_a_model_at_its_defaults_gives_stocks_results(name):
    model, tokens = seeded(MODELS[name]), torch.arange(22, device=DEVICE).view(2, 11)
    ways = [functools.partial(serving, attention=each) for each in (True, False)]
    assert_close_to(
        *[step(model, tokens, tokens < 19, call=lambda model, x, mask: model(x, mask)[0], backend=way) for way in ways]
    )
    assert served(NAME) == 2 and not reasons(NAME)


def test_the_settings_of_a_signature_change_with_each_that_decides():
    before = torch_private.backend_settings(DEVICE.type)
    order = [SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    for context in (sdpa_kernel(order[:3]), sdpa_kernel(order, set_priority=True), torch.autocast(DEVICE.type)):
        with context:
            assert torch_private.backend_settings(DEVICE.type) != before
