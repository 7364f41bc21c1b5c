"""The recipe `own-logs` on each corpus, trained with and without the nearest logged turns in its prompts.

    python benchmarks/own_logs.py LOGS... --out FOLDER [--set KEY=VALUE]... [--prompted MODEL]

Both models train on the same number of tokens, and answer every turn of the same held-out tasks. `--prompted` scores
another model instead, untrained, on the first turn of a few of those tasks. Run again, it resumes.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from nextstate.data.pools import held_out_sample
from nextstate.data.prepared import Prepared
from nextstate.evaluation.results import TurnResult, every_turn, predict_and_judge
from nextstate.evaluation.summary import summarise
from nextstate.evaluation.tables import cell
from nextstate.grounding.answers import Grounding
from nextstate.grounding.grounded_model import held_out_shown
from nextstate.grounding.logs import Logs
from nextstate.grounding.opening import TRAINING_LOGS
from nextstate.inference.opening import open_generator
from nextstate.inference.stored import journaled
from nextstate.inference.world_model import ForgettingModel, Query
from nextstate.runs.recipe import load_recipe
from nextstate.runs.sizing import fit_to_data
from nextstate.scoring.judge import OfflineJudge

PROMPTED_TURNS, PROMPTED_TOKENS = 8, 400


def trained(logs: Path, name: str, out: Path, settings: list[str]) -> tuple[Path, dict]:
    """The run folder, and its report."""
    run = out / f"{logs.name.partition('.')[0]}-{name}"
    if not (run / "report.json").exists():
        flags = [f"--set={each}" for each in (f"data.sources={logs}", *settings)]
        command = [sys.executable, "-m", "nextstate", "run", "own-logs", *flags, f"--out={run}"]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return run, json.loads((run / "report.json").read_text())


def held_out(run: Path, report: dict) -> list[Query]:
    """The report's turns, each with the draft and the nearest turns from the training tasks."""
    grounding = Grounding(Logs.load(run / TRAINING_LOGS))
    tasks = held_out_sample(Prepared(run / "data").pool("test"), report["trajectories"], report["seed"])
    return [
        replace(query, logged=held_out_shown(grounding, query.trajectory, query.turn))
        for query in every_turn(tasks, report["seed"])
    ]


def ask(
    model: str | Path, queries: list[Query], journal: Path, tokens: int, log_tokens: int | None
) -> list[TurnResult]:
    with open_generator(model) as generator:
        answering = journaled(ForgettingModel(generator, log_tokens=log_tokens), journal)
        return predict_and_judge(answering, queries, OfflineJudge(), 0.0, tokens)


def show(name: str, *systems: dict) -> None:
    cells = (f"{each.text} ({each.interval})" for each in (cell(system, "overall") for system in systems))
    print(f"| {name} | {systems[0]['rows']} | {' | '.join(cells)} |", flush=True)


def compare_training(corpora: list[Path], out: Path, settings: list[str]) -> None:
    print("| logs | turns | model without retrieval | with it | and kept to the draft | logs alone | model and logs |")
    for logs in corpora:
        run, report = trained(logs, "with", out, settings)
        _, plain = trained(logs, "without", out, [*settings, "grounding.log_tokens=0"])
        longest = fit_to_data(load_recipe([str(run / "recipe.toml")], []), Prepared(run / "data")).eval.max_new_tokens
        queries, folder = held_out(run, report), run / "evaluation"
        free = ask(run, [replace(each, draft_bonus=0) for each in queries], folder / "free.jsonl", longest, None)
        kept = ask(run, queries, folder / "kept.jsonl", longest, None)
        ours = report["grounding"]
        show(
            logs.name,
            plain["grounding"]["model_alone"],
            *map(summarise, (free, kept)),
            ours["logs_alone"],
            ours["both"],
        )


def compare_prompting(model: str, corpora: list[Path], out: Path, settings: list[str]) -> None:
    print(f"| logs | turns | {model} | with logged turns |")
    pooled: list[list[TurnResult]] = [[], []]
    for logs in corpora:
        run, report = trained(logs, "with", out, settings)
        queries = [query for query in held_out(run, report) if not query.turn][:PROMPTED_TURNS]
        journals = {budget: run / "evaluation" / f"prompted-{budget}.jsonl" for budget in (0, PROMPTED_TOKENS)}
        arms = [ask(model, queries, journal, PROMPTED_TOKENS, budget) for budget, journal in journals.items()]
        pooled = [so_far + arm for so_far, arm in zip(pooled, arms, strict=True)]
        show(logs.name, *map(summarise, arms))
    show("all", *map(summarise, pooled))
    unusable = [sum(result.answer.observation is None for result in arm) for arm in pooled]
    print(f"Answers that were cut off or had no tags: {unusable[0]} and {unusable[1]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--prompted", metavar="MODEL")
    arguments = parser.parse_args()
    if arguments.prompted:
        compare_prompting(arguments.prompted, arguments.logs, arguments.out, arguments.set)
    else:
        compare_training(arguments.logs, arguments.out, arguments.set)


if __name__ == "__main__":
    main()
