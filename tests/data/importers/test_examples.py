"""Small logs with the structure of real ones, and the cases of each tool's schema that they leave out."""

import json
import sys
from importlib import import_module
from pathlib import Path

import pytest

from nextstate.data.importers.binary import zstd
from nextstate.data.importers.episode import HARNESS, NOT_SAVED, ORPHANED, UNANSWERED, UNREADABLE
from nextstate.errors import UserError
from tests.data.importers import logs
from tests.data.importers.logs import pairs

EXAMPLES = Path(__file__).with_name("examples")
EXPECTED = json.loads((EXAMPLES / "expected.json").read_text())
zipfile = import_module("zipfile" if sys.version_info >= (3, 14) else "backports.zstd.zipfile")
USER = {"role": "user", "content": "the goal"}


def calls(trajectory):
    return [(*json.loads(turn.action).values(), turn.observation) for turn in trajectory.turns]


@pytest.mark.parametrize("name", EXPECTED)
def test_each_example_gives_its_turns(load, name):
    for trajectory, turns in zip(load(EXAMPLES / name), EXPECTED[name], strict=True):
        assert trajectory.task.startswith(("How many", "Read both", "What is"))
        for turn, expected in zip(trajectory.turns, turns, strict=True):
            assert expected["action_has"] in turn.action and turn.observation == expected["observation"]
            assert "think>" not in turn.action


def test_parquet_pads_no_tool_schema(load):
    [trajectory] = load(EXAMPLES / "parquet-struct-arguments.parquet")
    assert len(trajectory.tools) == 2 and "null" not in json.dumps(trajectory.tools)


def test_responses_items_of_every_kind(load):
    shell = [{"stdout": "a", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
    output = [
        {"type": "mcp_list_tools", "id": "l", "tools": []},
        {"type": "mcp_call", "id": "m", "name": "ask", "arguments": '{"q": 1}', "output": "told", "error": None},
        {"type": "mcp_call", "id": "n", "name": "ask", "arguments": "{}", "output": None, "error": "down"},
        {"type": "function_call", "call_id": "late", "name": "slow", "namespace": "jobs", "arguments": "{}"},
        {"type": "local_shell_call", "id": "x", "call_id": "s", "action": {"command": ["ls"]}},
        {"type": "local_shell_call_output", "id": "s", "output": "a"},
        {"type": "compaction", "encrypted_content": "AAAA"},
        {"type": "shell_call", "call_id": "t", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "t", "output": shell},
        {"type": "computer_call", "call_id": "c", "action": {"type": "screenshot"}},
        {"type": "computer_call_output", "call_id": "c", "output": {"type": "computer_screenshot", "image_url": "AA"}},
        {"type": "image_generation_call", "id": "i", "result": "AAAA"},
        {"type": "web_search_call", "action": {"query": "q"}},
        {"type": "function_call_output", "call_id": "late", "output": [{"type": "input_text", "text": "done"}]},
    ]
    [trajectory] = load([{"input": "the goal", "output": output}])
    assert trajectory.task == "the goal" and calls(trajectory) == [
        ("ask", {"q": 1}, "told"),
        ("ask", {}, "down"),
        ("jobs__slow", {}, "done"),
        ("local_shell", {"command": ["ls"]}, "a"),
        ("shell", {"commands": ["ls"]}, json.dumps(shell)),
        ("computer", {"type": "screenshot"}, "[image]"),
        ("image_generation", {}, "[image]"),
    ]
    assert load.tally.dropped == {NOT_SAVED: 1} and load.tally.ignored["`compaction` items"] == 1


@pytest.mark.parametrize(
    ("asked", "answered"),
    [
        ({"name": "f", "payload": {"k": 1}}, {"content": "A"}),
        ({"name": "f", "arguments": {}}, {"data": "A"}),
        ({"name": "", "arguments": {}}, {"content": "A"}),
    ],
)
def test_a_field_that_is_not_known_is_never_read_as_empty(load, asked, answered):
    plain = {"id": "b", "name": "g"}
    as_messages = [{"role": "assistant", "tool_calls": [asked | {"id": "a"}, plain]}]
    as_messages += [{"role": "tool", "tool_call_id": "a"} | answered, {"role": "tool", "tool_call_id": "b"}]
    uses = [{"type": "tool_use", **call} for call in (asked | {"id": "a"}, plain)]
    results = [{"type": "tool_result", "tool_use_id": "a"} | answered, {"type": "tool_result", "tool_use_id": "b"}]
    for messages in (as_messages, [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]):
        assert calls(load([{"messages": messages}])[0]) == [("g", {}, "")] and load.tally.dropped == {UNREADABLE: 1}


def test_a_cut_history_gives_its_first_result_to_no_later_call(load):
    asked = {"role": "assistant", "tool_calls": [logs.openai_call("call_0", "a")]}
    assert load([{"messages": [{"role": "tool", "tool_call_id": "call_0", "content": "old"}, asked]}]) == []
    assert load.tally.dropped[ORPHANED] == load.tally.dropped[UNANSWERED] == 1


def test_a_call_that_the_harness_refused_is_no_turn(load):
    refusals = {
        logs.claude_code: "Permission to use Bash with command rm -r a has been denied.",
        logs.codex: "Wall time: 2.1 seconds\naborted by user",
        logs.gemini_cli: "[Operation Cancelled] Reason: User denied execution.",
        logs.pydantic_ai: "Final result processed.",
        logs.intercode: "No bash code was found in your last response.",
    }
    for writer, refusal in refusals.items():
        [trajectory] = load(writer([("a", refusal), ("b", "Permission denied")]))
        assert [turn.observation for turn in trajectory.turns] == ["Permission denied"]
        assert load.tally.dropped == {HARNESS: 1}


def test_claude_code_marks_a_denied_call_whatever_its_text(load):
    entries = logs.claude_code([("a", "Not that file."), ("b", "B")])
    for mark in ({"toolDenialKind": "rule"}, {"tool_result_meta": [{"id": "call_0.0", "non_execution_kind": "rule"}]}):
        [trajectory] = load([*entries[:3], entries[3] | mark, *entries[4:]])
        assert [turn.observation for turn in trajectory.turns] == ["B"] and load.tally.dropped == {HARNESS: 1}


def test_tau2_names_a_call_by_the_results_id_and_lets_the_user_call_tools(load):
    messages = [
        {"role": "user", "tool_calls": [{"id": key, **logs.call_of(key)} for key in "ab"]},
        *({"role": "tool", "id": key, "content": key.upper(), "requestor": "user", "error": True} for key in "ba"),
    ]
    [trajectory] = load([{"tasks": [{"id": "1"}], "simulations": [{"messages": messages}]}])
    assert calls(trajectory) == [("lookup", {"key": "a"}, "A"), ("lookup", {"key": "b"}, "B")]


def test_an_mcp_result_is_its_text_and_a_tools_own_json_stays(load):
    image = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
    result = {"content": [{"type": "resource", "resource": {"uri": "a", "text": "A"}}, image], "isError": False}
    own = [{"content": [{"type": "text", "text": "a"}], "page": 2}, [{"type": "file", "name": "a"}], {"type": "image"}]
    [trajectory] = load(logs.openai([("a", seen) for seen in (result, json.dumps(result), *own)]))
    assert [turn.observation for turn in trajectory.turns] == ["A\n[image]"] * 2 + [json.dumps(value) for value in own]


def test_sharegpt_reasoning_that_quotes_json_and_a_call_that_is_cut_short(load):
    call = json.dumps(logs.call_of("a"))
    written = [
        f"<think>{call.replace('a', 'b')}</think><tool_call>{call}</tool_call>",
        f"I look it up.\n{call}",
        call[:-1],
    ]
    messages = [
        m for text in written for m in ({"from": "function_call", "value": text}, {"from": "observation", "value": "A"})
    ]
    assert [turn.action for turn in load([{"conversations": messages}])[0].turns] == [call, call, call[:-1]]


def test_codex_sessions_in_one_file_compressed_or_from_exec(load):
    first, second = logs.codex([("a", "A")]), logs.codex([("b", "B")])
    second[0]["payload"]["id"] = "t"
    found = load(zstd().compress(logs.lines(first + second).encode()), "rollout.jsonl.zst")
    assert [(item.id[:2], item.turns[0].observation) for item in found] == [("s-", "A"), ("t-", "B")]
    old = [{"id": "s", "timestamp": "t", "instructions": None}, {"record_type": "state"}]
    assert pairs(load(old + [line["payload"] for line in first[2:]])[0]) == pairs(found[0])
    command = {"type": "command_execution", "command": "ls", "aggregated_output": "a\n", "status": "completed"}
    events = [
        {"type": "thread.started", "thread_id": "t"},
        *({"type": f"item.{s}", "item": command} for s in ("started", "completed")),
    ]
    assert calls(load(events)[0]) == [("command_execution", {"command": "ls"}, "a\n")]


def test_gemini_cli_keeps_what_was_masked_and_drops_what_was_rewound(load):
    lines, masked = logs.gemini_cli([("a", "A"), ("b", "B"), ("c", "C")]), logs.gemini_cli([("a", "masked")])[3]
    assert [t.observation for t in load([*lines, {"$set": {"messages": [masked]}}])[0].turns] == ["A", "B", "C"]
    assert [t.observation for t in load([*lines, {"$rewindTo": "m1"}])[0].turns] == ["A"]
    assert load.tally.dropped == {"actions that the user rewound": 2}


def test_an_eval_archive_in_zstandard_and_a_zip_that_is_none(load, tmp_path):
    [log] = logs.inspect([("a", "A"), ("b", "B")])
    with zipfile.ZipFile(tmp_path / "a.eval", "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("_journal/start.json", json.dumps({"eval": log["eval"]}))
        archive.writestr("samples/1_epoch_1.json", json.dumps(log["samples"][0]))
    assert load(tmp_path / "a.eval") == load([log])
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        archive.writestr("a.json", "{}")
    with pytest.raises(UserError, match="zip archive; unpack it"):
        load(tmp_path / "logs.zip")


def test_server_tools_in_a_models_output(load):
    parts = [
        {"type": "server_tool_call", "id": "s", "name": "run", "server_tool_call": {"type": "run", "code": "1+1"}},
        {"type": "server_tool_call_response", "id": "s", "server_tool_call_response": {"type": "run", "output": "2"}},
        {"type": "server_tool_call", "id": "w", "name": "web_search", "server_tool_call": {"type": "web_search"}},
    ]
    span = logs.otlp_span(0, {"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts}])})
    assert calls(load([span])[0]) == [("run", {"code": "1+1"}, "2")] and load.tally.dropped == {UNANSWERED: 1}


def test_a_conversation_that_the_server_keeps_is_joined_across_model_calls(load):
    asked, answered = logs.responses([("a", "A")])[0]["input"][2:]
    first = logs.otlp_span(0, {"input.value": json.dumps([USER]), "output.value": json.dumps({"output": [asked]})})
    [trajectory] = load([first, logs.otlp_span(1, {"input.value": json.dumps([answered])})])
    assert calls(trajectory) == [("lookup", {"key": "a"}, "A")] and not load.tally.dropped


def test_a_span_without_arguments_takes_none_from_parallel_calls(load):
    parts = [{"type": "tool_call", "id": key, **logs.call_of(key)} for key in "ab"]
    model = logs.otlp_span(0, {"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts}])})
    tool = {"gen_ai.tool.name": "lookup", "gen_ai.tool.call.result": "B"}
    assert load([model, logs.otlp_span(1, tool)]) == []
    assert calls(load([model, logs.otlp_span(1, tool | {"gen_ai.tool.call.id": "b"})])[0]) == [
        ("lookup", {"key": "b"}, "B")
    ]


def test_spans_as_the_sdks_console_and_phoenix_write_them(load):
    attributes = {"tool.name": "lookup", "input.value": '{"key": "a"}', "output.value": "A"}
    ids, start = {"trace_id": "0x1", "span_id": "0x2"}, {"start_time": "2026-01-01T00:00:00Z"}
    nested = {"tool": {"name": "lookup"}, "input": {"value": '{"key": "a"}'}, "output": {"value": "A"}}
    columns = {f"context.{key}": id for key, id in ids.items()} | {f"attributes.{k}": v for k, v in attributes.items()}
    for span in ({"context": ids, "attributes": attributes}, {"context": ids, "attributes": nested}, columns):
        assert calls(load([span | start])[0]) == [("lookup", {"key": "a"}, "A")]


def test_langsmith_child_runs_and_langfuse_observations_a_line(load):
    root, post, patch = logs.langsmith([("a", "A")])
    run = {key: value for key, value in (post | patch).items() if key not in ("trace_id", "operation")}
    assert calls(load([{"runs": [root | {"child_runs": [run]}]}])[0]) == [("lookup", {"key": "a"}, "A")]
    tool = {"type": "TOOL", "name": "lookup", "input": '{"key": "a"}', "output": '"A"', "session_id": "s"}
    lines = [tool | {"id": f"o{n}", "trace_id": f"t{n}", "start_time": f"2026-01-01 00:00:0{n}"} for n in range(2)]
    assert [calls(trajectory) for trajectory in load(lines)] == [[("lookup", {"key": "a"}, "A")] * 2]


def test_intercodes_react_actions_submissions_and_blocked_replies(load):
    history = {"actions": ["execute[ls]", "submit", "blocked"], "observations": ["a", "a"]}
    [trajectory] = load([{"meta": {}, "logs": {"0": {"environment": "ic_bash", "turn_history": history}}}])
    assert (pairs(trajectory), trajectory.domain) == ([("ls", "a")], "terminal")
    assert load.tally.dropped == {HARNESS: 1, UNANSWERED: 1}
