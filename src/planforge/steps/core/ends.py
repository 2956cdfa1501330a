"""What an engine is to do besides running the model, and the refusal of what it cannot."""

from collections.abc import Sequence

from planforge.accuracy.settings import AccuracySettings
from planforge.datasets.inputs import Input, picture_input, sizes_input
from planforge.datasets.settings import ImageSettings
from planforge.graph.ends.spec import BoxOutput, Ends, PixelInput
from planforge.runtime.errors import InputError
from planforge.tasks.settings import TaskSettings


def ends_of(inputs: Sequence[Input], task: TaskSettings | None) -> Ends:
    return Ends(pixel_inputs(inputs), _box_output(inputs, task) if task and task.in_engine else None)


def pixel_inputs(inputs: Sequence[Input]) -> tuple[PixelInput, ...]:
    return tuple(_pixel_input(each, each.image) for each in inputs if each.image and each.image.in_engine)


def require_no_output_gates(ends: Ends, accuracy: AccuracySettings) -> None:
    """The search sees the model's outputs and the check the engine's, so no name would suit both."""
    if ends.boxes and accuracy.outputs:
        raise InputError(
            "`accuracy.outputs` judges the model's own outputs, which an engine with `task.in_engine` does "
            "not have. Remove one of the two"
        )


def _pixel_input(target: Input, image: ImageSettings) -> PixelInput:
    axis, sizes = target.channel_axis, target.range
    if axis is None or len(sizes.opt) != 4 or sizes.min[axis] != sizes.max[axis] or target.value is not None:
        raise InputError(
            f"`in_engine` is for a batch of pictures, as NCHW or NHWC with 1 or 3 channels, and {target} is "
            "not one; remove it"
        )
    if "float" not in target.dtype:
        raise InputError(f"{target} already takes pixels as they are; remove `in_engine` from its `image`")
    channels = sizes.opt[axis]
    if image.color == "gray" and channels == 3:
        raise InputError(
            f"`in_engine` does not repeat a gray picture over the 3 channels of {target}; remove it, or "
            "export the model with one channel"
        )
    target.require_fitting_image()
    means, stds = (each if len(each) == channels else each[:1] * channels for each in (image.mean, image.std))
    return PixelInput(
        target.name,
        channels_first=axis == -3,
        rgb=channels == 3 and image.color == "rgb",
        gain=tuple(1 / (image.scale * std) for std in stds),
        shift=tuple(0 - mean / std for mean, std in zip(means, stds, strict=True)),
    )


def _box_output(inputs: Sequence[Input], task: TaskSettings) -> BoxOutput:
    picture = picture_input(inputs, task.type)
    size = picture.picture_size(picture.range.min)
    if len(picture.range.opt) != 4 or size != picture.picture_size(picture.range.max):
        raise InputError(
            f"`task.in_engine` needs a batch of pictures of one height and width, but the model has "
            f"{picture}; give it such a `shape`, or remove `in_engine`"
        )
    return BoxOutput(picture.name, size, sizes_input(inputs), task.head, task.class_count, task.max_boxes)
