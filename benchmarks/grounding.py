"""Logs alone against both baselines, on tasks that the logs do not hold.

    python benchmarks/grounding.py LOGS... [--folds 5]

Each fold holds out one task in five, and scores up to 400 of its turns with the offline rubric.
The intervals resample tasks. The confidence is checked on the same turns: right means exact, or accepted by
the turn's verifier.
"""

import argparse
import math
import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nextstate.data.importers import sources
from nextstate.data.pools import task_hash
from nextstate.data.trajectory import Trajectory
from nextstate.data.verifiers import verify
from nextstate.evaluation.baselines import NearestTurn, RepeatLast, TrainingTurns
from nextstate.grounding.answers import Grounded, Grounding
from nextstate.grounding.logs import Logs
from nextstate.inference.world_model import Query
from nextstate.scoring.rubric import overall, score

TURNS = 400


@dataclass
class Result:
    trajectory: Trajectory
    turn: int
    answer: Grounded
    scores: tuple[float, float, float]
    """Of the logs, the nearest turn and repeating the last observation."""

    @property
    def right(self) -> bool:
        turn, said = self.trajectory.turns[self.turn], self.answer.observation
        return said == turn.observation or bool(turn.verifier and verify(turn.verifier, turn.observation, said))


def run_fold(episodes: list[Trajectory], fold: int, longest: float = math.inf) -> tuple[list[Result], float]:
    """The results, and the CPU seconds that building the index took."""
    logged = [episode for episode in episodes if task_hash(episode) % 5 != fold]
    held_out = [episode for episode in episodes if task_hash(episode) % 5 == fold]
    places = [
        (e, n) for e, each in enumerate(held_out) for n, t in enumerate(each.turns) if len(t.observation) < longest
    ]
    queries = [Query(held_out[e], n, 0) for e, n in sorted(random.Random(0).sample(places, min(TURNS, len(places))))]
    start = time.process_time()
    grounding = Grounding(Logs.build(logged))
    seconds = time.process_time() - start
    training = TrainingTurns()
    for episode in logged:
        training.add(episode)
    baselines = [dict(baseline.predict(queries)) for baseline in (NearestTurn(training), RepeatLast())]
    results = []
    for number, query in enumerate(queries):
        answer = grounding.answer(query.trajectory, query.turn)
        texts = [answer.observation, *(answers[number].observation for answers in baselines)]
        scores = tuple(overall(score(query.trajectory, query.turn, text)) for text in texts)
        results.append(Result(query.trajectory, query.turn, answer, scores))
    return results, seconds


def auroc(results: list[Result]) -> float:
    right = np.array([each.answer.confidence for each in results if each.right])[:, None]
    wrong = np.array([each.answer.confidence for each in results if not each.right])
    return float(np.mean((right > wrong) + (right == wrong) / 2)) if right.size and wrong.size else float("nan")


def calibration(results: list[Result]) -> str:
    sure = [each.right for each in results if each.answer.confidence >= 0.9]
    precision = f"{np.mean(sure):.1%}" if sure else "-"
    right = np.mean([each.right for each in results])
    return f"{right:.1%} | {len(sure) / len(results):.1%} | {precision} | {auroc(results):.3f}"


def gain(results: list[Result]) -> str:
    """Over the better baseline, with a 95% interval."""
    means = np.mean([each.scores for each in results], axis=0)
    better, by_task = 1 + int(means[2] > means[1]), defaultdict(list)
    for each in results:
        by_task[task_hash(each.trajectory)].append(each.scores[0] - each.scores[better])
    sums, counts = np.array([(sum(gains), len(gains)) for gains in by_task.values()]).T
    draws = np.random.default_rng(0).integers(len(sums), size=(2000, len(sums)))
    low, high = np.percentile(sums[draws].sum(1) / counts[draws].sum(1), [2.5, 97.5])
    interval = f"{means[0] - means[better]:+.1f} ({low:+.1f} to {high:+.1f})"
    return f"{means[2]:.1f} | {means[1]:.1f} | {means[0]:.1f} | {interval}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+")
    parser.add_argument("--folds", type=int, default=5, choices=range(1, 6))
    parser.add_argument("--longest", type=int, default=math.inf, help="leave out observations of this many characters")
    arguments = parser.parse_args()
    print(
        "| logs | turns | repeat | nearest | logs alone | gain | right | sure | right if sure | AUROC | build, CPU s |"
    )
    everything: list[Result] = []
    for name in arguments.logs:
        read = (sources.read(source, sources.ImportOptions(), sources.Tally()) for source in sources.resolve(name))
        episodes = [episode for file in read for episode in file]
        folds = [run_fold(episodes, fold, arguments.longest) for fold in range(arguments.folds)]
        everything += (results := [result for fold, _ in folds for result in fold])
        seconds = np.mean([seconds for _, seconds in folds])
        print(
            f"| {Path(name).name} | {len(results)} | {gain(results)} | {calibration(results)} | {seconds:.1f} |",
            flush=True,
        )
    print(f"| all | {len(everything)} | | | | | {calibration(everything)} | |")
    bins = Counter((min(9, int(10 * each.answer.confidence)), each.right) for each in everything)
    for low in range(10):
        if count := bins[low, True] + bins[low, False]:
            print(f"confidence {low / 10:.1f} to {(low + 1) / 10:.1f}: {bins[low, True] / count:.1%} of {count} right")


if __name__ == "__main__":
    main()
