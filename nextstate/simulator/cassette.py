"""An environment that the simulator answers while it is sure, and the real one otherwise, as VCR.py does for HTTP.

What the real environment says is added to a log file, so the next run needs it only for actions that are new.
"""

from collections.abc import Callable
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

from nextstate.data.actions import canonical
from nextstate.data.trajectory import Trajectory, Turn, read_trajectories, write_trajectories
from nextstate.envs.environment import Environment, Opening
from nextstate.envs.real import SimulationFailed
from nextstate.errors import UserError
from nextstate.simulator.episode import Episode, Unsure
from nextstate.simulator.simulator import Simulator

DEFAULT_MIN_CONFIDENCE = 0.9


class Cassette(Environment):
    """Get one from `Critic.watch(environment, record=FILE)`."""

    def __init__(
        self, simulator: Simulator, real: Environment, path: Path, permit: Callable[[Turn], None], name: str = ""
    ):
        """`permit` is called with each turn before it runs for real, and raises to forbid that.

        `name` tells this environment's recordings from those of others that share the file.
        """
        if not simulator.logs:
            raise UserError("recording adds to a simulator's logs, so give it some: Simulator(logs=[...])")
        self._simulator, self._logs, self._real = simulator, simulator.logs, real
        self._path, self._permit, self._name, self.domain = path, permit, name, real.domain
        self.may_reset = True
        """Whether the real environment may be started for a seed that has no recording."""
        self._episode: Episode | None = None
        for recorded in self._read():  # an earlier run may have been sure of a step only because of these
            self._logs.add(recorded)

    def reset(self, seed: int = 0) -> Opening:
        """If this seed was recorded before, the real environment is not reset until a step needs it."""
        self._seed, self._key = seed, {"seed": seed, "recording": self._name}
        self._live: Trajectory | None = None  # what the real environment has done since its reset
        self._recorded = list(filter(self._has_this_start, self._read()))
        if not self._recorded:
            if not self.may_reset:
                raise UserError(f"{self._path} has no recording of {self._name or self.domain} with the seed {seed}")
            self._save(self._start_real())
        start = self._live or self._recorded[0]
        least = self._simulator.min_confidence or DEFAULT_MIN_CONFIDENCE
        self._episode = self._simulator.episode_like(start, seed=seed, min_confidence=least)
        return Opening(start.initial_state, start.action_space, start.instruction, start.tools, start.meta)

    def step(self, action: str) -> str:
        if not (episode := self._episode):
            raise RuntimeError("call reset first")
        action = canonical(self.expand(action) if isinstance(action, str) else action)
        actions = [*(turn.action for turn in episode.turns), action]
        for recorded in self._recorded:
            if [turn.action for turn in recorded.turns[: len(actions)]] == actions:
                episode.observe(action, observation := recorded.turns[len(actions) - 1].observation)
                return observation
        try:
            return episode.step(action)
        except SimulationFailed as failure:
            guess = failure.predicted if isinstance(failure, Unsure) else Turn(action=action, observation="")
        episode.observe(action, observation := self._run([*episode.turns, guess]))
        return observation

    def expand(self, text: str) -> str:
        return self._real.expand(text)

    def close(self) -> None:
        self._episode = None
        self._real.close()

    def _run(self, turns: list[Turn]) -> str:
        """Run the turns that the real environment has not had yet. The earlier ones bring it to the episode's state."""
        missed = turns[len(self._live.turns) if self._live else 0 :]
        for turn in missed:
            self._permit(turn)
        live = self._live or self._start_real()
        try:
            for turn in missed:
                live.turns.append(Turn(action=turn.action, observation=self._real.step(turn.action)))
        finally:
            self._save(live)
            self._logs.add(live)
        return live.turns[-1].observation

    def _start_real(self) -> Trajectory:
        opening = vars(self._real.reset(self._seed))
        fields = opening | {"meta": opening["meta"] | self._key}
        self._live = Trajectory(id=uuid4().hex, domain=self.domain, source="recorded", turns=[], **fields)
        return self._live

    def _has_this_start(self, recorded: Trajectory) -> bool:
        return recorded.domain == self.domain and all(recorded.meta.get(key) == self._key[key] for key in self._key)

    def _read(self) -> list[Trajectory]:
        return list(read_trajectories(self._path)) if self._path.exists() else []

    def _save(self, live: Trajectory) -> None:
        """Replace the recordings that `live` continues. Tests that run in parallel may share the file."""

        def is_continued(other: Trajectory) -> bool:
            return self._has_this_start(other) and other.turns == live.turns[: len(other.turns)]

        self._path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._path.with_name(f".{self._path.name}.lock")):
            write_trajectories(self._path, [*(each for each in self._read() if not is_continued(each)), live])
