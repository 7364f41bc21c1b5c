from zlib import crc32

import numpy as np
import pytest

from nextstate.data import duplicates
from nextstate.data.duplicates import TEXT_BINS, Benchmark, near_duplicates, similar
from tests.data.episodes import episode, trajectory, words


def signatures(trajectories):
    return duplicates.signatures(list(trajectories))


def shingles(text):
    return {text[start : start + 16] for start in range(len(text) - 15)}


@pytest.mark.parametrize(("common", "own"), [(200, 3), (200, 30), (50, 100), (8, 2), (0, 4)])
def test_signatures_estimate_the_true_jaccard_similarity(common, own):
    errors = []
    for seed in range(40):
        texts = [words(seed, common) + words(f"{side}{seed}", own) for side in "ab"]
        first, second = map(shingles, texts)
        one, other = signatures(trajectory(("a", text)) for text in texts)[:, :TEXT_BINS]
        errors.append((one == other).mean() - len(first & second) / len(first | second))
    assert abs(np.mean(errors)) < 0.03


def plain_signature(one):
    odd = duplicates._ODD.tolist()

    def mixed(value):
        for factor in odd[:2]:
            value = (value % 2**64 ^ value % 2**64 >> 32) * factor % 2**64
        return value

    text, least = "\0".join(turn.observation for turn in one.turns).encode().ljust(16), {}
    for shingle in shingles(text):
        value = mixed(int.from_bytes(shingle[:8], "little") * odd[0] + int.from_bytes(shingle[8:], "little"))
        least[value >> 58] = min(value, least.get(value >> 58, value))
    lent = [least[min(least, key=lambda full: (full - place) % TEXT_BINS)] for place in range(TEXT_BINS)]
    bins = lent if len(least) == TEXT_BINS else [mixed(value + place) for place, value in enumerate(lent)]
    actions = [mixed(crc32(turn.action.encode()) << 32 | place) for place, turn in enumerate(one.turns)]
    bins += [min(action * factor % 2**64 for action in actions) for factor in odd[2:]]
    return [value >> 24 & 255 for value in bins]


@pytest.mark.parametrize("block", [7, 1 << 18])
def test_signatures_in_batches_and_blocks_equal_the_plain_ones(block, monkeypatch):
    monkeypatch.setattr(duplicates, "_BLOCK", block)
    sizes = [(0,), (1, 0), (200,), (2, 3, 4), (0, 0), (40,)]
    batch = [trajectory(*[(f"a{size}", words(size, size)) for size in each]) for each in sizes]
    assert signatures(batch).tolist() == list(map(plain_signature, batch))


def test_banding_finds_what_comparing_all_pairs_finds():
    rows = signatures(
        trajectory(("ls", words(seed % 50, 300)), ("date", words(f"own{seed}", seed % 13 * 3))) for seed in range(400)
    )
    all_pairs = np.tril(similar(rows[:, None], rows[None]), -1).any(axis=1)
    found = near_duplicates(rows)
    assert 100 < all_pairs.sum() < 340
    assert not (found & ~all_pairs).any()
    assert found.sum() >= 0.85 * all_pairs.sum()  # a row meets only the first of each band


def test_other_actions_on_one_screen_are_no_duplicates():
    screen = words(0, 500)
    rows = signatures(trajectory((f"click({n})", screen), (f"click({n + 1})", screen)) for n in [*range(50), 7])
    assert near_duplicates(rows).nonzero()[0].tolist() == [50]


def test_benchmark_overlap():
    theirs, page = episode(0, turns=4), words(1, 30)
    benchmark = Benchmark()
    benchmark.add([theirs, trajectory(("pwd", "/")), trajectory(("**Action:** get", page))])
    own = episode(1, turns=6).turns
    assert benchmark.overlaps(episode(2, task="  Task 0"))
    assert benchmark.overlaps(trajectory(*own, *theirs.turns[:2]))
    assert benchmark.overlaps(trajectory(*own, ("get", page + "\n")))
    assert not benchmark.overlaps(trajectory(own[0], theirs.turns[0]))
    assert not benchmark.overlaps(trajectory(own[0], ("pwd", "/")))
    benchmark.add([trajectory(*own[:2], ("get", other := words(2, 30)))])
    assert benchmark.overlaps(trajectory(("get", other)))
