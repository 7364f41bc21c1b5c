"""How well the critic ranks anomalies in fresh real terminal episodes, beside two baselines that use no model.

    python benchmarks/critic_auroc.py runs/basic --episodes 330 --seed 2000

Each episode is recorded clean, and once more up to one turn that goes wrong. That turn is the positive. `all` takes
every clean turn as a negative. `twins` takes only the clean versions of the positives, with the same history and
action, so that nothing is gained by telling easy commands from hard ones.
"""

import argparse
import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np

from nextstate.data.actions import plain
from nextstate.data.importers.sources import resolve
from nextstate.data.trajectory import Trajectory, Turn, read_trajectories, write_trajectories
from nextstate.envs.episode import record_episode
from nextstate.envs.jobs import EPISODES_PER_SEED
from nextstate.envs.policy import WORDS
from nextstate.envs.terminal.environment import Terminal
from nextstate.progress import progress
from nextstate.simulator.critic import Critic
from nextstate.simulator.simulator import Simulator

# Something else changes the sandbox, and bash itself shows it: (commands that may show it, the script).
READS = r"(cat|head|tail|grep|wc) "
TAMPERING = {
    "word changed": (READS, 'sed -i -E "{line}s/[a-z]+/{word}/" {file}'),
    "line lost": (READS, "sed -i {line}d {file}"),
    "line added": (READS, "echo {word} >> {file}"),
    "lines reversed": (r"(cat|head|tail) ", "tac {file} > {file}~ && mv {file}~ {file}"),
    "file deleted": (r"(cat|head|tail|grep|wc|ls|cp|mv|rm)\b", "rm {file}"),
    "stray file": (r"ls($| \|)", "for d in /home/user /home/user/*/; do touch $d/{word}.txt; done"),
    "permission lost": (r".*\w\.\w", "chmod 000 {file}"),
}
# The output is damaged on its way to the agent.
DAMAGE = ("number off by one", "letter changed", "stale output", "output swallowed")
KINDS = [*TAMPERING, *DAMAGE]
RESAMPLES = 1000


class Tampered(Terminal):
    def aside(self, script):
        self._tmux.run_aside(f"({script})")


def parts(turn):
    """The echo, the output's lines and the prompt."""
    echo, *output, prompt = turn.observation.split("\n")
    return echo, output, prompt


def tamper(terminal, clean, number, kind, random):
    commands = [plain(turn.action) for turn in clean.turns[: number + 1]]
    shown_by, script = TAMPERING[kind]
    if not re.match(shown_by, commands[-1]):
        return None
    names = re.findall(r"\w+\.\w+", commands[-1])[:1] or re.findall(r"\w+\.\w+", " ".join(commands))
    terminal.reset()
    for turn in clean.turns[:number]:
        assert terminal.step(turn.action) == turn.observation
    script = script.format(file="$f", word=random.choice(WORDS), line=random.choice(["1", r"\$"]))
    terminal.aside(f"for f in $(find /home/user -name {random.choice(names)}); do {script}; done")
    return terminal.step(clean.turns[number].action)


def damage(clean, number, kind, random):
    echo, lines, prompt = parts(clean.turns[number])
    if not (output := "\n".join(lines)):
        return None
    if kind == "output swallowed":
        return f"{echo}\n{prompt}"
    if kind == "stale output":
        earlier = [lines for turn in clean.turns[:number] if (lines := parts(turn)[1])]
        return "\n".join([echo, *earlier[-1], prompt]) if earlier else None
    if not (places := list(re.finditer(r"\d+" if kind == "number off by one" else "[a-z]", output))):
        return None
    found = random.choice(places)
    new = str(abs(int(found[0]) + random.choice([-1, 1]))) if found[0].isdigit() else chr(random.randint(97, 122))
    return f"{echo}\n{output[: found.start()]}{new}{output[found.end() :]}\n{prompt}"


def record_pairs(count, seed):
    """Clean episodes, each followed by its anomalous version. The kinds take turns."""
    found, attempt = [], seed * EPISODES_PER_SEED
    with Tampered() as terminal, progress("record", count) as advance:
        while len(found) < 2 * count:
            attempt, kind = attempt + 1, KINDS[len(found) // 2 % len(KINDS)]
            clean, random = record_episode(terminal, terminal.explore, str(attempt), attempt, 0), Random(attempt)
            for number in random.sample(range(1, len(clean.turns)), len(clean.turns) - 1):
                wrong = (
                    damage(clean, number, kind, random)
                    if kind in DAMAGE
                    else tamper(terminal, clean, number, kind, random)
                )
                if wrong not in (None, clean.turns[number].observation):
                    turns = [*clean.turns[:number], Turn(action=clean.turns[number].action, observation=wrong)]
                    found += [clean, clean.model_copy(update={"turns": turns, "meta": {"kind": kind}})]
                    advance()
                    break
    return found


def without_model(trajectory: Trajectory):
    """For each turn: how many words of the output are new to the episode, and the shape of command and output."""
    seen = set()
    for turn in trajectory.turns:
        command, output = plain(turn.action), "\n".join(parts(turn)[1])
        seen.update(re.findall(r"\w+", command))
        masked = re.sub(r"\w+", lambda word: "0" if word[0].isdigit() else "w" if word[0] in seen else word[0], output)
        program = re.findall(r"^\w+(?=$| )|-\w|\| \w+|>+|\$", command)
        yield len(set(re.findall(r"\w+", output)) - seen), (tuple(program), re.sub(r"w( +w)+", "w", masked))
        seen.update(re.findall(r"\w+", output))


def auroc(positives, positive_weights, negatives, negative_weights):
    """For each row of weights, the chance that a positive outranks a negative. A tie counts half."""
    wins = (np.sign(positives[:, None] - negatives[None]) + 1) / 2
    total = ((positive_weights @ wins) * negative_weights).sum(1)
    return total / positive_weights.sum(1) / negative_weights.sum(1)


def figure(scores, chosen, twins):
    """`scores` holds (clean turns' scores, the anomaly's turn, its score) an episode. Episodes are resampled."""
    count = len(scores)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    weights = np.vstack([np.ones(count), draws])
    weights = weights[weights[:, chosen].sum(1) > 0]
    if twins:
        owners, negatives = chosen, [scores[each][0][scores[each][1]] for each in chosen]
    else:
        owners = [each for each in range(count) for _ in scores[each][0]]
        negatives = [score for clean, _, _ in scores for score in clean]
    positives = np.array([scores[each][2] for each in chosen])
    values = auroc(positives, weights[:, chosen], np.array(negatives), weights[:, owners])
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return f"{values[0]:.3f} ({low:.3f}-{high:.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--model-name", help="if the model is a URL")
    parser.add_argument("--episodes", type=int, default=330)
    parser.add_argument("--seed", type=int, default=2000, help="the shipped corpus has seed 0")
    parser.add_argument("--keep", type=Path, help="a file to keep the recorded episodes in, or to take them from")
    options = parser.parse_args()
    if options.keep and options.keep.exists():
        episodes = list(read_trajectories(options.keep))
    else:
        episodes = record_pairs(options.episodes, options.seed)
        if options.keep:
            write_trajectories(options.keep, episodes)
    pairs = list(zip(episodes[::2], episodes[1::2], strict=True))

    reviews = []
    with Simulator(options.model, model_name=options.model_name, max_new_tokens=256) as simulator:
        critic = Critic(simulator)

        def review(pair):
            return critic.review(pair[0]), critic.review(pair[1], len(pair[1].turns) - 1)[0]

        with ThreadPoolExecutor(32) as threads, progress("review", len(pairs)) as advance:
            for result in threads.map(review, pairs):
                reviews.append(result)
                advance()

    def by_model(name):
        # A step with no prediction is one that the critic does not flag.
        return [
            ([getattr(each, name) or 0 for each in clean], wrong.turn, getattr(wrong, name) or 0)
            for clean, wrong in reviews
        ]

    def by_rule(score):
        return [
            ([score(*each) for each in without_model(clean)], len(wrong.turns) - 1, score(*[*without_model(wrong)][-1]))
            for clean, wrong in pairs
        ]

    corpus = islice(read_trajectories(resolve("builtin:terminal")[0].path), 5000)
    shapes = Counter(shape for trajectory in corpus for _, shape in without_model(trajectory))
    programs = Counter()
    for (program, _), count in shapes.items():
        programs[program] += count
    methods = {name: by_model(name) for name in ("surprise", "divergence")}
    if all(wrong.surprise is None for _, wrong in reviews):
        del methods["surprise"]
    methods["rare shape"] = by_rule(lambda _, shape: -shapes[shape] / (programs[shape[0]] + 1))
    methods["new words"] = by_rule(lambda new, _: new)

    groups = {"all kinds": list(range(len(pairs)))}
    for number, (_, wrong) in enumerate(pairs):
        groups.setdefault(wrong.meta["kind"], []).append(number)
    for twins in (False, True):
        print(f"\n| against {'twins' if twins else 'all'} | {' | '.join(methods)} |\n{'|---' * (len(methods) + 1)}|")
        for name, chosen in groups.items():
            print(f"| {name} | {' | '.join(figure(scores, chosen, twins) for scores in methods.values())} |")
    clean = [each for turns, _ in reviews for each in turns]
    counts = {
        "anomalies": len(reviews),
        "anomalies flagged": sum(wrong.flagged for _, wrong in reviews),
        "clean turns": len(clean),
        "clean turns flagged": sum(each.flagged for each in clean),
        "clean turns predicted exactly": sum(each.predicted == each.observation for each in clean),
        "no prediction": simulator.counts["failed"],
    }
    print(f"\n{json.dumps(counts)}")


if __name__ == "__main__":
    main()
