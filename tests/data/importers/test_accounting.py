"""In every format, each record and part is used or counted, and one of an unknown kind rejects nothing."""

import copy

import pytest

from nextstate.errors import UserError
from tests.data.importers import logs

TURNS = [(f"act{n}", f"seen{n}") for n in range(4)]
LISTS_OF_PARTS = (
    *("messages", "conversations", "input", "contents", "content", "parts", "steps", "trajectory", "events"),
    *("spans", "samples", "observations"),
)
LISTS_OF_CALLS = ("tool_calls", "toolCalls", "results", "result", "history")
UNKNOWN = {"type": "hologram", "class_": "hologram", "source": "hologram", "colour": "red"}
WRITERS = [writer for writer in logs.WRITERS if writer is not logs.native]  # which has a strict schema


def paths_of_lists(value, keys, path=()):
    """The file's own list of records, and every list under one of `keys`. A result's content is the tool's own."""
    if isinstance(value, list) and (not path or path[-1] in keys or path[-2:-1] == ("train_messages",)):
        yield path
    if isinstance(value, list | dict) and not (isinstance(value, dict) and {"tool_use_id", "toolUseId"} & {*value}):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths_of_lists(value[key], keys, (*path, key))


def at(value, path):
    for key in path:
        value = value[key]
    return value


def outcome(load, records):
    return (
        [(item.task, item.initial_state, logs.pairs(item)) for item in load(records)],
        load.tally.dropped,
        load.tally.ignored,
    )


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
def test_removing_any_record_or_part_changes_the_turns_or_the_tally(load, writer):
    records = writer(TURNS)
    whole, ids = outcome(load, records), [item.id for item in load(records)]
    for path in paths_of_lists(records, LISTS_OF_PARTS + LISTS_OF_CALLS):
        for index in range(len(at(records, path))):
            fewer = copy.deepcopy(records)
            removed = at(fewer, path).pop(index)
            try:
                assert outcome(load, fewer) != whole or [item.id for item in load(fewer)] != ids, (path, removed)
            except UserError:
                continue


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
def test_an_unknown_record_or_part_is_counted_and_loses_no_turn_silently(load, writer):
    records = writer(TURNS)
    [(_, _, turns)], dropped, ignored = outcome(load, records)
    for path in paths_of_lists(records, LISTS_OF_PARTS):
        for index in range(len(at(records, path)) + 1):
            more = copy.deepcopy(records)
            at(more, path).insert(index, UNKNOWN)
            [(_, _, kept)], now_dropped, now_ignored = outcome(load, more)
            assert (now_dropped + now_ignored).total() > (dropped + ignored).total(), (path, index)
            assert set(kept) <= set(turns), (path, index)
            lost = sum(count for reason, count in (now_dropped - dropped).items() if reason.startswith("actions"))
            assert len(kept) + lost == len(turns), (path, index)


def test_kinds_from_a_log_cannot_flood_the_tally_or_reach_the_terminal(load, capsys):
    load(logs.claude_code(TURNS) + [{"type": f"\x1b[2J{n}"} for n in range(1000)], domain="\x1b]0;title\x07")
    assert len(load.tally.ignored) < 210 and load.tally.ignored["other records"] > 700
    load.tally.inferred["\x1b[31m"] = 1
    load.tally.show()
    assert "\x1b" not in capsys.readouterr().err
