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
from nextstate.grounding.grounded_model import with_held_out_shown
from nextstate.grounding.logs import Logs
from nextstate.grounding.opening import TRAINING_LOGS
from nextstate.inference.opening import open_generator
from nextstate.inference.stored import journaled
from nextstate.inference.world_model import ForgettingModel, Query
from nextstate.runs.recipe import load_recipe
from nextstate.runs.sizing import fit_to_data
from nextstate.scoring.judge import OfflineJudge

PROMPTED_TURNS, PROMPTED_TOKENS = 5, 400


def nextstate(verb: str, logs: Path, run: Path, settings: list[str]) -> None:
    flags = [f"--set={each}" for each in (f"data.sources={logs}", *settings)]
    command = [sys.executable, "-m", "nextstate", verb, "own-logs", *flags, f"--out={run}"]
    subprocess.run(command, check=True, stdout=sys.stderr)


def run_folder(out: Path, logs: Path, name: str) -> Path:
    return out / f"{logs.name.partition('.')[0]}-{name}"


def trained(logs: Path, run: Path, settings: list[str]) -> dict:
    """Returns the run's report."""
    if not (run / "report.json").exists():
        nextstate("run", logs, run, settings)
    return json.loads((run / "report.json").read_text())


def with_logged_turns(queries: list[Query], run: Path) -> list[Query]:
    """Give each query the draft and the nearest turns from the run's training tasks."""
    return with_held_out_shown(Grounding(Logs.load(run / TRAINING_LOGS)), queries)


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
        report = trained(logs, run := run_folder(out, logs, "with"), settings)
        plain = trained(logs, run_folder(out, logs, "without"), [*settings, "grounding.log_tokens=0"])
        longest = fit_to_data(load_recipe([str(run / "recipe.toml")], []), Prepared(run / "data")).eval.max_new_tokens
        tasks = held_out_sample(Prepared(run / "data").pool("test"), report["trajectories"], report["seed"])
        queries, folder = with_logged_turns(every_turn(tasks, report["seed"]), run), run / "evaluation"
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
        nextstate("prepare", logs, run := run_folder(out, logs, "with"), settings)
        tasks = held_out_sample(Prepared(run / "data").pool("test"), PROMPTED_TURNS, 0)
        queries = with_logged_turns([query for query in every_turn(tasks, 0) if not query.turn], run)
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
