"""The preflight: what a recipe needs of its hardware, how long it takes, and what would stop it. No weights load."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import try_to_load_from_cache

from nextstate import printing
from nextstate.data.preparation.plan import find_inputs
from nextstate.data.preparation.run import Scales, prepare_sample
from nextstate.data.prepared import Prepared
from nextstate.data.settings import DataSettings
from nextstate.engine.optimizer import slots
from nextstate.engine.settings import check_layout
from nextstate.engine.world import Ranks
from nextstate.errors import UserError
from nextstate.evaluation.page import read_metrics
from nextstate.model.config import RELEASED
from nextstate.model.language_model import LanguageModel
from nextstate.printing import Cell, Row, Table
from nextstate.runs.folder import RunFolder
from nextstate.runs.hours import Speeds, assumed_size
from nextstate.runs.needs import GIB, Needs
from nextstate.runs.pipeline import check_files
from nextstate.runs.preparing import check_pools, recording_environments, tokenizer_source
from nextstate.runs.recipe import Recipe, load_recipe
from nextstate.runs.sizing import DataSize, describe_epochs
from nextstate.settings import STAGES, StageName

_HUB = "hf://"
Figures = dict[str, Any]


def show_plan(recipe: Recipe, out: Path | None, as_json: bool, check: bool) -> None:
    """Print the preflight. With `check`, raise if it found a problem."""
    result = preflight(recipe, out)
    print(json.dumps(result, indent=2)) if as_json else _show(result)
    if check and (problems := result["problems"]):
        raise UserError(f"the plan has {len(problems)} problem{'s' * (len(problems) > 1)}: {problems[0]}")


def preflight(recipe: Recipe, out: Path | None = None) -> Figures:
    """`plan`, with each stage's length and cost, `problems` that would stop the run, and `warnings`.

    `out` is the run folder, if there is one yet. Its data and its metrics are used where they apply.
    """
    run = RunFolder(out) if out else None
    needs = Needs(recipe)
    result, problems, warnings = _summary(needs), list[str](), list[str]()

    def attempt(check: Callable[[], Any]) -> Any:
        try:
            return check()
        except UserError as error:
            problems.append(str(error))

    unfinished = [name for name in recipe.stages if not (run and run.finished(name))]
    recipe = (run and attempt(lambda: run.check(recipe))) or recipe
    attempt(lambda: check_files(recipe, Ranks(), unfinished))
    size: DataSize | None = attempt(lambda: _data_size(recipe, run, unfinished, problems, warnings))
    if size:
        recipe = size.sized(recipe)
        warnings += size.warnings(recipe, unfinished)
    measured = Path(recipe.plan.measured).expanduser() if recipe.plan.measured else out
    if recipe.plan.measured and not any(Path(recipe.plan.measured).expanduser().glob("*/metrics.jsonl")):
        problems.append(f"plan.measured: {recipe.plan.measured} is not a run folder with metrics")
    speeds = None
    if needs.config and result["device"] == "cuda":
        # The shipped corpus has far shorter episodes than any that a GPU recipe is meant for.
        own = size if recipe.data.sources != DataSettings().sources or recipe.data.record else None
        speeds = Speeds(recipe, needs, own or assumed_size(recipe))
        result["assumed"] = speeds.assumptions(data_known=own is not None)
    for name, figures in result["stages"].items():
        settings = recipe.stage(name)
        steps = size.steps(recipe, name) if size else None if settings.epochs else settings.steps
        step_tokens = size.step_tokens(recipe, name) if size else recipe.cpt.batch_tokens if name == "cpt" else None
        hours, source = _hours(recipe, name, steps, step_tokens, measured) if steps else (None, None)
        if steps and speeds and not source:
            hours, source = speeds.stage(name, steps), "arithmetic"
        figures |= {
            "steps": steps,
            "epochs": size.epochs(recipe, name) if size else None,
            "tokens": round(steps * step_tokens) if steps and step_tokens else None,
            "hours": hours,
            "gpu_hours": hours and hours * figures["ranks"],
            "throughput": source,
        }
    if rollouts := result["rollouts"]:
        steps = result["stages"]["gspo"]["steps"]
        _add_hours(rollouts, speeds.rollouts(steps) if speeds and steps else None)
    if evaluation := result["evaluation"]:
        _add_hours(evaluation, speeds.evaluation() if speeds else None)
        if not evaluation["fits"]:
            warnings.append(
                f"evaluation needs {evaluation['memory_gib']:,.1f} GiB on each rank, for the model and its longest "
                "prompt. Evaluate on servers, with eval.urls"
            )
    if (recipe.eval.max_new_tokens or math.inf) < recipe.trained_answer_tokens:
        warnings.append(
            f"eval.max_new_tokens={recipe.eval.max_new_tokens} cuts off answers that GSPO rewards, "
            f"of up to {recipe.trained_answer_tokens:,} tokens"
        )
    if result["fits"] is False:
        problems.append(
            f"It does not fit in {result['available_gib']:g} GiB. Raise plan.ranks or parallel.context, "
            "set parallel.recompute or parallel.offload, or lower data.max_tokens"
        )
    return result | {"problems": problems, "warnings": warnings}


def _add_hours(figures: Figures, hours: float | None) -> None:
    figures |= {"hours": hours, "gpu_hours": hours and hours * figures["ranks"]}


def plan(recipe: Recipe) -> Figures:
    """Parameters, disk and memory. `memory_gib` has the parts of the stage that needs most. It may be None."""
    return _summary(Needs(recipe))


def _summary(needs: Needs) -> Figures:
    recipe, hardware = needs.recipe, needs.recipe.plan
    if not recipe.stages:
        raise UserError("every stage has steps = 0, so there is nothing to plan")
    for name in recipe.stages:
        check_layout(recipe.parallel, recipe.stage(name), needs.config, _ranks(recipe, name))
    parameters = sum(map(math.prod, needs.shapes.values()))
    by_stage = {name: needs.training(name) for name in recipe.stages} if needs.config else {}
    totals = {name: sum(parts.values()) / GIB for name, parts in by_stage.items()}
    result: Figures = {
        "parameters": parameters,
        "active_parameters": needs.config.active(needs.shapes) if needs.config else parameters,
        "trained_parameters": sum(each.numel() for each in needs.model.parameters() if each.requires_grad),
        "ranks": hardware.ranks,
        "device": hardware.device,
        "available_gib": hardware.memory_gib,
        "stages": {
            name: {"ranks": _ranks(recipe, name), "memory_gib": totals.get(name), **_disk(recipe, name, needs.model)}
            for name in recipe.stages
        },
        "rollouts": needs.rollouts().figures() if needs.config and "gspo" in recipe.stages else None,
        "evaluation": needs.evaluation().figures() if needs.config else None,
    }
    if not totals:
        return result | {"stage": None, "memory_gib": None, "total_gib": None, "fits": None}
    stage = max(totals, key=totals.__getitem__)
    parts = {part: size / GIB for part, size in by_stage[stage].items()}
    fits = totals[stage] <= hardware.memory_gib
    return result | {"stage": stage, "memory_gib": parts, "total_gib": totals[stage], "fits": fits}


def _ranks(recipe: Recipe, name: StageName) -> int:
    return recipe.plan.stage_ranks.get(name, recipe.plan.ranks)


def _disk(recipe: Recipe, name: StageName, model: LanguageModel) -> Figures:
    """One checkpoint, and an upper bound on the stage's folder: it holds one more than it keeps while it saves."""
    settings = recipe.stage(name)
    trained = {key: tuple(each.shape) for key, each in model.named_parameters() if each.requires_grad}
    weights = 4 * sum(map(math.prod, trained.values()))
    state = 4 * sum(math.prod(shape) * len(slots(key, shape, settings.optimizer)) for key, shape in trained.items())
    held = settings.keep_checkpoints + 1
    best = (held + 1) * weights if settings.keep_best and settings.validate_every else 0
    return {"checkpoint_gib": (weights + state) / GIB, "disk_gib": (held * (weights + state) + best) / GIB}


def _data_size(
    recipe: Recipe, run: RunFolder | None, stages: list[StageName], problems: list[str], warnings: list[str]
) -> DataSize | None:
    """The size of the run's own data if that is up to date, or else of a sample that is prepared now."""
    with TemporaryDirectory() as scratch:
        own = run and _current_data(recipe, run)
        data, scales = (own, None) if own else _sample(recipe, Path(scratch), warnings)
        if not data:
            return None
        if not scales or max(scales.values()) == 1:  # a sample may miss a small pool or domain
            try:
                check_pools(recipe, data, stages)
                data.pool("test")
            except UserError as error:
                problems.append(str(error))
        return DataSize.of(data, scales)


def _current_data(recipe: Recipe, run: RunFolder) -> Prepared | None:
    with suppress(UserError):
        data = Prepared(run.data)
        if any(map(run.started, STAGES)):
            return data
        settings = recipe.data.model_copy(
            update={"sources": [*recipe.data.sources, *map(str, run.recordings(recipe).values())]}
        )
        if data.manifest.inputs == find_inputs(settings, tokenizer_source(recipe), run.data, recipe.seed).key:
            return data
    return None


def _sample(recipe: Recipe, folder: Path, warnings: list[str]) -> tuple[Prepared | None, Scales | None]:
    """Prepare a sample of the sources. Nothing is downloaded or recorded for it."""
    settings, init = recipe.data, recipe.model.init
    unknown = "epochs are unknown until `nextstate prepare` has run and plan is given its --out, because"
    local = settings.model_copy(
        update={
            "sources": [name for name in settings.sources if not name.startswith(_HUB)],
            "benchmarks": [name for name in settings.benchmarks if not name.startswith(_HUB)],
            "documents": {key: name for key, name in settings.documents.items() if not name.startswith(_HUB)},
        }
    )
    find_inputs(local, None, folder, recipe.seed)  # raises if a file is missing
    if recording_environments(settings) or local != settings:
        warnings.append(f"{unknown} some of the data is yet to be {'recorded' if local == settings else 'downloaded'}")
        return None, None
    stand_in = init in RELEASED and not Path(init).exists() and not try_to_load_from_cache(init, "tokenizer.json")
    if not (
        sample := prepare_sample(
            settings, None if stand_in else tokenizer_source(recipe), folder, recipe.seed, stand_in
        )
    ):
        warnings.append(f"{unknown} a source is too large to read now, and cannot be sampled")
    elif stand_in:
        warnings.append(f"the tokenizer of {init} is not downloaded, so tokens were counted with a stand-in")
    return sample or (None, None)


def _hours(
    recipe: Recipe, name: StageName, steps: int, step_tokens: float | None, measured: Path | None
) -> tuple[float | None, str | None]:
    """The stage's hours, and where the throughput came from. Time is taken to scale inversely with the ranks."""
    stated, ranks = recipe.plan.tokens_per_second, _ranks(recipe, name)
    if (rate := stated.get(name) if isinstance(stated, dict) else stated) and step_tokens:
        return steps * step_tokens / (rate * ranks) / 3600, "stated"
    if not (measured and (metrics := read_metrics(measured / name / "metrics.jsonl")).get("seconds")):
        return None, None
    scale = max(metrics.get("ranks", {0: ranks}).values()) / ranks
    step = median(metrics["seconds"].values())
    with suppress(UserError):
        step *= _batch(recipe, name) / _batch(load_recipe([measured / "recipe.toml"]), name)
    settings = recipe.stage(name).model_copy(update={"steps": steps})
    validation = fmean(metrics.get("validation_seconds", {0: 0}).values())
    seconds = steps * step + validation * sum(map(settings.validates, range(steps + 1)))
    return seconds * scale / 3600, f"measured in {measured}"


def _batch(recipe: Recipe, name: StageName) -> int:
    batches = recipe.cpt.batch_tokens, recipe.sft.batch_trajectories, recipe.gspo.prompts * recipe.gspo.group_size
    return batches[STAGES.index(name)]


def _cells(rows: Figures, columns: dict[str, tuple[str, Callable[[Any], str]]]) -> tuple[list[str], list[Row]]:
    return [title for title, _ in columns.values()], [
        Row(name, [Cell("?" if figures[key] is None else text(figures[key])) for key, (_, text) in columns.items()])
        for name, figures in rows.items()
    ]


def _throughput_note(result: Figures) -> str:
    sources = sorted({figures["throughput"] for figures in result["stages"].values()} - {None})
    if not sources:
        return "For hours, set plan.tokens_per_second, or plan.measured to a short trial's folder."
    note = f"Throughput: {'; '.join(sources)}."
    if result["rollouts"]:
        note += " GSPO's hours include its rollouts."
    return f"{note} {result['assumed']}" if "assumed" in result else note


def _show(result: Figures) -> None:
    counts = ("parameters", "active_parameters", "trained_parameters")
    printing.show(Table("Model", ["count"], [Row(key.replace("_", " "), [Cell(f"{result[key]:,}")]) for key in counts]))
    stages, unit = result["stages"], "GPU" if result["device"] == "cuda" else "rank"
    columns: dict[str, tuple[str, Callable[[Any], str]]] = {
        "steps": ("steps", "{:,}".format),
        "epochs": ("epochs", describe_epochs),
        "tokens": ("tokens", "{:,}".format),
        "disk_gib": ("disk, GiB", "{:,.1f}".format),
    }
    printing.show(Table("Stages, by estimate", *_cells(stages, columns)))
    columns = {
        "ranks": (f"{unit}s", "{:,}".format),
        "memory_gib": ("GiB each", "{:,.1f}".format),
        "hours": ("hours", "{:,.2f}".format),
        "gpu_hours": (f"{unit}-hours", "{:,.2f}".format),
    }
    sampled = {
        f"{name}{' on servers' * figures['served']}": figures
        for name in ("rollouts", "evaluation")
        if (figures := result[name])
    }
    printing.show(Table("Memory and time, by estimate", *_cells(stages | sampled, columns), _throughput_note(result)))
    if result["memory_gib"] is None:
        printing.say("Memory is estimated only for Qwen3.5, Qwen3, Qwen2 and Llama models.")
    else:
        parts = result["memory_gib"] | {"total": result["total_gib"]}
        title = f"Each of {stages[result['stage']]['ranks']} x {result['device']}, in {result['stage']}"
        verdict = f"It fits in {result['available_gib']:g} GiB, by this estimate." if result["fits"] else ""
        printing.show(
            Table(title, ["GiB"], [Row(part, [Cell(f"{size:.1f}")]) for part, size in parts.items()], verdict)
        )
    for kind in ("warning", "problem"):
        for line in result[f"{kind}s"]:
            printing.say(f"{kind}: {line}")
