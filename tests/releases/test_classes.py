"""A model's classes are paired with the labels by name, and are part of what its callers rely on."""

from dataclasses import replace

import pytest

from planforge.releases.deploy.compatibility import interface_changes
from tests.releases.test_retrain import gated, rebuilt, refusal
from tests.support.colours import colour_classifier, write_colours
from tests.support.detectors import CLASSES
from tests.support.projects import Folder
from tests.support.shipping import release, ship, shippable


def colour_project(path, folders=CLASSES):
    net = {
        "onnx": "net.onnx",
        "task": "classify",
        "inputs": {"x": {"image": {"color": "bgr"}}},
        "validation": {"dataset": "val"},
        "variants": ["fp32"],
        "benchmark": {"seconds": 0.05},
    }
    content = {
        "targets": {"desktop": {"runtime": "rtx"}},
        "datasets": {"val": {"path": "val"}},
        "models": {"net": net},
    }
    folder = gated(shippable(Folder(path, content)))
    folder.write_model(colour_classifier(CLASSES))
    write_colours(path / "val", folders, (3, 3, 3))
    return folder


@pytest.mark.parametrize("grows", [False, True])
def test_a_retrain_in_another_class_order_is_judged_by_name_and_changes_the_interface(
    tmp_path, host, runs, grows
):
    folder = colour_project(tmp_path / "colours")
    assert rebuilt(folder).status.accuracy.task.value == 1
    ship(folder)
    write_colours(folder.path / "val", CLASSES, (3, 3, 3 + grows))
    folder.write_model(colour_classifier(CLASSES, order=(1, 0, 2)))
    rebuilt(folder)
    assert "below the 100.0 of the live" in refusal(folder)
    folder.write_model(colour_classifier(("green", "red", "blue"), order=(1, 0, 2)))
    assert rebuilt(folder).status.accuracy.task.value == 1
    assert "classes are renumbered (green from 1 to 0, red from 0 to 1)" in ship(folder)[0].reason
    assert (ship(folder, allow_io_change=True)[0].result, len(runs)) == ("deployed", grows)


def test_folders_of_other_names_are_refused_until_their_order_is_given(tmp_path):
    folder = colour_project(tmp_path, ("rot", "gruen", "blau"))
    [failure] = rebuilt(folder, accuracy={"min_task": 0.5}).status.accuracy.failures
    assert "the dataset shares no class name with the model: it has blau, gruen, rot" in failure
    folder.content["datasets"]["val"]["classes"] = ["rot", "gruen", "blau"]
    assert rebuilt(folder).status.accuracy.task.value == 1


def test_folders_that_are_only_numbered_go_by_order(tmp_path):
    folder = colour_project(tmp_path, ("n01", "n02", "n03"))
    assert rebuilt(folder).status.accuracy.task.value == 1


def test_a_model_without_a_task_keeps_the_sorted_order(tmp_path):
    assert rebuilt(colour_project(tmp_path), task=None).status.accuracy.top1 == pytest.approx(1 / 3)


def test_only_classes_that_move_or_go_change_the_interface(ready):
    made = release(ready)

    def changes(*classes):
        members = (replace(made.models["net"], task=each and {"classes": each}) for each in classes)
        return list(interface_changes(*(replace(made, models={"net": each}) for each in members)))

    assert changes(["cat", "dog"], ["dog"]) == [
        "net: classes are removed or renamed (cat)",
        "net: classes are renumbered (dog from 1 to 0)",
    ]
    assert changes(3, ["cat", "dog"]) == ["net: it had 3 classes and has 2"]
    assert changes(["hot_dog", "N/A", "N/A"], ["Hot dog", "N/A", "N/A", "eel"]) == []
    assert changes(["LABEL_0"], ["cat"]) == changes(None, ["cat"]) == []


def test_a_model_without_a_task_is_held_to_the_classes_of_its_onnx_file(ready):
    made = release(ready)
    members = (replace(made.models["net"], classes=each) for each in (("cat", "dog"), ("dog", "cat")))
    (change,) = interface_changes(*(replace(made, models={"net": each}) for each in members))
    assert "classes are renumbered" in change
