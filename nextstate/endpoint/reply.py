"""A chat server's reply, the counts of its use, and the errors of a request."""

import json
from typing import Any

from pydantic import BaseModel

from nextstate.errors import UserError


class RequestFailed(Exception):
    """One request got no usable answer, though the server is alive. The caller counts it and goes on."""


class RequestRejected(RequestFailed):
    """The request itself is at fault, so sending it again would not help."""


class ContextFull(RequestRejected):
    """The prompt leaves no room for an answer."""


class EndpointDown(UserError):
    """The server is unreachable or refuses us, so no later request would fare better."""


class Reply(BaseModel, frozen=True):
    content: str = ""
    reasoning: str = ""
    """Reasoning that the server sent apart from the content."""
    tool_calls: list[dict[str, Any]] = []
    """As on the wire, so that they can go back in an assistant message."""
    truncated: bool = False
    """The token limit ended it."""
    broken_off: str = ""
    """`abort` or `content_filter`, if the server ended it for such a reason. Such a reply is never returned."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    logprobs: list[tuple[str, float]] = []
    """Each token's text and log-prob, if they were asked for and given."""

    @property
    def empty(self) -> bool:
        """Whether there is no answer. A truncated reply is not empty, since a retry would be truncated too."""
        return not (self.content.strip() or self.tool_calls or self.truncated)


class Usage(BaseModel):
    """Each request counts once, as `answered`, `cached` or `failed`. Tokens are those that the server charged."""

    answered: int = 0
    cached: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def describe(self, role: str) -> str:
        return (
            f"Requests to the {role}: {self.answered:,} answered, {self.cached:,} from the cache, "
            f"{self.failed:,} failed; {self.prompt_tokens:,} tokens in and {self.completion_tokens:,} out."
        )

    @classmethod
    def total(cls, parts: list["Usage"]) -> "Usage":
        return cls(**{name: sum(getattr(part, name) for part in parts) for name in cls.model_fields})


def parse_reply(body: bytes) -> Reply:
    """Raises ValueError for anything but a chat completion."""
    try:
        completion = json.loads(body)
        choice, usage = completion["choices"][0], completion.get("usage") or {}
        message = choice["message"]
        return Reply(
            content=_text(message.get("content")),
            reasoning=_text(message.get("reasoning_content") or message.get("reasoning")),
            tool_calls=message.get("tool_calls") or [],
            truncated=choice.get("finish_reason") == "length",
            broken_off=reason if (reason := choice.get("finish_reason")) in ("abort", "content_filter") else "",
            prompt_tokens=usage.get("prompt_tokens") or 0,
            logprobs=[
                (_text(each["token"]), each["logprob"]) for each in (choice.get("logprobs") or {}).get("content") or []
            ],
            completion_tokens=usage.get("completion_tokens") or 0,
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"the reply is not a chat completion: {body.decode(errors='replace')}") from error


def _text(content: Any) -> str:
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    # Half a surrogate pair is valid JSON, but no UTF-8 file can hold it.
    return (content or "").encode(errors="replace").decode()
