"""Pictures of more than 8 bits, and files that stack many samples."""

import cv2
import numpy as np
import pytest

from planforge.datasets.loader import Loader
from tests.datasets.helpers import fixed, listed, loader
from tests.support import models
from tests.support.projects import Folder


def tensor_of(path, picture, channels=1, **image):
    cv2.imwrite(str(path), picture)
    read = loader(path, fixed((1, channels, *picture.shape[:2]), **image))
    return next(iter(read))["images"], read.warnings


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
@pytest.mark.parametrize("scale", [1, 255, 65535])
def test_sixteen_bits_are_kept(tmp_path, suffix, scale):
    counts = np.arange(7000, 7064, dtype=np.uint16).reshape(8, 8)
    tensor, _ = tensor_of(tmp_path / f"a.{suffix}", counts, scale=scale)
    np.testing.assert_allclose(tensor[0, 0], counts / (65535 if scale == 255 else scale), rtol=1e-5)


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3)])
def test_a_float_picture_is_taken_as_it_is_and_says_so(tmp_path, shape):
    depth = np.full(shape, -2.5, np.float32)
    tensor, (warning,) = tensor_of(tmp_path / "a.tiff", depth, channels=3, scale=1)
    assert (tensor == -2.5).all()
    assert "more than 8 bits" in warning


def test_a_mean_in_counts_is_no_slip(tmp_path):
    tensor, _ = tensor_of(tmp_path / "a.png", np.full((8, 8), 7600, np.uint16), scale=1, mean=7500, std=100)
    assert (tensor == 1).all()


def rows_project(path, batch=1, **dataset):
    net = {"onnx": "net.onnx", "calibration": {"dataset": "rows"}, "variants": ["fp32"]}
    net |= {"profiles": [{"batch": [1, 1, 64]}]} if batch == "batch" else {}
    content = {"datasets": {"rows": {"path": "rows", **dataset}}, "models": {"net": net}}
    folder = Folder(path, content)
    folder.write_model(models.classifier(batch, size=8))
    (path / "rows").mkdir()
    return folder


ROWS = np.arange(40, dtype=np.float32).reshape(40, 1, 1, 1) * np.ones((3, 8, 8), np.float32)


@pytest.mark.parametrize("batch", [1, "batch"])
@pytest.mark.parametrize(
    "save",
    [
        lambda folder: np.savez_compressed(folder / "all.npz", images=ROWS),
        lambda folder: np.savez(folder / "all.npz", ROWS[:, None]),
        lambda folder: np.save(folder / "all.npy", ROWS),
        lambda folder: [np.save(folder / f"{index:02}.npy", row) for index, row in enumerate(ROWS)],
    ],
    ids=["stacked npz", "stacked queries", "stacked npy", "an npy each"],
)
def test_rows_are_picked_and_held_out_however_they_are_saved(tmp_path, save, batch):
    folder = rows_project(tmp_path, batch, samples=20)
    save(tmp_path / "rows")
    model = folder.planner().model("net")
    inputs = model.layout(model.section)[1]
    kept, held_out = (
        [int(feed["images"].mean()) for feed in Loader(part.samples, inputs)]
        for part in (model.calibration_data(), model.validation_data()[1])
    )
    assert (sorted(kept + held_out), len(held_out)) == (list(range(0, 40, 2)), 5)


def test_npy_files_beside_pictures_are_someones_cache(tmp_path):
    models.write_images(tmp_path, 2)
    np.save(tmp_path / "0000.npy", ROWS[0])
    assert [sample.name for sample in listed(tmp_path)] == ["0000.png", "0001.png"]


def test_each_input_may_have_its_own_stack(tmp_path):
    for name, sign in (("left", 1), ("right", -1)):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "all.npy", sign * ROWS)
    dataset = {"path": {"left": "left", "right": "right"}}
    net = {"onnx": "net.onnx", "validation": {"dataset": "rows"}}
    folder = Folder(tmp_path, {"datasets": {"rows": dataset}, "models": {"net": net}})
    folder.write_model(models.stereo("Sub", "", size=8))
    model = folder.planner().model("net")
    feeds = list(Loader(model.validation_data()[1].samples, model.layout(model.section)[1]))
    assert [(feed["left"].mean(), feed["right"].mean()) for feed in feeds] == [(n, -n) for n in range(40)]
