"""The critic: a world model follows what a real environment does, and says which steps it did not expect.

    divergence = 1 - the offline rubric's score of the prediction, against what happened    from 0 to 1
    surprise   = -log p(what happened | history, action, the model's reasoning)             in nats

A server tells no log-probs of given text, so with one there is divergence alone.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

from nextstate.data.pools import task_hash
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.envs.environment import Environment, Opening
from nextstate.envs.real import SimulationFailed
from nextstate.errors import UserError
from nextstate.scoring import rubric
from nextstate.simulator.cassette import Cassette
from nextstate.simulator.episode import Episode
from nextstate.simulator.simulator import Simulator

DEFAULT_THRESHOLDS = {"surprise": math.log(1000), "divergence": 0.5}

Guard = Callable[[Turn], bool]
"""From the predicted turn: whether its action may really run."""


class ActionRefused(Exception):
    """The guard kept an action from running, so the real environment is as it was."""

    def __init__(self, predicted: Turn):
        super().__init__(f"the guard refused {predicted.action}")
        self.predicted = predicted


@dataclass(frozen=True)
class Review:
    """One real step beside the model's prediction of it."""

    turn: int
    """Counted from 0."""
    action: str
    observation: str
    predicted: str | None
    """None, like `divergence`, if the model gave no observation. `error` then says why."""
    divergence: float | None
    surprise: float | None
    """None for a model behind a server."""
    flagged: bool
    error: str = ""

    @property
    def score(self) -> float | None:
        """What the threshold applies to. None for a step that could not be judged."""
        return self.divergence if self.surprise is None else self.surprise


class Critic:
    def __init__(self, simulator: Simulator, threshold: float | None = None):
        """A step is flagged above `threshold`: of surprise where the model gives it, and else of divergence."""
        self.simulator, self.threshold = simulator, threshold

    def review(self, trajectory: Trajectory, first: int = 0) -> list[Review]:
        """Judge a recorded episode's turns from `first` on. Their simulation instructions are withheld."""
        with self.simulator.episode_like(trajectory) as episode:
            episode.own_task, reviews = task_hash(trajectory), []  # or logs that hold this episode would vouch for it
            for number, turn in enumerate(trajectory.turns):
                if number >= first:
                    reviews.append(self._judge(episode, trajectory, number, _predict(episode, turn.action)))
                episode.observe(turn.action, turn.observation)
        return reviews

    def calibrate(self, normal: Iterable[Review], false_alarms: float = 0.02) -> float:
        """Set the threshold so that about that share of steps like these is flagged, and return it."""
        if not 0 < false_alarms < 1:
            raise UserError(f"the share of false alarms must lie between 0 and 1, such as 0.02, not {false_alarms}")
        scores = sorted(review.score for review in normal if review.score is not None)
        rank = math.ceil((len(scores) + 1) * (1 - false_alarms) - 1e-9)  # the split conformal quantile
        if not 0 < rank <= len(scores):
            raise UserError(
                f"{len(scores):,} normal steps are too few for {false_alarms:g} false alarms a step; "
                f"give at least {math.ceil(1 / false_alarms) - 1:,}"
            )
        self.threshold = scores[rank - 1]
        return self.threshold

    @overload
    def watch(self, environment: Environment, guard: Guard | None = None) -> "Lockstep": ...

    @overload
    def watch(
        self, environment: Environment, guard: Guard | None = None, *, record: str | Path, name: str = ""
    ) -> Cassette: ...

    def watch(
        self, environment: Environment, guard: Guard | None = None, *, record: str | Path = "", name: str = ""
    ) -> Environment:
        """`environment`, with the model beside it.

        With `record`, only unsure steps reach `environment`, and its answers are added to that file and to the logs.
        Environments of one domain that share a file each need a `name`.
        """

        def permit(turn: Turn) -> None:
            if guard and not guard(turn):
                raise ActionRefused(turn)

        return (
            Cassette(self.simulator, environment, Path(record), permit, name)
            if record
            else Lockstep(self, environment, guard)
        )

    def _judge(self, episode: Episode, real: Trajectory, number: int, predicted: Turn | SimulationFailed) -> Review:
        """`episode` stands just before turn `number` of `real`."""
        action, observation = real.turns[number].action, real.turns[number].observation
        if isinstance(predicted, Turn):
            guess, reasoning, error = predicted.observation, predicted.reasoning, ""
            divergence = 1 - rubric.overall(rubric.score(real, number, guess)) / 100
        else:
            guess, reasoning, error, divergence = None, "", str(predicted), None
        try:
            logprobs = episode.logprobs(
                Turn(action=episode.expand(action), observation=observation, reasoning=reasoning)
            )
        except SimulationFailed:  # the action alone overflows the context, as `error` already says
            logprobs = None
        surprise = None if logprobs is None else max(0.0, -sum(logprobs))
        measure, score = ("divergence", divergence) if surprise is None else ("surprise", surprise)
        threshold = DEFAULT_THRESHOLDS[measure] if self.threshold is None else self.threshold
        flagged = score is not None and score > threshold
        return Review(number, action, observation, guess, divergence, surprise, flagged, error)


class Lockstep(Environment):
    """Get one from `Critic.watch`. The agent sees real observations only, and so does the model's history."""

    def __init__(self, critic: Critic, real: Environment, guard: Guard | None):
        self._critic, self._real, self._guard, self.domain = critic, real, guard, real.domain
        self._running: tuple[Episode, Trajectory] | None = None
        self.reviews: list[Review] = []
        """Of this episode's steps."""

    def reset(self, seed: int = 0) -> Opening:
        opening = self._real.reset(seed)
        fields: dict[str, Any] = vars(opening)
        real = Trajectory(id=f"{self.domain}-{seed}", domain=self.domain, turns=[], **fields)
        self._running, self.reviews = (self._critic.simulator.episode_like(real), real), []
        return opening

    def predict(self, action: str) -> Turn:
        """What the model expects of an action. Nothing runs."""
        return self._started()[0].predict(self.expand(action))

    def step(self, action: str) -> str:
        """Act for real. With a guard this raises `ActionRefused`, or `SimulationFailed` for no prediction."""
        (episode, real), action = self._started(), self.expand(action)
        predicted = _predict(episode, action)
        if self._guard:
            if isinstance(predicted, SimulationFailed):
                raise predicted
            if not self._guard(predicted):
                raise ActionRefused(predicted)
        observation = self._real.step(action)
        real.turns.append(Turn(action=action, observation=observation))
        try:
            self.reviews.append(self._critic._judge(episode, real, len(real.turns) - 1, predicted))
        finally:  # it has happened, whatever became of its review
            episode.observe(action, observation)
        return observation

    def close(self) -> None:
        self._running = None
        self._real.close()

    def expand(self, text: str) -> str:
        return self._real.expand(text)

    def _started(self) -> tuple[Episode, Trajectory]:
        if not self._running:
            raise RuntimeError("call reset first")
        return self._running


def _predict(episode: Episode, action: str) -> Turn | SimulationFailed:
    try:
        return episode.predict(action)
    except SimulationFailed as error:
        return error
