"""Which candidates `precision: auto` tries, in which order, and which it keeps."""

import json

import pytest

from planforge.runtime.errors import BuildError, CrashError, TransientError, UnreachableError
from planforge.runtime.messages import Build, Infer, Race
from planforge.steps.convert import ConvertStep
from tests.auto.conftest import BEST, chosen, kind_of
from tests.runtime.test_plugins import compile_library  # noqa: F401
from tests.support import models
from tests.support.projects import planforge
from tests.support.standin.world import on

ON_8 = ["fp16", "int8", "int8-cache-minmax", "int8-cache", "int8-inputs"]


def from_a_cache(request):
    return isinstance(request, Build) and request.calibration_cache


@on("8.5")
@pytest.mark.parametrize(
    ("kind", "name"), [("qdq", "int8"), ("cache", "int8-cache-minmax"), ("fp16", "fp16")]
)
def test_the_fastest_wins_and_is_judged_once(track, kind, name):
    track.milliseconds[kind] = 0.5
    result = track.build()
    candidates = {each.name: each for each in result.status.candidates}
    assert (result.action, result.exit_status, list(candidates), chosen(candidates)) == (
        "built",
        0,
        ON_8,
        name,
    )
    assert candidates[name].latency_ms == result.status.timing.compute.p50 == 0.5
    assert candidates[name].sha256 == result.status.engine.outputs["engine"]
    assert track.count(Infer) <= len(candidates)
    assert (track.build().action, track.count(Build), track.count(Race)) == ("reused", 0, 0)


@pytest.mark.parametrize(
    ("world", "more"),
    [
        ("8.6", [*ON_8, "int8-level5"]),
        ("10.3", [*ON_8, "bf16", "fp16-strong", "int8-strong", "int8-level5"]),
        ("11.4", ["fp16", "int8", "int8-inputs", "bf16", "int8-level5"]),
    ],
    indirect=["world"],
)
def test_it_tries_what_the_target_has(track, more):
    assert list(track.candidates()) == more


@on("10.3")
def test_a_setting_of_the_users_holds_for_every_candidate(track):
    candidates = track.candidates(typing="strong", optimization_level=2)
    assert list(candidates) == ["fp16", "int8", "int8-inputs", "bf16"]
    builds = [each for each in track.requests if isinstance(each, Build)]
    assert {(each.typing.strong, each.options.optimization_level) for each in builds} == {(True, 2)}


@on("8.5")
def test_on_a_dla_the_race_is_on_the_dla(track):
    track.world.dla_cores = 2
    assert list(track.candidates(dla_core=1)) == ["fp16", "int8"]
    assert {plan.dla_core for each in track.requests if isinstance(each, Race) for plan in each.plans} == {1}


@on("8.5")
def test_without_calibration_data_it_says_what_it_leaves_out(track):
    del track.net["calibration"]
    status = track.build().status
    assert [each.name for each in status.candidates] == ["fp16"]
    assert "tries no INT8 or FP8" in status.notes[0]
    assert status.spec.accuracy.min_snr_db == 30


@on("8.5")
def test_validation_vetoes_a_faster_candidate(track):
    candidates = track.candidates(accuracy={"min_snr_db": 55, "fallback": "none"})
    assert (candidates["int8"].verdict, candidates["int8"].latency_ms) == ("fail", 1.0)
    assert "55" in candidates["int8"].reason
    assert chosen(candidates) == "int8-cache-minmax"  # which the stand-in computes in floats


@on("11.4")
def test_fp32_is_the_last_resort(track):
    candidates = track.candidates(accuracy={"min_snr_db": 110, "fallback": "none"})
    assert (chosen(candidates), candidates["fp16"].verdict) == ("fp32", "fail")


@on("11.4")
def test_if_none_passes_the_nearest_fails_the_build(track):
    result = track.build(accuracy={"max_top1_drop": 0.1, "fallback": "none"})  # there are no labels
    assert (result.exit_status, result.status.verdict) == (1, "fail")
    assert {each.verdict for each in result.status.candidates if each.sha256} == {"fail"}
    assert "none passed" in next(each.reason for each in result.status.candidates if each.chosen)


@on("8.5")
def test_a_candidate_that_does_not_build_is_dropped_with_its_reason(track):
    def hazard(request):
        if from_a_cache(request):
            raise BuildError("no tactic for /stem/Conv")

    track.hazard = hazard
    result = track.build()
    dropped = {each.name: each.reason for each in result.status.candidates if each.verdict == "dropped"}
    assert dropped == dict.fromkeys(ON_8[2:4], "its build failed: no tactic for /stem/Conv")
    assert (result.exit_status, result.status.state) == (0, "fresh")


def crash_in_races(track, *kinds):
    def factor(engine):
        if kind_of(engine) in kinds and isinstance(track.requests[-1], Race):
            raise CrashError("an illegal memory access")
        return 1

    track.factor = factor


@on("8.5")
@pytest.mark.parametrize(
    ("kinds", "winner"),
    [(["qdq"], "int8-cache-minmax"), (["qdq", "cache"], "fp16"), (["qdq", "cache", "fp16"], "fp32")],
)
def test_an_engine_that_crashes_only_in_the_race_is_dropped(track, kinds, winner):
    crash_in_races(track, *kinds)
    candidates = track.candidates()
    assert (candidates["int8"].verdict, candidates["int8"].latency_ms) == ("dropped", None)
    assert candidates["int8"].reason == "its race failed: an illegal memory access"
    assert chosen(candidates) == winner


@on("8.5")
def test_fp16_is_built_however_late_if_the_last_winner_crashes_in_the_race(track):
    assert chosen(track.candidates()) == "int8"
    track.folder.write_model(models.classifier(seed=1))
    crash_in_races(track, "qdq")
    assert chosen(track.candidates(tune={"minutes": 0})) == "fp16"


@on("8.5")
def test_a_race_that_fails_whoever_runs_fails_the_build(track):
    def hazard(request):
        if isinstance(request, Race):
            raise CrashError("the driver is gone")

    track.hazard = hazard
    result = track.build()
    assert (result.action, result.failure.message) == ("failed", "the driver is gone")


@on("8.5")
def test_if_none_builds_the_build_fails_with_the_reason(track):
    track.world.build_error = "the workspace is too small"
    result = track.build()
    assert (result.action, result.status.state) == ("failed", "failed")
    assert "the workspace is too small" in result.failure.message


@on("8.5")
@pytest.mark.parametrize("error", [UnreachableError, TransientError, KeyboardInterrupt])
def test_an_interruption_drops_nothing_and_the_next_build_goes_on(track, error):
    def hazard(request):
        if from_a_cache(request):
            raise error("the line went dead")

    track.hazard = hazard
    if error is KeyboardInterrupt:
        with pytest.raises(error):
            track.build()
    else:
        assert track.build().failure.transient
    track.hazard = lambda request: None
    assert {each.verdict for each in track.candidates().values()} == {"pass"}
    assert from_a_cache(next(each for each in track.requests if isinstance(each, Build)))


@on("8.5")
def test_no_build_starts_after_the_time_is_up_and_more_time_goes_on(track):
    candidates = track.candidates(tune={"minutes": 0})
    assert (chosen(candidates), track.count()) == ("fp16", 1)
    assert {each.reason for each in candidates.values() if each.verdict == "skipped"} == {
        "it was not built, since `tune.minutes: 0` had passed"
    }
    assert chosen(track.candidates(tune={"minutes": 5})) == "int8"
    stored = track.candidates(tune={"minutes": 0.0001})
    assert ({each.verdict for each in stored.values()}, track.count()) == ({"pass"}, 0)


@on("8.6")
def test_the_last_winner_is_tried_first_after_a_retrain(track):
    track.factor = lambda engine: 0.9 if engine.level == 5 else 1
    assert chosen(track.candidates()) == "int8-level5"
    track.folder.write_model(models.classifier(seed=1))
    assert track.folder.statuses()[BEST].reasons == ["the ONNX file changed"]
    candidates = track.candidates(tune={"minutes": 0})
    assert (next(iter(candidates)), chosen(candidates), track.count()) == ("int8-level5", "int8-level5", 1)
    assert [name for name in track.candidates(tune={"minutes": 5}) if "level" in name] == ["int8-level5"]


@on("8.6")
def test_other_variants_engines_take_part_under_its_budget(track):
    track.factor = lambda engine: 0.1 if engine.level == 1 else 1
    track.net["variants"] = {
        "quick": {"precision": "fp16", "optimization_level": 1, "accuracy": {"max_top1_drop": 0.1}},
        "int8": {},
        "best": {"precision": "auto", "tune": {"minutes": 0}},
    }
    result = track.build()
    statuses = track.folder.statuses()
    assert (result.status.verdict, statuses["net/quick/desktop"].verdict) == ("pass", "fail")
    assert result.status.engine == statuses["net/quick/desktop"].engine
    candidates = {each.name: each for each in result.status.candidates}
    assert candidates["int8"].sha256 == statuses["net/int8/desktop"].engine.outputs["engine"]
    assert (chosen(candidates), track.count()) == ("variant-quick", 3)
    assert "variant-quick" not in track.candidates(version_compatible=True)


@on("8.5")
def test_layer_times_lead_to_a_candidate_with_its_slow_layers_in_fp16(track):
    def layer_ms(engine, layer):
        if not layer.name.endswith(("Conv", "Gemm")):
            return 0.01
        return 1 if kind_of(engine) == "fp16" else 3 if "stem" in layer.name else 0.1

    def is_guided(engine):
        return kind_of(engine) == "qdq" and "/stem/Conv" not in engine.quantized

    track.milliseconds |= {"fp16": 3.0, "qdq": 3.2, "cache": 5.0}
    track.world.layer_ms, track.factor = layer_ms, lambda engine: 0.5 if is_guided(engine) else 1
    assert chosen(track.candidates()) == "int8-guided"
    assert track.folder.statuses()[BEST].race.facts["refinement"]["keep_fp16"] == ["/stem/Conv"]
    track.folder.write_model(models.classifier(seed=1))
    assert [name for name in track.candidates() if "guided" in name] == ["int8-guided"]


@on("8.5")
@pytest.mark.parametrize(("least_snr_db", "winner"), [(15, "int8-unlifted"), (45, "int8")])
def test_lifts_that_validation_does_not_need_are_left_out(track, least_snr_db, winner):
    track.milliseconds["cache"], track.factor = 5.0, lambda engine: 1 - 0.1 * len(engine.quantized)
    accuracy = {"min_snr_db": least_snr_db, "headroom_db": 45 - least_snr_db}
    assert chosen(track.candidates(accuracy=accuracy)) == winner


@on("8.5")
def test_the_unlifted_candidate_keeps_the_searchs_tunings(track):
    accuracy = {"min_snr_db": 15, "headroom_db": 30}
    unlifted = track.candidates(accuracy=accuracy)["int8-unlifted"].sha256
    others = {name: {"precision": "int8", "accuracy": {"fallback": name}} for name in ("tuning", "none")}
    track.net["variants"] = others
    track.folder.save()
    built = {name: track.folder.build()[f"net/{name}/desktop"].status.engine for name in others}
    assert built["tuning"].outputs["engine"] == unlifted != built["none"].outputs["engine"]


@on("8.5")
def test_a_candidate_that_may_lift_nothing_is_not_told_to_lift_more(track):
    track.net["accuracy"] = {"min_snr_db": 45}
    track.folder.save()
    printed = track.folder.run("build").stderr
    assert "int8-unlifted/accuracy" in printed
    assert "to lift" not in "".join(line for line in printed.splitlines() if "-unlifted/accuracy" in line)


@on("8.5")
@pytest.mark.parametrize("variant", [{"precision": "fp16"}, {"precision": "int8", "quantization": "cache"}])
def test_with_nothing_to_tune_the_fallback_tuning_is_none(track, variant):
    graphs = []
    for fallback in ("none", "tuning"):
        track.net["variants"] = {"best": variant | {"accuracy": {"fallback": fallback}}}
        track.folder.save()
        graphs.append(track.folder.build()[BEST].status.current[ConvertStep].id)
    assert graphs[0] == graphs[1]


@on("8.5")
def test_force_builds_the_candidates_again(track):
    track.build()
    first = track.count()
    assert (track.build(force=True).action, track.count()) == ("built", first)


@on("8.5")
def test_build_suggests_it_when_int8_is_slower_than_fp16(track):
    track.net["variants"] = ["fp16", "int8"]
    track.folder.save()
    assert "precision: auto" not in track.folder.run("build").stdout
    track.milliseconds["qdq"] = 3.0
    printed = track.folder.run("build", "--force", "--variant", "int8").stdout
    assert "it takes 3.000 ms, and FP16 only 2.000. A variant with `precision: auto`" in printed


@on("8.5")
@pytest.mark.needs("cc")
def test_a_graph_with_a_plugin_is_raced_and_judged_by_an_fp32_engine(track, compile_library):  # noqa: F811
    library = compile_library("_Bool enrol(void) { return ++FLAG; }")
    track.folder.write_model(models.stereo(size=8))
    del track.net["calibration"], track.net["accuracy"]
    track.net["plugins"] = {"library": str(library), "register": "enrol"}
    track.net["variants"]["fp32"] = {}
    result = track.build()
    assert (result.exit_status, result.status.accuracy.reference) == (0, "fp32_engine")
    assert [each.latency_ms for each in result.status.candidates] == [2, 4]
    assert all(plan.plugins for each in track.requests if isinstance(each, Race) for plan in each.plans)


@on("8.5")
def test_convert_writes_the_winner_and_lists_the_rest(track):
    home = track.folder.path
    flags = ("--precision", "auto", "--images-dir", home / "images", "--runtime", "tensorrt")
    output = planforge("convert", home / "net.onnx", *flags, "--tune-minutes", 0)
    record = json.loads((home / "net.json").read_text())
    assert (output.status, record["engine_sha256"]) == (0, record["candidates"][0]["sha256"])
    assert [each["verdict"] for each in record["candidates"]] == ["pass", *["skipped"] * 4]
    assert "int8-cache-minmax" in output.stdout
