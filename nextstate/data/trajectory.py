"""The trajectory: what every recorder and importer produces, and every stage reads. Stored as JSON Lines."""

import gzip
import lzma
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from nextstate.atomic import atomic_path
from nextstate.errors import UserError, describe_invalid

VERSION = 1
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open}


class Turn(BaseModel):
    model_config = ConfigDict(extra="forbid")

    action: str
    observation: str
    state: str = ""
    """What the agent saw before acting, where the last observation does not say."""
    instruction: str = ""
    """A simulation instruction for this turn alone. The agent never sees it."""
    reasoning: str = ""
    """The world model's reasoning towards the observation, for SFT. Never the agent's."""
    tags: list[str] = Field(default_factory=list)
    """Evaluation reports each tag apart. `stateful`, `error` and `control` are the three rule-based axes."""
    verifier: dict[str, Any] | None = None
    """A rule that accepts or rejects a prediction; see `nextstate.data.verifiers`."""


class Trajectory(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    version: int = VERSION
    id: str
    domain: str = Field(min_length=1)
    source: str = ""
    task: str = ""
    """The agent's goal. It decides the pool, and the world model does not see it."""
    action_space: str = ""
    initial_state: str = ""
    instruction: str = ""
    tools: list[dict[str, Any]] = Field(default_factory=list)
    """Tool schemas, each with `name` and optionally `description` and `parameters`."""
    demonstrations: list[Turn] = Field(default_factory=list)
    """Example turns for the system prompt. They are never targets."""
    simulated: bool = False
    meta: dict[str, Any] = Field(default_factory=dict)
    turns: list[Turn]

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != VERSION:
            raise ValueError(f"this release reads version {VERSION}, not {version}; upgrade nextstate")
        return version

    def to_line(self) -> bytes:
        """One line of a trajectory file. Fields at their defaults are left out, but never the version."""
        body = self.__pydantic_serializer__.to_json(self, exclude_defaults=True)
        return b'{"version":%d,%s\n' % (self.version, body[1:])


def open_bytes(path: Path, mode: str = "rb") -> IO[bytes]:
    """Open a file, through gzip or xz if its name says so."""
    return _OPENERS.get(path.suffix, open)(path, mode)


def read_trajectories(path: Path) -> Iterator[Trajectory]:
    """Stream a trajectory file. Lines end at `\\n` alone, so U+2028 in a string is text."""
    try:
        with open_bytes(path) as lines:
            for number, line in enumerate(lines, 1):
                line = line.removeprefix(BOM_UTF8)
                if line.strip():
                    try:
                        yield Trajectory.model_validate_json(line)
                    except ValidationError as error:
                        raise UserError(f"{path}:{number}: not a trajectory: {describe_invalid(error)}") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def write_trajectories(path: Path, trajectories: Iterable[Trajectory]) -> int:
    """Write a trajectory file atomically, and return how many it holds."""
    count = 0
    with atomic_path(path) as scratch, open_bytes(scratch, "wb") as file:
        for trajectory in trajectories:
            file.write(trajectory.to_line())
            count += 1
    return count
