"""From `--images` and `--labels` to a calibration set and a validation set with no sample in common."""

import os
import sys
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from planforge.datasets.formats import PICTURES, SENTENCES
from planforge.datasets.labels.data_yaml import read_data_yaml
from planforge.datasets.labels.files import LabelFiles, find_labels
from planforge.datasets.listing import (
    ONLY_FILE,
    Sample,
    list_samples,
    numbered_as,
    share_position,
    sources_of,
)
from planforge.datasets.sentences import summarise_text
from planforge.datasets.settings import DatasetSettings
from planforge.datasets.sources import read_source
from planforge.runtime.errors import InputError

_CALIBRATION_SAMPLES: int = DatasetSettings.model_fields["samples"].default
_BY_NAME = "a hash of each file's name, so a new photo moves no other"


@dataclass(frozen=True)
class Data:
    """All samples of one dataset."""

    name: str
    settings: DatasetSettings
    samples: tuple[Sample, ...]
    labels: LabelFiles | None
    folders: tuple[str, ...] = ()
    """The class folders, sorted."""
    has_class_numbers: bool = False

    @property
    def is_pictures(self) -> bool:
        return self.samples[0].format is PICTURES

    @property
    def is_text(self) -> bool:
        return self.samples[0].format is SENTENCES

    @property
    def files(self) -> set[str]:
        return {os.path.realpath(sample.files[ONLY_FILE]) for sample in self.samples}

    def numbered_as(self, classes: tuple[str, ...]) -> "Data":
        return replace(self, samples=numbered_as(classes, self.samples, is_ordered=False))

    def changed(self, name: str, **settings: Any) -> "Data":
        return read_data(name, self.settings.model_copy(update=settings))


@dataclass(frozen=True)
class Splits:
    calibration: Data
    validation: Data | None = None
    """None if samples are to be held out of calibration."""
    source: str = ""
    warnings: tuple[str, ...] = ()


def read_data(name: str, settings: DatasetSettings) -> Data:
    samples = list_samples(name, settings.model_copy(update={"samples": sys.maxsize}))
    if settings.tokenizer and isinstance(text := settings.path, Path):
        tags = summarise_text(text).tags
        return Data(name, settings, samples, LabelFiles("CoNLL", text, tags=tags) if tags else None)
    labels = find_labels(settings, [sample.name for sample in samples])
    data = Data(name, settings, samples, None if labels and labels.is_empty else labels)
    if all(sample.class_index is None for sample in samples):
        return data
    source = sources_of(settings)[ONLY_FILE]
    if source.numbers:
        return replace(data, has_class_numbers=True)
    return replace(data, folders=tuple(source.classes()))


def given_data(images: Path | None, labels: Path | None) -> Data | None:
    """The folder with its labels, or a data.yaml's split `val`."""
    if images and labels and _is_data_yaml(images) and images.resolve() != labels.resolve():
        raise InputError(f"{images} brings its own labels; leave out --labels")
    for path in (labels, images):
        if path and _is_data_yaml(path):
            data = read_data("validation", DatasetSettings(path=path))
            if labels and not data.labels:
                read_data_yaml(path).read_labels()  # its error says where they belong
            return data
    if labels and not labels.exists():
        raise InputError(f"the labels {labels} do not exist; correct --labels")
    if labels and not images:
        raise InputError(f"{labels} needs the pictures that it labels; name their folder with --images")
    return read_data("calibration", DatasetSettings(path=images, labels=labels)) if images else None


def given_text(images: Path | None, labels: Path | None, tokenizer: Path | None) -> Data | None:
    """For a model that takes tokens: the CoNLL file, or else the sentences. None if it is given arrays."""
    if not (text := labels or images) or (not labels and _holds_samples(text)):
        return None
    if not tokenizer:
        raise InputError(f"{text} needs the model's tokenizer.json; put that beside the ONNX file")
    data = read_data(
        "validation" if labels else "calibration", DatasetSettings(path=text, tokenizer=tokenizer)
    )
    if labels and not data.labels:
        raise InputError(f"{labels} has no tags; give --labels a CoNLL file, and plain sentences to --images")
    return data


def split(data: Data, images: Path | None, labelled: bool) -> Splits:
    if data.is_text and images and os.path.realpath(images) not in data.files:
        return Splits(data.changed("calibration", path=images), _using_all(data), "--images and --labels")
    if not data.settings.data_yaml:
        return _shares(data, labelled)
    try:
        train, why = data.changed("calibration", split="train"), "its split `train` has photos of `val`"
    except InputError as error:
        train, why = None, str(error)
    judged, warnings = data.files, []
    if images and not _is_data_yaml(images):
        own = read_data("calibration", DatasetSettings(path=images))
        if own.files & judged:
            warnings.append(f"{images} has photos of the split `val`, so only the data.yaml is used")
        elif not train or own.files != train.files:
            return Splits(own, _using_all(data), "--images, and the data.yaml's split `val`")
    if train and not train.files & judged:
        return Splits(train, _using_all(data), "the data.yaml's splits `train` and `val`", tuple(warnings))
    warnings.append(f"calibration takes a share of the data.yaml's split `val`, since {why}")
    return replace(_shares(data, labelled), warnings=tuple(warnings))


def _shares(data: Data, labelled: bool) -> Splits:
    """A metric on labels needs many samples, and calibration few. An estimate needs fewer than either."""
    total = len(data.samples)
    if total < 2 or not (data.is_pictures or data.is_text):
        return Splits(data)
    quarter = max(min(total // 4, _CALIBRATION_SAMPLES), 1)
    first = quarter if labelled else total - quarter
    names = range(total) if data.is_text else [sample.name for sample in data.samples]
    below, above = sorted(map(share_position, names))[first - 1 : first + 1]
    cut = next(cut for digits in count(1) if below < (cut := round((below + above) / 2, digits)) <= above)
    validation = data.changed("validation", share=(cut, 1.0))
    # One file holds both shares' labels. In the engine's key and lineage, it would bring validation's too.
    labels = None if data.labels and data.labels.format == "COCO JSON" else data.settings.labels
    return Splits(
        data.changed("calibration", share=(0.0, cut), labels=labels),
        _using_all(validation) if labelled else validation,
        "a hash of each sentence's number" if data.is_text else _BY_NAME,
    )


def _using_all(data: Data) -> Data:
    """With room for more."""
    samples = max(10 ** len(str(len(data.samples))), _CALIBRATION_SAMPLES)
    return replace(data, settings=data.settings.model_copy(update={"samples": samples}))


def _holds_samples(path: Path) -> bool:
    """A text file may be a list of arrays."""
    try:
        return not path.is_file() or bool(read_source(path))
    except InputError:
        return False


def _is_data_yaml(path: Path) -> bool:
    return DatasetSettings(path=path).data_yaml is not None
