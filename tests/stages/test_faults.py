"""Runs that are stopped, killed, starved of disk or misused."""

import os
import random
import shutil
import signal
import time

import pytest
import torch
from safetensors.torch import load_file

from nextstate.data.prepared import Prepared
from nextstate.engine import loop
from nextstate.engine.saving import checkpoints
from nextstate.engine.stage import NextToken
from nextstate.engine.world import Ranks
from nextstate.errors import Interrupted, UserError
from nextstate.model import tensor_files
from nextstate.runs.pipeline import open_run
from nextstate.settings import STAGES
from tests.ranks import on_ranks, processes
from tests.runs import metrics, small_recipe, train_alone, train_stages

KINDS = {"adamw": [], "muon": [f"{stage}.optimizer=muon" for stage in STAGES], "lora": ["model.lora_rank=2"]}


@pytest.fixture(scope="module")
def recipe_for(corpus, base_run):
    return lambda *more: small_recipe(corpus, f"model.init={base_run}", *more)


@pytest.fixture(scope="module")
def unbroken(recipe_for, tmp_path_factory):
    return train_alone(recipe_for(), tmp_path_factory.mktemp("unbroken"))


def assert_same_run(out, expected, stages=STAGES, tolerance=1e-6):
    for stage in stages:
        assert [line["step"] for line in metrics(out, stage)] == [1, 2, 3, 4]
        for key in ("loss", "grad_norm", "balance_loss"):
            got, wanted = ([line.get(key, 0) for line in metrics(run, stage)] for run in (out, expected))
            assert got == pytest.approx(wanted, rel=tolerance, abs=tolerance), (stage, key)
        got, wanted = (load_file(next((run / stage / "model").glob("*.safetensors"))) for run in (out, expected))
        torch.testing.assert_close(got, wanted, atol=10 * tolerance, rtol=0)


def signal_in_step(patch, number, step):
    real = loop._step

    def signalling(stage, engine, settings, progress):
        if progress.step + 1 == step:
            os.kill(os.getpid(), number)
        return real(stage, engine, settings, progress)

    patch(loop, "_step", signalling)


@pytest.mark.parametrize(
    ("kind", "number"), list(zip(KINDS, [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], strict=True))
)
def test_a_signal_saves_and_the_resumed_run_equals_the_unbroken(recipe_for, tmp_path, monkeypatch, kind, number):
    recipe = recipe_for(*KINDS[kind])
    expected = train_alone(recipe, tmp_path / "unbroken")
    signal_in_step(monkeypatch.setattr, number, 3)
    for stage in STAGES:
        with pytest.raises(Interrupted, match=f"{stage}: saved step 3"):
            train_alone(recipe, tmp_path / "stopped")
    assert_same_run(train_alone(recipe, tmp_path / "stopped"), expected)


def _stop_one_rank_at_step_two(world, recipe, out, stage):
    if world.rank == 1:
        signal_in_step(setattr, signal.SIGTERM, 2)
    with pytest.raises(Interrupted):
        train_stages(world, recipe, out, [stage])


def test_a_checkpoint_resumes_at_another_world_size(recipe_for, unbroken, tmp_path):
    on_ranks(2, _stop_one_rank_at_step_two, recipe_for("parallel.expert=2"), tmp_path / "one", "cpt")
    shutil.copytree(tmp_path / "one", tmp_path / "three")
    train_alone(recipe_for(), tmp_path / "one", ["cpt"])
    on_ranks(3, train_stages, recipe_for(), tmp_path / "three", ["cpt"])  # uneven shards
    for name in ("one", "three"):
        assert_same_run(tmp_path / name, unbroken, ["cpt"], tolerance=1e-4)


def _train_with_slow_saves(recipe, out, stage):
    real = tensor_files.save_file
    tensor_files.save_file = lambda *arguments, **options: (real(*arguments, **options), time.sleep(0.05))
    torch.set_num_threads(1)
    train_alone(recipe, out, [stage])


def test_sigkill_at_random_moments_loses_nothing(recipe_for, unbroken, tmp_path):
    recipe, chance, killed_mid_save = recipe_for(), random.Random(0), set()
    for stage in STAGES:
        folder = tmp_path / stage
        for moment in (
            "checkpoints/.partial-step-*2/rank-*",
            "metrics.jsonl",
            "checkpoints/step-*",
            ".partial-model",
        ):
            started = time.time()
            process = processes.Process(target=_train_with_slow_saves, args=(recipe, tmp_path, stage))
            process.start()
            while process.is_alive() and not _written_since(folder, moment, started):
                time.sleep(0.002)
            time.sleep(0 if "partial" in moment else chance.uniform(0, 0.15))
            process.kill()
            process.join()
            if list(folder.glob("checkpoints/.partial-*")):
                killed_mid_save.add(stage)
        train_alone(recipe, tmp_path, [stage])
        assert not list(folder.rglob(".partial-*"))
    assert killed_mid_save
    assert_same_run(tmp_path, unbroken)


def _written_since(folder, pattern, moment):
    try:
        return any(path.stat().st_mtime > moment for path in folder.glob(pattern))
    except FileNotFoundError:
        return False


def test_a_full_disk_leaves_the_last_checkpoint_good(recipe_for, unbroken, tmp_path, monkeypatch):
    real = tensor_files.save_file

    def filling(tensors, path, **options):
        if "00000004" in str(path):
            path.write_bytes(b"half")
            raise OSError(28, "No space left on device")
        real(tensors, path, **options)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"No space left.*Earlier checkpoints"):
        patch.setattr(tensor_files, "save_file", filling)
        train_alone(recipe_for(), tmp_path, ["cpt"])
    assert [path.name for path in (tmp_path / "cpt/checkpoints").iterdir()] == ["step-00000002"]
    assert_same_run(train_alone(recipe_for(), tmp_path, ["cpt"]), unbroken, ["cpt"])


def poison(monkeypatch, calls):
    real, count = NextToken.loss, iter(range(1, 1000))
    monkeypatch.setattr(
        NextToken, "loss", lambda *each: {"loss": real(*each)["loss"] * (torch.nan if next(count) in calls else 1)}
    )


def test_a_non_finite_step_is_skipped_and_counted(recipe_for, tmp_path, monkeypatch):
    poison(monkeypatch, {2})
    lines = metrics(train_alone(recipe_for(), tmp_path, ["cpt"]), "cpt")
    assert [(line["loss"] is None, line["skipped"]) for line in lines] == [
        (False, 0),
        (True, 1),
        (False, 1),
        (False, 1),
    ]


def test_many_non_finite_steps_stop_the_run_without_saving_them(recipe_for, tmp_path, monkeypatch):
    poison(monkeypatch, range(3, 1000))
    with pytest.raises(UserError, match="10 updates in a row"):
        train_alone(recipe_for("cpt.steps=50"), tmp_path, ["cpt"])
    last = checkpoints(tmp_path / "cpt")[-1]
    assert all(tensor.isfinite().all() for tensor in load_file(next(last.glob("rank-*"))).values())


def test_a_changed_recipe_is_refused_unless_nothing_trained_depends_on_the_change(recipe_for, tmp_path):
    train_alone(recipe_for(), tmp_path, ["cpt"])
    with pytest.raises(UserError, match=r"cpt\.learning_rate was 0\.001 and is now 0\.5"):
        train_alone(recipe_for("cpt.learning_rate=0.5"), tmp_path)
    train_alone(recipe_for("sft.steps=1", "parallel.recompute=true"), tmp_path, ["sft"])
    assert len(metrics(tmp_path, "sft")) == 1


def test_a_started_run_keeps_its_data_when_the_sources_change(corpus, tmp_path):
    copy, run = shutil.copy(corpus, tmp_path / "logs.jsonl"), tmp_path / "run"
    before = Prepared(train_alone(small_recipe(copy), run, ["cpt"]) / "data").fingerprint
    copy.write_text("".join(corpus.read_text().splitlines(keepends=True)[5:]))
    assert Prepared(train_alone(small_recipe(copy), run, ["sft"]) / "data").fingerprint == before
    shutil.rmtree(run / "data")
    with pytest.raises(UserError, match="the data has changed"):
        train_alone(small_recipe(copy), run)


def test_an_empty_pool_is_refused_before_any_stage_trains(recipe_for, tmp_path):
    with pytest.raises(UserError, match="the rl pool is empty"):
        train_alone(recipe_for("data.pools.rl=0"), tmp_path)
    assert not (tmp_path / "cpt").exists()


def test_a_stage_that_died_before_its_first_checkpoint_is_not_passed_over(recipe_for, tmp_path, monkeypatch):
    poison(monkeypatch, range(1000))
    recipe = recipe_for("cpt.steps=50", "cpt.checkpoint_every=50")
    with pytest.raises(UserError, match="in a row"):
        train_alone(recipe, tmp_path, ["cpt"])
    with pytest.raises(UserError, match="cpt has not finished"):
        train_alone(recipe, tmp_path, ["sft"])


def test_gspo_with_nothing_to_learn_from_says_so(recipe_for, tmp_path, capsys):
    train_alone(recipe_for("gspo.max_new_tokens=1"), tmp_path, ["gspo"])
    assert "gspo made no update" in capsys.readouterr().err


def test_a_stage_cannot_be_slipped_in_under_a_later_one(recipe_for, tmp_path):
    train_alone(recipe_for(), tmp_path, ["sft"])
    with pytest.raises(UserError, match="already has sft, trained without cpt"):
        train_alone(recipe_for(), tmp_path, ["cpt"])


def test_two_runs_cannot_share_a_folder(recipe_for, tmp_path):
    with open_run(recipe_for(), tmp_path, Ranks()), pytest.raises(UserError, match="another run is writing"):
        train_alone(recipe_for(), tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["parallel.engine=deepspeed", "sft.optimizer=muon"], "Muon needs whole matrices"),
        (["parallel.expert=2"], "needs a multiple of 2 ranks"),
    ],
)
def test_an_impossible_layout_is_refused_before_anything_is_written(recipe_for, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train_alone(recipe_for(*settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()
