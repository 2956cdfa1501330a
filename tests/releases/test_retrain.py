"""A retrain is compared with what is live, on the same samples."""

import json
import time
from dataclasses import replace

import pytest

from planforge.assets.automation.ticks import deploy_request
from planforge.assets.names import UNPREFIXED
from planforge.datasets.loader import Loader
from planforge.graph.io.files import load
from planforge.graph.session import Session
from planforge.releases.gates import GateError
from planforge.releases.ledger import Entry, Ledger
from planforge.runtime.messages import Job
from planforge.scheduling.agenda import due_deployments
from planforge.steps.accuracy import AccuracyStep
from planforge.targets.worker import Worker
from tests.releases.test_assets import instance, run  # noqa: F401
from tests.runtime.conftest import world  # noqa: F401
from tests.support import models, shipping, texts
from tests.support.detectors import detector_project, square_detector, write_coco, write_squares
from tests.support.projects import Folder
from tests.support.shipping import back, live, release, ship
from tests.support.standin.world import on

SWAPPED, SHUFFLED = (0, 2, 1), (1, 2, 0)
DECODE = """
import numpy as np

def boxes(outputs, size):
    rows = outputs["output0"][0].T
    centre, half = rows[:, :2], rows[:, 2:4] / 2
    return np.column_stack([centre - half, centre + half, rows[:, 4:].max(1), rows[:, 4:].argmax(1)])
"""


@pytest.fixture(scope="session")
def _detector_once(tmp_path_factory):
    folder = shipping.shippable(detector_project(tmp_path_factory.mktemp("detector"), ["fp32"], photos=6))
    folder.build()
    return folder


@pytest.fixture
def detector(_detector_once, host, tmp_path):
    """Built, with an mAP of 100, and not yet deployed."""
    return gated(_detector_once.copy(tmp_path / "detector"))


def gated(folder, limit=0.01):
    folder.content["releases"] = {"net": {"models": ["net"], "max_task_drop": limit}}
    folder.save()
    return folder


def rebuilt(folder, **settings):
    net = folder.content["models"]["net"] | settings
    folder.content["models"]["net"] = {key: value for key, value in net.items() if value is not None}
    folder.save()
    (result,) = folder.build().values()
    assert result.failure is None
    return result


def retrain(folder, order=(0, 1, 2), version=2, **settings):
    model = square_detector(order)
    model.graph.node[0].name += f"_v{version}"
    folder.write_model(model)
    return rebuilt(folder, **settings)


def grow(folder):
    write_coco(folder.path / "val.json", write_squares(folder.path / "val", 9))


def refusal(folder, reference="net"):
    with pytest.raises(GateError) as caught:
        release(folder, reference)
    return str(caught.value)


def test_min_task_refuses_even_a_first_release(detector):
    retrain(detector, SHUFFLED, accuracy={"min_task": 0.5})
    assert "below the 50.0 of `min_task`" in refusal(detector)


def test_deploy_repeats_the_warnings_of_the_verdict(detector):
    retrain(detector, SHUFFLED)
    for reference in ("net", f"net@{release(detector).id}"):
        told = " ".join(detector.run("deploy", reference).stderr.split())
        assert told.count("net: the FP32 model itself scores only 0.00 mAP") == 1


@pytest.mark.parametrize(("limit", "warns"), [(0.25, False), (1, True)])
def test_a_release_gate_in_points_draws_a_warning(detector, limit, warns):
    output = gated(detector, limit).run("release", "net")
    assert (output.status, "0.01 is one point" in " ".join(output.stderr.split())) == (0, warns)


def test_a_worse_retrain_is_refused_in_points_without_running_the_live_model(detector, runs):
    (first,) = ship(detector)
    assert retrain(detector, SWAPPED).status.verdict == "pass"
    assert refusal(detector).endswith(
        f"its mAP is 33.3, 66.7 points below the 100.0 of the live net@{first.release}; "
        "the release's `max_task_drop` allows 1.00"
    )
    retrain(detector)
    assert (ship(detector)[0].result, runs) == ("deployed", [])


def test_a_release_that_never_went_live_is_not_the_measure(detector):
    ship(detector)
    retrain(detector, SWAPPED)
    release(gated(detector, None))
    assert "below the 100.0 of the live" in refusal(gated(detector))
    retrain(detector, SWAPPED, version=3)
    assert "below the 100.0 of the live" in refusal(detector)


def test_after_a_rollback_the_measure_is_what_came_back(detector):
    retrain(detector, SWAPPED)
    ship(detector)
    retrain(detector, version=3)
    ship(detector)
    retrain(detector, SWAPPED, version=4)
    assert "below the 100.0" in refusal(detector)
    assert back(detector)[0].result == "rolled_back"
    assert ship(detector)[0].result == "deployed"


def test_each_of_the_targets_hosts_counts_and_no_other(detector):
    ledger, good = Ledger(detector.planner().store), release(detector)
    retrain(detector, SWAPPED)
    weak = release(gated(detector, None))
    for host, made in (("canary", weak), ("robot", good)):
        ledger.append(Entry("deploy", "done", "net", "desktop", made.id, host=host, folder="deployed"))
    retrain(gated(detector), SWAPPED, version=3)
    assert f"of the live {good}" in refusal(shipping.shippable(detector, hosts=["canary", "robot"]))
    assert release(shipping.shippable(detector, hosts=["canary"])).id != weak.id


def test_with_nothing_live_the_last_release_is_the_measure(detector):
    release(detector)
    retrain(detector, SWAPPED)
    assert "below the 100.0 of the last release net@" in refusal(detector)


def test_an_estimate_cannot_clear_a_retrain(detector):
    del detector.content["datasets"]["val"]["labels"]
    rebuilt(detector)
    assert (
        "will refuse the next release, since its mAP is an estimate" in detector.run("deploy", "net").stderr
    )
    retrain(detector, SHUFFLED)
    assert "cannot show that a retrain is worse; label the validation set" in refusal(detector)


def test_on_a_changed_set_the_live_model_is_run_once_and_is_on_record(detector, runs):
    ship(detector)
    grow(detector)
    retrain(detector, SWAPPED)
    assert detector.run("gc").status == 0
    assert "on today's validation set; the release's" in refusal(detector)
    retrain(detector, version=3)
    output = detector.run("deploy", "net")
    assert (output.status, len(runs)) == (0, 1)
    assert "simulated on today's validation set, where its mAP is 100.0" in " ".join(output.stderr.split())
    assert "rescore for desktop: 100.0 mAP" in detector.run("lineage", detector.path / "val/0-008.png").stdout
    assert detector.run("verify", "--json").json["problems"] == []
    assert shipping.verdicts(detector) == ["current"]


def test_a_live_int8_graph_is_simulated_and_still_has_its_exporters_metadata(detector, runs):
    rebuilt(detector, variants=["int8"])
    ship(detector)
    grow(detector)
    retrain(detector, SWAPPED, variants=["fp32"])
    assert "below the 100.0 of the live" in refusal(detector)
    graph = detector.planner().store.objects.path(runs[0].config.runs["graph"])
    assert "red" in load(graph).metadata_props["names"]


def test_the_same_model_needs_no_comparison_on_a_changed_set(detector, runs):
    ship(detector)
    grow(detector)
    rebuilt(detector)
    assert (ship(detector)[0].result, runs) == ("unchanged", [])


def test_the_live_model_keeps_its_own_preprocessing_and_classes(detector):
    ship(detector)
    grow(detector)
    bgr = {"images": {"image": {"resize": "letterbox", "color": "bgr"}}}
    rebuilt(detector, inputs=bgr)  # the very same engine, fed wrongly
    assert "below the 100.0 of the live" in refusal(detector)
    rebuilt(detector, task={"type": "detect", "classes": ["blue", "green", "red"]})
    assert "where its mAP is 100.0" in " ".join(detector.run("deploy", "net").stderr.split())


def test_a_live_model_that_named_no_task_is_read_by_todays(detector):
    labels = detector.content["datasets"]["val"].pop("labels")
    rebuilt(detector, task=None)
    ship(detector)
    detector.content["datasets"]["val"]["labels"] = labels
    retrain(detector, SWAPPED, task="detect")
    assert "66.7 points below the 100.0 of the live" in refusal(detector)


def test_a_live_graph_with_plugins_cannot_be_simulated(detector):
    check = detector.statuses()["net/fp32/desktop"].current[AccuracyStep]
    detector.planner().store.commit(replace(check, settings=check.settings | {"runs_on_cpu": False}))
    ship(detector)
    grow(detector)
    retrain(detector)
    assert "its graph has plugins, and the target has no GPU" in refusal(detector)


def test_a_live_model_whose_graph_was_freed_refuses_with_the_remedy(detector):
    ship(gated(detector, None))
    grow(detector)
    retrain(detector)
    detector.run("gc")
    told = refusal(gated(detector))
    assert ("the store does not have its graph" in told, "remove the gate for this one" in told) == (
        True,
        True,
    )


def test_the_live_model_needs_the_decode_function_that_it_had(detector):
    (function := detector.path / "head.py").write_text(DECODE)
    rebuilt(detector, task={"type": "detect", "decode": "head.py:boxes"})
    ship(detector)
    grow(detector)
    retrain(detector, SWAPPED, task="detect")
    function.write_text(DECODE.replace("argmax", "argmin"))
    assert "`decode` function head.py:boxes has changed or is gone" in refusal(detector)
    function.write_text(DECODE)
    assert "66.7 points below the 100.0" in refusal(detector)


def test_labels_on_which_the_live_model_collapses_prove_nothing(detector):
    ship(detector)
    labels = json.loads((detector.path / "val.json").read_text())
    for box in labels["annotations"]:
        box["category_id"] = (box["category_id"] + 2) % 6
    (detector.path / "val.json").write_text(json.dumps(labels))
    retrain(detector)
    assert "today's labels do not fit it: it scores only 0.00 mAP" in refusal(detector)


@on("10.3")
def test_with_a_gpu_the_live_engine_itself_is_run(world, tmp_path, monkeypatch, runs):  # noqa: F811
    monkeypatch.setattr(Worker, "call", lambda worker, request, out: request.run(Job("tensorrt", 0, out)))
    folder = detector_project(tmp_path / "project", ["fp32"], photos=6)
    rebuilt(folder, benchmark={"seconds": 0.001})
    release(folder)
    grow(folder)
    retrain(folder, SWAPPED)
    assert folder.run("gc").status == 0
    assert "66.7 points below the 100.0" in refusal(gated(folder))
    assert [step.config.measured for step in runs] == [True]


def test_the_daemon_leaves_running_the_live_model_to_the_deployment(detector, runs, instance):  # noqa: F811
    def due():
        return list(due_deployments(detector.planner(), time.time()))

    (first,) = ship(shipping.shippable(detector, auto_deploy=True))
    grow(detector)
    retrain(detector, SWAPPED)
    (deployment,) = due()
    assert runs == []
    result = run(detector, instance, deploy_request(detector.planner().project, UNPREFIXED, deployment))
    assert "66.7 points below" in result.get_step_failure_events()[0].step_failure_data.error.message
    assert (due(), live(detector).resolve().name) == ([], first.release)
    retrain(detector, version=3)
    assert run(detector, instance, deploy_request(detector.planner().project, UNPREFIXED, *due())).success
    assert len(runs) == 1


@pytest.fixture
def classifier(ready):
    """It names no task. Each picture's label is the model's own answer."""
    model = ready.planner().model("net")
    samples, session = model.sources.dataset("photos").samples, Session(load(ready.path / "net.onnx"))
    answers = (session.run(feed)["logits"].argmax() for feed in Loader(samples, model.own_layout.inputs))
    ready.labels = {sample.name: answer for sample, answer in zip(samples, answers, strict=True)}
    ready.content["datasets"]["labelled"] = "labels.txt"
    label(ready, list(ready.labels.items())[:8])
    rebuilt(gated(ready), validation={"dataset": "labelled"}, variants=["fp32"])
    return ready


def label(folder, pairs):
    (folder.path / "labels.txt").write_text("".join(f"images/{name} {index}\n" for name, index in pairs))


def test_a_classifier_is_compared_by_top1_even_with_a_result_from_before_tasks(classifier, runs):
    check = classifier.statuses()["net/fp32/desktop"].current[AccuracyStep]
    facts = {name: value for name, value in check.facts.items() if name != "task"}
    classifier.planner().store.commit(replace(check, facts=facts))
    ship(classifier)
    classifier.write_model(models.classifier(seed=3))
    rebuilt(classifier)
    assert ("its top-1 is" in refusal(classifier), runs) == (True, [])
    label(classifier, classifier.labels.items())
    rebuilt(classifier)
    assert "below the 100.0 of the live" in refusal(classifier)
    assert len(runs) == 1


def test_a_live_classifier_is_not_scored_on_classes_that_it_lacks_or_numbers_otherwise(classifier):
    ship(classifier)
    classifier.write_model(models.classifier(seed=3, classes=12))
    label(classifier, [*list(classifier.labels.items())[:8], ("0011.png", 11)])
    rebuilt(classifier)
    assert "do not fit it: the labels go up to 11" in refusal(classifier)
    label(classifier, [(name, (index + 5) % 10) for name, index in classifier.labels.items()])
    rebuilt(classifier)
    assert "they number the classes differently" in refusal(classifier)


def test_a_tagger_is_compared_by_f1_and_only_with_its_own_tokenizer(tmp_path, host):
    net = {
        "onnx": "net.onnx",
        "task": {"type": "tokens", "classes": texts.TAGS},
        "profiles": [{"batch": [1, 1, 4], "sequence": [2, 8, 32]}],
        "validation": {"dataset": "text"},
        "benchmark": {"seconds": 0.05},
        "variants": ["fp32"],
    }
    text = {"path": "valid.conll", "tokenizer": "tokenizer.json"}
    content = {"targets": {"desktop": {"runtime": "rtx"}}, "datasets": {"text": text}, "models": {"net": net}}
    folder = gated(shipping.shippable(Folder(tmp_path / "tagger", content)))
    folder.write_model(texts.tagger())
    tokenizer = texts.write_tokenizer(folder.path / "tokenizer.json")
    (folder.path / "valid.conll").write_text(texts.CONLL)
    rebuilt(folder)
    ship(folder)
    (folder.path / "valid.conll").write_text(texts.CONLL * 2)
    rebuilt(folder, task={"type": "tokens", "classes": ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]})
    assert "its F1 is 0.00, 100.0 points below the 100.0 of the live" in refusal(folder)
    texts.write_tokenizer(tokenizer, decoder={"type": "WordPiece", "prefix": "##", "cleanup": True})
    rebuilt(folder)
    assert "today's `tokenizer` is not its own" in refusal(folder)


def test_a_release_carries_its_task_and_the_figures(detector):
    ship(detector)
    member = json.loads((live(detector) / "release.json").read_text())["models"]["net"]
    assert member["task"].items() >= {"classes": ["red", "green", "blue"], "confidence": 0.25}.items()
    assert member["accuracy"]["task"].items() >= {"metric": "map", "against": "labels", "value": 1}.items()
    rebuilt(detector, task={"type": "detect", "confidence": 0.5})
    assert release(detector).models["net"].task["confidence"] == 0.5


def held_to(folder, reference, **settings):
    """What today's gates hold against an earlier release, with nothing built since."""
    folder.content["models"]["net"] |= settings
    folder.save()
    try:
        release(folder, reference)
    except GateError as error:
        return str(error)
    return ""


def test_an_earlier_release_is_held_to_todays_task_gates(detector):
    retrain(detector, SWAPPED)
    reference = f"net@{ship(detector)[0].release}"
    assert held_to(detector, reference, accuracy={"min_task": 0.3, "max_lost_boxes": 0}) == ""
    stricter = {"type": "detect", "confidence": 0.9}
    assert "`max_lost_boxes` could not be checked" in held_to(detector, reference, task=stricter)
    assert "below the 50.0 of `min_task`" in held_to(detector, reference, accuracy={"min_task": 0.5})
    assert "`min_task`" in shipping.audit(detector)[0].reasons[-1]


@pytest.mark.parametrize("gate", ["min_task", "max_task_drop", "max_lost_boxes"])
def test_naming_a_task_fails_no_earlier_release_but_a_gate_on_it_does(detector, gate):
    del detector.content["datasets"]["val"]["labels"]
    rebuilt(detector, task=None)
    reference = f"net@{ship(detector)[0].release}"
    assert (held_to(detector, reference, task="detect"), shipping.verdicts(detector)) == ("", ["current"])
    assert f"`{gate}` could not be checked" in held_to(detector, reference, accuracy={gate: 0.2})


def test_an_earlier_classifiers_top1_serves_for_min_task(classifier):
    reference = f"net@{ship(classifier)[0].release}"
    assert held_to(classifier, reference, task="classify", accuracy={"min_task": 0.9}) == ""
    assert "`min_task` could not be checked" in held_to(classifier, reference, task="detect")
