"""The episodes that a server holds for its clients, within its limits on number and idle time."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import Field, field_validator

from nextstate.data.trajectory import Turn
from nextstate.envs.mcp.structured import OUTPUT_SCHEMA
from nextstate.serving.listener import MOST_TURNS, Limits
from nextstate.serving.refusal import Refusal
from nextstate.settings import Settings
from nextstate.simulator.episode import Episode, PredictedTurn
from nextstate.simulator.simulator import Simulator


class EpisodeOptions(Settings):
    """The arguments of `Simulator.episode`."""

    domain: str | None = Field(None, pattern=r"^[^\p{C}]{1,100}$")
    initial_state: str | None = None
    instruction: str = ""
    hidden_state: str = ""
    action_space: str | None = None
    tools: list[dict[str, Any]] | None = None
    demonstrations: list[Turn] = Field(default_factory=list, max_length=MOST_TURNS)
    controls: list[str] = Field(default_factory=list, max_length=16)
    temperature: float = Field(0.0, ge=0, le=2)
    seed: int = 0
    min_confidence: float | None = Field(None, ge=0, le=1)

    @field_validator("tools")
    @classmethod
    def _named(cls, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        for tool in tools or []:
            kinds = (
                (tool.get("name") or None, str),
                (tool.get("description", ""), str),
                (tool.get("parameters", {}), dict),
                (tool.get(OUTPUT_SCHEMA, {}), dict),
            )
            if not all(isinstance(value, kind) for value, kind in kinds):
                raise ValueError("a tool has a `name`, and perhaps a `description`, `parameters` and `output_schema`")
        return tools

    def overlay(self, other: "EpisodeOptions") -> "EpisodeOptions":
        return self.model_copy(update={key: getattr(other, key) for key in other.model_fields_set})


@dataclass
class _Held:
    episode: Episode
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    users: int = 0
    expiry: asyncio.TimerHandle | None = None


class Episodes:
    """For use on one event loop."""

    def __init__(
        self, simulator: Simulator, defaults: EpisodeOptions, limits: Limits, tools: Sequence[dict[str, Any]] = ()
    ):
        """`tools` are offered to clients, even where they are not in the model's prompt."""
        self.simulator, self.defaults, self.limits, self.tools = simulator, defaults, limits, tools
        self._held: dict[str, _Held] = {}

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, name: str) -> bool:
        return name in self._held

    def open(self, options: EpisodeOptions) -> str:
        return self.add(self.simulator.episode(**dict(self.defaults.overlay(options))))

    def tools_of(self, episode: Episode) -> list[dict[str, Any]]:
        """The server's tools, unless the episode was opened with its own."""
        own = episode.opening.tools
        return list(self.tools) if self.tools and own == self._usual_tools else own

    @cached_property
    def _usual_tools(self) -> list[dict[str, Any]]:
        return self.simulator.episode(**dict(self.defaults)).opening.tools

    def add(self, episode: Episode) -> str:
        """Returns its id, which cannot be guessed."""
        if len(self._held) >= self.limits.episodes:
            message = (
                f"the server holds its limit of {self.limits.episodes} episodes. Delete one, or raise --max-episodes"
            )
            raise Refusal(429, "too_many_episodes", message)
        name = secrets.token_hex(16)
        self._held[name] = _Held(episode)
        self.get(name)
        return name

    def get(self, name: str) -> Episode:
        """For reading. Its idle time starts again."""
        held = self._find(name)
        if held.expiry:
            held.expiry.cancel()
        held.expiry = asyncio.get_running_loop().call_later(self.limits.idle_seconds, self._expire, name)
        return held.episode

    @asynccontextmanager
    async def use(self, name: str) -> AsyncIterator[Episode]:
        """For changing. Requests take turns in the order of their arrival, and an episode in use does not expire."""
        held = self._find(name)
        held.users += 1
        try:
            async with held.lock:
                yield self.get(name)
        finally:
            held.users -= 1
            if name in self._held:
                self.get(name)

    def rename(self, name: str, new_name: str) -> None:
        self._held[new_name] = self._held.pop(name)
        self.get(new_name)

    def delete(self, name: str) -> None:
        held = self._find(name)
        del self._held[name]
        if held.expiry:
            held.expiry.cancel()
        held.episode.close()

    def _find(self, name: str) -> _Held:
        if name not in self._held:
            reason = f"it may have been deleted, or left idle for {self.limits.idle_seconds:g} seconds"
            raise Refusal(404, "episode_not_found", f"there is no such episode: {reason}. Start a new one")
        return self._held[name]

    def _expire(self, name: str) -> None:
        if not self._held[name].users:
            self.delete(name)


def provenance(turn: Turn) -> dict[str, Any]:
    """Where a predicted observation came from, and how likely it is to be right."""
    return {"source": turn.source, "confidence": turn.confidence} if isinstance(turn, PredictedTurn) else {}
