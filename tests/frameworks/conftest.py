"""One `nextstate serve none --logs` of tau-bench's airline, and two tasks in it."""

import os
import shutil
from pathlib import Path

import pytest

from tests.frameworks.airline import ROOT, TASKS
from tests.serving.servers import serve_command

# The first call of `calculate` fails inside the simulator, which makes verifiers' client reconnect.
HANDLERS = """
from itertools import count
calls = count()
HANDLERS = {"calculate": lambda expression: str(2 // min(1, next(calls)))}
"""


@pytest.fixture(scope="session")
def airline(shared_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("airline")
    (folder / "handlers.py").write_text(HANDLERS)
    logs = shared_data / "corpora/tools-tau-bench.jsonl.gz"
    flags = ["--logs", logs, "--handlers", folder / "handlers.py", "--min-confidence", 0.9]
    with serve_command("serve", "none", *flags, env=os.environ | {"XDG_CACHE_HOME": str(folder)}) as url:
        yield url


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A folder with the manual's task file."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tasks.jsonl").write_text(TASKS)
    return tmp_path


@pytest.fixture
def framework(need_program):
    """From a framework's command to its environment's `bin/`, and variables with which it imports this checkout."""

    def find(command):
        need_program(command)
        folder = Path(shutil.which(command)).parent
        paths = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": f"{ROOT}:{ROOT / 'examples'}"}
        return folder, os.environ | paths | {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_OFFLINE": "1"}

    return find
