"""`gc` and `verify` on a store that has a remote."""

import pytest

from tests.remote.team import ENGINE, engine_of, ledger_of, succeeds
from tests.support import models
from tests.support.shipping import flip_byte, release, retrain, ship


def test_gc_leaves_the_remote_alone_and_what_it_freed_comes_back(team, place):
    old = engine_of(team.first)
    retrain(team.first, seed=1)
    succeeds(team.first, "push")
    before = place.contents()
    assert old.outputs["engine"] in succeeds(team.first, "gc", "--json").json["objects"]
    succeeds(team.first, "push")
    assert place.contents() == before
    team.first.write_model(models.classifier())
    assert (team.first.build()[ENGINE].action, engine_of(team.first)) == ("reused", old)


def test_gc_keeps_what_another_writer_has_live(team, place):
    ship(team.first)
    shipped = release(team.first)
    retrain(team.first, seed=1)
    succeeds(team.first, "push")
    succeeds(second := team.checkout(), "pull")
    assert succeeds(second, "gc", "--json").json["objects"] == []
    assert all(map(second.planner().store.holds, shipped.objects))


def test_neither_needs_the_remote(team, place):
    succeeds(team.first, "push")
    with place.down():
        assert [succeeds(team.first, name).stderr for name in ("gc", "verify", "status")] == [""] * 3


@pytest.mark.parametrize("what", ["engine", "manifest", "released engine", "release"])
def test_pull_mends_what_verify_finds(team, place, what):
    ship(team.first)
    shipped, released = release(team.first), engine_of(team.first)
    retrain(team.first, seed=1)
    succeeds(team.first, "push")
    store, engine = team.first.planner().store, engine_of(team.first)
    flip_byte(
        {
            "engine": store.objects.path(engine.outputs["engine"]),
            "manifest": store.records.path(engine.id),
            "released engine": store.objects.path(released.outputs["engine"]),
            "release": store.records.path(ledger_of(team.first).published[shipped.id].record),
        }[what]
    )
    output = team.first.run("verify")
    assert (output.status, "`planforge pull` fetches it again" in output.stdout) == (1, True)
    succeeds(team.first, "pull")
    succeeds(team.first, "verify")
    assert engine_of(team.first) == engine
