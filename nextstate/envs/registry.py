"""The table of real environments. Other packages add to it through the entry point group `nextstate.environments`."""

from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from nextstate.envs.real import RealEnvironment
from nextstate.errors import UserError

ENVIRONMENTS = {
    "terminal": "nextstate.envs.terminal.environment:Terminal",
    "swe": "nextstate.envs.swe.environment:Repository",
    "mcp": "nextstate.envs.mcp.environment:McpServers",
    "search": "nextstate.envs.search.environment:Search",
    "web": "nextstate.envs.web.environment:Browser",
    "os": "nextstate.envs.desktop.environment:Desktop",
    "android": "nextstate.envs.android:Android",
    "api": "nextstate.envs.api.environment:MadeUpApis",
}
_OUTLINES = {"terminal": "nextstate.envs.terminal.environment:TerminalOutline"}


def _table() -> dict[str, str]:
    return {point.name: point.value for point in entry_points(group="nextstate.environments")} | ENVIRONMENTS


def make_environment(domain: str, **options: Any) -> RealEnvironment:
    """The real environment of a domain. `options` are those of `nextstate record --set`."""
    return environment_class(domain)(**options)


def make_outline(domain: str, **options: Any) -> RealEnvironment:
    """Make an environment that will only be reset and explored. Some domains have a lighter class for that."""
    return environment_class(domain, _OUTLINES)(**options)


def has_environment(domain: str) -> bool:
    return domain in _table()


def environment_class(domain: str, instead: dict[str, str] | None = None) -> type[RealEnvironment]:
    """The class of a built-in or plug-in domain. `instead` names other classes for some domains."""
    table = _table() | (instead or {})
    if domain not in table:
        raise UserError(f"there is no real environment for {domain!r}; choose from: {', '.join(table)}")
    try:
        kind = resolve_name(table[domain])
    except (ImportError, AttributeError) as error:
        raise UserError(f"cannot load {table[domain]}, the environment for {domain}: {error}") from error
    if not (isinstance(kind, type) and issubclass(kind, RealEnvironment)):
        raise UserError(f"{table[domain]} must be a subclass of nextstate.envs.real.RealEnvironment")
    return kind
