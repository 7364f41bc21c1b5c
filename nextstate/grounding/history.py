"""What an episode's earlier turns have established, and the keys that find logged turns in the same situation."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from nextstate.data.outcomes import is_failure
from nextstate.data.trajectory import Turn
from nextstate.grounding.calls import ParsedCall, as_text, leaves, read_call
from nextstate.grounding.state.changes import items_of
from nextstate.grounding.state.rules import Key, Row, Rules
from nextstate.grounding.state.store import Shown, StartRows, Store
from nextstate.grounding.state.views import lacks_row, shown_rows
from nextstate.hashing import text_digest

RELATED = 3
"""How many of the earlier turns that name the same things are compared."""
_READ = 3000
"""Words are read from this many characters of a text."""
_WORD = re.compile(r"\w+")


@lru_cache(maxsize=8192)
def failed(observation: str) -> bool:
    return is_failure(observation)


def turn_failed(turn: Turn) -> bool:
    return "error" in turn.tags or failed(turn.observation)


@lru_cache(maxsize=4096)
def words(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text[:_READ].replace("\\n", " ")))


def key(*parts: object) -> int:
    """A number to find logged turns by, which fits SQLite's integers."""
    return text_digest(ascii(parts)) >> 1


def tool_key(tool: str) -> int:
    return key("tool", tool)


@dataclass(frozen=True)
class Past:
    call: ParsedCall
    observation: str
    failed: bool
    screen: str
    """What the agent saw before it acted."""


class Missing(NamedTuple):
    table: int
    argument: str
    value: str
    deleted: bool
    """By this episode."""


@dataclass(frozen=True)
class ActionInContext:
    """An action in the light of the history."""

    keys: dict[str, int]
    """By the name of the rule that uses each. Turns with the same key are alike in that way."""
    related: list[int]
    """The latest earlier turns whose actions name something that this one names, newest first."""
    rows: list[Row]
    """The rows that the arguments name."""


class EpisodeState:
    def __init__(self, rules: Rules, initial_state: str, start: StartRows | None = None) -> None:
        self.initial_state = initial_state
        self.store = Store(rules, start)
        self.turns: list[Past] = []
        self.by_action: dict[str, list[int]] = defaultdict(list)
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._chain = key(initial_state)
        self._vocabulary = set(words(initial_state))
        self._read = 0

    def add(self, turn: Turn) -> list[tuple[int, Key, Row]]:
        """Take in one more turn. Return the rows in it that the episode did not create and had not seen."""
        call, news = read_call(turn.action), []
        shown = self._shown(call, turn)
        past = Past(call, turn.observation, turn_failed(turn) or lacks_row(shown), self.screen(turn.state))
        if call.is_tool_call and not past.failed:
            self.store.write(self.store.writes_of(call.tool, call.arguments), call.arguments, shown)
            news = self.store.observe(shown)
        self.by_action[call.key].append(len(self.turns))
        for name in call.names:
            self._by_name[name].append(len(self.turns))
        self.turns.append(past)
        self._chain = key(self._chain, call.key, turn.observation)
        return news

    def _shown(self, call: ParsedCall, turn: Turn) -> Shown:
        rules = self.store.rules
        views = rules.views_of.get(call.tool, ()) if call.is_tool_call else ()
        return [(view, shown_rows(view, rules.tables[view.table], call.arguments, turn.observation)) for view in views]

    def screen(self, state: str) -> str:
        """What the agent sees now, given the turn's own `state`."""
        return state or (self.turns[-1].observation if self.turns else self.initial_state)

    @property
    def vocabulary(self) -> set[str]:
        """The words of the episode so far."""
        for past in self.turns[self._read :]:
            self._vocabulary |= words(past.observation) | words(past.call.text)
        self._read = len(self.turns)
        return self._vocabulary

    def situation(self, call: ParsedCall, state: str, instruction: str) -> ActionInContext:
        related = sorted({n for name in call.names for n in self._by_name.get(name, [])[-RELATED:]}, reverse=True)
        del related[RELATED:]
        replay = key("replay", self._chain, state, instruction, call.key)
        if instruction:
            # A turn that was told to misbehave says nothing about the others.
            return ActionInContext({"replay": replay, "instruction": key(instruction, call.tool)}, related, [])
        rows, exists = self._named_rows(call)
        places = [_place_in(rows, value) for value in call.values.values()] if rows else []
        like = (call.tool, call.shape, exists, [bool(place) for place in places])
        screen = self.screen(state)
        keys = {
            "replay": replay,
            "same_action": key("action", call.key),
            "same_screen": key("screen", call.key, " ".join(screen[:_READ].split())),
            "same_tool": tool_key(call.tool),
            "same_shape": key("shape", like),
        }
        if " " in call.text.partition(" ")[2] and len(call.values) == 1:
            # A command's last words often decide what it prints.
            keys["same_ending"] = key("ending", call.text.split()[-2:])
        if call.is_tool_call:
            keys["same_arguments"] = key("arguments", call.tool, sorted(call.arguments))
        if places:
            keys["same_rows"] = key("rows", like, places)
        if related:
            keys["same_story"] = key("story", like, [self._outline(n) for n in related])
        if call.is_tool_call and any(self.turns[n].call.tool != call.tool for n in self.latest()):
            keys["same_lead_up"] = key("lead-up", like, [self._outline(n) for n in self.latest()])
        return ActionInContext(keys, related, rows)

    def missing_row(self, call: ParsedCall) -> Missing | None:
        """The row that a call would show, change or delete, if neither the episode nor its start rows hold it."""
        rules, writes = self.store.rules, self.store.rules.writes_of.get(call.tool, [])
        if not call.is_tool_call or any(write.mode in ("create", "put") for write in writes):
            return None
        views = [view for view in rules.views_of.get(call.tool, ()) if view.named_by]
        named = [(view.table, view.named_by, call.arguments) for view in views]
        for write in writes:
            if len(write.where) == 1 and list(write.where) == rules.tables[write.table].key:
                (argument,) = write.where.values()
                named += [(write.table, argument, item) for item in items_of(call.arguments, write.each)]
        for table, name, item in named:
            if name and name in item and self.store.row(table, (value := as_text(item[name]),)) is None:
                return Missing(table, name, value, (value,) in self.store.rows[table])
        return None

    def latest(self) -> range:
        """The last two turns, newest first."""
        return range(len(self.turns) - 1, max(-1, len(self.turns) - 3), -1)

    def _outline(self, number: int) -> tuple[str, bool]:
        return self.turns[number].call.tool, self.turns[number].failed

    def _named_rows(self, call: ParsedCall) -> tuple[list[Row], list[bool]]:
        """The episode's rows that the call names. For each value: is it a row, was it one, and is its folder one?"""
        rows, exists = [], []
        tables = [
            rows for rows, table in zip(self.store.rows, self.store.rules.tables, strict=True) if len(table.key) == 1
        ]
        for value in call.values.values() if tables and call.is_tool_call else ():
            named = [row for table in tables if (row := table.get((value,)))]
            rows += named[:1]
            exists += [
                bool(named),
                any((value,) in table for table in tables),
                any(table.get((value.rpartition("/")[0],)) for table in tables),
            ]
        return rows[:4], exists


def _place_in(rows: list[Row], value: str) -> list[tuple[object, ...]]:
    """Where in the rows a value stands: the field, and in a text of several lines, which of how many."""
    places: list[tuple[object, ...]] = []
    for place, found in leaves(rows):
        if value == (text := as_text(found)):
            places.append(place[:2])
        elif len(value) > 1 and (position := text.find(value)) >= 0:
            places.append((*place[:2], text.count("\n", 0, position), text.count("\n")))
    return places[:2]
