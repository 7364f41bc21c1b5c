import numpy as np
import pytest

from nextstate.data.actions import command_action, keys_action, kind_of
from nextstate.data.prepared import find_prepared
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.evaluation import baselines
from nextstate.evaluation.baselines import NearestTurn, RepeatLast
from nextstate.evaluation.examples import mark
from nextstate.inference.world_model import Query
from nextstate.scoring.intervals import estimate, over_seeds


def test_intervals_agree_with_the_normal_approximation():
    values = np.random.default_rng(1).normal(size=(400, 1))
    ((mean, interval),) = estimate(values, range(400))
    assert interval == pytest.approx([mean - 1.96 * values.std() / 20, mean + 1.96 * values.std() / 20], abs=0.015)


def test_copies_of_a_turn_within_a_trajectory_do_not_narrow_the_interval():
    values = np.random.default_rng(1).normal(size=(30, 1))
    ((_, once),) = estimate(values, range(30))
    ((_, repeated),) = estimate(values.repeat(20, axis=0), np.arange(30).repeat(20))
    assert repeated == pytest.approx(once)


def test_domains_weigh_the_same_and_one_trajectory_gives_no_interval():
    assert estimate([[0], [1], [1], [1]], "abcd", ["x", "y", "y", "y"]) == [(0.5, [0.5, 0.5])]
    assert estimate([[0], [1]], "aa") == [(0.5, None)]


def episode(*pairs, domain="terminal"):
    return Trajectory(id="t", domain=domain, turns=[Turn(action=action, observation=seen) for action, seen in pairs])


def typed(command, output=""):
    return command_action(command), f"{command}\n{output}~$"


def nearest(trained, trajectory):
    training = baselines.TrainingTurns()
    for known in trained:
        training.add(known)
    ((_, answer),) = NearestTurn(training).predict([Query(trajectory, len(trajectory.turns) - 1)])
    return answer.observation


def test_the_nearest_turn_is_adapted_to_the_action():
    trained = [episode(typed("rm a.txt", "rm: no a.txt\n"), typed("cat b.md", "hello\n"), typed("echo x y", "x y\n"))]
    for turn in (typed("rm b.md", "rm: no b.md\n"), typed("echo up down", "up down\n")):
        assert nearest(trained, episode(turn)) == turn[1]
    assert nearest(trained, episode(typed("cat c.py", "the truth\n"))) == "cat c.py\nhello\n~$"


def test_the_nearest_turn_minds_the_screen_and_the_domain():
    trained = [episode(("open", page), ("back", f"before {page}"), domain="web") for page in ("mail", "news", "shop")]
    trained += [episode(("open", "news"), ("back", "another domain"))] * 3
    assert nearest(trained, episode(("open", "news"), ("back", "?"), domain="web")) == "before news"


def test_repeating_the_last_observation():
    trajectory = episode(("a", "one"), ("b", "two"))
    answers = RepeatLast().predict([Query(trajectory, 0), Query(trajectory, 1)])
    assert [answer.observation for _, answer in answers] == ["", "one"]


def test_the_index_takes_every_training_pool_up_to_its_bound(prepared_data, monkeypatch):
    prepared = find_prepared(prepared_data.parent / "sft" / "model")
    whole = baselines.read_training_turns(prepared)
    assert whole.complete
    assert all(trajectory in whole for name in ("cpt", "sft", "rl") for trajectory in prepared.pool(name))
    assert not any(trajectory in whole for trajectory in prepared.pool("test"))
    monkeypatch.setattr(baselines, "MAX_TURNS", 300)
    bounded = baselines.read_training_turns(prepared)
    assert not bounded.complete
    assert 300 <= len(bounded.turns) < 330


def test_a_trajectory_counts_as_trained_on_after_a_filter_dropped_a_turn():
    whole = episode(typed("ls", "a\n"), typed("oops"), typed("cat a", "some text\n"))
    training = baselines.collect_turns([whole.model_copy(update={"turns": whole.turns[::2]})], "")
    assert whole in training
    assert whole.model_copy(update={"id": "renamed"}) in training
    assert whole.model_copy(update={"id": "other", "task": "another task"}) not in training
    redacted = episode(typed("ls", "a\n"), typed("cat a", "other text\n"))
    assert redacted in training
    assert redacted.model_copy(update={"id": "other"}) not in training


@pytest.mark.parametrize(
    ("action", "kind"),
    [
        (command_action("grep -r x ."), "grep"),
        (keys_action("", duration=1), "(wait)"),
        ('{"name": "read_file", "arguments": {}}', "read_file"),
        ("click('12')", "click"),
        ("import pyautogui\npyautogui.press('a')", "pyautogui.press"),
    ],
)
def test_kinds_of_action(action, kind):
    assert kind_of(action) == kind


def test_differences_are_marked_even_deep_in_a_page():
    assert mark("a red fox", "a big fox") == (
        [("a ", False), ("red", True), (" fox", False)],
        [("a ", False), ("big", True), (" fox", False)],
    )
    page = "".join(f"line {number}\n" for number in range(10_000))
    real, guess = mark(page, page.replace("line 9000", "line nine"))
    assert "9000" in next(piece for piece, differs in real if differs)
    assert sum(len(piece) for piece, _ in guess) < 3000


def test_an_interval_over_seeds_covers_the_truth_as_often_as_it_says():
    random, covered = np.random.default_rng(0), 0
    for _ in range(100):
        values = random.normal(0, 0.3, (3, 1)) + random.normal(0, 1, (1, 20)) + random.normal(0, 1, (3, 20))
        _, (low, high) = over_seeds(values, range(20))
        covered += low < 0 < high
    assert covered >= 92
    assert over_seeds([[1, 1], [3, 3]], range(2))[1] == pytest.approx([2 - 12.706, 2 + 12.706], rel=0.02)
