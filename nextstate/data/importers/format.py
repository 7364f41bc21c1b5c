"""The interface between the reader and a format's module: the user's options, per-file state, and `LogFormat`."""

import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from nextstate.data.importers.containers import Place
from nextstate.data.importers.episode import LoggedEpisode, domain_of_turns
from nextstate.data.importers.messages import call_style, find_messages
from nextstate.data.importers.records import MAX_RECORD_BYTES, BadRecord
from nextstate.data.importers.tally import Tally
from nextstate.data.trajectory import Trajectory
from nextstate.errors import UserError

_BATCH_PIECES, _BATCH_BYTES = 16, 1 << 20
COLUMNS = ("action", "observation", "episode", "task", "state")


@dataclass(frozen=True)
class ImportOptions:
    format: str | None = None
    """A name from `reader.FORMATS`. Without it, the format is recognised from content."""
    domain: str | None = None
    """Without it, the domain is inferred. Trajectory files keep their own."""
    columns: dict[str, str] = field(default_factory=dict)
    """A table's own names for any of `COLUMNS`."""
    redact: bool = True
    skip_bad: bool = False
    """List a broken record in the tally and go on, instead of stopping."""
    paths: dict[str, str] = field(default_factory=dict)
    """JMESPath expressions that describe a JSON layout of the user's own. See `formats/paths.py`."""
    scan_secrets: bool = False
    """Also redact what Kingfisher's rules find."""

    def __post_init__(self) -> None:
        for column, name in self.columns.items():
            if column not in COLUMNS or not name:
                raise UserError(f"--column takes COLUMN=NAME, such as action=cmd. The columns: {', '.join(COLUMNS)}")
        if self.paths and (self.format or self.columns):
            raise UserError("--path describes the format, so it cannot be combined with --format or --column")
        if self.scan_secrets and not self.redact:
            raise UserError("--scan-secrets cannot be combined with --no-redact")
        if self.domain is not None and not self.domain.strip():
            raise UserError("--domain is empty. Give a name, or leave it out to have one inferred")


class Spool:
    """Groups a file's records by episode, on disk, so that memory does not grow with the file."""

    def __init__(self) -> None:
        self._held: list[Any] = []
        self._place: Place = 0
        self._key, self._stored, self._batch = "", 0, 1
        self._database = sqlite3.connect("")  # private and temporary; it reaches the disk when its cache fills
        self._database.executescript(
            """
            PRAGMA journal_mode = OFF;
            PRAGMA cache_size = -65536;
            CREATE TABLE pieces (key BLOB, place, piece BLOB);
            CREATE TABLE links (key BLOB PRIMARY KEY, episode BLOB);
            """
        )

    def add(self, key: str, place: Place, piece: Any) -> bool:
        """Store a piece. Returns False once consecutive pieces of one episode have passed the size limit."""
        if key != self._key:
            self._flush()
            self._key, self._stored = key, 0
        if not self._held:
            self._place = place
        self._held.append(piece)
        if len(self._held) >= self._batch:
            self._flush()
        return self._stored <= MAX_RECORD_BYTES

    def _flush(self) -> None:
        """Consecutive small pieces of an episode are stored together, which is several times faster."""
        if self._held:
            data = pickle.dumps(self._held)
            if self._stored <= MAX_RECORD_BYTES:
                self._database.execute("INSERT INTO pieces VALUES (?, ?, ?)", (_bytes(self._key), self._place, data))
            self._stored += len(data)
            self._batch = _BATCH_PIECES if len(data) < _BATCH_BYTES else 1
            self._held = []

    def link(self, key: str, episode: str) -> None:
        """Every piece under `key`, added earlier or later, belongs to `episode`."""
        self._database.execute("INSERT OR IGNORE INTO links VALUES (?, ?)", (_bytes(key), _bytes(episode)))

    def episodes(self) -> Iterator[tuple[Place, list[Any] | BadRecord]]:
        """Each episode's first place and its pieces. Episodes and pieces both keep the file's order."""
        self._flush()
        self._database.executescript(
            """
            UPDATE pieces SET key = (SELECT episode FROM links WHERE links.key = pieces.key)
                WHERE key IN (SELECT key FROM links);
            CREATE INDEX by_key ON pieces (key);
            """
        )
        # With min(), SQLite takes `place` from the row that holds the minimum.
        starts = (
            "SELECT key, place, sum(length(piece)), min(rowid) AS opening FROM pieces GROUP BY key ORDER BY opening"
        )
        for key, place, size, _ in self._database.execute(starts):
            if size > MAX_RECORD_BYTES:
                yield place, BadRecord(f"the episode that starts here is over the limit of {MAX_RECORD_BYTES >> 20} MB")
            else:
                rows = self._database.execute("SELECT piece FROM pieces WHERE key = ? ORDER BY rowid", (key,))
                yield place, [piece for (batch,) in rows for piece in pickle.loads(batch)]

    def close(self) -> None:
        self._database.close()


def _bytes(key: str) -> bytes:
    return key.encode(errors="surrogatepass")


class ChatContent(NamedTuple):
    messages: list[Any] | None
    style: str
    """The format that its first structured call is written in, if it has one."""


@dataclass
class Context:
    """The options and the state that last while one file is read."""

    options: ImportOptions
    tally: Tally
    sample: list[tuple[str, str]] = field(default_factory=list)
    """A table's first actions and observations."""
    _last_chat: tuple[Any, ChatContent] = (None, ChatContent(None, ""))

    def chat(self, record: Any) -> ChatContent:
        """A record's messages. They are looked for once, however many formats ask."""
        if record is not self._last_chat[0]:
            messages = find_messages(record)
            self._last_chat = record, ChatContent(messages, call_style(messages or []))
        return self._last_chat[1]

    @cached_property
    def spool(self) -> Spool:
        return Spool()

    @cached_property
    def sample_domain(self) -> str:
        return domain_of_turns(self.sample)


def never(record: Any, context: Context) -> bool:
    return False


def _one_episode(record: Any, context: Context) -> Iterable[tuple[str, Any]]:
    return [("", record)]


@dataclass(frozen=True)
class LogFormat:
    """How to recognise and convert one log format.

    A record either holds whole episodes, or is a piece of one. Pieces are grouped by episode before conversion.
    """

    name: str
    convert: Callable[[Any, Context], Iterable[LoggedEpisode | Trajectory]]
    """Takes a whole record, or the list of one episode's pieces."""
    is_whole: Callable[[Any, Context], bool] = never
    is_piece: Callable[[Any, Context], bool] = never
    pieces: Callable[[Any, Context], Iterable[tuple[str, Any]]] = _one_episode
    """Splits a record into (episode key, piece) pairs."""
    survives_gaps: bool = False
    """Whether pairing stays right when a broken piece is skipped. If not, the rest of the file is dropped."""
    needs: tuple[str, ...] = ()
    """If given, an object is a whole record only if it has one of these keys. That spares most calls of `is_whole`."""
    fields: str = ""
    """Its typical field names, separated by spaces. They suggest the nearest format for an unknown file."""
