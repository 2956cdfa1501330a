"""Cross-layer equalisation: evening out a tensor's channels, which must all share one INT8 scale.

A channel can be multiplied in the convolution that writes it and divided in those that read it, if only ReLU,
pooling and sums lie between. The model computes the same, and weak channels get more levels. This is done
only beside depthwise layers, whose channels differ most. In dense networks a weak channel is usually one that
fires rarely, and raising it gets it clipped.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from planforge.graph.edit import Editor
from planforge.graph.nodes import constant, name_of, operand
from planforge.precision import ops

_LINEAR_IN_SCALE = ops.AVERAGES | {"GlobalMaxPool", "Identity", "LeakyRelu", "MaxPool", "Relu"}
_GREATEST_GAIN = 32.0  # a channel that was nearly zero on these samples may be large on others


@dataclass
class ScaleGroup:
    """Tensors whose channels must be scaled alike, with the layers that write and read them."""

    tensors: list[ir.Value] = field(default_factory=list)
    writers: list[ir.Node] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)

    @property
    def read(self) -> list[str]:
        return [name_of(ops.operands(reader)[0]) for reader in self.readers]


def find_scale_groups(graph: ir.Graph) -> Iterator[ScaleGroup]:
    seen: set[ir.Value] = set()
    for node in graph:
        if node.op_type == "Conv" and node.outputs[0] not in seen:
            group, closed = _grow(node.outputs[0])
            seen.update(group.tensors)
            if closed and group.readers and any(map(_is_depthwise, group.writers + group.readers)):
                yield group


def _is_depthwise(layer: ir.Node) -> bool:
    grouped = layer.op_type == "Conv" and layer.attributes.get_int("group", 1) > 1
    return grouped and ops.weights_of(layer).shape[1] == 1


def _grow(start: ir.Value) -> tuple[ScaleGroup, bool]:
    """The group around a tensor, and whether every layer at its edge can absorb a scale."""
    group, closed = ScaleGroup([start]), True
    for value in group.tensors:  # grows as it is walked
        closed &= not value.is_graph_output() and value.producer() is not None
        for node in filter(None, (value.producer(), *value.consumers())):
            if _passes_scale(node):
                joined = (*ops.activations(node), node.outputs[0])
                group.tensors += [other for other in dict.fromkeys(joined) if other not in group.tensors]
            elif not _absorbs_scale(node) or node.graph is not start.graph:
                closed = False
            elif node is not value.producer():
                group.readers.append(node)
            else:
                group.writers.append(node)
                closed &= node.op_type == "Conv"
    return group, closed


def _passes_scale(node: ir.Node) -> bool:
    shapes = [value.shape for value in ops.activations(node)]
    if node.op_type == "Add":
        return len(shapes) == 2 and shapes[0] is not None and shapes[0] == shapes[1]
    if node.op_type in ("Flatten", "Reshape"):
        before, after = (shapes or [None])[0], node.outputs[0].shape
        if before is None or after is None:
            return False
        return len(after) == 2 and before[:2] == after[:] and set(before[2:]) == {1}
    return node.op_type in _LINEAR_IN_SCALE


def _absorbs_scale(node: ir.Node) -> bool:
    fixed = all(value is None or ops.is_constant(value) for value in node.inputs[1:])
    return node.op_type in ("Conv", "Gemm") and fixed and not node.attributes.get_int("transA", 0)


def equalise(model: ir.Model, groups: list[ScaleGroup], peaks: Mapping[str, np.ndarray]) -> None:
    """Rescale in place, given each channel's greatest magnitude."""
    editor = Editor(model)
    for group in groups:
        gains = _gains(group, peaks)
        for writer in group.writers:
            for index in (1, 2):
                if (array := constant(operand(writer, index))) is not None:
                    editor.replace_constant(writer, index, (array.T * gains).T)
        for reader in group.readers:
            editor.replace_constant(reader, 1, _divided(reader, gains))
    editor.remove_unused()


def _gains(group: ScaleGroup, peaks: Mapping[str, np.ndarray]) -> np.ndarray:
    def relative(arrays: list[np.ndarray]) -> np.ndarray:
        shares = np.max([array / max(array.max(), 1e-30) for array in arrays], axis=0)
        return np.asarray(np.maximum(shares, 1 / _GREATEST_GAIN))

    strength = relative([peaks[name] for name in group.read])
    mixing = [weights for weights in map(_by_input_channel, group.readers) if weights.shape[2] > 1]
    if not mixing:  # only depthwise readers, whose per-channel weight scales absorb any gain
        return np.asarray(1 / strength, np.float32)
    # In other readers, evener activations make for less even weights, so equalise only in part.
    weight = relative([np.abs(weights).max(axis=(1, 3)).ravel() for weights in mixing])
    gains = weight**0.25 / strength**0.75
    return np.asarray(gains / (gains * strength).max(), np.float32)


def _by_input_channel(reader: ir.Node) -> np.ndarray:
    """A layer's weights as (group, output channel, input channel, kernel position)."""
    weights = ops.weights_of(reader)
    weights = weights.T if ops.channel_axis(reader) else weights
    groups = reader.attributes.get_int("group", 1)
    return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)


def _divided(reader: ir.Node, gains: np.ndarray) -> np.ndarray:
    grouped, shape = _by_input_channel(reader), ops.weights_of(reader).shape
    divided: np.ndarray = grouped / gains.reshape(len(grouped), 1, -1, 1)
    return divided.reshape(shape[::-1]).T if ops.channel_axis(reader) else divided.reshape(shape)
