"""AgentWorldBench's format: read its rows, prompt and parse as its script does, and write trajectories as rows."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self, TextIO

from pydantic import BaseModel, ValidationError, field_validator, model_validator

from nextstate.atomic import atomic_path
from nextstate.data.importers.containers import read_records
from nextstate.data.importers.records import BadRecord
from nextstate.data.markup import END_OBSERVATION, END_THINK, OBSERVATION, THINK
from nextstate.data.messages import Messages
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.errors import UserError, describe_invalid
from nextstate.hashing import digest
from nextstate.inference.generator import Generation
from nextstate.inference.world_model import Answer, PromptedModel, Query
from nextstate.scoring.rubric import DIMENSIONS

TEMPERATURE = 0.6
MAX_NEW_TOKENS = 32_768
STATE, ACTION, RESPONSE = "**Current State:**", "**Action:**", "**Environment Observation:**"
_ROW = "agentworldbench"
_JUDGED = {*DIMENSIONS, "total_score", "failed", "error_message", "gen", "nextstate"}
_MIDDLE_TURNS = 3
_MESSAGES = Messages("full")


class BenchmarkRow(BaseModel):
    task: str
    system_str: str
    prompt: list[str]
    response: list[str]
    turn_idx: int
    tags: list[str] = []
    """Our addition: the published rows have no tags."""

    @field_validator("prompt", "response", mode="before")
    @classmethod
    def _one_is_a_list(cls, texts: Any) -> Any:
        return [texts] if isinstance(texts, str) else texts

    @model_validator(mode="after")
    def _has_its_turn(self) -> Self:
        if not 1 <= self.turn_idx <= (turns := min(len(self.prompt), len(self.response))):
            raise ValueError(f"turn_idx is {self.turn_idx}, but the row holds turns 1 to {turns}")
        return self


def holds_rows(path: Path) -> bool:
    with closing(read_records(path, lambda cells: False)) as records:
        first = next(records, (0, None))[1]
    return isinstance(first, dict) and {"system_str", "prompt", "response"} <= first.keys()


def read_rows(path: Path, seed: int) -> Iterator[Query]:
    """One query a row. The judge sees its trajectory, and the model sees the original row, kept in `meta`."""
    for place, record in read_records(path, lambda cells: False):
        if isinstance(record, BadRecord):
            raise UserError(f"{path}:{place}: {record}")
        try:
            row = BenchmarkRow.model_validate(record)
        except ValidationError as error:
            raise UserError(f"{path}:{place}: not an AgentWorldBench row: {describe_invalid(error)}") from None
        turns = [_turn(row.prompt[index], row.response[index]) for index in range(row.turn_idx)]
        turns[-1].tags = row.tags
        trajectory = Trajectory(
            # Ids repeat between trajectories, so the opening tells them apart.
            id=f"{record.get('id')}-{digest(row.system_str, row.prompt[0]):x}",
            domain=row.task.rpartition("/")[2] or "unnamed",
            action_space=row.system_str,
            turns=turns,
            meta={_ROW: {name: value for name, value in record.items() if name not in _JUDGED}},
        )
        yield Query(trajectory, row.turn_idx - 1, digest(seed, trajectory.id, row.turn_idx))


def row_of(query: Query) -> dict[str, Any]:
    return query.trajectory.meta[_ROW]


def messages(query: Query) -> list[dict[str, str]]:
    row = BenchmarkRow.model_validate(row_of(query))
    chat = [{"role": "system", "content": row.system_str}] if row.system_str else []
    for prompt, response in zip(row.prompt[: query.turn], row.response, strict=False):
        chat += [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    return [*chat, {"role": "user", "content": row.prompt[query.turn]}]


def extract(text: str) -> str:
    """The last tagged block after the reasoning, or else all that follows the reasoning. Too lenient for a reward."""
    answer = text.rpartition(END_THINK)[2]
    return _observation("" if answer.lstrip().startswith(THINK) else answer)


def _observation(text: str) -> str:
    if OBSERVATION in text:
        text = text.rpartition(OBSERVATION)[2].partition(END_OBSERVATION)[0]
    return text.strip().removeprefix(RESPONSE).strip()


def _turn(prompt: str, response: str) -> Turn:
    before, _, action = prompt.rpartition(ACTION)
    if fenced := re.fullmatch(r"\s*```\w*\n(.*)\n```\s*", action, re.DOTALL):
        action = fenced[1]
    state = re.sub(r"\A### Turn \d+", "", before).strip().removeprefix(STATE).strip()
    return Turn(action=action.strip(), observation=_observation(response), state=state)


class BenchmarkFraming(PromptedModel):
    """Prompts the model with each row's own messages, without our template."""

    def prompts(self, queries: Sequence[Query]) -> Iterator[list[dict[str, str]]]:
        return map(messages, queries)

    def read(self, generation: Generation) -> Answer:
        # Without its opening tag, reasoning that was cut off would pass for an answer.
        raw = (THINK if generation.thinking else "") + generation.text
        error = generation.error or ("" if raw else "the model wrote no answer")  # as in the benchmark's script
        return Answer(extract(raw) if raw else None, generation.reasoning, raw, generation.truncated, error)


def write_benchmark(trajectories: Iterable[Trajectory], out: Path, seed: int) -> Counter[str]:
    """Write one `<domain>_test.jsonl` a domain, and return how many rows each has."""
    if out.is_file() or any(out.glob("*_test.jsonl")):
        raise UserError(f"--out {out} is a file or holds a benchmark already. Name a new folder")
    counts: Counter[str] = Counter()
    files: dict[str, TextIO] = {}
    with ExitStack() as stack:
        for trajectory in trajectories:
            domain = re.sub(r"[^\w-]", "_", trajectory.domain)[:100]
            if domain not in files:
                scratch = stack.enter_context(atomic_path(out / f"{domain}_test.jsonl"))
                files[domain] = stack.enter_context(scratch.open("w", encoding="utf-8"))
            for row in _rows(trajectory, domain, seed):
                files[domain].write(json.dumps(row) + "\n")
                counts[domain] += 1
    return counts


def _rows(trajectory: Trajectory, domain: str, seed: int) -> Iterator[dict[str, Any]]:
    """The first turn, the last, and three between them."""
    turns = trajectory.turns
    middle = range(1, len(turns) - 1)
    drawn = random.Random(digest(seed, trajectory.id)).sample(middle, min(len(middle), _MIDDLE_TURNS))
    prompts = [_prompt(number, turn) for number, turn in enumerate(turns, 1)]
    responses = [f"{RESPONSE}\n{_MESSAGES.markup.escape(turn.observation)}" for turn in turns]
    for index in sorted({0, *drawn, len(turns) - 1}):
        yield {
            "task": domain,
            "id": trajectory.id,
            "system_str": _MESSAGES.system(trajectory),
            "prompt": prompts[: index + 1],
            "response": responses[: index + 1],
            "current_prompt": prompts[index],
            "turn_idx": index + 1,
            "total_turns": len(turns),
            "tags": turns[index].tags,
        }


def _prompt(number: int, turn: Turn) -> str:
    parts = [f"### Turn {number}"]
    if turn.instruction:
        parts += ["**Simulation Instruction:**", turn.instruction]
    if turn.state:
        parts += [STATE, turn.state]
    return _MESSAGES.markup.escape("\n".join([*parts, ACTION, "```", turn.action, "```"]))
