"""Proving that a target works, by taking a tiny model through the whole pipeline on it."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from planforge.oneshot.scratch import TARGET, Section, scratch_project
from planforge.planning.planner import Planner
from planforge.planning.runner import Runner
from planforge.planning.watcher import Watcher
from planforge.project.schema import ProjectSettings, Target
from planforge.project.specs import EngineSpec, engine_specs
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.messages import Device
from planforge.settings import hint
from planforge.steps.accuracy import AccuracyFacts, AccuracyStep
from planforge.steps.benchmark import BenchmarkFacts, BenchmarkStep

_SHAPE = (1, 32, 8, 8)
_PROVED = ("fp32", "fp16", "int8")


@dataclass(frozen=True)
class Proof:
    precision: str
    ok: bool
    outcome: str


@dataclass(frozen=True)
class Diagnosis:
    target: str
    ok: bool
    device: Device | None = None
    proofs: tuple[Proof, ...] = ()
    problem: str | None = None


def diagnose(
    project: ProjectSettings | None, names: Sequence[str], watcher: Watcher, forget_gpu: bool
) -> list[Diagnosis]:
    targets = project.targets if project else {TARGET: Target()}
    for name in names:
        if name not in targets:
            raise InputError(f"There is no target {name!r}; {hint(name, targets)}")
    with tempfile.TemporaryDirectory(prefix="planforge-") as folder:
        _write_example(Path(folder))
        return [_diagnose(project, name, Path(folder), watcher, forget_gpu) for name in names or targets]


def _diagnose(
    project: ProjectSettings | None, name: str, folder: Path, watcher: Watcher, forget_gpu: bool
) -> Diagnosis:
    section = project.targets[name].model_dump(exclude_unset=True, exclude={"keep_fp32"}) if project else {}
    models = {"tiny": _model(folder)}
    with scratch_project(section, models, {"samples": {"path": folder / "samples"}}) as planner:
        try:
            if project:
                Planner(project).devices.refresh(
                    name, watcher.reporter(name), afresh=True, accept_loss=forget_gpu
                )
            device = planner.devices.refresh(TARGET).device
        except PlanforgeError as error:
            return Diagnosis(name, ok=False, problem=str(error))
        proofs = tuple(_proofs(planner, device, watcher))
    return Diagnosis(name, all(proof.ok for proof in proofs), device, proofs)


def _proofs(planner: Planner, device: Device, watcher: Watcher) -> Iterator[Proof]:
    runner = Runner(planner, watcher)
    for spec in engine_specs(planner.project):
        on_dla = spec.settings.dla_core is not None
        if spec.variant in device.abilities.precisions and not (on_dla and spec.variant == "fp32"):
            yield _prove(planner, runner, spec)


def _prove(planner: Planner, runner: Runner, spec: EngineSpec) -> Proof:
    try:
        facts = AccuracyFacts.of(runner.ensure(planner.step(AccuracyStep, spec)))
        timings = BenchmarkFacts.of(runner.ensure(planner.step(BenchmarkStep, spec))).measurements
    except PlanforgeError as error:
        return Proof(spec.variant, False, str(error))
    if facts.verdict != "pass":
        return Proof(spec.variant, False, f"built, but wrong: {'; '.join(facts.failures)}")
    if not timings:
        return Proof(spec.variant, True, "built; running it takes a GPU")
    took = timings[0].compute.p50
    return Proof(spec.variant, True, f"built and run, with right results; a query takes {took:.3f} ms")


def _model(folder: Path) -> Section:
    return {
        "onnx": folder / "tiny.onnx",
        "calibration": {"dataset": "samples", "method": "minmax", "device": "cpu"},
        "accuracy": {"fallback": "none", "min_top1_agreement": 0},
        "benchmark": {"seconds": 0.05},
        "variants": list(_PROVED),
    }


def _write_example(folder: Path) -> None:
    random, make = np.random.default_rng(0), onnx.helper
    weights = onnx.numpy_helper.from_array(random.standard_normal((32, 32, 3, 3), np.float32) / 16, "weights")
    nodes = [
        make.make_node("Conv", ["x", "weights"], ["convolved"], pads=[1, 1, 1, 1]),
        make.make_node("Relu", ["convolved"], ["y"]),
    ]
    x, y = (make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, _SHAPE) for name in "xy")
    graph = make.make_graph(nodes, "tiny", [x], [y], [weights])
    onnx.save(
        make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=8), folder / "tiny.onnx"
    )
    (folder / "samples").mkdir()
    for index in range(8):
        np.savez(folder / "samples" / f"{index}.npz", x=random.uniform(-1, 1, _SHAPE).astype(np.float32))
