"""The swe domain: tool calls on a copy of a git repository. `workspace.py` runs them inside the sandbox."""

import io
import subprocess
import tarfile
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from random import Random
from typing import Any

from pydantic import DirectoryPath, Field

from nextstate.data.actions import TOOL_ACTION_SPACE, ActionError
from nextstate.envs.calls import Tool, parse_tool, tool_schemas
from nextstate.envs.environment import Opening
from nextstate.envs.policy import Moves
from nextstate.envs.real import EnvironmentFailed, EnvironmentOptions, RealEnvironment, clip
from nextstate.envs.sandbox import (
    FILE_FAULTS,
    HOME,
    MAX_DISK,
    SYSTEM_PATH,
    SYSTEM_PYTHON,
    Sandbox,
    check_sandbox,
    fault_script,
    require,
    require_module,
    version,
)
from nextstate.envs.swe.explorer import explore_project, explore_repository
from nextstate.envs.swe.project import generate_project
from nextstate.errors import UserError

MAX_SHELL_SECONDS = 120
LISTED_FILES = 100
_SET_UP = (
    "tar -xf /opt/nextstate/repo.tar && git init -q && echo .pytest_cache >> .git/info/exclude && git add -Af && "
    "GIT_AUTHOR_DATE=2024-01-02T09:00:00Z GIT_COMMITTER_DATE=2024-01-02T09:00:00Z git commit -qm 'Initial commit'"
)
# Cached bytecode would hide an edit that keeps a file's size and is made within the same second.
_VARIABLES = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "0"}


class Read(Tool):
    """Read a file, with line numbers."""

    path: str
    offset: int = Field(1, ge=1)
    """The first line."""
    limit: int = Field(400, ge=1)


class Write(Tool):
    """Create or replace a file."""

    path: str
    content: str


class Edit(Tool):
    """Replace text that occurs exactly once in a file."""

    path: str
    old: str = Field(min_length=1)
    new: str


class Glob(Tool):
    """List the files that match a pattern such as **/*.py."""

    pattern: str


class Grep(Tool):
    """Search files for a regular expression."""

    pattern: str
    path: str = "."


class Shell(Tool):
    """Run a bash command in the repository's root."""

    command: str
    timeout: float = Field(default=30, gt=0, le=MAX_SHELL_SECONDS)


TOOLS: dict[str, type[Tool]] = {tool.__name__.lower(): tool for tool in (Read, Write, Edit, Glob, Grep, Shell)}


class RepositoryOptions(EnvironmentOptions):
    repo: DirectoryPath | None = None
    """Your git repository. Each episode gets a copy of the files at HEAD. Default: generated projects with a bug."""
    mounts: tuple[DirectoryPath, ...] = ()
    """Folders shown read-only, such as a virtual environment and its Python. Their `bin` folders lead the PATH."""


class Repository(RealEnvironment):
    domain = "swe"
    Options = RepositoryOptions
    faults = FILE_FAULTS
    options: RepositoryOptions

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        check_sandbox()
        require({"git": "git", SYSTEM_PYTHON: "python3"})
        self._versions = {"git": version("git"), "python": version(SYSTEM_PYTHON)}
        if not self.options.repo:
            self._versions["pytest"] = require_module("pytest", "python3-pytest")
        self._sandbox: Sandbox | None = None

    @cached_property
    def _users_archive(self) -> bytes:
        repo = self.options.repo
        result = subprocess.run(["git", "-C", str(repo), "archive", "HEAD"], capture_output=True)
        if result.returncode:
            raise UserError(f"repo={repo} must be a git repository with a commit: {result.stderr.decode().strip()}")
        if len(result.stdout) > MAX_DISK // 3:
            raise UserError(f"repo={repo} holds more than {MAX_DISK // 3 >> 20} MiB; name one of its folders instead")
        return result.stdout

    def reset(self, seed: int = 0) -> Opening:
        self.close()
        archive = self._users_archive if self.options.repo else generate_project(seed).archive()
        mounts = [path.resolve() for path in self.options.mounts]
        script = files(__package__).joinpath("workspace.py").read_bytes()
        self._sandbox = Sandbox(
            [SYSTEM_PYTHON, "-I", "/opt/nextstate/workspace.py"],
            files={"/opt/nextstate/workspace.py": script, "/opt/nextstate/repo.tar": archive},
            mounts=mounts,
            variables=_VARIABLES | {"PATH": ":".join([*(str(Path(path, "bin")) for path in mounts), SYSTEM_PATH])},
        )
        output, failed = self._call(Shell(command=_SET_UP, timeout=MAX_SHELL_SECONDS))
        if failed:
            raise EnvironmentFailed(f"cannot set up the repository: {output}")
        paths = _paths(archive)
        more = f" and {len(paths) - LISTED_FILES} more" if len(paths) > LISTED_FILES else ""
        state = f"A git repository at {HOME}/repo with one commit. Files: {', '.join(paths[:LISTED_FILES])}{more}"
        return Opening(
            state, TOOL_ACTION_SPACE, tools=tool_schemas(TOOLS), meta={"seed": seed, "versions": self._versions}
        )

    def step(self, action: str) -> str:
        try:
            output, self.failed = self._call(parse_tool(action, TOOLS))
        except ActionError as error:
            output, self.failed = f"Error: {error}", True
        return clip(output)

    def _call(self, tool: Tool) -> tuple[str, bool]:
        assert self._sandbox, "call reset first"
        call = {"name": type(tool).__name__.lower(), "arguments": tool.model_dump()}
        output, failed = self._sandbox.ask(call, MAX_SHELL_SECONDS + 30)
        return output, failed

    def set_fault(self, fault: str, active: bool) -> None:
        self._call(Shell(command=fault_script(fault, active)))

    def explore(self, opening: Opening, random: Random) -> Moves:
        if self.options.repo:
            return explore_repository(_paths(self._users_archive), random)
        return explore_project(generate_project(opening.meta["seed"]), random)

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()
            self._sandbox = None


def _paths(archive: bytes) -> list[str]:
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return sorted(member.name for member in tar if member.isfile())
