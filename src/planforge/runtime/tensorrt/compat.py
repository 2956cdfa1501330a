"""Importing TensorRT, and every difference between its versions: 8.5 to 11, and TensorRT-RTX.

What the binding shows is detected. The few facts that it does not show are looked up by version.
"""

from __future__ import annotations

import functools
import importlib
import re
from typing import Any

from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.messages import CustomOp
from planforge.runtime.tensorrt.logs import NO_DRIVER, Log

MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
TITLES = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}
OLDEST = {"tensorrt": (8, 5), "rtx": (1, 0)}
OPSETS = {"tensorrt": {(8, 5): 17, (10, 0): 20, (10, 8): 22}, "rtx": {(1, 0): 22}}
"""The highest ONNX opset from each release on. The parser accepts any number, and then misreads the ops."""


def tensorrt_available(runtime: str = "auto") -> bool:
    """Whether a TensorRT that planforge can drive is installed. It says nothing about a GPU."""
    try:
        load(runtime)
    except PlanforgeError:
        return False
    return True


@functools.lru_cache(maxsize=None)
def load(runtime: str = "auto") -> TensorRT:
    """`auto` is TensorRT where it is installed, and otherwise TensorRT-RTX."""
    if runtime not in ("auto", *MODULES):
        raise InputError(f"Unknown runtime {runtime!r}. Choose auto, tensorrt or rtx.")
    names = list(MODULES) if runtime == "auto" else [runtime]
    for name in names:
        module = _import(name)
        if module:
            return load(name) if runtime == "auto" else TensorRT(name, module)
    raise PlanforgeError(
        f"This Python has no {' or '.join(TITLES[name] for name in names)}. Run `pip install "
        f"{MODULES[names[-1]].replace('_', '-')}`, or name a Python that has it in the target's `python`. "
        "On a Jetson, that is the system's python3."
    )


def _import(runtime: str) -> Any:
    try:
        return importlib.import_module(MODULES[runtime])
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == MODULES[runtime]:
            return None
        raise PlanforgeError(
            f"{TITLES[runtime]} is installed but does not load: {error}. If a library is missing, "
            "add its folder to LD_LIBRARY_PATH in the target's `env`."
        ) from error


class TensorRT:
    """One installed TensorRT. `api` is its module, for all that is the same in every version."""

    def __init__(self, runtime: str, api: Any) -> None:
        self.runtime = runtime
        self.api = api
        self.version: str = api.__version__
        self.release = tuple(int(part) for part in re.findall(r"\d+", self.version)[:2])
        if self.release < OLDEST[runtime]:
            oldest = ".".join(map(str, OLDEST[runtime]))
            raise PlanforgeError(
                f"{self} is too old: planforge needs {oldest} or later. On a Jetson, that is JetPack 5.1."
            )
        self.is_rtx = runtime == "rtx"
        self.weak_typing = hasattr(api.BuilderFlag, "FP16")
        self.strong_typing = hasattr(api.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")
        # Before 10, a profile belongs to one execution context at a time.
        self.shares_profiles = hasattr(api, "ExecutionContextAllocationStrategy")
        self.log = Log(api)
        api.init_libnvinfer_plugins(self.log.logger, "")

    def __str__(self) -> str:
        return f"{TITLES[self.runtime]} {self.version}"

    def member(self, enum: str, name: str) -> Any | None:
        """An enum's member, or None where this version lacks the member or the enum."""
        return getattr(getattr(self.api, enum, None), name.upper(), None)

    @property
    def max_opset(self) -> int:
        return max(opset for since, opset in OPSETS[self.runtime].items() if since <= self.release)

    @property
    def unbuildable(self) -> dict[str, str]:
        """ONNX ops that the parser claims and that cannot be built, by the type of their layer."""
        return {"NON_ZERO": "NonZero", "NMS": "NonMaxSuppression"} if self.is_rtx else {}

    def operators(self, parser: Any) -> set[str]:
        """The standard ONNX ops that it can build."""
        parsed = {name for name in STANDARD_OPERATORS if parser.supports_operator(name)}
        if self.is_rtx:
            return parsed - set(self.unbuildable.values())
        if self.release < (10, 9):  # it knows only the form that opset 21 withdrew
            parsed.discard("GroupNormalization")
        return parsed | {"NonMaxSuppression", "NonZero", "RoiAlign"}  # 8.5 builds these, though it denies it

    def precisions(self, capability: tuple[int, int] | None) -> tuple[str, ...]:
        """The precisions that it can build for a compute capability or, given None, for any GPU."""
        least = {"fp32": (0, 0), "fp16": (5, 3), "bf16": (8, 0), "int8": (6, 1), "fp8": (8, 9)}
        if not self.strong_typing:  # 8.6 names FP8 and cannot build it
            del least["bf16"], least["fp8"]
        if self.is_rtx and self.release <= (1, 5):  # it fails on any INT8 convolution
            del least["int8"]
        if self.is_rtx and capability and "{}.{}".format(*capability) not in self.rtx_capabilities():
            del least["fp8"]  # on Hopper, 1.5 runs such an engine without complaint, and gives infinities
        return tuple(name for name, needed in least.items() if capability is None or capability >= needed)

    def rtx_capabilities(self) -> dict[str, Any]:
        """The GPUs that TensorRT-RTX can be told to build for, as {"8.9": member}."""
        members = getattr(getattr(self.api, "ComputeCapability", None), "__members__", {})
        return {
            f"{name[2:-1]}.{name[-1]}": member for name, member in members.items() if name.startswith("SM")
        }

    def create_network(self, builder: Any, strong: bool) -> Any:
        if not (self.strong_typing if strong else self.weak_typing):
            raise InputError(
                f"The graph was converted for {'strong' if strong else 'weak'} typing, which {self} lacks. "
                "Convert it again for this target."
            )
        flag = self.member("NetworkDefinitionCreationFlag", "STRONGLY_TYPED" if strong else "EXPLICIT_BATCH")
        return builder.create_network(0 if flag is None else 1 << int(flag))

    def creators(self) -> list[Any]:
        registry = self.api.get_plugin_registry()
        listed = registry.all_creators if hasattr(registry, "all_creators") else registry.plugin_creator_list
        return [creator for creator in listed or () if hasattr(creator, "name")]

    def has_creator(self, op: CustomOp) -> bool:
        registry = self.api.get_plugin_registry()
        # In 10, the older call still exists and misses V3 creators.
        find = registry.get_creator if hasattr(registry, "get_creator") else registry.get_plugin_creator
        by_domain = self.is_rtx or self.release >= (10, 10)
        with self.log.muted():
            namespaces = (op.namespace, op.domain) if by_domain else (op.namespace,)
            return any(find(op.name, op.version, namespace) is not None for namespace in namespaces)

    def register_library(self, path: str) -> None:
        """Register a library that lists its creators for TensorRT, as is possible from 8.6."""
        registry = self.api.get_plugin_registry()
        if hasattr(registry, "load_library"):
            registry.load_library(path)

    def set_parser_flag(self, parser: Any, name: str) -> None:
        """Set a parser flag, if this version has it."""
        flag = self.member("OnnxParserFlag", name)
        if flag is not None:
            parser.set_flag(flag)

    def parser_error(self, error: Any) -> str:
        text = " ".join(NO_DRIVER.sub("", error.desc()).split())
        if hasattr(error, "node_name") and error.node_name():
            return f"node {error.node_name()!r} ({error.node_operator()}): {text}"
        return f"node {error.node()} ({error.func()}): {text}" if error.node() >= 0 else text

    def layer_metadata(self, layer: Any) -> str:
        """From 8.6 the parser notes on each layer which ONNX node it came from."""
        return str(getattr(layer, "metadata", ""))

    def create_runtime(self) -> Any:
        runtime = self.api.Runtime(self.log.logger)
        if hasattr(runtime, "engine_host_code_allowed") and not self.is_rtx:
            runtime.engine_host_code_allowed = True  # a version-compatible plan carries its own runtime
        return runtime

    def shape_input_range(self, engine: Any, profile: int, name: str) -> Any:
        """A shape tensor's min, opt and max values. TensorRT 10 misnames this call's arguments."""
        if hasattr(engine, "get_tensor_profile_values"):
            return engine.get_tensor_profile_values(profile, name)
        return engine.get_profile_shape_input(profile, name)

    def scratch_size(self, engine: Any) -> int:
        newer = hasattr(engine, "device_memory_size_v2")
        return int(engine.device_memory_size_v2 if newer else engine.device_memory_size)

    def create_context(self, engine: Any, runtime_config: Any | None) -> Any | None:
        """A context that has no scratch memory yet: see `lend_scratch`."""
        strategy = self.member("ExecutionContextAllocationStrategy", "USER_MANAGED")
        if strategy is None:
            return engine.create_execution_context_without_device_memory()
        if runtime_config is None:
            return engine.create_execution_context(strategy)
        runtime_config.set_execution_context_allocation_strategy(strategy)
        return engine.create_execution_context(runtime_config)

    def lend_scratch(self, context: Any, pointer: int, size: int) -> None:
        if hasattr(context, "set_device_memory"):
            context.set_device_memory(pointer, size)
        else:
            context.device_memory = pointer

    def can_capture(self, context: Any, stream: int) -> bool:
        """False if a CUDA graph is known not to be capturable. Only TensorRT-RTX can tell in advance."""
        return not hasattr(context, "is_stream_capturable") or bool(context.is_stream_capturable(stream))


# TensorRT's parser can be asked whether it supports an operator, but cannot list those that it does.
STANDARD_OPERATORS = """
    Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool
    BatchNormalization Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    BlackmanWindow Cast CastLike CausalConvWithState Ceil Celu CenterCropPad Clip Col2Im Compress Concat
    ConcatFromSequence Constant ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh CumProd CumSum
    DFT DeformConv DepthToSpace DequantizeLinear DequantizePacked Det Div Dropout DynamicQuantizeLinear
    Einsum Elu Equal Erf Exp Expand Expm1 EyeLike Flatten Floor GRU Gather GatherElements GatherND GeGLU
    Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample
    GroupNormalization GroupedMatMul HammingWindow HannWindow HardSigmoid HardSwish Hardmax Identity If
    ImageDecoder InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less
    LessOrEqual LinearAttention Log Log1p LogCumSumExp LogSoftmax Loop LpNormalization LpPool MatMul
    MatMulInteger Max MaxPool MaxRoiPool MaxUnpool Mean MeanVarianceNormalization MelWeightMatrix Min
    Mish Mod Mul Multinomial Neg NegativeLogLikelihoodLoss NonMaxSuppression NonZero Not OneHot Optional
    OptionalGetElement OptionalHasElement Or PRelu Pack Pad Pow QLinearConv QLinearMatMul QuantizeLinear
    RMSNormalization RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare RegexFullMatch Relu Reshape Resize ReverseSequence RoiAlign RotaryEmbedding Round
    STFT Scan Scatter ScatterElements ScatterND Selu SequenceAt SequenceConstruct SequenceEmpty
    SequenceErase SequenceInsert SequenceLength SequenceMap Shape Shrink Sigmoid Sign Sin Sinh Size
    Slice Softmax SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth Split SplitToSequence Sqrt
    Squeeze StringConcat StringNormalizer StringSplit Sub Sum SwiGLU Swish Tan Tanh TensorScatter
    TfIdfVectorizer ThresholdedRelu Tile TopK Transpose Trilu Unique Unpack Unsqueeze Upsample Where Xor
""".split()  # noqa: SIM905
