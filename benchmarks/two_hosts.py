"""Two hosts train all three stages, one is killed, and the restarted job must match one process.

    sudo python -m benchmarks.two_hosts

A host is a network namespace with its own torchrun and two ranks. The two are joined by a virtual cable and by nothing
else, and this machine's own network is left alone. The experts are divided over both hosts. It needs Linux, root,
`unshare`, `nsenter` and `ip`.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from safetensors.numpy import load_file

import nextstate
from nextstate.data.trajectory import read_trajectories, write_trajectories

STAGES, STEPS = ("cpt", "sft", "gspo"), 6
# The balance loss counts the router's choices, and rounding can turn a tie between two experts.
TOLERANCES = {"loss": 1e-4, "grad_norm": 1e-4, "reward": 1e-4, "validation_loss": 1e-4, "balance_loss": 1e-3}
ADDRESSES = ("10.77.0.1", "10.77.0.2")
LAYOUT = ["parallel.expert=4", "parallel.context=2", "parallel.recompute=selective"]
SMALL = [
    "data={vocab_size=1000, max_tokens=100, pools={cpt=3, sft=3, rl=2, test=1}}",
    "model.shape={num_experts=16, num_experts_per_tok=2, num_hidden_layers=2, max_position_embeddings=4096}",
    "model.shape.full_attention_interval=2",
    "cpt.batch_tokens=500",
    "gspo={prompts=6, minibatches=2, max_new_tokens=24}",
    "eval={trajectories=4, sampled_trajectories=2, log_turns=0, max_new_tokens=24}",
    "validation={trajectories=4, turns=4}",
    *(f"{stage}={{steps={STEPS}, checkpoint_every=2, validate_every=3, learning_rate=1e-3}}" for stage in STAGES),
    *(f"{stage}={{keep_best=false, patience=0}}" for stage in STAGES),
]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def command(verb: str, out: Path, *settings: str) -> list[str]:
    return ["-m", "nextstate", *verb.split(), "smoke", *(f"--set={each}" for each in settings), f"--out={out}"]


def inside(host: int) -> list[str]:
    return ["nsenter", f"--target={host}", "--net"]


@contextmanager
def two_hosts() -> Iterator[list[int]]:
    """Yield the process that holds each namespace."""
    holders = [subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=-1, stdout=-1) for _ in "ab"]
    try:
        assert all(each.stdout and each.stdout.readline() for each in holders), "cannot make a network namespace"
        hosts = [each.pid for each in holders]
        cable = f"ip link add cable type veth peer name cable netns {hosts[1]}"
        subprocess.run([*inside(hosts[0]), *cable.split()], check=True)
        for host, address in zip(hosts, ADDRESSES, strict=True):
            setup = f"ip address add {address}/24 dev cable && ip link set cable up && ip link set lo up"
            subprocess.run([*inside(host), "sh", "-c", setup], check=True)
        yield hosts
    finally:
        for each in holders:
            each.communicate()


def kill(launcher: subprocess.Popen) -> None:
    """Kill a host's torchrun and its ranks at once, as a power cut would."""
    with suppress(psutil.NoSuchProcess):
        for process in [top := psutil.Process(launcher.pid), *top.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def job(hosts: list[int], words: list[str], log: Path) -> Iterator[list[subprocess.Popen]]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    with log.open("a") as output:
        launchers = [
            subprocess.Popen(
                [*inside(host), *torchrun, f"--node-rank={number}", f"--master-addr={ADDRESSES[0]}", *words],
                env=ONE_THREAD | {"GLOO_SOCKET_IFNAME": "cable"},
                stdout=output,
                stderr=output,
            )
            for number, host in enumerate(hosts)
        ]
    try:
        yield launchers
    except BaseException:
        print(log.read_text()[-6000:], file=sys.stderr)
        raise
    finally:
        for each in launchers:
            if each.poll() is None:
                kill(each)


def logged(run: Path, stage: str) -> list[dict[str, float]]:
    file = run / stage / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def compare(run: Path, expected: Path) -> bool:
    """Print each stage's largest differences, and return whether all are within the tolerance."""
    within = []
    for stage in STAGES:
        ours, theirs = logged(run, stage), logged(expected, stage)
        assert [line["step"] for line in ours] == list(range(STEPS + 1)), f"{stage} did not log each step once"
        assert {line["ranks"] for line in ours[1:]} == {4}
        assert any(line.get("grad_norm") for line in theirs), f"{stage} made no update"
        differences = {
            key: max(found)
            for key in TOLERANCES
            if (
                found := [
                    abs(a[key] - b[key]) / max(1, abs(b[key])) for a, b in zip(ours, theirs, strict=True) if key in b
                ]
            )
        }
        got, wanted = (load_file(each / stage / "model/model.safetensors") for each in (run, expected))
        differences["weights"] = max(abs(got[key] - wanted[key]).max() for key in wanted)
        print(f"{stage}, largest differences:", ", ".join(f"{key} {size:.0e}" for key, size in differences.items()))
        within += [size <= TOLERANCES.get(key, 1e-4) for key, size in differences.items()]
    scores = [json.loads((each / "report.json").read_text())["stages"]["gspo"]["overall"] for each in (run, expected)]
    print(f"test score: {scores[0]:.2f} on four ranks, and {scores[1]:.2f} on one")
    return all(within) and scores[0] == scores[1]


def main(folder: Path) -> bool:
    shipped = Path(nextstate.__file__).parent / "data/corpora/terminal.jsonl.xz"
    write_trajectories(folder / "logs.jsonl", islice(read_trajectories(shipped), 150))
    small, run, log = [*SMALL, f"data.sources={folder / 'logs.jsonl'}"], folder / "two", folder / "log"
    settings = [*small, f"model.init={folder / 'base'}"]
    print("Training a start that answers in tags, so that GSPO has rewards to tell apart; then one process")
    for words in (
        command("train --stage=sft", folder / "base", *small, "sft={steps=100, learning_rate=1e-2, validate_every=0}",
                "sft.checkpoint_every=100"),
        command("run", folder / "one", *settings),
    ):  # fmt: skip
        done = subprocess.run([sys.executable, *words], env=ONE_THREAD, capture_output=True, text=True)
        assert not done.returncode, done.stderr

    words = command("run", run, *settings, *LAYOUT)
    with two_hosts() as hosts:
        with job(hosts, words, log) as (first, second):
            while not (any(run.glob("sft/checkpoints/step-*")) and len(logged(run, "sft")) > 3):
                assert first.poll() is None and second.poll() is None, "the job ended before a host was killed"
                time.sleep(0.01)
            kill(second)
            killed = time.monotonic()
            print(f"Killed the second host after step {logged(run, 'sft')[-1]['step']} of SFT")
            assert first.wait(300), "the first host did not fail"
            print(f"The first host gave up {time.monotonic() - killed:.0f} s later. Starting both again")
        with job(hosts, words, log) as launchers:
            assert [each.wait(900) for each in launchers] == [0, 0], "the restarted job failed"
    print(*(line for line in log.read_text().splitlines() if "resuming" in line), sep="\n")
    return compare(run, folder / "one")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        sys.exit(0 if main(Path(scratch)) else "The two hosts do not match one process.")
