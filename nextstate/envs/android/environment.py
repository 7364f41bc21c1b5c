"""The android domain: tap, type, scroll and back through adb, and the view hierarchy out."""

import re
import shlex
import subprocess
from collections.abc import Callable
from random import Random
from typing import Any, Literal

from pydantic import Field

from nextstate.data.actions import ActionError
from nextstate.envs.android.explorer import explore_app
from nextstate.envs.android.hierarchy import render_hierarchy
from nextstate.envs.calls import call_function, describe_functions
from nextstate.envs.environment import Opening
from nextstate.envs.policy import Moves
from nextstate.envs.programs import require, version
from nextstate.envs.real import EnvironmentFailed, EnvironmentOptions, RealEnvironment, clip
from nextstate.errors import UserError

ADB_SECONDS = 30
READINGS = 5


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
        # The finger moves against the direction, and slowly, since a fling ends at no fixed place.
        self._shell("input", "swipe", x + dx, y + dy, x - dx, y - dy, 800)

    def _back(self) -> None:
        self._shell("input", "keyevent", "KEYCODE_BACK")

    def _screen(self) -> str:
        """Read until two readings agree, since an app may still be drawing. One that never rests gives its last."""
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
        """Each call to adb ends by itself."""
