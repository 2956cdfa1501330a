"""The table of tasks. The planner reads it, so a task's code is imported only when used."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

from planforge.datasets.labels.files import LabelFormat

if TYPE_CHECKING:
    from planforge.tasks.evaluator import Evaluator


@dataclass(frozen=True)
class Task:
    metric: str
    """Its metric's name in JSON."""
    title: str
    """What people call the metric."""
    samples: str
    """What its samples are called."""
    labels: str
    """How the user gives labels."""
    label_formats: tuple[LabelFormat, ...]
    evaluator_path: str
    """`module:class`."""
    model_check: str | None = None
    """`module:function`, without NumPy, that refuses a model by the task, its signature and its inputs."""
    label_check: str | None = None
    """The same for labels in one of `label_formats`. It takes the task and the labels."""

    @property
    def evaluator(self) -> "type[Evaluator[Any]]":
        return cast("type[Evaluator[Any]]", resolve_name(self.evaluator_path))


TASKS = {
    "classify": Task(
        metric="top1",
        title="top-1",
        samples="samples",
        labels="a folder for each class, or a list file with a class on each line",
        label_formats=(),
        evaluator_path="planforge.tasks.classify:Classification",
    ),
    "detect": Task(
        metric="map",
        title="mAP",
        samples="photos",
        labels="`labels` with COCO JSON or a folder of YOLO files, or a data.yaml as the `path`",
        label_formats=("COCO JSON", "YOLO files", "data.yaml"),
        evaluator_path="planforge.tasks.detect.evaluator:Detection",
        model_check="planforge.tasks.detect.head:require_head",
    ),
    "segment": Task(
        metric="miou",
        title="mIoU",
        samples="photos",
        labels="`labels` with a folder of masks",
        label_formats=("masks",),
        evaluator_path="planforge.tasks.segment:Segmentation",
        model_check="planforge.tasks.maps:require_map",
    ),
    "tokens": Task(
        metric="f1",
        title="F1",
        samples="sentences",
        labels="a CoNLL file as the `path`, with a `tokenizer`",
        label_formats=("CoNLL",),
        evaluator_path="planforge.tasks.tokens:Tagging",
        model_check="planforge.tasks.tags:require_tags",
        label_check="planforge.tasks.tags:require_known_types",
    ),
}
BY_METRIC = {task.metric: task for task in TASKS.values()}
