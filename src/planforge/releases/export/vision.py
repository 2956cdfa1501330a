"""A released model as a vision framework must know it: its picture input, task, head and classes.

All of it comes from the release, never from the project's files as they are today.
"""

from contextlib import suppress
from dataclasses import dataclass, field

from planforge.datasets.formats import PICTURES, format_of
from planforge.datasets.inputs import Input
from planforge.datasets.settings import ImageSettings
from planforge.graph.metadata import YoloMetadata
from planforge.planning.planner import Planner
from planforge.releases.release import Member
from planforge.releases.tasks import class_names_of
from planforge.runtime.decoding.heads import (
    DETECTIONS,
    HEADS,
    Detector,
    Fit,
    Size,
    choose_head,
    fitting_heads,
)
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.messages import TensorSpec
from planforge.steps.engine import graph_id
from planforge.store.store import Store
from planforge.tasks.settings import TaskSettings

_MOST_FINAL_BOXES = 1000


@dataclass
class VisionModel:
    name: str
    member: Member
    metadata: YoloMetadata
    picture: Input
    """Its only input, with the shapes of the first profile."""
    classes: tuple[str, ...]
    task: str | None = None
    """One of planforge's, or another that the metadata names, such as pose."""
    fit: Fit | None = None
    why_no_head: str = ""
    """For a detector that has no `fit`."""
    image: ImageSettings = field(default_factory=ImageSettings)
    warnings: list[str] = field(default_factory=list)

    @property
    def size(self) -> Size:
        return self.picture.picture_size(self.picture.range.opt)

    @property
    def channels(self) -> int:
        return self.picture.range.opt[self.picture.channel_axis or 0]

    @property
    def max_batch(self) -> int:
        return self.picture.range.max[0]

    @property
    def head(self) -> str | None:
        return self.fit.head if self.fit else None

    @property
    def has_final_boxes(self) -> bool:
        """Whether they need no NMS. DeepStream-Yolo exports the same six columns, but for every anchor."""
        if self.member.decodes:
            return not HEADS[self.member.decodes].needs_nms
        if self.head != "yolov10":
            return False
        rows = self.member.outputs[0].shape[1]
        return not isinstance(rows, int) or rows <= _MOST_FINAL_BOXES

    @property
    def settings(self) -> TaskSettings:
        """Its `task` without the `decode` function, or else a detector's defaults."""
        record = self.member.task or {"type": "detect"}
        return TaskSettings.model_validate({key: record[key] for key in record.keys() - {"decode"}})

    @property
    def ultralytics_resize(self) -> str:
        """How Ultralytics fits a picture to a model of this kind."""
        if self.task == "classify":
            return "crop" if self.size[0] == self.size[1] else "stretch"
        return "stretch" if self.task == "depth" or (self.head or "").startswith("rtdetr") else "letterbox"

    def require_classes(self, count: int | None) -> tuple[str, ...]:
        """Its class names, or numbered ones. `count` is how many classes the outputs show, if they do."""
        if self.classes and count not in (None, len(self.classes)):
            raise InputError(
                f"it has {len(self.classes)} class names, but scores {count} classes. "
                "Give the right ones as its task's `classes`"
            )
        if self.classes:
            return self.classes
        if not (count := count or self.settings.class_count):
            raise InputError("nothing tells how many classes it has. Give its task the `classes`")
        self.warnings.append(
            f"it has no class names, so they are written as class0 to class{count - 1}. "
            "Name them as its task's `classes`"
        )
        return tuple(f"class{index}" for index in range(count))


def describe(planner: Planner, name: str, member: Member) -> VisionModel:
    """Raises InputError unless the model takes a batch of pictures and nothing else."""
    entries = _released_metadata(planner, name, member) if member.metadata is None else member.metadata
    classes = member.classes or class_names_of(member.task, entries or {})
    model = VisionModel(name, member, YoloMetadata(entries or {}), _picture(member), classes)
    if entries is None:
        model.warnings.append(
            "the release did not record its ONNX metadata, and `gc` has freed its graph, so the metadata is "
            "left out. To carry it over, put the released ONNX file back, and export this ID again"
        )
    if len(member.profiles) > 1:
        model.warnings.append(
            f"only the first of its {len(member.profiles)} profiles will be used. Put the one you need first"
        )
    _read_task(model)
    _read_preprocessing(model, planner.store)
    return model


def score_count(output: TensorSpec) -> int | None:
    """The number of classes, if the output is [N, classes] floats, with any further sizes of one."""
    count, *rest = output.shape[1:] or (None,)
    is_scores = "float" in output.dtype and all(size == 1 for size in rest)
    return count if is_scores and isinstance(count, int) else None


def _released_metadata(planner: Planner, name: str, member: Member) -> dict[str, str] | None:
    """From the project's ONNX file if it is the very one that was released, or else the stored graph."""
    store = planner.store
    prepared = store.manifest(
        store.manifest(graph_id(store.manifest(member.engine_manifest))).parents["prepared"]
    )
    if name in planner.project.models:
        with suppress(PlanforgeError):
            source = planner.sources.model(name)
            if source.files["onnx"].sha256 == prepared.files["onnx"]:
                return source.signature.metadata
    if not all(map(store.holds, prepared.outputs.values())):
        return None
    from planforge.graph.io.files import load

    return dict(load(store.objects.path(prepared.outputs["graph"])).metadata_props)


def _picture(member: Member) -> Input:
    spec, *others = member.inputs
    if others:
        raise InputError(
            f"it has {len(member.inputs)} inputs ({', '.join(each.name for each in member.inputs)}), and "
            "only a picture can be fed. Export the ONNX file with the others as constants"
        )
    picture = Input(spec.name, spec.dtype, member.profiles[0][spec.name])
    if len(spec.shape) != 4 or picture.channel_axis is None:
        raise InputError(
            f"its input {spec.name!r} is {list(spec.shape)}, which is not a batch of pictures with 1 or 3 "
            "channels. Call it with planforge.Engine, or use `--format triton`"
        )
    sizes = [size for output in member.outputs for size in output.shape]
    if picture.range.min == picture.range.max and not all(isinstance(size, int) for size in sizes):
        raise InputError(
            "the size of an output depends on the picture, so no buffer can be made for it in advance. "
            "Export the ONNX file with a fixed number of rows"
        )
    return picture


def _read_task(model: VisionModel) -> None:
    member = model.member
    shapes = {
        output.name: [size if isinstance(size, int) else None for size in output.shape]
        for output in member.outputs
    }
    count = len(model.classes) or model.settings.class_count
    detector = Detector(shapes, model.size, count, model.metadata.entries)
    model.task = member.task["type"] if member.task else model.metadata.task
    if not model.task:
        if any(fit.typical or count for fit in fitting_heads(detector)):
            model.task = "detect"
        elif count and score_count(member.outputs[0]) == count:
            model.task = "classify"
        if model.task:
            model.warnings.append(
                f"it names no task, so {model.task} is assumed from the outputs' shapes. Give it a `task`"
            )
    if member.task and member.task.get("decode"):
        model.why_no_head = "only its `decode` function can read its outputs"
    elif member.decodes:
        model.fit = Fit("yolov10", (DETECTIONS,), None)  # whose layout it has
    elif model.task == "detect":
        try:
            model.fit = choose_head(detector, model.settings.head)
        except InputError as error:
            model.why_no_head = f"{error}, under its `task`"


def _read_preprocessing(model: VisionModel, store: Store) -> None:
    """A release records the defaults for an input with no `image` section, even if it never saw a picture."""
    recorded = model.member.preprocessing.get(model.picture.name, {})
    model.image = ImageSettings.model_validate({key: recorded[key] for key in recorded.keys() - {"channels"}})
    if model.image.model_dump() != ImageSettings().model_dump():
        return
    section = f"`inputs.{model.picture.name}.image`"
    follows_yolo = model.metadata.is_ultralytics or (model.metadata.is_yolo and model.task == "detect")
    if follows_yolo and not model.member.task:
        if model.image.resize != model.ultralytics_resize:
            model.image = model.image.model_copy(update={"resize": model.ultralytics_resize})
            model.warnings.append(
                f"by its ONNX metadata it is a YOLO, so YOLO's preprocessing is assumed ({model.image}) in "
                f"place of the defaults. State it under {section}, or give it a `task` to keep the defaults"
            )
    elif not (model.member.task and _judged_on_pictures(store, model.member)):
        model.warnings.append(
            f"it was not judged by a task on pictures, so the default preprocessing is assumed "
            f"({model.image}). If it wants another, state that under {section}"
        )


def _judged_on_pictures(store: Store, member: Member) -> bool:
    listings = map(store.records.get, store.manifest(member.check_manifest).datasets.values())
    return any(format_of(sample["name"]) is PICTURES for each in listings for sample in each["samples"])
