"""The end of `nextstate run`: every stage on the test pool, beside the baselines, as tables and a report."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from nextstate import printing
from nextstate.atomic import write_json
from nextstate.data.actions import canonical
from nextstate.data.pools import held_out_sample
from nextstate.data.prepared import Prepared
from nextstate.data.prompting import Prompting
from nextstate.data.trajectory import Trajectory
from nextstate.errors import UserError
from nextstate.evaluation import examples, page, tables
from nextstate.evaluation.baselines import TrainingTurns, read_training_turns, score_baselines, training_trajectories
from nextstate.evaluation.comparison import against_best
from nextstate.evaluation.results import TurnResult, every_turn, predict_and_judge, with_metrics
from nextstate.evaluation.settings import EvalSettings
from nextstate.evaluation.summary import Figures, paired, split_trivial, summarise
from nextstate.grounding.answers import Grounded, Grounding
from nextstate.grounding.grounded_model import GroundedModel
from nextstate.grounding.logs import Logs
from nextstate.grounding.opening import RUN_LOGS, TRAINING_LOGS
from nextstate.hashing import folder_stamp
from nextstate.inference.calibration import Calibration
from nextstate.inference.opening import open_generator
from nextstate.inference.stored import Journaled
from nextstate.inference.world_model import ForgettingModel, WorldModel, model_leads
from nextstate.printing import Cell, Row, Table
from nextstate.scoring.judge import OfflineJudge
from nextstate.scoring.reward import RewardFunction
from nextstate.settings import STAGES

VERSION = 1
_VALIDATION_FORMS = {"loss": ".3f", "score": ".1f", "reward": ".3f"}
_EXAMPLES = 10
_EXAMPLES_PRINTED = 5


def load_local(folder: Path) -> WorldModel:
    return ForgettingModel(open_generator(folder))


def stage_models(run: Path, load: Callable[[Path], WorldModel] = load_local, prefix: str = "") -> dict[str, Journaled]:
    """The model of each finished stage. It is loaded only for the answers that its journal lacks."""
    models: dict[str, Journaled] = {}
    for stage in STAGES:
        if (folder := run / stage / "model").is_dir():
            journal = run / "evaluation" / f"{stage}.jsonl"
            model = models[stage] = Journaled(prefix + stage, partial(load, folder), folder_stamp(folder), journal)
            trained, calibration = Prompting.read(folder), Calibration.read(folder) or Calibration()
            model.log_tokens, model.leads = trained.log_tokens, model_leads(calibration, trained)
    return models


def evaluate_run(
    run: Path,
    settings: EvalSettings,
    seed: int,
    load: Callable[[Path], WorldModel] = load_local,
    metrics: Sequence[str] = (),
    threads: int = 1,
) -> Figures:
    """Write `report.json` and `report.html`, print the tables, and return what `report.json` holds.

    `metrics` names functions of the user's, which run on `threads`.
    """
    judge, models = OfflineJudge(), stage_models(run, load)
    if not models:
        raise UserError(f"{run} has no finished stage to evaluate; train one first")
    prepared, last = Prepared(run / "data"), list(models)[-1]
    measured = partial(with_metrics, functions=list(map(RewardFunction, metrics)), threads=threads)
    held_out = held_out_sample(prepared.pool("test"), max(settings.trajectories, settings.sampled_trajectories), seed)
    queries = every_turn(held_out[: settings.trajectories], seed)

    def ask(model: WorldModel) -> list[TurnResult]:
        return measured(predict_and_judge(model, queries, judge, max_new_tokens=settings.max_new_tokens))

    results = {stage: ask(model) for stage, model in models.items()}
    stages = {stage: summarise(rows) for stage, rows in results.items()}
    training = read_training_turns(prepared)
    lookups = score_baselines(queries, training, run / "evaluation", judge)
    baselines = {name: rows and summarise(measured(rows)) for name, rows in lookups.items()}
    final, grounding, is_grounded = results[last], None, False
    if logs := _training_logs(run, prepared, training, settings.log_turns):
        answers = _Remembering(logs)
        logs_alone, both = (ask(GroundedModel(answers, model, held_out=True)) for model in (None, models[last]))
        parts = {"logs_alone": summarise(logs_alone), "model_alone": stages[last], "both": summarise(both)}
        grounding = {"turns": logs.turns, **parts}
        lookups[tables.LOGS_ALONE] = logs_alone
        # The verdict is about what `serve` would answer with, which includes the logs only if the run carries them.
        if is_grounded := (run / RUN_LOGS).is_dir():
            final = both
    logged = {stage: page.read_metrics(run / stage / "metrics.jsonl") for stage in models}
    report: Figures = {
        "version": VERSION,
        "seed": seed,
        "judge": judge.name,
        "rubric": judge.rubric,
        "trajectories": len(held_out[: settings.trajectories]),
        "final": last,
        "grounded": is_grounded,
        "stages": stages,
        "baselines": baselines,
        "grounding": grounding,
        "lookup": against_best(final, lookups),
        "sampled": _sampled_gain(models, held_out[: settings.sampled_trajectories], settings, seed),
        "validation": {stage: _validation(own) for stage, own in logged.items() if "validation_loss" in own},
        "teacher": json.loads(file.read_bytes()) if (file := run / "sft/teacher/retention.json").exists() else None,
        "examples": _unseen_examples(final, lookups, training),
        "misses": examples.misses(final),
    }
    subject = "The model with its logs" if is_grounded else "The model"
    report["verdict"] = tables.verdict(subject, _systems(report)[_final_name(report)], report["lookup"])
    write_json(run / "report.json", report)
    page.write_page(
        run / "report.html",
        "run.html",
        name=run.resolve().name,
        report=report,
        systems=_systems(report),
        final_name=_final_name(report),
        headline=_headline(report),
        unseen=_unseen_table(report),
        charts={stage: page.charts(own) for stage, own in logged.items()},
        validation=_validation_table(report["validation"]),
    )
    _print(report, run)
    return report


class _Remembering(Grounding):
    """Keeps each turn's candidates, since the logs alone and the model with them are asked about the same turns."""

    def __init__(self, logs: Logs):
        super().__init__(logs)
        self._found: dict[tuple[int, int], list[Grounded]] = {}

    def candidates(self, trajectory: Trajectory, turn: int, exclude_task: int | None = None) -> list[Grounded]:
        if (key := (id(trajectory), turn)) not in self._found:
            self._found[key] = super().candidates(trajectory, turn, exclude_task)
        return self._found[key]


def _training_logs(run: Path, prepared: Prepared, training: TrainingTurns, most_turns: int) -> Logs | None:
    """The run's own index of its training tasks, or else one of about `most_turns` turns of its training pools."""
    if Logs.is_stored(run / TRAINING_LOGS):
        return Logs.load(run / TRAINING_LOGS)
    if not (most_turns and training.turns):
        return None
    if Logs.is_stored(folder := run / "evaluation" / f"logs-{most_turns}-{prepared.fingerprint[:12]}"):
        return Logs.load(folder)

    def sample() -> Iterator[Trajectory]:
        turns = 0
        for trajectory in training_trajectories(prepared):
            yield trajectory
            if (turns := turns + len(trajectory.turns)) >= most_turns:
                return

    return Logs.build(sample(), folder)


def _systems(report: Figures) -> dict[str, Figures]:
    """The logs alone, each stage alone, and the last stage with the logs."""
    if not (grounding := report["grounding"]):
        return report["stages"]
    both = {f"{report['final']} with the logs": grounding["both"]}
    return {tables.LOGS_ALONE: grounding["logs_alone"], **report["stages"], **both}


def _final_name(report: Figures) -> str:
    return list(_systems(report))[-1] if report["grounded"] else report["final"]


def _headline(report: Figures) -> Table:
    table = tables.headline(_systems(report), report["baselines"])
    if not (grounding := report["grounding"]):
        return table
    note = f"Each stage answers alone. The logs are {grounding['turns']:,} turns of the training tasks."
    return replace(table, note=f"{note} {table.note}".strip())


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


def _unseen_examples(
    results: list[TurnResult], lookups: Mapping[str, list[TurnResult] | None], training: TrainingTurns
) -> Figures:
    """The turns whose action is new, with the same figures for each look-up, since many such turns are easy."""
    seen = {canonical(turn.action) for turn in training.turns}
    places = [place for place, result in enumerate(results) if canonical(result.turn.action) not in seen]
    unseen = [results[place] for place in places]
    searched = "the training pools" if training.complete else f"a sample of {len(training.turns):,} training turns"
    return {
        "title": f"Actions that occur nowhere in {searched}" if unseen else "Held-out turns (no action is new)",
        "unseen_rows": len(unseen),
        "unseen_exact": sum(result.exact for result in unseen) / len(unseen) if unseen else None,
        "unseen": split_trivial(unseen),
        "unseen_lookups": {name: split_trivial([rows[at] for at in places]) for name, rows in lookups.items() if rows},
        "turns": examples.draw(unseen or results, _EXAMPLES),
    }


def _unseen_table(report: Figures) -> Table:
    shown, labels = report["examples"], {"nontrivial": "turns that are not trivial", "trivial": "trivial turns"}
    kinds = {kind: f"{group['rows']:,} {labels[kind]}" for kind in labels if (group := shown["unseen"][kind])}
    rows = [
        Row(name, [tables.cell(split[kind], "exact") for kind in kinds], baseline=name in report["baselines"])
        for name, split in {**shown["unseen_lookups"], _final_name(report): shown["unseen"]}.items()
    ]
    return Table("Exact match on these actions", list(kinds.values()), rows if kinds else [])


def _print(report: Figures, run: Path) -> None:
    shown, final = report["examples"], _systems(report)[_final_name(report)]
    examples.show_examples(f"{shown['title']}, predicted by {_final_name(report)}", shown["turns"][:_EXAMPLES_PRINTED])
    printing.show(_validation_table(report["validation"]))
    printing.show(_headline(report))
    printing.say(
        f"Greedy, on {final['rows']:,} turns of {report['trajectories']:,} held-out trajectories, with 95% intervals. "
        f"The score is the {report['judge']}'s, from 0 to 100."
    )
    if len(final["domains"]) > 1:
        for title, measure in (("Score by domain", "score"), ("Exact match by domain", "exact")):
            printing.show(tables.across(title, "domains", measure, _systems(report), report["baselines"]))
    if final["untagged"] or final["past_context"]:
        printing.say(tables.unusable_answers(final))
    if sampled := report["sampled"]:
        title = f"Sampled at temperature 1: {sampled['rows']:,} held-out answers each, with the same seeds"
        printing.show(tables.gain(title, sampled, sampled["before"], sampled["after"]))
    printing.say(f"\n{report['verdict']}\nReport: {run / 'report.html'}")
