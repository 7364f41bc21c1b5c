"""A user's MCP server: on stdio, or over HTTP on the listening socket whose descriptor is the argument."""

import os
import sys

import uvicorn
from mcp.server.mcpserver import MCPServer

server = MCPServer("notes", version="1.2")
notes = {}


@server.tool()
def put(key: str, text: str) -> str:
    """Keep a note."""
    notes[key] = text
    return "kept"


@server.tool()
def get(key: str) -> str:
    """Read a note."""
    return notes[key]


@server.tool()
def count() -> int:
    """Count the notes. The result breaks the tool's own output schema."""
    return len(notes)


async def _break_the_schema(context, call_next):
    result = await call_next(context)
    if context.method == "tools/call" and context.params["name"] == "count":
        return {"content": [{"type": "text", "text": "many"}], "structuredContent": {"result": "many"}} | {
            "resultType": "complete"
        }
    return result


server.middleware.append(_break_the_schema)


@server.tool()
def crash() -> str:
    """End the server."""
    print(f"out of {os.environ['NOTES_SUPPLY']}", file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    if sys.argv[1:]:
        uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="error")
    else:
        server.run()
