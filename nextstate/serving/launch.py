"""`nextstate serve`: check the options, open the model, and serve it over HTTP or standard input."""

import asyncio
import gc
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from socket import socket
from typing import Any

from pydantic import ValidationError

from nextstate.data import system_prompt
from nextstate.data.actions import plain
from nextstate.data.prepared import find_prepared
from nextstate.errors import UserError, describe_invalid, import_extra
from nextstate.grounding.opening import is_no_model, logs_for
from nextstate.inference.generator import Generator
from nextstate.inference.opening import is_url, open_generator
from nextstate.inference.world_model import PromptedModel
from nextstate.machine import switch_threads_often
from nextstate.progress import notice
from nextstate.serving import listener
from nextstate.serving.episodes import EpisodeOptions, Episodes
from nextstate.serving.listener import Limits
from nextstate.serving.toolset import Toolset, read_toolset, with_outputs
from nextstate.simulator.control import named_control
from nextstate.simulator.simulator import Simulator

_EXAMPLES = 6


@dataclass(frozen=True)
class ServedModel:
    """MODEL, and the flags that go with it."""

    model: str
    model_name: str | None
    template: system_prompt.Template | None
    logs: list[str] | None
    handlers: Path | None
    log_tokens: int | None
    rollouts: bool = False


def serve(
    served: ServedModel,
    start: dict[str, Any],
    tools: str,
    examples: int,
    address: tuple[str, int] | None,
    limits: Limits,
) -> None:
    """Serve until Ctrl-C. `start` has the defaults of new episodes. Without an `address`, speak MCP on stdio."""
    # A model can take minutes to load, so look for mistakes first.
    logs = logs_for(served.model, served.logs)
    if served.rollouts and (not address or is_url(served.model) or is_no_model(served.model)):
        raise UserError("--rollouts serves a model's own weights over HTTP: give a folder or a hub id, and no --stdio")
    if not (address or tools or logs):
        raise UserError("--stdio serves MCP, so name the tools to offer: --tools SCHEMAS.json, or --logs LOGS")
    if tools or not address:
        import_extra("mcp", "mcp")
    if address:
        import_extra("fastapi", "serve")
        import_extra("uvicorn", "serve")
    switch_threads_often()
    defaults, toolset = _defaults(start), read_toolset(tools, examples) if tools else None
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        if address:
            key = listener.key_for(address[0])
            listening = stack.enter_context(listener.listen(*address))
        generator = _generator(served, limits)
        model = PromptedModel(stack.enter_context(generator), log_tokens=served.log_tokens) if generator else None
        simulator = Simulator(model, logs=logs, handlers=served.handlers)
        offered = _offered(toolset, simulator)
        if toolset:
            defaults = toolset.start(trained_here=bool(generator and generator.prompting.trained_here)).overlay(
                defaults
            )
            notice(f"Offering {len(offered):,} tools, with {len(defaults.demonstrations):,} example calls.")
        first = simulator.episode(**dict(defaults))  # any warning about its prompt shows now
        if address:
            _serve_http(Episodes(simulator, defaults, limits, offered), generator, key, listening, served.rollouts)
        elif offered:
            from nextstate.serving.mcp_server import serve_stdio

            asyncio.run(serve_stdio(first, offered))
        else:
            raise UserError("--stdio serves MCP, but these logs hold no tool calls. Leave it out, to serve episodes")


def _offered(toolset: Toolset | None, simulator: Simulator) -> list[dict[str, Any]]:
    """The tools of `--tools`, or else of the logs, each with its output schema if its results can be made to fit."""
    logs = simulator.logs
    tools = toolset.tools if toolset else logs.tools if logs else []
    logged = logs.manifest.output_schemas if logs else {}
    unfit = {name: None for name, output in logged.items() if output is None}
    outputs = logged | (toolset.outputs if toolset else {}) | unfit
    if plain_text := [tool["name"] for tool in tools if outputs.get(tool["name"], {}) is None]:
        notice(
            f"warning: the logged text of {', '.join(plain_text)} does not fit its output schema, so none is offered"
        )
    return with_outputs(tools, outputs)


def _generator(served: ServedModel, limits: Limits) -> Generator | None:
    if is_no_model(served.model):
        if served.model_name or served.template:
            raise UserError("--model-name and --template go with a URL, not with the logs alone")
        return None
    return open_generator(
        served.model,
        served.model_name,
        served.template,
        live=True,
        max_new_tokens=limits.max_new_tokens,
        context=limits.context,
        cache_bytes=limits.cache_bytes,
        concurrency=limits.episodes,
    )


def _serve_http(episodes: Episodes, generator: Generator | None, key: str, listening: socket, rollouts: bool) -> None:
    from nextstate.serving.app import create_app, server_for

    mcp, url, logs = bool(episodes.tools and find_spec("mcp")), listener.url_of(listening), episodes.simulator.logs
    app = create_app(episodes, generator, key=key, mcp=mcp, examples=_examples(episodes.simulator), rollouts=rollouts)
    name = episodes.simulator.predictor.name
    notice(f"Serving {name} at {url}{', with an API key' if key else ''}. Ctrl-C stops it.")
    if logs:
        notice(f"  logs      {logs.turns:,} turns of {logs.episodes:,} episodes")
    notice(f"  page      {url}/\n  episodes  {url}/v1/episodes")
    if generator:
        named = (
            generator.prompting.template if generator.prompting.template in system_prompt.SHIPPED else "ITS-OWN.jinja"
        )
        notice(f"  OpenAI    {url}/v1  (as a MODEL, with --template {named})")
    if rollouts:
        notice(f"  rollouts  {url}  (for gspo.server.urls. Whoever can reach it can replace its weights)")
    if episodes.tools:
        notice(f"  MCP       {url}/mcp" if mcp else "  MCP       needs the extra: pip install '.[mcp]'")
    gc.freeze()  # a full collection would walk all of torch's objects, and stall every client meanwhile
    server_for(app).run(sockets=[listening])


def _examples(simulator: Simulator) -> dict[str, list[str]]:
    """Actions to suggest in each domain: from the logs, or the opening of a training episode of the model's run."""
    if logs := simulator.logs:
        return {domain: list(map(plain, logs.example_actions(_EXAMPLES, domain))) for domain in logs.starts}
    found: dict[str, list[str]] = {}
    with suppress(UserError, OSError, ValueError):  # the model is usable without its run's data
        prepared = find_prepared(Path(simulator.predictor.name))
        for trajectory in prepared.sample(20) if prepared else ():
            found.setdefault(trajectory.domain, [plain(turn.action) for turn in trajectory.turns[:_EXAMPLES]])
    return found


def _defaults(start: dict[str, Any]) -> EpisodeOptions:
    for control in start["controls"] or ():
        named_control(control)
    try:
        return EpisodeOptions.model_validate({key: value for key, value in start.items() if value is not None})
    except ValidationError as error:
        raise UserError(describe_invalid(error)) from None
