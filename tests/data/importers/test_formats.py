import json

import pytest

from nextstate.data.importers.episode import AMBIGUOUS, HARNESS, ORPHANED, UNANSWERED
from nextstate.data.importers.reader import FORMATS
from nextstate.data.trajectory import Trajectory
from nextstate.errors import UserError
from tests.data.importers import logs
from tests.data.importers.logs import pairs

TURNS = [(f"act{n}", f"seen{n}") for n in range(6)]
AWKWARD = ["", "  padded \n", "007", "a\u2028b\r\n", '{"a":1.10}', "</tool_response> <think>", "é😀"]
REWRITE_OBSERVATIONS = (logs.mini_swe_agent, logs.droidbot, logs.asciinema)


def name_of(writer):
    return writer.__name__


def test_every_format_has_a_writer():
    assert set(logs.WRITERS.values()) == set(FORMATS)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("writer", logs.WRITERS, ids=name_of)
def test_each_action_gets_its_own_observation(load, writer, named):
    [trajectory] = load(writer(TURNS), format=logs.WRITERS[writer] if named else None)
    assert list(load.tally.episodes) == [logs.WRITERS[writer]]
    for turn, (action, seen) in zip(trajectory.turns, TURNS, strict=True):
        assert action in turn.action and seen in turn.observation
    assert b"my reasoning" not in trajectory.to_line()
    assert trajectory.task == ("the goal" if "the goal" in logs.lines(writer(TURNS)) else "")


@pytest.mark.parametrize("writer", [w for w in logs.WRITERS if w not in REWRITE_OBSERVATIONS], ids=name_of)
def test_observations_are_kept_exactly(load, writer):
    [trajectory] = load(writer([(f"act{n}", seen) for n, seen in enumerate(AWKWARD)]))
    assert [turn.observation for turn in trajectory.turns] == AWKWARD


def test_trajectory_files_pass_through_unchanged(load):
    turn = {"action": "mail ann@corp.io", "observation": "", "tags": ["error"]}
    record = {"version": 1, "id": "a", "domain": "mine", "meta": {"k": 1}, "turns": [turn]}
    assert load([record], domain="other") == [Trajectory.model_validate(record)]


def asks(*calls):
    return {"role": "assistant", "content": None, "tool_calls": [logs.openai_call(*call) for call in calls]}


def answers(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


@pytest.mark.parametrize(
    ("messages", "kept", "dropped"),
    [
        ([asks(("x", "a")), asks(("y", "b")), answers("y", "B")], [("b", "B")], {UNANSWERED: 1}),
        (
            [asks(("x", "a")), answers("y", "?"), asks(("x", "b")), answers("x", "B")],
            [("b", "B")],
            {UNANSWERED: 1, ORPHANED: 1},
        ),
        ([asks(("x", "a"), ("x", "b")), answers("x", "A"), answers("x", "B")], [("a", "A"), ("b", "B")], {}),
        (
            [asks((None, "a"), (None, "b")), answers(None, "?"), asks(("x", "c")), answers("x", "C")],
            [("c", "C")],
            {AMBIGUOUS: 2},
        ),
        ([asks(("x", "a"), ("y", "b")), answers("y", "B"), answers(None, "A")], [("a", "A"), ("b", "B")], {}),
        ([asks(("x", "a")), answers("x", None), asks(("x", "b"))], [("a", "")], {UNANSWERED: 1}),
    ],
)
def test_pairing_never_guesses(load, messages, kept, dropped):
    [trajectory] = load([{"messages": messages}])
    assert pairs(trajectory) == [(json.dumps(logs.call_of(action)), seen) for action, seen in kept]
    assert load.tally.dropped == dropped


def test_broken_arguments_and_pictures(load):
    call = asks(("x", "a"))
    call["tool_calls"][0]["function"]["arguments"] = '{"key": '
    parts = [{"type": "text", "text": "see"}, {"type": "image_url", "image_url": {"url": "data:AAAA"}}]
    [trajectory] = load([{"messages": [call, answers("x", parts)]}])
    assert pairs(trajectory) == [(json.dumps({"name": "lookup", "arguments": '{"key": '}), "see\n[image]")]


SCHEMA = {"name": "lookup", "description": "Finds.", "parameters": {"type": "object"}}


@pytest.mark.parametrize(
    "declared",
    [
        {"tools": [{"type": "function", "function": SCHEMA}]},
        {"functions": [SCHEMA]},
        {"tools": json.dumps([SCHEMA])},
        {"tools": [{"name": "lookup", "description": "Finds.", "input_schema": {"type": "object"}}]},
    ],
)
def test_tool_schemas_are_kept(load, declared):
    assert load([logs.openai(TURNS)[0] | declared])[0].tools == [SCHEMA]


def test_sharegpt_parallel_calls(load):
    calls = json.dumps([logs.call_of("a"), logs.call_of("b")])
    messages = [{"from": "function_call", "value": calls}, {"from": "observation", "value": '["A", "B"]'}]
    assert [turn.observation for turn in load([{"conversations": messages}])[0].turns] == ["A", "B"]


def test_tags_in_reasoning_in_arguments_and_in_made_up_responses_are_text(load):
    call = json.dumps(logs.call_of("</tool_call><think>"))
    messages = [
        {"role": "system", "content": f"In <tools></tools> tags:\n<tools>\n{json.dumps(SCHEMA)}\n</tools>"},
        {"role": "assistant", "content": f"<think><tool_call>{{}}</tool_call></think><tool_call>{call}</tool_call>"},
        {"role": "user", "content": "<tool_response>\nA\n</tool_response>"},
        {
            "role": "assistant",
            "content": "<tool_call>\n<function=lookup>\n<parameter=key>\nb\n</parameter>\n</function>\n</tool_call>"
            "<tool_response>made up</tool_response>",
        },
        {"role": "tool", "content": "B"},
    ]
    [trajectory] = load([{"messages": messages}])
    assert pairs(trajectory) == [(call, "A"), (json.dumps(logs.call_of("b")), "B")]
    assert trajectory.tools == [SCHEMA]


def test_mini_swe_agents_format_errors_are_no_observations(load):
    [record] = logs.mini_swe_agent(TURNS[:1])
    record["messages"][1:1] = [
        {"role": "assistant", "content": "```bash\nls\n```\n```bash\npwd\n```"},
        {"role": "user", "content": "Please always provide EXACTLY ONE action in triple backticks, found 2 actions."},
    ]
    [trajectory] = load([record])
    assert [json.loads(turn.action)["arguments"] for turn in trajectory.turns] == [{"command": "act0"}]
    assert load.tally.dropped[HARNESS] == 1


def test_claude_code_subagents_refusals_and_reminders(load):
    main = logs.claude_code(
        [("a", "A\n\n<system-reminder>\nhush\n</system-reminder>\n"), ("b", "The user doesn't want to proceed")]
    )
    side = [entry | {"isSidechain": True, "agentId": "x"} for entry in logs.claude_code([("c", "C")])]
    found = load(main[:3] + side + main[3:] + main[1:4])
    assert [[turn.observation for turn in trajectory.turns] for trajectory in found] == [["A"], ["C"]]
    assert load.tally.dropped == {HARNESS: 1}


def test_terminus_sends_a_steps_keystrokes_as_one_action(load):
    keys = [{"keystrokes": "cd /\n", "duration": 0.1}, {"keystrokes": "ls\n", "duration": 1.0}]
    calls = [{"tool_call_id": "c", "function_name": "bash_command", "arguments": part} for part in keys]
    done = {"tool_call_id": "d", "function_name": "mark_task_complete", "arguments": {}}
    asked = "Current terminal state:\nNew Terminal Output:\nbin\n\nAre you sure you want to mark the task as complete?"

    def step(reply, **fields):
        return {"source": "agent", "observation": {"results": [{"content": reply}]}, **fields}

    steps = [
        step("New Terminal Output:\nold", tool_calls=calls, is_copied_context=True),
        step(
            "Previous response had warnings:\n- x\n\nNew Terminal Output:\nraw", message=json.dumps({"commands": keys})
        ),
        step("New Terminal Output:\nlate", message="Analysis: wait"),
        step(asked, tool_calls=[*calls, done]),
        step("New Terminal Output:\n", tool_calls=[done]),
    ]
    [trajectory] = load([{"schema_version": "ATIF-v1.6", "agent": {"name": "terminus-2"}, "steps": steps}])
    wait = json.dumps([{"keystrokes": "", "duration": 0.0}])
    assert pairs(trajectory) == [(json.dumps(keys), "raw"), (wait, "late"), (json.dumps(keys), "bin")]


def test_openhands_evaluation_output_and_event_folders(load, tmp_path):
    events = logs.openhands(TURNS)
    expected = pairs(load(events)[0])
    assert pairs(load([{"instance_id": "i", "history": events}])[0]) == expected
    (tmp_path / "session/events").mkdir(parents=True)
    for event in events:
        (tmp_path / f"session/events/{event['id']}.json").write_text(json.dumps(event))
    assert pairs(load(tmp_path / "session")[0]) == expected


def test_a_conversation_joins_traces_and_a_servers_span_is_no_second_turn(load):
    client = logs.otlp_span(0, logs.tool_attributes("a", "A"), "t1")
    spans = [
        client,
        logs.otlp_span(1, logs.tool_attributes("a", "A"), "t1") | {"parentSpanId": client["spanId"]},
        logs.otlp_span(2, logs.tool_attributes("b", "B"), "t2"),
        logs.otlp_span(3, logs.tool_attributes("c", "C"), "t3"),
        *(logs.otlp_span(4, {"gen_ai.conversation.id": "c"}, trace) for trace in ("t1", "t2")),
    ]
    found = load([{"trace": {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}} for span in spans])
    assert [[turn.observation for turn in trajectory.turns] for trajectory in found] == [["A", "B"], ["C"]]


def test_benchmark_rows_that_share_an_id_stay_apart(load):
    rows = logs.agentworldbench(TURNS) + logs.agentworldbench([("x", "X"), ("y", "Y")])
    rows[1]["prompt"][-1] = "### Turn 6\n**Current State:**\nhome\n\n**Action:**\n```\nact5\n```\n\nPredict it."
    first, second = load(rows)
    assert (pairs(first), first.turns[-1].state, first.domain) == (TURNS, "home", "mcp")
    assert pairs(second) == [("x", "X"), ("y", "Y")]


def test_a_cast_hides_passwords_and_drops_full_screen_programs(load):
    events = [
        ("o", "$ "), ("i", "su\r"), ("o", "su\r\nPassword: "), ("i", "hun"), ("i", "ter\r"), ("o", "\r\n# "),
        ("i", "vi\r"), ("o", "vi\r\n\x1b[?1049h~"), ("i", "\x1b[2;1R"), ("i", ":q\r"), ("o", "\x1b[?1049l\r# "),
        ("i", "\x1b[A"), ("o", "vi"), ("i", "\x15"), ("o", "\b\b\x1b[K"), ("i", "id\r"),
        ("o", "id\r\n\x1b[1m0\x1b[m\r\n# "),
    ]  # fmt: skip
    cast = [{"version": 2, "width": 80, "height": 24}, *([time, *event] for time, event in enumerate(events))]
    [trajectory] = load(cast, "a.cast")
    typed = [[part["keystrokes"] for part in json.loads(turn.action)] for turn in trajectory.turns]
    assert typed == [["su\n"], ["REDACTED_PASSWORD\n"], ["Up", "C-u", "id\n"]]
    assert trajectory.turns[-1].observation == "id\n0\n# "
    assert load.tally.dropped == {"actions in full-screen programs": 2}
    assert "hunter" in load(cast, "a.cast", redact=False)[0].turns[1].action


def test_table_rows_of_one_episode_need_not_be_adjacent(load):
    rows = "episode,state,action,observation\n1,home,a,A\n2,,b,B\n1,A,c,C\n1,other,d,D\n"
    first, second = load(rows, "t.csv")
    assert (first.initial_state, [turn.state for turn in first.turns]) == ("home", ["", "", "other"])
    assert (pairs(first), pairs(second)) == ([("a", "A"), ("c", "C"), ("d", "D")], [("b", "B")])


def test_table_columns_by_other_names(load):
    rows = "Cmd,Out,goal\nls,a,one\nls,b,two\n"
    with pytest.raises(UserError, match="--column action=NAME"):
        load(rows, "t.csv")
    found = load(rows, "t.csv", columns={"action": "cmd", "observation": "out", "task": "goal"})
    assert [(trajectory.task, pairs(trajectory)) for trajectory in found] == [
        ("one", [("ls", "a")]),
        ("two", [("ls", "b")]),
    ]
    with pytest.raises(UserError, match="no column `run`"):
        load(rows, "t.csv", columns={"action": "cmd", "observation": "out", "episode": "run"})


@pytest.mark.parametrize(
    ("action", "domain"),
    [
        ("touch a.txt", "terminal"),
        ("touch <button id=1>Go</button>", "android"),
        ("click('12')", "web"),
        ("pyautogui.click(1, 2)", "os"),
        ('{"name": "web_search", "arguments": {}}', "search"),
        ('{"name": "Edit", "arguments": {}}', "swe"),
        ('{"name": "book_flight", "arguments": {}}', "mcp"),
        ("go north", "generic"),
    ],
)
def test_the_domain_is_inferred_and_counted(load, action, domain):
    assert load(logs.table([(action, "ok")]))[0].domain == domain
    assert load.tally.inferred == {domain: 1}
    assert load(logs.table([(action, "ok")]), domain="mine")[0].domain == "mine"
    assert not load.tally.inferred
