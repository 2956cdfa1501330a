"""Making INT8 more accurate at no cost in speed: better rounding, equalised channels and better ranges."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeVar

import numpy as np

from planforge.calibration.cache import Ranges
from planforge.calibration.collect import collect
from planforge.calibration.cpu import StagedModel
from planforge.calibration.statistics import choose_ranges
from planforge.datasets.loader import map_in_order
from planforge.graph.nodes import name_of
from planforge.precision import ops
from planforge.precision.convert import SourceModel
from planforge.precision.plan import unfit_for_16_bits
from planforge.precision.quantize.equalise import equalise, find_scale_groups
from planforge.precision.quantize.placement import place
from planforge.precision.quantize.rounding import WeightRounder, is_roundable
from planforge.runtime.samples import Feed

Reduced = TypeVar("Reduced")

ROUNDING_SAMPLES = 32
_WIDENINGS = (1.5, 0.7)


def can_tune(source: SourceModel) -> bool:
    """Tuning needs real samples. Without `observed`, ranges were imported and samples may be noise."""
    recipe = source.recipe
    calibrated_integers = recipe.format.needs_ranges and ops.DTYPES[recipe.precision].is_integer()
    return calibrated_integers and bool(recipe.observed) and not (recipe.by_cache or source.prequantized)


def with_rounded_weights(source: SourceModel, feeds: Sequence[Feed]) -> SourceModel:
    quantized = source.plan().quantized
    layers = [node for node in source.model.graph if name_of(node) in quantized and is_roundable(node)]
    rounders, readers = {}, defaultdict(list)
    for layer in layers:
        rounders[name_of(layer)] = WeightRounder(layer)
        readers[name_of(ops.operands(layer)[0])].append(rounders[name_of(layer)])

    def sampled(name: str, tensor: np.ndarray, seed: int) -> list[np.ndarray]:
        return [rounder.sampled(tensor, seed) for rounder in readers[name]]

    for name, found in _reduced(source, feeds[:: max(1, len(feeds) // ROUNDING_SAMPLES)], readers, sampled):
        for rounder, rows in zip(readers[name], found, strict=True):
            rounder.add(rows)
    return replace(source, rounded={name: each.rounded(source.scaling) for name, each in rounders.items()})


def with_ranges(source: SourceModel, others: Ranges) -> SourceModel:
    own = source.recipe.ranges or {}
    ranges = {name: others.get(name, amax) for name, amax in own.items()}
    return source if ranges == own else replace(source, recipe=replace(source.recipe, ranges=ranges))


def with_equalised_channels(source: SourceModel, feeds: Sequence[Feed]) -> SourceModel:
    model, recipe = source.model.clone(), source.recipe
    if not (groups := list(find_scale_groups(model.graph))):
        return source
    changed = {name_of(tensor) for group in groups for tensor in group.tensors}
    peaks: dict[str, np.ndarray] = {}
    for name, peak in _reduced(source, feeds, changed, _channel_peaks):
        peaks[name] = np.maximum(peaks.get(name, 0), np.nan_to_num(peak, posinf=0))
    equalise(model, groups, peaks)
    statistics = collect(model, feeds)
    ranges = choose_ranges(statistics, "mse")
    recipe = replace(
        recipe,
        ranges={**(recipe.ranges or {}), **{name: ranges[name] for name in changed}},
        observed={**(recipe.observed or {}), **{name: statistics.amax[name] for name in changed}},
    )
    unfit = unfit_for_16_bits(model, recipe, source.original_fp32)
    return replace(source, model=model, recipe=recipe, unfit=unfit, rounded={})


def with_better_ranges(
    source: SourceModel, noise_of: Callable[[SourceModel], float], trials: int
) -> SourceModel:
    """Widen or narrow the ranges of one segment of the graph at a time, keeping what lowers the noise.

    A histogram cannot show that a classifier's last layers depend on their outliers while its first do not.
    """
    names = [name_of(pair.value) for pair in place(source.model.graph, source.plan(), source.recipe)]
    segments = min(len(names), trials // 2)
    best = noise_of(source) if segments else 0.0
    for segment in reversed(np.array_split(np.array(names, object), segments) if segments else []):
        for factor in _WIDENINGS:
            before = source
            while trials > 0 and (trial := _rescaled(source, segment, factor)).recipe != source.recipe:
                trials -= 1
                if (noise := noise_of(trial)) > best * 0.97:
                    break
                source, best = trial, noise
            if source is not before:
                break
    return source


def _rescaled(source: SourceModel, names: Collection[str], factor: float) -> SourceModel:
    ranges, observed = dict(source.recipe.ranges or {}), source.recipe.observed or {}
    for name in names:
        ranges[name] = min(ranges[name] * factor, max(ranges[name], observed.get(name, 0)))
    return replace(source, recipe=replace(source.recipe, ranges=ranges))


def _channel_peaks(name: str, tensor: np.ndarray, index: int) -> np.ndarray:
    return np.asarray(np.abs(tensor).max(axis=(0, *range(2, tensor.ndim)), initial=0))


def _reduced(
    source: SourceModel,
    feeds: Sequence[Feed],
    names: Collection[str],
    reduce: Callable[[str, np.ndarray, int], Reduced],
) -> Iterator[tuple[str, Reduced]]:
    """What `reduce` makes of the named tensors of each feed, given its index. Feeds run side by side."""
    staged = StagedModel(source.model, feeds[0])

    def of_feed(index: int) -> list[tuple[str, Reduced]]:
        tensors = (each for stage in staged.tensors(feeds[index]) for each in stage.items())
        return [
            (name, reduce(name, tensor, index)) for name, tensor in tensors if name in names and tensor.size
        ]

    return chain.from_iterable(map_in_order(of_feed, range(len(feeds)), staged.threads))
