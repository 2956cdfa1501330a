"""The label-free estimate of a detector's drop in mAP, beside the drop on labels.

    python -m benchmarks.estimate WORK/planforge.yaml

The project is one that benchmarks.detectors built. Its graph is simulated beside two rougher ones. Each is
estimated on the calibration photos, as the search does, and measured on the validation photos.
"""

import sys
from pathlib import Path

from benchmarks.accuracy import ABILITIES
from planforge.calibration.statistics import Statistics, choose_ranges
from planforge.datasets.loader import Loader, map_in_order, usable_cores
from planforge.graph.io.files import load
from planforge.graph.nodes import name_of
from planforge.graph.passes.prepare import specialise
from planforge.graph.session import Session
from planforge.planning.planner import Planner
from planforge.planning.status import engine_statuses
from planforge.precision.convert import SourceModel
from planforge.precision.recipe import Recipe
from planforge.precision.simulate import simulation
from planforge.precision.summary import Lift
from planforge.project.loader import load_project
from planforge.runtime.messages import Typing
from planforge.steps.run.comparisons import evaluator_for
from planforge.tasks.detect.coco import Evaluation, Truth
from planforge.tasks.evaluator import Comparison


def candidates(planner: Planner, graph) -> dict[str, Session]:
    """The FP32 model, INT8 with no search, the same with its first quarter lifted, and the project's own."""

    def made(step, role: str) -> Path:
        return planner.store.objects.path(planner.status(step).result.outputs[role])

    model = specialise(load(made(graph.needs["prepared"], "graph")), graph.config.profiles, None)
    seen = Statistics.load(made(graph.needs["statistics"], "statistics"))
    ranges = choose_ranges(seen, "entropy")
    plain = SourceModel.of(model, Recipe("int8", ABILITIES, fp16=False, ranges=ranges, observed=seen.amax))
    quantized = plain.plan().quantized
    layers = [name for node in plain.model.graph if (name := name_of(node)) in quantized]
    lifted = plain.with_lifts(tuple(Lift(name, "", "fp32", "", 0) for name in layers[: len(layers) // 4]))
    graphs = {
        "no search": plain.convert().model,
        "a quarter lifted": lifted.convert().model,
        "searched": load(made(graph, "graph")),
    }
    simulated = {name: simulation(each, Typing(strong=True)) for name, each in graphs.items()}
    return {"fp32": Session(model, threads=1)} | {
        name: Session(each, optimise=False, threads=1) for name, each in simulated.items()
    }


def records(sessions: dict[str, Session], step, samples) -> tuple:
    evaluator = evaluator_for(step.model, step.plan.budget, samples)

    def read(item) -> dict:
        outputs = {name: session.run(item[0]) for name, session in sessions.items()}
        reference = outputs.pop("fp32")
        return {name: Comparison(item[0], reference, each, item[1]) for name, each in outputs.items()}

    found: dict[str, list] = {}
    feeds = Loader(samples.samples, step.plan.budget.inputs).with_samples()
    for comparisons in map_in_order(read, feeds, usable_cores()):
        for name, comparison in comparisons.items():
            found.setdefault(name, []).extend(evaluator.read(comparison))
    return evaluator, found


def against_own_boxes(photos: list) -> float:
    """What scoring against the FP32 model's confident boxes would make of the drop."""
    truths = [Truth.from_detections(photo.reference, 0.25) for photo in photos]
    return 1 - Evaluation(truths, [photo.candidate for photo in photos]).mean_ap


def main(project: Path) -> None:
    [status] = engine_statuses(planner := Planner(load_project(project)))
    graph = next(step for step in status.steps if step.kind == "graph")
    sessions = candidates(planner, graph)
    unlabelled, calibration = records(sessions, graph, graph.model.calibration_data())
    labelled, validation = records(sessions, graph, graph.model.validation_data()[1])
    for name, photos in calibration.items():
        estimate, measured = unlabelled.estimated(photos, False), labelled.measured(validation[name], True)
        low, high = (100 * each for each in measured.interval)
        print(
            f"{name}: estimated {100 * estimate.drop:.2f}; on labels {100 * measured.drop:.2f} "
            f"({low:.2f} to {high:.2f}); against the FP32 boxes {100 * against_own_boxes(photos):.1f}"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
