"""A summary of an ONNX file, and the check that a target supports its ops.

The planner imports this module, so it must import neither NumPy nor ONNX.
"""

from dataclasses import dataclass, field

from planforge.runtime.errors import InputError
from planforge.runtime.messages import CustomOp, Device, TensorSpec

DECOMPOSABLE = frozenset(
    {"Attention", "CastLike", "Celu", "CenterCropPad", "Gelu", "GroupNormalization"}
    | {"HardSwish", "LayerNormalization", "MeanVarianceNormalization", "Mish", "RMSNormalization"}
    | {"RotaryEmbedding", "Swish"}
)
"""Ops that are decomposed into simpler ones for a target that lacks them."""
_RENAMED = {"Scatter", "Upsample"}  # replaced by ScatterElements and Resize when the opset is raised
_LISTS = {"ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceLength", "SplitToSequence"}
DATA_DEPENDENT = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})
"""Ops whose output size depends on the values of their input."""


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    opset: int
    operators: dict[str, int]
    """How often each op occurs, in subgraphs and functions too. Contrib op names include the domain."""
    custom_ops: tuple[CustomOp, ...]
    external_files: tuple[str, ...]
    """The files of its external weights, relative to the model's folder and always inside it."""
    foldable: tuple[str, ...] = ()
    """Ops that read only constants and shapes, which preparation may therefore remove."""
    quirks: tuple[str, ...] = ()
    """Patterns in the graph that some TensorRT version or precision mishandles; see passes/quirks.py."""
    scaled_inputs: tuple[str, ...] = ()
    """The inputs that the graph itself divides by 255."""
    metadata: dict[str, str] = field(kw_only=True)
    """What its exporter wrote into it, such as the names of its classes."""

    def fixed_output_shapes(self) -> dict[str, list[int | None]] | None:
        """The outputs' shapes, if the file fixes every size but the batch's."""
        shapes = {
            output.name: [size if isinstance(size, int) and size > 0 else None for size in output.shape]
            for output in self.outputs
        }
        return shapes if all(shape and all(shape[1:]) for shape in shapes.values()) else None


def require_buildable(signature: Signature, device: Device, has_plugins: bool) -> None:
    """Refuse ops that the target lacks even after preparation, unless its plugins might supply them."""
    fingerprint, abilities = device.fingerprint, device.abilities
    runtime = f"{'TensorRT-RTX' if fingerprint.runtime == 'rtx' else 'TensorRT'} {fingerprint.tensorrt}"
    ignores_reduction = fingerprint.runtime == "tensorrt" and fingerprint.release < (10,)
    if ignores_reduction and "reducing_scatter" in signature.quirks:
        raise InputError(
            f"{runtime} ignores a scatter's `reduction`, and would overwrite where the model adds or "
            "multiplies. Use TensorRT 10 or later, or export the model without it."
        )
    if has_plugins:
        return
    available = {*abilities.operators, *abilities.plugin_creators, *signature.foldable}
    available |= DECOMPOSABLE | _RENAMED | (set() if "live_sequence" in signature.quirks else _LISTS)
    # The parser ignores domains, so ONNX Runtime's com.microsoft.Gelu is as good as the standard's.
    lacking = [name for name in signature.operators if abilities.operators and name not in available]
    contrib = [name for name in lacking if "." in name and name.rpartition(".")[2] not in abilities.operators]
    standard = [name for name in lacking if "." not in name]
    # Ops named TRT_* are the parser's own extensions. The worker checks those on the target.
    named = {op.name for op in signature.custom_ops if not op.name.startswith("TRT_")}
    custom = sorted(named - {*abilities.operators, *abilities.plugin_creators})

    def counted(names: list[str]) -> str:
        return ", ".join(f"{name} ({signature.operators[name]}x)" for name in names)

    problems = []
    if standard:
        remedy = "Export the model without them, or name a library that provides them under `plugins`."
        if DATA_DEPENDENT.issuperset(standard):
            remedy = "Keep a fixed number of rows with TopK, or do this step outside the model."
        problems.append(f"{runtime} cannot build {counted(standard)}. {remedy}")
    if contrib:
        problems.append(
            f"{runtime} cannot build {counted(contrib)}, which only ONNX Runtime has. "
            "Use the model as it was before ONNX Runtime optimised or quantized it."
        )
    if custom:
        problems.append(
            f"{runtime} has no plugin for the custom op {', '.join(custom)}. "
            "Name its library under `plugins` in the project file, or with --plugin_lib."
        )
    if problems:
        raise InputError("\n".join(problems))
