import os
import subprocess
import sys

import numpy as np
import pytest

from planforge.calibration.binning import histogram_of
from planforge.runtime.builder.histogram import BINS

SIZES = [1, 17, 70_000, (1 << 20) + 5]


def activations(size):
    values = np.random.default_rng(size).standard_normal(size, np.float32)
    values[1::3] = 0
    return values


@pytest.mark.parametrize("size", SIZES)
def test_every_value_lands_in_the_bin_of_its_magnitude(size):
    values = activations(size)
    found = histogram_of(values)
    assert found.amax == np.abs(values).max()
    expected = np.bincount((np.abs(values) / found.width).astype(int), minlength=BINS)
    np.testing.assert_array_equal(found.counts, expected)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_counted_apart_wherever_it_is(size, odd):
    expected = histogram_of(activations(size))
    for place in (0, size // 2, size):
        found = histogram_of(np.insert(activations(size), place, odd))
        assert (found.amax, found.non_finite) == (expected.amax, 1)
        np.testing.assert_array_equal(found.counts, expected.counts)


def test_damaged_compiled_loops_are_compiled_again(tmp_path):
    program = "from planforge.calibration.binning import warm_up; warm_up()"
    command, environment = [sys.executable, "-c", program], {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run(command, env=environment, check=True)
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(b"")
    subprocess.run(command, env=environment, check=True)
    assert index.stat().st_size
