"""The files that go with a URL: a folder's contents, a model's weights, what a list or a data.yaml names.

A file that is missing or cannot be parsed is passed over. Its reader then says so, as it does for a path.
"""

import posixpath
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from planforge.datasets.formats import BY_SUFFIX
from planforge.datasets.labels.data_yaml import label_file, split_places
from planforge.datasets.labels.files import NAMES_FILE
from planforge.datasets.sources import CLUTTER, is_sample, listed_files
from planforge.locations import beside, is_plain_name
from planforge.runtime.errors import InputError
from planforge.sources.urls.comparing import CopyListing
from planforge.sources.urls.filesystems import DeniedError, FileInfo
from planforge.sources.urls.uses import Purpose

_IN_FOLDERS = (*BY_SUFFIX, ".txt")


def gather(listing: CopyListing, purposes: Iterable[Purpose]) -> None:
    """Add to the listing all that its URL must bring to serve these purposes."""
    for purpose in sorted(purposes):
        _gather(listing, purpose)


def _gather(listing: CopyListing, purpose: Purpose) -> None:
    (kind, detail), name = purpose, listing.url.name
    entry = listing.take([name]).get(name)
    if kind == "tokenizer" and (not entry or entry.is_folder):  # a web folder need not have an index
        name = posixpath.join(name, "tokenizer.json")
        entry = listing.take([name]).get(name)
    if not entry:
        raise InputError(f"{listing.url.shown(name)} does not exist; put it there, or correct its URL")
    if kind == "samples":
        _samples(listing, name, entry)
    elif kind == "labels" and entry.is_folder:
        listing.take_tree(name, _is_wanted)
        _if_allowed(listing, beside(name, NAMES_FILE))
    elif entry.is_folder:
        raise InputError(f"{listing.url.shown(name)} is a folder; name the file itself")
    elif kind == "model":
        weights = filter(is_plain_name, listing.references(name, _external_data))
        listing.take([posixpath.join(posixpath.dirname(name), each) for each in weights])
    elif kind == "split":
        _split(listing, name, detail)
    elif kind == "beside":
        _if_allowed(listing, beside(name, detail))


def _is_wanted(name: str) -> bool:
    """A name with `..` is no clutter: it is to be refused."""
    is_clutter = any(part.startswith(CLUTTER) and part.strip(".") for part in name.split("/"))
    return not is_clutter and name.lower().endswith(("/", *_IN_FOLDERS))


def _if_allowed(listing: CopyListing, name: str | None) -> None:
    """For a file that the user did not name. Credentials may reach no further than what they did name."""
    if name:
        with suppress(DeniedError):
            listing.take([name])


def _external_data(model: Path) -> list[str]:
    from planforge.graph.io.files import external_files

    with suppress(InputError):
        return external_files(model)
    return []


def _samples(listing: CopyListing, name: str, entry: FileInfo) -> list[str]:
    """Returns their names."""
    if entry.is_folder:
        return list(filter(is_sample, listing.take_tree(name, _is_wanted)))
    if is_sample(name):
        return [name]
    listed: list[str] = []
    with suppress(InputError):
        listed = listed_files(listing.read(name))
    names = {file: beside(name, file) for file in listed}
    if outside := [file for file, found in names.items() if not found]:
        raise InputError(
            f"{listing.url.shown(name)} lists {outside[0]}, which is not on its host or in its bucket; "
            "give each file's path relative to the list"
        )
    return list(listing.take(list(filter(None, names.values()))))


def _split(listing: CopyListing, name: str, split: str) -> None:
    choices: list[list[Path]] = []
    with suppress(InputError):
        choices = split_places(listing.read(name), split)
    for places in choices:
        names = [found for place in places if (found := beside(name, place)) is not None]
        for place in names:
            if entry := listing.take([place]).get(place):
                _with_labels(listing, place, entry)
                break


def _with_labels(listing: CopyListing, place: str, entry: FileInfo) -> None:
    labels = [label_file(f"/{picture}")[1:] for picture in _samples(listing, place, entry)]
    if entry.is_folder:
        folder = posixpath.dirname(label_file(posixpath.join("/", place, "any.jpg")))[1:]
        if folder != place and (found := listing.take([folder]).get(folder)) and found.is_folder:
            listing.take_tree(folder, _is_wanted)
        labels = [each for each in labels if not each.startswith(posixpath.join(folder, ""))]
    listing.take(labels)
