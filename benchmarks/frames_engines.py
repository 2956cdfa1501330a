"""The FP16 engines that `benchmarks.frames` times. Each has its own project, so they build side by side."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from planforge.datasets.loader import usable_cores
from planforge.graph.io.files import read_signature
from planforge.planning.build import BuildSession
from planforge.planning.runner import Runner
from planforge.planning.watcher import NOBODY
from planforge.project.loader import load_project
from planforge.project.specs import EVERYTHING
from planforge.releases.export.formats import ExportRequest, export
from planforge.steps.engine import EngineStep

BATCHES = (1, 32)
PHOTOS = 6
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def sections(detector: Path, classifier: Path) -> dict[str, dict]:
    def detecting(in_engine: bool, max_boxes: int = 300) -> dict:
        return {
            "onnx": detector,
            "task": {"type": "detect", "head": "yolov5", "in_engine": in_engine, "max_boxes": max_boxes},
            "inputs": {frame: {"image": {"resize": "letterbox", "in_engine": in_engine}}},
            "validation": {"dataset": "photos"},
            "accuracy": {"fallback": "none", "max_task_drop": 0.05},  # so few photos give a rough estimate
        }

    def classifying(in_engine: bool, batch: int) -> dict:
        settings = {"shape": [batch, 3, 224, 224], "image": IMAGENET | {"in_engine": in_engine}}
        return {"onnx": classifier, "inputs": {crop: settings}, "accuracy": {"fallback": "none"}}

    frame, crop = (read_signature(model).inputs[0].name for model in (detector, classifier))
    return {
        "boxes": detecting(True),
        "boxes-1000": detecting(True, 1000),
        "plain": detecting(False),
        **{f"pixels-{batch}": classifying(True, batch) for batch in BATCHES},
        **{f"floats-{batch}": classifying(False, batch) for batch in BATCHES},
    }


def build(folder: Path, section: dict, photos: Path, target: dict) -> Path:
    """A detector's release folder, or else only the engine file. What is built already is kept."""
    content = {
        "targets": {"bench": target | {"accept_simulated": True}},
        "datasets": {"photos": {"path": photos, "samples": PHOTOS}},
        "models": {"net": section | {"benchmark": {"seconds": 0.01}}},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "planforge.yaml").write_text(json.dumps(content, default=str))
    session = BuildSession(load_project(folder / "planforge.yaml"), EVERYTHING, NOBODY)
    planner, (status,) = session.planner, session.before
    runner = Runner(planner, session)
    engine = runner.ensure(planner.step(EngineStep, status.spec))
    if "task" not in section:
        return planner.store.objects.path(engine.outputs["engine"])
    for step in session.to_visit(status):
        runner.ensure(step)
    export("folder", ExportRequest(planner, "net", "bench", folder / "release"))
    return folder / "release"


def build_all(work: Path, detector: Path, classifier: Path, photos: Path, target: dict) -> dict[str, Path]:
    wanted = sections(detector, classifier)
    with ProcessPoolExecutor(min(len(wanted), usable_cores()), get_context("spawn")) as pool:
        jobs = {name: pool.submit(build, work / name, each, photos, target) for name, each in wanted.items()}
    return {name: job.result() for name, job in jobs.items()}
