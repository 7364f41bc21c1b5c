"""The mcp domain: tool calls in, and each tool's result or error out."""

import subprocess
import tempfile
from collections import Counter
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from pydantic import FilePath

from nextstate.data.actions import TOOL_ACTION_SPACE, ActionError, parse_tool_call
from nextstate.envs.environment import Opening
from nextstate.envs.mcp.config import read_servers, reference_servers
from nextstate.envs.mcp.explorer import WORK, explore_tools, reference_moves
from nextstate.envs.mcp.structured import OUTPUT_SCHEMAS
from nextstate.envs.policy import Moves, phrase, scripted
from nextstate.envs.real import EnvironmentFailed, EnvironmentOptions, RealEnvironment, clip
from nextstate.envs.sandbox import FILE_FAULTS, fault_script, sandboxed
from nextstate.errors import UserError, import_extra

if TYPE_CHECKING:
    from nextstate.envs.mcp.connection import McpConnection

# The filesystem server holds the path of `work`, so the folder is emptied and stays.
_SET_UP = """
chmod -R u+rwX . && find work -mindepth 1 -delete && rm -f memory.jsonl* && cd work
git config --global user.name User && git config --global user.email user@example.com
echo "$1" > README.md && git init -qb main && git add . && git commit -qm 'Initial commit'
"""
_FIRST_COMMIT = dict.fromkeys(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"], "2024-01-02T09:00:00Z")


class McpOptions(EnvironmentOptions):
    servers: FilePath | None = None
    """A JSON file with `mcpServers`. Default: the reference filesystem, memory, git and time servers, sandboxed."""
    tools: tuple[str, ...] = ()
    """The only tools that are offered and can be called. Default: all."""


class McpServers(RealEnvironment):
    """MCP servers as an environment. They are reused between episodes, since they take seconds to start."""

    domain = "mcp"
    Options = McpOptions
    options: McpOptions

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if not find_spec("mcp"):
            import_extra("mcp", "mcp")
        if self.options.servers:
            self.live = f"the MCP servers in {self.options.servers}"
            self._servers = read_servers(self.options.servers)
        else:
            dead = {f"dead_{name}": f"The {name} server has crashed." for name in reference_servers(Path())}
            self.faults = {**FILE_FAULTS, **dead}
        self._stack = ExitStack()
        self._connections: dict[str, McpConnection] = {}

    def reset(self, seed: int = 0) -> Opening:
        if not self._connections:
            self._start()
        state = f"Servers: {', '.join(self._connections)}."
        if not self.live:
            readme = phrase(Random(f"mcp {seed}"))
            self._run(_SET_UP, readme)
            state += f" {WORK} is a git repository whose one commit holds README.md ({readme}). The memory is empty."
        tools = [schema | {"name": name} for name, (_, schema) in self._routes.items()]
        versions = {name: connection.version for name, connection in self._connections.items()}
        outputs = {
            name: output
            for name, (server, schema) in self._routes.items()
            if (output := self._connections[server].output_schemas.get(schema["name"]))
        }
        meta = {"versions": versions} | ({OUTPUT_SCHEMAS: outputs} if outputs else {})
        return Opening(state, TOOL_ACTION_SPACE, tools=tools, meta=meta)

    def _start(self) -> None:
        from anyio.from_thread import start_blocking_portal

        if not self.live:
            self._scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="nextstate-")))
            (self._scratch / "work").mkdir()
            self._servers = reference_servers(self._scratch)
        self._portal = self._stack.enter_context(start_blocking_portal())
        try:
            for name in self._servers:
                self._connect(name)
            self._routes = self._route_tools()
        except BaseException:
            self.close()
            raise

    def _connect(self, name: str) -> None:
        from nextstate.envs.mcp.connection import McpConnection

        self._connections[name] = McpConnection(name, self._servers[name], self._portal)

    def _route_tools(self) -> dict[str, tuple[str, dict[str, Any]]]:
        """Map each tool name to its server and schema. A name that two servers share gets the server's as a prefix."""
        offered = [(server, tool) for server, each in self._connections.items() for tool in each.tools]
        counts = Counter(tool["name"] for _, tool in offered)
        routes = {
            tool["name"] if counts[tool["name"]] == 1 else f"{server}__{tool['name']}": (server, tool)
            for server, tool in offered
        }
        if unknown := [name for name in self.options.tools if name not in routes]:
            raise UserError(f"tools: no server has {', '.join(unknown)}; they have: {', '.join(routes)}")
        if not routes:
            raise UserError("the MCP servers offer no tools")
        return {name: routes[name] for name in self.options.tools or routes}

    def _run(self, script: str, *arguments: str) -> None:
        """Run a set-up script on the scratch folder, in a sandbox, since the agent has written there."""
        line = sandboxed(["sh", "-ec", script, "sh", *arguments], home=self._scratch, variables=_FIRST_COMMIT)
        result = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, text=True, start_new_session=True)
        if result.returncode:
            raise EnvironmentFailed(f"cannot prepare the scratch folder: {result.stderr.strip()}")

    def step(self, action: str) -> str:
        assert self._connections, "call reset first"
        try:
            call = parse_tool_call(action)
            if call.name not in self._routes:
                raise ActionError(f"unknown tool {call.name}")
        except ActionError as error:
            self.failed = True
            return f"Error: {error}"
        server, schema = self._routes[call.name]
        try:
            text, self.failed = self._connections[server].call(schema["name"], call.arguments)
        except EnvironmentFailed:
            self.close()
            raise
        return clip(text)

    def set_fault(self, fault: str, active: bool) -> None:
        server = fault.removeprefix("dead_")
        if fault in FILE_FAULTS:
            self._run(fault_script(fault, active))
        elif active:
            self._connections[server].kill()
        else:
            self._connections[server].close()
            self._connect(server)

    def explore(self, opening: Opening, random: Random) -> Moves:
        if self.live or self.options.tools:
            return explore_tools(opening.tools, random)
        return scripted(reference_moves(random))

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()
        self._stack.close()
