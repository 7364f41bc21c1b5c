"""Do `eval` and `prepare` take ten times as long on ten times the input?

    python -m benchmarks.growth runs/quickstart

`eval` gets one terminal episode, and `prepare` gets logs that grow in three ways. Times are CPU seconds, without
imports and after a run that warms up. `read` is the tokens that the model read as prompts, over those of the history.
"""

import argparse
import json
import random
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from nextstate.data.gathering import gather_trajectories
from nextstate.data.preparation.run import prepare
from nextstate.data.settings import DataSettings
from nextstate.data.trajectory import Trajectory, Turn, write_trajectories
from nextstate.evaluation.evaluate import EvalOptions, evaluate
from nextstate.inference.opening import open_generator
from nextstate.model import sampler
from nextstate.model.forest import Forest
from nextstate.model.loading import locate


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        work()
    return time.process_time() - start


@contextmanager
def counting_prompts() -> Iterator[list[int]]:
    """Yields the number of prompt tokens in each forward pass."""
    passes, extend = [], sampler.extend

    def counted(model, states, sequences):
        passes.append(len(Forest(list(map(np.asarray, sequences)), list(map(id, states))).tokens))
        return extend(model, states, sequences)

    with patch.object(sampler, "extend", counted):
        yield passes


def time_eval(run: str, episode: Trajectory, context: int, folder: Path) -> tuple[float, str]:
    write_trajectories(folder / "episode.jsonl", [episode])
    model = shutil.copytree(locate(run), str(folder / "model"))
    config = folder / "model" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": context}))
    options = EvalOptions(model, [str(folder / "episode.jsonl")], folder / "out", max_new_tokens=48, logs=[])
    # The baseline's index of training turns takes the same time for any episode, and would hide the growth.
    with counting_prompts() as passes, patch("nextstate.evaluation.evaluate._training_turns", return_value=None):
        seconds = cpu_seconds(partial(evaluate, options))
    history = len(open_generator(model).renderer.history(episode).tokens)
    return seconds, f"{history:,} tokens, read {sum(passes) / history:.2f}"


def time_prepare(run: str, episodes: int, turns: int, words: int, folder: Path) -> tuple[float, str]:
    draw = random.Random(0).getrandbits

    def turn() -> Turn:
        return Turn(action=f"cat {draw(32):x}", observation=" ".join(f"{draw(24):x}" for _ in range(words)))

    logs = (Trajectory(id=str(n), domain="terminal", turns=[turn() for _ in range(turns)]) for n in range(episodes))
    write_trajectories(folder / "logs.jsonl", logs)
    settings = DataSettings(sources=[str(folder / "logs.jsonl")], template="compact", max_tokens=2**30)
    seconds = cpu_seconds(partial(prepare, settings, str(locate(run)), folder / "out", seed=0))
    return seconds, f"{(folder / 'logs.jsonl').stat().st_size / 1e6:.1f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="A run folder that was trained on terminal episodes.")
    parser.add_argument("--turns", type=int, default=40, help="Of the shorter episode for `eval`.")
    parser.add_argument("--only", choices=["eval", "prepare"], default="")
    options = parser.parse_args()
    run, turns, held_out = options.run, options.turns, gather_trajectories([options.run], 0, 1000, Path())

    def joined(turns: int) -> Trajectory:
        taken = list(islice(chain.from_iterable(each.turns for each in held_out), turns))
        assert len(taken) == turns, "the run's test pool has too few turns"
        return held_out[0].model_copy(update={"turns": taken})

    cases: dict[str, Callable[[int, Path], tuple[float, str]]] = {
        f"eval, {turns} turns, context 2,048": lambda n, at: time_eval(run, joined(turns * n), 2048, at),
        f"eval, {turns} turns, context 262,144": lambda n, at: time_eval(run, joined(turns * n), 1 << 18, at),
        "prepare, 3,000 episodes": lambda n, at: time_prepare(run, 3000 * n, 2, 5, at),
        "prepare, episodes of 600 turns": lambda n, at: time_prepare(run, 10, 600 * n, 5, at),
        "prepare, observations of 2,000 words": lambda n, at: time_prepare(run, 10, 2, 2000 * n, at),
    }
    for name, case in cases.items():
        if not name.startswith(options.only):
            continue
        results = []
        for times in (1, 1, 10):
            with TemporaryDirectory() as folder:
                results.append(case(times, Path(folder)))
        _, (small, about_small), (large, about_large) = results
        print(f"{name}: {small:.2f} s ({about_small})")
        print(f"    ten times that: {large:.2f} s ({about_large}), {large / small:.1f} times as long", flush=True)


if __name__ == "__main__":
    main()
