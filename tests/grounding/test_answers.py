"""Replays, errors, handlers and the confidence."""

import json

import pytest

from nextstate.data.actions import command_action
from nextstate.data.actions import tool_action as call
from nextstate.data.pools import task_hash
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.errors import UserError
from nextstate.grounding.answers import Grounding
from nextstate.grounding.handlers import read_handlers
from nextstate.grounding.logs import Logs
from tests.grounding.desk import TOOLS, episodes, play


def logged(name, *steps, task="", **fields):
    turns = [Turn(action=action, observation=observation) for action, observation in steps]
    return Trajectory(id=name, domain="mcp", task=task, turns=turns, **fields)


def ask(grounding, action, **start):
    return play(grounding, [action], **start)[0]


def user(name, city):
    return call("get_user", user_id=name), json.dumps({"name": name.title(), "city": city, "orders": [f"{name}-1"]})


@pytest.fixture(scope="module")
def users():
    """No error is logged, and no schema declared."""
    order = call("get_order", order_id="ada-1"), '{"order_id": "ada-1", "item": "loom", "price": 70}'
    return Logs.build([logged("a", user("ada", "London"), order), logged("b", user("bob", "Lyon"))])


def test_a_logged_episode_replays_with_its_evidence(desk_logs):
    real = episodes(1, seed=0)[0]
    answers = play(Grounding(desk_logs), [turn.action for turn in real.turns])
    assert [answer.observation for answer in answers] == [turn.observation for turn in real.turns]
    assert {answer.source for answer in answers} == {"recorded"}
    assert [(each.episode, each.turn) for each in answers[-1].evidence] == [(real.id, len(real.turns) - 1)]


@pytest.mark.parametrize(
    "spelling",
    [
        '{"arguments":{"n":2.0,"to":"Zo\\u00eb"},"name":"send"}',
        '\n{ "name": "send",\n "arguments": "{\\"to\\": \\"Zoë\\", \\"n\\": 2}" }',
    ],
)
def test_a_call_replays_however_it_is_spelled(spelling):
    logs = Logs.build([logged("a", (call("send", to="Bo", n=2), "no"), (call("send", to="Zoë", n=2), "sent 7"))])
    answer = ask(Grounding(logs), spelling)
    assert (answer.observation, answer.source) == ("sent 7", "recorded")
    assert [(each.episode, each.turn, each.observation) for each in answer.evidence] == [("a", 1, "sent 7")]
    assert answer.confidence > 0.7


def test_values_are_put_into_a_logged_answer():
    sums = [(call("calculate", expression="2 + 3"), "5.0"), (call("calculate", expression="(1 + 2) * 4"), "12.0")]
    assert (
        ask(Grounding(Logs.build([logged("a", *sums)])), call("calculate", expression="10 / 4 - 9")).observation
        == "-6.5"
    )
    removal = command_action("rm a.txt"), "rm a.txt\nrm: cannot remove 'a.txt'\n$"
    answer = ask(Grounding(Logs.build([logged("a", removal)])), command_action("rm plan.md"))
    assert (answer.observation, answer.source) == ("rm plan.md\nrm: cannot remove 'plan.md'\n$", "derived")
    assert answer.confidence < 0.5


def test_an_unknown_record_gets_the_logged_error(desk_logs):
    answer = ask(Grounding(desk_logs), call("customer", customer_id="nobody"))
    assert (answer.observation, answer.source) == ('{"error":"no customer nobody"}', "derived")
    assert answer.evidence and answer.settled


def test_no_candidate_is_another_customers_record(users):
    trajectory = logged("new", (call("get_user", user_id="adam"), ""))
    (only,) = Grounding(users).candidates(trajectory, 0)
    assert only.observation == "Error: user_id adam not found" and only.confidence < 0.1


def test_a_record_that_exists_and_was_never_logged_is_a_placeholder(users):
    answer = play(Grounding(users), [call("get_user", user_id="bob"), call("get_order", order_id="bob-1")])[1]
    assert json.loads(answer.observation) == {"order_id": "bob-1", "item": "xxxx", "price": 0}
    assert answer.confidence < 0.1


def test_the_user_says_what_an_error_is(users):
    errors = {
        "not_found": "No {name}",
        "get_user.not_found": '{"error": "who is {user_id}?"}',
        "unknown_tool": "{tool}?",
    }
    actions = [
        call("get_user", user_id='e"ve'),
        call("get_order", order_id="x"),
        call("fly"),
        call("get_user", user_id="ada"),
    ]
    answers = [answer.observation for answer in play(Grounding(users, errors=errors), actions)]
    assert answers == ['{"error": "who is e\\"ve?"}', "No order_id", "fly?", user("ada", "London")[1]]
    with pytest.raises(UserError, match="not_found, invalid_arguments"):
        Grounding(users, errors={"get_user": "no"})


def test_arguments_are_checked_against_declared_schemas(desk_logs):
    grounding = Grounding(desk_logs)
    # The logs hold this kind of error for another tool and another argument.
    assert ask(grounding, call("comment", ticket_id=1, text="x")).observation == "Error: comment needs author"
    wrong = ask(grounding, call("ticket", ticket_id="one"))
    assert wrong.observation == "Error: invalid arguments for ticket: ticket_id: 'one' is not of type 'integer'"
    assert wrong.settled
    assert ask(grounding, call("fly")).observation == "Error: unknown tool fly"


def test_a_tool_that_is_lenient_in_the_logs_stays_so():
    logs = Logs.build([logged("a", (call("resolve", ticket_id="12"), "Resolved 12"), tools=TOOLS)])
    assert ask(Grounding(logs), call("resolve", ticket_id="34")).observation == "Resolved 34"


@pytest.mark.parametrize("schema", [{"type": "dict"}, {"$ref": "#/nowhere"}])
def test_a_broken_schema_is_reported_and_not_applied(schema, capsys):
    tools = [{"name": f"ping{len(str(schema))}", "parameters": schema}]
    logs = Logs.build([logged("a", (call(tools[0]["name"], n=1), "pong"), tools=tools)])
    assert ask(Grounding(logs), call(tools[0]["name"], n=2)).observation == "pong"
    assert "not checked" in " ".join(capsys.readouterr().err.split())


def test_an_injected_fault_is_repeated_only_when_asked_for():
    faulty = logged("a", (call("ping", host="a1"), "Error: a1 is down"), (call("ping", host="b2"), "pong"))
    faulty.turns[0].instruction = "The network is down."
    grounding = Grounding(Logs.build([faulty]))
    assert ask(grounding, call("ping", host="a1")).observation == "pong"
    faulty.turns[0].action = call("ping", host="c3")
    assert grounding.answer(faulty, 0).observation == "Error: c3 is down"


def test_a_handler_wins_sees_the_history_and_may_decline(users):
    def get_user(user_id, history):
        return (
            NotImplemented if user_id == "bob" else {"id": user_id, "earlier": [turn.observation for turn in history]}
        )

    grounding = Grounding(users, {"get_user": get_user, "echo": lambda action: action[5:]})
    actions = ["echo hi", call("get_user", user_id="ada"), call("get_user", user_id="bob"), call("get_user", id=1)]
    echo, ada, bob, wrong = play(grounding, actions)
    assert (ada.observation, ada.source, ada.confidence) == ('{"id": "ada", "earlier": ["hi"]}', "handler", 1)
    assert (echo.source, bob.source) == ("handler", "recorded")
    assert wrong.observation.startswith("Error: invalid arguments for get_user")
    with pytest.raises(UserError, match="handler of ping failed: ZeroDivisionError"):
        ask(Grounding(users, {"ping": lambda: 1 / 0}), call("ping"))


def test_handlers_are_read_from_a_file(tmp_path):
    path = tmp_path / "handlers.py"
    path.write_text("HANDLERS = {'add': lambda a, b: a + b}\nERRORS = {'not_found': 'no'}\n")
    handlers, errors = read_handlers(path)
    assert (handlers["add"](1, 2), errors) == (3, {"not_found": "no"})
    for text, message in [
        ("x = 1", "must define HANDLERS"),
        ("def (", "SyntaxError"),
        ("HANDLERS = {'a': 1}", "function"),
    ]:
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            read_handlers(path)


@pytest.mark.parametrize("task", ["", "the same task", "task {}"])
def test_the_confidence_is_learned_however_tasks_are_named(task):
    """One tool always says the same, and the other never does."""

    def episode(n):
        steps = (call("note", text=f"word{n} here"), "noted"), (call("roll", die="a big one"), f"roll {n * 7919}")
        return logged(str(n), *steps, (call("ping"), "pong"), task=task.format(n))

    steady, random = play(Grounding(Logs.build(map(episode, range(40)))), [t.action for t in episode(99).turns[:2]])
    assert steady.observation == "noted" and steady.confidence > 0.9
    assert random.confidence < 0.2


def test_an_excluded_task_is_not_used(users):
    trajectory = logged("a", user("ada", "London"))
    assert "London" in Grounding(users).answer(trajectory, 0).observation
    assert "London" not in str(Grounding(users).candidates(trajectory, 0, exclude_task=task_hash(trajectory)))


@pytest.mark.parametrize(
    "action",
    [
        "",
        "{",
        "[]",
        '{"name": "get_user", "arguments": "ada"}',
        call("get_user", user_id=[{}]),
        "\ud800 " * 9,
        "x" * 300_000,
    ],
    ids=range(7),
)
def test_any_action_gets_an_answer(users, action):
    trajectory = Trajectory.model_construct(
        id="a", domain="mcp", turns=[Turn.model_construct(action=action, observation="")] * 2
    )
    assert 0 <= Grounding(users).answer(trajectory, 1).confidence <= 1


def test_a_reply_that_repeats_a_list_repeats_ours_whole():
    step = call("tag", items=[{"id": "a1", "tags": ["x"]}]), '[{"item":"a1","added":["x"],"ok":true}]'
    ours = call("tag", items=[{"id": "b2", "tags": ["y", "z"]}, {"id": "c3", "tags": []}])
    answer = ask(Grounding(Logs.build([logged("a", step)])), ours)
    assert answer.observation == '[{"item":"b2","added":["y","z"],"ok":true},{"item":"c3","added":[],"ok":true}]'
