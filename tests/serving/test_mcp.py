import asyncio
import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from mcp import Client, MCPError, StdioServerParameters

from nextstate.data.actions import tool_action
from nextstate.data.trajectory import Trajectory, Turn, write_trajectories
from nextstate.envs.mcp.structured import structured
from nextstate.envs.registry import make_environment
from nextstate.errors import UserError
from nextstate.serving.episodes import EpisodeOptions
from nextstate.serving.toolset import read_toolset
from tests.chat_server import ChatServer
from tests.scripted import Scripted
from tests.serving.servers import NOTES, Stalling, example, new_episode, serve_command, serving, until

DEFAULTS = EpisodeOptions(domain="mcp", tools=NOTES)


def notes(trajectory):
    texts = [json.loads(turn.action)["arguments"].get("text", "") for turn in trajectory.turns]
    return {"untagged": None, "refused": "Error: no room"}.get(texts[-1], ",".join(texts))


async def add(client, text):
    return (await client.call_tool("add_note", {"text": text})).content[0].text


def held(http):
    return http.get("/v1/status").json()["episodes"]


@pytest.fixture(scope="module")
def model():
    return Stalling(notes)


@pytest.fixture(scope="module")
def http(model):
    with serving(model, defaults=DEFAULTS, mcp=True) as client:
        yield client


@pytest.fixture
def remote(tmp_path):
    """The manual's files, and a model's server whose observations are the prompts that it was sent."""
    (tmp_path / "tools.json").write_text(json.dumps(NOTES))

    def answer(request):
        said = [message["content"] for message in request["messages"] if message["role"] != "assistant"]
        return f"<predicted_observation>{json.dumps(said).replace('<', '(')}</predicted_observation>"

    with ChatServer(answer) as server:
        yield lambda words: [server.url if each == "runs/mine" else each for each in words] + ["--model-name", "m"]


def test_each_session_has_an_episode_which_ends_with_it(http):
    async def run():
        async with Client(f"{http.url}/mcp") as one, Client(f"{http.url}/mcp", mode="legacy") as other:
            offered = (await one.list_tools()).tools
            assert [(tool.name, tool.description, tool.input_schema) for tool in offered] == [
                ("add_note", "Keep a note.", NOTES[0]["parameters"]),
                ("list_notes", None, {"type": "object"}),
            ]
            assert [await add(one, "a"), await add(other, "b"), await add(one, "é")] == ["a", "b", "a,é"]
            assert held(http) == before + 2
            together = await asyncio.gather(*(add(other, "c") for _ in range(3)))
            assert sorted(together) == ["b,c", "b,c,c", "b,c,c,c"]

    before = held(http)
    asyncio.run(run())
    until(lambda: held(http) == before)


def test_a_tools_error_is_a_result_and_the_simulators_own_is_not(http):
    async def run():
        async with Client(f"{http.url}/mcp") as client:
            with pytest.raises(MCPError, match="Unknown tool: other"):
                await client.call_tool("other")
            with pytest.raises(MCPError, match="gave no observation"):
                await add(client, "untagged")
            result = await client.call_tool("add_note", {"text": "a"})
            assert (result.content[0].text, result.is_error) == ("a", False)
            assert (await client.call_tool("add_note", {"text": "refused"})).is_error

    asyncio.run(run())


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_named_episode_outlives_its_clients_and_a_cancelled_call_frees_its_work(http, model, mode):
    episode = new_episode(http)
    model.stalled.clear()

    async def run(text):
        async with Client(episode.replace("/v1/episodes", f"{http.url}/mcp"), mode=mode) as client:
            assert (client.protocol_version == "2026-07-28") == (mode == "auto")
            if not model.stalled:
                stalling = asyncio.create_task(add(client, "stall"))
                await asyncio.to_thread(until, lambda: model.stalled)
                stalling.cancel()
                await asyncio.to_thread(until, model.stalled[0].cancelled)
            return await add(client, text)

    assert [asyncio.run(run(text)) for text in "ab"] == ["a", "a,b"]
    assert [turn["action"] for turn in http.get(episode).json()["turns"]] == [
        tool_action("add_note", text=text) for text in "ab"
    ]


def test_closing_a_session_frees_its_call(http, model):
    def send(method, params, **headers):
        message = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
        return http.post("/mcp", json=message, headers={"Accept": "application/json, text/event-stream", **headers})

    model.stalled.clear()
    greeting = {"protocolVersion": "2025-03-26", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    session = {"mcp-session-id": send("initialize", greeting).headers["mcp-session-id"]}
    assert http.get(f"/v1/episodes/{session['mcp-session-id']}").json()["turns"] == []
    with ThreadPoolExecutor() as threads:
        threads.submit(send, "tools/call", {"name": "add_note", "arguments": {"text": "stall"}}, **session)
        until(lambda: model.stalled)
        http.delete("/mcp", headers=session)
        until(model.stalled[0].cancelled)


def test_sessions_are_limited_and_one_that_expired_never_starts_afresh():
    async def run(http):
        async with Client(f"{http.url}/mcp") as client:
            await add(client, "a")
            with pytest.RaisesGroup(pytest.RaisesExc(MCPError, match="--max-episodes"), flatten_subgroups=True):
                async with Client(f"{http.url}/mcp"):
                    pass
            await asyncio.to_thread(until, lambda: not held(http))
            with pytest.raises(MCPError, match="idle"):
                await add(client, "b")

    with serving(Scripted(notes), defaults=DEFAULTS, mcp=True, episodes=1, idle_seconds=2) as http:
        assert (http.post("/mcp", json={}).is_client_error, held(http)) == (True, 0)
        asyncio.run(run(http))


def test_the_manuals_stdio_line_serves_our_own_mcp_environment_and_a_legacy_client(remote, tmp_path):
    config = json.loads(example("mcpServers"))
    server = config["mcpServers"]["notes"]
    server |= {"command": sys.executable, "args": ["-m", "nextstate", *remote(server["args"])], "cwd": str(tmp_path)}
    (tmp_path / "servers.json").write_text(json.dumps(config))
    actions = [tool_action("add_note", text=text) for text in "ab"]
    with make_environment("mcp", servers=tmp_path / "servers.json") as environment:
        assert environment.reset().tools[0] == NOTES[0]
        system, *seen = json.loads([environment.step(action) for action in actions][-1])
    assert (seen, "Keep a note." in system) == (actions, True)

    async def run():
        async with Client(StdioServerParameters(**server), mode="legacy") as client:
            return json.loads(await add(client, "a"))[1:]

    assert asyncio.run(run()) == actions[:1]


def test_the_manuals_http_server_has_hidden_state_and_controls(remote, tmp_path, capsys):
    async def run():
        async with Client(f"{url}/mcp") as client:
            return [await add(client, str(number)) for number in range(20)][-1]

    with serve_command(*remote(shlex.split(example("--hidden-state"))[1:]), cwd=tmp_path) as url:
        system, *actions = json.loads(asyncio.run(run()))
        exec(example("from mcp import", url), {})
    assert "There are three notes." in system
    assert 0 < sum("(instruction>" in action for action in actions) < 10
    assert "No notes." in capsys.readouterr().out


def wrapping(kind, **more):
    return {"type": "object", "properties": {"result": {"type": kind, **more}}, "required": ["result"]}


@pytest.mark.parametrize(
    ("text", "schema", "result"),
    [
        ("3", wrapping("string"), "3"),
        ("3", wrapping("integer"), 3),
        ('{"result": 3}', wrapping("integer"), 3),
        ('{"a": 1}', wrapping("object"), {"a": 1}),
        ('{\n"a": 1}\n{"a": 2}', wrapping("array"), [{"a": 1}, {"a": 2}]),
        ("1\n2", wrapping("array", items={"type": "string"}), ["1", "2"]),
        ("", wrapping("array"), []),
        ("three", wrapping("integer"), None),
        ("3", wrapping("no such type"), None),
        ("3", {"$ref": "#/$defs/missing"}, None),
    ],
)
def test_a_structured_result_is_read_from_the_text(text, schema, result):
    assert structured(text, schema) == (None if result is None else {"result": result})


def test_a_result_fits_its_output_schema_or_is_refused_and_forgotten():
    async def run(http):
        async with Client(f"{http.url}/mcp") as client:
            assert (await client.list_tools()).tools[0].output_schema == wrapping("integer")
            with pytest.raises(MCPError, match="does not fit its output schema: 'many'"):
                await add(client, "many")
            assert (await client.call_tool("add_note", {"text": "3"})).structured_content == {"result": 3}
            failed = await client.call_tool("add_note", {"text": "refused"})
            assert (failed.is_error, failed.structured_content) == (True, None)

    defaults = EpisodeOptions(domain="mcp", tools=[NOTES[0] | {"output_schema": wrapping("integer")}])
    with serving(Scripted(notes), defaults=defaults, mcp=True) as http:
        asyncio.run(run(http))


def test_output_schemas_are_offered_unless_logs_show_that_the_text_lacks_the_object(tmp_path):
    turns = [Turn(action=tool_action(name), observation=text) for name, text in [("a", "3"), ("b", "Found three.")]]
    turns.append(Turn(action=tool_action("a"), observation="Error: busy"))
    meta = {"output_schemas": dict.fromkeys("ab", wrapping("integer"))}
    write_trajectories(tmp_path / "logs.jsonl", [Trajectory(id="x", domain="mcp", meta=meta, turns=turns)])
    assert read_toolset(str(tmp_path / "logs.jsonl")).outputs == {"a": wrapping("integer"), "b": None}

    (tmp_path / "tools.json").write_text(json.dumps([WIRE]))
    toolset = read_toolset(str(tmp_path / "tools.json"))
    assert toolset.start(trained_here=False).tools == [TOOL | {"output_schema": SCHEMA}]
    assert toolset.start(trained_here=True).tools == [TOOL]


SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOL = {"name": "add", "description": "Add.", "parameters": SCHEMA}
WIRE = {"name": "add", "description": "Add.", "inputSchema": SCHEMA | {"$schema": "x"}, "outputSchema": SCHEMA}


@pytest.mark.parametrize(
    "content",
    [
        [TOOL],
        WIRE,
        {"tools": [WIRE], "nextCursor": None},
        {"jsonrpc": "2.0", "id": 1, "result": {"tools": [WIRE]}},
        [{"type": "function", "function": TOOL}],
        [{"name": "add", "description": "Add.", "input_schema": SCHEMA}],
        [{"functionDeclarations": [TOOL]}],
    ],
)
def test_schemas_are_read_in_every_vendors_form(content, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(content, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert read_toolset(str(tmp_path / "tools.json")).tools == [TOOL]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[{"name": "a"},\n{"description": "b"}]', r"tools.json:2: a tool has no `name`"),
        ('[{"name": "a"},\n{"name": "a", "description": "b"}]', "tools.json:2: two different tools"),
        ('[{"name": "a"},\n{"name": ', "tools.json:2: not valid JSON"),
        ('[{"inputSchema": {}}]', "tools.json:1: a tool has no `name`"),
        ("// tools", "tools.json:1: not valid JSON[^`]*$"),
        ('[{"name": ""}]', "tools.json: tools: a tool has"),
        ('[{"name": "a", "parameters": 3}]', "tools.json: tools: a tool has"),
        ('{"mcpServers": {}}', "nextstate record mcp"),
        ('{"id": "a", "domain": "d", "version": 1, "turns": [{"action": "ls", "observation": ""}]}', "no tool calls"),
    ],
)
def test_a_bad_file_of_tools_is_named(text, said, tmp_path):
    (tmp_path / "tools.json").write_text(text)
    with pytest.raises(UserError, match=said):
        read_toolset(str(tmp_path / "tools.json"))


def test_trajectories_give_tools_a_start_and_examples(tmp_path):
    def turn(tool, observation, **arguments):
        return Turn(action=tool_action(tool, **arguments), observation=observation)

    declared = [turn("add", "Error: no text"), turn("add", "kept", text="a"), turn("add", "again"), turn("typo", "?")]
    bare = [turn("find", "x" * 5000, query="a", limit=1), turn("find", "none", query="b"), turn("find", "Error", q=1)]
    logs = [
        Trajectory(id="a", domain="notes", initial_state="empty", tools=[TOOL], turns=declared),
        Trajectory(id="b", domain="notes", turns=bare),
    ]
    write_trajectories(tmp_path / "logs.jsonl", logs)
    found = read_toolset(str(tmp_path / "logs.jsonl")).options
    properties = {"query": {"type": "string"}, "limit": {"type": "number"}}
    inferred = {"name": "find", "parameters": {"type": "object", "properties": properties, "required": ["query"]}}
    assert (found.tools, found.domain, found.initial_state) == ([TOOL, inferred], "notes", "empty")
    assert found.demonstrations == [declared[1], bare[1]]
    assert read_toolset(str(tmp_path), examples=0).options.demonstrations == []


def test_real_logs_give_their_tools(shared_data):
    found = read_toolset(str(shared_data / "corpora/tools-tau-bench.jsonl.gz")).options
    schemas = {tool["name"]: tool["parameters"] for tool in found.tools}
    assert schemas["get_user_details"]["required"] == ["user_id"]
    assert len(found.demonstrations) > 10
