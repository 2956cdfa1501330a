import pytest

from planforge.graph.signature import Signature
from planforge.project.model import BenchmarkSettings, Shapes
from planforge.project.profiles import benchmark_shapes, model_inputs, resolve_profiles
from planforge.runtime.errors import InputError
from planforge.runtime.messages import ShapeRange, TensorSpec

INPUTS = (TensorSpec("ids", "int64", ("batch", "sequence")), TensorSpec("bias", "float32", (4, None)))
SIGNATURE = Signature(INPUTS, (), 17, {}, (), (), metadata={})
TWO = Shapes(
    profiles=[
        {"batch": 1, "sequence": [2, 8, 16], "bias[1]": 3},
        {"batch": [2, 4, 32], "sequence": [16, 64, 128], "bias[1]": 3},
    ]
)


def test_dimensions_are_found_by_name_or_by_axis():
    first, second = resolve_profiles(SIGNATURE, TWO)
    assert first["ids"] == ShapeRange((1, 2), (1, 8), (1, 16))
    assert second["ids"] == ShapeRange((2, 16), (4, 64), (32, 128))
    assert first["bias"] == ShapeRange((4, 3), (4, 3), (4, 3))


def test_a_dataset_may_fill_any_of_the_profiles():
    ids, _ = model_inputs(SIGNATURE, TWO, resolve_profiles(SIGNATURE, TWO))
    assert ids.range == ShapeRange((1, 2), (1, 8), (32, 128))


def test_a_batch_size_is_timed_in_the_profile_that_holds_it():
    shapes = benchmark_shapes(BenchmarkSettings(batch_sizes=[32]), resolve_profiles(SIGNATURE, TWO))
    assert shapes == ({"ids": (32, 64), "bias": (4, 3)},)


def test_batch_one_is_timed_in_a_profile_that_fixes_it():
    shapes = benchmark_shapes(BenchmarkSettings(batch_sizes=[1]), resolve_profiles(SIGNATURE, TWO))
    assert shapes == ({"ids": (1, 8), "bias": (4, 3)},)


def test_a_shape_to_time_must_fit_a_profile():
    with pytest.raises(InputError, match="fits no profile"):
        benchmark_shapes(BenchmarkSettings(batch_sizes=[64]), resolve_profiles(SIGNATURE, TWO))


@pytest.mark.parametrize(
    ("shapes", "said"),
    [
        (
            {"profiles": {"batch": 1}},
            "sequence has no range. Give the model `profiles: [{sequence: [MIN, OPT, MAX]}]`",
        ),
        ({"profiles": {"batch": 1, "sequence": 4}}, "{'bias[1]': [MIN, OPT, MAX]}"),
        ({"profiles": {"bacth": 1}}, "did you mean 'batch'?"),
        ({"inputs": {"idz": {"shape": [1, 2]}}}, "did you mean 'ids'?"),
        ({"inputs": {"ids": {"shape": [1]}}}, "give all 2"),
    ],
)
def test_a_wrong_shape_is_named_with_its_remedy(shapes, said):
    with pytest.raises(InputError) as raised:
        resolve_profiles(SIGNATURE, Shapes(**shapes))
    assert said in str(raised.value)
