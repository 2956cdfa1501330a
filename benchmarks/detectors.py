"""A detector's FP32 mAP by planforge's label reader, decoder and evaluator, beside a plain script's.

    python -m benchmarks.detectors HEAD MODEL.onnx PHOTOS LABELS.json WORK

Both sides read the same raw outputs, which are kept in WORK. It fails if they differ by over 0.1 point.
"""

import statistics
import sys
import time
from pathlib import Path

from benchmarks import detectors_peer as peer
from planforge.datasets import images
from planforge.datasets.labels.coco import read_coco
from planforge.datasets.sources import read_source
from planforge.runtime.decoding.boxes import Thresholds
from planforge.runtime.decoding.decoders import decode
from planforge.runtime.decoding.heads import Detector, choose_head
from planforge.runtime.decoding.placement import place
from planforge.tasks.detect.coco import MAP_CONFIDENCE, Evaluation, Truth

MOST_DIFFERENCE = 0.001


def mean_ap(head: str, model: Path, photos: Path, labels: Path, work: Path) -> float:
    side, run = peer.cached_model(model, work)
    size, files = (side, side), read_source(photos).files
    resize = "letterbox_top_left" if head == "yolox" else "letterbox"
    known = read_coco(labels, files).for_model(None)
    truths, detections, seconds = [], [], []
    for name in known.boxes:
        photo = images.decode(files[name])
        output = run(peer.letterboxed(photo, side, head)[0])
        fit = choose_head(Detector({"output": output.shape}, size))
        started = time.perf_counter()
        [found] = decode(fit, {"output": output}, size, Thresholds(MAP_CONFIDENCE))
        seconds.append(time.perf_counter() - started)
        detections.append(place(resize, photo.shape[:2], size).to_photo(found))
        truths.append(Truth.from_labels(known.in_pixels(name, photo.shape[:2])))
    print(
        f"{len(truths)} photos, head {fit.head}, median decoding {1000 * statistics.median(seconds):.1f} ms"
    )
    return Evaluation(truths, detections).mean_ap


def main() -> int:
    arguments = vars(peer.parse_arguments(__doc__))
    theirs, ours = peer.mean_ap(**arguments), mean_ap(**arguments)
    print(f"mAP50-95: planforge {100 * ours:.3f}, plain script {100 * theirs:.3f}")
    return int(abs(ours - theirs) > MOST_DIFFERENCE)


if __name__ == "__main__":
    sys.exit(main())
