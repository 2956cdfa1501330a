"""What only some releases of TensorRT and CUDA get wrong."""

import os
import subprocess
import sys

import numpy as np
import pytest

from planforge import Engine, InputError, benchmark
from planforge.runtime.messages import CustomOp, ShapeRange
from planforge.runtime.tensorrt import compat
from tests.support.oddities import filled_to_input
from tests.support.standin.world import creator, on

OLD_DRIVER = r"""
#include <string.h>
int cuEventElapsedTime(float *ms, char *start, char *end) { *ms = end - start; return 0; }
int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, void *status) {
    *found = !strcmp(name, "cuEventElapsedTime") && version < 12080 ? cuEventElapsedTime : 0;
    return 0;
}
"""
TIME_TWO_EVENTS = """
from cuda.bindings import driver
from planforge.runtime.cuda.bindings import BindingsGpu
gpu = BindingsGpu.__new__(BindingsGpu)
gpu._cu, gpu._success = driver, driver.CUresult.CUDA_SUCCESS
print(gpu.elapsed(driver.CUevent(3), driver.CUevent(10)))
"""


@pytest.mark.needs("cc")
def test_the_real_bindings_time_events_on_a_driver_from_before_cuda_12_8(tmp_path):
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["cc", "-xc", "-", *library], input=OLD_DRIVER, text=True, check=True)
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", TIME_TWO_EVENTS], env=environment) == b"7.0\n"


@on("10.3", "10.16")
def test_a_plugin_is_found_by_its_domain_from_10_10(world):
    trt = compat.load()
    world.registered.append(creator("Volume", v3=True, namespace="example"))
    assert trt.has_creator(CustomOp("Volume", domain="example")) == (world.release[1] >= 10)


@on("10.3", "10.16")
def test_group_normalisation_is_written_out_before_10_9(bench, world):
    assert ("GroupNormalization" in bench.device.abilities.operators) == (world.release[1] >= 9)


SIZES = {
    "size": ShapeRange((2,), (2,), (2,), ShapeRange((1, 1), (2, 2), (4, 8))),
    "x": ShapeRange.of([[1]] * 3),
}


@pytest.fixture
def sized_by_input(bench):
    return bench.build(bench.network(filled_to_input(), (SIZES,))).engine


def test_a_shape_input_stays_on_the_host_and_sizes_the_output(sized_by_input):
    with Engine(sized_by_input) as engine:
        for size in [(2, 3), (4, 8), (2, 3), (2, 3), (2, 3)]:
            assert np.array_equal(engine(size=size, x=np.float32([5]))["y"], np.full(size, 5))
        assert engine.output_shapes(values={"size": [3, 5]}) == {"y": (3, 5)}
        with pytest.raises(InputError, match="lacks size"):
            engine.output_shapes(values={"x": [5]})
    samples = [{"size": np.int32([2, 3]), "x": np.float32([5])}]
    assert benchmark(sized_by_input, samples=samples, seconds=0, warmup_seconds=0)[0].data == "samples"


@on("10.3", "10.16", "11.4")
def test_a_shape_inputs_values_have_a_range(sized_by_input):
    with Engine(sized_by_input) as engine:
        assert (engine.profiles, engine.output_shapes()) == ((SIZES,), {"y": (2, 2)})
        with pytest.raises(InputError, match=r"'size' is \[5, 1\], but the engine takes \[1..4, 1..8\]"):
            engine(size=[5, 1], x=np.float32([5]))
    assert benchmark(sized_by_input, seconds=0, warmup_seconds=0)[0].data == "generated"


@on("8.5", "8.6")
def test_tensorrt_8_does_not_tell_that_range(sized_by_input):
    with Engine(sized_by_input) as engine:
        assert engine.profiles[0]["size"].values is None
    with pytest.raises(InputError, match=r"'size' decides shapes.*a benchmark samples"):
        benchmark(sized_by_input, seconds=0, warmup_seconds=0)
