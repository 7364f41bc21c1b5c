"""The end of `nextstate run`: every stage on the test pool, beside the baselines, as tables and a report."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nextstate import printing
from nextstate.atomic import write_json
from nextstate.data.pools import held_out_sample
from nextstate.data.prepared import Prepared
from nextstate.data.trajectory import Trajectory
from nextstate.errors import UserError
from nextstate.evaluation import examples, page, tables
from nextstate.evaluation.baselines import TrainingTurns, read_training_turns, score_baselines
from nextstate.evaluation.results import TurnResult, every_turn, predict_and_judge
from nextstate.evaluation.settings import EvalSettings
from nextstate.evaluation.summary import Figures, paired, summarise
from nextstate.hashing import folder_stamp
from nextstate.inference.opening import open_generator
from nextstate.inference.stored import Journaled
from nextstate.inference.world_model import PromptedModel, WorldModel
from nextstate.printing import Cell, Row, Table
from nextstate.scoring.judge import OfflineJudge
from nextstate.settings import STAGES

VERSION = 1
_VALIDATION_FORMS = {"loss": ".3f", "score": ".1f", "reward": ".3f"}
_EXAMPLES = 10
_EXAMPLES_PRINTED = 5


def load_local(folder: Path) -> WorldModel:
    return PromptedModel(open_generator(folder))


def stage_models(run: Path, load: Callable[[Path], WorldModel] = load_local, prefix: str = "") -> dict[str, Journaled]:
    """The model of each finished stage. It is loaded only for the answers that its journal lacks."""
    return {
        stage: Journaled(prefix + stage, partial(load, folder), folder_stamp(folder), run / f"evaluation/{stage}.jsonl")
        for stage in STAGES
        if (folder := run / stage / "model").is_dir()
    }


def evaluate_run(
    run: Path, settings: EvalSettings, seed: int, load: Callable[[Path], WorldModel] = load_local
) -> Figures:
    """Write `report.json` and `report.html`, print the tables, and return what `report.json` holds."""
    judge, models = OfflineJudge(), stage_models(run, load)
    if not models:
        raise UserError(f"{run} has no finished stage to evaluate; train one first")
    prepared = Prepared(run / "data")
    held_out = held_out_sample(prepared.pool("test"), max(settings.trajectories, settings.sampled_trajectories), seed)
    queries = every_turn(held_out[: settings.trajectories], seed)
    results = {
        stage: predict_and_judge(model, queries, judge, max_new_tokens=settings.max_new_tokens)
        for stage, model in models.items()
    }
    training = read_training_turns(prepared)
    baselines = score_baselines(queries, training, run / "evaluation", judge)
    last = list(models)[-1]
    metrics = {stage: page.read_metrics(run / stage / "metrics.jsonl") for stage in models}
    report: Figures = {
        "version": VERSION,
        "seed": seed,
        "judge": judge.name,
        "rubric": judge.rubric,
        "trajectories": len(held_out[: settings.trajectories]),
        "final": last,
        "stages": {stage: summarise(rows) for stage, rows in results.items()},
        "baselines": {name: rows and summarise(rows) for name, rows in baselines.items()},
        "sampled": _sampled_gain(models, held_out[: settings.sampled_trajectories], settings, seed),
        "validation": {stage: _validation(own) for stage, own in metrics.items() if "validation_loss" in own},
        "teacher": json.loads(file.read_bytes()) if (file := run / "sft/teacher/retention.json").exists() else None,
        "examples": _unseen_examples(results[last], training),
        "misses": examples.misses(results[last]),
    }
    write_json(run / "report.json", report)
    charts = {stage: page.charts(own) for stage, own in metrics.items()}
    page.write_page(
        run / "report.html",
        "run.html",
        name=run.resolve().name,
        report=report,
        charts=charts,
        validation=_validation_table(report["validation"]),
    )
    _print(report, run)
    return report


def _validation(metrics: dict[str, dict[int, float]]) -> Figures:
    """A stage's validation figures at its start, at the step whose model it handed on, and at its last step."""
    last = max(metrics["validation_loss"])
    steps = {"start": 0, "kept": int(metrics.get("best_step", {}).get(last, last)), "last": last}
    names = [name for name in ("loss", "score", "reward") if f"validation_{name}" in metrics]
    return {
        moment: {"step": step} | {name: metrics[f"validation_{name}"].get(step) for name in names}
        for moment, step in steps.items()
    }


def _validation_table(stages: Figures) -> Table:
    def cell(figures: Figures) -> Cell:
        shown = (f"{figures[name]:{form}}" for name, form in _VALIDATION_FORMS.items() if figures.get(name) is not None)
        return Cell(" / ".join(shown), f"step {figures['step']:,}")

    rows = [Row(stage, list(map(cell, moments.values()))) for stage, moments in stages.items()]
    return Table("Validation loss / score", ["start", "handed on", "last"], rows)


def _sampled_gain(
    models: dict[str, Journaled], trajectories: list[Trajectory], settings: EvalSettings, seed: int
) -> Figures | None:
    """Compare GSPO with the stage before it at temperature 1. Greedy decoding may not show what GSPO optimises."""
    if "gspo" not in models or len(models) < 2 or not trajectories:
        return None
    stages = list(models)[-2:]
    queries = every_turn(trajectories, seed, settings.samples)
    before, after = (
        predict_and_judge(models[stage], queries, OfflineJudge(), 1.0, settings.max_new_tokens) for stage in stages
    )
    sizes = {"trajectories": len(trajectories), "samples": settings.samples}
    return {"before": stages[0], "after": stages[1], **sizes, **paired(after, before, ("reward", "exact"))}


def _unseen_examples(results: list[TurnResult], training: TrainingTurns) -> Figures:
    seen = {turn.action for turn in training.turns}
    unseen = [result for result in results if result.turn.action not in seen]
    searched = "the training pools" if training.complete else f"a sample of {len(training.turns):,} training turns"
    return {
        "title": f"Actions that occur nowhere in {searched}" if unseen else "Held-out turns (no action is new)",
        "unseen_rows": len(unseen),
        "unseen_exact": sum(result.exact for result in unseen) / len(unseen) if unseen else None,
        "turns": examples.draw(unseen or results, _EXAMPLES),
    }


def _print(report: Figures, run: Path) -> None:
    shown, final = report["examples"], report["stages"][report["final"]]
    examples.show_examples(f"{shown['title']}, predicted by {report['final']}", shown["turns"][:_EXAMPLES_PRINTED])
    printing.show(_validation_table(report["validation"]))
    printing.show(tables.headline(report["stages"], report["baselines"]))
    printing.say(
        f"Greedy, on {final['rows']:,} turns of {report['trajectories']:,} held-out trajectories, with 95% intervals. "
        f"The score is the {report['judge']}'s, from 0 to 100."
    )
    if len(final["domains"]) > 1:
        for title, measure in (("Score by domain", "score"), ("Exact match by domain", "exact")):
            printing.show(tables.across(title, "domains", measure, report["stages"], report["baselines"]))
    if final["untagged"]:
        printing.say(tables.unusable_answers(final))
    if sampled := report["sampled"]:
        title = f"Sampled at temperature 1: {sampled['rows']:,} held-out answers each, with the same seeds"
        printing.show(tables.gain(title, sampled, sampled["before"], sampled["after"]))
    printing.say(f"\nReport: {run / 'report.html'}")
