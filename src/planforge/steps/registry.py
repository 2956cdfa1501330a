"""Every step of the pipeline. The planner, `status`, lineage and Dagster's assets all derive from this."""

from planforge.steps.accuracy import AccuracyStep
from planforge.steps.auto.tune import TuneStep
from planforge.steps.baseline import BaselineStep
from planforge.steps.benchmark import BenchmarkStep
from planforge.steps.calibrate import CalibrateStep
from planforge.steps.convert import ConvertStep
from planforge.steps.core.step import Step, VariantStep
from planforge.steps.engine import EngineStep
from planforge.steps.prepare import PrepareStep
from planforge.steps.rescore import RescoreStep
from planforge.steps.statistics import StatisticsStep

_IN_ORDER: tuple[type[Step], ...] = (
    PrepareStep,
    StatisticsStep,
    CalibrateStep,
    TuneStep,
    ConvertStep,
    EngineStep,
    AccuracyStep,
    BenchmarkStep,
    BaselineStep,
    RescoreStep,
)
STEPS = {step.kind: step for step in _IN_ORDER}
VARIANT_STEPS = [step for step in _IN_ORDER if issubclass(step, VariantStep) and step is not TuneStep]
"""An engine is complete when each of these has a current result. Only an auto variant has a `TuneStep`."""
