"""Adapters through which other libraries' trainers use a served simulator. They import no torch and no MCP SDK."""
