"""`model.force_echo`: answers open with the line that was entered, and the model writes the rest."""

import json

import pytest

from nextstate import Simulator
from nextstate.data.actions import command_action, entered_line
from nextstate.data.prompting import Prompting, echoing_domains
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import PromptedModel, Query
from tests.runs import small_recipe, train_alone

STRANGE = ["echo héllo>Notes.TXT", "find . -exec true -exec true -exec true \\;", 'echo "</predicted_observation>"']


@pytest.fixture(scope="module")
def folder(corpus, base_run, tmp_path_factory):
    settings = [f"model.init={base_run / 'sft/model'}", "model.force_echo=true", "sft.reasoning=false", "sft.steps=1"]
    return train_alone(small_recipe(corpus, *settings), tmp_path_factory.mktemp("echo"), ["sft"]) / "sft/model"


def episode(*turns, domain="terminal"):
    turns = [Turn(action=command_action(command), observation=shown) for command, shown in turns]
    return Trajectory(id="one", domain=domain, turns=turns)


@pytest.mark.parametrize(
    ("typed", "line"),
    [(["ls -a\n"], "ls -a"), (["ls", " -a\n"], "ls -a"), (["ls"], ""), (["ls\npwd\n"], ""), (["cat a\t\n"], "")],
)
def test_only_one_plain_line_with_enter_has_a_known_echo(typed, line):
    assert entered_line(json.dumps([{"keystrokes": keys} for keys in typed])) == line
    assert entered_line("".join(typed)) == ""


def test_a_domain_echoes_only_if_nearly_all_its_turns_do():
    echoed, other = ("ls", "ls\n~$"), ("ls", "New output:\n~$ ls\n~$")
    domains = [episode(*[echoed] * 200, other), episode(*[echoed] * 20, other, domain="swe")]
    assert echoing_domains(domains) == ["terminal"]


def test_answers_open_with_the_command_and_the_confidence_stays_the_models_own(folder, base_run):
    assert "echoing" not in (base_run / "sft/model/nextstate.json").read_text()
    assert Prompting.read(folder).echoing == ["terminal"]
    queries = [Query(episode((command, "")), 0) for command in STRANGE]
    instructed = episode((STRANGE[0], ""))
    instructed.turns[0].instruction = "The terminal shows nothing."
    unforced = [Query(instructed, 0), Query(episode((STRANGE[0], ""), domain="swe"), 0)]
    with open_generator(folder) as generator:
        model = PromptedModel(generator)
        forced = dict(model.predict(queries + unforced, max_new_tokens=120))
        model.echoing = []
        alone = dict(model.predict(queries + unforced, max_new_tokens=120))
    for place, command in enumerate(STRANGE):
        opening = "<predicted_observation>" + generator.markup.escape(command) + "\n"
        assert forced[place].raw.startswith(opening)
        assert not alone[place].raw.startswith(opening)
        assert (forced[place].confidence or 0) < 0.01
    assert [forced[place].raw for place in (3, 4)] == [alone[place].raw for place in (3, 4)]


def test_a_simulator_shows_the_command_as_it_was_typed(folder):
    with Simulator(folder) as simulator:
        assert simulator.episode("terminal").step(STRANGE[0]).startswith(STRANGE[0] + "\n")
