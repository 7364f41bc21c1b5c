"""A client of `nextstate serve` that poses a task in an episode, and gives its reward.

A trainer's libraries can conflict with the server's, so this needs only pydantic: `pip install --no-deps .` is enough.
"""

import json
import os
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from nextstate.agents.tasks import Task
from nextstate.data.actions import Action
from nextstate.data.trajectory import Turn
from nextstate.errors import UserError
from nextstate.serving.listener import KEY_VARIABLE, is_loopback

_SECONDS = 600
_NO_ANSWER = ("unsure", "simulation_failed", "upstream_failed")


class NoAnswer(Exception):
    """The simulator is unsure of a step, or gave no observation. The episode can earn no reward."""


class ServedEpisode:
    """One episode on the server, from the task's set-up to its reward. It takes one action at a time."""

    def __init__(self, url: str, task: Task | None = None, seed: int = 0):
        """Without a task, the episode starts from the server's flags, has no limit on turns, and earns no reward."""
        if urlsplit(url).scheme not in ("http", "https"):
            raise UserError(f"give the address of `nextstate serve`, such as http://localhost:8000, not {url!r}")
        self._url, self.task = url.rstrip("/").removesuffix("/v1"), task
        self._opener = build_opener(ProxyHandler({} if is_loopback(urlsplit(url).hostname or "") else None))
        self.turns: list[Turn] = []
        """The actions taken through `step`, with their observations."""
        self.failure = ""
        """Why the episode can earn no reward."""
        options: dict[str, Any] = {"seed": seed}
        if task:
            known = self._call("GET", "status")["domains"]
            if known and task.domain not in known:
                raise UserError(f'the server simulates {", ".join(known)}, not {task.domain}. Set the task\'s "domain"')
            options |= task.model_dump(include={"domain", "initial_state"}, exclude_none=True)
        self.start: dict[str, Any] = self._call("POST", "episodes", options)
        """The server's summary, with `domain`, `initial_state`, `action_space` and `tools`."""
        self._path, self._length = f"episodes/{self.start['id']}", 0
        with suppress(NoAnswer):
            for action in task.setup if task else ():
                self._act(action)

    @property
    def mcp_url(self) -> str:
        """An MCP server for this episode alone. A client that reconnects finds the episode as it was."""
        return f"{self._url}/mcp/{self.start['id']}"

    @property
    def over(self) -> bool:
        """Whether a step has failed, or the task's turns are used up."""
        return bool(self.failure or (self.task and len(self.turns) >= self.task.turns))

    def step(self, action: Action) -> dict[str, Any]:
        """The server's reply, with `observation`, `source` and `confidence`."""
        reply = self._act(action)
        self.turns.append(_turn(reply))
        return reply

    def reward(self) -> float | None:
        """1 if all of the task's checks pass, and otherwise 0. None if any step had no answer. Ask once, at the end."""
        if not self.task or self.failure:
            return None
        self._length = len(self._call("GET", self._path)["turns"])  # the agent may have acted over MCP
        try:
            return float(all(check.passes(_turn(self._act(check.action))) for check in self.task.checks))
        except NoAnswer:
            return None

    def close(self) -> None:
        with suppress(UserError):  # the server drops an idle episode by itself
            self._call("DELETE", self._path)

    def _act(self, action: Action) -> dict[str, Any]:
        try:
            reply = self._call("POST", f"{self._path}/step", {"action": action, "turn": self._length}, tries=3)
        except (NoAnswer, UserError) as error:
            self.failure = str(error)
            raise
        self._length = reply["turns"]
        return reply

    def _call(self, method: str, path: str, body: Any = None, tries: int = 1) -> Any:
        """A step is numbered, so sending it again after a lost reply adds no second turn."""
        key = os.environ.get(KEY_VARIABLE, "").strip()
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        data = None if body is None else json.dumps(body).encode()
        request = Request(f"{self._url}/v1/{path}", data, headers, method=method)
        try:
            with self._opener.open(request, timeout=_SECONDS) as response:
                return json.loads(response.read() or b"null")
        except HTTPError as refusal:
            with refusal:
                raise _error_of(refusal) from None
        except (OSError, HTTPException) as error:
            if tries > 1:
                return self._call(method, path, body, tries - 1)
            raise UserError(f"{self._url} does not answer ({error}). Start it with `nextstate serve`") from None


def _turn(reply: dict[str, Any]) -> Turn:
    return Turn(action=reply["action"], observation=reply["observation"])


def _error_of(refusal: HTTPError) -> Exception:
    try:
        error = json.loads(refusal.read())["error"]
        code, message = error["code"], error["message"]
    except (ValueError, LookupError, TypeError):
        return UserError(f"{refusal.url} answers {refusal.status}. Is it the address of `nextstate serve`?")
    if code == "invalid_api_key":
        return UserError(f"the server needs its API key. Put it in {KEY_VARIABLE}")
    return NoAnswer(message) if code in _NO_ANSWER else UserError(f"the server refused a request: {message}")


def served_tools(url: str) -> list[dict[str, Any]]:
    """The schemas of the tools that the server offers."""
    episode = ServedEpisode(url)
    episode.close()
    return episode.start["tools"]
