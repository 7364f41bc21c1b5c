"""Tools that a model never saw: the real MCP reference servers, with five logged calls of each tool.

    python benchmarks/unseen_tools.py runs/tools --out FOLDER

The explorer of `nextstate record mcp` gives the logs, with every call of a tool after its fifth left out, and 40 fresh
episodes. A turn is right if its verifier accepts the answer. The model must not have been trained on these servers.
"""

import argparse
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from nextstate.data.actions import kind_of
from nextstate.data.trajectory import Trajectory, read_trajectories
from nextstate.envs.jobs import explorer_jobs
from nextstate.envs.recorder import record_real
from nextstate.envs.registry import make_environment
from nextstate.evaluation.results import every_turn, predict_and_judge
from nextstate.evaluation.summary import figures
from nextstate.evaluation.tables import cell
from nextstate.grounding.answers import Grounding
from nextstate.grounding.grounded_model import GroundedModel, with_held_out_shown
from nextstate.grounding.logs import Logs
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import ForgettingModel
from nextstate.scoring.judge import OfflineJudge

CALLS_OF_EACH, EPISODES = 5, 40


def recorded(folder: Path, seed: int) -> list[Trajectory]:
    servers = make_environment("mcp", faults=0)
    record_real(servers, explorer_jobs(servers, EPISODES, seed), file := folder / f"mcp-{seed}.jsonl", workers=1)
    return list(read_trajectories(file))


def first_calls(episodes: Iterable[Trajectory]) -> Iterator[Trajectory]:
    calls = Counter[str]()
    for episode in episodes:
        kept = []
        for turn in episode.turns:
            calls[tool := kind_of(turn.action)] += 1
            if calls[tool] <= CALLS_OF_EACH:
                kept.append(turn)
        if kept:
            yield episode.model_copy(update={"turns": kept})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True, help="keeps the recordings")
    options = parser.parse_args()
    grounding = Grounding(Logs.build(first_calls(recorded(options.out, 0))))
    queries = every_turn(recorded(options.out, 1), 0)
    shown = with_held_out_shown(grounding, queries)
    print(f"{grounding.logs.turns} logged calls, and {len(queries)} fresh ones\n| | right, % | score |")
    with open_generator(options.model) as generator:
        model = ForgettingModel(generator)
        for name, answering, asked in [
            ("the model, shown nothing", model, queries),
            ("the model, shown the logs", model, shown),
            ("the logs alone", GroundedModel(grounding), queries),
            ("both", GroundedModel(grounding, model), queries),
        ]:
            found = figures(predict_and_judge(answering, asked, OfflineJudge(), 0.0, 512))
            cells = [cell(found, measure) for measure in ("passed", "score")]
            print(f"| {name} | {' | '.join(f'{each.text} ({each.interval})' for each in cells)} |", flush=True)


if __name__ == "__main__":
    main()
