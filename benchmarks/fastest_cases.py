"""The models of `benchmarks.fastest`, each with its task and preprocessing."""

from pathlib import Path

import numpy as np
import onnx

FASTESTDET_HEAD = Path(__file__).with_name("fastestdet_head.py")
CASES = {
    "yolov5n": {"task": {"type": "detect", "head": "yolov5"}, "image": {"resize": "letterbox"}},
    "fastestdet": {
        "task": {"type": "detect", "decode": f"{FASTESTDET_HEAD}:boxes", "classes": 80},
        "image": {"color": "bgr"},
    },
    "resnet18": {
        "task": {"type": "classify"},
        "image": {"resize": "crop", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
    },
}


def write_at_batch(case: str, source: Path, batch: int, destination: Path) -> str:
    """Save the model with a fixed batch size, for both sides to build. Gives its input's name."""
    model = onnx.load(source)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = batch
    del model.graph.value_info[:]
    if case == "fastestdet":  # its channel shuffles have a batch of 1 written in
        for tensor in model.graph.initializer:
            if tensor.data_type == onnx.TensorProto.INT64 and list(tensor.dims) == [3]:
                shape = onnx.numpy_helper.to_array(tensor) * np.array([batch, 1, 1])
                tensor.CopyFrom(onnx.numpy_helper.from_array(shape, tensor.name))
    onnx.save(model, destination)
    return model.graph.input[0].name
