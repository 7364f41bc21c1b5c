"""The explorer of any server: arguments are drawn from each tool's schema, and reuse earlier values to form chains."""

import json
from contextlib import suppress
from random import Random
from typing import Any

from nextstate.data.actions import tool_action
from nextstate.envs.policy import WORDS, Move, Moves

MAX_DEPTH = 4
_FORMATS = {"date": "2024-05-17", "date-time": "2024-05-17T09:30:00Z", "email": "user@example.com"}


class Arguments:
    def __init__(self, random: Random) -> None:
        self._random = random
        self._seen: dict[str, list[Any]] = {}
        """Values by the key that they had in an argument or a result: the `id` of one call is the next one's."""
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
