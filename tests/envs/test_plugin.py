"""The manual's example of a new domain, as a user would install and run it."""

import re
import tomllib
from pathlib import Path

import pytest

import nextstate
from nextstate.agents.arena import Arena
from nextstate.envs.registry import environment_class
from tests.scripted import Scripted

MANUAL = Path(__file__).parents[2] / "docs" / "environments.md"


@pytest.fixture
def domain(tmp_path, monkeypatch):
    section = MANUAL.read_text().partition("## Add a domain")[2]
    code, project = (re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1] for language in ("python", "toml"))
    [(group, points)] = tomllib.loads(project)["project"]["entry-points"].items()
    [(domain, target)] = points.items()
    (tmp_path / f"{target.partition(':')[0]}.py").write_text(code)
    installed = tmp_path / "example-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: example\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\n{domain} = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    return domain


def test_a_simulator_of_it_gets_its_opening_and_its_faults(domain, monkeypatch):
    monkeypatch.setattr(environment_class(domain), "faults", {"locked": "The database is locked."})
    model = Scripted(lambda _: "ok")
    task = nextstate.Task(goal="Look", domain=domain, checks=[nextstate.Check(action="SELECT 1", contains="ok")])
    assert Arena(nextstate.Simulator(model)).accepts([task]) == [True]
    assert model.questions[0].trajectory.action_space == "One SQL statement."
    with nextstate.TaskEnv(nextstate.Simulator(model), [task], faults=1) as environment:
        environment.reset(seed=0)
        environment.step("SELECT 2")
        assert "The database is locked." in [turn.instruction for turn in environment.trajectory.turns]


def test_the_documented_domain_records(domain, record):
    trajectories = record(domain, "--episodes", 3)
    assert [trajectory.domain for trajectory in trajectories] == ["sql"] * 3
    assert [turn.tags for turn in trajectories[0].turns] == [["silent"], ["stateful"], ["error"], []]
    assert [turn.verifier["kind"] for turn in trajectories[0].turns] == ["exact", "exact", "exact", "fields"]
