"""The HTTP server, put together."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from nextstate.endpoint.reply import EndpointDown
from nextstate.envs.real import SimulationFailed
from nextstate.errors import UserError
from nextstate.inference.generator import Generator
from nextstate.serving.chat_routes import chat_routes
from nextstate.serving.episode_routes import episode_routes
from nextstate.serving.episodes import Episodes
from nextstate.serving.gate import Gate, refusal_response
from nextstate.serving.refusal import Refusal
from nextstate.simulator.control import PRESETS
from nextstate.simulator.episode import Unsure

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("page", "server", "view")},
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(
    episodes: Episodes,
    generator: Generator | None = None,
    *,
    key: str = "",
    mcp: bool = False,
    examples: dict[str, list[str]] | None = None,
    rollouts: bool = False,
) -> FastAPI:
    """`examples` are actions by domain, which the page suggests."""
    simulator = episodes.simulator
    app = FastAPI(openapi_url=None)
    app.add_middleware(Gate, key=key, limits=episodes.limits, open_paths={*_PAGE, "/health"})
    for error in (Refusal, UserError, HTTPException):
        app.add_exception_handler(error, _refuse)
    app.include_router(episode_routes(episodes))
    if generator:
        app.include_router(chat_routes(generator))
    if generator and rollouts:
        from nextstate.serving.rollout_routes import rollout_routes

        app.include_router(rollout_routes(generator, episodes.limits.context))
    if mcp:
        from nextstate.serving.mcp_routes import mcp_routes

        app.include_router(mcp_routes(episodes))
    for path, (name, media_type) in _PAGE.items():
        app.get(path)(_page_file(name, media_type))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/v1/status")
    async def status() -> dict[str, Any]:
        return {
            "model": simulator.predictor.name,
            "domains": list(simulator.predictor.starts),
            "examples": examples or {},
            "controls": list(PRESETS),
            "episodes": len(episodes),
            "counts": {
                name: simulator.counts[name]
                for name in ("predicted", "retried", "failed", "forgot", "unsure", "replaced")
            },
        }

    return app


def server_for(app: FastAPI) -> uvicorn.Server:
    """Run it with `run(sockets=[listener])`."""
    # Clients reuse a connection for five seconds, which is just when uvicorn would close it.
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_keep_alive=75, timeout_graceful_shutdown=3)
    return uvicorn.Server(config)


def _page_file(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = files("nextstate.serving").joinpath("page", name).read_bytes()

    async def respond() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return respond


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case Refusal():
            refusal = error
        case Unsure():
            refusal = Refusal(422, "unsure", str(error))
        case SimulationFailed():
            refusal = Refusal(422, "simulation_failed", str(error))
        case EndpointDown():
            refusal = Refusal(502, "upstream_failed", str(error))
        case HTTPException():
            refusal = Refusal(error.status_code, "no_route", f"{request.method} {request.url.path} is not served here")
        case _:
            refusal = Refusal(400, "invalid_request", str(error))
    return refusal_response(refusal)
