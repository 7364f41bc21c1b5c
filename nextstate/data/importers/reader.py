"""Turn one file's records into trajectories: recognise the format, convert, redact, and count what is dropped."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from hashlib import sha256
from importlib import import_module
from itertools import chain
from typing import Any

from nextstate.data.importers.containers import Place, Record
from nextstate.data.importers.episode import LoggedEpisode, domain_of_tools
from nextstate.data.importers.format import Context, ImportOptions, LogFormat, never
from nextstate.data.importers.records import BadRecord, NotALog, kind_of, to_json
from nextstate.data.importers.tally import Tally
from nextstate.data.redaction import redact
from nextstate.data.trajectory import Trajectory
from nextstate.errors import UserError

_BUILT_IN = (
    *("native", "atif", "swe_agent", "agentworldbench", "adp", "otel", "asciinema", "droidbot", "claude_code"),
    *("openhands", "table", "mini_swe_agent", "tagged", "chat"),
)
"""The modules in `formats/`, in the order in which they are tried: the most specific first."""
FORMATS: dict[str, LogFormat] = {
    format.name: format
    for module in _BUILT_IN
    for format in vars(import_module(f"{__package__}.formats.{module}")).values()
    if isinstance(format, LogFormat)
}
LOOK_AHEAD = 100
"""A file is not a log if none of its first records, up to this many, is recognised."""
_MAX_LABEL = 80


class Reader:
    def __init__(self, options: ImportOptions, tally: Tally, locate: Callable[[Place], str]) -> None:
        if options.format is not None and options.format not in FORMATS:
            raise UserError(f"unknown format {options.format!r}. The formats: {', '.join(FORMATS)}")
        self.options, self.tally, self.locate = options, tally, locate
        self.context = Context(options)
        self.formats = [FORMATS[options.format]] if options.format else list(FORMATS.values())
        self.whole_formats = [format for format in self.formats if format.is_whole is not never]

    def whole_format(self, record: Any) -> LogFormat | None:
        for format in self.whole_formats:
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

    def read_file(self, records: Iterator[Record], optional: bool, named_as_log: bool) -> Iterator[Trajectory]:
        """Read a whole file. An `optional` one that is not a log is skipped, unless it is broken and named as a log."""
        head: list[Record] = []
        found = None
        while found is None and len(head) < LOOK_AHEAD and (item := next(records, None)):
            head.append(item)
            if isinstance(item[1], BadRecord) and not self.options.skip_bad:
                break
            try:
                if (found := self.recognise(item[1])) is None and (inner := self._unwrap(item[1])):
                    found = self.recognise(inner[0])
            except BadRecord as error:
                head[-1] = item[0], error
        if found is None:
            self._refuse(head, optional, named_as_log)
        elif found[1]:
            yield from self._read_pieces(found[0], chain(head, records), optional)
        else:
            yield from self.read_wholes(chain(head, records))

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
                else:
                    raise BadRecord(self._describe_unknown(record))
            except BadRecord as error:
                self._fail(place, error)
            self.tally.records += 1

    def _unwrap(self, record: Any) -> list[Any]:
        """The episodes in an export's envelope, such as `{"data": [...]}`."""
        for value in record.values() if isinstance(record, dict) else [record]:
            if isinstance(value, list) and value and self.whole_format(value[0]):
                return value
        return []

    def _read_pieces(self, format: LogFormat, records: Iterable[Record], optional: bool) -> Iterator[Trajectory]:
        with closing(self.context.spool) as spool:
            for place, record in records:
                self.tally.records += 1
                try:
                    if isinstance(record, BadRecord):
                        raise record
                    for key, piece in list(format.pieces(record, self.context)):
                        spool.add(key, place, piece)
                except BadRecord as error:
                    self._fail(place, error)
                    if not format.survives_gaps:
                        self.tally.dropped["episodes with a bad record inside"] += 1
                        return
            for place, pieces in spool.episodes():
                try:
                    if isinstance(pieces, BadRecord):
                        raise pieces
                    # A file that is one list of messages can be in any of the chat formats.
                    yield from self._convert(self.whole_format(pieces) or format, pieces)
                except NotALog as error:
                    self._pass_over(place, str(error), optional)
                except BadRecord as error:
                    self._fail(place, error)

    def _convert(self, format: LogFormat, record: Any) -> Iterator[Trajectory]:
        try:
            episodes = list(format.convert(record, self.context))
        except BadRecord as error:
            raise error if isinstance(error, NotALog) else BadRecord(f"as {format.name}: {error}") from None
        for episode in episodes:
            if isinstance(episode, LoggedEpisode):
                if episode.dropped:
                    self.tally.dropped += episode.dropped
                if not episode.steps:
                    self.tally.dropped["episodes with no turn"] += 1
                    continue
                episode = self._finish(episode, format.name)
            self.tally.keep(format.name, episode.domain, len(episode.turns))
            yield episode

    def _finish(self, episode: LoggedEpisode, format: str) -> Trajectory:
        domain = self.options.domain or episode.domain or domain_of_tools(episode.called)
        declared = to_json(episode.tools) if episode.tools else ""
        # The task comes first, so that its placeholders, and with them its pool, do not depend on the turns.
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
            texts = redact(texts, self.tally.redacted)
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

    def _describe_unknown(self, record: Any) -> str:
        found = f"the fields {', '.join(record)[:200]}" if isinstance(record, dict) and record else kind_of(record)
        if self.options.format:
            return f"not in the format {self.options.format}: found {found}"
        return f"unknown format: found {found}"

    def _refuse(self, head: list[Record], optional: bool, named_as_log: bool) -> None:
        broken = [(place, record) for place, record in head if isinstance(record, BadRecord)]
        if not head:
            self._pass_over("", "it holds no records", optional)
        elif broken and named_as_log:
            self._fail(*broken[0])
        elif broken:
            self._pass_over(broken[0][0], f"unknown format: {broken[0][1]}", optional)
        else:
            advice = (
                "" if optional else ". For a table, name its columns: --column action=NAME --column observation=NAME"
            )
            self._pass_over(head[0][0], self._describe_unknown(head[0][1]) + advice, optional)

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
