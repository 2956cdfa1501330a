"""Measuring activations on a target's GPU, through its worker."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from planforge.calibration.statistics import Statistics
from planforge.datasets.loader import Loader
from planforge.graph.io.files import save, signature_of
from planforge.graph.passes.prepare import specialise
from planforge.runtime.messages import Abilities, BuilderOptions, Network, Observe, Plugin, Profile
from planforge.runtime.samples import Feed, write_samples


@dataclass(frozen=True)
class GpuPass:
    """Calibration on a target's GPU, with all that its TensorRT needs to build the model."""

    target: str
    call: Callable[[Observe, Path], Path]
    """The target's `Worker.call`."""
    profiles: tuple[Profile, ...]
    abilities: Abilities
    plugins: tuple[Plugin, ...] = ()
    options: BuilderOptions = field(default_factory=BuilderOptions)
    startup_seconds: float = 45.0
    """The estimated time to build the measuring engine. The GPU is used if the CPU would take longer."""

    def measure(self, model: ir.Model, feeds: Iterable[Feed]) -> Statistics:
        graph = model.graph
        values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
        # The variant's other builder options would cost exactness, or build for another device.
        options = BuilderOptions(
            self.options.workspace, tf32=False, tactic_sources=self.options.tactic_sources
        )
        with tempfile.TemporaryDirectory(prefix="planforge-") as temporary:
            folder = Path(temporary)
            saved = save(
                specialise(model, self.profiles, self.abilities.max_opset, self.abilities.operators), folder
            )
            network = Network(saved, self.profiles, self.plugins, signature_of(model).custom_ops)
            samples = folder / "samples"
            if isinstance(feeds, Loader):
                feeds.pack(samples)
            else:
                write_samples(samples, feeds)
            request = Observe(network, samples, tuple(value.name for value in values if value.name), options)
            statistics = Statistics.load(self.call(request, folder / "out"))
        return replace(statistics, ran_on=f"the GPU of target {self.target}")
