"""One made-up API: the records that it keeps, its tools' names, and how it words replies and errors."""

import json
import string
from collections.abc import Callable
from random import Random
from typing import Any

from nextstate.envs.terminal.open_text import Writer

Record = dict[str, Any]
_VERBS = {
    "create": "create add new make register open write put post insert",
    "get": "get read show fetch describe view lookup inspect",
    "update": "update set edit change modify patch",
    "append": "append attach note extend tag",
    "rename": "rename move alias",
    "delete": "delete remove drop close erase cancel",
    "list": "list browse dump index",
    "search": "search find filter query",
}
_DONE = ["{Did} {noun} {key}", "Successfully {did} {key}", "{Noun} '{key}' {did}", "{verb} {noun}: {key}", "OK"]
_DONE += ["{Noun} {did} successfully", "{word} {key} {other}", "Done. {key} has {word} {other}"]
_MISSING = ["{Noun} {key} not found", "no such {noun}: '{key}'", "{Noun} with {id} {key} does not exist", "not found"]
_MISSING += ["{WORD}: cannot {verb} '{key}', {other} {word}", "unknown {id} {key}"]
_TAKEN = ["{Noun} {key} already exists", "duplicate {id}: '{key}'", "{WORD}: {key} is taken"]
_REQUIRED = ["missing required argument: {key}", "'{key}' is a required property", "invalid {noun}: {key} is {word}"]
_ERRORS = ["Error: {}", "Error: {}", "error: {}", "Failed: {}", '{{"error": "{}"}}', '{{"ok": false, "error": "{}"}}']


class ApiDesign:
    def __init__(self, number: int):
        self._random = random = Random(f"api {number}")
        writer = Writer(random)
        words = list(dict.fromkeys(writer.word() + "x" * (place > 40) for place in range(200)))
        self.noun, self._word, self._other, prefix = words[:4]
        self.key = random.choice(["id", "name", "path", "key", f"{self.noun}_id", words[4]])
        self.notes, self.new_key = words[5] + "s", random.choice(["to", "destination", f"new_{self.key}"])
        kinds = ["word", "word", "sentence", "number", "flag"]
        self.fields = {name: random.choice(kinds) for name in words[6 : 6 + random.randint(1, 4)]}
        self.fields.pop(self.key, None)
        self.defaults = {name: writer.value() for name in words[10 : 10 + random.choice([0, 0, 1, 2])]}
        self.defaults.pop(self.key, None)
        operations = ["create", "get", *random.sample(list(_VERBS)[2:], random.randint(3, 6))]
        spelling = random.choice(["{verb}_{noun}_{prefix}", "{prefix}_{noun}_{verb}", "{verb}{Prefix}{Noun}"])
        self.tools = {
            self._fill(spelling, operation, prefix=prefix, Prefix=prefix.title()): operation for operation in operations
        }
        self._key_shape = random.choice(["word", "title", "path", "code", "number"])
        self._folder = "/".join(["", *words[13 : 13 + random.randint(1, 3)]])
        self._is_json, self._indent = random.random() < 0.65, random.choice([None, None, 2])
        self._wrapper = random.choice(["", "", "result", "data", self.noun + "s"])
        self._between, self._equals = random.choice(["\n", "\n", ", ", " | "]), random.choice([": ", "="])
        self._bullet, self._lists_keys = random.choice(["", "- ", f"[{self.noun.upper()}] "]), random.random() < 0.4
        self._empty = random.choice(["", f"No {self.noun}s found", "(empty)"])
        self._done = {
            operation: self._fill(random.choice(_DONE), operation) if random.random() < 0.6 else None
            for operation in operations
        }
        frame = random.choice(_ERRORS)
        texts = {"missing": _MISSING, "taken": _TAKEN, "required": _REQUIRED}
        self._errors = {kind: frame.format(self._fill(random.choice(each), "get")) for kind, each in texts.items()}

    def _fill(self, template: str, operation: str, **more: str) -> str:
        """Everything but `{key}`."""
        verb = self._random.choice(_VERBS[operation].split())
        did = verb.removesuffix("e") + "ed"
        parts = {
            "verb": verb,
            "did": did,
            "Did": did.title(),
            "noun": self.noun,
            "Noun": self.noun.title(),
            "id": self.key,
        }
        parts |= {"word": self._word, "WORD": self._word.upper(), "other": self._other, "key": "{key}"}
        return template.format(**parts, **more)

    def arguments(self, operation: str) -> dict[str, str]:
        """The required arguments of an operation, with the kind of each."""
        first, key = next(iter(self.fields.items()), (self.notes, "word")), {self.key: "key"}
        by_operation = {"create": key | self.fields, "update": key | dict([first]), "append": key | {"text": "word"}}
        by_operation |= {"rename": key | {self.new_key: "key"}, "list": {}, "search": {"query": "word"}}
        return by_operation.get(operation, key)

    def schemas(self) -> list[dict[str, Any]]:
        types, schemas = {"number": "integer", "flag": "boolean"}, []
        for name, operation in self.tools.items():
            properties = {key: {"type": types.get(kind, "string")} for key, kind in self.arguments(operation).items()}
            parameters = {"type": "object", "properties": properties, "required": list(properties)}
            schemas.append({"name": name, "description": f"{operation} {self.noun}", "parameters": parameters})
        return schemas

    def value(self, kind: str, writer: Writer) -> Any:
        random = writer.random
        keys: dict[str, Callable[[], str]] = {
            "word": writer.stem,
            "title": lambda: writer.word().title(),
            "path": lambda: f"{self._folder}/{writer.file_name()}",
            "code": lambda: "".join(random.choices(string.ascii_uppercase + string.digits, k=5)),
            "number": lambda: str(random.randrange(100, 10_000)),
        }
        kinds: dict[str, Callable[[], Any]] = {"key": keys[self._key_shape], "sentence": writer.sentence}
        kinds |= {"word": writer.value, "number": lambda: int(writer.number()), "flag": lambda: writer.chance(0.5)}
        return kinds[kind]()

    def show(self, record: Record) -> str:
        if self._is_json:
            return self._json(record)
        return self._between.join(f"{name}{self._equals}{_plain(value)}" for name, value in record.items())

    def show_all(self, records: list[Record]) -> str:
        keys = [record[self.key] for record in records]
        if self._is_json:
            return self._json(keys if self._lists_keys else records)
        lines = keys if self._lists_keys else [" ".join(map(_plain, record.values())).strip() for record in records]
        return "\n".join(self._bullet + line for line in lines) or self._empty

    def done(self, operation: str, record: Record) -> str:
        """The reply to a change: a sentence, or the record."""
        sentence = self._done[operation]
        return sentence.replace("{key}", record[self.key]) if sentence else self.show(record)

    def error(self, kind: str, key: str) -> str:
        return self._errors[kind].replace("{key}", key)

    def _json(self, value: Any) -> str:
        return json.dumps({self._wrapper: value} if self._wrapper else value, indent=self._indent)


def _plain(value: Any) -> str:
    return ", ".join(value) if isinstance(value, list) else str(value)
