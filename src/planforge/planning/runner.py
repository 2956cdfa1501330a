"""Running steps and committing what they make. A step that fails or is killed stores nothing."""

import errno
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from filelock import Timeout

from planforge import __version__
from planforge.planning.failures import Failure, TransientError
from planforge.planning.planner import Planner
from planforge.planning.watcher import NOBODY, Watcher
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.progress import Reporter
from planforge.steps.makers import make
from planforge.steps.step import Step
from planforge.steps.work import StepContext, StepResult
from planforge.store.documents import plain
from planforge.store.manifest import CANDIDATE, Manifest, Slot, timestamp

_LIBRARIES = ("numpy", "onnx", "onnx-ir", "onnxruntime", "opencv-python-headless")


class Runner:
    """`run` names the Dagster run in the manifests."""

    def __init__(self, planner: Planner, watcher: Watcher = NOBODY, run: str | None = None) -> None:
        self._planner = planner
        self._store = planner.store
        self._watcher = watcher
        self._run = run
        self._results: dict[Slot, Manifest] = {}
        self._errors: dict[Slot, Exception] = {}

    def ensure(self, step: Step, newer_than: str = "") -> Manifest:
        """A step's result, made first if need be, along with those that it needs.

        `newer_than` is a timestamp that forces this step alone. It is a time, not a flag, so that two
        targets with the same key make it once between them.
        """
        if step.slot in self._errors:
            raise self._errors[step.slot]
        if step.slot not in self._results:
            parents = {role: self.ensure(need) for role, need in step.needs.items()}
            key = step.key(parents)
            try:
                with _explaining_shortages(self._store.root):
                    self._results[step.slot] = self._settle(step, key, parents, newer_than)
            except Exception as error:
                self._errors[step.slot] = error
                self._planner.failures.put(step.slot, key, Failure.of(error))
                self._watcher.failed(step.slot, Failure.of(error))
                raise
        return self._results[step.slot]

    def _settle(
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
            result = self._planner.reusable(step, parents)
            # A date in the future comes from a wrong clock, and says nothing of when it was made.
            if result is None or (newer_than and not newer_than <= result.created <= timestamp()):
                result = self._make(self._work(step, dict(parents), scratch, reporter), key)
                self._watcher.made(step.slot, result)
            if is_head:
                self._store.set_head(step.slot, result)
                self._planner.failures.clear(step.slot)
        return result

    def _work(
        self, step: Step, parents: dict[str, Manifest], scratch: Path, reporter: Reporter
    ) -> StepContext:
        def turn_to(name: str) -> Manifest:
            candidate = step.candidates[name]
            own = {role: self.ensure(need) for role, need in candidate.needs.items()}
            parents[CANDIDATE + name] = self._settle(candidate, candidate.key(own), own, is_head=False)
            return parents[CANDIDATE + name]

        planner = self._planner
        return StepContext(
            step, parents, planner.project, self._store, planner.devices, scratch, reporter, turn_to
        )

    def _make(self, work: StepContext, key: str) -> Manifest:
        started = time.monotonic()
        try:
            outcome = make(work)
        finally:
            # This also explains a failure: half a file gives errors that its finished self would not.
            _require_unchanged(work.step)
        manifest = self._manifest(work, key, outcome, time.monotonic() - started)
        self._store.commit(manifest)
        return manifest

    def _manifest(self, work: StepContext, key: str, outcome: StepResult, seconds: float) -> Manifest:
        step, records = work.step, self._store.records
        return Manifest(
            slot=step.slot,
            key=key,
            recipe=step.order.recipe,
            files=step.digests,
            datasets={role: records.put(selection.listing) for role, selection in step.datasets.items()},
            settings=step.settings,
            parents={role: parent.id for role, parent in work.parents.items()},
            outputs=self._taken(outcome.outputs),
            state=self._taken(outcome.state),
            details={role: records.put(detail) for role, detail in outcome.details.items()},
            facts=plain(outcome.facts),
            created=timestamp(),
            seconds=round(seconds, 3),
            run=self._run,
            libraries={"planforge": __version__, **{name: _version(name) for name in _LIBRARIES}},
        )

    def _taken(self, files: Mapping[str, Path | None]) -> dict[str, str]:
        objects = self._store.objects
        return {
            role: path.name if path.parent == objects.folder else objects.take(path)
            for role, path in files.items()
            if path
        }

    @contextmanager
    def _sole_maker(self, key: str, reporter: Reporter) -> Iterator[None]:
        lock = self._store.lock(key)
        try:
            lock.acquire(timeout=2)
        except Timeout:
            reporter.log("info", "waiting for another run that is making the same thing")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()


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
