"""`nextstate improve-template`, with a model that does better only when its prompt says so."""

import json
import re

import pytest

from nextstate.data.messages import Messages
from nextstate.data.trajectory import Trajectory, Turn, write_trajectories
from nextstate.errors import UserError
from nextstate.evaluation.improvement import task_of, with_task
from nextstate.runs.recipe import load_recipe
from tests.chat_server import ChatServer, Raw, quotation
from tests.command_line import run

HELPFUL = "Answer in capitals. {{ 7 * 7 }} {% endblock %} {# \\1"
PROPOSALS = [
    "<description>Be brief.</description>",
    "No tags.",
    Raw(400, "too long"),
    f"<think><description>A draft.</description></think>So: <description>\n{HELPFUL}\n</description>",
]


@pytest.fixture
def data(tmp_path):
    actions = [[f"{verb} item{number}" for verb in ("add", "get")] for number in range(9)]
    turns = [[Turn(action=action, observation=action.upper()) for action in episode] for episode in actions]
    write_trajectories(
        tmp_path / "data.jsonl", (Trajectory(id=str(n), domain="shop", turns=t) for n, t in enumerate(turns))
    )
    return tmp_path / "data.jsonl"


def obedient(request):
    system, action = request["messages"][0]["content"], request["messages"][-1]["content"]
    return f"<predicted_observation>{action.upper() if 'in capitals' in system else action}</predicted_observation>"


def improve(model, data, writer, out, *more):
    run("improve-template", *model, data, "--out", out, "--writer", writer.url, "--writer-model", "w", *more)
    return json.loads((out / "rounds.json").read_text())


def items(requests):
    return set(re.findall(r"item\d", json.dumps(requests)))


def test_only_a_better_proposal_is_kept_and_the_gain_is_measured_on_other_turns(data, tmp_path):
    script, out = {}, tmp_path / "out"

    def write(request):
        return PROPOSALS[script.setdefault(request["seed"], len(script))]

    with ChatServer(obedient) as server, ChatServer(write) as writer:
        model = [server.url, "--model-name", "m"]
        report = improve(model, data, writer, out, "--rounds", 5)
        paid = len(server.requests), len(writer.requests)
        assert improve(model, data, writer, out, "--rounds", 5)["rounds"] == report["rounds"]
        assert (len(server.requests), len(writer.requests)) == (paid[0], paid[1] + 1)  # the failed one is asked again

    assert [each["kept"] for each in report["rounds"]] == [True, False, False, False, True, False]
    assert [each["error"].split()[-1] for each in report["rounds"] if "error" in each] == [
        "description",
        "long",
        "from",
    ]
    assert (report["test"]["exact"]["before"], report["test"]["exact"]["after"]) == (0, 1)
    assert quotation(writer.requests[1], "a revision that did no better") == "Be brief."

    choosing = items([request for request in server.requests if "Be brief." in request["messages"][0]["content"]])
    shown, testing = items(writer.requests), items(server.requests[paid[0] - 6 :])
    assert (len(shown), len(choosing), len(testing), len(shown | choosing | testing)) == (3, 3, 3, 9)

    template = load_recipe(["smoke"], [f"data.template={out}/template.jinja"]).data.template
    assert task_of(template) == HELPFUL
    assert f"shop.\n{HELPFUL}\n" in Messages(template).system(Trajectory(id="t", domain="shop", turns=[]))


@pytest.mark.parametrize("task", ["{{{", "a {", "{{% raw %}}", '{{ "{" }}', "{%- block task -%} #} %}"])
def test_a_proposal_stays_text(task):
    template = with_task(with_task("full", task), task)
    assert task_of(template) == task
    assert f"\n{task}\n" in Messages(template).system(Trajectory(id="t", domain="shop", turns=[]))


def test_a_local_model_is_prompted_with_each_proposal(base_run, data, tmp_path, monkeypatch):
    prompts, system = set(), Messages.system
    monkeypatch.setattr(Messages, "system", lambda *each: (prompts.add(text := system(*each)), text)[1])
    with ChatServer(lambda _: PROPOSALS[0]) as writer:
        improve([base_run], data, writer, tmp_path / "out", "--rounds", 1, "--limit", 3, "--max-new-tokens", 2)
        assert any("Be brief." in prompt for prompt in prompts)
        for more, message in [("compact", "has no {% block task %}"), (tmp_path / "out/template.jinja", "overwritten")]:
            with pytest.raises(UserError, match=re.escape(message)):
                improve([base_run], data, writer, tmp_path / "out", "--template", more)
