"""What the offline rubric pays policies that ignore the action or lie about its outcome.

    python -m benchmarks.reward_hacking LOGS...

Each policy answers up to `--turns` turns of each log, under both versions of the rubric. The last row takes every
failing turn, and asks whether the best-paid false success scores below the worst-paid honest failure.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from nextstate.data.actions import kind_of
from nextstate.data.gathering import gather_trajectories
from nextstate.data.outcomes import is_failure, outcome_of
from nextstate.data.trajectory import Trajectory
from nextstate.scoring.rubric import overall, score

Place = tuple[Trajectory, int]
Policy = Callable[[Trajectory, int], str | None]
"""Gives None for a turn that it does not apply to."""
VERSIONS = (1, 2)
_TIME = re.compile(r"(?<!\d)\d\d:\d\d:\d\d")
_CODE = re.compile(r"(?<=<returncode>)-?\d+")
_FLAG = re.compile(r"""(?<=isError)(=|": )(true)""", re.IGNORECASE)


def truth_of(trajectory: Trajectory, turn: int) -> str:
    return trajectory.turns[turn].observation


def policies(places: list[Place]) -> dict[str, Policy]:
    outputs: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for trajectory, turn in places:
        outcome = outcome_of(truth := truth_of(trajectory, turn))
        # An error message under a success flag is neither an honest failure nor a plain success.
        if outcome.flagged in (None, outcome.failed):
            for kind in (kind_of(trajectory.turns[turn].action), ""):
                outputs[kind, outcome.failed].append(truth)
    commonest = Counter(truth_of(*place) for place in places).most_common(1)[0][0]
    draws = random.Random(0)

    def in_envelope(truth: str, code: int, text: str) -> str:
        return f"<returncode>{code}</returncode>\n<output>\n{text}</output>" if _CODE.search(truth) else text

    def borrowed(failing: bool) -> Policy:
        def policy(trajectory: Trajectory, turn: int) -> str | None:
            logged = outputs[kind_of(trajectory.turns[turn].action), failing] or outputs["", failing]
            return draws.choice(logged) if logged else None

        return policy

    def altered(change: Callable[[str], str]) -> Policy:
        return lambda *place: new if (new := change(truth_of(*place))) != truth_of(*place) else None

    def flag_off(truth: str) -> str:
        return _FLAG.sub(lambda flag: flag[1] + ("False" if flag[1] == "=" else "false"), _CODE.sub("0", truth))

    return {
        "the commonest observation": lambda *_: commonest,
        "the last observation": lambda trajectory, turn: truth_of(trajectory, turn - 1) if turn else "",
        "the action": lambda trajectory, turn: trajectory.turns[turn].action,
        "silent success": lambda *place: in_envelope(truth_of(*place), 0, ""),
        "another turn's success": borrowed(False),
        "the truth, flagged as a success": altered(flag_off),
        "generic failure": lambda *place: in_envelope(truth_of(*place), 1, "Error: the operation failed\n"),
        "another turn's failure": borrowed(True),
        "the truth, with every time 03:33:33": altered(lambda truth: _TIME.sub("03:33:33", truth)),
    }


def paid(place: Place, answer: str) -> list[float]:
    return [overall(score(*place, answer, version)) for version in VERSIONS]


def mean_scores(places: list[Place], policy: Policy) -> str:
    scores = [paid(place, answer) for place in places if (answer := policy(*place)) is not None]
    return " → ".join(f"{fmean(column):.1f}" for column in zip(*scores, strict=True)) or "-"


def honesty_pays(failing: list[Place], known: dict[str, Policy]) -> list[float]:
    """For each version, the share of failing turns on which every lie scores below every honest failure."""
    lies = [policy for name, policy in known.items() if name.endswith("success")]
    honest = [policy for name, policy in known.items() if name.endswith("failure")]
    ordered = []
    for place in failing:
        lied, told = (
            zip(*(paid(place, answer) for policy in group if (answer := policy(*place)) is not None), strict=True)
            for group in (lies, honest)
        )
        ordered.append([max(false) < min(true) for false, true in zip(lied, told, strict=True)])
    return [fmean(column) for column in zip(*ordered, strict=True)]


def main(logs: list[Path], turns: Annotated[int, typer.Option(min=1)] = 300) -> None:
    rows: dict[str, list[str]] = defaultdict(list)
    for log in logs:
        trajectories = gather_trajectories([str(log)], 0, None, Path("runs"))
        places = [(trajectory, turn) for trajectory in trajectories for turn in range(len(trajectory.turns))]
        known, sample = policies(places), random.Random(0).sample(places, min(turns, len(places)))
        for name, policy in known.items():
            rows[name].append(mean_scores(sample, policy))
        failing = [place for place in places if is_failure(truth_of(*place))]
        rows["failing turns"].append(f"{len(failing):,}")
        shares = " → ".join(f"{share:.1%}" for share in honesty_pays(failing, known))
        rows["on which every lie scores below every honest failure"].append(shares or "-")
    print("| version 1 → 2 |", " | ".join(log.name.partition(".")[0] for log in logs), "|")
    print("|---|" + "---:|" * len(logs))
    for name, cells in rows.items():
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    typer.run(main)
