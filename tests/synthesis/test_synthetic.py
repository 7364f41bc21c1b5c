import json
import re
import subprocess
import sys
from itertools import islice

import pytest

from nextstate.data.actions import tool_action
from nextstate.data.preparation.run import prepare
from nextstate.data.settings import POOLS, DataSettings
from nextstate.data.trajectory import Trajectory, Turn, read_trajectories, write_trajectories
from nextstate.envs.registry import make_environment
from nextstate.errors import UserError
from nextstate.evaluation.evaluate import read_inputs
from nextstate.simulator import simulator as simulator_module
from tests.chat_server import ChatServer, tagged
from tests.command_line import run
from tests.scripted import Scripted
from tests.simulator.commands import little_shell, typed, written

SIMULATE = ["record", "terminal", "--model", "shell"]
TOOLS = [{"name": "get", "description": "Look an order up.", "parameters": {"type": "object"}}]
ORDER = Trajectory(
    id="order",
    domain="mcp",
    task="Where is order #W2378156?",
    instruction="SECRET",
    tools=TOOLS,
    turns=[
        Turn(action=tool_action("get", id="#W2378156"), observation="#W2378156 is held in Oslo for user ada_9620"),
        Turn(action=tool_action("get", id="ada_9620"), observation="", instruction="SECRET", reasoning="SECRET"),
        Turn(action=tool_action("get", id="é\n"), observation=" owes 1234.56 since 2024-05-15\u2028"),
    ],
)


@pytest.fixture
def model(monkeypatch):
    model = Scripted(little_shell)
    monkeypatch.setattr(simulator_module, "_open", lambda *_: model)
    return model


@pytest.fixture
def few(corpus, tmp_path):
    write_trajectories(tmp_path / "few.jsonl", islice(read_trajectories(corpus), 3))
    return tmp_path / "few.jsonl"


def test_the_explorer_acts_as_in_reality_without_a_sandbox_and_resumes(model, few, tmp_path, monkeypatch):
    monkeypatch.setattr("nextstate.envs.terminal.environment.check_sandbox", lambda: 1 / 0)
    model.answer = lambda each: None if "wheat sky" in each.turns[-1].action else little_shell(each)
    first = written(*SIMULATE, "--episodes", 2, out=tmp_path / "out.jsonl")
    assert [each.meta["seed"] for each in first] == [1]
    model.answer, model.questions = little_shell, []
    episodes = sorted(written(*SIMULATE, "--episodes", 3, out=tmp_path / "out.jsonl"), key=lambda each: each.id)
    assert episodes[1] == first[0]
    assert len(model.questions) == len(episodes[0].turns) + len(episodes[2].turns)
    for simulated, real in zip(episodes, read_trajectories(few), strict=True):
        assert simulated.simulated and simulated.initial_state == real.initial_state
        assert [turn.action for turn in simulated.turns] == [turn.action for turn in real.turns]
        assert simulated.turns[-1].observation == little_shell(simulated)
    added = written(*SIMULATE, "--episodes", 1, "--set", "faults=1", out=tmp_path / "out.jsonl")[3]
    assert "read-only" in added.turns[0].instruction


def test_a_local_model_replays_listed_actions(base_run, tmp_path):
    (tmp_path / "actions").write_text('\ufeff["echo red > a.txt"]\r\n["ls"]\r\n["pwd"]\r\n')
    line = ["record", "terminal", "--model", base_run, "--actions", tmp_path / "actions"]
    episodes = written(*line, out=tmp_path / "out.jsonl")
    assert episodes and all(each.simulated and each.meta["model"] == str(base_run) for each in episodes)
    assert {typed(each.turns[0].action) for each in episodes} <= {"echo red > a.txt", "ls", "pwd"}


def test_a_server_replays_trajectories_with_their_instructions_and_needs_no_torch(tmp_path):
    write_trajectories(tmp_path / "real.jsonl", [ORDER])
    with ChatServer(lambda request: tagged(len(request["messages"]))) as server:
        line = ["record", "mcp", "--model", server.url, "--model-name", "m", "--actions", tmp_path / "real.jsonl"]
        line = [sys.executable, "-X", "importtime", "-m", "nextstate", *line, "--out", tmp_path / "out"]
        assert " torch" not in subprocess.run(line, capture_output=True, text=True, check=True).stderr
    (episode,) = read_trajectories(tmp_path / "out")
    assert (episode.task, episode.tools, episode.instruction) == (ORDER.task, TOOLS, "SECRET")
    assert [(turn.observation, turn.instruction) for turn in episode.turns] == [("2", ""), ("4", "SECRET"), ("6", "")]


def test_an_explorer_that_cannot_read_the_model_loses_the_episode(model, tmp_path, monkeypatch):
    def explore(opening, random):
        yield from ()
        re.search("never", "")[0]

    monkeypatch.setattr("nextstate.envs.terminal.environment.explore", explore)
    with pytest.raises(UserError, match="could not read a simulated observation"):
        written(*SIMULATE, "--episodes", 1, out=tmp_path / "out.jsonl")


def test_simulated_episodes_reach_no_pool_unasked_and_never_the_tests(model, corpus, tmp_path):
    written(*SIMULATE, "--episodes", 30, "--seed", 5, out=tmp_path / "simulated.jsonl")
    write_trajectories(tmp_path / "real.jsonl", islice(read_trajectories(corpus), 30))

    def pools_with_simulated(name, **keys):
        sources = [str(tmp_path / "real.jsonl"), str(tmp_path / "simulated.jsonl")]
        settings = DataSettings(sources=sources, vocab_size=400, pools=dict.fromkeys(POOLS, 1), **keys)
        prepared = prepare(settings, None, tmp_path / name / "data", 0)
        queries = read_inputs([str(tmp_path / name)], 0, None, tmp_path / "eval").queries
        assert queries and not any(query.trajectory.simulated for query in queries)
        return {pool for pool in POOLS if any(each.simulated for each in prepared.pool(pool))}

    assert pools_with_simulated("default") == set()
    mixed = read_inputs([str(tmp_path / "*.jsonl")], 0, None, tmp_path / "eval").queries
    assert {query.trajectory.simulated for query in mixed} == {False}
    run("export", tmp_path / "simulated.jsonl", "--as-tool", "--out", tmp_path / "chat")
    assert all(each.simulated for each in written("import", tmp_path / "chat", out=tmp_path / "back"))
    assert pools_with_simulated("asked", simulated=True) == {"cpt", "sft", "rl"}


def test_exported_calls_come_back_through_the_importer(few, tmp_path):
    broken = ORDER.model_copy(update={"turns": [Turn(action="{oops", observation="Error")]})
    write_trajectories(tmp_path / "tools.jsonl", [ORDER.model_copy(update={"meta": {"answer": "In Oslo."}}), broken])
    output = run("export", tmp_path / "tools.jsonl", few, "--as-tool", "--out", tmp_path / "chat.jsonl").output
    assert "4 written" in output and "1 left out for an action that is no valid tool call" in output
    text = (tmp_path / "chat.jsonl").read_text()
    assert "SECRET" not in text
    assert json.loads(text.split("\n")[0])["messages"][-1] == {"role": "assistant", "content": "In Oslo."}

    order, *shells = written("import", tmp_path / "chat.jsonl", out=tmp_path / "back.jsonl")
    assert (order.task, order.tools) == (ORDER.task, TOOLS)
    assert order.turns == [Turn(action=turn.action, observation=turn.observation) for turn in ORDER.turns]
    for back, real in zip(shells, read_trajectories(few), strict=True):
        expected = [(tool_action("act", action=turn.action), turn.observation) for turn in real.turns]
        assert [(turn.action, turn.observation) for turn in back.turns] == expected


def test_an_agent_that_repeats_its_exported_chat_is_shown_that_chat(model, few, tmp_path):
    written("scale", few, "--count", 1, "--seed", 2, out=tmp_path / "starts")
    line = [*SIMULATE, "--starts", tmp_path / "starts"]
    (planned,) = written(*line, out=tmp_path / "planned")
    run("export", tmp_path / "planned", "--out", tmp_path / "chat")
    chat = json.loads((tmp_path / "chat").read_text())["messages"]
    assert "given" in planned.turns[0].tags and planned.turns[0].observation in chat[0]["content"]
    replies = [*chat, {"content": "DONE. All went well."}]
    with ChatServer(lambda request: replies[len(request["messages"])]["content"]) as server:
        (acted,) = written(*line, "--agent", server.url, "--agent-model", "a", out=tmp_path / "acted")
    assert server.requests[-1]["messages"] == chat
    assert (acted.turns, acted.task, acted.meta["answer"]) == (planned.turns, planned.task, "All went well.")


def test_scaled_starts_differ_and_are_true_of_the_real_terminal(few, tmp_path, need_program):
    need_program("bwrap", "tmux")
    starts = written("scale", few, "--count", 60, out=tmp_path / "starts")
    assert len({start.task for start in starts}) == 60 and len({len(start.turns) for start in starts}) > 8
    assert all(start.simulated and start.meta["plan"] and "hidden_state" not in start.meta for start in starts)
    assert "orbit.cfg" in few.read_text() and (tmp_path / "starts").read_text().count("orbit.cfg") < 20
    written("scale", few, "--count", 20, out=tmp_path / "resumed")
    assert written("scale", few, "--count", 60, out=tmp_path / "resumed") == starts
    with make_environment("terminal") as terminal:
        for start in sorted(starts, key=lambda start: len(start.turns))[-4:]:
            terminal.reset()
            assert [terminal.step(turn.action) for turn in start.turns] == [turn.observation for turn in start.turns]


def test_ids_change_alike_everywhere_and_later_facts_are_hidden_state(tmp_path):
    write_trajectories(tmp_path / "real", [ORDER])
    start = next(
        each for each in written("scale", tmp_path / "real", "--count", 9, out=tmp_path / "s") if not each.turns
    )
    order, user = (json.loads(action)["arguments"]["id"] for action in start.meta["plan"][:2])
    assert re.fullmatch(r"#W\d{7}", order) and order != "#W2378156" and user != "ada_9620"
    assert start.task == f"Where is order {order}?"
    assert f"{order} is held in Oslo for user {user}" in start.meta["hidden_state"]
    assert "1234.56 since 2024-05-15" in start.meta["hidden_state"]


def test_too_few_different_starts_are_reported(tmp_path):
    write_trajectories(tmp_path / "real", [Trajectory(id="a", domain="d", turns=[Turn(action="go", observation="ok")])])
    assert "only 1 different starts" in run("scale", tmp_path / "real", "--out", tmp_path / "starts").output


def test_a_writers_hidden_state_reaches_the_model_and_not_the_agent(model, few, tmp_path):
    def writer(request):
        if "response_format" not in request or "hard, for" in request["messages"][0]["content"]:
            return "Gladly! {not JSON}"
        situation = {
            "initial_state": "A full disk",
            "hidden_state": "big.log is huge",
            "task": f"Free {request['seed']}",
        }
        return f"<think>{{}}</think>```json\n{json.dumps(situation)}\n```"

    with ChatServer(writer) as server:
        line = ["scale", few, "--count", 8, "--writer", server.url, "--writer-model", "w", "--out", tmp_path / "starts"]
        output, starts = run(*line).output, list(read_trajectories(tmp_path / "starts"))
        assert 0 < len({start.task for start in starts}) == len(starts) < 8 and f"{8 - len(starts)} lost" in output
        assert all(len(start.demonstrations) == 6 for start in starts)
        line = [*SIMULATE, "--starts", tmp_path / "starts"]
        with pytest.raises(UserError, match="no plan"):
            written(*line, out=tmp_path / "out")
        server.answer, server.requests = lambda each: "DONE" if len(each["messages"]) > 2 else "```\ndf\n```", []
        episodes = written(*line, "--agent", server.url, "--agent-model", "a", out=tmp_path / "out")
    assert [each.task for each in episodes] == [start.task for start in starts]
    assert "big.log" in model.questions[0].trajectory.instruction
    assert "A full disk" in str(server.requests) and "big.log" not in str(server.requests)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("record terminal --starts few.jsonl", "need --model"),
        ("record mine --model m", "has no explorer"),
        ("record mcp --model m --starts few.jsonl", "is a terminal episode"),
        ("record terminal --model m --starts few.jsonl --actions few.jsonl", "pass one of them"),
        ("record terminal --model m --actions few.jsonl --set faults=1", "--set concerns"),
        ("record terminal --model m --control eror", "no control named"),
        ("record terminal --world w", "record search"),
        ("record search --world few.jsonl", "not a sound world"),
        ("scale few.jsonl --writer-model w", "needs both"),
        ("export few.jsonl missing", "cannot read missing"),
    ],
)
def test_mistakes_are_explained_and_write_nothing(line, message, model, few, monkeypatch):
    monkeypatch.chdir(few.parent)
    with pytest.raises(UserError, match=message):
        run(*line.split(), "--out", "out")
    assert list(few.parent.iterdir()) == [few]
