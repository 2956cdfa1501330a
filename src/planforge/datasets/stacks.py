"""Telling a file of arrays that stacks many samples from one that is a single query."""

from collections.abc import Mapping, Sequence

from planforge.datasets.inputs import Input
from planforge.runtime.messages import Shape

UNNAMED = "arr_0"
"""What NumPy calls an array that was saved without a name. That of an .npy file gets it too."""


def rows_in(shapes: Mapping[str, Shape], inputs: Sequence[Input], eager: bool) -> int:
    """How many samples arrays of these shapes stack, or 0.

    With `eager`, even if the inputs take them whole.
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
