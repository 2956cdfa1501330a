"""The memory that judging a detector on a set of val2017's size takes.

    python -m benchmarks.map_scale MODEL.onnx PHOTOS LABELS.json WORK

The photos are linked again and again, until there are 5,000 with 37,000 boxes. It builds an FP32 engine, and
fails if any process of that build exceeds 2 GB.
"""

import json
import math
import resource
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.detectors import PLANFORGE, initialised, write_project

PHOTOS, BOXES, MOST_BYTES = 5000, 37_000, 2e9


def multiplied(photos: Path, labels: Path, work: Path) -> dict:
    """The settings of a dataset of enough copies."""
    content = json.loads(labels.read_text())
    images, boxes = content["images"], content["annotations"]
    copies = range(math.ceil(max(PHOTOS / len(images), BOXES / len(boxes))))
    (folder := work / "photos").mkdir(exist_ok=True)
    content["images"] = [
        image | {"id": f"{copy}-{image['id']}", "file_name": f"{copy}-{image['file_name']}"}
        for copy in copies
        for image in images
    ]
    content["annotations"] = [
        box | {"image_id": f"{copy}-{box['image_id']}"} for copy in copies for box in boxes
    ]
    for image in content["images"]:
        if not (link := folder / image["file_name"]).exists():
            link.symlink_to(photos / image["file_name"].partition("-")[2])
    (work / "labels.json").write_text(json.dumps(content))
    print(f"{len(content['images'])} photos, {len(content['annotations'])} boxes", flush=True)
    return {"path": folder, "labels": work / "labels.json", "samples": len(content["images"])}


def main(model: Path, photos: Path, labels: Path, work: Path) -> int:
    section = initialised(model, photos, labels, work) | {"variants": ["fp32"]}
    project = write_project(work, section, {"validation": multiplied(photos, labels, work)}, {})
    started = time.monotonic()
    subprocess.run([*PLANFORGE, "build", "--force", "--project", project], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"{time.monotonic() - started:.0f} s; the largest process took {peak / 1e6:.0f} MB")
    return int(peak > MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main(*(Path(each).absolute() for each in sys.argv[1:])) if len(sys.argv) == 5 else __doc__)
