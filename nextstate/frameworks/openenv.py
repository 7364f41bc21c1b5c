"""A served simulator as an OpenEnv environment.

A simulator of tools takes OpenEnv's MCP actions, and any other takes text. `done`, or the task's last turn, ends an
episode and gives its reward.
"""

from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from fastapi import FastAPI
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_types import (
    CallToolAction,
    CallToolObservation,
    ListToolsAction,
    ListToolsObservation,
    Tool,
    ToolError,
    ToolErrorType,
)

from nextstate.agents.tasks import DONE, Task, read_tasks
from nextstate.errors import UserError
from nextstate.frameworks.client import NoAnswer, ServedEpisode, served_tools


class TextAction(Action):
    text: str


class TextObservation(Observation):
    text: str = ""


def openenv_app(url: str = "http://localhost:8000", tasks: str | Path | None = None, sessions: int = 64) -> FastAPI:
    """An app for uvicorn, with up to `sessions` episodes at once. Without a file of `tasks`, there are no rewards."""
    tools = served_tools(url)
    if any(tool["name"] == DONE for tool in tools):
        raise UserError(f"the simulator has a tool named {DONE}, which ends an episode here. Leave it out with --tools")
    return create_app(
        partial(OpenEnvSimulator, url, read_tasks(tasks) if tasks else [], tools),
        CallToolAction if tools else TextAction,
        CallToolObservation if tools else TextObservation,
        env_name="nextstate",
        max_concurrent_envs=sessions,
        reset_observation_cls=TextObservation,
    )


class OpenEnvSimulator(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, url: str, tasks: list[Task], tools: list[dict[str, Any]]):
        super().__init__()
        self._url, self._tasks, self._tools = url, tasks, tools
        self._episode: ServedEpisode | None = None
        self._state = State()

    def list_splits(self) -> list[str]:
        return [split for split in ("train", "test") if self.num_tasks(split)]

    def list_tasks(self, split: str) -> list[dict[str, Any]]:
        """Without the checks and the solutions, which an agent must not see."""
        return [{"id": task.id, "index": index, "goal": task.goal} for index, task in enumerate(self._split(split))]

    def num_tasks(self, split: str) -> int:
        return len(self._split(split))

    def get_task(self, split: str, index: int) -> dict[str, Any]:
        return self.list_tasks(split)[index]

    def get_task_range(self, split: str, start: int | None = None, stop: int | None = None) -> list[dict[str, Any]]:
        return self.list_tasks(split)[start:stop]

    def reset(
        self,
        seed: int | None = None,
        episode_id: str | None = None,
        split: str = "train",
        index: int | None = None,
        **_: Any,
    ) -> TextObservation:
        """The observation is the goal. Without an `index`, the seed chooses a task of the split."""
        self.close()
        task, tasks = None, self._split(split)
        if self._tasks:
            if not 0 <= (index or 0) < len(tasks):
                raise ValueError(f"the split {split!r} has {len(tasks)} tasks, so none has the index {index or 0}")
            task = Random(seed).choice(tasks) if index is None else tasks[index]
        self._episode = episode = ServedEpisode(self._url, task, seed or 0)
        self._state = State(episode_id=episode_id or episode.start["id"])
        shown = {key: episode.start[key] for key in ("domain", "initial_state", "action_space")}
        ending = self._finish(episode) if episode.failure else {"metadata": shown}
        return TextObservation(text=task.goal if task else shown["initial_state"], **ending)

    def step(self, action: Action, timeout_s: float | None = None, **_: Any) -> Observation:
        if isinstance(action, ListToolsAction):
            done = {"name": DONE, "description": "End the episode, once the goal is reached."}
            return ListToolsObservation(tools=[_offer(tool) for tool in (*self._tools, done)])
        if not (episode := self._episode):
            raise RuntimeError("no episode is under way; call reset")
        is_call, text, fields = isinstance(action, CallToolAction), "", dict[str, Any]()
        is_done = (action.tool_name if is_call else action.text.strip().lower()) == DONE
        if not is_done:
            try:
                reply = episode.step(
                    {"name": action.tool_name, "arguments": action.arguments} if is_call else action.text
                )
                text, fields = reply["observation"], {"metadata": {key: reply[key] for key in ("source", "confidence")}}
                self._state.step_count += 1
            except NoAnswer as error:
                if is_call:
                    fields = {"error": ToolError(error_type=ToolErrorType.EXECUTION_ERROR, message=str(error))}
        if is_done or episode.over:
            fields |= self._finish(episode, **fields.get("metadata", {}))
        if is_call:
            return CallToolObservation(tool_name=action.tool_name, result=text, **fields)
        return TextObservation(text=text, **fields)

    @property
    def state(self) -> State:
        return self._state

    def close(self) -> None:
        if self._episode:
            self._episode.close()
        self._episode = None

    def _finish(self, episode: ServedEpisode, **metadata: Any) -> dict[str, Any]:
        """The last observation's fields. An episode that the simulator could not answer has no reward, not one of 0."""
        reward = episode.reward()
        self.close()
        return {"done": True, "reward": reward, "metadata": metadata | {"failure": episode.failure}}

    def _split(self, split: str) -> list[Task]:
        return [task for task in self._tasks if split == ("test" if task.held_out else "train")]


def _offer(tool: dict[str, Any]) -> Tool:
    schema = tool.get("parameters", {}) | {"type": "object"}
    return Tool(name=tool["name"], description=tool.get("description", ""), input_schema=schema)
