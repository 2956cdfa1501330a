"""Pairing the rows of outputs that may come in any order."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from planforge.graph.analysis.ordering import Rows
from planforge.runtime.samples import Feed

_BLOCK = 4096  # the most rows whose distances are all computed at once
_FAR = 0.5  # mean squared distance, in spreads of the reference; unrelated rows are about 2 apart
_NEAR = 1e-3  # rows this close are always a pair
_OUTLIER = 100  # a pair this many times the median distance apart is dropped


@dataclass(frozen=True)
class Pairing:
    """The rows that found a partner, as [rows, columns] tables in one order."""

    reference: Feed
    candidate: Feed
    rows: int
    unmatched: int


def pair_rows(reference: Feed, candidate: Feed, layout: Mapping[str, Rows]) -> Pairing | None:
    """Pair the rows of outputs that reorder together. Returns None if their shapes do not allow it."""
    batched = all(rows.batched for rows in layout.values())
    sides = [
        {name: _table(side[name], rows, batched) for name, rows in layout.items()}
        for side in (reference, candidate)
    ]
    if any(len({table.shape[:2] for table in side.values()}) > 1 for side in sides):
        return None
    if any(sides[0][name].shape[::2] != sides[1][name].shape[::2] for name in layout):
        return None
    features = _features(*sides)
    real = [~_is_padding(side) for side in sides]
    pairs = []
    for item in range(len(real[0])):
        left, right = (np.flatnonzero(side[item]) for side in real)
        found = _match(features[0][item, left], features[1][item, right])
        pairs.append(np.stack([left[found[:, 0]], right[found[:, 1]]], axis=1))
    items = np.repeat(np.arange(len(pairs)), [len(pair) for pair in pairs])
    places = np.concatenate([np.empty((0, 2), int), *pairs])
    expected, actual = (
        {name: table[items, places[:, column]] for name, table in side.items()}
        for column, side in enumerate(sides)
    )
    rows = int(np.maximum(*(side.sum(axis=1) for side in real)).sum())
    return Pairing(expected, actual, rows, rows - len(places))


def _table(array: np.ndarray, rows: Rows, batched: bool) -> np.ndarray:
    """Reshapes an output to [batch, rows, columns]."""
    array = np.atleast_1d(array)
    axis = min(rows.axis or 0, array.ndim - 1)
    array = np.moveaxis(array, axis, 1) if batched and axis else np.moveaxis(array, axis, 0)[None]
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:]))


def _is_padding(tables: Feed) -> np.ndarray:
    """NMS fills its unused rows with 0 or -1. Pairing those would hide errors in the real detections."""
    if all(table.dtype.kind != "f" for table in tables.values()):  # among integers alone, 0 is a real index
        return np.zeros(next(iter(tables.values())).shape[:2], bool)
    filled = [((table == 0) | (table == -1)).all(axis=2) for table in tables.values()]
    return np.asarray(np.all(filled, axis=0))


def _features(reference: Feed, candidate: Feed) -> tuple[np.ndarray, np.ndarray]:
    """Rows as points, scaled so that every output weighs the same, whatever its units and width."""
    expected, actual = [], []
    for name in reference:
        a, b = (
            np.nan_to_num(side[name].astype(np.float64), posinf=0, neginf=0)
            for side in (reference, candidate)
        )
        if a.size:
            mean = a.mean(axis=(0, 1))
            spread = np.maximum(a.std(axis=(0, 1)), np.abs(mean) / 4)
            faintest = min(1.0, np.median(spread) or spread.max() or 1.0) / 4
            spread = np.maximum(spread, faintest) * math.sqrt(a.shape[2] * len(reference))
            a, b = (a - mean) / spread, (b - mean) / spread
        expected.append(a)
        actual.append(b)
    return np.concatenate(expected, axis=2), np.concatenate(actual, axis=2)


def _match(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Pairs of row indices. A row near a top-k or score cut-off may have no partner, and stays unpaired."""
    if not expected.size or not actual.size:
        return np.empty((0, 2), int)
    pairs = np.concatenate([_nearest(expected, actual, *block) for block in _blocks(expected, actual)])
    if not len(pairs):
        return pairs
    distances = np.square(expected[pairs[:, 0]] - actual[pairs[:, 1]]).sum(axis=1)
    return np.asarray(pairs[distances <= max(_NEAR, _OUTLIER * np.median(distances))])


def _blocks(expected: np.ndarray, actual: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Splits both sides into blocks of similar rows, so that time and memory grow only linearly."""
    count = math.ceil(max(len(expected), len(actual)) / _BLOCK)
    direction = np.random.default_rng(0).uniform(0.5, 1, expected.shape[1])
    edges = np.quantile(expected @ direction, np.arange(1, count) / count)
    a, b = (np.searchsorted(edges, side @ direction) for side in (expected, actual))
    blocks: list[tuple[np.ndarray, np.ndarray]] = []
    for slab in range(count):  # a slab of equal rows may still be long
        members = [np.flatnonzero(side == slab) for side in (a, b)]
        parts = math.ceil(max(1, *map(len, members)) / _BLOCK / 2)
        blocks += zip(*(np.array_split(side, parts) for side in members), strict=True)
    return blocks


def _nearest(expected: np.ndarray, actual: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Repeatedly pairs the rows that are each other's nearest, until none is within `_FAR`."""
    pairs = [np.empty((0, 2), int)]
    while len(left) and len(right):
        a, b = expected[left], actual[right]
        cost = np.square(a).sum(axis=1)[:, None] - 2 * a @ b.T + np.square(b).sum(axis=1)
        # Equal rows pair up in order, all in one round.
        cost += 1e-11 * np.abs(np.arange(len(a))[:, None] - np.arange(len(b)))
        every, best = np.arange(len(a)), cost.argmin(axis=1)
        taken = (cost.argmin(axis=0)[best] == every) & (cost[every, best] < _FAR)
        if not taken.any():
            break
        pairs.append(np.stack([left[taken], right[best[taken]]], axis=1))
        left, right = left[~taken], np.delete(right, best[taken])
    return np.concatenate(pairs)
