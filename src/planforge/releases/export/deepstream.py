"""Exporting for DeepStream's nvinfer element: the engine, its config file and its labels."""

from dataclasses import dataclass
from pathlib import Path

from planforge.releases.export.formats import Exported, ExportRequest
from planforge.releases.export.frameworks import (
    all_warnings,
    copy_plugins,
    nvinfer_config,
    require_free,
    translate_all,
    version_notes,
)
from planforge.releases.export.nvinfer_outputs import LABELS, Keys, Parsing, parsing
from planforge.releases.export.vision import VisionModel
from planforge.releases.release import Release
from planforge.runtime.deploy.deployment import inside
from planforge.runtime.errors import InputError
from planforge.runtime.files import read_or_empty, write_atomically
from planforge.runtime.inference.release import RECORD
from planforge.runtime.tensorrt.header import read_header

_TITLE = "DeepStream"
_COLOR_FORMATS = {"rgb": 0, "bgr": 1, "gray": 2}
_SCALING_FILTERS = {"nearest": 0, "linear": 1, "cubic": 2, "area": 3}
_NETWORK_MODES = {"fp32": 0, "int8": 1, "fp16": 2}
_LARGEST_BATCH = 1024


@dataclass(frozen=True)
class NvinferConfig:
    properties: Keys
    parsing: Parsing

    def text(self, release: Release, unique_id: int) -> str:
        """It names no ONNX file: nvinfer would build another engine from that if this one did not load."""
        properties = {"gie-unique-id": unique_id, **self.properties, **self.parsing.properties}
        lines = [f"# Exported by planforge from {release}."]
        for group, keys in (("property", properties), ("class-attrs-all", self.parsing.class_attributes)):
            if keys:
                lines += ["", f"[{group}]", *(f"{key}={value}" for key, value in keys.items())]
        return "\n".join(lines) + "\n"


def write(request: ExportRequest) -> Exported:
    """Several models get a folder each, since each has its own labels.txt."""
    release = request.release()
    translated = translate_all(request, release, _TITLE, config)
    several = len(translated) > 1
    folders = {name: inside(request.out, name) if several else request.out for name in release.models}
    for model, each in translated:
        _require_room(folders[model.name], model, each.parsing.labels)
    files, notes = [], version_notes(release, _TITLE)
    for unique_id, (model, each) in enumerate(translated, 1):
        folder, member = folders[model.name], model.member
        files.append(request.copy(release, member.engine, inside(folder, member.engine)))
        files += copy_plugins(request, release, member, folder)
        texts = {LABELS: each.parsing.labels, nvinfer_config(model.name): each.text(release, unique_id)}
        for name, text in texts.items():
            if text:
                files.append(inside(folder, name))
                write_atomically(files[-1], text.encode())
        notes += [f"{model.name}: {note}." for note in each.parsing.notes]
    if several:
        notes.append(
            "Each model runs on whole frames. To run one on another's boxes, set its `process-mode=2`, and "
            "its `operate-on-gie-id` to the other's `gie-unique-id`."
        )
    warnings = all_warnings(release, _TITLE, [model for model, _ in translated])
    return Exported(str(release), files, notes, list(warnings))


def config(model: VisionModel) -> NvinferConfig:
    """Raises InputError if nvinfer cannot feed the model."""
    member, picture = model.member, model.picture
    if model.image.in_engine:
        raise InputError(
            f"nvinfer feeds float32, but with `in_engine` its input {picture.name!r} takes uint8. Remove "
            "that from its `image`: nvinfer normalises on the GPU itself"
        )
    if picture.dtype != "float32":
        raise InputError(
            f"nvinfer feeds float32, but its input {picture.name!r} is {picture.dtype}. Export the ONNX file "
            "in FP32, and choose the precision with a variant"
        )
    properties: Keys = {
        "process-mode": 1,
        "model-engine-file": member.engine,
        "network-mode": _NETWORK_MODES.get(member.precision, _NETWORK_MODES["fp16"]),
        "batch-size": min(model.max_batch, _LARGEST_BATCH),
        "infer-dims": ";".join(map(str, (model.channels, *model.size))),
        "network-input-order": int(picture.channel_axis == -1),
        **_normalisation(model),
        **_resizing(model),
    }
    if member.dla_core is not None:
        properties |= {"enable-dla": 1, "use-dla-core": member.dla_core}
    return NvinferConfig(properties, parsing(model))


def _normalisation(model: VisionModel) -> Keys:
    """nvinfer computes `net-scale-factor * (pixel - offsets[channel])`."""
    image = model.image
    if len(set(image.std)) > 1:
        raise InputError(
            f"nvinfer has one scale for all channels, but its `std` is {list(image.std)}. Put the division "
            f"into the ONNX graph, or set `std: {sum(image.std) / len(image.std):.3g}` and check the task's "
            "metric on labels"
        )
    if image.color == "gray" and model.channels == 3:
        raise InputError(
            "nvinfer cannot repeat a gray picture over 3 channels. Export the ONNX file with one channel"
        )
    means = image.mean if len(image.mean) == model.channels else image.mean[:1] * model.channels
    return {
        "model-color-format": _COLOR_FORMATS["gray" if model.channels == 1 else image.color],
        "net-scale-factor": f"{1 / (image.scale * image.std[0]):.10g}",
        "offsets": ";".join(f"{mean * image.scale:.10g}" for mean in means),
    }


def _resizing(model: VisionModel) -> Keys:
    image = model.image
    pads = image.resize.startswith("letterbox")
    if image.resize == "crop":
        model.warnings.append(
            "nvinfer cannot cut out the centre, so it will stretch, and its accuracy may differ. Crop before "
            "nvinfer, or set `resize: stretch` in its `image` to judge it as it will run"
        )
    if pads and image.pad:
        model.warnings.append(
            f"nvinfer pads with black instead of {image.pad}, so its accuracy may differ. Set `pad: 0` in "
            "its `image` to judge it as it will run"
        )
    keys: Keys = {
        "maintain-aspect-ratio": int(pads),
        "symmetric-padding": int(image.resize == "letterbox"),
        "scaling-filter": _SCALING_FILTERS[image.interpolation],
    }
    if image.interpolation in ("cubic", "area"):
        keys["scaling-compute-hw"] = 1  # the GPU: on a Jetson's VIC, those numbers stand for other filters
    return keys


def _require_room(folder: Path, model: VisionModel, labels: str) -> None:
    """Only the model's own earlier export for nvinfer may be replaced."""
    require_free(folder, RECORD)
    engine, own = inside(folder, model.member.engine), nvinfer_config(model.name)
    if engine.is_file() and read_header(engine).metadata is not None:
        raise InputError(f"{engine} is an engine for Ultralytics. Give --out another folder.")
    if not labels or read_or_empty(folder / LABELS) in (b"", labels.encode()):
        return
    readers = [path.name for path in folder.glob(nvinfer_config("*")) if LABELS.encode() in path.read_bytes()]
    if readers != [own]:
        raise InputError(
            f"{folder / LABELS} does not belong to {model.name} alone, and would be replaced. "
            "Give --out a folder for each model."
        )
