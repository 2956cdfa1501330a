"""Running an engine over a sample file."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Any, Iterator

from planforge.runtime.inference.arrays import Ports
from planforge.runtime.inference.executor import Executor
from planforge.runtime.messages import Infer
from planforge.runtime.samples import Feed, read_samples, write_samples
from planforge.runtime.tensorrt.toolkit import Toolkit


def infer(request: Infer, toolkit: Toolkit) -> Path:
    gpu, path = toolkit.require_gpu("run an engine"), toolkit.job.out / "outputs.samples"
    with closing(Executor(toolkit.trt, gpu, request.plan, max_graphs=0)) as runner:

        def outputs() -> Iterator[Feed]:
            for done, feed in enumerate(read_samples(request.samples)):
                toolkit.job.reporter.progress("Running the engine", done, None)
                yield dict(
                    zip(runner.outputs.names, runner.call(as_inputs(feed, runner.inputs), None, copy=False))
                )

        count = write_samples(path, outputs())
    toolkit.job.reporter.progress("Running the engine", count, count)
    return path


def as_inputs(feed: Feed, inputs: Ports) -> dict[str, Any]:
    """A sample's floats in the engine's own float types. Integers are narrowed later, with a check."""
    return {
        name: feed[name].astype(dtype, copy=False)
        if feed[name].dtype.kind == dtype.kind == "f"
        else feed[name]
        for name, dtype in zip(inputs.names, inputs.dtypes)
        if name in feed
    }
