"""Running steps and committing what they make. A step that fails or is killed stores nothing."""

import errno
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib import metadata
from pathlib import Path

from planforge import __version__
from planforge.planning.fetching import remote_of
from planforge.planning.planner import Planner
from planforge.planning.watcher import NOBODY, Failure, Watcher
from planforge.runtime.errors import PlanforgeError, TransientError
from planforge.runtime.progress import Reporter
from planforge.steps.core.context import DeviceAccess, StepContext
from planforge.steps.core.step import Step
from planforge.store.manifest import CANDIDATE, Manifest, Slot, timestamp

_LIBRARIES = ("numpy", "onnx", "onnx-ir", "onnxruntime", "opencv-python-headless")


class Runner:
    """Runs each step once, unless it is forced later. The manifests record `run`, the Dagster run's ID."""

    def __init__(
        self,
        planner: Planner,
        watcher: Watcher = NOBODY,
        run: str | None = None,
        gpu: DeviceAccess | None = None,
        offline: bool = False,
    ) -> None:
        self.remote = None if offline else remote_of(planner, watcher.reporter("remote"))
        self._gpu = gpu or planner.devices
        self._planner = planner
        self._store = planner.store
        self._watcher = watcher
        self._run = run
        self._results: dict[Slot, Manifest] = {}
        self._errors: dict[Slot, Exception] = {}

    def ensure(self, step: Step, newer_than: str = "") -> Manifest:
        """A step's result, made first if need be, along with those that it needs.

        `newer_than` forces this step, but not its parents, to run unless its result is newer than that time.
        A flag would not do: two targets with the same key would each make it again.
        """
        if step.slot in self._errors:
            raise self._errors[step.slot]
        if step.slot not in self._results or self._results[step.slot].created < newer_than:
            parents = {role: self.ensure(need) for role, need in step.needs.items()}
            key = step.key(parents)
            try:
                with _explaining_shortages(self._store.root), self._planner.sources.downloads.naming_urls():
                    self._results[step.slot] = self._reuse_or_run(step, key, parents, newer_than)
            except Exception as error:
                self._errors[step.slot] = error
                self._planner.failures.put(step.slot, key, Failure.of(error))
                self._watcher.failed(step.slot, Failure.of(error))
                raise
        return self._results[step.slot]

    def result_of(self, step: Step) -> Manifest | None:
        """What `ensure` has made or reused for a step."""
        return self._results.get(step.slot)

    def ensure_from(self, step: Step, parents: Mapping[str, Manifest]) -> Manifest:
        """The same, for a step whose parents are earlier results. It is no part of any build."""
        with _explaining_shortages(self._store.root):
            return self._reuse_or_run(step, step.key(parents), parents, is_head=False)

    def _reuse_or_run(
        self,
        step: Step,
        key: str,
        parents: Mapping[str, Manifest],
        newer_than: str = "",
        is_head: bool = True,
    ) -> Manifest:
        self._store.create()
        reporter = self._watcher.reporter(str(step.slot))
        with self._sole_maker(key, reporter), self._store.scratch() as scratch:
            result = self._reusable(step, parents, may_fetch=not newer_than)
            # A date in the future comes from a wrong clock, and says nothing of when it was made.
            is_forced = result and newer_than and not newer_than <= result.created <= timestamp()
            if result is None or (is_forced and not step.adopted(parents)):
                if self.remote:
                    self.remote.timing_cache(step)
                context = self._context(step, dict(parents), scratch, reporter, newer_than)
                result = self._commit(step, key, context)
                self._watcher.made(step.slot, result)
            if is_head:
                self._store.set_head(step.slot, result)
                self._planner.failures.clear(step.slot)
        return result

    def _reusable(self, step: Step, parents: Mapping[str, Manifest], may_fetch: bool) -> Manifest | None:
        if self.remote:
            self.remote.connect()
        result = self._planner.reusable(step, parents)
        if self.remote and may_fetch and not result and (result := self.remote.result(step, parents)):
            self._watcher.reporter(str(step.slot)).log("info", "taken from the remote")
        return result

    def _context(
        self, step: Step, parents: dict[str, Manifest], scratch: Path, reporter: Reporter, newer_than: str
    ) -> StepContext:
        return StepContext(
            step.slot.target,
            parents,
            self._store,
            self._planner.devices,
            self._gpu,
            scratch,
            reporter,
            _CandidateRunner(self, parents, newer_than),
            self._planner.revocations.makers,
        )

    def _commit(self, step: Step, key: str, context: StepContext) -> Manifest:
        started, records = time.monotonic(), self._store.records
        try:
            result = step.run(context)
        finally:
            # Also after a failure, whose real cause may be an input that was still being written.
            _require_unchanged(step)
        seconds = time.monotonic() - started
        manifest = Manifest(
            slot=step.slot,
            key=key,
            recipe=step.recipe,
            files=step.digests,
            datasets={role: records.put(selection.listing) for role, selection in step.datasets.items()},
            settings=step.settings,
            parents={role: parent.id for role, parent in context.parents.items()},
            outputs=self._taken(result.outputs),
            state=self._taken(result.state),
            details={role: records.put(detail) for role, detail in result.details.items()},
            facts=result.facts.stored(),
            created=timestamp(),
            seconds=round(seconds, 3),
            run=self._run,
            libraries={"planforge": __version__, **{name: _version(name) for name in _LIBRARIES}},
        )
        self._store.commit(manifest)
        return manifest

    def _taken(self, files: Mapping[str, Path | None]) -> dict[str, str]:
        objects = self._store.objects
        return {
            role: path.name if path.parent == objects.folder else objects.take(path)
            for role, path in files.items()
            if path
        }

    def _sole_maker(self, key: str, reporter: Reporter) -> AbstractContextManager[None]:
        waiting = "waiting for another run that is making the same thing"
        return self._store.turn(key, lambda: reporter.log("info", waiting))


class _CandidateRunner:
    """A candidate is no slot's latest result, and its failure is for the step that ran it to deal with."""

    def __init__(self, runner: Runner, parents: dict[str, Manifest], newer_than: str) -> None:
        self._runner, self._parents, self._newer_than = runner, parents, newer_than
        self._results: dict[Step, Manifest] = {}

    def run(self, name: str, step: Step) -> Manifest:
        if error := self._runner._errors.get(step.slot):  # another variant's, which has failed already
            raise error
        own = self._parents_of(step)
        result = self._runner._reuse_or_run(step, step.key(own), own, self._newer_than, is_head=False)
        self._results[step] = self._parents[CANDIDATE + name] = result
        return result

    def stored(self, name: str, step: Step) -> Manifest | None:
        if result := self._runner._reusable(step, self._parents_of(step), may_fetch=True):
            self._results[step] = self._parents[CANDIDATE + name] = result
        return result

    def revoked_behind(self, result: Manifest) -> list[str]:
        return list(self._runner._planner.revocations.behind(result).values())

    def _parents_of(self, step: Step) -> dict[str, Manifest]:
        return {
            role: self._results.get(need) or self._runner.ensure(need) for role, need in step.needs.items()
        }


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:  # installed under another name, such as onnxruntime-gpu
        return "unknown"


def _require_unchanged(step: Step) -> None:
    for file in step.sources():
        if file.has_changed():
            raise TransientError(
                f"{file.path} changed during the build, so nothing was stored for {step.slot}. "
                "Build again once the file is complete."
            )


@contextmanager
def _explaining_shortages(root: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise PlanforgeError(
            f"This machine ran out of memory ({error!r}). Give the model's inputs smaller shapes."
        ) from None
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space (`planforge gc` may help)" if full else f"Check the store {root}"
        raise TransientError(f"{error}. Nothing stored was lost. {remedy}, then build again.") from error
