"""A wait of over two seconds shows on stderr, once for a job."""

import contextlib

import pytest

from gems_dropout.runtime import progress

pytestmark = pytest.mark.once


@pytest.fixture
def wait(monkeypatch):
    """`wait(noun, seconds)` takes that long on the module's clock. Without a noun, it is the job's own work."""

    def wait(noun, seconds):
        with progress.preparing(noun) if noun else contextlib.nullcontext():
            now[0] += seconds

    now = [1e9]
    monkeypatch.setattr(progress, "_spell", progress._Spell(0))
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    return wait


def test_short_waits_add_up_to_a_line_and_then_one_every_five_seconds(wait, capsys):
    wait("graph", 0.5)
    for _ in range(8):
        wait("kernel", 1), wait(None, 0.1)
    assert capsys.readouterr().err.splitlines() == [
        "gems_dropout: preparing for this step: 1 graph and 2 kernels so far, in 3 s",
        "gems_dropout: preparing for this step: 1 graph and 7 kernels so far, in 8 s",
    ]


def test_short_waits_far_apart_and_other_ranks_say_nothing(wait, capsys, monkeypatch):
    for _ in range(9):
        wait("kernel", 1.5), wait(None, 2)
    monkeypatch.setenv("RANK", "1")
    wait("kernel", 9)
    assert capsys.readouterr() == ("", "")


def test_one_long_wait_is_told_while_it_lasts(wait, capsys):
    with progress.preparing("graph"):
        wait(None, 2.4), progress.tick()
        assert capsys.readouterr().err == "gems_dropout: preparing for this step: 1 graph so far, in 2 s\n"
