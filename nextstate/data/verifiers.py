"""Rule verifiers: a turn's `verifier` names a kind, which accepts or rejects a prediction of its observation.

{"kind": "exact"}                                  the same text
{"kind": "fields", "varying": [[6, 14, "time"]]}   the same text, but truth[6:14] may be any other time
"""

import re
from collections.abc import Callable
from typing import Any

from nextstate.errors import UserError

_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
FORMATS = {
    "date": rf"\d{{4}}-(?:0\d|1[0-2])-[0-3]\d|{_MONTH} +[0-3]?\d",
    "time": r"(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?",
    "weekday": r"(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|Mon|Tue|Wed|Thu|Fri|Sat|Sun",
    "uuid": r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "address": r"0x[0-9a-f]+",
    "hex": r"[0-9a-f]{7,}",
    "number": r"\d+(?:\.\d+)?",
    "word": r"\w+",
    "space": r"[ \t]+",
    "text": r"[^\n]*",
}
"""What a varying field may hold, from the narrowest to the widest."""


def _exact(verifier: dict[str, Any], truth: str, prediction: str) -> bool:
    return prediction == truth


def _fields(verifier: dict[str, Any], truth: str, prediction: str) -> bool:
    pattern, done = [], 0
    try:
        for start, end, name in verifier["varying"]:
            if not done <= start <= end <= len(truth):
                raise ValueError
            # An id keeps its length: a short hash does not pass for a full one.
            field = f"[0-9a-f]{{{end - start}}}" if name == "hex" else FORMATS[name]
            pattern += [re.escape(truth[done:start]), f"(?:{field})"]
            done = end
    except (KeyError, TypeError, ValueError):
        raise UserError(
            "a `fields` verifier needs `varying`: a list of [start, end, format], in order and inside the "
            f"observation, with formats from: {', '.join(FORMATS)}"
        ) from None
    return bool(re.fullmatch("".join(pattern) + re.escape(truth[done:]), prediction))


KINDS: dict[str, Callable[[dict[str, Any], str, str], bool]] = {"exact": _exact, "fields": _fields}


def verify(verifier: dict[str, Any], truth: str, prediction: str) -> bool:
    """Whether `prediction` could have come from the environment that returned `truth`."""
    kind = verifier.get("kind")
    if not isinstance(kind, str) or kind not in KINDS:
        raise UserError(f"unknown verifier kind {kind!r}; use one of: {', '.join(KINDS)}")
    return KINDS[kind](verifier, truth, prediction)
