"""From an .npy or .npz file to arrays of the types and ranks that a model's inputs have."""

import math
import threading
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from planforge.datasets.batches import fit_lengths
from planforge.datasets.formats import UNNAMED
from planforge.datasets.inputs import Input
from planforge.datasets.listing import ONLY_FILE, Sample
from planforge.datasets.loader import BrokenSample, Reader
from planforge.datasets.sources import some_of
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Shape
from planforge.runtime.samples import Feed

MAX_UNPACKED_BYTES = 4 << 30

Entry = TypeVar("Entry")

# NumPy parses a header with `ast`, which on Python 3.11 can raise SystemError in two threads at once.
_PARSER = threading.Lock()
_DAMAGE = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


class ArrayReader(Reader):
    """Reads the arrays that the inputs need. Others in the same file, such as labels, are left unread."""

    def __init__(self, inputs: Sequence[Input], first: Sample) -> None:
        super().__init__(inputs, first)
        self._refitted: set[str] = set()
        self._opening = threading.Lock()
        self._stack: tuple[dict[str, str], Feed] = ({}, {})

    @staticmethod
    def shapes(path: str) -> dict[str, Shape]:
        try:
            if _is_npy(path):
                return {UNNAMED: _mapped(path).shape}
            with zipfile.ZipFile(path) as archive:
                return {
                    name.removesuffix(".npy"): _header(archive.open(name))[0] for name in archive.namelist()
                }
        except _DAMAGE:
            return {}  # `read` reports it

    def read(self, sample: Sample) -> Feed:
        stored = self._load(sample.files) if sample.row is None else self._load_stack(sample.files)
        try:
            arrays = {
                each.name: _converted(_batched(stored[each.name], len(each.range.opt), sample.row), each)
                for each in self.inputs
                if each.name in stored
            }
        except InputError as error:
            raise InputError(f"{', '.join(sample.files.values())}: {error}") from None
        fitted = fit_lengths(arrays, self.inputs)
        if any(fitted[name].shape != array.shape for name, array in arrays.items()):
            self._refitted.add(sample.name)
        return fitted

    def warnings(self, total: int) -> Iterator[str]:
        if self._refitted:
            yield (
                f"cut or padded {len(self._refitted)} of {total} samples to a length that the inputs "
                f"allow: {some_of(self._refitted)}"
            )

    def _load(self, files: dict[str, str]) -> Feed:
        if ONLY_FILE in files:
            needed = [each.name for each in self.inputs if each.value is None]
            return _read(files[ONLY_FILE], [each.name for each in self.inputs], needed)
        return {name: _read(path, [name], [name])[name] for name, path in files.items()}

    def _load_stack(self, files: dict[str, str]) -> Feed:
        """The rows of a file are asked for in order, so keeping the last file avoids unpacking it again."""
        with self._opening:
            if self._stack[0] != files:
                self._stack = files, self._load(files)
            return self._stack[1]


def read_arrays(
    path: str, ranks: Mapping[str, int], required: Sequence[str] = (), row: int | None = None
) -> Feed:
    """Reads whichever arrays named in `ranks` the file has, such as a model's expected outputs."""
    try:
        arrays = _read(path, list(ranks), required)
    except BrokenSample as why:
        raise InputError(f"{path}: {why}; save it again") from None
    if row is not None and any(array.ndim and len(array) <= row for array in arrays.values()):
        raise InputError(f"{path} has fewer rows than the file of inputs; save one for each of those")
    return {name: _batched(array, ranks[name], row) for name, array in arrays.items()}


def _is_npy(path: str) -> bool:
    return path.lower().endswith(".npy")


def _batched(array: NDArray[Any], rank: int, row: int | None) -> NDArray[Any]:
    """An array that is one dimension short gets a batch of one."""
    if row is not None and array.ndim:
        array = array[row, ...]
    return array[None] if array.ndim == rank - 1 else array


def _read(path: str, names: Sequence[str], required: Sequence[str]) -> Feed:
    try:
        if _is_npy(path):
            with Path(path).open("rb") as file:
                _require_numbers(Path(path).name, _header(file)[2])
            return _named({UNNAMED: _mapped(path)}, names, required)
        with zipfile.ZipFile(path) as archive:
            found = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            members = _named(found, names, required)
            if (size := sum(member.file_size for member in members.values())) > MAX_UNPACKED_BYTES:
                raise InputError(
                    f"it unpacks to {size:,} bytes, above the limit of {MAX_UNPACKED_BYTES >> 30} GiB; "
                    "split it into a file per sample"
                )
            return {name: _unpack(archive, member) for name, member in members.items()}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except _DAMAGE as error:
        raise BrokenSample(f"it is not a whole {path[-4:]} file ({error})") from None


def _named(found: Mapping[str, Entry], names: Sequence[str], required: Sequence[str]) -> dict[str, Entry]:
    wanted = required or names
    if len(wanted) == 1 and list(found) == [UNNAMED]:
        found = {wanted[0]: found[UNNAMED]}
    entries = {name: found[name] for name in names if name in found}
    if not entries or set(required) - entries.keys():
        lacking = [name for name in wanted if name not in found]
        raise InputError(
            f"it has no array for {some_of(lacking, 8)}, only {some_of(found, 8) or 'nothing'}; "
            f"save each under the model's name for it, as in np.savez(path, **{{{lacking[0]!r}: array}})"
        )
    return entries


def _header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype[Any]]:
    """The shape, whether the array is in Fortran's order, and the type."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    with _PARSER:
        return read(file)


def _mapped(path: str) -> Any:
    with _PARSER:
        return np.load(path, "r")


def _require_numbers(name: str, dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "biuf":
        raise InputError(
            f"{name} holds {'pickled objects' if dtype.hasobject else dtype}, and only "
            "numbers and booleans are loaded; save samples of different lengths as a file each"
        )


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with archive.open(member) as file:
        shape, is_fortran, dtype = _header(file)
        _require_numbers(member.filename, dtype)
        if (count := math.prod(shape)) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} is too short for its shape {list(shape)}")
        return np.frombuffer(file.read(), dtype, count).reshape(shape, order="F" if is_fortran else "C")


def _converted(array: NDArray[Any], target: Input) -> NDArray[Any]:
    with np.errstate(invalid="ignore", over="ignore"):
        converted = np.asarray(array).astype(target.dtype, order="C", copy=False)
    if converted.dtype.kind != "f":
        lossless = np.array_equal(converted, array)
    elif array.dtype == np.uint8 and target.image is not None:
        raise InputError(
            f"{target} gets 8-bit pixels, but its `image` section applies to picture files only; "
            "save the array as the model takes it, or use the pictures themselves"
        )
    else:
        lossless = converted is array or np.array_equal(np.isfinite(converted), np.isfinite(array))
    if not lossless:
        raise InputError(
            f"{target} cannot hold this file's {array.dtype} values; save them as {target.dtype}"
        )
    return converted
