"""The release that today's engines would make. Drafting one writes nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from planforge.lineage.summary import preprocessing
from planforge.planning.planner import Planner
from planforge.project.shipping import ReleaseSettings
from planforge.releases.catalogue import release_targets, releases_of, require_known
from planforge.releases.choice import Choice, choose
from planforge.releases.gates import first_release_notes, require_sound_revocations
from planforge.releases.ledger import Ledger
from planforge.releases.release import Member, PluginFile, Release
from planforge.releases.signing.envelopes import key_id, load_private_key
from planforge.runtime.errors import InputError
from planforge.runtime.messages import TensorSpec
from planforge.steps.engine import EngineFacts, EngineStep
from planforge.store.blobs import DamagedRecordError
from planforge.store.documents import digest_of
from planforge.store.manifest import timestamp

_ID_LENGTH = 12


@dataclass(frozen=True)
class Draft:
    release: Release
    """Its `files` do not yet include release.json and the provenance."""
    passed_over: dict[str, list[str]]
    """Why each variant that may not ship may not, by `model/variant`."""
    notes: list[str]


def draft(planner: Planner, ledger: Ledger, name: str, target: str) -> Draft:
    project = planner.project
    settings = releases_of(project)[require_known(project, name, releases_of(project), "release")]
    if target not in (targets := release_targets(project, settings)):
        raise InputError(
            f"Not every model of {name} is built for {target}. Its targets: {', '.join(targets) or 'none'}."
        )
    require_sound_revocations(planner.revocations)
    last = _last_release(ledger, name, target, settings)
    choices = {
        model: choose(planner, model, target, settings, last.models.get(model) if last else None)
        for model in settings.models
    }
    files: dict[str, str] = {}
    models = {model: _member(planner, choice, files) for model, choice in choices.items()}
    key = project.targets[target].signing_key
    signed_by = key_id(load_private_key(key).public_key()) if key else None
    # Figures are left out: timing or judging the same engines again makes no new release.
    identity = {
        model: (member.variant, member.manifests["engine"], member.preprocessing, member.check.data)
        for model, member in models.items()
    }
    libraries = [plugin.library for member in models.values() for plugin in member.plugins]
    release_id = digest_of([name, target, identity, files, libraries, signed_by])[:_ID_LENGTH]
    device = planner.devices.require(target).device.fingerprint
    return Draft(
        Release(release_id, name, target, timestamp(), device, models, files, signed_by),
        {
            f"{model}/{variant}": why
            for model, choice in choices.items()
            for variant, why in choice.passed_over.items()
        },
        [
            f"{model}: {note}"
            for model, member in models.items()
            if not (last and model in last.models)
            for note in first_release_notes(member.check, settings)
        ],
    )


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
    engine, config = steps["engine"], planner.step(EngineStep, spec).config
    facts = EngineFacts.of(engine)

    def add(suffix: str, digest: str | None) -> str | None:
        if digest:
            files[f"{spec.model}.{suffix}"] = digest
        return digest and f"{spec.model}.{suffix}"

    compiled = engine.state.get("timing_cache") if config.device.runtime == "rtx" else None
    signature = planner.sources.model(spec.model).signature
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
        calibration_cache=add("calibration.cache", steps["graph"].outputs.get("calibration_cache")),
        runtime_cache=add("runtime.cache", compiled if compiled and planner.store.holds(compiled) else None),
        dla_core=config.options.dla_core,
        inputs=tuple(_named(facts.inputs, signature.inputs)),
        outputs=tuple(_named(facts.outputs, signature.outputs)),
        profiles=config.profiles,
        preprocessing=preprocessing(planner.store, steps["accuracy"]),
        builder=config.options,
        accuracy=steps["accuracy"].facts,
        latency=choice.latency,
        manifests={kind: step.id for kind, step in steps.items() if kind != "graph"},
        chosen_because=choice.because,
    )


def _named(built: Iterable[TensorSpec], declared: Iterable[TensorSpec]) -> Iterator[TensorSpec]:
    """The engine's types and sizes, with the model's names for the dimensions that are still dynamic."""
    shapes = {spec.name: spec.shape for spec in declared}
    for spec in built:
        names = {axis: size for axis, size in enumerate(shapes.get(spec.name, ())) if isinstance(size, str)}
        yield replace(
            spec,
            shape=tuple(
                size if isinstance(size, int) else names.get(axis) for axis, size in enumerate(spec.shape)
            ),
        )
