import subprocess
from random import Random

import pytest

from nextstate.data.actions import tool_action
from nextstate.envs.swe.project import generate_project
from nextstate.errors import UserError


def call(environment, tool, /, **arguments):
    return environment.step(tool_action(tool, **arguments))


def test_every_generated_bug_fails_its_test():
    for seed in range(300):
        project = generate_project(seed)
        source, name = project.files[project.bug.path], project.bug.function
        tests = project.files[f"tests/test_{project.bug.path.split('/')[1]}"].partition("\n")[2]
        exec(f"{source.replace(project.bug.wrong, project.bug.right)}\n{tests}\ntest_{name}()", {})
        with pytest.raises((AssertionError, NameError, AttributeError)):
            exec(f"{source}\n{tests}\ntest_{name}()", {})


def test_pytest_fails_until_the_bug_is_fixed(start):
    repository, bug = start("swe", seed=3), generate_project(3).bug
    assert "1 failed, 3 passed" in call(repository, "shell", command="python3 -m pytest -q")
    assert repository.failed
    assert bug.right in call(repository, "edit", path=bug.path, old=bug.wrong, new=bug.right)
    assert "4 passed" in call(repository, "shell", command="python3 -m pytest -q")
    assert not repository.failed


def test_the_file_tools(start):
    repository = start("swe")
    assert call(repository, "write", path="a/b.txt", content="x\né\nx\n") == "Wrote 3 lines to a/b.txt"
    assert call(repository, "read", path="a/b.txt", offset=2, limit=1) == "   2\té"
    assert call(repository, "glob", pattern="**/*.txt") == "a/b.txt"
    assert call(repository, "grep", pattern="^x$") == "a/b.txt:1:x\na/b.txt:3:x"
    assert "occurs 2 times" in call(repository, "edit", path="a/b.txt", old="x", new="y")
    assert call(repository, "read", path="a") == "Error: Is a directory: a"
    assert "not a regular file" in call(repository, "read", path="/dev/zero")


def test_a_command_is_limited_in_time_and_output(start):
    repository = start("swe")
    assert call(repository, "shell", command="sleep 100", timeout=0.2) == "Stopped after 0.2 s\n[exit code 124]"
    output = call(repository, "shell", command="sleep 100 & seq 200000")
    assert output.startswith("1\n2\n") and output.endswith("200000") and "characters cut" in output


def test_the_users_repository_is_copied_and_left_alone(record, tmp_path, need_program):
    need_program("git")
    repo = tmp_path / "repo"
    repo.mkdir()
    (repo / "main.py").write_text(f"def calculate():\n    return {Random(0).random()}\n")
    with pytest.raises(UserError, match="must be a git repository"):
        record("swe", "--episodes", 1, "--set", f"repo={repo}")
    script = "git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm a && touch .env"
    subprocess.run(script, shell=True, cwd=repo, check=True)
    [trajectory] = record("swe", "--episodes", 1, "--set", f"repo={repo}")
    assert trajectory.initial_state.endswith("Files: main.py")
    assert any(turn.observation.startswith("Edited main.py") for turn in trajectory.turns)
    assert subprocess.check_output(["git", "status", "--short"], cwd=repo) == b"?? .env\n"


def test_mounted_programs_lead_the_path(start, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "ours").write_text("#!/bin/sh\necho mounted")
    (tmp_path / "bin" / "ours").chmod(0o755)
    assert call(start("swe", mounts=[tmp_path]), "shell", command="ours") == "mounted"
