"""planforge's engines raced against a plain script's, on TensorRT 8, with a budget of half a point.

    python -m benchmarks.fastest CASE MODEL.onnx CALIBRATION VALIDATION WORK --target '{python: PYTHON}'
                                 [--labels VAL.json] [--batch 32] [--timing-cache FILE] [--without KIND...]

The script runs under the target's `python`, and starts from the timings that planforge's builds left.
Both sides read the same pictures, and are scored by the same code. What is in WORK is kept, so an
interrupted run goes on.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import yaml

from benchmarks.fastest_cases import CASES, write_at_batch
from planforge.datasets.loader import Loader, usable_cores
from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus, engine_statuses
from planforge.project.loader import load_project
from planforge.runtime.messages import GpuAccess, Infer, Plan, Race
from planforge.runtime.progress import SILENT
from planforge.runtime.samples import read_samples
from planforge.runtime.worker.lock import gpu_identity, gpu_turn
from planforge.steps.convert import ConvertFacts, ConvertStep
from planforge.steps.run.comparisons import evaluator_for
from planforge.steps.timing_cache import cache_objects, offer_timing_cache
from planforge.store.manifest import Slot
from planforge.store.store import Store
from planforge.targets.worker import Worker
from planforge.tasks.evaluator import Comparison

BUDGET, TOLERANCE, AIM, LEAST_INT8 = 0.005, 0.05, 1.2, 0.7
MOST_SECONDS = 30  # for the search, on 16 cores
SCRIPT = Path(__file__).with_name("fastest_peer.py")
KINDS = ("fp16", "minmax", "entropy")


@dataclass
class Entry:
    engine: Path
    drop: float
    milliseconds: float = 0
    layers: int = 0


def write_project(given: argparse.Namespace) -> Path:
    given.work.mkdir(parents=True, exist_ok=True)
    case, onnx = CASES[given.case], given.work / "model.onnx"
    source = write_at_batch(given.case, given.model, given.batch, onnx)
    variants = {"int8": {}, "auto": {"precision": "auto", "tune": {"minutes": given.minutes}}}
    model = {
        "onnx": onnx,
        "task": case["task"],
        "inputs": {source: {"image": case["image"]}},
        "calibration": {"dataset": "calibration"},
        "validation": {"dataset": "validation"},
        "accuracy": {"max_task_drop": BUDGET},
        "benchmark": {"seconds": 0.5},
        "variants": {name: each for name, each in variants.items() if name not in given.without},
    }
    datasets = {
        "calibration": given.calibration,
        "validation": {"path": given.validation, "samples": 1000}
        | ({"labels": given.labels} if given.labels else {}),
    }
    content = {"targets": {"bench": given.target}, "datasets": datasets, "models": {"net": model}}
    (file := given.work / "planforge.yaml").write_text(json.dumps(content, default=str))
    return file


class Script:
    """Builds the plain script's engines, and scores them on the project's validation set."""

    def __init__(self, given: argparse.Namespace, planner: Planner, variant: str) -> None:
        self._given, self._work, self._model = given, given.work, planner.model("net")
        self._store, self._budget = planner.store, self._model.engine(variant, "bench").budget
        self._worker = Worker("bench", planner.project.targets["bench"])

    def engine(self, kind: str) -> Path:
        engine, batches = self._work / f"script-{kind}.engine", self._work / "calibration.npy"
        if not batches.exists():
            feeds = Loader(self._model.calibration_data().samples, self._budget.inputs)
            np.save(batches, np.stack([array for feed in feeds for array in feed.values()]))
        if not engine.exists():
            ours = map(self._store.objects.path, cache_objects(self._store))
            earlier = [*self._work.glob("script-*.timing"), *filter(Path.exists, ours)]
            timings = max(earlier, key=lambda path: path.stat().st_size, default=self._work / "none")
            python = self._given.target.get("python", sys.executable)
            with gpu_turn(gpu_identity(0), GpuAccess.TIMES_TACTICS, SILENT):
                command = [python, SCRIPT, self._work / "model.onnx", engine, kind, batches, timings]
                subprocess.run(command, check=True)
        return engine

    def score(self, engine: Path) -> float:
        data, packed = self._model.validation_data()[1], self._work / "validation.samples"
        loader, evaluator = (
            Loader(data.samples, self._budget.inputs),
            evaluator_for(self._model, self._budget, data),
        )
        loader.pack(packed)
        outputs = self._worker.call(Infer(Plan(engine), packed), self._work / "outputs")
        feeds = zip(read_samples(packed), read_samples(outputs), loader.feed_samples, strict=True)
        records = [each for x, y, samples in feeds for each in evaluator.read(Comparison(x, y, y, samples))]
        outputs.unlink()
        return evaluator.measured(records, explain=False).candidate


def race(planner: Planner, entries: dict[str, Entry], work: Path) -> None:
    shapes = {each.name: each.range.opt for each in planner.model("net").own_layout.inputs}
    plans = tuple(Plan(entry.engine) for entry in entries.values())
    times = Worker("bench", planner.project.targets["bench"]).ask(
        Race(plans, shapes, work / "validation.samples")
    )
    for entry, timed in zip(entries.values(), times, strict=True):
        entry.milliseconds, entry.layers = timed.milliseconds, len(timed.layers)


def targets(
    case: str, entries: dict[str, Entry], ours: dict[str, EngineStatus]
) -> Iterator[tuple[bool, str]]:
    ms = {name: entry.milliseconds for name, entry in entries.items()}
    tolerance = max(TOLERANCE, *(abs(ms[name] / ms[f"{name}, again"] - 1) for name in ours))
    if case == "yolov5n" and "int8" in ours:
        graph = ours["int8"].current[ConvertStep]
        share = ConvertFacts.of(graph).shares.get("int8", 0)
        yield ours["int8"].verdict == "pass", "int8 passes"
        yield share >= LEAST_INT8, f"{share:.0%} of its multiply-adds are INT8"
        yield graph.seconds < MOST_SECONDS, f"its search took {graph.seconds:.0f} s on {usable_cores()} cores"
        if "script minmax" in ms:
            ratio = ms["int8"] / ms["script minmax"]
            yield ratio <= 1 + tolerance, f"int8 takes {ratio:.2f}x the time of the script's min-max INT8"
    sound = [name for name in ms if name.startswith("script") and entries[name].drop <= BUDGET]
    if "auto" in ms and sound:
        best = min(sound, key=ms.get)
        gain = ms[best] / ms["auto"]
        yield ours["auto"].verdict == "pass", "auto passes"
        yield (
            gain >= 1 / (1 + tolerance),
            f"auto is {gain:.2f}x as fast as the best within the budget, {best}",
        )
        if sound == ["script fp16"]:
            yield gain >= AIM, f"the script's INT8 loses more, so the aim is {AIM}x"


def show_candidates(auto: EngineStatus) -> None:
    for each in auto.candidates:
        print(f"candidate {each.name}: {each.verdict}, {each.latency_ms} ms; {each.reason}", flush=True)


def parse_arguments() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=CASES)
    for name in ("model", "calibration", "validation", "work", "--labels", "--timing-cache"):
        parser.add_argument(name, type=path)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=30, help="tune.minutes")
    parser.add_argument("--without", nargs="*", choices=("auto", "int8", *KINDS), default=())
    parser.add_argument("--target", type=yaml.safe_load, default={}, help="as in a project file")
    given = parser.parse_args()
    if {"auto", "int8"} <= set(given.without):
        parser.error("--without auto int8 leaves none of planforge's engines. Keep one")
    return given


def main() -> int:
    given = parse_arguments()
    project = load_project(write_project(given))
    if given.timing_cache:
        (store := Store(project.store)).create()
        offer_timing_cache(store, Slot("engine", "net", "int8", "bench"), given.timing_cache.read_bytes())
    subprocess.run([sys.executable, "-m", "planforge", "build", "--project", project.path], check=False)
    planner = Planner(project)
    ours = {status.spec.variant: status for status in engine_statuses(planner)}
    for status in ours.values():
        show_candidates(status)

    first = min(ours)
    script, task = Script(given, planner, first), ours[first].accuracy.task
    engines = {f"script {kind}": script.engine(kind) for kind in KINDS if kind not in given.without}
    entries = {name: Entry(engine, task.reference - script.score(engine)) for name, engine in engines.items()}
    for name, status in ours.items():
        entries[name] = Entry(
            planner.store.objects.path(status.engine.outputs["engine"]), status.accuracy.task.drop
        )
        entries[f"{name}, again"] = replace(entries[name])
    race(planner, entries, given.work)

    print(f"\n{given.case} at batch {given.batch}: {task.title} {100 * task.reference:.2f} in FP32\n")
    print("| Engine | Points lost | Compute, ms | Layers |\n|---|---|---|---|")
    for name, entry in entries.items():
        print(f"| {name} | {100 * entry.drop:.2f} | {entry.milliseconds:.3f} | {entry.layers} |")
    results = list(targets(given.case, entries, ours))
    print("", *(f"{'met   ' if met else 'MISSED'}  {what}" for met, what in results), sep="\n")
    if given.without:
        print(f"Not judged: what needs {', '.join(given.without)}.")
    return int(bool(given.without) or not all(met for met, _ in results))


if __name__ == "__main__":
    sys.exit(main())
