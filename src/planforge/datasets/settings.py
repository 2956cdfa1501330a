"""The project file's `datasets` entries, and the `image` section of a model's input."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BeforeValidator, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from planforge.locations import PathOrUrl
from planforge.settings import AnyCase, Count, OneOrMore, Settings

_SPELLINGS = {"grey": "gray", "center_crop": "crop", "centre_crop": "crop"}


def _respelled(value: Any) -> Any:
    return _SPELLINGS.get(plain := value.replace("-", "_"), plain) if isinstance(value, str) else value


_AnySpelling = BeforeValidator(_respelled)
_Finite = Annotated[float, Field(allow_inf_nan=False)]
_Positive = Annotated[_Finite, Field(gt=0)]
_Fraction = Annotated[float, Field(ge=0, le=1)]


class DatasetSettings(Settings):
    """Samples to calibrate or validate on: images, .npy files, .npz files keyed by input name, or text."""

    path: PathOrUrl | Annotated[dict[str, PathOrUrl], Field(min_length=1)]
    """A folder, a list file or a data.yaml, by path or URL. Or a folder or list per input, paired by stem."""
    samples: Count = 500
    """The most samples to use. They are spread evenly across the whole dataset."""
    share: tuple[_Fraction, _Fraction] | None = None
    """A part of the samples, picked by a hash of each name: [0, 0.2] and [0.2, 1] have none in common."""
    classes: tuple[str, ...] | None = None
    """The class folders in the order of the model's outputs. The default is all of them, sorted by name."""
    labels: PathOrUrl | None = None
    """A COCO JSON file, or a folder with a YOLO .txt file or a mask for each picture."""
    split: str = "val"
    """The split to use, if `path` is an Ultralytics data.yaml."""
    tokenizer: PathOrUrl | None = None
    """A tokenizer.json, or its folder. `path` then has a sentence on each line, or is a CoNLL file."""

    @property
    def data_yaml(self) -> Path | None:
        is_yaml = isinstance(self.path, Path) and self.path.suffix.lower() in (".yaml", ".yml")
        return cast(Path, self.path) if is_yaml else None

    @model_validator(mode="after")
    def _has_one_kind_of_labels(self) -> Self:
        if self.tokenizer and (self.data_yaml or not isinstance(self.path, Path)):
            raise ValueError("with a `tokenizer`, `path` is one text file, which fills all inputs")
        if self.tokenizer and (self.labels or self.classes):
            raise ValueError(
                "sentences are labelled by a CoNLL file as the `path`, and a model's tags go under its "
                f"`task`; remove `{'labels' if self.labels else 'classes'}`"
            )
        if "split" in self.model_fields_set and not self.data_yaml:
            raise ValueError("`split` chooses from a data.yaml; name one as the `path`, or remove `split`")
        if self.labels and self.data_yaml:
            raise ValueError("a data.yaml brings its own labels; remove `labels`")
        if self.classes and (self.labels or self.data_yaml):
            raise ValueError("a dataset's `classes` are folders; a model's go under its `task`")
        return self

    @model_validator(mode="after")
    def _share_ascends(self) -> Self:
        if self.share and self.share[0] >= self.share[1]:
            raise ValueError("`share` runs from its first number to its second; write it like [0.2, 1]")
        return self


class ImageSettings(Settings):
    """How a picture becomes an input: resized, then `(pixel / scale - mean) / std`."""

    color: Annotated[Literal["rgb", "bgr", "gray"], _AnySpelling, AnyCase] = "rgb"
    """The order of the channels. An input with one channel is always gray."""
    resize: Annotated[
        Literal["stretch", "letterbox", "letterbox_top_left", "crop"], _AnySpelling, AnyCase
    ] = "stretch"
    """Stretch to the input's size, fit inside it in its centre or top left corner, or cut the centre out."""
    interpolation: Annotated[Literal["linear", "area", "cubic", "nearest"], AnyCase] = "linear"
    """OpenCV's resampling filter."""
    pad: Annotated[int, Field(ge=0, le=255)] = 114
    """The pixel value of a letterbox's borders."""
    crop_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """How much of the largest possible centre crop to keep; 0.875 is usual for ImageNet."""
    scale: _Positive = 255.0
    """What pixels are divided by. At 255, a 16-bit picture is first brought to the range 0 to 255."""
    mean: Annotated[tuple[_Finite, ...], Field(min_length=1), OneOrMore] = (0.0,)
    """Subtracted after scaling: one value, or one per channel in the order of `color`."""
    std: Annotated[tuple[_Positive, ...], Field(min_length=1), OneOrMore] = (1.0,)
    """What the result is divided by: one value, or one per channel."""
    in_engine: bool = False
    """The engine normalises, and takes uint8 [N, H, W, C] pixels in BGR, as OpenCV reads them."""

    @model_serializer(mode="wrap")
    def _as_recorded(self, write: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A release's ID covers this, and must not change with a setting at its default."""
        return {key: value for key, value in write(self).items() if key != "in_engine" or value}

    def __str__(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return f"color {self.color}, resize {self.resize}, scale {self.scale:g}, mean {mean}, std {std}"

    @model_validator(mode="after")
    def _plausible(self) -> Self:
        """The reference gets the same inputs as the engine, so no gate would notice these slips."""
        if self.scale < 1:
            raise ValueError(f"pixels are divided by `scale`, not multiplied; write {1 / self.scale:.6g}")
        if max(self.mean) > (255 if 1 < self.scale <= 255 else 65535) / self.scale:
            raise ValueError(
                f"`mean` is above any pixel once that is divided by {self.scale:g}; "
                "for a mean in pixels, set `scale: 1`"
            )
        return self
