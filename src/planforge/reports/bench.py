"""Timing any engine file or release folder, with no project."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from planforge.datasets.archives import read_arrays
from planforge.datasets.formats import PICTURES
from planforge.datasets.inputs import Input
from planforge.datasets.listing import ONLY_FILE, list_samples
from planforge.datasets.loader import Loader
from planforge.datasets.settings import DatasetSettings
from planforge.runtime.errors import InputError
from planforge.runtime.inference.queries import shapes_to_time
from planforge.runtime.messages import Benchmark, Measurement, Plan, ReadProfiles, Shape, ShapeRange
from planforge.runtime.progress import SILENT, Reporter
from planforge.runtime.samples import write_samples
from planforge.runtime.tensorrt.header import read_header
from planforge.targets.settings import Connection
from planforge.targets.worker import Worker

_SAMPLES = 32


def bench(
    request: Benchmark, connection: dict[str, Any], dataset: Path | None, reporter: Reporter = SILENT
) -> tuple[Measurement, ...]:
    """`connection` holds a target's settings. Without `runtime`, the engine's header decides."""
    worker = Worker("local", _connection(request.plan, connection), reporter)
    if dataset is None:
        return worker.ask(request)
    settings = DatasetSettings(path=dataset.absolute(), samples=_SAMPLES)
    samples = list_samples(str(dataset), settings)
    shapes, *_ = shapes_to_time(worker.ask(ReadProfiles(request.plan)), request.shapes, request.batch_sizes)
    with tempfile.TemporaryDirectory(prefix="planforge-") as folder:
        packed = Path(folder) / "samples"
        if samples[0].format is not PICTURES:
            ranks = {name: len(shape) for name, shape in shapes.items()}
            write_samples(packed, (read_arrays(sample.files[ONLY_FILE], ranks) for sample in samples))
        else:
            Loader(samples, [_one_picture(name, shape) for name, shape in shapes.items()]).pack(packed)
        measurements = worker.ask(replace(request, samples=packed))
    if any(each.data != "samples" for each in measurements):
        reporter.log("warning", f"No sample has all of {', '.join(shapes)}, so the data was generated.")
    return measurements


def _one_picture(name: str, shape: Shape) -> Input:
    """An input that takes a single picture. The worker stacks the pictures to fill a batch."""
    single = (1, *shape[1:]) if len(shape) == 4 else shape
    return Input(name, "float32", ShapeRange(single, single, single))


def _connection(plan: Plan, given: dict[str, Any]) -> Connection:
    runtime = given.get("runtime") or read_header(plan.engine).runtime
    if runtime is None:
        raise InputError(
            f"{plan.engine} does not start as a TensorRT engine does. `planforge convert` makes one from "
            "an ONNX file. If it is an engine all the same, name its TensorRT with --runtime."
        )
    try:
        return Connection.model_validate(given | {"runtime": runtime})
    except ValidationError as error:
        problems = (f"--{each['loc'][0]} {each['input']!r}: {each['msg']}." for each in error.errors())
        raise InputError("\n".join(problems)) from None
