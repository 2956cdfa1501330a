"""Describing the GPU, TensorRT and CUDA of a target."""
