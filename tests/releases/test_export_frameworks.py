"""`export --format ultralytics` and `deepstream`. Neither runs here, so their files are read as they do."""

import json
from configparser import ConfigParser
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from planforge.datasets.settings import ImageSettings
from planforge.graph.metadata import YoloMetadata
from planforge.releases import draft
from planforge.releases.export import deepstream, ultralytics
from planforge.releases.export.frameworks import all_warnings, version_notes
from planforge.releases.export.vision import describe
from planforge.releases.ledger import Ledger
from planforge.releases.release import PluginFile
from planforge.releases.tasks import class_names_of
from planforge.runtime.errors import InputError
from planforge.runtime.files import sha256
from planforge.runtime.messages import ShapeRange, TensorSpec
from planforge.runtime.tensorrt.header import read_header
from tests.support import models
from tests.support.detectors import CLASSES, detector_project, square_detector
from tests.support.shipping import flip_byte, moved, release, shippable

YOLO = {"stride": "32", "names": str(dict(enumerate(CLASSES)))}
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
DETECT = {"type": "detect", "classes": list(CLASSES)}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = shippable(detector_project(tmp_path_factory.mktemp("export") / "p", ["fp32"], photos=4))
    folder.content["models"]["net"]["task"] = {"type": "detect", "confidence": 0.4, "iou": 0.5}
    folder.save()
    folder.build()
    return folder, release(folder)


@pytest.fixture
def squares(released, tmp_path):
    return moved(released[0], tmp_path / "p")


@pytest.fixture
def model(released):
    """Describes the released detector as if it had other tensors, settings or metadata."""
    folder, made = released

    def changed(shape=(1, 3, 64, 64), dtype="float32", name="images", outputs=None, image=None, **member):
        sizes = shape if isinstance(shape, ShapeRange) else ShapeRange(shape, shape, shape)
        specs = [TensorSpec(key, "float32", each) for key, each in (outputs or {"out": (1, 7, 84)}).items()]
        fields = {
            "inputs": (TensorSpec(name, dtype, sizes.opt),),
            "outputs": tuple(specs),
            "profiles": ({name: sizes},),
            "preprocessing": {name: {"resize": "letterbox"} if image is None else image},
            "classes": (),
            "metadata": {},
        }
        return describe(folder.planner(), "net", replace(made.models["net"], **fields | member))

    return changed


def export(folder, kind, out, reference="net"):
    return folder.run("export", reference, "--format", kind, "--out", out, "--json")


def prefix_of(path):
    data = path.read_bytes()
    return json.loads(data[4 : 4 + int.from_bytes(data[:4], "little", signed=True)])


def config_of(path):
    parser = ConfigParser(interpolation=None, comment_prefixes="#", delimiters="=")
    parser.read_string(path.read_text())
    return parser


def keys(model):
    config = deepstream.config(model)
    return config.properties | config.parsing.properties


def test_ultralytics_gets_the_very_plan_behind_its_prefix(squares, tmp_path):
    output, made = export(squares, "ultralytics", tmp_path / "out"), release(squares)
    (engine,) = (tmp_path / "out").iterdir()
    assert prefix_of(engine) == {
        "task": "detect",
        "stride": 32,
        "batch": 1,
        "imgsz": [64, 64],
        "channels": 3,
        "names": {"0": "red", "1": "green", "2": "blue"},
        "end2end": False,
        "args": {"batch": 1, "dynamic": False, "nms": False},
        "planforge_release": str(made),
    }
    assert (engine.name, sha256(engine, read_header(engine).offset)) == (
        "net.engine",
        made.models["net"].sha256,
    )
    assert "conf=0.4, iou=0.5, max_det=300" in output.json["notes"][0]
    (warning,) = output.json["warnings"]
    assert "cannot load TensorRT-RTX" in warning
    assert f"warning: {warning}" in " ".join(output.stderr.split())


def test_deepstream_gets_the_engine_its_labels_and_a_config(squares, tmp_path):
    output, out = export(squares, "deepstream", tmp_path / "out"), tmp_path / "out"
    assert {path.name for path in out.iterdir()} == {"net.engine", "labels.txt", "config_infer_net.txt"}
    config = config_of(out / "config_infer_net.txt")
    stated = config["property"]
    assert sha256(out / stated["model-engine-file"]) == release(squares).models["net"].sha256
    assert (out / stated["labelfile-path"]).read_text() == "red\ngreen\nblue\n"
    assert float(stated["net-scale-factor"]) == pytest.approx(1 / 255)
    assert dict(stated).items() >= {
        ("infer-dims", "3;64;64"),
        ("model-color-format", "0"),
        ("maintain-aspect-ratio", "1"),
        ("symmetric-padding", "1"),
        ("num-detected-classes", "3"),
        ("cluster-mode", "2"),
        ("parse-bbox-func-name", "NvDsInferParseYoloV11"),
    }
    assert dict(config["class-attrs-all"]) == {
        "pre-cluster-threshold": "0.4",
        "nms-iou-threshold": "0.5",
        "topk": "300",
    }
    rtx, padding = output.json["warnings"]
    assert ("cannot load TensorRT-RTX" in rtx, "`pad: 0`" in padding) == (True, True)


@pytest.mark.parametrize("kind", ["ultralytics", "deepstream"])
def test_an_exported_engine_is_traced_and_a_damaged_one_is_not_written(squares, tmp_path, kind):
    export(squares, kind, tmp_path / "out")
    (finding,) = squares.run("audit", tmp_path / "out", "--json").json["files"]
    assert (finding["verdict"], finding["lineage"]["onnx"]) == ("current", sha256(squares.path / "net.onnx"))
    made = release(squares)
    flip_byte(made.stored(squares.planner().store, "net.engine"))
    assert "damaged" in export(squares, kind, tmp_path / "again", str(made)).stderr
    assert list((tmp_path / "again").iterdir()) == []


@pytest.mark.parametrize("first", ["folder", "ultralytics", "deepstream"])
def test_another_exports_files_are_not_spoilt(squares, tmp_path, first):
    out = tmp_path / "out"
    export(squares, first, out)
    before = {path: sha256(path) for path in out.iterdir()}
    for second in {"ultralytics", "deepstream"} - {first}:
        assert "Give --out another folder" in " ".join(export(squares, second, out).stderr.split())
    assert export(squares, first, out).status == 0
    assert {path: sha256(path) for path in out.iterdir()} == before


@pytest.mark.parametrize("readers", [[], ["other"], ["net", "other"], ["net"]])
def test_only_the_models_own_labels_are_replaced(squares, tmp_path, readers):
    for name in readers:
        (tmp_path / f"config_infer_{name}.txt").write_text("[property]\nlabelfile-path=labels.txt\n")
    (tmp_path / "labels.txt").write_text("cat\n")
    status = export(squares, "deepstream", tmp_path).status
    expected = (0, "red\ngreen\nblue\n") if readers == ["net"] else (2, "cat\n")
    assert (status, (tmp_path / "labels.txt").read_text()) == expected


def test_with_no_task_the_released_models_metadata_counts(squares, tmp_path):
    net = squares.content["models"]["net"]
    del net["task"], net["inputs"], net["validation"]
    squares.save()
    onnx = square_detector()
    helper.set_model_props(onnx, YOLO | {"task": "detect", "license": "AGPL-3.0"})
    squares.write_model(onnx)
    squares.build()
    made = release(squares)
    squares.write_model(square_detector(names=("x", "y", "z")))
    export(squares, "ultralytics", tmp_path / "u", str(made))
    stated = prefix_of(tmp_path / "u" / "net.engine")
    assert (tuple(stated["names"].values()), stated["license"]) == (CLASSES, "AGPL-3.0")
    output = export(squares, "deepstream", tmp_path / "d", str(made))
    assert config_of(tmp_path / "d" / "config_infer_net.txt")["property"]["symmetric-padding"] == "1"
    assert "YOLO's preprocessing is assumed" in output.json["warnings"][1]

    # A release from before release.json held either.
    store, older = squares.planner().store, replace(made.models["net"], classes=(), metadata=None)
    assert describe(squares.planner(), "net", older).classes == CLASSES
    for digest in list(store.objects.digests()):
        store.objects.path(digest).unlink()
    lost = describe(squares.planner(), "net", older)
    assert (lost.classes, "put the released ONNX file back" in lost.warnings[0]) == ((), True)
    squares.write_model(onnx)
    assert describe(squares.planner(), "net", older).classes == CLASSES


@pytest.mark.parametrize("has_task", [True, False])
def test_class_names_go_from_the_metadata_into_release_json_as_text(squares, tmp_path, has_task):
    names = ['a;b "c"', "two\nlines", "猫's"]
    net = squares.content["models"]["net"]
    del net["validation"]
    if not has_task:
        del net["task"]
    squares.save()
    squares.write_model(square_detector(names=names))
    squares.build()
    for kind in ("folder", "ultralytics"):
        export(squares, kind, tmp_path / kind)
    record = json.loads((tmp_path / "folder" / "release.json").read_text())
    assert record["models"]["net"]["classes"] == names
    assert list(prefix_of(tmp_path / "ultralytics" / "net.engine")["names"].values()) == names


def test_a_release_without_the_new_fields_opens(squares):
    made, ledger = release(squares), Ledger(squares.planner().store)
    record = ledger.store.records.get(ledger.published[made.id].record)
    del record["models"]["net"]["classes"], record["models"]["net"]["metadata"]
    ledger.published[made.id] = replace(ledger.published[made.id], record=ledger.store.records.put(record))
    older = ledger.release(made.id).models["net"]
    assert (older.metadata, describe(squares.planner(), "net", older).classes) == (None, CLASSES)


def test_the_new_fields_are_no_part_of_the_id(squares, monkeypatch):
    made = release(squares)
    monkeypatch.setattr(draft, "class_names_of", lambda *_: ())
    monkeypatch.setattr(YoloMetadata, "descriptive", None)
    assert release(squares).id == made.id


def test_several_models_go_together_or_not_at_all(squares, tmp_path):
    onnx = models.classifier()
    onnx.graph.input[0].name = onnx.graph.node[0].input[0] = "pixels"
    squares.write_model(onnx, "kind.onnx")
    task = {"type": "classify", "classes": list("abcdefghij")}
    squares.content["models"]["kind"] = {"onnx": "kind.onnx", "task": task, "variants": ["fp32"]}
    squares.content["releases"] = {"both": {"models": ["net", "kind"]}}
    squares.save()
    squares.build()
    output = export(squares, "deepstream", tmp_path / "d", "both")
    configs = [config_of(tmp_path / "d" / name / f"config_infer_{name}.txt") for name in ("net", "kind")]
    assert [each["property"]["gie-unique-id"] for each in configs] == ["1", "2"]
    assert (tmp_path / "d" / "kind" / "labels.txt").read_text() == "a;b;c;d;e;f;g;h;i;j\n"
    assert any(each.startswith("kind: it was not judged by a task") for each in output.json["warnings"])

    output = export(squares, "ultralytics", tmp_path / "u", "both")
    assert (output.status, (tmp_path / "u").exists()) == (2, False)
    assert "kind: Ultralytics feeds an input named 'images'" in output.stderr
    assert "`models: [net]`" in output.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "input"}, "named 'images'"),
        ({"dtype": "uint8"}, "float32 or float16"),
        ({"shape": (1, 64, 64, 3)}, r"\[N, C, H, W\]"),
        ({"shape": (1, 128)}, "not a batch of pictures"),
        ({"inputs": (TensorSpec("a", "float32", (1,)),) * 2}, "has 2 inputs"),
        ({"image": {"color": "bgr"}}, "always feeds RGB"),
        ({"image": {"scale": 1}}, "always feeds RGB"),
        ({"image": IMAGENET}, "always feeds RGB"),
        ({"outputs": {"out": (1, 252, 8)}}, "its head is yolov5"),
        ({"outputs": {"out": (1, None, 6)}}, "depends on the picture"),
        ({"outputs": {"out": (1, 300, 6)}}, "Set `head`"),
        ({"outputs": {"out": (1, 7, 84), "map": (1, 3, 8, 8, 8)}}, "one output"),
        (
            {"outputs": {"out": (1, 300, 6)}, "task": {"type": "detect", "head": "yolov10"}},
            "how many classes",
        ),
        ({"outputs": {"out": (1, 8400, 6)}, "task": DETECT | {"head": "yolov10"}}, "without NMS"),
        ({"task": DETECT | {"decode": "gone.py:boxes"}}, "`decode` function"),
        ({"task": {"type": "segment"}}, "only its own models"),
        ({"task": {"type": "classify"}}, r"as \[N, classes\]"),
        ({"task": {"type": "classify", "classes": ["a"]}, "outputs": {"out": (1, 5)}}, "scores 5 classes"),
        ({"task": None, "outputs": {"out": (1, 512)}}, "Give it a `task`"),
        ({"task": None, "metadata": YOLO | {"task": "pose"}}, "kpt_shape"),
    ],
)
def test_ultralytics_refuses_what_it_would_get_wrong(model, change, message):
    with pytest.raises(InputError, match=message):
        ultralytics.metadata(model(**change))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"shape": (1, 1, 48, 80), "dtype": "float16"}, {"channels": 1, "imgsz": [48, 80], "stride": 16}),
        ({"image": {"resize": "letterbox", "scale": 1, "std": 255}, "dla_core": 0}, {"dla": 0}),
        ({"outputs": {"out": (1, 300, 6)}, "task": DETECT | {"head": "yolov10"}}, {"end2end": True}),
        (
            {"outputs": {"out": (1, 300, 6)}, "task": DETECT | {"head": "rtdetr"}, "image": {}},
            {"head": "RTDETRDecoder"},
        ),
        (
            {"outputs": {"out": (1, 300, 6)}, "metadata": YOLO | {"args": "{'nms': True, 'batch': 8}"}},
            {"args": {"batch": 1, "dynamic": False, "nms": True}},
        ),
        (
            {"task": None, "metadata": YOLO | {"task": "pose", "kpt_shape": "[17, 3]"}},
            {"task": "pose", "kpt_shape": [17, 3]},
        ),
        (
            {"task": None, "metadata": YOLO | {"task": "segment", "stride": "?"}},
            {"task": "segment", "stride": 32},
        ),
    ],
)
def test_the_prefix_describes_the_engine(model, change, expected):
    described = model(**change)
    assert ultralytics.metadata(described).items() >= expected.items()
    assert described.warnings == []


def test_a_dynamic_engine_is_called_at_its_best_size(model):
    dynamic = model(
        ShapeRange((1, 3, 32, 32), (2, 3, 64, 96), (4, 3, 128, 128)), outputs={"o": ("n", 7, None)}
    )
    entries = ultralytics.metadata(dynamic)
    assert entries["args"] == {"batch": 4, "dynamic": True, "nms": False}
    call = ultralytics.usage(dynamic, entries, Path("yolo/net.engine"))
    assert call.startswith("YOLO('yolo/net.engine').predict(source, imgsz=[64, 96], batch=2, rect=False")
    assert keys(dynamic).items() >= {("batch-size", 4), ("infer-dims", "3;64;96")}


@pytest.mark.parametrize(
    ("translate", "change", "message"),
    [
        (ultralytics.metadata, {"image": {}}, "Ultralytics uses `resize: letterbox`"),
        (ultralytics.metadata, {"image": {"resize": "letterbox", "pad": 0}}, "uses `pad: 114`"),
        (ultralytics.metadata, {"task": {"type": "detect"}}, "class0 to class2"),
        (ultralytics.metadata, {"task": None, "metadata": YOLO}, "detect is assumed"),
        (ultralytics.metadata, {"task": None, "metadata": YOLO, "outputs": {"o": (1, 3)}}, "logits"),
        (ultralytics.metadata, {"shape": (4, 3, 64, 64)}, "no fewer than 4"),
        (
            ultralytics.metadata,
            {"shape": (1, 3, 32, 64), "task": {"type": "classify"}, "outputs": {"o": (1, 3)}},
            "uses `resize: stretch`",
        ),
        (deepstream.config, {"task": None, "image": {}}, "default preprocessing is assumed"),
        (deepstream.config, {"image": {"resize": "crop"}}, "cannot cut out the centre"),
        (deepstream.config, {"task": {"type": "classify"}, "outputs": {"o": (1, 3, 1, 1)}}, "logits"),
        (
            deepstream.config,
            {"profiles": ({"images": ShapeRange(*[(1, 3, 64, 64)] * 3)},) * 2},
            "only the first",
        ),
    ],
)
def test_what_is_assumed_or_will_differ_is_said(model, translate, change, message):
    translate(described := model(**change))
    assert message in "\n".join(described.warnings)


@pytest.mark.parametrize(
    "image",
    [{"mean": IMAGENET["mean"], "std": 0.226}, {"scale": 1, "mean": 127.5, "std": [128] * 3, "color": "bgr"}],
)
def test_nvinfer_computes_the_releases_normalisation(model, image):
    stated, settings, pixels = keys(model(image=image)), ImageSettings(**image), np.array([0, 100, 255])
    theirs = float(stated["net-scale-factor"]) * (pixels - np.array(stated["offsets"].split(";"), float))
    assert theirs == pytest.approx((pixels / settings.scale - settings.mean) / settings.std)
    assert stated["model-color-format"] == ["rgb", "bgr"].index(settings.color)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": IMAGENET}, "one scale for all channels.*`std: 0.226`"),
        ({"image": {"color": "gray"}}, "gray picture"),
        ({"dtype": "float16"}, "feeds float32"),
    ],
)
def test_deepstream_refuses_what_it_cannot_feed(model, change, message):
    with pytest.raises(InputError, match=message):
        deepstream.config(model(**change))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (
            {"shape": (1, 48, 80, 1), "dla_core": 1},
            {"infer-dims": "1;48;80", "network-input-order": 1, "model-color-format": 2, "use-dla-core": 1},
        ),
        (
            {"image": {"resize": "letterbox_top_left", "interpolation": "cubic"}},
            {
                "maintain-aspect-ratio": 1,
                "symmetric-padding": 0,
                "scaling-filter": 2,
                "scaling-compute-hw": 1,
            },
        ),
        (
            {"outputs": {"o": (1, 300, 6)}, "task": DETECT | {"head": "yolov10"}},
            {"parse-bbox-func-name": "NvDsInferParseYolo", "cluster-mode": 4},
        ),
        ({"outputs": {"o": (1, 8400, 6)}, "task": DETECT | {"head": "yolov10"}}, {"cluster-mode": 2}),
        (
            {"outputs": {"o": (1, 252, 85)}, "task": {"type": "detect", "head": "yolov5"}},
            {"parse-bbox-func-name": "NvDsInferParseCustomYoloV7_cuda", "disable-output-host-copy": 1},
        ),
        (
            {"outputs": {"o": (1, 64, 64, 5)}, "task": {"type": "segment"}},
            {"network-type": 2, "num-detected-classes": 5, "segmentation-output-order": 1},
        ),
    ],
)
def test_the_config_describes_the_engine(model, change, expected):
    assert keys(model(**change)).items() >= expected.items()


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"outputs": {"o": (1, 252, 8)}}, "fixed to 80 classes"),
        ({"outputs": {"o": (1, 84, 8)}}, "the head yolox"),
        ({"outputs": {"map": (1, 3, 8, 8, 8), "o": (1, 7, 84)}}, "the first output"),
        ({"outputs": {"o": (1, 5, 16, 16)}, "task": {"type": "segment"}}, "at each pixel"),
        ({"outputs": {"a": (1, 5), "b": (1, 9)}, "task": {"type": "classify"}}, "only output"),
        ({"outputs": {"o": (1, 512)}, "task": None}, "no `task`"),
        ({"task": DETECT | {"decode": "gone.py:boxes"}}, "`decode` function"),
        ({"task": None, "metadata": YOLO | {"task": "pose"}}, "the task pose"),
    ],
)
def test_outputs_that_no_parser_reads_go_on_as_tensors(model, change, why):
    stated = keys(described := model(**change))
    assert (stated["network-type"], stated["output-tensor-meta"]) == (100, 1)
    assert why in described.warnings[-1]


def test_half_precision_outputs_are_not_parsed_as_floats(model):
    described = model()
    described.member = replace(described.member, outputs=(TensorSpec("out", "float16", (1, 7, 84)),))
    assert (keys(described)["network-type"], "is float16" in described.warnings[-1]) == (100, True)


def test_awkward_class_names_keep_their_numbers(model):
    names = ["a;b", "two\r\nlines", "", "é" * 64, '猫 "x" \\ #=']
    described = model(outputs={"o": (1, 9, 84)}, task={"type": "detect", "classes": names})
    assert list(ultralytics.metadata(described)["names"].values()) == names
    labels = deepstream.config(described).parsing.labels
    assert labels.splitlines() == ["a,b", "two  lines", "class2", "é" * 63, names[-1]]
    assert "'a;b' as 'a,b'" in described.warnings[-1]
    assert class_names_of(None, {"names": r"['\ud800']"}) == ("?",)


def test_what_loading_takes_is_said(model, released):
    made = released[1]
    made = replace(made, device=replace(made.device, runtime="tensorrt", tensorrt="10.3.0"))
    assert version_notes(made, "DeepStream") == ["Run DeepStream with TensorRT 10.3.0."]
    assert list(all_warnings(made, "DeepStream", [model()])) == []
    described = model(
        plugins=(PluginFile("net.plugin0.so", ("init_plugins",), "", False),),
        builder=replace(made.models["net"].builder, version_compatible=True),
    )
    host_code, preload, symbols = all_warnings(made, "DeepStream", [described])
    assert "`version_compatible`" in host_code
    assert "net.plugin0.so in LD_PRELOAD" in preload
    assert "does not call init_plugins" in symbols
