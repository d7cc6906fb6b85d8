"""A fused module differs from an unfused one by a mark alone, and other tools go on working with it."""

import copy
import gc
import inspect
import io
import pickle
import traceback
import weakref

import accelerate
import cloudpickle
import pytest
import torch
from torch import nn
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import gems_dropout
from fusing import assert_close_to, assert_faithful, module_from, patterns_run, seeded, sites, step, stock
from helpers import DEVICE, assert_same, leaf, output_of, values


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.dropout, self.norm = nn.Linear(8, 8), nn.Dropout(0.3), nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 8))

    def forward(self, x):
        return self.mlp(self.norm(self.dropout(self.dense(x)) + x))


def test_no_class_is_made_and_policies_by_class_hold():
    class Registered(Block):
        def __init_subclass__(cls):
            pytest.fail("a subclass was made")

    model = gems_dropout.fuse(nn.Sequential(Registered(), Registered()))
    assert [type(each) for each in model] == [Registered] * 2 and sites(model)["0"].route == "pending"
    wrap = ModuleWrapPolicy({type(model[0])})
    assert all(wrap(each, recurse=False) for each in model)


def test_other_instances_behave_as_before():
    class Nesting(Block):
        def forward(self, x, /, *rest, scale=2, **others):
            """Its docstring."""

            class Inner:
                pass

            self.names = Inner.__qualname__, (lambda: 0).__qualname__, traceback.extract_stack()[-1].line
            return (self.dropout(x) + x) * scale * len(rest) * len(others)

    def outside():
        torch.manual_seed(0)
        output = plain(values(4, 8), 1, 2, scale=3, more=None)
        return (
            output,
            plain.names,
            inspect.getsource(plain.forward),
            inspect.signature(plain.forward),
            plain.forward.__doc__,
        )

    plain = seeded(Nesting)
    before = outside()
    assert_faithful(plain, values(4, 8), call=lambda model, x: model(x, 1, 2, scale=3, more=None))
    after = outside()
    assert_same(after[0], before[0])
    assert after[1:] == before[1:] and "has not been called" in sites(plain)[""].reason


def test_a_class_that_is_derived_twice_from_one_definition_keeps_its_two_forwards_apart():
    def wrapped(base):
        class Wrapped(base):
            def forward(self, x):
                return self.dropout(super().forward(x).sin()) + x

        return Wrapped

    assert patterns_run(assert_faithful(seeded(wrapped(wrapped(Block))), values(4, 8)))


@pytest.mark.parametrize("root", ["", "mlp"])
def test_fx_sees_the_unfused_graph(root):
    class Tabled(Block):
        def forward(self, x):
            return super().forward(x) + (nn.functional.dropout(self.table) + self.norm.weight)

    models = gems_dropout.fuse(seeded(Tabled)), seeded(Tabled)
    for each in models:
        each.table = values(8)
    ours, theirs = (torch.fx.symbolic_trace(each.get_submodule(root)) for each in models)
    assert ours.code == theirs.code


def test_preparing_for_quantisation_gives_the_unfused_graph():
    quantization = pytest.importorskip("torch.ao.quantization.quantize_fx")
    mapping = torch.ao.quantization.get_default_qat_qconfig_mapping()
    ours, theirs = (
        quantization.prepare_qat_fx(each.cpu(), mapping, (torch.ones(4, 8),))
        for each in (gems_dropout.fuse(seeded(Block)), seeded(Block))
    )
    assert ours.code == theirs.code and ours(torch.ones(4, 8)).shape == (4, 8)


def test_a_traced_module_can_itself_be_fused():
    assert patterns_run(assert_faithful(torch.fx.symbolic_trace(seeded(Block)), values(4, 8)))


def test_it_loads_with_weights_only():
    torch.save(gems_dropout.fuse(seeded(Block)), file := io.BytesIO())
    with torch.serialization.safe_globals([*{type(each) for each in Block().modules()}]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_close_to(*[step(each, values(4, 8), backend=stock) for each in (loaded, seeded(Block))])
    assert len(patterns_run(loaded)) == 2


def test_a_class_that_is_pickled_by_value_goes_on_working():
    class Local(Block):
        def forward(self, x):
            return self.dropout(x) + x

    fused = gems_dropout.fuse(seeded(Local))
    loaded = pickle.loads(cloudpickle.dumps(fused))
    assert_close_to(*[step(each, values(4, 8), backend=stock) for each in (loaded, seeded(Local))])


def test_a_replica_or_a_shallow_copy_runs_its_own_children_and_counts_with_its_module():
    model = gems_dropout.fuse(seeded(Block))
    replica, unfused = model._replicate_for_data_parallel(), seeded(Block)
    replica.norm = unfused.norm = nn.LayerNorm(8, eps=0.5, elementwise_affine=False)
    assert_close_to(*[step(each, values(4, 8), backend=stock) for each in (replica, unfused)])
    gems_dropout.fuse(copy.copy(model), exclude=["norm"])
    assert (sites(model)[""].pattern, sites(model)[""].fused_calls) == ("dropout, residual, norm", 1)


@pytest.mark.parametrize("is_hooked_first", [False, True])
def test_accelerates_hook_on_the_module_itself_leaves_it_fused(is_hooked_first):
    class Doubling(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    model, unfused = seeded(Block), accelerate.hooks.add_hook_to_module(seeded(Block), Doubling())
    ways = [gems_dropout.fuse, lambda model: accelerate.hooks.add_hook_to_module(model, Doubling())]
    for way in reversed(ways) if is_hooked_first else ways:
        way(model)
    assert_close_to(*[step(each, values(4, 8), backend=stock) for each in (model, unfused)])
    assert "dropout, residual, norm" in patterns_run(model)


def test_a_parametrised_module_is_fused():
    model = seeded(Block)
    model.gain = nn.Parameter(values(8))
    assert patterns_run(
        assert_faithful(nn.utils.parametrize.register_parametrization(model, "gain", nn.Tanh()), values(4, 8))
    )


def local_model(tmp_path):
    class Local(Block):
        def forward(self, x):
            return self.dropout(self.activate(x)) + x * (model is self)

    class Activation(nn.Module):
        owner = model = Local().to(DEVICE)

        def forward(self, input):
            return torch.relu(input)

    model = Activation.owner
    model.activate = Activation()
    return model


def global_of_its_own_file(tmp_path):
    text = f"import torch\nfrom torch import nn\n{inspect.getsource(Block)}model = Block()"
    return module_from(text, tmp_path / "script.py").model.to(DEVICE)


def normalised(normalise):
    def make(tmp_path):
        model = seeded(Block)
        for child in (model.dense, model.mlp[0]):
            normalise(child)
        return model

    return make


@pytest.mark.parametrize(
    "make",
    [
        local_model,
        global_of_its_own_file,
        normalised(nn.utils.parametrizations.weight_norm),
    ],
)
def test_a_deleted_model_is_freed(tmp_path, make):
    model = gems_dropout.fuse(make(tmp_path))
    model(leaf(4, 8)).sum().backward()
    assert sites(model)[""].fused_calls
    weights = [*map(weakref.ref, model.parameters())]
    del model
    gc.collect()
    assert not any(each() is not None for each in weights)


def test_a_fused_module_needs_no_collector_to_be_freed():
    model = gems_dropout.fuse(seeded(Block))
    model(values(4, 8))
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.interpreter
def test_ipythons_autoreload_brings_in_the_new_code(tmp_path):
    (tmp_path / "edited.py").write_text("""
import torch
class Base(torch.nn.Module):
    def forward(self, x):
        return x
class Block(Base):
    def forward(self, x):
        return 0 * (super().forward(x) + self.branch(x)) + 1
    def branch(self, x):
        return torch.nn.functional.dropout(x * 1)
""")
    program = """
import os, pathlib
from IPython.core.interactiveshell import InteractiveShell
shell, file = InteractiveShell.instance(), pathlib.Path("edited.py")
def run(cell):
    shell.run_cell(cell).raise_error()
run("%load_ext autoreload\\n%autoreload 2\\nimport edited, gems_dropout, torch")
run("model, x = gems_dropout.fuse(edited.Block()), torch.ones((1,), device=gems_dropout.device)")
show = "print('got', model.train()(x).item(), model.eval()(x).item(), gems_dropout.fusion_report(model)[0].fused_calls)"
run(show)
file.write_text(file.read_text().replace("+ 1", "+ 22"))
os.utime(file, (0, file.stat().st_mtime + 10))
run(show)
run("print('got', gems_dropout.fusion_report(model)[0].reason); _ = gems_dropout.fuse(model)")
run("print('got', model.train()(x).item(), len(gems_dropout.fusion_report(model)))")
"""
    lines = output_of("-c", program, cwd=tmp_path, env={"IPYTHONDIR": str(tmp_path)}).splitlines()
    assert [line.removeprefix("got ") for line in lines if line.startswith("got ")] == [
        "1.0 1.0 1",
        "22.0 22.0 1",
        "dropout at edited.py:10: its class's forward has been replaced. Call fuse(model) again",
        "22.0 1",
    ]


def test_a_compiled_child_of_a_fused_module_is_compiled(compiler):
    model, graphs = gems_dropout.fuse(seeded(Block)), []
    model.mlp.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    model.dense = compiler(model.dense, backend=lambda graph, inputs: graphs.append(graph) or graph)
    model(values(4, 8))
    assert graphs and "compiled" in sites(model)[""].reason


def test_fusing_another_instance_neither_breaks_a_graph_nor_keeps_it_recompiling(compiler):
    class Local(Block):
        def forward(self, x):
            return super().forward(x) + x

    compiled = compiler(seeded(Local), backend="eager", fullgraph=True)
    compiled(values(4, 8))
    gems_dropout.fuse(seeded(Local))
    compiled(values(4, 8))
    gems_dropout.fuse(seeded(Local))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(values(4, 8)).shape == (4, 8)


def test_a_forward_may_be_given_something_else_than_a_module():
    class Static(nn.Module):
        @staticmethod
        def forward(pair):
            return nn.functional.dropout(pair[0]) + pair[1]

    class Free(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x) + x

    model, x = gems_dropout.fuse(nn.ModuleList([Static(), Free()])), values(4, 8)
    assert model[0]((x, x)).shape == Free.forward(None, x).shape == (4, 8)
    assert model[1](x).shape == (4, 8) and patterns_run(model) == {"dropout, residual"}


def test_each_kind_of_parameter_is_passed_on():
    class Mangled(Block):
        def forward(self, x, /, shift=1, *rest, __gain=2, **others):
            return (
                x
                + self.dropout(x * __gain + shift) * 1
                + self.dropout(x + len(rest) * len(others)).relu()
                + (x + self.dropout(x))
            )

    for call in (lambda model, x: model(x), lambda model, x: model(x, 2, 3, _Mangled__gain=4, x=5)):
        assert patterns_run(assert_faithful(seeded(Mangled), values(4, 8), call=call))


def test_a_forward_without_source_is_fused():
    namespace = {"Block": Block}
    exec("class Typed(Block):\n def forward(self, x): return x + self.dropout(x)", namespace)
    assert patterns_run(assert_faithful(seeded(namespace["Typed"]), values(4, 8))) == {"dropout, residual"}


def test_a_scripts_class_that_is_sent_to_a_worker_is_fused_there(tmp_path):
    sending = """
import cloudpickle, torch, gems_dropout
GAIN = 2
class Block(torch.nn.Module):
    def forward(self, x):
        return x + torch.nn.functional.dropout(x * GAIN)
cloudpickle.dump(gems_dropout.fuse(Block()), open("model", "wb"))
"""
    receiving = """
import pickle, torch, gems_dropout
GAIN = 3
model = pickle.load(open("model", "rb"))
output = model(torch.ones(4, 8, device=gems_dropout.device))
print(output.max().item(), gems_dropout.fusion_report(model)[0].fused_calls)
"""
    assert [output_of("-c", each, cwd=tmp_path).strip() for each in (sending, receiving)] == ["", "5.0 1"]
