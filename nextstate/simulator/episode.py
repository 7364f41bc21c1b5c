"""An episode in the simulator: an environment that can also look ahead, fork and rewind."""

import copy
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Self

from pydantic import Field

from nextstate.data.actions import Action, canonical, command_action, looks_like_keystrokes, plain
from nextstate.data.messages import Evidence
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.endpoint.reply import ContextFull
from nextstate.envs.environment import Environment, Opening
from nextstate.envs.real import SimulationFailed
from nextstate.inference.futures import awaited
from nextstate.inference.world_model import Answer, Query, Source, WorldModel, forget_half
from nextstate.progress import notice
from nextstate.simulator.control import Control

RETRY_TEMPERATURE = 0.7  # a greedy answer would fail in the same way again
_STATES = 2  # the model's state at this action and at the one before: enough to try another action, or to rewind a step
_Attempts = Generator[tuple[Query, float], Answer, tuple["PredictedTurn", int]]


class PredictedTurn(Turn):
    """A turn that a simulator gave. It compares and is stored as a plain `Turn`."""

    source: Source = Field("model", exclude=True)
    confidence: float | None = Field(None, exclude=True)
    """The probability that the observation is right. None for a model that gives no log-probs."""
    evidence: tuple[Evidence, ...] = Field((), exclude=True)
    """The logged turns that the answer rests on, or that the model was shown."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Turn) and self.model_dump() == other.model_dump()


class Unsure(SimulationFailed):
    """The answer's confidence is below `min_confidence`. `predicted` is the turn that was refused."""

    def __init__(self, predicted: PredictedTurn, least: float):
        found = "unknown" if predicted.confidence is None else f"{predicted.confidence:.2f}"
        super().__init__(
            f"the simulator is unsure of {plain(predicted.action)[:200]!r}: its confidence is {found}, and the minimum "
            f"is {least:g}. Add logs of such actions or a handler, or lower the minimum"
        )
        self.predicted = predicted


@dataclass(frozen=True)
class Behaviour:
    """All that an episode takes from its simulator."""

    model: WorldModel
    counts: Counter[str]
    retries: int
    temperature: float
    controls: Sequence[Control]
    keystroke_seconds: float | None
    """Set where actions are terminal keystrokes."""
    min_confidence: float = 0.0


class Episode(Environment):
    """Get one from `Simulator.episode`. It takes one action at a time; many episodes may step at once."""

    def __init__(self, behaviour: Behaviour, start: Trajectory, seed: int):
        self._behaviour, self._start, self.domain = behaviour, start, start.domain
        self._states: list[object] = []
        self.own_task: int | None = None  # set by the critic
        self.reset(seed)

    def reset(self, seed: int = 0) -> Opening:
        """Back to the initial state. The seed decides the samples and the controls."""
        self.seed = seed
        self._turns: list[Turn] = []
        self._forgotten = [0]  # before each turn, and now
        return self.opening

    def step(self, action: Action, instruction: str = "") -> str:
        """Act, and return the predicted observation. `instruction` steers this turn alone."""
        return self._accept(*self._wait(self._attempts(action, instruction)))

    async def astep(self, action: Action, instruction: str = "") -> str:
        """`step` for an event loop. Cancelling it frees the work, and leaves the episode as it was."""
        attempts = self._attempts(action, instruction)
        try:
            question = next(attempts)
            while True:
                try:
                    answered = await awaited(partial(self._behaviour.model.submit, *question))
                except ContextFull as full:
                    question = attempts.throw(full)
                else:
                    question = attempts.send(answered)
        except StopIteration as done:
            return self._accept(*done.value)

    def predict(self, action: Action, instruction: str = "") -> PredictedTurn:
        """The turn that `step` would add, with its `source` and `confidence`, however low. Nothing is added."""
        return self._wait(self._attempts(action, instruction))[0]

    def observe(self, action: Action, observation: str, instruction: str = "") -> None:
        """Add a turn that happened elsewhere, such as in the real environment."""
        self._add(Turn(action=self.expand(action), observation=observation, instruction=instruction), self.forgotten)

    def logprobs(self, turn: Turn) -> list[float] | None:
        """Of each token of the turn's observation and of its end, were it next, after the turn's `reasoning`.

        None for a model behind a server.
        """
        forgotten = self.forgotten
        while True:
            try:
                return self._behaviour.model.logprobs(self._query(turn, forgotten), turn.reasoning)
            except ContextFull as full:
                forgotten = self._forget(forgotten, full)

    def fork(self) -> Self:
        """An independent episode with the same history and seed."""
        other = copy.copy(self)
        other._turns, other._forgotten = list(self._turns), list(self._forgotten)
        return other

    def rewind(self, steps: int = 1) -> None:
        if not 0 <= steps <= len(self._turns):
            raise ValueError(f"cannot rewind {steps} steps of {len(self._turns)}")
        del self._turns[len(self._turns) - steps :], self._forgotten[len(self._forgotten) - steps :]

    def close(self) -> None:
        """Let go of the model's state."""
        self._states = []

    @property
    def opening(self) -> Opening:
        """What `reset` returns."""
        start = self._start
        return Opening(start.initial_state, start.action_space, start.instruction, start.tools, dict(start.meta))

    @property
    def turns(self) -> tuple[Turn, ...]:
        return tuple(self._turns)

    @property
    def trajectory(self) -> Trajectory:
        """The episode so far, marked as simulated."""
        return self._start.model_copy(update={"turns": self._turns}).model_copy(deep=True)

    @property
    def forgotten(self) -> int:
        """How many of the oldest turns no longer fit the model's context."""
        return self._forgotten[-1]

    def expand(self, text: Action) -> str:
        """The action meant by `text`: in a terminal, a bare command is typed and entered."""
        if not isinstance(text, str):
            return canonical(text)
        seconds = self._behaviour.keystroke_seconds
        if seconds is None or looks_like_keystrokes(text):
            return text
        return command_action(text.removesuffix("\n"), seconds)

    def _attempts(self, action: Action, instruction: str) -> _Attempts:
        """Yield queries with their temperatures until one is answered. Return the turn and the turns forgotten."""
        behaviour, action = self._behaviour, self.expand(action)
        draws = Random(f"{self.seed} {len(self._turns)}")
        instructions = [instruction, *(control(self._turns, action, draws) for control in behaviour.controls)]
        turn = Turn(action=action, observation="", instruction=" ".join(filter(None, instructions)))
        forgotten, faults = self.forgotten, list[str]()
        while len(faults) <= behaviour.retries:
            temperature = max(behaviour.temperature, RETRY_TEMPERATURE) if faults else behaviour.temperature
            seed = Random(f"{self.seed} {len(self._turns)} {len(faults)} {action}").getrandbits(62)
            try:
                answer = yield self._query(turn, forgotten, seed), temperature
            except ContextFull as full:
                forgotten = self._forget(forgotten, full)
                continue
            if answer.state is not None and answer.state not in self._states:
                self._states = [*self._states, answer.state][-_STATES:]  # a new list, as forks share the old one
            if answer.observation is not None:
                behaviour.counts.update(predicted=1, retried=len(faults))
                found = {
                    key: getattr(answer, key)
                    for key in ("observation", "reasoning", "source", "confidence", "evidence")
                }
                return PredictedTurn(action=action, instruction=turn.instruction, **found), forgotten
            faults.append(_fault(answer))
        behaviour.counts.update(failed=1, retried=len(faults) - 1)
        reasons = "; ".join(dict.fromkeys(faults))
        raise SimulationFailed(f"{behaviour.model.name} gave no observation in {len(faults)} tries ({reasons})")

    def _wait(self, attempts: _Attempts) -> tuple[PredictedTurn, int]:
        try:
            question = next(attempts)
            while True:
                try:
                    future = self._behaviour.model.submit(*question)
                    try:
                        answered = future.result()
                    finally:
                        future.cancel()  # after Ctrl-C
                except ContextFull as full:
                    question = attempts.throw(full)
                else:
                    question = attempts.send(answered)
        except StopIteration as done:
            return done.value

    def _query(self, turn: Turn, forgotten: int, seed: int = 0) -> Query:
        trajectory = self._start.model_copy(update={"turns": [*self._turns[forgotten:], turn]})
        return Query(
            trajectory, len(trajectory.turns) - 1, seed, own_task=self.own_task, forgotten=self._turns[:forgotten]
        )

    def _forget(self, forgotten: int, full: ContextFull) -> int:
        """Drop the older half of the remembered turns. The rest must be read anew, so it pays to do this rarely."""
        if forgotten == len(self._turns):
            self._behaviour.counts.update(failed=1)
            raise SimulationFailed(f"the system prompt and this action alone do not fit the context: {full}") from None
        if not self._behaviour.counts["forgot"]:
            notice("warning: an episode has outgrown the model's context, so its oldest turns are left out")
        self._behaviour.counts.update(forgot=1)
        return forget_half(forgotten, len(self._turns))

    def _accept(self, turn: PredictedTurn, forgotten: int) -> str:
        if (turn.confidence or 0) < self._behaviour.min_confidence:
            self._behaviour.counts.update(unsure=1)
            raise Unsure(turn, self._behaviour.min_confidence)
        return self._add(turn, forgotten)

    def _add(self, turn: Turn, forgotten: int) -> str:
        self._turns.append(turn)
        self._forgotten.append(forgotten)
        return turn.observation


def _fault(answer: Answer) -> str:
    if answer.error:
        return answer.error
    if answer.truncated:
        return "cut off; unless it was repeating itself, raise max_new_tokens"
    return f"no tagged observation in {answer.raw[-200:]!r}" if answer.raw.strip() else "an empty answer"
