import pytest

from nextstate.inference.splitter import Splitter


@pytest.mark.parametrize(
    ("text", "thinking", "stops", "expected"),
    [
        ("\na b\n</think>\n\n<x> y\n", True, [], ("a b", "<x> y\n")),
        (" <think>\na <b</think>c</think>", False, [], ("a <b", "c</think>")),
        (" <thin c", False, [], ("", " <thin c")),
        ("<thi", False, [], ("", "<thi")),
        ("cut off </thi", True, [], ("cut off </thi", "")),
        ("END</think>a EN b END c", True, ["END"], ("END", "a EN b ")),
        ("xabcd", False, ["abcd", "bc"], ("", "xa")),
        ("a EN", False, ["END"], ("", "a EN")),
    ],
)
def test_where_the_text_is_cut_changes_nothing(text, thinking, stops, expected):
    for size in range(1, len(text) + 1):
        splitter = Splitter(thinking, stops)
        deltas = [splitter.add(text[start : start + size]) for start in range(0, len(text), size)]
        deltas.append(splitter.add("", last=True))
        assert ("".join(each.reasoning for each in deltas), "".join(each.content for each in deltas)) == expected


def test_text_is_passed_on_as_soon_as_it_is_settled():
    splitter = Splitter(True, ["END"])
    assert splitter.add("one </").reasoning == "one"
    assert splitter.add("think>two E").content == "two "
