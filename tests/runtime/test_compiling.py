"""Kernels are compiled side by side, but for the part that runs in Python."""

import threading

import pytest
import triton

from gems_dropout.runtime import compiling, progress
from gems_dropout.runtime.plan import Launch

pytestmark = pytest.mark.once


def test_only_the_front_ends_take_turns_and_no_thread_is_left(monkeypatch):
    class Source:
        def __init__(self, kernel, *signature):
            self.kernel = kernel

        def make_ir(self):
            assert in_python.acquire(blocking=False) and not threading.Event().wait(0.01)
            in_python.release()

    def compile(source, **options):
        source.make_ir()
        all_are_past_it.wait(timeout=60)
        return 6 // source.kernel.number

    in_python, all_are_past_it, threads = threading.Lock(), threading.Barrier(3), threading.enumerate()
    monkeypatch.setattr(triton.compiler, "ASTSource", Source)
    monkeypatch.setattr(triton, "compile", compile)
    launches = [Launch(type("Kernel", (), {"arg_names": (), "number": at}), (1, 1), ()) for at in range(3)]
    waits = progress.waits_begun
    assert compiling.compile_side_by_side(launches, gpu=None) == [None, 6, 3]
    assert set(threading.enumerate()) <= set(threads) and progress.waits_begun == waits + 3
