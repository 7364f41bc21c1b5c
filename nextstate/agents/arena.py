"""Running many agent episodes in lockstep, so that the agent and the world model both work in batches."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from random import Random

import torch

from nextstate.agents.policy import AgentRenderer, Policy, Transcript, system_prompt
from nextstate.agents.task_env import TaskEnv
from nextstate.agents.tasks import DONE, Task
from nextstate.data.prompting import Start
from nextstate.data.trajectory import Trajectory
from nextstate.envs.real import EnvironmentFailed, RealEnvironment
from nextstate.envs.registry import has_environment, make_environment
from nextstate.errors import UserError
from nextstate.inference.world_model import Answer, Query, WorldModel
from nextstate.simulator.simulator import Simulator

REAL_AT_ONCE, SIMULATED_AT_ONCE = 16, 64


@dataclass(eq=False)
class Attempt:
    task: Task
    transcript: Transcript = field(default_factory=Transcript)
    trajectory: Trajectory | None = None
    reward: float | None = None
    """None if the environment failed."""
    failure: str = ""
    cut_off: bool = False
    """A reply hit its limit, or the agent's context was full. That ends the episode as `done` does."""

    @property
    def over(self) -> bool:
        return self.reward is not None or bool(self.failure)


def tally(rollouts: Sequence[Attempt]) -> Counter[str]:
    counts = Counter(episodes=len(rollouts))
    for each in rollouts:
        counts.update(solved=int(each.reward or 0), failed=int(bool(each.failure)), cut_off=int(each.cut_off))
    return counts


class Arena:
    def __init__(self, simulator: Simulator | None, faults: float = 0.0, max_action_tokens: int = 64):
        """If `simulator` is None, episodes run in the real environment."""
        self._answers = SharedAnswers(simulator.predictor) if simulator else None
        self._simulator = Simulator(self._answers, min_confidence=simulator.min_confidence) if simulator else None
        self._faults, self._max_action_tokens = faults, max_action_tokens
        self._at_once = SIMULATED_AT_ONCE if simulator else REAL_AT_ONCE

    def check(self, task: Task) -> None:
        """Raise if `task` cannot start, so that the error comes before training."""
        self._open(task).close()

    def play(
        self, policy: Policy, tasks: Sequence[Task], seed: str, advance: Callable[[int], None] = lambda _: None
    ) -> list[Attempt]:
        """One episode of each task."""
        random, size = Random(seed), self._at_once
        torch.manual_seed(random.getrandbits(62))
        rollouts = [Attempt(task) for task in tasks]
        # Episodes of one task meet the same faults, so that their rewards differ by the agent's actions alone.
        seeds = {task.id: random.getrandbits(62) for task in tasks}
        for start in range(0, len(tasks), size):
            wave = rollouts[start : start + size]
            with ExitStack() as stack:
                seats = [_Seat(self._open(each.task), each, policy.renderer) for each in wave]
                for seat in seats:
                    stack.callback(seat.leave)
                if self._answers:
                    stack.callback(self._answers.forget)
                _together({seat: partial(seat.begin, seeds[seat.rollout.task.id]) for seat in seats})
                while seats := [seat for seat in seats if not seat.rollout.over]:
                    self._round(policy, seats)
            advance(len(wave))
        return rollouts

    def accepts(self, tasks: Sequence[Task]) -> list[bool]:
        """Whether each task's own solution earns the reward here, without faults."""

        def follow(task: Task) -> bool:
            with (
                TaskEnv(self._simulator or _contained(task.domain), [task]) as environment,
                suppress(EnvironmentFailed),
            ):
                environment.reset()
                for action in [*(task.solution or []), DONE]:
                    _, reward, over, _, _ = environment.step(action)
                    if over:
                        return bool(reward)
            return False

        accepted: list[bool] = []
        for task in tasks:
            self._learn_start(task)
        for start in range(0, len(tasks), self._at_once):
            with ThreadPoolExecutor(self._at_once) as threads:
                accepted += threads.map(follow, tasks[start : start + self._at_once])
            if self._answers:
                self._answers.forget()
        return accepted

    def _round(self, policy: Policy, seats: list["_Seat"]) -> None:
        limit = self._max_action_tokens
        prompts = {seat: seat.rollout.transcript.tokens + seat.unread for seat in seats}
        fitting = {seat: prompt for seat, prompt in prompts.items() if len(prompt) + limit <= policy.context}
        replies = dict(zip(fitting, policy.reply(list(fitting.values()), limit), strict=True)) if fitting else {}
        _together({seat: partial(seat.act, replies.get(seat, [])) for seat in seats})

    def _open(self, task: Task) -> TaskEnv:
        self._learn_start(task)
        return TaskEnv(self._simulator or _contained(task.domain), [task], self._faults)

    def _learn_start(self, task: Task) -> None:
        """A model that brings no tools for the domain, as none behind a server does, is given the real ones."""
        if self._answers and task.domain not in (*self._answers.starts, "terminal") and has_environment(task.domain):
            with closing(_contained(task.domain)) as real:
                opening = real.reset(task.seed)
            start = Start(action_space=opening.action_space, initial_state=opening.initial_state, tools=opening.tools)
            self._answers.starts = dict(self._answers.starts) | {task.domain: start}


def _contained(domain: str) -> RealEnvironment:
    environment = make_environment(domain)
    if environment.live:
        raise UserError(f"the agent would act on {environment.live} for real; use a domain that runs in the sandbox")
    return environment


class _Seat:
    """One episode, on a thread of its own: some environments must stay on the thread that started them."""

    def __init__(self, environment: TaskEnv, rollout: Attempt, renderer: AgentRenderer):
        self._environment, self.rollout, self._renderer = environment, rollout, renderer
        self.thread = ThreadPoolExecutor(1, "episode")
        self.unread: list[int] = []
        """Prompt tokens that are added to the transcript only when the agent replies to them."""

    def begin(self, seed: int) -> None:
        goal, opening = self._environment.reset(seed=seed)
        self.unread = self._renderer.opening(system_prompt(self.rollout.task.domain, **opening), goal)

    def act(self, reply: list[int]) -> None:
        rollout, action = self.rollout, self._renderer.action(reply)
        if reply:
            rollout.transcript.add(self.unread)
            rollout.transcript.add(reply, own=True)
        rollout.cut_off = action is None
        observation, reward, over, _, _ = self._environment.step(DONE if action is None else action)
        rollout.reward, self.unread = reward if over else None, self._renderer.observation(observation)

    def leave(self) -> None:
        self.thread.submit(self._environment.close).result()
        self.thread.shutdown()
        self.rollout.trajectory = self._environment.trajectory


def _together(work: dict[_Seat, Callable[[], None]]) -> None:
    for seat, future in [(seat, seat.thread.submit(job)) for seat, job in work.items()]:
        try:
            future.result()
        except EnvironmentFailed as error:
            seat.rollout.failure = str(error) or "the environment failed"


class SharedAnswers(WorldModel):
    """Answers equal queries once. A group's episodes share their set-up, and often their first actions."""

    def __init__(self, model: WorldModel):
        self._model, self.name, self.starts = model, model.name, model.starts
        self._answers: dict[tuple[str, float, int], Future[Answer]] = {}
        self._lock = threading.Lock()

    def submit(self, query: Query, temperature: float = 0.0, max_new_tokens: int | None = None) -> Future[Answer]:
        key = query.trajectory.model_dump_json(), temperature, query.seed
        with self._lock:
            if key not in self._answers:
                self._answers[key] = self._model.submit(query, temperature, max_new_tokens)
            return self._answers[key]

    def forget(self) -> None:
        """Answers hold the model's state, so they are kept for one batch of episodes only."""
        with self._lock:
            for future in self._answers.values():
                future.cancel()
            self._answers = {}
