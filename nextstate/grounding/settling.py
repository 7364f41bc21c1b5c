"""The rules that settle a question, so that nothing else is weighed: a replay, and calls that must fail."""

from nextstate.grounding.adapting import adapt
from nextstate.grounding.candidates import Question
from nextstate.grounding.failures import DEFAULT_ERRORS, Fault, error_text, schema_fault
from nextstate.grounding.history import EpisodeState, words
from nextstate.grounding.index import LoggedTurn
from nextstate.grounding.library import fault_keys, not_found


def settle(question: Question) -> bool:
    """Add the candidates of the first rule that applies, and say whether one did."""
    for rule in (_replay, _instruction, _broken_schema, _missing_row):
        is_certain = rule(question)
        if question.found:
            for candidate in question.found.values():
                candidate.settled = is_certain
            return True
    return False


def _replay(question: Question) -> bool:
    turns = question.find((question.instructed or question.situation).keys["replay"])
    if added := [turn for turn in turns if question.library.is_added(turn.id)]:
        question.vote("added", added)
    else:
        question.vote("replay" if question.history.turns else "opening", turns)
    return True


def _instruction(question: Question) -> bool:
    if question.instructed:
        question.vote("instruction", question.find(question.instructed.keys["instruction"], 4), question.adapted)
    return False


def _broken_schema(question: Question) -> bool:
    """A tool that the logs show to accept such a call is taken to accept it again."""
    call = question.call
    absent = [view.named_by for view in question.views if view.named_by and view.named_by not in call.arguments]
    if fault := schema_fault(call, question.tools):
        if all(turn.failed for turn in question.find(fault_keys(fault)[0])):
            fail(question, fault)
    elif absent and not question.alike("same_action", 1):
        fail(question, Fault("invalid_arguments", call.tool, absent[0], problem=f"{absent[0]!r} is missing"))
    # Where no tool is declared, one that the logs never call may yet exist.
    return any(question.tools.values())


def _missing_row(question: Question) -> bool:
    """A row is missing if the episode deleted it, or if neither the logs nor the episode know of it."""
    call, missing = question.call, question.history.missing_row(question.call)
    if not missing:
        return False
    if not missing.deleted:
        # A logged episode that made this call without having met the row started as ours did.
        same = [turn for turn in question.alike("same_action") if not turn.rows]
        if _is_mentioned(question.history, missing.value) or not all(
            map(question.library.failed_for_missing_row, same)
        ):
            return False
    fault = not_found(call.tool, missing)
    # A tool that returns no row may pass over a missing one, so it fails only if it is known to.
    is_known_to_fail = f"{call.tool}.not_found" in question.errors or _same_fault(question, fault, fault_keys(fault)[0])
    if is_known_to_fail or any(view.named_by for view in question.views):
        fail(question, fault)
    return missing.deleted or all(candidate.rule != "default_error" for candidate in question.found.values())


def _is_mentioned(history: EpisodeState, value: str) -> bool:
    if not words(value) <= history.vocabulary:
        return False
    said = (past for past in history.turns if not past.failed)
    return value in history.initial_state or any(value in past.observation or value in past.call.names for past in said)


def fail(question: Question, fault: Fault) -> None:
    """Add the user's text for a fault, or else that of logged calls with the same fault, or else our own."""
    if (given := error_text(fault, question.call, question.errors)) is not None:
        question.add("given_error", given)
        return

    def reworded(turn: LoggedTurn) -> str:
        swaps = {turn.call.tool: fault.tool}
        if turn.missing:
            swaps[turn.missing.value] = fault.value
        elif theirs := schema_fault(turn.call, question.tools):
            swaps |= {theirs.name: fault.name, theirs.value: fault.value}
        swaps.pop("", None)
        return adapt(turn.observation, [(turn.call.values, question.call.values)], swaps)

    for key in fault_keys(fault):
        question.vote("logged_fault", _same_fault(question, fault, key), reworded)
        if question.found:
            return
    question.add("default_error", error_text(fault, question.call, DEFAULT_ERRORS) or "")


def _same_fault(question: Question, fault: Fault, key: int) -> list[LoggedTurn]:
    turns = [turn for turn in question.find(key) if turn.failed]
    return [turn for turn in turns if fault.kind != "not_found" or question.library.failed_for_missing_row(turn)]
