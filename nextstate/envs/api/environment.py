"""The api domain: each few seeds share one made-up API, whose calls are carried out on records in memory."""

import platform
from random import Random
from typing import Any

from pydantic import PositiveInt

from nextstate.data.actions import TOOL_ACTION_SPACE, ActionError, parse_tool_call, tool_action
from nextstate.envs.api.design import ApiDesign, Record
from nextstate.envs.environment import Opening
from nextstate.envs.policy import Move, Moves
from nextstate.envs.real import EnvironmentOptions, RealEnvironment
from nextstate.envs.terminal.open_text import Writer

_READS = ("get", "list", "search")


class ApiOptions(EnvironmentOptions):
    episodes_each: PositiveInt = 4
    """How many episodes share an API. In training, the others are an episode's logs."""


class MadeUpApis(RealEnvironment):
    domain = "api"
    Options = ApiOptions
    options: ApiOptions

    def reset(self, seed: int = 0) -> Opening:
        number = seed // self.options.episodes_each
        self._design, self._records = ApiDesign(number), dict[str, Record]()
        meta = {"api": number, "versions": {"python": platform.python_version()}}  # its random numbers make the API
        return Opening("Nothing is stored yet.", TOOL_ACTION_SPACE, tools=self._design.schemas(), meta=meta)

    def step(self, action: str) -> str:
        try:
            call = parse_tool_call(action)
            if call.name not in self._design.tools:
                raise ActionError(f"Error: unknown tool {call.name}")
            observation, self.failed = self._call(self._design.tools[call.name], call.arguments), False
        except ActionError as error:
            observation, self.failed = str(error), True
        return observation

    def _call(self, operation: str, given: dict[str, Any]) -> str:
        design, records = self._design, self._records
        if absent := [name for name in design.arguments(operation) if name not in given]:
            raise ActionError(design.error("required", absent[0]))
        if operation in ("list", "search"):
            query = str(given.get("query", "")).lower()
            return design.show_all([each for each in records.values() if query in str([*each.values()]).lower()])
        key = str(given[design.key])
        if (key in records) == (operation == "create"):
            raise ActionError(design.error("taken" if key in records else "missing", key))
        values = {name: given[name] for name in design.arguments(operation)} | {design.key: key}
        if operation == "create":
            notes: Record = {design.notes: []} if "append" in design.tools.values() else {}
            records[key] = values | design.defaults | notes
        record = records[key]
        match operation:
            case "get":
                return design.show(record)
            case "update":
                record |= values
            case "append":
                record[design.notes] = [*record[design.notes], str(given["text"])]
            case "delete":
                del records[key]
            case "rename":
                if (new := str(given[design.new_key])) in records:
                    raise ActionError(design.error("taken", new))
                record[design.key], records[new] = new, records.pop(key)
        return design.done(operation, record)

    def explore(self, opening: Opening, random: Random) -> Moves:
        """Create a record, then mix changes and reads of a few keys, of which some do not exist, or no longer."""
        design, writer = ApiDesign(opening.meta["api"]), Writer(random)
        names = {operation: name for name, operation in design.tools.items()}
        weights = [3 if operation == "get" else 2 if operation in ("create", "list") else 1 for operation in names]
        keys, words = list[str](), list[str]()
        for operation in ["create", *random.choices(list(names), weights, k=random.randint(5, 9))]:
            values = {name: design.value(kind, writer) for name, kind in design.arguments(operation).items()}
            if design.key in values and keys and random.random() < (0.1 if operation == "create" else 0.88):
                values[design.key] = random.choice(keys)
            if operation == "search" and words and random.random() < 0.8:
                values["query"] = random.choice(words)
            if operation in ("create", "rename"):
                keys.append(values[design.new_key if operation == "rename" else design.key])
                words += [word for value in values.values() if isinstance(value, str) for word in value.split()]
            if values and random.random() < 0.04:
                del values[random.choice(list(values))]
            yield Move(tool_action(names[operation], **values), stateful=operation in _READS)
        return None

    def close(self) -> None:
        """Nothing to release."""
