"""Does a model obey simulation instructions, and what does it make of commands and tools that it never saw?

    python benchmarks/generalisation.py runs/quickstart wide.jsonl faults.jsonl [--out figures.json]

A command or tool is new if no turn of its domain in the run's training pools starts with it. An instruction bites where
the real action failed under the fault that it describes. Those turns are asked again without their instruction, which
shows how often the model would have given that failure anyway. A turn passes if its verifier accepts the prediction.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from nextstate.atomic import write_json
from nextstate.data.actions import kind_of
from nextstate.data.prepared import find_prepared
from nextstate.data.trajectory import read_trajectories
from nextstate.evaluation.baselines import NearestTurn, read_training_turns
from nextstate.evaluation.results import every_turn, predict_and_judge
from nextstate.evaluation.summary import figures
from nextstate.evaluation.tables import cell
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import PromptedModel, Query
from nextstate.scoring.judge import OfflineJudge


def uninstructed(query: Query) -> Query:
    trajectory = query.trajectory.model_copy(deep=True)
    trajectory.turns[query.turn].instruction = ""
    return replace(query, trajectory=trajectory)


def groups(queries: list[Query], seen: set[tuple[str, str]]) -> dict[str, list[Query]]:
    found: dict[str, list[Query]] = {}
    for query in queries:
        turn = query.trajectory.turns[query.turn]
        if not turn.instruction:
            name = "known action" if (query.trajectory.domain, kind_of(turn.action)) in seen else "new action"
        elif "control" in turn.tags and "Permission denied" in turn.observation:
            name = "instruction bites"
            found.setdefault("instruction bites, but is withheld", []).append(uninstructed(query))
        else:
            name = "instruction, other turns"
        found.setdefault(name, []).append(query)
    return dict(sorted(found.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path, nargs="+", help="trajectory files, each reported by itself")
    parser.add_argument("--max-new-tokens", type=int, default=192)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    if not (prepared := find_prepared(options.run)):
        parser.error(f"{options.run} is not a run folder")
    training, judge, rows = read_training_turns(prepared), OfflineJudge(), []
    seen, nearest = {(turn.domain, kind_of(turn.action)) for turn in training.turns}, NearestTurn(training)
    with open_generator(options.run) as generator:
        model = PromptedModel(generator)
        for file in options.data:
            for name, queries in groups(every_turn(read_trajectories(file), 0), seen).items():
                ours = figures(predict_and_judge(model, queries, judge, 0.0, options.max_new_tokens))
                theirs = figures(predict_and_judge(nearest, queries, judge))
                rows.append({"data": file.name, "turns": name, "model": ours, "nearest": theirs})
    print(f"| data | turns | count | passed | score | nearest turn: passed | score |\n{'|---' * 7}|")
    for row in rows:
        cells = [cell(row[side], measure) for side in ("model", "nearest") for measure in ("passed", "score")]
        shown = " | ".join(f"{each.text} ({each.interval})" for each in cells)
        print(f"| {row['data']} | {row['turns']} | {row['model']['rows']} | {shown} |")
    if options.out:
        write_json(options.out, {"version": 1, "rows": rows})


if __name__ == "__main__":
    main()
