"""Describe JSON that no format recognises: the paths that it has, and the format whose field names are nearest."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from nextstate.data.importers.format import LogFormat
from nextstate.data.importers.records import kind_of

MAX_PATHS = 40
_MAX_DEPTH = 6
_MAX_ITEMS = 50


class JsonStructure:
    """The paths in some records, written in JMESPath, each with the kinds of value at it. It keeps no values."""

    def __init__(self) -> None:
        self.kinds: dict[str, set[str]] = defaultdict(set)
        self.names: set[str] = set()

    def add(self, value: Any, path: str = "", depth: int = 0) -> None:
        if not isinstance(value, dict | list) or not value or depth == _MAX_DEPTH:
            if path in self.kinds or len(self.kinds) < 25 * MAX_PATHS:
                self.kinds[path or "@"].add(kind_of(value))
        elif isinstance(value, list):
            for item in value[:_MAX_ITEMS]:
                self.add(item, f"{path}[]", depth + 1)
        else:
            # Keys that hold digits and all lead to objects are ids, and not field names.
            is_map = all(isinstance(inner, dict) and re.search(r"\d", key) for key, inner in value.items())
            for key, inner in list(value.items())[:_MAX_ITEMS]:
                self.names.add(key)
                step = "*" if is_map else key if re.fullmatch(r"[A-Za-z_]\w{,60}", key, re.A) else json.dumps(key[:60])
                self.add(inner, f"{path}.{step}" if path else step, depth + 1)

    def lines(self) -> list[str]:
        shown = set(sorted(self.kinds, key=lambda path: path.count("."))[:MAX_PATHS])
        lines = [f"  {path}: {' or '.join(sorted(kinds))}" for path, kinds in self.kinds.items() if path in shown]
        return lines + ["  ..."] * (len(self.kinds) > MAX_PATHS)

    def nearest(self, formats: Iterable[LogFormat]) -> str:
        """A sentence that names the format with the most field names in common, and those of its names not found."""
        known = [(format.name, format.fields.split()) for format in formats if format.fields]
        name, fields = max(known, key=lambda pair: len(self.names & {*pair[1]}) ** 2 / len(pair[1]), default=("", []))
        if not (shared := [field for field in fields if field in self.names]):
            return "No known format has fields of these names."
        missing = ", ".join(field for field in fields if field not in self.names)
        ending = f", but not {missing}." if missing else ", but in other places or with other values."
        return f"The nearest format is {name}: the file has its {', '.join(shared)}{ending}"
