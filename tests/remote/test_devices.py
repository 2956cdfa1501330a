"""A checkout that cannot reach the device which the team built on."""

import pytest

from tests.remote.team import ENGINE, engine_of, steps_of, succeeds
from tests.support import models
from tests.support.sshd import sshd  # noqa: F401

pytestmark = pytest.mark.needs("sshd")


@pytest.fixture
def team(team, sshd):  # noqa: F811
    team.first.content["targets"]["desktop"] = sshd.section()
    team.first.save()
    assert team.first.build()[ENGINE].exit_status == 0
    return team


@pytest.fixture
def unplug(sshd):  # noqa: F811
    """Makes the device refuse connections. What it returns plugs it in again."""

    def refuse():
        config = sshd.client_config.read_text()
        sshd.client_config.write_text(config.replace("Host dead", "Host dead device"))
        sshd.cut()
        return lambda: sshd.client_config.write_text(config)

    return refuse


def test_a_fresh_checkout_runs_no_step_though_the_device_is_out_of_reach(team, place, unplug):
    succeeds(team.first, "build")  # with the table's baseline
    succeeds(team.first, "push")
    unplug()
    second = team.checkout()
    for _ in range(2):
        output = succeeds(second, "build", "--json")
        assert output.engines[ENGINE]["action"] == "reused"
        assert "target desktop did not answer, so it is taken to be as it was seen on" in output.stderr
    assert steps_of(second) == steps_of(team.first)
    assert second.states() == {ENGINE: "fresh"}


def test_pull_says_which_device_it_did_not_reach(team, unplug):
    succeeds(team.first, "push")
    unplug()
    assert "Target desktop was not reached" in succeeds(second := team.checkout(), "pull").stdout
    assert engine_of(second) == engine_of(team.first)


def test_what_needs_the_device_still_fails_until_it_is_back(team, unplug):
    succeeds(team.first, "push")
    plug_in, second = unplug(), team.checkout()
    assert second.build(force=True)[ENGINE].action == "failed"
    second.write_model(models.classifier(seed=1))
    result = second.build()[ENGINE]
    assert (result.action, result.failure.message) == ("failed", result.status.outage)
    plug_in()
    assert second.build()[ENGINE].action == "built"


def test_a_target_with_other_settings_is_not_taken_for_the_teams(team, unplug):
    succeeds(team.first, "push")
    unplug()
    second = team.checkout()
    second.content["targets"]["desktop"]["device"] = 1
    second.save()
    assert second.build()[ENGINE].action == "failed"


def test_without_a_remote_an_unreachable_device_fails_the_build(team, unplug):
    unplug()
    del team.first.content["remote"]
    team.first.save()
    assert team.first.build()[ENGINE].action == "failed"
