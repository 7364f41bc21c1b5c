"""Reading a request's JSON, and answering a refusal."""

from codecs import BOM_UTF8
from typing import TypeVar

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError

from nextstate.errors import describe_invalid
from nextstate.serving.refusal import Refusal

Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request, kind: type[Body]) -> Body:
    """Unlike FastAPI's, this parser bounds nesting, refuses half a character, and needs no content type."""
    try:
        return kind.model_validate_json((await request.body()).removeprefix(BOM_UTF8) or b"{}")
    except ValidationError as error:
        raise Refusal(400, "invalid_request", describe_invalid(error)) from None


def refusal_response(refusal: Refusal) -> JSONResponse:
    return JSONResponse(refusal.body, refusal.status, {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else {})
