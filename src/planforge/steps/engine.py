"""Building an engine on its target, starting from its device's timing cache."""

import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from planforge.precision.summary import engine_shares
from planforge.runtime.errors import BuildError, CrashError, ParseError
from planforge.runtime.messages import (
    Build,
    BuilderOptions,
    CustomOp,
    Layer,
    Network,
    Plan,
    Profile,
    TensorSpec,
    Typing,
)
from planforge.sources.plugins import find_library
from planforge.steps.census import take_census
from planforge.steps.convert import ConvertFacts, ConvertStep, summary_of
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.core.records import DeviceConfig
from planforge.steps.core.step import DEVICE, REFERENCE_VARIANT, Asset, AssetKey, Step, VariantStep
from planforge.steps.timing_cache import CacheFacts, TimingCache
from planforge.store.documents import typed
from planforge.store.hashes import HashedFile
from planforge.store.manifest import CANDIDATE, Manifest
from planforge.store.store import Store

_TYPING_FAILURES = (BuildError, ParseError, CrashError)


class EngineConfig(DeviceConfig, frozen=True):
    profiles: tuple[Profile, ...]
    custom_ops: tuple[CustomOp, ...]
    options: BuilderOptions

    @classmethod
    def of(cls, engine: Manifest) -> Self:
        return cls.model_validate(engine.settings)


class EngineFacts(CacheFacts, frozen=True):
    precision: str
    shares: dict[str, float]
    """Of the multiply-adds, by the precision that the built layers run in."""
    bytes: int
    build_seconds: float
    warm: bool
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    typing: str | None = None
    layers: int | None = None
    """This and the next two are None where the built layers could not be read."""
    reformats: int | None = None
    unasked_fp32: tuple[str, ...] | None = None
    """The layers that TensorRT chose to compute in FP32."""


class EngineStep(VariantStep):
    kind = output = "engine"
    title = "the engine"
    facts = EngineFacts
    asset = Asset(
        "The TensorRT engine.",
        "tensorrt",
        state={
            "timing_cache": "The device's tactic timings after this build or, on TensorRT-RTX, the kernels "
            "compiled at first load. It speeds up the next build."
        },
    )

    @property
    def graph(self) -> ConvertStep:
        return ConvertStep.of(self.model, self.slot.variant, self.slot.target)

    def depends_on(self) -> dict[str, Step]:
        return {"graph": self.graph}

    def source_assets(self) -> Iterable[AssetKey]:
        return [DEVICE]

    def check(self) -> None:
        for plugin in self.model.section.plugins:
            find_library(self.model.project, plugin, self.plan.target)

    @property
    def is_possible(self) -> bool:
        """A reference engine is only of use where it can run."""
        return self.slot.variant != REFERENCE_VARIANT or bool(self.plan.device.fingerprint.gpu)

    @cached_property
    def config(self) -> EngineConfig:
        return EngineConfig(
            **self.plan.on_device,
            profiles=self.graph.ends.profiles(self.plan.layout.profiles),
            custom_ops=self.model.signature.custom_ops,
            options=self.plan.settings.builder_options(),
        )

    @cached_property
    def files(self) -> Mapping[str, HashedFile]:
        return self.model.plugin_files(self.config)

    def run(self, context: StepContext) -> StepResult:
        try:
            return self._build(context, "graph")
        except _TYPING_FAILURES as error:
            if self.plan.settings.typing != "auto" or len(self.graph.typings) == 1:
                raise
            first, other = sorted(self.graph.typings, reverse=not typing_of(context).strong)
            failure = f"With {first} typing: {error}"
        warnings = context.warn([f"{failure}\nSo {other} typing is used instead."])
        try:
            context.candidates.run(other, ConvertStep(self.model, self.graph.slot, other))
            return self._build(context, CANDIDATE + other, warnings)
        except _TYPING_FAILURES as error:
            raise type(error)(f"{failure}\nWith {other} typing: {error}") from None

    def _build(self, context: StepContext, role: str, warnings: Sequence[str] = ()) -> StepResult:
        config, graph = self.config, ConvertFacts.of(context.parents[role])
        typing, summary = typing_of(context, role), summary_of(context.store, context.parents[role])
        network = Network(context.graph_of(role), config.profiles, config.plugins, config.custom_ops)
        ranges = context.made(role, "calibration_cache") if graph.reads_cache else None
        cache = TimingCache(context.store, self.slot, self.settings, context.revoked)
        cached = cache.build(context, Build(network, typing, config.options, ranges))
        built = cached.built
        census = take_census(built.layers, summary, typing)
        # A release must hold the very libraries that the engine was built with.
        plugins = {
            name: Path(shutil.copyfile(file.path, context.scratch / name))
            for name, file in self.files.items()
        }
        facts = EngineFacts(
            precision=graph.precision,
            shares=engine_shares(summary, built.layers),
            bytes=built.engine.stat().st_size,
            build_seconds=round(built.seconds, 3),
            warm=built.warm,
            inputs=built.inputs,
            outputs=built.outputs,
            typing="strong" if typing.strong else "weak",
            layers=census.layers,
            reformats=census.reformats,
            unasked_fp32=census.unasked_fp32,
            cache_clear_of=cached.clear_of,
            warnings=(*warnings, *built.warnings, *context.warn(census.warnings)),
        )
        return StepResult(
            facts,
            outputs={"engine": built.engine, **plugins},
            details={"layers": built.layers},
            state=cached.state,
        )


class EngineRunConfig(DeviceConfig, frozen=True):
    """The settings of a step that runs an engine."""

    dla_core: int | None

    def plan(self, context: StepContext, role: str = "engine") -> Plan:
        """What the worker needs to load the engine that a parent made."""
        cache, store = context.parents[role].state.get("timing_cache"), context.store
        has_kernels = cache and self.device.runtime == "rtx" and store.holds(cache)
        return Plan(
            context.made(role, "engine"),
            self.plugins,
            runtime_cache=store.objects.path(cache) if cache and has_kernels else None,
            dla_core=self.dla_core if role == "engine" else None,
        )


def typing_of(context: StepContext, role: str = "graph") -> Typing:
    return typed(Typing, json.loads(context.made(role, "typing").read_bytes()))


def graph_id(engine: Manifest) -> str:
    """The manifest of the graph that was built, which may be a candidate."""
    return engine.parents.get(f"{CANDIDATE}{EngineFacts.of(engine).typing}", engine.parents["graph"])


def layers_of(store: Store, engine: Manifest) -> list[Layer]:
    return typed(list[Layer], store.records.get(engine.details["layers"]))
