"""From an ONNX file to a TensorRT network with its builder settings, refusing early what would fail late."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from planforge.runtime.builder.layers import nodes_in_metadata
from planforge.runtime.builder.options import apply_options
from planforge.runtime.errors import BuildError, InputError, ParseError, PlanforgeError
from planforge.runtime.messages import BuilderOptions, Network, Profile, ShapeRange, TensorSpec
from planforge.runtime.tensorrt.compat import TensorRT
from planforge.runtime.tensorrt.plugins import load_plugins, require_creators
from planforge.runtime.tensorrt.tensors import dtype_name, show_shape, within
from planforge.runtime.tensorrt.toolkit import Toolkit

_REMEDIES = {
    ("out of memory", "outofmemory", "cudaerrormemoryallocation"): (
        "The GPU ran out of memory. Lower `workspace` or the largest shapes, or stop other GPU work."
    ),
    ("cublas", "libcudnn", "cudnn ("): (
        "Install cuBLAS and cuDNN, or try `tactic_sources: [-cublas, -cublas_lt, -cudnn]`. "
        "Transformers and recurrent layers on TensorRT 8 need cuBLAS either way."
    ),
    ("dla",): "Not every layer runs on the DLA. Set `gpu_fallback: true`, or build for the GPU.",
    ("precision constraint", "obey"): "A layer cannot run in the precision it is held to. Check `keep_fp32`.",
    ("could not find any implementation", "insufficient workspace"): (
        "No kernel fits that layer. Raise `workspace`, allow more `tactic_sources`, or keep the layer out of "
        "the low precision with `keep_fp32`."
    ),
    ("profile", "shape", "dimension"): "Check that the model works at each profile's min and max shapes.",
}


@dataclass(frozen=True)
class ParsedNetwork:
    """A parsed network, not yet built."""

    toolkit: Toolkit
    builder: Any
    network: Any
    config: Any
    parser: Any  # it owns the weights, so it must outlive the build

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(_spec(self.network.get_input(i)) for i in range(self.network.num_inputs))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(_spec(self.network.get_output(i)) for i in range(self.network.num_outputs))

    @property
    def layers(self) -> list[Any]:
        return [self.network.get_layer(i) for i in range(self.network.num_layers)]

    def create_profile(self, ranges: Profile) -> Any:
        profile = self.builder.create_optimization_profile()
        for index, spec in enumerate(self.inputs):
            allowed = _range_of(spec, ranges)
            if self.network.get_input(index).is_shape_tensor:
                values = _values_of(spec.name, ranges)
                profile.set_shape_input(spec.name, list(values.min), list(values.opt), list(values.max))
            elif spec.shape:
                profile.set_shape(spec.name, allowed.min, allowed.opt, allowed.max)
        return profile

    def try_build(self) -> Any | None:
        return self.builder.build_serialized_network(self.network, self.config)

    def build(self) -> Any:
        """Build the serialised engine, or raise with TensorRT's errors."""
        plan = self.try_build()
        if plan is None:
            raise self.failure("build the engine")
        return plan

    def failure(self, purpose: str) -> PlanforgeError:
        trt = self.toolkit.trt
        errors = trt.log.take_errors()
        remedy = next(
            (remedy for signs, remedy in _REMEDIES.items() if any(sign in errors.lower() for sign in signs)),
            "Try FP32, to tell a fault of the precision from one of the graph, or a newer TensorRT.",
        )
        return BuildError(f"{trt} could not {purpose}:{errors}{remedy}")


def parse(toolkit: Toolkit, source: Network, options: BuilderOptions, strong: bool) -> ParsedNetwork:
    trt = toolkit.trt
    load_plugins(trt, source.plugins)
    builder = toolkit.create_builder()
    config = builder.create_builder_config()
    apply_options(toolkit, builder, config, options)
    network = trt.create_network(builder, strong)
    parser = trt.api.OnnxParser(network, trt.log.logger)
    require_creators(
        trt, [op for op in source.custom_ops if not parser.supports_operator(op.name)], source.plugins
    )
    if options.version_compatible or options.hardware_compatibility:
        # 8.6 defaults to a plugin, which a version- or hardware-compatible engine cannot hold.
        trt.set_parser_flag(parser, "NATIVE_INSTANCENORM")
    if options.dla_core is not None:
        trt.set_parser_flag(parser, "ADJUST_FOR_DLA")
    parsed = ParsedNetwork(toolkit, builder, network, config, parser)
    _read_graph(parsed, source)
    _refuse_unbuildable(parsed)
    _add_profiles(parsed, source.profiles)
    return parsed


def _read_graph(parsed: ParsedNetwork, source: Network) -> None:
    trt, parser, path = parsed.toolkit.trt, parsed.parser, source.graph.onnx
    if not path.is_file():
        raise InputError(f"There is no ONNX file at {path}.")
    if parser.parse_from_file(str(path)):
        return
    logged = trt.log.take_errors()
    errors = dict.fromkeys(trt.parser_error(parser.get_error(i)) for i in range(parser.num_errors))
    # Some releases fail on data-dependent shapes while parsing, with an unhelpful assertion.
    _refuse_sized_by_data(
        trt, [e.partition(": ")[0] for e in errors if any(f"({op})" in e for op in trt.unbuildable.values())]
    )
    found = "".join(f"\n  {error}" for error in list(errors)[:20]) + "\n" if errors else logged
    raise ParseError(
        f"{trt} cannot parse the model:{found}Export it without those operators or attributes, "
        "supply them as `plugins`, or use a target with a newer TensorRT."
    )


def node_of(trt: TensorRT, layer: Any) -> str:
    """The ONNX node that a layer came from, or where the parser does not say, the layer's own name."""
    return next(iter(nodes_in_metadata(trt.layer_metadata(layer))), str(layer.name))


def _refuse_sized_by_data(trt: TensorRT, nodes: list[str]) -> None:
    if nodes:
        raise InputError(
            f"{trt} cannot build {', '.join(nodes)}: it has no outputs whose size depends on the data. "
            "Use a target with `runtime: tensorrt`, or cut the graph before that node."
        )


def _refuse_unbuildable(parsed: ParsedNetwork) -> None:
    trt = parsed.toolkit.trt
    layers = (layer for layer in parsed.layers if layer.type.name in trt.unbuildable)
    _refuse_sized_by_data(
        trt, [f"node {node_of(trt, layer)!r} ({trt.unbuildable[layer.type.name]})" for layer in layers]
    )


def _values_of(name: str, ranges: Profile) -> ShapeRange:
    values = ranges[name].values if name in ranges else None
    if values is None:
        raise InputError(
            f"The values of input {name!r} decide the shapes of other tensors, so TensorRT needs their "
            f"range. Give whole numbers, or the least, best and greatest, in `inputs.{name}.value`."
        )
    return values


def _add_profiles(parsed: ParsedNetwork, profiles: tuple[Profile, ...]) -> None:
    """Add the profiles. A static network gets one too, which 8.5 needs for data-dependent shapes."""
    names = [spec.name for spec in parsed.inputs]
    for ranges in profiles or ({},):
        if unknown := sorted(set(ranges) - set(names)):
            raise InputError(
                f"A profile names {', '.join(unknown)}, but the model's inputs are {', '.join(names)}."
            )
        if parsed.config.add_optimization_profile(parsed.create_profile(ranges)) < 0:
            raise parsed.failure("take the profile")


def _range_of(spec: TensorSpec, ranges: Profile) -> ShapeRange:
    fixed = tuple(size for size in spec.shape if isinstance(size, int))
    allowed = ranges.get(spec.name) or ShapeRange(fixed, fixed, fixed)
    sizes = ("?" if size is None else size for size in spec.shape)
    shown = f"Input {spec.name!r} has the shape {show_shape(sizes)}"
    if spec.name not in ranges and fixed != spec.shape:
        raise InputError(f"{shown} and no range. Give it a `shape`, or the model `profiles`.")
    shapes = (allowed.min, allowed.opt, allowed.max)
    if not all(map(spec.admits, shapes)) or not within(allowed.opt, allowed):
        raise InputError(
            f"{shown}, but its range is {', '.join(map(show_shape, shapes))}. "
            "Keep the fixed sizes, and put the others in the order min, opt, max."
        )
    return allowed


def _spec(tensor: Any) -> TensorSpec:
    shape = (
        size if size >= 0 else tensor.get_dimension_name(i) or None for i, size in enumerate(tensor.shape)
    )
    return TensorSpec(tensor.name, dtype_name(tensor.dtype), tuple(shape))
