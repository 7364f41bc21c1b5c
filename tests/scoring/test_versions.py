"""Which version of the offline rubric a run trains with."""

import pytest

from nextstate.errors import UserError
from nextstate.runs.folder import RunFolder
from nextstate.runs.recipe import load_recipe


@pytest.mark.parametrize("old", [True, False])
def test_a_run_keeps_its_rubric_through_every_resume(tmp_path, old):
    run, recipe, file = RunFolder(tmp_path), load_recipe(["smoke"]), tmp_path / "recipe.toml"
    run.adopt(recipe)
    if old:  # as release 0.1.0 stored it
        file.write_text(file.read_text().replace("rubric = 2\n", ""))
    run.model("gspo").mkdir(parents=True)
    for given in (recipe, load_recipe([file]), recipe):
        run.adopt(given)
        with run.with_own_rubric(given).judge.open(tmp_path) as judge:
            assert judge.rubric == (1 if old else 2)
    with pytest.raises(UserError, match=r"judge\.rubric"):
        run.adopt(load_recipe(["smoke"], [f"judge.rubric={2 if old else 1}"]))
