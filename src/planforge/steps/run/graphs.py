"""The prepared graph, as the steps after it use it."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from planforge.datasets.generated import generate
from planforge.datasets.inputs import Input
from planforge.graph.io.files import load, signature_of
from planforge.graph.passes.prepare import specialise
from planforge.graph.passes.shapes import fix_shapes
from planforge.runtime.messages import Profile
from planforge.runtime.samples import Feed
from planforge.steps.core.context import StepContext


def prepared_model(context: StepContext) -> ir.Model:
    return load(context.made("prepared", "graph"))


def sized_model(context: StepContext, profiles: Sequence[Profile]) -> ir.Model:
    """The FP32 reference: the prepared graph at the profiles' shapes, with every one of its tensors."""
    return fix_shapes(prepared_model(context), profiles)


def for_target(context: StepContext, model: ir.Model, profiles: Sequence[Profile]) -> ir.Model:
    abilities = context.devices.require(str(context.target)).device.abilities
    return specialise(model, profiles, abilities.max_opset, abilities.operators)


def generated(inputs: Sequence[Input], profiles: Sequence[Profile], count: int, seed: int = 0) -> list[Feed]:
    """For each profile, `count` feeds. From three on they hold its least, best and greatest shape."""
    return [
        feed
        for profile in profiles
        for feed in generate([replace(each, range=profile[each.name]) for each in inputs], count, seed)
    ]


def generated_for(model: ir.Model, profiles: Sequence[Profile], count: int) -> list[Feed]:
    """`generated`, for steps that read no preprocessing."""
    inputs = [Input(spec.name, spec.dtype, profiles[0][spec.name]) for spec in signature_of(model).inputs]
    return generated(inputs, profiles, count)
