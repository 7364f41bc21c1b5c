"""Each kind of stored file is cut, zeroed or deleted. The run ends with the unbroken weights, or names the file."""

import random
import shutil

import pytest
from typer.testing import CliRunner

from nextstate.checksums import CHECKSUMS, Damaged
from nextstate.cli.main import app
from nextstate.data.preparation import run as preparation
from nextstate.data.prepared import Prepared
from nextstate.engine import loop
from nextstate.errors import UserError
from nextstate.model.loading import load_model
from nextstate.runs.recipe import load_recipe
from tests.runs import metrics, small_recipe, train_alone

STAGES = ["cpt", "sft"]
SETTINGS = [
    "cpt.steps=2",
    "sft={steps=6, learning_rate=3e-3, validate_every=1, keep_best=true, validate_scores=false}",
    "validation.trajectories=2",
]
# Whether the run must repair or survive each, rather than stop.
FILES = {
    "recipe.toml": False,
    "data.fingerprint": False,
    "data/manifest.json": True,
    "data/tokenizer/tokenizer.json": True,
    **{
        f"data/shards/*/{name}": True for name in ("sft.jsonl", "sft.offsets", "sft.crc", "validation.jsonl", CHECKSUMS)
    },
    **{f"data/shards/*/tokens-0.{suffix}": True for suffix in ("bin", "idx", "mask.bin")},
    "data/cache/scan-*/0.jsonl": True,
    **{f"cpt/model/{name}": False for name in ("model.safetensors", "config.json", "nextstate.json")},
    **{f"sft/checkpoints/step-*4/{name}": True for name in ("rank-*", "checkpoint.json", "tokenizer.json", CHECKSUMS)},
    "sft/best/step-*4/rank-*": True,
    "sft/metrics.jsonl": True,
}


def damage(path, how):
    content, chance = path.read_bytes(), random.Random(f"{path.name} {how}")
    place = chance.randrange(len(content) // 4, 3 * len(content) // 4)
    if how == "delete":
        path.unlink()
    elif how == "cut":
        path.write_bytes(content[:place])
    else:
        path.write_bytes(content[:place] + bytes(len(content[place : place + 4096])) + content[place + 4096 :])
        assert path.read_bytes() != content


def final(run):
    return (run / "sft/model/model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def recipe(corpus):
    return small_recipe(corpus, *SETTINGS)


@pytest.fixture(scope="module")
def unbroken(recipe, tmp_path_factory):
    return final(train_alone(recipe, tmp_path_factory.mktemp("unbroken"), STAGES))


@pytest.fixture(scope="module")
def _killed(recipe, tmp_path_factory):
    out, real = tmp_path_factory.mktemp("killed"), loop._step
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "_step", lambda *each: 1 / 0 if each[-1].step == 5 else real(*each))
        train_alone(recipe, out, STAGES)
    return out


@pytest.fixture
def killed(_killed, tmp_path):
    """A run that died in SFT's sixth step, with checkpoints of the second and the fourth."""
    return shutil.copytree(_killed, tmp_path / "run")


@pytest.mark.parametrize("how", ["cut", "zero", "delete"])
@pytest.mark.parametrize("pattern", FILES)
def test_damage_is_repaired_or_named(recipe, unbroken, killed, capsys, pattern, how):
    (path,) = killed.glob(pattern)
    damage(path, how)
    if "cache" in pattern:  # read only if something else needs rebuilding
        next(killed.glob("data/shards/*/sft.jsonl")).unlink()
    try:
        train_alone(recipe, killed, STAGES)
    except UserError as error:
        assert not FILES[pattern]
        assert str(path) in str(error)
        return
    assert final(killed) == unbroken
    assert str(path) in capsys.readouterr().err or (
        how == "delete" and path.name in (CHECKSUMS, "recipe.toml", "data.fingerprint")
    )


def test_with_no_sound_checkpoint_the_run_stops_and_keeps_them(recipe, killed):
    for file in killed.glob("sft/checkpoints/*/rank-*"):
        damage(file, "zero")
    with pytest.raises(UserError, match=r"no sound checkpoint.*step-00000004.*step-00000002"):
        train_alone(recipe, killed, STAGES)
    assert len(list(killed.glob("sft/checkpoints/step-*"))) == 2


def test_a_damaged_model_is_refused_and_written_again_once_deleted(recipe, unbroken, killed):
    damage(killed / "cpt/model/model.safetensors", "zero")
    with pytest.raises(Damaged, match=r"model\.safetensors is damaged"):
        load_model(killed)
    shutil.rmtree(killed / "cpt/model")
    assert final(train_alone(recipe, killed, STAGES)) == unbroken


def test_large_data_is_verified_as_it_is_read_and_prepare_repairs_it(recipe, unbroken, killed, monkeypatch):
    monkeypatch.setattr(preparation, "_QUICK_BYTES", 0)
    for name in ("sft.offsets", "tokens-0.bin"):
        (path,) = killed.glob(f"data/shards/*/{name}")
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(UserError, match=r"sft\.offsets is damaged"):
        train_alone(recipe, killed, STAGES)
    with pytest.raises(Damaged, match="nextstate prepare"):
        Prepared(killed / "data").documents(0)[0]
    train_alone(recipe, killed, [])
    assert final(train_alone(recipe, killed, STAGES)) == unbroken


def test_data_without_checksums_is_checked_by_its_shards_hash(recipe, unbroken, killed, capsys):
    manifest = killed / "data/manifest.json"
    manifest.write_text(manifest.read_text().replace('"checksums":true', '"checksums":false'))
    for path in [*killed.rglob(CHECKSUMS), *killed.rglob("*.crc")]:
        path.unlink()
    damage(next(killed.glob("data/shards/*/tokens-0.bin")), "zero")
    assert final(train_alone(recipe, killed, STAGES)) == unbroken
    assert "Preparing the data again" in capsys.readouterr().err


def test_data_is_not_rebuilt_from_changed_sources(corpus, tmp_path):
    copy, run = shutil.copy(corpus, tmp_path / "logs.jsonl"), tmp_path / "run"
    train_alone(small_recipe(copy, "cpt.steps=1"), run, ["cpt"])
    (path,) = run.glob("data/shards/*/sft.jsonl")
    sound = path.read_bytes()
    damage(path, "cut")
    copy.write_text("".join(corpus.read_text().splitlines(keepends=True)[5:]))
    with pytest.raises(UserError, match=r"sft\.jsonl is damaged.*cannot be rebuilt: the data has changed"):
        train_alone(small_recipe(copy, "cpt.steps=1"), run, ["sft"])
    path.write_bytes(sound)
    assert len(metrics(train_alone(small_recipe(copy, "cpt.steps=1"), run, ["sft"]), "sft")) == 4


def test_a_stored_recipe_that_lost_its_last_lines_is_refused(killed):
    file = killed / "recipe.toml"
    file.write_text(file.read_text().partition("[gspo]")[0])
    with pytest.raises(Damaged, match="cut short"):
        load_recipe([file])


def test_leftovers_of_a_killed_run_are_removed(recipe, killed):
    for name in (
        ".partial-1-recipe.toml",
        "sft/best/.partial-step-5",
        "data/shards/.partial-1-a",
        "cpt/.replaced-1-model",
    ):
        (killed / name).mkdir()
    train_alone(recipe, killed, [])
    assert not [*killed.rglob(".partial-*"), *killed.rglob(".replaced-*")]


def test_convert_takes_the_newest_of_several_checkpoints(killed, tmp_path):
    older, newest = sorted(killed.glob("sft/checkpoints/*"))
    for name, sources in {"both": [older, newest], "one": [newest]}.items():
        CliRunner().invoke(app, ["convert", *map(str, sources), str(tmp_path / name)], catch_exceptions=False)
    assert (tmp_path / "both/model.safetensors").read_bytes() == (tmp_path / "one/model.safetensors").read_bytes()
