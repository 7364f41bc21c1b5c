"""The search domain's actions and observations, over any collection of pages."""

import json
from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic import Field

from nextstate.data.actions import ActionError
from nextstate.envs.calls import Tool, parse_tool
from nextstate.envs.real import clip

PAGE_CHARACTERS = 1500


class WebSearch(Tool):
    """Search the documents."""

    query: str = Field(min_length=1, max_length=1000)
    count: int = Field(5, ge=1, le=20)


class WebExtractor(Tool):
    """Read a page as Markdown, from the section that the URL names."""

    url: str
    offset: int = Field(0, ge=0)
    """Characters to skip."""


class DictMemory(Tool):
    """Keep notes by key."""

    operation: Literal["set", "get", "delete", "list"]
    key: str = ""
    value: str = ""


TOOLS: dict[str, type[Tool]] = {"web_search": WebSearch, "web_extractor": WebExtractor, "dict_memory": DictMemory}


@dataclass(frozen=True)
class Hit:
    url: str
    title: str
    snippet: str


class Pages(Protocol):
    def search(self, text: str, count: int) -> list[Hit]: ...

    def sections(self, page: str) -> dict[str, str]:
        """The text of a page by the URLs of its sections, in order. Empty if there is no such page."""


class SearchTools:
    """One episode's tools. The memory starts empty."""

    def __init__(self, index: Pages) -> None:
        self._index, self.failed = index, False
        self._memory: dict[str, str] = {}

    def step(self, action: str) -> str:
        self.failed = False
        try:
            match parse_tool(action, TOOLS):
                case WebSearch() as call:
                    return self._search(call)
                case WebExtractor() as call:
                    return self._extract(call)
                case call:
                    assert isinstance(call, DictMemory)
                    return clip(self._remember(call))
        except ActionError as error:
            self.failed = True
            return clip(f"Error: {error}")

    def _search(self, call: WebSearch) -> str:
        hits = enumerate(self._index.search(call.query, call.count), 1)
        listing = "\n".join(f"{number}. {hit.title}\n   URL: {hit.url}\n   {hit.snippet}" for number, hit in hits)
        return listing or f"No results for {json.dumps(call.query, ensure_ascii=False)}."

    def _extract(self, call: WebExtractor) -> str:
        if not (sections := self._index.sections(call.url.partition("#")[0])):
            raise ActionError(f"404 Not Found: {call.url}")
        # As in a browser, an unknown anchor gives the top of the page.
        first = list(sections).index(call.url) if call.url in sections else 0
        text, end = "\n\n".join(list(sections.values())[first:]), call.offset + PAGE_CHARACTERS
        if call.offset >= len(text):
            raise ActionError(f"the page ends at offset {len(text)}")
        return text[call.offset : end] + (f"\n[continues at offset {end}]" if end < len(text) else "")

    def _remember(self, call: DictMemory) -> str:
        if call.operation == "list":
            return json.dumps(self._memory, ensure_ascii=False)
        if not call.key:
            raise ActionError(f"{call.operation} needs a key")
        if call.operation == "set":
            self._memory[call.key] = call.value
            return f"Stored {call.key}."
        if call.key not in self._memory:
            raise ActionError(f"no note has the key {call.key}")
        if call.operation == "get":
            return self._memory[call.key]
        del self._memory[call.key]
        return f"Deleted {call.key}."
