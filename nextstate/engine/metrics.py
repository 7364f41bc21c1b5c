"""A stage's metrics: the JSON Lines, TensorBoard and W&B logs, FLOPs, MFU, peak memory, and profiles."""

import json
import math
import os
import resource
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from tensorboardX import SummaryWriter

from nextstate.atomic import atomic_path, write_text
from nextstate.engine.engine import BatchSize, Engine, Tree, count_tokens
from nextstate.engine.settings import LoggingSettings
from nextstate.engine.world import Ranks
from nextstate.errors import import_extra
from nextstate.model.config import ModelConfig
from nextstate.model.forest import shared_size, shared_spans
from nextstate.model.hybrid import HybridModel
from nextstate.model.weights import Shapes
from nextstate.progress import notice


class MetricsLog:
    def __init__(self, folder: Path, step: int, settings: LoggingSettings):
        """Keeps the lines up to `step`, from which the run resumes. At step 0 it keeps none."""
        self.path = folder / "metrics.jsonl"
        lines = self.path.read_bytes().splitlines() if step and self.path.exists() else []
        kept = {number: line for line in lines if (number := _step_of(line)) is not None and number <= step}
        if lost := step - len(kept.keys() - {0}):
            notice(f"warning: {self.path} is damaged, and lacks {lost:,} of the first {step:,} steps")
        write_text(self.path, "".join(line.decode() + "\n" for line in kept.values()))
        self._file = self.path.open("a", encoding="utf-8")
        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1 if step else None)
        self._wandb = None
        if settings.wandb_project:
            run = folder.resolve().parent.name
            self._wandb = import_extra("wandb", "wandb").init(
                project=settings.wandb_project, group=run, name=f"{run}-{folder.name}", job_type=folder.name, dir=folder
            )

    def write(self, step: int, metrics: dict[str, float]) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        self._file.write(json.dumps({"step": step, **finite}) + "\n")
        self._file.flush()
        for key, value in finite.items():
            if value is not None:
                self._board.add_scalar(key, value, step)
        if self._wandb:
            self._wandb.log(finite, step=step)

    def sync(self) -> None:
        """Flush the log to disk. Called before a checkpoint, so that every saved step is also logged."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        self._board.close()
        if self._wandb:
            self._wandb.finish()


def _step_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line.decode())["step"])
    except (ValueError, LookupError, TypeError):
        return None


@contextmanager
def profiled(folder: Path, step: int, settings: LoggingSettings, world: Ranks) -> Iterator[None]:
    """Write the block's Chrome trace and a table of its operators, if this step and rank are to be profiled."""
    if step not in settings.profile_steps or world.rank not in settings.profile_ranks:
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    stem = folder / "profile" / f"step-{step}-rank-{world.rank}"
    with atomic_path(stem.with_suffix(".json.gz")) as trace:
        profiler.export_chrome_trace(str(trace))
    order = "self_cpu_time_total" if world.device.type == "cpu" else "self_device_time_total"
    write_text(stem.with_suffix(".txt"), profiler.key_averages().table(sort_by=order, row_limit=40))
    notice(f"{folder.name}: profiled step {step:,} in {stem}.txt and .json.gz")


# Dense bf16 peaks from NVIDIA's data sheets. The first name that matches counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312}


def batch_size(engine: Engine, trees: Sequence[Tree]) -> BatchSize:
    """FLOPs are 0 for a model of another architecture."""
    flops = training_flops(engine.model.config, engine.shapes, trees) if isinstance(engine.model, HybridModel) else 0.0
    return BatchSize(count_tokens(trees), sum(map(shared_size, engine.units(trees))), flops)


def training_flops(config: ModelConfig, shapes: Shapes, trees: Sequence[Tree]) -> float:
    """The matrix arithmetic of one forward and backward pass. Shared prefixes count once, and recomputation never."""
    spans = [span for tree in trees for span in shared_spans(tree)]
    tokens = sum(stop - start for start, stop in spans)
    targets = sum(sample.targets for tree in trees for sample in tree)
    pairs = sum(stop * stop - start * start for start, stop in spans) / 2
    return flops_of(config, shapes, tokens, targets, pairs)


def flops_of(config: ModelConfig, shapes: Shapes, tokens: float, targets: float, pairs: float) -> float:
    """The same, from counts. `pairs` counts each query with each key that it attends to."""
    attending = sum(map(config.attends, range(config.num_hidden_layers)))
    state = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    body = config.active(shapes) - config.vocab_size * config.hidden_size * (2 - config.tie_word_embeddings)
    return 6.0 * (
        tokens * (body + 3 * state * (config.num_hidden_layers - attending))
        + targets * config.vocab_size * config.hidden_size
        + 2 * pairs * attending * config.num_attention_heads * config.head_dim
    )


def utilisation(engine: Engine, flops: float, seconds: float) -> dict[str, float]:
    """Peak memory, TFLOP/s a rank, and `mfu` if the GPU's peak rate is known."""
    device = engine.world.device
    if device.type == "cuda":
        memory, name = torch.cuda.max_memory_allocated(device), torch.cuda.get_device_name(device)
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        memory, name = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, ""
    figures = {"memory_gib": max(engine.world.gather(memory)) / 2**30}
    if flops:
        figures["tflops_per_rank"] = flops / seconds / engine.world.size / 1e12
        if peak := next((peak for known, peak in _PEAK_TFLOPS.items() if known in name), None):
            figures["mfu"] = figures["tflops_per_rank"] / peak
    return figures
