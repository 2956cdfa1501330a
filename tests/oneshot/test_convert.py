import json
import subprocess
import sys
from pathlib import Path

import pytest

import planforge as library
from planforge.calibration.cache import CalibrationCache
from planforge.graph.io.files import read_signature
from planforge.oneshot.flags import plugin_sections
from tests.support import models
from tests.support.projects import planforge


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.write_model(models.classifier(), "net.onnx")


def record(name="net.json"):
    return json.loads(Path(name).read_text())


@pytest.mark.parametrize(
    ("flags", "precision"), [([], "fp16"), (["--fp32"], "fp32"), (["--precision", "BF16"], "bf16")]
)
def test_convert_builds_the_precision_asked_for_and_says_so(flags, precision):
    output = planforge("convert", "net.onnx", *flags)
    assert (output.status, record()["precision"]) == (0, precision)
    assert f"net.engine: {precision.upper()}" in output.stdout
    assert record()["engine_bytes"] == Path("net.engine").stat().st_size


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["net.onnx", "--fp16", "--fp32"], "Give it once"),
        (["net.onnx", "--precision", "int8"], "--calibration-cache"),
        (["net.onnx", "--precision", "int8", "--calibration-cache", "absent"], "absent does not exist"),
        (["net.onnx", "--precision", "int4"], "int4"),
        (["net.onnx", "net.onnx"], "would be overwritten"),
        (["net.onnx", "--calibration-cache", "any.cache"], "--precision int8"),
        (["net.onnx", "--register", "start"], "no plugin library"),
        (["net.onnx", "--workspace-gb", "inf"], "not a size"),
        (["net.onnx", "net.json"], "the engine's record"),
        (["net.onnx", "--max-batch", "8"], "batch size is fixed"),
        (["net.onnx", "--dim", "batch=1,2,4"], "no dynamic dimension 'batch'"),
        (["net.onnx", "--shape", "images=big"], "images=1x3x640x640"),
        (["--onnx-dir", "nowhere"], "no .onnx files"),
        ([], "Give either"),
    ],
)
def test_a_wrong_call_is_refused_and_writes_nothing(arguments, said, tmp_path):
    output = planforge("convert", *arguments)
    assert (output.status, said in output.stderr) == (2, True), output.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["net.onnx"]


def test_every_file_of_a_folder_is_checked_before_any_is_built():
    Path("z.onnx").write_bytes(Path("net.onnx").read_bytes()[:100])
    output = planforge("convert", "--onnx-dir", ".", "--output-dir", "out")
    assert (output.status, "z.onnx" in output.stderr) == (2, True)
    assert not Path("out/net.plan").exists()


def test_a_range_that_is_assumed_is_printed():
    models.write_model(models.matcher(), "matcher.onnx")
    output = planforge("convert", "matcher.onnx", "--dim", "count0=2,8,16")
    assert (output.status, "assumes --dim count1=1,512,2048" in output.stderr) == (0, True)
    assert record("matcher.json")["profiles"][0]["keypoints0"]["max"] == [1, 16, 2]


def test_token_models_get_their_customary_settings_and_external_weights_are_hashed():
    models.write_model(models.token_classifier(), "ner.onnx", external=True)
    assert (
        planforge("convert", "--onnx", "ner.onnx", "--output", "ner.engine", "--max-sequence", 64).status == 0
    )
    made = record("ner.json")
    assert made["profiles"][0]["input_ids"] == {"min": [1, 2], "opt": [1, 64], "max": [32, 64]}
    assert (made["optimization_level"], made["settings"]["tf32"], made["settings"]["aux_streams"]) == (
        3,
        False,
        0,
    )
    assert made["normalisation_layers"] > 0
    assert list(made["weights_sha256"]) == ["ner.onnx.data"]


def test_calibrate_names_what_it_skipped_and_the_version_that_it_assumed():
    models.write_images("images", 6)
    Path("images/cut.JPG").write_bytes(b"\xff\xd8\xff\xe0")
    call = ["calibrate", "--images-dir", "images", "--onnx", "net.onnx", "--output", "out/net.cache"]
    output = planforge(*call, "--no-fp16", "--softmax-fp32", "--workspace-gb", 4, "--input-size", 48)
    assert (output.status, "TRT-100300-EntropyCalibration2" in output.stdout) == (0, True)
    assert "6 samples, 1 skipped" in output.stdout
    assert all(words in output.stderr for words in ("cut.JPG", "assumes 10.3.0", "--engine"))
    output = planforge(
        *call, "--tensorrt-version", "8.5.2.2", "--method", "minmax", "--num-samples", 3, "--json"
    )
    assert (output.json["header"], "assumes" in output.stderr) == ("TRT-8502-MinMaxCalibration", False)
    assert CalibrationCache.read(Path("out/net.cache")).header == "TRT-8502-MinMaxCalibration"


def test_calibrate_can_build_the_engine_too():
    models.write_model(models.detector(), "net.onnx")
    models.write_images("images")
    call = ["--images-dir", "images", "--onnx", "net.onnx", "--output", "net.cache", "--engine", "net.plan"]
    output = planforge("calibrate", *call, "--no-fp16", "--softmax-fp32")
    assert (output.status, record()["precision"], record()["accuracy"]["data"]) == (0, "int8", "held_out")


def test_build_engine_raises_for_a_missed_budget_and_for_an_unknown_setting():
    with pytest.raises(library.PlanforgeError, match="misses its accuracy budget"):
        library.build_engine("net.onnx", accuracy={"min_snr_db": 150, "fallback": "none"})
    with pytest.raises(library.InputError, match="did you mean 'workspace'"):
        library.build_engine("net.onnx", worspace="1GiB")


@pytest.mark.needs("cc")
def test_a_plugin_library_and_its_registration_function_are_found_by_the_ops_name(tmp_path):
    models.write_model(models.stereo(), "stereo.onnx")
    Path("build").mkdir()
    source = "int registerCostVolumePlugin(void) { return 1; } int register_other(void) { return 1; }"
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", "build/libcost_volume.so"], input=source.encode(), check=True
    )
    assert plugin_sections(read_signature(Path("stereo.onnx")), (), ()) == [
        {"library": str(tmp_path / "build/libcost_volume.so"), "register": ["registerCostVolumePlugin"]}
    ]
    output = planforge("convert", "stereo.onnx")
    assert (output.status, "CostVolume" in output.stderr.partition("error:")[2]) == (2, True)


def test_a_registration_named_after_its_library_is_found():
    Path("libvolume.so").write_bytes(b"\0register_volume\0register_tm_clones\0")
    (plugin,) = plugin_sections(
        read_signature(models.write_model(models.stereo(), "stereo.onnx")), ["libvolume.so"], ()
    )
    assert plugin["register"] == ["register_volume"]


def test_importing_planforge_imports_nothing_heavy():
    code = "import sys, planforge; print(*{name.partition('.')[0] for name in sys.modules})"
    imported = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"dagster", "tensorrt", "tensorrt_rtx", "numpy", "pydantic"} & set(imported)


def test_no_output_lands_on_the_weights_or_on_another_output():
    models.write_model(models.classifier(), "big.onnx", external=True)
    (weights,) = read_signature(Path("big.onnx")).external_files
    assert "would be overwritten" in planforge("convert", "big.onnx", weights).stderr
    flags = ["--images-dir", models.write_images("images", 2), "--output", "out", "--engine", "out"]
    assert "written twice" in planforge("calibrate", "--onnx", "net.onnx", *flags).stderr


@pytest.mark.parametrize("flags", [["--dim", "N=1,2,4"], ["--shape", "images=1x3x32x32"]])
def test_a_batch_given_twice_is_refused(flags):
    models.write_model(models.classifier(batch="N"), "net.onnx")
    assert "given twice" in planforge("convert", "net.onnx", "--max-batch", "8", *flags).stderr


def test_a_picture_with_no_batch_is_preprocessed_as_asked():
    net = models.Builder()
    net.op("Relu", net.input("x", [3, 8, 8]), out="y")
    models.write_model(net.model(y=[3, 8, 8]), "net.onnx")
    flags = ["--images-dir", models.write_images("images", 2), "--output", "out", "--scale", "1"]
    assert planforge("calibrate", "--onnx", "net.onnx", *flags).status == 0
    assert CalibrationCache.read(Path("out")).ranges["x"] > 100


def test_a_layer_that_reads_an_fp16_input_is_quantized():
    net, half = models.Builder(), 10
    weights = net.weights(16, 3, 3, 3).astype("float16")
    net.op("Conv", net.input("x", [1, 3, 8, 8], half), weights, out="y")
    models.write_model(net.model(y=([1, 16, 6, 6], half)), "net.onnx")
    planforge("convert", "net.onnx", "--precision", "int8", "--images-dir", models.write_images("images", 8))
    assert record()["precision"] == "int8"
