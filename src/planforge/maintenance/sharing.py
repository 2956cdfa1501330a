"""`push` and `pull`: the whole store to the remote, and from it all that the project needs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from planforge.maintenance.gc import kept_releases
from planforge.planning.fetching import fetch_devices, fetch_results, plannable_steps
from planforge.planning.planner import Planner
from planforge.planning.status import engine_statuses
from planforge.project.schema import ProjectSettings
from planforge.project.specs import engine_specs
from planforge.releases.ledger import Ledger
from planforge.remote.credentials import shown
from planforge.remote.fetcher import HEALING
from planforge.remote.files import RemoteError, RemoteFiles
from planforge.remote.layout import DEVICES, RESULTS, pointer
from planforge.remote.results import RemoteResults
from planforge.remote.sender import EditedJournalError, Sender
from planforge.remote.unshared import not_shared, unshared_entries, unshared_results
from planforge.runtime.errors import InputError
from planforge.runtime.progress import SILENT, Reporter
from planforge.sources.devices import within_reach
from planforge.steps.engine import EngineStep
from planforge.store.blobs import DamagedRecordError
from planforge.store.journals import LEDGER, REVOCATIONS


@dataclass(frozen=True)
class Transferred:
    remote: str
    objects: int
    bytes: int
    records: int
    entries: int
    """Of the ledger and the revocations."""
    problems: list[str]
    """Files that are missing or damaged where they were to come from."""
    notes: list[str]


def push(project: ProjectSettings, reporter: Reporter = SILENT) -> Transferred:
    url, planner = _url(project), Planner(project)
    store, problems = planner.store, list[str]()
    steps = store.manifest_ids() | _result_ids(planner)
    try:
        sender = Sender(RemoteFiles(url, store, reporter, create=True), store, project.path.parent)
        notes = ["Nothing had been pushed there before, so this started a new remote."] * sender.files.is_new
        with store.reading():
            sender.files.mark()
            problems += _push_journal(sender, REVOCATIONS)
            problems += _push_journal(sender, LEDGER)
            sender.steps(steps)
            sender.point(_respelled(planner))
            sender.point(_devices(sender, planner))
    except RemoteError as error:
        raise not_shared(error, unshared_entries(store) + unshared_results(store, url, steps)) from None
    problems += (f"{problem}. Run `planforge verify`." for problem in sender.problems)
    notes += (
        f"{status.spec} has no current engine here to share: {'; '.join(status.reasons)}"
        for status in engine_statuses(planner)
        if EngineStep not in status.current
    )
    return Transferred(
        shown(url), sender.objects, sender.bytes, sender.records, sender.entries, problems, notes
    )


def _push_journal(sender: Sender, name: str) -> Iterator[str]:
    """An edited journal stays here, and holds back nothing else."""
    try:
        sender.journal(name, is_thorough=True)
    except EditedJournalError as error:
        yield f"{error} Its new entries were not shared."


def _result_ids(planner: Planner) -> set[str]:
    """Some steps make no object and run no engine, so only `results` lists them."""
    results = planner.store.results
    return {result.id for key in results.names() if (result := planner.store.result(key))}


def _respelled(planner: Planner) -> Iterator[tuple[str, str]]:
    """Results that are current under another key than their own, since a setting is spelled anew."""
    for step in plannable_steps(planner, engine_specs(planner.project)):
        status = planner.status(step)
        if status.key and status.result and status.result.key != status.key:
            yield RESULTS, pointer(status.key, status.result.created, status.result.id)


def _devices(sender: Sender, planner: Planner) -> Iterator[tuple[str, str]]:
    """Only those with a current engine: what a machine merely probed is of no use to others."""
    built = {status.spec.target for status in engine_statuses(planner) if EngineStep in status.current}
    for target in built:
        if (known := planner.devices.seen_here(target)) and known == planner.devices.last_known(target):
            name, seen = planner.devices.shared_name(target), known.seen.isoformat(timespec="microseconds")
            yield DEVICES, pointer(name, seen, sender.document(known))


def pull(project: ProjectSettings, reporter: Reporter = SILENT) -> Transferred:
    url, planner = _url(project), Planner(project)
    store, specs = planner.store, engine_specs(project)
    store.create()
    remote = RemoteResults(url, store, planner.revocations, reporter, is_strict=True)
    fetcher = remote.fetcher
    fetcher.journal(LEDGER)
    fetcher.all_lineage()
    ledger = Ledger(store)
    fetcher.releases({entry.record for entry in ledger.published.values() if entry.record})
    for release_id in set(kept_releases(project, ledger)):
        with suppress(DamagedRecordError):  # the fetcher tells of it
            fetcher.fetch_objects(ledger.release(release_id).objects)
    planner.download(project.models, lambda url: reporter)  # keys are worked out from their bytes
    planner.devices.refresh_all(
        (spec.target for spec in specs if within_reach(project, spec.target)), reporter
    )
    fetch_devices(planner, remote, specs)
    for step in fetch_results(planner, remote, specs):
        reporter.log("debug", f"took {step.slot}")
    for step in plannable_steps(planner, specs):
        if not planner.status(step).result:
            remote.timing_cache(step)
    notes = list(_left_to_do(planner))
    planner.sources.save()
    problems = [f"{problem}. {HEALING}" for problem in dict.fromkeys(fetcher.problems)]
    return Transferred(
        shown(url), fetcher.objects, fetcher.bytes, fetcher.records, fetcher.entries, problems, notes
    )


def _left_to_do(planner: Planner) -> Iterator[str]:
    statuses = engine_statuses(planner)
    for target, known in {each.spec.target: each.device for each in statuses}.items():
        if known and (planner.devices.outage(target) or not within_reach(planner.project, target)):
            yield f"Target {target} was not reached, so it is taken as it was on {known.seen:%Y-%m-%d}."
    for status in statuses:
        if not status.steps or len(status.current) < len(status.steps):
            yield f"{status.spec} is left for `planforge build`: {'; '.join(status.reasons)}"


def _url(project: ProjectSettings) -> str:
    if not project.remote:
        raise InputError(
            f"This project has no remote. Give it `remote: s3://BUCKET/FOLDER` or a folder in {project.path}."
        )
    return project.remote
