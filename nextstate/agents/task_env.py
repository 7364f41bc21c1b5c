"""Tasks in a real or simulated environment, as a Gymnasium environment."""

import string
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nextstate.agents.tasks import DONE, Task
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.envs.environment import Environment, Opening
from nextstate.envs.real import EnvironmentFailed, RealEnvironment
from nextstate.envs.registry import environment_class, has_environment
from nextstate.errors import UserError, import_extra
from nextstate.simulator.control import PRESETS
from nextstate.simulator.episode import Episode
from nextstate.simulator.simulator import Simulator

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = import_extra("gymnasium", "agent")


class AnyText(gymnasium.Space[str]):
    """The space of all strings. Gymnasium's `Text` needs a fixed character set, and a terminal can print anything."""

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        """A meaningless word."""
        return "x" + "".join(self.np_random.choice(list(string.ascii_lowercase), 11))

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyText)


class TaskEnv(gymnasium.Env[str, str]):
    """The first observation is the goal. The action `done`, or the task's last turn, ends the episode and runs the
    checks: the reward is then 1 if all pass, and otherwise always 0.

    An environment that fails raises `EnvironmentFailed`, or `SimulationFailed`, which is one. Reset it to go on.
    """

    def __init__(self, environment: Environment | Simulator, tasks: Sequence[Task], faults: float = 0.0):
        """`faults` is the share of the agent's actions taken under a fault, which a simulator is told to simulate."""
        if not tasks or not 0 <= faults <= 1:
            raise ValueError("give at least one task, and a share of faults from 0 to 1")
        self._source, self._tasks, self._share = environment, tasks, faults
        self._faults = _faults_of(environment, tasks[0].domain) if faults else {}
        self._environment = environment if isinstance(environment, Environment) else None
        self._task, self._opening, self._turns, self._left = tasks[0], Opening(), list[Turn](), 0
        self.action_space, self.observation_space = AnyText(), AnyText()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        """The seed decides the task and the faults. `options={"task": task}` chooses the task."""
        super().reset(seed=seed)
        task = (options or {}).get("task") or self._tasks[int(self.np_random.integers(len(self._tasks)))]
        if isinstance(self._source, Simulator):
            self._environment = self._source.episode(task.domain, initial_state=task.initial_state)
        environment = self._environment
        assert environment is not None
        if environment.domain != task.domain:
            raise UserError(f"a task for {task.domain} cannot run in {environment.domain}")
        self._task, self._turns, self._left = task, [], 0
        self._opening = opening = environment.reset(task.seed)
        for action in task.setup:
            turn = self._act(action, "setup")
            if isinstance(environment, RealEnvironment) and environment.failed:
                raise UserError(f"the set-up of {task.goal!r} fails; correct it: {turn.observation!r}")
        self._left = task.turns
        return task.goal, {key: getattr(opening, key) for key in ("initial_state", "action_space", "tools")}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if not self._left:
            raise gymnasium.error.ResetNeeded("no episode is under way; call reset")
        observation, fault = "", ""
        try:
            if action.strip().lower() == DONE:
                self._left = 0
            else:
                if self.np_random.random() < self._share:
                    fault = list(self._faults)[self.np_random.integers(len(self._faults))]
                observation = self._act(action, "agent", fault).observation
                self._left -= 1
            over = not self._left
            solved = over and all(check.passes(self._act(check.action, "check")) for check in self._task.checks)
        except EnvironmentFailed:
            self._left = 0
            raise
        # The limit on turns is part of the task, and the reward is final, so it terminates and does not truncate.
        return observation, float(solved), over, False, {"fault": fault}

    def close(self) -> None:
        """Close the environment or episode. A simulator stays open, since others may share it."""
        self._left = 0
        if self._environment:
            self._environment.close()

    @property
    def trajectory(self) -> Trajectory:
        """The episode so far. Each turn is tagged `setup`, `agent` or `check`."""
        task, opening, simulated = self._task, self._opening, isinstance(self._environment, Episode)
        return Trajectory(
            id=task.id,
            domain=task.domain,
            source="simulated" if simulated else "recorded",
            simulated=simulated,
            task=task.goal,
            action_space=opening.action_space,
            initial_state=opening.initial_state,
            tools=opening.tools,
            turns=list(self._turns),
        )

    def _act(self, action: str, tag: str, fault: str = "") -> Turn:
        environment, instruction = self._environment, self._faults.get(fault, "")
        assert environment is not None
        if isinstance(environment, Episode | RealEnvironment):
            action = environment.expand(action)
        if isinstance(environment, Episode):
            observation = environment.step(action, instruction)
        elif isinstance(environment, RealEnvironment) and fault:
            environment.set_fault(fault, True)
            observation = environment.step(action)
            environment.set_fault(fault, False)
        else:
            observation = environment.step(action)
        self._turns.append(Turn(action=action, observation=observation, instruction=instruction, tags=[tag]))
        return self._turns[-1]


def _faults_of(environment: Environment | Simulator, domain: str) -> Mapping[str, str]:
    """Each fault's instruction. A simulator gets the real environment's, as it was trained with those."""
    if isinstance(environment, Simulator | Episode):
        real = environment_class(domain).faults if has_environment(domain) else {}
        return real or {instruction: instruction for instruction in PRESETS["errors"].instructions}
    if not (isinstance(environment, RealEnvironment) and environment.faults):
        raise UserError(f"the real environment for {domain} cannot cause faults, so leave them at 0")
    return environment.faults
