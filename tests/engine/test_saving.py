"""Indexed checkpoints, saving in the background, and export from several ranks."""

import json
import shutil
import threading
import time

import pytest

from nextstate.checksums import read_checksums, verify_folder
from nextstate.engine import background, loop
from nextstate.engine.saving import checkpoints, export_model, save_checkpoint
from nextstate.errors import UserError
from nextstate.model import tensor_files
from nextstate.model.checkpoint import PIECES, Checkpoint, Progress
from nextstate.model.loading import skeleton
from nextstate.model.tensor_files import reading_in_order
from nextstate.model.weights import Initial
from tests import tiny
from tests.ranks import on_ranks
from tests.runs import small_recipe, train_alone

SOURCE = Initial(tiny.CONFIG, 0)
SHAPES = skeleton(SOURCE.config).shapes
RANKS = 3


def rows_of(rank, shape):
    share = -(-shape[0] // RANKS)
    return slice(min(shape[0], rank * share), min(shape[0], (rank + 1) * share))


def save_and_export(world, folder):
    tensor_files.FILE_BYTES = 200_000
    rows = {name: rows_of(world.rank, shape) for name, shape in SHAPES.items()}
    pieces = [(name, own.start, SOURCE.read(name, SHAPES[name], own).clone()) for name, own in rows.items()]
    save_checkpoint(folder / "checkpoint", pieces, SOURCE, SHAPES, Progress(), world)
    checkpoint, read = Checkpoint(folder / "checkpoint"), []
    real, checkpoint.read = checkpoint.read, lambda name, *rest: (read.append(name), real(name, *rest))[1]
    export_model(checkpoint, folder / "model", SHAPES, world)
    return read


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, on_ranks(RANKS, save_and_export, folder)


def test_a_rank_opens_only_its_own_files_and_each_once(saved, monkeypatch):
    folder, opened, real = saved[0] / "checkpoint", [], tensor_files.safe_open
    monkeypatch.setattr(tensor_files, "safe_open", lambda path, *rest: (opened.append(path), real(path, *rest))[1])
    with reading_in_order():
        checkpoint = Checkpoint(folder)
        for name, shape in SHAPES.items():
            assert checkpoint.read(name, shape, rows := rows_of(1, shape)).equal(SOURCE.read(name, shape, rows))
    assert len(opened) > 1
    assert opened == sorted(folder.glob("rank-1-*"))


@pytest.mark.parametrize("indexed", [True, False])
def test_any_rows_are_read_with_or_without_the_index_and_missing_ones_are_refused(saved, tmp_path, indexed):
    folder = shutil.copytree(saved[0] / "checkpoint", tmp_path / "copy")
    if not indexed:
        (folder / PIECES).unlink()
    checkpoint = Checkpoint(folder)
    for name, shape in SHAPES.items():
        for rows in (slice(None), slice(1, shape[0] * 3 // 4 + 1), slice(0, 0)):
            assert checkpoint.read(name, shape, rows).equal(SOURCE.read(name, shape, rows))
    (folder / "rank-1-00001.safetensors").unlink()
    with pytest.raises(UserError, match=r"rank-1-00001|a file is missing"):
        Checkpoint(folder).read(*next(iter(SHAPES.items())))


def test_the_ranks_each_export_a_share_and_transformers_loads_the_whole(saved):
    folder, read = saved[0] / "model", saved[1]
    assert all(read)
    assert [name for names in read for name in names] == list(SHAPES)
    verify_folder(folder)
    assert {*read_checksums(folder)} == {path for path in folder.iterdir() if not path.name.startswith(".")}
    for name, parameter in tiny.load_oracle(folder).named_parameters():
        assert parameter.equal(SOURCE.read(name, SHAPES[name]))


def test_training_goes_on_during_a_save_which_holds_the_weights_of_its_own_step(corpus, tmp_path, monkeypatch):
    in_front = train_alone(small_recipe(corpus, "parallel.background_saves=false"), tmp_path / "front", ["cpt"])
    step, save, trained_on, waited = loop._step, background.save_checkpoint, threading.Event(), []

    def noted_step(stage, engine, settings, progress):
        metrics = step(stage, engine, settings, progress)
        if progress.step == 4:
            trained_on.set()
        return metrics

    monkeypatch.setattr(loop, "_step", noted_step)
    monkeypatch.setattr(background, "save_checkpoint", lambda *each: (waited.append(trained_on.wait(120)), save(*each)))
    behind = train_alone(small_recipe(corpus, "logging.profile_steps=[3]"), tmp_path / "behind", ["cpt"])
    assert waited == [True, True]
    for ours, expected in zip(checkpoints(behind / "cpt"), checkpoints(in_front / "cpt"), strict=True):
        assert json.loads((ours / ".checksums").read_text()) == json.loads((expected / ".checksums").read_text())

    profile = behind / "cpt/profile"
    assert sorted(path.name for path in profile.iterdir()) == ["step-3-rank-0.json.gz", "step-3-rank-0.txt"]
    assert "aten::mm" in (profile / "step-3-rank-0.txt").read_text()


def test_a_save_that_fails_in_the_background_stops_the_run(corpus, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tensor_files, "save_file", full)
    with pytest.raises(UserError, match=r"step-00000002.*No space left"):
        train_alone(small_recipe(corpus, "cpt.steps=50"), tmp_path, ["cpt"])
    assert len((tmp_path / "cpt/metrics.jsonl").read_text().splitlines()) <= 4


def test_without_room_for_a_copy_training_waits_and_says_so(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(background, "free_memory", lambda: 0)
    assert len(checkpoints(train_alone(small_recipe(corpus), tmp_path, ["cpt"]) / "cpt")) == 2
    assert "Training waits for each checkpoint" in capsys.readouterr().err


def dawdle_on_the_first_rank(world, folder):
    with world.on_host():
        if world.first:
            time.sleep(0.5)
            (folder / "done").touch()
    return (folder / "done").exists()


def test_no_rank_closes_the_savers_group_before_all_are_done_with_it(tmp_path):
    assert on_ranks(2, dawdle_on_the_first_rank, tmp_path) == [True, True]
