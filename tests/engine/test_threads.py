from types import SimpleNamespace

import psutil
import pytest
import torch

from nextstate.engine import threads
from nextstate.machine import set_thread_waiting


@pytest.mark.parametrize(("fixed", "expected"), [(False, [4, 3, 1, 4, 2]), (True, [4] * 5)])
def test_training_leaves_other_programs_their_cores_unless_the_threads_are_fixed(fixed, expected, monkeypatch, capsys):
    machine, seen = SimpleNamespace(now=0.0, others=0.0, threads=4), []
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.setattr(threads, "_others_seconds", lambda _: machine.others)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: machine.threads)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: setattr(machine, "threads", count))
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    if not fixed:
        monkeypatch.delenv("OMP_NUM_THREADS")
    with threads.sharing_cores(torch.device("cpu")) as adapt:
        for busy in (0.2, 0.9, 3.8, 0, 2):
            machine.now, machine.others = machine.now + 2, machine.others + 2 * busy
            adapt()
            seen.append(machine.threads)
    assert (seen, machine.threads) == (expected, 4)
    assert capsys.readouterr().err.count("Other programs") == (not fixed)


@pytest.mark.parametrize(
    ("training", "loads", "given", "expected"),
    [
        (True, [5, 10], {}, "1000000"),
        (True, [5, 90], {}, "10000"),
        (False, [0, 0], {}, "10000"),
        (True, [0, 0], {"GOMP_SPINCOUNT": "7"}, "7"),
        (True, [0, 0], {"OMP_WAIT_POLICY": "passive"}, None),
    ],
)
def test_threads_spin_long_only_for_training_on_an_idle_machine(training, loads, given, expected, monkeypatch):
    monkeypatch.setattr("nextstate.machine.os", SimpleNamespace(environ=(environment := dict(given))))
    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, **__: loads)
    set_thread_waiting(training)
    assert environment.get("GOMP_SPINCOUNT") == expected
