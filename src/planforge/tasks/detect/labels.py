"""A detector's labels: read from whichever format they have, and paired with the model's classes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from planforge.datasets.formats import PICTURES
from planforge.datasets.labels.boxes import BoxLabels
from planforge.datasets.labels.coco import read_coco
from planforge.datasets.labels.data_yaml import read_data_yaml
from planforge.datasets.labels.files import LabelFiles
from planforge.datasets.labels.yolo import read_yolo
from planforge.datasets.listing import Sample
from planforge.datasets.sources import counted
from planforge.runtime.decoding.boxes import Detections
from planforge.runtime.decoding.heads import Fit
from planforge.runtime.errors import InputError
from planforge.tasks.settings import TaskSettings

_DETRS = ("detr", "rfdetr", "dfine")


def read_box_labels(files: LabelFiles, samples: Sequence[Sample]) -> BoxLabels:
    if samples[0].format is not PICTURES:
        raise InputError(
            f"{files.path} labels pictures, but the dataset has {samples[0].format.title}; "
            "give it the pictures, or remove `labels`"
        )
    own = {sample.name: files.by_sample.get(sample.name) for sample in samples}
    if files.format == "data.yaml":
        labels = replace(read_data_yaml(files.path, files.split), label_files=own).read_labels()
    elif files.format == "COCO JSON":
        labels = read_coco(files.path, own)
    else:
        labels = read_yolo(files.path, own, next(iter(files.shared), None))
    if not any(labels.boxes.values()):
        raise InputError(
            f"{files.path} has no object in {counted(len(own), 'photos')}, so there is no mAP; "
            "add photos that have some, or remove the labels"
        )
    return labels


class PairedLabels:
    """Labels with the model's class indices. `fit` is None for a user's function, and before any output."""

    def __init__(self, labels: BoxLabels, task: TaskSettings, fit: Fit | None) -> None:
        self._count = task.class_count or (fit.classes if fit else None)
        self._is_by_index = not (fit and fit.classes)
        self.labels = labels.for_model(self._count, task.class_names, bool(fit and fit.head in _DETRS))

    def require_known(self, found: Detections) -> None:
        """Where outputs hold class indices, only those can show that the model has other classes."""
        count = self._count or max(self.labels.names, default=-1) + 1
        strays = found.classes[(found.classes < 0) | (found.classes >= count)]
        if not (self._is_by_index and count and strays.size):
            return
        known = "the task has" if self._count else f"{self.labels.path} has"
        raise InputError(
            f"the FP32 model gives class {strays.max()}, but {known} {count} classes, which count from 0 to "
            f"{count - 1}; list all of the model's under `task.classes`, in its order and named as the "
            "labels name them. A model that gives COCO's own ids takes `classes: 91`"
        )

    def notes(self) -> Iterator[str]:
        if not self._count:
            first = f": class 0 is {self.labels.names[0]}" if 0 in self.labels.names else ""
            yield (
                f"the model does not show its classes, so they were paired by order with those of "
                f"{self.labels.path.name}{first}. Name them under `task.classes`"
            )
