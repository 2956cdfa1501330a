import numpy as np
import pytest

from planforge.datasets import archives
from planforge.runtime.errors import InputError
from tests.datasets.helpers import fixed, loader, ranged

POINTS = ranged("points", "float32", (1, 1, 2), (1, 8, 2), (2, 16, 2))


def tokens(least=(1, 2), most=(4, 8)):
    return [ranged("ids", "int64", least, least, most), ranged("mask", "bool", least, least, most)]


def write_sentences(folder, *lengths):
    for index, length in enumerate(lengths):
        ids = np.arange(1, length + 1, dtype=np.int32)
        np.savez(
            folder / f"{index}.npz", ids=ids, mask=np.ones((1, length), np.int64), text=np.array("unused")
        )


def test_samples_keep_their_lengths_and_get_the_inputs_types_and_batch(tmp_path):
    write_sentences(tmp_path, 3, 8)
    sentences = loader(tmp_path, *tokens())
    found = [{name: (array.shape, array.dtype.name) for name, array in feed.items()} for feed in sentences]
    assert found == [{"ids": ((1, n), "int64"), "mask": ((1, n), "bool")} for n in (3, 8)]
    assert sentences.warnings == ()


def test_token_sequences_are_padded_or_cut_into_range_and_it_is_said(tmp_path):
    write_sentences(tmp_path, 1, 3, 20)
    sentences = loader(tmp_path, *tokens(most=(1, 4)))
    short, _, long = sentences
    assert (short["ids"].tolist(), short["mask"].tolist()) == ([[1, 0]], [[True, False]])
    assert long["ids"].tolist() == [[1, 2, 3, 4]]
    assert sentences.warnings == (
        "cut or padded 2 of 3 samples to a length that the inputs allow: 0.npz, 2.npz",
    )


def test_sequences_are_padded_to_share_a_batch(tmp_path):
    write_sentences(tmp_path, 2, 3)
    (feed,) = loader(tmp_path, *tokens(least=(2, 2)))
    assert feed["ids"].tolist() == [[1, 2, 0], [1, 2, 3]]
    assert np.array_equal(feed["mask"], feed["ids"] > 0)


@pytest.mark.parametrize(("rows", "batches"), [(2, [2]), (5, [1] * 5)])
def test_a_batch_too_large_for_the_input_is_split(tmp_path, rows, batches):
    points = np.random.default_rng(0).random((rows, 4, 2), np.float32)
    np.savez_compressed(tmp_path / "all.npz", points)
    feeds = [feed["points"] for feed in loader(tmp_path / "all.npz", POINTS)]
    assert [len(feed) for feed in feeds] == batches
    assert np.array_equal(np.concatenate(feeds), points)


def test_inputs_without_a_batch_pass_through(tmp_path):
    np.savez(tmp_path / "a.npz", points=np.ones((3, 2)), size=[640, 480], threshold=0.5)
    (feed,) = loader(tmp_path, POINTS, fixed((2,), "size", "int32"), fixed((), "threshold"))
    assert [array.shape for array in feed.values()] == [(1, 3, 2), (2,), ()]


@pytest.mark.parametrize(
    ("arrays", "target", "message"),
    [
        (
            {"points": np.ones((40, 2))},
            POINTS,
            r"shape \[1, 40, 2\] does not fit .*\[1, 1, 2\] to \[2, 16, 2\]",
        ),
        ({"points": np.ones(2)}, POINTS, r"shape \[2\] does not fit"),
        ({"pts": np.ones((4, 2))}, POINTS, "no array for points, only pts"),
        ({"points": np.array([[1], [2, 3]], object)}, POINTS, "pickled objects"),
        ({"ids": [0.5, 1.0]}, tokens()[0], "cannot hold this file's float64 values"),
        ({"ids": [1 << 40, 1]}, fixed((1, 2), "ids", "int32"), "cannot hold this file's int64 values"),
        ({"x": [1e9]}, fixed((1,), "x", "float16"), "cannot hold"),
        ({"x": np.ones((3, 4, 4), np.uint8)}, fixed((1, 3, 4, 4), "x", mean=0.5), "picture files only"),
    ],
)
def test_a_sample_that_does_not_suit_the_model_is_refused_by_name(tmp_path, arrays, target, message):
    np.savez(tmp_path / "odd.npz", **arrays)
    with pytest.raises(InputError, match=f"odd.npz: .*{message}"):
        list(loader(tmp_path, target))


def test_an_archive_that_unpacks_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 1 << 20)
    np.savez_compressed(tmp_path / "a.npz", points=np.zeros((20000, 8, 2), np.float32))
    with pytest.raises(InputError, match=r"unpacks to 1,280,128 bytes, above the limit"):
        list(loader(tmp_path, POINTS))


def test_damaged_archives_are_skipped(tmp_path):
    write_sentences(tmp_path, 3, 3, 3, 3)
    data = (tmp_path / "0.npz").read_bytes()
    (tmp_path / "1.npz").write_bytes(data[:200])
    (tmp_path / "2.npz").write_bytes(data.replace(b"(3,), }" + b" " * 12, b"(3000000000000,), }"))
    (tmp_path / "3.npz").write_bytes(data.replace(b"\2\0\0\0\3\0\0\0", b"\2\0\0\0\7\0\0\0"))
    sentences = loader(tmp_path, *tokens())
    assert len(list(sentences)) == 1
    assert sorted(sentences.skipped) == ["1.npz", "2.npz", "3.npz"]


def test_expected_outputs_may_be_only_some_of_the_models(tmp_path):
    np.savez(path := str(tmp_path / "a.npz"), boxes=np.ones((5, 4)))
    assert {
        name: array.shape for name, array in archives.read_arrays(path, {"boxes": 3, "scores": 2}).items()
    } == {"boxes": (1, 5, 4)}
    with pytest.raises(InputError, match="no array for scores, only boxes"):
        archives.read_arrays(path, {"scores": 2})
    with pytest.raises(InputError, match="not a whole"):
        archives.read_arrays(__file__, {"scores": 2})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_array_in_fortrans_order_keeps_its_values(tmp_path, save):
    points = np.arange(16, dtype=np.float32).reshape(1, 8, 2)
    save(tmp_path / "0.npz", points=np.asfortranarray(points))
    (feed,) = loader(tmp_path, POINTS)
    np.testing.assert_array_equal(feed["points"], points)
