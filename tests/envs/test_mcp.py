import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from nextstate.data.actions import tool_action
from nextstate.envs.mcp.config import read_servers
from nextstate.envs.mcp.explorer import WORK
from nextstate.envs.mcp.results import result_text
from nextstate.envs.mcp.structured import structured
from nextstate.envs.real import EnvironmentFailed
from nextstate.errors import UserError

NOTES = {"command": sys.executable, "args": [str(Path(__file__).with_name("notes_server.py"))]}


@pytest.fixture
def servers(tmp_path):
    def write(**servers):
        (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
        return tmp_path / "mcp.json"

    return write


def test_reference_servers_share_a_folder_fail_for_real_and_start_clean(start):
    mcp = start("mcp")
    write, read = (
        tool_action("write_file", path=f"{WORK}/a", content="hi"),
        tool_action("read_text_file", path=f"{WORK}/a"),
    )
    mcp.set_fault("read_only", True)
    assert "EACCES" in mcp.step(write) and mcp.failed
    mcp.set_fault("read_only", False)
    mcp.step(write)
    assert "\ta\n" in mcp.step(tool_action("git_status", repo_path=WORK))
    mcp.set_fault("dead_filesystem", True)
    assert "Connection closed" in mcp.step(read) and mcp.failed
    mcp.set_fault("dead_filesystem", False)
    assert mcp.step(read) == "hi" and not mcp.failed
    mcp.step(tool_action("create_entities", entities=[{"name": "Ada", "entityType": "person", "observations": []}]))
    mcp.reset(1)
    assert "ENOENT" in mcp.step(read)
    assert "Ada" not in mcp.step(tool_action("read_graph"))


def test_the_reference_servers_structured_results_follow_from_their_text(start, monkeypatch):
    results = []
    monkeypatch.setattr(
        "nextstate.envs.mcp.connection.result_text", lambda raw: results.append(raw) or result_text(raw)
    )
    mcp = start("mcp")
    schemas = mcp.reset().meta["output_schemas"]
    calls = {
        "write_file": {"path": f"{WORK}/a", "content": '{"content": 1}'},
        "read_text_file": {"path": f"{WORK}/a"},
        "list_directory": {"path": WORK},
        "create_entities": {"entities": [{"name": "Ada", "entityType": "person", "observations": []}]},
        "read_graph": {},
        "delete_entities": {"entityNames": ["Ada"]},
    }
    for name, arguments in calls.items():
        text = mcp.step(tool_action(name, **arguments))
        assert structured(text, schemas[name]) == results[-1]["structuredContent"] is not None, name


def test_a_users_server_needs_the_flag_and_offers_only_allowed_tools(record, servers):
    arguments = ["mcp", "--episodes", 4, "--set", f"servers={servers(notes=NOTES)}", "--set", 'tools=["put", "get"]']
    with pytest.raises(UserError, match="--allow-changes"):
        record(*arguments)
    trajectories = record(*arguments, "--allow-changes")
    assert [tool["name"] for tool in trajectories[0].tools] == ["put", "get"]
    assert trajectories[0].meta["versions"] == {"notes": "1.2"}
    turns = [turn for trajectory in trajectories for turn in trajectory.turns]
    assert {"stateful", "error"} <= {tag for turn in turns for tag in turn.tags}
    assert not any(turn.verifier for turn in turns), "a replay would make each change twice"


def test_http_and_stdio_servers_together(start, servers, monkeypatch):
    monkeypatch.setenv("SUPPLY", "ink")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        process = subprocess.Popen(
            [sys.executable, *NOTES["args"], str(listener.fileno())], pass_fds=[listener.fileno()]
        )
    try:
        path = servers(far={"url": url}, near=NOTES | {"env": {"NOTES_SUPPLY": "${SUPPLY}"}})
        mcp = start("mcp", servers=path, tools=["far__put", "far__get", "near__get", "near__crash"])
        mcp.step(tool_action("far__put", key="a", text="over http"))
        assert mcp.step(tool_action("far__get", key="a")) == "over http"
        assert mcp.step(tool_action("near__get", key="a")) and mcp.failed
        assert mcp.step(tool_action("far__crash")) == "Error: unknown tool far__crash"
        with pytest.raises(EnvironmentFailed, match=r"(?s)near stopped answering.*out of ink"):
            mcp.step(tool_action("near__crash"))
    finally:
        process.kill()
        process.wait()


def test_a_result_that_breaks_its_output_schema_is_an_observation(start, servers):
    assert start("mcp", servers=servers(notes=NOTES)).step(tool_action("count")) == "many"


def test_a_server_that_does_not_start_is_quoted(start, servers):
    with pytest.raises(EnvironmentFailed, match=r"broken did not start.*no licence"):
        start("mcp", servers=servers(broken={"command": "sh", "args": ["-c", "echo no licence >&2"]}))


@pytest.mark.parametrize(
    ("entries", "message"),
    [({}, "names no server"), ({"a": {}}, "mcpServers.a: give either"), ({"a": {"command": "absent"}}, "cannot find")],
)
def test_a_bad_configuration_is_explained(start, servers, entries, message):
    with pytest.raises(UserError, match=message):
        start("mcp", servers=servers(**entries))


def test_a_configuration_may_start_with_a_byte_order_mark(servers):
    path = Path(servers(far={"url": "http://localhost/mcp"}))
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert list(read_servers(path)) == ["far"]
