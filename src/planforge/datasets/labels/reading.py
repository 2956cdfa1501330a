"""Reading labelled boxes from whichever format a dataset has."""

from collections.abc import Sequence
from dataclasses import replace

from planforge.datasets.formats import PICTURES
from planforge.datasets.labels.boxes import BoxLabels
from planforge.datasets.labels.coco import read_coco
from planforge.datasets.labels.data_yaml import read_data_yaml
from planforge.datasets.labels.files import LabelFiles
from planforge.datasets.labels.yolo import read_yolo
from planforge.datasets.listing import Sample
from planforge.runtime.errors import InputError


def read_box_labels(files: LabelFiles, samples: Sequence[Sample]) -> BoxLabels:
    if samples[0].format is not PICTURES:
        raise InputError(
            f"{files.path} labels pictures, but the dataset has {samples[0].format.title}; "
            "give it the pictures, or remove `labels`"
        )
    names = [sample.name for sample in samples]
    if files.format == "data.yaml":
        split = read_data_yaml(files.path, files.split)
        labels = replace(split, label_files={name: split.label_files[name] for name in names}).read_labels()
    else:
        labels = (read_coco if files.format == "COCO JSON" else read_yolo)(files.path, names)
    if not any(labels.boxes.values()):
        raise InputError(
            f"by {files.path}, none of the {len(names)} photos has an object, so there is no mAP; "
            "add some that do, or remove the labels"
        )
    return labels
