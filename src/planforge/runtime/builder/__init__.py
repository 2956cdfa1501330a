"""From an ONNX graph to an engine or a calibration cache."""
