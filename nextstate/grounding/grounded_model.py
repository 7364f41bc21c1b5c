"""A world model grounded in logs: the logs answer what they settle, and a model may answer the rest.

1. If a handler, a replay, a schema or the episode's writes settle the answer, or the logs are sure, no model is asked.
2. Otherwise the model answers, with their best answer and nearest turns in its prompt, and the likelier answer wins.
3. If both are unsure, the one that did better on the domain's held-out tasks wins.
4. If the model's answer is unusable, the logs answer.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace

from nextstate.data.messages import Evidence, Shown
from nextstate.data.pools import task_hash
from nextstate.data.redaction import placeholders
from nextstate.data.trajectory import Trajectory
from nextstate.endpoint.reply import ContextFull
from nextstate.grounding.answers import Grounded, Grounding
from nextstate.grounding.logs import Logs
from nextstate.inference.futures import resolved, then
from nextstate.inference.world_model import Answer, Query, WorldModel
from nextstate.progress import notice

SURE, UNSURE = 0.9, 0.5
NEIGHBOURS = 4


class GroundedModel(WorldModel):
    def __init__(self, grounding: Grounding, model: WorldModel | None = None, held_out: bool = False):
        """`held_out` is for evaluation: a query is then never answered from the logs of its own task."""
        self.grounding, self.model, self._held_out = grounding, model, held_out
        self.counts: Counter[str] = Counter()
        """The model's unusable answers that the logs have `replaced`."""
        self.name = model.name if model else "the logs"
        trained, logged = model.starts if model else {}, grounding.logs.starts
        self.starts = {**logged, **trained}  # the logs' domains come first, and a model keeps the start that it knows

    def submit(self, query: Query, temperature: float = 0.0, max_new_tokens: int | None = None) -> Future[Answer]:
        candidates, asked = self._gather(query)
        if not (self.model and asked):
            return resolved(_answer(candidates[0]))
        try:
            generating = self.model.submit(asked, temperature, max_new_tokens)
        except ContextFull as full:
            generating = Future()
            generating.set_exception(full)

        def choose(done: Future[Answer]) -> Answer:
            if isinstance(done.exception(), ContextFull) and not query.turn:  # there is no history left to forget
                return _answer(candidates[0])
            return self._choose(asked, candidates, done.result())

        return then(generating, choose)

    def predict(
        self, queries: Sequence[Query], temperature: float = 0.0, max_new_tokens: int | None = None
    ) -> Iterator[tuple[int, Answer]]:
        unsettled = []
        for index, query in enumerate(queries):
            candidates, asked = self._gather(query)
            if asked:
                unsettled.append((index, asked, candidates))
            else:
                yield index, _answer(candidates[0])
        if self.model and unsettled:
            for place, answer in self.model.predict([asked for _, asked, _ in unsettled], temperature, max_new_tokens):
                index, asked, candidates = unsettled[place]
                yield index, self._choose(asked, candidates, answer)

    def logprobs(self, query: Query, reasoning: str) -> list[float] | None:
        if not self.model:
            return None
        if self.model.log_tokens:
            query = self._with_logged(query, self._gather(query)[0][0])
        return self.model.logprobs(query, reasoning)

    def close(self) -> None:
        if self.model:
            self.model.close()

    def _gather(self, query: Query) -> tuple[list[Grounded], Query | None]:
        """The logs' candidates, best first, and the query for the model if it is to be asked."""
        trajectory, turn = query.trajectory, query.turn + len(query.forgotten)
        if query.forgotten:  # the logs have no context limit, so they keep the whole episode's state
            trajectory = trajectory.model_copy(update={"turns": [*query.forgotten, *trajectory.turns]})
        best, *_ = candidates = self._candidates(trajectory, turn, self._excluded(query))
        decided = (best.settled or best.confidence >= SURE) and not self._is_steered(query)
        is_asked = self.model and not (decided or best.source == "handler")
        return candidates, self._with_logged(query, best) if is_asked else None

    def _candidates(self, trajectory: Trajectory, turn: int, excluded: int | None) -> list[Grounded]:
        """Imported logs hold placeholders for addresses and keys, so an episode with real ones is tried both ways."""
        given, turns = self.grounding.candidates(trajectory, turn, excluded), trajectory.turns[: turn + 1]
        if given[0].source == "handler" or not (hidden := placeholders([each.action for each in turns])):
            return given
        texts = [{key: _swapped(getattr(each, key), hidden) for key in ("action", "observation")} for each in turns]
        redacted = [each.model_copy(update=changes) for each, changes in zip(turns, texts, strict=True)]
        found = self.grounding.candidates(trajectory.model_copy(update={"turns": redacted}), turn, excluded)
        if (found[0].source == "recorded", found[0].confidence) <= (given[0].source == "recorded", given[0].confidence):
            return given
        real = {placeholder: value for value, placeholder in hidden.items()}
        return [replace(each, observation=_swapped(each.observation, real)) for each in found]

    def _with_logged(self, query: Query, best: Grounded) -> Query:
        if not (self.model and self.model.log_tokens):
            return query
        turns = _nearest(self.grounding.logs, query.trajectory, query.turn, self._excluded(query))
        return replace(query, logged=Shown(best.observation, turns))

    def _is_steered(self, query: Query) -> bool:
        """Only a model can obey an instruction. A whole episode goes only to one that does better than the logs."""
        trajectory = query.trajectory
        leads = bool(self.model and self.model.leads_in(trajectory.domain))
        return bool(
            trajectory.turns[query.turn].instruction or (trajectory.simulated and trajectory.instruction and leads)
        )

    def _excluded(self, query: Query) -> int | None:
        return task_hash(query.trajectory) if self._held_out else query.own_task

    def _choose(self, query: Query, candidates: list[Grounded], answer: Answer) -> Answer:
        assert self.model
        best, steered = candidates[0], self._is_steered(query)
        if answer.error or (steered and answer.observation is None):
            return answer  # the logs must not hide an outage, nor answer in place of an instruction
        if answer.observation is None:
            if not self.counts["replaced"]:
                notice(f"warning: an answer of {self.name} was cut off or untagged. The logs answer in such cases")
            self.counts.update(replaced=1)
            return replace(_answer(best), state=answer.state)
        agreeing = [each.confidence for each in candidates if each.observation == answer.observation]
        known = [*agreeing, *([] if answer.confidence is None else [answer.confidence])]
        evidence = tuple(query.logged.turns) if query.logged else ()
        answer = replace(answer, confidence=max(known, default=None), evidence=evidence)
        confidence, leads = answer.confidence or 0, self.model.leads_in(query.trajectory.domain)
        if steered or (confidence > best.confidence if max(confidence, best.confidence) >= UNSURE else leads):
            return answer
        return replace(_answer(best), state=answer.state)


def held_out_shown(grounding: Grounding, trajectory: Trajectory, turn: int) -> Shown:
    """What a model is shown in training and validation: the same as in use, without the turn's own task."""
    own = task_hash(trajectory)
    return Shown(grounding.answer(trajectory, turn, own).observation, _nearest(grounding.logs, trajectory, turn, own))


def with_held_out_shown(grounding: Grounding, queries: Iterable[Query]) -> list[Query]:
    return [replace(query, logged=held_out_shown(grounding, query.trajectory, query.turn)) for query in queries]


def _nearest(logs: Logs, trajectory: Trajectory, turn: int, exclude_task: int | None) -> list[Evidence]:
    found = logs.nearest(trajectory, turn, NEIGHBOURS, exclude_task)
    return [Evidence(each.episode, each.turn, each.action, each.observation) for each in found]


def _swapped(text: str, replacements: dict[str, str]) -> str:
    pattern = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    return re.sub(pattern, lambda found: replacements[found[0]], text)


def _answer(found: Grounded) -> Answer:
    return Answer(
        found.observation, truncated=False, source=found.source, confidence=found.confidence, evidence=found.evidence
    )
