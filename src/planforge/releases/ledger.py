"""The journal of releases and deployments, and what it says is live on each host."""

from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Literal

from planforge.project.schema import ProjectSettings
from planforge.releases.catalogue import Place
from planforge.releases.release import Release
from planforge.runtime.deploy.deployment import CURRENT
from planforge.runtime.errors import InputError
from planforge.store.blobs import DamagedRecordError
from planforge.store.documents import typed
from planforge.store.journals import LEDGER, Journals, MergedSnapshot, Writer
from planforge.store.store import Store

Event = Literal["release", "deploy", "rollback"]
Outcome = Literal["started", "done", "abandoned", "failed", "unreachable"]

FOUND = "found in the deploy folder"
"""The `reason` of the ledger's entries about what another store did."""


@dataclass(slots=True)
class Entry:
    """One line of the ledger. A switch has one before and one after, so that a kill cannot hide it."""

    event: Event
    outcome: Outcome
    name: str
    target: str
    release: str
    record: str | None = None
    """For a `release` event, the digest of the record that describes it."""
    host: str | None = None
    folder: str | None = None
    pinned: bool = False
    """An older release was asked for by its ID."""
    reason: str | None = None
    run: str | None = None
    time: str = ""
    by: str = ""

    @property
    def holds(self) -> bool:
        """Whether it holds the host, so that only `planforge deploy` may change what is live there."""
        return self.event == "rollback" or self.pinned


_FIELDS = {each.name for each in fields(Entry)}
_REQUIRED = {each.name for each in fields(Entry) if each.default is MISSING}


def _is_well_typed(line: dict[str, object]) -> bool:
    return all(isinstance(value, str) or name == "pinned" for name, value in line.items())


def _seen_from(here: Writer, entry: Entry, writer: Writer) -> Entry:
    """Another writer's "this machine" is not this one, and its project's folder is not this project's."""
    if entry.host or entry.folder is None or writer == here:
        return entry
    if writer.machine == here.machine and PurePosixPath(entry.folder).is_absolute():
        return entry
    return replace(entry, host=writer.machine, folder=str(PurePosixPath(writer.project, entry.folder)))


def _checked(record: object, entry: Entry) -> Release | None:
    """A record may come from the remote, and the names in it become paths on hosts and in exports."""
    try:
        release = typed(Release, record)
    except ValueError:
        return None
    names = [*release.files, *release.models]
    for member in release.models.values():
        names += filter(None, (member.engine, member.calibration_cache, member.runtime_cache))
        names += (plugin.library for plugin in member.plugins if not plugin.on_target)
    is_plain = all(name not in ("", ".", "..") and not {"/", "\0"} & set(name) for name in names)
    is_named = (release.id, release.name, release.target) == (entry.release, entry.name, entry.target)
    return release if is_plain and is_named else None


@dataclass
class Site:
    """The deployment history of one release name in one folder of one host."""

    place: Place
    name: str
    entries: list[Entry] = field(default_factory=list)
    stack: list[str] = field(default_factory=list)
    """The releases that rollbacks would go back through. The live one is last."""
    last: Entry | None = None
    """The last switch that is known to have happened."""
    pending: Entry | None = None
    """A switch that was interrupted: only the host knows whether it happened."""

    @property
    def live(self) -> str | None:
        return self.stack[-1] if self.stack else None

    @property
    def is_held(self) -> bool:
        return any(entry.holds for entry in (self.last, self.pending) if entry)

    def path(self, project: ProjectSettings) -> str:
        return self.place.path(project, self.name)

    def live_path(self, project: ProjectSettings) -> str:
        return self.place.path(project, self.name, CURRENT)

    def expected(self, found: str | None) -> str | None:
        """The release that should be live. `found`, from the host, settles an interrupted switch."""
        return found if self.pending and self.pending.release == found else self.live

    def kept(self, count: int) -> set[str]:
        """What is or may be live, and `count` releases to go back to."""
        return {*self.stack[-count - 1 :], *([self.pending.release] if self.pending else ())}

    def after(self, entry: Entry) -> "Site":
        site = Site(self.place, self.name, stack=list(self.stack))
        site.add(entry)
        return site

    @property
    def furthest(self) -> list[str]:
        """The stack, if a deployment that was interrupted did happen."""
        if self.pending and self.pending.event == "deploy":
            return self.after(replace(self.pending, outcome="done")).stack
        return self.stack

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        if entry.outcome in ("started", "abandoned"):
            self.pending = entry if entry.outcome == "started" else None
        elif entry.outcome == "done":
            self.last, self.pending = entry, None
            # What was found in the folder may repeat what has since come from the remote.
            goes_back = entry.event == "rollback" or (entry.reason == FOUND and entry.release in self.stack)
            while goes_back and self.stack and self.live != entry.release:
                self.stack.pop()
            if self.live != entry.release:
                self.stack.append(entry.release)


class Ledger:
    """All writers' ledgers as first read. Later entries are seen only after this object's own."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.journal = Journals(store.root, LEDGER)
        self._releases: dict[str, Release] = {}

    @cached_property
    def snapshot(self) -> MergedSnapshot:
        return self.journal.read()

    @cached_property
    def entries(self) -> list[Entry]:
        return [entry for entry, _ in self._written]

    @cached_property
    def own_entries(self) -> list[Entry]:
        """Those that this store wrote."""
        return [entry for entry, writer in self._written if writer is None]

    @cached_property
    def _written(self) -> list[tuple[Entry, Writer | None]]:
        was_edited, found = self.snapshot.own.was_edited, list[tuple[Entry, Writer | None]]()
        for line, writer in self.snapshot.written:
            if writer:
                entry = Entry(**{name: line[name] for name in line.keys() & _FIELDS})
                found.append((_seen_from(self.journal.writer, entry, writer), writer))
            # A line with other fields was edited, which `damage` reports.
            elif _REQUIRED <= line.keys() <= _FIELDS and (not was_edited or _is_well_typed(line)):
                found.append((Entry(**line), None))
        return found

    @cached_property
    def published(self) -> dict[str, Entry]:
        """The `release` entries by ID, in the order in which they were last released."""
        found: dict[str, Entry] = {}
        for entry in self.entries:
            if entry.event == "release":
                # Two writers may each have described the same release. The first description stands.
                first = found.pop(entry.release, entry)
                found[entry.release] = entry if first is entry else replace(entry, record=first.record)
        return found

    @cached_property
    def sites(self) -> list[Site]:
        sites: dict[tuple[str | None, str, str], Site] = {}
        for entry in self.entries:
            if entry.folder is not None:
                if (key := (entry.host, entry.folder, entry.name)) not in sites:
                    sites[key] = Site(Place(entry.host, entry.folder), entry.name)
                sites[key].add(entry)
        return list(sites.values())

    def site(self, place: Place, name: str) -> Site:
        return next(
            (site for site in self.sites if (site.place, site.name) == (place, name)), Site(place, name)
        )

    def append(self, entry: Entry) -> None:
        written = {name: getattr(entry, name) for name in _FIELDS - {"time", "by"}}
        self.journal.append({name: value for name, value in written.items() if value})
        for stale in ("snapshot", "_written", "entries", "own_entries", "published", "sites"):
            self.__dict__.pop(stale, None)

    def ids(self, name: str, target: str) -> list[str]:
        return [
            each for each, entry in self.published.items() if (entry.name, entry.target) == (name, target)
        ]

    def release(self, release_id: str) -> Release:
        if release_id not in self._releases:
            entry = self.published.get(release_id)
            if not (entry and entry.record):
                raise DamagedRecordError(
                    f"{self.journal.path} lacks release {release_id}. Restore it from a backup."
                )
            release = _checked(self.store.records.get(entry.record), entry)
            if release is None:
                raise DamagedRecordError(
                    f"The record {self.store.records.path(entry.record)} is not a sound description of "
                    f"release {release_id}, so it is not used. Find out how {entry.by} made it."
                )
            self._releases[release_id] = release
        return self._releases[release_id]

    def find(self, name: str, prefix: str) -> Release:
        """The release of this name whose ID starts with `prefix`."""
        found = [
            each for each, entry in self.published.items() if entry.name == name and each.startswith(prefix)
        ]
        if len(found) != 1 or not prefix:
            problem = "more than one release" if found else "no release"
            raise InputError(
                f"{name} has {problem} whose ID starts with {prefix!r}. See `planforge history {name}`."
            )
        return self.release(found[0])
