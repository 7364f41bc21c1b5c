"""The one helper for tests that need several ranks."""

import multiprocessing
import os
import pickle
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

# Forked from a clean process that has done the slow imports once.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["nextstate.runs.pipeline", "torch._dynamo"])
HANG_SECONDS = 600


def _rank(rank, size, folder, work, arguments):
    from nextstate.engine.world import Ranks

    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    result = work(Ranks(rank, size), *arguments)
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(size, work, *arguments):
    """Each rank's result of `work(world, *arguments)`. `work` is a module-level function. A hang fails the test."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = torch.multiprocessing.start_processes(
            _rank, (size, folder, work, arguments), size, join=False, start_method="forkserver"
        )
        deadline = time.monotonic() + HANG_SECONDS
        try:
            while not ranks.join(timeout=5):
                assert time.monotonic() < deadline, "the ranks hang"
        finally:
            for process in ranks.processes:
                process.kill()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]
