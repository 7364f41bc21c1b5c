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


def wait_briefly_for_threads() -> None:
    """Make OpenMP's threads sleep after about 0.2 ms of waiting for each other. Call it before torch is imported.

    By default they spin for milliseconds. Beside another busy program, that keeps the awaited thread off the core.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def switch_threads_often() -> None:
    """Make a thread that runs Python give way after 0.2 ms, and not after the usual 5.

    A thread that runs the model gives up the interpreter at every kernel, and would wait that long to get it back.
    """
    sys.setswitchinterval(2e-4)


def give_way() -> None:
    """Lower the priority of this thread and of those that it starts. Only Linux has a priority for each thread."""
    if sys.platform == "linux":
        os.nice(10)
