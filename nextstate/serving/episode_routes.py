"""The routes under /v1/episodes: `Episode`'s methods over HTTP."""

import asyncio
from typing import Any
from weakref import WeakKeyDictionary

from fastapi import APIRouter, Request, Response
from pydantic import Field

from nextstate.data.actions import Action
from nextstate.data.trajectory import Turn
from nextstate.serving.episodes import EpisodeOptions, Episodes, provenance
from nextstate.serving.gate import read_body
from nextstate.serving.listener import MOST_TURNS
from nextstate.serving.refusal import Refusal
from nextstate.settings import Settings
from nextstate.simulator.episode import Episode


class _NewEpisode(EpisodeOptions):
    turns: list[Turn] = Field(default_factory=list, max_length=MOST_TURNS)
    """A history to go on from."""


class _Step(Settings):
    action: Action
    instruction: str = ""
    turn: int | None = Field(None, ge=0)
    """How many turns the client has. It makes the step safe to send again."""


class _Reset(Settings):
    seed: int | None = None


class _Rewind(Settings):
    steps: int = Field(1, ge=0)


def episode_routes(episodes: Episodes) -> APIRouter:
    router = APIRouter(prefix="/v1/episodes")

    asked: WeakKeyDictionary[Episode, tuple[_Step, Turn]] = WeakKeyDictionary()  # each episode's last step

    def describe(name: str) -> dict[str, Any]:
        """Only what the agent may see."""
        episode = episodes.get(name)
        return {
            "id": name,
            "domain": episode.domain,
            "initial_state": episode.opening.initial_state,
            "action_space": episode.opening.action_space,
            "tools": episodes.tools_of(episode),
            "seed": episode.seed,
            "turns": len(episode.turns),
        }

    @router.post("", status_code=201)
    async def create(request: Request) -> dict[str, Any]:
        body = await read_body(request, _NewEpisode)
        name = episodes.open(EpisodeOptions(**{key: getattr(body, key) for key in body.model_fields_set - {"turns"}}))
        episode = episodes.get(name)
        for number, turn in enumerate(body.turns, 1):
            episode.observe(turn.action, turn.observation, turn.instruction)
            if number % 20 == 0:
                await asyncio.sleep(0)  # a long history must not hold up other clients
        return describe(name)

    @router.get("/{name}")
    async def trajectory(name: str) -> Response:
        found = episodes.get(name).trajectory
        found.id = name
        return Response(found.to_line(), media_type="application/json")

    @router.post("/{name}/step")
    async def step(name: str, request: Request) -> dict[str, Any]:
        body = await read_body(request, _Step)
        async with episodes.use(name) as episode:
            if body.turn in (None, len(episode.turns)):
                await episode.astep(body.action, body.instruction)
                asked[episode] = body, episode.turns[-1]
            elif not _is_repeat(body, episode, asked.get(episode)):
                raise Refusal(409, "out_of_step", f"the episode has {len(episode.turns)} turns, not {body.turn}")
            turn = episode.turns[-1].model_dump(include={"action", "observation", "reasoning", "instruction"})
            evidence = [vars(each) for each in getattr(episode.turns[-1], "evidence", ())]
            return (
                turn
                | provenance(episode.turns[-1])
                | {"evidence": evidence, "turns": len(episode.turns), "forgotten": episode.forgotten}
            )

    @router.post("/{name}/fork", status_code=201)
    async def fork(name: str, request: Request) -> dict[str, Any]:
        await read_body(request, Settings)
        async with episodes.use(name) as episode:
            return describe(episodes.add(episode.fork()))

    @router.post("/{name}/rewind")
    async def rewind(name: str, request: Request) -> dict[str, Any]:
        body = await read_body(request, _Rewind)
        async with episodes.use(name) as episode:
            try:
                episode.rewind(body.steps)
            except ValueError as error:
                raise Refusal(400, "invalid_request", str(error)) from None
            return describe(name)

    @router.post("/{name}/reset")
    async def reset(name: str, request: Request) -> dict[str, Any]:
        body = await read_body(request, _Reset)
        async with episodes.use(name) as episode:
            episode.reset(episode.seed if body.seed is None else body.seed)
            return describe(name)

    @router.delete("/{name}", status_code=204)
    async def delete(name: str) -> None:
        episodes.delete(name)

    return router


def _is_repeat(step: _Step, episode: Episode, last: tuple[_Step, Turn] | None) -> bool:
    """Whether this very step made the episode's last turn, so that only its reply can have been lost."""
    return bool(last and episode.turns and last[0] == step and last[1] is episode.turns[-1])
