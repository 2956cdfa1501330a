"""What the planner needs to know of an ONNX file, in a form that is read without importing ONNX."""

from dataclasses import dataclass

from planforge.runtime.messages import CustomOp, TensorSpec


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    opset: int
    operators: dict[str, int]
    """How often each op occurs, in subgraphs and functions too. ONNX Runtime's own carry their domain."""
    custom_ops: tuple[CustomOp, ...]
    external_files: tuple[str, ...]
    """Relative to the model's folder, which they never leave."""
    foldable: tuple[str, ...] = ()
    """Ops that read only constants and shapes, which preparation may therefore remove."""
    quirks: tuple[str, ...] = ()
    """What it holds that some TensorRT, or some precision, cannot take as it is."""
    scaled_inputs: tuple[str, ...] = ()
    """Those that the graph divides by 255 itself."""
