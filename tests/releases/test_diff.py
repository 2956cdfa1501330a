"""`diff` and `deploy --dry-run` tell what a deployment would do, and do none of it."""

import shutil

import pytest
from markdown_it import MarkdownIt

from planforge import Project
from planforge.releases.diff import ChangedPrediction, Diff, EngineFigures, ModelDiff, ReleaseDiff
from planforge.releases.ledger import Ledger
from planforge.reports.diff import as_markdown
from planforge.runtime.errors import PlanforgeError
from tests.releases import test_retrain
from tests.releases.test_retrain import SWAPPED, _detector_once, detector, grow  # noqa: F401
from tests.support import models
from tests.support.projects import snapshot
from tests.support.shipping import live, release, retrain, ship


def only_model(folder):
    found = Project(folder.file).diff("net")
    (against,) = found.against
    (model,) = against.models
    return found, against, model


def untouched(folder):
    return snapshot(folder.path / "deployed"), Ledger(folder.planner().store).entries


def test_what_is_live_has_no_change(twice):
    assert twice.run("diff", "net", "--json").json["changes"] is False
    assert twice.run("diff", "net").stdout.startswith(
        f"No change: net@{live(twice).resolve().name} is already"
    )


def test_a_first_release_is_against_nothing(ready):
    found, against, model = only_model(ready)
    assert (found.changes, against.live, model.live) == (True, None, None)
    assert found.built == str(release(ready))


@pytest.mark.parametrize("fresh_checkout", [False, True])
def test_a_bad_retrain_shows_its_refusal_its_figures_and_its_answers(detector, fresh_checkout):  # noqa: F811
    (first,) = ship(detector)
    if fresh_checkout:
        shutil.rmtree(detector.path / ".planforge")
    test_retrain.retrain(detector, SWAPPED)
    before = untouched(detector)
    found, against, model = only_model(detector)
    assert "66.7 points below" in found.refusal
    assert (against.live, model.inputs, model.notes) == (
        f"net@{first.release}",
        ["the ONNX file changed"],
        [],
    )
    assert (model.live.score, model.built.score) == pytest.approx((1, 1 / 3))
    assert model.samples_compared == 6
    assert len(model.predictions) == 6
    for each in model.predictions:  # the same two boxes, with each other's class
        lost, gained = (dict(one.split(" at ") for one in side) for side in (each.only_live, each.only_built))
        assert (len(lost), lost) == (2, dict(zip(gained, reversed(gained.values()), strict=True)))
    output = detector.run("diff", "net")
    assert (output.status, output.stdout.splitlines()[0]) == (0, "It would not be released")
    assert "-66.67 points" in output.stdout
    assert untouched(detector) == before


def test_other_samples_are_said_to_be_no_comparison(detector):  # noqa: F811
    ship(detector)
    grow(detector)
    test_retrain.retrain(detector)
    found, _, model = only_model(detector)
    assert (found.refusal, model.predictions) == (None, [])
    assert "judged on different samples" in model.notes[0]


def test_changed_outputs_are_listed_and_fail_a_dry_run(twice):
    retrain(twice, seed=2, classes=7)
    assert only_model(twice)[1].interface
    output = twice.run("deploy", "net", "--dry-run")
    assert (output.status, "--allow-io-change" in output.stderr) == (1, True)
    assert twice.run("deploy", "net", "--dry-run", "--allow-io-change").status == 0


def test_a_model_without_answers_says_that_none_were_compared(twice):
    retrain(twice, seed=2)
    model = only_model(twice)[2]
    assert model.samples_compared == 0
    assert "no predictions were compared" in model.notes[0]


def test_what_is_not_built_has_no_diff(twice):
    twice.write_model(models.classifier(seed=5))
    with pytest.raises(PlanforgeError, match="build it first"):
        only_model(twice)


def test_users_text_stays_text_in_markdown():
    odd = "a|b` <img src=x> @all [x](y)\n# z.jpg"
    figures = EngineFigures("int8", "int8", "0" * 64, "measured", "mAP", 0.3, None, 2.0)
    faster = EngineFigures("int8", "int8", "1" * 64, "measured", "mAP", 0.31, None, 1.0)
    model = ModelDiff("net", figures, faster, [odd], 3, [ChangedPrediction(odd, [odd], [])], [])
    text = as_markdown(
        Diff("net@1", "orin", None, [ReleaseDiff("net@0", ["here"], [], [model])], [odd], True)
    )
    page = MarkdownIt("gfm-like", {"linkify": False}).render(text)
    assert [tag for tag in ("<img", "<a ", "<h1") if tag in page] == []
    assert page.count("<code>a|b` &lt;img src=x&gt; @all") == 4
    assert "+1.00 points" in page
    assert "-50.0%" in page


def test_a_dry_run_changes_nothing_and_names_the_release_to_come(twice):
    retrain(twice, seed=2)
    before, was = untouched(twice), live(twice).resolve().name
    output = twice.run("deploy", "net", "--dry-run", "--json")
    (host,) = output.json["hosts"]
    assert (output.status, host["result"], host["previous"]) == (0, "would_deploy", was)
    assert untouched(twice) == before
    assert ship(twice)[0].release == host["release"] == output.json["release"]["id"]
    assert twice.run("deploy", "net", "--dry-run", "--json").json["hosts"][0]["result"] == "unchanged"


def test_a_dry_run_makes_no_deploy_folder(ready):
    assert "would deploy" in ready.run("deploy", "net", "--dry-run").stdout
    assert not (ready.path / "deployed").exists()


def test_a_dry_run_fails_where_the_engine_would_not_load(twice, host):
    retrain(twice, seed=2)
    host(runtime="tensorrt")
    before, output = untouched(twice), twice.run("deploy", "net", "--dry-run")
    assert (output.status, "cannot load here" in output.stderr) == (1, True)
    assert untouched(twice) == before
