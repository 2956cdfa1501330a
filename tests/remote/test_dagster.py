"""Runs that Dagster launches, which no `planforge build` has prepared."""

import sys
from contextlib import contextmanager

import pytest

from planforge.resources.instance import open_instance
from planforge.resources.store import FORCE_TAG, OFFLINE_TAG
from tests.assets.viewer import Viewer
from tests.remote.team import engine_of, made_by, succeeds

ASSETS = ("net/int8/engine", "net/int8/benchmark")


@contextmanager
def ui_of(folder):
    with open_instance(folder.planner().store) as instance:
        yield Viewer(folder, instance)


def logged(ui, result):
    return "\n".join(entry.user_message for entry in ui.instance.all_logs(result.run_id))


def test_a_run_takes_its_results_from_the_remote(team, place):
    succeeds(team.first, "push")
    with ui_of(second := team.checkout()) as ui:
        result = ui.materialise(*ASSETS)
        assert (result.success, made_by(second, team.first)) == (True, set())
        assert "taken from the remote" in logged(ui, result)
        assert ui.page(ASSETS[0], "desktop")["reused"]


@pytest.mark.parametrize("tag", [OFFLINE_TAG, FORCE_TAG])
def test_a_tag_makes_a_run_build_for_itself(team, tag):
    succeeds(team.first, "push")
    with ui_of(second := team.checkout()) as ui:
        assert ui.materialise(ASSETS[0], tags={tag: "true"}).success
    made = made_by(second, team.first)
    assert ("engine" in made, "prepared" in made) == (True, tag == OFFLINE_TAG)


def test_a_run_goes_on_without_a_remote_that_is_down(team, place):
    succeeds(team.first, "push")
    with ui_of(second := team.checkout()) as ui, place.down():
        result = ui.materialise(*ASSETS)
        assert (result.success, logged(ui, result).count("Going on without the remote")) == (True, 1)
    assert "engine" in made_by(second, team.first)


def test_a_run_goes_on_without_the_device_but_a_probe_fails(team, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    team.first.content["targets"]["desktop"]["python"] = str(python)
    team.first.save()
    team.first.build()
    succeeds(team.first, "push")
    python.unlink()
    with ui_of(second := team.checkout()) as ui:
        result = ui.materialise(*ASSETS)
        assert (result.success, made_by(second, team.first)) == (True, set())
        assert "did not answer, so it is taken to be as it was seen" in logged(ui, result)
        assert not ui.materialise("device").success


def test_a_run_heeds_a_revocation_from_another_machine(team):
    succeeds(team.first, "push")
    revoked = engine_of(team.first)
    succeeds(second := team.checkout(), "revoke", revoked.outputs["engine"])
    succeeds(second, "push")
    with ui_of(team.first) as ui:
        assert ui.materialise(ASSETS[0]).success
    assert engine_of(team.first) != revoked


def test_a_tick_learns_of_a_revocation_and_says_when_it_cannot(team, place):
    team.first.content["watch"] = {"settle": 0}
    succeeds(team.first, "build")
    succeeds(team.first, "push")
    succeeds(second := team.checkout(), "revoke", engine_of(team.first).outputs["engine"])
    succeeds(second, "push")
    with ui_of(team.first) as ui:
        with place.down():
            assert "Other machines' revocations and deployments may be missing" in ui.tick("watch")
        (request,) = ui.tick("watch")
    assert ASSETS[0] in [key.to_user_string() for key in request.asset_selection]
