"""A question to the logs, and the candidate answers that it collects. `settling` and `suggesting` have the rules."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nextstate.data.trajectory import Turn
from nextstate.grounding.adapting import Values, adapt, adapt_json, diff_swaps
from nextstate.grounding.calls import as_text, leaves, read_call
from nextstate.grounding.history import EpisodeState
from nextstate.grounding.index import LoggedTurn
from nextstate.grounding.library import Library
from nextstate.grounding.state.changes import changed_row, items_of
from nextstate.grounding.state.rules import Row

RULES = {
    # Each rule, with the chance that it is right when its support is 1, before anything is learned from the logs.
    "replay": 0.97,  # a logged episode had this very history and action
    "opening": 0.9,  # the same, where the history is still empty and so says little about the world
    "added": 0.97,  # the same, in an episode that was added after the index was built
    "state": 0.9,  # the rows as the episode has left them
    "episode_state": 0.7,  # the same, without the rows that only the logs show
    "instruction": 0.7,  # the tool was given the same simulation instruction
    "same_screen": 0.88,  # the same action on the same screen
    "same_action": 0.85,
    "repeat": 0.8,  # this episode's last answer to the same action
    "logged_fault": 0.8,  # a logged call broke the schema, or named a missing row, in the same way
    "given_error": 0.8,  # the user's text for that fault
    "default_error": 0.05,
    "placeholder": 0.01,  # a record that exists, and that no log shows
    "same_rows": 0.6,  # the same kind of call on rows of the same make-up, with our values put in
    "same_story": 0.55,  # the same kind of call after the same kinds of calls on the same things
    "same_lead_up": 0.45,  # the same kind of call after the same two kinds of calls
    "same_shape": 0.5,  # the same kind of call
    "same_ending": 0.2,  # a command that ends in the same two words
    "same_tool": 0.5,  # what the tool usually says
    "neighbour": 0.3,  # a similar action's answer
    "adapted": 0.35,  # the same, with our values put in
    "on_topic": 0.05,  # a logged answer that has this action's words
    "episode_neighbour": 0.3,  # a similar action's answer in this episode, with our values put in or not
    "screen": 0.1,  # a screen of this episode: the present one, or one to go back to
}
REPLAYS = ("replay", "opening", "added")
VOTERS = 16
"""How many logged turns with one key are read, where reading them is all that it takes."""
_MOST_OF_A_VOTE = 4


@dataclass
class Candidate:
    observation: str
    support: dict[str, float] = field(default_factory=dict)
    """By rule, from 0 to 1: the share of that rule's turns that give this answer, or the nearness of the nearest."""
    turns: list[LoggedTurn] = field(default_factory=list)
    earlier: int | None = None
    """The latest turn of this episode that it comes from."""
    settled: bool = False

    @property
    def rule(self) -> str:
        return max(self.support, key=lambda rule: RULES[rule] * self.support[rule])


class Question:
    """What does the environment answer to the action of `turn`, after `history`? The turn's observation is not read."""

    def __init__(
        self,
        library: Library,
        history: EpisodeState,
        turn: Turn,
        tools: Mapping[str, dict[str, Any]],
        errors: Mapping[str, str],
        excluded: int | None,
    ) -> None:
        """`excluded` is a task whose logged turns are not to be used."""
        self.library, self.history, self.tools, self.errors, self.excluded = library, history, tools, errors, excluded
        self.call, self.screen = read_call(turn.action), history.screen(turn.state)
        self.situation = history.situation(self.call, turn.state, "")
        self.instructed = history.situation(self.call, turn.state, turn.instruction) if turn.instruction else None
        self.views = library.rules.views_of.get(self.call.tool, []) if self.call.is_tool_call else []
        self.writes = library.rules.writes_of.get(self.call.tool, []) if self.call.is_tool_call else []
        self.found: dict[str, Candidate] = {}
        self.counts: Counter[str] = Counter()
        """By rule, how many logged episodes voted."""
        self.stale = False
        """Whether the episode has changed a row that the reply shows."""

    def find(self, key: int | None, count: int = VOTERS) -> list[LoggedTurn]:
        return [] if key is None else self.library.find(key, count, self.excluded)

    def alike(self, rule: str, count: int = VOTERS) -> list[LoggedTurn]:
        """Logged turns that are like this one in the way that a rule needs."""
        return self.find(self.situation.keys.get(rule), count)

    def add(self, rule: str, observation: str, support: float = 1.0, turns: Sequence[LoggedTurn] = ()) -> Candidate:
        candidate = self.found.setdefault(observation, Candidate(observation))
        candidate.support[rule] = max(support, candidate.support.get(rule, 0))
        candidate.turns += turns
        return candidate

    def vote(self, rule: str, turns: list[LoggedTurn], answer: Callable[[LoggedTurn], str] | None = None) -> None:
        """Add the commonest answers of some logged turns. Each episode has one vote for an answer."""
        groups: dict[str, dict[str, LoggedTurn]] = {}
        for turn in turns:
            groups.setdefault(answer(turn) if answer else turn.observation, {}).setdefault(turn.episode, turn)
        self.counts[rule] = total = sum(map(len, groups.values()))
        # A lone turn shows that an action gets an answer, but not that other actions get it too.
        doubt = 0 if rule in (*REPLAYS, "same_action", "same_screen", "logged_fault") else 1
        for observation, group in sorted(groups.items(), key=lambda item: -len(item[1]))[:_MOST_OF_A_VOTE]:
            self.add(rule, observation, len(group) / (total + doubt), list(group.values()))

    def adapted(self, turn: LoggedTurn, earlier: Sequence[tuple[int, int]] = ()) -> str:
        """A logged answer with our values in it. `earlier` pairs the numbers of its episode's turns with ours."""
        is_reshaped = turn.call.shape != self.call.shape and self.call.is_tool_call
        if is_reshaped and (echo := adapt_json(turn.observation, turn.call.arguments, self.call.arguments)):
            return echo
        first = turn.id - turn.number

        def sources() -> Iterator[tuple[Values, Values]]:
            yield turn.call.values, self.call.values
            if turn.rows:
                yield _texts(turn.rows), _texts(self.situation.rows)
            pairs = [(self.library.turn(first + theirs), self.history.turns[ours]) for theirs, ours in earlier]
            for theirs, ours in pairs:
                yield theirs.call.values, ours.call.values
            for theirs, ours in pairs:
                yield {(): theirs.observation}, {(): ours.observation}
            if self.history.initial_state:
                yield {(): self.library.turn(first).state}, {(): self.history.initial_state}

        diffs = {}
        if "@@ -" in turn.observation and turn.rows and self.situation.rows:
            edits = (
                self._edits(turn.rows[0], turn.call.arguments),
                self._edits(self.situation.rows[0], self.call.arguments),
            )
            diffs = diff_swaps(turn.observation, *edits)
        return adapt(turn.observation, sources(), diffs)

    def _edits(self, row: Row, arguments: dict[str, Any]) -> dict[str, tuple[str, str]]:
        """Each text of a row, before and after a call of this tool."""
        after = row
        for write in self.writes:
            for item in items_of(arguments, write.each):
                after = changed_row(after, write.changes, item)
        return {name: (text, str(after[name])) for name, text in row.items() if isinstance(text, str)}


def _texts(rows: list[Row]) -> Values:
    return {place: as_text(value) for place, value in leaves(rows)}
