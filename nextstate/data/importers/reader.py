"""Turn one file's records into trajectories: recognise the format, convert, redact, and count what is dropped."""

import json
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import cache
from hashlib import sha256
from importlib import import_module
from importlib.metadata import entry_points
from itertools import chain, islice
from typing import Any

from nextstate.data.importers.containers import LOG_SUFFIXES, Place, Record
from nextstate.data.importers.episode import LoggedEpisode, domain_of_tools
from nextstate.data.importers.format import Context, ImportOptions, LogFormat, never
from nextstate.data.importers.formats.chat import is_message_record
from nextstate.data.importers.records import MAX_RECORD_BYTES, BadRecord, NotALog, kind_name, kind_of, to_json
from nextstate.data.importers.structure import JsonStructure
from nextstate.data.importers.tally import Tally
from nextstate.data.redaction import redact
from nextstate.data.trajectory import Trajectory
from nextstate.errors import UserError

_BUILT_IN = (
    *("native", "atif", "intercode", "swe_agent", "agentworldbench", "adp", "inspect_ai", "otel", "platforms"),
    *("asciinema", "droidbot", "claude_code", "codex", "gemini_cli", "openhands", "table", "toolbench"),
    *("mini_swe_agent", "tagged", "chat"),
)
"""The modules in `formats/`, in the order in which they are tried: the most specific first."""
FORMATS: dict[str, LogFormat] = {
    format.name: format
    for module in _BUILT_IN
    for format in vars(import_module(f"{__package__}.formats.{module}")).values()
    if isinstance(format, LogFormat)
}
PLUG_INS = "nextstate.importers"
"""The entry point group through which other packages add formats."""
LOOK_AHEAD = 1000
"""A file is not a log if none of its first records, up to this many, is recognised."""
_MAX_LABEL = 80
_MAX_ENVELOPES = 2
OpenRecords = Callable[[Counter[str]], Generator[Record, None, None]]
"""Opens the file, and counts in its argument what the container holds besides records."""


@cache
def all_formats() -> dict[str, LogFormat]:
    """The formats of installed plug-ins, which are tried first, and then the built-in ones."""
    formats = {}
    for point in sorted(entry_points(group=PLUG_INS), key=lambda point: point.name):
        try:
            format = point.load()
        except Exception as error:  # another package's code can fail in any way
            raise UserError(f"cannot load the importer plug-in {point.value}: {error}. Mend or uninstall it") from error
        if not isinstance(format, LogFormat) or format.name in FORMATS:
            raise UserError(f"the importer plug-in {point.value} must be a LogFormat with a name of its own")
        formats[format.name] = format
    return formats | FORMATS


def chosen_formats(options: ImportOptions) -> list[LogFormat]:
    if options.paths:
        from nextstate.data.importers.formats.paths import JsonLayout  # jmespath is needed only here

        return [JsonLayout(options.paths).format()]
    formats = all_formats()
    if options.format is not None and options.format not in formats:
        raise UserError(f"unknown format {options.format!r}. The formats: {', '.join(formats)}")
    return [formats[options.format]] if options.format else list(formats.values())


class Reader:
    """Reads one file. `locate` turns a place in it into the file and line that messages show."""

    def __init__(self, options: ImportOptions, tally: Tally, locate: Callable[[Place], str]) -> None:
        self.options, self.tally, self.locate = options, tally, locate
        self.context = Context(options, tally)
        self.formats = chosen_formats(options)
        self.whole_formats = [format for format in self.formats if format.is_whole is not never]
        self._last_keys: set[str] | None = None
        self._possible = self.whole_formats

    def whole_format(self, record: Any) -> LogFormat | None:
        formats = self.whole_formats
        if type(record) is dict:
            if record.keys() != self._last_keys:  # a file's records mostly have the same keys
                self._last_keys = set(record)
                self._possible = [f for f in formats if not f.needs or not self._last_keys.isdisjoint(f.needs)]
            formats = self._possible
        for format in formats:
            if format.is_whole(record, self.context):
                return format
        return None

    def recognise(self, record: Any) -> tuple[LogFormat, bool] | None:
        """A record's format, and whether the record is only a piece of an episode."""
        for format in self.formats:
            if format.is_whole(record, self.context):
                return format, False
            if format.is_piece(record, self.context):
                return format, True
        return None

    def read_file(self, open_records: OpenRecords, optional: bool, suffix: str) -> Iterator[Trajectory]:
        """Read a whole file. An `optional` one that is not a log is skipped, unless it is broken and named as a log."""
        structure, first_place, broken, found = JsonStructure(), None, None, None
        with closing(open_records(ignored := Counter[str]())) as records:
            for place, record in islice(records, LOOK_AHEAD):
                try:
                    if isinstance(record, BadRecord):
                        raise record
                    found = self.recognise(record)
                    if found is None and (inner := self._unwrap(record)):
                        found = next(filter(None, map(self.recognise, inner)))
                except BadRecord as error:
                    broken = broken or (place, error)
                if found and first_place is None:
                    yield from self._read(*found, chain([(place, record)], records), optional)
                    self.tally.ignored.update(ignored)
                    return
                first_place = place if first_place is None else first_place
                if found or (broken and not self.options.skip_bad):
                    break
                if not isinstance(record, BadRecord):
                    structure.add(record)
        if found:  # the records before that one were not held, since they can be large
            with closing(open_records(self.tally.ignored)) as records:
                yield from self._read(*found, records, optional)
        elif first_place is None:
            self._pass_over("", "it holds no records", optional)
        elif broken and suffix in LOG_SUFFIXES:
            self._fail(*broken)
        elif broken:
            self._pass_over(broken[0], f"unknown format: {broken[1]}", optional)
        else:
            self._refuse(first_place, structure, optional, suffix)

    def _read(
        self, format: LogFormat, in_pieces: bool, records: Iterable[Record], optional: bool
    ) -> Iterator[Trajectory]:
        return self._read_pieces(format, records, optional) if in_pieces else self.read_wholes(records)

    def read_wholes(self, records: Iterable[Record]) -> Iterator[Trajectory]:
        """Read records that hold whole episodes. Each is recognised on its own, so a file may mix formats."""
        for place, record in records:
            try:
                if isinstance(record, BadRecord):
                    raise record
                if format := self.whole_format(record):
                    yield from self._convert(format, record)
                elif inner := self._unwrap(record):
                    yield from self.read_wholes((place, item) for item in inner)
                    continue
                elif isinstance(record, dict):
                    self.tally.drop_unknown(kind_name(record), "records")
                else:
                    raise BadRecord(f"a record must be an object or hold messages; found {kind_of(record)} with none")
            except BadRecord as error:
                self._fail(place, error)
            self.tally.records += 1

    def _unwrap(self, record: Any, depth: int = 0) -> list[Any]:
        """The episodes in an export's envelope: lists such as `{"data": [...]}`, or an object that maps ids to them."""
        values = list(record.values()) if isinstance(record, dict) else [record]
        if lists := [value for value in values if isinstance(value, list) and any(map(self.whole_format, value[:2]))]:
            return list(chain(*lists))
        nested = [value for value in values if isinstance(value, dict | list)] if isinstance(record, dict) else []
        if any(map(self.whole_format, nested[:LOOK_AHEAD])):
            return nested
        deeper = (value for value in nested if isinstance(value, dict) and depth < _MAX_ENVELOPES)
        return [episode for value in deeper for episode in self._unwrap(value, depth + 1)]

    def _read_pieces(self, format: LogFormat, records: Iterable[Record], optional: bool) -> Iterator[Trajectory]:
        with closing(self.context.spool) as spool:
            for place, record in records:
                self.tally.records += 1
                try:
                    if isinstance(record, BadRecord):
                        raise record
                    for key, piece in list(format.pieces(record, self.context)):
                        if not spool.add(key, place, piece) and not self.options.skip_bad:
                            raise BadRecord(f"an episode passes the limit of {MAX_RECORD_BYTES >> 20} MB here")
                except BadRecord as error:
                    self._fail(place, error)
                    if not format.survives_gaps:
                        self.tally.dropped["episodes with a bad record inside"] += 1
                        return
            for place, pieces in spool.episodes():
                try:
                    if isinstance(pieces, BadRecord):
                        raise pieces
                    yield from self._convert(self._format_of_pieces(format, pieces), pieces)
                except NotALog as error:
                    self._pass_over(place, str(error), optional)
                except BadRecord as error:
                    self._fail(place, error)

    def _format_of_pieces(self, format: LogFormat, pieces: list[Any]) -> LogFormat:
        """A file that is one list of messages can be in any of the chat formats."""
        return (self.whole_format(pieces) if format.is_piece is is_message_record else None) or format

    def _convert(self, format: LogFormat, record: Any) -> Iterator[Trajectory]:
        try:
            episodes = list(format.convert(record, self.context))
        except BadRecord as error:
            raise error if isinstance(error, NotALog) else BadRecord(f"as {format.name}: {error}") from None
        for episode in episodes:
            if isinstance(episode, LoggedEpisode):
                if episode.dropped:
                    self.tally.dropped.update(episode.dropped)
                if not episode.steps:
                    self.tally.dropped["episodes with no turn"] += 1
                    continue
                episode = self._finish(episode, format.name)
            self.tally.keep(format.name, episode.domain, len(episode.turns))
            yield episode

    def _finish(self, episode: LoggedEpisode, format: str) -> Trajectory:
        domain = self.options.domain or episode.domain or domain_of_tools(episode.called)
        declared = to_json(episode.tools) if episode.tools else ""
        texts = [episode.task, episode.initial_state, episode.action_space, *chain(*episode.steps)]
        texts += [declared, episode.label, domain]
        try:
            content = "\0".join(texts).encode()
        except UnicodeEncodeError:  # a logger cut a character in two
            self.tally.redacted["episodes' broken characters, by U+FFFD"] += 1
            texts = [text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for text in texts]
            content = "\0".join(texts).encode()
        domain = texts.pop()
        digest = sha256(content.rpartition(b"\0")[0]).hexdigest()[:16]  # --domain must not move an episode's pool
        if self.options.redact:
            texts = redact(texts, self.tally.redacted, self.options.scan_secrets)
        if not self.options.domain:
            self.tally.inferred[domain] += 1
        task, initial_state, action_space, *turns, tools, label = texts
        return Trajectory.model_validate(
            {
                "id": f"{label[:_MAX_LABEL] or format}-{digest}",
                "domain": domain,
                "source": format,
                "simulated": episode.simulated,
                "task": task,
                "action_space": action_space,
                "initial_state": initial_state,
                "tools": episode.tools if tools == declared else json.loads(tools),
                "demonstrations": [],  # spelled out, as pydantic deep-copies a default that can change
                "meta": {},
                "turns": [
                    {"action": action, "observation": observation, "state": state, "tags": []}
                    for action, observation, state in zip(turns[::3], turns[1::3], turns[2::3], strict=True)
                ],
            }
        )

    def _refuse(self, place: Place, structure: JsonStructure, optional: bool, suffix: str) -> None:
        reason = f"not in the format {self.options.format}" if self.options.format else "unknown format"
        reason = "the given --path expressions find nothing" if self.options.paths else reason
        if suffix in (".csv", ".tsv"):
            advice = (
                "" if optional else ". For a table, name its columns: --column action=NAME --column observation=NAME"
            )
            self._pass_over(place, f"{reason}: found the columns {', '.join(structure.kinds)[:200]}{advice}", optional)
        elif optional or self.options.skip_bad:
            self._pass_over(place, f"{reason}: found {', '.join(structure.kinds)[:200]}", optional)
        else:
            lines = [
                self._message(place, f"{reason}. Its records hold:"),
                *structure.lines(),
                structure.nearest(all_formats().values()),
                "Describe the layout to `nextstate import` with JMESPath, as in: "
                "--path steps=LIST --path action=FIELD --path observation=FIELD. See docs/importing.md",
            ]
            raise UserError("\n".join(lines))

    def _pass_over(self, place: Place, reason: str, optional: bool) -> None:
        if not optional and not self.options.skip_bad:
            raise UserError(self._message(place, reason))
        self.tally.pass_over(self._message(place, reason))

    def _fail(self, place: Place, error: BadRecord) -> None:
        message = self._message(place, str(error))
        if not self.options.skip_bad:
            raise UserError(
                f"{message}. Mend it, or leave bad records out with `nextstate import --skip-bad`"
            ) from None
        self.tally.skip(message)

    def _message(self, place: Place, reason: str) -> str:
        """Prefix a reason with its file and line, and escape any control characters that it quotes from the log."""
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in f"{self.locate(place)}: {reason}")
