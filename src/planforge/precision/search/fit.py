"""`fallback: auto`: tuning the quantization, then lifting nodes until the accuracy budget is met."""

import math
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from planforge.accuracy.settings import AccuracySettings
from planforge.accuracy.verdict import Verdict
from planforge.calibration.statistics import Statistics, choose_ranges
from planforge.datasets.loader import map_in_order
from planforge.graph.nodes import name_of
from planforge.graph.session import SessionError
from planforge.precision.convert import Converted, SourceModel
from planforge.precision.formats import FORMATS
from planforge.precision.recipe import Recipe
from planforge.precision.search import tuning
from planforge.precision.search.fusions import Fusions
from planforge.precision.search.headroom import HEADROOM_DB, noise_headroom, task_headroom
from planforge.precision.search.ranking import Names, NodeGroup, fewest_to_lift, in_stretches, nodes_of, rank
from planforge.precision.search.trials import Trials
from planforge.precision.summary import Lift
from planforge.runtime.progress import SILENT, Reporter
from planforge.runtime.samples import Feed
from planforge.tasks.evaluator import Evaluator

_TIE_DB = 0.5
_SLIGHT_DB = 4.0
_LEAST_COST, _BOUNDARY_COST = 0.25, 1.0
"""What lifting even the smallest layer costs, and each kernel that it adds, in average layers."""
_FEWEST_FOR_RANGES = 16
"""On fewer samples, chance moves a task's metric more than one segment's ranges do."""
_TASK = "Precision trials"
_RANGE_SECONDS, _RANK_SECONDS, _LIFT_SECONDS = 20, 60, 40


def fit(
    model: ir.Model,
    recipe: Recipe,
    accuracy: AccuracySettings,
    feeds: Iterable[Feed],
    reporter: Reporter = SILENT,
    evaluator: Evaluator[Any] | None = None,
    statistics: Statistics | None = None,
) -> Converted:
    """Convert a specialised model, lifting as little of it as it takes to pass on `feeds`.

    With a task's `evaluator`, it also tries the ranges that other methods choose from the `statistics`.
    """
    source = SourceModel.of(model, recipe)
    plan = source.plan()
    is_idle = accuracy.fallback == "none" or (accuracy.fallback == "tuning" and not tuning.can_tune(source))
    if is_idle or not (plan.lowered or plan.quantized):
        return source.convert()
    try:
        search = _Search(Trials(source, accuracy, feeds, evaluator), source, accuracy.headroom_db, reporter)
        return search.run(source, statistics if evaluator else None)
    except SessionError as error:
        return _warned(source, f"No layers were searched for. {error}")


def _warned(source: SourceModel, warning: str) -> Converted:
    converted = source.convert()
    summary = replace(converted.summary, warnings=(*converted.summary.warnings, warning))
    return replace(converted, summary=summary)


class _Search:
    def __init__(
        self, trials: Trials, source: SourceModel, headroom: float | None, reporter: Reporter
    ) -> None:
        # Tuning overfits, by 5 dB on a small set, so other samples are held out to judge it.
        parts = trials.split(tuning.ROUNDING_SAMPLES) if tuning.can_tune(source) else (trials, trials)
        self._tuning, self._trials = parts
        self._reporter = reporter
        self._done = self._total = 0
        self._floats_use: float | None = None
        """The share of the budget that 16-bit floats use, once it is known to be slight."""
        if trials.evaluator:
            usual = task_headroom(trials.accuracy.max_task_drop or 0)
        else:
            usual = noise_headroom(len(self._trials.feeds)) if source.plan().quantized else HEADROOM_DB
        self._headroom = usual if headroom is None else headroom
        self._fewest, self._least_to_rank = (8, 32) if trials.evaluator else (1, 16)
        self._few_samples = trials.estimate.samples(0.6, least=max(2, self._fewest), most=32)
        is_telling = not trials.evaluator or self._few_samples >= _FEWEST_FOR_RANGES
        self._range_trials = min(24, trials.estimate.trials(_RANGE_SECONDS, self._few_samples)) * is_telling

    def run(self, source: SourceModel, statistics: Statistics | None) -> Converted:
        plan = source.plan()
        self._total = 6 + self._range_trials * tuning.can_tune(source)
        may_lift = self._trials.accuracy.fallback == "auto"
        self._total += sum(self._trial_counts(len(plan.quantized or plan.lowered))[1:]) * may_lift
        try:
            source, verdict = self._tuned(source, statistics)
            if may_lift and not self._is_enough(verdict):
                return self._lifted(source, verdict)
            return source.convert()
        finally:
            self._reporter.progress(_TASK, self._done, self._done)

    def _judge(self, source: SourceModel, samples: int | None = None, on: Trials | None = None) -> Verdict:
        self._count_trial()
        trials, floats_use = on or self._trials, self._floats_use
        verdict = trials.judge(source, samples, "ranking" if samples else "search", floats_use is None)
        if floats_use is None or samples:
            return verdict
        return replace(verdict, margin=-10 * math.log10(_share(verdict.margin) + floats_use))

    def _count_trial(self) -> None:
        self._total = max(self._total, self._done + 1)
        self._reporter.progress(_TASK, self._done, self._total)
        self._done += 1

    def _weigh_floats(self, source: SourceModel) -> None:
        """If 16-bit floats do little harm, later trials add their share instead of simulating them."""
        if source.prequantized or not (layers := source.plan().quantized):
            return
        verdict = self._judge(source.with_lifts(_lifts(layers, source.recipe.floats)))
        if verdict.passed and verdict.margin >= self._headroom + max(self._headroom, _SLIGHT_DB):
            self._floats_use = _share(verdict.margin)

    def _is_enough(self, verdict: Verdict) -> bool:
        return verdict.passed and verdict.margin >= self._headroom

    def _tuned(self, plain: SourceModel, statistics: Statistics | None) -> tuple[SourceModel, Verdict]:
        """Try the tunings, which cost no speed. Calibrated ranges change only if they miss the budget."""
        feeds = self._tuning.feeds
        source = tuning.with_rounded_weights(plain, feeds) if tuning.can_tune(plain) else plain
        verdict = self._judge(source)
        if self._is_enough(verdict):
            return source, verdict
        self._weigh_floats(source)
        if not tuning.can_tune(plain):
            return source, verdict
        if statistics:
            # Entropy takes a detector's greatest activations for outliers, but they may be its confident
            # boxes. One layer's error can hide all others until it is lifted, so a tie goes to `mse`.
            least_noise = tuning.with_ranges(source, choose_ranges(statistics, "mse"))
            source, verdict = self._better(source, verdict, least_noise, _TIE_DB)
            unclipped = tuning.with_ranges(source, choose_ranges(statistics, "minmax"))
            source, verdict = self._better(source, verdict, unclipped)
            plain = replace(source, rounded={})
        if (
            not self._is_enough(verdict)
            and (equalised := tuning.with_equalised_channels(plain, feeds)) is not plain
        ):
            source, verdict = self._better(source, verdict, tuning.with_rounded_weights(equalised, feeds))
        if not self._is_enough(verdict):
            ranged = tuning.with_better_ranges(
                source,
                lambda each: _budget_used(self._judge(each, self._few_samples, self._tuning)),
                self._range_trials,
            )
            source, verdict = self._better(source, verdict, ranged)
        return source, verdict

    def _better(
        self, source: SourceModel, verdict: Verdict, candidate: SourceModel, tie: float = 0
    ) -> tuple[SourceModel, Verdict]:
        other = verdict if candidate is source else self._judge(candidate)
        return (candidate, other) if other.margin + tie > verdict.margin else (source, verdict)

    def _lifted(self, source: SourceModel, verdict: Verdict) -> Converted:
        """Lift 16-bit nodes to FP32 if they alone miss the budget, then lift quantized layers to floats."""
        plan, recipe = source.plan(), source.recipe
        order = [name_of(node) for node in source.model.graph.all_nodes()]
        layers = tuple(name for name in order if name in plan.quantized and not source.prequantized)
        if self._floats_use is not None:
            return source.with_lifts(self._choose(source, layers, recipe.precision, recipe.floats)).convert()
        lowered = tuple(name for name in order if name in plan.lowered)
        best = self._judge(source.with_lifts(_lifts(layers + lowered, "fp32")))
        if not best.passed:
            return _warned(source, f"No layer was lifted, since even FP32 fails: {best.failures[0]}.")
        # Even FP32 may pass a user's gate only narrowly.
        self._headroom = min(self._headroom, best.margin / 2)
        unquantized = source.with_lifts(_lifts(layers, recipe.floats))
        if not self._is_enough(verdict) and not (layers and self._is_enough(self._judge(unquantized))):
            source = source.with_lifts(self._choose(unquantized, lowered, recipe.floats, "fp32"))
            layers = tuple(filter(source.plan().quantized.__contains__, layers))
            verdict = self._judge(source)
        if not self._is_enough(verdict):
            source = source.with_lifts(self._choose(source, layers, recipe.precision, recipe.floats))
        return source.convert()

    def _choose(self, source: SourceModel, names: Names, low: str, high: str) -> tuple[Lift, ...]:
        """Which of `names` to lift from `low` to `high`. Lifting none must fail, and all must pass."""
        if not names:
            return ()
        self._reporter.log("info", f"{low.upper()} misses the accuracy budget; ranking {len(names)} nodes.")
        fusions = Fusions(source.model.graph, names) if FORMATS[low].uses_qdq else None
        shares = fusions.gains(source.costs.shares) if fusions and low == "int8" else source.costs.shares
        units = fusions.groups if fusions else [(name,) for name in names]
        samples, to_rank, to_choose = self._trial_counts(len(units))
        self._total = self._done + to_rank + to_choose

        def error_of(nodes: Names) -> float:
            alone = source.with_lifts(_lifts((name for name in names if name not in nodes), high))
            return _budget_used(self._trials.judge(alone, samples, "ranking", self._floats_use is None))

        def errors_of(parts: list[Names]) -> Iterator[float]:
            for error in map_in_order(error_of, parts, self._trials.at_once(source, samples)):
                self._count_trial()
                yield error

        def cost_of(name: str) -> float:
            return shares.get(name, 0) + _LEAST_COST / len(names)

        def passes(groups: Sequence[NodeGroup]) -> bool:
            return self._is_enough(self._judge(source.with_lifts(_lifts(nodes_of(groups), high))))

        ranked = rank(units, errors_of, cost_of, to_rank, costly_first=self._trials.evaluator is not None)
        if fusions:

            def added_cost(lifted: Set[str], group: NodeGroup) -> float:
                kernels = fusions.added_boundaries(lifted, group.nodes)
                return sum(map(cost_of, group.nodes)) + kernels * _BOUNDARY_COST / len(names)

            parts = sorted(ranked, key=lambda group: names.index(group.nodes[0]))
            chosen = fewest_to_lift(in_stretches(parts, added_cost), passes, to_choose, added_cost, parts)
        else:
            chosen = fewest_to_lift(ranked, passes, to_choose)
        return tuple(lift for group in chosen for lift in _lifts(group.nodes, high, _reason(group, low)))

    def _trial_counts(self, nodes: int) -> tuple[int, int, int]:
        """How many samples to rank so many nodes on, and the most trials for ranking and for choosing."""
        estimate = self._trials.estimate
        samples = estimate.samples(_RANK_SECONDS / nodes / 2, least=self._fewest, most=16)
        to_rank = min(nodes, max(self._least_to_rank, estimate.trials(_RANK_SECONDS, samples)))
        bisections = math.ceil(math.log2(nodes))
        to_choose = max(bisections + 2, estimate.trials(_LIFT_SECONDS, len(self._trials.feeds)))
        return samples, to_rank, min(to_choose, bisections + nodes)


def _share(margin: float) -> float:
    """The share of the error budget that leaves this margin, in decibels."""
    return float(10 ** (-margin / 10))


def _budget_used(verdict: Verdict) -> float:
    """The share of the error budget in use: by noise, which adds up over layers, or by a failed gate."""
    return verdict.noise if verdict.passed else max(verdict.noise, _share(verdict.margin))


def _lifts(names: Iterable[str], to: str, why: str = "on trial") -> tuple[Lift, ...]:
    """Lifts without their op type and share, which the conversion's summary fills in."""
    return tuple(Lift(name, "", to, why, 0.0) for name in names)


def _reason(group: NodeGroup, low: str) -> str:
    who = "it" if len(group.nodes) == 1 else f"it and {len(group.nodes) - 1} of its neighbours"
    if group.error > 1e6:
        return f"in {low.upper()}, {who} broke the outputs"
    return f"in {low.upper()}, {who} alone used {group.error:.1%} of the error budget"
