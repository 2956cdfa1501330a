"""Benchmarks over the stand-ins, whose device charges a fixed time for each copy and each run."""

import numpy as np
import pytest

from planforge.runtime.errors import InputError
from planforge.runtime.inference import queries
from planforge.runtime.inference.arrays import IoTensors
from planforge.runtime.inference.benchmark import benchmark, summarise
from planforge.runtime.inference.engine import Engine
from planforge.runtime.messages import Benchmark, Latency, Plan, TensorSpec
from tests.runtime.requests import ranged
from tests.support.exercises import query
from tests.support.standin import running
from tests.support.standin.device import COMPUTE_MS, COPY_MS
from tests.support.standin.world import on

BRIEF = {"warmup_seconds": 0, "seconds": 0}


def test_each_profile_is_timed_by_events_at_its_best_shapes(bench, world, affine_engine):
    rows = bench.ask(Benchmark(Plan(affine_engine), **BRIEF))
    assert [row.shapes["x"] for row in rows] == [(1, 4), (16, 4)]
    for row in rows:
        assert (row.compute.p50, row.end_to_end.p50) == (COMPUTE_MS, COMPUTE_MS + 4 * COPY_MS)
        assert (row.iterations, row.unstable, row.data, row.gpu) == (10, False, "generated", "Orin")
        assert row.frames_per_second == row.throughput * row.shapes["x"][0]
        assert next(iter(row.slowest_layers.items())) == ("sum", 5.0)
        assert row.device_memory > running.SCRATCH
    assert all("CUDA graph" in row.method for row in rows)
    assert world.device.held() == {}


@on("10.16")
def test_an_open_engine_is_timed_at_the_shapes_and_batches_asked_for(affine_engine):
    with Engine(affine_engine) as engine:
        rows = benchmark(
            engine, shapes=[{"x": (3, 4), "ids": (3,)}], batch_sizes=[3, 40], samples=[query(1)], **BRIEF
        )
    assert [(row.shapes["ids"], row.data) for row in rows] == [((3,), "samples"), ((40,), "samples")]


@on("10.16")
def test_a_batch_out_of_range_is_refused_before_any_timing(affine_engine, world):
    with pytest.raises(InputError, match=r"\[5\.\.64, 4\], so not a batch of 65"):
        benchmark(affine_engine, batch_sizes=[1, 65])
    assert not world.profiles_used


@on("10.3")
def test_varying_compute_time_is_flagged(affine_engine, world, monkeypatch):
    queue = world.device.queue

    def jittery(stream, work, milliseconds=0.0):
        queue(stream, work, milliseconds * (1 + world.device.replays % 2 / 10))

    monkeypatch.setattr(world.device, "queue", jittery)
    assert benchmark(affine_engine, batch_sizes=[1], **BRIEF)[0].unstable


@on("10.3")
def test_a_jetsons_clock_is_recorded(affine_engine, tmp_path):
    (folder := tmp_path / "root/sys/class/devfreq/17000000.gpu").mkdir(parents=True)
    (folder / "cur_freq").write_text("1300500000\n")
    assert benchmark(affine_engine, batch_sizes=[1], **BRIEF)[0].sm_clock_mhz == 1300


def test_samples_are_cut_repeated_and_stacked_to_the_shape():
    inputs = IoTensors("Input", (TensorSpec("ids", "int32", (None, None)),))
    samples = [{"ids": np.array([row])} for row in ([1, 2], [3, 4, 5, 6], [7])]
    made = queries.from_samples(samples, inputs, {"ids": (2, 3)})
    assert [ids.tolist() for (ids,) in made] == [[[1, 2, 1], [3, 4, 5]], [[7, 7, 7], [7, 7, 7]]]


def test_only_inputs_that_share_the_batch_follow_it():
    profile = {**ranged(1, 1, 8, images=[3]), **ranged(2, 2, 2, table=[5])}
    assert queries.shapes_to_time([profile], (), [4]) == [{"images": (4, 3), "table": (2, 5)}]


def test_latency_is_summarised():
    assert summarise(range(101)) == Latency(0, 50, pytest.approx(850**0.5), 50, 90, 95, 99, 100)
