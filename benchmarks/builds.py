"""The example project built cold, then forced with its timing caches warm.

    python data/fetch.py
    python -m benchmarks.builds WORK [--targets '{rtx: {runtime: rtx}, trt: {runtime: tensorrt}}']

It prints each engine's accuracy and latency. WORK must be new, or the first build would not be cold.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import yaml

EXAMPLE = Path(__file__).parents[1] / "data"
LEAST_GAIN = 3


def write_project(work: Path, targets: dict) -> None:
    work.mkdir(parents=True)
    for name in ("models", "images"):
        (work / name).symlink_to(EXAMPLE / name)
    content = yaml.safe_load((EXAMPLE / "planforge.yaml").read_text()) | {"targets": targets}
    del content["models"]["resnet18"]["variants"]["best"]  # a race would be timed along with the builds
    (work / "planforge.yaml").write_text(yaml.safe_dump(content, sort_keys=False))


def build(work: Path, name: str, *flags: str) -> tuple[float, list[dict]]:
    started = time.perf_counter()
    command = [sys.executable, "-m", "planforge", "build", "--json", "--project", str(work), *flags]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout
    seconds = time.perf_counter() - started
    (work / f"{name}.json").write_bytes(printed)
    print(f"{name} build: {seconds:.1f} s", flush=True)
    return seconds, json.loads(printed)["engines"]


def row(cold: dict, warm: dict) -> str:
    if cold["action"] == "failed":
        return f"| {cold['target']} | {cold['variant']} | failed: {cold['reasons'][0]} |"
    accuracy, latency = cold["accuracy"], cold["latency_ms"]
    cells = [
        cold["runtime"],
        cold["variant"],
        f"{accuracy['verdict']}, {accuracy['basis']}",
        f"{accuracy['snr_db']:.1f}",
        f"{latency:.3f}" if latency else cold["no_latency"],
        f"{cold['bytes'] / 2**20:.1f}",
        f"{cold['build_seconds']:.1f} / {warm['build_seconds']:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--targets", type=yaml.safe_load, default={"desktop": {}}, help="`targets`, as YAML")
    arguments = parser.parse_args()
    write_project(arguments.work, arguments.targets)
    cold_seconds, cold = build(arguments.work, "cold")
    warm_seconds, warm = build(arguments.work, "warm", "--force")
    print("\n| runtime | variant | accuracy | SNR, dB | compute, ms | MiB | builder, cold / warm, s |")
    print("|---" * 7 + "|", *map(row, cold, warm), sep="\n")
    gain = cold_seconds / warm_seconds
    verdict = "met" if gain >= LEAST_GAIN else "MISSED"
    print(f"\n{verdict}: the forced build is {gain:.1f}x quicker (at least {LEAST_GAIN}x)")
    return int(gain < LEAST_GAIN)


if __name__ == "__main__":
    sys.exit(main())
