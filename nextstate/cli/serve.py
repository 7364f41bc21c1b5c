"""`nextstate serve`: the simulator behind HTTP and MCP."""

from contextlib import ExitStack, suppress
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from nextstate.cli.options import Controls, Model, ModelName, ModelTemplate
from nextstate.data import system_prompt
from nextstate.errors import UserError, describe_invalid, import_extra
from nextstate.progress import notice
from nextstate.serving.limits import Limits


def _option(panel: str, help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=panel, **more)


_MCP, _START, _LIMITS = "A simulated MCP server", "How episodes start", "Limits"


def serve(
    model: Model,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[str, typer.Option(help="Any but loopback needs a key in NEXTSTATE_SERVE_API_KEY.")] = "127.0.0.1",
    model_name: ModelName = None,
    template: ModelTemplate = None,
    tools: Annotated[str, _option(_MCP, "Offer these tools: a file of schemas, or logs.", metavar="PATH")] = "",
    examples: Annotated[int, _option(_MCP, "Logged calls of each tool to show the model.", min=0)] = 1,
    stdio: Annotated[bool, typer.Option("--stdio", help="Speak MCP on stdio, not HTTP.", rich_help_panel=_MCP)] = False,
    domain: Annotated[str | None, _option(_START, "Default: that of --tools, or the model's first.")] = None,
    initial_state: Annotated[str | None, _option(_START, "Default: that of --tools, or the model's usual.")] = None,
    instruction: Annotated[str, _option(_START, "A simulation instruction for every turn.")] = "",
    hidden_state: Annotated[str, _option(_START, "Facts that only actions uncover.")] = "",
    controls: Controls = None,
    temperature: Annotated[float, _option(_START, "0 is greedy.", min=0, max=2)] = 0.0,
    seed: Annotated[int, _option(_START, "Decides samples and controls.")] = 0,
    max_episodes: Annotated[int, _option(_LIMITS, "Held at once, MCP sessions included.", min=1)] = Limits.episodes,
    idle_seconds: Annotated[int, _option(_LIMITS, "Until an unused episode goes.", min=1)] = int(Limits.idle_seconds),
    max_request_mb: Annotated[int, _option(_LIMITS, "Of a request's body.", min=1)] = Limits.request_bytes >> 20,
    cache_mb: Annotated[int, _option(_LIMITS, "For the chat route's prefixes.", min=0)] = Limits.cache_bytes >> 20,
    max_new_tokens: Annotated[int | None, _option(_LIMITS, "For an answer. Default: up to 4,096.", min=1)] = None,
    context: Annotated[int | None, _option(_LIMITS, "In tokens. Default: the model's own.", min=8)] = None,
) -> None:
    """Serve a model: OpenAI's chat route, episodes, a page to try it, and with --tools an MCP server."""
    import asyncio

    from nextstate.serving import listener
    from nextstate.serving.backend import open_backend
    from nextstate.serving.episodes import EpisodeOptions, Episodes
    from nextstate.simulator.control import named_control

    # A model can take minutes to load, so mistakes are looked for first.
    if stdio and not tools:
        raise UserError("--stdio serves MCP, so name the tools to offer: --tools SCHEMAS.json, or --tools LOGS")
    if tools:
        import_extra("mcp", "mcp")
    if not stdio:
        import_extra("fastapi", "serve")
        import_extra("uvicorn", "serve")
    for control in controls or ():
        named_control(control)
    given = {"domain": domain, "initial_state": initial_state, "controls": controls, "temperature": temperature}
    given |= {"instruction": instruction, "hidden_state": hidden_state, "seed": seed}
    try:
        defaults = EpisodeOptions.model_validate({key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        raise UserError(describe_invalid(error)) from None
    if tools:
        from nextstate.serving.toolset import read_toolset

        defaults = read_toolset(tools, examples).overlay(defaults)
        notice(f"Offering {len(defaults.tools or ()):,} tools, with {len(defaults.demonstrations):,} example calls.")
    limits = Limits(max_episodes, idle_seconds, max_request_mb << 20, cache_mb << 20)

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        if not stdio:
            key = listener.key_for(host)
            socket = stack.enter_context(listener.listen(host, port))
        simulator, completer, template = open_backend(
            model, limits, model_name=model_name, template=template, max_new_tokens=max_new_tokens, context=context
        )
        stack.enter_context(simulator)
        if stdio:
            from nextstate.serving.mcp_server import serve_stdio

            asyncio.run(serve_stdio(simulator.episode(**dict(defaults))))
            return
        from nextstate.serving.app import create_app, server_for

        app = create_app(Episodes(simulator, defaults, limits), completer, key=key, mcp=bool(tools))
        url = listener.url_of(socket)
        notice(f"Serving {simulator.predictor.name} at {url}{', with an API key' if key else ''}. Ctrl-C stops it.")
        notice(f"  page      {url}/\n  episodes  {url}/v1/episodes")
        named = template if template in system_prompt.SHIPPED else "ITS-OWN.jinja"
        notice(f"  OpenAI    {url}/v1  (as a MODEL, with --template {named})")
        if tools:
            notice(f"  MCP       {url}/mcp")
        server_for(app).run(sockets=[socket])
