"""The os domain: actions are pyautogui code, and the observation is the accessibility tree with coordinates.

Each program has an explorer, which finds what to click in the last observation.
"""

import re
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from random import Random
from typing import Any

from nextstate.envs.environment import Opening
from nextstate.envs.policy import WORDS, Move, Moves, phrase
from nextstate.envs.real import EnvironmentFailed, EnvironmentOptions, RealEnvironment, clip
from nextstate.envs.sandbox import (
    HOME,
    SYSTEM_PYTHON,
    Sandbox,
    check_sandbox,
    package_versions,
    require,
    require_module,
)
from nextstate.errors import UserError

SCREEN = "1024x768"
REPLY_SECONDS = 90
PROGRAMS = {"Xvfb": "xvfb", "dbus-daemon": "dbus-daemon", "openbox": "openbox", "xdotool": "xdotool"}
ACTION_SPACE = (
    f"Python code that uses pyautogui's mouse and keyboard functions on a {SCREEN} screen. "
    "Each element of the screen has (x, y, width, height)."
)
_CONFIGURATION = [Path("/etc/fonts"), Path("/var/cache/fontconfig"), Path("/etc/xdg/openbox"), Path("/etc/xdg/libfm")]
_VARIABLES = {"SCREEN": SCREEN, "GTK_MODULES": "gail:atk-bridge", "GSETTINGS_BACKEND": "memory", "GIO_USE_VFS": "local"}
# Blinking and animation would keep the programs busy, and make the screen depend on when it is read.
_GTK3 = "[Settings]\ngtk-cursor-blink=false\ngtk-enable-animations=false\ngtk-recent-files-enabled=false\n"
_DOTFILES = {
    ".gtkrc-2.0": "gtk-cursor-blink=0\ngtk-enable-animations=0\ngtk-enable-tooltips=0\n",
    # The icon view does not report new files to AT-SPI.
    ".config/pcmanfm/default/pcmanfm.conf": "[ui]\nview_mode=list\ncolumns=name:200;desc;size;\n",
}


class Desktop(RealEnvironment):
    domain = "os"
    options: EnvironmentOptions

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        check_sandbox()
        require(PROGRAMS | {program: program for program in EXPLORERS})
        require_module("pyatspi", "python3-pyatspi at-spi2-core")
        if not any(Path("/usr").glob("lib/*/gtk-2.0/modules/libgail.so")):
            raise UserError(
                "GTK 2 programs cannot be read. On Debian or Ubuntu, run: sudo apt-get install libgail-common"
            )
        self._sandbox: Sandbox | None = None

    def reset(self, seed: int = 0) -> Opening:
        self.close()
        random = Random(f"desktop {seed}")
        program = list(EXPLORERS)[seed % len(EXPLORERS)]
        documents = {f"{name}.txt": phrase(random) + "\n" for name in sorted(random.sample(WORDS, 2))}
        scripts = {
            f"/opt/nextstate/{name}": files(__package__).joinpath(name).read_bytes()
            for name in ("session.py", "pyautogui.py")
        }
        self._sandbox = Sandbox(
            [SYSTEM_PYTHON, "/opt/nextstate/session.py"],
            files=scripts | {"/etc/machine-id": b"0123456789abcdef" * 2, "/etc/gtk-3.0/settings.ini": _GTK3.encode()},
            mounts=[path for path in _CONFIGURATION if path.exists()],
            variables=_VARIABLES,
        )
        request = {"program": [program], "files": documents | _DOTFILES}
        screen = self._sandbox.ask(request, REPLY_SECONDS)["screen"]
        state = f"{HOME} holds {', '.join(f'{name} ({text.strip()})' for name, text in documents.items())}.\n{screen}"
        versions = package_versions(program, "xvfb", "openbox", "at-spi2-core")
        return Opening(state, ACTION_SPACE, meta={"program": program, "versions": versions})

    def step(self, action: str) -> str:
        assert self._sandbox, "call reset first"
        reply = self._sandbox.ask({"code": action}, REPLY_SECONDS)
        screen = reply["screen"] or "(no windows)"
        self.failed = bool(reply["error"]) or 'alert "Error"' in screen
        return clip(f"Error: {reply['error']}\n{screen}" if reply["error"] else screen)

    def explore(self, opening: Opening, random: Random) -> Moves:
        return EXPLORERS[opening.meta["program"]](opening.initial_state, random)

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()
            self._sandbox = None


def _click(screen: str, element: str, function: str = "click") -> str:
    """Return code that clicks the middle of the last matching element, which is the one in the topmost window."""
    boxes = re.findall(rf"{re.escape(element)}.* \((\d+), (\d+), (\d+), (\d+)\)", screen)
    if not boxes:
        raise EnvironmentFailed(f"the screen has no {element}")
    x, y, width, height = map(int, boxes[-1])
    return f"pyautogui.{function}({x + width // 2}, {y + height // 2})"


def _write(text: str) -> str:
    return f"pyautogui.write({text!r})"


def _press(*keys: str) -> str:
    return f"pyautogui.{'hotkey' if len(keys) > 1 else 'press'}({', '.join(map(repr, keys))})"


def _mistake(random: Random) -> Move:
    word = random.choice(WORDS)
    return Move(random.choice([f"pyautogui.write({word})", _press(f"{word}key"), "pyautogui.moveTo(300)"]))


def _calculator(screen: str, random: Random) -> Moves:
    yield Move(_write(str(random.randint(2, 99))))
    for _ in range(2):
        yield Move(_click(screen, f'toggle button "{random.choice("+-*/")}"'), stateful=True)
        digit = random.randrange(10)
        yield Move(random.choice([_click(screen, f'toggle button "{digit}"'), _write(f"{digit + 1}{digit}")]))
        yield Move(random.choice([_click(screen, 'toggle button "="'), _press("enter")]), stateful=True)
    if random.random() < 0.5:
        yield _mistake(random)
    yield Move(_click(screen, random.choice(['toggle button "+/-"', 'toggle button "sqrt"', 'menu "View"'])), True)
    return None


def _editor(screen: str, random: Random) -> Moves:
    first, second = phrase(random), phrase(random)
    typed = (first, second)
    yield Move(_write(first))
    yield Move(_write("\n" + second), recalls=(first,))
    if random.random() < 0.5:
        yield _mistake(random)
    ending = random.choice(["save", "save", "find", "close"])
    if ending == "save":
        yield Move(_press("ctrl", "s"), recalls=typed)
        name = f"{random.choice(['', '', '/usr/'])}{random.choice(WORDS)}.md"
        screen = yield Move(_write(name), recalls=typed)
        yield Move(_click(screen, 'push button "Save"'), recalls=typed)
    elif ending == "find":
        screen = yield Move(_click(screen, 'menu "Search"'), recalls=typed)
        yield Move(_click(screen, 'menu item "Find"'), recalls=typed)
        yield Move(_write(random.choice([*first.split(), random.choice(WORDS)])), recalls=typed)
        yield Move(_press("esc"), recalls=typed)
    else:
        yield Move(_press("backspace"), recalls=typed)
        screen = yield Move(_press("ctrl", "w"), recalls=typed)
        yield Move(_click(screen, 'push button "Cancel"'), recalls=typed)
    return None


def _file_manager(screen: str, random: Random) -> Moves:
    folder, other = random.sample(WORDS, 2)
    yield Move(_press("ctrl", "shift", "n"))
    yield Move(_write(folder))
    screen = yield Move(_press("enter"), stateful=True)
    ending = random.choice(["open", "rename", "clash"])
    if ending == "open":
        screen = yield Move(_click(screen, f'table cell "{folder}"', "doubleClick"), stateful=True)
        yield Move(_click(screen, 'push button "Parent Folder"'), stateful=True)
    elif ending == "rename":
        yield Move(_click(screen, f'table cell "{folder}"'), stateful=True)
        yield Move(_press("f2"), stateful=True)
        yield Move(_write(other + "\n"), stateful=True)
    else:
        yield Move(_press("ctrl", "shift", "n"), stateful=True)
        screen = yield Move(_write(folder + "\n"), stateful=True)
        yield Move(_click(screen, 'push button "OK"'), stateful=True)
    if random.random() < 0.5:
        address = f"/{random.choice(WORDS)}\n"
        yield Move(f"{_press('ctrl', 'l')}\n{_write(address)}")
    return None


EXPLORERS: dict[str, Callable[[str, Random], Moves]] = {
    "galculator": _calculator,
    "mousepad": _editor,
    "pcmanfm": _file_manager,
}
