"""Timing caches and candidates, on a stand-in for TensorRT: without a GPU, TensorRT-RTX leaves neither."""

import pytest

from planforge.runtime.messages import Job
from planforge.steps.engine import EngineFacts
from planforge.targets.worker import Worker
from tests.remote.team import ENGINE, engine_of, made_by, succeeds
from tests.runtime.conftest import world  # noqa: F401
from tests.support import models
from tests.support.standin.world import forget_runtime, on

pytestmark = on("10.3")


@pytest.fixture
def team(team, world, monkeypatch):  # noqa: F811
    monkeypatch.setattr(Worker, "call", lambda worker, request, out: request.run(Job("tensorrt", 0, out)))
    team.first.content["targets"]["desktop"]["runtime"] = "tensorrt"
    team.first.content["models"]["net"] |= {
        "variants": {"int8": {"precision": "fp16"}},
        "benchmark": {"seconds": 0.001},
    }
    team.first.save()
    assert team.first.build()[ENGINE].action == "built"
    return team


def retrained_checkout(team):
    second = team.checkout()
    second.write_model(models.classifier(seed=1))
    return second


def cache_of(folder):
    return engine_of(folder).state["timing_cache"]


def test_a_new_model_is_built_from_the_teams_timing_cache(team, place):
    succeeds(team.first, "push")
    second = retrained_checkout(team)
    assert second.build()[ENGINE].action == "built"
    assert engine_of(second).state["timing_cache_read"] == cache_of(team.first)
    assert EngineFacts.of(engine_of(second)).warm


def test_pull_fetches_the_cache_for_a_build_without_the_remote(team, place):
    succeeds(team.first, "push")
    succeeds(second := retrained_checkout(team), "pull")
    succeeds(second, "gc")
    with place.down():
        second.build()
    assert engine_of(second).state["timing_cache_read"] == cache_of(team.first)


def test_a_corrupt_cache_means_a_cold_build(team, place):
    succeeds(team.first, "push")
    place.corrupt(name := f"objects/{cache_of(team.first)}")
    second = retrained_checkout(team)
    assert f"{name} is damaged" in second.run("pull").stderr
    assert second.build()[ENGINE].action == "built"
    assert not EngineFacts.of(engine_of(second)).warm


def test_a_revoked_engine_lends_no_cache(team):
    succeeds(team.first, "revoke", engine_of(team.first).outputs["engine"])
    succeeds(team.first, "push")
    (second := retrained_checkout(team)).build()
    assert not EngineFacts.of(engine_of(second)).warm


def test_another_device_takes_neither_the_engine_nor_its_cache(team, world):  # noqa: F811
    succeeds(team.first, "push")
    world.device.name = "Thor"
    forget_runtime()
    (second := team.checkout()).build()
    assert "engine" in made_by(second, team.first)
    assert "prepared" not in made_by(second, team.first)
    assert not EngineFacts.of(engine_of(second)).warm


def test_an_engine_comes_with_the_candidate_that_it_was_built_from(team, world):  # noqa: F811
    world.failing_typings = [False]
    team.first.write_model(models.classifier(seed=1))
    team.first.build()
    succeeds(team.first, "push")
    (second := team.checkout()).build()
    (entry,) = succeeds(second, "status", "--json").json["engines"]
    assert (entry["typing"], made_by(second, team.first)) == ("strong", set())
    assert second.planner().store.holds(entry["graph"].rpartition("/")[2])
    succeeds(second, "verify")
