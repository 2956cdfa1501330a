"""How much sooner a second model of the same architecture builds, from its device's timing cache.

    python -m benchmarks.second_model MODEL.onnx WORK [--target '{runtime: tensorrt}']

It builds the model in FP16, then a copy with other weights under another name. WORK must be new. Where a cold
build takes too long to repeat, give --timing-cache to start from and the --cold-seconds that were recorded.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnx
import yaml

from planforge.planning.planner import Planner
from planforge.planning.runner import Runner
from planforge.project.loader import load_project
from planforge.project.specs import engine_specs
from planforge.steps.engine import EngineFacts, EngineStep
from planforge.steps.timing_cache import LEFT, offer_timing_cache

LEAST_GAIN = 10


def write_retrained(source: Path, destination: Path) -> None:
    model, random = onnx.load(source), np.random.default_rng(0)
    weights = {node.input[1] for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")}
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            old = onnx.numpy_helper.to_array(tensor)
            new = (old * random.uniform(0.95, 1.05, old.shape)).astype(old.dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(new, tensor.name))
    onnx.save(model, destination)


def write_project(model: Path, work: Path, target: dict) -> Path:
    work.mkdir(parents=True)
    write_retrained(model, work / "second.onnx")
    files = {"first": str(model.absolute()), "second": "second.onnx"}
    models = {name: {"onnx": file, "variants": ["fp16"]} for name, file in files.items()}
    (work / "planforge.yaml").write_text(yaml.safe_dump({"targets": {"bench": target}, "models": models}))
    return work / "planforge.yaml"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--target", type=yaml.safe_load, default={}, help="a target's settings, as YAML")
    parser.add_argument("--timing-cache", type=Path, help="to start the first model from")
    parser.add_argument("--cold-seconds", type=float, help="a cold build's time, with --timing-cache")
    given = parser.parse_args()
    if bool(given.timing_cache) != bool(given.cold_seconds):
        parser.error("--timing-cache and --cold-seconds go together")

    planner = Planner(load_project(write_project(given.model, given.work, given.target)))
    planner.devices.refresh("bench")
    steps = [planner.step(EngineStep, spec) for spec in engine_specs(planner.project)]
    if given.timing_cache:
        offer_timing_cache(planner.store, steps[0].slot, given.timing_cache.read_bytes())
    runner, seconds = Runner(planner), []
    for step in steps:
        facts = EngineFacts.of(engine := runner.ensure(step))
        seconds.append(facts.build_seconds)
        print(f"{step.slot}: {facts.build_seconds:.1f} s, {'warm' if facts.warm else 'cold'}", flush=True)
        if LEFT in engine.state:
            planner.store.objects.copy_out(engine.state[LEFT], given.work / "timing.cache")
    gain = (given.cold_seconds or seconds[0]) / seconds[1]
    verdict = "met" if gain >= LEAST_GAIN else "MISSED"
    print(f"{verdict}: the second model builds {gain:.1f}x as fast as cold (at least {LEAST_GAIN}x)")
    return int(gain < LEAST_GAIN)


if __name__ == "__main__":
    sys.exit(main())
