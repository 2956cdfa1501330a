"""What a benchmark feeds an engine: which shapes, and which data."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Mapping, Sequence

import numpy as np

from planforge.runtime.errors import InputError
from planforge.runtime.inference.arrays import IoTensors, repeat_to
from planforge.runtime.messages import Profile, Shape
from planforge.runtime.samples import Feed
from planforge.runtime.tensorrt.tensors import choose_profile, complete_shapes, show_range

MOST_QUERIES = 4


def shapes_to_time(
    profiles: Sequence[Profile], shapes: Iterable[Mapping[str, Sequence[int]]], batch_sizes: Iterable[int]
) -> list[dict[str, Shape]]:
    """The shapes to benchmark, all checked before any is timed. Default: each profile's opt shapes."""
    asked = [complete_shapes(profiles, given) for given in shapes]
    asked += [_at_batch(profiles, size) for size in batch_sizes]
    best = [{name: allowed.opt for name, allowed in profile.items()} for profile in profiles]
    return list({tuple(named.values()): named for named in asked or best}.values())


def _at_batch(profiles: Sequence[Profile], size: int) -> dict[str, Shape]:
    """Opt shapes at this batch size, which is axis 0 of the first input and of those with its range."""
    for profile in sorted(profiles, key=lambda profile: abs(_batch_range(profile)[1] - size)):
        least, _, most = leading = _batch_range(profile)
        if least <= size <= most:
            shapes = {
                name: (size, *allowed.opt[1:]) if _batch_range({name: allowed}) == leading else allowed.opt
                for name, allowed in profile.items()
            }
            choose_profile(profiles, shapes)
            return shapes
    ranges = " or ".join(f"{name} {show_range(p[name])}" for p in profiles for name in itertools.islice(p, 1))
    raise InputError(f"The engine takes {ranges}, so not a batch of {size}. Build it for that batch.")


def _batch_range(profile: Profile) -> tuple[int, int, int]:
    first = next(iter(profile.values()))
    return (first.min[0], first.opt[0], first.max[0]) if first.opt else (0, 0, 0)


def from_samples(samples: Iterable[Feed], inputs: IoTensors, shapes: dict[str, Shape]) -> list[list[Any]]:
    """Queries of real data: samples cut or repeated to `shapes`, and stacked to fill the batch."""
    batch = max((shape[0] for shape in shapes.values() if shape), default=1)

    def fits(feed: Feed) -> bool:
        return all(
            name in feed and feed[name].size and feed[name].ndim == len(shapes[name]) for name in shapes
        )

    usable = list(itertools.islice(filter(fits, samples), MOST_QUERIES * max(batch, 1)))
    groups = [usable[start : start + batch] for start in range(0, len(usable), max(batch, 1))]
    stacked = (
        {name: _stack([f[name] for f in group], shapes[name]) for name in shapes} for group in groups if group
    )
    return [inputs.take_inputs(inputs.cast_floats(feed)) for feed in stacked]


def _stack(arrays: list[np.ndarray], shape: Shape) -> np.ndarray:
    if not shape:
        return arrays[0]
    return repeat_to(np.concatenate([repeat_to(array, (len(array), *shape[1:])) for array in arrays]), shape)


def generated(inputs: IoTensors, shapes: dict[str, Shape], given: Mapping[str, Shape]) -> list[list[Any]]:
    """One query of random data: floats from 0 to 1, and integers 0 or 1, valid as any index or mask."""
    random = np.random.default_rng(0)

    def values(name: str, dtype: np.dtype) -> np.ndarray:
        shape = shapes[name]
        if name in given:
            return np.reshape(given[name], shape)
        return random.integers(0, 2, shape) if dtype.kind in "biu" else random.random(shape)

    return [[np.asarray(values(name, dtype), dtype) for name, dtype in zip(inputs.names, inputs.dtypes)]]
