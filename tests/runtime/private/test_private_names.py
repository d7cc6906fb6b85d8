"""The private names of PyTorch and Triton are there, and their absence would do no harm."""

import inspect
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from triton.runtime import interpreter

from gems_dropout.explicit import partitioner
from gems_dropout.runtime.private import inductor_private, torch_private, triton_private
from helpers import ON_GPU, leaf, output_of, values


def test_this_pytorch_has_every_name():
    assert [name for name in torch_private.missing if torch.cuda._is_compiled() or "_cuda_" not in name] == []
    assert torch_private.CAN_INSPECT_CALLS


def test_this_inductor_has_every_name():
    assert inductor_private.missing_names() == []


def test_a_storages_owners_are_counted():
    tensor = values(8)
    storage, view = tensor.untyped_storage(), tensor[1:]
    assert not torch_private.has_one_tensor(storage)
    del view
    assert torch_private.has_one_tensor(storage)


def test_an_ops_arguments_are_named():
    op = torch.ops.aten.add_.Tensor
    assert torch_private.named_arguments(op, (3,), {"other": 4}) == {"self": 3, "other": 4, "alpha": 1}
    assert torch_private.written_arguments(op) == ["self"]


def test_without_a_name_the_backend_hands_back_and_the_explicit_api_works():
    program = """
import torch
del torch._C._autograd._get_creation_meta
import gems_dropout
x = torch.ones(32, device=gems_dropout.device, requires_grad=True)
def results():
    torch.manual_seed(1)
    y = torch.dropout(x, 0.5, True)
    return torch.stack([y, *torch.autograd.grad(y.sum(), x)])
expected = results()
with gems_dropout.use_gems(min_elements=0), gems_dropout.recompute_outputs():
    print(torch.equal(results(), expected), gems_dropout.stats()["dropout"].triton_calls)
gems_dropout.functional.dropout(x, key=0).sum().backward()
print(*[int(value) // 2 for value in x.grad], sep="")
"""
    assert output_of("-c", program) == "True 0\n01111010000010101111001011101010\n"


def test_without_tritons_names_a_launch_takes_the_public_route():
    calls = []
    compiled = {(1, 1, 1): None, (3, 2, 1): lambda *arguments, stream: calls.append((arguments, stream))}
    assert triton_private.load(compiled, 2) is None
    triton_private.runner(compiled, (3, 2))(9, ("a", "b"))
    assert calls == [(("a", "b"), 9)]


@pytest.mark.parametrize("how", ["chained", "assigned"])
def test_a_launch_hook_trips_a_wire(how):
    def is_tripped():
        return any(len(container) != size for container, size in wires)

    wires, knobs = triton_private.hook_tripwires(), triton.knobs.runtime
    assert not is_tripped() and not triton_private.launches_are_hooked()
    with knobs.scope():
        if how == "assigned":
            knobs.launch_exit_hook = print
        else:
            knobs.launch_exit_hook.add(print)
        assert is_tripped() and triton_private.launches_are_hooked()
        if how == "chained":
            knobs.launch_exit_hook.remove(print)


def test_a_checkpoint_shows_its_frame():
    seen = []
    output = checkpoint(
        lambda x: seen.append(torch_private.checkpoint_frame()) or x.sin(), leaf(8), use_reentrant=False
    )
    output.sum().backward()
    assert seen == [(seen[0][0], False), (seen[0][0], True)] and callable(seen[0][0].recompute_fn)
    assert torch_private.checkpoint_frame() == (None, False)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_each_kind_of_hook_shows(kind):
    def is_only_forward():
        return not (torch_private.has_hooks(module) or any(torch_private.GLOBAL_HOOKS))

    module, everywhere = torch.nn.Tanh(), torch.nn.modules.module
    for register in getattr(module, f"register_{kind}_hook"), getattr(everywhere, f"register_module_{kind}_hook"):
        assert is_only_forward()
        with register(print):
            assert not is_only_forward()
    assert torch.nn.Module.__call__ is torch_private.MODULE_CALL


def test_a_compiled_module_shows():
    plain, in_place = torch.nn.Tanh(), torch.nn.Tanh()
    in_place.compile()
    assert [*map(torch_private.is_compiled, (plain, in_place, torch.compile(plain)))] == [False, True, True]


def test_the_end_of_a_recomputation_is_known():
    seen = []

    def block(x):
        try:
            return x.sin()
        except Exception as error:
            seen.append(torch_private.ends_recomputation(error))
            raise

    checkpoint(block, leaf(8), use_reentrant=False).sum().backward()
    assert seen == [True] and not torch_private.ends_recomputation(RuntimeError())


def test_a_modules_members_are_where_we_look():
    module = torch.nn.BatchNorm1d(2)
    module.child, own = torch.nn.Tanh(), vars(module)
    assert own[torch_private.PARAMETERS]["bias"] is module.bias and own[torch_private.CHILDREN] == {
        "child": module.child
    }


def test_builtins_are_pytorchs_own_functions():
    found = map(torch_private.builtin, ("torch.relu", "F.linear", "Tensor.__add__"))
    assert [*map(id, found)] == [*map(id, (torch.relu, torch.nn.functional.linear, torch.Tensor.__add__))]


def test_dispatch_modes_can_be_removed_for_a_while():
    with torch_private.dispatch_mode(lambda op, *arguments, **keywords: op(*arguments, **keywords)):
        with torch_private.dispatch_modes_removed():
            assert torch_private.is_plain_thread()
        assert not torch_private.is_plain_thread()


def test_function_modes_show_except_the_default_device():
    with torch.device("cpu"):
        assert not torch_private.has_function_mode()
        with torch.overrides.BaseTorchFunctionMode():
            assert torch_private.has_function_mode()


def test_ops_that_save_their_result_are_known():
    input = leaf(8)
    assert [torch_private.producer_saves(each) for each in (input.softmax(0), input.relu(), input + 1, input)] == [
        1,
        1,
        0,
        0,
    ]


def test_without_the_partitioners_function_a_memory_budget_is_refused(monkeypatch):
    monkeypatch.delattr("torch._functorch.partitioners.choose_saved_values_set")
    monkeypatch.setattr(partitioner, "_saves_keys", partitioner._saves_keys.__wrapped__)
    partitioner.always_save_keys()
    with torch._functorch.config.patch(activation_memory_budget=0.5), pytest.raises(RuntimeError, match="below 1"):
        partitioner.always_save_keys()


def test_a_replica_is_known():
    module = torch.nn.Dropout()
    assert [torch_private.is_replica(each) for each in (module, module._replicate_for_data_parallel())] == [0, 1]


def test_gpus_are_counted_as_pytorch_counts_them():
    assert torch_private.gpu_count_without_driver() in (-1, torch.cuda.device_count())


def test_a_thread_that_waits_for_backward_is_known():
    caller, input = threading.get_ident(), leaf(4)
    seen = [torch_private.waits_for_backward(sys._getframe())]

    def look(grad):
        frame = sys._current_frames()[caller] if ON_GPU else sys._getframe(1)  # A CPU's backward has no thread.
        seen.append(torch_private.waits_for_backward(frame))

    input.register_hook(look)
    input.sum().backward()
    assert seen == [False, True]


def test_an_assertion_carries_its_message():
    torch_private.assert_on_device(torch.tensor(True), "unused")
    with pytest.raises(RuntimeError, match="the message"):
        torch_private.assert_on_device(torch.tensor(False), "the message")


def test_a_backward_tells_whether_it_may_ask_for_any_gradient():
    input, seen = leaf(2), []
    total = input.sum()
    total.grad_fn.register_hook(lambda *grads: seen.append(torch_private.is_plain_backward()))
    total.backward()
    torch.autograd.grad(total, input)
    assert seen == [True, False]


def test_a_tensors_hooks_can_be_seen_before_there_are_any():
    doubled, seen = leaf(2) * 2, []
    hooks = torch_private.future_hooks(doubled)
    assert not hooks
    doubled.register_hook(seen.append)
    doubled.sum().backward()
    assert len(hooks) == len(seen) == 1


def test_a_compiled_models_parameters_are_known(compiler):
    model = torch.nn.Linear(2, 2)
    assert not torch_private.is_any_captured(model.parameters())
    compiler(model, backend="eager")(torch.ones(2))
    assert torch_private.is_any_captured(model.parameters())


def test_the_backend_that_sdpa_picks_is_named():
    operands = dict.fromkeys(("query", "key", "value"), values(8, 16))
    assert torch_private.sdpa_backend(**operands) == "MATH"
    with torch.nn.attention.sdpa_kernel([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert torch_private.sdpa_backend(**operands) is None


@pytest.mark.torchscript
def test_a_scripted_graph_shows_its_owner_and_arguments_and_can_be_run():
    module = torch.jit.script(torch.nn.Dropout(0.0))
    graph, x = module.inlined_graph, values(4)
    assert torch_private.scripted_argument_names(graph.findNode("aten::dropout")) == ["input", "p", "train"]
    assert torch.equal(torch_private.function_from_graph("copy", graph)(torch_private.scripted_owner(module), x), x)


@pytest.mark.skipif(ON_GPU, reason="Only the interpreter takes it as a Python function.")
def test_a_loops_bound_becomes_an_int():
    bound = tl.tensor(interpreter.TensorHandle(np.array([3], np.int32), tl.int32), tl.int32)
    assert triton_private.loop_bound(bound) == triton_private.loop_bound(3) == 3


def test_tritons_front_end_has_the_name_that_is_waited_for():
    assert "src.make_ir(" in inspect.getsource(triton.compile) and hasattr(triton.compiler.ASTSource, "make_ir")


def test_fake_tensors_are_told_from_real_ones():
    with torch._subclasses.FakeTensorMode():
        fake = torch.empty(1)
    assert torch_private.is_fake(fake) and not any(map(torch_private.is_fake, (torch.empty(1), None)))


class Subclass(torch.Tensor):
    pass


class FunctionMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, *call):
        return "seen"


class DispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, *call):
        return "seen"


def test_the_dispatcher_is_skipped_only_where_nothing_else_would_see_the_call():
    library = torch.library.Library("gems_dropout_test", "FRAGMENT")
    library.define("which(Tensor input) -> str")
    library.impl("which", lambda input: "dispatched", "CompositeExplicitAutograd")
    op, input = torch.ops.gems_dropout_test.which.default, torch.ones(1)
    torch_private.skip_dispatcher(op, lambda input: "direct")
    assert op(input) == "dispatched"  # Autograd would.
    with torch.no_grad():
        assert op(input) == "direct"
        assert op(input=input) == op(input.as_subclass(Subclass)) == "dispatched"
        for mode in (FunctionMode(), DispatchMode()):
            with mode:
                assert op(input) == "seen"
