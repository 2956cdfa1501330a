"""What a model's exporter says of it: in the ONNX file's metadata, or in Hugging Face's files beside it."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from planforge.datasets.settings import ImageSettings
from planforge.graph.metadata import YoloMetadata
from planforge.runtime.decoding.heads import Size, class_names
from planforge.runtime.errors import InputError
from planforge.runtime.files import read_text

Value = TypeVar("Value", covariant=True)

METADATA = "the ONNX file's metadata"
_CONFIG, _PREPROCESSOR = "config.json", "preprocessor_config.json"
FILES_BESIDE = (_CONFIG, _PREPROCESSOR, "tokenizer.json")
_ARCHITECTURES = {
    "ForObjectDetection": "detect",
    "ForImageClassification": "classify",
    "ForSequenceClassification": "classify",
    "ForSemanticSegmentation": "segment",
    "ForTokenClassification": "tokens",
}


@dataclass(frozen=True)
class Known(Generic[Value]):
    value: Value
    source: str
    """Completes "from ...", unless the value is assumed: then it says why it is likely."""
    assumed: bool = False

    @property
    def how(self) -> str:
        return f"ASSUMED: {self.source}" if self.assumed else f"from {self.source}"


def folders_beside(onnx: Path) -> tuple[str, ...]:
    """A repository on Hugging Face keeps its models in `onnx/`, and their other files above that."""
    return (".", "..") if onnx.absolute().parent.name == "onnx" else (".",)


class ExporterMetadata:
    """What the exporter recorded about a model. Whatever is missing or malformed is None."""

    def __init__(self, onnx: Path, metadata: Mapping[str, str]) -> None:
        self._onnx, self._yolo = onnx, YoloMetadata(metadata)
        self.is_yolo, self.is_ultralytics = self._yolo.is_yolo, self._yolo.is_ultralytics
        self.warnings: list[str] = []
        self._config, self._preprocessor = self._json(_CONFIG), self._json(_PREPROCESSOR)

    def beside(self, name: str) -> Path | None:
        folder = self._onnx.absolute().parent
        paths = (Path(os.path.normpath(folder / each / name)) for each in folders_beside(self._onnx))
        return next(filter(Path.is_file, paths), None)

    @property
    def task(self) -> Known[str] | None:
        """It may be one that planforge has no metric for."""
        if task := self._yolo.task:
            return Known(task, METADATA)
        named = str(self._config.get("architectures"))
        return next((Known(task, _CONFIG) for end, task in _ARCHITECTURES.items() if end in named), None)

    @property
    def classes(self) -> Known[tuple[str, ...]] | None:
        if names := class_names(self._yolo.entries):
            return Known(names, METADATA)
        with suppress(KeyError, TypeError):
            labels = self._config["id2label"]
            if names := tuple(str(labels[str(index)]) for index in range(len(labels))):
                return Known(names, _CONFIG)
        return None

    @property
    def size(self) -> Known[Size] | None:
        if size := _size(self._yolo.literal("imgsz")):
            return Known(size, METADATA)
        crops = self._preprocessor.get("do_center_crop")
        size = _size(self._preprocessor.get("crop_size" if crops else "size"))
        return Known(size, _PREPROCESSOR) if size else None

    @property
    def normalisation(self) -> Known[ImageSettings] | None:
        stated = self._preprocessor
        with suppress(KeyError, ValueError, TypeError, ZeroDivisionError):
            scale = 1 / stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 1
            mean, std = (stated["image_mean"], stated["image_std"]) if stated["do_normalize"] else (0, 1)
            image = ImageSettings.model_validate({"scale": round(scale, 3), "mean": mean, "std": std})
            return Known(image, _PREPROCESSOR)
        return None

    def _json(self, name: str) -> dict[str, Any]:
        if not (path := self.beside(name)):
            return {}
        try:
            content = json.loads(read_text(path))
        except (InputError, ValueError, RecursionError):
            self.warnings.append(f"{path} cannot be read as JSON, so nothing is taken from it")
            return {}
        return content if isinstance(content, dict) else {}


def _size(stated: Any) -> Size | None:
    if isinstance(stated, dict):
        stated = stated.get("height"), stated.get("width")
    sides = tuple(stated) if isinstance(stated, list | tuple) else (stated, stated)
    return sides if len(sides) == 2 and all(isinstance(side, int) and side > 0 for side in sides) else None
