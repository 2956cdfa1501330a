"""Exporting engines for Ultralytics, which reads a model's task and class names from a prefix to the plan.

Its preprocessing is fixed, and so are the layouts that it decodes. A model must fit them.
"""

import math
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from planforge.releases.export.formats import Exported, ExportRequest
from planforge.releases.export.frameworks import (
    all_warnings,
    copy_plugins,
    nvinfer_config,
    require_free,
    translate_all,
    version_notes,
)
from planforge.releases.export.vision import VisionModel, score_count
from planforge.releases.release import Release
from planforge.runtime.decoding.heads import Fit
from planforge.runtime.deploy.deployment import inside
from planforge.runtime.errors import InputError
from planforge.runtime.files import TEMPORARY_PREFIX, replacing
from planforge.runtime.inference.release import RECORD
from planforge.runtime.tensorrt.header import prefix

_TITLE = "Ultralytics"
_HEADS = ("yolov8", "yolov10", "rtdetr")
_CREDITS = ("description", "author", "date", "version", "license", "docs")
_STRIDE, _PAD = 32, 114
_ELSEWHERE = "Export the ONNX file with Ultralytics, or call the engine with planforge.Engine"


def write(request: ExportRequest) -> Exported:
    release = request.release()
    translated = translate_all(request, release, _TITLE, metadata)
    for model, _ in translated:
        require_free(request.out, RECORD, nvinfer_config(model.name))
    files, notes = [], version_notes(release, _TITLE)
    for model, entries in translated:
        engine = inside(request.out, model.member.engine)
        _write_engine(request, release, engine, entries | {"planforge_release": str(release)})
        files += [engine, *copy_plugins(request, release, model.member, request.out)]
        notes.append(f"Call it as {usage(model, entries, engine)}")
    warnings = all_warnings(release, _TITLE, [model for model, _ in translated])
    return Exported(str(release), files, notes, list(warnings))


def metadata(model: VisionModel) -> dict[str, Any]:
    """The prefix's content. Raises InputError where Ultralytics would fail, or give wrong answers."""
    if model.image.in_engine or model.member.decodes:
        raise InputError(
            "Ultralytics normalises and decodes by itself, and with `in_engine` so does the engine. Remove "
            "`in_engine`, or call it with planforge.Predictor"
        )
    task, class_count = _task(model)
    _require_input(model)
    _compare_resizing(model)
    stated, shapes = model.metadata, model.picture.range
    stride, args = stated.literal("stride"), stated.literal("args")
    has_nms = isinstance(args, dict) and args.get("nms") is True
    if shapes.min[0] > 1:
        model.warnings.append(
            f"it takes no fewer than {shapes.min[0]} pictures at once, so Ultralytics may fail on a shorter "
            "batch. Build it for a batch of 1, or from 1 upwards"
        )
    entries: dict[str, Any] = {
        key: stated.entries[key] for key in (*_CREDITS, "head") if key in stated.entries
    }
    entries |= {
        "task": task,
        # Ultralytics rounds `imgsz` up to a multiple of the stride.
        "stride": math.gcd(stride if isinstance(stride, int) and stride > 0 else _STRIDE, *model.size),
        "batch": model.max_batch,
        "imgsz": list(model.size),
        "channels": model.channels,
        "names": dict(enumerate(model.require_classes(class_count))),
        "end2end": model.head == "yolov10" or stated.literal("end2end") is True,
        "args": {"batch": model.max_batch, "dynamic": shapes.min != shapes.max, "nms": has_nms},
    }
    entries |= {key: value for key in ("kpt_shape", "kpt_names") if (value := stated.literal(key))}
    if task == "pose" and "kpt_shape" not in entries:
        raise InputError(f"its ONNX metadata has no `kpt_shape`, which a pose model needs. {_ELSEWHERE}")
    if model.head == "rtdetr":
        entries["head"] = "RTDETRDecoder"  # by this, YOLO() hands over to RTDETR()
    if model.member.dla_core is not None:
        entries["dla"] = model.member.dla_core
    return entries


def usage(model: VisionModel, entries: dict[str, Any], engine: Path) -> str:
    """The call that gives the release's thresholds and size, which no prefix can set."""
    arguments = ["source", f"imgsz={entries['imgsz']}"]
    if (batch := model.picture.range.opt[0]) > 1:
        arguments.append(f"batch={batch}")
    if entries["args"]["dynamic"]:
        arguments.append("rect=False")  # or it pads less, to sizes that the profile may lack
    if model.member.task and model.task == "detect":
        task = model.settings
        arguments += [f"conf={task.confidence:g}", f"iou={task.iou:g}", f"max_det={task.max_boxes}"]
    loader = "RTDETR" if model.head == "rtdetr" else "YOLO"
    return f"{loader}({str(engine)!r}).predict({', '.join(arguments)})"


def _task(model: VisionModel) -> tuple[str, int | None]:
    """Ultralytics' name for the task, and the number of classes if the outputs show it."""
    if model.task == "detect":
        return "detect", _decodable_head(model).classes
    if model.task == "classify":
        return "classify", _score_count(model)
    if model.metadata.is_ultralytics:
        return model.metadata.entries["task"], None
    if not model.task:
        raise InputError("neither its ONNX metadata nor its outputs tell its task. Give it a `task`")
    raise InputError(f"for the task {model.task}, Ultralytics reads only its own models. {_ELSEWHERE}")


def _decodable_head(model: VisionModel) -> Fit:
    output, *others = model.member.outputs
    if not model.fit:
        raise InputError(f"{model.why_no_head}. Ultralytics decodes only the heads {', '.join(_HEADS)}")
    if model.fit.head not in _HEADS:
        raise InputError(
            f"its head is {model.head}, and Ultralytics decodes only {', '.join(_HEADS)}. {_ELSEWHERE}"
        )
    if others:
        raise InputError("Ultralytics expects a detector to have one output. Export it without the others")
    if model.head == "yolov10" and not model.has_final_boxes:
        raise InputError(
            f"it has {output.shape[1]} rows of six columns, and Ultralytics would take the first of them as "
            f"final, without NMS. {_ELSEWHERE}"
        )
    return model.fit


def _score_count(model: VisionModel) -> int:
    first = min(model.member.outputs, key=lambda output: output.name)  # it sorts them by name
    if len(first.shape) != 2 or not (count := score_count(first)):
        raise InputError(
            f"Ultralytics reads a classifier's scores as [N, classes], but {first.name!r} is "
            f"{first.dtype} {list(first.shape)}. Export the ONNX file with only that output"
        )
    if not model.metadata.is_ultralytics:
        model.warnings.append(
            "Ultralytics takes its scores for probabilities. If they are logits, end it with a Softmax"
        )
    return count


def _require_input(model: VisionModel) -> None:
    picture, image = model.picture, model.image
    if (picture.name, picture.channel_axis) != ("images", -3) or picture.dtype not in ("float32", "float16"):
        raise InputError(
            "Ultralytics feeds an input named 'images' with [N, C, H, W] in float32 or float16, but it has "
            f"{picture.name!r}, {picture.dtype} {list(picture.range.opt)}. Export the ONNX file with such "
            "an input"
        )
    is_unit = not any(image.mean) and all(math.isclose(image.scale * std, 255) for std in image.std)
    if not is_unit or (model.channels == 3 and image.color != "rgb"):
        raise InputError(
            f"Ultralytics always feeds RGB divided by 255, but it takes {image}. Put the difference into the "
            "ONNX graph, and take it out of `image`"
        )


def _compare_resizing(model: VisionModel) -> None:
    image = model.image
    fixed: dict[str, object] = {"resize": model.ultralytics_resize, "interpolation": "linear"}
    if model.ultralytics_resize == "letterbox":
        fixed["pad"] = _PAD
    elif model.ultralytics_resize == "crop":
        fixed["crop_fraction"] = 1.0
    if other := {key: value for key, value in fixed.items() if getattr(image, key) != value}:
        theirs = ", ".join(f"`{key}: {value}`" for key, value in other.items())
        ours = ", ".join(f"`{key}: {getattr(image, key)}`" for key in other)
        model.warnings.append(
            f"it was judged with {ours}, but Ultralytics uses {theirs}, so its accuracy may differ. "
            "Set that in its `image` to judge it as it will run"
        )


def _write_engine(request: ExportRequest, release: Release, path: Path, entries: dict[str, Any]) -> None:
    with (
        replacing(path) as temporary,
        TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=path.parent) as scratch,
    ):
        plan = request.copy(release, path.name, Path(scratch, path.name))
        with plan.open("rb") as source, temporary.open("wb") as file:
            file.write(prefix(entries))
            shutil.copyfileobj(source, file)
