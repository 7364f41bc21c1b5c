import os
import shutil
from itertools import islice
from pathlib import Path

import pytest

_SHIPPED_CORPUS = Path(__file__).parents[1] / "nextstate/data/corpora/terminal.jsonl.xz"
# Placeholders are then the same on every machine, and no key is written into the user's home folder.
os.environ["NEXTSTATE_REDACTION_KEY"] = "tests"


def _unavailable(reason):
    """Skip on a user's machine. CI provides everything but a GPU, so there it is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def need_program():
    def need(*programs):
        for program in programs:
            if not shutil.which(program):
                _unavailable(f"{program} is not installed")

    return need


@pytest.fixture(scope="session")
def shared_data():
    """The folder that holds `samples/`, `corpora/` and `reference/`: real data that the project does not ship."""
    if "NEXTSTATE_TEST_DATA" not in os.environ:
        _unavailable("NEXTSTATE_TEST_DATA is not set")
    if os.environ["NEXTSTATE_TEST_DATA"] == "none":
        pytest.skip("NEXTSTATE_TEST_DATA=none: this machine has no real data")
    return Path(os.environ["NEXTSTATE_TEST_DATA"])


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The first episodes of the shipped corpus."""
    from nextstate.data.trajectory import read_trajectories, write_trajectories

    path = tmp_path_factory.mktemp("corpus") / "terminal.jsonl"
    write_trajectories(path, islice(read_trajectories(_SHIPPED_CORPUS), 150))
    return path


@pytest.fixture(scope="session")
def base_run(corpus, tmp_path_factory):
    """A run whose SFT model answers in tags some of the time, so that GSPO has rewards to tell apart."""
    from tests.runs import small_recipe, train_alone

    recipe = small_recipe(corpus, "sft.steps=100", "sft.learning_rate=1e-2", "sft.checkpoint_every=100")
    return train_alone(recipe, tmp_path_factory.mktemp("base"), ["sft"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
