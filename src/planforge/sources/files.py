"""The user's files as they are now: models and datasets, by digest."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from planforge import __version__
from planforge.datasets.formats import PICTURES, SENTENCES, format_of, rows_in
from planforge.datasets.inputs import Input
from planforge.datasets.labels.files import LabelFiles, find_labels
from planforge.datasets.listing import ONLY_FILE, Pool, Sample, hold_out, list_dataset, numbered_as, spread
from planforge.datasets.sentences import TextSummary, summarise_text
from planforge.graph.signature import Signature
from planforge.project.schema import ProjectSettings
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Shape
from planforge.sources.urls.downloads import Downloads
from planforge.sources.urls.uses import Purpose, dataset_uses, project_uses
from planforge.store.documents import digest_of, plain, typed
from planforge.store.hashes import HashedFile
from planforge.store.store import Store

Part = Literal["all", "kept", "held_out"]
Listing = dict[str, Any]

Value = TypeVar("Value")

ORIGINS = "origins"
"""In a dataset's listing, and among a manifest's details: the URLs of the files that were read, by digest."""


@dataclass(frozen=True)
class ModelSource:
    signature: Signature
    files: dict[str, HashedFile]
    """`onnx`, and `weights:NAME` for each file of external data."""


@dataclass(frozen=True, eq=False)
class Selection:
    """The samples of a dataset that a step reads."""

    dataset: str
    samples: tuple[Sample, ...]
    files: dict[str, HashedFile]
    """By path."""
    labelled: bool = False
    labels: LabelFiles | None = None
    label_files: dict[str, HashedFile] = field(default_factory=dict)
    """By their names in `labels`."""
    pool: Pool | None = None
    origins: Mapping[str, str] = field(default_factory=dict)
    """The URLs of downloaded files, by path. It may have other files' too."""

    @cached_property
    def listing(self) -> Listing:
        """The record that lineage keeps: each sample's name, class and digests. No key covers the rest."""
        labels = {name: file.sha256 for name, file in self.label_files.items()}
        origins = origins_of([*self.files.values(), *self.label_files.values()], self.origins)
        return {
            "dataset": self.dataset,
            **({ORIGINS: origins} if origins else {}),
            **({"labels": labels} if labels else {}),
            **({"pool": plain(self.pool)} if self.pool else {}),
            "samples": [
                {
                    "name": sample.name,
                    "class": sample.class_index if self.labelled else None,
                    "files": {key: self.files[path].sha256 for key, path in sample.files.items()},
                    **({} if sample.row is None else {"row": sample.row}),
                }
                for sample in self.samples
            ],
        }

    @cached_property
    def digest(self) -> str:
        return contents_digest(self.listing)

    @cached_property
    def contents(self) -> set[str]:
        """Each sample, whatever its name and label."""
        return set(map(_contents, self.listing["samples"]))

    @property
    def is_pictures(self) -> bool:
        return all(sample.format is PICTURES for sample in self.samples[:1])

    @property
    def is_text(self) -> bool:
        return any(sample.format is SENTENCES for sample in self.samples[:1])

    @property
    def has_sound_labels(self) -> bool:
        """Without a class 0, they may be counted from 1."""
        return any(sample.class_index == 0 and not sample.label_problem for sample in self.samples)

    def narrowed(self, count: int) -> "Selection":
        return self._with(spread(self.samples, count), self.labelled)

    def _with(self, samples: Sequence[Sample], labelled: bool) -> "Selection":
        files = {path: self.files[path] for sample in samples for path in sample.files.values()}
        return Selection(self.dataset, tuple(samples), files, labelled, pool=self.pool, origins=self.origins)


def origins_of(files: Iterable[HashedFile], by_path: Mapping[str, str]) -> dict[str, str]:
    """The URLs of those that were downloaded, by digest."""
    return {file.sha256: by_path[file.path] for file in files if file.path in by_path} if by_path else {}


def contents_digest(listing: Listing) -> str:
    """A digest that order plays no part in. Nor do names, unless label files refer to them."""
    if "labels" in listing:
        return digest_of([listing["samples"], listing["labels"]])
    return digest_of(sorted(f"{sample['class']} {_contents(sample)}" for sample in listing["samples"]))


def _contents(sample: dict[str, Any]) -> str:
    return f"{sorted(sample['files'].items())}{sample.get('row', '')}"


class Sources:
    """Each file is looked at once, so all steps agree on what it holds. Only `save` and `downloads` write."""

    def __init__(self, project: ProjectSettings, store: Store) -> None:
        self._project = project
        self._store = store
        self._files: dict[str, HashedFile] = {}
        self._models: dict[str, ModelSource] = {}
        self._selections: dict[tuple[Any, ...], Selection] = {}
        self._unsaved: dict[str, Any] = {}
        self.downloads = Downloads(store, project_uses(project))
        self.origins: dict[str, str] = {}
        """The URL of each downloaded file that was looked at, by path."""

    def file(self, path: Path | str, what: str) -> HashedFile:
        path = str(path)
        if path not in self._files:
            try:
                self._files[path] = self._store.hashes.hash(path)
            except FileNotFoundError:
                raise InputError(f"{what} {path} does not exist; put it there, or correct its path") from None
            except OSError as error:
                raise InputError(
                    f"{what} {path} cannot be read: {error.strerror}; name a readable file"
                ) from None
            if origin := self.downloads.origin(path):
                self.origins[path] = origin
        return self._files[path]

    def model(self, name: str) -> ModelSource:
        if name not in self._models:
            path = self._project.models[name].onnx
            self.downloads.require([(path, Purpose("model"))])
            with self.downloads.naming_urls():
                onnx = self.file(path, "the model")
                signature = self._signature(onnx)
                weights = {
                    f"weights:{location}": self.file(path.parent / location, "the external data")
                    for location in signature.external_files
                }
            self._models[name] = ModelSource(signature, {"onnx": onnx, **weights})
        return self._models[name]

    def dataset(
        self,
        name: str,
        part: Part = "all",
        labelled: bool = False,
        inputs: tuple[Input, ...] = (),
        batched: bool = False,
        classes: tuple[str, ...] = (),
    ) -> Selection:
        """With a model's `inputs`, files that stack samples give one for each row.

        `batched`: they have a batch axis. `classes`: a classifier's, by which class folders are numbered.
        """
        if inputs and (self.dataset(name).is_pictures or self.dataset(name).is_text):
            inputs, batched = (), False
        place = (name, part, labelled, inputs, batched, classes)
        if place not in self._selections:
            self.downloads.require(dataset_uses(self._project.datasets[name]))
            with self.downloads.naming_urls():
                self._selections[place] = self._select(*place)
        return self._selections[place]

    def expected_outputs(self, folder: Path, inputs: Selection) -> Selection:
        """The file of expected outputs that goes with each sample, beside its inputs: the pairing counts."""
        stems = {sample.name: Path(sample.name) for sample in inputs.samples}
        paths = {name: str(folder / stem.with_suffix(".npz")) for name, stem in stems.items()}
        samples = tuple(
            Sample(
                each.name,
                {ONLY_FILE: paths[each.name]} | {f"for {k}": v for k, v in each.files.items()},
                row=each.row,
            )
            for each in inputs.samples
        )
        files = {path: self.file(path, "the expected output") for path in paths.values()}
        name = f"{inputs.dataset} (expected outputs)"
        return Selection(name, samples, files | inputs.files, pool=inputs.pool, origins=self.origins)

    def has_deep_pictures(self, selection: Selection) -> bool:
        """Whether a few of its samples, spread over it, have more than 8 bits."""

        def read() -> bool:
            from planforge.datasets.images import is_deep

            return any(map(is_deep, selection.narrowed(8).files))

        return selection.is_pictures and self._cached(f"deep-{selection.digest}", bool, read)

    def save(self) -> None:
        """Remember what was slow to find out. A store that cannot be written to is merely slower."""
        if self._store.exists:
            with suppress(OSError):
                self._store.hashes.save()
                while self._unsaved:
                    self._store.cache.put(*self._unsaved.popitem())

    def _select(
        self,
        name: str,
        part: Part,
        labelled: bool,
        inputs: tuple[Input, ...],
        batched: bool,
        classes: tuple[str, ...],
    ) -> Selection:
        if part == "all" and not (labelled or inputs):
            samples, pool = list_dataset(name, self._project.datasets[name], self._text_summary)
            what = f"in dataset {name},"
            files = {path: self.file(path, what) for sample in samples for path in sample.files.values()}
            return Selection(name, samples, files, pool=pool, origins=self.origins)
        whole = self.dataset(name)
        samples = whole.samples
        if inputs:
            needs_splitting = batched and part != "all" and len(samples) == 1  # or none could be held out
            rows = [
                replace(sample, row=row)
                for sample, shapes in zip(samples, self._array_shapes(whole), strict=True)
                for row in range(rows_in(shapes, inputs, needs_splitting)) or [None]
            ]
            samples = spread(rows, self._project.datasets[name].samples)
        if classes:
            samples = numbered_as(classes, samples, bool(self._project.datasets[name].classes))
        kept, held_out = hold_out(samples)
        chosen = whole._with({"all": samples, "kept": kept, "held_out": held_out}[part], labelled)
        return self._with_labels(chosen) if labelled and chosen.samples else chosen

    def _with_labels(self, selection: Selection) -> Selection:
        name = selection.dataset
        if selection.is_text:  # the tags are in the samples' own file
            tags = self._text_summary(text := Path(selection.samples[0].files[ONLY_FILE])).tags
            return replace(selection, labels=LabelFiles("CoNLL", text, tags=tags) if tags else None)
        try:
            labels = find_labels(self._project.datasets[name], [each.name for each in selection.samples])
        except InputError as error:
            raise InputError(f"dataset {name}: {error}") from None
        paths = labels.by_name if labels else {}
        files = {key: self.file(path, f"in dataset {name}, the label file") for key, path in paths.items()}
        return replace(selection, labels=labels, label_files=files)

    def _text_summary(self, path: Path) -> TextSummary:
        text = self.file(path.absolute(), "the text")
        note = f"text-{__version__}-{digest_of([text.sha256, path.suffix])}"
        summary = self._cached(note, TextSummary, lambda: summarise_text(path))
        if text.has_changed():
            self._unsaved.pop(note, None)
        return summary

    def _array_shapes(self, selection: Selection) -> list[dict[str, Shape]]:
        """Of each sample, by the name of the array."""

        def read() -> list[dict[str, Shape]]:
            return [
                {
                    key or name: shape
                    for key, path in sample.files.items()
                    for name, shape in format_of(path).reader.shapes(path).items()
                }
                for sample in selection.samples
            ]

        return self._cached(f"arrays-{digest_of(selection.listing)}", list[dict[str, Shape]], read)

    def _signature(self, onnx: HashedFile) -> Signature:
        def read() -> Signature:
            from planforge.graph.io.files import read_signature

            return read_signature(Path(onnx.path))

        signature = self._cached(note := f"signature-{__version__}-{onnx.sha256}", Signature, read)
        if onnx.has_changed():
            self._unsaved.pop(note, None)
        return signature

    def _cached(self, note: str, kind: type[Value], read: Callable[[], Value]) -> Value:
        """What takes ONNX or NumPy to find out is kept in the store, so an idle build imports neither."""
        with suppress(ValidationError):
            return typed(kind, self._unsaved[note] if note in self._unsaved else self._store.cache.get(note))
        found = self._unsaved[note] = read()
        return found
