"""The rules that suggest answers for the ranker to choose from, and what no answer may do."""

from nextstate.grounding.adapting import adapt
from nextstate.grounding.calls import ParsedCall
from nextstate.grounding.candidates import Candidate, Question
from nextstate.grounding.history import failed, words
from nextstate.grounding.index import LoggedTurn
from nextstate.grounding.library import nearness, overlap
from nextstate.grounding.settling import settle
from nextstate.grounding.state.views import render

_ANALOGIES = 4
_SEARCHED, _NEIGHBOURS = 16, 8
_RECENT = 40
"""How many of the episode's latest turns are searched."""


def gather(question: Question) -> list[Candidate]:
    """At least one candidate."""
    if settle(question):
        return list(question.found.values())
    _state(question)
    _same_action(question)
    if not _is_recorded(question):
        _analogies(question)
        _neighbours(question)
        _episode_neighbours(question)
        _screens(question)
    allowed = [candidate for candidate in question.found.values() if _is_allowed(question, candidate)]
    fitting = [candidate for candidate in allowed if not _has_foreign_value(question, candidate)]
    return fitting or allowed or [Candidate("", {"placeholder": 1.0})]


def _state(question: Question) -> None:
    if not question.views:
        return
    store, call = question.history.store, question.call
    observation, shown = store.reply(call.tool, call.arguments)
    named, tables = any(view.named_by for view in question.views), {view.table for view in question.views}
    question.stale = any(row in store.changed for row in shown) if named else any(t in tables for t, _ in store.changed)
    if observation is not None:
        seen = [each for row in shown[:3] for each in question.library.sightings(*row, question.excluded)[:1]]
        # A row that the logs show only after a write may have started otherwise.
        is_guess = named and any(each.written for each in seen) and shown[0] not in store.created | store.observed
        turns = [question.library.turn(each.turn) for each in seen]
        candidate = question.add("state", observation, 0.3 if is_guess else 1.0, turns)
        candidate.settled = question.stale and named and not question.writes
    elif all(view.form == "object" for view in question.views):
        question.add("placeholder", _placeholder(question))
    if not named:
        alone = store.copy()
        alone.start = None
        if (observation := alone.reply(call.tool, call.arguments)[0]) is not None:
            question.add("episode_state", observation)


def _placeholder(question: Question) -> str:
    """A record of the usual shape. Fields that this episode's calls have named get those values."""
    store, call, parts = question.history.store.copy(), question.call, []
    calls = [past.call for past in question.history.turns[-_RECENT:] if not past.failed]
    known = {name: value for each in calls for name, value in each.arguments.items() if isinstance(value, str)}
    for view in question.views:
        table = store.rules.tables[view.table]
        row = {name: known.get(name, value) for name, value in table.placeholder.items()}
        row[table.key[0]] = call.arguments.get(view.named_by or "", row.get(table.key[0]))
        store.rows[view.table].setdefault(table.key_of(row), row)
        parts.append((view, table, [row]))
    written = store.reply(call.tool, call.arguments)[0]
    return written or render(parts, store.rules.layouts[call.tool], call.arguments) or ""


def _same_action(question: Question) -> None:
    """Earlier answers to a call that only reads do not count once the episode has changed what it reads."""
    if question.stale and not question.writes and any("state" in each.support for each in question.found.values()):
        return
    store, values = question.history.store, question.call.values
    named = [view for view in question.views if view.named_by and view.form == "object"]
    ours = [row for view in named if (row := store.row(view.table, (values.get((view.named_by or "",), ""),)))]
    for rule in ("same_screen", "same_action"):
        # Nor does the reply of a logged episode in which the row had become something else.
        turns = [t for t in question.alike(rule) if t.failed or not (ours and t.rows) or ours[0] in t.rows]
        question.vote(rule, turns)
    if earlier := question.history.by_action.get(question.call.key):
        question.add("repeat", question.history.turns[earlier[-1]].observation).earlier = earlier[-1]


def _is_recorded(question: Question) -> bool:
    """Whether the logs answer this very tool call in one way, and the episode has not touched what it names."""
    same = [candidate for candidate in question.found.values() if "same_action" in candidate.support]
    untouched = not question.situation.related and not question.stale
    return question.call.is_tool_call and untouched and len(same) == 1 and _is_allowed(question, same[0])


def _analogies(question: Question) -> None:
    """Logged calls of the same kind in the same situation. What led up to them is matched with our history."""

    def retold(turn: LoggedTurn) -> str:
        return question.adapted(turn, list(zip(turn.related, question.situation.related, strict=False)))

    def led_up_to(turn: LoggedTurn) -> str:
        return question.adapted(turn, list(zip(reversed(range(turn.number)), question.history.latest(), strict=False)))

    question.vote("same_rows", question.alike("same_rows", _ANALOGIES), question.adapted)
    question.vote("same_story", question.alike("same_story", _ANALOGIES), retold)
    question.vote("same_lead_up", question.alike("same_lead_up", _ANALOGIES), led_up_to)
    question.vote("same_shape", question.alike("same_shape", 2 * _ANALOGIES), question.adapted)
    question.vote("same_ending", question.alike("same_ending", 2 * _ANALOGIES))
    question.vote("same_tool", question.alike("same_tool"))


def _is_comparable(ours: ParsedCall, theirs: ParsedCall) -> bool:
    """Commands may stand in for each other, but tools may not."""
    return theirs.tool == ours.tool or not ours.is_tool_call


def _neighbours(question: Question) -> None:
    call, library = question.call, question.library
    near = {turn: nearness(call, turn.call) for turn in library.search(call, _SEARCHED, question.excluded)}
    others = [turn for turn in near if near[turn] < 1 and _is_comparable(call, turn.call)]
    for turn in sorted(others, key=lambda turn: -near[turn])[:_NEIGHBOURS]:
        question.add("neighbour", turn.observation, near[turn], [turn])
        question.add("adapted", question.adapted(turn), near[turn], [turn])
    for rank, turn in enumerate(library.search(call, _ANALOGIES, question.excluded, "answer")):
        if _is_comparable(call, turn.call):
            question.add("on_topic", question.adapted(turn), 1 / (1 + rank), [turn])


def _episode_neighbours(question: Question) -> None:
    call, turns = question.call, question.history.turns
    numbers = {*range(len(turns))[-_RECENT:], *question.situation.related}
    near = {
        number: nearness(call, turns[number].call) for number in numbers if _is_comparable(call, turns[number].call)
    }
    for number in sorted(near, key=lambda number: (-near[number], -number))[:3]:
        past = turns[number]
        for observation in (past.observation, adapt(past.observation, [(past.call.values, call.values)])):
            candidate = question.add("episode_neighbour", observation, near[number])
            candidate.earlier = max(number, candidate.earlier or 0)


def _screens(question: Question) -> None:
    """The screen may stay as it is, or go back: by a turn or two, or to the one that first led to it."""
    turns, here = question.history.turns, words(question.screen)
    screens = [(len(turns) - 1, question.screen)]
    if not question.call.is_tool_call:
        recent = range(len(turns))[-_RECENT:]
        arrival = [number for number in recent if overlap(words(turns[number].observation), here) > 0.8][:1]
        screens += [(number - 1, turns[number].screen) for number in (*reversed(recent[-2:]), *arrival)]
    elif not turns or turns[-1].call.tool != question.call.tool:
        return
    for steps, (number, screen) in enumerate(screens):
        candidate = question.add("screen", screen, 1 / (1 + steps))
        if number >= 0:
            candidate.earlier = max(number, candidate.earlier or 0)


def _is_allowed(question: Question, candidate: Candidate) -> bool:
    """A row that exists is never reported missing, and a look-up never gets another row or an outdated one."""
    rules = candidate.support.keys()
    if candidate.turns and all(map(question.library.failed_for_missing_row, candidate.turns)):
        return question.history.missing_row(question.call) is not None
    if not any(view.named_by for view in question.views) or rules & {"state", "placeholder"}:
        return True
    if failed(candidate.observation) or any(turn.failed for turn in candidate.turns):
        return True
    if rules & {"same_action", "repeat"}:
        return not question.stale
    # Text that the episode wrote, by a call whose effect is not known, may still be guessed.
    is_text = all(view.form == "text" for view in question.views)
    return is_text and words(candidate.observation) <= question.history.vocabulary | words(question.call.text)


def _has_foreign_value(question: Question, candidate: Candidate) -> bool:
    """Whether an answer still repeats an argument of the calls that it was taken from, where ours differs."""
    if not question.call.is_tool_call or candidate.support.keys() & {"state", "repeat", "same_action"}:
        return False
    ours, calls = question.call.values, [turn.call for turn in candidate.turns[:3]]
    if not calls and candidate.earlier is not None:
        calls = [question.history.turns[candidate.earlier].call]

    def repeats(theirs: ParsedCall) -> bool:
        foreign = (value for place, value in theirs.values.items() if place in ours and value not in question.call.text)
        return any(len(value) > 3 and value in candidate.observation for value in foreign)

    return bool(calls) and all(map(repeats, calls))
