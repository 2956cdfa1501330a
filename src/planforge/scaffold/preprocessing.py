"""The preprocessing that each family of models usually wants, and the others that are worth trying."""

from dataclasses import dataclass
from typing import Any

from planforge.datasets.inputs import Input
from planforge.datasets.settings import ImageSettings
from planforge.scaffold.metadata import Known
from planforge.scaffold.model import ModelFile
from planforge.scaffold.task import IMAGENET_CLASSES, TaskGuess

Change = dict[str, Any]

ASPECTS = {"color": ("color",), "resize": ("resize", "crop_fraction"), "scale": ("scale", "mean", "std")}
"""The keys of `image` that are found out together."""

_UNIT: Change = {"scale": 255.0, "mean": (0.0,), "std": (1.0,)}
_PIXELS: Change = _UNIT | {"scale": 1.0}
_IMAGENET: Change = _UNIT | {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_SIGNED: Change = _UNIT | {"mean": (0.5,), "std": (0.5,)}
_CAFFE: Change = _PIXELS | {"mean": (123.68, 116.78, 103.94)}
_SCALES = (_UNIT, _IMAGENET, _PIXELS, _SIGNED, _CAFFE)
_STRETCH: Change = {"resize": "stretch", "crop_fraction": 1.0}
_LETTERBOX, _TOP_LEFT, _CROP = (
    _STRETCH | {"resize": way} for way in ("letterbox", "letterbox_top_left", "crop")
)
_IMAGENET_CROP = _CROP | {"crop_fraction": 0.875}

_BY_HEAD: dict[str, Change] = {
    **dict.fromkeys(("yolov5", "yolov8", "yolov10", "efficient_nms"), _LETTERBOX),
    **dict.fromkeys(("detr", "rfdetr"), _IMAGENET),
    "yolox": _PIXELS | _TOP_LEFT | {"color": "bgr"},
}


@dataclass(frozen=True)
class Preprocessing:
    image: ImageSettings
    sources: dict[str, Known[None]]
    """How each of the `ASPECTS` is known."""


def usual_preprocessing(model: ModelFile, task: TaskGuess, picture: Input, head: str | None) -> Preprocessing:
    usual, family = _family(model, task, head)
    sources = dict.fromkeys(ASPECTS, Known(None, family, assumed=True))
    if picture.name in model.signature.scaled_inputs:
        usual, sources["scale"] = usual | _PIXELS, Known(None, "the graph, which divides by 255 itself")
    elif not _takes_floats(picture):
        usual, sources["scale"] = (
            usual | _UNIT,
            Known(None, "the input's type, which takes pixels as they are"),
        )
    elif (stated := model.exported.normalisation) and _suits(picture, stated.value.mean):
        usual = usual | stated.value.model_dump(include=set(ASPECTS["scale"]))
        sources["scale"] = Known(None, stated.source)
    elif not _suits(picture, usual.get("mean", ())):
        usual = usual | _UNIT
    return Preprocessing(ImageSettings(**usual), sources)


def alternatives(aspect: str, image: ImageSettings, picture: Input, task: str) -> list[ImageSettings]:
    """`image` itself, then the same with each other usual choice of one aspect."""
    if aspect == "resize":
        ways = (_STRETCH, _IMAGENET_CROP, _CROP) if task == "classify" else (_STRETCH, _LETTERBOX, _TOP_LEFT)
        others = [image.model_copy(update=way) for way in ways]
    elif aspect == "color":
        others = [_swapped(image)] if _has_colours(picture) else []
    else:
        scales: tuple[Change, ...] = _SCALES if _takes_floats(picture) else ()
        as_rgb = [
            image.model_copy(update=scale | {"color": "rgb"})
            for scale in scales
            if _suits(picture, scale["mean"])
        ]
        others = [_swapped(each) if image.color == "bgr" else each for each in as_rgb]
    return list(dict.fromkeys([image, *others]))


def _family(model: ModelFile, task: TaskGuess, head: str | None) -> tuple[Change, str]:
    if head:
        return _BY_HEAD.get(head, {}), f"usual for {head}"
    if task.name == "classify" and model.exported.is_yolo:
        return _CROP if model.exported.is_ultralytics else _CROP | _IMAGENET, "usual for YOLO's classifiers"
    if task.name == "classify" and task.class_count in IMAGENET_CLASSES:
        return _IMAGENET_CROP | _IMAGENET, "usual for ImageNet"
    return (_LETTERBOX, "usual for YOLO") if model.exported.is_yolo else ({}, "the default")


def _swapped(image: ImageSettings) -> ImageSettings:
    color = "bgr" if image.color == "rgb" else "rgb"
    return image.model_copy(update={"color": color, "mean": image.mean[::-1], "std": image.std[::-1]})


def _takes_floats(picture: Input) -> bool:
    return "float" in picture.dtype


def _has_colours(picture: Input) -> bool:
    return picture.range.opt[picture.channel_axis or 0] == 3


def _suits(picture: Input, values: tuple[float, ...]) -> bool:
    return _has_colours(picture) or len(values) < 3
