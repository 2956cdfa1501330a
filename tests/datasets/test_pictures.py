import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from planforge.datasets.loader import Loader
from planforge.runtime.errors import InputError
from planforge.runtime.samples import read_samples
from tests.datasets.helpers import fixed, listed, loader, ranged
from tests.support.models import write_images

RED, BLUE = (255, 0, 0), (0, 0, 255)
PLAIN = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)


def tensor(path, target=None):
    (feed,) = loader(path, target or fixed((1, 12, 20, 3), dtype="uint8"))
    return feed["images"]


@pytest.fixture
def flag(tmp_path):
    """A wide picture, red on the left and blue on the right."""
    Image.fromarray(np.array([[RED] * 40 + [BLUE] * 40] * 20, np.uint8)).save(tmp_path / "flag.png")
    return tmp_path / "flag.png"


@pytest.mark.parametrize("name", ["a.png", "a.BMP", "a.webp", "a.tif", "a.ppm", "für 猫.png"])
def test_every_format_gives_the_same_tensor(tmp_path, name):
    Image.fromarray(PLAIN).save(tmp_path / name, lossless=True)
    assert np.array_equal(tensor(tmp_path)[0], PLAIN)


@pytest.mark.parametrize("suffix", ["png", "webp", "tiff", "bmp"])
def test_alpha_is_dropped(tmp_path, suffix):
    picture = Image.fromarray(np.dstack([PLAIN, np.full((12, 20), 100, np.uint8)]))
    picture.save(tmp_path / f"a.{suffix}", lossless=True)
    assert np.array_equal(tensor(tmp_path)[0], PLAIN)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("channels", [slice(None, None, -1), 0])
def test_16_bit_pictures_are_scaled(tmp_path, suffix, channels):
    cv2.imwrite(str(tmp_path / f"deep.{suffix}"), PLAIN[..., channels].astype(np.uint16) * 257)
    cv2.imwrite(str(tmp_path / "plain.png"), PLAIN[..., channels])
    assert np.array_equal(tensor(tmp_path / f"deep.{suffix}"), tensor(tmp_path / "plain.png"))


def test_grey_fills_three_channels_or_one(tmp_path):
    Image.fromarray(PLAIN[..., 0]).save(tmp_path / "a.png")
    assert np.array_equal(tensor(tmp_path)[0], PLAIN[..., [0, 0, 0]])
    assert np.array_equal(tensor(tmp_path, fixed((1, 1, 12, 20), scale=1))[0, 0], PLAIN[..., 0])


@pytest.mark.parametrize("suffix", ["JPG", "jpeg", "png", "webp", "tiff"])
def test_exif_rotation_is_undone(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = Image.fromarray(np.rot90(PLAIN))
    sideways.save(tmp_path / f"a.{suffix}", exif=exif, lossless=True, quality=100, subsampling=0)
    assert np.abs(tensor(tmp_path)[0].astype(int) - PLAIN).max() <= 4


@pytest.mark.parametrize(("color", "left", "right"), [("rgb", RED, BLUE), ("BGR", BLUE, RED)])
def test_a_letterbox_keeps_shape_and_colour_order(flag, color, left, right):
    (picture,) = tensor(flag, fixed((1, 3, 16, 16), resize="letterbox", color=color, scale=1))
    expected = np.full((16, 16, 3), 114)
    expected[6:10] = [left] * 8 + [right] * 8
    assert np.array_equal(picture.transpose(1, 2, 0), expected)


def test_the_default_is_rgb_stretched_and_divided_by_255(flag):
    (picture,) = tensor(flag, fixed((1, 3, 8, 4)))
    assert picture.dtype == np.float32
    assert np.array_equal(picture.transpose(1, 2, 0) * 255, [[RED, RED, BLUE, BLUE]] * 8)


@pytest.mark.parametrize(
    ("shape", "fraction", "kept"),
    [((1, 12, 12, 3), 1, PLAIN[:, 4:16]), ((1, 6, 6, 3), 0.5, PLAIN[3:9, 7:13])],
)
def test_a_crop_takes_the_centre(tmp_path, shape, fraction, kept):
    Image.fromarray(PLAIN).save(tmp_path / "a.png")
    target = fixed(shape, dtype="uint8", resize="center-crop", crop_fraction=fraction)
    assert np.array_equal(tensor(tmp_path, target)[0], kept)


@pytest.mark.parametrize(("shape", "dtype"), [((1, 12, 20, 3), "float32"), ((12, 20, 3), "float16")])
def test_mean_and_std_apply_per_channel(tmp_path, shape, dtype):
    Image.fromarray(PLAIN).save(tmp_path / "a.png")
    mean, std = [0.5, 0.4, 0.3], [0.1, 0.2, 0.4]
    found = tensor(tmp_path, fixed(shape, dtype=dtype, mean=mean, std=std))
    assert (found.shape, found.dtype) == (shape, dtype)
    assert np.allclose(found, (PLAIN / 255 - mean) / std, atol=3e-3)


def test_a_dynamic_input_gets_its_best_size_at_its_least_batch(flag):
    target = ranged("images", "float32", (1, 3, 8, 8), (4, 3, 16, 32), (8, 3, 64, 64))
    assert tensor(flag, target).shape == (1, 3, 16, 32)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([fixed((1, 128), dtype="int64")], "cannot take pictures"),
        ([fixed((1, 1, 8, 8), mean=[0.1, 0.2, 0.3])], "`mean` has 3 values"),
        ([fixed((1, 8, 8, 3), dtype="uint8", mean=0.5)], "takes pixels as they are"),
        ([fixed((1, 3, 8, 8), "left"), fixed((1, 3, 8, 8), "right")], "a folder per input"),
    ],
)
def test_inputs_that_pictures_cannot_fill_are_refused(flag, inputs, message):
    with pytest.raises(InputError, match=message):
        loader(flag, *inputs)


def test_paired_folders_fill_the_input_of_their_name(tmp_path):
    paths = {name: write_images(tmp_path / name, 3, seed=len(name)) for name in ("left", "right")}
    inputs = [fixed((1, 3, 8, 8), "left"), fixed((1, 1, 4, 4), "right")]
    for target in inputs:
        alone = [feed[target.name] for feed in loader(paths[target.name], target)]
        assert np.array_equal([feed[target.name] for feed in loader(paths, *inputs)], alone)
    with pytest.raises(InputError, match="folders for left, right, but the model's inputs are images"):
        loader(paths, fixed((1, 3, 8, 8)))
    (paths["right"] / "0001.png").write_bytes(b"")
    assert len(list(pairs := loader(paths, *inputs))) == 2
    assert pairs.skipped == {"0001": "for right, it is empty"}


def test_broken_files_are_skipped_named_and_counted(tmp_path):
    write_images(tmp_path, 3)
    jpeg = cv2.imencode(".jpg", cv2.imread(str(tmp_path / "0000.png")))[1].tobytes()
    lfs = b"version https://git-lfs.github.com/spec/v1\n"
    for name, data in {"cut.jpg": jpeg[:-200], "head.jpg": jpeg[:30], "nil.png": b"", "lfs.jpg": lfs}.items():
        (tmp_path / name).write_bytes(data)
    pictures = loader(tmp_path, fixed((1, 3, 8, 8)))
    assert len(list(pictures)) == len(pictures) == 3
    assert sorted(pictures.skipped) == ["cut.jpg", "head.jpg", "lfs.jpg", "nil.png"]
    assert "git lfs pull" in pictures.skipped["lfs.jpg"]
    assert pictures.warnings[0].startswith("skipped 4 of 7 samples: cut.jpg (the picture is truncated")


def test_a_dataset_of_broken_files_is_an_error_and_packs_nothing(tmp_path):
    (tmp_path / "a.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"none of the 1 samples can be read: a.jpg \(it is not a JPEG"):
        loader(tmp_path, fixed((1, 3, 8, 8))).pack(tmp_path / "packed")
    assert [path.name for path in tmp_path.iterdir()] == ["a.jpg"]


def test_a_huge_picture_is_refused_from_its_header(tmp_path):
    png = bytearray(cv2.imencode(".png", PLAIN)[1])
    png[16:24] = struct.pack(">II", 30000, 20000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "map.png").write_bytes(png)
    with pytest.raises(InputError, match=r"map.png has 30000 x 20000 pixels, above the limit of 250,000,000"):
        tensor(tmp_path)


def test_labels_line_up_with_the_rows_of_a_batch(tmp_path):
    for label in range(6):
        (tmp_path / str(label)).mkdir()
        cv2.imwrite(str(tmp_path / f"{label}/a.png"), np.full((4, 4), label, np.uint8))
    (tmp_path / "1/a.png").write_bytes(b"")
    batches = list(loader(tmp_path, fixed((3, 1, 4, 4), scale=1)).with_samples())
    labels = [[each and each.class_index for each in samples] for _, samples in batches]
    assert labels == [[0, 2, 3], [4, 5, None]]
    assert [feed["images"][:, 0, 0, 0].tolist() for feed, _ in batches] == [[0, 2, 3], [4, 5, 4]]
    singles = loader(tmp_path, fixed((1, 1, 4, 4)))
    singles.pack(tmp_path / "packed")
    assert [sample.class_index for (sample,) in singles.feed_samples] == [0, 2, 3, 4, 5]


def test_feeds_come_in_the_order_of_the_samples(tmp_path):
    samples, inputs = listed(write_images(tmp_path, 40)), [fixed((1, 3, 8, 8))]
    alone = [feed["images"] for sample in samples for feed in Loader([sample], inputs)]
    assert np.array_equal([feed["images"] for feed in Loader(samples, inputs)], alone)


@pytest.mark.parametrize("shape", [(1, 3, 64, 64), (4, 64, 64, 3)])
def test_packed_pictures_stay_8_bit_and_read_back_exactly(tmp_path, shape):
    target = fixed(shape, resize="letterbox", mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    pictures = loader(write_images(tmp_path / "set", 8), target)
    pictures.pack(tmp_path / "packed")
    direct = np.array([feed["images"] for feed in pictures])
    assert (
        np.array([feed["images"] for feed in read_samples(tmp_path / "packed")]).tobytes() == direct.tobytes()
    )
    assert (tmp_path / "packed").stat().st_size < 0.26 * direct.nbytes
