"""Taking steps' results and timing caches from the remote, instead of making them."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TypeVar

from planforge.lineage.revocations import Revocations
from planforge.remote.fetcher import HEALING, Fetcher
from planforge.remote.files import RemoteError, RemoteFiles
from planforge.remote.layout import DEVICES, ENGINES, RESULTS, engine_subject, pointed_at
from planforge.runtime.progress import Reporter
from planforge.sources.devices import Devices
from planforge.steps.core.step import Step
from planforge.steps.engine import EngineStep, lend_timing_cache
from planforge.store.journals import REVOCATIONS
from planforge.store.manifest import Manifest
from planforge.store.store import Store

Value = TypeVar("Value")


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
        """Fetch the cache of the last such engine that was pushed, for a build that would start cold."""

        def fetch() -> None:
            for engine in self.fetcher.listed(ENGINES, engine_subject(step.slot, step.settings)):
                if self._revocations.spoil(engine):  # later engines' caches began from its own
                    return
                if (cache := engine.state.get("timing_cache")) and not self.fetcher.fetch_objects([cache]):
                    lend_timing_cache(self._store, step.slot, engine)
                    return

        if isinstance(step, EngineStep) and not step.has_timing_cache(self._store):
            self._attempt(fetch)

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
        yield from filter(None, [result.state.get("timing_cache")])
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
