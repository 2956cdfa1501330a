"""A fresh checkout has no store, and the deploy folder tells it what is live and what came before."""

import shutil

import pytest

from planforge.releases.ledger import Ledger
from planforge.releases.publish import publish
from planforge.runtime.deploy.deployment import HISTORY, RELEASES
from planforge.runtime.deploy.recall import Recall
from planforge.runtime.errors import UnreachableError
from planforge.runtime.files import sha256
from planforge.targets.worker import Worker
from tests.releases import test_retrain
from tests.releases.test_retrain import SWAPPED, _detector_once, detector, refusal  # noqa: F401
from tests.support.shipping import audit, back, flip_byte, live, release, retrain, ship, verdicts


def afresh(folder, history=True):
    """Returns the IDs of the releases that the store had. Folders of the first version have no history."""
    ids = Ledger(folder.planner().store).ids("net", "desktop")
    shutil.rmtree(folder.path / ".planforge")
    if not history:
        shutil.rmtree(live(folder).with_name(HISTORY))
    return ids


@pytest.mark.parametrize("history", [True, False])
def test_rollback_needs_only_the_deploy_folder(twice, history):
    first, second = afresh(twice, history)
    output = twice.run("rollback", "net")
    assert (output.status, live(twice).resolve().name) == (0, first), output
    assert f"net@{second} is live at deployed/net, which this store did not know" in output.stderr
    assert ("was not held to today's accuracy gates" in output.stderr) == (not history)
    assert "no earlier release" in back(twice)[0].reason
    listed = twice.run("history", "net", "--json")
    assert (listed.status, [each["id"] for each in listed.json["releases"]]) == (0, [first, second])
    assert ship(twice, f"net@{second}")[0].result == "deployed"


def test_a_release_that_was_undone_is_not_gone_back_to(twice):
    back(twice)
    retrain(twice, seed=2)
    ship(twice)
    first, _, _ = afresh(twice)
    assert back(twice)[0].live == first


def test_a_hold_binds_another_stores_automatic_deployments(twice):
    back(twice)
    first, _ = afresh(twice)
    twice.build()
    assert [(each.result, each.live) for each in ship(twice, by_hand=False)] == [("held", first)]


def test_a_fresh_stores_deployment_keeps_the_earlier_releases(twice):
    first, second = afresh(twice)
    retrain(twice, seed=2)
    (delivery,) = ship(twice)
    assert {path.name for path in live(twice).with_name(RELEASES).iterdir()} == {first, second, delivery.live}
    assert Ledger(twice.planner().store).ids("net", "desktop")[-1] == delivery.live
    assert [back(twice)[0].live for _ in range(2)] == [second, first]


def test_a_store_that_fell_behind_catches_up(twice, tmp_path):
    shutil.copytree(twice.path / ".planforge", tmp_path / "laptop")
    retrain(twice, seed=2)
    ship(twice)
    _, second, _ = afresh(twice)
    shutil.copytree(tmp_path / "laptop", twice.path / ".planforge")
    assert verdicts(twice)[0] == "modified", "an audit does not take the folder's word against the ledger"
    assert back(twice)[0].live == second


def test_a_colleagues_switch_shows_in_the_history_and_an_audit_says_how_to_accept_it(twice, tmp_path):
    shutil.copytree(twice.path / ".planforge", tmp_path / "laptop")
    retrain(twice, seed=2)
    (theirs,) = ship(twice)
    afresh(twice)
    shutil.copytree(tmp_path / "laptop", twice.path / ".planforge")
    listed = twice.run("history", "net", "--json").json["releases"]
    assert [each["id"] for each in listed if each["live_at"]] == [theirs.live]
    assert "files not in this store" in twice.run("history", "net").stdout
    remedy = f"`planforge deploy net@{theirs.live}` accepts it"
    assert remedy in " ".join(twice.run("audit").stdout.split())
    assert twice.run("deploy", f"net@{theirs.live}").status == 0
    assert verdicts(twice) == ["current"]


@pytest.mark.parametrize("history", [True, False])
def test_what_was_revoked_here_is_not_gone_back_to(twice, history):
    afresh(twice, history)
    assert twice.run("revoke", min((twice.path / "images").iterdir())).status == 0
    (delivery,) = back(twice)
    assert (delivery.result, "was revoked" in delivery.reason) == ("failed", True)
    assert verdicts(twice) == ["revoked"]


def test_an_audit_traces_the_live_engine_and_enters_nothing(twice):
    afresh(twice)
    twice.run("status", "--refresh")
    (finding,) = audit(twice)
    assert (finding.verdict, finding.lineage["onnx"]) == ("current", sha256(twice.path / "net.onnx"))
    assert any("deploy folder" in reason for reason in finding.reasons)
    assert Ledger(twice.planner().store).entries == []
    assert set(twice.states().values()) == {"missing"}, "no build rests on what a host says"
    flip_byte(live(twice) / "net.engine")
    assert verdicts(twice) == ["modified"]


def test_deploying_again_leaves_the_lineage_that_a_folder_lacks(twice):
    shutil.rmtree(live(twice).with_name(HISTORY))
    assert ship(twice)[0].result == "unchanged"
    afresh(twice)
    assert audit(twice)[0].lineage["variant"] == "int8"


def test_the_gate_compares_with_what_is_live_there(detector, runs):  # noqa: F811
    (first,) = ship(detector)
    afresh(detector)
    test_retrain.retrain(detector, SWAPPED)
    assert f"66.7 points below the 100.0 of the live net@{first.release}" in refusal(detector)
    test_retrain.retrain(detector)
    assert (ship(detector)[0].result, runs) == ("deployed", [])


def test_the_gate_refuses_where_the_folder_has_no_lineage(detector):  # noqa: F811
    ship(detector)
    afresh(detector, history=False)
    test_retrain.retrain(detector)
    assert "has no lineage to tell what it was scored on; deploy it once more" in refusal(detector)


def test_a_gate_does_not_pass_because_the_host_is_silent(detector, monkeypatch):  # noqa: F811
    ask = Worker.ask

    def deaf(worker, request):
        if isinstance(request, Recall):
            raise UnreachableError("no answer")
        return ask(worker, request)

    monkeypatch.setattr(Worker, "ask", deaf)
    with pytest.raises(UnreachableError, match=r"(?s)`max_task_drop` cannot be checked.*--offline"):
        release(detector)
    assert publish(detector.planner(), "net", "desktop", offline=True).name == "net"


def test_a_damaged_record_in_the_folder_is_named(twice):
    afresh(twice)
    (live(twice) / "release.json").write_text("{")
    assert "release.json is missing or damaged" in back(twice)[0].reason
