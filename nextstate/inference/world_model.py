"""The world model: a trajectory up to an action in, the predicted observation out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import groupby
from types import MappingProxyType
from typing import Literal

from nextstate.data.actions import entered_line
from nextstate.data.markup import Prediction
from nextstate.data.messages import Evidence, Message, Messages, Shown
from nextstate.data.prompting import Prompting, Start
from nextstate.data.system_prompt import Template
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.endpoint.reply import ContextFull, RequestFailed
from nextstate.inference.calibration import Calibration, Leads, Likelihood
from nextstate.inference.futures import resolved, then
from nextstate.inference.generator import Generation, GenerationRequest, Generator
from nextstate.progress import notice

Source = Literal["handler", "recorded", "derived", "model"]
DEFAULT_LOG_TOKENS = 2000
_ASKED_AHEAD = 64  # queries of one trajectory at a time, which bounds the refusals when its context fills


@dataclass(frozen=True)
class Query:
    """Asks for the observation of one turn, given the turns before it."""

    trajectory: Trajectory
    turn: int
    seed: int = 0
    """Decides the sample. The same query gives the same prediction whatever is batched with it."""
    logged: Shown | None = None
    """The logs' draft and nearest turns, for a model's prompt."""
    draft_bonus: float | None = None
    """Overrides the calibrated bonus of the draft's tokens."""
    own_task: int | None = None
    """The hash of a task whose logs must not be used."""
    forgotten: Sequence[Turn] = ()
    """The turns before the trajectory's first, which no longer fit a model's context."""


@dataclass(frozen=True)
class Answer(Prediction):
    """A prediction, and how it ended."""

    truncated: bool | None = None
    """The token limit ended it. None if the model does not say."""
    error: str = ""
    """Why the server gave no answer at all."""
    source: Source = "model"
    confidence: float | None = None
    """The probability that the observation is right. None for a server that gives no log-probs."""
    evidence: tuple[Evidence, ...] = ()
    """The logged turns that it rests on, or that the model was shown."""
    likelihood: Likelihood | None = None
    forgotten: int = 0
    """How many of the trajectory's oldest turns were left out, to fit the context."""
    state: object = field(default=None, compare=False, repr=False)
    """From `submit`: while you hold it, the next turn of this trajectory reads only its new tokens."""

    def stored(self) -> "Answer":
        return replace(self, state=None)


class WorldModel:
    """Implement `submit` or `predict`, or both. Each is defined here by the other."""

    name: str
    starts: Mapping[str, Start] = MappingProxyType({})
    """How the training episodes of each domain began, if that is known."""
    log_tokens = 0
    """The budget for logged turns in its prompts. 0 if it is shown none."""
    leads: Leads = True
    """Whether its answer is the better guess where neither it nor the logs are sure."""

    def leads_in(self, domain: str) -> bool:
        return self.leads if isinstance(self.leads, bool) else domain in self.leads

    def submit(self, query: Query, temperature: float = 0.0, max_new_tokens: int | None = None) -> Future[Answer]:
        """Start one prediction, from any thread. This call or the future may raise `ContextFull`."""
        return resolved(next(self.predict([query], temperature, max_new_tokens))[1])

    def predict(
        self, queries: Sequence[Query], temperature: float = 0.0, max_new_tokens: int | None = None
    ) -> Iterator[tuple[int, Answer]]:
        """Yield each query's index with its answer, as they finish. Keep a trajectory's queries together."""
        for index, query in enumerate(queries):
            yield index, self.submit(query, temperature, max_new_tokens).result()

    def logprobs(self, query: Query, reasoning: str) -> list[float] | None:
        """Of each token of the turn's own observation, after `reasoning`. None if the model does not tell."""
        return None

    def close(self) -> None:
        """Release the model."""


class PromptedModel(WorldModel):
    """Renders a trajectory as chat messages, has a generator complete them, and reads the tagged observation."""

    def __init__(self, generator: Generator, template: Template | None = None, log_tokens: int | None = None):
        """`template` and `log_tokens` replace the system prompt and the budget that the model was trained with."""
        self.generator, self.name, self.starts = generator, generator.name, generator.prompting.starts
        template = template or generator.prompting.template
        self.messages = Messages(template, generator.markup, generator.canonical_actions)
        self._calibration = generator.calibration or Calibration()
        self.draft_bonus, trained = self._calibration.draft_bonus, generator.prompting
        self.leads = model_leads(self._calibration, trained)
        self.echoing = [] if trained.reasoning else trained.echoing
        usual = trained.log_tokens if trained.trained_here else DEFAULT_LOG_TOKENS
        self.log_tokens = usual if log_tokens is None else log_tokens
        if trained.trained_here and self.log_tokens > usual:
            notice(f"warning: {self.name} was trained with {usual:,} tokens of logged turns, and is now shown more")

    def submit(self, query: Query, temperature: float = 0.0, max_new_tokens: int | None = None) -> Future[Answer]:
        def read(done: Future[Generation]) -> Answer:
            try:
                return replace(self._rated(query, done.result()), state=done.result().state)
            except ContextFull:
                raise
            except RequestFailed as error:
                return self.read(Generation(error=str(error)))

        (prompt,) = self.prompts([query])
        return then(self.generator.submit(self._request(query, prompt, temperature, max_new_tokens)), read)

    def predict(
        self, queries: Sequence[Query], temperature: float = 0.0, max_new_tokens: int | None = None
    ) -> Iterator[tuple[int, Answer]]:
        for index, generation in self._generate(queries, temperature, max_new_tokens):
            yield index, self._rated(queries[index], generation)

    def _generate(
        self, queries: Sequence[Query], temperature: float, max_new_tokens: int | None, must_fit: bool = False
    ) -> Iterator[tuple[int, Generation]]:
        return self.generator.generate(
            replace(self._request(query, prompt, temperature, max_new_tokens), must_fit=must_fit and query.turn > 0)
            for query, prompt in zip(queries, self.prompts(queries), strict=True)
        )

    def _request(self, query: Query, prompt: list[Message], temperature: float, limit: int | None) -> GenerationRequest:
        """The draft and the echo know nothing of an instruction, so they guide no answer that has one to obey."""
        trajectory, guide = query.trajectory, None
        instructed = trajectory.turns[query.turn].instruction or (trajectory.simulated and trajectory.instruction)
        bonus = self.draft_bonus if query.draft_bonus is None else query.draft_bonus
        if query.logged and self.log_tokens and bonus and not instructed:
            guide = query.logged.draft, bonus
        echoes = trajectory.domain in self.echoing and not instructed
        line = entered_line(trajectory.turns[query.turn].action) if echoes else ""
        return GenerationRequest(
            prompt, limit, temperature, seed=query.seed, stop_loops=not temperature, guide=guide, first_line=line
        )

    def logprobs(self, query: Query, reasoning: str) -> list[float] | None:
        (prompt,) = self.prompts([query])
        return self.generator.logprobs(prompt, query.trajectory.turns[query.turn].observation, reasoning)

    def close(self) -> None:
        self.generator.close()

    def prompts(self, queries: Sequence[Query]) -> Iterator[list[Message]]:
        """The messages of each query. A trajectory is rendered once for all its turns."""
        for _, group in groupby(queries, key=lambda query: id(query.trajectory)):
            together = list(group)
            whole = self.messages.prompt(together[0].trajectory, max(query.turn for query in together))
            for query in together:
                *history, action = whole[: 2 * query.turn + 2]
                logged = self.messages.logged(query.logged, self.log_tokens, self.generator.count_tokens)
                yield [*history, action | {"content": action["content"] + logged}]

    def read(self, generation: Generation) -> Answer:
        """An answer that was cut off has no observation."""
        found = self.messages.markup.extract(generation.text, generation.thinking)
        observation = None if generation.truncated else found.observation
        reasoning = generation.reasoning or ("" if generation.truncated else found.reasoning)
        return Answer(observation, reasoning, generation.text, generation.truncated, generation.error)

    def _rated(self, query: Query, generation: Generation) -> Answer:
        answer = self.read(generation)
        if answer.observation is None or not generation.logprobs:
            return answer
        likelihood, action = (
            Likelihood(sum(generation.logprobs), len(generation.logprobs)),
            query.trajectory.turns[query.turn].action,
        )
        confidence = self._calibration.confidence(action, answer.observation, likelihood)
        return replace(answer, confidence=confidence, likelihood=likelihood)


class ForgettingModel(PromptedModel):
    """Its `predict` treats a trajectory that outgrows the context as an episode does, so evaluation matches use."""

    def predict(
        self, queries: Sequence[Query], temperature: float = 0.0, max_new_tokens: int | None = None
    ) -> Iterator[tuple[int, Answer]]:
        waiting: dict[int, list[int]] = defaultdict(list)  # each trajectory's unanswered queries
        for index, query in enumerate(queries):
            waiting[id(query.trajectory)].append(index)
        for indexes in waiting.values():
            indexes.sort(key=lambda index: queries[index].turn)
        forgotten = dict.fromkeys(waiting, 0)
        while waiting := {key: indexes for key, indexes in waiting.items() if indexes}:
            places, asked = [], []
            for key, indexes in waiting.items():
                whole, cut = queries[indexes[0]].trajectory, forgotten[key]
                remembered = whole.model_copy(update={"turns": whole.turns[cut:]})
                for index in indexes[:_ASKED_AHEAD]:
                    places.append((key, index))
                    asked.append(replace(queries[index], trajectory=remembered, turn=queries[index].turn - cut))
            refused = set()
            for place, generation in self._generate(asked, temperature, max_new_tokens, must_fit=True):
                key, index = places[place]
                if generation.context_full and asked[place].turn:
                    refused.add(key)
                else:
                    waiting[key].remove(index)
                    yield index, replace(self._rated(asked[place], generation), forgotten=forgotten[key])
            for key in refused:
                forgotten[key] = forget_half(forgotten[key], queries[waiting[key][0]].turn)


def forget_half(forgotten: int, turns: int) -> int:
    """Of `turns`, how many are forgotten once the older half of those still remembered is dropped."""
    return (forgotten + turns + 1) // 2


def model_leads(calibration: Calibration, trained: Prompting) -> Leads:
    """Whether a model's unsure answer is a better guess than the logs'."""
    if calibration.leads is not None:
        return calibration.leads
    # Until it is measured, a small model that was trained from scratch is not trusted over the logs.
    return not (trained.trained_here and trained.template == "compact")
