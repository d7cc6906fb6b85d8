"""One suite: on the GPU where there is one, and under Triton's interpreter otherwise.

It runs through the native replayer, or with GEMS_DROPOUT_NATIVE=0 through the Python one.
"""

import collections
import gc
import os
import sys
import uuid

import hypothesis
import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"  # Importing bitsandbytes would ask the hub for a kernel.
os.environ["OMP_NUM_THREADS"] = "1"  # For the workers: with one on each core, PyTorch's and NumPy's threads would spin.
# A graph that an earlier run has cached would spare our passes from running. Workers inherit the tag.
torch.compiler.config.cache_key_tag = os.environ.setdefault("TORCH_COMPILE_CACHE_KEY_TAG", uuid.uuid4().hex)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

pytest.register_assert_rewrite("accuracy", "adapters", "compiled_runs", "contracts", "fusing", "helpers", "sdpa")

import gems_dropout  # noqa: E402
from gems_dropout.runtime import generator  # noqa: E402
from gems_dropout.runtime.plan import AtenCall, Counter  # noqa: E402
from gems_dropout.runtime.replayers.loaded_plan import LoadedPlan  # noqa: E402
from gems_dropout.runtime.replayers.planned_function import forget_plans  # noqa: E402
from gems_dropout.runtime.targets import target  # noqa: E402

WANTS_NATIVE = os.environ.get("GEMS_DROPOUT_NATIVE") != "0"

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    phases=[hypothesis.Phase.generate],  # Shrinking takes minutes under the interpreter.
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    for file in (config.rootpath / "tests/ops").rglob("test_*.py"):
        config.addinivalue_line("markers", f"{file.stem.removeprefix('test_')}: the tests of that op")


def pytest_collection_finish():
    gc.freeze()  # The libraries' million objects would make each collection slow.
    gc.set_threshold(50_000)


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gems_dropout.device == "cpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and gems_dropout.device != "cpu":
        pytest.skip("needs the interpreter")
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    if item.get_closest_marker("native") and not WANTS_NATIVE:
        pytest.skip("needs the native replayer")


@pytest.fixture(autouse=True, scope="session")
def replayer():
    """A suite that had fallen back would pass without running any C++."""
    assert gems_dropout.runtime.is_native() == WANTS_NATIVE
    yield
    assert gems_dropout.runtime.is_native() == WANTS_NATIVE


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(generator, "has_other_threads", lambda: False)  # Those of pytest and tqdm draw nothing.
    gems_dropout.reset_stats()
    # A line that a cache spares would count for whichever op's test ran first.
    forget_plans()
    for name, module in list(sys.modules.items()):
        if name.startswith("gems_dropout.ops."):
            for function in vars(module).values():
                getattr(function, "cache_clear", lambda: None)()
    yield
    gems_dropout.disable()


@pytest.fixture
def backend():
    gems_dropout.enable(min_elements=0)


class Launches:
    """The names of the kernels and aten ops that have run, as either replayer counts them."""

    def __init__(self):
        self.counters = collections.defaultdict(Counter)

    def __iter__(self):
        return (name for name, counter in self.counters.items() for _ in range(counter.value))

    def __len__(self):
        return sum(1 for _ in self)

    def clear(self):
        for counter in self.counters.values():
            counter.value = 0


@pytest.fixture
def launches(monkeypatch):
    seen, load = Launches(), LoadedPlan.__init__

    def counting(loaded, plan, *rest):
        names = [each.name if isinstance(each, AtenCall) else each.kernel.fn.__name__ for each in plan.launches]
        tallies = [(seen.counters[name], 1) for name in names]
        load(loaded, plan._replace(tallies=(*plan.tallies, *tallies)), *rest)

    monkeypatch.setattr(LoadedPlan, "__init__", counting)
    return seen


@pytest.fixture
def set_chip(monkeypatch):
    """Makes planners see other properties of the chip."""
    chip = target.chip
    return lambda **changed: monkeypatch.setattr(target, "chip", lambda device: chip(device)._replace(**changed))


@pytest.fixture
def large_products(monkeypatch):
    """Routes the tests' small products as a real model's are."""
    monkeypatch.setattr("gems_dropout.ops.common.products.MAX_SMALL_ELEMENTS", 0)


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def no_kernels(monkeypatch):
    """CPU tensors take the plain operations that any device without Triton gets."""
    monkeypatch.setattr(target, "serves", lambda tensor: False)


@pytest.fixture
def compiler():
    """`torch.compile`, with nothing remembered from other tests."""
    from torch._inductor import config

    torch.compiler.reset()
    quick = {"cpp.simdlen": 0, "cpp.vec_isa_ok": False}  # Vector code takes the C++ compiler longer.
    # On a GPU Inductor pads a product if that wins a timing, which changes its result's strides with or without us.
    with config.patch(quick | {"shape_padding": False}):
        yield torch.compile
    torch.compiler.reset()


@pytest.fixture(params=["triton", "plain"])
def device(request, monkeypatch, launches):
    """Runs a test through the kernels, then through the plain operations that any other device gets."""
    if request.param == "triton":
        yield torch.device(gems_dropout.device)
        assert launches
    else:
        request.getfixturevalue("no_kernels")
        monkeypatch.setattr("gems_dropout.explicit.slabs.CPU_SLAB", 1000)
        yield torch.device("cpu")
        assert not launches
