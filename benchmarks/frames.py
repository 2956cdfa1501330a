"""From frames to results with `in_engine`, beside Polygraphy, the floor and a call with floats.

    python -m benchmarks.frames YOLOV5N.onnx RESNET18.onnx PHOTOS WORK [--target '{runtime: rtx}']

It builds FP16 engines in WORK, where a second run finds them. Times are medians of rounds in which every way
takes a turn. The classifier needs a dynamic batch. The exit status is 1 if a target is missed.
"""

import argparse
import itertools
import math
import statistics
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import yaml

from benchmarks import frames_peer as peer
from benchmarks.calls import floor, one_by_one, pin, polygraphy, require_close
from benchmarks.frames_engines import BATCHES, IMAGENET, PHOTOS, build_all
from planforge import Engine, Predictor
from planforge.datasets.listing import spread
from planforge.datasets.sources import read_source
from planforge.runtime.cuda.driver import open_gpu
from planforge.runtime.inference import arrays
from planforge.runtime.inference.frames import FrameFeeder
from planforge.runtime.inference.release import find_model

ROUNDS = 7
WARM_UP = 70  # calls, past the second recording of a CUDA graph on TensorRT-RTX
SAME_SCORE, SAME_PLACE = 0.02, 0.9  # two FP16 engines differ by their rounding


def race(title, ways, count):
    """Milliseconds a call. Each way is a function that makes so many calls."""
    rounds = {name: [] for name in ways}
    for run in ways.values():
        run(min(WARM_UP, 2 * count))
    for _, (name, run) in itertools.product(range(ROUNDS), ways.items()):
        run(3)
        started = time.perf_counter()
        run(count)
        rounds[name].append((time.perf_counter() - started) / count * 1000)
    medians = {name: statistics.median(times) for name, times in rounds.items()}
    print(f"\n{title}")
    for name, times in rounds.items():
        print(f"  {name:<44} {medians[name]:7.3f} ms  ({min(times):.3f} to {max(times):.3f})", flush=True)
    return medians


def lacking(ours, theirs):
    """Our rows that they have none like, but for those whose score may have fallen below the threshold."""
    a, b = ours[:, None], theirs[None]
    shared = (np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    areas = sum((each[..., 2:4] - each[..., :2]).prod(-1) for each in (a, b))
    alike = (shared >= SAME_PLACE * (areas - shared)) & (abs(a[..., 4] - b[..., 4]) <= SAME_SCORE)
    found = (alike & (a[..., 5] == b[..., 5])).any(axis=1)
    return ours[~found & (ours[:, 4] > peer.CONFIDENCE + SAME_SCORE)]


def same_boxes(name, predictor, by_peer, frames):
    total = differing = 0
    for frame in frames:
        found, theirs = predictor(frame), by_peer(frame)
        ours = np.column_stack([found.boxes, found.scores, found.classes])
        total += len(theirs)
        for side, rows in (("planforge", lacking(ours, theirs)), ("the peer", lacking(theirs, ours))):
            differing += len(rows)
            for row in rows:
                print(f"  only {side} has {row.round(3).tolist()}")
    return f"{name}: {differing} of {total} boxes differ from the peer's", "none", total > 0 and not differing


def detector_findings(built, photos, count):
    frames = [cv2.resize(photo, (1280, 720)) for photo in photos]
    with ExitStack() as stack:
        folded, more, plain = (
            stack.enter_context(Predictor(built[name])) for name in ("boxes", "boxes-1000", "plain")
        )
        infer, name = stack.enter_context(polygraphy(plain.engine.plan.engine)), plain.engine.inputs[0].name
        by_peer = partial(peer.detect, infer, name)
        feeder = FrameFeeder(folded.engine, find_model(built["boxes"])[1])
        pixels, floats = feeder.feed(frames[:1]), {name: peer.letterbox(frames[0])[0]}
        ways = {
            "Polygraphy, OpenCV and NumPy": one_by_one(by_peer, frames),
            "  letterbox and blob": one_by_one(peer.letterbox, frames),
            "  Polygraphy's call": one_by_one(infer, [floats]),
            "Predictor": one_by_one(folded, frames),
            "  its resizing": one_by_one(feeder.feed, [[frame] for frame in frames]),
            "  its call": one_by_one(partial(folded.engine.infer, copy=False), [pixels]),
            "    of which the floor": stack.enter_context(floor(folded.engine, pixels)),
            "Predictor, max_boxes: 1000": one_by_one(more, frames),
            "Predictor without in_engine": one_by_one(plain, frames),
            "    its floor": stack.enter_context(floor(plain.engine, floats)),
        }
        times = race("YOLOv5n, from a 1280 x 720 frame to boxes", ways, count)
        rest = times["Predictor"] - times["  its resizing"] - times["  its call"]
        print(f"  Predictor's NMS and way back to the frame are the remaining {rest:.3f} ms")
        checks = [
            same_boxes(*each, by_peer, frames) for each in (("in_engine", folded), ("without it", plain))
        ]
    speedup = times["Polygraphy, OpenCV and NumPy"] / times["Predictor"]
    return [(f"frame to boxes: {speedup:.2f}x Polygraphy", "at least 3x", speedup >= 3), *checks]


def staged_by_the_driver(way):
    """As a plain script uploads, with no threads to share the copy."""
    return mock.patch.object(arrays, "SHARED_COPY_BYTES", math.inf)(way)


def classifier_times(built, photos, batch, count):
    crops = [cv2.resize(photo, (224, 224)) for photo in photos]
    batches = [np.stack([crops[(first + row) % len(crops)] for row in range(batch)]) for first in (0, 1)]
    mean, std = (np.float32(IMAGENET[key]) for key in ("mean", "std"))
    with ExitStack() as stack:
        folded, plain = (
            stack.enter_context(Engine(built[f"{kind}-{batch}"])) for kind in ("pixels", "floats")
        )
        name = plain.inputs[0].name
        pixels = [{name: each} for each in batches]
        floats = [
            {
                name: np.ascontiguousarray(
                    ((each[..., ::-1] / np.float32(255) - mean) / std).transpose(0, 3, 1, 2)
                )
            }
            for each in batches
        ]
        ways = {
            "from floats": staged_by_the_driver(one_by_one(plain, floats)),
            "  copied by threads": one_by_one(plain, floats),
            "  its floor": stack.enter_context(floor(plain, floats[1])),
            "from pixels": one_by_one(folded, pixels),
            "  from pinned buffers": one_by_one(folded, [pin(folded, feed) for feed in pixels]),
            "  the floor": stack.enter_context(floor(folded, pixels[1])),
        }
        times, expected = race(f"ResNet-18, batch {batch}", ways, count), plain(floats[1])
        for way, run in ways.items():
            require_close(way, expected, run(2), 35)
    return times


def findings(built, photos, calls):
    """What was measured, its target, and whether that is met."""
    found = detector_findings(built, photos, calls)
    one, many = (
        classifier_times(built, photos, batch, calls * (8 if batch == 1 else 1)) for batch in BATCHES
    )
    overhead, speedup = one["from pixels"] / one["  the floor"], many["from floats"] / many["from pixels"]
    return [
        *found,
        (f"batch 1 from pixels: {overhead:.2f}x the floor", "at most 1.4x", overhead <= 1.4),
        (f"batch 32 from pixels: {speedup:.2f}x the call from floats", "at least 3x", speedup >= 3),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("detector", "classifier", "photos", "work"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--target", type=yaml.safe_load, default={}, help="as in a project file")
    parser.add_argument("--calls", type=int, default=36, help="of each way, in each round")
    parser.add_argument("--build-only", action="store_true")
    given, started = parser.parse_args(), time.perf_counter()
    built = build_all(given.work, given.detector, given.classifier, given.photos, given.target)
    print(f"{len(built)} engines are ready after {time.perf_counter() - started:.0f} s", flush=True)
    if given.build_only:
        return 0
    gpu = open_gpu(0)
    print(f"{gpu.info.name}, {gpu.binding}, OpenCV {cv2.__version__} on {cv2.getNumThreads()} threads")
    photos = [cv2.imread(file) for file in spread(sorted(read_source(given.photos).files.values()), PHOTOS)]
    results = findings(built, photos, given.calls)
    print()
    for found, target, met in results:
        print(f"{'met   ' if met else 'MISSED'} {found} (target: {target})")
    return int(not all(met for _, _, met in results))


if __name__ == "__main__":
    sys.exit(main())
