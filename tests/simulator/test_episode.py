import asyncio
import json
import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import nextstate
from nextstate.cli.main import app
from nextstate.data.trajectory import read_trajectories
from nextstate.errors import UserError
from nextstate.inference.generator import GenerationRequest
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import Answer, PromptedModel, Query
from nextstate.model.prefix_cache import PrefixCache
from nextstate.simulator import simulator as simulator_module
from tests.chat_server import ChatServer, Raw, completion, tagged
from tests.scripted import Scripted

ACTIONS = ["echo red > a.txt", "cat a.txt", "ls", "rm a.txt", "cat a.txt"]


@pytest.fixture(scope="module")
def simulator(base_run):
    with nextstate.Simulator(base_run, max_new_tokens=64, retries=20) as opened:
        yield opened


@pytest.fixture
def tokens_read(simulator):
    """The size of each forward pass."""
    sizes = []
    with simulator.predictor.generator.model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        yield sizes


def test_forks_rewinds_and_batches_give_the_greedy_text_of_a_fresh_prompt(simulator, base_run, monkeypatch):
    asked, submit = [], simulator.predictor.submit

    def noted(question, temperature):
        asked.append((question, temperature, future := submit(question, temperature)))
        return future

    monkeypatch.setattr(simulator.predictor, "submit", noted)

    def play(number):
        episode = simulator.episode("terminal")
        episode.step(ACTIONS[number])
        other = episode.fork()
        for action in ACTIONS[:3]:
            episode.step(action)
        episode.rewind(number % 3 + 1)
        episode.step("pwd")
        other.step("ls")
        return [episode.trajectory, other.trajectory]

    with ThreadPoolExecutor(5) as threads:
        played = [trajectory for pair in threads.map(play, range(5)) for trajectory in pair]
    assert [len(each.turns) for each in played] == [4, 2, 3, 2, 2, 2, 4, 2, 3, 2]
    greedy = [(question, future.result()) for question, temperature, future in asked if not temperature]
    assert len(greedy) == 30 and all(answer.state for _, answer in greedy)
    histories = [question.trajectory.turns[:-1] for question, _ in greedy]
    assert all(trajectory.turns[:-1] in histories for trajectory in played)
    fresh = PromptedModel(open_generator(base_run))
    for question, answer in greedy:
        query = Query(question.trajectory, len(question.trajectory.turns) - 1)
        ((_, expected),) = fresh.predict([query], max_new_tokens=64)
        assert answer.raw == expected.raw


def test_a_step_reads_only_its_new_tokens_even_if_the_cache_keeps_nothing(simulator, corpus, tokens_read, monkeypatch):
    monkeypatch.setattr(simulator.predictor.generator, "cache", PrefixCache(0))
    episode = simulator.episode()
    for trajectory in islice(read_trajectories(corpus), 4):
        for turn in trajectory.turns:
            episode.observe(turn.action, turn.observation)
    episode.step("ls")
    assert tokens_read.pop(0) > 500
    episode.step("pwd")
    episode.fork().step("ls")
    episode.rewind()
    episode.step("cat a.txt")
    assert max(tokens_read) < 80


def test_concurrent_episodes_share_passes(simulator, tokens_read):
    async def step_all(count):
        tokens_read.clear()
        await asyncio.gather(*(simulator.episode().astep("ls") for _ in range(count)))
        return len(tokens_read)

    assert asyncio.run(step_all(16)) < 4 * asyncio.run(step_all(1))


def test_a_cancelled_request_frees_its_row_and_a_failed_pass_reaches_the_caller(simulator):
    generator, started, release = simulator.predictor.generator, threading.Event(), threading.Event()
    seen = []

    def hold(delta):
        seen.append(delta)
        started.set()
        release.wait()

    future = generator.submit(GenerationRequest((), 10_000, 50.0, tokens=[5, 6]), hold)
    started.wait()
    assert future.cancel()
    release.set()
    with pytest.raises(IndexError):
        generator.submit(GenerationRequest((), 1, tokens=[10**6])).result()
    assert len(generator.submit(GenerationRequest((), 1, tokens=[5])).result().tokens) == 1
    assert (len(seen), generator.active) == (1, 0)


def test_logprobs_equal_the_full_pass(simulator):
    episode, predictor = simulator.episode(), simulator.predictor.generator
    episode.step("echo red > a.txt")
    turn = episode.predict("cat a.txt").model_copy(update={"observation": "red\n"})
    found = episode.logprobs(turn)
    trajectory = episode.trajectory
    trajectory.turns.append(turn)
    renderer = predictor.renderer
    tokens = renderer.prompt(renderer.history(trajectory), 1, True) + renderer.completion("red\n", turn.reasoning)
    assert renderer.decode(tokens[-len(found) :]) == "red\n</predicted_observation><|end|>"
    torch.testing.assert_close(
        torch.tensor(found), predictor.model.logprobs([tokens])[0][-len(found) :].detach(), atol=1e-4, rtol=0
    )


def test_history_past_the_context_loses_its_older_half(base_run):
    with nextstate.Simulator(base_run, context=200, max_new_tokens=64, retries=20) as small:
        episode = small.episode()
        for _ in range(16):
            episode.observe("echo red green", "red green\n")
        episode.step("ls")
        assert episode.forgotten in (8, 12, 14)
        assert (len(episode.turns), small.counts["forgot"]) == (17, math.log2(16 / (16 - episode.forgotten)))
        episode.rewind()
        assert episode.forgotten == 0
        with pytest.raises(nextstate.SimulationFailed, match="do not fit the context"):
            episode.step("echo" + " red blue" * 200)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [(Answer(None), "an empty answer"), (Answer(None, raw="hi"), "no tagged"), (Answer(None, truncated=True), "cut")],
)
def test_an_unusable_answer_is_retried_and_then_raised(bad, reason):
    answers = iter([bad, bad, "", bad, bad, bad])
    model = Scripted(lambda _: next(answers))
    simulator = nextstate.Simulator(model)
    episode = simulator.episode("mine")
    assert episode.step("a") == ""
    with pytest.raises(nextstate.SimulationFailed, match=f"3 tries.*{reason}"):
        episode.step("b")
    assert len(episode.turns) == 1
    assert model.temperatures == [0, 0.7, 0.7] * 2
    assert len({question.seed for question in model.questions}) == 6
    assert simulator.counts == {"predicted": 1, "retried": 4, "failed": 1}


def test_a_server_is_a_simulator_too():
    def answer(request):
        turns = len(request["messages"]) // 2
        if turns > 3:
            return Raw(400, '{"error": "This model\'s maximum context length is 9 tokens"}')
        if request["messages"][-1]["content"] == "long":
            return completion(tagged("half"), "length")
        return completion(tagged(turns), reasoning_content="counted")

    with ChatServer(answer) as server, nextstate.Simulator(server.url, model_name="m") as simulator:
        episode = simulator.episode("counter", initial_state="zero", hidden_state="the key is 7", instruction="be slow")
        assert [episode.step("add") for _ in range(4)] == ["1", "2", "3", "2"]
        assert asyncio.run(episode.astep("add", "fail now")) == "3"
        assert (episode.turns[-1].reasoning, episode.forgotten) == ("counted", 2)
        with pytest.raises(nextstate.SimulationFailed, match="cut off"):
            episode.step("long")
    system = server.requests[0]["messages"][0]["content"]
    assert all(text in system for text in ("zero", "the key is 7", "be slow"))
    assert any("fail now" in request["messages"][-1]["content"] for request in server.requests)
    assert "key" not in episode.reset().initial_state


def test_a_simulator_outlives_its_servers_refusal():
    answers = iter([Raw(404, "restarting"), completion(tagged("back"))])
    with ChatServer(lambda _: next(answers)) as server, nextstate.Simulator(server.url, model_name="m") as simulator:
        episode = simulator.episode()
        with pytest.raises(UserError, match="restarting"):
            episode.step("ls")
        assert episode.step("ls") == "back"


def test_controls_are_seeded_survive_rewinding_and_spare_a_retry():
    simulator = nextstate.Simulator(Scripted(lambda trajectory: trajectory.turns[-1].instruction))

    def play(seed, actions, control="errors=0.3"):
        episode = simulator.episode("mcp", controls=[control], seed=seed)
        seen = [episode.step(str(action)) for action in actions]
        episode.rewind(2)
        assert [episode.step(str(action)) for action in actions[-2:]] == seen[-2:]
        return seen

    assert play(1, range(300)) == play(1, range(300)) != play(2, range(300))
    assert 60 < sum(map(bool, play(1, range(300)))) < 120
    assert list(map(bool, play(0, "aaab", "errors=1"))) == [True, False, True, True]
    assert all(play(0, "aaa", "pagination"))
    for name in ("partial", "batches"):
        assert any(play(0, range(20), name))
    for wrong in ("eror", "errors=2", "errors=x"):
        with pytest.raises(UserError, match="errors"):
            simulator.episode(controls=[wrong])


def test_simulate_frames_typing_as_the_training_data_does(simulator, corpus, monkeypatch):
    answers = iter(["one\x1b[2J", None, None, None, "three", "four", "five"])
    model = Scripted(lambda _: next(answers), simulator.predictor.starts)
    monkeypatch.setattr(simulator_module, "_open", lambda *_: model)
    real = next(read_trajectories(corpus))
    typed = json.loads(real.turns[0].action)[0]["keystrokes"]
    result = CliRunner().invoke(app, ["simulate", "model"], input=f"{typed}lost\nls\n/undo\nls\n/reset\npwd\n")
    assert result.stdout.splitlines() == ["one\\x1b[2J", "three", "four", "five"]
    asked = [question.trajectory for question in model.questions]
    assert (asked[0].turns[0].action, asked[0].initial_state) == (real.turns[0].action, real.initial_state)
    assert [len(each.turns) for each in asked] == [1, 2, 2, 2, 2, 2, 1]


def test_the_manuals_examples(monkeypatch):
    monkeypatch.setattr(simulator_module, "_open", lambda *_: Scripted(lambda trajectory: trajectory.turns[-1].action))
    page, names = (Path(__file__).parents[2] / "docs/simulator.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    assert "rm sky.dat" in names["guess"].observation
    assert names["episode"].turns[0].instruction.startswith("This read times out.")
