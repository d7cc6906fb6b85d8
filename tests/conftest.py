"""One suite: on the GPU where there is one, and under Triton's interpreter otherwise."""

import os
import sys

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

pytest.register_assert_rewrite("accuracy", "contracts", "helpers")

import gems_dropout  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    phases=[hypothesis.Phase.generate],  # Shrinking takes minutes under the interpreter.
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gems_dropout.device == "cpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and gems_dropout.device != "cpu":
        pytest.skip("needs the interpreter")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    gems_dropout.reset_stats()
    # A line that a cache spares would count for whichever op's test ran first.
    for name, module in list(sys.modules.items()):
        if name.startswith("gems_dropout.ops."):
            for function in vars(module).values():
                getattr(function, "cache_clear", lambda: None)()
    yield
    gems_dropout.disable()


@pytest.fixture
def backend():
    gems_dropout.enable(min_elements=0)


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels that the test has launched."""
    names, launch_type = [], gems_dropout.runtime.launch.Launch
    start = launch_type.__call__

    def noting(launch, *arguments):
        names.append(launch.kernel.fn.__name__)
        start(launch, *arguments)

    monkeypatch.setattr(launch_type, "__call__", noting)
    return names


@pytest.fixture
def compiler():
    """`torch.compile`, with nothing remembered from other tests."""
    torch.compiler.reset()
    yield torch.compile
    torch.compiler.reset()


@pytest.fixture(params=["triton", "plain"])
def device(request, monkeypatch, launches):
    """Runs a test through the kernels, then through the plain operations that any other device gets."""
    if request.param == "triton":
        yield torch.device(gems_dropout.device)
        assert launches
    else:
        monkeypatch.setattr("gems_dropout.runtime.device.INTERPRETED", False)
        monkeypatch.setattr("gems_dropout.explicit.slabs.CPU_SLAB", 1000)
        yield torch.device("cpu")
        assert not launches
