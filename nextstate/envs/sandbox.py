"""The bubblewrap sandbox, and the checks for the system programs that environments run.

A sandbox has no network, a read-only system, none of the user's files or variables, and limits on its resources.
"""

import json
import os
import re
import select
import shutil
import stat
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from nextstate.envs.real import EnvironmentFailed
from nextstate.errors import UserError

SYSTEM_PATH = "/usr/bin:/bin:/usr/local/bin"
SYSTEM_PYTHON = "/usr/bin/python3"
HOME = "/home/user"
MAX_PROCESSES = 256
MAX_MEMORY = 4 << 30
MAX_DISK = 512 << 20
MAX_LINE = 16 << 20
WATCH_SECONDS = 0.5

FILE_FAULTS = {
    "read_only": "The files and folders are read-only: any change to them is refused for lack of permission.",
    "unreadable": "The files have lost their read permission: reading their contents is refused.",
}

_VARIABLES = {"HOME": HOME, "USER": "user", "SHELL": "/bin/bash", "PATH": SYSTEM_PATH, "LANG": "C.UTF-8", "TZ": "UTC"}
_FILES = {
    "/etc/passwd": f"user:x:1000:1000:User:{HOME}:/bin/bash\n",
    "/etc/group": "user:x:1000:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n",
    "/etc/gitconfig": "[user]\nname = User\nemail = user@example.com\n[init]\ndefaultBranch = main\n",
}
_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"]
_AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


def require(packages: dict[str, str], path: str | None = SYSTEM_PATH) -> None:
    """Check for programs, given with their Debian packages. A `path` of None searches the user's own."""
    if missing := {program: package for program, package in packages.items() if not shutil.which(program, path=path)}:
        install = " ".join(dict.fromkeys(missing.values()))
        raise UserError(f"cannot find {', '.join(missing)}. On Debian or Ubuntu, run: sudo apt-get install {install}")


@cache
def require_module(module: str, package: str) -> str:
    """Check for a module of the system's Python, which is the one that the sandbox has, and return its version."""
    require({SYSTEM_PYTHON: "python3"})
    code = f"import {module}; print(getattr({module}, '__version__', 'unknown'))"
    result = subprocess.run([SYSTEM_PYTHON, "-I", "-c", code], capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"{SYSTEM_PYTHON} lacks {module}. On Debian or Ubuntu, run: sudo apt-get install {package}")
    return result.stdout.strip()


@cache
def version(program: str, flag: str = "--version", path: str | None = SYSTEM_PATH) -> str:
    found = shutil.which(program, path=path) or program
    result = subprocess.run([found, flag], capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=60)
    number = re.search(r"\d+(\.\d+)+[a-z]?|(?<= )\d+(?= )", result.stdout + result.stderr)
    return number[0] if number else "unknown"


@cache
def package_versions(*packages: str) -> dict[str, str]:
    """Return Debian packages' versions. Graphical programs need a display even to print their own."""
    known = {}
    if shutil.which("dpkg-query"):
        listing = subprocess.run(["dpkg-query", "--show", *packages], capture_output=True, text=True).stdout
        known = dict(line.split("\t") for line in listing.splitlines())
    return {package: known.get(package, "unknown") for package in packages}


def fault_script(fault: str, active: bool) -> str:
    """The shell command that causes or repairs one of `FILE_FAULTS` from inside."""
    sign = "-" if active else "+"
    return f"chmod -R u{sign}w {HOME}" if fault == "read_only" else f"find {HOME} -type f -exec chmod u{sign}r {{}} +"


def sandboxed(
    command: Sequence[str],
    *,
    mounts: Sequence[Path] = (),
    home: Path | None = None,
    variables: Mapping[str, str] | None = None,
    descriptors: Mapping[str, int] | None = None,
) -> list[str]:
    """The command line that runs `command` in a sandbox. Start it in a new session, away from the user's terminal.

    `mounts` are shown read-only at their own paths. The home folder is `home`, or else empty and in memory.
    """
    line = ["bwrap", "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent", "--clearenv"]
    line += ["--uid", "1000", "--gid", "1000", "--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    for folder in ["/tmp", "/dev/shm"] if home else ["/tmp", "/dev/shm", HOME]:
        line += ["--size", str(MAX_DISK), "--tmpfs", folder]
    if home:
        line += ["--bind", str(home), HOME]
    for path in map(Path, _SYSTEM):
        line += ["--symlink", str(path.readlink())] if path.is_symlink() else ["--ro-bind-try", str(path)]
        line.append(str(path))
    for path in mounts:
        line += ["--ro-bind", str(path), str(path)]
    for name, descriptor in (descriptors or {}).items():
        line += ["--perms", "0644", "--file", str(descriptor), name]
    for name, value in {**_VARIABLES, **(variables or {})}.items():
        line += ["--setenv", name, value]
    line += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", HOME]
    limits = [f"--nproc={2 * MAX_PROCESSES}", f"--data={MAX_MEMORY}", f"--fsize={MAX_DISK}", "--core=0"]
    return [*line, "prlimit", *limits, *command]


@cache
def check_sandbox() -> None:
    """Raise `UserError` if a sandbox cannot start on this machine."""
    require({"bwrap": "bubblewrap", "prlimit": "util-linux"})
    if complaint := _try(sandboxed(["true"])):
        raise UserError(
            f"the sandbox does not start, and an agent's commands never run without one: {complaint}\n"
            "It needs bubblewrap 0.7 or later, and user namespaces. In Docker, pass --privileged; on Ubuntu 24.04, "
            "allow them for bwrap with an AppArmor profile."
        )


def _try(line: list[str]) -> str:
    result = subprocess.run(line, env={"PATH": SYSTEM_PATH}, capture_output=True, text=True, start_new_session=True)
    return (result.stderr.strip() or f"exit status {result.returncode}") if result.returncode else ""


@cache
def _unprivileged(mounts: tuple[Path, ...]) -> list[str]:
    """Return a command prefix that drops from root to nobody, if that works. The process limit exempts root."""
    if os.geteuid() or not all(path.stat().st_mode & stat.S_IROTH for path in mounts):
        return []
    return [] if _try(_AS_NOBODY + sandboxed(["true"], mounts=mounts)) else _AS_NOBODY


class Sandbox:
    """A program running in its own sandbox, with line-based input and output. It dies with this process."""

    _process: subprocess.Popen[bytes]

    def __init__(
        self,
        command: Sequence[str],
        *,
        files: Mapping[str, str | bytes] | None = None,
        mounts: Sequence[Path] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - it lives until `close`
        self._buffer = bytearray()
        self._closed = threading.Event()
        self._breach = ""
        with ExitStack() as stack:
            descriptors = {}
            for name, content in {**_FILES, **(files or {})}.items():
                file = stack.enter_context(os.fdopen(os.memfd_create("file"), "w+b"))
                file.write(content.encode() if isinstance(content, str) else content)
                file.seek(0)
                descriptors[name] = file.fileno()
            line = sandboxed(command, mounts=mounts, variables=variables, descriptors=descriptors)
            started: Future[None] = Future()
            arguments = (_unprivileged(tuple(mounts)) + line, list(descriptors.values()), started)
            threading.Thread(target=self._start_and_watch, args=arguments, daemon=True).start()
            started.result()
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout

    def _start_and_watch(self, line: list[str], descriptors: list[int], started: Future[None]) -> None:
        # bwrap dies with the thread that started it, so that must be one that lasts as long as the sandbox.
        try:
            self._process = subprocess.Popen(
                line,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env={"PATH": SYSTEM_PATH},
                pass_fds=descriptors,
                start_new_session=True,
            )
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(None)
        # The kernel's limits hold for each process; these hold for their sum.
        while not self._breach and not self._closed.wait(WATCH_SECONDS):
            inside = self._inside("memory_info")
            if len(inside) > MAX_PROCESSES:
                self._breach = f"more than {MAX_PROCESSES} processes"
            elif sum(memory.rss - memory.shared for memory in inside) > MAX_MEMORY:
                self._breach = f"more than {MAX_MEMORY >> 20} MiB of memory"
        self._process.kill()

    def _inside(self, measure: str) -> list[Any]:
        values = []
        with suppress(psutil.Error):
            for process in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    values.append(getattr(process, measure)())
        return values

    def busy(self) -> bool:
        """Whether any process inside is computing or waiting for a processor."""
        return not {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP}.isdisjoint(self._inside("status"))

    def write_line(self, line: str) -> None:
        try:
            self._input.write(line.encode() + b"\n")
            self._input.flush()
        except BrokenPipeError:
            raise self._ended() from None

    def read_line(self, deadline: float) -> bytes | None:
        """The next line, or None if there is none by `deadline` on the monotonic clock."""
        while (end := self._buffer.find(b"\n")) < 0:
            if len(self._buffer) > MAX_LINE:
                raise EnvironmentFailed(f"the sandbox wrote a line of more than {MAX_LINE >> 20} MiB")
            waiting = select.poll()
            waiting.register(self._output, select.POLLIN)
            if not waiting.poll(max(0, deadline - time.monotonic()) * 1000):
                return None
            if not (chunk := os.read(self._output.fileno(), 1 << 16)):
                raise self._ended()
            self._buffer += chunk
        line = bytes(self._buffer[:end])
        del self._buffer[: end + 1]
        return line

    def ask(self, request: Any, seconds: float) -> Any:
        """Send one line of JSON and return the one that answers it."""
        self.write_line(json.dumps(request))
        if (line := self.read_line(time.monotonic() + seconds)) is None:
            raise EnvironmentFailed(f"the sandbox did not answer within {seconds:g} s")
        return json.loads(line)

    def _ended(self) -> EnvironmentFailed:
        if self._breach:
            return EnvironmentFailed(f"the sandbox was stopped for using {self._breach}")
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 500))
        return EnvironmentFailed(f"the sandbox ended: {self._errors.read().decode(errors='replace').strip()}")

    def close(self) -> None:
        """Kill bwrap. That ends the sandbox's first process, and the kernel then ends the others."""
        self._closed.set()
        self._process.kill()
        self._process.wait()
        for file in (self._input, self._output, self._errors):
            with suppress(BrokenPipeError):
                file.close()
