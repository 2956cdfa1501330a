import numpy as np
import pytest

from planforge.calibration.binning import histogram_of
from planforge.calibration.statistics import Statistics, choose_ranges
from planforge.runtime.errors import InputError

METHODS = ["entropy", "minmax", "percentile", "mse"]
LAPLACE = np.random.default_rng(0).laplace(size=400_000).astype(np.float32)


def chosen(values, method, **options):
    statistics = Statistics({"x": histogram_of(np.asarray(values, np.float32))}, 1)
    return choose_ranges(statistics, method, **options)["x"]


def squared_error(values, amax):
    return np.mean((np.clip(np.round(values / amax * 127), -127, 127) * amax / 127 - values) ** 2)


def divergence(counts, end):
    """The entropy method's measure, a bin at a time."""
    reference = counts[:end].astype(float)
    reference[-1] += counts[end:].sum()
    quantized = np.zeros(end)
    for level in range(128):
        bins = slice(level * end // 128, (level + 1) * end // 128)
        quantized[bins] = (
            counts[bins].sum() / max(np.count_nonzero(reference[bins]), 1) * (reference[bins] > 0)
        )
    p, q = (values[reference > 0] / values.sum() for values in (reference, quantized))
    with np.errstate(divide="ignore"):
        return np.sum(p * np.log(p / q))


def test_minmax_is_the_exact_largest_magnitude():
    assert chosen(LAPLACE, "minmax") == np.abs(LAPLACE).max()


@pytest.mark.parametrize("percentile", [90, 99.9, 100])
def test_percentile_agrees_with_numpy(percentile):
    expected = np.percentile(np.abs(LAPLACE), percentile)
    assert chosen(LAPLACE, "percentile", percentile=percentile) == pytest.approx(expected, rel=0.005)


def test_mse_is_as_good_as_a_search_over_the_values_themselves():
    best = min(squared_error(LAPLACE, amax) for amax in np.linspace(4, 16, 60))
    assert squared_error(LAPLACE, chosen(LAPLACE, "mse")) < 1.005 * best


def test_entropy_is_as_good_as_the_plain_search():
    histogram = histogram_of(LAPLACE)
    counts = np.trim_zeros(histogram.counts, "b")
    best = min(divergence(counts, end) for end in range(128, len(counts), 16))
    assert divergence(counts, round(chosen(LAPLACE, "entropy") / histogram.width)) < 1.03 * best


@pytest.mark.parametrize("method", ["entropy", "percentile"])
def test_one_outlier_does_not_set_the_range(method):
    assert 6 < chosen([*LAPLACE, 100], method) < 16


@pytest.mark.parametrize("repeated", [0, 0.447])
def test_a_repeated_value_does_not_pull_the_entropy_range_down(repeated):
    flat_areas = np.concatenate([LAPLACE, np.full(2 * LAPLACE.size, repeated)])
    assert chosen(flat_areas, "entropy") == pytest.approx(chosen(LAPLACE, "entropy"), rel=0.05)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.arange(100_000) % 256 / 255, 1),
        (np.clip(LAPLACE * 3, 0, 6), 6),
        ([0, 1, 1, 0], 1),
        ([-2.5], 2.5),
        ([0, 0], 1),
        ([], 1),
        ([1e-44], 1),
        ([0, -np.inf, np.nan, 3], 3),
        ([0, np.finfo(np.float32).min], np.finfo(np.float32).max),
    ],
)
def test_awkward_tensors_get_a_range_that_holds_them(method, values, expected):
    assert chosen(values, method) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(("method", "percentile"), [("kl", 99), ("percentile", 0), ("percentile", 101)])
def test_a_wrong_method_or_percentile_is_refused(method, percentile):
    with pytest.raises(InputError):
        chosen(LAPLACE, method, percentile=percentile)
