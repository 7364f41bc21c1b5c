"""A model's results beside others: the baselines, the logs alone, an earlier evaluation, and its own rollouts."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

from nextstate.data.trajectory import Turn
from nextstate.errors import UserError
from nextstate.evaluation.results import TurnResult, key_of
from nextstate.evaluation.summary import figures, grouped, paired
from nextstate.evaluation.trust import Figures
from nextstate.inference.world_model import Answer, Query, WorldModel
from nextstate.progress import notice
from nextstate.scoring.judge import Judge
from nextstate.scoring.rubric import VERSION as RUBRIC
from nextstate.scoring.rubric import overall, score

_DEPTHS = (1, 2, 3, 4, 5, 7, 9, 13, 17, 25, 33, 65)
"""The first turn of each band of depth in `--rollout`."""


def against_best(results: list[TurnResult], lookups: Mapping[str, list[TurnResult] | None]) -> Figures:
    """The paired gain over the best-scoring of the ways to answer without a model."""

    def mean_of_domains(rows: list[TurnResult]) -> float:
        return fmean(fmean(row.score for row in own) for own in grouped(rows, lambda row: [row.domain]).values())

    name, best = max(
        ((name, rows) for name, rows in lookups.items() if rows), key=lambda each: mean_of_domains(each[1])
    )
    return {"name": name, **paired(results, best)}


class EarlierEvaluation:
    """The results in an earlier `--out` folder, for a paired comparison."""

    def __init__(self, folder: Path, queries: Sequence[Query], judge: Judge):
        """Raise before any prediction is made if the two evaluations are not comparable."""
        try:
            scores = json.loads((folder / "scores.json").read_bytes())
            self._model, their_judge = scores["model"], scores["judge"]
            with (folder / "predictions.jsonl").open("rb") as lines:
                rows = {row["key"]: row for row in (line.get("nextstate", line) for line in map(json.loads, lines))}
            answers = {key: (row["prediction"], bool(row["exact"]), float(row["score"])) for key, row in rows.items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"--against {folder}: name the --out folder of a finished `nextstate eval`") from None
        if their_judge != judge.name:
            raise UserError(f"{folder} was judged by {their_judge}, not {judge.name}. Use the same judge for both")
        if missing := sum(key_of(query) not in answers for query in queries):
            raise UserError(
                f"{folder} lacks {missing:,} of these {len(queries):,} turns. Use the same DATA, --limit and --seed"
            )
        self._remarked = judge.rubric is not None and scores.get("rubric", 1) != judge.rubric
        if self._remarked:
            notice(f"{folder} was marked by another version of the offline rubric, so its predictions are marked again")
        self._rows = {}
        for query in queries:
            prediction, exact, marked = answers[key_of(query)]
            if self._remarked:
                marked = overall(score(query.trajectory, query.turn, prediction, judge.rubric or RUBRIC))
            self._rows[key_of(query)] = SimpleNamespace(score=marked, exact=exact)

    def compare(self, results: Sequence[TurnResult]) -> Figures:
        domains = grouped(results, lambda result: [result.domain])
        by_domain = {name: self._paired(rows) for name, rows in domains.items()}
        return {"against": self._model, "marked_again": self._remarked, **self._paired(results), "domains": by_domain}

    def _paired(self, results: Sequence[TurnResult]) -> Figures:
        return paired(results, [self._rows[key_of(result.query)] for result in results])


class SelfFed(WorldModel):
    """Replays the recorded actions on the model's own observations. It needs a query for every turn."""

    def __init__(self, model: WorldModel):
        self.name, self._model = f"{model.name} on its own predictions", model

    def predict(
        self, queries: Sequence[Query], temperature: float = 0.0, max_new_tokens: int | None = None
    ) -> Iterator[tuple[int, Answer]]:
        depths = defaultdict(list)
        for index, query in enumerate(queries):
            depths[query.turn].append(index)
        histories: dict[int, list[Turn]] = defaultdict(list)
        forgotten: dict[int, int] = defaultdict(int)
        for depth, indexes in sorted(depths.items()):
            asked = []
            for query in (queries[index] for index in indexes):
                turn, history = query.trajectory.turns[depth], histories[key := id(query.trajectory)]
                # A recorded state after the first would put the episode back on the real track.
                history.append(turn.model_copy(update={"observation": "", "state": "" if depth else turn.state}))
                remembered = query.trajectory.model_copy(update={"turns": history[(cut := forgotten[key]) :]})
                asked.append(Query(remembered, depth - cut, query.seed, forgotten=history[:cut]))
            for place, answer in self._model.predict(asked, temperature, max_new_tokens):
                history = histories[key := id(queries[indexes[place]].trajectory)]
                history[-1] = history[-1].model_copy(update={"observation": answer.observation or ""})
                forgotten[key] += answer.forgotten
                yield indexes[place], replace(answer, forgotten=forgotten[key])


def by_depth(real: Sequence[TurnResult], own: Sequence[TurnResult]) -> list[Figures]:
    """The same turns with the real history and with the model's own, in bands of depth."""

    def band(result: TurnResult) -> list[int]:
        return [max(first for first in _DEPTHS if first <= result.query.turn + 1)]

    bands, fed = [], grouped(own, band)
    for first, rows in grouped(real, band).items():
        last = max(result.query.turn + 1 for result in rows)
        label = f"{first}-{last}" if last > first else str(first)
        bands.append({"turns": label, "real": figures(rows), "own": figures(fed[first])})
    return bands
