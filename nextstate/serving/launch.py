"""`nextstate serve`: check the options, open the model, and serve it over HTTP or standard input."""

import asyncio
from contextlib import ExitStack, suppress
from typing import Any

from pydantic import ValidationError

from nextstate.data import system_prompt
from nextstate.errors import UserError, describe_invalid, import_extra
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import PromptedModel
from nextstate.progress import notice
from nextstate.serving import listener
from nextstate.serving.episodes import EpisodeOptions, Episodes
from nextstate.serving.listener import Limits
from nextstate.serving.toolset import read_toolset
from nextstate.simulator.control import named_control
from nextstate.simulator.simulator import Simulator


def serve(
    model: str,
    model_name: str | None,
    template: system_prompt.Template | None,
    start: dict[str, Any],
    tools: str,
    examples: int,
    address: tuple[str, int] | None,
    limits: Limits,
) -> None:
    """Serve until Ctrl-C. `start` has the defaults of new episodes. Without an `address`, speak MCP on stdio."""
    # A model can take minutes to load, so look for mistakes first.
    if not (address or tools):
        raise UserError("--stdio serves MCP, so name the tools to offer: --tools SCHEMAS.json, or --tools LOGS")
    if tools:
        import_extra("mcp", "mcp")
    if address:
        import_extra("fastapi", "serve")
        import_extra("uvicorn", "serve")
    defaults = _defaults(start, tools, examples)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        if address:
            key = listener.key_for(address[0])
            socket = stack.enter_context(listener.listen(*address))
        sizes: dict[str, Any] = {
            "max_new_tokens": limits.max_new_tokens,
            "context": limits.context,
            "cache_bytes": limits.cache_bytes,
        }
        generator = open_generator(model, model_name, template, live=True, concurrency=limits.episodes, **sizes)
        simulator = stack.enter_context(Simulator(PromptedModel(generator)))
        if not address:
            from nextstate.serving.mcp_server import serve_stdio

            asyncio.run(serve_stdio(simulator.episode(**dict(defaults))))
            return
        from nextstate.serving.app import create_app, server_for

        app = create_app(Episodes(simulator, defaults, limits), generator, key=key, mcp=bool(tools))
        url, template = listener.url_of(socket), generator.prompting.template
        notice(f"Serving {generator.name} at {url}{', with an API key' if key else ''}. Ctrl-C stops it.")
        notice(f"  page      {url}/\n  episodes  {url}/v1/episodes")
        named = template if template in system_prompt.SHIPPED else "ITS-OWN.jinja"
        notice(f"  OpenAI    {url}/v1  (as a MODEL, with --template {named})")
        if tools:
            notice(f"  MCP       {url}/mcp")
        server_for(app).run(sockets=[socket])


def _defaults(start: dict[str, Any], tools: str, examples: int) -> EpisodeOptions:
    for control in start["controls"] or ():
        named_control(control)
    try:
        defaults = EpisodeOptions.model_validate({key: value for key, value in start.items() if value is not None})
    except ValidationError as error:
        raise UserError(describe_invalid(error)) from None
    if tools:
        defaults = read_toolset(tools, examples).overlay(defaults)
        notice(f"Offering {len(defaults.tools or ()):,} tools, with {len(defaults.demonstrations):,} example calls.")
    return defaults
