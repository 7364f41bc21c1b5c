"""The android domain: tap, type, scroll and back through adb. The observation is the view hierarchy."""

import json
import re
import shlex
import subprocess
from collections.abc import Callable, Iterator
from random import Random
from typing import Any, Literal
from xml.etree import ElementTree

from pydantic import Field

from nextstate.data.actions import ActionError
from nextstate.envs.calls import call_function, describe_functions, function_action
from nextstate.envs.environment import Opening
from nextstate.envs.policy import Move, Moves, phrase
from nextstate.envs.real import EnvironmentFailed, EnvironmentOptions, RealEnvironment, clip
from nextstate.envs.sandbox import require, version
from nextstate.errors import UserError

ADB_SECONDS = 30
READINGS = 5
_FLAGS = ["clickable", "scrollable", "checked", "selected", "focused", "password"]
_TARGET = re.compile(r"^ *(\w+).* \[(\d+),(\d+)\]\[(\d+),(\d+)\] clickable(?!.*disabled)", re.MULTILINE)


class AndroidOptions(EnvironmentOptions):
    serial: str = ""
    """The device, as `adb devices` lists it. Default: the only one."""
    app: str = Field("com.android.settings", pattern=r"^\w+(\.\w+)+$")
    """The package that each episode restarts. Its data is kept."""


class Android(RealEnvironment):
    domain = "android"
    Options = AndroidOptions
    options: AndroidOptions
    live = "the Android device"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        require({"adb": "adb"}, path=None)
        self._actions: dict[str, Callable[..., None]] = {
            "tap": self._tap,
            "type": self._type,
            "scroll": self._scroll,
            "back": self._back,
        }

    def reset(self, seed: int = 0) -> Opening:
        try:
            sizes = re.findall(r"(\d+)x(\d+)", self._shell("wm", "size"))
        except EnvironmentFailed as error:
            raise UserError(f"{error}. Connect a device, or choose one of `adb devices` with --set serial=") from None
        if not sizes:
            raise EnvironmentFailed("the device does not report its screen's size")
        # An override, if there is one, follows the physical size.
        self._width, self._height = map(int, sizes[-1])
        app = self.options.app
        if f"package:{app}" not in self._shell("pm", "list", "packages", app).split():
            raise UserError(f"the device has no app {app}; choose one with --set app=PACKAGE")
        self._shell("am", "force-stop", app)
        self._shell("monkey", "--pct-syskeys", 0, "-p", app, "-c", "android.intent.category.LAUNCHER", 1)
        versions = {
            "adb": version("adb", "version", None),
            "android": self._shell("getprop", "ro.build.version.release"),
        }
        action_space = f"One call on a {self._width}x{self._height} screen: {describe_functions(self._actions)}."
        return Opening(clip(self._screen()), action_space, meta={"versions": versions})

    def step(self, action: str) -> str:
        note = ""
        try:
            call_function(action, self._actions)
        except ActionError as error:
            note = f"Error: {error}\n"
        self.failed = bool(note)
        return clip(note + self._screen())

    def _tap(self, x: int, y: int) -> None:
        if not (0 <= x < self._width and 0 <= y < self._height):
            raise ActionError(f"({x}, {y}) is outside the screen")
        self._shell("input", "tap", x, y)

    def _type(self, text: str) -> None:
        if not (text.isascii() and text.replace("\n", "").isprintable()):
            raise ActionError("adb can type only printable ASCII")
        # `input` reads %s as a space, so a real one is sent in two parts.
        for part in re.split(r"(\n)|(?<=%)(?=s)", text):
            if part == "\n":
                self._shell("input", "keyevent", "KEYCODE_ENTER")
            elif part:
                self._shell("input", "text", part.replace(" ", "%s"))

    def _scroll(self, direction: Literal["up", "down", "left", "right"]) -> None:
        across, along = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}[direction]
        x, y, dx, dy = self._width // 2, self._height // 2, across * self._width // 4, along * self._height // 4
        # Swipe against the direction, and slowly, since a fling would scroll an unpredictable distance.
        self._shell("input", "swipe", x + dx, y + dy, x - dx, y - dy, 800)

    def _back(self) -> None:
        self._shell("input", "keyevent", "KEYCODE_BACK")

    def _screen(self) -> str:
        """Read the screen until two readings agree, since an app may still be drawing. Else return the last."""
        last = None
        for _ in range(READINGS):
            screen = render_hierarchy(self._adb("exec-out", "uiautomator dump /dev/tty"))
            if screen and screen == last:
                break
            last = screen or last
        if not last:
            raise EnvironmentFailed("uiautomator gives no view hierarchy; is the screen on and unlocked?")
        return last

    def _shell(self, *words: str | int) -> str:
        # adb hands the line to the device's shell, where typed text must stay text.
        return self._adb("shell", shlex.join(map(str, words)))

    def _adb(self, *arguments: str) -> str:
        line = ["adb", *(["-s", self.options.serial] if self.options.serial else []), *arguments]
        try:
            result = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, timeout=ADB_SECONDS)
        except subprocess.TimeoutExpired:
            raise EnvironmentFailed(f"adb did not answer within {ADB_SECONDS} s") from None
        if result.returncode:
            raise EnvironmentFailed((result.stderr or result.stdout).decode(errors="replace").strip())
        return result.stdout.decode(errors="replace").strip()

    def explore(self, opening: Opening, random: Random) -> Moves:
        return explore_app(opening.initial_state, random)

    def close(self) -> None:
        """Nothing to release: each call to adb ends by itself."""


def render_hierarchy(dump: str) -> str | None:
    """Render uiautomator's XML as indented text. Returns None if it has no hierarchy, as during an animation."""
    if not (xml := re.search(r"<hierarchy\b.*</hierarchy>", dump, re.DOTALL)):
        return None
    try:
        root = ElementTree.fromstring(xml[0])
    except ElementTree.ParseError:
        return None
    packages = dict.fromkeys(node.get("package", "") for node in root)
    return "\n".join([f"App: {', '.join(packages)}", *(line for node in root for line in _lines(node, 0))])


def _lines(node: ElementTree.Element, depth: int) -> Iterator[str]:
    flags = [flag for flag in _FLAGS if node.get(flag) == "true"]
    labels = {"text": node.get("text"), "desc": node.get("content-desc")}
    if flags or any(labels.values()):
        labels["id"] = node.get("resource-id", "").rpartition("/")[2]
        parts = [node.get("class", "").rpartition(".")[2]]
        parts += [f"{key}={json.dumps(text, ensure_ascii=False)}" for key, text in labels.items() if text]
        parts += [node.get("bounds", ""), *flags, *(["disabled"] if node.get("enabled") == "false" else [])]
        yield "  " * depth + " ".join(parts)
        depth += 1
    for child in node:
        yield from _lines(child, depth)


def explore_app(screen: str, random: Random) -> Moves:
    """Explore any app: tap clickable elements, type into fields, scroll and go back."""
    app = screen.split("\n")[0]
    typed: list[str] = []
    in_field = False
    for _ in range(random.randint(8, 12)):
        targets, choice, recalls = _TARGET.findall(screen), random.random(), tuple(typed)
        if in_field:
            typed.append(phrase(random, 2))
            action, in_field = function_action("type", typed[-1]), False
        elif choice < 0.1:
            action = function_action("tap", random.randint(9000, 9999), random.randrange(1000))
        elif choice < 0.25 and "scrollable" in screen:
            action = function_action("scroll", random.choice(["down", "down", "up"]))
        elif choice < 0.35 or not targets or app not in screen.split("\n")[:2]:
            action = function_action("back")
        else:
            # Text goes in first, so that later screens have something to show.
            fields = [] if typed else [target for target in targets if target[0] == "EditText"]
            kind, *box = random.choice(fields or targets)
            left, top, right, bottom = map(int, box)
            action, in_field = function_action("tap", (left + right) // 2, (top + bottom) // 2), kind == "EditText"
        screen = yield Move(action, recalls=recalls)
    return None
