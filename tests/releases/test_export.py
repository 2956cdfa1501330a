from dataclasses import replace

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from planforge.calibration.cache import CalibrationCache
from planforge.releases.export import triton
from planforge.runtime.errors import InputError
from planforge.runtime.files import sha256
from planforge.runtime.inference.release import find_plan
from planforge.runtime.messages import ShapeRange, TensorSpec
from planforge.runtime.tensorrt.header import version_number
from planforge.sources.devices import Devices
from tests.support import models
from tests.support.shipping import flip_byte, only, release, verdicts


def parsed(text):
    return text_format.Parse(text, schema.ModelConfig())


def test_a_folder_is_the_release(twice, tmp_path):
    assert twice.run("export", "net", "--out", tmp_path / "out").status == 0
    assert {path.name: sha256(path) for path in (tmp_path / "out").iterdir()} == release(twice).files
    assert verdicts(twice, tmp_path / "out") == ["current"]
    flip_byte(find_plan(tmp_path / "out").engine)
    assert verdicts(twice, tmp_path / "out") == ["modified"]
    assert twice.run("export", "net", "--out", twice.path / ".planforge" / "objects").status == 2


def test_triton_batches_a_dynamic_engine(ready, tmp_path):
    only(ready, "fp32").write_model(models.classifier(batch="batch"))
    ready.content["models"]["net"]["profiles"] = [{"batch": [1, 1, 8]}]
    ready.save()
    ready.build()
    assert ready.run("export", "net", "--format", "triton", "--out", tmp_path / "repo").status == 0
    config = parsed((tmp_path / "repo" / "net" / "config.pbtxt").read_text())
    assert (config.name, config.platform, config.max_batch_size) == ("net", "tensorrt_plan", 8)
    assert (config.input[0].data_type, config.input[0].dims, config.output[0].dims) == (
        schema.TYPE_FP32,
        [3, 32, 32],
        [10],
    )
    assert sha256(tmp_path / "repo" / "net" / "1" / "model.plan") == release(ready).models["net"].sha256


def test_triton_configs_of_awkward_engines(twice):
    member, name = release(twice).models["net"], 'a "b"\\\né'
    assert parsed(triton.config("net", member)).input[0].dims == [1, 3, 32, 32]
    profiles = tuple({name: ShapeRange((1, 2), (1, 8), (most, 64))} for most in (4, 16))
    tokens = replace(
        member, inputs=(TensorSpec(name, "int32", ("n", "length")),), profiles=profiles, dla_core=1
    )

    config = parsed(triton.config("net", replace(tokens, outputs=(TensorSpec("score", "float16", ("n",)),))))
    assert (config.max_batch_size, config.input[0].name, config.input[0].dims) == (16, name, [-1])
    assert (config.output[0].dims, config.output[0].HasField("reshape")) == ([1], True)
    assert config.instance_group[0].profile == ["0", "1"]
    assert config.instance_group[0].secondary_devices[0].device_id == 1

    config = parsed(
        triton.config("net", replace(tokens, outputs=(TensorSpec("hits", "int64", ("found", 2)),)))
    )
    assert (config.max_batch_size, config.input[0].dims, config.output[0].dims) == (0, [-1, -1], [-1, 2])
    with pytest.raises(InputError, match="is a scalar"):
        triton.config("net", replace(tokens, outputs=(TensorSpec("sum", "float32", ()),)))


def test_a_cache_needs_no_release(built, tmp_path):
    output = built.run("export", "net", "--format", "cache", "--out", tmp_path / "out")
    assert output.status == 0, output.stderr
    cache = CalibrationCache.read(tmp_path / "out" / "net.calibration.cache")
    assert (cache.version, "assumes 10.3.0" in output.stderr) == (version_number("10.3.0"), True)
    graph = models.classifier().graph
    assert cache.ranges.keys() <= {
        graph.input[0].name,
        *(name for node in graph.node for name in node.output),
    }
    models.write_images(built.path / "images", 12, seed=3)
    assert built.run("export", "net", "--format", "cache", "--out", tmp_path / "out").status == 1
    assert (
        only(built, "fp16").run("export", "net", "--format", "cache", "--out", tmp_path / "out").status == 2
    )


def test_a_releases_cache_gets_the_targets_header(twice, tmp_path, monkeypatch):
    reference, known = str(release(twice)), twice.planner().devices.require("desktop")
    jetpack5 = replace(
        known.device, fingerprint=replace(known.device.fingerprint, runtime="tensorrt", tensorrt="8.5.2.2")
    )
    monkeypatch.setattr(Devices, "require", lambda *_: replace(known, device=jetpack5))
    assert twice.run("export", reference, "--format", "cache", "--out", tmp_path / "out").status == 0
    assert (
        (tmp_path / "out" / "net.calibration.cache").read_text().startswith("TRT-8502-EntropyCalibration2\n")
    )


def test_a_folder_says_that_its_cache_was_not_judged(ready, tmp_path):
    ready.content["releases"] = {"net": {"models": ["net"], "variant": "int8"}}
    ready.save()
    output = ready.run("export", "net", "--out", tmp_path / "out")
    assert (output.status, "not the one that was judged" in output.stdout + output.stderr) == (0, True)
