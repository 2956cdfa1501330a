"""Whether a detector has a known head. The planner asks, so this imports no NumPy."""

from collections.abc import Sequence

from planforge.datasets.inputs import Input, picture_input
from planforge.graph.signature import Signature
from planforge.runtime.decoding.heads import Detector, choose_head
from planforge.tasks.settings import TaskSettings


def require_head(task: TaskSettings, signature: Signature, inputs: Sequence[Input]) -> None:
    picture = picture_input(inputs, task.type)
    if not task.decode and (shapes := signature.fixed_output_shapes()) is not None:
        size = picture.picture_size(picture.range.opt)
        choose_head(Detector(shapes, size, task.class_count, signature.metadata), task.head)
