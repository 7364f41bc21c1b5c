import gzip
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from typer.testing import CliRunner

from nextstate.cli.main import app
from nextstate.data import redaction
from nextstate.data.loss_mask import loss_mask
from nextstate.data.preparation import encode, jobs, plan, scan
from nextstate.data.preparation.run import prepare, prepare_shard
from nextstate.data.prepared import Prepared
from nextstate.data.rendering import Renderer
from nextstate.data.settings import POOLS, DataSettings
from nextstate.data.token_store import write_indexed
from nextstate.data.tokenizer import load_tokenizer, train_tokenizer
from nextstate.data.trajectory import Turn, read_trajectories, write_trajectories
from nextstate.errors import UserError
from tests.data.episodes import episode, trajectory, words
from tests.data.importers import logs

ONLY_CPT = {"cpt": 1, "sft": 0, "rl": 0, "test": 0}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    train_tokenizer([episode(number) for number in range(20)], 400, "compact").save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def renderer(tokenizer):
    return Renderer(load_tokenizer(tokenizer), "compact")


@pytest.fixture
def settings(tmp_path):
    def make(trajectories=None, **keys):
        if trajectories is not None:
            write_trajectories(tmp_path / "logs" / "a.jsonl", trajectories)
        return DataSettings(**{"sources": [str(tmp_path / "logs")], "template": "compact", "vocab_size": 400, **keys})

    return make


@pytest.fixture
def run(tmp_path, settings, tokenizer):
    def run(trajectories=None, out="out", tokenizer=tokenizer, **keys):
        prepared = prepare(settings(trajectories, **keys), tokenizer, tmp_path / out, seed=0)
        account = prepared.manifest.account  # whatever was read has exactly one fate
        assert account.trajectories.total() == account.imported.total_episodes
        assert account.turns.total() == account.imported.total_turns
        return prepared

    return run


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(plan, "PART_BYTES", 8000)


def pools(prepared):
    return {one.id: pool for pool in POOLS if prepared.size(pool) for one in prepared.pool(pool)}


def epoch(prepared):
    stream = prepared.documents(seed=0)
    return [tuple(tuple(column.tolist()) for column in stream[index]) for index in range(stream.epoch)]


def episodes(count, **fields):
    return [episode(number, **fields) for number in range(count)]


def test_documents_are_the_rendered_pool_with_its_mask(run, renderer, small_parts):
    sources = episodes(60) + [episode(number, domain="my/domain") for number in range(60, 80)]
    for one in sources:
        one.turns.append(Turn(action="say a b c d", observation="a b c d"))
    prepared, expected = run(sources), []
    assert len(prepared.manifest.corpora["terminal"]) > 1
    for one in prepared.pool("cpt"):
        assert one in sources
        history = renderer.history(one)
        spans = [span for span, (_, kept) in zip(history.answers, loss_mask(one, 0), strict=True) if kept]
        mask = [any(start <= at < end for start, end in spans) for at in range(len(history.tokens))]
        expected.append((tuple(history.tokens), tuple(mask)))
    assert sorted(epoch(prepared)) == sorted(expected)
    assert prepared.documents(0).tokens == sum(len(tokens) for tokens, _ in expected)
    assert not all(mask[-1] for _, mask in expected)
    assert all(mask[-1] for _, mask in epoch(run(loss_mask=False)))


def test_a_task_has_one_pool_and_keeps_it(run):
    sources = [episode(n, task=f"Task {n % 200}" if n < 200 else f" task  {n % 200}") for n in range(600)]
    few, many = pools(run(sources[100:150])), pools(run(sources))
    assert few.items() <= many.items()
    assert all(many[f"e{n}"] == many[f"e{n % 200}"] for n in range(600))
    shares = {pool: count / 600 for pool, count in Counter(many.values()).items()}
    assert shares == pytest.approx({"cpt": 0.6, "sft": 0.2, "rl": 0.1, "test": 0.1}, abs=0.07)
    traded = pools(run(pools={"cpt": 0.1, "sft": 0.7}))
    assert traded != many and all((traded[id] == "test") == (many[id] == "test") for id in many)


def test_duplicates_are_found_across_shards(run, small_parts):
    first = trajectory(("cat log", words(0, 600)), ("date", "12:00:01"), id="first")
    near = trajectory(("cat log", words(0, 600)), ("date", "17:45:30"), id="near")
    prepared = run([first, *episodes(60), near, episode(3, id="copy", task="another")])
    assert set(pools(prepared)) == {"first", *(f"e{number}" for number in range(60))}
    fates = prepared.manifest.account.trajectories
    assert (fates["exact duplicates"], fates["near duplicates"]) == (1, 1)


def test_few_shot_openings_become_demonstrations(run, small_parts):
    def opened(opening, numbers, **fields):
        return [trajectory(*opening, *episode(n).turns, **{"id": f"e{n}", "task": str(n), **fields}) for n in numbers]

    example, look = episode("example").turns, [("ls", "a b"), ("pwd", "/")]
    sources = [
        *opened(example, range(20)),
        *opened(look, range(20, 26)),  # common, but most that begin with `ls` go on otherwise
        *opened(look[:1], range(26, 40)),
        *opened(episode("retried").turns, range(40, 50), task="one task"),
        *opened(episode("set-up").turns, range(50, 60), source="recorded"),
    ]
    kept = run(sources, pools=ONLY_CPT).pool("cpt")
    assert [(one.demonstrations, one.turns) for one in kept[:20]] == [(example, episode(n).turns) for n in range(20)]
    assert kept[20:] == sources[20:]


def test_long_trajectories_are_cut_at_a_turn(run, renderer):
    long, huge = episode(0, turns=9), trajectory(("a", words(0, 900)), ("b", "c"))
    end = renderer.history(long).answers[3][1]
    for most, turns in ((end, 4), (end - 1, 3)):
        prepared = run([long, huge], max_tokens=most, pools=ONLY_CPT)
        assert [one.turns for one in prepared.pool("cpt")] == [long.turns[:turns]]
        assert list(epoch(prepared)[0][0]) == renderer.history(prepared.pool("cpt")[0]).tokens
        account = prepared.manifest.account
        assert (account.cut, account.turns["turns past data.max_tokens"]) == (1, 9 - turns)


def test_simulated_trajectories_need_asking_for_and_are_never_tests(run):
    real = pools(run(episodes(80)))
    mixed = [episode(number, simulated=number >= 20) for number in range(80)]
    assert set(pools(run(mixed))) == {f"e{number}" for number in range(20)}
    expected = {id: pool for id, pool in real.items() if pool != "test" or int(id[1:]) < 20}
    assert pools(run(simulated=True)) == expected != real


def test_overlap_with_a_benchmark_is_dropped(run, tmp_path):
    write_trajectories(tmp_path / "benchmark.jsonl", [episode(2, task="other words"), episode(99, task="task 4")])
    assert set(pools(run(episodes(6), benchmarks=[str(tmp_path / "benchmark.jsonl")]))) == {"e0", "e1", "e3", "e5"}


def test_knowledge_documents_join_the_blend(run, renderer, tmp_path, small_parts):
    folder, texts = tmp_path / "docs", [words(number, 20) for number in range(100)]
    folder.mkdir()
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in [*texts, " "]))
    (folder / "b.md.gz").write_bytes(gzip.compress(b"\xef\xbb\xbfnot <|end|> yet"))
    (folder / "c.csv").write_text("id;Text\r\n1;007\r\n")
    (folder / "logo.png").write_bytes(b"\x89PNG\xff")
    keys = {"documents": {"manuals": str(folder)}, "weights": {"terminal": 0, "manuals": 2}}
    prepared = run(episodes(9), **keys)
    expected = [text + "<|end|>" for text in [*texts, r"not <\|end|> yet", "007"]]
    assert sorted(renderer.decode(tokens) for tokens, _ in epoch(prepared)) == sorted(expected * 2)
    assert all(all(mask[1:]) for _, mask in epoch(prepared))
    account = prepared.manifest.account
    assert (account.documents, account.blank_documents, account.imported.passed_over_count) == ({"manuals": 102}, 1, 1)

    (folder / "a.jsonl").write_text(json.dumps({"text": words(0, 300)}))
    assert sorted(len(tokens) for tokens, _ in epoch(run(max_tokens=200, **keys)))[-6:] == [200] * 6
    (folder / "a.jsonl").write_text('{"text": "a"}\n{"body": "b"}\n')
    with pytest.raises(UserError, match=r"a\.jsonl:2: .*`text`"):
        run(**keys)


def test_a_megatron_corpus_joins_the_blend(run, tmp_path):
    pytest.importorskip("megatron.core", reason="needs the extra `megatron`")
    write_indexed(tmp_path / "web.v2", [np.arange(start, start + 5, dtype=np.int32) for start in (10, 20)])
    keys = {"documents": {"web": str(tmp_path / "web.v2.idx")}, "weights": {"web": 3}}
    prepared = run(episodes(9), **keys)
    drawn = Counter(tokens for tokens, _ in epoch(prepared))
    assert drawn[10, 11, 12, 13, 14] == drawn[20, 21, 22, 23, 24] == 3
    assert drawn.total() == 6 + prepared.size("cpt")

    write_indexed(tmp_path / "web.v2", [np.array([1, 50_000], np.int32)])
    with pytest.raises(UserError, match="changed after"):
        prepared.documents(0)
    with pytest.raises(UserError, match="model's tokenizer"):
        run(**keys)


def test_the_tokenizer_never_sees_the_test_pool(run):
    sources, where = episodes(60), pools(run(episodes(60)))
    for one in sources:
        one.turns[0].observation += (" zzzzzz" if where[one.id] == "test" else " yyyyyy") * 40
    prepared = run(sources, tokenizer=None)
    vocabulary = load_tokenizer(prepared.tokenizer_path).get_vocab()
    assert "yyyyyy" in vocabulary and "zz" not in vocabulary
    assert run(out="again", tokenizer=None).fingerprint == prepared.fingerprint


def test_finished_work_is_skipped_and_stale_work_replaced(run, tmp_path, small_parts):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "out").glob("*/*/*.jsonl")}

    first, before = run(episodes(60)), stamps()
    written = (first.path / "manifest.json").stat().st_mtime_ns
    assert run().fingerprint == first.fingerprint
    assert (first.path / "manifest.json").stat().st_mtime_ns == written
    assert run(weights={"terminal": 2}).fingerprint != first.fingerprint
    assert stamps() == before

    write_trajectories(tmp_path / "logs" / "b.jsonl", [episode(number) for number in range(60, 90)])
    assert len(pools(run())) == 90
    assert len(before.items() & stamps().items()) >= len(before) - 5 > 5  # all but the last batch's files

    (tmp_path / "logs" / "b.jsonl").unlink()
    os.utime(tmp_path / "logs" / "a.jsonl", (1, 1))
    assert run().fingerprint == first.fingerprint
    assert len(stamps()) == len(before)
    assert run(episodes(59)).fingerprint != first.fingerprint
    assert run(max_tokens=100).fingerprint == run(out="fresh", max_tokens=100).fingerprint


def test_logs_that_were_only_moved_keep_their_placeholders(run, tmp_path, monkeypatch):
    """So a run resumes on another machine, and after an upgrade that redacts differently."""
    chats = [logs.openai([(f"act{n}", f"{words(n, 8)} ann{n}@corp.io"), ("b", words(n + 99, 8))])[0] for n in range(20)]
    (path := tmp_path / "logs" / "chats.jsonl").parent.mkdir()
    path.write_text(logs.lines(chats))
    first = run().fingerprint
    monkeypatch.setattr(redaction, "redaction_key", lambda: b"another")
    for moment in (1, 2):
        os.utime(path, (moment, moment))
        assert run().fingerprint == first
    assert run(out="fresh").fingerprint != first
    path.write_text(logs.lines(chats).replace("ann7@", "bo@"))
    assert run().fingerprint == run(out="fresh").fingerprint


def test_an_interrupted_preparation_goes_on(run, tmp_path, monkeypatch, small_parts):
    whole, calls = run(episodes(60), out="whole"), []

    def failing(*arguments):
        calls.append(encode.encode_trajectories(*arguments))
        if len(calls) == 2:
            raise OSError("No space left on device")

    monkeypatch.setattr(plan, "encode_trajectories", failing)
    with pytest.raises(OSError, match="No space"):
        run()
    with pytest.raises(UserError, match="no prepared data"):
        Prepared(tmp_path / "out")
    assert run().fingerprint == whole.fingerprint
    assert len(calls) == len(list((whole.path / "shards").iterdir())) + 1


@pytest.mark.parametrize("at_once", [1, 3])
def test_array_tasks_and_a_merge_equal_one_process(run, settings, tmp_path, monkeypatch, small_parts, at_once):
    whole, scans = run([*episodes(90), episode(1, id="copy")], out="whole", tokenizer=None), []
    monkeypatch.setattr(plan, "scan_trajectories", lambda *arguments: scans.append(scan.scan_trajectories(*arguments)))
    with ThreadPoolExecutor(at_once) as tasks:
        list(tasks.map(partial(prepare_shard, settings(), None, tmp_path / "out", 0, count=3), [2, 0, 1]))
    monkeypatch.setattr(plan, "encode_trajectories", lambda *arguments: pytest.fail("the merge tokenised"))
    assert run(tokenizer=None).manifest == whole.manifest
    assert len(scans) == len(list(whole.path.glob("cache/scan-*"))) > 3


def test_a_file_that_cannot_be_split_still_gives_many_shards(run, tmp_path, monkeypatch):
    whole = run(episodes(60), out="whole")
    write_trajectories(tmp_path / "a.jsonl.gz", episodes(60))
    monkeypatch.setattr(scan, "CHUNK_BYTES", 5000)
    prepared = run(sources=[str(tmp_path / "a.jsonl.gz")])
    assert len(prepared.manifest.pools["cpt"]) > 3
    assert list(prepared.pool("cpt")) == list(whole.pool("cpt")) and epoch(prepared) == epoch(whole)


def test_workers_give_the_same_result_and_report_bad_lines(run, tmp_path, monkeypatch, small_parts):
    whole = run(episodes(60), out="whole")
    monkeypatch.setattr(jobs, "WORTH_WORKERS", 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1}, raising=False)
    with monkeypatch.context() as here:
        here.setattr(encode, "_Encoder", None)  # only a worker can encode now
        assert run().manifest == whole.manifest
    with (tmp_path / "logs" / "a.jsonl").open("a") as file:
        file.write("{broken\n")
    with pytest.raises(UserError, match=r"a\.jsonl:61"):
        run()
    assert Prepared(tmp_path / "out").pool("cpt")[-1] == whole.pool("cpt")[-1]


def test_a_moved_folder_opens_without_its_cache_or_torch(run, tmp_path):
    prepared = run(episodes(20))
    first = epoch(prepared)[0][0]
    shutil.rmtree(prepared.path / "cache")
    moved = prepared.path.rename(tmp_path / "moved")
    code = (
        "import sys; from nextstate.data.preparation.run import Prepared;"
        "print(tuple(Prepared(sys.argv[1]).documents(0)[0][0].tolist()), {'torch', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code, moved], text=True) == f"{first} set()\n"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"weights": {"termnal": 2}}, r"data\.weights\.termnal .* terminal"),
        ({"sources": ["nowhere.jsonl"]}, r"data\.sources: nowhere\.jsonl"),
        ({"documents": {"web": "nowhere.idx"}}, r"nowhere\.bin"),
        ({"documents": {"terminal": __file__}}, "name of a domain"),
        ({"max_tokens": 16}, r"data\.max_tokens"),
        ({"out": "logs"}, "lies in|holds other files"),
        ({"tokenizer": None, "pools": {"cpt": 0, "sft": 0, "rl": 0}}, "fell into the test pool"),
    ],
)
def test_mistakes_are_named(run, keys, message):
    with pytest.raises(UserError, match=message):
        run(episodes(5), **keys)


def test_an_empty_pool_is_explained_when_it_is_asked_for(run):
    prepared = run(episodes(5), pools={**ONLY_CPT, "cpt": 0, "sft": 1})
    for pool, ask in (("rl", partial(prepared.pool, "rl")), ("cpt", partial(prepared.documents, 0))):
        with pytest.raises(UserError, match=rf"{pool} pool is empty .*sft 5.*data\.pools\.{pool}"):
            ask()


def test_real_corpora_fill_every_pool(run, shared_data):
    names = ("android-autodroid", "terminal-intercode", "tools-tau-bench")
    prepared = run(sources=[str(shared_data / "corpora" / f"{name}.jsonl.gz") for name in names])
    tasks = [{one.task or one.id for one in prepared.pool(pool)} for pool in POOLS]
    assert sum(map(len, tasks)) == len(set().union(*tasks))
    assert set(prepared.manifest.corpora) == {"android", "terminal", "mcp"}


def test_a_real_few_shot_opening(run, shared_data):
    kept = run(sources=[str(shared_data / "samples/adp/agenttuning_os.std.json")], pools=ONLY_CPT).pool("cpt")
    assert all([turn.action for turn in one.demonstrations] == ["ls /etc", "ls -1 /etc | wc -l"] for one in kept)


def test_inspect(run, tmp_path):
    def inspect(*arguments):
        return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False).stdout

    odd = trajectory(("say a b c", "a b c"), ("", ""), ("cat x", "\x1b[2J[red]<think>"), id="strange", domain="mine")
    prepared = run([*episodes(4), odd], pools=ONLY_CPT)
    shown = inspect(tmp_path / "logs" / "a.jsonl", "--episode", "strange")
    assert shown == inspect(tmp_path / "logs", "--episode", 5)
    rows = [line.split() for line in shown.splitlines()]
    assert ["terminal", "4", "12", "3", "/", "3", "/", "3", "132", "/", "132", "/", "132"] in rows
    assert ["empty", "actions", "0", "1"] in rows
    assert ["echo", "1", "7.1%", "0", "0.75", "0.00", "0.75", "0.56"] in rows
    assert "echo, masked\n<predicted_observation>a b c<" in shown
    assert "a target\n<predicted_observation>\\x1b[2J[red]<\\think>" in shown
    with pytest.raises(UserError, match="from 1 to 5"):
        inspect(tmp_path / "logs", "--episode", 6)
    documents = "".join(inspect(prepared.path, "--episode", number) for number in range(1, 6))
    assert f"⟦<predicted_observation>{episode(0).turns[0].observation}</predicted_observation><|end|>⟧" in documents


def test_a_turn_that_cannot_fit_is_counted_without_being_tokenised(corpus, tmp_path, monkeypatch):
    episodes, longest, encode_all = list(read_trajectories(corpus))[:40], [0], Renderer.encode_all
    episodes[3].turns[2].observation = " ".join(map(str, range(100_000)))
    write_trajectories(tmp_path / "huge.jsonl", episodes)
    monkeypatch.setattr(
        Renderer, "encode_all", lambda self, texts: longest.extend(map(len, texts)) or encode_all(self, texts)
    )
    settings = DataSettings(sources=[str(tmp_path / "huge.jsonl")], template="compact", vocab_size=400, max_tokens=2048)
    account = prepare(settings, None, tmp_path / "data", 0).manifest.account
    assert (account.cut, account.turns["turns past data.max_tokens"]) == (1, len(episodes[3].turns) - 2)
    assert 0 < max(longest) < 10_000


def test_single_turns_are_kept_on_request_in_the_same_folder(run):
    single = [trajectory((f"cat {n}", words(n, 20)), id=str(n)) for n in range(5)]
    logs = [*single, *map(episode, range(10, 13))]
    assert len(pools(run(logs))) == 3
    assert len(pools(run(min_turns=1))) == 8
