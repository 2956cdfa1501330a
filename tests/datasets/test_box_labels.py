import json
from dataclasses import replace
from pathlib import Path

import pytest

from planforge.datasets.labels.boxes import Box, BoxLabels
from planforge.datasets.labels.coco import read_coco
from planforge.datasets.labels.data_yaml import read_data_yaml
from planforge.datasets.labels.files import find_labels
from planforge.datasets.listing import Sample
from planforge.datasets.settings import DatasetSettings
from planforge.runtime.errors import InputError
from planforge.tasks.detect.labels import read_box_labels

LINE, BOX = "1 0.5 0.5 0.5 0.25\n", Box(1, 0.25, 0.375, 0.75, 0.625)
SAVED_AS = pytest.mark.parametrize(
    "saved",
    [{}, {"encoding": "utf-8-sig"}, {"encoding": "utf-16", "newline": "\r\n"}, {"newline": "\r"}],
    ids=str,
)


def write(folder, files, **saved):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, **{"encoding": "utf-8"} | saved)
    return folder / next(iter(files))


def read_yolo(folder, pictures):
    files = find_labels(DatasetSettings(path=folder / "images", labels=folder), pictures)
    return read_box_labels(files, [Sample(name, {"": name}) for name in pictures])


def coco(**changes):
    images = [
        {"id": at, "file_name": f"val\\{name}.jpg", "width": 200, "height": 100}
        for at, name in enumerate("abc")
    ]
    annotations = [
        {"image_id": 0, "category_id": 7, "bbox": [10, 20, 30, 40], "area": 900, "iscrowd": 1},
        {"image_id": 0, "category_id": 1, "bbox": [0, 0, 5, 5]} | changes,
    ]
    categories = [{"id": 7, "name": "café"}, {"id": 1, "name": "cat"}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return json.dumps(content, indent=1, ensure_ascii=False)


@SAVED_AS
def test_coco_labels(tmp_path, saved):
    labels = read_coco(write(tmp_path, {"val.json": coco()}, **saved), ["a.jpg", "b.jpg", "unlabelled.jpg"])
    assert labels.boxes == {"a.jpg": (Box(7, 10, 20, 40, 60, True, 900), Box(1, 0, 0, 5, 5)), "b.jpg": ()}
    assert labels.names == {1: "cat", 7: "café"}
    assert labels.in_pixels("a.jpg", (100, 200)) == labels.boxes["a.jpg"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (coco(image_id=9), r"annotations\[1\]: `images` has no id 9"),
        (coco(category_id=2), "`categories` has no id 2"),
        (coco(bbox=[1, 2, 3]), r"not \[x, y, width, height\]"),
        (coco(bbox=[1, 2, -3, 4]), "negative width"),
        (coco(bbox=[1, 2, None, 4]), "has None where a number belongs"),
        (coco(bbox=[300, 2, 3, 4]), "outside its picture"),
        (coco().replace("file_name", "name"), r"images\[0\] has no `file_name`"),
        (coco().replace('"id": 2', '"id": 0'), r"images\[2\]: the id 0 is already taken"),
        (coco().replace("b.jpg", "a.jpg"), "ids 0, 1 all fit a.jpg"),
        (coco().replace("a.jpg", "a.png"), "labels none of the pictures: it names val/a.png"),
        ('{\n"images": [,', "line 2, column 12: this is not JSON"),
        ("[]", "lists no `images`"),
        ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_coco_labels_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=f"val.json.*{message}"):
        read_coco(write(tmp_path, {"val.json": text}), ["a.jpg"])


@pytest.mark.parametrize("saved", ["cp1252", "utf-16-le"])
def test_another_encoding_is_named(tmp_path, saved):
    with pytest.raises(InputError, match="as UTF-8 text"):
        read_coco(write(tmp_path, {"val.json": coco()}, encoding=saved), ["a.jpg"])


def with_boxes(folder, boxes):
    annotations = [{"image_id": 0, "category_id": 1, "bbox": box} for box in boxes]
    return write(folder, {"val.json": json.dumps(json.loads(coco()) | {"annotations": annotations})})


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[0.1, 0.2, 0.5, 0.3], [0.5, 0.5, 1, 1]], "every `bbox` runs from 0 to 1.*multiply"),
        ([[10, 10, 50, 40], [120, 30, 180, 90]], r"1 of 2 boxes reach beyond.*\[x1, y1, x2, y2\]"),
    ],
)
def test_coco_boxes_in_another_layout_are_refused(tmp_path, boxes, message):
    with pytest.raises(InputError, match=message):
        read_coco(with_boxes(tmp_path, boxes), ["a.jpg"])


@pytest.mark.parametrize(
    "boxes",
    [[[5, 5, 190, 90], [0, 0, 1, 1]], [[120, 30, 180, 90], [100, 50, 20, 20]]],
    ids=["large", "cut off"],
)
def test_coco_boxes_that_only_resemble_another_layout_are_read(tmp_path, boxes):
    assert len(read_coco(with_boxes(tmp_path, boxes), ["a.jpg"]).boxes["a.jpg"]) == 2


def test_one_entry_cannot_label_two_pictures(tmp_path):
    with pytest.raises(InputError, match=r"fits both x/val/a\.jpg and y/val/a\.jpg"):
        read_coco(write(tmp_path, {"val.json": coco()}), ["x/val/a.jpg", "y/val/a.jpg"])


@pytest.mark.parametrize(("size", "remedy"), [((200, 100), "EXIF"), ((50, 100), "original")])
def test_a_picture_of_another_size_is_refused(tmp_path, size, remedy):
    with pytest.raises(InputError, match=f"at 200 x 100 pixels.*{remedy}"):
        read_coco(write(tmp_path, {"val.json": coco()}), ["a.jpg"]).in_pixels("a.jpg", size)


@SAVED_AS
def test_yolo_labels(tmp_path, saved):
    polygon = "\n0.0\t0.1 0.2 0.5 0.1 0.3 0.9 \n"
    files = {"day/a.1.txt": LINE * 2 + polygon, "b.txt": "", "old.txt": LINE, "classes.txt": "cat\nhot dog\n"}
    write(tmp_path, files, **saved)
    labels = read_yolo(tmp_path, ["day/a.1.jpg", "b.png", "c.jpg"])
    assert labels.boxes == {"day/a.1.jpg": (BOX, Box(0, 0.1, 0.1, 0.5, 0.9)), "b.png": (), "c.jpg": ()}
    assert labels.names == {0: "cat", 1: "hot dog"}
    assert labels.in_pixels("day/a.1.jpg", (80, 200))[0] == Box(1, 50, 30, 150, 50)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 320 240 10 10", "320 is not from 0 to 1; divide pixels"),
        ("0 0,5 0,5 0,1 0,1", "'0,5' is not a number.*decimal points"),
        ("cat 0.5 0.5 0.1 0.1", "'cat' is not a number"),
        ("0 nan 0.5 0.1 0.1", "'nan' is not a number"),
        ("0 0.5 0.5 0.1", "4 numbers are neither"),
        ("0 0.5 0.5 0.1 0.1 0.9", "remove the confidence"),
        ("0.5 0.5 0.1 0.1 0", "the class is 0.5"),
        ("2 0.5 0.5 0.1 0.1", "class 2 is not among the 2 names"),
    ],
)
def test_bad_yolo_lines_are_refused(tmp_path, line, message):
    write(tmp_path, {"a.txt": LINE + line, "classes.txt": "cat\ndog"})
    with pytest.raises(InputError, match=f"a.txt, line 2: .*{message}"):
        read_yolo(tmp_path, ["a.jpg"])


def test_the_labels_of_other_pictures_are_refused(tmp_path):
    write(tmp_path, {"x.txt": LINE})
    with pytest.raises(InputError, match=r"it has x\.txt, and the dataset has a\.jpg"):
        read_yolo(tmp_path, ["a.jpg"])


@pytest.mark.parametrize(
    ("dataset", "unmatched"),
    [
        ({"path": "images/val", "labels": "labels/val"}, ["old.txt"]),
        ({"path": "images/val", "labels": "masks"}, ["old.png"]),
        ({"path": "data.yaml"}, ["old.txt"]),
        ({"path": "a.txt", "labels": "labels/val"}, []),
        ({"path": "data.yaml", "split": "test"}, []),
    ],
)
def test_label_files_that_match_no_picture_of_the_whole_folder_are_found(tmp_path, dataset, unmatched):
    write(tmp_path, {"data.yaml": "val: images/val\ntest: a.txt", "a.txt": "images/val/a.jpg"})
    write(tmp_path, {f"images/val/{name}.jpg": "" for name in "ab"})
    write(
        tmp_path,
        {
            form.format(name): ""
            for name in ("a", "b", "old")
            for form in ("labels/val/{}.txt", "masks/{}.png")
        },
    )
    labels = find_labels(DatasetSettings.model_validate(dataset, context={"folder": tmp_path}), ["a.jpg"])
    assert [Path(file).name for file in labels.unmatched] == unmatched


def split_of(folder, text, **saved):
    write(folder, dict.fromkeys(["set/images/val/a.jpg", "set/images/val/b.jpg", "set/images/new/c.jpg"], ""))
    write(folder, {"set/labels/val/a.txt": LINE, "set/val.txt": "./images/val/a.jpg\n./images/val/b.jpg"})
    return read_data_yaml(write(folder, {"set/data.yaml": text}, **saved))


@SAVED_AS
@pytest.mark.parametrize(
    "text",
    [
        "val: images/val\nnames: [no, 010]\nnc: 2",
        "path: images\nval: val\nnames:\n  1: 010\n  0: no",
        "path: ../datasets/set\nval: val.txt\nnames: [no, 010]",
        "path:\nval: [..\\images\\val]\nnames: [no, 010]",
    ],
)
def test_data_yaml(tmp_path, text, saved):
    split = split_of(tmp_path, text, **saved)
    assert Path(split.pictures["a.jpg"]) == tmp_path / "set/images/val/a.jpg"
    labels = split.read_labels()
    assert (labels.boxes, labels.names) == ({"a.jpg": (BOX,), "b.jpg": ()}, {0: "no", 1: "010"})


def test_a_split_of_several_folders(tmp_path):
    labels = split_of(tmp_path, "val: [images/val, images/new]").read_labels()
    assert labels.boxes == {"new/c.jpg": (), "val/a.jpg": (BOX,), "val/b.jpg": ()}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: images/val\nval:", r"no split `val` \(it has train\)"),
        ("val: images/gone", "images/gone, which does not exist"),
        ("val: images/new", "belong in .*set/labels/new/c.txt"),
        ("val: images/val\nnames: cat dog", "`names` must be a list"),
        ("val: images/val\nnames: [a, b]\nnc: 3", "`nc` is 3, but `names` has 2"),
        ("val: images/val\nkpt_shape: [17, 3]", "keypoints"),
        ("val: images/val\n\tnames: [a]", "line 2: this is not YAML"),
        ("", "not an Ultralytics dataset"),
    ],
)
def test_a_bad_data_yaml_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=f"data.yaml.*{message}"):
        split_of(tmp_path, text).read_labels()


PETS = BoxLabels(
    Path("val.json"),
    {"a.jpg": (Box(1, 0, 0, 1, 1), Box(7, 0, 0, 1, 1))},
    {1: "cat", 3: "dog", 7: "guinea pig"},
    normalised=False,
    sizes={},
)
YOLO_PETS = replace(PETS, names={}, normalised=True)


@pytest.mark.parametrize(
    ("labels", "count", "names", "expected"),
    [
        (PETS, 3, (), [0, 2]),
        (PETS, None, (), [0, 2]),
        (PETS, 8, (), [1, 7]),
        (PETS, 4, ("Guinea_Pig", "fish", "dog", "cat"), [3, 0]),
        (PETS, 3, ("cat", "dog", "cavy"), [0, 2]),
        (replace(PETS, names={0: "pets", **PETS.names}), 3, (), [0, 2]),
        (YOLO_PETS, 80, (), [1, 7]),
        (PETS, 3, ("LABEL_0", "LABEL_1", "LABEL_2"), [0, 2]),
    ],
)
def test_ids_become_the_models_classes(labels, count, names, expected):
    assert [box.class_id for box in labels.for_model(count, names).boxes["a.jpg"]] == expected


@pytest.mark.parametrize(
    ("labels", "count", "names", "message"),
    [
        (PETS, 80, (), "3 categories with ids from 1 to 7, but the model has 80"),
        (PETS, 3, ("dog", "cat", "cavy"), r"the model lacks \(guinea pig\)"),
        (replace(PETS, normalised=True), 91, (), "has 3 classes, but the model has 91"),
        (PETS, 3, ("car", "bus", "van"), "shares no class name with the model: it has cat.*`task.classes`"),
        (PETS, 2, ("car", "bus"), "shares no class name"),
        (YOLO_PETS, 7, (), r"classes up to 7 \(see a.jpg\)"),
    ],
)
def test_labels_for_another_model_are_refused(labels, count, names, message):
    with pytest.raises(InputError, match=message):
        labels.for_model(count, names)


def test_only_a_detr_takes_ids_without_gaps_as_they_are():
    labels = replace(PETS, boxes={"a.jpg": (Box(1, 0, 0, 1, 1),)}, names={1: "cat", 2: "dog"})
    assert labels.for_model(3, is_detr=True).names == {1: "cat", 2: "dog"}
    with pytest.raises(InputError, match="ids from 1 to 2, but the model has 3 classes"):
        labels.for_model(3)


def test_classes_keep_the_models_names_unless_those_are_numbers():
    assert list(PETS.for_model(3, ("Cat", "dog", "cavy")).names.values()) == ["Cat", "dog", "cavy"]
    assert PETS.for_model(3, ("class0", "class1", "class2")).names[2] == "guinea pig"
