"""World models that keep another's answers on disk, and load it only for the queries that they cannot answer.

`Journaled` appends to one file, so that an evaluation that runs again repeats nothing. `CommittedAnswers` writes one
small file an answer, named by a digest of the query, so that a test suite can commit and merge them.
"""

import json
import threading
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from nextstate.atomic import write_json
from nextstate.data.prompting import Start
from nextstate.endpoint.reply import ContextFull
from nextstate.envs.real import SimulationFailed
from nextstate.errors import UserError, describe_invalid
from nextstate.hashing import digest
from nextstate.inference.calibration import Leads
from nextstate.inference.futures import resolved, then
from nextstate.inference.world_model import Answer, PromptedModel, Query, WorldModel
from nextstate.settings import Settings


class Journaled(WorldModel):
    def __init__(self, name: str, load: Callable[[], WorldModel], stamp: str, path: Path):
        """`stamp` changes whenever the model that `load` gives does."""
        self.name, self._load, self._stamp, self._path = name, load, stamp, path

    def predict(
        self, queries: Sequence[Query], temperature: float = 0.0, max_new_tokens: int | None = None
    ) -> Iterator[tuple[int, Answer]]:
        trajectories = {id(query.trajectory): query.trajectory for query in queries}
        contents = {place: digest(trajectory.model_dump_json()) for place, trajectory in trajectories.items()}
        settings = self._stamp, float(temperature), max_new_tokens
        keys = [
            digest(settings, contents[id(query.trajectory)], query.turn, query.seed, *_shown(query))
            for query in queries
        ]
        kept = self._read()
        yield from ((index, kept[key]) for index, key in enumerate(keys) if key in kept)
        if not (missing := [index for index, key in enumerate(keys) if key not in kept]):
            return
        predictions = self._load().predict([queries[index] for index in missing], temperature, max_new_tokens)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", buffering=1) as journal:
            journal.write("\n")  # ends a line that a kill cut short
            for place, answer in predictions:
                if not answer.error:
                    journal.write(json.dumps([keys[missing[place]], vars(answer)]) + "\n")
                yield missing[place], answer

    def _read(self) -> dict[int, Answer]:
        kept = {}
        with suppress(FileNotFoundError), self._path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, TypeError):
                    key, fields = json.loads(line)
                    kept[key] = Answer(**fields)
        return kept


class CacheMiss(UserError):
    """An answer is missing, and the model may not be asked."""


class _Entry(Settings):
    version: Literal[1]
    action: str = ""
    """For whoever reads the file."""
    answer: Answer | None = None
    context_full: str = ""
    logprobs: list[float] | None = None
    starts: dict[str, Start] = Field(default_factory=dict)
    log_tokens: int = 0
    leads: Leads = True


class CommittedAnswers(WorldModel):
    def __init__(self, folder: Path, name: str, load: Callable[[], WorldModel] | None, template: str = ""):
        """`name` and `template` stand for the model. Without `load`, a missing answer raises `CacheMiss`."""
        self.name, self._folder, self._load, self._template = name, folder, load, template
        self.counts: Counter[str] = Counter()
        """Answers that were `cached`, and that are `new`."""
        self._model: WorldModel | None = None
        self._lock = threading.Lock()
        path = self._path("starts")
        if not (entry := self._read(path)):
            model = self._open("the model's description")
            entry = self._write(path, starts=model.starts, log_tokens=model.log_tokens, leads=model.leads)
        self.starts, self.log_tokens, self.leads = entry.starts, entry.log_tokens, entry.leads

    def submit(self, query: Query, temperature: float = 0.0, max_new_tokens: int | None = None) -> Future[Answer]:
        action = query.trajectory.turns[query.turn].action
        path = self._path("answer", _asked(query), [float(temperature), query.seed] if temperature else "greedy")
        if entry := self._read(path):
            self.counts.update(cached=1)
            if entry.answer is None:
                raise ContextFull(entry.context_full)
            return resolved(entry.answer)
        try:
            asked = self._open(f"turn {query.turn + 1}, {action[:200]!r},").submit(query, temperature, max_new_tokens)
        except ContextFull as full:
            asked = Future()
            asked.set_exception(full)
        return then(asked, partial(self._keep, path, action))

    def logprobs(self, query: Query, reasoning: str) -> list[float] | None:
        path, action = self._path("logprobs", _asked(query), reasoning), query.trajectory.turns[query.turn].action
        if not (entry := self._read(path)):
            try:
                entry = self._write(path, action=action, logprobs=self._open(repr(action)).logprobs(query, reasoning))
            except ContextFull as full:
                entry = self._write(path, action=action, context_full=str(full))
        if entry.context_full:
            raise ContextFull(entry.context_full)
        return entry.logprobs

    def close(self) -> None:
        if self._model:
            self._model.close()

    def _keep(self, path: Path, action: str, asked: Future[Answer]) -> Answer:
        try:
            answer = asked.result()
        except ContextFull as full:
            self._write(path, action=action, context_full=str(full))
            raise
        if answer.error:  # an outage must not be cached, and a retry would leave a gap in the cache
            raise SimulationFailed(f"{self.name} gave no answer ({answer.error})")
        self._write(path, action=action, answer=answer.stored())
        self.counts.update(new=1)
        return answer

    def _open(self, wanted: str) -> WorldModel:
        if not self._load:
            raise CacheMiss(f"{wanted} is not in {self._folder}. Run once without --nextstate-frozen to add it")
        with self._lock:
            self._model = self._model or self._load()
            return self._model

    def _path(self, *key: Any) -> Path:
        digest = sha256(json.dumps([self.name, self._template, *key]).encode()).hexdigest()
        return self._folder / f"{digest[:32]}.json"

    def _read(self, path: Path) -> _Entry | None:
        try:
            return _Entry.model_validate_json(path.read_bytes().removeprefix(BOM_UTF8))
        except FileNotFoundError:
            return None
        except ValidationError as error:
            raise UserError(f"{path}: {describe_invalid(error)}. Upgrade nextstate, or delete the file") from None

    def _write(self, path: Path, **fields: Any) -> _Entry:
        entry = _Entry(version=1, **fields)
        with self._lock:
            write_json(path, entry.model_dump(mode="json", exclude_defaults=True))
        return entry


def _asked(query: Query) -> dict[str, Any]:
    """What reaches the prompt. Fields at their defaults are left out, so that a new one changes no digest."""
    turn = {"action", "observation", "state", "instruction"}
    start = dict.fromkeys(["domain", "action_space", "initial_state", "instruction", "tools"], True)
    shown: Any = start | {"demonstrations": {"__all__": turn}, "turns": {"__all__": turn}}
    asked = query.trajectory.model_dump(mode="json", include=shown, exclude_defaults=True)
    return asked | ({"logged": _shown(query)} if query.logged else {})


def _shown(query: Query) -> list[str]:
    if not (shown := query.logged):
        return []
    turns = (text for turn in shown.turns for text in (turn.action, turn.observation))
    return [shown.draft, *turns, *([] if query.draft_bonus is None else [f"bonus {query.draft_bonus}"])]


def journaled(model: PromptedModel, path: Path) -> WorldModel:
    """The model with a journal at `path`. A server needs none, since its client caches the replies."""
    stamp = model.generator.stamp
    if not stamp:
        return model
    kept = Journaled(model.name, lambda: model, f"{stamp} {model.log_tokens} {model.draft_bonus}", path)
    kept.log_tokens, kept.leads = model.log_tokens, model.leads
    return kept
