"""The files that `nextstate eval` writes, and the tables that it prints."""

import json
from collections.abc import Iterable
from pathlib import Path

from nextstate import printing
from nextstate.atomic import atomic_path, write_json
from nextstate.endpoint.reply import Usage
from nextstate.evaluation import benchmark, examples, tables
from nextstate.evaluation.page import write_page
from nextstate.evaluation.results import TurnResult
from nextstate.evaluation.summary import Figures

_EXAMPLES = 12


def write(out: Path, scores: Figures, results: list[TurnResult]) -> None:
    """Write `scores.json` last, so that a folder that has it is complete."""
    (out / "scores.json").unlink(missing_ok=True)
    (out / "judged.jsonl").unlink(missing_ok=True)
    if scores["framing"] == "agentworldbench":
        _write_lines(out / "predictions.jsonl", map(_benchmark_row, results))
        # The official script would print the offline rubric's marks as an AgentWorldBench score.
        if scores["judge_prompts"]:
            _write_lines(out / "judged.jsonl", (_benchmark_row(result) | result.judgement() for result in results))
    else:
        _write_lines(out / "predictions.jsonl", (result.row() for result in results))
    write_page(
        out / "report.html",
        "eval.html",
        name=scores["model"],
        scores=scores,
        headline=_headline(scores),
        systems=_systems(scores),
        remarks=_remarks(scores),
        examples=examples.draw(results, _EXAMPLES),
        misses=examples.misses(results),
    )
    write_json(out / "scores.json", scores)


def show(out: Path, scores: Figures) -> None:
    printing.show(tables.breakdown(f"By domain, judged by {scores['judge']}", scores["domains"]))
    printing.show(tables.breakdown("By kind of turn", tables.kinds(scores)))
    printing.show(tables.sources(scores))
    printing.show(tables.rates(_systems(scores)))
    if scores["confidence"]:
        printing.show(tables.thresholds(list(_systems(scores))[-1], scores))
    printing.show(tables.axes(scores))
    printing.show(tables.worst_actions(scores))
    if rollout := scores.get("rollout"):
        printing.show(tables.depths(rollout["by_depth"]))
    printing.show(_headline(scores))
    if comparison := scores.get("comparison"):
        printing.show(tables.gain(f"Against {comparison['against']}", comparison, "that", "this"))
    printing.say(
        f"\nOverall {scores['overall']:.2f} (mean of domains), {scores['overall_by_row']:.2f} (mean of rows), "
        f"judged by {scores['judge']}."
    )
    for line in (
        tables.unusable_answers(scores),
        *_remarks(scores),
        scores["verdict"],
        f"Report: {out / 'report.html'}",
    ):
        printing.say(line)


def verdict(scores: Figures) -> str:
    grounding = scores["grounding"]
    subject = (
        "The model" if not grounding else "The model with the logs" if grounding["both"] else "Answering from the logs"
    )
    return tables.verdict(subject, scores, scores["lookup"])


def _systems(scores: Figures) -> dict[str, Figures]:
    """What was evaluated, last, after its parts."""
    if not (grounding := scores["grounding"]):
        return {scores["model"]: scores.get("offline", scores)}
    names = {"logs_alone": tables.LOGS_ALONE, "model_alone": "the model alone", "both": "the model with the logs"}
    return {name: grounding[key] for key, name in names.items() if grounding[key]}


def _headline(scores: Figures) -> printing.Table:
    offline = scores.get("offline", scores)
    title = f"Beside the baselines, by the offline rubric on {offline['rows']:,} turns"
    return tables.headline(_systems(scores), scores["baselines"], title)


def _remarks(scores: Figures) -> list[str]:
    """Warnings and caveats about the figures."""
    remarks = []
    if scores["framing"] == "agentworldbench" and not scores["judge_prompts"]:
        remarks.append(
            "The offline rubric gave these marks: they are not an AgentWorldBench score. That needs --judge."
        )
    if scores["failed"] and (rest := scores["without_failed"]):
        remarks.append(
            f"Failed rows count as 0. Without them: {rest['overall']:.2f} (mean of domains), "
            f"{rest['overall_by_row']:.2f} (mean of rows). The same command asks again for what got no answer."
        )
    remarks += [f"{count:,} failed: {message}" for message, count in scores["errors"].items()]
    if "rollout" in scores:
        remarks.append(f"Fed its own predictions. {tables.unusable_answers(scores['rollout'])}")
    if scores["logs"]:
        remarks.append(f"Grounded in {', '.join(scores['logs'])}. No turn is answered from the logs of its own task.")
    if scores.get("trained_on"):
        remarks.append(
            f"Warning: {scores['trained_on']:,} of these trajectories are in the model's training pools. "
            "Name the run folder as DATA to use its test pool."
        )
    for role, used in scores["servers"].items():
        remarks += [f"The {role} failed {count:,} times: {message}" for message, count in used["errors"].items()]
        remarks.append(Usage.model_validate(used).describe(role))
    return remarks


def _benchmark_row(result: TurnResult) -> Figures:
    return {**benchmark.row_of(result.query), "gen": result.answer.raw, "nextstate": result.outcome()}


def _write_lines(path: Path, rows: Iterable[Figures]) -> None:
    """Write JSON Lines in ASCII, so that no reader splits a line at U+2028."""
    with atomic_path(path) as scratch, scratch.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
