"""Kernels are compiled side by side, but for the part that runs in Python."""

import threading

import pytest
import triton

from gems_dropout import functional
from gems_dropout.runtime import compiling, progress
from gems_dropout.runtime.plan import Launch
from gems_dropout.runtime.private import triton_private
from gems_dropout.runtime.targets import target
from helpers import values

pytestmark = pytest.mark.once


def test_only_the_front_ends_take_turns_and_no_thread_is_left(monkeypatch):
    class Source:
        def __init__(self, kernel, signature, *constants):
            self.kernel, self.signature = kernel, signature

        def make_ir(self):
            assert in_python.acquire(blocking=False) and not threading.Event().wait(0.01)
            in_python.release()

    def compile(source, **options):
        source.make_ir()
        all_are_past_it.wait(timeout=60)
        return 6 // source.kernel.number

    in_python, all_are_past_it, threads = threading.Lock(), threading.Barrier(4), threading.enumerate()
    # The three have one signature, and so one launcher.
    monkeypatch.setattr(triton_private, "build_launcher", lambda source: all_are_past_it.wait(timeout=60))
    monkeypatch.setattr(triton.compiler, "ASTSource", Source)
    monkeypatch.setattr(triton, "compile", compile)
    launches = [Launch(type("Kernel", (), {"arg_names": (), "number": at}), (1, 1), ()) for at in range(3)]
    waits = progress.waits_begun
    assert compiling.compile_side_by_side(launches, gpu=None) == [None, 6, 3]
    assert set(threading.enumerate()) <= set(threads) and progress.waits_begun == waits + 3
    assert not all_are_past_it.broken


@pytest.mark.gpu
def test_loading_a_kernel_does_not_wait_for_the_c_compiler(monkeypatch, tmp_path):
    def load(*arguments):
        with triton.knobs.build.scope():
            triton.knobs.build.impl = lambda *source: pytest.fail("the launcher was not built with the kernel")
            loaded.append(real_load(*arguments))
        return loaded[-1]

    real_load, loaded = triton_private.load, []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(target, "kernels", {})
    monkeypatch.setattr(target, "_ahead", {})
    monkeypatch.setattr(triton_private, "load", load)
    functional.dropout(values(64), key=1)
    assert loaded and all(loaded)
