"""What makes a run a simulator: the indexes of its logs, and the fit of its model's confidence."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean, stdev

from nextstate.data.importers import sources
from nextstate.data.pools import held_out_sample
from nextstate.data.prepared import Prepared
from nextstate.data.prompting import Prompting
from nextstate.data.settings import Pool
from nextstate.data.trajectory import Trajectory
from nextstate.evaluation.results import TurnResult, every_turn, predict_and_judge
from nextstate.grounding.opening import RUN_LOGS, TRAINING_LOGS
from nextstate.inference.calibration import Calibration
from nextstate.inference.world_model import Query, WorldModel
from nextstate.progress import notice
from nextstate.runs.folder import RunFolder
from nextstate.runs.recipe import Recipe
from nextstate.runs.report import load_local
from nextstate.scoring.judge import OfflineJudge
from nextstate.settings import STAGES
from nextstate.stages.retrieval import Retrieval

_TRAINING_POOLS: tuple[Pool, ...] = ("cpt", "sft", "rl")
CALIBRATION_TURNS = 600
_DRAFT_BONUSES, _BONUS_TURNS = (0.0, 3.0, 6.0, 12.0), 150


def index_logs(recipe: Recipe, run: RunFolder, data: Prepared) -> None:
    """Index the training pools, for training and the report, and all of the sources, for use as a simulator."""
    from nextstate.grounding.logs import Logs

    def everything() -> Iterator[Trajectory]:
        names = [*recipe.data.sources, *map(str, run.recordings(recipe).values())]
        for source in chain.from_iterable(map(sources.resolve, names)):
            read = sources.read(source, sources.ImportOptions(), sources.Tally())
            yield from (each for each in read if recipe.data.simulated or not each.simulated)

    pools = chain.from_iterable(data.pool(name) for name in _TRAINING_POOLS if data.size(name))
    for name, trajectories in ((TRAINING_LOGS, pools), (RUN_LOGS, everything())):
        # Until training has started, the data may still change.
        if not (Logs.is_stored(run.path / name) and any(map(run.started, STAGES))):
            Logs.build(trajectories, run.path / name)


def retrieval_for(recipe: Recipe, run: RunFolder, data: Prepared) -> Retrieval | None:
    if not recipe.grounding.enabled:
        return None
    from nextstate.grounding.answers import Grounding
    from nextstate.grounding.logs import Logs

    return Retrieval(Grounding(Logs.load(run.path / TRAINING_LOGS)), recipe.grounding, data.sample(300))


def calibrate(recipe: Recipe, run: RunFolder, data: Prepared, load: Callable[[Path], WorldModel] = load_local) -> None:
    """Fit the last stage's confidence, and how firmly it keeps to a draft, unless that is done or has no data."""
    folder = next((run.model(stage) for stage in reversed(STAGES) if run.finished(stage)), None)
    if not folder or not data.size("validation") or Calibration.read(folder):
        return
    queries = every_turn(held_out_sample(data.pool("validation"), recipe.validation.trajectories, recipe.seed), 0)
    chosen = random.Random(recipe.seed).sample(range(len(queries)), min(len(queries), CALIBRATION_TURNS))
    queries, from_logs = [queries[place] for place in sorted(chosen)], list[TurnResult]()
    if recipe.grounding.enabled:
        queries, from_logs = _left_to_the_model(queries, run.path / TRAINING_LOGS)
    with closing(load(folder)) as model:
        model.name = "its confidence"

        def ask(asked: list[Query], bonus: float) -> list[TurnResult]:
            asked = [replace(query, draft_bonus=bonus) for query in asked]
            return predict_and_judge(model, asked, OfflineJudge(), 0, recipe.validation_answer_tokens)

        trained, bonus = Prompting.read(folder), 0.0
        if queries and trained.log_tokens and not (trained.reasoning or recipe.eval.urls):
            some = queries[:: math.ceil(len(queries) / _BONUS_TURNS)]
            bonus = max(_DRAFT_BONUSES, key=lambda bonus: fmean(each.score for each in ask(some, bonus)))
        results = ask(queries, bonus)
    rows = [
        (each.turn.action, each.answer.observation, each.answer.likelihood, each.passed)
        for each in results
        if each.answer.observation is not None and each.answer.likelihood
    ]
    fitted = Calibration.fit((turn.action for each in data.sample(1000) for turn in each.turns), rows)
    if recipe.grounding.enabled:
        leads = leading_domains(results, from_logs)
        fitted = fitted.model_copy(update={"leads": leads, "draft_bonus": bonus})
        who = f"the model answers in {', '.join(leads)}, and elsewhere the logs" if leads else "the logs answer"
        notice(f"Where neither is sure, {who}.")
    fitted.write(folder)


def leading_domains(from_model: list[TurnResult], from_logs: list[TurnResult]) -> list[str]:
    """Those in which the model clearly scores higher. One model can know a terminal well and guess badly at search."""
    gains = defaultdict[str, defaultdict[str, list[float]]](lambda: defaultdict(list))
    for ours, logs in zip(from_model, from_logs, strict=True):
        if ours.answer.likelihood:  # the logs replace an unusable answer, so such a turn counts for neither
            trajectory = ours.query.trajectory
            gains[trajectory.domain][trajectory.id].append(ours.score - logs.score)
    return sorted(domain for domain, episodes in gains.items() if _is_clear(list(map(fmean, episodes.values()))))


def _is_clear(gains: list[float]) -> bool:
    """Whether their mean is two standard errors above 0."""
    return len(gains) > 1 and fmean(gains) > 2 * stdev(gains) / math.sqrt(len(gains))


def _left_to_the_model(queries: list[Query], index: Path) -> tuple[list[Query], list[TurnResult]]:
    """The queries that the logs are unsure of, with their logged turns, and how the logs do on them."""
    from nextstate.grounding.answers import Grounding
    from nextstate.grounding.grounded_model import SURE, GroundedModel, with_held_out_shown
    from nextstate.grounding.logs import Logs

    grounding = Grounding(Logs.load(index))
    results = predict_and_judge(GroundedModel(grounding, held_out=True), queries, OfflineJudge())
    unsure = [each for each in results if (each.answer.confidence or 0) < SURE]
    return with_held_out_shown(grounding, (each.query for each in unsure)), unsure
