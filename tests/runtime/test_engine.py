"""`Engine` over the stand-ins. test_gpu.py runs the same exercises on real GPUs."""

import gc
import json
import shutil

import numpy as np
import pytest

from planforge.runtime.cuda.libcuda import CudaError
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.inference.engine import Engine
from tests.runtime.requests import affine, positives, ranged
from tests.support.exercises import EXERCISES, check, query
from tests.support.standin.world import on


@pytest.mark.parametrize("exercise", EXERCISES, ids=lambda exercise: exercise.__name__)
def test_engine(exercise, affine_engine, world):
    with Engine(affine_engine) as engine:
        exercise(engine)
    gc.collect(0)
    assert world.device.held() == {}
    assert not world.contexts


@on("8.5", "11.4")
@pytest.mark.parametrize("cuda", [11020, 11040])
def test_a_repeated_shape_is_replayed_from_a_graph(affine_engine, world, cuda):
    world.device.cuda = cuda
    with Engine(affine_engine) as engine:
        for seed in range(5):
            check(query(2, seed), engine(query(2, seed)))
    assert world.device.replays == 3


@on("10.16")
def test_graphs_are_kept_for_a_bounded_number_of_shapes(affine_engine, world):
    with Engine(affine_engine, max_graphs=3) as engine:
        for batch in [*range(30, 0, -1)]:
            engine(query(batch)), engine(query(batch))
        assert len(world.device.graphs) == len(world.contexts) == 3
        for batch in (1, 2, 3):
            check(query(batch, 1), engine(query(batch, 1)))
    assert world.device.replays == 3


@on("8.5")
def test_a_replay_that_fails_names_the_drivers_error(affine_engine, world):
    with Engine(affine_engine) as engine:
        engine(query(2)), engine(query(2))
        handle, graph = world.device.graphs.popitem()
        with pytest.raises(CudaError, match="CUDA_ERROR_INVALID_HANDLE"):
            engine(query(2))
        world.device.graphs[handle] = graph


@on("8.5", "10.16")
def test_an_engine_that_cannot_be_recorded_is_enqueued(affine_engine, world):
    world.capturable = False
    with Engine(affine_engine) as engine:
        for seed in range(4):
            check(query(2, seed), engine(query(2, seed)))
    assert world.device.replays == 0


@on("8.5", "11.4")
def test_calls_allocate_nothing_once_warm(affine_engine, world):
    with Engine(affine_engine) as engine:

        def held_after_work():
            for _ in range(3):
                engine(query(2))
                list(engine.stream([query(2)] * 4))
            return world.device.held(), set(world.device.memory)

        assert held_after_work() == held_after_work()


@on("8.5", "11.4")
def test_pinned_inputs_are_uploaded_without_a_copy(affine_engine, world):
    with Engine(affine_engine) as engine:
        pinned = engine.pinned_inputs()
        engine(pinned)
    assert sorted(world.device.uploaded_from) == sorted(array.ctypes.data for array in pinned.values())


@on("11.4")
def test_a_stream_hands_plain_arrays_to_the_driver_as_they_are(affine_engine, world):
    with Engine(affine_engine) as engine:
        plain = {name: np.ones_like(array) for name, array in engine.pinned_inputs().items()}
        check(plain, *engine.stream([plain]))
    assert sorted(world.device.uploaded_from) == sorted(array.ctypes.data for array in plain.values())


@on("10.3")
def test_the_profile_tuned_for_the_nearest_shape_is_chosen(bench, world):
    profiles = (ranged(1, 2, 64, x=[4], ids=[]), ranged(1, 48, 64, x=[4], ids=[]))
    with Engine(bench.build(bench.network(affine(), profiles)).engine) as engine:
        engine(query(40)), engine(query(3))
    assert world.profiles_used == [1, 0]


@on("8.5")
def test_an_integer_that_does_not_fit_the_narrowed_input_is_refused(affine_engine):
    with Engine(affine_engine) as engine, pytest.raises(InputError, match=r"'ids' is int32.*4294967296"):
        engine(x=np.zeros((1, 4), np.float32), ids=np.array([1 << 32]))


def test_outputs_sized_by_the_data_come_back_whole(bench):
    values = [np.float32(row) for row in ([-1] * 8, [1, -1] * 4, [1] * 8, [-1] * 7 + [1])]
    with Engine(bench.build(bench.network(positives())).engine) as engine:
        assert engine.output_shapes() == {"where": None}
        for results in ([engine(x) for x in values], list(engine.stream(values))):
            assert [result["where"].tolist() for result in results] == [
                [list(np.flatnonzero(x > 0))] for x in values
            ]


@on("8.5", "11.4")
def test_a_forgotten_engine_is_freed(affine_engine, world):
    Engine(affine_engine)(query(1))
    assert world.device.held() == {}


@on("8.5", "11.4")
def test_running_out_of_memory_while_loading_frees_the_rest(affine_engine, world):
    world.device.limit = 100
    with pytest.raises(CudaError, match=r"(?i)out.of.memory"):
        Engine(affine_engine)
    assert world.device.held() == {}


@on("8.5", "11.4")
def test_the_chosen_device_is_used_and_must_exist(affine_engine, world, monkeypatch):
    seen = set()
    monkeypatch.setattr(world.device, "require_context", lambda: seen.add(world.device.contexts[-1]))
    with Engine(affine_engine, device=1) as engine:
        engine(query(1))
    assert seen == {1}
    with pytest.raises(InputError, match="no GPU 2: this host has 2"):
        Engine(affine_engine, device=2)


@on("10.3")
def test_an_ultralytics_prefix_is_skipped_and_kept(affine_engine):
    prefix = json.dumps({"stride": 32}).encode()
    affine_engine.write_bytes(len(prefix).to_bytes(4, "little") + prefix + affine_engine.read_bytes())
    with Engine(affine_engine) as engine:
        check(query(1), engine(query(1)))
        assert engine.metadata == {"stride": 32}


@on("10.3")
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda plan: plan[:24] + bytes([8, 6, 1, 6]) + plan[28:],
            r"8\.6\.1\.6, but the device has TensorRT 10\.3",
        ),
        (lambda plan: plan[:-30], r"(?s)does not match archive size.*whole"),
        (lambda plan: b"not a plan", "does not start as an engine"),
        (lambda plan: b"", "does not start as an engine"),
    ],
)
def test_a_plan_that_does_not_load_says_why(affine_engine, spoil, message):
    affine_engine.write_bytes(spoil(affine_engine.read_bytes()))
    with pytest.raises(PlanforgeError, match=message):
        Engine(affine_engine)


@on("10.3")
def test_an_engine_with_vectorised_tensors_is_refused(affine_engine, world):
    world.tensor_format = "CHW32"
    with pytest.raises(InputError, match="CHW32"):
        Engine(affine_engine)


@on("10.3")
def test_a_release_folder_opens_by_model(affine_engine, tmp_path):
    (folder := tmp_path / "release").mkdir()
    shutil.copy(affine_engine, folder / "b.engine")
    models = {name: {"engine": f"{name}.engine"} for name in "ab"}
    (folder / "release.json").write_text(json.dumps({"format": 1, "models": models}))
    with Engine(folder, model="b") as engine:
        check(query(1), engine(query(1)))
    with pytest.raises(InputError, match="holds a, b"):
        Engine(folder)
