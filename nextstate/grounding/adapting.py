"""Turn a logged answer into one for this call, by putting this call's values where the logged call's values stood."""

import ast
import difflib
import json
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from json.encoder import encode_basestring, encode_basestring_ascii
from typing import Any

from rapidfuzz.distance import Levenshtein

from nextstate.data.actions import parse_json
from nextstate.grounding.calls import Place

Values = Mapping[Place, str]
Edits = Mapping[str, tuple[str, str]]
"""By field, a text before and after a call."""
_LONGEST = 600
"""A longer value is swapped whole, but not word by word."""
_CHUNK = re.compile(r"[^\s\"'`]+")
_WORD = re.compile(r"[^\W_]+")
_ARITHMETIC = re.compile(r"[\d\s.()]*[-+*/][-+*/\d\s.()]{1,300}")
_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def adapt(observation: str, sources: Iterable[tuple[Values, Values]], first: Mapping[str, str] | None = None) -> str:
    """Each source holds the logged values and ours, by place. The swaps in `first` win, then the earlier source."""
    swaps, said = dict(first or {}), _parts(observation)
    for theirs, ours in sources:
        for place, old in theirs.items():
            may_show = place in ours and (not said.isdisjoint(_parts(old)) or _ARITHMETIC.fullmatch(old))
            for before, after in _swaps(old, ours[place]) if may_show else ():
                if before not in swaps and before in observation:
                    swaps[before] = after
    return _swap(observation, swaps)


def adapt_json(observation: str, theirs: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """A JSON reply that only repeats its arguments, for ours, whose lists may have other lengths. Else None."""

    def rebuilt(value: Any, theirs: dict[str, Any], ours: dict[str, Any]) -> Any:
        for name in sorted(theirs.keys() & ours.keys()):
            if value == theirs[name]:
                return ours[name]
        if isinstance(value, dict):
            return {key: rebuilt(inner, theirs, ours) for key, inner in value.items()}
        for name in sorted(theirs.keys() & ours.keys()) if isinstance(value, list) and value else ():
            old, new = theirs[name], ours[name]
            is_parallel = isinstance(old, list) and isinstance(new, list) and len(old) == len(value)
            if is_parallel and all(isinstance(item, dict) for item in (old[0], *new)):
                return [rebuilt(value[0], old[0], item) for item in new]
        if isinstance(value, bool) or not value:
            return value
        raise LookupError

    if len(observation) > 10 * _LONGEST or not (reply := parse_json(observation)):
        return None
    try:
        indent = re.match(r"[\[{]\n( +)", observation)
        separators = None if indent or '": ' in observation else (",", ":")
        return json.dumps(
            rebuilt(reply, theirs, ours), indent=indent and indent[1], separators=separators, ensure_ascii=False
        )
    except LookupError:
        return None


def diff_swaps(observation: str, theirs: Edits, ours: Edits) -> dict[str, str]:
    """Where an answer shows the unified diff of a text that its call edited: that diff, and the diff of our edit."""
    for name in sorted(theirs.keys() & ours.keys()):
        for context in (4, 3):
            if (old := _diff(*theirs[name], context)) and old in observation and (new := _diff(*ours[name], context)):
                return {old: new}
    return {}


def _diff(before: str, after: str, context: int) -> str:
    lines = list(difflib.unified_diff(before.splitlines(True), after.splitlines(True), n=context))[2:]
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


@lru_cache(maxsize=4096)
def _parts(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text.replace("\\n", " ")))


def _swap(text: str, swaps: Mapping[str, str]) -> str:
    """Replace all at once, whole words only, and the longest where two overlap."""
    if all(old == new for old, new in swaps.items()):
        return text
    found = sorted((start, -len(old), old) for old in swaps for start in _occurrences(text, old))
    pieces, done = [], 0
    for start, _, old in found:
        if start >= done:
            pieces += [text[done:start], swaps[old]]
            done = start + len(old)
    return "".join([*pieces, text[done:]])


def _occurrences(text: str, part: str) -> Iterator[int]:
    start = text.find(part)
    while start >= 0:
        end = start + len(part)
        # In JSON, a line starts after the letter of `\n`.
        runs_on = start and part[0].isalnum() and text[start - 1].isalnum() and text[start - 2 : start - 1] != "\\"
        if not runs_on and not (part[-1].isalnum() and text[end : end + 1].isalnum()):
            yield start
        start = text.find(part, end)


@lru_cache(maxsize=16384)
def _swaps(old: str, new: str) -> list[tuple[str, str]]:
    """The ways in which a value may show: whole, escaped, computed, as a file's name, by line and by word."""
    pairs = [(old, new), (old.strip(), new.strip())]
    if old != new and max(len(old), len(new)) <= _LONGEST:
        pairs += [(escape(old)[1:-1], escape(new)[1:-1]) for escape in (encode_basestring, encode_basestring_ascii)]
        if (theirs := _computed(old)) is not None and (ours := _computed(new)) is not None:
            pairs += zip(_numerals(theirs), _numerals(ours), strict=True)
        if "/" in old and " " not in old:
            pairs += zip(old.rpartition("/")[::2], new.rpartition("/")[::2], strict=True)
        if "\n" in old and old.count("\n") == new.count("\n"):
            pairs += zip(old.split("\n"), new.split("\n"), strict=True)
        pairs += _aligned(_CHUNK.findall(old), _CHUNK.findall(new))
        pairs += _aligned(_WORD.findall(old), _WORD.findall(new))
    # One character, such as an exit code, matches by chance too often.
    return [(before, after) for before, after in pairs if len(before) > 1 or (before == old and before.isalnum())]


def _aligned(old: list[str], new: list[str]) -> Iterator[tuple[str, str]]:
    """The words that stand in each other's place. None do in two long texts with little in common."""
    if len(old) == len(new) <= 4 or Levenshtein.normalized_similarity(old, new) >= 0.4:
        for block in Levenshtein.opcodes(old, new):
            if block.tag == "replace":
                yield from zip(
                    old[block.src_start : block.src_end], new[block.dest_start : block.dest_end], strict=True
                )


def _computed(text: str) -> float | None:
    """The value of a sum such as `(3 + 4) * 2`. It is parsed, never run."""

    def value(node: Any) -> float:
        if isinstance(node, ast.UnaryOp):
            return -value(node.operand) if isinstance(node.op, ast.USub) else value(node.operand)
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        return float(node.value)

    try:
        return value(ast.parse(text.strip(), mode="eval").body) if _ARITHMETIC.fullmatch(text) else None
    except (SyntaxError, ArithmeticError, AttributeError, KeyError, TypeError, RecursionError):
        return None


def _numerals(number: float) -> list[str]:
    return [str(round(number, 2)), str(number), f"{number:.2f}", f"{number:.12g}"]
