"""Entropy calibration of an ImageNet classifier: speed, memory and coverage, beside its floor and its peers.

    python -m benchmarks.calibration MODEL.onnx IMAGES [--onnxruntime] [--modelopt] [--tensorrt TARGET]

Every run has a process of its own. planforge's time goes from the ONNX file and the JPEGs to the cache.
A peer is given its images decoded, and is compared by its calibration alone, without its start-up.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import yaml

from planforge.calibration.cache import ENTROPY, CalibrationCache, is_internal
from planforge.calibration.collect import collect
from planforge.calibration.statistics import choose_ranges
from planforge.datasets.inputs import Input
from planforge.datasets.listing import list_samples
from planforge.datasets.loader import Loader, map_in_order, usable_cores
from planforge.datasets.settings import DatasetSettings, ImageSettings
from planforge.graph.io.files import load, read_signature, save
from planforge.graph.session import Session
from planforge.runtime.messages import BuilderOptions, Calibrate, Network, ShapeRange
from planforge.runtime.progress import Reporter
from planforge.runtime.tensorrt.header import version_number
from planforge.targets.settings import Connection
from planforge.targets.worker import Worker

SHAPE = (1, 3, 224, 224)
IMAGENET = ImageSettings(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
MANY_CORES = 8  # from here up, the targets are those of a GPU machine


@dataclass(frozen=True)
class Run:
    seconds: float
    whole_seconds: float
    cpu_seconds: float | None = None
    peak_bytes: int | None = None


@dataclass(frozen=True)
class Task:
    model: Path
    images: Path
    input_name: str
    count: int
    folder: Path

    def loader(self) -> Loader:
        """A folder with too few images is read again from its start."""
        samples = list_samples("images", DatasetSettings(path=self.images, samples=self.count))
        target = Input(self.input_name, "float32", ShapeRange(SHAPE, SHAPE, SHAPE), IMAGENET)
        return Loader(tuple(islice(cycle(samples), self.count)), [target])

    @property
    def cache(self) -> Path:
        return self.folder / f"{self.count}.cache"


def calibrate(task: Task) -> None:
    ranges = choose_ranges(collect(load(task.model), task.loader()), "entropy")
    task.cache.write_bytes(CalibrationCache(version_number("8.5.2"), ENTROPY, ranges).to_bytes())


def floor(task: Task) -> None:
    """Decoding and a fully optimised forward pass, with one image on each core."""
    session = Session(load(task.model), threads=1)
    for _ in map_in_order(session.run, task.loader(), usable_cores()):
        pass


def decoded(task: Task) -> None:
    images = np.stack([feed[task.input_name] for feed in task.loader()])
    np.savez(task.folder / "images.npz", **{task.input_name: images})


def in_process(*command: object) -> Run:
    """Run a command whose last line of output gives its times."""
    quiet = os.environ | {"TQDM_DISABLE": "1"}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=quiet) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"it ended with status {os.waitstatus_to_exitcode(status)}")
    return Run(**json.loads(output.splitlines()[-1]), peak_bytes=usage.ru_maxrss * 1024)


def own(work: Callable[[Task], None], task: Task, count: int | None = None) -> Run:
    options = ("--count", count or task.count, "--child", work.__name__, task.folder, task.input_name)
    return in_process(sys.executable, "-m", "benchmarks.calibration", task.model, task.images, *options)


def peer(name: str, python: str, task: Task) -> Run:
    if not (task.folder / "images.npz").exists():
        own(decoded, task)
    return in_process(
        python, "-m", "benchmarks.calibration_peers", name, task.model, task.folder / "images.npz"
    )


class Stopwatch(Reporter):
    def __init__(self) -> None:
        self.ticks: list[float] = []

    def progress(self, task: str, done: int, total: int | None) -> None:
        if task == "Calibrating":
            self.ticks.append(time.perf_counter())


def tensorrt(section: dict, task: Task) -> Run:
    """From its first batch to its cache. Its images are decoded and resized, but still 8-bit."""
    loader, watch = task.loader(), Stopwatch()
    loader.pack(task.folder / "samples")
    options = BuilderOptions(tactic_sources=tuple(section.pop("tactic_sources", ())))
    network = Network(save(load(task.model), task.folder), ({task.input_name: loader.inputs[0].range},))
    started = time.perf_counter()
    worker = Worker("peer", Connection(**section), watch)
    cache = worker.call(Calibrate(network, task.folder / "samples", options), task.folder / "out")
    whole = time.perf_counter() - started
    cache.replace(task.folder / "tensorrt.cache")
    return Run(watch.ticks[-1] - watch.ticks[0], whole)


def peers(arguments: argparse.Namespace, task: Task) -> Iterator[tuple[str, int | None, Callable[[], Run]]]:
    """Each one's name, how many times quicker planforge is to be if that is set, and how to run it."""
    many = usable_cores() >= MANY_CORES
    if arguments.onnxruntime:
        yield "onnxruntime.quantization", 10 if many else 5, lambda: peer("onnxruntime", sys.executable, task)
    if arguments.modelopt:
        yield "ModelOpt", 10 if many else None, lambda: peer("modelopt", arguments.modelopt, task)
    if arguments.tensorrt is not None:
        yield "TensorRT's calibrator", 3, lambda: tensorrt(arguments.tensorrt, task)


def show(name: str, run: Run) -> Run:
    cpu = f"{run.cpu_seconds:.1f}" if run.cpu_seconds else ""
    peak = f"{run.peak_bytes / 1e9:.2f}" if run.peak_bytes else ""
    print(f"| {name} | {run.seconds:.2f} | {run.whole_seconds:.2f} | {cpu} | {peak} |", flush=True)
    return run


def middle(runs: tuple[Run, ...]) -> Run:
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def coverage(ours: Path, theirs: Path) -> Iterator[tuple[bool, str]]:
    found, wanted = (CalibrationCache.read(path).ranges for path in (ours, theirs))
    for kind, internal in (("the model's tensors", False), ("tensors that TensorRT's parser added", True)):
        names = [name for name in wanted if is_internal(name) == internal]
        held = sum(name in found for name in names)
        yield held == len(names), f"holds {held} of the {len(names)} entries of TensorRT's cache for {kind}"
    if ratios := [found[name] / wanted[name] for name in found if wanted.get(name)]:
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"\nRanges over TensorRT's: median {statistics.median(ratios):.2f}, from {spread}.")


def compare(arguments: argparse.Namespace, task: Task) -> Iterator[tuple[bool, str]]:
    print(
        f"{task.count} images, {usable_cores()} cores, {platform.machine()}, median of {arguments.repeats}\n"
    )
    print("| | Calibration, s | With start-up, s | CPU, s | Peak, GB |\n|---|---|---|---|---|")
    pairs = [(own(calibrate, task), own(floor, task)) for _ in range(arguments.repeats)]
    ours, least = map(middle, zip(*pairs, strict=True))
    ratio = show("planforge", ours).seconds / show("Decoding and a plain forward pass", least).seconds
    if usable_cores() < MANY_CORES:
        yield ratio <= 1.5, f"{ratio:.2f}x the floor (at most 1.5x)"
    yield ours.peak_bytes < 1e9, f"peak memory {ours.peak_bytes / 1e9:.2f} GB (under 1 GB)"
    if arguments.memory:
        large = show(f"planforge, {10 * task.count} images", own(calibrate, task, 10 * task.count))
        growth = large.peak_bytes / ours.peak_bytes - 1
        yield growth <= 0.1, f"memory grows by {growth:.1%} with ten times the images (at most 10%)"
    for name, times, run in peers(arguments, task):
        try:
            speedup = show(name, run()).seconds / ours.seconds
            if times:
                yield speedup >= times, f"{speedup:.1f}x as fast as {name} (at least {times}x)"
        except Exception as error:  # the other peers' figures are still wanted
            yield False, f"{name} did not run: {error}"
    if (theirs := arguments.tensorrt_cache or task.folder / "tensorrt.cache").exists():
        yield from coverage(task.cache, theirs)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=3, help="of planforge and the floor; a peer runs once")
    parser.add_argument("--memory", action="store_true", help="also calibrate on ten times the images")
    parser.add_argument("--onnxruntime", action="store_true", help="takes 13 GB for 500 images")
    parser.add_argument(
        "--modelopt", nargs="?", const=sys.executable, metavar="PYTHON", help="one that has it"
    )
    parser.add_argument(
        "--tensorrt", type=yaml.safe_load, metavar="TARGET", help="a target's section, as YAML"
    )
    parser.add_argument(
        "--tensorrt-cache", type=Path, help="TensorRT's cache for this model, to compare with"
    )
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    return parser.parse_args()


def run_child(arguments: argparse.Namespace) -> None:
    name, folder, input_name = arguments.child
    work = {work.__name__: work for work in (calibrate, floor, decoded)}[name]
    started, cpu_started = time.perf_counter(), time.process_time()
    work(Task(arguments.model, arguments.images, input_name, arguments.count, Path(folder)))
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    print(json.dumps({"seconds": seconds, "whole_seconds": seconds, "cpu_seconds": cpu}))


def main() -> int:
    arguments = parse_arguments()
    if arguments.child:
        run_child(arguments)
        return 0
    input_name = read_signature(arguments.model).inputs[0].name
    with tempfile.TemporaryDirectory() as folder:
        task = Task(arguments.model, arguments.images, input_name, arguments.count, Path(folder))
        results = list(compare(arguments, task))
    print("", *(f"{'met   ' if met else 'MISSED'}  {what}" for met, what in results), sep="\n")
    return 0 if all(met for met, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
