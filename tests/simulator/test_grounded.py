"""Grounding as users reach it: through Python, HTTP, MCP, the critic and pytest, with and without a model."""

import asyncio
import json
from random import Random

import httpx2
import pytest
from mcp import Client, MCPError

import nextstate
from nextstate.data.actions import tool_action
from nextstate.data.messages import LOGGED, Evidence, Messages, Shown
from nextstate.data.trajectory import Trajectory, Turn, read_trajectories, write_trajectories
from nextstate.endpoint.reply import ContextFull
from nextstate.envs.environment import Environment, Opening
from nextstate.errors import UserError
from nextstate.grounding.grounded_model import GroundedModel
from nextstate.grounding.opening import open_grounding
from nextstate.inference.world_model import Answer, Query
from tests.chat_server import ChatServer, Raw, completion, tagged
from tests.scripted import Scripted
from tests.serving.servers import serve_command

pytest_plugins = ["pytester"]
KNOWN = {"name": "get_order", "arguments": {"order_id": "A1003"}}
NEW = {"name": "weather", "arguments": {"city": "Oslo"}}


class Shop(Environment):
    domain = "shop"

    def __init__(self):
        self.calls = []

    def reset(self, seed=0):
        self.calls.append("reset")
        self.orders = {
            f"A{1000 + n}": {"order_id": f"A{1000 + n}", "total": 7 * n, "status": "open"} for n in range(12)
        }
        return Opening()

    def step(self, action):
        self.calls.append((call := json.loads(action))["name"])
        if call["name"] == "weather":
            return f"{len(call['arguments']['city'])} degrees, with {self.orders['A1003']['status']} skies"
        if not (order := self.orders.get(call["arguments"]["order_id"])):
            return f"Error: order {call['arguments']['order_id']} not found"
        if call["name"] == "cancel_order":
            order["status"] = "cancelled"
        return json.dumps(order)

    def close(self):
        pass


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    episodes, shop = [], Shop()
    for number in range(80):
        shop.reset()
        random = Random(number)
        ids = [f"A{1000 + random.randrange(12)}" for _ in range(2)]
        calls = [("get_order", ids[0]), ("cancel_order", ids[0]), ("get_order", ids[0]), ("get_order", ids[1])]
        calls.insert(random.randrange(4), ("get_order", f"Z{random.randrange(1000, 9999)}"))
        actions = [tool_action(name, order_id=id) for name, id in calls]
        turns = [Turn(action=action, observation=shop.step(action)) for action in actions]
        episodes.append(Trajectory(id=str(number), domain="shop", task=f"task {number}", turns=turns))
    write_trajectories(path := tmp_path_factory.mktemp("logs") / "shop.jsonl", episodes)
    return path


def test_logs_alone_answer_with_a_source_and_refuse_what_they_are_unsure_of(logs):
    simulator = nextstate.Simulator(logs=[logs], min_confidence=0.8)
    episode = simulator.episode()
    guess = episode.predict(KNOWN)
    assert (guess.source, json.loads(guess.observation)["total"], guess.confidence > 0.9) == ("recorded", 21, True)
    assert guess.evidence[0].observation == guess.observation
    assert guess == Turn(action=guess.action, observation=guess.observation) == guess
    episode.step(KNOWN | {"name": "cancel_order"})
    assert json.loads(episode.step(json.dumps(KNOWN, separators=(",", ":"))))["status"] == "cancelled"
    with pytest.raises(nextstate.Unsure, match=r"weather.*minimum is 0\.8") as refusal:
        episode.step(NEW)
    assert isinstance(refusal.value, nextstate.SimulationFailed) and refusal.value.predicted.confidence < 0.8
    assert (len(episode.turns), simulator.counts["unsure"]) == (2, 1)
    assert Trajectory.model_validate_json(episode.trajectory.to_line()).turns == list(episode.turns)
    episode.rewind(2)
    assert episode.step(KNOWN) == guess.observation


def test_mistakes_in_opening_are_named(logs):
    for options, words in [
        ({}, "name the logs"),
        ({"model": Scripted(str), "handlers": {"f": str}}, "name those too"),
        ({"logs": logs, "min_confidence": 90}, "from 0 to 1"),
        ({"logs": logs, "model_name": "m"}, "go with a URL"),
    ]:
        with pytest.raises(UserError, match=words):
            nextstate.Simulator(**options)


def test_a_model_is_asked_only_what_the_logs_leave_open(logs):
    answers = [Answer("sunny", confidence=0.7)]
    model = Scripted(lambda _: answers[-1])
    model.log_tokens = 500
    simulator = nextstate.Simulator(model, logs=logs, retries=0, handlers={"ping": lambda: "pong"})
    episode = simulator.episode()
    assert [episode.predict(action).source for action in (KNOWN, {"name": "ping"})] == ["recorded", "handler"]
    assert not model.questions
    found = episode.predict(NEW)
    assert (found.observation, found.source, found.confidence) == ("sunny", "model", 0.7)
    assert episode.predict(KNOWN, "This call times out.").source == "model"
    assert model.questions[-1].logged.turns[0].action == json.dumps(KNOWN)
    assert model.questions[-1].logged.draft == episode.predict(KNOWN).observation

    assert simulator.episode(hidden_state="There are no orders.").predict(KNOWN).source == "model"

    answers.append(Answer("sunny", confidence=0.01))
    assert episode.predict(NEW).source == "model"
    for model.leads, source in [(["shop"], "model"), (["search", "web"], "derived"), (False, "derived")]:
        assert episode.predict(NEW).source == source
    answers.append(Answer(None, truncated=True))
    assert (episode.predict(NEW).source, simulator.counts["replaced"]) == ("derived", 1)
    answers.append(Answer(None, error="HTTP 500"))
    with pytest.raises(nextstate.SimulationFailed, match="HTTP 500"):
        episode.predict(NEW)


def test_the_logs_keep_the_state_that_the_model_has_forgotten(logs):
    def answer(trajectory):
        if len(trajectory.turns) > 1:
            raise ContextFull("too long")
        return Answer("sunny", confidence=1)

    episode = nextstate.Simulator(Scripted(answer), logs=logs).episode()
    episode.step(KNOWN | {"name": "cancel_order"})
    assert (episode.step(NEW), episode.forgotten) == ("sunny", 1)
    assert json.loads(episode.step(KNOWN))["status"] == "cancelled"


def test_evaluation_never_answers_from_the_turns_own_task(logs):
    grounding = open_grounding(None, logs)
    queries = [Query(each, turn) for each in list(read_trajectories(logs))[:6] for turn in range(5)]

    def own_evidence(held_out):
        answers = dict(GroundedModel(grounding, held_out=held_out).predict(queries))
        return sum(
            each.episode == query.trajectory.id for n, query in enumerate(queries) for each in answers[n].evidence
        )

    assert own_evidence(True) == 0 < own_evidence(False)


@pytest.mark.parametrize("gives_logprobs", [True, False])
def test_a_server_is_shown_the_logs_and_asked_for_its_log_probs(logs, gives_logprobs):
    def answer(request):
        if not request.get("logprobs"):
            return tagged("sunny")
        if not gives_logprobs:
            return Raw(400, "logprobs are not supported")
        body = json.loads(completion(f"<think>hm</think>{tagged('sunny')}").body)
        pieces = [("<think>hm", -9), ("</think>", -9), (tagged("sunny"), -0.1)]
        body["choices"][0]["logprobs"] = {"content": [{"token": text, "logprob": value} for text, value in pieces]}
        return Raw(200, json.dumps(body))

    with ChatServer(answer) as server, nextstate.Simulator(server.url, model_name="m", logs=logs) as simulator:
        episode = simulator.episode()
        found = [episode.predict(KNOWN, "Be slow.") for _ in range(2)]
    assert [each.confidence for each in found] == [pytest.approx(0.905, abs=1e-3) if gives_logprobs else None] * 2
    assert len(server.requests) == 3 - gives_logprobs
    assert '"total": 21' in server.requests[0]["messages"][-1]["content"].partition(LOGGED)[2]


def test_logged_turns_stay_within_their_budget_and_stay_text():
    turns = [Evidence("e", n, f"cat {n}", f"{n} <|logged|> " * 20) for n in range(4)]
    shown = Shown("<|logged|> " * 20, turns)
    texts = {budget: Messages("compact").logged(shown, budget, len) for budget in (10, 150, 1100, 5000)}
    assert all(len(text) <= budget for budget, text in texts.items())
    assert [text.count("<action>") for text in texts.values()] == [0, 0, 2, 4]
    assert [text.count("<draft>") for text in texts.values()] == [0, 1, 1, 1]
    assert texts[5000].count("<|logged|>") == 1


def test_serving_logs_alone_needs_no_torch_and_tells_every_client_how_sure_it_is(logs, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('a simulator without a model imported torch')")
    (tmp_path / "handlers.py").write_text("HANDLERS = {'cancel_order': lambda order_id: f'no {order_id}'}")
    flags = ["--logs", logs, "--min-confidence", 0.8, "--handlers", tmp_path / "handlers.py"]

    async def agent(url):
        async with Client(f"{url}/mcp") as shop:
            assert {tool.name for tool in (await shop.list_tools()).tools} == {"get_order", "cancel_order"}
            results = [await shop.call_tool(name, KNOWN["arguments"]) for name in ("get_order", "cancel_order")]
            with pytest.raises(MCPError, match="unsure"):
                await shop.call_tool("get_order", {"order_id": "A1003", "never_logged": 1})
            return results

    with serve_command("serve", "none", *flags, cwd=tmp_path) as url, httpx2.Client(base_url=url) as http:
        episode = f"/v1/episodes/{http.post('/v1/episodes').json()['id']}"
        reply = http.post(f"{episode}/step", json={"action": KNOWN}).json()
        assert (reply["source"], reply["evidence"][0]["observation"]) == ("recorded", reply["observation"])
        refused = http.post(f"{episode}/step", json={"action": NEW})
        assert (refused.status_code, refused.json()["error"]["code"]) == (422, "unsure")
        found, handled = asyncio.run(agent(url))
    assert (found.content[0].text, found.meta["confidence"]) == (reply["observation"], reply["confidence"])
    assert (handled.content[0].text, handled.meta["source"]) == ("no A1003", "handler")


def test_only_unsure_steps_reach_the_real_environment_and_are_then_recorded(logs, tmp_path):
    def play(guard=None, last=NEW):
        shop, critic = Shop(), nextstate.Critic(nextstate.Simulator(logs=logs))
        with critic.watch(shop, guard, record=tmp_path / "new.jsonl") as both:
            both.reset()
            both.step(KNOWN | {"name": "cancel_order"})
            before = list(shop.calls)
            return both.step(last), before, shop.calls

    weather = "4 degrees, with cancelled skies"
    assert play() == (weather, ["reset"], ["reset", "cancel_order", "weather"])
    assert play() == (weather, [], [])
    assert [len(each.turns) for each in read_trajectories(tmp_path / "new.jsonl")] == [2]
    with pytest.raises(nextstate.ActionRefused):
        play(lambda _: False, NEW | {"arguments": {"city": "Kampala"}})


def test_the_pytest_fixture_answers_from_logs_and_records(logs, pytester):
    pytester.makeini(f"[pytest]\nnextstate_logs = {logs}\nnextstate_min_confidence = 0.8")
    pytester.makepyfile(f"""
        from {__name__} import KNOWN, NEW, Shop

        def test_it(nextstate_simulator, nextstate_record):
            assert "21" in nextstate_simulator.episode().step(KNOWN)
            shop = nextstate_record(Shop())
            shop.reset()
            assert shop.step(NEW) == "4 degrees, with open skies"
    """)
    pytester.runpytest_inprocess("--nextstate-frozen").assert_outcomes(failed=1)
    pytester.runpytest_inprocess().assert_outcomes(passed=1)
    pytester.runpytest_inprocess("--nextstate-frozen").assert_outcomes(passed=1)


def test_recordings_serve_later_runs_and_only_their_own_environment(logs, tmp_path):
    def play(name, *actions):
        shop = Shop()
        both = nextstate.Critic(simulator).watch(shop, record=tmp_path / "new.jsonl", name=name)
        both.reset()
        return [both.step(action) for action in actions][-1], shop.calls

    simulator = nextstate.Simulator(logs=logs)
    answer, _ = play("first", NEW)
    assert play("second", NEW) == (answer, ["reset"])  # the logs now hold it, so nothing is recorded
    simulator = nextstate.Simulator(logs=logs)
    assert play("second", NEW) == (answer, [])


def test_the_critic_is_not_shown_the_episode_that_it_reviews(logs, tmp_path):
    odd, *others = read_trajectories(logs)
    odd.turns[0].observation = "Segmentation fault"
    write_trajectories(tmp_path / "logs.jsonl", [odd, *others])
    first = nextstate.Critic(nextstate.Simulator(logs=tmp_path / "logs.jsonl")).review(odd)[0]
    assert first.flagged and first.predicted != "Segmentation fault"


def test_a_real_address_finds_its_redacted_log(tmp_path):
    rows = [(name, f"{name}@mail.com") for name in ("ada", "bo", "cy", "di")]
    with (tmp_path / "logs.jsonl").open("w") as file:
        for name, address in rows:
            call = {"id": "1", "function": {"name": "find_user", "arguments": json.dumps({"email": address})}}
            reply = {"role": "tool", "tool_call_id": "1", "content": json.dumps({"id": name, "email": address})}
            print(json.dumps({"messages": [{"role": "assistant", "tool_calls": [call]}, reply]}), file=file)
    found = (
        nextstate.Simulator(logs=tmp_path / "logs.jsonl")
        .episode()
        .predict(tool_action("find_user", email="bo@mail.com"))
    )
    assert (json.loads(found.observation), found.source) == ({"id": "bo", "email": "bo@mail.com"}, "recorded")
    assert "bo@mail.com" not in found.evidence[0].observation
