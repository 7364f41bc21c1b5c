"""The simulator for other programs: OpenAI's chat route, episode routes, a page, and an MCP server."""
