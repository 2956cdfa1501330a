"""The time and memory that judging a set of val2017's size takes, on synthetic boxes.

    python -m benchmarks.map_scale

It has 5,000 photos, 37,000 objects and 300 detections a photo on each side. It fails above 2 GB.
"""

import resource
import sys
import time

import numpy as np

from planforge.runtime.decoding.boxes import Detections
from planforge.tasks.detect.coco import Evaluation, Truth, drop_interval, lost_boxes, worst_photos

PHOTOS, OBJECTS, DETECTIONS, CLASSES = 5000, 37_000, 300, 80
MOST_BYTES = 2e9

random = np.random.default_rng(0)


def boxes(count: int) -> np.ndarray:
    corners = random.uniform(0, 440, (count, 2))
    return np.hstack([corners, corners + random.uniform(20, 200, (count, 2))])


def classes(count: int) -> np.ndarray:
    """Three in ten are of one class, as people are in COCO."""
    return random.integers(0, CLASSES, count) * (random.random(count) > 0.3)


def detected(truth: Truth, noise: float) -> Detections:
    near = truth.boxes + random.normal(0, noise, truth.boxes.shape)
    false = DETECTIONS - len(near)
    return Detections.of(
        np.vstack([near, boxes(false)]),
        np.r_[random.random(len(near)), random.random(false) ** 20 / 2],
        np.r_[truth.classes, classes(false)],
    )


def timed(function, *arguments):
    started = time.process_time()
    result = function(*arguments)
    print(f"{function.__name__}: {time.process_time() - started:.1f} s of CPU", flush=True)
    return result


def main() -> int:
    counts = random.multinomial(OBJECTS, np.full(PHOTOS, 1 / PHOTOS))
    truths = [Truth(boxes(count), classes(count), random.random(count) < 0.01) for count in counts]
    sides = [[detected(truth, noise) for truth in truths] for noise in (5, 5.5)]
    reference, candidate = (timed(Evaluation, truths, side) for side in sides)
    low, high = timed(drop_interval, reference, candidate)
    timed(lost_boxes, *sides, 0.25)
    timed(worst_photos, truths, *sides, 0.25)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"mAP {reference.mean_ap:.4f} to {candidate.mean_ap:.4f}; the drop is {low:.4f} to {high:.4f}")
    print(f"peak memory: {peak / 1e6:.0f} MB")
    return int(peak > MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
