"""What calls create, change and delete shows in later calls. The help desk is the reference."""

import json

import pytest

from nextstate.data.actions import tool_action as call
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.grounding.answers import Grounding
from nextstate.grounding.logs import Logs
from tests.grounding.desk import TOOLS, episode, episodes, play


def test_simulated_episodes_equal_the_real_service(desk_logs):
    grounding = Grounding(desk_logs)
    for real in episodes(15, seed=1):
        answers = play(grounding, [turn.action for turn in real.turns])
        assert [answer.observation for answer in answers] == [turn.observation for turn in real.turns]


def test_more_rows_are_created_than_any_log_did(desk_logs):
    actions = [call("open_ticket", title=f"Printer {n} é", priority=9) for n in range(9)]
    actions += [
        call("purge", ticket_id=11),
        call("resolve", ticket_id=12),
        call("tickets"),
        call("ticket", ticket_id=11),
    ]
    answers = play(Grounding(desk_logs), actions)
    assert json.loads(answers[-2].observation) == json.loads(episode(actions).turns[-2].observation)
    assert answers[-1].observation == '{"error":"ticket #11 is unknown"}'


def test_a_changed_record_is_derived_and_an_untouched_one_recorded(desk_logs):
    look = call("customer", customer_id="cus_103")
    before, _, after = play(Grounding(desk_logs), [look, call("grant", customer_id="cus_103", amount=1000), look])
    assert (before.source, after.source) == ("recorded", "derived")
    assert json.loads(after.observation)["data"]["credit"] == json.loads(before.observation)["data"]["credit"] + 1000
    assert after.settled and after.confidence > 0.9


def test_a_failed_write_changes_nothing(desk_logs):
    real = episode([call("resolve", ticket_id=1), call("ticket", ticket_id=1)])
    real.turns[0].observation = "Error: the database is down"
    assert json.loads(Grounding(desk_logs).answer(real, 1).observation)["status"] == "open"


def test_the_history_is_believed_over_the_logs(desk_logs):
    real = episode([call("ticket", ticket_id=1), call("resolve", ticket_id=1), call("ticket", ticket_id=1)])
    real.turns[0].observation = json.dumps(json.loads(real.turns[0].observation) | {"title": "From a model"})
    ticket = json.loads(Grounding(desk_logs).answer(real, 2).observation)
    assert (ticket["title"], ticket["status"]) == ("From a model", "resolved")


def test_an_answer_depends_on_the_earlier_turns_alone(desk_logs):
    """Asked in any order, with the later turns and its own observation hidden, a turn gets the same answer."""
    real, shared = episodes(1, seed=2)[0], Grounding(desk_logs)
    for number in [9, 3, 13, 4, 4, 0, 12]:
        hidden = real.model_copy(
            update={"turns": [*real.turns[:number], Turn(action=real.turns[number].action, observation="?")]}
        )
        assert shared.candidates(real, number) == Grounding(desk_logs).candidates(hidden, number)


def _logged(*episodes):
    turns = [
        [
            Turn(action=action, observation=reply if isinstance(reply, str) else json.dumps(reply))
            for action, reply in steps
        ]
        for steps in episodes
    ]
    return Logs.build(Trajectory(id=str(n), domain="mcp", turns=each) for n, each in enumerate(turns))


def test_a_write_that_one_log_shows_applies_to_other_records():
    """No log reads an order after it is cancelled."""
    first, second = ({"order": f"A{n}", "buyer": f"b{n}", "paid": [{"sum": 10 * n}]} for n in (1, 2))
    logs = _logged(
        [
            (call("get", order="A1"), first),
            (call("cancel", order="A1"), first | {"paid": [{"sum": 10}, {"sum": -10}], "state": "void"}),
        ],
        [(call("get", order="A2"), second)],
    )
    answers = play(Grounding(logs), [call("cancel", order="A2"), call("get", order="A2"), call("get", order="A1")])
    cancelled = second | {"paid": [{"sum": 20}, {"sum": -20}], "state": "void"}
    assert [json.loads(answer.observation) for answer in answers] == [cancelled, cancelled, first]


@pytest.fixture(scope="module")
def files():
    def steps(a, b, text):
        return [
            (call("save", path=f"/w/{a}", text=f"{text}\n2\n"), "saved"),
            (call("show", path=f"/w/{a}"), f"{text}\n2\n"),
            (call("show", path=f"/w/{a}", first=1), text),
            (call("rename", old=f"/w/{a}", new=f"/w/{b}"), f"{a} is now {b}"),
            (call("ls", folder="/w"), f"f {b}\nd z"),
            (call("show", path=f"/w/{b}"), f"{text}\n2\n"),
            (call("show", path=f"/w/{a}"), f"Error: no /w/{a}"),
        ]

    return Grounding(_logged(steps("ant", "bee", "one"), steps("cat", "dog", "two"), steps("eel", "fox", "three")))


def test_files_are_written_renamed_listed_and_cut(files):
    actions = [call("save", path=f"/w/{name}", text=f"{name}\nb\nc\n") for name in ("m", "k", "sub/l")]
    actions += [call("rename", old="/w/m", new="/w/a"), call("ls", folder="/w")]
    actions += [call("show", path="/w/a", first=2), call("show", path="/w/m")]
    assert [answer.observation for answer in play(files, actions)[-3:]] == ["f a\nf k\nd z", "m\nb", "Error: no /w/m"]


def test_a_reply_without_the_record_is_a_failure_in_any_language():
    users = [(call("kunde", nummer=f"k{n}"), {"nummer": f"k{n}", "name": f"N{n}"}) for n in range(3)]
    logs = _logged([*users, (call("kunde", nummer="k77"), "Kunde k77 gibt es nicht")])
    assert play(Grounding(logs), [call("kunde", nummer="k5")])[0].observation == "Kunde k5 gibt es nicht"


def test_a_deletion_that_no_log_reads_after_is_known_by_its_name():
    pets = [(call("pet", pet_id=n), {"pet_id": n, "name": f"Rex {n}"}) for n in (1, 2)]
    grounding = Grounding(_logged(pets, [(call("deletePet", pet_id=1), pets[0][1])]))
    answers = play(grounding, [call("deletePet", pet_id=2), call("pet", pet_id=2), call("pet", pet_id=1)])
    assert [answer.observation for answer in answers] == [
        json.dumps(pets[1][1]),
        "Error: pet_id 2 not found",
        json.dumps(pets[0][1]),
    ]


def test_an_edit_shows_its_own_diff():
    def steps(name, old, new):
        edit = call("edit", path=name, old=old, new=new), f"{name}:\n@@ -1,2 +1,2 @@\n-{old}\n+{new}\n end\n"
        shown = [(call("show", path=name), f"{text}\nend\n") for text in (old, new)]
        return [(call("save", path=name, text=f"{old}\nend\n"), "saved"), shown[0], edit, shown[1]]

    grounding = Grounding(
        _logged(steps("a.txt", "one", "two"), steps("b.txt", "red", "blue"), steps("c.txt", "up", "down"))
    )
    answers = play(
        grounding, [call("save", path="d.md", text="x\ny\nold\n"), call("edit", path="d.md", old="old", new="p\nq")]
    )
    assert answers[1].observation == "d.md:\n@@ -1,3 +1,4 @@\n x\n y\n-old\n+p\n+q\n"


def test_what_the_logs_never_show_lowers_the_confidence(desk_logs):
    look, tools = call("ticket", ticket_id=1), [*TOOLS, {"name": "archive_all"}]
    usual, extra = play(Grounding(desk_logs), [call("tickets"), look, call("ticket", ticket_id=2, verbose=True)])[1:]
    after = play(Grounding(desk_logs, {"archive_all": lambda: "OK"}), [call("archive_all"), look], tools=tools)[1]
    assert usual.confidence > 0.9 > after.confidence > extra.confidence


def test_two_kinds_of_record_with_the_same_fields_and_ids_stay_apart():
    steps = [
        (call(kind, id=n), {"id": n, "name": f"{kind} {n}", "since": f"{len(kind)}/{n}"})
        for kind in ("user", "project")
        for n in (1, 2)
    ]
    answers = play(Grounding(_logged(steps)), [call("project", id=2), call("user", id=2)])
    assert [json.loads(answer.observation)["name"] for answer in answers] == ["project 2", "user 2"]


def test_replies_printed_by_python_and_arguments_inside_an_object():
    def steps(n, plan):
        account = {"account": f"a{n}", "owner": f"Zoë {n}", "plan": "free", "active": True}
        look = call("get", account=f"a{n}")
        return [
            (look, repr(account)),
            (call("patch", account=f"a{n}", body={"plan": plan}), "None"),
            (look, repr(account | {"plan": plan})),
        ]

    actions = [action for action, _ in steps(2, "gold")[1:]]
    assert play(Grounding(_logged(steps(1, "pro"), steps(2, "team"))), actions)[1].observation == steps(2, "gold")[2][1]


def test_a_write_is_not_replayed_from_an_episode_that_had_changed_the_row():
    order = {"order": "A1", "buyer": "b1", "size": "S", "state": "open"}
    get, close = call("get", order="A1"), call("close", order="A1")
    resized = order | {"size": "XL"}
    steps = [(get, order), (call("resize", order="A1", size="XL"), resized), (close, resized | {"state": "closed"})]
    trajectory = Trajectory(id="new", domain="mcp", turns=[Turn(action=close, observation="")])
    candidates = Grounding(_logged(steps)).candidates(trajectory, 0)
    assert [json.loads(each.observation) for each in candidates] == [order | {"state": "closed"}]
