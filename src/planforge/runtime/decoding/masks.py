"""From a segmentation model's map to the class of each pixel of the photo."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from planforge.runtime.decoding.heads import Size
from planforge.runtime.decoding.maps import ClassMap
from planforge.runtime.decoding.placement import Placement
from planforge.runtime.opencv import opencv


def channels_last(maps: np.ndarray, found: ClassMap) -> np.ndarray:
    return np.moveaxis(maps, found.channel_axis, -1) if found.channel_axis else maps[..., None]


def with_background(scores: np.ndarray, is_normalised: bool) -> np.ndarray:
    """A single channel scores the object, so the background gets one too."""
    scores = scores.astype(np.float32, copy=False)
    if scores.shape[-1] > 1:
        return scores
    return np.concatenate([1 - scores if is_normalised else np.zeros_like(scores), scores], axis=-1)


def pick_classes(channels: np.ndarray, placed: Placement, size: Size, to: Sequence[int]) -> np.ndarray:
    """The class of each pixel of the part of the photo that the model saw, as a mask of the size `to`.

    `channels` is [height, width, classes] scores, or [height, width, 1] indices, for an input of `size`.
    Scores are enlarged one class at a time, to save memory.
    """
    cv2, holds_indices = opencv(), channels.shape[-1] == 1
    interpolation = cv2.INTER_NEAREST_EXACT if holds_indices else cv2.INTER_LINEAR

    def on_mask(index: int) -> np.ndarray:
        plane = np.ascontiguousarray(channels[..., index])
        if placed.target != (slice(0, size[0]), slice(0, size[1])):  # a border may end within a coarse pixel
            plane = cv2.resize(plane, size[::-1], interpolation=interpolation)[placed.target]
        return np.asarray(cv2.resize(plane, (to[1], to[0]), interpolation=interpolation))

    best = on_mask(0)
    if holds_indices:
        return best
    picks = np.zeros(to, np.int32)
    for index in range(1, channels.shape[-1]):
        plane = on_mask(index)
        picks[plane > best] = index
        np.maximum(best, plane, out=best)
    return picks
