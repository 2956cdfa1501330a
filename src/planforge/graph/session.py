"""Running models with ONNX Runtime on the CPU. No other module creates its sessions."""

import functools
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from planforge.graph.io.files import is_big, save, to_bytes
from planforge.graph.nodes import static_shape
from planforge.runtime.errors import PlanforgeError

_PROVIDERS = ["CPUExecutionProvider"]
_FATAL_ONLY = 4  # a log level: errors arrive as exceptions, and need not be printed as well
_NEWEST_IR_VERSION = 11  # the onnx package writes a newer one than ONNX Runtime of the same date reads


class SessionError(PlanforgeError):
    """ONNX Runtime could not load or run a graph."""


class Session:
    """A model loaded in ONNX Runtime. `run` may be called from several threads."""

    def __init__(
        self, model: ir.Model, optimise: bool = True, threads: int | None = None, arena: bool = True
    ) -> None:
        """With `arena=False`, sessions share one memory arena, so each reuses what another has freed."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads or 0
        # Spinning threads starve whatever runs between two calls: a decoder, or another session.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Q/DQ nodes stand for what TensorRT will compute, so they must not be moved or fused.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.disable_double_qdq_remover", "1")
        options.enable_cpu_mem_arena = options.enable_mem_pattern = arena
        if not arena:
            _register_shared_arena()
            options.add_session_config_entry("session.use_env_allocators", "1")
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        with _source(model) as source, _explained("load"):
            self._session = onnxruntime.InferenceSession(source, options, _PROVIDERS, enable_fallback=False)
        self.inputs = tuple(spec.name for spec in self._session.get_inputs())
        self.outputs = tuple(spec.name for spec in self._session.get_outputs())

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Every output, by name. Entries of `feed` that are not inputs are ignored."""
        with _explained("run"):
            results = self._session.run(None, {name: feed[name] for name in self.inputs if name in feed})
        return dict(zip(self.outputs, results, strict=True))


@functools.cache
def _register_shared_arena() -> None:
    """Without any arena, the C library's aligned allocations fragment and use three times the memory."""
    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cpu", kind, 0, onnxruntime.OrtMemType.DEFAULT)
    unlimited_and_exact = onnxruntime.OrtArenaCfg(0, 1, -1, -1)
    onnxruntime.create_and_register_allocator(memory, unlimited_and_exact)


@contextmanager
def _source(model: ir.Model) -> Iterator[bytes | Path]:
    model = model.clone()
    model.ir_version = min(model.ir_version, _NEWEST_IR_VERSION)
    # Exporters give one name to sizes that differ, and ONNX Runtime would share a buffer between them.
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        if value.is_graph_output() or static_shape(value) is None:
            value.shape = None
    if is_big(model):
        with tempfile.TemporaryDirectory(prefix="planforge-") as folder:
            yield save(model, Path(folder)).onnx
    else:
        yield to_bytes(model)


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exception classes have no other common base
        reason = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
        raise SessionError(f"ONNX Runtime could not {action} the graph: {reason}") from error
