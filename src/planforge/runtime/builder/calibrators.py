"""TensorRT's INT8 calibrators: one that only hands over a cache, and one that measures samples."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from planforge.runtime.builder.network import ParsedNetwork, parse
from planforge.runtime.cuda.driver import GpuResources
from planforge.runtime.errors import InputError
from planforge.runtime.inference.arrays import repeat_to
from planforge.runtime.messages import Calibrate, Shape, TensorSpec
from planforge.runtime.samples import Feed, count_samples, read_samples
from planforge.runtime.tensorrt.header import version_number
from planforge.runtime.tensorrt.logs import progress_monitor
from planforge.runtime.tensorrt.tensors import show_shape
from planforge.runtime.tensorrt.toolkit import Toolkit


class _Source:
    """Feeds an INT8 calibrator. TensorRT swallows a callback's exception, so it is kept in `error`."""

    cache: bytes | None = None
    error: BaseException | None = None

    def next_batch(self, names: list[str]) -> list[int] | None:
        raise NotImplementedError

    def finish(self, cache: bytes) -> None:
        """Receive the cache that TensorRT made."""

    def attach(self, parsed: ParsedNetwork, minmax: bool = False) -> None:
        api, source = parsed.toolkit.trt.api, self

        class Calibrator(api.IInt8MinMaxCalibrator if minmax else api.IInt8EntropyCalibrator2):  # type: ignore[misc]
            def get_batch_size(self) -> int:
                return 1  # the batch is a dimension of the inputs

            def get_batch(self, names: list[str]) -> list[int] | None:
                try:
                    return None if source.error else source.next_batch(names)
                except BaseException as error:
                    source.error = error
                    return None

            def read_calibration_cache(self) -> bytes | None:
                return source.cache

            def write_calibration_cache(self, cache: Any) -> None:
                source.finish(bytes(cache))

        self._calibrator = Calibrator()
        parsed.config.set_flag(api.BuilderFlag.INT8)
        parsed.config.int8_calibrator = self._calibrator


def _require_calibrators(toolkit: Toolkit, strong: bool = False) -> None:
    if strong or not toolkit.trt.weak_typing:
        raise InputError(
            f"A strongly typed build on {toolkit.trt} has no calibrator and reads no calibration cache. "
            "Use planforge's own calibration with Q/DQ nodes, the default."
        )


class CacheSource(_Source):
    """Feeds ranges from a calibration cache. If TensorRT asks for a batch, it has ignored the cache."""

    def __init__(self, parsed: ParsedNetwork, path: Path, strong: bool) -> None:
        _require_calibrators(parsed.toolkit, strong)
        if not path.is_file():
            raise InputError(f"There is no calibration cache at {path}.")
        self.cache = path.read_bytes()
        self._header = self.cache.partition(b"\n")[0][:80].decode(errors="replace").strip()
        self._reader = str(parsed.toolkit.trt)
        if not self._header.startswith(f"TRT-{version_number(parsed.toolkit.trt.version)}-"):
            raise InputError(  # TensorRT may ignore such a cache without asking for a batch
                f"The calibration cache is headed {self._header!r}, and {self._reader} reads only one with "
                "its own version there. Export one for this target."
            )
        self.attach(parsed, minmax="MinMax" in self._header)

    def next_batch(self, names: list[str]) -> list[int] | None:
        raise InputError(
            f"{self._reader} ignored the calibration cache, headed {self._header!r}, and asked for "
            "samples. Export one for this target."
        )


class _SampleSource(_Source):
    def __init__(
        self, parsed: ParsedNetwork, samples: Path, shapes: dict[str, Shape], resources: GpuResources
    ) -> None:
        self.result: bytes | None = None
        self.count = 0
        self._toolkit, self._gpu = parsed.toolkit, resources.gpu
        self._feeds, self._total = _checked(parsed.inputs, samples), count_samples(samples)
        self._stream = resources.stream()
        self._arrays = {spec.name: np.empty(shapes[spec.name], spec.dtype) for spec in parsed.inputs}
        self._pointers = {name: resources.memory(array.nbytes) for name, array in self._arrays.items()}

    def next_batch(self, names: list[str]) -> list[int] | None:
        feed = next(self._feeds, None)
        if feed is None:
            return None
        with self._gpu:
            for name in names:
                np.copyto(self._arrays[name], self._fill(feed[name], self._arrays[name].shape), "same_kind")
                self._gpu.upload(self._pointers[name], self._arrays[name], self._stream)
            self._gpu.synchronize(self._stream)
        self._toolkit.job.reporter.progress("Calibrating", self.count, self._total)
        self.count += 1
        return [self._pointers[name] for name in names]

    def _fill(self, array: np.ndarray, shape: Shape) -> np.ndarray:
        if array.shape != shape:
            self._toolkit.trt.log.warn(
                "TensorRT calibrates at one shape: smaller samples are repeated to fill it."
            )
        return repeat_to(array, shape)

    def finish(self, cache: bytes) -> None:
        self.result = cache
        self._toolkit.trt.log.thread.quiet = True  # the build is cancelled next, and logs errors about that

    def is_over(self) -> bool:
        return self.result is not None or self.error is not None


def calibrate(request: Calibrate, toolkit: Toolkit) -> Path:
    _require_calibrators(toolkit)
    parsed = parse(toolkit, request.network, request.options, strong=False)
    shapes = _calibration_shapes(parsed.inputs, request.samples)
    if any(spec.shape != shapes[spec.name] for spec in parsed.inputs):
        first = request.network.profiles[0]
        profile = parsed.create_profile(
            {name: replace(first[name], min=shape, opt=shape, max=shape) for name, shape in shapes.items()}
        )
        parsed.config.set_calibration_profile(profile)
    # Before fusion every tensor gets a range, so the cache also serves builds that fuse differently.
    parsed.config.set_quantization_flag(toolkit.trt.api.QuantizationFlag.CALIBRATE_BEFORE_FUSION)
    with GpuResources(toolkit.require_gpu("calibrate")) as resources:
        source = _SampleSource(parsed, request.samples, shapes, resources)
        source.attach(parsed)
        _build_until_calibrated(parsed, source)
    if source.error:
        raise source.error
    if source.result is None or not source.count:
        raise parsed.failure("calibrate the model")
    toolkit.job.reporter.progress("Calibrating", source.count, source.count)
    path = toolkit.job.out / "calibration.cache"
    path.write_bytes(source.result)
    return path


def _build_until_calibrated(parsed: ParsedNetwork, source: _SampleSource) -> None:
    """Start a build, which calibrates first, and cancel it before it searches for tactics."""
    api, config = parsed.toolkit.trt.api, parsed.config
    if hasattr(api, "IProgressMonitor"):
        config.progress_monitor = stopper = progress_monitor(api, parsed.toolkit.job.reporter, source.is_over)
    else:

        class Selector(api.IAlgorithmSelector):  # type: ignore[misc,name-defined]
            def select_algorithms(self, context: Any, choices: list[Any]) -> list[int]:
                return [] if source.is_over() else list(range(len(choices)))

            def report_algorithms(self, contexts: list[Any], choices: list[Any]) -> None:
                pass

        config.algorithm_selector = stopper = Selector()
        config.set_flag(api.BuilderFlag.REJECT_EMPTY_ALGORITHMS)
        config.set_flag(api.BuilderFlag.DISABLE_TIMING_CACHE)
    parsed.try_build()
    del stopper  # alive until here: TensorRT holds only a pointer


def _checked(inputs: tuple[TensorSpec, ...], samples: Path) -> Iterator[Feed]:
    for number, feed in enumerate(read_samples(samples), 1):
        for spec in inputs:
            shape = feed[spec.name].shape if spec.name in feed else None
            if shape is None or not spec.admits(shape):
                found = "lacks it" if shape is None else f"has {show_shape(shape)}"
                raise InputError(
                    f"Input {spec.name!r} takes {show_shape(spec.shape)}; sample {number} {found}."
                )
        yield feed


def _calibration_shapes(inputs: tuple[TensorSpec, ...], samples: Path) -> dict[str, Shape]:
    """The smallest shapes that hold every sample."""
    shapes: dict[str, Shape] = {}
    for feed in _checked(inputs, samples):
        for spec in inputs:
            shape = feed[spec.name].shape
            shapes[spec.name] = tuple(map(max, shape, shapes.get(spec.name, shape)))
        if all(spec.shape == shapes[spec.name] for spec in inputs):
            break
    if not shapes:
        raise InputError("There are no samples to calibrate on. Check the calibration dataset.")
    return shapes
