"""What was done to a dataset, told from the samples that a step read last and those that it would read now.

A step reads a selection: `samples` and `share` pick some, a few are held out, and a benchmark takes fewer
still. One new file moves many of those picks, so they do not count as files that were added or removed.
"""

from collections.abc import Iterator
from typing import Any

from planforge.datasets.listing import ONLY_FILE, TOKENIZER
from planforge.lineage.ancestry import sample_title
from planforge.sources.files import Listing, Selection, contents_digest

_ByTitle = dict[str, dict[str, Any]]


def changed_samples(old: Listing | None, selection: Selection) -> Iterator[str]:
    if old is None:
        yield f"now reads dataset {selection.dataset}"
    elif contents_digest(old) != selection.digest:
        told = "; ".join(_changes(old, selection.listing, selection.is_text))
        yield f"dataset {selection.dataset}: {told or 'its selection changed'}"


def _changes(old: Listing, new: Listing, is_text: bool) -> Iterator[str]:
    before, after = ({sample_title(sample): sample for sample in each["samples"]} for each in (old, new))
    moved = before.keys() != after.keys()
    if moved:
        yield _why_moved(old, new, before, after, "sentence" if is_text else "file")
    pairs = [(before[title], after[title]) for title in before.keys() & after.keys()]
    # A file that holds many samples has one digest, which does not tell which of them changed.
    edited = [(then, now) for then, now in pairs if then["files"] != now["files"]]
    if is_text:
        for key, part in ((ONLY_FILE, "text"), (TOKENIZER, "tokenizer")):
            if any(then["files"].get(key) != now["files"].get(key) for then, now in edited):
                yield f"its {part} changed"
    elif edited:
        yield f"{_counted(len({now['name'] for _, now in edited}), 'file')} changed"
    labels, today = old.get("labels", {}), new.get("labels", {})
    # A sample's own label file comes and goes with it.
    compared = labels.keys() & today.keys() if moved else labels.keys() | today.keys()
    renumbered = any(then["class"] != now["class"] for then, now in pairs)
    if renumbered or any(labels.get(name) != today.get(name) for name in compared):
        yield "its labels changed"


def _why_moved(old: Listing, new: Listing, before: _ByTitle, after: _ByTitle, unit: str) -> str:
    came, went = len(after.keys() - before.keys()), len(before.keys() - after.keys())
    if old["dataset"] != new["dataset"]:
        return f"it is read in place of {old['dataset']}"
    if _is_every_file(old) and _is_every_file(new):
        counts = {"added": came, "removed": went}
        return ", ".join(f"{_counted(count, unit)} {what}" for what, count in counts.items() if count)
    if "pool" in old and "pool" in new and (causes := list(_causes(old["pool"], new["pool"], unit))):
        return f"{' and '.join(causes)}, so its selection changed"
    return f"its selection changed ({_counted(came, 'sample')} newly picked, {went} no longer picked)"


def _is_every_file(listing: Listing) -> bool:
    """A listing from an older store has no pool, and so cannot say."""
    samples = listing["samples"]
    is_all = "pool" in listing and listing["pool"]["count"] == len(samples)
    return is_all and not any("row" in sample for sample in samples)


def _causes(old: dict[str, Any], new: dict[str, Any], unit: str) -> Iterator[str]:
    if gain := new["count"] - old["count"]:
        verb = "gained" if gain > 0 else "lost"
        yield f"it {verb} {_counted(abs(gain), unit)} ({old['count']:,} to {new['count']:,})"
    elif old["names"] != new["names"]:
        yield "files were renamed or replaced"
    for name in ("samples", "share"):
        if old[name] != new[name]:
            yield f"`{name}` changed from {old[name] or 'unset'} to {new[name] or 'unset'}"


def _counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'s' * (count != 1)}"
