"""Fidelity by depth when a model is fed its own predictions, as it is when it serves as a simulator."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from nextstate.data.trajectory import Turn
from nextstate.evaluation.results import Result
from nextstate.evaluation.summary import Figures, figures, grouped
from nextstate.inference.world_model import Answer, Query, WorldModel

_DEPTHS = (1, 2, 3, 4, 5, 7, 9, 13, 17, 25, 33, 65)
"""The first turn of each band."""


class SelfFed(WorldModel):
    """Takes every turn of each trajectory. The actions stay the recorded ones, and the history is the model's."""

    def __init__(self, model: WorldModel):
        self.name, self._model = f"{model.name} on its own predictions", model

    def predict(
        self, queries: Sequence[Query], temperature: float = 0.0, max_new_tokens: int | None = None
    ) -> Iterator[tuple[int, Answer]]:
        depths = defaultdict(list)
        for index, query in enumerate(queries):
            depths[query.turn].append(index)
        histories: dict[int, list[Turn]] = defaultdict(list)
        for depth, indexes in sorted(depths.items()):
            asked = []
            for query in (queries[index] for index in indexes):
                turn, history = query.trajectory.turns[depth], histories[id(query.trajectory)]
                # A recorded state after the first would put the episode back on the real track.
                history.append(turn.model_copy(update={"observation": "", "state": "" if depth else turn.state}))
                asked.append(Query(query.trajectory.model_copy(update={"turns": list(history)}), depth, query.seed))
            for place, prediction in self._model.predict(asked, temperature, max_new_tokens):
                history = histories[id(queries[indexes[place]].trajectory)]
                history[-1] = history[-1].model_copy(update={"observation": prediction.observation or ""})
                yield indexes[place], prediction


def by_depth(real: Sequence[Result], own: Sequence[Result]) -> list[Figures]:
    """The same turns with the real history and with the model's own, in bands of depth."""

    def band(result: Result) -> list[int]:
        return [max(first for first in _DEPTHS if first <= result.query.turn + 1)]

    bands, fed = [], grouped(own, band)
    for first, rows in grouped(real, band).items():
        last = max(result.query.turn + 1 for result in rows)
        label = f"{first}-{last}" if last > first else str(first)
        bands.append({"turns": label, "real": figures(rows), "own": figures(fed[first])})
    return bands
