"""Which files make up a dataset, and which of them are used. No sample is opened here.

Every `planforge build` lists its datasets, so paths stay strings: pathlib would take most of the time.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from planforge.datasets.formats import BY_SUFFIX, PICTURES, SENTENCES, SampleFormat, format_of
from planforge.datasets.labels.classes import indices_by_name, why_not_by_order
from planforge.datasets.labels.data_yaml import read_data_yaml
from planforge.datasets.sentences import TextSummary, summarise_text
from planforge.datasets.settings import DatasetSettings
from planforge.datasets.sources import SampleSource, read_source, some_of
from planforge.runtime.errors import InputError

Item = TypeVar("Item")
Name = TypeVar("Name", str, int)

ONLY_FILE = ""
"""The key in `Sample.files` of a sample that is one file, rather than a file per input."""
TOKENIZER = "tokenizer"
"""The key of a sentence's tokenizer, beside `ONLY_FILE` for its text file."""


@dataclass(frozen=True)
class Sample:
    name: str
    """Relative to the dataset, so that it survives a move."""
    files: dict[str, str]
    """Absolute paths by input name, or under `ONLY_FILE`."""
    class_index: int | None = None
    """Its class's index among all of the dataset's classes, including those with no sample in use."""
    row: int | None = None
    """Its index in a file that stacks many samples, or holds many sentences."""
    label_problem: str | None = None
    """What is wrong with the labels of its dataset as a whole."""
    size: tuple[int, int] | None = field(default=None, compare=False)
    """A picture's own height and width, once it has been read."""
    class_folder: str | None = field(default=None, compare=False)
    """The folder that gave it its `class_index`."""

    @property
    def format(self) -> SampleFormat:
        if ONLY_FILE in self.files and TOKENIZER in self.files:
            return SENTENCES
        formats = [format_of(file) for file in self.files.values()]
        return PICTURES if PICTURES in formats else formats[0]


FeedSamples = tuple[Sample | None, ...]
"""The sample in each row of a feed's batch. None stands for a row that only fills the batch up."""


@dataclass(frozen=True)
class Pool:
    """All that a dataset's samples are picked from, and the settings that pick them."""

    count: int
    """Of its samples' files, or of its sentences."""
    names: str
    """A digest of the files' names."""
    samples: int
    share: tuple[float, float] | None

    @classmethod
    def of(cls, names: Sequence[str] | range, settings: DatasetSettings) -> "Pool":
        joined = "" if isinstance(names, range) else "\0".join(names)
        digest = hashlib.sha256(os.fsencode(joined)).hexdigest()
        return cls(len(names), digest, settings.samples, settings.share)


def list_samples(name: str, settings: DatasetSettings) -> tuple[Sample, ...]:
    """The samples that dataset `name` contributes, sorted by name."""
    return list_dataset(name, settings, summarise_text)[0]


def list_dataset(
    name: str, settings: DatasetSettings, summarise: Callable[[Path], TextSummary]
) -> tuple[tuple[Sample, ...], Pool]:
    """Its samples, and what they were picked from. `summarise` may remember its answers."""
    try:
        if settings.tokenizer and isinstance(settings.path, Path):
            files = _text_files(settings.path, settings.tokenizer)
            sentences = range(summarise(settings.path).sentences)
            rows = spread(in_share(sentences, settings.share), settings.samples)
            samples = tuple(Sample(settings.path.name, files, row=row) for row in rows)
            return samples, Pool.of(sentences, settings)
        return _picked(settings)
    except InputError as error:
        raise InputError(f"dataset {name}: {error}") from None


def spread(samples: Sequence[Item], count: int) -> tuple[Item, ...]:
    """At most `count` samples, at even steps, so that every part of a sorted tree gets its share."""
    count = min(count, len(samples))
    return tuple(samples[step * len(samples) // count] for step in range(count))


def share_position(name: str | int) -> float:
    """Where a sample lies from 0 to 1. Only its name or number counts, so adding samples moves no other."""
    return int.from_bytes(hashlib.sha256(os.fsencode(str(name))).digest()[:6]) / 2**48


def in_share(names: Sequence[Name], share: tuple[float, float] | None) -> Sequence[Name]:
    if not share:
        return names
    if not (inside := [name for name in names if share[0] <= share_position(name) < share[1]]):
        raise InputError(f"none of its {len(names)} samples falls in its `share`; widen that, or add samples")
    return inside


def hold_out(samples: Sequence[Item]) -> tuple[tuple[Item, ...], tuple[Item, ...]]:
    """Split into calibration and validation samples. A lone sample leaves nothing to validate on.

    A tenth is held out, or up to a quarter of a small set, where a tenth would be too few to judge by.
    """
    total = len(samples)
    count = max(total // 10, min(total // 4, 8), min(total - 1, 1))
    held = {total - 1 - index for index in spread(range(total), count)}
    return (
        tuple(sample for index, sample in enumerate(samples) if index not in held),
        tuple(samples[index] for index in sorted(held)),
    )


def numbered_as(model: Sequence[str], samples: Sequence[Sample], is_ordered: bool) -> tuple[Sample, ...]:
    """A classifier's samples with the model's index for each class folder, or else with a `label_problem`.

    `is_ordered`: the dataset's own `classes` give an order, which stands unless the names all match.
    """
    folders = {
        each.class_index: each.class_folder
        for each in samples
        if each.class_index is not None and each.class_folder
    }
    named = indices_by_name(folders, model)
    if named and len(named) == len(folders):
        return tuple(replace(each, class_index=named.get(each.class_index or 0)) for each in samples)
    if is_ordered or not (why := why_not_by_order(folders, model, folders, {key: key for key in folders})):
        return tuple(samples)
    return tuple(replace(each, class_index=None, label_problem=f"the dataset {why}") for each in samples)


def sources_of(settings: DatasetSettings) -> dict[str, SampleSource]:
    """All of a dataset's files, by input name or under `ONLY_FILE`."""
    if settings.tokenizer and isinstance(text := settings.path, Path):
        return {ONLY_FILE: SampleSource(text, {text.name: str(text.absolute())}, listed=True)}
    if path := settings.data_yaml:
        return {ONLY_FILE: SampleSource(path, read_data_yaml(path, settings.split).pictures, listed=True)}
    paths = {ONLY_FILE: settings.path} if isinstance(settings.path, Path) else settings.path
    return {key: read_source(path) for key, path in sorted(paths.items())}


def _text_files(text: Path, tokenizer: Path) -> dict[str, str]:
    if not text.is_file() or text.name.lower().endswith(tuple(BY_SUFFIX)):
        raise InputError(
            f"{text} {'is not a text file' if text.exists() else 'does not exist'}; with a `tokenizer`, "
            "name a file with a sentence on each line, or a CoNLL file"
        )
    tokenizer = tokenizer / "tokenizer.json" if tokenizer.is_dir() else tokenizer
    if not tokenizer.is_file():
        raise InputError(
            f"the tokenizer {tokenizer} does not exist, and none is downloaded; name the file that "
            "`AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)` writes"
        )
    return {ONLY_FILE: str(text.absolute()), TOKENIZER: str(tokenizer.absolute())}


def _picked(settings: DatasetSettings) -> tuple[tuple[Sample, ...], Pool]:
    sources = sources_of(settings)
    first_key, first = next(iter(sources.items()))
    files = {ONLY_FILE: first.files} if first_key == ONLY_FILE else _paired(sources)
    by_layout = not (settings.labels or settings.data_yaml)
    classes, problem = (
        (_class_indices(first, settings.classes), first.label_problem) if by_layout else ({}, None)
    )
    names, samples = sorted(files[first_key]), []
    for name in spread(in_share(names, settings.share), settings.samples):
        label = first.label_of(name) if classes else None
        chosen = {key: _existing(found[name], sources[key]) for key, found in files.items()}
        index, folder = None if label is None else classes[label], None if first.numbers else label
        samples.append(Sample(name, chosen, index, label_problem=problem, class_folder=folder))
    return tuple(samples), Pool.of(names, settings)


def _existing(file: str, source: SampleSource) -> str:
    if source.listed and not os.path.isfile(file):  # noqa: PTH113
        raise InputError(f"{source.path} lists {file}, which does not exist; correct or remove that line")
    return file


def _paired(sources: Mapping[str, SampleSource]) -> dict[str, dict[str, str]]:
    files = {key: _by_stem(source) for key, source in sources.items()}
    stems = set[str]().union(*files.values())
    for key, found in files.items():
        if lacking := stems - found.keys():
            raise InputError(
                f"{sources[key].path} has no picture for {len(lacking)} of {len(stems)} stems "
                f"({some_of(lacking)}). Inputs are paired by file stem: add those or remove their partners"
            )
    return files


def _by_stem(source: SampleSource) -> dict[str, str]:
    files: dict[str, str] = {}
    for name, file in source.files.items():
        if not (found := format_of(name)).one_input:
            raise InputError(
                f"{source.path} holds {found.title}, but a path per input is for pictures and .npy files; "
                "put all inputs of a sample into one .npz file and give a single path"
            )
        if (other := files.setdefault(name.rpartition(".")[0], file)) != file:
            raise InputError(f"{other} and {file} have the same stem, so they cannot be paired; remove one")
    return files


def _class_indices(source: SampleSource, order: Iterable[str] | None) -> dict[str, int]:
    if order is None:
        return source.classes()
    indices = {label: index for index, label in enumerate(order)}
    if strays := [name for name in source.files if source.label_of(name) not in indices]:
        raise InputError(
            f"{len(strays)} files belong to none of its `classes` ({some_of(strays)}); "
            "add their folders to `classes`, or move the files"
        )
    return indices
