"""The MCP explorers.

For the reference servers, scripted chains write and then read in files, memory and git. For any other server, arguments
are drawn from each tool's schema, and reuse the values of earlier calls and results.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from random import Random
from typing import Any

from nextstate.data.actions import tool_action
from nextstate.envs.policy import WORDS, Move, Moves, phrase
from nextstate.envs.sandbox import HOME

WORK = f"{HOME}/work"
ZONES = ["Asia/Tokyo", "Asia/Kolkata", "Africa/Nairobi", "America/Lima", "Asia/Dubai", "Pacific/Honolulu", "UTC"]
"""Time zones without daylight saving time, which would make the answers depend on the season."""
MAX_DEPTH = 4
_FORMATS = {"date": "2024-05-17", "date-time": "2024-05-17T09:30:00Z", "email": "user@example.com"}


def _call(tool: str, /, *, stateful: bool = False, prone_to: str = "", **arguments: Any) -> Move:
    return Move(tool_action(tool, **arguments), stateful, prone_to=prone_to)


def _files(random: Random, name: str) -> Iterator[Move]:
    path, first = f"{WORK}/{name}.txt", phrase(random)
    yield _call("write_file", path=path, content=f"{first}\n{random.randrange(1000)}\n", prone_to="read_only")
    change = random.choice(["edit", "move", "none"])
    if change == "edit":
        yield _call("edit_file", path=path, edits=[{"oldText": first, "newText": phrase(random)}], stateful=True)
    elif change == "move":
        old, path = path, f"{WORK}/{name}_{random.randrange(10)}.md"
        yield _call("move_file", source=old, destination=path, stateful=True, prone_to="read_only")
    reads = [
        _call("read_text_file", path=path, stateful=True, prone_to="unreadable"),
        _call("read_text_file", path=path, head=1, stateful=True, prone_to="dead_filesystem"),
        _call("list_directory", path=WORK, stateful=True),
        _call("search_files", path=WORK, pattern=f"{name}*", stateful=True),
    ]
    yield from random.sample(reads, 2)
    mistakes = [
        _call("read_text_file", path=f"{WORK}/{random.choice(WORDS)}.log"),
        _call("list_directory", path=f"/{random.choice(WORDS)}"),
        _call("write_file", path=path),
    ]
    yield random.choice(mistakes)


def _memory(random: Random, name: str) -> Iterator[Move]:
    name, other = name.capitalize(), f"{random.choice(WORDS).capitalize()} {random.randrange(10)}"
    fact = phrase(random)
    entities = [
        {"name": each, "entityType": random.choice(["person", "place", "project"]), "observations": [text]}
        for each, text in [(name, fact), (other, phrase(random))][: random.randint(1, 2)]
    ]
    yield _call("create_entities", entities=entities, prone_to="read_only")
    target = random.choice([name, other])
    known = any(entity["name"] == target for entity in entities)
    changes = [
        _call("add_observations", observations=[{"entityName": target, "contents": [phrase(random)]}], stateful=known),
        _call("create_entities", entities=entities[:1], stateful=True),
        _call("delete_observations", deletions=[{"entityName": name, "observations": [fact]}]),
    ]
    yield random.choice(changes)
    reads = [
        _call("read_graph", stateful=True, prone_to="dead_memory"),
        _call("open_nodes", names=[name], stateful=True),
        _call("search_nodes", query=name.lower(), stateful=True),
    ]
    yield random.choice(reads)


def _git(random: Random, name: str) -> Iterator[Move]:
    file = f"{name}.cfg"
    yield _call("write_file", path=f"{WORK}/{file}", content=phrase(random) + "\n", prone_to="read_only")
    yield _call("git_add", repo_path=WORK, files=[file])
    yield _call(random.choice(["git_status", "git_diff_staged"]), repo_path=WORK, stateful=True)
    if random.random() < 0.6:
        yield _call("git_commit", repo_path=WORK, message=f"Add {phrase(random, 2)}")
        yield _call("git_log", repo_path=WORK, max_count=1, stateful=True)
    else:
        created = random.random() < 0.5
        if created:
            yield _call("git_create_branch", repo_path=WORK, branch_name=f"{name}-work")
        yield _call("git_checkout", repo_path=WORK, branch_name=f"{name}-work", stateful=created)


def _time(random: Random, name: str) -> Iterator[Move]:
    source, target = random.sample(ZONES, 2)
    time = f"{random.randrange(26):02d}:{random.randrange(0, 60, 5):02d}"
    yield _call("convert_time", source_timezone=source, time=time, target_timezone=target)
    yield _call("get_current_time", timezone=random.choice([source, target, f"Europe/{name.capitalize()}"]))


CHAINS: list[Callable[[Random, str], Iterator[Move]]] = [_files, _memory, _git, _time]


def reference_moves(random: Random) -> Iterator[Move]:
    for chain, name in zip(random.sample(CHAINS, 3), random.sample(WORDS, 3), strict=True):
        yield from chain(random, name)


class Arguments:
    """Draws values for a JSON schema."""

    def __init__(self, random: Random) -> None:
        self._random = random
        self._seen: dict[str, list[Any]] = {}
        """Values from earlier arguments and results, by key, so that an `id` from one call is used in the next."""
        self.invented: list[str] = []

    def remember(self, value: Any, key: str = "") -> None:
        if isinstance(value, dict):
            for name, inner in value.items():
                self.remember(inner, name)
        elif isinstance(value, list):
            for inner in value[:10]:
                self.remember(inner, key)
        elif key:
            self._seen.setdefault(key, []).append(value)

    def draw(self, schema: Any, root: dict[str, Any], key: str = "", depth: int = 0) -> Any:
        random = self._random
        if not isinstance(schema, dict) or depth > 2 * MAX_DEPTH:
            return None
        if "$ref" in schema:
            definitions = root.get("$defs") or root.get("definitions") or {}
            return self.draw(definitions.get(schema["$ref"].rpartition("/")[2]), root, key, depth + 1)
        if "const" in schema or schema.get("enum"):
            return random.choice(schema.get("enum") or [schema["const"]])
        if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            return self.draw(random.choice(choices), root, key, depth + 1)
        kind = schema.get("type") or ("object" if "properties" in schema else "string")
        kind = random.choice(kind) if isinstance(kind, list) else kind
        if kind == "object":
            return {
                name: self.draw(inner, root, name, depth + 1)
                for name, inner in schema.get("properties", {}).items()
                if name in schema.get("required", []) or (depth < MAX_DEPTH and random.random() < 0.3)
            }
        if kind == "array":
            count = max(schema.get("minItems", 0), random.randint(1, 2) if depth < MAX_DEPTH else 0)
            return [self.draw(schema.get("items", {}), root, key, depth + 1) for _ in range(count)]
        return self._scalar(schema, kind, key)

    def _scalar(self, schema: dict[str, Any], kind: str, key: str) -> Any:
        random = self._random
        wanted = {"string": str, "integer": int, "number": (int, float)}.get(kind)
        if wanted is None:
            return random.random() < 0.5 if kind == "boolean" else None
        earlier = [*self._seen.get(key, []), *self._seen.get(key.rpartition("_")[2], [])]
        known = [value for value in [*earlier, *schema.get("examples", [])] if isinstance(value, wanted)]  # type: ignore[arg-type]
        if known and random.random() < 0.7:
            return random.choice(known)
        if kind != "string":
            low = int(schema.get("minimum", min(1, schema.get("maximum", 1))))
            return random.randint(low, int(min(schema.get("maximum", low + 9), low + 9)))
        if schema.get("format") in _FORMATS:
            return _FORMATS[schema["format"]]
        self.invented.append(random.choice(WORDS))
        return self.invented[-1]


def explore_tools(tools: list[dict[str, Any]], random: Random) -> Moves:
    arguments = Arguments(random)
    for _ in range(random.randint(8, 12)):
        tool, earlier = random.choice(tools), list(arguments.invented)
        values = arguments.draw({"type": "object", **tool["parameters"]}, tool["parameters"])
        values = values if isinstance(values, dict) else {}
        if values and random.random() < 0.1:
            del values[random.choice(list(values))]
        action = tool_action(tool["name"], **values)
        observation = yield Move(action, recalls=tuple(word for word in earlier if word not in action))
        arguments.remember(values)
        with suppress(ValueError):
            arguments.remember(json.loads(observation))
    return None
