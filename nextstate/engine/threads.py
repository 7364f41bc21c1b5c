"""Train on fewer CPU threads while other programs use the cores.

Threads wait for each other at every operation. So one thread that shares its core slows all of them down, to well
under the pace of a single thread.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

from nextstate.progress import notice

_WINDOW_SECONDS = 1.0


@contextmanager
def sharing_cores(device: torch.device) -> Iterator[Callable[[], None]]:
    """Yields a function to call between steps. It does nothing if `OMP_NUM_THREADS` is set, or outside Linux."""
    most = torch.get_num_threads()
    if device.type != "cpu" or most == 1 or "OMP_NUM_THREADS" in os.environ or not hasattr(os, "sched_getaffinity"):
        yield lambda: None
        return
    cores, told = os.sched_getaffinity(0), False
    since, used = time.monotonic(), _others_seconds(cores)

    def adapt() -> None:
        nonlocal since, used, told
        if (elapsed := time.monotonic() - since) < _WINDOW_SECONDS:
            return
        before, since, used = used, since + elapsed, _others_seconds(cores)
        threads = min(most, max(1, round(len(cores) - (used - before) / elapsed)))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        if threads < most and not told:
            told = True
            notice(
                f"Other programs are using the cores, so training takes fewer than {most} threads while they do. "
                "That changes its rounding: set OMP_NUM_THREADS for a run that repeats bit for bit"
            )

    try:
        yield adapt
    finally:
        torch.set_num_threads(most)


def _others_seconds(cores: set[int]) -> float:
    """The CPU time that other processes have had on these cores."""
    times = psutil.cpu_times(percpu=True)
    return sum(each.user + each.system for core, each in enumerate(times) if core in cores) - time.process_time()
