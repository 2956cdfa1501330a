"""The longer bodies of `Step.run`. They import ONNX and NumPy, which planning must not."""
