"""How well a file's verifiers hold: replay it afresh, then change one deterministic value in each observation.

python -m tests.envs.audit FILE [KEY=VALUE...]     with the options that the file was recorded with
"""

import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

from nextstate.data.trajectory import read_trajectories
from nextstate.data.verifiers import verify
from nextstate.envs.episode import recorded_moves, replay
from nextstate.envs.isolated import Isolated
from nextstate.envs.registry import make_environment

# Chosen without looking at the verifier, which could otherwise pass by freeing everything. A value counts as
# deterministic if the fresh replay has it too and it is no reading of the clock, which a later day would change.
CLOCK = re.compile(
    r"\d{4}-\d\d-\d\d(T[\d:.]+)?|\d\d:\d\d(:\d\d)?|[\d.]+s\b|\b(Mon|Tue|Wed|Thu|Fri|Sat|Sun)([a-z]*day)?\b"
    r"|\b(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) +\d+|\b20\d\d\b"
)


def change_a_value(truth, fresh, random):
    agreed = Counter(re.findall(r"\w+", fresh))
    own = Counter(re.findall(r"\w+", truth))
    masked = CLOCK.sub(lambda match: " " * len(match[0]), truth)
    values = [word for word in re.finditer(r"\w+", masked) if agreed[word[0]] == own[word[0]]]
    if not values:
        return None
    value = random.choice(values)
    at = random.randrange(value.start(), value.end())
    # The change keeps the value's format: a digit becomes a digit, and a letter a letter.
    other = random.choice(("0123456789" if truth[at].isdigit() else "abcdef").replace(truth[at], ""))
    return truth[:at] + other + truth[at + 1 :]


def audit(environment, trajectories):
    counts, random = Counter(), Random(0)
    for trajectory in trajectories:
        observations = replay(environment, trajectory.meta["seed"], recorded_moves(trajectory))
        for number, (turn, fresh) in enumerate(zip(trajectory.turns, observations, strict=True)):
            counts["turns"] += 1
            if turn.verifier:
                counts["verified"] += 1
                accepted = verify(turn.verifier, turn.observation, fresh)
                counts["accepted"] += accepted
                if not accepted:
                    lines = zip(turn.observation.split("\n"), fresh.split("\n"), strict=False)
                    print(trajectory.id, number, next((pair for pair in lines if pair[0] != pair[1]), "length"))
                if changed := change_a_value(turn.observation, fresh, random):
                    counts["changed"] += 1
                    counts["rejected"] += not verify(turn.verifier, turn.observation, changed)
    return counts


def main(path, *options, workers=3):
    trajectories = list(read_trajectories(Path(path)))
    original = make_environment(trajectories[0].domain, **dict(option.split("=", 1) for option in options))

    def audit_share(worker):
        with Isolated(original) as environment:
            return audit(environment, trajectories[worker::workers])

    with ThreadPoolExecutor(workers) as pool:
        counts = sum(pool.map(audit_share, range(workers)), Counter())
    print(f"{path}: {len(trajectories)} episodes, {counts['turns']} turns, {counts['verified']} with a verifier")
    print(f"accepted {counts['accepted'] / counts['verified']:.2%} of fresh observations")
    print(f"rejected {counts['rejected'] / counts['changed']:.2%} of {counts['changed']} changed ones")


if __name__ == "__main__":
    main(*sys.argv[1:])
