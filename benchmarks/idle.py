"""How long `planforge build` takes to find that nothing is stale, and how that grows with the project.

    python -m benchmarks.idle [--keep FOLDER] [--runs 7] [--distinct]

The small project has 20 models x 3 variants x 2 local targets and 5,000 images, all of them in use; the
large one has ten times the models and images. Real builds fill each store first. The real command is then
timed in a process of its own, with its bytecode cached as after `pip install`.

In the small project every model has other weights and images, and each target other builder settings, so no
two engines share a result. The large one holds ten copies of each model and its images, in files of their
own, which spares 1,080 builds. The planner still looks at every file and reads every step's records.
`--distinct` builds them all.
"""

import argparse
import os
import platform
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

import cv2
import numpy as np

from planforge.datasets.loader import usable_cores
from tests.support.models import Builder, write_model
from tests.support.projects import Folder

MODELS = 20
IMAGES_PER_MODEL = 250
VARIANTS = ("fp32", "fp16", "int8")
TARGETS = {"one": {"runtime": "rtx"}, "two": {"runtime": "rtx", "workspace": "1GiB"}}
GROWTH = 10
MOST_SECONDS = 1.0


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float


def write_project(path: Path, count: int, different: int) -> Folder:
    names = [f"net{index}" for index in range(count)]
    models = {
        name: {
            "onnx": f"{name}.onnx",
            "calibration": {"dataset": name, "method": "minmax"},
            "accuracy": {"fallback": "none", "min_top1_agreement": 0},
            "benchmark": {"seconds": 0.01},
            "variants": list(VARIANTS),
        }
        for name in names
    }
    datasets = {name: {"path": f"images/{name}", "samples": IMAGES_PER_MODEL} for name in names}
    folder = Folder(
        path, {"store": f"store{count}", "targets": TARGETS, "datasets": datasets, "models": models}
    )
    for index, name in enumerate(names):
        if not (path / f"{name}.onnx").exists():
            write_inputs(path, name, index % different)
    return folder


def write_inputs(path: Path, name: str, seed: int) -> None:
    net = Builder(seed)
    images = path / "images" / name
    images.mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(net.random.integers(0, 256, (IMAGES_PER_MODEL, 8, 8, 3), np.uint8)):
        cv2.imwrite(str(images / f"{index:04}.png"), pixels)
    net.conv(net.input("images", [1, 3, 8, 8]), 3, 4, out="features")
    write_model(net.model(features=[1, 4, 8, 8]), path / f"{name}.onnx")


def build_models(folder: Folder, models: list[str]) -> None:
    failed = [result.failure for result in folder.build(models=models).values() if result.failure]
    if failed:
        raise SystemExit(failed[0].message)


def fill(folder: Folder) -> None:
    """Through the pipeline alone, a share of the models on each core: Dagster's records are never read."""
    names, cores = list(folder.content["models"]), min(usable_cores(), MODELS)
    with ProcessPoolExecutor(cores) as pool:
        list(pool.map(build_models, repeat(folder), [names[share::cores] for share in range(cores)]))


def time_build(folder: Folder, bytecode: Path) -> Timing:
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(bytecode), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-m", "planforge", "build", "--project", str(folder.file)]
    used, started = cpu_seconds(), time.perf_counter()
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    return Timing(time.perf_counter() - started, cpu_seconds() - used)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(root: Path, count: int, different: int, runs: int) -> Timing:
    folder = write_project(root, count, different)
    fill(folder)
    for _ in range(2):  # the first makes the table; the second notes the digests of what the first wrote
        time_build(folder, root / "bytecode")
        time.sleep(2)
    timings = [time_build(folder, root / "bytecode") for _ in range(runs)]
    engines = folder.run("build", "--json").json["engines"]
    reused = {engine["sha256"] for engine in engines if engine["action"] == "reused"}
    if any(engine["action"] != "reused" for engine in engines):
        raise SystemExit("The timed builds were not idle.")
    median = Timing(
        statistics.median(timing.seconds for timing in timings),
        statistics.median(timing.cpu_seconds for timing in timings),
    )
    print(
        f"{count} models, {len(engines)} engines ({len(reused)} different files), "
        f"{count * IMAGES_PER_MODEL:,} images: {median.seconds:.2f} s, {median.cpu_seconds:.2f} s of CPU",
        flush=True,
    )
    return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--keep", type=Path, help="a folder for the projects, so that a rerun need not fill them"
    )
    parser.add_argument("--runs", type=int, default=7, help="timed runs, of which the median counts")
    parser.add_argument("--distinct", action="store_true", help="no copies among the large project's models")
    arguments = parser.parse_args()
    print(f"{usable_cores()} cores, Python {platform.python_version()}, medians of {arguments.runs} runs")
    with tempfile.TemporaryDirectory(prefix="planforge-idle-") as scratch:
        root = (arguments.keep or Path(scratch)).absolute()
        many = MODELS * GROWTH
        small = measure(root, MODELS, MODELS, arguments.runs)
        if not (root / f"store{many}").exists():
            shutil.copytree(root / f"store{MODELS}", root / f"store{many}")
        large = measure(root, many, many if arguments.distinct else MODELS, arguments.runs)
    ratio = large.seconds / small.seconds
    goals = {
        f"under {MOST_SECONDS:g} s": small.seconds < MOST_SECONDS,
        f"{GROWTH} times the project takes {ratio:.1f} times as long, at most {GROWTH}": ratio <= GROWTH,
    }
    for goal, met in goals.items():
        print(f"{'met' if met else 'MISSED'}: {goal}")
    sys.exit(not all(goals.values()))


if __name__ == "__main__":
    main()
