"""Bad input and failing steps: one clear message, the others go on, and nothing is lost."""

import shutil

import numpy as np
import pytest

from planforge.datasets.loader import Loader
from planforge.graph.io.files import load
from planforge.graph.session import Session
from planforge.planning.planner import Failures
from planforge.planning.watcher import Failure
from planforge.runtime.errors import InputError
from planforge.steps.accuracy import AccuracyStep
from planforge.steps.timing_cache import offer_timing_cache
from planforge.store.manifest import Slot
from planforge.store.store import Store
from tests.support import models
from tests.support.projects import Folder, snapshot

FP32, FP16, INT8 = (f"net/{variant}/desktop" for variant in ("fp32", "fp16", "int8"))


def missing_model(folder):
    (folder.path / "net.onnx").unlink()


def truncated_model(folder):
    data = (folder.path / "net.onnx").read_bytes()
    (folder.path / "net.onnx").write_bytes(data[: len(data) // 2])


def empty_folder(folder):
    shutil.rmtree(folder.path / "images")
    (folder.path / "images").mkdir()


def mistyped_folder(folder):
    folder.content["datasets"]["photos"]["path"] = "imagse"


def mistyped_cache(folder):
    folder.content["models"]["net"]["calibration"] = {"cache": "net.cahce"}


def no_calibration(folder):
    del folder.content["models"]["net"]["calibration"]


def dynamic_batch(folder):
    folder.write_model(models.classifier(batch="batch"))


def lacking_op(folder):
    folder.write_model(models.extractor())


def custom_op(folder):
    folder.write_model(models.stereo())
    folder.content["models"]["net"] = {"onnx": "net.onnx"}


def missing_plugin(folder):
    folder.content["models"]["net"]["plugins"] = [{"library": "libvolume.so"}]


def native_calibrator(folder):
    folder.content["models"]["net"] |= {
        "calibration": {"dataset": "photos", "method": "tensorrt"},
        "variants": "int8",
    }


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (missing_model, ["net.onnx does not exist", "correct its path"]),
        (truncated_model, ["net.onnx", "truncated"]),
        (empty_folder, ["dataset photos"]),
        (mistyped_folder, ["imagse"]),
        (mistyped_cache, ["net.cahce does not exist"]),
        (no_calibration, ["never calibrates on noise", "calibration: {dataset: NAME}"]),
        (dynamic_batch, ["batch has no range", "profiles: [{batch: [MIN, OPT, MAX]}]"]),
        (lacking_op, ["NonZero"]),
        (custom_op, ["CostVolume", "plugins"]),
        (missing_plugin, ["libvolume.so is in none of"]),
        (native_calibrator, ["own calibrator", "method: entropy"]),
    ],
)
def test_bad_input_gets_one_message_and_leaves_the_store_as_it_was(built, spoil, said):
    spoil(built)
    built.save()
    before = snapshot(built.path / ".planforge")
    output = built.run("build")
    assert output.status == 2
    assert output.stderr.count("error:") == 1
    assert [words for words in said if words not in output.stderr] == []
    assert snapshot(built.path / ".planforge") == before


def test_bad_input_makes_no_store(project):
    missing_model(project)
    assert project.run("build").status == 2
    assert not (project.path / ".planforge").exists()


def test_every_bad_input_is_named_at_once(project):
    project.content["models"] |= {"second": "absent.onnx", "third": "planforge.yaml"}
    project.save()
    with pytest.raises(InputError) as raised:
        project.build()
    assert [line.split(":")[0] for line in str(raised.value).splitlines()] == ["second", "third"]


def test_a_variant_that_the_target_cannot_build_fails_alone_and_is_remembered(built):
    built.content["models"]["net"]["variants"] = {"dla": {"precision": "fp16", "dla_core": 0}, "bf16": None}
    built.save()
    results = built.build()
    assert {name: result.action for name, result in results.items()} == {
        "net/dla/desktop": "failed",
        "net/bf16/desktop": "built",
    }
    status = built.statuses()["net/dla/desktop"]
    assert (status.state, status.failure.transient) == ("failed", False)
    assert "DLA" in status.reasons[0]


@pytest.mark.parametrize("transient", [False, True])
def test_a_failure_note_is_read_and_written_as_the_first_release_did(tmp_path, transient):
    store, slot = Store(tmp_path), Slot("prepared", "net")
    notes, failure = store.notes("failures"), Failure("it broke", 2, transient=transient)
    Failures(store).put(slot, "key", failure)
    stored = {"message": "it broke", "exit_status": 2, "passing": transient}
    assert notes.get(slot.note_name) == {"key": "key", "failure": stored}
    assert Failures(store).get(slot, "key") == failure


def test_a_missed_budget_fails_the_build_each_time_and_keeps_the_engine(built):
    built.content["models"]["net"]["accuracy"] = {"min_snr_db": 100, "fallback": "none"}
    built.save()
    for _ in range(2):
        result = built.build(variants=["int8"])[INT8]
        assert (result.status.state, result.status.verdict, result.exit_status) == ("fresh", "fail", 1)


def test_an_engine_with_every_layer_lifted_is_not_called_int8(built):
    built.content["models"]["net"]["accuracy"] = {"min_snr_db": 100}
    built.save()
    status = built.build(variants=["int8"])[INT8].status
    assert (status.verdict, status.engine.facts["precision"]) == ("pass", "fp32")


def test_a_worker_killed_for_memory_says_so_and_the_last_engine_stays(built, tmp_path):
    last = built.statuses()[FP32].engine
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "sys.addaudithook(lambda event, args: event == 'open' and os.path.exists(os.environ['KILL'])"
        " and str(args[0]).endswith('.engine') and os.kill(os.getpid(), 9))\n"
    )
    (tmp_path / "kill").touch()
    built.content["targets"]["desktop"]["env"] = {"PYTHONPATH": str(tmp_path), "KILL": str(tmp_path / "kill")}
    built.write_model(models.classifier(seed=1))
    built.save()
    result = built.build(variants=["fp32"])[FP32]
    assert (result.action, result.status.engine.id) == ("failed", last.id)
    assert "workspace" in result.failure.message
    assert built.planner().store.holds(last.outputs["engine"])
    (tmp_path / "kill").unlink()
    assert built.build(variants=["fp32"])[FP32].action == "built"


def test_a_loader_that_raises_halfway_stores_no_statistics(built, monkeypatch):
    def halfway(loader):
        yield next(loader.with_samples())[0]
        raise RuntimeError("the disk went away")

    monkeypatch.setattr(Loader, "__iter__", halfway)
    before = snapshot(built.path / ".planforge/objects")
    with pytest.raises(RuntimeError, match="went away"):
        built.build(force=True)
    assert snapshot(built.path / ".planforge/objects").keys() == before.keys()


def test_a_cache_from_another_model_is_refused_with_the_share_that_matches(built):
    (built.path / "other.cache").write_text(
        "TRT-8502-EntropyCalibration2\nimages: 3c010204\nelsewhere: 3c010204\n"
    )
    built.content["models"]["net"]["calibration"] = {"cache": "other.cache"}
    built.save()
    result = built.build(variants=["int8"])[INT8]
    assert (result.action, result.exit_status) == ("failed", 2)
    assert "(50%)" in result.failure.message


def test_a_damaged_timing_cache_is_a_warning_and_a_cold_build(built):
    planner = built.planner()
    slot = built.statuses()[FP32].engine.slot
    planner.store.heads.drop(slot.note_name)
    offer_timing_cache(planner.store, slot, b"a cache")
    (path,) = [path for path in planner.store.objects.folder.iterdir() if path.read_bytes() == b"a cache"]
    path.unlink()
    output = built.run("build", "--variant", "fp32", "--force", "--json")
    assert (output.status, output.engines[FP32]["action"]) == (0, "built")
    assert "this build starts cold" in output.stderr


def test_supplied_outputs_are_the_reference_and_the_result_says_so(tmp_path):
    net = {"onnx": "net.onnx", "variants": "fp32", "validation": {"dataset": "data", "outputs": "expected"}}
    folder = Folder(tmp_path, {"datasets": {"data": "data"}, "models": {"net": net}})
    folder.write_model(models.classifier())
    session = Session(load(tmp_path / "net.onnx"))
    for name in ("data", "expected"):
        (tmp_path / name).mkdir()
    for index in range(3):
        feed = {"images": np.random.default_rng(index).random((1, 3, 32, 32), np.float32)}
        np.savez(tmp_path / f"data/{index}.npz", **feed)
        np.savez(tmp_path / f"expected/{index}.npz", **session.run(feed))
    facts = folder.build()["net/fp32/local"].status.current[AccuracyStep].facts
    assert (facts["verdict"], facts["reference"], facts["data"]) == ("pass", "supplied", "validation")
    np.savez(tmp_path / "expected/1.npz", logits=np.ones(10, np.float32))
    assert folder.build()["net/fp32/local"].status.verdict == "fail"


def test_a_users_gate_is_keyed_by_its_code(built):
    built.content["models"]["net"]["accuracy"]["outputs"] = {"logits": {"function": "gate.py:check"}}
    built.save()
    for returned, verdict in ((True, "pass"), (False, "fail")):
        (built.path / "gate.py").write_text(f"def check(reference, candidate):\n    return {returned}\n")
        result = built.build(variants=["fp32"])[FP32]
        assert (result.action, result.status.verdict) == ("reused", verdict)
