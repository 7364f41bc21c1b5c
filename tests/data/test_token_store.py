"""Our files and our blend, held to megatron-core's."""

from collections import Counter

import numpy as np
import pytest

from nextstate.data import blend, token_store
from nextstate.data.token_store import Indexed, write_indexed
from nextstate.errors import UserError


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("megatron.core.datasets.indexed_dataset", reason="needs the extra `megatron`")


def build(library, prefix, documents, dtype):
    builder = library.IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for sequences in documents:
        builder.add_document(np.concatenate(sequences), [len(sequence) for sequence in sequences])
    builder.finalize(f"{prefix}.idx")


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32])
def test_megatron_writes_the_same_bytes_and_reads_ours(library, tmp_path, dtype):
    sequences = [np.arange(length, 2 * length).astype(dtype) for length in (5, 1, 90)]
    write_indexed(tmp_path / "ours", sequences)
    build(library, tmp_path / "theirs", [[sequence] for sequence in sequences], dtype)
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"ours{suffix}").read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()
    for reader in (library.IndexedDataset(str(tmp_path / "ours")), Indexed(tmp_path / "theirs")):
        assert [reader[index].tolist() for index in range(len(reader))] == [one.tolist() for one in sequences]


def test_windows_follow_documents_across_their_sentences(library, tmp_path):
    build(library, tmp_path / "c", [[[1, 2, 3], [4, 5, 6]], [[7]], [[8, 9], [10, 11, 12]]], np.uint16)
    np.save(tmp_path / "windows.npy", token_store.windows(tmp_path / "c", max_tokens=4))
    corpus = token_store.MegatronCorpus(tmp_path / "c", tmp_path / "windows.npy", tokens=10, vocabulary=13)
    assert [corpus[index][0].tolist() for index in range(len(corpus))] == [[1, 2, 3, 4], [5, 6], [8, 9, 10, 11]]


@pytest.mark.parametrize("sizes", [[3, 3, 3], [1, 1000], [17, 400, 93, 1, 250]])
def test_megatron_interleaves_like_the_reference(library, sizes):
    np.testing.assert_array_equal(token_store.megatron_interleave(sizes), blend.interleave_reference(sizes))


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
@pytest.mark.parametrize("kept", [0, 0.3, 0.6])
def test_a_truncated_file_is_named(tmp_path, suffix, kept):
    write_indexed(tmp_path / "c", [np.arange(50, dtype=np.uint16)] * 9)
    data = (tmp_path / f"c{suffix}").read_bytes()
    (tmp_path / f"c{suffix}").write_bytes(data[: int(kept * len(data))])
    with pytest.raises(UserError, match=r"c\.idx"):
        Indexed(tmp_path / "c")


class Named(list):
    def __init__(self, name, count):
        super().__init__((name, index) for index in range(count))
        self.tokens = 10 * count


@pytest.mark.parametrize("large", [False, True])
def test_an_epoch_follows_the_weights_and_the_next_is_reshuffled(request, monkeypatch, large):
    if large:
        request.getfixturevalue("library")
        monkeypatch.setattr(blend, "LARGE_EPOCH", 1)
        monkeypatch.delattr(blend, "interleave_reference")
    corpora = [Named("a", 40), Named("b", 10), Named("c", 20)]
    stream = blend.Blend(corpora, [1, 3, 0.5], seed=0)
    assert (stream.epoch, stream.tokens) == (80, 800)
    drawn = [stream[index] for index in range(160)]
    times = {"a": 2, "b": 6, "c": 1}
    assert Counter(drawn) == {document: times[document[0]] for corpus in corpora for document in corpus}
    assert Counter(name for name, _ in drawn[:16]) == {"a": 8, "b": 6, "c": 2}
    assert [one for one in drawn[:80] if one[0] == "a"] != [one for one in drawn[80:] if one[0] == "a"]

    again, other = (blend.Blend(corpora, [1, 3, 0.5], seed) for seed in (0, 1))
    assert [again[index] for index in reversed(range(160))] == drawn[::-1]
    assert again[10**15] == stream[10**15]
    assert [other[index] for index in range(160)] != drawn
