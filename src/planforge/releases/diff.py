"""What a deployment would change: what is built, against each release that is live."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from planforge.lineage.ancestry import sample_title
from planforge.planning.planner import Planner
from planforge.planning.reasons import differences
from planforge.planning.runner import Runner
from planforge.planning.watcher import Watcher
from planforge.project.specs import Scope, engine_specs
from planforge.releases.catalogue import places_of, releases_of, require_known
from planforge.releases.deploy.compatibility import interface_changes
from planforge.releases.deploy.recovery import DraftLedger, recover
from planforge.releases.descent import lacks_lineage
from planforge.releases.draft import draft, draft_ungated
from planforge.releases.gates import GateError
from planforge.releases.ledger import Ledger
from planforge.releases.release import Member, Release
from planforge.releases.shared_history import catch_up_if_possible
from planforge.sources.files import contents_digest
from planforge.steps.engine import EngineStep
from planforge.store.documents import typed
from planforge.store.manifest import Manifest
from planforge.store.store import Store
from planforge.tasks.predictions import Prediction, unmatched


@dataclass(frozen=True)
class EngineFigures:
    """Of one engine."""

    variant: str
    precision: str
    sha256: str
    basis: str | None
    metric: str | None
    """The task metric's title, if it was scored on labels."""
    score: float | None
    snr_db: float | None
    latency_ms: float | None

    @classmethod
    def of(cls, member: Member) -> "EngineFigures":
        check = member.check
        metric, score = (check.on_labels[0].title, check.on_labels[1]) if check.on_labels else (None, None)
        latency = member.latency.p50 if member.latency else None
        return cls(
            member.variant, member.precision, member.sha256, check.basis, metric, score, check.snr_db, latency
        )


@dataclass(frozen=True)
class ChangedPrediction:
    sample: str
    only_live: list[str]
    only_built: list[str]


@dataclass(frozen=True)
class ModelDiff:
    model: str
    live: EngineFigures | None
    built: EngineFigures
    inputs: list[str]
    """What differs in all that the two were made from."""
    samples_compared: int
    predictions: list[ChangedPrediction]
    notes: list[str]
    """What could not be compared, or not on equal terms."""


@dataclass(frozen=True)
class ReleaseDiff:
    live: str | None
    """NAME@ID, or None for the places that have nothing."""
    places: list[str]
    interface: list[str]
    """Changes that need `allow_io_change`."""
    models: list[ModelDiff]


@dataclass(frozen=True)
class Diff:
    built: str
    """NAME@ID of the release that `deploy` would make."""
    target: str
    refusal: str | None
    """Why it would not be released."""
    against: list[ReleaseDiff]
    notes: list[str]
    changes: bool
    """Whether any place has something else."""


def diff(planner: Planner, name: str, target: str, watcher: Watcher) -> Diff:
    require_known(planner.project, name, releases_of(planner.project), "release")
    catch_up_if_possible(planner, watcher.reporter(name))
    planner.look_at_urls(models := releases_of(planner.project)[name].models)
    ledger, notes = DraftLedger(planner.store), planner.url_notes(models)
    live = _live(planner, ledger, name, target, watcher, notes)
    try:
        drafted, refusal = draft(planner, ledger, name, target, Runner(planner, watcher)), None
        built = drafted.release
        notes += [*built.warnings, *drafted.notes]
    except GateError as error:
        if not (ungated := draft_ungated(planner, name, target, next(filter(None, live.values()), None))):
            raise
        built, refusal = ungated, str(error)
    places = defaultdict(list)
    for place, release in live.items():
        places[release.id if release else None].append(place)
    against = [_against(planner, live[each[0]], built, each) for each in places.values()]
    return Diff(str(built), target, refusal, against, notes, any(each.live != str(built) for each in against))


def _live(
    planner: Planner, ledger: Ledger, name: str, target: str, watcher: Watcher, notes: list[str]
) -> dict[str, Release | None]:
    """By place. A target that only exports has none, so its last release stands in."""
    if not planner.project.targets[target].deploy_to:
        return {"its last release": next(map(ledger.release, ledger.ids(name, target)[-1:]), None)}
    places = places_of(planner.project, target)
    silent = recover(planner, ledger, target, [ledger.site(place, name) for place in places], watcher)
    notes += [f"{place} is shown as this store last knew it: {error}" for place, error in silent.items()]
    ids = {str(place): ledger.site(place, name).live for place in places}
    return {place: ledger.release(each) if each else None for place, each in ids.items()}


def _against(planner: Planner, live: Release | None, built: Release, places: list[str]) -> ReleaseDiff:
    models = [_model_diff(planner, model, live, built) for model in built.models]
    interface = list(interface_changes(live, built)) if live else []
    return ReleaseDiff(str(live) if live else None, places, interface, models)


def _model_diff(planner: Planner, model: str, live: Release | None, built: Release) -> ModelDiff:
    store, new = planner.store, built.models[model]
    if not (live and (old := live.models.get(model))):
        return ModelDiff(model, None, EngineFigures.of(new), [], 0, [], [])
    inputs, notes = list(_changed_settings(old, new)), []
    if old.latency and new.latency and old.latency.shapes != new.latency.shapes:
        notes.append("the two were timed at different shapes")
    pairs: dict[str, tuple[list[Prediction], list[Prediction]]] = {}
    if lacks_lineage(store, live):
        notes.append("the live release has no lineage, so its inputs, samples and predictions are unknown")
    else:
        (spec,) = engine_specs(planner.project, Scope([model], [new.variant], [built.target]))
        inputs += differences(planner, planner.step(EngineStep, spec), store.manifest(old.engine_manifest))
        checks = [store.manifest(member.check_manifest) for member in (old, new)]
        if len({_validation_digest(store, check) for check in checks}) > 1:
            notes.append(
                "the two were judged on different samples or labels, so their figures do not compare"
            )
        before, after = (_predictions(store, check) for check in checks)
        pairs = {sample[0]: (before[sample], after[sample]) for sample in after if sample in before}
        if not pairs and old.check_manifest != new.check_manifest:
            notes.append(f"no predictions were compared: {_why_no_predictions(before, after)}")
    changed = list(_changed_predictions(pairs))
    return ModelDiff(
        model,
        EngineFigures.of(old),
        EngineFigures.of(new),
        list(dict.fromkeys(inputs)),
        len(pairs),
        changed,
        notes,
    )


def _changed_predictions(
    pairs: dict[str, tuple[list[Prediction], list[Prediction]]],
) -> Iterator[ChangedPrediction]:
    for sample, (then, now) in pairs.items():
        lost, gained = unmatched(then, now), unmatched(now, then)
        if lost or gained:
            yield ChangedPrediction(sample, list(map(str, lost)), list(map(str, gained)))


def _changed_settings(old: Member, new: Member) -> Iterator[str]:
    """Those that the engine's own lineage may not cover."""
    if old.preprocessing != new.preprocessing:
        yield "the preprocessing changed"
    if old.task != new.task:
        yield "the `task` changed"


def _validation_digest(store: Store, check: Manifest) -> str | None:
    record = check.datasets.get("validation")
    return contents_digest(store.records.get(record)) if record else None


def _predictions(store: Store, check: Manifest) -> dict[tuple[str, str], list[Prediction]]:
    """By each sample's name and its files' digests, so that an edited sample pairs with no other."""
    if "predictions" not in check.details:
        return {}
    listed = store.records.get(check.datasets["validation"])["samples"]
    files = {each["name"]: str(sorted(each["files"].items())) for each in listed}
    predictions = store.records.get(check.details["predictions"])
    return {
        (sample_title(each), files[each["name"]]): typed(list[Prediction], each["found"])
        for each in predictions
    }


def _why_no_predictions(before: object, after: object) -> str:
    if before and after:
        return "the two share no validation sample"
    which = "the live engine's check" if after else "the check"
    return f"{which} has none on record. That takes validation samples and a `task`, or a classifier"
