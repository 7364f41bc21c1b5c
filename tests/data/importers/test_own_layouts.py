"""Logs in a layout of the user's own: the structure that is printed, `--path`, and plug-ins."""

import json
import re
from pathlib import Path

import pytest

from nextstate.data.importers.reader import all_formats
from nextstate.errors import UserError
from tests.data.importers import logs
from tests.data.importers.logs import pairs

RUNS = {
    "runs": [
        {"goal": "one", "log": [{"cmd": "ls", "out": {"text": "hunter2"}}, {"note": "thinking"}, {"cmd": "pwd"}]},
        {"goal": "two", "log": [{"cmd": "id", "out": {"text": ""}}]},
    ]
}
PATHS = {"episodes": "runs", "task": "goal", "steps": "log", "action": "cmd", "observation": "out.text"}


def test_an_unknown_file_shows_its_structure_and_no_values(load):
    with pytest.raises(UserError) as caught:
        load([RUNS])
    said = str(caught.value)
    assert "  runs[].log[].out.text: text\n" in said and "--path steps=" in said
    assert "hunter2" not in said and "--column" not in said
    with pytest.raises(UserError, match=r"nearest format is langsmith: .*inputs, outputs, but not run_type"):
        load([{"id": "a", "parent_run_id": None, "inputs": {}, "outputs": {}}])
    with pytest.raises(UserError, match=r"  \*\.cmd: text"):
        load([{"run1": {"cmd": "ls"}, "run2": {"cmd": "id"}}])


def test_paths_lead_to_episodes_steps_and_fields(load):
    found = load([RUNS], paths=PATHS)
    assert [(item.task, pairs(item)) for item in found] == [("one", [("ls", "hunter2")]), ("two", [("id", "")])]
    assert found[0].domain == "terminal"
    assert load.tally.dropped == {"actions with no observation": 1} and load.tally.ignored == {"`{note}` steps": 1}


def test_a_stream_of_events_is_grouped_and_paired_by_id(load):
    events = [
        {"run": 1, "ref": "a", "tool": "get", "with": {"k": 1}},
        {"run": 2, "ref": "a", "tool": "put"},
        {"run": 1, "ref": "b", "tool": "get", "with": {"k": 2}},
        {"run": 1, "ref": "b", "got": "two"},
        {"run": 2, "ref": "a", "got": {"ok": True}},
        {"run": 1, "ref": "a", "got": "one"},
    ]
    first, second = load(
        events, paths={"id": "run", "call_id": "ref", "name": "tool", "arguments": "with", "observation": "got"}
    )
    assert [(json.loads(action)["arguments"], seen) for action, seen in pairs(first)] == [
        ({"k": 1}, "one"),
        ({"k": 2}, "two"),
    ]
    assert pairs(second) == [('{"name": "put", "arguments": {}}', '{"ok": true}')]


def test_a_path_to_chat_messages(load):
    [chat] = logs.anthropic([("a", "A")])
    [trajectory] = load([{"deep": {"down": {"here": chat["messages"]}}}], paths={"messages": "deep.down.here"})
    assert (trajectory.task, pairs(trajectory)) == ("the goal", pairs(load([chat])[0]))


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ({"step": "log"}, "The names: episodes"),
        (PATHS | {"steps": "log["}, "not valid JMESPath"),
        ({"steps": "log", "action": "cmd"}, "give --path observation"),
        (PATHS | {"steps": "logs"}, r"(?s)expressions find nothing.*runs\[\].log"),
        (PATHS | {"steps": "goal"}, "must give a list, not text"),
        (PATHS | {"action": "abs(cmd)"}, "--path action fails here"),
    ],
)
def test_mistakes_in_paths_are_named(load, paths, message):
    with pytest.raises(UserError, match=message):
        load([RUNS], paths=paths)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(module, code):
        (site := tmp_path / "site" / "mine-1.dist-info").mkdir(parents=True)
        (site / "METADATA").write_text("Name: mine\nVersion: 1\n")
        (site / "entry_points.txt").write_text(f"[nextstate.importers]\nmine = {module}:FORMAT\n")
        (site.parent / f"{module}.py").write_text(code)
        monkeypatch.syspath_prepend(site.parent)
        all_formats.cache_clear()

    yield install
    all_formats.cache_clear()


def test_the_manuals_plug_in_works(load, install):
    manual = (Path(__file__).parents[3] / "docs/importing.md").read_text()
    install("my_importer", re.search(r"```python\n(.*?)```", manual, re.S)[1])
    [trajectory] = load([{"goal": "g", "my_calls": [{"tool": "get", "args": {"k": 1}, "reply": "ann@corp.io"}]}])
    assert (trajectory.source, trajectory.task) == ("my-agent", "g")
    assert trajectory.turns[0].observation.endswith("@redacted.example")


def test_a_broken_plug_in_is_named(load, install):
    install("broken_importer", "import absent")
    with pytest.raises(UserError, match="plug-in broken_importer:FORMAT"):
        load([RUNS])
