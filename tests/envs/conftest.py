import os
import sys
from pathlib import Path

import pytest

from nextstate.data.trajectory import read_trajectories
from nextstate.envs.registry import make_environment
from tests.command_line import run

PROGRAMS = {
    "terminal": ["bwrap", "tmux", "git", "less", "nano"],
    "swe": ["bwrap", "git", "pytest-3"],
    "mcp": ["bwrap", "git", "mcp-server-filesystem", "mcp-server-memory"],
    "search": [],
    "web": ["chromium"],
    "os": ["bwrap", "Xvfb", "openbox", "xdotool", "galculator", "mousepad", "pcmanfm"],
    "android": [],
    "api": [],
}


@pytest.fixture
def start(need_program):
    """`start(domain, **options)` gives an environment that has been reset, and closes it after the test."""
    started = []

    def start(domain, seed=0, **options):
        need_program(*PROGRAMS[domain])
        started.append(make_environment(domain, **options))
        started[-1].opening = started[-1].reset(seed)
        return started[-1]

    yield start
    for environment in started:
        environment.close()


@pytest.fixture
def record(tmp_path, need_program):
    """`record(domain, *arguments)` runs the command, and returns the trajectories in its file."""

    def record(domain, *arguments, out=tmp_path / "out.jsonl"):
        need_program(*PROGRAMS.get(domain, []))
        run("record", domain, "--out", out, *arguments)
        return list(read_trajectories(out))

    return record


@pytest.fixture
def fake_adb(tmp_path, monkeypatch):
    """Put an `adb` with one imaginary device first on the PATH, and return the file that holds the device's state."""
    program = tmp_path / "bin" / "adb"
    program.parent.mkdir()
    program.write_text(f"#!{sys.executable} -IS\n" + Path(__file__).with_name("fake_adb.py").read_text())
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    return program.with_name("device.json")


@pytest.fixture
def documents(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = tmp_path / "manual"
    (folder / "birds").mkdir(parents=True)
    (folder / "birds" / "heron.html").write_text(
        "<nav>Menu</nav><main><h1>Herons</h1><p>Herons wade in <b>marshes</b>.</p><script>secret()</script>"
        "<h2>Nesting habits</h2><p>They nest in colonies.</p></main>"
    )
    (folder / "tides.md").write_text("# Tides\n\n```\n# not a heading\n```\n\n" + "The moon pulls the sea.\n\n" * 200)
    (folder / "note one.txt").write_text("Copper conducts heat.\n")
    return folder
