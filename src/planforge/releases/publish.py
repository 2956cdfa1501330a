"""Making a release, and finding the one that `NAME[@ID]` stands for."""

import json
from contextlib import nullcontext
from dataclasses import replace

from planforge.planning.planner import Planner
from planforge.planning.runner import Runner
from planforge.planning.watcher import Watcher
from planforge.releases.catalogue import places_of, releases_of
from planforge.releases.deploy.recovery import DraftLedger, recover, recover_or_warn
from planforge.releases.draft import draft
from planforge.releases.gates import require_shippable
from planforge.releases.ledger import Entry, Ledger
from planforge.releases.release import ENVELOPE, STATEMENT, Release
from planforge.releases.shared_history import catch_up, fetch, share
from planforge.releases.signing.envelopes import load_private_key, sign
from planforge.releases.signing.statement import statement_for
from planforge.runtime.errors import InputError
from planforge.runtime.inference.release import RECORD
from planforge.runtime.progress import SILENT, Reporter
from planforge.store.documents import plain


class _OneReporter(Watcher):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def reporter(self, subject: str) -> Reporter:
        return self._reporter


def publish(
    planner: Planner,
    name: str,
    target: str,
    run: str | None = None,
    reporter: Reporter = SILENT,
    offline: bool = False,
) -> Release:
    """Release what is built. The same engines give the same release, however often."""
    store = planner.store
    catch_up(planner, reporter, offline)
    if not store.exists:
        draft(planner, Ledger(store), name, target)  # raises what is missing, without creating a store
    with store.reading(), store.lock("release") if store.is_writable else nullcontext():
        ledger = Ledger(store)
        release = _gated(planner, ledger, name, target, run, reporter, offline)
        is_latest = ledger.ids(name, target)[-1:] == [release.id]
        if not (is_latest or store.is_writable):
            raise InputError(
                f"What is built is not released yet, and the store {store.root} is read-only. Name an "
                f"earlier release as {name}@ID (see `planforge history {name}`), or work on a copy of the "
                "store."
            )
        if release.id in ledger.published:
            record = ledger.published[release.id].record
            release = ledger.release(release.id)
        else:
            release = _with_provenance(planner, release)
            record = store.records.put(release)
        if not is_latest:
            ledger.append(Entry("release", "done", name, target, release.id, record, run=run))
    if not (is_latest or offline):
        share(planner, reporter)
    return release


def rehearse(planner: Planner, reference: str, target: str, reporter: Reporter, offline: bool) -> Release:
    """As `resolve`, but no release is made."""
    if "@" in reference:
        return resolve(planner, reference, target, reporter, offline)
    catch_up(planner, reporter, offline)
    if not planner.store.exists:
        draft(planner, Ledger(planner.store), reference, target)  # raises what is missing
    with planner.store.reading():
        ledger = DraftLedger(planner.store)
        release = _gated(planner, ledger, reference, target, None, reporter, offline)
        return ledger.release(release.id) if release.id in ledger.published else release


def _gated(
    planner: Planner,
    ledger: Ledger,
    name: str,
    target: str,
    run: str | None,
    reporter: Reporter,
    offline: bool,
) -> Release:
    _look_at_urls(planner, name, reporter, offline)
    planner.reassess()  # what was planned before the lock may have been collected
    _learn_what_is_live(planner, ledger, name, target, reporter, offline)
    drafted = draft(planner, ledger, name, target, Runner(planner, _OneReporter(reporter), run))
    for variant, reasons in drafted.passed_over.items():
        reporter.log("info", f"passing over {variant}: {'; '.join(reasons)}")
    for note in [*drafted.release.warnings, *drafted.notes]:
        reporter.log("warning", note)
    return drafted.release


def _look_at_urls(planner: Planner, name: str, reporter: Reporter, offline: bool) -> None:
    """An engine whose source has changed is as stale as one whose file has."""
    settings = releases_of(planner.project).get(name)
    models = settings.models if settings else ()
    if not offline:
        planner.look_at_urls(models)
    for note in planner.url_notes(models):
        reporter.log("warning", note)


def _learn_what_is_live(
    planner: Planner, ledger: Ledger, name: str, target: str, reporter: Reporter, offline: bool
) -> None:
    """For the gates that compare with it. Another store may have deployed it."""
    project = planner.project
    settings = project.releases.get(name)
    if not (settings and settings.regression_gates and project.targets[target].deploy_to):
        return
    sites = [ledger.site(place, name) for place in places_of(project, target)]
    silent = recover(planner, ledger, target, sites, _OneReporter(reporter))
    gates = ", ".join(f"`{gate}`" for gate in settings.regression_gates)
    for place, error in silent.items():
        if not (offline or ledger.ids(name, target)):
            raise type(error)(
                f"{gates} cannot be checked, since this store has no release of {name} and {place} cannot "
                f"tell what is live: {error}\nMend that, or add --offline to go on without comparing."
            )
        reporter.log("warning", f"{gates} go by this store alone for {place}: {error}")


def resolve(
    planner: Planner, reference: str, target: str, reporter: Reporter = SILENT, offline: bool = False
) -> Release:
    """The release that `NAME[@ID]` names, if it may ship. With no ID, what is built is released."""
    name, has_id, prefix = reference.partition("@")
    if not has_id:
        return publish(planner, name, target, reporter=reporter, offline=offline)
    catch_up(planner, reporter, offline)
    ledger = Ledger(planner.store)
    if not any(each.startswith(prefix) for each in ledger.ids(name, target)):
        recover_or_warn(planner, ledger, name, target, _OneReporter(reporter))
    release = ledger.find(name, prefix)
    if release.target != target and release.target in planner.project.targets:
        raise InputError(f"{release} was made for target {release.target}, not {target}.")
    require_shippable(planner, release, target, reporter)
    fetch(planner, release.objects, offline)
    for warning in release.warnings:
        reporter.log("warning", warning)
    return release


def _with_provenance(planner: Planner, release: Release) -> Release:
    """Add release.json, the provenance and its signature. Each covers the files added before it."""

    def add(name: str, document: object) -> bytes:
        nonlocal release
        data = json.dumps(document, default=plain, indent=2).encode() + b"\n"
        release = replace(release, files=release.files | {name: planner.store.records.put_bytes(data)})
        return data

    add(RECORD, release)
    statement = add(STATEMENT, statement_for(planner.store, release))
    if key := planner.project.targets[release.target].signing_key:
        add(ENVELOPE, sign(statement, load_private_key(key)))
    return release
