"""A model's section of the project file."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from planforge.accuracy.settings import TASK_GATES, AccuracySettings
from planforge.calibration.cache import Method
from planforge.datasets.inputs import ImageSize
from planforge.datasets.settings import ImageSettings
from planforge.locations import PathOrUrl
from planforge.precision.formats import (
    AUTO,
    WITH_QDQ,
    AskedPrecision,
    KeepFp16,
    Placement,
    Quantization,
    named_where,
)
from planforge.project.tuning import Tuning
from planforge.settings import (
    AnyCase,
    Count,
    DatasetName,
    Dimensions,
    Least,
    LeastDimensions,
    LocalPath,
    Name,
    OneOrMore,
    Settings,
    TargetName,
    also_written_as,
    require_among,
    short_for,
)
from planforge.tasks.settings import TaskSettings

Percentile = Annotated[float, Field(gt=50, le=100)]


class ShapeSettings(Settings):
    min: LeastDimensions
    """The smallest shape. A size may be 0."""
    opt: Dimensions
    """The shape to tune for."""
    max: Dimensions
    """The largest shape."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError("min, opt and max must have the same number of dimensions")
        for sizes in zip(self.min, self.opt, self.max, strict=True):
            _ascending(sizes)
        return self


def _ascending(sizes: tuple[int, int, int]) -> tuple[int, int, int]:
    if sorted(sizes) != list(sizes):
        raise ValueError(f"{list(sizes)} is out of order; give the least, the best and the greatest size")
    return sizes


def _fixed_shape(value: Any) -> Any:
    return dict.fromkeys(("min", "opt", "max"), value) if isinstance(value, list | tuple | str) else value


def _fixed_size(value: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) != 3:
        raise ValueError(f"expected one size or [min, opt, max], found {len(value)} sizes")
    return [value] * 3 if isinstance(value, int | str) else value


Shape = Annotated[ShapeSettings, also_written_as(ShapeSettings | list[int] | str, _fixed_shape)]
Extent = Annotated[
    tuple[Least, Count, Count],
    AfterValidator(_ascending),
    also_written_as(tuple[int, int, int] | int, _fixed_size),
]


def _flattened(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return [value]
    return [number for item in value for number in _flattened(item)]


Numbers = Annotated[
    tuple[Annotated[float, Field(allow_inf_nan=False)], ...],
    Field(min_length=1),
    also_written_as(float | list[Any], _flattened),
]


class ValueRange(Settings):
    min: Numbers
    """The smallest values."""
    opt: Numbers
    """The values to tune for, and to judge with."""
    max: Numbers
    """The largest values."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError("min, opt and max must have the same number of values")
        if not all(a <= b <= c for a, b, c in zip(self.min, self.opt, self.max, strict=True)):
            raise ValueError("the values are out of order; give the least, the best and the greatest")
        return self


def _fixed_value(value: Any) -> Any:
    if isinstance(value, str) and value not in get_args(ImageSize) and value[:1].isalpha():
        raise ValueError(f"expected numbers, {' or '.join(get_args(ImageSize))}, found {value!r}")
    is_whole = isinstance(value, dict | ValueRange) or value in get_args(ImageSize)
    return value if is_whole else dict.fromkeys(("min", "opt", "max"), value)


Value = Annotated[
    Annotated[ValueRange, Tag("<numbers>")] | Annotated[ImageSize, Tag("<size>")],
    Discriminator(lambda value: "<size>" if isinstance(value, str) else "<numbers>"),
    also_written_as(ValueRange | ImageSize | float | list[Any], _fixed_value),
]


class InputSettings(Settings):
    shape: Shape | None = None
    """A fixed shape, or {min, opt, max}. It wins over `profiles`."""
    image: ImageSettings | None = None
    """How a picture becomes this input."""
    value: Value | None = None
    """Used when samples have no array for this input: numbers, {min, opt, max} of them, or `image_size`."""


class Shapes(Settings):
    inputs: dict[str, InputSettings] = Field(default_factory=dict)
    """Shapes and preprocessing, by input name."""
    profiles: Annotated[tuple[dict[str, Extent], ...], OneOrMore] = ()
    """Optimisation profiles. Each gives [min, opt, max] by dimension name, or by `input[axis]`."""


class OverriddenShapes(Shapes):
    inherited: frozenset[str]
    """Inputs whose `shape` is the model's. A target's own `profiles` win over it on the axes they name."""


class CalibrationSettings(Settings):
    dataset: DatasetName | None = None
    """The samples to measure activations on."""
    method: Annotated[Literal[Method, "tensorrt"], AnyCase] = "entropy"
    """How ranges are chosen. `tensorrt` runs TensorRT's own calibrator on each target."""
    percentile: Percentile = 99.99
    """The share of values that the method `percentile` keeps in range."""
    cache: LocalPath | None = None
    """An existing TensorRT calibration cache to take the ranges from."""
    device: Annotated[Literal["auto", "cpu", "gpu"], AnyCase] = "auto"
    """Where statistics are gathered. `auto` takes a local GPU when that is quicker."""

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not (self.dataset or self.cache):
            raise ValueError("give a `dataset` to calibrate on, or a `cache` to import")
        if self.cache and "method" in self.model_fields_set:
            raise ValueError("an imported `cache` already holds its ranges; remove `method` or `cache`")
        _require_percentile_used(self)
        return self


class RangeSettings(Settings):
    method: Annotated[Method, AnyCase]
    """How this variant's ranges are chosen from the model's statistics."""
    percentile: Percentile = 99.99
    """The share of values that the method `percentile` keeps in range."""

    @model_validator(mode="after")
    def _uses_percentile(self) -> Self:
        _require_percentile_used(self)
        return self


def _require_percentile_used(settings: CalibrationSettings | RangeSettings) -> None:
    if "percentile" in settings.model_fields_set and settings.method != "percentile":
        raise ValueError(f"the method {settings.method} takes no `percentile`; add `method: percentile`")


class ValidationSettings(Settings):
    dataset: DatasetName
    """The samples to judge engines on."""
    outputs: LocalPath | None = None
    """A folder of expected outputs: per sample, an .npz file of the same stem, keyed by output name."""


class BenchmarkSettings(Settings):
    batch_sizes: Annotated[tuple[Count, ...], OneOrMore] = ()
    """Batch sizes to time, with the other dimensions at opt. Default: each profile's opt shape."""
    shapes: Annotated[tuple[dict[str, Dimensions], ...], OneOrMore] = ()
    """Whole shapes to time, by input name."""
    seconds: Annotated[float, Field(gt=0, le=3600)] = 3.0
    """The least time to measure each shape for."""


class OnTarget(Settings):
    on_target: str
    """The library's path on the target itself."""


def _library_form(value: Any) -> str:
    if isinstance(value, dict):
        return "<there>" if "on_target" in value else "<each>"
    return "<there>" if isinstance(value, OnTarget) else "<here>"


class PluginSettings(Settings):
    library: Annotated[
        Annotated[str, Tag("<here>")]
        | Annotated[OnTarget, Tag("<there>")]
        | Annotated[dict[TargetName, str | OnTarget], Tag("<each>")],
        Discriminator(_library_form),
    ]
    """A shared library, or one per target."""
    search_paths: Annotated[tuple[LocalPath, ...], OneOrMore] = ()
    """Folders to look for it in, after the project's own."""
    symbols: Annotated[tuple[str, ...], OneOrMore] = Field((), alias="register")
    """C functions that register its plugin creators. The first one that the library has is called."""


class Budget(Tuning):
    accuracy: AccuracySettings = AccuracySettings()
    """How far outputs may differ from the reference."""
    benchmark: BenchmarkSettings = BenchmarkSettings()
    """What to time."""


class TuneSettings(Settings):
    minutes: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 30.0
    """After this long, no further candidate is built."""


class Variant(Budget):
    precision: Annotated[AskedPrecision, AnyCase]
    """`auto` races candidates on the target. Default: the variant's name, if that is a precision."""
    tune: TuneSettings = TuneSettings()
    """How long `precision: auto` may take."""
    quantization: Annotated[Quantization, AnyCase] | None = None
    """Hand INT8 ranges over as Q/DQ nodes or as a cache. Default: a cache for DLA and `method: tensorrt`."""
    fp16: bool = True
    """Run in FP16 what does not run in INT8 or FP8."""
    calibration: RangeSettings | None = None
    """A calibration method for this variant alone. It reuses the model's statistics."""
    placement: Annotated[Placement, AnyCase] = "fused"
    """Put Q/DQ nodes wherever they keep the ops between two layers quantized, or only on layers' inputs."""
    keep_fp16: KeepFp16 = KeepFp16()
    """Layers that are not quantized."""

    @model_validator(mode="after")
    def _quantizes(self) -> Self:
        idle = sorted(
            self.model_fields_set & {"quantization", "fp16", "calibration", "placement", "keep_fp16"}
        )
        if idle and self.precision not in WITH_QDQ:
            quantized = named_where(lambda each: each.uses_qdq)
            raise ValueError(f"`{idle[0]}` applies to {quantized}, not to {self.precision}; remove it")
        if "tune" in self.model_fields_set and self.precision != AUTO:
            raise ValueError(f"`tune` applies to `precision: auto`, not to {self.precision}; remove it")
        return self


class Override(Budget, Shapes):
    variants: Annotated[tuple[str, ...], OneOrMore] | None = None
    """The variants to build on this target. Default: all."""


def _named_precisions(variants: Any) -> Any:
    if isinstance(variants, list | str):
        variants = dict.fromkeys(map(str, variants if isinstance(variants, list) else [variants]))
    if not isinstance(variants, dict):
        return variants
    return {
        name: {"precision": name} | (section or {})
        if name.lower() in get_args(AskedPrecision) and isinstance(section, dict | None)
        else section
        for name, section in variants.items()
    }


def _asset_path(path: str) -> str:
    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)*", path, re.ASCII):
        raise ValueError(f"{path!r} is no asset key; write its parts with slashes, as in training/detector")
    return path


AssetPath = Annotated[str, AfterValidator(_asset_path)]


class Model(Budget, Shapes):
    onnx: PathOrUrl
    """The model, by path or URL. Its external data lies beside it."""
    upstream: Annotated[tuple[AssetPath, ...], OneOrMore] = ()
    """The Dagster assets that the ONNX file comes from, as in `training/detector`."""
    task: Annotated[TaskSettings, short_for("type", TaskSettings)] | None = None
    """What it is for. Its engines are then judged by that task's metric, and not by decibels."""
    targets: Annotated[tuple[TargetName, ...], Field(min_length=1), OneOrMore] | None = None
    """Where to build it. Default: on all targets."""
    calibration: CalibrationSettings | None = None
    """Where activation ranges come from. INT8 and FP8 need them, and FP16 is safer with them."""
    validation: ValidationSettings | None = None
    """What engines are judged on. Default: samples held out of calibration, else generated inputs."""
    plugins: Annotated[tuple[PluginSettings, ...], OneOrMore] = ()
    """Libraries that implement its custom ops."""
    variants: Annotated[
        dict[Name, Variant],
        Field(min_length=1),
        also_written_as(dict[str, Variant] | list[AskedPrecision], _named_precisions),
    ] = Field(default_factory=lambda: {"fp16": Variant(precision="fp16")})
    """The engines to build from it. Default: one FP16 engine."""
    overrides: dict[TargetName, Override] = Field(default_factory=dict)
    """Settings that differ on a target, by the target's name."""

    @field_validator("variants")
    @classmethod
    def _leave_candidates_their_names(cls, variants: dict[str, Variant]) -> dict[str, Variant]:
        for auto in (name for name, variant in variants.items() if variant.precision == AUTO):
            if taken := [name for name in variants if name.startswith(f"{auto}.")]:
                raise ValueError(f"names like {taken[0]!r} are for the candidates of {auto}; rename it")
        return variants

    @field_validator("overrides")
    @classmethod
    def _name_own_variants(cls, overrides: dict[str, Override], info: ValidationInfo) -> dict[str, Override]:
        if "variants" in info.data:
            for override in overrides.values():
                for name in override.variants or ():
                    require_among(name, info.data["variants"], "variant")
        return overrides

    @model_validator(mode="after")
    def _gates_fit_the_task(self) -> Self:
        kind = self.task.type if self.task else None
        budgets: list[Budget] = [self, *self.variants.values(), *self.overrides.values()]
        for budget in budgets:
            gates = {gate for gate, limit in budget.accuracy if limit is not None}
            if not kind and (idle := sorted(gates.intersection(TASK_GATES))):
                raise ValueError(f"`{idle[0]}` needs the model's `task`; add one, such as `task: detect`")
            if "max_lost_boxes" in gates and kind != "detect":
                raise ValueError(f"`max_lost_boxes` applies to detect, not to {kind}; remove it")
            if "max_top1_drop" in gates and kind not in (None, "classify"):
                raise ValueError(f"`max_top1_drop` applies to classify, not to {kind}; use `max_task_drop`")
        return self
