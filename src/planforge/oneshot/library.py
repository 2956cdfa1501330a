"""Building an engine from Python."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from planforge.oneshot.convert import Conversion, convert
from planforge.oneshot.flags import SampleFlags, ShapeFlags
from planforge.oneshot.scratch import given
from planforge.planning.watcher import Watcher
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.progress import Level, Reporter

PathLike = str | os.PathLike[str]


def build_engine(
    onnx: PathLike,
    output: PathLike | None = None,
    *,
    precision: str = "fp16",
    calibration_cache: PathLike | None = None,
    samples: PathLike | None = None,
    max_batch_size: int | None = None,
    opt_batch_size: int | None = None,
    dimensions: Mapping[str, tuple[int, int, int]] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    plugins: Sequence[PathLike] | PathLike = (),
    target: Mapping[str, Any] | None = None,
    image: Mapping[str, Any] | None = None,
    values: Mapping[str, Any] | None = None,
    check: bool = True,
    **settings: Any,
) -> Path:
    """Build an engine at `precision`, check its accuracy, and return its path.

    `precision="auto"` keeps the fastest of several candidates, within `tune={"minutes": 30}`.
    Layers that the accuracy budget needs wider are lifted, and a warning says so if that is all of them.
    `output` defaults to the model's path, ending in `.engine`. INT8 needs a `calibration_cache`, or a
    folder of `samples` to calibrate on. `dimensions` gives (min, opt, max) by name and `shapes` fixes
    whole inputs. `target` and `settings` take the keys of a target and a variant in a project file, such
    as `workspace="2GiB"` or `timing_iterations=8`. `image` is the pictures' preprocessing, and `values`
    are those of other inputs, by name. `check=False` skips the check. Logs go to the logger `planforge`.
    """
    source = Path(onnx)
    engine = Path(output) if output else source.with_suffix(".engine")
    libraries = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    conversion = Conversion(
        precision=precision,
        shapes=ShapeFlags(
            opt_batch=opt_batch_size,
            max_batch=max_batch_size,
            dimensions=dict(dimensions or {}),
            shapes={name: tuple(shape) for name, shape in (shapes or {}).items()},
            values=dict(values or {}),
        ),
        target=dict(target or {}),
        variant=given(**settings),
        plugins=tuple(os.fspath(library) for library in libraries),
        calibration_cache=Path(calibration_cache) if calibration_cache else None,
        samples=SampleFlags(Path(samples) if samples else None, image=dict(image or {})),
        check=check,
    )
    (record,) = convert({source: engine}, conversion, _Logging())
    if record.failed:
        raise PlanforgeError(
            f"{engine} was built, but misses its accuracy budget: {'; '.join(record.check.failures)}. "
            "Choose a higher precision, or pass `keep_fp32` or a wider `accuracy`."
        )
    return engine


class _Logging(Watcher, Reporter):
    def reporter(self, subject: str) -> Reporter:
        return self

    def log(self, level: Level, message: str) -> None:
        logging.getLogger("planforge").log(logging.getLevelNamesMapping()[level.upper()], message)
