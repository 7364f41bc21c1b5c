"""Answer an action from the logs alone: the likeliest candidate, where it comes from, and how sure it is."""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from nextstate.data.messages import Evidence
from nextstate.data.trajectory import Trajectory
from nextstate.grounding.building import task_key
from nextstate.grounding.calls import read_call
from nextstate.grounding.candidates import REPLAYS, Candidate, Question
from nextstate.grounding.failures import Fault, check_errors
from nextstate.grounding.handlers import Handler, check_handlers, run_handler
from nextstate.grounding.history import EpisodeState, failed, tool_key
from nextstate.grounding.library import LoggedRows
from nextstate.grounding.logs import Logs
from nextstate.grounding.ranking import features
from nextstate.grounding.settling import fail
from nextstate.grounding.suggesting import gather
from nextstate.inference.world_model import Source

_KEPT_HISTORIES = 1024
_MOST_EVIDENCE = 5


@dataclass(frozen=True)
class Grounded:
    observation: str
    source: Source
    confidence: float
    """The probability that the real environment would have said this."""
    evidence: tuple[Evidence, ...] = ()
    rule: str = "handler"
    """A key of `candidates.RULES`, or `handler`."""
    closeness: float = 1.0
    """The expected overlap with the real answer, from 0 to 1."""
    settled: bool = True
    """A handler, a replay, a schema or the episode's own writes decide it, so no model need be asked."""


class Grounding:
    def __init__(
        self, logs: Logs, handlers: Mapping[str, Handler] | None = None, errors: Mapping[str, str] | None = None
    ) -> None:
        """`errors` has texts by KIND or TOOL.KIND, for the kinds in `failures.DEFAULT_ERRORS`."""
        self.logs, self.handlers, self.errors = logs, dict(handlers or {}), dict(errors or {})
        check_handlers(self.handlers)
        check_errors(self.errors)
        self._histories: OrderedDict[int, EpisodeState] = OrderedDict()
        self._lock = threading.Lock()

    def answer(self, trajectory: Trajectory, turn: int, exclude_task: int | None = None) -> Grounded:
        """The observation of `turn`, from the turns before it. `exclude_task` is a `task_hash` to leave out."""
        return self.candidates(trajectory, turn, exclude_task)[0]

    def candidates(self, trajectory: Trajectory, turn: int, exclude_task: int | None = None) -> list[Grounded]:
        """At least one, and the best first."""
        now = trajectory.turns[turn]
        call, handled = read_call(now.action), None
        if handler := self.handlers.get(call.tool):
            handled = run_handler(handler, call, now.action, trajectory.turns[:turn])
            if isinstance(handled, str):
                return [Grounded(handled, "handler", 1.0)]
        excluded = None if exclude_task is None else task_key(exclude_task)
        tools = self.logs.toolbox.to_check(trajectory)
        with self._lock:
            history = self._history(trajectory, turn, excluded)
            question = Question(self.logs.library, history, now, tools, self.errors, excluded)
            if isinstance(handled, Fault):
                fail(question, handled)
            candidates = list(question.found.values()) or gather(question)
            rates = self.logs.manifest.ranker.rate(features(question, candidates), [each.rule for each in candidates])
            answers = [_grounded(question, each, *rate) for each, rate in zip(candidates, rates, strict=True)]
        has_state = any("state" in candidate.support for candidate in candidates)

        def order(answer: Grounded) -> tuple[bool, bool, float]:
            """A call that the rules of state can carry out does not get an error that is probably wrong."""
            is_guess = answer.confidence < 0.5 and answer.source == "derived"
            return not answer.settled, has_state and is_guess and failed(answer.observation), -answer.closeness

        return sorted(answers, key=order)

    def _history(self, trajectory: Trajectory, turn: int, excluded: int | None) -> EpisodeState:
        """Go on from the longest beginning of this episode that was answered before. After a rewind, start anew."""
        marks = [hash((trajectory.initial_state, excluded, self.logs.fingerprint))]
        for past in trajectory.turns[:turn]:
            marks.append(hash((marks[-1], past.action, past.observation, past.state, "error" in past.tags)))
        known = next((mark for mark in reversed(marks) if mark in self._histories), None)
        if known is None:
            library = self.logs.library
            history = EpisodeState(library.rules, trajectory.initial_state, LoggedRows(library, excluded))
        else:
            history = self._histories.pop(known)
        for past in trajectory.turns[len(history.turns) : turn]:
            history.add(past)
        self._histories[marks[-1]] = history
        if len(self._histories) > _KEPT_HISTORIES:
            self._histories.popitem(last=False)
        return history


def _grounded(question: Question, candidate: Candidate, closeness: float, confidence: float) -> Grounded:
    text = candidate.observation
    same = [turn for turn in candidate.turns if turn.call.key == question.call.key and turn.observation == text]
    evidence = tuple(
        dict.fromkeys(
            Evidence(turn.episode, turn.number, turn.action, turn.observation) for turn in same or candidate.turns
        )
    )
    source: Source = "recorded" if same and not question.stale else "derived"
    confidence = min(confidence, _most_confidence(question, candidate))
    return Grounded(text, source, confidence, evidence[:_MOST_EVIDENCE], candidate.rule, closeness, candidate.settled)


def _most_confidence(question: Question, candidate: Candidate) -> float:
    """The logs cannot vouch for what they never show: a call with other arguments, or the effect of another tool."""
    if not question.call.is_tool_call or candidate.rule in (*REPLAYS, "logged_fault", "given_error", "instruction"):
        return 1.0
    if question.instructed or not question.alike("same_arguments", 1):
        return 0.5
    if question.views:
        used = {past.call.tool for past in question.history.turns if past.call.is_tool_call and not past.failed}
        if not all(question.find(tool_key(tool), 1) for tool in used):
            return 0.7
    return 1.0
