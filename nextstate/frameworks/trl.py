"""A served simulator as the `environment_factory` of TRL's `GRPOTrainer`.

TRL offers an environment's public methods as tools, and reads their schemas from signatures and docstrings. So a class
is made for each server, with one method for each of its tools.
"""

import asyncio
import json
import keyword
import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

from nextstate.agents.tasks import Split, Task, read_tasks
from nextstate.data.actions import Action
from nextstate.frameworks.client import ServedEpisode, served_tools

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
_RESERVED = ("reset", "get_reward", "episode")


def environment_factory(url: str = "http://localhost:8000") -> type["TrlEnvironment"]:
    """A simulator without tools, such as a terminal, gets the one tool `act`."""
    methods: dict[str, Any] = {}
    for tool in served_tools(url):
        name = tool["name"]
        while name in (*_RESERVED, *methods) or name.startswith("_"):
            name = f"tool_{name}"
        methods[name] = _method(name, tool)
    return type("Simulator", (TrlEnvironment,), {"_url": url, **(methods or {"act": act})})


def task_rows(path: str | Path, split: Split = "train") -> list[dict[str, Any]]:
    """A task file's tasks, as rows for `datasets.Dataset.from_list`."""
    return [
        {"prompt": [{"role": "user", "content": task.goal}], "task": task.model_dump_json()}
        for task in read_tasks(path)
        if task.held_out == (split == "test")
    ]


class TrlEnvironment:
    """TRL makes one for each rollout of a batch, and resets it for the next batch."""

    _url: str

    def __init__(self) -> None:
        self.episode: ServedEpisode | None = None
        """For your own reward functions: it has the agent's `turns`, and any `failure`."""
        # TRL starts all of a batch's calls at once. With a thread each, episodes step together and keep their order.
        self._thread = ThreadPoolExecutor(1, "episode")

    def reset(self, task: str | None = None, **_: Any) -> None:
        """Takes a row of the dataset. Its `task`, if it has one, is a line of a task file."""
        if self.episode:
            self.episode.close()
        self.episode = ServedEpisode(self._url, Task.model_validate_json(task) if task else None)

    async def get_reward(self) -> float | None:
        """TRL leaves a rollout without a reward out of its group's mean, and gives it no advantage."""
        assert self.episode
        try:
            return await asyncio.wrap_future(self._thread.submit(self.episode.reward))
        finally:
            self.episode.close()

    async def _act(self, action: Action) -> str:
        return await asyncio.wrap_future(self._thread.submit(self._step, action))

    def _step(self, action: Action) -> str:
        """TRL shows the agent an exception's text, and goes on."""
        assert self.episode
        if self.episode.over:
            raise RuntimeError("the episode is over, so make no more calls")
        return self.episode.step(action)["observation"]


async def act(self: TrlEnvironment, action: str) -> str:
    """Take an action in the environment, and see what it returns.

    Args:
        action: The action, such as a command line in a terminal.
    """
    if not isinstance(action, str):  # the agent's mistake, which must not void its reward as a simulator's failure does
        raise TypeError("action must be a string")
    return await self._act(action)


def _method(name: str, tool: dict[str, Any]) -> Callable[..., Any]:
    """Arguments are passed on unchecked, so that the simulator refuses bad ones as the real tool did."""
    schema = tool.get("parameters") or {}
    real_names: dict[str, str] = {}
    parameters, lines = [Parameter("self", Parameter.POSITIONAL_ONLY)], []
    for real, about in schema.get("properties", {}).items():
        about, python_name = about if isinstance(about, dict) else {}, _identifier(real, real_names)
        real_names[python_name] = real
        default = Parameter.empty if real in schema.get("required", ()) else None
        hint = _TYPES.get(str(about.get("type")), Any)
        parameters.append(Parameter(python_name, Parameter.KEYWORD_ONLY, default=default, annotation=hint))
        lines.append(f"    {python_name}: {_described(real, about)}")

    async def method(self: TrlEnvironment, /, **arguments: Any) -> str:
        given = {real_names.get(key, key): value for key, value in arguments.items()}
        return await self._act({"name": tool["name"], "arguments": given})

    method.__name__ = name
    method.__doc__ = "\n".join([_one_line(tool.get("description") or name), "", "Args:", *lines])
    method.__annotations__ = {each.name: each.annotation for each in parameters[1:]}
    method.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return method


def _identifier(name: str, taken: Collection[str]) -> str:
    """An argument's name as Python allows it: `from` becomes `from_`, and `x-id` becomes `x_id`."""
    name = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
    while keyword.iskeyword(name) or name in ("self", *taken):
        name += "_"
    return name


def _described(name: str, schema: dict[str, Any]) -> str:
    """An argument's description, followed by whatever of its schema a type hint cannot say."""
    hinted = ("description", "title", *["type"] * (str(schema.get("type")) in _TYPES))
    rest = {key: value for key, value in schema.items() if key not in hinted}
    described = schema.get("description") or name
    return _one_line(f"{described} {json.dumps(rest, ensure_ascii=False)}" if rest else described)


def _one_line(text: str) -> str:
    """transformers ends a description at a docstring's section names, wherever they stand."""
    return re.sub(r"(Args|Returns|Raises):", r"\1", " ".join(text.split()))
