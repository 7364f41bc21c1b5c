"""What this machine gives a process: its cores, its memory, and a folder for what can be made again."""

import os
import sys
from contextlib import suppress
from pathlib import Path


def cores() -> int:
    """Those that this process may use, which under `taskset` or Slurm are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_memory() -> int:
    """The bytes that this process can still take, within the limits that a container or Slurm has set."""
    import psutil  # slow to import, and most commands never ask

    free = psutil.virtual_memory().available
    with suppress(OSError):
        own = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip())
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # most groups have no limit
                limit, stats = int((group / "memory.max").read_text()), (group / "memory.stat").read_text().split()
                free = min(free, limit - int(stats[stats.index("anon") + 1]))
    return max(0, free)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nextstate")


def set_thread_waiting(training: bool) -> None:
    """Set how long OpenMP's threads spin for each other before they sleep. Call it before torch is imported.

    Beside another busy program, spinning keeps the awaited thread off the core, so they sleep after about 0.2 ms.
    Training on an idle machine spins for 20 ms, since in a virtual machine threads that sleep in every step run slower.
    """
    if "OMP_WAIT_POLICY" not in os.environ and "GOMP_SPINCOUNT" not in os.environ:
        os.environ["GOMP_SPINCOUNT"] = "1000000" if training and _is_idle() else "10000"


def _is_idle() -> bool:
    """Whether other programs use less than half a core."""
    import psutil

    return sum(psutil.cpu_percent(0.2, percpu=True)) < 50


def switch_threads_often() -> None:
    """Make a thread that runs Python give way after 0.2 ms, and not after the usual 5.

    A thread that runs the model gives up the interpreter at every kernel, and would wait that long to get it back.
    """
    sys.setswitchinterval(2e-4)


def give_way() -> None:
    """Lower the priority of this thread and of those that it starts. Only Linux has a priority for each thread."""
    if sys.platform == "linux":
        os.nice(10)
