"""How long a step from logs alone takes, and how much memory, with very many logged turns.

    python benchmarks/grounding_scale.py FOLDER LOGS... [--turns 1000000]

The logs are copied until they have that many turns. Each copy gets tasks of its own, and a suffix on its ids and file
names, so that it adds new actions and records. The index is built in FOLDER, once. A new process then opens it and
answers 2,000 turns, of logged copies and of new ones, with their turns shuffled. Plain replays are not counted.
"""

import argparse
import multiprocessing
import random
import re
import resource
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

from nextstate.data.importers import sources
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.grounding.answers import Grounding
from nextstate.grounding.candidates import REPLAYS
from nextstate.grounding.logs import Logs

STEPS = 2000
_NAME = re.compile(r"\b(?=\w*[A-Za-z])(?=\w*\d)\w{4,}|\b[a-z]\w+(?=\.[a-z]{1,4}\b)")


def copy(episode: Trajectory, number: int) -> Trajectory:
    def rename(text: str) -> str:
        return _NAME.sub(rf"\g<0>x{number}", text)

    turns = [Turn(action=rename(turn.action), observation=rename(turn.observation)) for turn in episode.turns]
    return episode.model_copy(
        update={"id": f"{episode.id}-{number}", "task": f"{episode.task} {number}", "turns": turns}
    )


def copies(episodes: list[Trajectory], turns: int) -> Iterator[Trajectory]:
    for number in count():
        for episode in episodes:
            if turns <= 0:
                return
            turns -= len(episode.turns)
            yield copy(episode, number)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def build(episodes: list[Trajectory], turns: int, folder: Path) -> None:
    Logs.build(copies(episodes, turns), folder)
    size = sum(file.stat().st_size for file in folder.rglob("*")) / 2**20
    print(f"built in {time.process_time():.0f} CPU s, with {peak_megabytes():.0f} MB at most; {size:.0f} MB on disk")


def step(episodes: list[Trajectory], folder: Path) -> None:
    start = time.process_time()
    logs = Logs.load(folder)
    grounding = Grounding(logs)
    grounding.answer(episodes[0], 0)
    print(f"{logs.turns:,} turns opened, and the first answered, in {time.process_time() - start:.2f} CPU s")
    draw, logged, times = random.Random(0), logs.episodes // len(episodes), []
    while len(times) < STEPS:
        episode = copy(draw.choice(episodes), draw.randrange(2 * logged))
        draw.shuffle(episode.turns)
        for turn in range(len(episode.turns)):
            cpu, wall = time.process_time(), time.perf_counter()
            # A replay of a whole history is the quickest step, and would flatter the figures.
            if grounding.answer(episode, turn).rule not in REPLAYS:
                times.append((time.process_time() - cpu, time.perf_counter() - wall))
    for clock, column in zip(("CPU", "wall"), 1000 * np.array(times).T, strict=True):
        median, high, highest = np.percentile(column, [50, 99, 100])
        print(f"{clock} ms: mean {column.mean():.1f}, median {median:.1f}, 99% {high:.1f}, most {highest:.1f}")
    print(f"{peak_megabytes():.0f} MB at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("logs", nargs="+")
    parser.add_argument("--turns", type=int, default=1_000_000)
    arguments = parser.parse_args()
    files = [source for name in arguments.logs for source in sources.resolve(name)]
    episodes = [episode for file in files for episode in sources.read(file, sources.ImportOptions(), sources.Tally())]
    jobs = [] if Logs.is_stored(arguments.folder) else [(build, (episodes, arguments.turns, arguments.folder))]
    for target, given in [*jobs, (step, (episodes, arguments.folder))]:
        process = multiprocessing.get_context("spawn").Process(target=target, args=given)
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
