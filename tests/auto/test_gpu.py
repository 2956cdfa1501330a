"""`precision: auto` on real GPUs. Run with -s to see each race."""

import shutil
import sys
from dataclasses import replace

import pytest

from planforge.steps.engine import layers_of
from tests.auto.conftest import BEST
from tests.support import models
from tests.support.gpus import gpu_target  # noqa: F401
from tests.support.plugins import volume_plugin  # noqa: F401
from tests.support.projects import Folder
from tests.support.sshd import sshd  # noqa: F401


def two_convolutions():
    net = models.Builder()
    hidden = net.op("Relu", net.conv(net.input("images", [1, 3, 64, 64]), 3, 32, name="/first/Conv"))
    net.conv(hidden, 32, 32, name="/second/Conv", out="features")
    return net.model(features=[1, 32, 64, 64])


def raced(path, target, model, datasets, **section):
    net = {"onnx": "net.onnx", "benchmark": {"seconds": 0.3}, "variants": {"best": {"precision": "auto"}}}
    content = {"targets": {"desktop": target.section}, "datasets": datasets, "models": {"net": net | section}}
    folder = Folder(path, content)
    folder.write_model(model)
    result = folder.build()[BEST]
    print("", *result.status.candidates, sep="\n")
    assert (result.failure, result.exit_status, result.status.accuracy.basis) == (None, 0, "measured")
    passed = [each for each in result.status.candidates if each.verdict == "pass"]
    (winner,) = (each for each in passed if each.chosen)
    assert 0 < winner.latency_ms == min(each.latency_ms for each in passed)
    assert winner.sha256 == result.status.engine.outputs["engine"]
    assert folder.build()[BEST].action == "reused"
    return folder, {each.name for each in passed}


def test_the_fastest_that_passes_is_kept(gpu_target, tmp_path):  # noqa: F811
    models.write_images(tmp_path / "images", 12)
    section = {"calibration": {"dataset": "photos"}, "accuracy": {"min_top1_agreement": 0}}
    folder, passed = raced(tmp_path, gpu_target, two_convolutions(), {"photos": "images"}, **section)
    abilities = folder.statuses()[BEST].device.device.abilities
    assert {"fp16", "int8"}.intersection(abilities.precisions) <= passed
    assert ("int8-cache-minmax" in passed) == abilities.weak_typing


def test_the_profilers_layers_are_those_of_the_inspector(gpu_target, tmp_path):  # noqa: F811
    """Or no layer's time could be traced to its nodes."""
    folder, _ = raced(tmp_path, gpu_target, two_convolutions(), {}, optimization_level=3)
    status = folder.statuses()[BEST]
    if status.device.device.fingerprint.runtime == "rtx":
        pytest.skip("TensorRT-RTX compiles its layers when it loads them")
    names = {layer.name for layer in layers_of(folder.planner().store, status.engine)}
    assert set() < status.timing.slowest_layers.keys() <= names


@pytest.mark.needs("sshd")
def test_the_race_runs_over_ssh(gpu_target, sshd, tmp_path):  # noqa: F811
    if "ssh" in gpu_target.section:
        pytest.skip("the other tests reach this target over SSH")
    remote = replace(gpu_target, section={"ssh": "device", "python": sys.executable} | gpu_target.section)
    models.write_images(tmp_path / "images", 12)
    section = {"calibration": {"dataset": "photos"}, "accuracy": {"min_top1_agreement": 0}}
    folder, passed = raced(tmp_path, remote, two_convolutions(), {"photos": "images"}, **section)
    status = folder.statuses()[BEST]
    assert "fp16" in passed
    assert (
        sshd.bytes["down"]
        > folder.planner().store.objects.path(status.engine.outputs["engine"]).stat().st_size
    )


def test_a_graph_with_a_plugin(gpu_target, volume_plugin, tmp_path):  # noqa: F811
    probe = Folder(tmp_path, {"targets": {"desktop": gpu_target.section}, "models": {"net": "net.onnx"}})
    if not probe.planner().devices.refresh("desktop").device.abilities.weak_typing:
        pytest.skip("this is not the TensorRT that the plugin is compiled for")
    shutil.copy(volume_plugin.library, tmp_path / "libvolume.so")
    plugins = [{"library": "libvolume.so", "register": "register_volume"}]
    _, passed = raced(tmp_path, gpu_target, models.stereo(size=8), {}, plugins=plugins)
    assert "fp16" in passed
