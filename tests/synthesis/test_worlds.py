import json
import re
import sqlite3
from contextlib import closing
from itertools import count

import pytest

from nextstate.data.actions import tool_action
from nextstate.errors import UserError
from nextstate.simulator.simulator import Simulator
from nextstate.synthesis.worlds.questions import WorldQuestion, mark
from nextstate.synthesis.worlds.world import World, make_world
from tests.chat_server import ChatServer, tagged
from tests.command_line import run
from tests.scripted import Scripted
from tests.simulator.commands import page_reader, written


@pytest.fixture
def world(tmp_path):
    return make_world(tmp_path / "world.sqlite", 0, 400, 30)


def test_the_seed_decides_the_world(world, tmp_path):
    assert make_world(tmp_path / "same", 0, 400, 30).id == world.id
    other = make_world(tmp_path / "other", 4, 400, 30)
    assert other.topic == world.topic and other.id != world.id
    with pytest.raises(UserError, match="exists"):
        run("world", tmp_path / "other")
    assert "too few rows" in run("world", tmp_path / "small", "--rows", 21, "--questions", 5000).output


@pytest.mark.parametrize("seed", range(4))
def test_each_questions_words_and_pages_give_its_sqls_answer(seed, tmp_path):
    world = make_world(tmp_path / "world", seed, 400, 60)
    assert len(world.questions) == 60
    for question, start in zip(world.questions, world.starts(), strict=True):
        episode, pages = world.episode(), []
        seen = episode.step(start.meta["plan"][0])
        for url, action in zip(question.pages, start.meta["plan"][1:], strict=True):
            assert url in seen
            pages.append(episode.step(action))
            seen += pages[-1]
        table = question.pages[-1].split("/")[-2]
        rows = [
            {"name": page.split("\n")[0][2:], **dict(re.findall(r"^- (.+): (.+)$", page, re.MULTILINE))}
            for url, page in list(zip(question.pages, pages, strict=True))[1:]
            if f"/{table}/" in url
        ]
        if top := re.search(r"two with the highest (.+?)\.", question.text):
            rows = sorted(rows, key=lambda row: int(row[top[1]]))[-2:]
        elif bound := re.search(r"whose (.+) is at (least|most) (\d+)", question.text):
            sign = 1 if bound[2] == "least" else -1
            rows = [row for row in rows if sign * (int(row[bound[1]]) - int(bound[3])) >= 0]
        elif equal := re.search(r"whose (.+) is (\w+)\.", question.text):
            rows = [row for row in rows if row[equal[1]] == equal[2]]
        found = [tuple(row[column] for column in question.columns) for row in rows]
        assert sorted(found) == sorted(tuple(map(str, row)) for row in question.rows)


def test_search_has_the_real_format_and_partial_snippets(world):
    episode = world.episode()
    name, *values = next(each for each in world.questions if "captain" in each.columns).rows[0]
    hits = episode.step(tool_action("web_search", query=f'"{name}" AND (captain* NEAR', count=1))
    url, snippet = re.fullmatch(rf"1\. {name} \(ship\)\n   URL: (\S+)\n   (.+)", hits).groups()
    page = episode.step(tool_action("web_extractor", url=url))
    assert snippet.count(": ") == 1 and "captain: " in snippet
    assert all(f": {value}\n" in page for value in values)
    assert episode.step(tool_action("web_extractor", url=url + "x")) == f"Error: 404 Not Found: {url}x"
    assert episode.step(tool_action("web_search", query="?")) == 'No results for "?".'
    episode.step(tool_action("dict_memory", operation="set", key="k", value="v"))
    assert episode.fork().step(tool_action("dict_memory", operation="get", key="k")) == "v"
    episode.rewind()
    assert episode.step(tool_action("dict_memory", operation="list")) == "{}"


def test_a_model_is_told_one_actions_facts(world):
    action = tool_action("web_extractor", url=world.questions[0].pages[0])
    episode = world.episode(Simulator(Scripted(lambda each: each.turns[-1].instruction)), controls=["errors=1"])
    told = episode.step(action)
    assert world.episode().step(action) in told and "changes nothing" in told and len(told) < 1500


def test_an_agent_is_scored_and_a_lying_model_shows(world, tmp_path):
    def model(request):
        told = re.search(r"\n\n(.*)</instruction>", request["messages"][-1]["content"], re.DOTALL)[1]
        return tagged(re.sub(r"(- year \w+: )1", r"\g<1>7", told) if request["model"] == "liar" else told)

    def score(name, *more):
        line = ["record", "search", "--world", tmp_path / "world.sqlite", "--agent", agent.url, "--agent-model", "a"]
        assert all(each.simulated for each in written(*line, *more, out=tmp_path / name))
        return json.loads(run("world", tmp_path / "world.sqlite", "--score", tmp_path / name).stdout)

    with ChatServer(page_reader) as agent, ChatServer(model) as server:
        by_rule = score("rule")
        honest, liar = (score(name, "--model", server.url, "--model-name", name) for name in ("honest", "liar"))
    easy = sum(bool(re.match(r"Find the \w+ of the \w+ \w+\. Answer", each.text)) for each in world.questions)
    assert by_rule == honest and honest["faithful_pages"] == 1
    assert honest["item_f1"] == honest["row_f1"] == pytest.approx(easy / 30) and easy
    assert liar["row_f1"] < liar["item_f1"] < honest["item_f1"] and liar["faithful_pages"] == 0

    with closing(sqlite3.connect(tmp_path / "world.sqlite")) as database, database:
        database.execute("UPDATE ship SET captain = 'Ahab'")
    assert any("Ahab" in row for each in World(tmp_path / "world.sqlite").questions for row in each.rows)
    with pytest.raises(UserError, match="no episode of this world"):
        run("world", tmp_path / "world.sqlite", "--score", tmp_path / "rule")


@pytest.mark.parametrize(
    ("answer", "item", "row"),
    [
        (
            "| Name | Size | Rig |\n|:--|--:|---|\n| **bo** | 7 | Ketch |\n| [Al](u) | 1,200 m | barque |\n\nSo a | b.",
            1,
            1,
        ),
        ("rig | name | size\nbarque | Al | 1200\nketch | Bo | 7", 1, 1),
        ("| Ship | Metres | Type |\n|-|-|-|\n| Al | 1200 | barque |", 2 / 3, 2 / 3),
        ("| Al | 1201 | barque |\n| Bo | 7 | ketch |", 5 / 6, 1 / 2),
        ("| Al | 1200 | barque |\n| Al | 1200 | barque |\n| Cy | 7 | ketch |", 2 / 5, 2 / 5),
        ("| Al | 1200 or 7 |", 2 / 9, 0),
        ("Al and Bo", 0, 0),
        ("", 0, 0),
    ],
)
def test_f1(answer, item, row):
    found = mark(
        WorldQuestion(1, "", ["name", "size", "rig"], [("Al", 1200, "barque"), ("Bo", 7, "ketch")], []), answer
    )
    assert (found.item, found.row) == pytest.approx((item, row))


def test_an_llm_designs_and_fills_a_world(tmp_path):
    columns = [{"name": "order", "kind": "number", "low": 1, "high": 99}, {"name": "copy", "kind": "person"}]
    tables = [{"name": name, "plural": name + "s", "columns": columns} for name in ("group", "table")]
    designs = iter([[tables[0], tables[1] | {"name": 'a"; DROP TABLE "group'}], tables])
    numbers = count()

    def writer(request):
        if "Design the tables" in request["messages"][0]["content"]:
            return json.dumps({"topic": "joinery", "tables": next(designs)})
        names = ["Same", *(f"O'Neil {next(numbers)}" for _ in range(9))]
        return json.dumps({"rows": [{"name": name, "order": len(name), "copy": "{{ x }}"} for name in names]})

    with ChatServer(writer) as server:
        line = ["--writer", server.url, "--writer-model", "w", "--rows", 50, "--questions", 10]
        assert "50 rows on 'joinery', and 10 questions" in run("world", tmp_path / "w", *line, "--topic", "wood").output
        server.answer = lambda _: "No."
        with pytest.raises(UserError, match="only 0 of 2 harbours"):
            run("world", tmp_path / "failed", *line)
    assert [path.name for path in tmp_path.iterdir()] == ["w"]
    world = World(tmp_path / "w")
    assert "- copy: {{ x }}" in world.episode().step(tool_action("web_extractor", url="https://world.test/group/same"))
