"""The tools that a simulated MCP server offers: from their schemas, or from recorded calls to them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from pydantic import ValidationError

from nextstate.data.actions import TOOL_ACTION_SPACE, ActionError, parse_tool_call
from nextstate.data.importers import containers, sources
from nextstate.data.importers.episode import tool_schemas
from nextstate.data.importers.records import BadRecord, dig
from nextstate.data.outcomes import is_failure
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.envs.mcp.results import output_schemas
from nextstate.envs.mcp.structured import OUTPUT_SCHEMA, OutputSchemas
from nextstate.errors import UserError, describe_invalid
from nextstate.serving.episodes import EpisodeOptions

_LONGEST_EXAMPLE = 4000  # characters
_SCHEMA_KEYS = {
    "inputSchema",
    "input_schema",
    "parameters",
    "function",
    "functionDeclarations",
    "function_declarations",
}
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


@dataclass
class _Calls:
    """What the recorded calls show of one tool."""

    types: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    required: set[str] | None = None
    examples: list[Turn] = field(default_factory=list)

    def add(self, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            self.types[name].add(_JSON_TYPES.get(type(value), "null"))
        self.required = set(arguments) if self.required is None else self.required & set(arguments)

    def schema(self) -> dict[str, Any]:
        properties = {name: {"type": min(seen)} if len(seen) == 1 else {} for name, seen in self.types.items()}
        return {"type": "object", "properties": properties, "required": sorted(self.required or ())}


@dataclass(frozen=True)
class Toolset:
    options: EpisodeOptions
    inferred: list[dict[str, Any]]
    """The schemas that no log declared, and that were worked out from the calls."""
    outputs: dict[str, dict[str, Any] | None]
    """The tools' output schemas. None where the logs show that a result's text does not hold its object."""

    @property
    def tools(self) -> list[dict[str, Any]]:
        return self.options.tools or []

    def start(self, trained_here: bool) -> EpisodeOptions:
        """How episodes start. A model that was trained on logs saw no inferred or output schemas, and gets none."""
        declared = [tool for tool in self.tools if tool not in self.inferred]
        tools = declared if trained_here else with_outputs(self.tools, self.outputs)
        return self.options.model_copy(update={"tools": tools})


def with_outputs(tools: list[dict[str, Any]], outputs: dict[str, dict[str, Any] | None]) -> list[dict[str, Any]]:
    return [tool | {OUTPUT_SCHEMA: output} if (output := outputs.get(tool["name"])) else tool for tool in tools]


def read_toolset(name: str, examples: int = 1) -> Toolset:
    """`name` is a file of schemas, or logs of any kind. Logs also give `examples` calls of each tool."""
    found = sources.resolve(name)
    schemas, outputs = _read_schemas(found[0]) if len(found) == 1 else ([], {})
    if schemas:
        given: dict[str, Any] = {
            "domain": "mcp",
            "initial_state": "",
            "action_space": TOOL_ACTION_SPACE,
            "tools": schemas,
            "outputs": outputs,
        }
    else:
        given = _read_logs(name, found, examples)
    for tool in given["tools"]:  # as the mcp environment records them
        if isinstance(tool, dict) and isinstance(schema := tool.get("parameters"), dict):
            schema.pop("$schema", None)
    try:
        inferred, outputs = given.pop("inferred", []), given.pop("outputs")
        return Toolset(EpisodeOptions.model_validate(given), inferred, outputs)
    except ValidationError as error:
        raise UserError(f"{name}: {describe_invalid(error)}") from None


def _read_schemas(source: sources.Source) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The tools and output schemas in a list of any vendor's form, or in a reply to `tools/list`. Else empty."""
    schemas: dict[str, dict[str, Any]] = {}
    outputs: dict[str, Any] = {}
    with closing(containers.read_records(source.path, lambda _: False)) as records:
        first = next(records, (0, None))
        broken = isinstance(first[1], BadRecord) and source.path.suffix == ".json"
        if not broken and not _declared(first[1]):
            return [], {}
        for place, record in chain([first], records):
            try:
                if isinstance(record, BadRecord):
                    raise record
                for entry in _declared(record) or [record]:
                    if not (read := tool_schemas([entry])):
                        raise BadRecord("a tool has no `name`")
                    for schema in read:
                        if schemas.setdefault(schema["name"], schema) != schema:
                            raise BadRecord(f"two different tools are named {schema['name']!r}")
                    outputs |= output_schemas([entry] if isinstance(entry, dict) and "name" in entry else [])
            except BadRecord as error:
                raise UserError(f"{source.path}:{place}: {error}") from None
    return list(schemas.values()), outputs


def _declared(record: Any) -> list[Any]:
    if not isinstance(record, dict):
        return []
    if record.keys() & _SCHEMA_KEYS or ("name" in record and record.keys() <= {"name", "description", "type"}):
        return [record] if tool_schemas([record]) or record.keys() & {"inputSchema", "input_schema"} else []
    listing = dig(record, "result") or record
    tools = dig(listing, "tools")
    # A log may declare tools too, beside its messages.
    is_listing = isinstance(tools, list) and sum(isinstance(value, list) for value in listing.values()) == 1
    return tools if is_listing else []


def _read_logs(name: str, found: list[sources.Source], examples: int) -> dict[str, Any]:
    """Episodes start as the first one with a tool call did."""
    start: Trajectory | None = None
    declared: dict[str, dict[str, Any]] = {}
    called: dict[str, _Calls] = defaultdict(_Calls)
    outputs = OutputSchemas()
    for trajectory in _trajectories(found):
        outputs.add(trajectory)
        own = {str(tool.get("name")): tool for tool in trajectory.tools}
        declared |= {key: tool for key, tool in own.items() if key not in declared}
        for turn in trajectory.turns:
            with suppress(ActionError):
                call, start = parse_tool_call(turn.action), start or trajectory
                # A call that was refused may have had a wrong name or wrong arguments.
                if not is_failure(turn.observation) and (call.name in own or not own):
                    called[call.name].add(call.arguments)
                    kept = called[call.name].examples
                    if len(kept) < examples and len(turn.action + turn.observation) <= _LONGEST_EXAMPLE:
                        kept.append(Turn(action=turn.action, observation=turn.observation))
    inferred = [{"name": key, "parameters": calls.schema()} for key, calls in called.items() if key not in declared]
    if not start or not (declared or inferred):
        raise UserError(f"{name} holds no tool schemas and no tool calls. Record some with `nextstate record mcp`")
    return {
        "domain": start.domain,
        "initial_state": start.initial_state,
        "action_space": start.action_space,
        "tools": [*declared.values(), *inferred],
        "inferred": inferred,
        "outputs": outputs.found(),
        "demonstrations": [turn for calls in called.values() for turn in calls.examples],
    }


def _trajectories(found: list[sources.Source]) -> Iterator[Trajectory]:
    tally = sources.Tally()
    for source in found:
        # A file that is no log is passed over: the importer's advice on it concerns flags of another command.
        yield from sources.read(replace(source, in_folder=True), sources.ImportOptions(), tally)
    if tally.dropped or tally.redacted or tally.passed_over_count:
        tally.show()
