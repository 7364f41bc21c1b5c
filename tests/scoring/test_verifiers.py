import pytest

from nextstate.data.verifiers import verify
from nextstate.errors import UserError

TRUTH = "[main 46ce51e] at 09:15:02 (1 file)"
FIELDS = {"kind": "fields", "varying": [[6, 13, "hex"], [18, 26, "time"]]}


def test_exact_counts_every_character():
    assert verify({"kind": "exact"}, "a\n", "a\n")
    assert not verify({"kind": "exact"}, "a\n", "a")


def test_varying_fields_may_differ():
    assert verify(FIELDS, TRUTH, TRUTH)
    assert verify(FIELDS, TRUTH, "[main 0123abc] at 23:59:59 (1 file)")


@pytest.mark.parametrize(
    "prediction",
    [
        "[main 46ce51e] at 09:15:02 (2 file)",
        "[main 46ce51e] at 25:15:02 (1 file)",
        "[main 46ce51e0] at 09:15:02 (1 file)",
        "[main correct] at 09:15:02 (1 file)",
        "[main ] at  (1 file)",
        "m 46ce51e at 09:15:02 1 file",
        TRUTH + "\n",
        "",
    ],
)
def test_the_rest_and_each_fields_format_must_hold(prediction):
    assert not verify(FIELDS, TRUTH, prediction)


@pytest.mark.parametrize("verifier", [{}, {"kind": "vibes"}, {"kind": ["exact"]}])
def test_an_unknown_kind_names_the_known_ones(verifier):
    with pytest.raises(UserError, match="exact, fields"):
        verify(verifier, "a", "a")


@pytest.mark.parametrize(
    "varying", [None, [[0, 99, "word"]], [[0, 1, "colour"]], [[2, 3, "word"], [0, 1, "word"]], [1]]
)
def test_malformed_fields_are_explained(varying):
    with pytest.raises(UserError, match="start, end, format"):
        verify({"kind": "fields", "varying": varying}, "abc", "abc")
