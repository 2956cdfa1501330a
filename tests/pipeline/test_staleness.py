"""What a change makes stale, and what it leaves alone. Engines are really built, by TensorRT-RTX."""

import os
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

from planforge.steps.convert import ConvertStep
from planforge.steps.engine import EngineStep
from planforge.targets import devices
from tests.support import models
from tests.support.projects import Folder

FP32, FP16, INT8 = (f"net/{variant}/desktop" for variant in ("fp32", "fp16", "int8"))


def stale(folder):
    return {name: status.reasons for name, status in folder.statuses().items() if status.state != "fresh"}


def actions(results):
    return {name: result.action for name, result in results.items()}


def test_a_copied_project_with_touched_files_has_nothing_due(built):
    for path in [built.file, built.path / "net.onnx", *(built.path / "images").iterdir()]:
        os.utime(path)
    assert [status.due for status in built.statuses().values()] == [[], [], []]
    assert set(actions(built.build()).values()) == {"reused"}


def test_renaming_a_model_its_file_and_its_dataset_rebuilds_nothing(built):
    (built.path / "net.onnx").rename(built.path / "other.onnx")
    model = built.content["models"]["net"] | {"onnx": "other.onnx", "calibration": {"dataset": "pictures"}}
    built.content |= {"models": {"renamed": model}, "datasets": {"pictures": "images"}}
    built.save()
    assert set(actions(built.build()).values()) == {"reused"}


def test_writing_out_a_default_changes_nothing(built):
    net = built.content["models"]["net"]
    net["calibration"]["method"] = "entropy"
    net |= {"sparsity": False, "inputs": {"images": {"shape": [1, 3, 32, 32], "image": {"color": "rgb"}}}}
    built.save()
    assert [status.due for status in built.statuses().values()] == [[], [], []]


def test_a_changed_calibration_image_stales_only_the_variants_that_read_it(built):
    first, second, *_ = sorted((built.path / "images").iterdir())
    shutil.copyfile(second, first)
    assert stale(built) == {name: ["dataset photos: 1 file changed"] for name in (FP16, INT8)}
    # FP16 reads the statistics only to find what would overflow, so its graph comes out the same.
    assert actions(built.build()) == {FP32: "reused", FP16: "reused", INT8: "built"}


def test_a_changed_held_out_image_has_engines_judged_again_but_not_built(built):
    first, *_, last = sorted((built.path / "images").iterdir())
    shutil.copyfile(first, last)
    status = built.statuses()[FP32]
    assert (status.state, status.verdict) == ("fresh", None)
    assert status.reasons == ["the accuracy check is due: dataset photos: 1 file changed"]
    assert {(result.action, result.status.verdict) for result in built.build().values()} == {
        ("reused", "pass")
    }


def test_ten_times_the_weights_under_the_same_names_never_reuse_the_cache(built):
    before = built.statuses()[INT8].current[ConvertStep].outputs["calibration_cache"]
    built.write_model(models.classifier(scale=10))
    assert stale(built) == {name: ["the ONNX file changed"] for name in (FP32, FP16, INT8)}
    result = built.build(variants=["int8"])[INT8]
    assert result.action == "built"
    assert result.status.current[ConvertStep].outputs["calibration_cache"] != before


def test_going_back_to_the_old_weights_reuses_the_old_engine(built):
    before = built.statuses()[FP32].engine
    built.write_model(models.classifier(seed=1))
    built.build(variants=["fp32"])
    built.write_model(models.classifier())
    result = built.build()[FP32]
    assert (result.action, result.status.engine.id, result.status.due) == ("reused", before.id, [])


def test_external_weights_are_found_from_another_folder_and_keyed(tmp_path, monkeypatch):
    folder = Folder(
        tmp_path / "project", {"models": {"net": {"onnx": "models/net.onnx", "variants": "fp32"}}}
    )
    folder.write_model(models.classifier(), "models/net.onnx", external=True)
    monkeypatch.chdir(tmp_path)
    assert actions(folder.build()) == {"net/fp32/local": "built"}
    models.write_model(models.classifier(seed=1), tmp_path / "net.onnx", external=True)
    shutil.copyfile(tmp_path / "net.onnx.data", folder.path / "models/net.onnx.data")
    assert stale(folder) == {"net/fp32/local": ["the external data net.onnx.data changed"]}


def test_a_builder_setting_stales_its_engine_and_names_itself(built):
    built.content["models"]["net"]["variants"] = {"fp32": None, "fp16": {"workspace": "1MiB"}, "int8": None}
    built.save()
    assert stale(built) == {FP16: ["workspace changed from unset to 1048576"]}
    assert [step.slot.kind for step in built.statuses()[FP16].due] == ["engine", "accuracy", "benchmark"]


def test_another_method_costs_no_second_pass_over_the_images(built):
    built.content["models"]["net"]["calibration"]["method"] = "minmax"
    built.save()
    assert stale(built) == {INT8: ["method changed from entropy to minmax"]}
    assert "statistics" not in [step.slot.kind for step in built.statuses()[INT8].due]


def test_other_preprocessing_stales_calibration_but_not_fp32(built):
    built.content["models"]["net"]["inputs"] = {"images": {"image": {"color": "bgr"}}}
    built.save()
    assert stale(built) == {
        name: ["inputs.images.image.color changed from rgb to bgr"] for name in (FP16, INT8)
    }


def test_a_new_recipe_stales_what_it_makes(built, monkeypatch):
    monkeypatch.setattr(EngineStep, "recipe", 2)
    assert stale(built)[FP32] == ["an upgrade of planforge changed how the engine is made"]


@pytest.fixture
def two_targets(built):
    built.content["targets"]["other"] = {"runtime": "rtx"}
    built.save()
    assert set(actions(built.build()).values()) == {"reused"}, "one fingerprint, so one engine"
    return built


def change_device(folder, monkeypatch, target, **changes):
    """What an upgrade does to a target's answer. TensorRT itself cannot be upgraded within a test."""
    probe = devices._probe

    def upgraded(worker, files):
        note = probe(worker, files)
        device = note.known.device
        power_mode = changes.pop("power_mode", None)
        device = replace(device, fingerprint=replace(device.fingerprint, **changes), power_mode=power_mode)
        return replace(note, known=replace(note.known, device=device))

    monkeypatch.setattr(devices, "_probe", upgraded)
    folder.planner().devices.refresh(target, afresh=True)


def test_a_changed_fingerprint_stales_only_its_target(two_targets, monkeypatch):
    change_device(two_targets, monkeypatch, "other", l4t="36.4.3")
    assert stale(two_targets) == {
        f"net/{variant}/other": ["device.l4t changed from unset to 36.4.3"]
        for variant in ("fp32", "fp16", "int8")
    }


def test_a_power_mode_stales_benchmarks_but_no_engine(two_targets, monkeypatch):
    change_device(two_targets, monkeypatch, "other", power_mode="15W")
    due = {str(step.slot) for status in two_targets.statuses().values() for step in status.due}
    assert due == {f"net/{variant}/benchmark for other" for variant in ("fp32", "fp16", "int8")}


def test_an_override_changes_one_targets_shape_and_keeps_the_shared_steps(two_targets):
    two_targets.content["models"]["net"]["overrides"] = {
        "other": {"variants": ["int8"], "inputs": {"images": {"shape": "1x3x48x48"}}}
    }
    two_targets.save()
    assert list(stale(two_targets)) == ["net/int8/other"]
    assert {step.slot.target for step in two_targets.statuses()["net/int8/other"].due} == {"other"}
    engine = two_targets.build()["net/int8/other"].status.engine
    assert engine.facts["inputs"][0]["shape"] == [1, 3, 48, 48]


def test_force_builds_again_only_what_was_chosen(built):
    before = {name: status.engine.id for name, status in built.statuses().items()}
    assert actions(built.build(force=True, variants=["fp16"])) == {FP16: "built"}
    after = built.statuses()
    assert [name for name in before if after[name].engine.id != before[name]] == [FP16]
    assert [status.due for status in after.values()] == [[], [], []]


def test_a_default_that_is_written_out_stales_nothing(built):
    image = {"mean": [0, 0, 0], "std": [1, 1, 1], "scale": 255}
    built.content["models"]["net"] |= {
        "inputs": {"images": {"image": image}},
        "tf32": True,
        "typing": "strong",
    }
    built.save()
    assert {result.action for result in built.build().values()} == {"reused"}


def test_an_upgrade_stales_only_what_its_fault_spoiled_and_says_so(project, monkeypatch):
    net = models.Builder()
    net.op("Softmax", net.input("x", [2, 4]), out="y")
    project.write_model(net.model(y=[2, 4]))
    project.content["models"]["net"] = {"onnx": "net.onnx", "variants": ["fp32", "fp16"]}
    project.save()
    with monkeypatch.context() as earlier:
        earlier.setattr("planforge.steps.core.revisions.of_graph", lambda *_: ())
        earlier.setattr("planforge.planning.runner.__version__", "0.1.0")
        project.build()
    assert stale(project) == {
        "net/fp16/desktop": [
            "an upgrade of planforge changed the graph: inputs that must stay exact are kept in FP32"
        ]
    }


@pytest.mark.parametrize(("dtype", "expected"), [(np.uint16, {INT8}), (np.uint8, set())])
def test_an_upgrade_stales_what_was_calibrated_on_pictures_cut_to_8_bits(
    project, monkeypatch, dtype, expected
):
    for path in (project.path / "images").iterdir():
        cv2.imwrite(str(path), cv2.imread(str(path)).astype(dtype))
    project.content["models"]["net"] |= {"inputs": {"images": {"image": {"scale": 1}}}, "variants": ["int8"]}
    project.content["models"]["net"]["accuracy"]["fallback"] = "none"
    project.save()
    with monkeypatch.context() as earlier:
        earlier.setattr("planforge.steps.core.revisions.of_samples", lambda *_: ())
        earlier.setattr("planforge.planning.runner.__version__", "0.1.0")
        project.build()
    assert set(stale(project)) == expected
