"""Inferred tags, false successes, JSON, confidence, the logs beside a model, and histories beyond the context."""

import json
import random

import pytest

import nextstate
from nextstate.data.actions import tool_action
from nextstate.data.tokenizer import load_tokenizer
from nextstate.data.trajectory import Trajectory, Turn, write_trajectories
from nextstate.errors import UserError
from nextstate.evaluation.results import every_turn, predict_and_judge
from nextstate.evaluation.summary import summarise
from nextstate.evaluation.tags import infer_tags
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import Answer, ForgettingModel, WorldModel
from nextstate.scoring.judge import OfflineJudge
from tests.chat_server import ChatServer, Raw, tagged
from tests.command_line import run


class Answering(WorldModel):
    name = "answering"

    def __init__(self, answers):
        self.answers = answers

    def predict(self, queries, temperature=0.0, max_new_tokens=None):
        return enumerate(each if isinstance(each, Answer) else Answer(each) for each in self.answers)


def logged(*pairs, name="t"):
    turns = [Turn(action=action, observation=seen) for action, seen in pairs]
    return Trajectory(id=name, domain="mcp", task=name, turns=turns)


def summary_of(trajectory, answers):
    return summarise(predict_and_judge(Answering(answers), every_turn([trajectory], 0), OfflineJudge()))


def test_tags_are_inferred_from_the_text():
    trajectory = logged(
        (tool_action("get", id=1), '{"id": 1, "open": true}'),
        (tool_action("get", id=2), "Error: no such order"),
        (tool_action("cancel", id=1), '{"id": 1, "open": false}'),
        (tool_action("note", text="call the courier"), ""),
        (tool_action("notes"), "1. call the courier"),
        (tool_action("get", id=3), '{"id": 3, "open": true}'),
    )
    assert list(infer_tags(trajectory)) == [[], ["error"], ["stateful"], ["silent"], ["stateful"], []]
    summary = summary_of(trajectory, [turn.observation for turn in trajectory.turns[:4]] + ["", ""])
    assert (summary["axes"], summary["inferred_tags"]) == ({"control": None, "error": 1, "stateful": 0.5}, True)
    assert not any(turn.tags for turn in trajectory.turns)
    trajectory.turns[0].tags = ["stateful"]
    assert list(summary_of(trajectory, [""] * 6)["tags"]) == ["stateful"]


def test_inferred_stateful_turns_are_those_that_the_recorder_tags(episodes):
    pairs = [pair for each in episodes for pair in zip(each.turns, infer_tags(each), strict=True)]
    agreed = ["stateful" in turn.tags for turn, tags in pairs if "stateful" in tags]
    assert sum(agreed) > 0.97 * len(agreed)
    assert sum(agreed) > 0.4 * sum("stateful" in turn.tags for turn, _ in pairs)


def test_false_successes_json_and_trivial_turns():
    get, think, done = (tool_action(name) for name in ("get", "think", "done"))
    rows = [
        (get, "Error: gone", '{"n": 1}'),
        (get, "Error: gone", "Error: other words"),
        (get, "Error: gone", None),
        (get, '{"n": 1}', '{"n": 7.5}'),
        (get, '{"n": 2}', '{"n": "2"}'),
        (get, '{"n": 3}', '{"n": 3'),
        (get, '{"n": 4}', "Error: gone"),
        (think, "", ""),
        *[(done, "Handed over", "Handed over")] * 3,
    ]
    summary = summary_of(logged(*(row[:2] for row in rows)), [row[2] for row in rows])
    names = ("false_success", "false_failure", "json_parses", "json_shape")
    assert [(summary[name]["rows"], summary[name]["mean"]) for name in names] == [
        (3, 1 / 3),
        (8, 1 / 8),
        (4, 0.5),
        (4, 0.25),
    ]
    assert [(summary[name]["rows"], summary[name]["exact"]) for name in ("trivial", "nontrivial")] == [(4, 1), (7, 0)]
    assert summary["confidence"] is None


def test_confidence_figures_agree_with_their_definitions():
    draws = random.Random(0)
    rows = [(stated := draws.choice([0.05, 0.55, 0.95, 1.0]), draws.random() < stated**2) for _ in range(200)]
    answers = [Answer("a" if right else "b", confidence=stated) for stated, right in rows]
    found = summary_of(logged(*[("get", "a")] * len(rows)), answers)["confidence"]
    wins = [(a > b) + (a == b) / 2 for a, right in rows if right for b, other in rows if not other]
    assert found["auroc"] == pytest.approx(sum(wins) / len(wins))
    sure = [right for stated, right in rows if stated >= 0.9]
    above = next(each for each in found["thresholds"] if each["min_confidence"] == 0.9)
    assert (above["answered"], above["right"]["mean"]) == pytest.approx((len(sure) / 200, sum(sure) / len(sure)))
    bins = [[row for row in rows if low < row[0] <= high] for low, high in ((0, 0.5), (0.5, 0.9), (0.9, 1))]
    gaps = [abs(sum(stated - right for stated, right in each)) for each in bins]
    assert found["calibration_error"] == pytest.approx(sum(gaps) / 200)
    assert (found["curve"][0], found["curve"][-1]) == ([0.05, 1], [1, sum(right for _, right in rows) / 200])


@pytest.fixture
def logs(tmp_path, monkeypatch):
    """Every task lists the same airports, and looks up a secret of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    draws = random.Random(0)
    episodes = [
        logged(
            (tool_action("airports"), "JFK, SEA"),
            (tool_action("secret", n=n), f"{draws.getrandbits(60):x}"),
            name=f"t{n}",
        )
        for n in range(30)
    ]
    write_trajectories(tmp_path / "logs.jsonl", episodes)
    return tmp_path / "logs.jsonl", {episode.turns[1].action: episode.turns[1].observation for episode in episodes}


def scores_of(out):
    return json.loads((out / "scores.json").read_text())


def test_the_logs_alone_never_answer_from_a_turns_own_task(logs, tmp_path):
    run("eval", "none", logs[0], "--logs", logs[0], "--out", tmp_path / "out")
    scores = scores_of(tmp_path / "out")
    assert scores["exact"] == scores["baselines"]["nearest training turn"]["exact"] == 0.5
    assert (scores["grounding"]["both"], scores["grounding"]["logs_alone"]["exact"]) == (None, 0.5)
    known, unknown, *_ = map(json.loads, (tmp_path / "out" / "predictions.jsonl").read_text().splitlines())
    assert (known["source"], unknown["source"]) == ("recorded", "derived")
    assert known["confidence"] > 0.5 > unknown["confidence"]
    for arguments, message in ((["none"], "--logs PATH"), (["none", "--logs", logs[0], "--no-logs"], "not both")):
        with pytest.raises(UserError, match=message):
            run("eval", arguments[0], logs[0], *arguments[1:], "--out", tmp_path / "out")


def test_the_logs_the_model_and_both_with_a_users_metric(logs, tmp_path):
    path, secrets = logs
    (tmp_path / "mine.py").write_text("def f(case):\n    return None if case.turn else case.prediction == case.truth\n")

    def knows_the_secrets(request):
        asked = request["messages"][-1]["content"]
        return tagged(next((seen for action, seen in secrets.items() if asked.startswith(action)), "no idea"))

    with ChatServer(knows_the_secrets) as server:
        metric = f"{tmp_path}/mine.py:f"
        flags = ["--model-name", "m", "--logs", path, "--metric", metric, "--out", tmp_path / "out"]
        printed = run("eval", server.url, path, *flags).output
    scores = scores_of(tmp_path / "out")
    parts = [scores["grounding"][name] for name in ("logs_alone", "model_alone", "both")]
    assert [part["exact"] for part in parts] == [0.5, 0.5, 1]
    assert [(part["metrics"][metric]["mean"], part["metrics"][metric]["failed"]) for part in parts] == [
        (0.5, 30),
        (0, 30),
        (0.5, 30),
    ]
    assert {name: group["rows"] for name, group in scores["sources"].items()} == {"model": 30, "recorded": 30}
    assert scores["verdict"].startswith("The model with the logs beats")
    assert "the model alone" in printed


def test_past_a_servers_context_it_forgets_as_an_episode_does(tmp_path):
    def counting(request):
        """Answers with the first action that it can see."""
        if len(request["messages"]) > 20:
            return Raw(400, '{"error": {"message": "too long", "code": "context_length_exceeded"}}')
        return tagged(request["messages"][1]["content"])

    with ChatServer(counting) as server:
        with nextstate.Simulator(server.url, model_name="m") as simulator, simulator.episode("mcp") as episode:
            simulated = [episode.step(f"step {number}") for number in range(40)]
        write_trajectories(
            tmp_path / "long.jsonl", [logged(*((f"step {n}", seen) for n, seen in enumerate(simulated)))]
        )
        run("eval", server.url, tmp_path / "long.jsonl", "--model-name", "m", "--rollout", "--out", tmp_path / "out")
    assert len(set(simulated)) > 4
    for scores in (whole := scores_of(tmp_path / "out"), whole["rollout"]):
        assert (scores["exact"], scores["past_context"]) == (1, 30)


def test_past_a_local_models_context_it_forgets_the_same_turns(prepared_data, tmp_path):
    from tests import tiny

    tokenizer = load_tokenizer(prepared_data / "tokenizer")
    tokenizer.save_pretrained(tmp_path)
    tiny.save(tiny.tiny_model(tiny.DENSE.model_copy(update={"vocab_size": len(tokenizer)})), tmp_path)
    trajectory = logged(*((f"cat {number}.txt", "red fox") for number in range(70)))
    with open_generator(tmp_path, max_new_tokens=1) as generator:
        model, queries = ForgettingModel(generator), every_turn([trajectory], 0)
        generator.context = len(generator.renderer.chat(next(model.prompts(queries[9:10])), True)[0]) + 8
        answers = dict(model.predict(queries))
        forgotten = [answers[turn].forgotten for turn in range(70)]
    assert forgotten[:11] == [0] * 10 + [5]
    assert all(4 <= turn - cut <= 9 for turn, cut in enumerate(forgotten) if turn > 9)
    assert not any(answer.error for answer in answers.values())
