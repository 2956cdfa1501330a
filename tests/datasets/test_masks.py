"""Masks as people save them."""

import cv2
import numpy as np
import pytest
from PIL import Image

from planforge.datasets.labels.masks import IGNORED, Masks
from planforge.runtime.errors import InputError

MASK = np.array([[0, 1, 2, 255], [2, 2, 0, 1]], np.uint8)
BINARY = np.array([[0, 255, 255, 0]] * 2, np.uint8)


def masks(folder, *pictures, classes=3, suffix="png", **saving):
    files = {str(index): str(folder / f"{index}.{suffix}") for index in range(len(pictures))}
    for file, picture in zip(files.values(), pictures, strict=True):
        if isinstance(picture, np.ndarray):
            cv2.imwrite(file, picture)
        else:
            picture.save(file, **saving)
    return Masks(files, classes)


def with_palette(pixels):
    picture = Image.fromarray(pixels)
    picture.putpalette(np.random.default_rng(0).bytes(768))
    return picture


@pytest.mark.parametrize(
    "picture",
    [
        MASK,
        with_palette(MASK),
        MASK.astype(np.uint16),
        np.where(MASK == 255, 65535, MASK.astype(np.uint16)),
        np.dstack([MASK] * 3),
        np.dstack([MASK.astype(np.uint16)] * 3),
        Image.fromarray(MASK).convert("LA"),
    ],
    ids=["grey", "palette", "16 bits", "16 bits with 65535", "RGB", "deep RGB", "alpha"],
)
def test_every_form_gives_the_same_classes(tmp_path, picture):
    assert masks(tmp_path, picture).read("0", (2, 4)).tolist() == [[0, 1, 2, IGNORED], [2, 2, 0, 1]]


@pytest.mark.parametrize("form", [Image.fromarray, with_palette])
def test_a_mask_is_turned_upright_like_its_photo(tmp_path, form):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = masks(tmp_path, form(np.rot90(MASK % 3).copy()), exif=exif)
    assert turned.read("0", (2, 4)).tolist() == (MASK % 3).tolist()


def test_255_is_the_object_only_if_no_mask_of_a_two_class_model_has_a_1(tmp_path):
    binary = masks(tmp_path, BINARY, Image.fromarray(BINARY > 0), classes=2)
    assert [binary.read(name, (2, 4))[0].tolist() for name in "01"] == [[0, 1, 1, 0]] * 2
    assert list(binary.notes()) == []
    mixed = masks(tmp_path, BINARY, BINARY // 255, classes=2)
    assert mixed.read("0", (2, 4))[0].tolist() == [0, IGNORED, IGNORED, 0]
    assert "255 counts as 'ignore': 0." in next(mixed.notes())


def test_255_is_a_class_of_a_model_that_has_so_many(tmp_path):
    assert masks(tmp_path, MASK, classes=300).read("0", (2, 4)).tolist() == MASK.tolist()


def test_a_mask_may_be_a_scaled_copy_of_the_photos_size(tmp_path):
    assert masks(tmp_path, np.zeros((213, 320), np.uint8)).read("0", (427, 640)).shape == (213, 320)


@pytest.mark.parametrize(
    ("picture", "options", "message"),
    [
        (np.dstack([MASK, MASK * 0, MASK]), {}, "is in colour"),
        (MASK, {"suffix": "jpg"}, "is a JPEG"),
        (MASK.T, {}, "is 2 x 4, but its photo is 4 x 2; .* EXIF"),
        (np.zeros((4, 4), np.uint8), {}, "is 4 x 4, but its photo is 4 x 2"),
        (MASK, {"classes": 2}, "holds 2, but the model's classes are 0 to 1; if the masks count from 1"),
        (np.arange(128, dtype=np.uint8).reshape(8, 16), {"classes": 2}, "threshold it"),
        (np.dstack([BINARY * 0] * 3 + [BINARY]), {}, "only in its transparency"),
        (MASK / np.float32(2), {"suffix": "tiff"}, "holds fractions"),
    ],
)
def test_a_mask_that_would_be_misread_is_refused(tmp_path, picture, options, message):
    with pytest.raises(InputError, match=message):
        masks(tmp_path, picture, **options).read("0", (2, 4))


def test_a_damaged_mask_is_refused(tmp_path):
    found = masks(tmp_path, MASK)
    (tmp_path / "0.png").write_bytes((tmp_path / "0.png").read_bytes()[:45])
    with pytest.raises(InputError, match=r"0\.png cannot be read"):
        found.read("0", (2, 4))
