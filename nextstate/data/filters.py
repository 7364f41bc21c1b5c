"""Filters on a single trajectory: they drop uninformative turns, and reject unreliable trajectories.

A turn is dropped only if the remaining turns still follow from each other. A turn with an instruction, or tagged
`error` or `control`, failed on purpose and always stays.
"""

import re
from collections import Counter

from nextstate.data.actions import canonical, parse_json
from nextstate.data.loss_mask import ERROR
from nextstate.data.trajectory import Trajectory, Turn

TOO_SHORT = "under two turns"
UNDECLARED = "calls an undeclared tool"
BROKEN = "the environment failed"
EMPTY = "empty actions"
GARBAGE = "malformed or repeated actions that failed"
NO_CHANGE = "GUI actions that change nothing"

_GUI = ("web", "os", "android")
_TOOL_USE = ("mcp", "swe")
_MESSAGE = 500
"""The most characters in an error message. A longer observation is output that only mentions an error."""
_CRASH = re.compile(
    r"browser has (been closed|disconnected)|(page|target|tab) crashed|target closed|invalid session id"
    r"|net::ERR_(CONNECTION_(REFUSED|RESET)|INTERNET_DISCONNECTED)|device (offline|'[^']*' not found)"
    r"|no devices/emulators found|could not get idle state|null root node|(cannot|can't) (open|connect to) display"
    r"|failed to (get|capture) (the )?(screenshot|accessibility tree)",
    re.IGNORECASE,
)
_OPENS_AS_CALL = re.compile(r"\s*(\[\s*)?\{\s*[\"']")


def clean(trajectory: Trajectory, dropped: Counter[str], min_turns: int = 2) -> str | None:
    """Remove turns in place, counting them in `dropped`. Returns a reason to drop the whole trajectory, or None.

    The actions that stay are put in their canonical form.
    """
    for turn in (*trajectory.demonstrations, *trajectory.turns):
        if (action := canonical(turn.action)) != turn.action:
            turn.action = action
    gui = trajectory.domain in _GUI
    if gui and any(_crashed(turn) for turn in trajectory.turns):
        return BROKEN
    if trajectory.domain in _TOOL_USE and _calls_undeclared(trajectory):
        return UNDECLARED
    kept: list[Turn] = []
    screen = shown = trajectory.initial_state  # what the agent saw last, and what the kept turns have shown
    for turn in trajectory.turns:
        screen = turn.state or screen
        if reason := _useless(turn, kept[-1] if kept else None, screen if gui else None, trajectory.domain):
            dropped[reason] += 1
            if gui and reason == EMPTY:  # a page may finish loading meanwhile
                screen = turn.observation
            continue
        if screen != shown:
            turn.state = screen
        kept.append(turn)
        screen = shown = turn.observation
    trajectory.turns = kept
    return TOO_SHORT if len(kept) < min_turns else None


def _deliberate(turn: Turn) -> bool:
    return bool(turn.instruction) or "error" in turn.tags or "control" in turn.tags


def _useless(turn: Turn, previous: Turn | None, screen: str | None, domain: str) -> str | None:
    # In a terminal, white space is a key press, and a wait is a list that holds empty keystrokes.
    if (turn.action if domain == "terminal" else turn.action.strip()) in ("", "[]", "{}"):
        return None if _deliberate(turn) else EMPTY
    # A one-line reply such as `OK` is no screen, and says nothing about change.
    if turn.observation == screen and "\n" in screen:
        return None if _deliberate(turn) else NO_CHANGE
    if len(turn.observation) > _MESSAGE or _deliberate(turn) or not ERROR.search(turn.observation.lower()):
        return None
    repeats = previous is not None and (turn.action, turn.observation) == (previous.action, previous.observation)
    return GARBAGE if repeats or _malformed(turn.action) else None


def _malformed(action: str) -> bool:
    """A call that no environment could have run. Importers keep arguments that are not JSON as text."""
    if not _OPENS_AS_CALL.match(action):
        return False
    call = parse_json(action)
    arguments = call.get("arguments") if isinstance(call, dict) else None
    return call is None or (isinstance(arguments, str) and arguments.lstrip().startswith("{"))


def _calls_undeclared(trajectory: Trajectory) -> bool:
    """Whether a turn calls a tool that is not declared. A log that declares no tools is not checked."""
    declared = [tool.get("name") for tool in trajectory.tools]
    calls = (parse_json(turn.action) for turn in trajectory.turns if declared and not _deliberate(turn))
    return any(isinstance(call, dict) and "name" in call and call["name"] not in declared for call in calls)


def _crashed(turn: Turn) -> bool:
    """Whether the observation is blank or opens with a crash message. Further down, such text belongs to the page."""
    opening = turn.observation.lstrip()[:_MESSAGE].split("\n", 2)[:2]
    if _deliberate(turn) or opening[0].startswith("RootWebArea"):
        return False
    return not opening[0] or any(map(_CRASH.search, opening))
