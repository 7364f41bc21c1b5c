"""From a MODEL argument to a generator. This is the only code that chooses between a local model and a URL."""

from pathlib import Path
from typing import Any

from nextstate.data.system_prompt import Template, resolve
from nextstate.errors import UserError
from nextstate.inference.generator import Generator

CACHE_BYTES = 1 << 30


def is_url(source: str | Path) -> bool:
    return str(source).lower().startswith(("http://", "https://"))


def open_generator(
    source: str | Path,
    model_name: str | None = None,
    template: Template | None = None,
    *,
    live: bool = False,
    scored: bool = False,
    max_new_tokens: int | None = None,
    context: int | None = None,
    cache_bytes: int = CACHE_BYTES,
    **connection: Any,
) -> Generator:
    """`source` is a run folder, a model folder, a hub id, or a URL with `model_name` and perhaps `template`.

    A `live` generator serves episodes: it loads its weights at once, and asks a server again after an outage. Otherwise
    it serves a batch job: it loads them on first use, and stops when a server is down. `connection` goes to `Endpoint`.
    A local model always gives log-probs, and a server is asked for them if `scored`.
    """
    if not is_url(source):
        if model_name or template:
            raise UserError(f"--model-name and --template go with a URL such as http://localhost:8000/v1, not {source}")
        from nextstate.inference.local import load_generator  # only a local model needs torch

        return load_generator(source, max_new_tokens, context, cache_bytes, at_once=live)
    if not model_name:
        raise UserError("a server may hold several models, so name one with --model-name")
    if context:
        raise UserError("a server sets its own context, so leave --context out")
    from nextstate.endpoint.client import Endpoint, LiveEndpoint  # the SDK is slow to import
    from nextstate.inference.remote import ServerGenerator

    template = resolve(template or "full")
    endpoint = (LiveEndpoint if live else Endpoint)(str(source), model_name, **connection)
    return ServerGenerator(endpoint, template, max_new_tokens, scored)
