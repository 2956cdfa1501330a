"""Whether a segmentation model has a map of classes. The planner asks, so this imports no NumPy."""

from collections.abc import Sequence

from planforge.datasets.inputs import Input, picture_input
from planforge.graph.signature import Signature
from planforge.runtime.decoding.heads import Size
from planforge.runtime.decoding.maps import ClassMap, OutputTypes, find_map
from planforge.tasks.settings import TaskSettings


def require_map(task: TaskSettings, signature: Signature, inputs: Sequence[Input]) -> None:
    picture = picture_input(inputs, task.type)
    if (shapes := signature.fixed_output_shapes()) is not None:
        maps = {each.name: ([n or 1 for n in shapes[each.name]], each.dtype) for each in signature.outputs}
        choose_map(maps, picture, picture.picture_size(picture.range.opt), task.class_count)


def choose_map(outputs: OutputTypes, picture: Input, size: Size, classes: int | None) -> ClassMap:
    return find_map(outputs, size, classes, len(picture.range.opt) == 4, picture.channel_axis)
