"""Finding sample files in a folder tree or a list file, past the clutter that people keep beside them."""

import codecs
import os
import re
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from planforge.datasets.formats import BY_SUFFIX, FORMATS, PICTURES, format_of
from planforge.runtime.errors import InputError

_SUFFIXES = tuple(BY_SUFFIX)
_OTHER_SUFFIXES = _SUFFIXES[len(PICTURES.suffixes) :]
_EXPECTED = f"pictures ({', '.join(PICTURES.suffixes)}), {' or '.join(_OTHER_SUFFIXES)} files"
CLUTTER = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found")
_LINE_WITH_CLASS = re.compile(r'(.+?)[\s,;]+"?([0-9]{1,9})(?:\.0+)?"?')
_LARGEST_LIST = 1 << 30


@dataclass(frozen=True)
class SampleSource:
    path: Path
    files: dict[str, str]
    """Absolute paths by name within the dataset."""
    folders: frozenset[str] = frozenset()
    """The top-level folders. Empty ones count, since a class with no pictures still has an index."""
    numbers: dict[str, str] = field(default_factory=dict)
    """The class index that a list file gives, by name."""
    listed: bool = False

    def label_of(self, name: str) -> str | None:
        if self.numbers:
            return self.numbers.get(name)
        folder, slash, _ = name.partition("/")
        return folder if slash else None

    def classes(self) -> dict[str, int]:
        """Each label's index, sorted by name as in torchvision and Keras. Empty if there are no labels."""
        if self.numbers:
            return {number: int(number) for number in self.numbers.values()}
        if len(self.folders) < 2 or not all("/" in name for name in self.files):
            return {}
        return {folder: index for index, folder in enumerate(sorted(self.folders))}

    @property
    def label_problem(self) -> str | None:
        """Why labels that the user seems to have meant cannot be trusted."""
        if self.numbers and (bare := self.files.keys() - self.numbers.keys()):
            return (
                f"{len(bare)} of {len(self.files)} lines of {self.path.name} have no label ({some_of(bare)})"
            )
        if len(self.folders) > 1 and not self.numbers and (strays := [n for n in self.files if "/" not in n]):
            return f"{some_of(strays)} lies beside the class folders, so no sample has a label"
        return None


def some_of(names: Iterable[str], count: int = 3) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:count]) + (", ..." if len(ordered) > count else "")


def counted(count: int, plural: str) -> str:
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def read_source(path: Path) -> SampleSource:
    try:
        source = _find(path.absolute())
    except FileNotFoundError:
        raise InputError(f"{path} does not exist; name a folder of {_EXPECTED}, or a list of them") from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if not source.files:
        raise InputError(f"{path} holds no samples; expected {_EXPECTED}. Save other arrays with numpy.savez")
    counts = Counter(map(format_of, source.files))
    if len({each.reader_path for each in counts}) > 1:
        found = " and ".join(f"{each.title} ({counts[each]})" for each in FORMATS if each in counts)
        raise InputError(
            f"{path} holds both {found}; keep one kind there, or name the files to use in a list file"
        )
    return source


def is_sample(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _find(path: Path) -> SampleSource:
    if path.is_dir():
        return _walk(path)
    if is_sample(path.name) and path.is_file():
        return SampleSource(path, {path.name: str(path)})
    return _read_list(path)


def _walk(root: Path) -> SampleSource:
    """Visits each folder once. One that links also lead to is named by its real place in the tree."""
    files: dict[str, str] = {}
    folders: set[str] = set()
    visited: set[tuple[int, int]] = set()
    pending = deque([("", str(root))])
    while pending:
        prefix, folder = pending.popleft()
        status = os.stat(folder)  # noqa: PTH116
        if (status.st_dev, status.st_ino) in visited:
            continue
        visited.add((status.st_dev, status.st_ino))
        folders.add(prefix.partition("/")[0])
        with os.scandir(folder) as found:
            entries = [entry for entry in found if not entry.name.startswith(CLUTTER)]
        # On a link that points at itself, os.path's tests return False where DirEntry's raise.
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.is_dir(follow_symlinks=False):
                pending.appendleft((f"{prefix}{entry.name}/", entry.path))
            elif entry.is_symlink() and os.path.isdir(entry.path):  # noqa: PTH112
                pending.append((f"{prefix}{entry.name}/", entry.path))
            elif is_sample(entry.name) and (entry.is_file(follow_symlinks=False) or os.path.isfile(entry)):  # noqa: PTH113
                files[prefix + entry.name] = entry.path
    files = {name: file for name, file in files.items() if not format_of(name).sidecar} or files
    return SampleSource(root, files, frozenset(folders - {""}))


def listed_files(path: Path) -> list[str]:
    """The paths in a list file, as it gives them."""
    return [file for file, _ in _entries(path)]


def _entries(path: Path) -> list[tuple[str, str | None]]:
    lines = [line.strip().rstrip(",; \t") for line in _text_of(path).splitlines()]
    return [_entry(line, f"{path}, line {at}") for at, line in enumerate(lines, 1) if line[:1] not in "#"]


def _read_list(path: Path) -> SampleSource:
    folder, entries = str(path.parent), _entries(path)
    found = {os.path.normpath(os.path.join(folder, file)): number for file, number in entries}  # noqa: PTH118
    if not found:
        return SampleSource(path, {})
    start = os.path.commonprefix(list(found)).rfind("/") + 1  # noqa: RUF071
    files = {file[start:]: file for file in found}
    folders = frozenset(name.partition("/")[0] for name in files if "/" in name)
    numbers = {file[start:]: number for file, number in found.items() if number}
    return SampleSource(path, files, folders, numbers, listed=True)


def _text_of(path: Path) -> str:
    if path.stat().st_size <= _LARGEST_LIST and path.is_file():
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16", "replace") if wide else data.decode("utf-8-sig", "surrogateescape")
        if "\0" not in text:
            return text
    raise InputError(
        f"{path} is not a folder or a text file that lists {_EXPECTED}; unpack it if it is packed, "
        "or save its arrays with numpy.savez"
    )


def _entry(line: str, place: str) -> tuple[str, str | None]:
    """A line's file, and the class index that may follow it."""
    match = _LINE_WITH_CLASS.fullmatch(line)
    file = (match[1] if match else line).strip("\"'").replace("\\", "/")
    if not is_sample(file):
        raise InputError(
            f"{place}: {line[:80]!r} is not a sample; list {_EXPECTED}, one per line. "
            "If the file holds sentences, give the dataset a `tokenizer`"
        )
    return os.path.expanduser(file), match[2] if match else None  # noqa: PTH111
