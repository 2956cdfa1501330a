"""What is released, exported and audited is what was judged."""

import json
from dataclasses import replace

import pytest

from planforge.calibration.cache import CalibrationCache
from planforge.releases.deploy.compatibility import why_unloadable
from planforge.releases.ledger import Site
from planforge.runtime.messages import BuilderOptions, Fingerprint
from tests.reports.timings import restate
from tests.support import models, shipping


@pytest.mark.parametrize("gate", ["max_task_drop", "max_slowdown"])
def test_a_gate_with_nothing_to_compare_passes_only_the_first_release(ready, gate):
    shipping.only(ready, "fp32").content["releases"] = {"net": {"models": ["net"], gate: 0.01}}
    ready.save()
    first = ready.run("release", "net")
    assert (first.status, f"its first release, so `{gate}` had nothing to compare" in first.stderr) == (
        0,
        True,
    )
    assert ready.run("release", "net").status == 0
    shipping.retrain(ready, seed=1)
    second = ready.run("release", "net")
    assert (second.status, f"`{gate}` is set, but" in second.stderr) == (1, True)


def test_no_cache_is_exported_for_an_engine_that_failed(built, tmp_path):
    restate(built, "net/int8/desktop", "accuracy", verdict="fail", failures=["logits: SNR 3 dB"])
    output = built.run("export", "net", "--format", "cache", "--out", tmp_path / "out")
    assert (output.status, "SNR 3 dB" in output.stderr, (tmp_path / "out").exists()) == (1, True, False)


def test_an_exported_cache_spares_the_head_and_the_lifted_layers(project, tmp_path):
    project.write_model(models.detector())
    project.content["models"]["net"] |= {"variants": ["int8"], "keep_fp32": {"names": "/backbone/conv1/Conv"}}
    project.save()
    assert project.build()["net/int8/desktop"].exit_status == 0
    output = project.run("export", "net", "--format", "cache", "--out", tmp_path / "out")
    assert "is not the one that was judged" in output.stdout
    ranges = CalibrationCache.read(tmp_path / "out" / "net.calibration.cache").ranges
    assert ("detections" in ranges, "images" in ranges, "/backbone/conv2/Conv_output" in ranges) == (
        False,
        False,
        True,
    )


def test_an_engine_behind_a_prefix_keeps_its_lineage_and_its_revocation(twice, tmp_path):
    engine, prefix = shipping.live(twice) / "net.engine", json.dumps({"task": "classify"}).encode()
    wrapped = tmp_path / "yolo.engine"
    wrapped.write_bytes(len(prefix).to_bytes(4, "little") + prefix + engine.read_bytes())
    (finding,) = shipping.audit(twice, wrapped)
    assert (finding.verdict, finding.lineage["model"]) == ("current", "net")
    assert twice.run("revoke", wrapped).status == 0
    assert shipping.verdicts(twice, wrapped, engine) == ["revoked", "revoked"]


def test_no_hardware_compatibility_reaches_from_a_desktop_to_a_jetson():
    desktop = Fingerprint("tensorrt", "10.3.0", "12.6", "RTX 3090", "8.6")
    orin = replace(desktop, gpu="Orin", compute_capability="8.7", jetson="Jetson AGX Orin", l4t="36.4.0")
    wide = BuilderOptions(hardware_compatibility="ampere_plus")
    assert list(why_unloadable(desktop, wide, replace(desktop, compute_capability="8.9"))) == []
    assert "between a Jetson and another platform" in next(why_unloadable(desktop, wide, orin))
    assert "between a Jetson and another platform" in next(why_unloadable(orin, wide, desktop))


def test_gc_keeps_the_engines_of_a_renamed_target(built):
    built.content["targets"] = {"workstation": built.content["targets"]["desktop"]}
    built.save()
    output = built.run("gc", "--json").json
    assert (output["objects"], len(output["notes"])) == ([], 1)
    assert {result.action for result in built.build().values()} == {"reused"}


def test_lineage_reads_each_entry_of_the_ledger_a_bounded_number_of_times(twice, monkeypatch):
    """It once went through all of a site's entries for every release."""
    calls = []
    kept = Site.kept
    monkeypatch.setattr(Site, "kept", lambda site, count: calls.append(site) or kept(site, count))
    assert twice.run("lineage", twice.path / "images" / "0000.png").stdout.count("release net@") == 2
    assert len(calls) == 1
