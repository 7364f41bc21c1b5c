import re
from pathlib import Path

import pytest

from nextstate.errors import UserError
from nextstate.runs.recipe import load_recipe, shipped_names

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("name", shipped_names())
def test_a_shipped_recipe_loads_and_survives_being_stored(name, tmp_path):
    recipe = load_recipe([name])
    (tmp_path / "recipe.toml").write_text(recipe.to_toml())
    assert load_recipe([tmp_path / "recipe.toml"]) == recipe


def test_later_recipes_overlay_earlier_ones_and_set_overlays_all(tmp_path):
    (tmp_path / "mine.toml").write_bytes(b"\xef\xbb\xbfseed = 3\r\n[cpt]\r\nsteps = 7\r\nlearning_rate = 0.5\r\n")
    recipe = load_recipe(["smoke", tmp_path / "mine.toml"], ["cpt.steps=9", "model.init=runs/a"])
    assert (recipe.seed, recipe.cpt.steps, recipe.cpt.learning_rate, recipe.model.init) == (3, 9, 0.5, "runs/a")
    assert recipe.cpt.batch_tokens == load_recipe(["smoke"]).cpt.batch_tokens


@pytest.mark.parametrize("written", ['["logs/a.jsonl"]', "[logs/a.jsonl]", "logs/a.jsonl"])
def test_sources_can_be_set_however_the_shell_leaves_the_quotes(written):
    assert load_recipe(["smoke"], [f"data.sources={written}"]).data.sources == ["logs/a.jsonl"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[cpt]\nstepz = 1", r"cpt\.stepz: unknown key"),
        ("[cpt]\nsteps = -1", r"cpt\.steps: .*greater than or equal to 0"),
        ("[cpt]\nlearning_rate = nan", r"cpt\.learning_rate"),
        ("seed = \n", r"mine\.toml is not UTF-8 TOML: .*line 1"),
        ("extends = 'mine.toml'", "extends itself"),
        ("extends = 'nowhere'", "nowhere is neither a file nor a shipped recipe"),
        ("[model]\nlora_rank = 2", r"set model\.init"),
        ("[model.shape]\nnum_attention_heads = 3", "multiple of num_key_value_heads"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe([tmp_path / "mine.toml"])


def test_the_manuals_recipe_with_servers_loads(tmp_path):
    (tmp_path / "mine.toml").write_text(
        re.search(r"```toml\n(.*?)```", (DOCS / "teachers.md").read_text(), re.DOTALL)[1]
    )
    recipe = load_recipe([tmp_path / "mine.toml"])
    assert (recipe.judge.model, len(recipe.gspo.server.urls), recipe.sft.teacher.rollouts) == ("my-judge", 2, 3)
