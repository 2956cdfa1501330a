"""What `Engine` must do, written once for the stand-ins and for real GPUs.

Each exercise takes an engine of `tests.runtime.requests.affine`. They need only Python 3.8 and NumPy, so a
target's own interpreter can run them: `python -m tests.support.exercises ENGINE`.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import MappingProxyType, SimpleNamespace
from unittest import mock

import numpy as np

from planforge.runtime.cuda.driver import GpuResources, open_gpu
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.inference import arrays
from planforge.runtime.inference.engine import Engine


def query(batch, seed=0):
    random = np.random.default_rng(seed)
    return {"x": random.integers(-9, 9, (batch, 4)).astype(np.float32), "ids": random.integers(0, 99, batch)}


def check(feed, outputs):
    np.testing.assert_array_equal(outputs["y"], 2 * feed["x"] + feed["ids"][:, None])
    np.testing.assert_array_equal(outputs["total"], feed["x"].sum(axis=1))


@contextmanager
def refused(*words, error=InputError):
    message = None
    try:
        yield
    except error as raised:
        message = str(raised)
    assert message, "nothing was refused"
    assert all(word in message for word in words), message


def takes_inputs_by_name_or_position(engine):
    feed = query(2)
    first, second = (feed[spec.name] for spec in engine.inputs)
    for outputs in (engine(feed), engine(**feed), engine(first, second), engine.infer([first, second])):
        check(feed, outputs)
        assert outputs[0] is outputs[engine.outputs[0].name]
    check(feed, engine(MappingProxyType(feed)))
    check(feed, engine(first, **{engine.inputs[1].name: second}))


def returns_arrays_that_later_calls_leave_alone(engine):
    feeds = [query(3, seed) for seed in range(6)]
    for feed, outputs in zip(feeds, [engine(feed) for feed in feeds]):  # noqa: B905
        check(feed, outputs)
    assert np.shares_memory(*(engine.infer(feed, copy=False)["y"] for feed in feeds[:2]))


def stays_right_while_shapes_and_profiles_change(engine):
    for seed, batch in enumerate([1, 1, 1, 64, 64, 64, 1, *range(2, 14), *[4, 5, 33] * 4, 1]):
        check(query(batch, seed), engine(query(batch, seed)))


def takes_arrays_that_are_not_contiguous(engine):
    feed = query(8)
    feed = {"x": np.asfortranarray(feed["x"])[::2], "ids": feed["ids"][::2].astype(np.uint8)}
    check(feed, engine(feed))


def shares_the_copy_of_a_large_input_among_threads(engine):
    feeds, pinned = [query(7, seed) for seed in range(4)], engine.pinned_inputs({"x": (7, 4)})
    feeds[1]["x"] = np.asfortranarray(feeds[1]["x"])
    with mock.patch.multiple(arrays, SHARED_COPY_BYTES=1, _COPIERS=3):
        for feed, outputs in zip(feeds, engine.stream(feeds)):  # noqa: B905
            check(feed, outputs)
            check(feed, engine(feed))
    libcuda = open_gpu(engine.device).libcuda
    with open_gpu(engine.device):
        assert [libcuda.is_pinned(x[1:].ctypes.data) for x in (pinned["x"], feeds[0]["x"])] == [True, False]


def reads_pinned_inputs_that_the_caller_fills(engine):
    pinned = engine.pinned_inputs({"x": (3, 4)})
    for seed in range(4):
        for name, array in query(3, seed).items():
            pinned[name][...] = array
        check(query(3, seed), engine(pinned))


def streams_in_order_from_one_refilled_buffer(engine):
    pinned = engine.pinned_inputs()

    def refill():
        for seed in range(12):
            for name, array in query(1, seed).items():
                pinned[name][...] = array
            yield pinned

    results = list(engine.stream(refill()))
    assert len(results) == 12
    for seed, outputs in enumerate(results):
        check(query(1, seed), outputs)


def streams_changing_shapes_beside_other_calls(engine):
    feeds = [query(batch, seed) for seed, batch in enumerate([1, 9, 9, 64, *range(1, 20)])]
    for feed, outputs in zip(feeds, engine.stream(feeds, copy=False)):  # noqa: B905
        check(query(7), engine(query(7)))
        check(feed, outputs)
    abandoned = engine.stream(feeds)
    check(feeds[0], next(abandoned))
    abandoned.close()
    assert list(engine.stream([])) == []


def streams_all_that_came_before_a_wrong_query(engine):
    results = engine.stream([query(1), query(2), query(65)])
    check(query(1), next(results))
    check(query(2), next(results))
    with refused("[65, 4]"):
        next(results)


def reads_and_writes_device_arrays_in_place(engine):
    gpu = open_gpu(engine.device)

    def on_device(pointer):
        interface = {
            "data": (pointer, False),
            "shape": (2, 4),
            "typestr": "<f4",
            "version": 3,
            "stream": stream,
        }
        return SimpleNamespace(__cuda_array_interface__=interface)

    with gpu, GpuResources(gpu) as resources:
        source, target, stream = resources.memory(32), resources.memory(32), resources.stream()
        x, y, total = on_device(source), on_device(target), np.empty(2, np.float32)
        for seed in range(4):
            feed, fetched = query(2, seed), np.empty((2, 4), np.float32)
            gpu.upload(source, feed["x"], stream)  # still queued: the engine must wait for it
            assert engine.infer({**feed, "x": x}, out={"y": y, "total": total})["y"] is y
            gpu.download(fetched, target, stream)
            gpu.synchronize(stream)
            check(feed, {"y": fetched, "total": total})
        with refused("'x'", "256"):
            engine(x=on_device(source + 4), ids=feed["ids"])


def serves_several_threads(engine):
    def call(seed):
        check(query(1 + seed % 7, seed), engine(query(1 + seed % 7, seed)))
        return seed

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(40))) == list(range(40))


def names_the_input_that_is_wrong(engine):
    feed = query(2)
    with refused("'x'", "[65, 4]", "[1..4, 4] or [5..64, 4]"):
        engine(x=query(65)["x"], ids=feed["ids"])
    with refused("'x'", "float32", "float64"):
        engine(x=feed["x"].astype(np.float64), ids=feed["ids"])
    with refused("'ids'", "float32"):
        engine(x=feed["x"], ids=feed["x"][:, 0])
    with refused("No one profile"):
        engine(x=feed["x"], ids=query(9)["ids"])
    with refused("x [2, 4]", "ids [3]"):
        engine(x=feed["x"], ids=query(3)["ids"])
    with refused("ids", "given x"):
        engine(x=feed["x"])
    with refused("by name"):
        engine.infer(feed, out=np.empty((2, 4), np.float32))
    with refused("'y'", "[2, 4]"):
        engine.infer(feed, out={"y": np.empty((3, 4), np.float32)})
    check(feed, engine(feed))


def leaves_its_arrays_usable_once_closed(engine):
    pinned, view = engine.pinned_inputs(), engine.infer(query(2), copy=False)
    engine.close()
    pinned["x"][...] = 1
    check(query(2), view)
    with refused("closed", error=PlanforgeError):
        engine(query(2))


EXERCISES = [
    takes_inputs_by_name_or_position,
    returns_arrays_that_later_calls_leave_alone,
    stays_right_while_shapes_and_profiles_change,
    takes_arrays_that_are_not_contiguous,
    shares_the_copy_of_a_large_input_among_threads,
    reads_pinned_inputs_that_the_caller_fills,
    streams_in_order_from_one_refilled_buffer,
    streams_changing_shapes_beside_other_calls,
    streams_all_that_came_before_a_wrong_query,
    reads_and_writes_device_arrays_in_place,
    serves_several_threads,
    names_the_input_that_is_wrong,
    leaves_its_arrays_usable_once_closed,
]

if __name__ == "__main__":
    with Engine(sys.argv[1]) as shared:
        for exercise in EXERCISES:
            exercise(shared)
            print(exercise.__name__, flush=True)
    left_open = Engine(sys.argv[1])  # the process must still end cleanly
    check(query(1), left_open(query(1)))
