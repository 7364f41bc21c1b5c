"""How a trained model expects to be prompted. Stored in its folder as `nextstate.json`."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator

from nextstate.atomic import write_json
from nextstate.data.actions import entered_line, last_duration
from nextstate.data.system_prompt import Template, is_file
from nextstate.data.trajectory import Trajectory
from nextstate.errors import UserError, describe_invalid
from nextstate.settings import Settings

FILE = "nextstate.json"
_ECHOED = 0.99


class Start(Settings):
    """How a domain's training episodes began. A small model copes only with a start like those."""

    action_space: str = ""
    initial_state: str = ""
    tools: list[dict[str, Any]] = Field(default_factory=list)
    keystroke_seconds: int | float | None = None
    """Set where actions are terminal keystrokes: their usual `duration`."""


def common_starts(trajectories: Iterable[Trajectory]) -> dict[str, Start]:
    """For each domain, what most of its trajectories agree on. No single episode's text goes out with a model."""
    by_domain = defaultdict(list)
    for trajectory in trajectories:
        start = trajectory.model_dump(include=set(Start.model_fields))
        by_domain[trajectory.domain].append(start | {"keystroke_seconds": last_duration(trajectory.turns[0].action)})
    starts = {}
    for domain, seen in sorted(by_domain.items(), key=lambda item: -len(item[1])):
        commonest = {
            key: Counter(json.dumps(each[key]) for each in seen).most_common(1)[0] for key in Start.model_fields
        }
        agreed = {key: json.loads(value) for key, (value, count) in commonest.items() if count > max(1, len(seen) / 2)}
        starts[domain] = Start(**agreed)
    return starts


def echoing_domains(trajectories: Iterable[Trajectory]) -> list[str]:
    """Those in which nearly every line that is entered comes back as the first line of the observation."""
    echoed = defaultdict[str, list[bool]](list)
    for trajectory in trajectories:
        for turn in trajectory.turns:
            if line := entered_line(turn.action):
                echoed[trajectory.domain].append(turn.observation.startswith(line + "\n"))
    return sorted(domain for domain, turns in echoed.items() if sum(turns) >= _ECHOED * len(turns))


class Prompting(Settings):
    """The defaults suit a model that was trained elsewhere."""

    version: Literal[1] = 1
    template: Template = "full"
    """A shipped name, or the source of a user's."""
    reasoning: bool = True
    """False after CPT alone, or SFT without reasoning."""
    empty_think: bool = False
    """Its replies follow the empty `<think>` block that its chat template gives with `enable_thinking=False`."""
    answer_tokens: int = Field(0, ge=0)
    """The longest answer that its recipe's GSPO allowed, so that nothing cuts its answers shorter by default."""
    starts: dict[str, Start] = Field(default_factory=dict)
    """By domain, the commonest first."""
    log_tokens: int = Field(0, ge=0)
    """The budget of logged turns that followed its actions in training."""
    echoing: list[str] = Field(default_factory=list)
    """The domains in which its answers are made to open with the echo of the line that was entered."""

    @property
    def trained_here(self) -> bool:
        """False for a model that came with no such file, and is only prompted."""
        return "version" in self.model_fields_set

    @field_validator("template")
    @classmethod
    def _no_file(cls, template: Template) -> Template:
        if is_file(template):
            raise ValueError("a model may not name a file to be read into its prompts")
        return template

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / FILE).read_bytes()) if (folder / FILE).exists() else cls()
        except ValidationError as error:
            raise UserError(f"{folder / FILE}: {describe_invalid(error)}; a newer nextstate may read it") from None

    def write(self, folder: Path) -> None:
        unused = {key for key in ("log_tokens", "empty_think", "answer_tokens", "echoing") if not getattr(self, key)}
        write_json(folder / FILE, self.model_dump(exclude=unused))
