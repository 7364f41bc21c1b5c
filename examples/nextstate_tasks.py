"""A taskset for verifiers 0.4, whose tools are those of `nextstate serve`, over MCP. See docs/frameworks.md.

verifiers' MCP client reconnects after any failure. At /mcp that would open a new session, and so a new episode, in the
middle of a rollout. So each rollout gets an episode first, and its client is pointed at /mcp/ID, which stays the same.
"""

import asyncio
from collections.abc import Iterator
from pathlib import Path

import verifiers.v1 as vf

from nextstate.agents.tasks import Split, Task, read_tasks
from nextstate.frameworks.client import NoAnswer, ServedEpisode

__all__ = ["SimulatedEnv", "SimulatedTaskset"]


class SimulatedTools(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None  # the agent sees the names that the logs have


class SimulatedData(vf.TaskData):
    task: Task


class SimulatedTaskConfig(vf.TaskConfig):
    tools: vf.ToolsetConfig = vf.ToolsetConfig()
    """Set for each rollout."""


class SimulatedTask(vf.Task[SimulatedData, vf.State, SimulatedTaskConfig]):
    episode: ServedEpisode

    @classmethod
    def toolsets(cls, config: SimulatedTaskConfig) -> list[vf.Toolset]:
        return [SimulatedTools(config.tools)]

    @vf.stop
    async def out_of_turns(self, trace: vf.Trace) -> bool:
        return trace.num_turns >= self.data.task.turns

    @vf.reward
    async def solved(self) -> float:
        reward = await asyncio.to_thread(self.episode.reward)
        if reward is None:  # an error leaves the rollout unscored, where 0 would punish the agent
            raise NoAnswer(self.episode.failure)
        return reward


class SimulatedConfig(vf.TasksetConfig):
    url: str = "http://localhost:8000"
    tasks: Path = Path("tasks.jsonl")
    split: Split = "train"
    task: SimulatedTaskConfig = SimulatedTaskConfig()


class SimulatedTaskset(vf.Taskset[SimulatedTask, SimulatedConfig]):
    def load(self) -> Iterator[SimulatedTask]:
        for task in read_tasks(self.config.tasks):
            if task.held_out == (self.config.split == "test"):
                yield SimulatedTask(SimulatedData(id=task.id, prompt=task.goal, task=task), self.config.task)


class SimulatedEnvConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()


class SimulatedEnv(vf.Env[SimulatedEnvConfig]):
    async def run(self, task: SimulatedTask, agents: vf.Agents) -> None:
        """A group's rollouts share `task`, so each makes its own."""
        episode = await asyncio.to_thread(ServedEpisode, self.taskset.config.url, task.data.task)
        own = SimulatedTask(task.data, task.config.model_copy(update={"tools": vf.ToolsetConfig(url=episode.mcp_url)}))
        own.episode = episode
        try:
            await agents.agent.run(own)
        finally:
            await asyncio.to_thread(episode.close)
