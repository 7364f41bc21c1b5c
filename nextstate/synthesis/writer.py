"""Ask an LLM for JSON of a given schema: new starts, and the facts of a fictional world."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import jinja2
from pydantic import BaseModel, ValidationError

from nextstate.data.markup import END_THINK
from nextstate.endpoint.reply import RequestFailed
from nextstate.endpoint.settings import SEEDS
from nextstate.envs.real import EnvironmentFailed
from nextstate.errors import UserError, describe_invalid
from nextstate.progress import notice

if TYPE_CHECKING:
    from nextstate.endpoint.client import Endpoint

Shape = TypeVar("Shape", bound=BaseModel)
_TRIES = 3
_PROMPTS = jinja2.Environment(
    loader=jinja2.PackageLoader("nextstate.synthesis", "prompts"), undefined=jinja2.StrictUndefined, trim_blocks=True
)


class WritingFailed(EnvironmentFailed):
    """No try gave JSON of the shape asked for."""


def prompt(name: str, /, **values: Any) -> str:
    return _PROMPTS.get_template(f"{name}.jinja").render(values).strip()


def write(endpoint: "Endpoint", request: str, shape: type[Shape], seed: int) -> Shape:
    """Ask until a reply fits `shape`. Only the last try requests structured output, which some servers lack."""
    schema, faults = shape.model_json_schema(), []
    messages = [{"role": "user", "content": prompt("json", request=request, schema=json.dumps(schema))}]
    held = {"type": "json_schema", "json_schema": {"name": shape.__name__, "schema": schema}}
    for number in range(_TRIES):
        try:
            reply = endpoint.ask(
                messages, seed=(seed * _TRIES + number) % SEEDS, response_format=held if number == _TRIES - 1 else None
            )
            found = re.search(r"\{.*\}", reply.content.rpartition(END_THINK)[2], re.DOTALL)
            return shape.model_validate_json(found[0] if found else "")
        except RequestFailed as error:
            faults.append(str(error))
        except ValidationError as error:
            faults.append("cut off" if reply.truncated else describe_invalid(error))
    raise WritingFailed(f"the writer gave nothing usable in {_TRIES} tries ({'; '.join(dict.fromkeys(faults))})")


@contextmanager
def open_writer(url: str, model: str) -> Iterator["Endpoint | None"]:
    if bool(url) != bool(model):
        raise UserError("a writer needs both --writer URL and --writer-model NAME")
    if not url:
        yield None
        return
    from nextstate.endpoint.client import Endpoint

    with Endpoint(url, model, "writer") as endpoint:
        yield endpoint
    notice(f"writer: {endpoint.usage}")
