"""Attention as users write it out. `tests/ops/fused/test_softmax_dropout_matmul.py` has the kernels' own tests."""

import contextlib
import copy
import itertools
import textwrap
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import gems_dropout
from attention import NAME, attention_from, operands, steps_left_to_stock
from fusing import assert_close_to, assert_faithful, patterns_run, sites, step, stock
from helpers import assert_same, captured, generator_at, replays, saved_by, values

END = "return self.drop(s.softmax(-1)) @ v"

# All of each runs in the kernel.
SPELLINGS = {
    "bare": END,
    "functions": "w = F.dropout(torch.softmax(s, dim=3), p=0.2, training=self.training)\nreturn torch.matmul(w, v)",
    "modules": "return self.drop(self.same(self.softmax(s))).matmul(v)",
    "a module made on the spot": "return self.drop(nn.Softmax(dim=-1)(s)) @ v",
    "scaled": f"s = 0.5 * s\n{END}",
    "divided": f"s = s / math.sqrt(v.size(-1))\n{END}",
    "two biases": f"""
        s = self.bias + s.mul(0.3)
        if self.padding is not None:
            s = torch.add(s, self.padding[:, :, :, : s.shape[-1]])
        {END}
    """,
    "in place": f"s = s / 3\ns += self.bias\ns.masked_fill_(self.future, -1e4)\n{END}",
    "filled": f"s = (s * 2).masked_fill(~self.future.logical_not()[:, :].bool(), float('-inf'))\n{END}",
    "filled, then added": f"s = torch.where(self.future == 0, s, torch.finfo(s.dtype).min)\ns = s + self.bias\n{END}",
    "filled with a tensor": f"""
        s = s * 2
        least = self.padding[0, 0, 0, 0]
        s = torch.where(self.future, least, s)
        {END}
    """,
    "an arithmetic mask": f"s = s * 2\ns = s + (1.0 - self.future.float()) * -10.0\n{END}",
    "cast": """
        w = F.softmax(s.float() * 2, -1, dtype=torch.float32).to(v.dtype)
        return self.drop(w).type_as(v).contiguous() @ v
    """,
    "views": """
        b, h, n, _ = s.shape
        s = s * 2
        s = s.view(-1, n, s.size(-1)) + self.bias[:1]
        s = s.view(b, h, *s.shape[-2:]) + self.padding
        assert s.dim() == 4 and not s.ndim < 4
        w = self.drop(s.reshape((b * h, n, -1)).softmax(-1))
        if w.size() != (b * h, n, v.size(2)):
            raise ValueError(f"{w.size()}")
        return torch.bmm(w, v.flatten(0, 1))
    """,
    "einsum": "return torch.einsum('b h i j, b h j d -> b h i d', self.drop(s.softmax(-1)), v)",
    "shared values": "return self.drop(s.softmax(-1)) @ v[:, :1]",
    "branches": """
        if self.training and self.bias is None:
            w = self.unknown(s)
        else:
            w = s.softmax(-1)
        if self.drop is not None:
            w = self.drop(w)
        return self.same((w @ v).relu())
    """,
    "a test that reads nothing": f"s = s * 2\nif torch.jit.is_scripting():\n    s = s * 3\n{END}",
    "weights": "w = self.drop(s.softmax(-1))\nreturn w @ v, w",
    "viewed weights": "w = self.drop(s.softmax(-1))\nseen = w.view(-1, *w.shape[2:])\nreturn w @ v, seen",
    "a function": "return attend(s, v, self.future, dropout=self.drop)",
    "a static method": "return Tools.attend(s, v, None, self.drop)",
    "a function that is picked": "function = pick(attend)\nreturn function(s, v, *[None], **{'dropout': self.drop})",
    "a function in a table": "return TABLE['plain'](s, v, None, self.drop)",
}
# The named step runs as it is written, and the rest in the kernel.
PARTLY_FOLDED = {
    "tanh": f"s = s * 2\nif self.training:\n    s = torch.tanh(s / 5) * 5\ns = s + self.bias\n{END}",
    "add_": f"s = s.clone()\ns += self.bias\ns = s / 2\n{END}",
    "add": f"s = s + self.bias + self.padding + self.bias\n{END}",
    "mul": f"s = s * self.bias\n{END}",
    "masked_fill": f"s = s.masked_fill(self.future, -9.0) * 2\n{END}",
    "div": "s = s / 2\nreturn self.drop(s.softmax(-1)) @ v, s",
    "sub": f"s = s - 2\ns = s * 2\ns = s + self.bias.exp()\n{END}",
    "mul_": f"s = s * 1\nt = s.view(s.shape)\ns *= 2\ns = t\n{END}",
}
UNFUSED = {
    "another dimension": "return self.drop(s.softmax(-2)) @ v",
    "a head mask": "w = self.drop(s.softmax(-1))\nif self.bias is not None:\n    w = w * self.bias\nreturn w @ v",
    "two dropouts": "return self.drop(self.drop(s.softmax(-1))) @ v",
    "a draw in between": "w = self.drop(s.softmax(-1))\nreturn w @ (v + torch.rand_like(v))",
    "a dropout of the values": "w = self.drop(s.softmax(-1))\nreturn w @ self.drop(v)",
    "a write in between": "w = self.drop(s.softmax(-1))\nv = v.clone()\nv += 1\nreturn w @ v",
    "both weights": "w = s.softmax(-1)\nd = self.drop(w)\nreturn d @ v, w, d",
    "undropped weights": "w = (s + self.bias).softmax(-1)\nreturn self.drop(w) @ v, w",
    "a dropout on the side": """
        w = s.softmax(-1)
        d = self.drop(w)
        if self.bias is None:
            w = self.drop(w)
        return w @ v, d
    """,
    "in place": "return F.dropout(s.softmax(-1).float() * 1, 0.2, True, True) @ v",
    "more values": "return self.drop(s[0].softmax(-1)) @ v",
    "wide values": "return self.drop(s.softmax(-1)) @ v.repeat(1, 1, 1, 40)",
    "another einsum": "return torch.einsum('bhij,bhjd->bihd', self.drop(s.softmax(-1)), v)",
    "merged queries": "return self.drop(s.softmax(-1)).view(2, -1, s.size(-1)) @ v[:, 0]",
}


@pytest.fixture
def build(tmp_path):
    numbers = itertools.count()
    return lambda body: attention_from(textwrap.dedent(body), tmp_path / f"attention_{next(numbers)}.py")


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_runs_wholly_in_the_kernel(build, spelling):
    fused = assert_faithful(build(SPELLINGS[spelling]), *operands())
    assert patterns_run(fused) == {NAME} and not steps_left_to_stock(fused)


@pytest.mark.parametrize("name", PARTLY_FOLDED)
def test_a_step_that_cannot_be_folded_runs_as_written_and_the_rest_is_fused(build, name):
    fused = assert_faithful(build(PARTLY_FOLDED[name]), *operands())
    left = steps_left_to_stock(fused)
    assert patterns_run(fused) == {NAME} and name in left and "softmax" not in left


@pytest.mark.parametrize("name", UNFUSED)
def test_what_the_kernel_cannot_do_has_stocks_bits(build, launches, name):
    model = build(UNFUSED[name])
    fused = gems_dropout.fuse(copy.deepcopy(model))
    ours, theirs = (step(each, *operands(), backend=stock) for each in (fused, model))
    assert_same(
        [*ours.outputs, *ours.gradients.values(), ours.offset],
        [*theirs.outputs, *theirs.gradients.values(), theirs.offset],
    )
    assert "dropout_attention_kernel" not in launches


@pytest.mark.parametrize(
    "body",
    [
        f"s = s.masked_fill(self.future, -1e39)\n{END}",
        f"s = s.masked_fill(self.padding, 0.0)\n{END}",
        f"s = s + self.bias[:, :, :3]\n{END}",
        "return self.drop(s.softmax(-1)) @ v.half()",
        "return torch.bmm(self.drop(s.softmax(-1)), v)",
    ],
)
def test_what_stock_refuses_is_still_refused(build, body):
    with pytest.raises(RuntimeError):
        gems_dropout.fuse(build(body))(*operands())


def test_weights_that_are_written_after_their_product_run_as_written(build):
    """Stock saves them, and in a checkpoint its backward then reads what was written."""

    def call(model, *inputs):
        with set_checkpoint_early_stop(False):
            return checkpoint(model, *inputs, use_reentrant=False)

    model = build("w = self.drop(s.softmax(-1))\nmixed = w @ v\nreturn mixed, w.mul_(0.5)")
    assert not patterns_run(assert_faithful(model, *operands(), call=call))


def _gradient_of_weights(how, output, weights):
    if how == "grad":
        return torch.autograd.grad(output.square().sum(), weights)[0]
    seen = []
    weights.retain_grad() if how == "retain_grad" else weights.register_hook(seen.append)
    output.square().sum().backward()
    return seen[0] if seen else weights.grad


@pytest.mark.parametrize("how", ["retain_grad", "hook", "grad"])
def test_returned_weights_have_the_products_share_of_their_gradient(build, launches, how):
    def gradients(model):
        inputs = [each.requires_grad_() for each in operands()]
        with generator_at(3), stock():
            return _gradient_of_weights(how, *model(*inputs)), *[each.grad for each in inputs]

    model = build(SPELLINGS["weights"])
    torch.testing.assert_close(
        gradients(gems_dropout.fuse(copy.deepcopy(model))), gradients(model), rtol=1e-4, atol=1e-4
    )
    assert "dropout_attention_kernel" in launches


def test_a_hook_outlives_its_weights_and_unwatched_ones_cost_no_product(build):
    model, seen = gems_dropout.fuse(build(SPELLINGS["weights"])), []
    output, weights = model(*[each.requires_grad_() for each in operands()])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output.sum().backward(retain_graph=True)
    assert "aten::matmul" not in {each.name for each in profile.events()}
    weights.register_hook(seen.append)
    weights = weakref.ref(weights)
    output.sum().backward()
    assert weights() is None and seen[0].abs().sum() > 0


@pytest.mark.parametrize("kept", ["w", "w.detach()"])
def test_weights_that_the_module_keeps_are_the_real_ones(build, kept):
    model = build(f"w = self.drop(s.softmax(-1))\nself.kept = {kept}\nreturn w @ v")
    fused = gems_dropout.fuse(copy.deepcopy(model))
    for _ in range(2):
        assert_close_to(*[step(each, *operands(), backend=stock) for each in (fused, model)])
        torch.testing.assert_close(fused.kept, model.kept)
    assert fused.kept.requires_grad == model.kept.requires_grad and patterns_run(fused) == {NAME}


def test_one_tensor_of_the_scores_size_is_saved(build):
    model = gems_dropout.fuse(build(SPELLINGS["scaled"]))
    scores, rows = (each.requires_grad_() for each in operands())
    assert sum(each.numel() >= scores.numel() for each in saved_by(lambda: model(scores, rows))) == 1


def test_weights_need_no_gradient_if_only_the_values_do(build):
    scores, rows = operands()
    output, weights = gems_dropout.fuse(build(SPELLINGS["weights"]))(scores, rows.requires_grad_())
    assert output.requires_grad and not weights.requires_grad


def test_the_program_may_write_all_that_stock_does_not_save(build):
    body = """
        s, v, bias = s.clone(), v.transpose(1, 2).contiguous().transpose(1, 2), self.bias.clone()
        out = self.drop((s * 2 + bias).softmax(-1)) @ v
        for each in (s, v, bias, out):
            each.mul_(3)
        return out
    """
    assert patterns_run(assert_faithful(build(body), *operands())) == {NAME}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("spelling", ["two biases", "weights", "a function"])
def test_checkpointing_changes_no_bit(build, spelling, reentrant):
    def gradients(call):
        inputs = [each.requires_grad_() for each in operands()]
        torch.manual_seed(3)
        result = call(*inputs)
        (result[0] if isinstance(result, tuple) else result).square().sum().backward()
        return [each.grad for each in inputs]

    model = gems_dropout.fuse(build(SPELLINGS[spelling]))
    assert_same(gradients(lambda *inputs: checkpoint(model, *inputs, use_reentrant=reentrant)), gradients(model))
    assert patterns_run(model) == {NAME}


@pytest.mark.parametrize("is_hooked_first", [False, True])
def test_a_recomputation_follows_its_forward_whatever_hooks_come_and_go(build, launches, is_hooked_first):
    model, inputs = gems_dropout.fuse(build(END)), [each.requires_grad_() for each in operands()]
    handle = model.drop.register_forward_hook(lambda *_: None) if is_hooked_first else None
    output = checkpoint(model, *inputs, use_reentrant=False)
    handle.remove() if handle else model.drop.register_forward_hook(lambda *_: None)
    output.sum().backward()
    assert ("dropout_attention_keys_kernel" in launches) != is_hooked_first


class _Mode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        return function(*arguments, **keywords or {})


class _Subclass(torch.Tensor):
    pass


def _replaced(patch, owner, name):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments, **keywords: original(*arguments, **keywords) * 2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model, patch: model.drop.register_forward_hook(lambda *_: None), "hooked"),
        (lambda model, patch: model.drop.eval(), "nothing was dropped"),
        (lambda model, patch: _replaced(patch, torch.Tensor, "softmax"), "replaced"),
        (lambda model, patch: _replaced(patch, F, "softmax"), "no pattern fits"),
        (lambda model, patch: _replaced(patch, torch.Tensor, "matmul"), "replaced"),
    ],
)
def test_each_call_looks_again(build, monkeypatch, launches, change, reason):
    model = build(SPELLINGS["modules"])
    fused = gems_dropout.fuse(copy.deepcopy(model))
    for each in (model, fused):
        change(each, monkeypatch)
    assert_close_to(*[step(each, *operands(), backend=stock) for each in (fused, model)])
    assert reason in sites(fused)[""].reason and "dropout_attention_kernel" not in launches


@pytest.mark.parametrize(("mode", "kind"), [(_Mode, torch.Tensor), (contextlib.nullcontext, _Subclass)])
def test_modes_and_subclasses_see_every_step(build, mode, kind):
    model = gems_dropout.fuse(build(END))
    with mode():
        model(*[each.as_subclass(kind) for each in operands()])
    assert ("mode" if mode is _Mode else "not plain") in sites(model)[""].reason


def test_a_function_whose_code_or_defaults_change_runs_as_it_is_now(build):
    model = build("return attend(s, v, None, self.drop)")
    fused, function = assert_faithful(model, *operands()), type(model).forward.__globals__["attend"]
    function.__defaults__ = (None, 3.0)
    assert_close_to(*[step(each, *operands(), backend=stock) for each in (fused, model)])
    assert patterns_run(fused) == {NAME}
    for number in range(10):
        function.__code__ = eval(f"lambda s, v, mask, dropout, scale: s.softmax(-1) * {number}").__code__
        assert_same(fused(*operands()), model(*operands()))


@pytest.mark.parametrize(
    ("shape", "chip", "reason"),
    [
        ((2**15, 1, 8, 8), {}, "of this size and number"),
        ((1, 1, 1, 8192), {}, "of this size and number"),
        ((1, 1, 8, 8), {"has_tensor_cores": False}, "below sm_80"),
        ((1, 1, 8, 8), {}, "more than 128 wide"),
    ],
)
def test_it_declines_where_stock_is_quicker(build, set_chip, shape, chip, reason):
    set_chip(**chip)
    model = gems_dropout.fuse(build(END))
    model(values(*shape), values(*shape[:2], shape[3], 256 if "wide" in reason else 1))
    assert reason in sites(model)[""].reason


@pytest.mark.gpu
@pytest.mark.native
def test_a_graph_replays_stocks_masks(build):
    def results(model):
        inputs = [each.requires_grad_() for each in operands()]
        return replays(*captured(lambda: torch.autograd.grad(model(*inputs).square().sum(), inputs)), seed=5)

    model = build(SPELLINGS["filled"])
    fused = gems_dropout.fuse(copy.deepcopy(model))
    torch.testing.assert_close(results(fused), results(model), rtol=1e-4, atol=1e-4)
    assert patterns_run(fused) == {NAME}


@pytest.mark.parametrize(
    ("dropout", "reason"),
    [("0.2, True, True", "works in place"), ("0.0 if self.training else 0.2", "nothing was dropped")],
)
def test_a_dropout_that_no_kernel_does_is_named(tmp_path, dropout, reason):
    body = f"w = s.softmax(-1)\nreturn F.dropout(w, {dropout}) @ v"
    fused = gems_dropout.fuse(attention_from(body, tmp_path / "attention.py"))
    fused(*operands())
    assert reason in sites(fused)[""].reason and not sites(fused)[""].fused_calls
