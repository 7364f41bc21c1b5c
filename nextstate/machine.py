"""What this machine gives a process: its cores, and a folder for what can be made again."""

import os
from pathlib import Path


def cores() -> int:
    """Those that this process may use, which under `taskset` or Slurm are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nextstate")


def wait_briefly_for_threads() -> None:
    """Make OpenMP's threads sleep after about 0.2 ms of waiting for each other. Call it before torch is imported.

    By default they spin for milliseconds. Beside another busy program, that keeps the awaited thread off the core.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
