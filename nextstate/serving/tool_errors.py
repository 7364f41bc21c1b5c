"""Whether a tool's result is an error. An observation is text alone, so its wording has to tell."""

import re

_ERROR = re.compile(r'\s*(\{\s*"error"\s*:\s*("[^"]|\{)|(MCP |Input validation )?error\b)', re.IGNORECASE)


def reads_as_error(observation: str) -> bool:
    return bool(_ERROR.match(observation))
