"""GSPO with one core training and one serving: what does `gspo.staleness = 1` gain in time, and cost in reward?

    python -m benchmarks.staleness prepare    trains the small model that GSPO starts from
    python -m benchmarks.staleness time       seconds a step at staleness 0 and 1, in turns
    python -m benchmarks.staleness reward     the gain over three seeds, checking the server's weights after every send

The server is `nextstate serve --rollouts`, and gets the weights by broadcast over gloo. Linux only, for the pinning.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, stdev
from unittest.mock import patch

import httpx2
import torch

from nextstate.engine.engine import Engine
from nextstate.evaluation.page import read_metrics
from nextstate.inference.updatable import checksum
from nextstate.runs.pipeline import train_one_stage
from nextstate.runs.recipe import load_recipe
from nextstate.stages.gspo.sending import WeightSender

RECIPE = Path(__file__).with_name("staleness.toml")
WARM_UP = 2  # steps that are not timed: the group is formed, and the queue fills
Metrics = dict[str, dict[int, float]]


@contextmanager
def server(model: Path, core: int) -> Iterator[str]:
    command = [
        "taskset",
        "-c",
        str(core),
        sys.executable,
        "-m",
        "nextstate",
        "serve",
        str(model),
        "--rollouts",
        "--port=0",
    ]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    ) as process:
        try:
            assert process.stderr
            yield next(found[1] for line in process.stderr if (found := re.search(r"rollouts +(http\S+)", line)))
        finally:
            process.terminate()


def train(out: Path, url: str, *settings: str) -> Metrics:
    """One GSPO stage, from the prepared model."""
    shutil.rmtree((run := out / "trial") / "gspo", ignore_errors=True)
    served = [f"model.init={out / 'start'}", f"gspo.server.urls={url}"]
    train_one_stage(load_recipe([RECIPE], [*served, *settings]), "gspo", run)
    return read_metrics(run / "gspo/metrics.jsonl")


def time_steps(out: Path, url: str, steps: int, settings: list[str]) -> None:
    """The last step is not timed either: with nothing sampled beside it, it would flatter the overlap."""
    seconds: dict[int, list[float]] = {0: [], 1: []}
    rows = []
    for staleness in (0, 1, 1, 0):
        metrics = train(out, url, *settings, f"gspo.steps={steps}", f"gspo.staleness={staleness}")
        whole, waiting, sending, tokens = (
            fmean(metrics[key][step] for step in range(WARM_UP + 1, steps))
            for key in ("seconds", "rollout_seconds", "send_seconds", "tokens")
        )
        seconds[staleness].append(whole)
        rows.append(
            f"{staleness:9} {whole:8.3f} {waiting:9.3f} {sending:8.3f} {whole - waiting - sending:9.3f} {tokens:7.0f}"
        )
    print("staleness  seconds  rollouts  sending  training  tokens", *rows, sep="\n")
    print(f"A step at staleness 1 is {fmean(seconds[0]) / fmean(seconds[1]):.2f} times as fast.")


def compare_rewards(out: Path, url: str, steps: int, seeds: int, settings: list[str]) -> None:
    send, checked = WeightSender.send, []

    def send_and_check(sender: WeightSender, engine: Engine) -> None:
        send(sender, engine)
        theirs = httpx2.post(f"{url}/weight_checker", json={"action": "checksum"}, timeout=60).json()["checksums"]
        checked.append(theirs == {name: checksum(each) for name, each in engine.model.named_parameters()})

    gains: dict[int, list[float]] = {0: [], 1: []}
    rows, fifth = [], max(1, steps // 5)
    with patch.object(WeightSender, "send", send_and_check):
        for seed in range(seeds):
            for staleness, own in gains.items():
                varied = [f"seed={seed}", f"gspo.steps={steps}", f"gspo.staleness={staleness}"]
                metrics = train(out, url, *settings, *varied)
                rewards = list(metrics["reward"].values())
                first, last, lag = fmean(rewards[:fifth]), fmean(rewards[-fifth:]), fmean(metrics["staleness"].values())
                own.append(last - first)
                rows.append(f"{seed:4} {staleness:10} {lag:9.2f} {first:12.2f} {last:11.2f} {last - first:+6.2f}")
    print("seed  staleness  mean lag  first fifth  last fifth   gain", *rows, sep="\n")
    differences = [one - zero for zero, one in zip(gains[0], gains[1], strict=True)]
    spread = f" (standard deviation {stdev(differences):.2f})" if seeds > 1 else ""
    print(f"Mean gain: {fmean(gains[0]):+.2f} at 0 and {fmean(gains[1]):+.2f} at 1.")
    print(f"The difference is {fmean(differences):+.2f}{spread}.")
    print(f"The server's weights equalled the trainer's after {sum(checked)} of {len(checked)} sends.")
    if not all(checked):
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["prepare", "time", "reward"])
    parser.add_argument("--out", type=Path, default=Path("runs/staleness"))
    parser.add_argument("--steps", type=int, help="of each run. Default: 14 for time, and 40 for reward")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="changes GSPO's recipe")
    arguments = parser.parse_args()
    out, cores = arguments.out.resolve(), sorted(os.sched_getaffinity(0))
    torch.set_num_threads(1)
    train_one_stage(load_recipe([RECIPE]), "sft", out / "start")
    if arguments.what == "prepare":
        return
    with server(out / "start", cores[-1]) as url:
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), cores[:1])
        if arguments.what == "time":
            time_steps(out, url, arguments.steps or 14, arguments.set)
        else:
            compare_rewards(out, url, arguments.steps or 40, arguments.seeds, arguments.set)


if __name__ == "__main__":
    main()
