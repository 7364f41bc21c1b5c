"""Runs inside the sandbox under the system's Python, and carries out the swe tools.

Each line of input is a tool call, and gets back one line: the output, and whether the tool failed.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from glob import iglob
from itertools import islice
from pathlib import Path

KEPT_BYTES = 100_000
MAX_MATCHES = 200


class Failure(Exception):
    """A tool failed. The message is its whole output."""


def run(command: list[str], timeout: float) -> tuple[int, str]:
    # A file and not a pipe, which a background job would hold open.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            status, note = process.wait(timeout), ""
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            status, note = 124, f"\nStopped after {timeout:g} s"
        size = output.seek(0, os.SEEK_END)
        text = os.pread(output.fileno(), KEPT_BYTES, 0)
        text += os.pread(output.fileno(), KEPT_BYTES, max(KEPT_BYTES, size - KEPT_BYTES))
    return status, (text.decode(errors="replace").rstrip("\n") + note).lstrip("\n")


def regular(path: str) -> Path:
    """Return the path, unless it is a pipe or a device, whose reading might never end."""
    if Path(path).exists() and not (Path(path).is_file() or Path(path).is_dir()):
        raise Failure(f"Error: {path} is not a regular file")
    return Path(path)


def listing(lines: list[str], empty: str) -> str:
    more = [f"({len(lines) - MAX_MATCHES} more)"] if len(lines) > MAX_MATCHES else []
    return "\n".join(lines[:MAX_MATCHES] + more) or empty


def read(path: str, offset: int, limit: int) -> str:
    with regular(path).open(errors="replace") as file:
        lines = list(islice(enumerate(file, 1), offset - 1, offset - 1 + limit))
    text = "\n".join(f"{number:>4}\t{line[:2000]}".rstrip("\n") for number, line in lines)
    return text[: 2 * KEPT_BYTES] or "(no lines)"


def write(path: str, content: str) -> str:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    regular(path).write_bytes(content.encode())
    return f"Wrote {len(content.splitlines())} lines to {path}"


def edit(path: str, old: str, new: str) -> str:
    text = regular(path).read_bytes().decode()
    if (count := text.count(old)) != 1:
        raise Failure(f"Error: the text to replace occurs {count} times in {path}, and must occur once")
    Path(path).write_bytes(text.replace(old, new).encode())
    line = text[: text.index(old)].count("\n") + 1
    first = max(1, line - 2)
    return f"Edited {path}:\n" + read(path, first, line - first + new.count("\n") + 3)


def glob(pattern: str) -> str:
    names = islice(iglob(pattern, recursive=True), 100_000)  # noqa: PTH207 - Path.glob would list .git
    return listing(sorted(name for name in names if Path(name).is_file()), "No files found")


def grep(pattern: str, path: str) -> str:
    status, text = run(["grep", "-rnHIE", "--exclude-dir=.git", "-e", pattern, "--", path], 30)
    if status > 1:
        raise Failure("\n".join(sorted(text.split("\n"))))
    # The order in which grep meets files depends on the file system.
    lines = sorted((line.removeprefix("./") for line in text.split("\n") if line), key=lambda line: line.split(":")[0])
    return listing(lines, "No matches found")


def shell(command: str, timeout: float) -> str:
    status, text = run(["bash", "-c", command], timeout)
    if status:
        raise Failure(f"{text}\n[exit code {status}]".lstrip("\n"))
    return text


def main() -> None:
    tools: dict[str, Callable[..., str]] = {tool.__name__: tool for tool in (read, write, edit, glob, grep, shell)}
    Path("repo").mkdir()
    os.chdir("repo")
    for line in sys.stdin:
        call = json.loads(line)
        try:
            reply = [tools[call["name"]](**call["arguments"]), False]
        except Failure as failure:
            reply = [str(failure), True]
        except OSError as error:
            reply = [f"Error: {error.strerror}: {error.filename or call['arguments'].get('path', '')}", True]
        except ValueError as error:
            reply = [f"Error: {error}", True]
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
