"""A detector in INT8 as a user would get it, from `init --labels` and `build`, beside a plain script's mAP.

    python -m benchmarks.detectors MODEL.onnx PHOTOS LABELS.json CALIBRATION_PHOTOS WORK [--budget 0.005]

It fails if the engine misses its budget or has under 70% of its multiply-adds in INT8, or if the FP32 mAP is
more than 0.1 point from the plain script's. That script reads the heads yolov5, yolov8 and yolox.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import yaml

from benchmarks import detectors_peer as peer
from planforge.planning.planner import Planner
from planforge.planning.status import engine_statuses
from planforge.project.loader import load_project
from planforge.steps.convert import ConvertFacts, ConvertStep
from planforge.steps.timing_cache import offer_timing_cache
from planforge.store.manifest import Slot
from planforge.store.store import Store

MOST_DIFFERENCE, LEAST_INT8 = 0.001, 0.7
PLANFORGE = (sys.executable, "-m", "planforge")


def initialised(model: Path, photos: Path, labels: Path, work: Path) -> dict:
    """The model's section, with the task and the preprocessing that `init` finds."""
    if not (file := work / "init" / "planforge.yaml").exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        init = ("init", model, "--images", photos, "--labels", labels)
        subprocess.run([*PLANFORGE, *init], cwd=file.parent, check=True)
    [section] = yaml.safe_load(file.read_text())["models"].values()
    return {"onnx": str(model), "task": section["task"], "inputs": section["inputs"]}


def write_project(work: Path, section: dict, datasets: dict, target: dict) -> Path:
    parts = {name: {"dataset": name} for name in datasets}
    content = {"targets": {"bench": target}, "datasets": datasets, "models": {"net": section | parts}}
    (file := work / "planforge.yaml").write_text(json.dumps(content, default=str))
    return file


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "photos", "labels", "calibration", "work"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--budget", type=float, default=0.01, help="max_task_drop")
    parser.add_argument("--target", type=yaml.safe_load, default={}, help="as in a project file")
    parser.add_argument("--timing-cache", type=Path, help="to start from")
    given = parser.parse_args()

    section = initialised(given.model, given.photos, given.labels, given.work)
    section["variants"] = {"int8": {"accuracy": {"max_task_drop": given.budget}}}
    datasets = {
        "calibration": given.calibration,
        "validation": {"path": given.photos, "labels": given.labels},
    }
    project = load_project(write_project(given.work, section, datasets, given.target))
    if given.timing_cache:
        (store := Store(project.store)).create()
        offer_timing_cache(store, Slot("engine", "net", "int8", "bench"), given.timing_cache.read_bytes())
    subprocess.run([*PLANFORGE, "build", "--project", project.path], check=False)

    [status] = engine_statuses(Planner(project))
    task, share = status.accuracy.task, ConvertFacts.of(status.current[ConvertStep]).shares.get("int8", 0)
    low, high = (100 * each for each in task.interval)
    print(
        f"{given.model.name}, {status.accuracy.basis}: mAP {100 * task.reference:.2f} in FP32; it drops by "
        f"{100 * task.drop:.2f} ({low:.2f} to {high:.2f}) of {100 * given.budget:g} allowed, {share:.0%} "
        f"is in INT8, and {task.lost_boxes:.1%} of confident boxes are lost. "
        f"The search took {status.current[ConvertStep].seconds:.0f} s."
    )
    agrees = True
    if (head := section["task"]["head"]) in peer.HEADS:
        theirs = peer.mean_ap(head, given.model, given.photos, given.labels)
        print(f"The plain script's FP32 mAP is {100 * theirs:.2f}.")
        agrees = abs(task.reference - theirs) <= MOST_DIFFERENCE
    return int(not (agrees and status.verdict == "pass" and share >= LEAST_INT8))


if __name__ == "__main__":
    sys.exit(main())
