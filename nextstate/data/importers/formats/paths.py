"""A JSON layout that the user describes with JMESPath expressions, given as `--path NAME=EXPRESSION`."""

from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError

from nextstate.data.actions import canonical
from nextstate.data.importers.episode import (
    Call,
    Item,
    LoggedEpisode,
    domain_of_turns,
    tool_call,
    tool_result,
    tool_schemas,
)
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.messages import find_messages, read_messages
from nextstate.data.importers.records import BadRecord, decoded, kind_name, kind_of, text_of
from nextstate.errors import UserError

NAMES = (
    *("episodes", "id", "task", "initial_state", "tools", "messages", "steps"),
    *("action", "name", "arguments", "observation", "call_id"),
)


class JsonLayout:
    """Paths lead from a record to its episodes, from an episode to its steps, and from a step to its fields.

    Without `episodes` a record is one episode. Without `steps` and `messages` it is one step, and `id` groups them.
    """

    def __init__(self, paths: dict[str, str]) -> None:
        self.paths = {}
        for name, expression in paths.items():
            if name not in NAMES or not expression:
                raise UserError(f"--path takes NAME=EXPRESSION, such as steps=log.calls. The names: {', '.join(NAMES)}")
            try:
                self.paths[name] = jmespath.compile(expression)
            except JMESPathError as error:
                raise UserError(f"--path {name}={expression} is not valid JMESPath: {error}") from None
        if "messages" in paths:
            if extra := sorted(paths.keys() & NAMES[NAMES.index("steps") :]):
                raise UserError(f"--path messages reads the turns from chat messages, so leave out --path {extra[0]}")
        elif "observation" not in paths or ("action" in paths) == ("name" in paths):
            raise UserError("give --path observation with either --path action or --path name; or give --path messages")
        self.turns = next((name for name in ("messages", "steps") if name in paths), "")

    def format(self) -> LogFormat:
        if self.turns:
            return LogFormat("paths", self._convert_record, is_whole=self._fits)
        return LogFormat("paths", self._convert_steps, is_piece=self._fits, pieces=self._pieces)

    def _get(self, name: str, value: Any) -> Any:
        try:
            return self.paths[name].search(value) if name in self.paths else None
        except (JMESPathError, TypeError) as error:
            raise BadRecord(f"--path {name} fails here: {str(error)[:200]}") from None

    def _entries(self, record: Any) -> list[Any]:
        found = decoded(self._get("episodes", record)) if "episodes" in self.paths else [record]
        return found if isinstance(found, list) else [] if found is None else [found]

    def _fits(self, record: Any, context: Context) -> bool:
        names = [self.turns] if self.turns else ["action", "name", "observation"]
        return any(self._get(name, entry) is not None for entry in self._entries(record) for name in names)

    def _items(self, step: Any, context: Context) -> list[Item]:
        """A step holds a call, a result or both."""
        action, name, seen, id = (self._get(key, step) for key in ("action", "name", "observation", "call_id"))
        result = None if seen is None else tool_result(seen, id=id)
        if name is not None:
            call = tool_call(name, self._get("arguments", step), id)
        elif action is not None:
            call = Call(canonical(text_of(action)), id=text_of(id))
        else:
            if result is None:
                context.tally.ignore(kind_name(step), "steps")
            return [result] if result else []
        call.result = result
        return [call]

    def _episode(self, entries: list[Any], items: list[Item], task: str = "") -> LoggedEpisode:
        def field(name: str) -> Any:
            return next((value for entry in entries if (value := self._get(name, entry)) is not None), None)

        episode = LoggedEpisode(text_of(field("id")), text_of(field("task")) or task)
        episode.initial_state, episode.tools = text_of(field("initial_state")), tool_schemas(field("tools"))
        episode.add_items(items)
        episode.domain = domain_of_turns(step[:2] for step in episode.steps) if "action" in self.paths else ""
        return episode

    def _convert_record(self, record: Any, context: Context) -> list[LoggedEpisode]:
        episodes = []
        for entry in self._entries(record):
            if (turns := decoded(self._get(self.turns, entry))) is None:
                context.tally.drop_unknown(kind_name(entry), "episodes")
            elif not isinstance(turns, list):
                raise BadRecord(f"--path {self.turns} must give a list, not {kind_of(turns)}")
            elif self.turns == "messages":
                items, spoken = read_messages(find_messages(turns) or turns, context.tally)
                episodes.append(self._episode([entry], items, next(iter(spoken), "")))
            else:
                episodes.append(self._episode([entry], [i for step in turns for i in self._items(step, context)]))
        return episodes

    def _pieces(self, record: Any, context: Context) -> list[tuple[str, Any]]:
        if not (steps := self._entries(record)):
            context.tally.drop_unknown(kind_name(record), "records")
        return [(text_of(self._get("id", step)), step) for step in steps]

    def _convert_steps(self, steps: list[Any], context: Context) -> list[LoggedEpisode]:
        return [self._episode(steps, [item for step in steps for item in self._items(step, context)])]
