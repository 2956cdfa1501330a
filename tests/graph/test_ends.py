"""The nodes of `in_engine` against the NumPy code that they replace."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from planforge.datasets.images import preprocessor_for
from planforge.datasets.inputs import Input
from planforge.datasets.settings import ImageSettings
from planforge.graph.ends.pixels import take_pixels, with_pixels
from planforge.graph.session import Session
from planforge.precision.simulate import simulation
from planforge.runtime.decoding.heads import HEADS
from planforge.runtime.errors import InputError
from planforge.runtime.messages import ShapeRange, Typing
from planforge.steps.core.ends import pixel_inputs
from tests.support.heads import expected_rows, folded_head, head_feed
from tests.support.models import FLOAT, Builder

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
HALF = onnx.TensorProto.FLOAT16


@pytest.mark.parametrize("opset", [13, 19])
@pytest.mark.parametrize("head", HEADS)
def test_each_head_gives_the_best_boxes_that_its_decoder_gives(head, opset):
    converted, decoding = folded_head(head, opset=opset)
    onnx.checker.check_model(ir.to_proto(converted.model), full_check=True)
    feed = head_feed(head, batch=3)
    found = Session(converted.model).run(feed)
    assert {name: (array.shape, array.dtype) for name, array in found.items()} == {
        "detections": ((3, 20, 6), np.float32)
    }
    np.testing.assert_allclose(found["detections"], expected_rows(decoding, feed, 20), rtol=1e-5, atol=1e-3)


def test_a_model_with_fewer_boxes_than_max_boxes_gives_all_of_them():
    converted, decoding = folded_head("yolov10", max_boxes=3000)
    feed = head_feed("yolov10", batch=1)
    np.testing.assert_allclose(
        Session(converted.model).run(feed)["detections"], expected_rows(decoding, feed, 50)
    )


@pytest.mark.parametrize("head", HEADS)
def test_a_builder_that_may_use_fp16_anywhere_is_held_to_exact_boxes(head):
    converted, decoding = folded_head(head, typing=Typing(strong=False, flags=("fp16",)))
    feed = head_feed(head, batch=2)
    found = Session(simulation(converted.model, converted.typing), optimise=False).run(feed)
    np.testing.assert_allclose(found["detections"], expected_rows(decoding, feed, 20), rtol=1e-5, atol=1e-3)


def test_a_calibration_cache_follows_the_input_and_has_no_range_for_the_decoding():
    typing = Typing(strong=False, flags=("int8",))
    converted, _ = folded_head("yolov8", typing=typing, ranges={"images": 1.0, "given_y": 3.0, "y": 640.0})
    assert converted.ranges == {"images/in_engine/Mul_output": 1.0, "given_y": 3.0}


def test_an_output_whose_rows_depend_on_the_picture_is_refused():
    with pytest.raises(InputError, match=r"'y' is \[1, \?, 6\]\. Export the model with a fixed number"):
        folded_head("yolov10", sized_by_data=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "image"),
    [
        ((1, 3, 8, 12), FLOAT, IMAGENET),
        ((1, 8, 12, 3), FLOAT, IMAGENET),
        ((1, 3, 8, 12), HALF, IMAGENET),
        ((1, 3, 8, 12), FLOAT, {"color": "bgr", "scale": 1}),
        ((1, 3, 8, 12), FLOAT, {"color": "bgr", "scale": 1, "mean": [104, 117, 123]}),
        ((1, 1, 8, 12), FLOAT, {"mean": 0.5, "std": 0.5}),
    ],
)
def test_pixels_become_what_the_dataset_would_feed(shape, dtype, image):
    net = Builder()
    net.op("Identity", net.input("x", shape, dtype), out="y")
    model = ir.from_proto(net.model(y=(list(shape), dtype)))
    name = onnx.helper.tensor_dtype_to_np_dtype(dtype).name
    target = Input("x", name, ShapeRange(shape, shape, shape), ImageSettings(**image, in_engine=True))
    photo = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
    if 1 in shape[1:]:
        photo[...] = photo[..., :1]
    preprocessor, pixels = preprocessor_for(target), pixel_inputs([target])
    values = preprocessor.normalisation.apply(preprocessor.fitted(photo))

    take_pixels(model, *pixels)

    frame = photo[None, ..., : preprocessor.channels]
    assert [node.op_type for node in model.graph.inputs[0].consumers()] == ["Cast"]
    np.testing.assert_allclose(
        Session(model).run({"x": frame})["y"], values, atol=2e-3 if dtype == HALF else 1e-5
    )
    np.testing.assert_array_equal(with_pixels({"x": values}, pixels)["x"], frame)


def test_arrays_that_no_pixels_give_are_refused():
    shape = (1, 3, 4, 4)
    pixels = pixel_inputs(
        [Input("x", "float32", ShapeRange(shape, shape, shape), ImageSettings(in_engine=True))]
    )
    with pytest.raises(InputError, match=r"stands for -510 to -510\. Correct its `scale`"):
        with_pixels({"x": np.full(shape, -2, np.float32)}, pixels)
