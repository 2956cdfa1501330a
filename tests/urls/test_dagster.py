"""Ticks and the UI's runs ask the sources too."""

import shutil

import pytest

from planforge.assets.automation import ticks
from planforge.reports.table import update_table
from planforge.resources.instance import open_instance
from tests.assets.viewer import Viewer
from tests.automation.test_ticks import Daemon
from tests.support import models
from tests.urls.projects import hosted, keys, status


@pytest.fixture
def served(local, web, monkeypatch):
    monkeypatch.setattr(ticks, "_URL_TIMEOUT", 120)
    local.content["watch"] = {"settle": 0}
    del local.content["targets"]["desktop"]["deploy_to"]
    keys(hosted(local, web))
    update_table(local.planner())
    return local


@pytest.fixture
def instance(served):
    with open_instance(served.planner().store) as opened:
        yield opened


def retrain(web):
    models.write_model(models.classifier(seed=1), web.folder / "net.onnx")


@pytest.mark.parametrize("tick", [Daemon.sense, Daemon.schedule])
def test_a_tick_launches_a_build_once_the_source_changes(served, instance, web, tick):
    daemon = Daemon(served, instance)
    assert isinstance(tick(daemon), str)
    with web.down():
        assert f"{web.url}/net.onnx could not be read" in tick(daemon)
    retrain(web)
    assert [request.partition_key for request in tick(daemon)] == ["desktop"]


def test_an_upload_is_given_time_to_settle(served, instance, web):
    served.content["watch"] = {"settle": 3600}
    daemon = Daemon(served, instance)
    retrain(web)
    assert f"{web.url}/net.onnx may still be changing" in daemon.sense()


def test_a_long_download_goes_on_behind_the_ticks(served, instance, web, monkeypatch):
    daemon = Daemon(served, instance)
    retrain(web)
    web.stalls_on = "net.onnx"
    web.downloads()
    monkeypatch.setattr(ticks, "_URL_TIMEOUT", 0.01)
    assert f"{web.url}/net.onnx is still being read" in daemon.sense()
    assert web.stalled.wait(120)
    assert f"{web.url}/net.onnx is still being read" in daemon.sense()
    web.go_on.set()
    assert status(served, "--refresh")["reasons"] == ["the ONNX file changed"]
    assert web.downloads() == ["net.onnx"]


@pytest.mark.parametrize("asset", ["net/int8/engine", "net/release"])
def test_a_run_from_the_ui_downloads_what_changed(served, instance, web, asset):
    ui, before = Viewer(served, instance), status(served)["sha256"]
    retrain(web)
    assert ui.materialise(asset).success
    after = status(served)
    assert (after["state"], after["sha256"] != before) == ("fresh", True)
    assert ui.page("net/onnx")["url"] == f"{web.url}/net.onnx"


def test_the_ui_loads_and_builds_before_anything_is_downloaded(served, instance):
    shutil.rmtree(served.path / ".planforge" / "downloads")
    ui = Viewer(served, instance)
    assert "nothing to finish" in ui.tick()
    assert ui.materialise("datasets/photos", "net/onnx", "net/int8/engine").success
    assert status(served, "--offline")["ok"]
