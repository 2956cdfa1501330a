"""Choosing each model's variant, and drafting their release. Nothing is written but a live model's score."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from planforge.graph.metadata import YoloMetadata
from planforge.lineage.summary import preprocessing
from planforge.planning.planner import Planner
from planforge.planning.runner import Runner
from planforge.planning.status import EngineStatus, engine_status, engine_statuses
from planforge.project.shipping import ReleaseSettings
from planforge.project.specs import Scope, engine_specs
from planforge.releases import gates
from planforge.releases.catalogue import release_targets, releases_of, require_known
from planforge.releases.gates import first_release_notes, require_sound_revocations
from planforge.releases.ledger import Ledger
from planforge.releases.live import LiveGate
from planforge.releases.release import Member, PluginFile, Release, Timing
from planforge.releases.signing.envelopes import key_id, load_private_key
from planforge.releases.tasks import class_names_of, decode_digests, task_record
from planforge.runtime.errors import InputError
from planforge.runtime.messages import TensorSpec
from planforge.steps.accuracy import AccuracyStep
from planforge.steps.convert import ConvertFacts, ConvertStep
from planforge.steps.engine import EngineConfig, EngineFacts, EngineStep, graph_id
from planforge.store.blobs import DamagedRecordError
from planforge.store.documents import digest_of
from planforge.store.manifest import timestamp

NOISE = 0.03  # how far apart two benchmarks of one engine may put its median
_STATES = {"fresh": "not judged yet", "stale": "stale", "missing": "not built", "failed": "not buildable"}
_ID_LENGTH = 12


@dataclass(frozen=True)
class Choice:
    status: EngineStatus
    latency: Timing | None
    because: str
    passed_over: dict[str, list[str]]
    """By variant, the reasons why it may not ship."""


def choose(
    planner: Planner, model: str, target: str, settings: ReleaseSettings, last: Member | None, live: LiveGate
) -> Choice:
    """The variant of a model to ship. `last` is the model's entry in the previous release."""
    specs = {spec.variant: spec for spec in engine_specs(planner.project, Scope([model], (), [target]))}
    if named := settings.variant_of(model):
        require_known(planner.project, named, specs, f"variant of {model} on {target} called")
        specs = {named: specs[named]}
    statuses = {variant: engine_status(planner, spec) for variant, spec in specs.items()}
    objections = {
        # The live model may have to be run, which is not worth it for an engine that cannot ship anyway.
        variant: _objections(planner, status, settings, last)
        or list(live.objections(status, settings.max_task_drop))
        for variant, status in statuses.items()
    }
    passed = {variant: _latency(statuses[variant]) for variant, found in objections.items() if not found}
    if not passed:
        listed = "".join(f"\n  {variant}: {each}" for variant, found in objections.items() for each in found)
        raise gates.GateError(f"No variant of {model} may be released for {target}:{listed}")
    variant, because = (
        (named, "the project file names it") if named else pick(passed, last.variant if last else None)
    )
    passed_over = {other: found for other, found in objections.items() if found}
    return Choice(statuses[variant], passed[variant], because, passed_over)


def pick(passed: dict[str, Timing | None], incumbent: str | None) -> tuple[str, str]:
    """The fastest variant, and the reason to show. `passed` is in the project file's order."""
    timed = {variant: latency for variant, latency in passed.items() if latency}
    if not timed:
        return next(iter(passed)), "no latency was measured, and it is the first that passed"
    shapes = next(iter(timed.values())).shapes
    alike = {variant: latency for variant, latency in timed.items() if latency.shapes == shapes}
    fastest = min(alike, key=lambda variant: alike[variant].p50)
    if incumbent != fastest and incumbent in alike and _within_noise(alike[incumbent], alike[fastest]):
        return incumbent, f"it was in the last release, and {fastest} is faster only within the noise"
    return fastest, "it is the fastest that passed"


def _within_noise(slower: Timing, faster: Timing) -> bool:
    return slower.p50 - faster.p50 <= max(NOISE * slower.p50, math.hypot(slower.std, faster.std))


def _objections(
    planner: Planner, status: EngineStatus, settings: ReleaseSettings, last: Member | None
) -> list[str]:
    if not (accuracy := status.accuracy):
        remedy = "" if status.failure else "; build it first"
        return [f"it is {_STATES[status.state]} ({'; '.join(status.reasons)}){remedy}"]
    target, latency = status.spec.target, _latency(status)
    is_same = last and _manifests(status).items() <= last.manifests.items()
    return [
        *(
            f"{sentence}, and building again gave the same bytes; change what it is made from"
            for sentence in planner.revocations.behind(status.current[EngineStep]).values()
        ),
        *gates.dla_objections(planner.store, status.current[EngineStep]),
        *gates.accuracy_objections(accuracy, planner.project.targets[target]),
        *gates.latency_objections(latency, settings.latency_limit(target)),
        *(gates.regressions(accuracy, latency, last, settings) if last and not is_same else ()),
    ]


def _manifests(status: EngineStatus) -> dict[str, str]:
    return {step.kind: result.id for step, result in status.current.items() if step is not ConvertStep}


def _latency(status: EngineStatus) -> Timing | None:
    timed = status.timing
    return Timing(timed.shapes, timed.compute.p50, timed.compute.p99, timed.compute.std) if timed else None


@dataclass(frozen=True)
class Draft:
    release: Release
    """Its `files` do not yet include release.json and the provenance."""
    passed_over: dict[str, list[str]]
    """Why each variant that may not ship may not, by `model/variant`."""
    notes: list[str]


def draft(planner: Planner, ledger: Ledger, name: str, target: str, runner: Runner | None = None) -> Draft:
    """Without a `runner`, this raises RescoreDue where `max_task_drop` needs the live model to be run."""
    project = planner.project
    settings = releases_of(project)[require_known(project, name, releases_of(project), "release")]
    if target not in (targets := release_targets(project, settings)):
        raise InputError(
            f"Not every model of {name} is built for {target}. Its targets: {', '.join(targets) or 'none'}."
        )
    require_sound_revocations(planner.revocations)
    last = _last_release(ledger, name, target, settings)
    live = LiveGate(planner, ledger, name, target, runner)
    choices = {
        model: choose(planner, model, target, settings, last.models.get(model) if last else None, live)
        for model in settings.models
    }
    release = _release_of(planner, name, target, choices)
    return Draft(
        release,
        {
            f"{model}/{variant}": why
            for model, choice in choices.items()
            for variant, why in choice.passed_over.items()
        },
        [
            f"{model}: {note}"
            for model, member in release.models.items()
            if not (last and model in last.models)
            for note in first_release_notes(member.check, settings)
        ]
        + [*gates.loose_gate_notes(settings), *live.notes],
    )


def draft_ungated(planner: Planner, name: str, target: str, live: Release | None) -> Release | None:
    """What is built and judged, whatever the gates say: for showing, never for shipping.

    Each model has the variant that the project names, or else the live one, or else its first. None if a
    model has no such engine.
    """
    settings, choices = releases_of(planner.project)[name], {}
    for model in settings.models:
        statuses = engine_statuses(planner, Scope([model], (), [target]))
        judged = {status.spec.variant: status for status in statuses if status.accuracy}
        was = live.models[model].variant if live and model in live.models else None
        variant = settings.variant_of(model) or (was if was in judged else next(iter(judged), None))
        if variant is None or variant not in judged:
            return None
        choices[model] = Choice(judged[variant], _latency(judged[variant]), "no gate was applied", {})
    return _release_of(planner, name, target, choices)


def _release_of(planner: Planner, name: str, target: str, choices: dict[str, Choice]) -> Release:
    files: dict[str, str] = {}
    models = {model: _member(planner, choice, files) for model, choice in choices.items()}
    key = planner.project.targets[target].signing_key
    signed_by = key_id(load_private_key(key).public_key()) if key else None
    # Figures are left out: timing or judging the same engines again makes no new release.
    identity = {
        model: (member.variant, member.engine_manifest, member.preprocessing, member.check.data)
        + (member.task, decode_digests(choices[model].status.current[AccuracyStep])) * bool(member.task)
        + (member.values,) * bool(member.task and member.preprocessing and member.values)
        for model, member in models.items()
    }
    libraries = [plugin.library for member in models.values() for plugin in member.plugins]
    release_id = digest_of([name, target, identity, files, libraries, signed_by])[:_ID_LENGTH]
    device = planner.devices.require(target).device.fingerprint
    return Release(release_id, name, target, timestamp(), device, models, files, signed_by)


def _last_release(ledger: Ledger, name: str, target: str, settings: ReleaseSettings) -> Release | None:
    """The previous release. If its record is damaged, this raises only when a regression gate needs it."""
    try:
        return next(map(ledger.release, reversed(ledger.ids(name, target))), None)
    except DamagedRecordError:
        if settings.regression_gates:
            raise
        return None


def _member(planner: Planner, choice: Choice, files: dict[str, str]) -> Member:
    """A model's entry in the release. The model's files are added to `files`."""
    spec, steps = choice.status.spec, choice.status.current
    engine, config = steps[EngineStep], planner.step(EngineStep, spec).config
    facts, graph = EngineFacts.of(engine), planner.step(EngineStep, spec).graph
    decodes = ConvertFacts.of(planner.store.manifest(graph_id(engine))).decodes

    def add(suffix: str, digest: str | None) -> str | None:
        if digest:
            files[f"{spec.model}.{suffix}"] = digest
        return digest and f"{spec.model}.{suffix}"

    compiled = engine.state.get("timing_cache") if config.device.runtime == "rtx" else None
    signature = planner.sources.model(spec.model).signature
    task = task_record(planner.model(spec.model).task, planner.project.path.parent)
    plugins = tuple(
        PluginFile(
            add(f"plugin{index}.so", engine.outputs.get(f"plugin:{index}"))
            or str(config.plugins[index].library),
            library.symbols,
            library.sha256,
            library.on_target,
        )
        for index, library in enumerate(config.libraries)
    )
    return Member(
        variant=spec.variant,
        precision=facts.precision,
        engine=str(add("engine", engine.outputs["engine"])),
        sha256=engine.outputs["engine"],
        plugins=plugins,
        calibration_cache=add("calibration.cache", steps[ConvertStep].outputs.get("calibration_cache")),
        runtime_cache=add("runtime.cache", compiled if compiled and planner.store.holds(compiled) else None),
        dla_core=config.options.dla_core,
        inputs=tuple(_named(facts.inputs, graph.ends.inputs(signature.inputs))),
        outputs=tuple(_named(facts.outputs, graph.ends.outputs(signature))),
        profiles=config.profiles,
        preprocessing=preprocessing(planner.store, steps[AccuracyStep]),
        builder=EngineConfig.of(engine).options,
        accuracy=steps[AccuracyStep].facts,
        latency=choice.latency,
        manifests=_manifests(choice.status),
        chosen_because=choice.because,
        task=task,
        classes=class_names_of(task, signature.metadata),
        metadata=YoloMetadata(signature.metadata).descriptive,
        decodes=decodes.head if decodes else None,
        values={each.name: each.value for each in graph.plan.layout.inputs if each.value is not None},
    )


def _named(built: Iterable[TensorSpec], declared: Iterable[TensorSpec]) -> Iterator[TensorSpec]:
    """The engine's types and sizes, with the model's names for the dimensions that are still dynamic."""
    shapes = {spec.name: spec.shape for spec in declared}
    for spec in built:
        names = {axis: size for axis, size in enumerate(shapes.get(spec.name, ())) if isinstance(size, str)}
        shape = (size if isinstance(size, int) else names.get(axis) for axis, size in enumerate(spec.shape))
        yield replace(spec, shape=tuple(shape))
