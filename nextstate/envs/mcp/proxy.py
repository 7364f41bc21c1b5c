"""`nextstate proxy`: stand between an MCP client and a real server, pass everything through, and record tool calls.

The client speaks stdio. A stdio server gets its bytes unchanged, so any protocol version and extension works.
"""

import json
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Protocol

from nextstate.data.actions import TOOL_ACTION_SPACE, call_action
from nextstate.data.redaction import redact, redaction_key
from nextstate.data.trajectory import Trajectory, Turn, write_trajectories
from nextstate.envs.mcp.results import error_text, output_schemas, result_text, tool_schema
from nextstate.envs.mcp.structured import OUTPUT_SCHEMAS
from nextstate.errors import UserError, import_extra
from nextstate.progress import notice

EXIT_SECONDS = 5
"""How long a server has to answer its last calls and exit, once the client has gone."""
EPISODE_CHARACTERS = 16 << 20
"""A longer session goes on in a new file, which keeps each under the importer's limit."""
_QUICK_SAVE_SECONDS = 0.05


class McpUpstream(Protocol):
    """The real server, as lines of JSON-RPC."""

    def send(self, line: bytes) -> None: ...

    def lines(self) -> Iterator[bytes]: ...

    def finish(self) -> None:
        """The client has gone: end `lines` once the server has answered."""

    def close(self) -> None: ...


class StdioUpstream:
    def __init__(self, command: list[str]) -> None:
        try:
            self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        except OSError as error:
            raise UserError(f"cannot start the MCP server {command[0]}: {error.strerror}") from None

    def send(self, line: bytes) -> None:
        self._process.stdin.write(line)
        self._process.stdin.flush()

    def lines(self) -> Iterator[bytes]:
        yield from self._process.stdout
        with suppress(subprocess.TimeoutExpired):
            if (status := self._process.wait(1)) > 0:
                raise UserError(f"the MCP server ended with status {status}")

    def finish(self) -> None:
        with suppress(OSError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            self._process.wait(EXIT_SECONDS)
        self.close()

    def close(self) -> None:
        """Stop the server and its children, since a launcher such as `npx` leaves the work to one of those."""
        if self._process.poll() is None:
            import psutil

            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(self._process.pid)
                family = [parent, *parent.children(recursive=True)]
                for stop in (psutil.Process.terminate, psutil.Process.kill):
                    for member in family:
                        with suppress(psutil.NoSuchProcess):
                            stop(member)
                    family = psutil.wait_procs(family, timeout=1)[1]


class ProxySession:
    """Watches the messages in both directions, and keeps a trajectory file of the tool calls up to date."""

    def __init__(self, folder: Path, task: str, redacted: bool) -> None:
        self._folder, self._task, self._redacted = folder, task, redacted
        self._lock = threading.RLock()
        self._requests: dict[str, tuple[int, str, Any]] = {}
        self._tools: dict[str, dict[str, Any]] = {}
        self._outputs: dict[str, dict[str, Any]] = {}
        self._server = ""
        self._save_seconds = 0.0
        self._timer: threading.Timer | None = None
        self.counts: Counter[str] = Counter()
        self._start_episode()

    def _start_episode(self) -> None:
        self._id = f"mcp-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
        self._turns: dict[int, Turn] = {}
        self._characters = 0

    def watch(self, line: bytes, from_client: bool) -> None:
        """A message that cannot be understood is counted, and never stops the traffic."""
        with self._lock:
            try:
                parsed = json.loads(line) if line.strip() else []
                for message in parsed if isinstance(parsed, list) else [parsed]:
                    self.counts["messages"] += 1
                    if from_client and "method" in message and "id" in message:
                        request = self.counts["messages"], message["method"], message.get("params")
                        self._requests[json.dumps(message["id"])] = request
                    elif not from_client and "method" not in message:
                        self._answered(message)
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                self.counts["messages that could not be understood"] += 1

    def _answered(self, reply: dict[str, Any]) -> None:
        number, method, parameters = self._requests.pop(json.dumps(reply.get("id")), (0, "", None))
        result = reply.get("result") or {}
        server = result.get("serverInfo") or (result.get("_meta") or {}).get("io.modelcontextprotocol/serverInfo")
        self._server = str(server["name"]) if server else self._server
        if method == "tools/list":
            self._tools |= {tool["name"]: tool_schema(tool) for tool in result.get("tools", [])}
            self._outputs |= output_schemas(result.get("tools", []))
            self._save_soon()
        elif method == "tools/call" and (result.get("resultType", "complete") != "complete" or "task" in result):
            self.counts["calls answered with a task or a request for input"] += 1
        elif method == "tools/call":
            error = reply.get("error")
            text, failed = (error_text(error["code"], error["message"]), True) if error else result_text(result)
            action = call_action(parameters["name"], parameters.get("arguments") or {})
            if self._characters > EPISODE_CHARACTERS:
                self.save()
                self._start_episode()
            self._turns[number] = Turn(action=_whole(action), observation=_whole(text), tags=["error"] * failed)
            self._characters += len(action) + len(text)
            self.counts["turns"] += 1
            self._save_soon()

    def _save_soon(self) -> None:
        """Save before the client sees the reply, as clients kill their servers. A long session is saved less often."""
        if self._save_seconds < _QUICK_SAVE_SECONDS:
            self.save()
        elif self._timer is None:
            self._timer = threading.Timer(10 * self._save_seconds, self.save)
            self._timer.daemon = True
            self._timer.start()

    def save(self) -> None:
        with self._lock:
            start, self._timer = time.monotonic(), None
            turns = [turn for _, turn in sorted(self._turns.items())]
            if not turns:
                return
            schemas = [list(self._tools.values()), {OUTPUT_SCHEMAS: self._outputs} if self._outputs else {}]
            texts = [_whole(self._task), *(_whole(json.dumps(each, ensure_ascii=False)) for each in schemas)]
            texts += [text for turn in turns for text in (turn.action, turn.observation)]
            task, tools, meta, *sides = redact(texts, Counter()) if self._redacted else texts
            trajectory = Trajectory(
                id=self._id,
                domain="mcp",
                source="recorded",
                task=task,
                action_space=TOOL_ACTION_SPACE,
                initial_state=f"Servers: {_whole(self._server)}." if self._server else "",
                tools=json.loads(tools),
                meta=json.loads(meta),
                turns=[
                    Turn(action=action, observation=observation, tags=turn.tags)
                    for turn, action, observation in zip(turns, sides[::2], sides[1::2], strict=True)
                ],
            )
            try:
                write_trajectories(self._folder / f"{self._id}.jsonl", [trajectory])
            except OSError as error:
                notice(f"Cannot save the session in {self._folder}: {error}. Trying again after the next call.")
            self._save_seconds = time.monotonic() - start

    def report(self) -> None:
        with self._lock:
            counts = self.counts + Counter(
                "calls with no answer" for r in self._requests.values() if r[1] == "tools/call"
            )
        passed, turns = counts.pop("messages", 0), counts.pop("turns", 0)
        rest = "".join(f" Not recorded: {count:,} {what}." for what, count in counts.items())
        notice(f"Passed {passed:,} messages through, and recorded {turns:,} turns in {self._folder}.{rest}")


def _whole(text: str) -> str:
    """JSON can spell half of a surrogate pair, which cannot be saved."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _open_upstream(command: list[str], url: str | None, headers: list[str]) -> McpUpstream:
    if bool(command) == bool(url) or (headers and not url):
        raise UserError("name one server: a command after `--`, or --url with any --header that it needs")
    if not url:
        return StdioUpstream(command)
    import_extra("mcp", "mcp")
    from nextstate.envs.mcp.http_upstream import HttpUpstream

    return HttpUpstream(url, headers)


def run_proxy(out: Path, command: list[str], url: str | None, headers: list[str], task: str, redacted: bool) -> None:
    """Serve one client on standard input and output, until it or the server ends."""
    if out.is_file() or ".jsonl" in out.suffixes:
        raise UserError(f"--out {out} must be a folder: each session is saved in a file of its own")
    out.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=out).close()  # fail now, and not in the middle of a session
    if redacted:
        redaction_key()
    session, upstream = ProxySession(out, task, redacted), _open_upstream(command, url, headers)

    def forward_requests() -> None:
        # Not `sys.stdin`, whose lock Python needs at exit while this thread may still be waiting.
        with suppress(OSError), open(0, "rb", closefd=False) as client:
            for line in client:
                session.watch(line, from_client=True)
                upstream.send(line)
        upstream.finish()

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(0))
    threading.Thread(target=forward_requests, daemon=True).start()
    try:
        with suppress(BrokenPipeError, KeyboardInterrupt):
            for line in upstream.lines():
                session.watch(line, from_client=False)
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()
    finally:
        session.save()
        upstream.close()
        session.report()
