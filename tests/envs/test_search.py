import pytest

from nextstate.data.actions import tool_action
from nextstate.envs.search.environment import PYTHON_DOCS
from nextstate.envs.search.index import read_sections
from nextstate.errors import UserError

HERON = "https://docs.test/birds/heron.html"


def call(search, tool, /, **arguments):
    return search.step(tool_action(tool, **arguments))


def test_a_hit_names_its_section_and_opens_there(start, documents):
    search = start("search", documents=documents)
    assert call(search, "web_search", query="colony: AND (").startswith(
        f"1. Nesting habits\n   URL: {HERON}#nesting-habits\n"
    )
    nesting = "## Nesting habits\n\nThey nest in colonies."
    assert call(search, "web_extractor", url=f"{HERON}#nesting-habits") == nesting
    assert call(search, "web_extractor", url=HERON) == f"# Herons\n\nHerons wade in **marshes**.\n\n{nesting}"
    assert call(search, "web_search", query="?!") == 'No results for "?!".'
    assert "404" in call(search, "web_extractor", url=str(documents / "tides.md")) and search.failed


def test_pages_in_parts_make_the_whole(start, documents):
    search, parts = start("search", documents=documents), []
    for offset in range(0, 6000, 1500):
        parts.append(call(search, "web_extractor", url="https://docs.test/tides.md", offset=offset))
    assert "".join(part.partition("\n[continues")[0] for part in parts) == (documents / "tides.md").read_text().strip()


def test_memory_lasts_one_episode(start, documents):
    search = start("search", documents=documents)
    call(search, "dict_memory", operation="set", key="a", value="b")
    assert call(search, "dict_memory", operation="get", key="a") == "b"
    search.reset()
    assert call(search, "dict_memory", operation="list") == "{}"


def test_the_index_follows_the_documents(start, documents):
    assert "No results" in call(start("search", documents=documents), "web_search", query="zinc")
    (documents / "note one.txt").write_text("Zinc coats steel.")
    assert "note%20one.txt" in call(start("search", documents=documents), "web_search", query="zinc")
    with pytest.raises(UserError, match="has no documents"):
        start("search", documents=documents.parent / "cache" / "nextstate")


def test_pythons_documentation(record, documents, need_program):
    """One part of it: indexing all takes a minute."""
    if not PYTHON_DOCS.is_dir():
        need_program("python3-doc")
    trajectories = record("search", "--episodes", 5, "--set", f"documents={PYTHON_DOCS / 'tutorial'}")
    observations = [turn.observation for trajectory in trajectories for turn in trajectory.turns]
    assert any(">>> " in text for text in observations)
    assert not any("¶" in text or "<span" in text for text in observations)


def test_a_byte_order_mark_does_not_hide_the_first_heading(tmp_path):
    (tmp_path / "page.md").write_text("# Tides\n\nThe moon pulls.\n", encoding="utf-8-sig")
    assert [section.title for section in read_sections(tmp_path / "page.md")] == ["Tides"]
