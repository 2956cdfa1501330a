"""The models of `benchmarks.accuracy`, with their data, and the figures that each is judged by."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from benchmarks.calibration import IMAGENET
from planforge.accuracy.settings import AccuracySettings
from planforge.datasets.inputs import Input
from planforge.datasets.listing import Sample, list_samples
from planforge.datasets.loader import Loader
from planforge.datasets.settings import DatasetSettings, ImageSettings
from planforge.graph.io.files import load
from planforge.graph.nodes import static_shape
from planforge.graph.passes.prepare import prepare, specialise
from planforge.graph.session import Session
from planforge.runtime.messages import Profile, ShapeRange
from planforge.runtime.samples import Feed

OPSET = 17  # the highest that TensorRT 8.5 parses
DETECTIONS = {"objectness": (0, 0), "boxes": (1, 4), "classes": (5, 84)}


@dataclass(frozen=True)
class Case:
    name: str
    onnx: Path
    image: ImageSettings
    calibration: tuple[Sample, ...]
    validation: tuple[Sample, ...]
    folder: Path
    parts: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Channels whose cosine is judged by itself. Without any, the output is taken for class scores."""

    @cached_property
    def prepared(self) -> ir.Model:
        return prepare(load(self.onnx))

    @cached_property
    def model(self) -> ir.Model:
        return specialise(self.prepared, [self.profile], OPSET)

    @property
    def profile(self) -> Profile:
        [value] = self.prepared.graph.inputs
        shape = static_shape(value) or (1, *value.shape[1:])
        return {value.name: ShapeRange(shape, shape, shape)}

    @property
    def accuracy(self) -> AccuracySettings:
        """The classifier gets the default budget; the detector, the one that it is judged by."""
        if not self.parts:
            return AccuracySettings()
        groups = {name: {"channels": span} for name, span in self.parts.items()}
        return AccuracySettings(
            min_cosine=0.99, outputs={self.model.graph.outputs[0].name: {"groups": groups}}
        )

    def loader(self, samples: tuple[Sample, ...]) -> Loader:
        return Loader(
            samples, [Input(name, "float32", each, self.image) for name, each in self.profile.items()]
        )

    def packed(self, part: str) -> Path:
        if not (path := self.folder / f"{part}.samples").exists():
            self.loader(getattr(self, part)).pack(path)
        return path

    @cached_property
    def reference(self) -> np.ndarray:
        if not (path := self.folder / "reference.npy").exists():
            np.save(path, _stacked(map(Session(self.model).run, self.loader(self.validation))))
        return np.load(path)

    def figures(self, outputs: Iterable[Feed]) -> dict[str, float]:
        """Worked out here, so that the gates which steer the search do not also mark it."""
        ours, theirs = self.reference.astype(np.float64), _stacked(outputs).astype(np.float64)
        found = {"snr_db": 10 * np.log10(np.square(ours).sum() / np.square(ours - theirs).sum())}
        if not self.parts:
            found["agreement"] = (ours.argmax(axis=1) == theirs.argmax(axis=1)).mean()
        for name, (first, last) in self.parts.items():
            a, b = (side[:, first : last + 1].ravel() for side in (ours, theirs))
            found[name] = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
        return {name: round(float(value), 4) for name, value in found.items()}


def resnet(onnx: Path, images: Path, work: Path) -> Case:
    """Even files calibrate, odd files judge."""
    samples = _samples(images)
    return Case("resnet", onnx, IMAGENET, samples[::2], samples[1::2], work / "resnet")


def fastestdet(onnx: Path, images: Path, work: Path) -> Case:
    sets = (_samples(images / name) for name in ("train2017", "val2017"))
    return Case("fastestdet", onnx, ImageSettings(color="bgr"), *sets, work / "fastestdet", DETECTIONS)


def _samples(folder: Path) -> tuple[Sample, ...]:
    return list_samples(folder.name, DatasetSettings(path=folder, samples=1000))


def _stacked(outputs: Iterable[Feed]) -> np.ndarray:
    return np.concatenate([next(iter(output.values())) for output in outputs])
