"""Deciding each node's precision. Nothing is written into the graph here."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from planforge.calibration.cache import usable
from planforge.graph.nodes import constant, name_of, opset_of, required
from planforge.precision import ops
from planforge.precision.float.casts import is_retypable
from planforge.precision.float.hazards import FP16_TINY, find_hazards
from planforge.precision.formats import KeepFp32
from planforge.precision.recipe import Recipe
from planforge.runtime.errors import InputError


@dataclass
class PrecisionPlan:
    """The precision of each node, by node name."""

    lowered: set[str] = field(default_factory=set)
    """The nodes that run in FP16 or BF16."""
    kept: set[str] = field(default_factory=set)
    """The nodes that must run in FP32, unquantized."""
    quantized: dict[str, str] = field(default_factory=dict)
    """The quantized layers, each with its precision."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why a node is above the precision that was asked for."""
    warnings: list[str] = field(default_factory=list)

    def keep(self, reasons: Mapping[str, str]) -> None:
        self.kept.update(reasons)
        self.reasons = {**reasons, **self.reasons}


def unfit_for_16_bits(model: ir.Model, recipe: Recipe, original_fp32: frozenset[str]) -> dict[str, str]:
    """The nodes that stay in FP32 unasked, with the reasons. Those of `original_fp32` are among them."""
    if recipe.floats == "fp32":
        return {}
    hazards = find_hazards(model.graph, recipe.floats, recipe.observed or {})
    return hazards | dict.fromkeys(original_fp32, "the model has it in FP32")


def make_plan(model: ir.Model, recipe: Recipe, unfit: Mapping[str, str]) -> PrecisionPlan:
    """Plan for a model that is all FP32. The nodes of `unfit` stay so."""
    plan = PrecisionPlan()
    nodes = [node for node in model.graph.all_nodes() if node.op_type != "Constant"]
    plan.keep(_named_by("keep_fp32", recipe.keep_fp32, nodes, plan.warnings))
    plan.keep({lift.node: lift.why for lift in recipe.lifted if lift.to == "fp32"})
    plan.keep(unfit)
    if is_prequantized(model):
        _follow_existing_qdq(nodes, recipe, plan)
    elif recipe.format.uses_qdq:
        _choose_quantized(nodes, recipe, plan)
    if recipe.floats != "fp32":
        opset = opset_of(model)
        plan.lowered = {name_of(node) for node in nodes if is_retypable(node, opset)} - plan.kept
        plan.lowered -= _moves_between_fp32(nodes, plan.lowered)
    return plan


def is_prequantized(model: ir.Model) -> bool:
    return any(node.op_type == "DequantizeLinear" for node in model.graph.all_nodes())


def _named_by(key: str, keep: KeepFp32, nodes: list[ir.Node], warnings: list[str]) -> dict[str, str]:
    reasons = {}
    for op_type in keep.op_types:
        matches = [name_of(node) for node in nodes if node.op_type.lower() == op_type.lower()]
        if not matches:
            warnings.append(f"{key} names the op type {op_type}, which the graph does not have.")
        reasons.update(dict.fromkeys(matches, f"{key} names the op type {op_type}"))
    names = [name_of(node) for node in nodes]
    for pattern in keep.names:
        # Not fnmatch: exporters put square brackets in names.
        wildcards = re.compile(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), re.DOTALL)
        if not (matches := list(filter(wildcards.fullmatch, names))):
            nearest = ", ".join(map(repr, difflib.get_close_matches(pattern, names, cutoff=0)))
            raise InputError(
                f"{key}: no node is named {pattern!r}; the nearest names are {nearest}. "
                "Correct it or remove it. Nodes that were folded or fused away cannot be named."
            )
        reasons.update(dict.fromkeys(matches, f"{key} names {pattern}"))
    return reasons


def _choose_quantized(nodes: list[ir.Node], recipe: Recipe, plan: PrecisionPlan) -> None:
    needs_ranges, ranges = recipe.format.needs_ranges, recipe.ranges or {}
    if needs_ranges and recipe.ranges is None:
        raise InputError(
            f"{recipe.precision.upper()} needs the range of each tensor, and there is no calibration. "
            "Name a calibration dataset or an existing cache."
        )
    lifted = {lift.node: lift.why for lift in recipe.lifted}
    lifted |= _named_by("keep_fp16", recipe.keep_fp16, nodes, plan.warnings)
    layers = [node for node in nodes if node.op_type in ops.LAYERS and name_of(node) not in plan.kept]
    unranged = []
    for layer in layers:
        data = ops.operands(layer)[0]
        why = lifted.get(name_of(layer)) or _lacks_kernel(layer, recipe)
        if not why and needs_ranges and not usable(ranges.get(name_of(data))):
            why = f"the calibration has no usable range for {data.name}"
            unranged.append(name_of(data))
        if why:
            plan.reasons[name_of(layer)] = why
        else:
            plan.quantized[name_of(layer)] = recipe.precision
    if unranged:
        plan.warnings.append(
            f"{len(unranged)} of {len(layers)} layers are not quantized, because the calibration has no "
            f"usable range for their inputs, such as {unranged[0]!r}."
        )


def _lacks_kernel(layer: ir.Node, recipe: Recipe) -> str | None:
    data, weights = ops.operands(layer)
    array = constant(weights)
    if array is None or ops.is_constant(data) or data.dtype != ops.FLOAT:
        return "only layers with constant weights are quantized"
    grouped = layer.attributes.get_int("group", 1) != 1
    if (layer.op_type == "MatMul" and array.ndim != 2) or (layer.op_type == "ConvTranspose" and grouped):
        return "TensorRT cannot scale these weights by output channel"
    if (multiple := recipe.format.channel_multiple) and layer.op_type.startswith("Conv"):
        plain = layer.op_type == "Conv" and array.ndim == 4 and not grouped
        if not plain or array.shape[0] % multiple or array.shape[1] % multiple:
            asked = recipe.precision.upper()
            return f"{asked} convolutions must be 2D and ungrouped, with channels in multiples of {multiple}"
    return None


def _follow_existing_qdq(nodes: list[ir.Node], recipe: Recipe, plan: PrecisionPlan) -> None:
    """Plan for a model that brings its own Q/DQ nodes."""
    for layer in nodes:
        if layer.op_type in ops.LAYERS:
            sources = [value.producer() for value in ops.operands(layer)]
            if all(source and source.op_type == "DequantizeLinear" for source in sources):
                stored = required(layer.predecessors()[0]).dtype or ir.DataType.INT8
                plan.quantized[name_of(layer)] = ops.QUANTIZED_TYPES.get(stored, "int8")
    for node in nodes:
        scales = constant(node.inputs[1]) if node.op_type in ops.QDQ else None
        if scales is not None and recipe.floats == "fp16" and scales.min() < FP16_TINY / 16:
            plan.keep({name_of(node): f"the scale {scales.min():.3g} of {node.name} underflows FP16"})
    # A cast between a Q, its DQ and their readers would stop TensorRT from fusing them.
    pairs = (node for node in nodes if node.op_type in ops.QDQ)
    links = [(name_of(node), name_of(user)) for node in pairs for user in node.successors()]
    while mixed := [link for link in links if len(plan.kept.intersection(link)) == 1]:
        plan.kept.update(name for link in mixed for name in link)


def _moves_between_fp32(nodes: list[ir.Node], lowered: set[str]) -> set[str]:
    """Nodes that only rearrange FP32 values for FP32 readers. Lowering them would just add two casts."""
    copiers: set[ir.Node] = set()
    for node in reversed(nodes):
        if node.op_type in ops.MOVES and all(
            user in copiers or name_of(user) not in lowered for user in node.successors()
        ):
            copiers.add(node)
    moves: set[str] = set()
    for node in filter(copiers.__contains__, nodes):
        sources = [value.producer() for value in ops.activations(node)]
        if any(not each or name_of(each) in moves or name_of(each) not in lowered for each in sources):
            moves.add(name_of(node))
    return moves
