"""The recipe's `[judge]` section, and the judge that it names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from nextstate.endpoint.settings import Connection, Url
from nextstate.errors import UserError
from nextstate.scoring.judge import ComparingJudge, OfflineJudge


class JudgeSettings(Connection):
    """Who marks a teacher's answers, GSPO's rollouts and ablations."""

    url: Url = ""
    """An OpenAI-compatible server. Without one, the offline rubric is the judge."""
    model: str = ""
    """The judge's name there."""
    max_tokens: PositiveInt | None = None
    """The longest verdict, reasoning included. Default: the server's own limit."""
    rubric: Literal[1, 2] = 2
    """The version of the offline rubric. Unless this is set, a resumed run keeps the one that it began with."""
    gpus: NonNegativeInt = 0
    """With a `model` and no `url`, a Slurm job starts the judge on this many GPUs."""
    command: str = ""
    """The shell command that starts it. Default: vLLM."""

    @property
    def unstarted(self) -> bool:
        """Whether it is a judge that a Slurm job has yet to start."""
        return bool(self.model and not self.url)

    def check_started(self) -> None:
        if self.unstarted:
            raise UserError(f"only a Slurm job starts the judge {self.model}. Start it yourself, and set judge.url")

    @model_validator(mode="after")
    def _named(self) -> Self:
        if bool(self.url) != bool(self.model) and not (self.model and self.gpus):
            raise ValueError("an LLM judge needs both judge.url and judge.model or, under Slurm, judge.gpus for a URL")
        return self

    @contextmanager
    def open(self, cache: Path | None, ranks: int = 1) -> Iterator[ComparingJudge]:
        self.check_started()
        if not self.url:
            yield OfflineJudge(self.rubric)
            return
        from nextstate.endpoint.client import Endpoint  # the SDK is slow to import
        from nextstate.scoring.llm_judge import LlmJudge

        with Endpoint(self.url, self.model, "judge", **self.limits(ranks), cache=cache, may_move=True) as endpoint:
            yield LlmJudge(endpoint, max_tokens=self.max_tokens)
