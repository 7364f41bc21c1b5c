"""Write episodes into the index, and read it back: by key, by nearness, and as the rows that episodes start with."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from rapidfuzz.distance import Indel

from nextstate.data.trajectory import Trajectory
from nextstate.grounding.calls import ParsedCall, read_call
from nextstate.grounding.failures import Fault, schema_fault
from nextstate.grounding.history import EpisodeState, Missing, key, words
from nextstate.grounding.index import LoggedTurn, Sighting, TurnIndex
from nextstate.grounding.state.rules import Key, Row, Rules

_ALWAYS_CHECKED = 20_000
"""Beyond this many turns, only failed calls are checked against their schemas, which is slow."""
_COMPARED = 400


class Library:
    """The stored turns, and those added since, as one."""

    def __init__(self, rules: Rules, stored: TurnIndex, stored_turns: int) -> None:
        self.rules, self._stored, self._stored_turns = rules, stored, stored_turns
        self._added: TurnIndex | None = None

    @property
    def _indexes(self) -> list[TurnIndex]:
        return [self._added, self._stored] if self._added else [self._stored]

    def add(self, trajectory: Trajectory, task: int, first: int, tools: dict[str, dict[str, Any]]) -> None:
        added = self._added or TurnIndex(None, create=True, first_id=self._stored_turns)
        with added.writing():
            write_episode(added, self.rules, trajectory, task, tools, first)
        self._added = added

    def is_added(self, id: int) -> bool:
        return id >= self._stored_turns

    def turn(self, id: int) -> LoggedTurn:
        return (self._added if self._added and self.is_added(id) else self._stored).turn(id)

    def screen(self, turn: LoggedTurn) -> str:
        """What the agent saw before a logged turn."""
        return turn.state or (self.turn(turn.id - 1).observation if turn.number else "")

    def find(self, key: int, count: int, excluded: int | None) -> list[LoggedTurn]:
        return [index.turn(id) for index in self._indexes for id in index.find(key, count, excluded)][:count]

    def search(self, call: ParsedCall, count: int, excluded: int | None, field: str = "action") -> list[LoggedTurn]:
        return [index.turn(id) for index in self._indexes for id in index.search(call, count, excluded, field)]

    def sightings(self, table: int, key: Key, excluded: int | None) -> list[Sighting]:
        return [seen for index in self._indexes for seen in index.sightings(table, key) if seen.task != excluded]

    def failed_for_missing_row(self, turn: LoggedTurn) -> bool:
        """Whether a logged call named a row that did not exist, and its error is about that."""
        if not (missing := turn.missing):
            return False
        if missing.deleted:
            return True
        if self.sightings(missing.table, (missing.value,), None):
            return False
        # With other arguments, the row may have existed unseen, and the call have failed for their sake.
        noun = missing.argument.lower().removesuffix("id").strip("_")
        is_named = missing.value in turn.observation or f"{noun} not found" in turn.observation.lower()
        return is_named or len(turn.call.values) == 1

    def record_keys(self, table: int) -> Iterator[Key]:
        return (key for index in reversed(self._indexes) for key in index.record_keys(table))


class LoggedRows:
    """The rows that episodes start with, as far as the logs show them."""

    def __init__(self, library: Library, excluded: int | None) -> None:
        self._library, self._excluded = library, excluded
        self._rows: dict[tuple[int, Key], Row | None] = {}

    def row(self, table: int, key: Key) -> Row | None:
        """Each field as it was seen most often. A row that was only seen after a write is the next best thing."""
        if (table, key) not in self._rows:
            seen = self._library.sightings(table, key, self._excluded)
            seen = [each for each in seen if not each.written] or seen
            texts = Counter(str(each.row) for each in seen)
            row: Row = {}
            for each in sorted(seen, key=lambda each: (-len(each.row), -texts[str(each.row)])):
                row |= {field: value for field, value in each.row.items() if field not in row}
            self._rows[table, key] = row or None
        return self._rows[table, key]

    def keys(self, table: int) -> Iterable[Key]:
        return self._library.record_keys(table)


def write_episode(
    index: TurnIndex, rules: Rules, trajectory: Trajectory, task: int, tools: dict[str, dict[str, Any]], first: int = 0
) -> None:
    """Turns before `first` are stored only as the history of the others."""
    history = EpisodeState(rules, trajectory.initial_state)
    for number, turn in enumerate(trajectory.turns):
        call = read_call(turn.action)
        situation, missing = history.situation(call, turn.state, turn.instruction), history.missing_row(call)
        seen = [(table, key, row, (table, key) in history.store.changed) for table, key, row in history.add(turn)]
        keys, failed = list(situation.keys.values()), history.turns[-1].failed
        fault = schema_fault(call, tools) if failed or index.next_id < _ALWAYS_CHECKED else None
        missing = missing if failed and not fault else None
        if (fault := not_found(call.tool, missing) if missing else fault) and not turn.instruction:
            keys += fault_keys(fault)[: None if failed else 1]
        texts = (turn.action, turn.observation, turn.state or ("" if number else trajectory.initial_state))
        context = (situation.related, situation.rows, missing)
        logged = LoggedTurn(index.next_id, trajectory.id, number, task, *texts, failed, *context)
        is_new, is_usual = number >= first, number >= first and not turn.instruction
        index.add(logged, keys if is_new else (), is_usual, seen if is_usual else ())
        index.next_id += 1


def fault_keys(fault: Fault) -> list[int]:
    """The keys of turns with the same fault: in this tool's argument, and in any tool."""
    if fault.kind == "not_found":
        return [key("fault", fault.kind, fault.tool), key("fault", fault.kind, "by", fault.name)]
    return [key("fault", fault.kind, fault.check, fault.tool, fault.name), key("fault", fault.kind, fault.check)]


def not_found(tool: str, missing: Missing) -> Fault:
    return Fault("not_found", tool, missing.argument, missing.value, f"{missing.argument} {missing.value} not found")


def nearness(ours: ParsedCall, theirs: ParsedCall) -> float:
    """From 0 to 1: the mean of the share of characters that line up and the share of words in common."""
    if ours.key == theirs.key:
        return 1.0
    characters = Indel.normalized_similarity(ours.text[:_COMPARED], theirs.text[:_COMPARED])
    return 0.99 * (characters + overlap(words(ours.text), words(theirs.text))) / (2 if ours.tool == theirs.tool else 3)


def overlap(a: frozenset[Any], b: frozenset[Any]) -> float:
    """The Jaccard index."""
    shared = len(a & b)
    return shared / (len(a) + len(b) - shared) if a or b else 1.0
