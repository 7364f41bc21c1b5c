import json
import re
from pathlib import Path

import pytest

from nextstate.data import system_prompt
from nextstate.data.messages import Messages
from nextstate.data.prepared import Prepared
from nextstate.data.prompting import Prompting
from nextstate.data.tokenizer import load_tokenizer
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.engine.engine import Engine
from nextstate.errors import UserError
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import PromptedModel
from nextstate.runs.recipe import load_recipe
from nextstate.settings import STAGES
from nextstate.stages.sampling import EngineGenerator
from tests.runs import small_recipe, train_alone

DOMAINS = ("terminal", "mcp", "search", "swe", "web", "os", "android", "chess")
TWELVE = (system_prompt.CPT, *system_prompt.SFT, "full")
WHOLE = Trajectory(
    id="t",
    domain="chess",
    task="the-goal",
    action_space="the-moves",
    tools=[{"name": "the-tool"}],
    initial_state="the-board {{ 7 * 7 }}",
    demonstrations=[Turn(action="the-example", observation="the-result")],
    instruction="the-rule",
    turns=[],
)


def manuals_template():
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text()
    return re.search(r"```jinja\n(.*?)```", manual, re.DOTALL)[1]


def test_the_compact_prompt_is_the_one_that_trained_models_know():
    assert Messages("compact").system(WHOLE) == (
        "Simulate: chess\nActions: the-moves\nTools: the-tool\nState: the-board {{ 7 * 7 }}\n"
        "Example: the-example\n<predicted_observation>the-result</predicted_observation>\nInstruction: the-rule"
    )


@pytest.mark.parametrize("template", [*TWELVE, system_prompt.TEACHER])
def test_the_five_parts_stand_in_order_and_each_domain_has_its_own_words(template):
    text = Messages(template).system(WHOLE)
    assert re.findall(r"\bthe-(\w+)", text) == ["moves", "tool", "board", "example", "result", "rule"]
    assert "<predicted_observation>" in text.partition("the-moves")[0]
    assert "{{ 7 * 7 }}" in text
    bare = [Messages(template).system(Trajectory(id="t", domain=name, turns=[])) for name in (*DOMAINS, "../full")]
    assert len({text.splitlines()[-1] for text in bare}) == len(DOMAINS)


def test_each_stage_trains_under_its_own_wordings(corpus, tmp_path, monkeypatch):
    sequences, batches, sample = [], Engine.micro_batches, EngineGenerator.generate

    def trained(engine, trees):
        sequences.extend(tree[0].tokens for tree in trees)
        return batches(engine, trees)

    def sampled(generator, requests):
        sequences.extend(request.tokens for request in requests)
        return sample(generator, requests)

    monkeypatch.setattr(Engine, "micro_batches", trained)
    monkeypatch.setattr(EngineGenerator, "generate", sampled)
    short = ["gspo.max_new_tokens=2", "gspo.prompts=1", "sft.batch_trajectories=40", "data.max_tokens=330"]
    recipe = small_recipe(corpus, "data.template=full", *short, *(f"{stage}.steps=1" for stage in STAGES))
    used = {}
    for stage in STAGES:
        sequences.clear()
        train_alone(recipe, tmp_path, [stage])
        decode, start = load_tokenizer(tmp_path / "data/tokenizer").decode, Prepared(tmp_path / "data").pool("sft")[0]
        names = {Messages(name).system(start): name for name in TWELVE}
        used[stage] = {
            names[decode(tokens).removeprefix("<|system|>").partition("<|user|>")[0]] for tokens in sequences
        }
    assert len(names) == 12
    assert used == {"cpt": {system_prompt.CPT}, "sft": {*system_prompt.SFT}, "gspo": {"full"}}
    assert [Prompting.read(tmp_path / stage / "model").template for stage in STAGES] == [
        system_prompt.CPT,
        "full",
        "full",
    ]


def test_a_users_file_travels_with_the_run_and_the_model(corpus, tmp_path):
    file = tmp_path / "mine.jinja"
    file.write_bytes(b"\xef\xbb\xbf" + manuals_template().replace("\n", "\r\n").encode())
    expected = Messages(manuals_template()).system(WHOLE)
    settings = f"data.template={file}", "data.max_tokens=400", "cpt.steps=1"
    run = train_alone(small_recipe(corpus, *settings), tmp_path / "run", ["cpt"])
    file.write_text("Another. " + manuals_template())
    with pytest.raises(UserError, match=r"data\.template was"):
        train_alone(small_recipe(corpus, *settings), run, ["sft"])
    file.unlink()
    assert PromptedModel(open_generator(run)).messages.system(WHOLE) == expected
    assert load_recipe([run / "recipe.toml"]).data.template == manuals_template()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Simulate it.", "never shows action_space, tools, initial_state, demonstrations, instruction"),
        ("one\n{% if %}", r"mine\.jinja, line 2"),
        ("{{ task }}", "'task' is undefined"),
        ("{{ domain.__class__.__mro__ }}", "unsafe"),
        ('{% include "../settings.py" %}', "cannot be filled in"),
        ("x" * 100_001, "longer than 100,000"),
        (None, "cannot read"),
    ],
    ids=range(7),
)
def test_a_bad_template_is_refused_with_the_recipe(tmp_path, text, message):
    if text:
        (tmp_path / "mine.jinja").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(["smoke"], [f"data.template={tmp_path}/mine.jinja"])


def test_a_model_folder_cannot_name_a_file_or_an_unknown_template(tmp_path):
    (tmp_path / "nextstate.json").write_text(json.dumps({"template": str(tmp_path / "mine.jinja")}))
    with pytest.raises(UserError, match="may not name a file"):
        Prompting.read(tmp_path)
    with pytest.raises(UserError, match="there is no template 'ful'"):
        Messages("ful")
