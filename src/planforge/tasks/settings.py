"""The `task` section of a model: what its outputs mean."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from planforge.functions.function import NamedFunction
from planforge.runtime.decoding.heads import HEADS
from planforge.settings import AnyCase, Count, Settings
from planforge.tasks.table import TASKS, Task

if TYPE_CHECKING:  # a type checker cannot read a Literal out of a table
    TaskType = str
    HeadName = str
else:
    TaskType, HeadName = Literal[tuple(TASKS)], Literal[tuple(HEADS)]

_FOR_DETECTORS = {"head", "decode", "confidence", "iou", "max_boxes", "in_engine"}
_MOST_IN_ENGINE = 3840  # TensorRT's limit on TopK


class TaskSettings(Settings):
    """What a model is for. Its engines are then judged by that task's metric."""

    type: Annotated[TaskType, AnyCase]
    """The task."""
    classes: Annotated[tuple[str, ...], Field(min_length=1)] | Count | None = None
    """The names of its classes in the model's order, or their number. Default: the ONNX file's metadata."""
    head: Annotated[HeadName, AnyCase] | None = None
    """How a detector's outputs become boxes. Default: the only head that fits their shapes."""
    decode: NamedFunction | None = None
    """`file.py:name`, which makes boxes for a head that planforge does not know."""
    confidence: Annotated[float, Field(ge=0.001, lt=1)] = 0.25
    """The score above which you use a box. mAP itself counts scores from 0.001."""
    iou: Annotated[float, Field(gt=0, le=1)] = 0.6
    """The overlap above which non-maximum suppression drops the lesser of two boxes."""
    max_boxes: Annotated[Count, Field(le=10_000)] = 300
    """The most boxes to keep of each picture."""
    in_engine: bool = False
    """The engine decodes, and its only output is `detections`: the best `max_boxes`, before NMS."""

    @model_validator(mode="after")
    def _applies(self) -> Self:
        if self.type != "detect" and (idle := sorted(self.model_fields_set & _FOR_DETECTORS)):
            raise ValueError(f"`{idle[0]}` applies to detect, not to {self.type}; remove it")
        if self.head and self.decode:
            raise ValueError("`decode` takes the place of a `head`; remove one of them")
        if self.in_engine and self.decode:
            raise ValueError(
                "an engine cannot run a `decode` function; remove `in_engine`, or put the decoding into the "
                "ONNX graph and name its `head`"
            )
        if self.in_engine and self.max_boxes > _MOST_IN_ENGINE:
            raise ValueError(f"an engine can keep at most {_MOST_IN_ENGINE} boxes; lower `max_boxes`")
        return self

    @property
    def task(self) -> Task:
        return TASKS[self.type]

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes if isinstance(self.classes, tuple) else ()

    @property
    def class_count(self) -> int | None:
        return len(self.classes) if isinstance(self.classes, tuple) else self.classes
