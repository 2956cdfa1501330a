"""Races over the stand-ins, whose device charges each engine the time that a test says."""

from itertools import groupby

import pytest

from planforge.runtime.errors import InputError
from planforge.runtime.inference import race
from planforge.runtime.messages import Plan, Race
from tests.runtime.requests import AFFINE_PROFILES, affine
from tests.support.standin.world import on

SHAPES = {"x": (1, 4), "ids": (1,)}


@pytest.fixture
def plans(bench):
    """Four engines, told apart by their level."""
    network = bench.network(affine(), AFFINE_PROFILES)
    built = (bench.build(network, optimization_level=level) for level in (1, 2, 3, 4))
    return tuple(Plan(each.engine) for each in built)


@on("8.6", "10.3", "11.4")
def test_each_engine_is_timed_with_cuda_graphs_and_profiled(bench, world, plans):
    world.compute_ms = lambda engine: 10.0 - engine.level
    times = bench.ask(Race(plans, SHAPES, seconds=0))
    assert [each.milliseconds for each in times] == [9, 8, 7, 6]
    assert times[0].layers["sum"] == 5.0
    assert world.device.replays > len(plans) * race.ROUNDS
    assert world.device.held() == {}


@on("10.3")
def test_the_rounds_are_interleaved(bench, world, plans):
    ran, world.capturable = [], False
    world.compute_ms = lambda engine: ran.append(engine.level) or 1.0
    bench.ask(Race(plans, SHAPES, seconds=0))
    turns = [level for level, _ in groupby(ran)]
    assert all(turns.count(level) >= race.ROUNDS for level in (1, 2, 3, 4))


@on("8.6", "10.3")
def test_with_little_memory_a_pacer_links_the_heats(bench, world, plans):
    loaded, world.capturable = [], False

    def compute_ms(engine):
        """The GPU is twice as slow once the first heat is over."""
        loaded.append({context._engine.level for context in world.contexts})
        return engine.level * (2.0 if max(map(max, loaded)) > 2 else 1.0)

    world.device.free_memory, world.compute_ms = race.SPARE_MEMORY // 2, compute_ms
    assert [each.milliseconds for each in bench.ask(Race(plans, SHAPES, seconds=0))] == [1, 2, 3, 4]
    assert (max(map(len, loaded)), {1, 4} in loaded, world.device.held()) == (2, True, {})


@on("10.3")
def test_engines_that_fit_only_alone_are_timed_alone(bench, world, plans, monkeypatch):
    real = race.open_executor

    def open_executor(plan, device):
        if world.device.memory:
            raise MemoryError
        return real(plan, device)

    monkeypatch.setattr(race, "open_executor", open_executor)
    world.compute_ms = lambda engine: float(engine.level)
    assert [each.milliseconds for each in bench.ask(Race(plans, SHAPES, seconds=0))] == [1, 2, 3, 4]


@on("10.3")
def test_an_engine_that_cannot_load_fails_the_race(bench, world, plans, tmp_path):
    (tmp_path / "broken").write_bytes(b"not an engine")
    with pytest.raises(InputError, match="cannot load"):
        bench.ask(Race((*plans, Plan(tmp_path / "broken")), SHAPES, seconds=0))
    assert world.device.held() == {}
