"""Dynamo's private names do what capturing needs of them."""

import contextvars
import gc
import random
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import config
from torch.utils.checkpoint import checkpoint

from gems_dropout.runtime.private import dynamo_private, torch_private

pytestmark = pytest.mark.once

INPUT = torch.arange(6.0).view(2, 3)


class Rules:
    def __init__(self, stand_ins=()):
        self.stand_ins, self.instructions, self.nodes = stand_ins, 0, []

    def seen_as(self, value):
        return next((new for old, new in self.stand_ins if old is value), value)

    def is_rate(self, name, value):
        return name.endswith("['p']")

    def takes_any_rate(self, target):
        return target is F.dropout

    def count_instruction(self):
        self.instructions += 1

    def compiled(self, module, inputs):
        self.nodes = [*module.graph.nodes]
        module.recompile()
        return module.forward


class Captured:
    def __init__(self, function, *arguments, rules=None, history=None, **keywords):
        self.function, self.rules = function, rules or Rules()
        history = dynamo_private.new_history() if history is None else history
        self.frame = dynamo_private.capture(function, arguments, keywords, self.rules, history)
        self.targets = [each.target for each in self.rules.nodes]

    def holds(self, *arguments, **keywords):
        return self.frame.holds({"function": self.function, "arguments": arguments, "keywords": keywords})

    def __call__(self, *arguments, **keywords):
        assert self.holds(*arguments, **keywords)
        return self.frame.call(self.function, arguments, keywords)


def test_the_settings_that_matter_exist():
    optional = {"enable_dynamo_decompositions", "ignore_logging_functions"}
    assert {name for name in dynamo_private.SETTINGS if not hasattr(config, name)} <= optional


def test_capturing_runs_nothing_and_the_call_replays_side_effects():
    log = []

    def logs(x):
        log.append("ran")
        return x.sin()

    captured = Captured(logs, INPUT)
    assert log == [] and captured.frame.has_side_effects and logs.__code__ in captured.frame.traced_code
    assert torch.equal(captured(INPUT), INPUT.sin()) and log == ["ran"]
    assert captured.rules.instructions > 5 and not captured.holds(INPUT.double())


def test_a_rate_is_an_input_and_other_numbers_are_not():
    captured = Captured(lambda x, p, factor: F.dropout(x, p) * factor, INPUT, p=0.1, factor=2.0)
    assert captured.holds(INPUT, p=0.7, factor=2.0) and not captured.holds(INPUT, p=0.1, factor=3.0)
    assert not captured.holds(INPUT, p=0.0, factor=2.0) and "item" not in captured.targets


def test_checking_a_rate_makes_no_tensor():
    captured = Captured(lambda x, p: F.dropout(x, p), INPUT, p=0.1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert captured.holds(INPUT, p=0.7) and not captured.holds(INPUT, p=float("nan"))
    assert [each.name for each in profile.events() if each.name.startswith("aten::")] == []


def test_a_size_that_has_changed_becomes_symbolic():
    def flatten(x):
        return x.reshape(-1)

    history = dynamo_private.new_history()
    first, second = (Captured(flatten, torch.ones(rows, 3), history=history) for rows in (2, 4))
    assert not first.holds(torch.ones(5, 3)) and second.holds(torch.ones(5, 3))
    (size,) = second.rules.nodes[-2].meta["example_value"].shape
    symbols = [each for each in second.rules.nodes if isinstance(each.meta.get("example_value"), torch.SymInt)]
    assert dynamo_private.hint(size) == 12 and set(dynamo_private.computed(size, symbols).args) == {3, symbols[0]}


def test_a_value_may_be_seen_as_another():
    hidden, unknown = object(), eval("lambda x: x.sin()", {"__name__": "json"})
    rules = Rules([(hidden, None), (unknown, lambda x: x.cos())])
    assert "cos" in Captured(lambda x: unknown(x) if hidden is None else x.tan(), INPUT, rules=rules).targets


def test_a_function_has_its_own_globals_whatever_their_name():
    scope = {"__name__": "json", "factor": 3}
    function = eval("lambda x: x * factor", scope)
    captured = Captured(function, INPUT)
    assert torch.equal(captured(INPUT), INPUT * 3)
    scope["factor"] = 4
    assert not captured.holds(INPUT)


def test_a_module_that_is_imported_anew_has_its_own_globals(monkeypatch):
    for factor in (3, 4):
        monkeypatch.setitem(sys.modules, "imported_twice", module := types.ModuleType("imported_twice"))
        module.factor = torch.tensor(factor)
        assert torch.equal(Captured(eval("lambda x: x * factor", vars(module)), INPUT)(INPUT), INPUT * factor)


def test_code_is_not_told_that_it_is_compiled():
    assert "cos" in Captured(lambda x: x.sin() if torch.compiler.is_compiling() else x.cos(), INPUT).targets


def test_a_context_variable_is_followed():
    factor = contextvars.ContextVar("factor", default=2)

    def scaled(x):
        token = factor.set(5)
        x = x * factor.get()
        factor.reset(token)
        return x * factor.get()

    captured = Captured(scaled, INPUT)
    assert torch.equal(captured(INPUT), INPUT * 10)
    factor.set(3)
    assert not captured.holds(INPUT)
    with pytest.raises(RuntimeError, match="leaves a context variable set"):
        Captured(lambda x: (factor.set(1), x.sin())[1], INPUT)


def test_a_check_may_name_a_tensor():
    def checked(x):
        torch._check(x.dim() == 2, lambda: f"{x}")
        return x.sin()

    assert "sin" in Captured(checked, INPUT).targets


def test_pythons_generator_shows_and_stays():
    before = random.getstate()
    assert Captured(lambda x: x * random.uniform(0, 1), INPUT).frame.draws_in_python and random.getstate() == before


def test_an_object_that_a_guard_names_is_known_to_have_died():
    kind = type("Kind", (), {"factor": 2})
    frame = Captured(lambda x, kind: x * kind.factor, INPUT, kind).frame
    assert not frame.dead_objects
    del kind
    gc.collect()
    assert frame.dead_objects


def test_switches_are_nodes():
    def switched(x):
        with torch.no_grad(), torch.autocast("cpu"):
            return x.sin()

    known = {dynamo_private.SET_GRAD_ENABLED, dynamo_private.ENTER_AUTOCAST, dynamo_private.EXIT_AUTOCAST}
    assert known <= set(Captured(switched, INPUT).targets)


def test_a_failure_has_a_cause_and_a_place():
    with pytest.raises(Exception, match="branching") as raised:
        Captured(lambda x: x.sin() if x.sum() > 0 else x, INPUT)
    assert "test_dynamo_private.py:" in dynamo_private.cause_of(raised.value)


def test_compiled_functions_and_higher_order_ops_are_known():
    def plain(x):
        return x

    functions = plain, torch.compile(plain), torch.compiler.disable(plain)
    assert [*map(dynamo_private.is_compiled_function, functions)] == [False, True, False]
    assert dynamo_private.is_higher_order(torch.ops.higher_order.cond) and not dynamo_private.is_higher_order(torch.sin)


def test_a_fake_mode_takes_real_tensors():
    with dynamo_private.fake_mode():
        assert (INPUT @ torch.empty(3, 2**40)).shape == (2, 2**40)


def test_a_pinned_number_is_guarded_and_a_hint_is_not():
    class Asking(Rules):
        def compiled(self, module, inputs):
            (size,) = [each for each in inputs if isinstance(each, torch.SymInt)]
            assert self.ask(size) == 4
            return super().compiled(module, inputs)

    for ask, holds in ((dynamo_private.hint, True), (dynamo_private.pinned, False)):
        rules, input = Asking(), torch.ones(4, 3)
        rules.ask = ask
        dynamo_private.allow_any_size(input, 0)
        assert Captured(lambda x: x.reshape(len(x) * 3), input, rules=rules).holds(torch.ones(5, 3)) == holds


def test_a_backend_learns_the_frame_the_modules_and_the_checkpoints(compiler):
    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(3, 3)

        def forward(self, x):
            return checkpoint(torch.sin, self.inner(x), use_reentrant=False)

    def backend(module, inputs):
        frame, nodes = dynamo_private.traced_frame(), [*module.graph.nodes]
        linear = next(each for each in nodes if each.target is F.linear)
        ((key, path),) = dynamo_private.module_paths(linear).items()
        assert key == id(model.inner) and eval(path, frame.scope) is model.inner and frame.code.co_name == "forward"
        assert eval(dynamo_private.path_of_local("self"), frame.scope) is model in torch_private.running_modules()
        assert sum(dynamo_private.is_checkpoint(each.target) for each in nodes) == 1
        example = linear.meta["example_value"]
        with dynamo_private.example_mode(example), dynamo_private.hooks_while_tracing(saved.append):
            example.sin()
        return module

    model, saved = Outer(), []
    compiler(model, backend=backend, fullgraph=True)(INPUT)
    assert len(saved) == 1 and dynamo_private.traced_frame().code is None
