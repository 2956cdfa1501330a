"""The plain build script that planforge replaces: builder flags and TensorRT's own calibrators.

    python benchmarks/fastest_peer.py MODEL.onnx OUT.engine {fp16,entropy,minmax} BATCHES.npy TIMING_CACHE

It needs only TensorRT 8, pycuda and NumPy. BATCHES.npy holds the preprocessed calibration batches.
"""

import sys
from pathlib import Path

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401
import tensorrt as trt
from pycuda import driver

CALIBRATORS = {"entropy": trt.IInt8EntropyCalibrator2, "minmax": trt.IInt8MinMaxCalibrator}


def calibrator(base: type, batches: np.ndarray, cache: Path) -> object:
    memory, remaining = driver.mem_alloc(batches[0].nbytes), iter(batches)

    class Calibrator(base):
        def get_batch_size(self):
            return 1  # the network's own shape holds the batch

        def get_batch(self, names):
            if (batch := next(remaining, None)) is None:
                return None
            driver.memcpy_htod(memory, np.ascontiguousarray(batch))
            return [int(memory)]

        def read_calibration_cache(self):
            return cache.read_bytes() if cache.exists() else None

        def write_calibration_cache(self, content):
            cache.write_bytes(content)

    return Calibrator()


def build(model: Path, engine: Path, kind: str, batches: Path, timings: Path) -> None:
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(model)):
        sys.exit(str(parser.get_error(0)))
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    libraries = (trt.TacticSource.CUBLAS, trt.TacticSource.CUBLAS_LT, trt.TacticSource.CUDNN)
    config.set_tactic_sources(config.get_tactic_sources() & ~sum(1 << int(each) for each in libraries))
    config.set_flag(trt.BuilderFlag.FP16)
    if kind in CALIBRATORS:
        config.set_flag(trt.BuilderFlag.INT8)
        data = np.load(batches, mmap_mode="r")
        config.int8_calibrator = calibrator(CALIBRATORS[kind], data, engine.with_suffix(".cache"))
    cache = config.create_timing_cache(timings.read_bytes() if timings.exists() else b"")
    config.set_timing_cache(cache, False)
    if (plan := builder.build_serialized_network(network, config)) is None:
        sys.exit("the build failed")
    engine.write_bytes(plan)
    engine.with_suffix(".timing").write_bytes(cache.serialize())


if __name__ == "__main__":
    model, engine, kind, batches, timings = sys.argv[1:]
    build(Path(model), Path(engine), kind, Path(batches), Path(timings))
