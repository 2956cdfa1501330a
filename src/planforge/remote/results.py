"""Taking steps' results and timing caches from the remote, instead of making them."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import TypeVar

from planforge.lineage.revocations import Revocations
from planforge.remote.fetcher import HEALING, Fetcher
from planforge.remote.files import RemoteError, RemoteFiles
from planforge.remote.layout import DEVICES, ENGINES, RESULTS, engine_subjects, pointed_at
from planforge.runtime.progress import Reporter
from planforge.sources.devices import Devices
from planforge.steps.auto.tune import TuneFacts, TuneStep
from planforge.steps.core.step import Step
from planforge.steps.engine import EngineStep
from planforge.steps.timing_cache import LEFT, CachePart, TimingCache, caches_read
from planforge.store.journals import REVOCATIONS
from planforge.store.manifest import Manifest
from planforge.store.store import Store

Value = TypeVar("Value")
LATEST_ENGINES = 16
"""How many are looked at for timings. Each one's cache holds most of those before it."""


class RemoteResults:
    """The remote as a build uses it. Once it fails it is left alone, and the build goes on without it.

    With `is_strict` it raises instead, and the caller is to tell of the fetcher's problems.
    """

    def __init__(
        self, url: str, store: Store, revocations: Revocations, reporter: Reporter, is_strict: bool = False
    ) -> None:
        self._is_strict = is_strict
        self._url, self._store, self._revocations, self._reporter = url, store, revocations, reporter
        self.error: RemoteError | None = None
        self._told = 0

    @cached_property
    def fetcher(self) -> Fetcher:
        """Revocations come first, since they decide which results may be used."""
        fetcher = Fetcher(RemoteFiles(self._url, self._store, self._reporter), self._store)
        try:
            fetcher.journal(REVOCATIONS)
        finally:
            self._revocations.reread()
        return fetcher

    def connect(self) -> None:
        self._attempt(lambda: self.fetcher)

    def warn_if_new(self) -> None:
        """It connects first, which fetches the revocations."""
        self._attempt(lambda: self.fetcher.files.warn_if_new())

    def result(self, step: Step, parents: Mapping[str, Manifest]) -> Manifest | None:
        """Fetch a step's newest result that may be used, and make it the store's."""
        key = step.key(parents)

        def is_usable(result: Manifest) -> bool:
            is_asked_for = result.slot.kind == step.kind and (
                result.key == key or step.asks_for(result, parents)
            )
            is_wrong = is_asked_for and (
                step.fault_in(result) or self._revocations.spoil(result, parents.values())
            )
            return is_asked_for and not is_wrong

        def fetch() -> Manifest | None:
            for result in filter(is_usable, self.fetcher.listed(RESULTS, key)):
                if not self.fetcher.fetch_objects(result.outputs.values()):
                    self.fetcher.fetch_objects(self._companions(result))
                    self._store.results.put(result.key, result.id)
                    return result
                self._reporter.log(
                    "info",
                    f"the files of {step.slot} could not be had; run `planforge push` where it was built",
                )
            return None

        return self._attempt(fetch)

    def timing_cache(self, step: Step) -> None:
        """Add the caches of the last engines that were pushed to the one that a build will start from."""
        if isinstance(step, EngineStep):
            self._attempt(lambda: self._fetch_timings(step))

    def _fetch_timings(self, step: EngineStep) -> None:
        fetcher, covered = self.fetcher, set[str]()  # connecting brings the revocations
        cache = TimingCache(self._store, step.slot, step.settings, self._revocations.makers)
        for subject in engine_subjects(step.slot, step.settings):
            for engine in islice(fetcher.listed(ENGINES, subject), LATEST_ENGINES):
                if not cache.is_shared and any(self._store.holds(part.digest) for part in cache.parts()):
                    return
                if not ((part := CachePart.left_by(engine)) and cache.suits(engine) and cache.admits(part)):
                    continue
                if part.digest not in covered and not cache.has_merged(part):
                    if fetcher.fetch_objects([part.digest]):
                        continue
                    cache.add(part, replacing=caches_read(engine))
                covered.update([part.digest, *caches_read(engine)])

    def device(self, devices: Devices, target: str) -> None:
        """Fetch what was last seen of a target's device by any machine that pushed."""

        def fetch() -> None:
            listed = pointed_at(self.fetcher.files.listing(f"{DEVICES}/{devices.shared_name(target)}"))
            for _, record in listed:
                if any(devices.borrow(target, each) for each in self.fetcher.documents([record]).values()):
                    return

        self._attempt(fetch)

    def _companions(self, result: Manifest) -> Iterator[str]:
        """Its timing cache, and what its candidates made. It can be reused without them."""
        if result.slot.kind == TuneStep.kind:  # its outputs are the winner's, and the losers are not needed
            result = self._store.manifest(TuneFacts.of(result).engine)
        yield from filter(None, [result.state.get(LEFT)])
        for role in result.parents.keys() - result.needed:
            yield from self._store.manifest(result.parents[role]).outputs.values()

    def _attempt(self, action: Callable[[], Value]) -> Value | None:
        if self._is_strict:
            return action()
        if self.error:
            return None
        try:
            found = action()
        except RemoteError as error:
            self.error = error
            self._reporter.log(
                "warning", f"{error} Going on without the remote's results and its latest revocations."
            )
            return None
        for problem in self.fetcher.problems[self._told :]:
            self._reporter.log("warning", f"{problem}, so it was not used. {HEALING}")
        self._told = len(self.fetcher.problems)
        return found
