"""`image.in_engine` and `task.in_engine` through the pipeline, on TensorRT-RTX and on stand-ins."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from planforge.calibration.cache import CalibrationCache
from planforge.project.loader import load_project
from planforge.releases.deploy.compatibility import interface_changes
from planforge.releases.gates import GateError
from planforge.runtime.errors import InputError
from planforge.steps.convert import ConvertStep
from tests.runtime.conftest import world  # noqa: F401
from tests.support import models
from tests.support.detectors import square_detector, write_coco, write_squares
from tests.support.frames import colours, deployed, edited, in_this_process, passed, squares
from tests.support.shipping import release
from tests.support.standin.world import creator, on

PIXELS = {"images": {"image": {"in_engine": True}}}


def interface(status):
    facts = status.engine.facts
    return [(each["name"], each["dtype"], each["shape"]) for each in (*facts["inputs"], *facts["outputs"])]


def graph_of(folder, status, role="graph"):
    return folder.planner().store.objects.path(status.current[ConvertStep].outputs[role])


def refusal(folder):
    found = folder.run("status", "--json")
    return found.stdout + found.stderr


@pytest.mark.parametrize("variant", ["fp32", "fp16", "int8"])
def test_pixels_go_in_and_boxes_come_out_as_good_as_the_models(tmp_path, variant):
    folder = squares(tmp_path, variant=variant)
    status = passed(folder)
    assert interface(status) == [("images", "uint8", [1, 64, 64, 3]), ("detections", "float32", [1, 252, 6])]
    assert (status.engine.facts["precision"], status.accuracy.task.reference, status.accuracy.task.value) == (
        variant,
        1,
        1,
    )
    graph = onnx.shape_inference.infer_shapes(onnx.load(graph_of(folder, status))).graph
    added = {name for node in graph.node if "/in_engine/" in node.name for name in node.output}
    types = {each.type.tensor_type.elem_type for each in graph.value_info if each.name in added}
    assert types == {models.FLOAT, models.INT64}
    quantized = {node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    assert bool(quantized) == (variant == "int8")
    assert not any(name.startswith("detections/") for name in quantized)


def test_turning_them_on_keeps_the_calibration(tmp_path):
    folder = squares(tmp_path, False, False, "int8")
    plain = passed(folder).current[ConvertStep]
    edited(
        folder,
        task={"type": "detect", "in_engine": True},
        inputs={"images": {"image": {"resize": "letterbox", "in_engine": True}}},
    )
    assert "in_engine" in " ".join(folder.statuses()["net/int8/desktop"].reasons)
    folded = passed(folder).current[ConvertStep]
    assert (folded.parents, folded.outputs != plain.outputs) == (plain.parents, True)


def test_what_the_cut_before_nms_loses_counts_against_the_engine(tmp_path):
    folder = edited(squares(tmp_path), task={"type": "detect", "in_engine": True, "max_boxes": 3})
    model = square_detector()
    _, boxes, unused = model.graph.node[-1].input
    model.graph.node[-1].input[:] = [boxes] * 5 + [unused]
    folder.write_model(model)
    (result,) = folder.build().values()
    check = result.status.accuracy
    assert (check.verdict, check.task.reference) == ("fail", 1)
    assert f"best 3 boxes before NMS costs even the FP32 model {100 * check.task.drop:.1f}" in check.notes[-1]
    assert (
        passed(
            edited(folder, task={"type": "detect", "in_engine": True, "max_boxes": 15})
        ).accuracy.task.value
        == 1
    )


def test_with_no_samples_the_boxes_are_judged_by_decibels(tmp_path):
    check = passed(edited(squares(tmp_path), calibration=None, validation=None)).accuracy
    assert (check.data, check.snr_db > 40) == ("generated", True)


def test_arrays_and_expected_outputs_stay_the_models_own(tmp_path):

    folder, session = squares(tmp_path), onnxruntime.InferenceSession(square_detector().SerializeToString())
    images = np.zeros((1, 3, 64, 64), np.float32)
    images[0, 0, 16:32, 16:32] = 1
    for name, arrays in (
        ("arrays", {"images": images}),
        ("expected", {"output0": session.run(None, {"images": images})[0]}),
    ):
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "red.npz", **arrays)
    folder.content["datasets"]["val"] = {"path": "arrays"}
    check = passed(edited(folder, validation={"dataset": "val", "outputs": "expected"})).accuracy
    assert (check.reference, check.task.lost_boxes) == ("supplied", 0)


@on("8.5", "11.4")
@pytest.mark.parametrize("variant", ["fp16", "int8"])
def test_on_a_gpu_the_engine_itself_is_judged_and_timed_on_pixels(world, tmp_path, monkeypatch, variant):  # noqa: F811
    in_this_process(monkeypatch)
    status = passed(squares(tmp_path / "p", variant=variant))
    assert (status.accuracy.basis, status.accuracy.task.value) == ("measured", 1)
    assert (status.timing.shapes, status.timing.data) == ({"images": (1, 64, 64, 3)}, "samples")
    decoding = [each for each in world.network.layers if each.name.startswith("detections/in_engine/TopK")]
    assert [getattr(each.precision, "name", None) for each in decoding] == [
        None if world.network.strong else "FLOAT"
    ] * 2


@on("8.5")
@pytest.mark.parametrize("method", ["entropy", "tensorrt"])
def test_int8_from_a_cache_has_no_range_for_pixels_or_boxes(world, tmp_path, monkeypatch, method):  # noqa: F811
    in_this_process(monkeypatch)
    folder = squares(tmp_path / "p")
    variant = {"quantization": "cache", "accuracy": {"fallback": "none"}}
    edited(folder, variants={"int8": variant}, calibration={"dataset": "train", "method": method})
    ranges = CalibrationCache.read(graph_of(folder, passed(folder), "calibration_cache")).ranges
    assert not {"images", "output0", "detections"} & ranges.keys()
    if method == "tensorrt":
        assert (world.batches[0]["images"].shape, world.batches[0]["images"].dtype) == (
            (1, 3, 64, 64),
            np.float32,
        )
    else:
        assert "images/in_engine/Mul_output" in ranges
        assert folder.run("export", "net", "--format", "cache", "--out", tmp_path).status == 0
        assert "images" in CalibrationCache.read(tmp_path / "net.calibration.cache").ranges


@on("8.5")
def test_auto_races_its_candidates_on_pixels_and_the_winner_ships(world, tmp_path, monkeypatch):  # noqa: F811
    in_this_process(monkeypatch)
    folder = edited(squares(tmp_path / "p"), variants={"best": {"precision": "auto"}})
    entry = json.loads((deployed(folder) / "release.json").read_text())["models"]["net"]
    (engine,) = folder.run("status", "--json").json["engines"]
    assert len(engine["candidates"]) > 2
    assert all(each["verdict"] == "pass" and each["latency_ms"] for each in engine["candidates"])
    assert (entry["decodes"], entry["profiles"][0]["images"]["opt"]) == ("yolov8", [1, 64, 64, 3])


@on("10.3")
def test_a_graph_with_plugins_is_judged_against_an_engine_without_them(world, tmp_path, monkeypatch):  # noqa: F811
    in_this_process(monkeypatch)

    world.registered.append(creator("CostVolume"))
    folder, model = squares(tmp_path / "p"), square_detector()
    model.graph.node[-1].output[0] = "joined"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((1, 7, 84), np.float32), "zero"))
    model.graph.node.append(onnx.helper.make_node("CostVolume", ["joined", "zero"], ["output0"], "plugin"))
    folder.write_model(model)
    check = passed(edited(folder, calibration=None)).accuracy
    assert (check.reference, check.task.reference, check.task.value) == ("fp32_engine", 1, 1)


@on("11.4")
def test_shapes_are_given_as_the_model_has_them(world, tmp_path, monkeypatch):  # noqa: F811
    in_this_process(monkeypatch)
    folder = squares(tmp_path / "p")
    folder.content["datasets"].pop("val")
    folder.write_model(colours(pooled=True))
    timed = {"seconds": 0.001, "shapes": [{"images": [2, 3, 16, 16]}]}
    edited(
        folder,
        task=None,
        inputs=PIXELS,
        profiles={"batch": [1, 1, 4]},
        benchmark=timed,
        calibration=None,
        validation=None,
    )
    status = passed(folder)
    assert (status.timing.shapes, status.timing.data) == ({"images": (2, 16, 16, 3)}, "generated")
    assert interface(status)[0] == ("images", "uint8", ["batch", 16, 16, 3])


def test_a_release_says_what_changed_and_the_live_engine_is_scored_as_it_was_built(tmp_path):
    folder = squares(tmp_path)
    folder.content["releases"] = {"net": {"models": ["net"], "max_task_drop": 0.01}}
    folder.save()
    entry = json.loads((deployed(folder) / "release.json").read_text())["models"]["net"]
    assert (entry["decodes"], entry["task"]["in_engine"], entry["preprocessing"]["images"]["in_engine"]) == (
        "yolov8",
        True,
        True,
    )

    write_coco(tmp_path / "val.json", write_squares(tmp_path / "val", 8))
    edited(folder, task="detect", inputs={"images": {"image": {"resize": "letterbox"}}})
    folder.write_model(square_detector(order=(0, 2, 1)))
    folder.build()
    with pytest.raises(GateError, match="100"):
        release(folder)

    folder.write_model(square_detector())
    passed(folder)
    (against,) = folder.run("diff", "net", "--json").json["against"]
    assert "net: input images was uint8 [1, 64, 64, 3] and is float32 [1, 3, 64, 64]" in against["interface"]
    assert (against["models"][0]["samples_compared"], against["models"][0]["predictions"]) == (6, [])
    refused = folder.run("deploy", "net")
    assert (refused.status, "--allow-io-change" in refused.stdout + refused.stderr) == (1, True)
    assert "in_engine" not in json.dumps(
        [each.task | each.preprocessing for each in release(folder).models.values()]
    )


def test_boxes_that_come_to_need_nms_are_a_change_of_interface(tmp_path):
    passed(folder := squares(tmp_path))
    dense = release(folder)
    final = replace(dense, models={"net": replace(dense.models["net"], decodes="yolov10")})
    assert list(interface_changes(dense, final)) == []
    assert list(interface_changes(final, dense)) == [
        "net: its boxes now need NMS, since its head was yolov10 and is yolov8"
    ]


def test_exports_serve_it_or_refuse(tmp_path):
    def export(folder, kind):
        return folder.run("export", "net", "--format", kind, "--out", folder.path / kind)

    both, boxes = squares(tmp_path / "both"), squares(tmp_path / "boxes", pixels=False)
    passed(both), passed(boxes)
    assert export(both, "triton").status == export(boxes, "deepstream").status == 0
    config = (both.path / "triton/net/config.pbtxt").read_text()
    assert "TYPE_UINT8 dims: [1, 64, 64, 3]" in config
    assert '"detections" data_type: TYPE_FP32 dims: [1, 252, 6]' in config
    nvinfer = (boxes.path / "deepstream/config_infer_net.txt").read_text().splitlines()
    assert {"parse-bbox-func-name=NvDsInferParseYolo", "cluster-mode=2", "nms-iou-threshold=0.6"} <= set(
        nvinfer
    )
    assert "Remove that from its `image`" in export(both, "deepstream").stderr
    assert "Remove `in_engine`, or call it with planforge.Predictor" in export(boxes, "ultralytics").stderr


def test_a_dynamic_batch_stays_one_for_triton(tmp_path):
    folder = squares(tmp_path)
    folder.write_model(models.detector(batch="batch", classes=3))
    task = {"type": "detect", "head": "yolov8", "in_engine": True, "max_boxes": 10}
    passed(
        edited(
            folder,
            task=task,
            profiles={"batch": [1, 2, 4]},
            variants=["fp32"],
            calibration=None,
            validation=None,
        )
    )
    assert folder.run("export", "net", "--format", "triton", "--out", tmp_path / "out").status == 0
    config = (tmp_path / "out/net/config.pbtxt").read_text()
    assert all(part in config for part in ("max_batch_size: 4", "dims: [64, 64, 3]", "dims: [10, 6]"))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"type": "classify"}, "`in_engine` applies to detect"),
        ({"type": "detect", "decode": "head.py:boxes"}, "cannot run a `decode` function; remove `in_engine`"),
        ({"type": "detect", "max_boxes": 4000}, "at most 3840 boxes"),
    ],
)
def test_a_task_that_no_engine_can_decode_is_refused(tmp_path, task, message):
    with pytest.raises(InputError, match=message):
        load_project(edited(squares(tmp_path), task=task | {"in_engine": True}).file)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inputs": {"images": {"image": {"color": "gray", "in_engine": True}}}}, "does not repeat a gray"),
        ({"inputs": {"images": {"image": {"mean": [0.1, 0.2], "in_engine": True}}}}, "`mean` has 2 values"),
        ({"profiles": {"images[2]": [32, 64, 64]}}, "of one height and width"),
        ({"accuracy": {"outputs": {"output0": {"min_snr_db": 20}}}}, "Remove one of the two"),
    ],
)
def test_what_cannot_be_folded_is_refused_before_the_build(tmp_path, settings, message):
    assert message in refusal(edited(squares(tmp_path), **settings))


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        ([1, 8, 8, 3], onnx.TensorProto.UINT8, "already takes pixels"),
        ([3, 8, 8], models.FLOAT, "is for a batch of pictures"),
    ],
)
def test_an_input_that_is_no_batch_of_floats_is_refused(tmp_path, shape, dtype, message):
    net, folder = models.Builder(), squares(tmp_path)
    net.op("Cast", net.input("images", shape, dtype), to=models.FLOAT, out="y")
    folder.write_model(net.model(y=shape))
    assert message in refusal(edited(folder, task=None, inputs=PIXELS, validation=None))
