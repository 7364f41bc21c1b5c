import json
import math
import runpy
from pathlib import Path

import numpy as np
import pytest

from nextstate.data.trajectory import Trajectory, Turn, read_trajectories, write_trajectories
from nextstate.envs.real import SimulationFailed
from nextstate.envs.registry import make_environment
from nextstate.errors import UserError
from nextstate.simulator.critic import ActionRefused, Critic, Review
from nextstate.simulator.simulator import Simulator
from tests.chat_server import ChatServer, Raw, tagged
from tests.command_line import run
from tests.scripted import Scripted
from tests.simulator.commands import little_shell


@pytest.fixture
def terminal(need_program):
    need_program("bwrap", "tmux")
    return make_environment("terminal")


def test_lockstep_flags_what_the_model_missed_and_equals_the_log(terminal):
    model = Scripted(little_shell)
    critic = Critic(Simulator(model))
    with critic.watch(terminal) as both:
        both.reset()
        for command in ["echo red > a", "cat a", "sed -i s/red/blue/ a", "cat a", "cat b"]:
            both.step(command)
    assert [review.flagged for review in both.reviews] == [False, False, False, True, False]
    assert (both.reviews[3].observation, both.reviews[3].predicted) == ("cat a\nblue\n~$", "cat a\nred\n~$")
    assert model.questions[-1].trajectory.turns[3].observation == "cat a\nblue\n~$"

    turns = [Turn(action=each.action, observation=each.observation, instruction="a hint") for each in both.reviews]
    log = Trajectory(id="log", domain="terminal", turns=turns)
    assert critic.review(log) == both.reviews
    assert critic.review(log, 3) == both.reviews[3:]
    assert not any(turn.instruction for question in model.questions for turn in question.trajectory.turns)


def test_nothing_runs_without_the_guards_leave(terminal):
    model = Scripted(lambda each: None if "touch" in each.turns[-1].action else little_shell(each))
    with Critic(Simulator(model)).watch(terminal, lambda turn: not turn.observation.startswith("rm")) as both:
        both.reset()
        both.step("echo red > a")
        with pytest.raises(ActionRefused) as refusal:
            both.step("rm a")
        with pytest.raises(SimulationFailed):
            both.step("touch b")
        assert refusal.value.predicted == both.predict("rm a")
        assert both.step("ls") == "ls\na\n~$"
    assert len(both.reviews) == len(model.questions[-1].trajectory.turns) == 2


def test_surprise_is_the_real_observations_negative_logprob(base_run, corpus):
    real = next(read_trajectories(corpus))
    real.turns = real.turns[:2]
    odd = real.model_copy(deep=True)
    odd.turns[1].observation += " Segmentation fault (core dumped)"
    with Simulator(base_run, max_new_tokens=64, retries=20) as simulator:
        critic, episode, predictor = Critic(simulator), simulator.episode_like(real), simulator.predictor.generator
        (usual,), (unusual,) = critic.review(real, 1), critic.review(odd, 1)
        episode.observe(real.turns[0].action, real.turns[0].observation)
        reasoning = episode.predict(real.turns[1].action).reasoning
    renderer = predictor.renderer
    prompt = renderer.prompt(renderer.history(real), 1, True)
    tokens = prompt + renderer.completion(real.turns[1].observation, reasoning)
    opened = len(tokens) - tokens[::-1].index(renderer.encode("<predicted_observation>")[0])
    assert usual.surprise == pytest.approx(-predictor.model.logprobs([tokens])[0][opened - 1 :].sum().item(), abs=1e-2)
    assert unusual.flagged and unusual.surprise > usual.surprise + 10


def test_calibration_gives_the_asked_share_of_false_alarms():
    def reviews(scores):
        return [Review(0, "", "", "", 0, score, False) for score in scores]

    critic = Critic(None)
    assert critic.calibrate(reviews(range(99, 0, -1)), 0.05) == critic.threshold == 95
    assert critic.calibrate(reviews(range(49))) == 48
    with pytest.raises(UserError, match="at least 49"):
        critic.calibrate(reviews(range(48)))
    with pytest.raises(UserError, match="between 0 and 1"):
        critic.calibrate(reviews(range(48)), math.nan)


def test_a_server_reviews_a_log_by_divergence_and_its_failures_are_counted(tmp_path):
    def answer(request):
        action = request["messages"][-1]["content"]
        return "no tags" if action == "mute" else tagged(action.upper())

    turns = [Turn(action=action, observation=seen) for action, seen in [("a", "A"), ("b", "\x1b[2J"), ("mute", "")]]
    write_trajectories(tmp_path / "log.jsonl", [Trajectory(id="e", domain="shout", turns=turns)])
    with ChatServer(answer) as server:
        line = ["critic", server.url, tmp_path / "log.jsonl", "--model-name", "m", "--out", tmp_path / "out"]
        output = run(*line).output
        reviews = [json.loads(row) for row in (tmp_path / "out").read_text().splitlines()]
        assert "0 of 3 steps flagged" in run(*line, "--threshold", 1).output
        server.answer = lambda _: "no tags"
        with pytest.raises(UserError, match="no step could be judged"):
            run(*line)
    assert [(each["surprise"], each["flagged"]) for each in reviews] == [(None, False), (None, True), (None, False)]
    assert (reviews[0]["divergence"], reviews[2]["divergence"]) == (0, None)
    assert "e, turn 1" in output and "1 could not be judged" in output and "gives no surprise" in output
    assert "\x1b" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name DATA"),
        (["log", "--guard"], "go with --live"),
        (["log", "--threshold", 1, "--normal", "log"], "not both"),
        (["log", "--out", "log"], "also an input"),
    ],
)
def test_mistakes_are_explained(arguments, message):
    with pytest.raises(UserError, match=message):
        run("critic", "model", *arguments)


def test_the_benchmarks_anomalies_are_real_and_its_auroc_is_right(terminal):
    benchmark = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "critic_auroc.py")
    clean, wrong = benchmark["record_pairs"](1, 7)
    last = len(wrong.turns) - 1
    assert wrong.turns[:last] == clean.turns[:last] and wrong.turns[last].action == clean.turns[last].action
    assert wrong.turns[last].observation != clean.turns[last].observation
    positives, negatives = np.array([3.0, 1.0]), np.array([1.0, 0.0, 2.0])
    assert benchmark["auroc"](positives, np.ones((1, 2)), negatives, np.ones((1, 3))) == pytest.approx([4.5 / 6])


def test_reviews_are_kept_when_the_server_goes_down(tmp_path):
    log = [Trajectory(id=name, domain="shout", turns=[Turn(action=name, observation="A")]) for name in "ab"]
    write_trajectories(tmp_path / "log.jsonl", log)
    server = ChatServer(lambda request: tagged("A") if request["messages"][-1]["content"] == "a" else Raw(404))
    with server, pytest.raises(UserError, match="has the first 1 reviews"):
        run("critic", server.url, tmp_path / "log.jsonl", "--model-name", "m", "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out").read_text())["id"] == "a"
