"""Deploying, rolling back, auditing and revoking as one of a team."""

import shutil

import pytest

from tests.remote.team import engine_of, ledger_of, steps_of, succeeds
from tests.support.shipping import live, retrain


@pytest.fixture
def second(team, tmp_path):
    """Another checkout, built from the remote. The first's release is live in a folder that they share."""
    team.first.content["targets"]["desktop"]["deploy_to"] = str(tmp_path / "deployed")
    team.first.save()
    succeeds(team.first, "push")
    succeeds(team.first, "deploy", "net")
    second = team.checkout()
    second.build()
    return second


def test_a_revocation_on_one_machine_binds_the_other(team, second):
    succeeds(team.first, "revoke", engine_of(team.first).outputs["engine"], "--reason", "recalled")
    for command in (("deploy", "net"), ("deploy", "net", "--dry-run")):
        assert second.run(*command).status == 1
    audited = second.run("audit", "--json")
    assert (audited.status, [each["verdict"] for each in audited.json["files"]]) == (1, ["revoked"])


def test_nothing_ships_while_the_revocations_cannot_be_read(team, second, tmp_path):
    retrain(second, seed=1)
    hidden = team.remote.rename(tmp_path / "hidden")
    commands = [
        ("release", "net"),
        ("deploy", "net", "--dry-run"),
        ("deploy", "net"),
        ("export", "net", "--out", tmp_path / "out"),
        ("export", "net", "--format", "cache", "--out", tmp_path / "out"),
        ("audit",),
        ("rollback", "net"),
    ]
    for command in commands:
        refused = second.run(*command)
        assert (refused.status != 0, "revocations cannot be read" in refused.stderr) == (True, True), command
        assert "only this store's revocations count" in succeeds(second, *command, "--offline").stderr
    assert "goes by the store alone" in succeeds(second, "history", "net").stderr
    hidden.rename(team.remote)
    succeeds(second, "push")
    told = succeeds(team.first, "history", "net", "--json").json["deployments"]
    assert [each["event"] for each in told if not each["reason"]] == ["deploy", "deploy", "rollback"]


def test_what_was_found_offline_is_not_counted_twice(team, second):
    retrain(team.first, seed=1)
    succeeds(team.first, "deploy", "net")
    retrain(second, seed=2)
    assert "not shared until you run" in succeeds(second, "deploy", "net", "--offline").stderr
    succeeds(second, "push")
    succeeds(second, "pull")
    (site,) = ledger_of(second).sites
    assert len(site.stack) == len(set(site.stack)) == 3


def test_a_revocation_that_cannot_be_shared_fails_and_is_kept(team, second, tmp_path):
    team.remote.rename(tmp_path / "hidden")
    output = second.run("revoke", engine_of(second).outputs["engine"], "--reason", "recalled")
    assert (output.status, "binds only this machine" in output.stderr) == (1, True)
    assert second.run("deploy", "net", "--offline").status == 1


def test_a_checkout_that_built_nothing_rolls_back_with_the_remotes_files(team, second, tmp_path):
    current = live(team.first).relative_to(team.first.path)
    first = (tmp_path / current).resolve()
    retrain(second, seed=1)
    succeeds(second, "deploy", "net")
    shutil.rmtree(first)
    third = team.checkout("third")
    succeeds(third, "rollback", "net")
    assert ((tmp_path / current).resolve(), (first / "net.engine").is_file()) == (first, True)
    assert set(steps_of(third)) <= {*steps_of(team.first), *steps_of(second)}
