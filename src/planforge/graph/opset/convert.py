"""Moving a model to another opset.

onnx.version_converter is not used: it has no way down for most ops of 18 and later, refuses plugins in
the default domain, and needs the model serialised.
"""

from collections.abc import Collection

import onnx
import onnx_ir as ir

from planforge.graph.edit import Editor
from planforge.graph.nodes import describe, formal_type, inner_nodes, is_standard, opset_of, schema
from planforge.graph.opset.adapters import CHANGES, Unconvertible
from planforge.graph.opset.decompose import decompose
from planforge.graph.passes.fold import ConstantFolder, Folding, annotate
from planforge.graph.passes.infer import ShapeError
from planforge.graph.signature import DECOMPOSABLE
from planforge.runtime.errors import InputError

LOWEST_OPSET = 13
"""The first opset with per-channel Q/DQ. Every supported TensorRT parses it, so no model goes lower."""


def to_opset(model: ir.Model, version: int, operators: Collection[str] = ()) -> ir.Model:
    """Copy a model into another opset. Ops not among the target's `operators` are decomposed if possible."""
    if not LOWEST_OPSET <= version <= (newest := onnx.defs.onnx_opset_version()):
        raise InputError(f"Cannot move a model to opset {version}; choose {LOWEST_OPSET} to {newest}.")
    model = model.clone()
    annotate(model)
    converter = _OpsetConverter(model, version, operators)
    for node in list(model.graph.all_nodes()):
        try:
            converter.convert(node, opset_of(model))
        except (Unconvertible, ShapeError) as error:
            reason = error if isinstance(error, Unconvertible) else "it has no simpler form for these inputs"
            raise InputError(
                f"{describe(node)} cannot be moved from opset {opset_of(model)} to {version}, "
                f"because {reason}. Export the model with opset {version}, or use a newer TensorRT."
            ) from None
    model.opset_imports[""] = version
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    annotate(model)
    return model


class _OpsetConverter:
    def __init__(self, model: ir.Model, target: int, operators: Collection[str]) -> None:
        self._model = model
        self._editor = Editor(model)
        self._target = target
        self._operators = operators

    def convert(self, node: ir.Node, source: int) -> None:
        if not is_standard(node):
            return
        while schema(node.op_type, source) is None:  # TensorRT allows an op newer than the model's opset
            source += 1
        if self._must_decompose(node, source):
            with self._editor.recording() as parts:
                written_in = decompose(node, source, self._editor)
                # ONNX's definitions compute operands, such as axes, that older opsets need as constants.
                ConstantFolder(self._model, Folding.SHAPES, written_in, self._editor).visit(tuple(parts))
            for part in (part for part in parts if part.graph is not None):
                for inner in (part, *inner_nodes(part)):
                    self.convert(inner, written_in)
        elif source != self._target:
            self._adapt(node, source)

    def _must_decompose(self, node: ir.Node, source: int) -> bool:
        if node.op_type == "GroupNormalization" and min(source, self._target) < 21:
            return True  # ONNX withdrew the form from before opset 21
        lacking = bool(self._operators) and node.op_type not in self._operators
        return schema(node.op_type, self._target) is None or (lacking and node.op_type in DECOMPOSABLE)

    def _adapt(self, node: ir.Node, source: int) -> None:
        rising = source < self._target
        for change in CHANGES if rising else reversed(CHANGES):
            crossed = min(source, self._target) < change.opset <= max(source, self._target)
            if crossed and node.op_type in change.op_types:
                with self._editor.recording() as added:
                    (change.up if rising else change.down)(node, self._editor)
                for part in added:  # the rewrite's new nodes are in the opset that it led to
                    self.convert(part, change.opset if rising else change.opset - 1)
                if node.graph is None:
                    return
        self._conform(node, source)

    def _conform(self, node: ir.Node, source: int) -> None:
        """Drop attributes that the new opset lacks if they have their default value; refuse what is left."""
        old, new = schema(node.op_type, source), schema(node.op_type, self._target)
        if old is None or new is None or old.since_version == new.since_version:
            return
        for name in set(node.attributes) - set(new.attributes):
            given, default = node.attributes.pop(name), old.attributes[name].default_value
            if not default.name or given.value != ir.serde.deserialize_attribute(default).value:
                raise Unconvertible(f"it sets `{name}`")
        if len(node.inputs) > new.max_input or len(node.outputs) > new.max_output:
            raise Unconvertible("it has inputs or outputs that the op has not in that opset")
        for formals, values in ((new.inputs, node.inputs), (new.outputs, node.outputs)):
            for index, value in enumerate(values):
                kind = None if value is None else value.type
                allowed = formal_type(formals, index)[1]
                if isinstance(kind, ir.TensorType) and kind.dtype not in allowed:
                    raise Unconvertible(f"it works on {kind.dtype.name}")
