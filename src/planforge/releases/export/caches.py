"""Calibration caches for those who build engines themselves, as near to a judged engine as a cache can be."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from planforge.calibration.cache import CalibrationCache, assume_version
from planforge.graph.ends.spec import as_exported
from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus, engine_status
from planforge.project.specs import EngineSpec, Scope, engine_specs, targets_of
from planforge.releases.catalogue import releases_of, require_known
from planforge.releases.export.formats import Exported, ExportRequest
from planforge.releases.gates import GateError, require_sound_revocations
from planforge.releases.release import Release
from planforge.releases.shared_history import catch_up
from planforge.runtime.deploy.deployment import inside
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.files import write_atomically
from planforge.steps.convert import ConvertFacts, ConvertStep, summary_of
from planforge.steps.engine import EngineStep, graph_id
from planforge.store.manifest import Manifest
from planforge.store.store import Store


@dataclass(frozen=True)
class JudgedCache:
    model: str
    cache: CalibrationCache
    note: str
    """How an engine built from it differs from the one whose accuracy was checked."""


def write(request: ExportRequest) -> Exported:
    """With no ID this writes the current caches, and makes no release."""
    planner, target, version = request.planner, request.target, request.tensorrt
    release = request.release() if "@" in request.reference else None
    if release:
        caches = released_caches(planner.store, release)
    else:
        catch_up(planner, request.reporter, request.offline)
        caches = current_caches(planner, request.reference, target)
    if not version:
        device = planner.devices.require(target).device.fingerprint
        version = device.tensorrt if device.runtime == "tensorrt" else assume_version(request.reporter)
    written = [inside(request.out, f"{each.model}.calibration.cache") for each in caches]
    for path, each in zip(written, caches, strict=True):
        write_atomically(path, each.cache.for_tensorrt(version).to_bytes())
    return Exported(str(release) if release else None, written, [each.note for each in caches])


def released_caches(store: Store, release: Release) -> list[JudgedCache]:
    found = [
        _cache_of(store, model, member.variant, store.manifest(member.engine_manifest))
        for model, member in release.models.items()
        if member.calibration_cache
    ]
    if not found:
        raise InputError(
            f"{release} holds no calibrated engine. Leave out the ID to get the cache of an INT8 variant."
        )
    return found


def current_caches(planner: Planner, name: str, target: str) -> list[JudgedCache]:
    """The caches of what is built. No engine ships with them, so the release gates do not apply."""
    project, releases = planner.project, releases_of(planner.project)
    require_known(project, name, {*releases, *project.models}, "release or model")
    require_sound_revocations(planner.revocations)
    found = []
    for model in releases[name].models if name in releases else (name,):
        named = releases[name].variant_of(model) if name in releases else None
        statuses = _calibrated(planner, model, target, named)
        objections = {status.spec.variant: list(_objections(planner, status)) for status in statuses}
        chosen = next((status for status in statuses if not objections[status.spec.variant]), None)
        if chosen:
            found.append(_cache_of(planner.store, model, chosen.spec.variant, chosen.current[EngineStep]))
        elif statuses:
            listed = "".join(
                f"\n  {variant}: {each}" for variant, told in objections.items() for each in told
            )
            raise GateError(f"The calibration cache of {model} may not ship:{listed}")
    if not found:
        raise InputError(
            f"No variant of {name} is calibrated. Add `int8` to its variants, then run `planforge build`."
        )
    return found


def _calibrated(planner: Planner, model: str, target: str, variant: str | None) -> list[EngineStatus]:
    """The named variant if it is calibrated, or else all that are."""
    own = [target] if target in targets_of(planner.project, model) else []
    specs = engine_specs(planner.project, Scope([model], (), own))
    specs = [spec for spec in specs if _reads_ranges(planner, spec)]
    named = [spec for spec in specs if spec.variant == variant]
    return [engine_status(planner, spec) for spec in named or specs]


def _reads_ranges(planner: Planner, spec: EngineSpec) -> bool:
    """An auto variant's graph is known only once it has been chosen."""
    step = planner.step(ConvertStep, spec)
    graph = planner.status(step).result
    return "ranges" in (graph.parents if graph else step.needs)


def _objections(planner: Planner, status: EngineStatus) -> Iterator[str]:
    if not (accuracy := status.accuracy):
        yield f"it is not current ({'; '.join(status.reasons)}); run `planforge build`"
        return
    yield from planner.revocations.behind(status.current[EngineStep]).values()
    if accuracy.verdict == "fail":
        yield f"its engine failed its accuracy check: {'; '.join(accuracy.failures)}"


def _cache_of(store: Store, model: str, variant: str, engine: Manifest) -> JudgedCache:
    """The engine's cache without the ranges of its float layers, which keeps those out of INT8."""
    from planforge.graph.io.files import load
    from planforge.precision.quantize.implicit import float_tensors

    graph = store.manifest(graph_id(engine))
    digests = graph.outputs["calibration_cache"], store.manifest(graph.parents["prepared"]).outputs["graph"]
    if not all(map(store.holds, digests)):
        raise PlanforgeError(
            f"The store no longer has that calibration cache of {model}. Export the current one."
        )
    cache, summary = CalibrationCache.read(store.objects.path(digests[0])), summary_of(store, graph)
    held = float_tensors(load(store.objects.path(digests[1])).graph, {lift.node for lift in summary.lifted})
    ranges = {as_exported(name): amax for name, amax in cache.ranges.items() if name not in held}
    if summary.effective != "int8" or not ranges:
        raise GateError(
            f"{model}/{variant} has no layer in INT8, so a cache would give another engine than was judged."
        )
    differs = (
        "pins its float layers"
        if ConvertFacts.of(graph).reads_cache
        else "has Q/DQ nodes, whose weights and ranges may be tuned"
    )
    left_out = len(cache.ranges) - len(ranges)
    note = (
        f"{model}: an engine built from this cache is not the one that was judged: {model}/{variant} "
        f"{differs}."
    )
    if left_out:
        note += f" {left_out} tensors have no range here, to keep its lifted layers and its head out of INT8."
    return JudgedCache(
        model, replace(cache, ranges=ranges), f"{note} Check what you build, or deploy the engine."
    )
