"""Programs written against a release keep working, and files that it wrote still open. Never loosen these tests."""

import json
import sys
from pkgutil import resolve_name

import pytest

from nextstate.runs.recipe import load_recipe
from tests.release import surface
from tests.release.harness import RELEASES, differences, read_json, unpack
from tests.release.uses import USES

VERSIONS = sorted(path.name for path in RELEASES.iterdir())
EXPECTED = {version: read_json(RELEASES / version / "expected.json") for version in VERSIONS}
NEED_THE_TERMINAL = {"agent_folder", "critic_and_gymnasium_in_the_real_terminal"}


@pytest.fixture(params=VERSIONS)
def pinned(request):
    return read_json(RELEASES / request.param / "surface.json")


def test_commands_and_flags(pinned):
    assert surface.breaks(pinned["commands"], surface.commands()) == []


def test_python_names_and_signatures(pinned):
    assert surface.breaks(pinned["python"], surface.python_names()) == []


def test_the_manuals_imports(pinned):
    assert all(resolve_name(name) for name in pinned["imports"])


@pytest.mark.parametrize(("version", "use"), [(version, use) for version in VERSIONS for use in EXPECTED[version]])
def test_use(version, use, tmp_path, monkeypatch, need_program):
    if use in NEED_THE_TERMINAL:
        need_program("bwrap", "tmux")
    unpack(RELEASES / version / "files.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])  # loading a reward adds its folder, which also holds a plug-in
    assert differences(EXPECTED[version][use], json.loads(json.dumps(USES[use]()))) == []


def test_a_stored_recipe_keeps_its_fingerprint(tmp_path):
    """Stored references and lessons are found by it. A new recipe key must be listed in `_UNUSED`."""
    unpack(RELEASES / "0.1.0" / "files.tar.xz", tmp_path)
    recipe = load_recipe([tmp_path / "run" / "recipe.toml"], ["judge.rubric=1"])
    assert recipe.fingerprint("gspo") == "caa70d754763584b"


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        (lambda a, b=1, c=2, *, d=3: None, True),
        (lambda a=0, b=1: None, True),
        (lambda a: None, False),
        (lambda a, renamed=1: None, False),
        (lambda a, b=2: None, False),
        (lambda a, c=2, b=1: None, False),
        (lambda a, *, b=1: None, False),
        (lambda a, b=1, *, c: None, False),
    ],
)
def test_only_additions_to_a_signature_pass(new, allowed):
    old = {"f": surface.parameters(lambda a, b=1: None)}
    assert (surface.breaks(old, {"f": surface.parameters(new)}) == []) == allowed


def test_only_added_keys_and_rounding_pass():
    old = {"steps": [{"loss": 2.0}], "text": "a"}
    assert differences(old, {"steps": [{"loss": 2.00001, "more": 1}], "text": "a"}) == []
    for changed in ({"steps": [{"loss": 2.001}]}, {"steps": [{}]}, {"steps": []}, {"text": "b"}):
        assert differences(old, old | changed)
