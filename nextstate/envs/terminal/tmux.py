"""bash in tmux in the sandbox, driven through tmux's control mode, so that a step starts no process of ours."""

import re
import shlex
import time

from nextstate.envs.real import EnvironmentFailed
from nextstate.envs.sandbox import HOME, Sandbox

COLUMNS, ROWS = 120, 40
REPLY_SECONDS = 30
BUSY_SECONDS = 5
"""How much longer than asked a wait may last while programs compute, so that a loaded machine sees the same text."""

# Prompts end in an invisible mark (OSC 133) that holds the last exit status. tmux passes it to us and draws nothing.
_PROMPTS = {"PS1": r"\w$ \[\e]133;B;$?\a\]", "PS2": r"> \[\e]133;B;0\a\]"}
_MARK = re.compile(rb"\\033\]133;B;(\d+)\\007")
_SHELL = "while :; do env -u TMUX -u TMUX_PANE HISTFILE= {} bash --norc --noprofile; done".format(
    " ".join(f"{name}={shlex.quote(prompt)}" for name, prompt in _PROMPTS.items())
)


class Tmux:
    def __init__(self) -> None:
        self.status: int | None = None
        """The exit status at the prompt, or None if no prompt has come since the last keys."""
        self._tail = b""
        self._seen = ""
        session = ["new-session", "-x", str(COLUMNS), "-y", str(ROWS), "sh", "-c", _SHELL]
        self._sandbox = Sandbox(["tmux", "-u", "-f", "/dev/null", "-C", *session])

    def start(self) -> None:
        if not self.wait(REPLY_SECONDS):
            raise EnvironmentFailed("bash showed no prompt")
        self.read()

    def restart(self) -> None:
        """Empty the home folder and /tmp, but for tmux's socket, and start a new shell on a blank screen."""
        delete = f"find {HOME} /tmp -mindepth 1 ! -path /tmp/tmux-\\* -delete"
        self.run_aside(f"({delete} || (chmod -R u+rwx {HOME} /tmp; {delete}))")
        self._send("respawn-pane -k")
        self.start()

    def type(self, text: str) -> None:
        data = text.encode()
        for start in range(0, len(data), 256):
            # In hexadecimal, since tmux's parser gives `;`, quotes and `~` meanings of its own.
            self._send(f"send-keys -H {data[start : start + 256].hex(' ')}")

    def press(self, key: str) -> None:
        self._send(f"send-keys '{key}'")

    def _send(self, command: str) -> None:
        # A prompt that came before these keys does not say that they have been dealt with.
        self._listen(time.monotonic())
        self.status = None
        self._run(command)

    def run_aside(self, script: str) -> None:
        """Run a shell command that the terminal does not show. The second command waits for the first."""
        self._run(f"run-shell '{script} >/dev/null 2>&1; true'", "display-message -p done")

    def wait(self, seconds: float) -> bool:
        """Wait for a prompt, and say whether one came."""
        deadline = time.monotonic() + seconds
        self._listen(deadline)
        while self.status is None and time.monotonic() < deadline + BUSY_SECONDS and self._sandbox.busy():
            self._listen(time.monotonic() + 0.05)
        return self.status is not None

    def read(self) -> str:
        """The text that is new since the last reading, or the whole screen of a full-screen program."""
        if self._run("display-message -p '#{alternate_on}'") == ["1"]:
            screen, _, self._seen = self._run("capture-pane -p", "clear-history", "capture-pane -p -J -a -q")
            return screen
        seen = self._seen
        text, _, self._seen = self._run("capture-pane -p -J -S -", "clear-history", "capture-pane -p -J")
        if text.startswith(seen):
            return text[len(seen) :].rstrip()
        # Something was redrawn or cleared: show everything from the first line that changed.
        old, new = seen.split("\n"), text.split("\n")
        same = next((row for row, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), len(new) - 1)
        return "\n".join(new[same:]).rstrip()

    def _listen(self, deadline: float) -> None:
        while self.status is None and (line := self._sandbox.read_line(deadline)) is not None:
            self._notice(line)
            if time.monotonic() > deadline + 0.05:
                break

    def _notice(self, line: bytes) -> None:
        if line.startswith(b"%output "):
            output = self._tail + line.split(b" ", 2)[2]
            if marks := list(_MARK.finditer(output)):
                self.status = int(marks[-1][1])
                output = output[marks[-1].end() :]
            self._tail = output[-32:]

    def _run(self, *commands: str) -> list[str]:
        """Run tmux commands with no output between them, and return what each printed."""
        self._sandbox.write_line(" ; ".join(commands))
        deadline = time.monotonic() + REPLY_SECONDS
        replies: list[str] = []
        guard, body = b"", list[bytes]()
        while len(replies) < len(commands):
            if (line := self._sandbox.read_line(deadline)) is None or time.monotonic() > deadline:
                raise EnvironmentFailed("tmux does not answer")
            if not guard:
                # A flag of 1 marks the reply to a command of ours.
                if line.startswith(b"%begin ") and line.endswith(b" 1"):
                    guard, body = line.removeprefix(b"%begin"), []
                self._notice(line)
            elif line == b"%end" + guard:
                replies.append(b"\n".join(body).decode(errors="replace").rstrip("\n"))
                guard = b""
            elif line == b"%error" + guard:
                raise EnvironmentFailed(f"tmux: {b' '.join(body).decode(errors='replace')}")
            else:
                body.append(line)
        return replies

    def close(self) -> None:
        self._sandbox.close()
