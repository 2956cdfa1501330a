"""docs/workloads.md, run as written on small generated models: here, and on each GPU target."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from planforge.calibration.cache import CalibrationCache
from planforge.steps.accuracy import AccuracyStep
from planforge.steps.convert import ConvertStep
from tests.support import models, texts
from tests.support.docs import blocks
from tests.support.gpus import gpu_target  # noqa: F401
from tests.support.plugins import volume_plugin  # noqa: F401
from tests.support.projects import Folder, planforge

DETECTOR = "An INT8 detector for a Jetson"
PLUGIN = "A model with a custom plugin"
PAIR = "Several models that ship together"
TRANSFORMER = "A transformer with dynamic shapes"
LIBRARY = "A library"
HERE = {"runtime": "auto"}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def smaller(text):
    return text.replace("1280", "64")


def recipe(section, target=HERE):
    (block,) = blocks("workloads.md", "yaml", section)
    content = yaml.safe_load(smaller(block.text)) | {"targets": {"here": target}}
    for model in content["models"].values():
        model["benchmark"] = {"seconds": 0.1}
    return Folder(Path.cwd(), content)


def facts_of(folder):
    """Build, and give each model's accuracy."""
    results = folder.build()
    assert {name: result.failure for name, result in results.items() if result.failure} == {}
    found = {
        result.status.spec.model: result.status.current[AccuracyStep].facts for result in results.values()
    }
    assert [facts for facts in found.values() if facts["verdict"] != "pass"] == []
    return found


def run_commands(section, target=HERE):
    flags = ["--python", target["python"]] if "python" in target else []
    flags += [f"--tactic-sources={','.join(target['tactic_sources'])}"] if "tactic_sources" in target else []
    for block in blocks("workloads.md", "sh", section):
        for command in block.commands:
            output = planforge(*map(smaller, command), *flags)
            assert output.status == 0, output.stderr


def record(name):
    return json.loads(Path(name).read_text())


def abilities(target):
    folder = Folder(Path("probe").absolute(), {"targets": {"here": target}, "models": {"net": "net.onnx"}})
    return folder.planner().devices.refresh("here").device.abilities


def require(condition, reason):
    if not condition:
        pytest.skip(f"this target {reason}")


def test_the_detector():
    require("int8" in abilities(HERE).precisions, "builds no INT8")
    models.write_model(models.detector(), "detector.onnx")
    models.write_images("images")
    assert facts_of(recipe(DETECTOR))["detector"]["data"] == "held_out"
    run_commands(DETECTOR)
    assert CalibrationCache.read(Path("detector.cache")).header == "TRT-8502-EntropyCalibration2"
    assert record("detector.json")["precision"] == "int8"


def test_a_real_detector_from_tensorrts_cache_and_from_ours(gpu_target, samples):  # noqa: F811
    require(abilities(gpu_target.section).weak_typing, "reads no calibration caches")
    shutil.copy(samples / "FastestDet.onnx", "detector.onnx")
    write_photos("images")
    folder = recipe(DETECTOR, gpu_target.section)
    detector = folder.content["models"]["detector"]
    detector["inputs"] = {"input.1": {"image": {"color": "bgr"}}}
    # Unaided, so that the engine is all the cache's doing. Plain INT8 is hard on this network.
    budget = {"min_cosine": 0.5, "min_top1_agreement": 0, "fallback": "none"}
    detector["variants"]["int8"] |= {"quantization": "cache", "fp16": False, "accuracy": budget}
    for method in ("entropy", "tensorrt"):
        detector["calibration"]["method"] = method
        folder.save()
        accuracy = facts_of(folder)["detector"]
        (status,) = folder.statuses().values()
        print(method, accuracy, status.engine.facts)
        assert (accuracy["basis"], status.current[ConvertStep].facts["reads_cache"]) == ("measured", True)
        assert status.engine.facts["shares"]["int8"] > 0.25


def write_photos(folder):
    from skimage import data, io

    Path(folder).mkdir()
    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        photo = getattr(data, name)()
        for index, view in enumerate([photo, photo[:, ::-1], photo[50:, 50:], photo[:-80, :-80]]):
            io.imsave(f"{folder}/{name}-{index}.jpg", view)


def test_the_plugin(gpu_target, volume_plugin):  # noqa: F811
    require(abilities(gpu_target.section).weak_typing, "is not the TensorRT that the plugin is compiled for")
    models.write_model(models.stereo(), "stereo.onnx")
    Path("build").mkdir()
    shutil.copy(volume_plugin.library, "build/libvolume.so")
    for seed, name in enumerate(["cam0", "cam1"]):
        models.write_images(name, 8, seed=seed)
    folder = recipe(PLUGIN, gpu_target.section)
    accuracy = facts_of(folder)["stereo"]
    assert (accuracy["reference"], accuracy["basis"]) == ("fp32_engine", "measured")
    run_commands(PLUGIN, gpu_target.section)
    assert len(record("stereo.json")["plugins_sha256"]) == 1
    for method in ("entropy", "tensorrt"):
        calibration = {"dataset": "pairs", "method": method}
        folder.content["models"]["stereo"] |= {"variants": "int8", "calibration": calibration}
        folder.save()
        assert facts_of(folder)["stereo"]["reference"] == "fp32_engine"
    with Path("build/libvolume.so").open("ab") as library:
        library.write(b"\0")
    assert "plugin library 0 changed" in folder.statuses()["stereo/int8/here"].reasons


def write_pair(top_k):
    models.write_model(models.extractor(top_k), "models/extractor.onnx")
    models.write_model(models.matcher(), "models/matcher.onnx")


def test_the_pair():
    write_pair(top_k=16)
    assert list(facts_of(recipe(PAIR))) == ["extractor", "matcher"]
    run_commands(PAIR)
    assert sorted(path.name for path in Path("engines").glob("*.plan")) == ["extractor.plan", "matcher.plan"]


def test_the_pair_with_an_output_that_depends_on_the_data(gpu_target):  # noqa: F811
    require("NonZero" in abilities(gpu_target.section).operators, "cannot build NonZero")
    write_pair(top_k=None)
    assert {facts["basis"] for facts in facts_of(recipe(PAIR, gpu_target.section)).values()} == {"measured"}


def write_tagger():
    models.write_model(models.token_classifier(), "ner.onnx")
    texts.write_tokenizer("tokenizer.json")
    Path("sentences.txt").write_text("Ada Lovelace met Bob.\nBob (in New York) met Ada.\nAda\n" * 4)


def test_the_transformer():
    write_tagger()
    accuracy = facts_of(recipe(TRANSFORMER))["ner"]
    assert (accuracy["data"], accuracy["samples"], accuracy["task"]["metric"]) == ("held_out", 3, "f1")
    run_commands(TRANSFORMER)
    assert record("ner.json")["profiles"][0]["input_ids"] == {
        "min": [1, 2],
        "opt": [1, 128],
        "max": [32, 512],
    }


def test_the_transformer_on_samples_of_every_length(gpu_target):  # noqa: F811
    require("-cublas_lt" not in gpu_target.section.get("tactic_sources", ()), "has no cuBLASLt for attention")
    write_tagger()
    Path("tokens").mkdir()
    for shape in [(1, 2), (1, 128), (3, 17), (32, 512)]:
        ids = np.random.default_rng(0).integers(0, 100, shape)
        np.savez(f"tokens/{shape[0]}x{shape[1]}.npz", input_ids=ids, attention_mask=np.ones_like(ids))
    folder = recipe(TRANSFORMER, gpu_target.section)
    folder.content["datasets"]["tokens"] = "tokens"
    folder.content["models"]["ner"]["validation"] = {"dataset": "tokens"}
    folder.save()
    accuracy = facts_of(folder)["ner"]
    assert (accuracy["basis"], accuracy["samples"]) == ("measured", 1 + 1 + 3 + 32)


def test_convert_starts_from_the_timing_cache_beside_the_engine(gpu_target):  # noqa: F811
    models.write_model(models.classifier(), "net.onnx")
    flags = [
        f"--{key.replace('_', '-')}={','.join(np.atleast_1d(value))}"
        for key, value in {**gpu_target.section, "precision": "fp32"}.items()
    ]
    for warm in (False, True):
        assert planforge("convert", "net.onnx", *flags).status == 0
        assert record("net.json")["warm"] == warm
    Path("net.timing.cache").write_bytes(Path("net.timing.cache").read_bytes()[:-40])
    output = planforge("convert", "net.onnx", *flags)
    assert (output.status, record("net.json")["warm"], "warning" in output.stderr) == (0, False, True)


@pytest.mark.parametrize("parts", [1, pytest.param(2, marks=pytest.mark.gpu)], ids=["build", "build and run"])
def test_the_library(parts):
    models.write_model(models.classifier(batch="batch"), "net.onnx")
    names = {}
    for block in blocks("workloads.md", "python", LIBRARY)[:parts]:
        exec(block.text, names)
    assert record("net.json")["profiles"][0]["images"]["max"][0] == 8
    assert parts == 1 or (names["logits"].shape, names["timing"].frames_per_second > 0) == ((8, 10), True)
