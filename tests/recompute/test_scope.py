import contextlib
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import gems_dropout
from gems_dropout import functional, recompute_outputs
from gems_dropout.recompute.stand_ins import StandIn
from gems_dropout.runtime.replayers.loaded_plan import LoadedPlan
from helpers import DEVICE, ON_GPU, assert_same, leaf, saved_by, values

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(params=["dropout", "feature", "alpha", "explicit"])
def drop(request):
    return {
        "dropout": lambda x: F.dropout(x, 0.3),
        "feature": lambda x: F.dropout1d(x, 0.3),
        "alpha": lambda x: F.alpha_dropout(x, 0.3, True),
        "explicit": lambda x: functional.dropout(x, 0.3),
    }[request.param]


def memory_of(tensor):
    return weakref.ref(tensor.untyped_storage())


class Attention:
    """Softmax saves dropout's input, and the matmul saves its output."""

    def __init__(self, drop, between=lambda input, output: output):
        self.drop, self.between = drop, between

    def __call__(self, scores, weight):
        input = scores.softmax(-1)
        output = self.drop(input)
        self.input, self.output = memory_of(input), memory_of(output)
        return (self.between(input, output) @ weight).square().sum()


def gradients(function, scope=recompute_outputs, after_forward=lambda loss, leaves: loss):
    torch.manual_seed(1)
    leaves = leaf(4, 8, 8), leaf(8, 8, seed=1)
    with scope():
        loss = function(*leaves)
    after_forward(loss, leaves).backward()
    return [each.grad for each in leaves]


def assert_like_plain(function, **options):
    assert_same(gradients(function, **options), gradients(function, contextlib.nullcontext, **options))


def holds_output(model, scope=recompute_outputs):
    with scope():
        loss = model(leaf(4, 8, 8), leaf(8, 8))
    return loss.requires_grad and model.output() is not None


@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x.mT, lambda x: x[1:, 2:], lambda x: x.view(-1, 8), lambda x: x.detach()],
    ids=["itself", "transposed", "sliced", "reshaped", "detached"],
)
def test_an_output_or_its_view_is_freed_and_rebuilt(drop, view):
    model = Attention(drop, lambda input, output: view(output))
    assert not holds_output(model)
    assert_like_plain(model)


def test_without_the_block_the_output_is_held(drop):
    assert holds_output(Attention(drop), contextlib.nullcontext)


def test_an_output_changed_before_the_save_is_saved_as_usual(drop):
    model = Attention(drop, lambda input, output: output.add_(1))
    assert holds_output(model)
    assert_like_plain(model)


def test_so_is_one_whose_input_has_changed(drop):
    def function(scores, weight):
        input = scores + 1
        output = drop(input)
        return input.mul_(2).sum() + (output @ weight).sum()

    assert_like_plain(function)


@pytest.mark.parametrize("changed", ["input", "output"])
def test_a_change_after_the_save_raises(drop, changed):
    with recompute_outputs():
        input = leaf(4, 8, 8) + 1
        output = drop(input)
        loss = (output @ leaf(8, 8)).sum()
    {"input": input, "output": output}[changed].mul_(2)
    with pytest.raises(RuntimeError, match=f"modified by an inplace operation: a dropout's {changed}"):
        loss.backward()


def test_other_saved_tensors_are_still_checked():
    with recompute_outputs():
        output = leaf(8).exp()
    output.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_tensor_at_a_freed_outputs_address_is_not_mistaken_for_it(drop):
    def function(scores, weight):
        loss = 0
        for _ in range(10):
            drop(scores)
            loss = loss + (torch.full_like(scores, 3) @ weight + scores).sum()
        return loss

    assert_like_plain(function)


def test_retain_graph(drop):
    assert_like_plain(Attention(drop), after_forward=lambda loss, _: loss.backward(retain_graph=True) or loss)


def test_double_backward(drop):
    def penalty(loss, leaves):
        return sum(grad.square().sum() for grad in torch.autograd.grad(loss, leaves, create_graph=True))

    assert_like_plain(Attention(drop), after_forward=penalty)


def test_autocast(drop):
    function = torch.autocast(DEVICE.type, torch.bfloat16)(lambda x, weight: (drop(x @ weight) @ weight).float().sum())
    assert_like_plain(function)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_and_outside(drop, reentrant):
    def checkpointed(function):
        return lambda *leaves: checkpoint(function, *leaves, use_reentrant=reentrant)

    model = Attention(drop)
    expected = gradients(checkpointed(model), contextlib.nullcontext)
    assert_same(gradients(checkpointed(model)), expected)
    assert_same(gradients(checkpointed(recompute_outputs()(model)), contextlib.nullcontext), expected)
    assert_like_plain(lambda x, weight: checkpointed(lambda x: (x @ weight).sum())(drop(x)))


def test_outer_hooks_see_the_saved_tensors(drop):
    def saves(scope):
        return saved_by(scope()(lambda: Attention(drop)(leaf(4, 8, 8), leaf(8, 8))))

    ours = saves(recompute_outputs)
    assert len(ours) == len(saves(torch.enable_grad))
    assert sum(torch.equal(each, values(4, 8, 8).softmax(-1)) for each in ours if each.is_floating_point()) == 2
    assert_like_plain(on_cpu(recompute_outputs()(Attention(drop))))


def on_cpu(function):
    def offloaded(*arguments):
        with torch.autograd.graph.save_on_cpu(pin_memory=ON_GPU):
            return function(*arguments)

    return offloaded


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_leaks_over_200_steps(backward):
    model, leaves, memories = Attention(F.dropout), (leaf(4, 8, 8), leaf(8, 8)), []
    gc.disable()  # Memory must not wait for the collector either.
    try:
        with recompute_outputs():
            for _ in range(200):
                loss = model(*leaves)
                if backward:
                    loss.backward()
                del loss
                memories += [model.input, model.output]
            assert not any(memory() for memory in memories)
    finally:
        gc.enable()


def test_it_holds_no_more_where_it_cannot_help(drop):
    weight = leaf(8, 8)
    with recompute_outputs():
        input = leaf(4, 8, 8) + 1  # Nothing else saves this.
        kept, wide = drop(input), leaf(4, 8, 24) + 1
        memories = memory_of(input), memory_of(wide)
        loss = (kept @ weight).sum() + (drop(wide[..., :8]) @ weight).sum()
        del input, wide
    assert not any(memory() for memory in memories)
    loss.backward()


def savings():
    ops = gems_dropout.stats().values()
    return sum(op.outputs_rebuilt for op in ops), sum(op.output_bytes_not_saved for op in ops)


def test_stats_say_what_was_rebuilt_and_what_that_saved(drop):
    gradients(Attention(drop))
    assert savings() == (1, 4 * 256)
    gradients(
        lambda scores, weight: (drop(input := scores + 1) @ weight + input).sum()
    )  # One tensor is held either way.
    assert savings() == (2, 4 * 256)
    gems_dropout.reset_stats()
    assert savings() == (0, 0)


def free(tensor):
    tensor.untyped_storage().resize_(0)


def test_an_input_freed_after_the_save_is_named(drop):
    with recompute_outputs():
        input = leaf(4, 8, 8) * 2
        loss = (drop(input) @ leaf(8, 8)).sum()
    free(input)
    with pytest.raises(RuntimeError, match=r"a dropout's input.*freed"):
        loss.backward()


@pytest.mark.parametrize("freed", ["input before the save", "output after it"])
def test_other_freeing_gives_the_right_gradient(drop, freed):
    def function(scores, weight, free=free):
        input = scores * 2
        output = drop(input)
        held.extend([input, output])
        if freed == "input before the save":
            free(input)
        loss = (output @ weight).sum()
        if freed == "output after it":
            free(output)
        return loss

    held = []
    assert_same(gradients(function), gradients(lambda *leaves: function(*leaves, free=id), contextlib.nullcontext))


CASTS = {
    "autocast": lambda output, weight: torch.autocast(DEVICE.type, torch.bfloat16)(torch.matmul)(output, weight),
    "after a reshape": lambda output, weight: output.view(-1, 8).half() @ weight.half(),
    "another layout": lambda output, weight: output.half().mT[1:].sin() + weight,
}


@pytest.mark.parametrize("cast", CASTS)
def test_a_cast_of_the_output_is_rebuilt_too(drop, cast):
    assert_like_plain(lambda scores, weight: CASTS[cast](drop(scores.softmax(-1)), weight).float().square().sum())
    assert savings() == (1, 2 * 256)


@pytest.mark.parametrize("changed", ["output", "cast", "nothing else holds the input"])
def test_a_cast_is_saved_as_usual_where_rebuilding_is_wrong_or_dearer(drop, changed):
    def function(scores, weight):
        output = drop(scores + 1 if "nothing" in changed else scores.softmax(-1))
        output.detach().add_(1) if changed == "output" else None
        cast = output.half()
        cast.detach().add_(1) if changed == "cast" else None
        return (cast @ weight.half()).float().square().sum()

    assert_like_plain(function)
    assert savings() == (0, 0)


@pytest.mark.parametrize("options", [{}, {"retain_graph": True}, {"create_graph": True}], ids=str)
@pytest.mark.parametrize("used", [50, 10])
def test_fifty_saved_slices_are_rebuilt_once_and_not_kept(options, used):
    scores, memories = leaf(50, 8), []
    with recompute_outputs():
        terms = [row.sin() for row in F.dropout(scores.softmax(-1))]
    terms[5].grad_fn.register_prehook(lambda _: memories.append(memory_of(terms[5].grad_fn._saved_self)))
    torch.autograd.grad(sum(terms[:used]).sum(), scores, **options)
    assert savings()[0] == 1
    gc.collect()
    assert "retain_graph" not in options or memories[0]() is None


def test_a_long_loop_looks_at_each_save_a_few_times(monkeypatch):
    looks, settle, steps = [], StandIn.settle, 2000
    monkeypatch.setattr(StandIn, "settle", lambda stand_in: looks.append(1) or settle(stand_in))
    monkeypatch.setattr(LoadedPlan, "start", lambda loaded, at, values: None) if F.dropout(leaf(8)).is_cpu else None
    state, outputs = leaf(8), []
    with recompute_outputs():
        for _ in range(steps):
            outputs.append(F.dropout(state.tanh()))
            state = outputs[-1].sin()
    assert steps < len(looks) < 15 * steps


def test_blocks_nest(drop):
    assert not holds_output(Attention(recompute_outputs()(drop)))


def test_min_elements_is_ignored_inside_the_block_alone():
    gems_dropout.enable(min_elements=2**20)
    model = Attention(lambda x: F.dropout(x, 0.3))
    assert not holds_output(model) and holds_output(model, contextlib.nullcontext) and not holds_output(model)
    dropout = gems_dropout.stats()["dropout"]
    assert (dropout.triton_calls, dropout.stock_calls) == (2, {"fewer elements than min_elements": 1})
