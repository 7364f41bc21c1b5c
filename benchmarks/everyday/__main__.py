"""How well does a terminal model predict commands that its explorer did not write?

    python -m benchmarks.everyday runs/quickstart [--sets everyday wider] [--intercode FILE] [--out FOLDER]

A set is a text file beside this one: a command a line, and a blank line between episodes. All are model-written.
`everyday` and `wider` were fixed before the open explorer was written. Tune on `development` and `development-wider`.
`unusual` has names with spaces and text outside ASCII, and was written after the explorer.
The commands are run in the sandboxed terminal. The model then predicts each turn greedily from the real history, with
no logs to help it, and is right if the echo, the output and the prompt are all exact. That is the model alone. A model
that was trained with `model.force_echo` is also scored as it is served, with the echo put in for it.
"""

import argparse
import re
from itertools import cycle
from pathlib import Path
from random import Random

from nextstate.atomic import write_json
from nextstate.data.actions import command_action, typed_text
from nextstate.data.prepared import find_prepared
from nextstate.data.trajectory import Trajectory, read_trajectories
from nextstate.envs.episode import record_episode
from nextstate.envs.jobs import following
from nextstate.envs.policy import Move
from nextstate.envs.registry import make_environment
from nextstate.evaluation.baselines import NearestTurn, read_training_turns
from nextstate.evaluation.results import TurnResult, every_turn, predict_and_judge
from nextstate.evaluation.summary import figures
from nextstate.evaluation.tables import cell
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import PromptedModel
from nextstate.scoring.judge import OfflineJudge

SETS = Path(__file__).parent
DURATIONS = [1.0, 5, 0.1, 2, 0.5, 1, 5, 1.5, 3.0, 20]
"""Episodes take these in turn, since agents choose their own."""
PROGRAMS = set(
    "awk basename cat cd chmod cp cut diff dirname echo find grep head ln ls mkdir mv nl printf pwd rev rm rmdir sed "  # noqa: SIM905
    "seq sort tac tail tee touch tr uniq wc which xargs".split()
)
"""InterCode's commands may use these, all of which the open explorer types."""


def read_set(name: str) -> list[list[str]]:
    return [episode.splitlines() for episode in (SETS / f"{name}.txt").read_text(encoding="utf-8").split("\n\n")]


def applies(command: str) -> bool:
    """Whether a command of InterCode's fits a line, and needs none of its files and no other programs."""
    if len(command) > 100 or re.search(r"""\n|(^|[\s"'=])/|testbed|workspace|system""", command):
        return False
    return all((part.split() or [""])[0] in PROGRAMS for part in re.split(r"\|\|?|&&|(?<!\\);|\$\(|`", command))


def read_intercode(log: Path, most: int = 300) -> list[list[str]]:
    """Distinct commands, each as an episode of its own in the empty home folder."""
    actions = (turn.action for trajectory in read_trajectories(log) for turn in trajectory.turns)
    commands = sorted(filter(applies, {(typed_text(action) or action).strip() for action in actions}))
    return [[command] for command in Random(0).sample(commands, min(most, len(commands)))]


def run_for_real(name: str, episodes: list[list[str]]) -> list[Trajectory]:
    recorded = []
    with make_environment("terminal") as terminal:
        for number, (commands, duration) in enumerate(zip(episodes, cycle(DURATIONS))):
            moves = [Move(command_action(command, duration)) for command in commands]
            recorded.append(record_episode(terminal, following(moves), f"{name}-{number}", 0, replays=0))
    return recorded


def exact(results: list[TurnResult]) -> list[str]:
    """Of all turns, and of those that print."""
    groups = (results, [result for result in results if "silent" not in result.turn.tags])
    cells = [(cell(figures(group), "exact"), len(group)) for group in groups]
    return [f"{shown.text} ({shown.interval}) of {count}" for shown, count in cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a run folder, or one stage's model")
    names = sorted(file.stem for file in SETS.glob("*.txt"))
    parser.add_argument("--sets", nargs="*", choices=names, default=["everyday", "wider"])
    parser.add_argument("--intercode", type=Path, help="InterCode's bash episodes, as `nextstate import` writes them")
    parser.add_argument("--out", type=Path, help="a folder for each set's trajectories and the model's predictions")
    options = parser.parse_args()
    sets = {name: read_set(name) for name in options.sets}
    if options.intercode:
        sets["intercode"] = read_intercode(options.intercode)
    prepared = find_prepared(Path(options.model))
    nearest = NearestTurn(read_training_turns(prepared)) if prepared else None
    rows = []
    with open_generator(options.model) as generator:
        model, served = PromptedModel(generator), PromptedModel(generator)
        model.echoing = []
        for name, episodes in sets.items():
            trajectories = run_for_real(name, episodes)
            queries = every_turn(trajectories, 0)
            results = predict_and_judge(model, queries, OfflineJudge(), 0.0, 256)
            baseline = exact(predict_and_judge(nearest, queries, OfflineJudge())) if nearest else ["-", "-"]
            forced = (
                exact(predict_and_judge(served, queries, OfflineJudge(), 0.0, 256)) if served.echoing else ["-", "-"]
            )
            rows.append([name, *exact(results), *forced, *baseline])
            if options.out:
                options.out.mkdir(parents=True, exist_ok=True)
                (options.out / f"{name}.jsonl").write_bytes(b"".join(each.to_line() for each in trajectories))
                write_json(options.out / f"{name}-predictions.json", [result.row() for result in results])
    columns = [f"{name}: exact | of those that print" for name in ("alone", "echo forced", "nearest turn")]
    print(f"| set | {' | '.join(columns)} |\n{'|---' * 7}|")
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
