import concurrent.futures
import warnings

import pytest
import torch
import torch.nn.functional as F

import gems_dropout
from helpers import IS_NATIVE, ON_GPU, leaf, output_of, reasons, rng_state, served, values

KEY = gems_dropout.device.upper()


def is_served_now():
    before = served("dropout")
    F.dropout(values(8))
    return served("dropout") > before


def test_importing_overrides_nothing_and_enabling_leaves_cuda_alone():
    program = """
import torch, gems_dropout
assert not gems_dropout.all_registered_keys()
assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::dropout", "CUDA")
gems_dropout.enable()
assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::dropout", "CUDA")
assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::dropout", "CPU")
torch.dropout(torch.ones(8), 0.5, True)
print(torch.cuda.is_initialized(), gems_dropout.stats()["dropout"].triton_calls, gems_dropout.device)
"""
    output = output_of("-W", "error::UserWarning", "-c", program, env={"TRITON_INTERPRET": None})
    assert output == f"False 0 {gems_dropout.device}\n"


def test_switching_is_quiet_repeatable_and_nestable(capfd):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        gems_dropout.enable(min_elements=0)
        gems_dropout.enable(min_elements=0)
        with gems_dropout.use_gems(exclude=["dropout"]):
            assert not is_served_now()
            with gems_dropout.use_gems(min_elements=0):
                assert is_served_now()
            assert not is_served_now()
        assert is_served_now()
        gems_dropout.disable()
        gems_dropout.disable()
        assert not is_served_now()
    assert capfd.readouterr() == ("", "")


def test_an_exception_restores_the_earlier_state():
    gems_dropout.only_enable(include=["feature_dropout"])
    with pytest.raises(KeyError), gems_dropout.use_gems():
        raise KeyError
    assert gems_dropout.all_registered_keys() == ["feature_dropout"]


def test_dropout_also_selects_native_dropout():
    gems_dropout.only_enable(include=["dropout"])
    assert gems_dropout.all_registered_keys() == ["dropout", "native_dropout"]
    gems_dropout.enable(unused=["dropout"])
    assert len(gems_dropout.all_registered_keys()) == 10
    gems_dropout.enable()
    assert sorted(gems_dropout.all_registered_ops()) == sorted(gems_dropout.ops.__all__)


@pytest.mark.parametrize(
    ("switch", "argument"),
    [("enable", "unused"), ("only_enable", "include"), ("use_gems", "include"), ("use_gems", "exclude")],
)
def test_an_unknown_name_lists_the_valid_ones(switch, argument):
    with pytest.raises(ValueError, match=rf"{argument}.*dropuot.*feature_dropout_"):
        getattr(gems_dropout, switch)(**{argument: ["dropuot"]})
    assert gems_dropout.all_registered_keys() == []


def test_a_bad_min_elements_is_refused():
    with pytest.raises(ValueError, match="min_elements"):
        gems_dropout.enable(min_elements=-1)


def test_small_calls_go_to_stock():
    gems_dropout.enable(min_elements=9)
    assert not is_served_now() and reasons() == {"fewer elements than min_elements"}
    gems_dropout.enable(min_elements=8)
    assert is_served_now()


def test_by_default_only_the_python_replayer_on_a_gpu_hands_them_back():
    gems_dropout.enable()
    assert is_served_now() == (IS_NATIVE or not ON_GPU)


@pytest.mark.parametrize(
    ("op", "make", "reason"),
    [
        (torch.dropout, lambda: values(8).int(), "unsupported arguments"),
        (torch.dropout_, lambda: leaf(8), "cannot be written in place"),
        (torch.dropout_, lambda: values(1).expand(8), "cannot be written in place"),
    ],
)
def test_a_refused_small_call_draws_nothing(op, make, reason):
    gems_dropout.enable(min_elements=9)
    input, state = make(), rng_state()
    with pytest.raises(RuntimeError):
        op(input, 0.5, True)
    assert torch.equal(rng_state(), state) and reasons() == {reason}
    op(values(8), 0.5, True)
    assert reasons() == {reason, "fewer elements than min_elements"}


@pytest.mark.parametrize(("once", "lines"), [(False, 2), (True, 1)])
def test_record_logs_triton_calls(tmp_path, once, lines):
    log = tmp_path / "logs" / "ops.log"
    with gems_dropout.use_gems(record=True, once=once, path=log, min_elements=0):
        for training in (True, True, False):
            F.dropout2d(values(2, 3, 4, 4), training=training)
    with gems_dropout.use_gems(min_elements=0):
        assert is_served_now()
    assert [line.split(": ")[1] for line in log.read_text().splitlines()] == ["GEMS FEATURE_DROPOUT"] * lines


def test_a_block_in_every_step_keeps_the_earlier_lines(tmp_path):
    for _ in range(3):
        with gems_dropout.use_gems(record=True, path=tmp_path / "log", min_elements=0):
            F.dropout(values(8))
    assert (tmp_path / "log").read_text().count("GEMS DROPOUT") == 3


def test_stats_are_a_snapshot(backend):
    F.dropout(leaf(100))
    F.dropout(leaf(100), training=False)
    snapshot = gems_dropout.stats()["dropout"]
    gems_dropout.reset_stats()
    assert snapshot == gems_dropout.OpStats(1, {"nothing to draw": 1}, 100)
    assert gems_dropout.stats()["dropout"] == gems_dropout.OpStats()


def test_another_librarys_override_is_named_and_can_be_left_to_it():
    program = f"""
import torch, gems_dropout
theirs = torch.library.Library("aten", "IMPL")
theirs.impl("native_dropout_backward", lambda grad, mask, scale: grad + 7, "{KEY}")
try:
    gems_dropout.enable()
except RuntimeError as error:
    print("aten::native_dropout_backward" in str(error), gems_dropout.all_registered_keys())
gems_dropout.enable(unused=["native_dropout_backward"], min_elements=0)
x = torch.zeros(1, device=gems_dropout.device)
torch.dropout(x, 0.5, True)
print(gems_dropout.stats()["dropout"].triton_calls, torch.ops.aten.native_dropout_backward(x, x > 0, 1.0).item())
"""
    assert output_of("-c", program) == "True []\n1 7.0\n"


@pytest.mark.parametrize(
    ("switch", "is_on"), [(lambda: gems_dropout.enable(min_elements=0), True), (gems_dropout.disable, False)]
)
def test_another_threads_setting_outlives_this_threads_block(switch, is_on):
    gems_dropout.only_enable(include=["alpha_dropout"])
    with concurrent.futures.ThreadPoolExecutor() as pool, gems_dropout.use_gems(min_elements=0):
        pool.submit(switch).result()
        assert is_served_now() == is_on
    assert is_served_now() == is_on and len(gems_dropout.all_registered_keys()) == 12 * is_on


def test_a_setting_made_inside_a_block_ends_with_it():
    with gems_dropout.use_gems(exclude=["dropout"]):
        gems_dropout.enable(min_elements=0)
        assert is_served_now()
    assert not is_served_now()


def test_a_block_in_every_step_keeps_nothing():
    program = """
import gc, sys, tracemalloc, gems_dropout
def held_after(steps):
    for _ in range(steps):
        with gems_dropout.use_gems():
            pass
    gc.collect()
    sys._clear_type_cache()  # It holds names, up to its fixed size.
    return tracemalloc.get_traced_memory()[0]
held_after(1)
tracemalloc.start()
print(-held_after(20) + held_after(1000))
"""
    assert int(output_of("-c", program)) < 2000


def test_between_blocks_stock_runs_uncounted_and_disable_unregisters():
    program = f"""
import torch, gems_dropout
def state():
    torch.manual_seed(1)
    x = torch.ones(64, device=gems_dropout.device, requires_grad=True)
    y = torch.dropout(torch.dropout(x, 0.5, True), 0.5, False)
    return y.tolist(), y.grad_fn.name(), gems_dropout.stats(), gems_dropout.all_registered_keys()
def is_registered():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::dropout", "{KEY}")
before = state()
with gems_dropout.use_gems(min_elements=0):
    state()
gems_dropout.reset_stats()
print(state() == before, is_registered())
theirs = torch.library.Library("aten", "IMPL")
theirs.impl("native_dropout_backward", lambda grad, mask, scale: grad + 7, "{KEY}")
gems_dropout.disable()
x = torch.zeros(1, device=gems_dropout.device)
print(state() == before, is_registered(), torch.ops.aten.native_dropout_backward(x, x > 0, 1.0).item())
"""
    assert output_of("-c", program) == f"True {IS_NATIVE}\nTrue False 7.0\n"


def test_switching_thousands_of_times_while_other_threads_drop():
    program = """
import sys, threading, concurrent.futures, torch, gems_dropout
sys.setswitchinterval(1e-4)
done = threading.Event()
def work():
    x, calls = torch.ones(64, device=gems_dropout.device, requires_grad=True), 0
    while not done.is_set() or calls < 5:
        y = torch.dropout(x, 0.5, True)
        assert torch.equal(y, torch.autograd.grad(y.sum(), x)[0])
        calls += 1
def answered():
    op = gems_dropout.stats()["dropout"]
    return op.triton_calls + op.stock_calls.get(gems_dropout.runtime.reasons.OTHER_THREADS, 0)
with concurrent.futures.ThreadPoolExecutor() as pool:
    workers = [pool.submit(work) for _ in range(3)]
    switches = 0
    while switches < 3000 or (answered() < 10 and not workers[0].done()):
        gems_dropout.enable(min_elements=0)
        done.wait(1e-4)
        gems_dropout.disable()
        switches += 1
    done.set()
    print([worker.result() for worker in workers])
"""
    assert output_of("-c", program) == "[None, None, None]\n"


@pytest.mark.parametrize("key", [KEY, "Autograd" + KEY])
def test_a_later_override_wins_with_a_warning_until_it_is_gone_and_we_are_enabled_again(key):
    program = f"""
import warnings, torch, gems_dropout
from gems_dropout.backend.switch import switched_off
x = torch.zeros(1, device=gems_dropout.device)
gems_dropout.enable(min_elements=0)
theirs = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings(record=True) as caught:
    theirs.impl(torch.ops.aten.dropout.default, lambda x, p, train: x + 7, "{key}", allow_override=False)
with switched_off():
    pass
assert "calls of dropout" in str(caught[0].message)
print(torch.dropout(x, 0.5, True).item(), len(gems_dropout.all_registered_keys()))
theirs._destroy()
gems_dropout.enable(min_elements=0)
print(torch.dropout(x, 0.5, True).item(), gems_dropout.stats()["dropout"].triton_calls)
"""
    assert output_of("-c", program) == "7.0 11\n0.0 1\n"
