"""A chat request, and the pieces in which its reply arrives."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator

# Clients send these unasked, and they change no reply.
_HARMLESS = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_NEUTRAL: dict[str, Any] = {"n": 1, "response_format": {"type": "text"}, "tool_choice": "none", "repetition_penalty": 1}


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Text] | None = None

    def plain(self) -> dict[str, str]:
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        return {"role": "system" if self.role == "developer" else self.role, "content": text or ""}


class _StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: list[Message] = Field(min_length=1)
    temperature: float = Field(0.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    stop: list[Annotated[str, Field(min_length=1, max_length=1000)]] = Field([], max_length=16)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            if value and key not in (*_HARMLESS, "max_tokens") and value != _NEUTRAL.get(key):
                raise ValueError(f"`{key}` is not supported; leave it out")
        return self


@dataclass(frozen=True)
class Delta:
    reasoning: str = ""
    content: str = ""


@dataclass(frozen=True)
class Ending:
    finish_reason: str
    usage: dict[str, Any] | None


class Completer(Protocol):
    def complete(self, request: ChatRequest) -> AsyncGenerator[Delta | Ending, None]:
        """Deltas, then one ending. It may raise `Refusal`. Closing it frees the work."""
