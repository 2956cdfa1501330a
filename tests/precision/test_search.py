"""`fallback: auto`, and the tuning that comes before any layer is lifted."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from planforge.accuracy.settings import AccuracySettings
from planforge.calibration.collect import collect
from planforge.graph.io.files import to_bytes
from planforge.precision.convert import SourceModel, convert
from planforge.precision.costs import Costs
from planforge.precision.recipe import Recipe
from planforge.precision.search import tuning
from planforge.precision.search.fit import fit
from planforge.precision.search.headroom import HEADROOM_DB, task_headroom, wider_headroom
from planforge.precision.search.ranking import NodeGroup, fewest_to_lift, rank
from planforge.precision.search.trials import TimeEstimate, Trials
from planforge.runtime.progress import Reporter
from planforge.tasks.evaluator import TaskSetup
from planforge.tasks.settings import TaskSettings
from tests.datasets.helpers import fixed, loader
from tests.precision.helpers import (
    STRONG,
    WEAK,
    calibrated,
    feeds_for,
    fidelity,
    mobile,
    outputs_of,
    random_network,
    scale_of,
    snr_db,
    specialised,
)
from tests.support import models
from tests.support.models import Builder


class Counter(Reporter):
    def progress(self, task, done, total):
        self.trials = total


@pytest.fixture(scope="module")
def fragile():
    """The input of `third` rides on an offset that the layer cancels, which leaves INT8 few levels."""
    net = Builder()
    x = net.op("Tanh", net.conv(net.input("x", [1, 16, 8, 8]), 16, 16, name="first"))
    x = net.op("Add", net.op("Tanh", net.conv(x, 16, 16, name="second")), 60.0)
    weights = net.weights(16, 16, 1, 1, scale=0.25)
    x = net.op("Conv", x, weights - weights.mean(axis=1, keepdims=True), name="third")
    net.conv(net.op("Tanh", x), 16, 16, name="fourth", out="y")
    return specialised(net.model(y=[1, 16, 8, 8]))


@pytest.mark.parametrize(
    "route", [{"abilities": STRONG}, {"abilities": WEAK, "quantization": "cache"}, {"fp16": False}]
)
def test_only_the_harmful_layer_is_lifted_and_other_samples_pass(fragile, route):
    recipe = calibrated(fragile, **route)
    assert fidelity(fragile, convert(fragile, recipe)) < 20
    fitted = fit(fragile, recipe, AccuracySettings(min_snr_db=25), feeds_for(fragile))
    [lift] = fitted.summary.lifted
    assert (lift.node, lift.op_type, lift.to) == ("third", "Conv", recipe.floats)
    assert lift.share == pytest.approx(1 / 28)
    assert "in INT8, it alone used" in lift.why
    assert fidelity(fragile, fitted, feeds_for(fragile, seed=1)) > 25


def test_a_conversion_that_passes_takes_one_trial_and_keeps_the_users_ranges():
    model = specialised(models.classifier())
    recipe = calibrated(model, abilities=WEAK)
    fitted = fit(model, recipe, AccuracySettings(), iter(feeds_for(model)), counter := Counter())
    assert (counter.trials, fitted.summary.lifted) == (1, ())
    assert scale_of(fitted, "/stem/Conv") == pytest.approx(recipe.ranges["images"] / 127)


def test_without_fallback_nothing_is_lifted_and_no_sample_is_read(fragile):
    recipe = calibrated(fragile)
    fitted = fit(fragile, recipe, AccuracySettings(min_snr_db=25, fallback="none"), None)
    assert to_bytes(fitted.model) == to_bytes(convert(fragile, recipe).model)


def test_tuning_alone_gains_accuracy_and_lifts_nothing():
    model = specialised(mobile())
    recipe, accuracy = calibrated(model), AccuracySettings(min_snr_db=100, fallback="tuning")
    fitted = fit(model, recipe, accuracy, feeds_for(model, 32))
    assert (fitted.summary.shares, fitted.summary.lifted) == ({"int8": 1}, ())
    assert fidelity(model, fitted) > fidelity(model, convert(model, recipe)) + 1


@pytest.mark.parametrize("route", [{"precision": "fp16"}, {"abilities": WEAK, "quantization": "cache"}])
def test_with_nothing_to_tune_no_sample_is_read(fragile, route):
    recipe = calibrated(fragile, **route)
    fitted = fit(fragile, recipe, AccuracySettings(min_snr_db=100, fallback="tuning"), None)
    assert to_bytes(fitted.model) == to_bytes(convert(fragile, recipe).model)


def test_a_bare_pass_is_not_enough(fragile):
    recipe, feeds = calibrated(fragile, observed=None), feeds_for(fragile)
    plain = fidelity(fragile, convert(fragile, recipe))
    assert fit(fragile, recipe, AccuracySettings(min_snr_db=plain - HEADROOM_DB / 2), feeds).summary.lifted


@pytest.mark.parametrize(("budget_db", "effective"), [(50, "fp16"), (100, "fp32")])
def test_a_budget_that_no_int8_layer_fits_is_met_and_not_called_int8(budget_db, effective):
    net = Builder()
    net.conv(net.op("Tanh", net.conv(net.input("x", [1, 16, 8, 8]), 16, 16)), 16, 16, out="y")
    model = specialised(net.model(y=[1, 16, 8, 8]))
    fitted = fit(model, calibrated(model), AccuracySettings(min_snr_db=budget_db), feeds_for(model))
    assert fitted.summary.effective == effective
    assert fitted.summary.warnings == (f"No layer is left in INT8: this engine is {effective.upper()}.",)
    assert fidelity(model, fitted) > budget_db


@pytest.mark.parametrize("abilities", [STRONG, WEAK], ids=["strong", "weak"])
def test_an_fp16_overflow_that_nothing_foretold_is_found(abilities):
    net = Builder()
    x = net.op("Mul", net.linear(net.input("x", [4, 8]), 8, 8), 100.0)
    x = net.op("Div", net.op("Mul", x, 1000.0, name="grow"), 1000.0, name="shrink")
    net.linear(x, 8, 8, out="y")
    model = specialised(net.model(y=[4, 8]))
    fitted = fit(model, Recipe("fp16", abilities), AccuracySettings(), feeds_for(model))
    assert {lift.node: lift.to for lift in fitted.summary.lifted} == {"grow": "fp32", "shrink": "fp32"}
    assert fidelity(model, fitted) > 50


def test_a_budget_that_even_fp32_misses_lifts_nothing(fragile, tmp_path):
    (tmp_path / "checks.py").write_text("def never(reference, candidate):\n    return False\n")
    accuracy = AccuracySettings(outputs={"y": {"function": f"{tmp_path}/checks.py:never"}})
    summary = fit(fragile, Recipe("fp16", STRONG), accuracy, feeds_for(fragile)).summary
    assert summary.lifted == ()
    assert "even FP32 fails" in summary.warnings[0]


def test_a_graph_with_a_plugin_is_converted_without_a_search():
    summary = fit(specialised(models.stereo()), Recipe("fp16", STRONG), AccuracySettings(), []).summary
    assert summary.effective == "fp16"
    assert "No layers were searched for" in summary.warnings[0]


def test_samples_are_bounded_and_come_from_across_the_data():
    net = Builder()
    net.op("Relu", net.input("x", [1]), out="y")
    source = SourceModel.of(specialised(net.model(y=[1])), Recipe("fp16", STRONG))
    taken = Trials(source, AccuracySettings(), [{"x": np.float32([index])} for index in range(512)]).feeds
    assert [feed["x"].item() for feed in taken] == list(range(0, 512, 4))


def test_uneven_channels_are_equalised_rather_than_lifted():
    model = specialised(mobile())
    feeds = feeds_for(model, 32)
    recipe = calibrated(model, feeds=feeds)
    assert fidelity(model, convert(model, recipe)) < 15
    fitted = fit(model, recipe, AccuracySettings(min_snr_db=20), feeds)
    assert fitted.summary.shares == {"int8": 1}
    assert fidelity(model, fitted, feeds_for(model, seed=1)) > 20


@pytest.mark.parametrize("seed", range(20))
def test_equalising_changes_no_output(seed):
    model = specialised(random_network(seed) if seed else mobile())
    feeds = feeds_for(model, 2)
    equalised = tuning.with_equalised_channels(SourceModel.of(model, calibrated(model, feeds=feeds)), feeds)
    assert snr_db(outputs_of(model, feeds), outputs_of(equalised.model, feeds)) > 100


@pytest.mark.parametrize("layer", ["Conv", "grouped", "Gemm", "MatMul"])
def test_rounding_errors_cancel_on_correlated_inputs(layer):
    net = Builder()
    x = net.input("x", [1, 32, 6, 6] if layer in ("Conv", "grouped") else [4, 32])
    shape, attributes = {
        "Conv": ((8, 32, 3, 3), {"dilations": [2, 2], "pads": [2] * 4}),
        "grouped": ((8, 16, 3, 3), {"group": 2}),
        "Gemm": ((8, 32), {"transB": 1}),
        "MatMul": ((32, 8), {}),
    }[layer]
    net.op(
        "Conv" if layer == "grouped" else layer, x, net.weights(*shape), name="layer", out="y", **attributes
    )
    model = specialised(net.model(y=[None] * len(shape)))
    feeds = [{"x": 3 + np.rint(feed["x"] / 2)} for feed in feeds_for(model, 32)]  # exact in INT8
    source = SourceModel.of(model, Recipe("int8", WEAK, fp16=False, ranges={"x": 127.0}))
    rounded = tuning.with_rounded_weights(source, feeds[:24])
    assert fidelity(model, rounded.convert(), feeds[24:]) > fidelity(model, source.convert(), feeds[24:]) + 4


def test_ranges_that_clip_too_much_are_widened_rather_than_lifted():
    model = specialised(models.detector())
    recipe = calibrated(model)
    tight = replace(recipe, ranges={name: amax / 3 for name, amax in recipe.ranges.items()})
    assert fidelity(model, convert(model, tight)) < 25
    fitted = fit(model, tight, AccuracySettings(min_snr_db=28, headroom_db=1), feeds_for(model))
    assert fitted.summary.shares == {"int8": 1}


def test_for_a_task_other_methods_ranges_are_tried_before_any_layer_is_lifted(tmp_path):
    net = Builder()
    net.op("MatMul", net.input("x", [1, 32]), net.weights(32, 10, scale=0.3), out="y")
    model = specialised(net.model(y=[1, 10]))
    np.savez(tmp_path / "rows.npz", x=np.concatenate([feed["x"] for feed in feeds_for(model, 64)]))
    feeds, task = loader(tmp_path / "rows.npz", fixed((1, 32), "x")), TaskSettings(type="classify")
    recipe = calibrated(model, feeds=list(feeds))
    # Too tight for the tuning of ranges, which widens by half at a time.
    tight = replace(recipe, ranges={name: amax / 1000 for name, amax in recipe.ranges.items()})

    def fitted(statistics):
        evaluator, accuracy = task.task.evaluator(TaskSetup(task)), AccuracySettings(max_task_drop=0.01)
        return fit(model, tight, accuracy, feeds, evaluator=evaluator, statistics=statistics).summary

    with_statistics = fitted(collect(model, feeds))
    assert (with_statistics.shares, with_statistics.warnings) == ({"int8": 1}, ())
    assert "int8" not in fitted(None).shares


def test_with_few_trials_the_worst_of_many_nodes_is_still_found():
    tried = []

    def error_of(nodes):
        tried.append(nodes)
        return 0.001 * len(nodes) + 5 * ("137" in nodes)

    ranked = rank([(str(at),) for at in range(500)], partial(map, error_of), lambda name: 1, trials=24)
    assert ranked[0].nodes == ("137",)
    assert sum(len(group.nodes) for group in ranked) == 500
    assert len(tried) <= 24


def test_the_trials_can_go_to_the_nodes_that_hold_the_compute():
    """As in DETR: a few convolutions hold the compute, and many cheap layers most of the error."""

    def largest_group(costly_first):
        ranked = rank(
            [(str(at),) for at in range(200)],
            partial(map, lambda nodes: sum(0.01 if int(name) < 40 else 0.03 for name in nodes)),
            lambda name: 0.9 / 40 if int(name) < 40 else 0.1 / 160,
            32,
            costly_first,
        )
        return max(group.cost for group in ranked)

    assert largest_group(costly_first=True) < 0.15 < 0.4 < largest_group(costly_first=False)


@pytest.mark.parametrize(
    ("budget", "aim"), [(0.05, 0.0315), (0.01, 0.0061), (0.005, 0.0025), (0.001, 0.00032)]
)
def test_a_small_task_budget_leaves_a_greater_share_to_chance(budget, aim):
    assert budget / 10 ** (task_headroom(budget) / 10) == pytest.approx(aim, rel=0.02)


@pytest.mark.parametrize("budget", [0, 0.001, 0.01])
def test_the_headroom_that_a_miss_suggests_is_wider_than_the_one_that_missed(budget):
    assert wider_headroom(AccuracySettings(max_task_drop=budget), -0.5) >= task_headroom(budget) + 1.5


def test_a_lift_that_a_later_one_makes_needless_is_taken_back():
    ranked = [NodeGroup(("cheap",), 0.2, 0.01), NodeGroup(("big",), 3.0, 0.3), NodeGroup(("mild",), 0.5, 0.6)]
    chosen = fewest_to_lift(ranked, lambda lifted: 3.7 - sum(group.error for group in lifted) < 1, trials=10)
    assert [group.nodes for group in chosen] == [("big",)]


def test_more_headroom_lifts_more():
    model = specialised(models.detector())
    near, far = (
        fit(model, calibrated(model), AccuracySettings(min_snr_db=20, headroom_db=room), feeds_for(model))
        for room in (0, 30)
    )
    assert len(near.summary.lifted) == 0 < len(far.summary.lifted)


def test_the_estimate_of_work_counts_nodes():
    small, many = (TimeEstimate.of(Costs({}, 1000, 1000, 1000, nodes)) for nodes in (30, 3000))
    assert many.trials(60, 8) < 30 < 250 < small.trials(60, 8)
