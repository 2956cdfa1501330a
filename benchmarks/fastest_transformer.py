"""`precision: auto` on a text model, raced against a plain cast to FP16 on a strongly typed TensorRT.

    python -m benchmarks.fastest_transformer MODEL.onnx WORK [--target '{runtime: rtx}']

The cast is ONNX Runtime's `convert_float_to_float16`, with the inputs and outputs kept.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import onnx
import yaml
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from benchmarks.fastest import TOLERANCE, show_candidates
from planforge.planning.planner import Planner
from planforge.planning.status import engine_statuses
from planforge.project.loader import load_project
from planforge.runtime.messages import Build, Graph, Network, Plan, Race, Typing
from planforge.targets.worker import Worker

SHAPE = [1, 128]


def write_project(model: Path, work: Path, target: dict) -> Path:
    work.mkdir(parents=True, exist_ok=True)
    inputs = {each.name: {"shape": SHAPE} for each in onnx.load(model).graph.input}
    net = {"onnx": str(model), "inputs": inputs, "variants": {"auto": {"precision": "auto"}}}
    (file := work / "planforge.yaml").write_text(
        json.dumps({"targets": {"bench": target}, "models": {"net": net}})
    )
    return file


def write_cast(model: Path, destination: Path) -> Path:
    cast = convert_float_to_float16(onnx.load(model), keep_io_types=True)
    OnnxModel.graph_topological_sort(cast.graph)
    onnx.save(cast, destination)
    return destination


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "work"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--target", type=yaml.safe_load, default={}, help="as in a project file")
    given = parser.parse_args()
    project = load_project(write_project(given.model, given.work, given.target))
    subprocess.run([sys.executable, "-m", "planforge", "build", "--project", project.path], check=False)
    [status] = engine_statuses(planner := Planner(project))
    show_candidates(status)

    worker, profiles = Worker("bench", project.targets["bench"]), planner.model("net").own_layout.profiles
    network = Network(Graph(write_cast(given.model, given.work / "cast.onnx")), profiles)
    built = worker.call(Build(network, Typing(strong=True)), given.work / "cast")
    theirs = Plan(built.engine, runtime_cache=built.timing_cache)
    ours = Plan(planner.store.objects.path(status.engine.outputs["engine"]))
    times = worker.ask(Race((ours, theirs, theirs), dict.fromkeys(profiles[0], tuple(SHAPE))))
    auto, cast, again = (each.milliseconds for each in times)
    met = status.verdict == "pass" and auto / cast <= 1 + max(TOLERANCE, abs(cast / again - 1))
    print(f"auto {auto:.3f} ms, {status.accuracy.snr_db:.1f} dB; the cast {cast:.3f} and {again:.3f} ms")
    print(f"{'met   ' if met else 'MISSED'}  auto is {cast / auto:.2f}x as fast as the cast")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
