"""The SDK's real client, through `nextstate proxy`, to a real server."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from mcp import Client, StdioServerParameters

from nextstate.data.actions import tool_action
from nextstate.data.trajectory import read_trajectories

NOTES = [sys.executable, str(Path(__file__).with_name("notes_server.py"))]
CALLS = [("put", {"key": "a", "text": "é"}), ("get", {"key": "a"}), ("get", {"key": "b"})]
# A server that shows which bytes it got: it answers each call with the call's own line.
ECHO = """import json, sys
for line in sys.stdin:
    if '"id"' in line:
        result = {"content": [{"type": "text", "text": line}]}
        print(json.dumps({"id": json.loads(line)["id"], "result": result, "extra": 1}), flush=True)
    else:
        print(line, end="", flush=True)
"""


def proxy(out, *arguments):
    return [sys.executable, "-m", "nextstate", "proxy", "--out", str(out), *arguments]


def session(command, mode="auto"):
    """The tools that a client sees, each call's text and error flag, and the output schemas and objects."""

    async def talk():
        parameters = StdioServerParameters(command=command[0], args=command[1:], env=dict(os.environ))
        async with Client(parameters, mode=mode) as client:
            listed = (await client.list_tools()).tools
            results = [await client.call_tool(*call) for call in CALLS]
            return (
                {tool.name: tool.input_schema for tool in listed},
                [(result.content[0].text, bool(result.is_error)) for result in results],
                {tool.name: tool.output_schema for tool in listed},
                [result.structured_content for result in results],
            )

    return anyio.run(talk)


def saved(out):
    return [trajectory for path in sorted(out.glob("*.jsonl")) for trajectory in read_trajectories(path)]


@pytest.fixture(scope="module")
def direct():
    return session(NOTES)


def check(trajectory, seen):
    assert {tool["name"]: tool["parameters"] for tool in trajectory.tools} == seen[0]
    assert [turn.action for turn in trajectory.turns] == [tool_action(name, **given) for name, given in CALLS]
    assert [(turn.observation, "error" in turn.tags) for turn in trajectory.turns] == seen[1]
    assert trajectory.initial_state == "Servers: notes."
    assert (trajectory.meta["output_schemas"], seen[3][1]) == (seen[2], {"result": "é"})


def test_a_stdio_session_is_unchanged_recorded_and_replays_from_its_log(direct, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    out = tmp_path / "logs"
    assert session(proxy(out, "--", *NOTES)) == direct
    check(*saved(out), direct)
    assert session([sys.executable, "-m", "nextstate", "serve", "none", "--logs", str(out), "--stdio"]) == direct


def test_an_http_session_in_either_protocol_era(direct, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server = subprocess.Popen([*NOTES, str(listener.fileno())], pass_fds=[listener.fileno()])
    try:
        for mode in ("legacy", "auto"):
            assert session(proxy(tmp_path / mode, "--url", url), mode) == direct
            check(*saved(tmp_path / mode), direct)
    finally:
        server.kill()
        server.wait()
    ping = '{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n'
    ended = subprocess.run(proxy(tmp_path, "--url", url), input=ping, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1 and "stopped answering" in ended.stderr and "Traceback" not in ended.stderr


def test_bytes_pass_unchanged_and_a_killed_proxy_has_saved_its_turns_redacted(tmp_path):
    call = '{"id":"x",  "method":"tools/call","params":{"name":"mail","arguments":{"to":"ann@corp.io"}}}\n'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(proxy(tmp_path, "--", sys.executable, "-c", ECHO), **pipes) as process:
        process.stdin.write("not JSON\n" + call)
        process.stdin.flush()
        assert process.stdout.readline() == "not JSON\n"
        reply = json.loads(process.stdout.readline())
        process.send_signal(signal.SIGKILL)
    assert reply["extra"] == 1 and reply["result"]["content"][0]["text"] == call
    [trajectory] = saved(tmp_path)
    assert len(trajectory.turns) == 1 and b"ann@" not in trajectory.to_line()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "name one server"), (["--", "absent"], "cannot start"), (["--", "sh", "-c", "exit 3"], "status 3")],
)
def test_a_server_that_does_not_run_is_explained(tmp_path, arguments, message):
    ended = subprocess.run(proxy(tmp_path, *arguments), input="", capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1 and message in ended.stderr and not ended.stdout
