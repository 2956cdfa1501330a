"""Judging one file by the store's records: whether it is intact, revoked, loadable and up to date."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from planforge.audit.findings import Finding, Verdict, foreign
from planforge.lineage.ancestry import Ancestry
from planforge.lineage.summary import Lineage, findings, summarise
from planforge.planning.planner import Planner
from planforge.planning.reasons import differences
from planforge.project.specs import EngineSpec, engine_specs
from planforge.releases.deploy.compatibility import why_unloadable
from planforge.releases.descent import LEAVE_LINEAGE, lacks_lineage, revoked
from planforge.releases.gates import failed_gates
from planforge.releases.release import Release
from planforge.releases.signing.statement import member_lineage
from planforge.runtime.deploy.inventory import ScannedFile
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.messages import Fingerprint
from planforge.steps.auto.chosen import ChosenEngineStep
from planforge.steps.auto.tune import races_won
from planforge.steps.core.step import Step
from planforge.steps.engine import EngineConfig, EngineStep
from planforge.store.blobs import DamagedRecordError
from planforge.store.manifest import Manifest, Slot

Evidence = dict[Verdict, list[str]]

_ON_TRUST = (
    "its lineage is the deploy folder's own word, since another store made it; --key checks a signature"
)


@dataclass(frozen=True)
class Location:
    """Where a file was found."""

    host: str | None
    target: str | None
    device: Fingerprint | str | None
    """The device that must load it, or why TensorRT does not start there. None if unknown."""
    release: Release | None
    """The release that has a file of this name at this place."""
    is_found: bool = False
    """Whether the store knows of that release only from a deploy folder."""


class Examiner:
    """Gives each file its verdict. While there are `doubts` about the store, none is `current`."""

    def __init__(self, planner: Planner, doubts: Sequence[str]) -> None:
        self._planner = planner
        self._revocations = planner.revocations
        self._ancestry = Ancestry(planner.store)
        self._doubts = doubts

    def examine(self, file: ScannedFile, location: Location) -> Finding:
        evidence: Evidence = defaultdict(list, {"unknown": list(self._doubts)})
        release, name = location.release, PurePosixPath(file.path).name
        if release and file.sha256 and release.files[name] != file.sha256:
            evidence["modified"].append(
                f"{release} has {release.files[name][:12]} here, and the file is {file.sha256[:12]}"
            )
        by_digest = self._revocations.by_digest
        if revocation := by_digest.get(file.sha256 or "") or by_digest.get(file.plan_sha256 or ""):
            evidence["revoked"].append(revocation.about("the engine"))
        lineage: Lineage = {}
        if not release or release.model_of(name) or not file.sha256:
            try:
                lineage = self._engine(file, location, evidence)
            except DamagedRecordError as error:
                evidence["unknown"].append(f"its lineage cannot be told: {error}")
        finding = Finding.of(file, location.host, evidence, lineage, str(release) if release else None)
        return finding.noting(_ON_TRUST) if location.is_found and lineage else finding

    def missing(self, path: str, host: str | None, release: Release) -> Finding:
        lineage: Lineage = {}
        if model := release.model_of(PurePosixPath(path).name):
            with suppress(DamagedRecordError):
                lineage = member_lineage(self._ancestry, release.models[model])
        reasons = [f"{release} has this file, and it is not there"]
        return Finding(path, host, "missing", reasons, lineage, release=str(release))

    def _engine(self, file: ScannedFile, location: Location, evidence: Evidence) -> Lineage:
        release = location.release
        model = release and release.model_of(PurePosixPath(file.path).name)
        if release and model and (member := release.models[model]).sha256 == file.sha256:
            if lacks_lineage(store := self._planner.store, release):
                evidence["revoked"] += revoked(store, self._revocations, release, model)
                evidence["unknown"].append(f"it is as {release} has it, but has no lineage; {LEAVE_LINEAGE}")
                return {}
            build = self._ancestry.manifest(member.engine_manifest)
            slot = Slot(EngineStep.kind, model, member.variant, release.target)
            self._judge([build], location, evidence, [slot])
            target = location.target or release.target
            evidence["stale"] += failed_gates(self._planner, release, model, target)
            return member_lineage(self._ancestry, member)
        digest = file.plan_sha256 or file.sha256
        makers = self._ancestry.store.makers(digest) if digest else []
        builds = [step for step in makers if step.outputs.get("engine") == digest]
        if not builds:
            self._judge_foreign(file, location.device, evidence)
            return {}
        # The same bytes may have been built again, from inputs that are sound.
        sound = [build for build in builds if not self._revocations.behind(build)] or builds
        self._judge(sound, location, evidence)
        return summarise(self._ancestry, sound[-1], findings(self._ancestry, builds))

    def _judge(
        self, builds: Sequence[Manifest], location: Location, evidence: Evidence, own: Sequence[Slot] = ()
    ) -> None:
        build, device = builds[-1], location.device
        evidence["revoked"] += self._revocations.behind(build).values()
        if isinstance(device, Fingerprint):
            built = EngineConfig.of(build)
            evidence["incompatible"] += why_unloadable(built.device, built.options, device)
        elif device:
            evidence["incompatible"].append(device)
        evidence["stale"] += self._why_stale(builds, location.target, own)

    def _judge_foreign(self, file: ScannedFile, device: Fingerprint | str | None, evidence: Evidence) -> None:
        evidence["unknown"] += ["this store did not build it"] * bool(file.sha256) + [foreign(file)]
        reason = file.header.why_incompatible(device) if isinstance(device, Fingerprint) else device
        if reason and file.header.runtime:
            evidence["incompatible"].append(reason)

    def _why_stale(
        self, builds: Sequence[Manifest], target: str | None, own: Sequence[Slot] = ()
    ) -> list[str]:
        """Why an engine is stale. Empty if the project still asks for any of the `builds` that made it.

        A manifest keeps the names that it was first built under, so it is compared with every engine of the
        project, in case of a rename. The reasons are for the closest match: one of `own`, or the last build.
        """
        races = races_won(self._planner.store, builds[-1])
        chosen_for = (race.slot._replace(kind=EngineStep.kind) for race in reversed(races))
        named = [*own, *(build.slot for build in reversed(builds)), *chosen_for]
        on_target = [slot._replace(target=target or slot.target) for slot in named]
        nearest = [self._specs[slot] for slot in on_target if slot in self._specs]
        others = [spec for spec in self._specs.values() if target in (None, spec.target)]
        if any(self._is_current(spec, build) for spec in (*nearest, *others) for build in builds):
            return []
        if not nearest:
            return [f"the project no longer has {on_target[0]}"]
        try:
            step = self._planner.step(EngineStep, nearest[0])
            reasons = list(dict.fromkeys(differences(self._planner, step, builds[-1])))
            return reasons or ["its inputs have changed"]
        except PlanforgeError as error:
            return [f"today's inputs cannot be compared with it: {error}"]

    @cached_property
    def _specs(self) -> dict[Slot, EngineSpec]:
        specs = engine_specs(self._planner.project)
        return {Slot(EngineStep.kind, spec.model, spec.variant, spec.target): spec for spec in specs}

    def _is_current(self, spec: EngineSpec, build: Manifest) -> bool:
        try:
            return self._asks_for(self._planner.step(EngineStep, spec), build)
        except DamagedRecordError:
            raise
        except PlanforgeError:
            return False

    def _asks_for(self, step: Step, made: Manifest) -> bool:
        """Whether today's step has the key of `made`. A later `--force` or `gc` does not change that."""
        if isinstance(step, ChosenEngineStep):
            races = races_won(self._planner.store, made)
            return self._gave(step, made) or any(self._asks_for(step.race, race) for race in races)
        parents = self._ancestry.parents(made)
        return (
            made.needed == step.needs.keys()
            and step.asks_for(made, parents)
            and all(
                self._asks_for(need, parents[role]) or self._gave(need, parents[role])
                for role, need in step.needs.items()
            )
        )

    def _gave(self, step: Step, made: Manifest) -> bool:
        """Whether today's step has the same outputs as `made`, though its inputs differ."""
        result = self._planner.status(step).result
        return result is not None and result.outputs == made.outputs
