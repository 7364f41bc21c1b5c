"""The stored index: built once, rebuilt when it must be, and added to."""

import json
import shutil
import subprocess
import sys

import pytest

from nextstate.data.actions import tool_action as call
from nextstate.data.pools import task_hash
from nextstate.data.trajectory import Trajectory, Turn, write_trajectories
from nextstate.errors import UserError
from nextstate.grounding import logs as module
from nextstate.grounding.answers import Grounding
from nextstate.grounding.logs import Logs
from tests.grounding.desk import TOOLS, episodes, play


def weather(city, sky):
    turn = Turn(action=call("weather", city=city), observation=json.dumps({"city": city, "sky": sky}))
    return Trajectory(id=city, domain="mcp", task=f"Visit {city}", turns=[turn])


def sky(logs, city):
    return play(Grounding(logs), [call("weather", city=city)])[0].observation


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """The folders in which an index was built."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folders, build = [], module.build_index
    monkeypatch.setattr(module, "build_index", lambda *given: (folders.append(given[1]), build(*given)))
    return folders


def test_the_index_is_built_once_and_again_when_the_logs_change(tmp_path, builds):
    path = tmp_path / "logs" / "a.jsonl"
    write_trajectories(path, [weather("Oslo", "snow")])
    first, second = Logs.open([path.parent]), Logs.open([path.parent])
    assert len(builds) == 1 and first.fingerprint == second.fingerprint
    write_trajectories(path.with_name("b.jsonl"), [weather("Lima", "mist")])
    third = Logs.open([path.parent])
    assert len(builds) == 2 and third.fingerprint != first.fingerprint
    assert "mist" in sky(third, "Lima") and "snow" in sky(first, "Oslo")


def test_other_tools_logs_are_read_and_the_index_may_lie_among_them(tmp_path, builds):
    messages = [
        {"role": "user", "content": "Weather?"},
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "snow"},
    ]
    (tmp_path / "chat.json").write_text(json.dumps({"messages": messages}))
    for _ in range(2):
        logs = Logs.open([tmp_path], tmp_path / "index")
    assert len(builds) == 1 and sky(logs, "Oslo") == "snow"
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    assert logs.tools == [{"name": "weather", "parameters": schema}]


def test_a_stored_index_can_be_moved_and_outlives_its_version(tmp_path, builds):
    Logs.build([weather("Oslo", "snow")], tmp_path / "index")
    moved = shutil.move(tmp_path / "index", tmp_path / "é ? #1")
    assert "snow" in sky(Logs.open([moved]), "Oslo") and len(builds) == 1
    (moved / "index.json").write_text('{"version": 0, "sources": ""}')
    assert "snow" in sky(Logs.load(moved), "Oslo") and len(builds) == 2


def test_a_damaged_index_is_built_again(tmp_path, builds):
    write_trajectories(tmp_path / "a.jsonl", [weather("Oslo", "snow")])
    Logs.open([tmp_path / "a.jsonl"], tmp_path / "index")
    (tmp_path / "index" / "turns.sqlite").write_text("cut short")
    assert "snow" in sky(Logs.load(tmp_path / "index"), "Oslo")
    assert "snow" in sky(Logs.open([tmp_path / "a.jsonl"], tmp_path / "index"), "Oslo")


def test_mistakes_are_named_and_lose_nothing(tmp_path, builds):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        Logs.build([weather("Oslo", "snow")], tmp_path)
    with pytest.raises(UserError, match="no episode"):
        Logs.open([tmp_path])
    with pytest.raises(UserError, match="no such file"):
        Logs.open([tmp_path / "absent"])
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("start", [[], [weather("Oslo", "snow"), weather("Rome", "sun")]])
def test_an_added_episode_is_replayed(start):
    logs, episode = Logs.build(start), weather("Lima", "mist")
    before = logs.fingerprint
    assert "mist" not in sky(logs, "Lima")
    logs.add(episode)
    episode.turns += weather("Baku", "wind").turns
    logs.add(episode)
    assert "mist" in sky(logs, "Lima") and "wind" in sky(logs, "Baku")
    assert (logs.episodes, logs.turns) == (len(start) + 1, len(start) + 2) and logs.fingerprint != before
    assert [(each.episode, each.turn) for each in logs.nearest(episode, 1, 1)] == [("Lima", 1)]


def test_nearest_turns_are_distinct_ordered_and_from_other_tasks(desk_logs):
    episode = episodes(1, seed=0)[0]
    for number, turn in enumerate(episode.turns):
        assert desk_logs.nearest(episode, number, 1)[0].nearness == 1
        found = desk_logs.nearest(episode, number, 5, exclude_task=task_hash(episode))
        assert len({(each.action, each.observation) for each in found}) == len(found) > 0
        assert [each.nearness for each in found] == sorted((each.nearness for each in found), reverse=True)
        assert episode.id not in {each.episode for each in found}
        assert json.loads(found[0].action)["name"] == json.loads(turn.action)["name"]


def test_starts_tools_and_examples(desk_logs):
    assert desk_logs.tools == desk_logs.starts["mcp"].tools == TOOLS
    assert len({json.loads(action)["name"] for action in desk_logs.example_actions(4)}) == 4


def test_torch_is_not_imported():
    code = "from tests.grounding.desk import *; from nextstate.grounding.answers import *; import sys\n"
    code += "play(Grounding(Logs.build(episodes(4, 0))), ['x'])\n"
    code += "assert 'lightgbm' in sys.modules and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_added_turn_is_trusted_over_logs_that_disagree():
    def roll(number):
        return Trajectory(id=str(number), domain="mcp", turns=[Turn(action=call("roll"), observation=str(number))])

    logs = Logs.build(map(roll, range(50)))
    assert Grounding(logs).answer(roll(99), 0).confidence < 0.1
    logs.add(roll(99))
    answer = Grounding(logs).answer(roll(99), 0)
    assert (answer.observation, answer.source) == ("99", "recorded") and answer.confidence > 0.9
