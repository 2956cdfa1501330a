"""Stores that earlier versions wrote open whole. `make_store.py` tells what happened in them."""

import re
import shutil
import tarfile
from datetime import UTC, datetime

import pandas as pd
import pytest
import yaml

from planforge.runtime.files import sha256
from planforge.runtime.messages import Abilities, Device, Fingerprint
from planforge.sources.devices import Devices
from planforge.store.store import FORMAT
from planforge.targets.devices import KnownDevice
from tests.promises.make_store import STORES
from tests.support.detectors import square_detector
from tests.support.projects import Folder
from tests.support.shipping import live

ARCHIVES = sorted(path.name for path in STORES.iterdir())
SINCE_0_2 = [name for name in ARCHIVES if name != "format-1.tar.xz"]  # with a remote and a detector


def unpack(name, folder, project="project"):
    with tarfile.open(STORES / name) as archive:
        archive.extractall(folder, filter="tar")
    path = folder / project
    return Folder(path, yaml.safe_load((path / "planforge.yaml").read_text()))


def on_the_device_that_built(project, release, monkeypatch):
    (engine,) = project.run("audit", release, "--json").json["files"]
    abilities = Abilities(False, True, ("fp32", "fp16", "int8"), 22)
    device = Device(Fingerprint(**engine["lineage"]["device"]), abilities, "3.11")
    monkeypatch.setattr(Devices, "last_known", lambda *_: KnownDevice(device, datetime.now(UTC)))
    return engine


@pytest.fixture(params=ARCHIVES)
def old(request, tmp_path):
    return unpack(request.param, tmp_path)


def test_every_format_has_a_store():
    assert {int(re.split("[-.]", name)[1]) for name in ARCHIVES} == set(range(1, FORMAT + 1))


def test_its_files_and_history_are_whole(old):
    assert old.run("verify", "--json").json["problems"] == []
    history = old.run("history", "net", "--json").json
    assert [(bool(each["revoked"]), each["live_at"]) for each in history["releases"]] == [
        (False, ["deployed"]),
        (True, []),
    ]
    assert [each["event"] for each in history["deployments"]] == ["deploy", "deploy", "rollback"]


def test_its_engines_keep_their_lineage_and_their_revocation(old):
    first, second = old.run("audit", old.path / "first", old.path / "second", "--json").json["files"]
    assert first["verdict"] in ("current", "stale")  # the latter under another TensorRT
    assert first["lineage"]["onnx"] == sha256(old.path / "net.onnx")
    assert {each["sha256"] for each in first["lineage"]["calibration"]["samples"]} == {
        sha256(image) for image in (old.path / "images").iterdir()
    }
    assert first["lineage"]["accuracy"]["verdict"] == "pass"
    assert second["verdict"] == "revoked"
    assert "consent withdrawn" in second["reasons"][0]


def test_its_release_exports_the_very_same_bytes_after_gc(old, tmp_path):
    release = old.run("history", "net", "--json").json["releases"][0]["id"]
    assert old.run("gc").status == 0
    assert old.run("export", f"net@{release}", "--format", "folder", "--out", tmp_path / "out").status == 0
    assert {file.name: sha256(file) for file in (tmp_path / "out").iterdir()} == {
        file.name: sha256(file) for file in (old.path / "first").iterdir()
    }


def test_a_build_goes_on_from_it_and_the_table_keeps_its_history(old, tmp_path):
    assert {result.action for result in old.build().values()} <= {"built", "reused"}
    assert old.run("report", "--out", tmp_path / "report").status == 0
    table = pd.read_parquet(tmp_path / "report" / "benchmarks.parquet")
    assert set(table.query("kind == 'engine'").compute_p50_ms) >= {1.0, 2.0}


def test_a_retrain_is_compared_with_its_live_model(old):
    pictures = sorted((old.path / "images").iterdir())
    (old.path / "labels.txt").write_text(
        "".join(f"images/{each.name} {at % 10}\n" for at, each in enumerate(pictures))
    )
    old.content["datasets"]["labelled"] = "labels.txt"
    old.content["models"]["net"] |= {"validation": {"dataset": "labelled"}, "variants": ["fp32"]}
    old.content["releases"] = {"net": {"models": ["net"], "max_task_drop": 1}}
    old.save()
    old.build()
    assert "simulated on today's validation set" in " ".join(old.run("release", "net").stderr.split())


def test_nothing_in_it_is_stale_on_the_device_that_built_it(old, monkeypatch):
    engine = on_the_device_that_built(old, old.path / "first", monkeypatch)
    (status,) = old.statuses().values()
    assert (status.state, status.reasons, status.verdict) == ("fresh", [], "pass")
    assert status.engine.outputs["engine"] == engine["sha256"]
    assert old.run("audit", old.path / "first", "--json").json["files"][0]["verdict"] == "current"


@pytest.mark.parametrize("name", SINCE_0_2)
def test_a_fresh_checkout_gets_releases_lineage_and_revocations_from_its_remote(name, tmp_path):
    old = unpack(name, tmp_path)
    for folder in (".planforge", "deployed"):
        shutil.rmtree(old.path / folder)
    assert old.run("pull", "--json").json["problems"] == []
    history = old.run("history", "net", "--json").json
    assert [bool(each["revoked"]) for each in history["releases"]] == [False, True]
    assert [each["event"] for each in history["deployments"]] == ["deploy", "deploy", "rollback"]
    assert old.run("audit", old.path / "second", "--json").json["files"][0]["verdict"] == "revoked"
    assert old.run("deploy", f"net@{history['releases'][0]['id']}").status == 0
    assert sha256(live(old) / "net.engine") == sha256(old.path / "first" / "net.engine")


@pytest.mark.parametrize("name", SINCE_0_2)
def test_its_detector_is_fresh_on_the_device_that_built_it(name, tmp_path, monkeypatch):
    old = unpack(name, tmp_path, "detector")
    on_the_device_that_built(old, live(old), monkeypatch)
    (status,) = old.statuses().values()
    assert (status.state, status.reasons, status.verdict) == ("fresh", [], "pass")


@pytest.mark.parametrize("name", SINCE_0_2)
def test_its_detectors_score_and_predictions_expose_a_bad_retrain(name, tmp_path):
    old = unpack(name, tmp_path, "detector")
    old.content["releases"] = {"net": {"models": ["net"], "max_task_drop": 0.01}}
    old.save()
    old.write_model(square_detector(order=(1, 2, 0)))
    old.build()
    assert "predictions changed on 12 of 12 samples" in " ".join(old.run("diff", "net").stdout.split())
    refused = old.run("deploy", "net")
    assert (refused.status, "max_task_drop" in refused.stderr) == (1, True)
