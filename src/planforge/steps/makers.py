"""Which function carries out which order. Unlike the planner, these import ONNX and NumPy."""

from collections.abc import Callable
from typing import Any

from planforge.steps import make_accuracy, make_benchmark, make_calibration, make_engine, make_graph, orders
from planforge.steps.work import StepContext, StepResult

_MAKERS: dict[type[orders.StepConfig], Callable[[StepContext, Any], StepResult]] = {
    orders.Prepare: make_graph.prepared,
    orders.Gather: make_calibration.statistics,
    orders.GatherOnDevice: make_calibration.statistics_on_device,
    orders.ChooseRanges: make_calibration.chosen,
    orders.ImportCache: make_calibration.imported,
    orders.CalibrateNatively: make_calibration.native,
    orders.Convert: make_graph.converted,
    orders.BuildEngine: make_engine.engine,
    orders.CheckAccuracy: make_accuracy.accuracy,
    orders.Time: make_benchmark.benchmark,
    orders.TimeBaseline: make_benchmark.baseline,
}


def make(work: StepContext) -> StepResult:
    return _MAKERS[type(work.step.order)](work, work.step.order)
