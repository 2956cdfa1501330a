"""An auto variant's engine in releases, audits, the store, the remote, the report and Dagster."""

import pytest

from planforge.resources.instance import open_instance
from tests.assets.viewer import Viewer, key, rows
from tests.auto.conftest import BEST, chosen
from tests.remote.team import Team, made_by, succeeds
from tests.support import models, shipping
from tests.support.detectors import detector_project, square_detector, write_coco, write_squares
from tests.support.standin.world import on


@pytest.fixture
def live(track):
    """The winner is `int8`, and it is deployed."""
    shipping.shippable(track.folder)
    assert chosen(track.candidates()) == "int8"
    shipping.ship(track.folder)
    return track


def digests(track):
    return {each.name: each.sha256 for each in track.folder.statuses()[BEST].candidates}


@on("8.5")
def test_a_release_has_the_winner_with_its_own_settings_and_ancestry(live):
    member = shipping.release(live.folder).models["net"]
    assert (member.variant, member.precision, member.sha256) == ("best", "int8", digests(live)["int8"])
    assert member.calibration_cache
    engine = shipping.live(live.folder) / "net.engine"
    (found,) = shipping.audit(live.folder, engine)
    assert (found.verdict, found.lineage["calibration"]["method"]) == ("current", "entropy")
    assert succeeds(live.folder, "diff", "net").status == 0


@on("8.6")
def test_a_release_names_the_winners_builder_settings(track):
    track.factor = lambda engine: 0.9 if engine.level == 5 else 1
    shipping.shippable(track.folder)
    track.build()
    assert shipping.release(track.folder).models["net"].builder.optimization_level == 5


@on("8.5")
def test_every_candidate_is_in_the_lineage(live):
    printed = succeeds(live.folder, "lineage", digests(live)["int8"]).stdout
    assert "net/best/candidates for desktop: chose int8" in printed
    for name in ("fp16", "int8", "int8-cache-minmax"):
        assert all(f"net/best.{name}/{kind} for" in printed for kind in ("graph", "engine", "accuracy"))
    race = printed.partition("chose int8")[2].partition("went into")[0]
    assert race.count("net/best.int8/engine for") == 2  # as its parent, and as the parent of its check


@on("8.5")
def test_an_audit_says_why_an_earlier_winner_is_stale(live, tmp_path):
    loose = tmp_path / "loose.engine"
    loose.write_bytes((shipping.live(live.folder) / "net.engine").read_bytes())
    assert shipping.verdicts(live.folder, loose) == ["current"]
    live.folder.write_model(models.classifier(seed=1))
    for _ in ("before", "and after the next build"):
        for found in (*shipping.audit(live.folder, loose), *shipping.audit(live.folder)):
            assert (found.verdict, found.reasons) == ("stale", ["the ONNX file changed"])
        live.build()


@on("8.5")
def test_another_race_with_the_same_winner_changes_nothing_that_ships(live):
    before = shipping.release(live.folder).id
    live.net["variants"]["best"]["tune"] = {"minutes": 5}
    live.folder.save()
    assert live.folder.statuses()[BEST].reasons == ["minutes changed from 30.0 to 5.0"]
    assert (live.build().action, live.count(), shipping.release(live.folder).id) == ("reused", 0, before)
    assert shipping.verdicts(live.folder) == ["current"]


@on("8.5")
def test_revoking_a_loser_repeats_the_race_and_spares_the_winner(live):
    succeeds(live.folder, "revoke", digests(live)["fp16"])
    assert "revoked" not in shipping.verdicts(live.folder)
    candidates = live.candidates()
    assert (live.count(), chosen(candidates), live.folder.states()[BEST]) == (1, "int8", "fresh")
    assert shipping.verdicts(live.folder) == ["current"]


@on("8.5")
def test_a_revoked_winner_that_comes_out_the_same_gives_way(live):
    succeeds(live.folder, "revoke", revoked := digests(live)["int8"])
    assert shipping.verdicts(live.folder) == ["revoked"]
    (reason,) = live.folder.statuses()[BEST].reasons
    assert reason.startswith(f"the engine ({revoked[:12]}) was revoked")
    result = live.build()
    assert (result.status.state, result.exit_status) == ("fresh", 0)
    assert shipping.release(live.folder).models["net"].sha256 != revoked


@on("8.5")
def test_gc_keeps_the_candidates_and_a_lost_winner_is_made_again(live):
    succeeds(live.folder, "gc")
    succeeds(live.folder, "verify")
    assert (live.build(tune={"minutes": 5}).action, live.count()) == ("reused", 0)
    live.folder.planner().store.objects.path(digests(live)["int8"]).unlink()
    assert live.folder.statuses()[BEST].reasons == ["the stored chosen engine is missing or damaged"]
    assert (live.build().action, live.count()) == ("built", 1)


@on("8.5")
def test_a_fresh_checkout_runs_no_step_and_takes_only_the_winner(track, tmp_path):
    (tmp_path / "remote").mkdir()
    track.folder.content["remote"] = "../remote"
    track.build()
    succeeds(track.folder, "push")
    second, _ = Team(track.folder, tmp_path / "remote").checkout(), track.requests.clear()
    result = second.build()[BEST]
    assert (result.action, made_by(second, track.folder)) == ("reused", set())
    assert [request for request in track.requests if request.gpu_access] == []
    held = {name for name, digest in digests(track).items() if second.planner().store.holds(digest)}
    assert ("int8" in held, "fp16" in held, len(result.status.candidates)) == (True, False, 5)


@on("8.5")
def test_the_calibration_cache_is_exported_only_from_a_quantized_winner(live, tmp_path):
    export = ("export", "net", "--format", "cache", "--out")
    succeeds(live.folder, *export, tmp_path / "first")
    live.milliseconds["fp16"] = 0.1
    live.build(force=True)
    assert "No variant of net is calibrated" in live.folder.run(*export, tmp_path / "second").stderr


@on("8.5")
def test_build_and_the_report_show_every_candidate(track, tmp_path):
    track.folder.save()
    (engine,) = succeeds(track.folder, "build", "--json").json["engines"]
    first = engine["candidates"][0]
    assert {key: first[key] for key in ("name", "latency_ms", "verdict", "chosen", "reason")} == {
        "name": "fp16",
        "latency_ms": 2.0,
        "verdict": "pass",
        "chosen": False,
        "reason": "it takes 2.00 times as long as int8",
    }
    assert "1.000 ms  chosen: it is the fastest that passed" in succeeds(track.folder, "status").stdout
    succeeds(track.folder, "report", "--out", tmp_path / "report")
    page = (tmp_path / "report/report.html").read_text()
    plot = next(svg for svg in page.split("<svg") if "desktop: the candidates of best" in svg).split(
        "</svg>"
    )[0]
    assert all(f">{name}<" in plot for name in ("fp16", "int8 (chosen)", "int8-cache", "int8-inputs"))
    assert "it takes 2.00 times as long as int8" in page


@on("8.5")
def test_a_detector_with_its_ends_in_the_engine_is_judged_by_its_task(track, tmp_path):
    folder = shipping.shippable(detector_project(tmp_path / "detector", ["auto"]), runtime="tensorrt")
    (name, model), *_ = folder.content["models"].items()
    model |= {"task": {"type": "detect", "in_engine": True}, "benchmark": {"seconds": 0.001}}
    model["inputs"] = {"images": {"image": {"in_engine": True}}}
    folder.save()
    (result,) = folder.build().values()
    assert (result.exit_status, result.status.accuracy.task.metric) == (0, "map")
    assert len({each.latency_ms for each in result.status.candidates}) > 1
    member = shipping.release(folder, name).models[name]
    assert (member.inputs[0].dtype, member.outputs[0].name) == ("uint8", "detections")
    succeeds(folder, "report", "--out", tmp_path / "report")
    assert "the candidates of auto" in (tmp_path / "report/report.html").read_text()


@on("8.5")
def test_a_retrain_is_compared_with_the_live_winner_on_new_samples(track, tmp_path):
    folder = shipping.shippable(detector_project(tmp_path / "detector", photos=6), runtime="tensorrt")
    folder.content["models"]["net"] |= {
        "variants": {"auto": {"tune": {"minutes": 0}}},
        "benchmark": {"seconds": 0.001},
    }
    folder.content["releases"] = {"net": {"models": ["net"], "max_task_drop": 0.01}}
    folder.save()
    folder.build()
    shipping.ship(folder)
    folder.write_model(square_detector((0, 2, 1)))
    write_coco(folder.path / "val.json", write_squares(folder.path / "val", 8, seed=3))
    folder.build()
    assert "`max_task_drop`" in folder.run("release", "net").stderr
    assert "rescore" in made_by(folder)


@on("8.5")
def test_a_build_makes_the_other_variants_first_so_that_they_race_however_short_the_time(track):
    track.net["variants"] = {"best": {"precision": "auto", "tune": {"minutes": 0}}, "int8": {}}
    track.folder.save()
    succeeds(track.folder, "build")
    assert chosen({each.name: each for each in track.folder.statuses()[BEST].candidates}) == "int8"


@on("8.5")
def test_dagster_shows_the_race_and_follows_a_retrain(track):
    track.net["variants"]["best"]["tune"] = {"minutes": 0}
    track.folder.content["watch"] = {"settle": 0}
    track.folder.save()
    with open_instance(track.folder.planner().store) as instance:
        ui = Viewer(track.folder, instance)
        graph = ui.definitions.resolve_asset_graph()
        assert graph.get(key("net/best/graph")).parent_keys == {key("net/best/candidates")}
        assert key("net/calibration_cache") in graph.get(key("net/best/candidates")).parent_keys
        assert ui.materialise("net/best/engine").success
        listed = rows(ui.page("net/best/candidates", "desktop")["candidates"])
        assert [(each["name"], each["chosen"]) for each in listed[:2]] == [("fp16", True), ("int8", False)]
        assert ui.page("net/best/engine", "desktop")["sha256"] == listed[0]["sha256"]
        assert "engine" not in ui.page("net/best/candidates", "desktop")
        assert ui.check("net/best/engine", "accuracy", "desktop").passed
        track.folder.write_model(models.classifier(seed=1))
        (request,) = ui.tick("watch")
        assert key("net/best/candidates") in request.asset_selection
