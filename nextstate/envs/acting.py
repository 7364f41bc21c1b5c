"""`nextstate record` in a real environment, and who acts there: its explorer, an LLM agent, or a list of actions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from nextstate.envs import jobs
from nextstate.envs.environment import Environment
from nextstate.envs.policy import Policy
from nextstate.envs.real import allowed
from nextstate.envs.recorder import record_real
from nextstate.envs.registry import make_environment
from nextstate.errors import UserError
from nextstate.progress import notice

DEFAULT_EPISODES = 100


@dataclass(frozen=True)
class Acting:
    """Who acts, and in how many episodes."""

    episodes: int | None
    actions: Path | None
    agent: str
    agent_model: str
    agent_turns: int
    tasks: Path | None

    def __post_init__(self) -> None:
        if bool(self.agent) != bool(self.agent_model) or (self.tasks and not self.agent):
            raise UserError("an agent needs both --agent URL and --agent-model NAME")
        if self.agent and self.actions:
            raise UserError("choose who acts: --agent or --actions")

    @contextmanager
    def agents(self, environment: Environment, tasks: Sequence[str] = ()) -> Iterator[tuple[list[Policy], object]]:
        """The LLM's policy for each episode, and the settings that tell these episodes from others."""
        from nextstate.endpoint.client import Endpoint
        from nextstate.envs.agent import Agent

        tasks = jobs.read_task_lines(self.tasks) if self.tasks else tasks
        given = list(tasks) or [""]
        with Endpoint(self.agent, self.agent_model, "agent") as endpoint:
            actor = Agent(endpoint, environment, self.agent_turns)
            chosen = islice(cycle(given), self.episodes or len(tasks) or DEFAULT_EPISODES)
            yield [partial(actor.act, task) for task in chosen], [self.agent_model, self.agent_turns, given]
        notice(f"agent: {endpoint.usage}; {actor.unusable:,} replies held no action")


def record_episodes(
    domain: str, options: dict[str, Any], acting: Acting, seed: int, out: Path, workers: int | None, allow_changes: bool
) -> None:
    environment = allowed(make_environment(domain, **options), allow_changes)
    if acting.agent:
        with acting.agents(environment) as (policies, settings):
            planned = jobs.numbered_jobs(environment, policies, seed, settings)
            summary = record_real(environment, planned, out, workers)
    elif acting.actions:
        summary = record_real(
            environment, jobs.replay_jobs(environment, acting.actions, seed)[: acting.episodes], out, workers
        )
    else:
        planned = jobs.explorer_jobs(environment, acting.episodes or DEFAULT_EPISODES, seed)
        summary = record_real(environment, planned, out, workers)
    notice(f"{out}: {summary}")
