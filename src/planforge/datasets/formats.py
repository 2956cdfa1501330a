"""The table of sample formats. The planner reads it, so a format's reader is imported only when used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from planforge.datasets.inputs import Input
from planforge.runtime.messages import Shape

if TYPE_CHECKING:
    from planforge.datasets.loader import Reader

UNNAMED = "arr_0"
"""NumPy's name for an array that was saved without one. The array in an .npy file gets it too."""


@dataclass(frozen=True, eq=False)
class SampleFormat:
    title: str
    suffixes: tuple[str, ...]
    reader_path: str
    """`module:class`. Formats that have the same reader may be mixed in a dataset."""
    one_input: bool = True
    """Whether a file holds a single input, so that a dataset may have a folder for each input."""
    sidecar: bool = False
    """Whether such files are ignored in a folder that has other samples, as someone's cache or labels."""

    @property
    def reader(self) -> "type[Reader]":
        return cast("type[Reader]", resolve_name(self.reader_path))


PICTURES = SampleFormat(
    "pictures",
    (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".jfif", ".ppm", ".pgm"),
    "planforge.datasets.images:PictureReader",
)
FORMATS = (
    PICTURES,
    SampleFormat(".npy files", (".npy",), "planforge.datasets.archives:ArrayReader", sidecar=True),
    SampleFormat(".npz files", (".npz",), "planforge.datasets.archives:ArrayReader", one_input=False),
)
SENTENCES = SampleFormat("sentences", (), "planforge.datasets.tokenizing:SentenceReader", one_input=False)
"""Known by the dataset's `tokenizer`, since text files have any suffix."""
BY_SUFFIX = {suffix: each for each in FORMATS for suffix in each.suffixes}


def format_of(name: str) -> SampleFormat:
    """By the file's suffix. A name without a known one counts as a picture's."""
    return BY_SUFFIX.get(name[name.rfind(".") :].lower(), PICTURES)


def rows_in(shapes: Mapping[str, Shape], inputs: Sequence[Input], eager: bool) -> int:
    """How many samples a file with arrays of these shapes stacks, or 0 if it is a single sample.

    A file that fits the inputs as one batch is a single sample, unless `eager` is set.
    """
    if list(shapes) == [UNNAMED]:
        shapes = {each.name: shapes[UNNAMED] for each in inputs if each.value is None}
    found = [(shapes[each.name], each.range) for each in inputs if shapes.get(each.name)]
    counts = {shape[0] for shape, _ in found}
    if len(counts) != 1 or any(len(shape) - len(sizes.max) not in (0, 1) for shape, sizes in found):
        return 0
    (count,) = counts
    too_many = any(len(shape) > len(sizes.max) or count > sizes.max[0] for shape, sizes in found)
    return count if too_many or (eager and count > 1 and all(sizes.min[0] <= 1 for _, sizes in found)) else 0
