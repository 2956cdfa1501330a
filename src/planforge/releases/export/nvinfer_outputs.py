"""How DeepStream's nvinfer is to read a model's outputs: its network type, parser and labels."""

import re
from dataclasses import dataclass, field

from planforge.datasets.sources import some_of
from planforge.releases.export.vision import VisionModel, score_count
from planforge.runtime.decoding.heads import Fit

Keys = dict[str, str | int | float]

LABELS = "labels.txt"
_LIBRARY = "nvdsinfer_custom_impl_Yolo/libnvdsinfer_custom_impl_Yolo.so"
_NVIDIA = "github.com/NVIDIA/DeepStream, in tools/yolo_deepstream/deepstream_yolo"
_DETECTOR, _CLASSIFIER, _SEGMENTATION, _OTHER = 0, 1, 2, 100
_NMS, _NO_CLUSTERING = 2, 4
_LONGEST_LABEL = 127  # bytes


@dataclass(frozen=True)
class BoxParser:
    function: str
    source: str
    classes: int | None = None
    most_rows: int | None = None
    """This and `classes` are set where they are compiled into it."""
    on_gpu: bool = False


_PARSERS = {
    "yolov8": BoxParser("NvDsInferParseYoloV11", _NVIDIA),
    "yolov10": BoxParser("NvDsInferParseYolo", "github.com/marcoslucianops/DeepStream-Yolo"),
    # Its twin for the CPU scores a box by its objectness alone.
    "yolov5": BoxParser("NvDsInferParseCustomYoloV7_cuda", _NVIDIA, classes=80, most_rows=25200, on_gpu=True),
}


@dataclass(frozen=True)
class Parsing:
    properties: Keys
    labels: str
    """The content of labels.txt. Empty if there is to be none."""
    class_attributes: Keys = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def parsing(model: VisionModel) -> Parsing:
    """Outputs that no known parser reads are passed on as tensors, with a warning."""
    if model.task == "detect" and not model.fit:
        return _tensors(model, model.why_no_head)
    if other := next((each for each in model.member.outputs if each.dtype != "float32"), None):
        return _tensors(model, f"the parsers read float32, but its output {other.name!r} is {other.dtype}")
    if model.fit:
        return _detector(model, model.fit)
    if model.task == "classify":
        return _classifier(model)
    if model.task == "segment":
        return _segmentation(model)
    return _tensors(
        model, f"no known parser reads the task {model.task}" if model.task else "it has no `task`"
    )


def _detector(model: VisionModel, fit: Fit) -> Parsing:
    parser, output = _PARSERS.get(fit.head), model.member.outputs[0]
    if not parser:
        return _tensors(model, f"no known parser reads the head {fit.head}, only {', '.join(_PARSERS)}")
    if output.name != fit.outputs[0]:
        return _tensors(model, f"the parser reads the first output, but its boxes are in {fit.outputs[0]!r}")
    rows = output.shape[1] if isinstance(output.shape[1], int) else None
    if parser.most_rows and (fit.classes != parser.classes or rows is None or rows > parser.most_rows):
        limits = f"{parser.classes} classes and at most {parser.most_rows} rows"
        return _tensors(model, f"the known parser for {fit.head} is fixed to {limits}")
    names, task = _labels(model, model.require_classes(fit.classes)), model.settings
    properties: Keys = {
        "network-type": _DETECTOR,
        "labelfile-path": LABELS,
        "num-detected-classes": len(names),
        "cluster-mode": _NO_CLUSTERING if model.has_final_boxes else _NMS,
        "parse-bbox-func-name": parser.function,
        "custom-lib-path": _LIBRARY,
        "disable-output-host-copy": int(parser.on_gpu),
    }
    thresholds: Keys = {"pre-cluster-threshold": task.confidence, "topk": task.max_boxes}
    if not model.has_final_boxes:
        thresholds["nms-iou-threshold"] = task.iou
    note = f"build {_LIBRARY} from {parser.source}, and put its folder beside the config"
    return Parsing(properties, _lines(names), thresholds, (note,))


def _classifier(model: VisionModel) -> Parsing:
    output, *others = model.member.outputs
    if others or not (count := score_count(output)):
        return _tensors(model, "nvinfer reads a classifier whose only output is [N, classes]")
    names = _labels(model, model.require_classes(count))
    if not model.metadata.is_ultralytics:
        _warn_of_logits(model)
    properties: Keys = {"network-type": _CLASSIFIER, "labelfile-path": LABELS, "classifier-threshold": 0}
    return Parsing(properties, _lines([";".join(names)]))  # a line holds all the classes of one output


def _segmentation(model: VisionModel) -> Parsing:
    shape = model.member.outputs[0].shape[1:]
    is_first, is_last = shape[1:] == model.size, shape[:-1] == model.size
    count = shape[0] if is_first else shape[-1] if is_last else None
    if not isinstance(count, int) or count < 2:
        return _tensors(model, "nvinfer reads a map that scores each class at each pixel of the input")
    names = _labels(model, model.require_classes(count))
    _warn_of_logits(model)
    properties: Keys = {
        "network-type": _SEGMENTATION,
        "labelfile-path": LABELS,
        "num-detected-classes": count,
        "segmentation-output-order": int(not is_first),
        "segmentation-threshold": 0,
    }
    return Parsing(properties, _lines(names))


def _tensors(model: VisionModel, why: str) -> Parsing:
    model.warnings.append(
        f"{why}. nvinfer will give raw tensors and no results (`network-type={_OTHER}`). Read them from its "
        "tensor metadata, or name a parser of your own in the config"
    )
    properties: Keys = {"network-type": _OTHER, "output-tensor-meta": 1}
    if model.classes:
        properties["labelfile-path"] = LABELS
    return Parsing(properties, _lines(_labels(model, model.classes)))


def _warn_of_logits(model: VisionModel) -> None:
    model.warnings.append(
        "nvinfer takes its scores for probabilities, and gives no class where none is above 0. If they are "
        "logits, end the model with a Softmax"
    )


def _labels(model: VisionModel, names: tuple[str, ...]) -> list[str]:
    """nvinfer splits at semicolons, cuts long labels, and skips an empty line, which renumbers the rest."""
    labels = []
    for index, name in enumerate(names):
        one_line = re.sub(r"[\x00-\x1f]", " ", name).replace(";", ",")
        label = one_line.encode()[:_LONGEST_LABEL].decode(errors="ignore")
        labels.append(label if label.strip() else f"class{index}")
    if changed := [
        f"{name!r} as {label!r}" for name, label in zip(names, labels, strict=True) if name != label
    ]:
        model.warnings.append(
            f"{LABELS} cannot hold semicolons, control characters, or names that are empty or over "
            f"{_LONGEST_LABEL} bytes, so it has {some_of(changed)}. Choose others as its task's `classes`"
        )
    return labels


def _lines(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
