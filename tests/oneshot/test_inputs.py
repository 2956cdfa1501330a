"""`convert` and `calibrate` on inputs that need describing, and on what they have to assume."""

import json
from pathlib import Path

import numpy as np
import pytest

from planforge.calibration.cache import CalibrationCache
from planforge.steps.accuracy import AccuracyStep
from planforge.steps.benchmark import BenchmarkStep
from tests.auto.conftest import track, world  # noqa: F401
from tests.support import models, oddities
from tests.support.gpus import gpu_target  # noqa: F401
from tests.support.projects import Folder, planforge
from tests.support.standin.world import on


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(model, *flags):
    return planforge("convert", models.write_model(model, "net.onnx"), *flags)


def record():
    return json.loads(Path("net.json").read_text())


def test_the_preprocessing_is_always_told_and_a_second_scaling_noticed():
    models.write_images("images", 4)
    net = models.Builder()
    net.conv(net.op("Div", net.input("x", [1, 3, 8, 8]), 255.0), 3, 4, out="y")
    assumed = convert(net.model(y=[1, 4, 8, 8]), "--images-dir", "images").stderr
    assert "assumed to be --color rgb --resize stretch --scale 255 --mean 0 --std 1" in assumed
    assert "likely wants --scale 1" in assumed
    given = planforge("convert", "net.onnx", "--images-dir", "images", "--scale", 1, "--color", "bgr").stderr
    assert ("is --color bgr --resize stretch --scale 1 " in given, "likely" in given) == (True, False)
    assert planforge("init", "net.onnx").status == 0
    assert "scale: 1," in Path("planforge.yaml").read_text()


@pytest.mark.parametrize(("flags", "peak"), [([], 64), (["--value", "orig_target_sizes=640,480"], 640)])
def test_a_second_input_gets_the_pictures_size_or_a_constant(flags, peak):
    models.write_images("images", 4, size=(48, 64))
    models.write_model(oddities.picture_and_size(), "net.onnx")
    paths = ["--onnx", "net.onnx", "--images-dir", "images", "--output", "net.cache", "--method", "minmax"]
    output = planforge("calibrate", *paths, *flags)
    assert ("assumes --value orig_target_sizes=image_size" in output.stderr) == (not flags)
    (cast,) = (
        amax for name, amax in CalibrationCache.read(Path("net.cache")).ranges.items() if "Cast" in name
    )
    assert cast == pytest.approx(peak)


def test_a_shape_tensor_builds_once_its_range_is_given():
    refused = convert(oddities.resized_to_input())
    assert (refused.status, "--value size=NUMBERS" in refused.stderr) == (2, True)
    assert planforge("convert", "net.onnx", "--value", "size=8,8:16,24:32,32").status == 0
    assert record()["profiles"][0]["size"]["values"] == {"min": [8, 8], "opt": [16, 24], "max": [32, 32]}


def test_a_least_size_may_be_zero():
    net = models.Builder()
    joined = net.op("Concat", net.input("past", [1, "before", 4]), net.input("x", [1, 1, 4]), axis=1)
    net.linear(joined, 4, 4, out="y")
    assert convert(net.model(y=[1, "after", 4]), "--dim", "before=0,4,8").status == 0
    assert record()["profiles"][0]["past"]["min"] == [1, 0, 4]


def test_a_guessed_range_is_narrowed_to_what_runs_and_guessed_values_steer_no_search():
    output = convert(oddities.voice())
    assert (output.status, record()["accuracy"]["verdict"]) == (0, "pass")
    assert "assumes --dim samples=64,512,2048" in output.stderr
    assert "No layers are searched for, since the values of 'sr' are a guess" in output.stderr
    assert "guess" not in planforge("convert", "net.onnx", "--value", "sr=8000").stderr


def test_guessed_dimensions_that_are_tied_keep_their_range():
    net = models.Builder()
    left, right = (net.input(name, [1, 3, f"{name}_h", f"{name}_w"]) for name in ("left", "right"))
    net.op("Concat", left, right, axis=1, out="y")
    assert convert(net.model(y=[1, 6, "h", "w"]), "--no-check").status == 0
    sizes = record()["profiles"][0]["left"]
    assert sizes["min"][2] < sizes["opt"][2] < sizes["max"][2]


def test_without_a_check_made_up_values_stop_nothing():
    net = models.Builder()
    net.op(
        "Gather",
        net.weights(3, 4),
        net.op("Add", net.input("x", [1, "n"], models.TensorProto.INT64), 7),
        out="y",
    )
    assert "pass --no-check" in convert(net.model(y=[1, "n", 4])).stderr
    assert planforge("convert", "net.onnx", "--no-check").status == 0


def test_a_pictures_size_leaves_the_batch_to_its_own_flags():
    net = models.Builder()
    net.conv(net.input("x", ["batch", 3, "h", "w"]), 3, 4, out="y")
    convert(net.model(y=["batch", 4, "h", "w"]), "--input-size", 32, "--opt-batch", 4, "--max-batch", 8)
    assert record()["profiles"][0]["x"] == {
        "min": [1, 3, 32, 32],
        "opt": [4, 3, 32, 32],
        "max": [8, 3, 32, 32],
    }


@pytest.mark.parametrize("value", [300, -1])
def test_a_value_outside_the_inputs_type_is_refused(value):
    net = models.Builder()
    net.op("Cast", net.input("gain", [1], models.TensorProto.UINT8), to=1, out="y")
    output = convert(net.model(y=[1]), "--value", f"gain={value}")
    assert (output.status, "from 0 to 255" in output.stderr) == (2, True)


def test_an_engine_is_kept_when_its_check_cannot_run_or_is_skipped():
    output = convert(oddities.voice(), "--dim", "samples=1,512,2048")
    assert (output.status, Path("net.engine").exists(), record()["accuracy"]["verdict"]) == (1, True, None)
    assert "was built, but could not be checked" in output.stderr
    output = planforge("convert", "net.onnx", "--dim", "samples=1,512,2048", "--no-check")
    assert (output.status, "Accuracy: not judged" in output.stdout) == (0, True)


def test_sizes_that_an_export_misnames_are_judged():
    assert convert(oddities.misnamed_sizes(), "--dim", "side=16,32,64").status == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--precision", "fp4"], "error: --precision: expected"),
        (["--images-dir", ".", "--color", "cmyk"], "error: --color: expected"),
        (["--images-dir", "nowhere"], "nowhere does not exist"),
        (["--scale", "0.5"], "error: pixels are divided by --scale"),
        (["--workspace-mb", "0.1"], "error: --workspace-mb:"),
        (["--value", "images=big"], "error: --value: expected numbers"),
        (["--shape", "images=1x3x64000x64000"], "above the limit of 2,147,483,647"),
    ],
)
def test_errors_name_flags(flags, message):
    models.write_images(".", 1)
    output = convert(models.classifier(size="side"), "--dim", "side=32", *flags)
    assert (output.status, message in output.stderr, "models." in output.stderr) == (2, True, False)


def test_a_parsers_error_does_not_blame_the_driver():
    output = convert(oddities.scatter("mul"))
    assert (output.status, "cannot parse" in output.stderr, "driver" in output.stderr) == (2, True, False)


ODDITIES = {
    "sequence": (oddities.unbound, {}),
    "bytes": (oddities.transposed_bytes, {}),
    "lengths": (oddities.lstm_with_lengths, {"lengths": {"value": [6, 4]}}),
    "scatter": (oddities.scatter, {}),
    "quantized": (oddities.quantized_elsewhere, {}),
    "shape tensor": (oddities.resized_to_input, {"size": {"value": {"min": 8, "opt": 16, "max": 32}}}),
}


@on("8.5", "10.3")
def test_a_model_with_a_shape_tensor_is_checked_and_timed(track):  # noqa: F811
    track.folder.write_model(oddities.filled_to_input())
    track.net.clear()
    track.net |= {"onnx": "net.onnx", "inputs": ODDITIES["shape tensor"][1], "benchmark": {"seconds": 0.001}}
    track.net["variants"] = {"best": {"precision": "fp32"}}
    result = track.build()
    assert (result.failure, result.status.verdict, result.status.state) == (None, "pass", "fresh")
    assert result.status.timing.shapes["size"] == (2,)

    store, engine = track.folder.planner().store, Path("net.engine")
    store.objects.copy_out(result.status.engine.outputs["engine"], engine)
    Path("samples").mkdir()
    np.savez("samples/one.npz", size=[9, 30], x=np.float32([5]))
    timed = planforge("bench", engine, "--samples", "samples", "--seconds", 0, "--json")
    assert timed.json["measurements"][0]["data"] == "samples"


@pytest.mark.parametrize("name", ODDITIES)
def test_odd_models_run_right_on_a_gpu(gpu_target, name):  # noqa: F811
    model, inputs = ODDITIES[name]
    net = {"onnx": "net.onnx", "inputs": inputs, "benchmark": {"seconds": 0.05}}
    folder = Folder(Path.cwd(), {"targets": {"here": gpu_target.section}, "models": {"net": net}})
    folder.write_model(model())
    if (
        name == "quantized"
        and "int8" not in folder.planner().devices.refresh("here").device.abilities.precisions
    ):
        pytest.skip("this target builds no INT8")
    (result,) = folder.build().values()
    assert result.failure is None
    accuracy = result.status.current[AccuracyStep].facts
    assert (accuracy["basis"], accuracy["failures"]) == ("measured", [])
    assert result.status.current[BenchmarkStep].facts["measurements"][0]["compute"]["p50"] > 0


def test_doctor_times_each_engine_on_a_gpu(gpu_target):  # noqa: F811
    folder = Folder(Path.cwd(), {"targets": {"here": gpu_target.section}, "models": {"net": "net.onnx"}})
    output = folder.run("doctor")
    assert (output.status, output.stdout.count("a query takes") >= 2) == (0, True), output.stdout
