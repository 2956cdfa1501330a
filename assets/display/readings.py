"""What each check should say of each target, by what the store holds now."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import dagster as dg

from planforge.assets.display.metadata import Metadata, metadata_of, table, verdict_line
from planforge.assets.display.task_metadata import result_description
from planforge.audit.findings import FAILING
from planforge.audit.latest import FileVerdict, LatestAudits, revoked_files
from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus, engine_statuses
from planforge.releases.catalogue import release_scopes, releases_of
from planforge.releases.deploy.holdups import Prospect
from planforge.releases.ledger import Ledger, Site
from planforge.releases.sites import Sites
from planforge.reports.markdown import literal, paragraphs
from planforge.resources.internals import checked_materialisation
from planforge.steps.accuracy import AccuracyFacts, AccuracyStep
from planforge.steps.core.records import CheckFacts
from planforge.steps.core.step import Step
from planforge.steps.engine import EngineStep
from planforge.store.manifest import Manifest
from planforge.store.store import Store

FRESH, AUDIT = "fresh", "audit"

Grade = Literal["passed", "warning", "failed"]
_BEST_FIRST: tuple[Grade, ...] = ("passed", "warning", "failed")
_AFTER_A_MISS = (
    "It will not be released. Calibrate on more samples like those that it will see, use a wider precision, "
    "or loosen the gate under `accuracy` in the project file. Then materialise the engine."
)
_AFTER_AN_AUDIT = {
    "unreachable": "Bring the host back, and execute this check again.",
    "revoked": "Materialise the deployment to replace what is revoked, or roll back.",
    "incompatible": "Materialise the deployment, to build for the device as it is now.",
    "unknown": "Delete what this store did not build, or restore the store's records.",
    "modified": "Find out who changed the file. Materialising the deployment restores it.",
    "missing": "Materialising the deployment restores what is missing.",
}


@dataclass(frozen=True)
class Reading:
    target: str | None
    grade: Grade
    summary: str
    description: str | None = None
    """Markdown. Default: the summary."""
    metadata: Metadata = field(default_factory=dict)
    is_vacuous: bool = False
    """There is nothing to check yet, so it is shown only in place of an earlier result."""

    def evaluation(
        self, check: dg.AssetCheckKey, made: dg.EventLogRecord | None = None
    ) -> dg.AssetCheckEvaluation:
        """`made` is the target's latest materialisation. The Partitions tab shows only a result for that."""
        return dg.AssetCheckEvaluation(
            check.asset_key,
            check.name,
            passed=self.grade == "passed",
            metadata=self.metadata,
            severity=dg.AssetCheckSeverity.WARN if self.grade == "warning" else dg.AssetCheckSeverity.ERROR,
            description=self.description or paragraphs(self.summary),
            partition=self.target,
            target_materialization_data=checked_materialisation(made),
        )


def worst_last(readings: Iterable[Reading]) -> list[Reading]:
    """A check's Overview shows only its latest result, so that must be the worst, and tell of the others."""
    own = list(readings)
    if len(own) > 1:
        targets = table(
            [{"target": each.target, "check": each.grade, "because": each.summary} for each in own]
        )
        own = [
            replace(
                each,
                description=f"On {literal(str(each.target))}: {each.description or paragraphs(each.summary)}",
                metadata={"all targets": targets, **each.metadata},
            )
            for each in own
        ]
    return sorted(own, key=lambda each: (not each.is_vacuous, _BEST_FIRST.index(each.grade)))


def freshness(status: EngineStatus) -> Reading:
    target, why = status.spec.target, "; ".join(status.reasons)
    if status.state == "fresh":
        unanswered = f" The device did not answer when last asked: {status.outage}" if status.outage else ""
        return Reading(target, "passed", f"It is made from today's inputs.{unanswered}")
    if status.state == "failed":
        return Reading(target, "failed", f"It fails to build: {why}")
    told = f"It is stale: {why}." if status.state == "stale" else "It is not built yet."
    return Reading(target, "warning", f"{told} Materialise it to bring it up to date.")


def verdict(store: Store, status: EngineStatus, kind: type[Step]) -> Reading:
    """Of a check in the registry, such as `accuracy`. A stale engine keeps the verdict that it had."""
    target = status.spec.target
    if check := status.current.get(kind) or _last_check(store, status, kind):
        return _judged(store, target, check)
    if status.engine is None:
        return Reading(target, "warning", "There is no engine to check yet.", is_vacuous=True)
    told = "; ".join(status.reasons) or "it has not been checked"
    return Reading(target, "warning", f"No verdict: {told}. Materialise the engine.")


def _last_check(store: Store, status: EngineStatus, kind: type[Step]) -> Manifest | None:
    if EngineStep in status.current or status.engine is None:
        return None
    checks = filter(None, map(store.readable, store.findings(status.engine)))
    own = (each for each in checks if each.slot[:3] == (kind.kind, status.spec.model, status.spec.variant))
    return max(own, key=lambda each: each.created, default=None)


def _judged(store: Store, target: str, check: Manifest) -> Reading:
    facts = CheckFacts.of(check)
    grade: Grade = "passed" if facts.verdict == "pass" else "failed" if facts.verdict else "warning"
    description = result_description(check)
    if check.slot.kind == AccuracyStep.kind and facts.verdict == "fail":
        advice = [each for each in facts.warnings if each not in AccuracyFacts.of(check).notes]
        description = "\n\n".join(filter(None, [description, paragraphs(*advice), _AFTER_A_MISS]))
    return Reading(target, grade, verdict_line(check), description, metadata_of(store, check))


def audit(planner: Planner, ledger: Ledger, sites: Sites, name: str, target: str) -> Reading:
    """By each host's latest audit, and what was revoked or deployed since."""
    latest, rows, unaudited, next_steps = LatestAudits(planner.store), [], [], []
    for site in sites.of(target, name):
        found, host = latest.get(site), site.place.host or "here"
        if found and not found.files:
            continue
        files: Sequence[FileVerdict] = found.files if found else ()
        if not any(each.verdict == "revoked" for each in files):
            files = [*revoked_files(planner, ledger, site), *files]
        unaudited += [f"{host}: not audited since it was deployed"] * bool(site.live and not found)
        next_steps += [_next_step(sites, site, each.verdict) for each in files if each.verdict in FAILING]
        rows += [
            {
                "host": host,
                "file": each.path,
                "verdict": each.verdict,
                "reasons": "; ".join(each.reasons),
                "audited": f"{found.time[:19]}Z" if found else "",
            }
            for each in files
        ]
    problems = list(filter(None, (ledger.snapshot.damage, planner.revocations.snapshot.damage)))
    if not (rows or unaudited or problems):
        return Reading(target, "passed", "nothing is deployed", is_vacuous=True)
    told = [f"{row['host']}: {row['verdict']}" for row in rows if row["verdict"] != "current"]
    metadata: Metadata = {"files": table(rows)} if rows else {}
    if next_steps:
        metadata["next step"] = " ".join(dict.fromkeys(next_steps))
    grade: Grade = "failed" if next_steps or problems else "warning" if unaudited else "passed"
    summary = "; ".join(dict.fromkeys([*problems, *told, *unaudited])) or "every file is as it was deployed"
    return Reading(target, grade, summary, metadata=metadata)


def _next_step(sites: Sites, site: Site, verdict: str) -> str:
    if verdict in ("unreachable", "unknown"):
        return _AFTER_AN_AUDIT[verdict]
    if why := sites.left_behind(site):
        return f"Delete {site.name} from {site.place}, since {why}."
    if site.is_held:
        release = f"{site.name}@{site.live}" if verdict in ("modified", "missing") else site.name
        return f"{site.place} is held, so materialising leaves it alone. Run `planforge deploy {release}`."
    return _AFTER_AN_AUDIT[verdict]


def liveness(planner: Planner, ledger: Ledger, sites: Sites, name: str, target: str) -> Reading:
    """Whether what is built is what is live."""
    own, latest = sites.of(target, name), LatestAudits(planner.store)
    left = [
        f"{name}@{site.live} is still live in {site.place}, although {why}."
        for site in own
        if (why := sites.left_behind(site)) and not latest.is_empty(site)
    ]
    if all(map(sites.left_behind, own)):
        return Reading(target, "warning", "\n".join(left) or "It is no longer deployed.", is_vacuous=not left)
    prospect = Prospect.of(planner, ledger, name, target)
    is_unused = not (planner.project.targets[target].auto_deploy or any(site.entries for site in own))
    if prospect.refusal and _has_engines_to_build(planner, name, target):
        told = ["Its engines are stale or not built. Materialise this asset to build and deploy them."]
    elif holdups := prospect.holdups:
        told = ["What is built is held back.", *holdups]
    elif prospect.behind:
        places = ", ".join(str(site.place) for site in prospect.behind)
        told = [f"What is built is not live in {places}. Materialise this asset to deploy it."]
    elif not left:
        return Reading(target, "passed", f"What is built was deployed, as release {prospect.release}.")
    else:
        told = []
    return Reading(target, "warning", "\n".join([*told, *left]), is_vacuous=is_unused)


def _has_engines_to_build(planner: Planner, name: str, target: str) -> bool:
    scopes = release_scopes(releases_of(planner.project)[name], target)
    statuses = (status for scope in scopes for status in engine_statuses(planner, scope))
    return any(status.accuracy is None and status.state != "failed" for status in statuses)
