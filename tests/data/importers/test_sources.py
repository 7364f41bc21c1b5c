import gzip
import json
import lzma
import os
import pickle

import pyarrow
import pyarrow.parquet
import pytest

from nextstate.data.importers import binary, containers
from nextstate.data.importers.sources import ImportOptions, Tally, read, resolve, split
from nextstate.errors import UserError
from tests.data.importers import logs
from tests.data.importers.logs import pairs

CHATS = [logs.openai([(f"act{n}", f"seen\u2028{n}" * n), ("b", "é")])[0] for n in range(9)]
TEXT = logs.lines(CHATS)


def parquet(rows, **options):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink, **options)
    return sink.getvalue().to_pybytes()


def arrow(rows):
    sink, table = pyarrow.BufferOutputStream(), pyarrow.Table.from_pylist(rows)
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


CONTAINERS = {
    "windows.jsonl": "\ufeff" + TEXT.replace("\n", "\r\n\r\n"),
    "lines.json": TEXT,
    "lines.log": TEXT.rstrip(),
    "array.json": json.dumps(CHATS),
    "array.jsonl": "\ufeff" + json.dumps(CHATS, indent=2),
    "one-line.jsonl": json.dumps(CHATS),
    "joined.json": "".join(json.dumps(chat, indent=2) for chat in CHATS),
    "envelope.json": json.dumps({"count": 9, "data": CHATS}),
    "splits.json": json.dumps({"train": CHATS[:4], "test": CHATS[4:]}),
    "by-id.json": json.dumps(dict(enumerate(CHATS))),
    "lists.jsonl": logs.lines(chat["messages"] for chat in CHATS),
    "a.jsonl.gz": gzip.compress(TEXT.encode()),
    "a.json.xz": lzma.compress(json.dumps(CHATS).encode()),
    "nested.parquet": parquet(CHATS),
    "strings.parquet": parquet([{"messages": json.dumps(chat["messages"])} for chat in CHATS]),
    "saved.arrow": arrow(CHATS),
    "a.csv": "messages\n" + "".join('"' + json.dumps(chat["messages"]).replace('"', '""') + '"\n' for chat in CHATS),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_episodes(load, name):
    expected = [(trajectory.id, pairs(trajectory)) for trajectory in load(CHATS)]
    assert len(expected) == 9
    assert [(trajectory.id, pairs(trajectory)) for trajectory in load(CONTAINERS[name], name)] == expected


def test_an_array_longer_than_the_window(load, monkeypatch):
    expected = load(CHATS)
    for size in (7, 64, 1000):
        monkeypatch.setattr(containers, "_CHUNK", size)
        assert load(json.dumps(CHATS, indent=1), "a.json") == expected


@pytest.mark.parametrize(
    "text",
    [
        'action,observation\n007,NA\n"a,b;c","x\u2028\r\n"\n',
        '\ufeffAction; OBSERVATION \r\n\r\n007;NA\r\n;\r\n"a,b;c";"x\u2028\r\n"\r\n',
        'action, observation\n007, NA\n"a,b;c", "x\u2028\r\n"\n',
        'My export\n\naction\tobservation\n007\tNA\naction\tobservation\na,b;c\t"x\u2028\r\n"',
    ],
)
def test_csv_as_spreadsheets_save_it(load, text):
    assert pairs(load(text, "t.csv")[0]) == [("007", "NA"), ("a,b;c", "x\u2028\r\n")]


GOOD = logs.lines(CHATS[:1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + "\n{oops\n", r"a.jsonl:3: not valid JSON.*--skip-bad"),
        ("a.jsonl", GOOD.encode() + b'"\xe9"\n', r"a.jsonl:2: this is not UTF-8"),
        ("a.jsonl", GOOD + "1\n", r"a.jsonl:2: a record must be an object"),
        ("a.log", gzip.compress(GOOD.encode()), r"a.log:1: .*add .gz to its name"),
        ("a.jsonl.zst", "hello", r"a.jsonl.zst:1: cannot read"),
        ("a.jsonl", GOOD + "[" * 210 + "]" * 210, r"a.jsonl:2: .*limit of 200 levels"),
        ("a.json", "[" * 100_000, r"a.json:1: .*limit of 200 levels"),
        ("a.json", "[\n" + GOOD + ',\n{"a":\n oops}]', r"a.json:5: not valid JSON"),
        ("a.json", "[\n" + GOOD, r"a.json:3: .*expected `,` or `]`"),
        ("a.jsonl", "", r"a.jsonl: it holds no records"),
        ("a.txt", "hello", r"a.txt:1: unknown format"),
        ("a.jsonl.gz", gzip.compress(TEXT.encode())[:-20], r"a.jsonl.gz:\d+: cannot read"),
        ("a.parquet", "hello", r"a.parquet: row 1: not valid Parquet"),
        ("a.csv", 'action,observation\n"a\nb",c\nd,e,f\n', r"a.csv:4: the header has 2 cells and this row 3"),
        ("a.csv", 'action,observation\na,"b\nc,d\n', r"a.csv:2: not valid CSV"),
        ("a.csv", "action,Action,observation\na,b,c\n", r"a.csv:1: two columns are named `action`"),
        ("a.csv", "episode,action,observation\n1,a,b\n,c,d\n", r"a.csv:3: the episode is empty"),
        ("a.jsonl", '{"version": 2, "id": "a", "domain": "d", "turns": []}', r"a.jsonl:1: .*upgrade nextstate"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_bad_input_is_named_by_file_and_line(load, name, content, message):
    with pytest.raises(UserError, match=message):
        load(content, name)


@pytest.mark.parametrize(("name", "template"), [("a.jsonl", '"%s"'), ("a.json", '["%s"]'), ("a.csv", "%s")])
def test_a_record_over_the_size_limit_is_refused(load, monkeypatch, name, template):
    monkeypatch.setattr(containers, "MAX_RECORD_BYTES", 1000)
    monkeypatch.setattr(containers, "_CHUNK", 100)
    with pytest.raises(UserError, match=":1: a record is over the limit"):
        load(template % ("x" * 5000), name)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"messages": "x" * 4_000_000}], "row 1: a record is over the limit"),
        ([{"messages": "x" * 4_000_000}] + [{"messages": ""}] * 9, "row 1: .*expand to 4,000"),
        ([{"messages": [{"role": "user", "content": "x" * 1000}] * 4000}], "row 1: a record is over the limit"),
    ],
    ids=["one cell", "among small rows", "a repeated string"],
)
def test_parquet_that_expands_past_the_limit_is_refused_before_it_is_expanded(load, monkeypatch, rows, message):
    monkeypatch.setattr(binary, "MAX_RECORD_BYTES", 1_000_000)
    monkeypatch.setattr(binary, "_BATCH_BYTES", 100_000)
    monkeypatch.setattr(binary, "_plain", None)
    with pytest.raises(UserError, match=message):
        load(parquet(rows, compression="zstd", write_statistics=False), "a.parquet")


def test_a_row_of_units_is_no_turn(load):
    [trajectory] = load("episode,action,observation,took\n-,,,ms\n1,ls,a,5\n1,,,5\n", "t.csv")
    assert pairs(trajectory) == [("ls", "a"), ("", "")] and load.tally.ignored.total() == 1


def test_bad_records_can_be_skipped_and_are_listed(load):
    assert len(load("{oops\n" + GOOD + "[1]\n" + GOOD, skip_bad=True)) == 2
    assert [message.split(":")[1] for message in load.tally.bad] == ["1", "3"]


def test_half_a_character_is_replaced_and_counted(load):
    [trajectory] = load(json.dumps(logs.openai([("a", "cut \ud83d")])[0]))
    assert trajectory.turns[0].observation == "cut \ufffd" and load.tally.redacted.total() == 1


def test_a_folder_passes_over_what_is_no_log_but_not_a_broken_log(load, tmp_path):
    files = {
        "b/x.jsonl": GOOD,
        "README.md": "# Logs",
        "config.json": "{}",
        "a.tsv": "a\tb\n1\t2\tragged",
        ".git/y.jsonl": GOOD,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert len(load(tmp_path)) == 1 and len(load.tally.passed_over) == 3
    assert len(load(tmp_path / "*/*.jsonl")) == 1
    (tmp_path / "c.json").write_text(GOOD[:50])
    with pytest.raises(UserError, match=r"c.json:1: not valid JSON"):
        load(tmp_path)


@pytest.mark.parametrize("part_bytes", [1, 100, len(GOOD.encode()), 2000])
def test_parts_equal_the_whole_down_to_line_numbers(load, tmp_path, part_bytes):
    expected = load(TEXT + "\n{oops\n" + TEXT, skip_bad=True)
    options, tally = ImportOptions(skip_bad=True), Tally()
    parts = pickle.loads(pickle.dumps(split(resolve(str(tmp_path / "log.jsonl"))[0], options, part_bytes)))
    if part_bytes == 1:
        assert len({part.fingerprint for part in parts}) == len(parts)
    assert len(parts) > 1
    assert [trajectory for part in parts for trajectory in read(part, options, tally)] == expected
    assert tally == load.tally


def test_a_table_is_never_cut(load, tmp_path):
    load(logs.table([("a", "b")] * 20))
    assert len(split(resolve(str(tmp_path))[0], ImportOptions(), 100)) == 1


def test_the_fingerprint_follows_the_file(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(GOOD)
    before = resolve(str(path))[0].fingerprint
    assert resolve(str(path))[0].fingerprint == before
    os.utime(path, (1, 1))
    assert resolve(str(path))[0].fingerprint != before


@pytest.mark.parametrize("source", ["missing.jsonl", "missing/*.jsonl", "builtin:missing", "hf://missing"])
def test_a_missing_source_is_named(source):
    with pytest.raises(UserError, match="missing"):
        resolve(source)
