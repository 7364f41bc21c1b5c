"""Logs that follow no pattern must still build, replay, and answer."""

import json
from random import Random

import pytest

from nextstate.data.actions import call_action
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.grounding.answers import Grounding
from nextstate.grounding.logs import Logs
from tests.grounding.desk import play

NAMES = ["id", "name", "items", "path", "total", "@id"]
VALUES = [0, 1, 2, 2.5, True, None, "", "a1", "b2", "/w/a1", "/w", "two words", "x\ny\n", "1 / 0", "@@ -1 +1 @@", "é"]


def value(shapes, random, depth=0):
    """`shapes` decides the form, which is mostly the same for one tool, and `random` the content."""
    form = (random if random.random() < 0.06 else shapes).random() + 0.25 * depth
    if form < 0.55:
        return {name: value(shapes, random, depth + 1) for name in shapes.sample(NAMES, shapes.randint(0, 4))}
    if form < 0.75:
        seed = shapes.random()
        return (
            [value(Random(seed), random, depth) for _ in range(random.randint(0, 2 if depth else 3))]
            if depth < 2 and shapes.random() < 0.8
            else []
        )
    return random.choice(shapes.sample(VALUES, 4))


def odd_episode(seed, number):
    random, turns = Random(f"{seed} {number}"), []
    for _ in range(8):
        tool = random.choice(["get", "put", "list", "delete_it"])
        shapes = Random(f"{seed} {tool}")
        arguments = {name: value(shapes, random, 2) for name in shapes.sample(NAMES, shapes.randint(0, 2))}
        reply = value(Random(f"{seed} {shapes.randrange(2)}"), random)
        if isinstance(reply, dict) and shapes.random() < 0.6:
            reply |= arguments
        turns.append(
            Turn(
                action=call_action(tool, arguments), observation=reply if isinstance(reply, str) else json.dumps(reply)
            )
        )
    return Trajectory(id=str(number), domain="mcp", initial_state=str(number), turns=turns)


@pytest.mark.parametrize("seed", range(12))
def test_random_logs(seed):
    logged = [odd_episode(seed, number) for number in range(4)]
    grounding = Grounding(Logs.build(logged))
    replayed = play(grounding, [turn.action for turn in logged[0].turns], initial_state="0")
    assert [answer.observation for answer in replayed] == [turn.observation for turn in logged[0].turns]
    fresh = odd_episode(seed, 9)
    answers = [*play(grounding, [turn.action for turn in fresh.turns]), *(grounding.answer(fresh, n) for n in range(8))]
    assert all(0 <= answer.confidence <= 1 for answer in answers)
