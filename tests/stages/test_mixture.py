"""Where a run's data comes from, and in which proportions the stages draw it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from nextstate.data.prepared import Prepared
from nextstate.data.settings import POOLS
from nextstate.data.trajectory import Trajectory, read_trajectories
from nextstate.engine.world import Ranks
from nextstate.errors import UserError
from nextstate.runs.pipeline import open_run, prepare_run
from nextstate.runs.recipe import load_recipe
from nextstate.stages.order import draw_rates, places, take, take_places
from tests.runs import small_recipe

POOL = [Trajectory(id=str(n), domain="rare" if n < 10 else "common", turns=[]) for n in range(100)]


def test_without_weights_nothing_is_passed_over():
    assert take(POOL, 3, 95, 10) == ([POOL[place] for place in places(100, 3, 95, 10)], 105)


def test_weights_set_the_proportions_and_a_position_resumes_them():
    taken, end = take(POOL, 0, 0, 1000, draw_rates({"rare": 9}))
    assert sum(each.domain == "rare" for each in taken) == pytest.approx(500, abs=50)
    found, position = take_places(POOL, 0, 0, 1000, {"rare": 9})
    assert ([POOL[place] for place in found], position) == (taken, end)
    first, middle = take(POOL, 0, 0, 300, draw_rates({"rare": 9}))
    assert take(POOL, 0, middle, 700, draw_rates({"rare": 9})) == (taken[len(first) :], end)


def test_naming_domains_equals_giving_the_others_no_weight():
    taken, end = take(POOL, 0, 0, 30, draw_rates({}, ["rare"]))
    assert {each.domain for each in taken} == {"rare"}
    assert take(POOL, 0, 0, 30, draw_rates({"common": 0})) == (taken, end)


def test_the_tasks_of_an_array_share_one_recording(tmp_path, need_program):
    need_program("bwrap", "tmux")
    recipe = load_recipe(["smoke"], ["data={sources=[], record={terminal=4}, vocab_size=400}"])
    with ThreadPoolExecutor(2) as tasks:
        list(tasks.map(partial(prepare_run, recipe, tmp_path), ["0/2", "1/2"]))
    shards = set(tmp_path.glob("data/shards/[!.]*"))
    prepare_run(recipe, tmp_path)
    assert Prepared(tmp_path / "data").manifest.account.imported.total_episodes == 4
    assert set(tmp_path.glob("data/shards/[!.]*")) == shards


def test_a_run_records_its_episodes_once_and_adds_them_to_its_sources(corpus, tmp_path, need_program):
    need_program("bwrap", "tmux")
    recipe, recorded = small_recipe(corpus, "data.record.terminal=3"), tmp_path / "recorded/terminal.jsonl"
    (tmp_path / "logs.jsonl").write_text("".join(corpus.read_text().splitlines(keepends=True)[-20:]))
    recipe = recipe.model_copy(update={"data": recipe.data.model_copy(update={"sources": [f"{tmp_path}/logs.jsonl"]})})
    stamps = []
    for _ in range(2):
        with open_run(recipe, tmp_path, Ranks()) as run:
            assert sum(map(Prepared(run.data).size, POOLS)) == 23
        stamps.append((recorded.stat().st_mtime_ns, (run.data / "manifest.json").stat().st_mtime_ns))
    assert len(list(read_trajectories(recorded))) == 3
    assert stamps[0] == stamps[1]


def test_a_recipe_must_have_data_and_real_domains(corpus, tmp_path):
    with pytest.raises(UserError, match="nothing to train on"):
        load_recipe(["smoke"], ["data.sources=[]"])
    with (
        pytest.raises(UserError, match="no real environment for 'chess'"),
        open_run(small_recipe(corpus, "data.record.chess=3"), tmp_path, Ranks()),
    ):
        pass
