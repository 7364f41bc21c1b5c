"""Which MCP servers to start: the user's, from the usual `mcpServers` JSON, or the reference ones in the sandbox."""

import os
import shutil
import sys
from codecs import BOM_UTF8
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError, model_validator

from nextstate.envs.sandbox import HOME, SYSTEM_PATH, check_sandbox, require, sandboxed
from nextstate.errors import UserError, describe_invalid, import_extra


class Server(BaseModel):
    """One entry of `mcpServers`. Unknown keys are ignored, since other clients keep theirs in the same file."""

    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    type: str = ""
    disabled: bool = False

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either `command` or `url`")
        return self


class _File(BaseModel):
    mcpServers: dict[str, Server]


def read_servers(path: Path) -> dict[str, Server]:
    try:
        servers = _File.model_validate_json(path.read_bytes().removeprefix(BOM_UTF8)).mcpServers
    except ValidationError as error:
        raise UserError(f"{path}: {describe_invalid(error)}") from None
    servers = {name: server for name, server in servers.items() if not server.disabled}
    if not servers:
        raise UserError(f"{path}: mcpServers names no server")
    for name, server in servers.items():
        for values in (server.env, server.headers):
            values.update({key: os.path.expandvars(value) for key, value in values.items()})
        if server.command and not server.cwd and not shutil.which(server.command, path=server.env.get("PATH")):
            raise UserError(f"{path}: cannot find {server.command}, the command of {name}")
    return servers


def _node_server(name: str) -> tuple[list[str], list[Path]]:
    """The command line of an npm reference server, and the folders that it needs."""
    require({"node": "nodejs npm"}, path=None)
    if not (program := shutil.which(f"mcp-server-{name}")):
        raise UserError(f"cannot find mcp-server-{name}. Run: npm install -g @modelcontextprotocol/server-{name}")
    node, script = Path(str(shutil.which("node"))).resolve(), Path(program).resolve()
    modules = [folder for folder in script.parents if folder.name == "node_modules"]
    return [str(node), str(script)], [node, modules[-1] if modules else script.parent]


def reference_servers(scratch: Path) -> dict[str, Server]:
    """Return the default servers. Each runs in its own sandbox, and all share `scratch` as their home folder."""
    check_sandbox()
    require({"git": "git"})
    for module in ("mcp_server_git", "mcp_server_time"):
        if not find_spec(module):
            import_extra(module, "mcp")
    python = [Path(sys.prefix), Path(sys.base_prefix), Path(sys.executable).resolve().parent.parent]
    (filesystem, filesystem_needs), (memory, memory_needs) = _node_server("filesystem"), _node_server("memory")
    commands = {
        "filesystem": ([*filesystem, f"{HOME}/work"], filesystem_needs),
        "memory": (memory, memory_needs),
        "git": ([sys.executable, "-I", "-m", "mcp_server_git"], python),
        "time": ([sys.executable, "-I", "-m", "mcp_server_time", "--local-timezone", "UTC"], python),
    }
    variables = {"MEMORY_FILE_PATH": f"{HOME}/memory.jsonl"}
    servers = {}
    for name, (command, needs) in commands.items():
        mounts = [path for path in dict.fromkeys(needs) if not path.is_relative_to("/usr")]
        program, *args = sandboxed(command, mounts=mounts, home=scratch, variables=variables)
        servers[name] = Server(command=program, args=args, env={"PATH": SYSTEM_PATH})
    return servers
