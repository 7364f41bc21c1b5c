"""The terminal: keystrokes in, and the echo, the output and the next prompt out."""

import re
from dataclasses import replace
from random import Random
from typing import Any, Literal

from pydantic import Field, ValidationError

from nextstate.data.actions import Keystrokes, command_action, looks_like_keystrokes, parse_keystrokes
from nextstate.envs.environment import Opening
from nextstate.envs.policy import Moves
from nextstate.envs.real import EnvironmentFailed, EnvironmentOptions, RealEnvironment, clip
from nextstate.envs.sandbox import FILE_FAULTS, HOME, check_sandbox, fault_script, require, version
from nextstate.envs.terminal.explorer import explore, explore_carelessly
from nextstate.envs.terminal.open_explorer import explore_openly
from nextstate.envs.terminal.tmux import Tmux
from nextstate.envs.terminal.wide_explorer import WIDE_PROGRAMS, explore_widely
from nextstate.errors import describe_invalid

MAX_WAIT_SECONDS = 60
LINE_SECONDS = 0.1
_OPENING = Opening(f"Empty folder {HOME}, prompt ~$", "Keystrokes for bash.")
_KEY_NAME = re.compile(
    r"([CMS]-)*(Enter|Escape|Tab|BTab|Space|BSpace|Up|Down|Left|Right|Home|End|PageUp|PageDown|PPage|NPage|DC|IC"
    r"|F[1-9]|F1[0-2])|([CM]-)+[a-zA-Z0-9\\\[\]_@^.<>]"
)
"""Keystrokes that are exactly one of tmux's key names press that key. All others are typed as they stand."""
_ECHO_OR_PROMPT = re.compile(r"\A.*(\n> .*)*\n?|([~/][^\n$]*\$|>>>)\Z")


class TerminalOptions(EnvironmentOptions):
    explorer: Literal["basic", "wide", "careless", "open"] = "basic"
    """`basic` has files, folders and variables. `wide` adds pipelines, git, Python, editors, control keys and waits.
    `careless` uses files whether or not they exist. `open` types everyday commands and pipes, with any text."""
    faults: float = Field(0, ge=0, le=1)
    keep_sandbox: bool = False
    """Between episodes, only delete the files and restart bash. That is faster, but background jobs may survive it."""


class Terminal(RealEnvironment):
    domain = "terminal"
    Options = TerminalOptions
    faults = FILE_FAULTS
    options: TerminalOptions

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._wide = self.options.explorer == "wide"
        self._tmux: Tmux | None = None
        self._check()

    def _check(self) -> None:
        check_sandbox()
        require({"tmux": "tmux", "bash": "bash"} | (WIDE_PROGRAMS if self._wide else {}))

    def reset(self, seed: int = 0) -> Opening:
        if self._tmux and self.options.keep_sandbox:
            try:
                self._tmux.restart()
            except EnvironmentFailed:
                self.close()  # so that the next reset starts a new sandbox
                raise
        else:
            self.close()
            self._tmux = Tmux()
            self._tmux.start()
        versions = {"bash": version("bash"), "coreutils": version("ls"), "tmux": version("tmux", "-V")}
        versions |= {program: version(program) for program in WIDE_PROGRAMS if self._wide}
        return replace(_OPENING, meta={"versions": versions})

    def step(self, action: str) -> str:
        assert self._tmux, "call reset first"
        try:
            batch = parse_keystrokes(action)
        except ValidationError as error:
            self.failed = True
            return f'Invalid action: {describe_invalid(error)}. Send [{{"keystrokes": "ls\\n", "duration": 1}}]'
        share = min(1, MAX_WAIT_SECONDS / (sum(keys.duration for keys in batch) or 1))
        for keys in batch:
            self._enter(self._tmux, keys, keys.duration * share)
        observation = clip(self._tmux.read())
        # grep without a match exits with 1 and says nothing, which is an answer and not an error.
        self.failed = bool(self._tmux.status and self.output(observation).strip())
        return observation

    def _enter(self, tmux: Tmux, keys: Keystrokes, seconds: float) -> None:
        if _KEY_NAME.fullmatch(keys.keystrokes):
            tmux.press(keys.keystrokes)
        elif keys.keystrokes:
            *lines, last = re.findall(r"[^\n]*\n|[^\n]+", keys.keystrokes)
            prompting = True
            for line in lines:
                # Text typed ahead of the prompt is echoed twice, at a place that depends on timing.
                tmux.type(line)
                prompting = prompting and tmux.wait(LINE_SECONDS)
            tmux.type(last)
        else:
            # A wait at the prompt is for a background job, so a prompt that was already seen must not end it.
            tmux.status = None
        tmux.wait(seconds)

    def expand(self, text: str) -> str:
        return text if looks_like_keystrokes(text) else command_action(text)

    def output(self, observation: str) -> str:
        return _ECHO_OR_PROMPT.sub("", observation)

    def set_fault(self, fault: str, active: bool) -> None:
        assert self._tmux, "call reset first"
        self._tmux.run_aside(fault_script(fault, active))

    def explore(self, opening: Opening, random: Random) -> Moves:
        if self.options.explorer == "open":
            return explore_openly(random)
        if self.options.explorer == "careless":
            return explore_carelessly(random, self.options.faults)
        return (explore_widely if self._wide else explore)(opening, random)

    def close(self) -> None:
        if self._tmux:
            self._tmux.close()
            self._tmux = None


class TerminalOutline(Terminal):
    """The opening and the explorers alone, for a simulator. It needs no sandbox, and cannot step."""

    def _check(self) -> None:
        pass

    def reset(self, seed: int = 0) -> Opening:
        return _OPENING
