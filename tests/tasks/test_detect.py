"""A detector's way through a build: its labels, its gates and what it says."""

import json

import numpy as np
import onnx_ir as ir
import pytest

from planforge.datasets.loader import Loader
from planforge.graph.session import Session
from planforge.steps.accuracy import AccuracyStep, verdict_of
from planforge.steps.convert import ConvertStep
from planforge.steps.run.comparisons import evaluator_for
from planforge.tasks.evaluator import Comparison
from tests.support import detectors
from tests.support.detectors import detector_project, square_detector
from tests.support.gpus import gpu_target  # noqa: F401

ENGINE = "net/fp16/desktop"
DECODE = """
import numpy as np

def boxes(outputs, size):
    assert size == (64, 64) and outputs["output0"].shape == (1, 7, 84)
    x, y, width, height, *scores = outputs["output0"][0]
    corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    return np.column_stack([*corners, np.max(scores, axis=0), np.argmax(scores, axis=0)])
"""


@pytest.fixture
def project(tmp_path):
    return detector_project(tmp_path)


def built(project, **net):
    """The only engine's JSON, after a change to the model's section."""
    project.content["models"]["net"].update(net)
    project.save()
    assert not [result.failure for result in project.build().values() if result.failure]
    [engine] = project.run("status", "--json").engines.values()
    return engine


def refusal(project, **net):
    project.content["models"]["net"].update(net)
    project.save()
    output = project.run("build")
    assert output.status
    return " ".join((output.stdout + output.stderr).split())


def verdict(project):
    [status] = project.statuses().values()
    return verdict_of(project.planner().store, status.current[AccuracyStep])


def test_a_detector_is_judged_by_map_on_its_labels(project):
    accuracy = built(project)["accuracy"]
    assert accuracy["verdict"] == "pass"
    assert accuracy["task"] == {
        "metric": "map",
        "against": "labels",
        "reference": 1.0,
        "value": 1.0,
        "drop": 0.0,
        "interval": [0.0, 0.0],
        "samples": 12,
        "lost_boxes": 0.0,
    }
    assert "12 photos are too few to tell" in accuracy["notes"][0]
    by_class = verdict(project).task.by_class
    assert [(each.name, each.support) for each in by_class] == [("red", 12), ("green", 12), ("blue", 12)]


@pytest.mark.parametrize("dataset", [{"path": "images/val", "labels": "labels/val"}, {"path": "data.yaml"}])
def test_yolo_labels_give_the_same_map_and_are_in_the_key(project, dataset):
    detectors.write_yolo(
        project.path / "labels/val", detectors.write_squares(project.path / "images/val", 12)
    )
    (project.path / "data.yaml").write_text("val: images/val\nnames: [red, green, blue]\n")
    project.content["datasets"]["val"] = dataset
    assert built(project)["accuracy"]["task"]["value"] == 1
    (project.path / "labels/val/0-003.txt").write_text("")
    assert "dataset val: its labels changed" in " ".join(project.statuses()[ENGINE].reasons)
    assert built(project)["accuracy"]["task"]["value"] < 1


@pytest.mark.parametrize(
    ("labels", "file", "title"),
    [
        ("val.json", "val.json", "validation labels val.json"),
        ("yolo", "yolo/0-003.txt", "validation labels of val/0-003.png"),
    ],
)
def test_lineage_knows_the_label_files(project, labels, file, title):
    detectors.write_yolo(project.path / "yolo", detectors.write_squares(project.path / "val", 12))
    project.content["datasets"]["val"]["labels"] = labels
    built(project)
    [trace] = project.run("lineage", project.path / file, "--json").json["files"]
    assert (trace["what"], [node["kind"] for node in trace["went_into"]]) == (title, ["accuracy"])
    assert project.run("revoke", project.path / file, "--reason", "mislabelled").status == 0
    assert "mislabelled" in refusal(project)


def test_a_batch_that_is_filled_up_counts_each_photo_once(tmp_path):
    task = built(detector_project(tmp_path, photos=7, batch=4))["accuracy"]["task"]
    assert (task["value"], task["samples"]) == (1, 7)


def test_a_large_set_is_compared_in_parts(project, monkeypatch):
    monkeypatch.setattr("planforge.steps.run.comparisons.FEEDS_AT_ONCE", 5)
    task = built(project)["accuracy"]["task"]
    assert (task["value"], task["samples"]) == (1, 12)


@pytest.mark.parametrize("batch", [1, 4])
def test_the_users_function_decodes_an_unknown_head(tmp_path, batch):
    project = detector_project(tmp_path, batch=batch)
    (tmp_path / "head.py").write_text(DECODE)
    task = {"type": "detect", "decode": "head.py:boxes"}
    assert built(project, task=task)["accuracy"]["task"]["value"] == 1
    (tmp_path / "head.py").write_text(DECODE.replace("[*corners,", "["))
    assert project.statuses()[ENGINE].reasons == ["the `decode` function's file changed"]
    assert "head.py:boxes returned the shape [84, 2]" in refusal(project)


def test_class_indices_without_names_are_paired_by_order_aloud_and_must_fit_the_labels(tmp_path):
    project = detector_project(tmp_path, names=())
    (head := tmp_path / "head.py").write_text(DECODE)
    task = {"type": "detect", "decode": "head.py:boxes"}
    assert (
        "paired by order with those of val.json: class 0 is red"
        in built(project, task=task)["accuracy"]["notes"][-1]
    )
    head.write_text(DECODE.replace("np.argmax(", "1 + np.argmax("))
    assert "gives class 3, but" in refusal(project)
    accuracy = built(project, task=task | {"classes": ["nothing", *detectors.CLASSES]})["accuracy"]
    assert (accuracy["task"]["value"], "by order" in str(accuracy["notes"])) == (1, False)
    head.write_text(DECODE.replace("np.argmax(", "np.max("))
    assert "which is not a whole number. Check the order of its columns" in refusal(project)


def test_a_number_of_classes_keeps_the_names_of_the_onnx_file(project):
    project.write_model(square_detector(order=(2, 1, 0), names=detectors.CLASSES[::-1]))
    assert built(project, task={"type": "detect", "classes": 3})["accuracy"]["task"]["value"] == 1


def test_label_files_without_a_picture_are_named(project):
    detectors.write_yolo(project.path / "yolo", detectors.write_squares(project.path / "val", 12))
    (project.path / "yolo/0-003.txt").rename(project.path / "yolo/0-003.png.txt")
    project.content["datasets"]["val"] |= {"labels": "yolo", "samples": 5}
    project.save()
    assert "no picture for 1 label file of yolo (0-003.png.txt)" in " ".join(
        project.run("build").stdout.split()
    )


def test_shuffled_classes_draw_a_warning_and_fail_min_task(project):
    project.write_model(square_detector(order=(1, 2, 0)))
    accuracy = built(project)["accuracy"]
    assert "the FP32 model itself scores only" in accuracy["warnings"][0]
    assert "estimate" in accuracy["warnings"][1]
    accuracy = built(project, accuracy={"min_task": 0.25})["accuracy"]
    assert accuracy["verdict"] == "fail"
    assert "below the 25.0 of `min_task`" in accuracy["failures"][0]


@pytest.mark.parametrize("labelled", [True, False])
def test_an_engine_that_loses_boxes_fails_in_points(tmp_path, labelled):
    project = detector_project(tmp_path, ["int8"], fragile=True)
    if not labelled:
        del project.content["datasets"]["val"]["labels"]
    accuracy = built(project, accuracy={"fallback": "none", "max_lost_boxes": 0.1})["accuracy"]
    task, failures = accuracy["task"], " ".join(accuracy["failures"])
    assert task["against"] == ("labels" if labelled else "reference")
    assert 0.3 < task["interval"][0] <= task["drop"] <= task["interval"][1]
    assert ("mAP fell by an estimated" in failures) != labelled
    assert "`max_task_drop` allows 1.00" in failures
    assert "36 of the FP32 model's 36 confident boxes are lost" in failures
    worst = verdict(project).task.worst[0]
    assert (worst.size, worst.missed, worst.candidate) == ((64, 128), 3, ())
    assert {box.name for box in worst.reference} == set(detectors.CLASSES)


@pytest.mark.parametrize("labelled", [True, False])
def test_the_search_lifts_the_layer_that_costs_map_and_never_reads_validation(tmp_path, labelled):
    project = detector_project(tmp_path, ["int8"], fragile=True)
    if labelled:
        detectors.write_yolo(tmp_path / "labels", detectors.write_squares(tmp_path / "train", 8, seed=1))
        project.content["datasets"]["train"]["labels"] = "labels"
    assert built(project)["accuracy"]["verdict"] == "pass"
    [status] = project.statuses().values()
    graph = status.current[ConvertStep]
    assert graph.facts["shares"]["int8"] > 0.9
    assert ("labels" in project.planner().store.records.get(graph.datasets["calibration"])) == labelled
    sources = project.run("lineage", status.engine.outputs["engine"]).stdout
    assert ("calibration labels, 8 files" in sources) == labelled
    detectors.write_coco(tmp_path / "val.json", detectors.write_squares(tmp_path / "val", 20))
    [status] = project.statuses().values()
    assert [step.kind for step in status.due] == ["accuracy"]


def test_a_search_decodes_the_fp32_models_boxes_only_once(project):
    model = project.planner().model("net")
    budget, data = model.engine("fp16", "desktop").budget, model.validation_data()[1]
    feed, samples = next(Loader(data.samples, budget.inputs).with_samples())
    outputs, memo = Session(ir.from_proto(square_detector())).run(feed), {}
    evaluator, blank = evaluator_for(model, budget, data), {name: each * 0 for name, each in outputs.items()}
    (first,) = evaluator.read(Comparison(feed, outputs, outputs, samples, memo=memo))
    (second,) = evaluator.read(Comparison(feed, blank, blank, samples, memo=memo))
    sides = (first.reference, second.reference, second.candidate)
    assert [len(side.above(0.25)) for side in sides] == [3, 3, 0]


def test_photos_that_the_labels_leave_out_are_counted(project):
    detectors.write_squares(project.path / "val", 2, seed=7)
    accuracy = built(project)["accuracy"]
    assert accuracy["task"]["samples"] == 12
    assert "mAP leaves out 2 of 14 photos, which val.json does not list" in " ".join(accuracy["notes"])


def test_expected_outputs_stand_for_the_fp32_model(project):
    planner, other = project.planner(), Session(ir.from_proto(square_detector(order=(0, 2, 1))))
    samples, inputs = planner.sources.dataset("val").samples, planner.model("net").own_layout.inputs
    (project.path / "expected").mkdir()
    for sample, feed in zip(samples, Loader(samples, inputs), strict=True):
        np.savez(project.path / "expected" / sample.name.removesuffix(".png"), **other.run(feed))
    task = built(project, validation={"dataset": "val", "outputs": "expected"})["accuracy"]["task"]
    assert (task["reference"], task["value"]) == (pytest.approx(1 / 3, abs=0.01), 1)


def test_gates_with_nothing_to_check_fail(project):
    del project.content["datasets"]["val"]["labels"]
    [failure] = built(project, accuracy={"min_task": 0.2})["accuracy"]["failures"]
    assert "`min_task` could not be checked: it needs labelled samples" in failure
    dark = {"images": {"image": {"scale": 1e6}}}
    failures = built(project, accuracy={"max_lost_boxes": 0.5}, inputs=dark)["accuracy"]["failures"]
    assert "`max_task_drop` could not be checked: the FP32 model finds nothing" in failures[0]
    assert "`max_lost_boxes` could not be checked" in failures[1]


def test_without_samples_the_precisions_own_gates_apply(project):
    engine = built(project, calibration=None, validation=None)
    assert (engine["accuracy"]["verdict"], engine["accuracy"]["task"]) == ("pass", None)
    assert "judged by decibels on generated inputs" in " ".join(project.run("status").stdout.split())
    [failure] = built(project, accuracy={"max_task_drop": 0.01})["accuracy"]["failures"]
    assert "`max_task_drop` could not be checked: it needs real samples" in failure


@pytest.mark.parametrize(
    ("net", "said"),
    [
        ({"task": None}, "labelled by COCO JSON, but the model names no task"),
        ({"task": "classify"}, "which suits the task detect"),
        ({"task": {"type": "detect", "head": "detr"}}, "Set `head` to one of: yolov8"),
        ({"task": {"type": "classify", "iou": 0.5}}, "`iou` applies to detect"),
        ({"task": None, "accuracy": {"min_task": 0.2}}, "`min_task` needs the model's `task`"),
        ({"accuracy": {"max_task_drop": 1}}, "1 is above 0.25. 0.01 is one point, so write 0.01"),
        ({"accuracy": {"max_task_drop": 0.5}}, "0.01 is one point, so write 0.005"),
        ({"accuracy": {"min_task": 25}}, "min_task: 25 is above 1. 0.01 is one point, so write 0.25"),
        ({"accuracy": {"max_lost_boxes": 5}}, "0.01 is one percent, so write 0.05"),
        ({"accuracy": {"min_task": -1}}, "greater than or equal to 0"),
        ({"accuracy": {"max_top1_drop": 0}}, "use `max_task_drop`"),
    ],
)
def test_a_task_that_does_not_fit_is_refused_before_any_build(project, net, said):
    assert said in refusal(project, **net)
    assert not list(project.path.glob(".planforge/objects/*"))


def test_labels_of_other_classes_are_refused_with_the_cause(project):
    labels = json.loads((project.path / "val.json").read_text())
    labels["categories"] = [{"id": at, "name": f"thing {at}"} for at in range(1, 9)]
    (project.path / "val.json").write_text(json.dumps(labels))
    assert "val.json shares no class name with the model" in refusal(project)
    project.write_model(square_detector(names=()))
    assert "has 8 categories with ids from 1 to 8, but the model has 3 classes" in refusal(project)


def test_a_users_class_scores_the_dataset_with_its_inputs_and_labels(project):
    (project.path / "checks.py").write_text("""
class Objects:
    count = 0

    def update(self, reference, candidate, labels, inputs):
        assert inputs["images"].shape == (1, 3, 64, 64)
        assert (labels[0][:, 2] - labels[0][:, 0] == 32).all()
        self.count += len(labels[0])

    def compute(self):
        return self.count
""")
    outputs = {"output0": {"function": "checks.py:Objects", "min_score": 37}}
    [failure] = built(project, accuracy={"outputs": outputs})["accuracy"]["failures"]
    assert failure == "output0: checks.py:Objects scored 36, below 37"
    del project.content["datasets"]["val"]["labels"]
    assert "asks for `labels`, but no sample has any" in built(project)["accuracy"]["failures"][0]


def test_a_gpu_measures_map_in_parts(gpu_target, project, monkeypatch):  # noqa: F811
    monkeypatch.setattr("planforge.steps.run.comparisons.FEEDS_AT_ONCE", 5)
    project.content["targets"]["desktop"] = dict(gpu_target.section)
    accuracy = built(project)["accuracy"]
    assert (accuracy["basis"], accuracy["task"]["value"], accuracy["task"]["samples"]) == ("measured", 1, 12)
