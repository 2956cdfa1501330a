"""How long `planforge audit` takes for one engine, beyond hashing it, with many engines on record.

    python -m benchmarks.audit [--engines 10000]

One INT8 engine is really built and deployed. The others are copies of its manifests under other digests,
each with its graph, accuracy check and benchmark, and each released and deployed in the ledger. Every
figure is a whole process, start-up included; `sha256sum` on the same file is the peer.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

from planforge.releases.ledger import Ledger
from planforge.store.documents import digest_of
from tests.support import models
from tests.support.projects import Folder, classifier_project
from tests.support.shipping import live, ship, shippable

TARGET_SECONDS = 1.0
IMAGES = 500


def add_past(project: Folder, count: int) -> None:
    """Put `count` further engines on record."""
    store, (status,) = project.planner().store, project.statuses().values()
    entries = []
    with mock.patch("os.fsync"):  # only the filling is spared the wait for the disk
        for number in range(count):
            made: dict[str, str] = {}
            for step in status.current.values():
                copy = replace(
                    step,
                    key=digest_of([step.slot.kind, number]),
                    parents={role: made.get(role, parent) for role, parent in step.parents.items()},
                    outputs={role: digest_of([role, number]) for role in step.outputs},
                )
                store.commit(copy)
                made[step.slot.kind] = copy.id
            about = {"name": "past", "target": "desktop", "release": digest_of(number)[:12]}
            switch = about | {"event": "deploy", "host": f"robot{number % 50}", "folder": "/opt/models"}
            entries.append(about | {"event": "release", "outcome": "done", "record": made["engine"]})
            entries += [switch | {"outcome": outcome} for outcome in ("started", "done")]
    Ledger(store).journal.append(*entries)


def timed(command: list[str | Path], repeats: int) -> tuple[float, float, str]:
    """The medians of wall and processor seconds, and what it printed."""
    walls, processors = [], []
    for _ in range(repeats + 1):
        started, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        walls.append(time.perf_counter() - started)
        processors.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used)
    return statistics.median(walls[1:]), statistics.median(processors[1:]), printed


def measure(project: Folder, engines: int, repeats: int) -> float:
    engine = live(project) / "net.engine"
    hashing = timed(["sha256sum", engine], repeats)[0]
    command = [sys.executable, "-m", "planforge", "audit", engine, "--json", "-p", project.file]
    wall, processor, printed = timed(command, repeats)
    (file,) = json.loads(printed)["files"]
    if file["verdict"] != "current" or not file["lineage"]["calibration"]["samples"]:
        sys.exit(f"The audit is wrong: {file['verdict']}, {file['reasons']}")
    print(f"{engines:>7,} engines: audit {wall:.3f} s ({processor:.3f} s of CPU), sha256sum {hashing:.3f} s")
    return wall - hashing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--engines", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--folder", type=Path, help="where to keep the project; default: a temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        project = shippable(classifier_project(options.folder or Path(temporary), variants=["int8"]))
        models.write_images(project.path / "images", IMAGES)
        project.build()
        ship(project)
        measure(project, 1, options.repeats)
        add_past(project, options.engines - 1)
        beyond = measure(project, options.engines, options.repeats)
    print(f"Beyond hashing: {beyond:.3f} s; the target is {TARGET_SECONDS:g} s.")
    sys.exit(beyond >= TARGET_SECONDS)


if __name__ == "__main__":
    main()
