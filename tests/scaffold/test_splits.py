"""`init` gives calibration and validation photos of their own."""

from pathlib import Path

import pytest

from planforge.datasets.listing import list_samples
from planforge.datasets.settings import DatasetSettings
from planforge.runtime.errors import InputError
from tests.support.detectors import square_detector, write_coco, write_squares, write_yolo
from tests.support.projects import planforge


def photos_of(project):
    return [{each.name for each in list_samples(*dataset)} for dataset in project.datasets.items()]


def write_data_yaml(train):
    for seed, split in enumerate(("train", "val")):
        write_yolo(Path("labels", split), write_squares(Path("images", split), 8, seed))
    Path("data.yaml").write_text(f"train: {train}\nval: images/val\nnames: [red, green, blue]\n")


@pytest.mark.parametrize(
    ("count", "flags", "sizes"),
    [
        (40, (), [30, 10]),
        (2, ("--labels", "labels.json"), [1, 1]),
        (700, ("--labels", "labels.json"), [175, 525]),
    ],
)
def test_one_folder_is_shared_out_whole_and_labels_send_most_to_validation(init, count, flags, sizes):
    write_coco(Path("labels.json"), squares := write_squares(Path("photos"), count))
    written = init(square_detector(), "--images", "photos", *flags)
    calibration, validation = photos_of(written.project)
    assert ([len(calibration), len(validation)], calibration | validation) == (sizes, set(squares))
    assert f"{sizes[0]} to calibrate, {sizes[1]} to validate" in written.line("datasets")
    assert [bool(each.labels) for each in written.project.datasets.values()] == [False, bool(flags)]


def test_both_shares_get_yolo_files_and_only_those_without_any_picture_are_named(init):
    write_yolo(Path("yolo"), write_squares(Path("photos"), 8) | {"gone.png": []})
    written = init(square_detector(), "--images", "photos", "--labels", "yolo")
    assert [each.labels.name for each in written.project.datasets.values()] == ["yolo", "yolo"]
    assert "there is no picture for 1 label file of yolo (gone.txt)" in written.said


def test_added_photos_are_shared_out_too_and_move_no_other(init):
    write_squares(Path("photos"), 20, seed=5)
    project = init(square_detector(), "--images", "photos").project
    before = photos_of(project)
    write_squares(Path("photos"), 40, seed=1)
    after = photos_of(project)
    assert all(old < new for old, new in zip(before, after, strict=True))
    assert sum(map(len, after)) == len(set.union(*after)) == 60


def test_a_lone_photo_is_not_split(init):
    write_squares(Path("photos"), 1)
    assert init(square_detector(), "--images", "photos").net.validation is None


@pytest.mark.parametrize(
    "flags",
    [("--images", "data.yaml"), ("--labels", "data.yaml"), ("--images", "images", "--labels", "data.yaml")],
)
def test_a_data_yamls_splits_are_used_as_they_are(init, flags):
    write_data_yaml("images/train")
    written = init(square_detector(order=(2, 1, 0)), *flags)
    assert [(each.split, each.share) for each in written.project.datasets.values()] == [
        ("train", None),
        ("val", None),
    ]
    assert written.image.color == "bgr"


def test_other_photos_beside_a_data_yaml_are_calibrated_on(init):
    write_data_yaml("images/train")
    write_squares(Path("street"), 3, seed=7)
    project = init(square_detector(), "--images", "street", "--labels", "data.yaml").project
    assert list(map(len, photos_of(project))) == [3, 8]


@pytest.mark.parametrize("train", ["images/val", "images/absent", ""])
def test_a_data_yaml_without_training_photos_of_its_own_shares_out_the_others(init, train):
    write_data_yaml(train)
    written = init(square_detector(), "--images", "data.yaml")
    assert list(map(len, photos_of(written.project))) == [2, 6]
    assert "calibration takes a share" in written.said


def test_a_share_that_is_backwards_or_empty_is_refused(init):
    write_squares(Path("photos"), 4)
    with pytest.raises(InputError, match="none of its 4 samples falls in its `share`"):
        list_samples("photos", DatasetSettings(path="photos", share=(0, 1e-9)))
    Path("planforge.yaml").write_text(
        "datasets: {a: {path: photos, share: [1, 0.2]}}\nmodels: {net: net.onnx}"
    )
    assert "write it like [0.2, 1]" in planforge("status").stderr
