import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from nextstate.cli.import_logs import import_logs
from nextstate.data.importers.sources import ImportOptions, import_sources, resolve
from nextstate.data.trajectory import read_trajectories
from nextstate.errors import UserError
from tests.data.importers import logs

TEXT = "".join(logs.lines(logs.openai([(f"act{n}", "ann@corp.io")])) for n in range(40))


def run(*arguments):
    app = typer.Typer()
    app.command()(import_logs)
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "log.jsonl").write_text(TEXT)
    return path


def test_import_reports_its_account_and_loads_no_torch(log, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "nextstate", "import", log, "--out", tmp_path / "out.jsonl"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert "re2" in imported and "torch" not in imported
    assert "mcp (40)" in said and "e-mail addresses" in said and "Wrote 40 episodes with 40 turns" in said
    assert "ann@" not in (tmp_path / "out.jsonl").read_text()


def test_flags_reach_the_reader(tmp_path):
    (path := tmp_path / "t.csv").write_text("cmd,observation\nls,ann@corp.io\n1,2,3\n")
    run(path, "--out", tmp_path / "o.jsonl", "--column", "action=cmd", "--domain", "mine", "--no-redact", "--skip-bad")
    [trajectory] = read_trajectories(tmp_path / "o.jsonl")
    assert (trajectory.domain, logs.pairs(trajectory)) == ("mine", [("ls", "ann@corp.io")])
    for flags, message in ((["--format", "nope"], "openai-chat"), (["--column", "cmd"], "COLUMN=NAME")):
        with pytest.raises(UserError, match=message):
            run(path, "--out", tmp_path / "o.jsonl", *flags)


def test_workers_write_what_one_process_writes(log, tmp_path):
    one = import_sources(resolve(str(log)), ImportOptions(), tmp_path / "one.jsonl", workers=1)
    two = import_sources(resolve(str(log)), ImportOptions(), tmp_path / "two.jsonl.gz", workers=2, part_bytes=2000)
    assert one == two
    assert list(read_trajectories(tmp_path / "one.jsonl")) == list(read_trajectories(tmp_path / "two.jsonl.gz"))


@pytest.mark.parametrize("workers", [1, 2])
def test_an_error_leaves_the_output_as_it_was(log, tmp_path, workers):
    log.write_text(TEXT + "{oops\n" + TEXT)
    (out := tmp_path / "out.jsonl").write_text("before")
    with pytest.raises(UserError, match=r"log.jsonl:41: "):
        import_sources(resolve(str(log)), ImportOptions(), out, workers, part_bytes=2000)
    assert out.read_text() == "before" and sorted(tmp_path.iterdir()) == [log, out]


def test_no_turn_at_all_is_an_error(log, tmp_path):
    log.write_text('{"messages": [{"role": "user", "content": "hi"}]}')
    with pytest.raises(UserError, match="no action with an observation"):
        run(log, "--out", tmp_path / "out.jsonl")
    assert list(tmp_path.iterdir()) == [log]


def test_the_output_is_never_an_input(log, tmp_path):
    for _ in range(2):
        run(tmp_path, "--out", tmp_path / "out.jsonl")
    assert len(list(read_trajectories(tmp_path / "out.jsonl"))) == 40
    with pytest.raises(UserError, match="also an input"):
        run(tmp_path, "--out", log)
    assert log.read_text() == TEXT
