from datetime import UTC, datetime

import pytest

from nextstate.data.verifiers import verify
from nextstate.envs.episode import Window, derive_verifier

START = datetime(2025, 3, 7, 9, 15, 2, tzinfo=UTC).timestamp()
WINDOW = Window(START, START + 1)


@pytest.mark.parametrize(
    ("truth", "replay", "accepted", "rejected"),
    [
        ("pid 71, 3 files", "pid 904, 3 files", "pid 5, 3 files", "pid 71, 4 files"),
        ("[main 1234567] a", "[main 9bc01fe] a", "[main abcdef0] a", "[main 1234567] b"),
        ("<x at 0x7f01>", "<x at 0x7fa2>", "<x at 0x55>", "<y at 0x7f01>"),
        ("made tmp.Xk2 here", "made tmp.a-9 here", "made tmp.zz here", "made tmp.Xk2 there"),
        # A replay moments later agrees with these, and a run on another day would not.
        ("Fri Mar  7 09:15:02 UTC 2025", None, "Sun Jan 11 23:00:59 UTC 2026", "Fri Mar  7 09:15:02 CET 2025"),
        ("-rw- 12 Mar  7 09:15 a", None, "-rw- 12 Oct 30 17:41 a", "-rw- 13 Mar  7 09:15 a"),
        ("2025-03-07T14:45:02+05:30", None, "2026-01-01T00:00:00+05:30", "2025-03-07T14:45:02+06:30"),
        ("2025-03-08T16:20:00 Saturday", None, "2025-06-02T16:20:00 Monday", "2025-03-08T16:25:00 Saturday"),
        ("2 passed in 0.03s", None, "2 passed in 1.20s", "3 passed in 0.03s"),
    ],
)
def test_only_what_varies_is_free(truth, replay, accepted, rejected):
    verifier = derive_verifier(truth, [replay or truth], WINDOW)
    assert all(verify(verifier, truth, text) for text in (truth, replay or truth, accepted))
    assert not verify(verifier, truth, rejected)


@pytest.mark.parametrize(
    "text", ["released 2019-10-14 at 12:00", "see you on Friday", "index 9b131c4", "2025 rows", ""]
)
def test_what_repeats_and_is_not_now_stays_exact(text):
    assert derive_verifier(text, [text], WINDOW) == {"kind": "exact"}


@pytest.mark.parametrize(("truth", "replay"), [("a\nb", "a"), ("one two three", "four, five")])
def test_no_verifier_where_little_repeats(truth, replay):
    assert derive_verifier(truth, [replay], WINDOW) is None
