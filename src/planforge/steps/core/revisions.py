"""Faults of earlier releases, and the steps whose results they spoiled.

A revision's name goes into the key of those steps alone, so that an upgrade leaves right results fresh.
"""

from collections.abc import Iterable

from planforge.datasets.inputs import Input
from planforge.graph.signature import Signature
from planforge.precision.formats import Precision, needs_ranges
from planforge.runtime.messages import Fingerprint
from planforge.sources.files import Selection, Sources

REVISIONS = {
    "bf16_ops": "ops with no BF16 kernel stay in FP32",
    "byte_casts": "an 8-bit input is cast before it is moved",
    "deep_pictures": "pictures keep more than 8 bits",
    "exact_values": "inputs that must stay exact are kept in FP32",
    "foreign_qdq": "Q/DQ nodes from other tools are rewritten",
    "generated_integers": "generated sample rates and bytes take likelier values",
    "group_normalisation": "GroupNormalization is written out",
    "int8_weights": "INT8 weights are rewritten for TensorRT 8",
    "labels": "a gate that the labels cannot check fails",
    "placement": "Q/DQ nodes keep more of the graph fused",
    "plain_scatter": "a scatter's idle `reduction` is dropped",
    "rows": "each row of a stacked file is a sample",
    "sequence_lengths": "recurrent layers with lengths stay in FP32",
}
_BREAK_FUSIONS = {"Concat", "HardSwish", "LeakyRelu", "Mish", "Resize", "Sigmoid", "Slice", "Split"}


def of_graph(
    signature: Signature, device: Fingerprint, precision: Precision, has_data: bool
) -> Iterable[str]:
    release = device.release if device.runtime == "tensorrt" else (99,)
    spoiled = {
        "bf16_ops": precision == "bf16" and release < (11,),
        "byte_casts": True,
        "exact_values": precision != "fp32" and not has_data,
        "foreign_qdq": True,
        "group_normalisation": release == (10, 8),
        "int8_weights": release < (10,),
        "plain_scatter": (10,) <= release < (10, 9),
        "sequence_lengths": precision != "fp32" and release >= (10,),
    }
    yield from (quirk for quirk in signature.quirks if spoiled.get(quirk))
    operators = signature.operators
    if needs_ranges(precision, operators) and "Conv" in operators and operators.keys() & _BREAK_FUSIONS:
        yield "placement"


def of_samples(sources: Sources, samples: Selection | None, inputs: Iterable[Input]) -> Iterable[str]:
    if samples and any(sample.row is not None for sample in samples.samples):
        yield "rows"
    # At the default scale, a 16-bit picture cut to 8 bits gave the right values.
    is_rescaled = any(each.image and each.image.scale != 255 for each in inputs)
    if samples and is_rescaled and sources.has_deep_pictures(samples):
        yield "deep_pictures"


def of_generated(inputs: Iterable[Input]) -> Iterable[str]:
    return {"generated_integers" for each in inputs if each.role in ("sample rate", "bytes")}
