"""Converting a model: precision goes into the graph, or into builder flags for a weakly typed target."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from planforge.calibration.cache import usable
from planforge.graph.nodes import is_custom, name_of, opset_of, required, subgraphs
from planforge.graph.opset.convert import LOWEST_OPSET, to_opset
from planforge.graph.passes.pointwise import merge_branches
from planforge.graph.passes.shuffles import fold_shuffles
from planforge.graph.passes.siblings import merge_siblings
from planforge.precision import ops
from planforge.precision.costs import Costs, count_costs
from planforge.precision.float import casts
from planforge.precision.float.hazards import FP16_MAX
from planforge.precision.formats import WITH_QDQ
from planforge.precision.plan import PrecisionPlan, is_prequantized, make_plan, unfit_for_16_bits
from planforge.precision.quantize import implicit, qdq
from planforge.precision.quantize.placement import place
from planforge.precision.recipe import Recipe
from planforge.precision.summary import Lift, Summary, total_shares
from planforge.runtime.messages import Typing


@dataclass(frozen=True)
class Converted:
    model: ir.Model
    typing: Typing
    ranges: dict[str, float] | None
    """The ranges to give TensorRT as a calibration cache. None unless INT8 comes from a cache."""
    summary: Summary


def convert(model: ir.Model, recipe: Recipe) -> Converted:
    """Convert a specialised model. Its inputs and outputs keep their names and types."""
    return SourceModel.of(model, recipe).convert()


@dataclass(frozen=True)
class SourceModel:
    """A model widened to FP32 and raised to the opset its recipe needs, ready for repeated conversions."""

    model: ir.Model
    recipe: Recipe
    costs: Costs
    original_fp32: frozenset[str]
    """In a model that came in mixed precision, the nodes that were in FP32. They stay so."""
    unfit: Mapping[str, str]
    """Those, and the nodes that 16 bits would harm, with the reasons."""
    rounded: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Tuned weights by layer name, which replace a layer's own if it is quantized."""

    @classmethod
    def of(cls, model: ir.Model, recipe: Recipe) -> "SourceModel":
        prequantized = is_prequantized(model)
        if prequantized:
            recipe = replace(recipe, quantization="qdq")
        recipe.require_supported()
        opset = _least_opset(recipe, prequantized)
        model = to_opset(model, opset) if opset_of(model) < opset else model.clone()
        if prequantized and not recipe.abilities.strong_typing:
            qdq.store_weights_as_floats(model)
        narrow = casts.widen(model)
        casts.drop_redundant_casts(model)
        original_fp32: frozenset[str] = frozenset()
        if any(node.op_type in ops.LAYERS for node in narrow):
            computing = (node for node in model.graph.all_nodes() if node.op_type != "Cast")
            original_fp32 = frozenset(name_of(node) for node in computing if node not in narrow)
        recipe = _with_full_ranges(model, recipe)
        unfit = unfit_for_16_bits(model, recipe, original_fp32)
        return cls(model, recipe, count_costs(model, recipe.shapes), original_fp32, unfit)

    @property
    def prequantized(self) -> bool:
        return is_prequantized(self.model)

    @property
    def scaling(self) -> qdq.Scaling:
        fp16_scales = self.recipe.strong and self.recipe.floats == "fp16"
        return qdq.Scaling(ops.DTYPES[self.recipe.precision], fp16_scales)

    def with_lifts(self, lifts: tuple[Lift, ...]) -> "SourceModel":
        return replace(self, recipe=replace(self.recipe, lifted=self.recipe.lifted + lifts))

    def plan(self) -> PrecisionPlan:
        return make_plan(self.model, self.recipe, self.unfit)

    def convert(self) -> Converted:
        recipe, plan, model = self.recipe, self.plan(), self.model.clone()
        by_cache = recipe.by_cache and bool(plan.quantized) and not self.prequantized
        for precision in set(plan.quantized.values()):
            recipe.require(precision, "The model's own Q/DQ nodes ask for it; export it without them.")
        if by_cache and recipe.dla and (gaps := implicit.unranged(model.graph, recipe.ranges or {})):
            plan.warnings.append(
                f"DLA needs a range on every tensor, and {len(gaps)} have none, such as {gaps[0]!r}. "
                "Their layers leave INT8."
            )
        summary = _summarise(self, plan)
        if plan.quantized and not by_cache and not self.prequantized:
            added = self.write_qdq(model, plan, qdq.Quantizer)
            plan.lowered.update(added if recipe.floats != "fp32" else ())
        plan.lowered.update(map(name_of, _save_kernels(model, plan.lowered, recipe)))
        if not recipe.strong:
            ranges = dict(recipe.ranges or {}) if by_cache else None
            return Converted(model, _flags_and_pins(model, plan, recipe.floats, by_cache), ranges, summary)
        casts.retype(model, dict.fromkeys(plan.lowered, ops.DTYPES[recipe.floats]))
        casts.drop_redundant_casts(model)
        casts.separate_casts_from_recurrences(model)
        return Converted(model, Typing(strong=True), None, summary)

    def write_qdq(self, model: ir.Model, plan: PrecisionPlan, kind: type[qdq.Quantizer]) -> list[str]:
        """Quantize a copy of the model in place, and give the names of the new nodes."""
        quantizer = kind(model, self.scaling)
        for pair in place(model.graph, plan, self.recipe):
            quantizer.activation(pair.value, pair.amax, pair.readers)
        for node in list(model.graph.all_nodes()):
            if name_of(node) in plan.quantized:
                quantizer.weights(node, self.rounded.get(name_of(node)))
        quantizer.remove_unused()
        return quantizer.added


def _save_kernels(model: ir.Model, lowered: Collection[str], recipe: Recipe) -> list[ir.Node]:
    """Rewrite in place the 16-bit nodes that TensorRT would run as many kernels, and give the new nodes."""
    if recipe.dla:  # which would need ranges for the new tensors
        return []
    added = merge_branches(model, lowered, FP16_MAX)
    if recipe.by_cache:  # the new convolutions would have no ranges
        return added
    pairs = [node for node in model.graph if node.op_type in ops.QDQ]
    beside_pairs = (each for node in pairs for each in (node, *node.predecessors(), *node.successors()))
    floats = set(lowered).difference(map(name_of, beside_pairs))
    added += fold_shuffles(model, floats)
    # Strong typing has another compiler, with fusions of its own.
    return added if recipe.strong else added + merge_siblings(model, floats)


def _with_full_ranges(model: ir.Model, recipe: Recipe) -> Recipe:
    """Adapt the calibrated ranges to the widened model, and to the way that it will be quantized."""
    ranges, observed = _across_casts(model, recipe.ranges), _across_casts(model, recipe.observed)
    if ranges is not None and recipe.by_cache:
        ranges = implicit.complete_ranges(model.graph, ranges, observed or {})
    elif ranges is not None and recipe.format.uses_qdq and not ops.DTYPES[recipe.precision].is_integer():
        # A floating-point format keeps its relative error at any range, so clipping gains nothing.
        ranges |= {name: amax for name, amax in (observed or {}).items() if usable(amax)}
    return replace(recipe, ranges=ranges, observed=observed)


def _across_casts(model: ir.Model, ranges: Mapping[str, float] | None) -> dict[str, float] | None:
    """Give each Cast's output its input's range: the casts that widen an FP16 model were never calibrated."""
    if ranges is None:
        return None
    found = (node for node in model.graph if node.op_type == "Cast" and ops.is_float(node.outputs[0]))
    sources = {name_of(node.outputs[0]): name_of(required(node)) for node in found}
    missing = (name for name, source in sources.items() if source in ranges and name not in ranges)
    return {**ranges, **{name: ranges[sources[name]] for name in missing}}


def _least_opset(recipe: Recipe, prequantized: bool) -> int:
    # ONNX allows BF16 convolutions from opset 22, but TensorRT builds them in older opsets too.
    opset = min(recipe.format.least_opset, recipe.abilities.max_opset)
    fp16_scales = (prequantized or recipe.format.uses_qdq) and recipe.strong and recipe.floats != "fp32"
    return max(opset, qdq.HALF_SCALES_OPSET if fp16_scales else LOWEST_OPSET)


def _flags_and_pins(model: ir.Model, plan: PrecisionPlan, floats: str, by_cache: bool) -> Typing:
    """For a weakly typed builder: flags that allow precisions, and nodes pinned to a higher one."""
    nodes = list(model.graph.all_nodes())
    flags = {floats, *plan.quantized.values()} - {"fp32"}
    values = (value for node in nodes for value in (*node.inputs, *node.outputs) if value)
    if any(value.dtype == ops.DTYPES["fp16"] for value in values):
        flags.add("fp16")  # TensorRT 8 refuses even an FP16 input without this flag
    if flags.isdisjoint(WITH_QDQ) and any(node.op_type in ops.QDQ for node in nodes):
        flags.add("int8")
    names = [name_of(node) for node in nodes if _is_pinnable(node)]
    held = implicit.outside_int8(model.graph, plan) if by_cache else set()
    if flags & set(ops.HALVES):  # a pin would take a quantized layer out of INT8
        fp32 = set(names) - plan.lowered - set(plan.quantized)
    else:
        fp32 = held | plan.kept if by_cache else set()
    return Typing(
        strong=False,
        flags=tuple(sorted(flags)),
        fp32_nodes=tuple(name for name in names if name in fp32),
        fp16_nodes=tuple(name for name in names if name in held and name not in fp32),
    )


def _is_pinnable(node: ir.Node) -> bool:
    if node.op_type in ops.QDQ | casts.ANY_TYPE or subgraphs(node):
        return False
    return bool(ops.activations(node)) or is_custom(node)


def _summarise(source: SourceModel, plan: PrecisionPlan) -> Summary:
    recipe, costs = source.recipe, source.costs.shares

    def precision_of(name: str) -> str:
        return plan.quantized.get(name) or (recipe.floats if name in plan.lowered else "fp32")

    shares = total_shares((precision_of(name), cost) for name, cost in costs.items())
    effective = min(shares, key=lambda name: ops.DTYPES[name].bitwidth, default="fp32")
    lifted = tuple(
        Lift(name, node.op_type, precision_of(name), plan.reasons[name], costs.get(name, 0.0))
        for node in source.model.graph.all_nodes()
        if (name := name_of(node)) in plan.reasons
        and (ops.activations(node) or name in costs)
        and ops.DTYPES[precision_of(name)].bitwidth > ops.DTYPES[recipe.precision].bitwidth
    )
    warnings = list(plan.warnings)
    asked, got = recipe.precision.upper(), effective.upper()
    if effective != recipe.precision and effective in WITH_QDQ:
        warnings.append(f"The model's own Q/DQ nodes make this engine {got}, although {asked} was asked for.")
    elif effective != recipe.precision:
        warnings.append(f"No layer is left in {asked}: this engine is {got}.")
    return Summary(recipe.precision, effective, shares, lifted, costs, tuple(warnings))
