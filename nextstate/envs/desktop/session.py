"""Runs inside the sandbox under the system's Python: starts the desktop, runs action code, and reads the screen.

Each line of input is a JSON request, and gets one line of JSON back.
"""

import json
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

ACTION_SECONDS = 20
SETTLE_SECONDS = 15
QUIET_SECONDS = 0.25
MAX_CHILDREN = 100
LAYOUT_ROLES = {"filler", "panel", "scroll pane", "viewport", "split pane", "layered pane", "separator", "scroll bar"}
LAYOUT_ROLES |= {"table cell", "page tab list", "page tab", "icon", "label"}
"""Left out where they have no name and no text."""
SHOWN_STATES = ["focused", "checked", "selected", "pressed"]


def launch(*command: str, **options: Any) -> subprocess.Popen[bytes]:
    options.setdefault("stdout", subprocess.DEVNULL)
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)


def first_line(*command: str) -> str:
    """Start a server, and return the line that it prints when it is ready."""
    output = launch(*command, stdout=subprocess.PIPE).stdout
    if not output or not (line := output.readline().decode().strip()):
        sys.exit(f"{command[0]} did not start")
    return line


def activity() -> tuple[bool, int]:
    """Return whether another process has a runnable thread, and their total CPU time in milliseconds."""
    running, used = False, 0
    for task in Path("/proc").glob("[0-9]*/task/*"):
        if task.parent.parent.name != str(os.getpid()):
            with suppress(OSError, IndexError):
                running |= (task / "stat").read_text().rpartition(") ")[2][0] in "RD"
                used += int((task / "schedstat").read_text().split()[0])
    return running, used // 1_000_000


def settle() -> None:
    """Wait until the programs have been idle for a while. A fixed pause would be too short under load."""
    deadline = time.monotonic() + SETTLE_SECONDS
    before = activity()[1]
    while time.monotonic() < deadline:
        time.sleep(QUIET_SECONDS)
        running, used = activity()
        if not running and abs(used - before) <= 2:
            return
        before = used


def describe(atspi: Any, node: Any, depth: int) -> Iterator[str]:
    states = node.getState()
    if not states.contains(atspi.STATE_SHOWING):
        return
    role, name, interfaces = node.getRoleName(), node.name.strip(), node.get_interfaces()
    text = node.queryText().getText(0, -1) if "Text" in interfaces else ""
    if name or text or role not in LAYOUT_ROLES:
        line = f"{'  ' * depth}{role} {json.dumps(name, ensure_ascii=False)}"
        if text and text.strip() != name:
            line += f" text={json.dumps(text, ensure_ascii=False)}"
        if "Component" in interfaces:
            box = node.queryComponent().getExtents(atspi.DESKTOP_COORDS)
            line += f" ({box.x}, {box.y}, {box.width}, {box.height})"
        flags = [state for state in SHOWN_STATES if states.contains(getattr(atspi, f"STATE_{state.upper()}"))]
        yield " ".join([line, *flags, *([] if states.contains(atspi.STATE_SENSITIVE) else ["disabled"])])
        depth += 1
    # A closed menu's items are never showing, and asking each of them is most of the cost of a reading.
    if role != "menu" or states.contains(atspi.STATE_SELECTED):
        for index in range(min(node.childCount, MAX_CHILDREN)):
            if child := node.getChildAtIndex(index):
                yield from describe(atspi, child, depth)


def read_screen(atspi: Any) -> str:
    glib = import_module("gi.repository.GLib")
    for _ in range(3):
        try:
            # The library learns of programs that came and went only from events.
            while glib.MainContext.default().iteration(False):
                pass
            desktop = atspi.Registry.getDesktop(0)
            desktop.clear_cache()
            windows = [window for program in desktop if program for window in program if window]
            return "\n".join(line for window in windows for line in describe(atspi, window, 0))
        except glib.Error:
            # A window closed while it was being read.
            settle()
    sys.exit("the screen cannot be read")


def run_action(code: str) -> str:
    """Run code in a child, so that it cannot disturb this process, and return its error."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        for descriptor in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        signal.alarm(ACTION_SECONDS)
        try:
            exec(compile(code, "<action>", "exec"), {"pyautogui": import_module("pyautogui"), "time": time})
        except Exception as error:
            os.write(writer, traceback.format_exception_only(error)[-1].strip().encode()[:2000])
        finally:
            os._exit(0)
    os.close(writer)
    status = os.waitpid(child, 0)[1]
    os.set_blocking(reader, False)
    with os.fdopen(reader, "rb", buffering=0) as pipe:
        error_text = (pipe.read(2000) or b"").decode(errors="replace")
    return f"TimeoutError: stopped after {ACTION_SECONDS} s" if status == signal.SIGALRM else error_text


def start(program: list[str], files: dict[str, str]) -> Any:
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
        # File dialogs show dates.
        os.utime(name, (1_700_000_000, 1_700_000_000))
    screen = f"{os.environ['SCREEN']}x24"
    os.environ["DISPLAY"] = ":" + first_line(
        "Xvfb", "-displayfd", "1", "-noreset", "-extension", "GLX", "-screen", "0", screen
    )
    bus = first_line("dbus-daemon", "--session", "--nofork", "--print-address", "--address=unix:path=/tmp/bus")
    os.environ["DBUS_SESSION_BUS_ADDRESS"] = bus
    first_line("openbox", "--sm-disable", "--startup", "echo ready")
    atspi = import_module("pyatspi")
    atspi.setTimeout(20_000, 20_000)
    atspi.Registry.getDesktop(0)
    running = launch(*program)
    while not read_screen(atspi):
        if running.poll() is not None:
            sys.exit(f"{program[0]} ended with status {running.returncode}")
        settle()
    return atspi


def main() -> None:
    for number, line in enumerate(sys.stdin):
        request = json.loads(line)
        if number:
            error = run_action(request["code"])
        else:
            atspi, error = start(**request), ""
        settle()
        print(json.dumps({"error": error, "screen": read_screen(atspi)}), flush=True)


if __name__ == "__main__":
    main()
