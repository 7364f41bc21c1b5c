"""Seeded damage to logs of every format ends in a clear error or in right pairs, and nothing else."""

import copy
import json
import random
import re

import pytest

from nextstate.errors import UserError
from tests.data.importers import logs

ROUNDS = 100
JUNK = [None, 0, -1, 1.5, True, "", "x", "{", "\ud83d", [], {}, [None], [[]], [{}], {"a": {}}, 10**30]


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def damage_structure(records, rng):
    """Remove, repeat or replace one value, anywhere."""
    records = copy.deepcopy(records)
    parent, key = rng.choice(list(slots(records)))
    how = rng.choice(["remove", "repeat", "replace", "replace"])
    if how == "remove":
        del parent[key]
    elif how == "repeat" and isinstance(parent, list):
        parent.insert(key, parent[key])
    else:
        parent[key] = rng.choice(JUNK)
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def damage_bytes(records, rng):
    data = (json.dumps(records, indent=1) if rng.random() < 0.3 else logs.lines(records)).encode()
    at = rng.randrange(len(data))
    noise = bytes([rng.choice(b'\x00\xff\n"\\{}[],:<>')])
    return rng.choice(
        [data[:at], data[:at] + noise + data[at:], data[:at] + noise + data[at + 1 :], data[:at] + data[at + 9 :]]
    )


def outcome(load, data, skip_bad):
    try:
        found = load(data, skip_bad=skip_bad)
    except UserError as error:
        assert not skip_bad
        assert re.match(r".*log\.jsonl(:\d+: \S|: it holds no records)", str(error))
        return None
    assert all(trajectory.to_line() for trajectory in found)
    return [turn for trajectory in found for turn in trajectory.turns]


@pytest.mark.parametrize("damage", [damage_structure, damage_bytes])
@pytest.mark.parametrize("writer", logs.WRITERS, ids=lambda writer: writer.__name__)
def test_damage_never_crashes_or_mispairs(load, writer, damage):
    errors = checked = 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        marks = [f"{rng.getrandbits(48):012x}" for _ in range(5)]
        turns = outcome(load, damage(writer([(f"do{mark}", f"got{mark}") for mark in marks]), rng), seed % 3 == 0)
        errors += turns is None or bool(load.tally.dropped)
        for turn in turns or []:
            asked = {mark for mark in marks if f"do{mark}" in turn.action}
            answered = {mark for mark in marks if f"got{mark}" in turn.observation}
            if asked and answered:
                # A cast that has lost a key or an output event is still a valid cast, with two turns run together.
                assert asked & answered if writer is logs.asciinema else asked == answered, f"seed {seed}"
                checked += 1
    assert errors and checked


def test_damage_to_real_logs_never_crashes(load, shared_data):
    for path in sorted((shared_data / "samples").glob("*/*.*")):
        text = path.read_text()
        records = (
            [json.loads(line) for line in text.split("\n") if line]
            if path.suffix in (".jsonl", ".cast")
            else json.loads(text)
        )
        for seed in range(10):
            outcome(
                load, damage_structure(records if isinstance(records, list) else [records], random.Random(seed)), False
            )
