"""Stores that earlier versions wrote open whole. `make_store.py` tells what happened in them."""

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
from tests.support.projects import Folder


@pytest.fixture(params=range(1, FORMAT + 1), ids="format-{}".format)
def old(request, tmp_path):
    with tarfile.open(STORES / f"format-{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    path = tmp_path / "project"
    return Folder(path, yaml.safe_load((path / "planforge.yaml").read_text()))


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
    (engine,) = old.run("audit", old.path / "first", "--json").json["files"]
    device = Device(Fingerprint(**engine["lineage"]["device"]), Abilities(False, True, (), 22), "3.11")
    monkeypatch.setattr(Devices, "last_known", lambda *_: KnownDevice(device, datetime.now(UTC)))

    (status,) = old.statuses().values()
    assert (status.state, status.reasons, status.verdict) == ("fresh", [], "pass")
    assert status.engine.outputs["engine"] == engine["sha256"]
    assert old.run("audit", old.path / "first", "--json").json["files"][0]["verdict"] == "current"
