"""What Dagster shows is what the store holds, whoever changed that."""

import hashlib
import re
import shutil

import dagster as dg
import pytest

from planforge.reports.markdown import literal
from tests.assets.viewer import TARGETS, key, rows
from tests.support import models, shipping

ENGINE, DEPLOYMENT = "net/int8/engine", "net/deployment"


def onnx_digest(ui):
    return hashlib.sha256((ui.folder.path / "net.onnx").read_bytes()).hexdigest()


def live_engine(ui, target):
    return ui.folder.path / f"on_{target}" / "net" / "current" / "net.engine"


def test_a_tick_that_finds_no_change_writes_nothing(ui):
    shipping.ship(ui.folder)
    ui.tick()
    before = ui.events()
    ui.tick()
    assert ui.events() == before


def test_a_replaced_model_shows_within_a_tick_as_often_as_it_happens(ui):
    original = (ui.folder.path / "net.onnx").read_bytes()
    for seed in (1, 2):
        ui.folder.write_model(models.classifier(seed=seed))
        ui.tick()
        assert ui.page("net/onnx")["sha256"] == onnx_digest(ui)
        for target in (*TARGETS, None):
            fresh = ui.check(ENGINE, "fresh", target)
            assert not fresh.passed
            assert re.search("stale.*ONNX", fresh.description)
        (ui.folder.path / "net.onnx").write_bytes(original)
        ui.tick()
        assert all(ui.check(ENGINE, "fresh", target).passed for target in (*TARGETS, None))
    history = ui.instance.event_log_storage.get_asset_check_execution_history(
        dg.AssetCheckKey(key(ENGINE), "fresh"), limit=100
    )
    assert sum(not each.evaluation.passed for each in history) == 4


def test_each_engine_leads_to_its_own_model(ui):
    old = onnx_digest(ui)
    ui.folder.write_model(models.classifier(seed=1))
    assert ui.materialise(ENGINE).success
    assert ui.page("net/onnx")["sha256"] == ui.page(ENGINE, "desktop")["from ONNX"] == onnx_digest(ui)
    assert ui.page(ENGINE, "laptop")["from ONNX"] == old
    assert ui.page(ENGINE, "desktop")["from cache"] == ui.page("net/calibration_cache")["sha256"]
    assert (ui.check(ENGINE, "fresh", "desktop").passed, ui.check(ENGINE, "fresh").passed) == (True, False)


def test_a_variant_with_its_own_method_leads_to_its_own_cache(ui):
    ui.folder.content["models"]["net"]["variants"] = {
        "int8": {},
        "own": {"precision": "int8", "calibration": {"method": "minmax"}},
    }
    ui.load()
    graph = ui.definitions.resolve_asset_graph()
    caches = {each for each in graph.get(key("net/own/graph")).parent_keys if "cache" in each.path[-1]}
    assert caches == {key("net/own/calibration_cache")}
    assert ui.materialise("net/own/engine").success
    own = ui.page("net/own/engine", "desktop")["from cache"]
    assert ui.page("net/own/calibration_cache")["sha256"] == own != ui.page("net/calibration_cache")["sha256"]


def test_a_datasets_page_has_every_sample_and_what_was_held_out(ui):
    samples = rows(ui.page("datasets/photos")["every sample"])
    assert {row["name"] for row in samples} == {path.name for path in (ui.folder.path / "images").iterdir()}
    held_out = {row["name"] for row in samples if row["used for"] == "held out for validation: net"}
    judged = ui.folder.planner().model("net").validation_data()[1]
    assert held_out == {sample["name"] for sample in judged.listing["samples"]} != set()


def test_a_deployment_shows_what_is_live_after_a_rollback_and_that_it_is_held(ui):
    ui.folder.content["targets"]["desktop"]["auto_deploy"] = True
    ui.load()
    first, (delivery,) = onnx_digest(ui), shipping.ship(ui.folder)
    shipping.retrain(ui.folder, seed=1)
    shipping.ship(ui.folder)
    assert ui.folder.run("rollback", "net", "--target", "desktop").status == 0
    page = ui.page(DEPLOYMENT, "desktop")
    assert (page["live"], rows(page["engines"])[0]["from ONNX"]) == (delivery.release, first)
    assert "after a rollback" in ui.check(DEPLOYMENT, "fresh").description
    ui.materialise("benchmark_table", target=None)
    assert "after a rollback" in ui.tick("watch")


def test_a_release_that_a_gate_holds_back_says_so(ui):
    ui.folder.content["targets"]["desktop"] |= {"auto_deploy": True, "accept_simulated": False}
    ui.load()
    ui.materialise("benchmark_table", target=None)
    assert "accept_simulated" in ui.tick("watch")
    held = ui.check(DEPLOYMENT, "fresh")
    assert not held.passed
    assert re.search("held back.*accept_simulated", held.description, re.DOTALL)


def test_a_typo_fails_the_tick_and_the_checks_until_it_is_mended(ui):
    ui.folder.file.write_text("models: [")
    with pytest.raises(dg.Failure, match="this is not YAML"):
        ui.tick()
    assert "this is not YAML" in ui.check(ENGINE, "fresh").description
    ui.folder.save()
    ui.tick()
    assert ui.check(ENGINE, "fresh").passed


def test_one_targets_miss_stays_on_the_overview_with_a_next_step(ui):
    ui.folder.content["models"]["net"]["overrides"] = {"laptop": {"accuracy": {"min_snr_db": 200}}}
    ui.load()
    for target in ("laptop", "desktop"):
        ui.materialise(ENGINE, target=target)
    overview = ui.check(ENGINE, "accuracy")
    assert (overview.passed, overview.partition) == (False, "laptop")
    assert "loosen the gate" in overview.description
    assert [row["check"] for row in rows(overview.metadata["all targets"].value)] == ["passed", "failed"]
    assert ui.page(ENGINE, "laptop")["accuracy"].startswith("fail")
    assert ui.page(ENGINE, "desktop")["accuracy"].startswith("pass")


def test_a_tampered_engine_shows_through_later_runs_and_a_refused_deployment(ui):
    for target in TARGETS:
        assert ui.folder.run("deploy", "net", "--target", target).status == 0
    shipping.flip_byte(live_engine(ui, "laptop"))
    assert ui.folder.run("audit", "--target", "laptop").status == 1
    assert "modified" in ui.check(DEPLOYMENT, "audit").description
    assert ui.materialise(DEPLOYMENT).success
    assert "modified" in ui.check(DEPLOYMENT, "audit").description

    ui.folder.content["targets"]["laptop"]["accept_simulated"] = False
    ui.load()
    assert not ui.materialise(DEPLOYMENT, target="laptop").success
    assert "modified" in ui.check(DEPLOYMENT, "audit", "laptop").description

    ui.folder.content["targets"]["laptop"]["accept_simulated"] = True
    ui.load()
    assert ui.folder.run("deploy", "net", "--target", "laptop").status == 0
    assert "modified" not in ui.check(DEPLOYMENT, "audit").description


def test_revoking_on_the_command_line_fails_the_audit(ui):
    assert ui.materialise(DEPLOYMENT).success
    assert ui.check(DEPLOYMENT, "audit").passed
    assert ui.folder.run("revoke", onnx_digest(ui), "--reason", "bad labels").status == 0
    audit = ui.check(DEPLOYMENT, "audit")
    assert (audit.passed, "revoked" in audit.description) == (False, True)


@pytest.mark.parametrize("change", ["deploy_to", "model"])
def test_what_is_left_behind_on_a_host_is_shown_and_audited(ui, change):
    shipping.ship(ui.folder)
    if change == "model":
        ui.folder.content["models"] = {"other": ui.folder.content["models"]["net"]}
    else:
        ui.folder.content["targets"]["desktop"]["deploy_to"] = "elsewhere"
    ui.load()
    shipping.flip_byte(live_engine(ui, "desktop"))
    assert ui.execute(DEPLOYMENT, "audit", "fresh").success
    assert "modified" in ui.check(DEPLOYMENT, "audit").description
    assert "is still live in" in ui.check(DEPLOYMENT, "fresh", "desktop").description


def test_a_folder_that_was_left_behind_and_deleted_leaves_the_page(ui):
    shipping.ship(ui.folder)
    shipping.ship(shipping.shippable(ui.folder))
    ui.load()
    ui.tick()
    assert len(rows(ui.page(DEPLOYMENT, "desktop")["hosts"])) == 2
    shutil.rmtree(ui.folder.path / "on_desktop")
    assert ui.execute(DEPLOYMENT, "audit").success
    (host,) = rows(ui.page(DEPLOYMENT, "desktop")["hosts"])
    assert host["path"] == str(shipping.live(ui.folder))


def test_the_next_step_for_a_held_host_is_one_that_works(ui):
    (first,) = shipping.ship(ui.folder)
    shipping.retrain(ui.folder, seed=1)
    shipping.ship(ui.folder)
    shipping.back(ui.folder)
    shipping.flip_byte(live_engine(ui, "desktop"))
    ui.execute(DEPLOYMENT, "audit")
    advice = ui.check(DEPLOYMENT, "audit").metadata["next step"].value
    assert f"`planforge deploy net@{first.release}`" in advice
    assert ui.folder.run("deploy", f"net@{first.release}", "--target", "desktop").status == 0
    assert shipping.verdicts(ui.folder) == ["stale"]


def test_a_deployment_with_stale_engines_is_not_called_held_back(ui):
    shipping.ship(ui.folder)
    ui.folder.write_model(models.classifier(seed=1))
    ui.tick()
    assert "Materialise this asset to build" in ui.check(DEPLOYMENT, "fresh").description


def test_a_checks_partitions_tab_has_each_targets_result(ui):
    def counted():
        found = ui.instance.event_log_storage.get_asset_check_partition_info(
            [dg.AssetCheckKey(key(ENGINE), "fresh")]
        )
        return {each.partition_key: each.latest_execution_status.name for each in found if each.is_current}

    ui.folder.write_model(models.classifier(seed=1))
    ui.materialise(ENGINE)
    assert counted().items() >= {"desktop": "SUCCEEDED", "laptop": "FAILED"}.items()


def test_a_releases_page_is_corrected_although_its_id_stays(ui):
    made = shipping.release(ui.folder)
    bare = {"dagster/data_version": made.id}
    ui.instance.report_runless_asset_event(
        dg.AssetMaterialization(key("net/release"), partition="desktop", tags=bare)
    )
    ui.tick()
    assert rows(ui.page("net/release", "desktop")["engines"])[0]["from ONNX"] == onnx_digest(ui)


@pytest.mark.parametrize("text", ["a*b*", "_a_", "<b>", "[a](b)", "# a", "1. a", "www.a.b", ":tada:", "`a`"])
def test_text_that_markdown_would_run_is_put_in_a_code_span(text):
    fence, inside, closing = literal(text).partition(f" {text} ")
    assert (set(fence), bool(inside), closing) == ({"`"}, True, fence)
    assert fence not in text
