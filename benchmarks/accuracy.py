"""INT8 accuracy beside other tools': simulated, and with a target also measured and timed.

    python -m benchmarks.accuracy WORK [--resnet MODEL.onnx IMAGES] [--fastestdet MODEL.onnx COCO128_IMAGES]
                                       [--modelopt [PYTHON]] [--target SECTION]

Every graph, engine and figure is kept in WORK as soon as it exists. So a run without a target does the
work that needs no GPU, a later one with a target does the rest, and an interrupted one goes on where it was.
Graphs are made for a weakly typed TensorRT: 8.5 to 10.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import yaml
from pydantic import TypeAdapter

from benchmarks.accuracy_cases import OPSET, Case, fastestdet, resnet
from planforge.calibration.cache import CalibrationCache
from planforge.calibration.collect import collect
from planforge.calibration.statistics import choose_ranges
from planforge.datasets.loader import map_in_order, usable_cores
from planforge.graph.io.files import load, save
from planforge.graph.passes.prepare import prepare
from planforge.graph.passes.shapes import fix_shapes
from planforge.graph.session import Session
from planforge.precision.convert import convert
from planforge.precision.recipe import Recipe
from planforge.precision.search.fit import fit
from planforge.precision.simulate import simulation
from planforge.precision.summary import Summary, engine_shares
from planforge.project.schema import Target
from planforge.runtime import messages
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.files import write_atomically
from planforge.runtime.samples import read_samples
from planforge.store.documents import encode
from planforge.targets.worker import Worker

OURS, PLAIN, NATIVE = "planforge", "planforge-no-fallback", "tensorrt"
ABILITIES = messages.Abilities(True, False, ("fp32", "fp16", "int8"), OPSET)
FLAGS = messages.Typing(strong=False, flags=("fp16", "int8"))


@dataclass(frozen=True)
class Entry:
    """One tool's work on one model."""

    case: Case
    tool: str

    @property
    def folder(self) -> Path:
        return self.case.folder / self.tool

    @property
    def cache(self) -> Path | None:
        return self.folder / "calibration.cache" if self.tool == NATIVE else None

    @property
    def network(self) -> messages.Network:
        return messages.Network(messages.Graph(self.folder / "model.onnx"), (self.case.profile,))

    @property
    def typing(self) -> messages.Typing:
        return TypeAdapter(messages.Typing).validate_python(self.read("graph").get("typing", FLAGS))

    def read(self, step: str) -> dict:
        path = self.folder / f"{step}.json"
        return json.loads(path.read_bytes()) if path.exists() else {}

    def all_of(self, step: str, key: str) -> list:
        return [self.read(path.stem)[key] for path in sorted(self.folder.glob(f"{step}-*.json"))]

    def once(self, step: str, work: Callable[["Entry"], dict], after: str | None = None) -> None:
        """A failure is shown, and leaves the step to the next run: the other figures are still wanted."""
        if self.read(step) or (after and not self.read(after)):
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        started, label = time.perf_counter(), f"{self.case.name}, {self.tool}, {step}"
        try:
            result = work(self)
        except (PlanforgeError, subprocess.CalledProcessError) as error:
            print(f"{label} failed: {error}", flush=True)
            return
        write_atomically(self.folder / f"{step}.json", encode(result))
        figures = {name: value for name, value in result.items() if isinstance(value, int | float)}
        print(f"{label}, {time.perf_counter() - started:.0f} s: {figures}", flush=True)


def own_graph(entry: Entry) -> dict:
    case, feeds = entry.case, entry.case.loader(entry.case.calibration)
    seen = collect(fix_shapes(case.prepared, [case.profile]), feeds)
    recipe = Recipe("int8", ABILITIES, ranges=choose_ranges(seen, "entropy"), observed=seen.amax)
    started, cpu_started = time.perf_counter(), time.process_time()
    done = (
        fit(case.model, recipe, case.accuracy, feeds) if entry.tool == OURS else convert(case.model, recipe)
    )
    times = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - cpu_started}
    save(done.model, entry.folder)
    return {"typing": done.typing, "summary": done.summary, "cores": usable_cores(), **times}


def peer_graph(python: str, entry: Entry) -> dict:
    case = entry.case
    [name], model, images = case.profile, save(case.model, case.folder).onnx, case.folder / "images.npz"
    np.savez(images, **{name: np.stack([feed[name] for feed in case.loader(case.calibration)])})
    command = [python, "-m", "benchmarks.accuracy_peers", entry.tool, model, images, entry.network.graph.onnx]
    subprocess.run(command, check=True, env=os.environ | {"TQDM_DISABLE": "1"})
    images.unlink()
    return {"typing": FLAGS}


def simulated(entry: Entry) -> dict:
    ranges = CalibrationCache.read(entry.cache).usable_ranges() if entry.cache else None
    model = simulation(prepare(load(entry.network.graph.onnx)), entry.typing, ranges)
    session, feeds = Session(model, optimise=False, threads=1), entry.case.loader(entry.case.validation)
    return entry.case.figures(map_in_order(session.run, feeds, usable_cores()))


class Gpu:
    def __init__(self, target: Target, share_timings: bool) -> None:
        self.worker = Worker("benchmark", target)
        self.options = replace(target.builder_options(), profiling_verbosity="detailed")
        self.share_timings = share_timings

    def native_graph(self, entry: Entry) -> dict:
        save(entry.case.model, entry.folder)
        request = messages.Calibrate(entry.network, entry.case.packed("calibration"), self.options)
        shutil.move(self.worker.call(request, entry.folder / "calibrated"), entry.cache)
        return {"typing": FLAGS}

    def build(self, number: int, entry: Entry) -> dict:
        # A peer's latency is not judged, so it may always start from the timings of planforge's build.
        lender = entry if entry.tool in (OURS, NATIVE) else Entry(entry.case, OURS)
        timings = (
            lender.read("build-1").get("timing_cache") if self.share_timings or lender != entry else None
        )
        request = messages.Build(
            entry.network, entry.typing, self.options, entry.cache, timings and Path(timings)
        )
        built = self.worker.call(request, entry.folder / str(number))
        summary = entry.read("graph").get("summary")
        return {
            "engine": built.engine,
            "timing_cache": built.timing_cache,
            "warm": built.warm,
            "layers": built.layers,
            "layer_count": len(built.layers),
            "shares": summary and engine_shares(TypeAdapter(Summary).validate_python(summary), built.layers),
        }

    def measured(self, entry: Entry) -> dict:
        request = messages.Infer(self._plan(1, entry), entry.case.packed("validation"))
        return entry.case.figures(read_samples(self.worker.call(request, entry.folder / "outputs")))

    def timed(self, number: int, entry: Entry) -> dict:
        [result] = self.worker.ask(messages.Benchmark(self._plan(number, entry), seconds=1.0))
        return {"ms": result.compute.p50, "gpu": result.gpu, "method": result.method}

    def _plan(self, number: int, entry: Entry) -> messages.Plan:
        return messages.Plan(Path(entry.read(f"build-{number}")["engine"]))

    def run(self, entries: list[Entry], builds: int) -> None:
        """What matters most comes first. The GPU's lock lets only one build time kernels at once."""
        timed = [entry for entry in entries if entry.case.name == "resnet" and entry.tool in (OURS, NATIVE)]
        rounds = [(entry, number) for number in range(1, builds + 1) for entry in timed]
        rounds += [
            (entry, 1) for entry in sorted(entries, key=lambda e: e.tool != OURS) if entry not in timed
        ]
        for entry, number in rounds:
            if entry.tool == NATIVE and number == 1:
                entry.once("graph", self.native_graph)
            built = f"build-{number}"
            entry.once(built, partial(self.build, number), after="graph")
            entry.once(f"timed-{number}", partial(self.timed, number), after=built)
            entry.once("measured", self.measured, after=built)


def latency(entry: Entry) -> float | None:
    times = entry.all_of("timed", "ms")
    return statistics.median(times) if times else None


def show(case: Case, entries: list[Entry]) -> None:
    columns = ["snr_db", *(case.parts or ["agreement"])]
    print(f"\n{case.name}: simulated / measured, on {len(case.validation)} images\n")
    print(f"| | {' | '.join(columns)} | INT8 share | ms (builds) |\n{'|---' * (len(columns) + 3)}|")
    for entry in entries:
        cells = [
            " / ".join(str(entry.read(step).get(name, "-")) for step in ("simulated", "measured"))
            for name in columns
        ]
        shares = (entry.read("graph").get("summary", {}).get("shares"), entry.read("build-1").get("shares"))
        cells.append(" / ".join(f"{each.get('int8', 0):.1%}" if each else "-" for each in shares))
        warm = entry.all_of("build", "warm")
        cells.append(f"{ms:.4f} ({len(warm)}, {sum(warm)} warm)" if (ms := latency(entry)) else "-")
        print(f"| {entry.tool} | {' | '.join(cells)} |")


def targets(case: Case, entries: list[Entry]) -> Iterator[tuple[bool, str]]:
    ours = Entry(case, OURS)
    if not (graph := ours.read("graph")):
        yield False, "planforge made no graph"
        return
    for basis in ("simulated", "measured"):
        if figures := ours.read(basis):
            yield from ((met, f"{basis} {what}") for met, what in accuracy_targets(figures, basis, entries))
    if case.parts:
        share = (ours.read("build-1").get("shares") or graph["summary"]["shares"]).get("int8", 0)
        yield share >= 0.5, f"{share:.1%} of the compute is INT8 (at least 50%)"
        yield (
            graph["seconds"] < 180,
            f"the search took {graph['seconds']:.0f} s on {graph['cores']} cores (under 180 s on 2)",
        )
    elif (ms := latency(ours)) and (native := latency(Entry(case, NATIVE))):
        yield (
            ms <= 1.15 * native,
            f"latency is {ms / native:.2f}x that of TensorRT's own engine (at most 1.15x)",
        )


def accuracy_targets(figures: dict, basis: str, entries: list[Entry]) -> Iterator[tuple[bool, str]]:
    if parts := entries[0].case.parts:
        yield from (
            (figures[name] >= 0.99, f"cosine on {name} {figures[name]} (at least 0.99)") for name in parts
        )
        return
    yield figures["agreement"] >= 0.96, f"top-1 agreement {figures['agreement']:.1%} (at least 96%)"
    for peer in entries:
        if peer.tool not in (OURS, PLAIN):
            theirs = peer.read(basis).get("snr_db")
            yield (
                theirs is not None and figures["snr_db"] > theirs,
                f"SNR {figures['snr_db']} dB (above {peer.tool}'s {theirs})",
            )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--resnet", nargs=2, type=Path, metavar=("MODEL", "IMAGES"))
    parser.add_argument("--fastestdet", nargs=2, type=Path, metavar=("MODEL", "IMAGES"))
    parser.add_argument(
        "--modelopt", nargs="?", const=sys.executable, metavar="PYTHON", help="one that has it"
    )
    parser.add_argument("--only", nargs="+", metavar="TOOL", help="work on these rows of the tables alone")
    parser.add_argument(
        "--target", type=yaml.safe_load, metavar="SECTION", help="a target's section, as YAML"
    )
    parser.add_argument("--builds", type=int, default=3, help="of the two engines whose latency is compared")
    parser.add_argument(
        "--share-timings",
        action="store_true",
        help="start later builds from the first one's timing cache: quicker, but not independent",
    )
    arguments = parser.parse_args()
    if not arguments.resnet and not arguments.fastestdet:
        parser.error("give --resnet, --fastestdet or both")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    makers = {OURS: own_graph, PLAIN: own_graph}
    makers |= dict.fromkeys(
        ("onnxruntime-minmax", "onnxruntime-entropy"), partial(peer_graph, sys.executable)
    )
    makers |= {"modelopt": partial(peer_graph, arguments.modelopt)} if arguments.modelopt else {}
    given = ((resnet, arguments.resnet), (fastestdet, arguments.fastestdet))
    cases = [make(*paths, arguments.work.absolute()) for make, paths in given if paths]
    tools = [*makers, *([NATIVE] if arguments.target is not None else [])]
    entries = [Entry(case, tool) for case in cases for tool in tools if tool in (arguments.only or tools)]
    for entry in entries:
        if entry.tool in makers:
            entry.once("graph", makers[entry.tool])
    if arguments.target is not None:
        built = [
            entry for entry in entries if entry.tool == OURS or (entry.tool != PLAIN and not entry.case.parts)
        ]
        Gpu(Target(**arguments.target), arguments.share_timings).run(built, arguments.builds)
    for entry in entries:
        entry.once("simulated", simulated, after="graph")
    results = []
    for case in cases:
        done = [entry for tool in (*makers, NATIVE) if (entry := Entry(case, tool)).read("graph")]
        show(case, done)
        results += [(met, f"{case.name}: {what}") for met, what in targets(case, done)]
    print("", *(f"{'met   ' if met else 'MISSED'}  {what}" for met, what in results), sep="\n")
    return 0 if all(met for met, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
