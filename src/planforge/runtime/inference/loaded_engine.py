"""An engine loaded on a GPU: its tensors, its profiles, and the kernels that TensorRT-RTX compiled for it."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Any

from planforge.runtime.builder.options import require_dla_core
from planforge.runtime.cuda.driver import Gpu
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.messages import Fingerprint, Plan, Profile, Shape, ShapeRange, TensorSpec
from planforge.runtime.tensorrt.compat import TensorRT
from planforge.runtime.tensorrt.header import PlanHeader, read_header
from planforge.runtime.tensorrt.plugins import load_plugins
from planforge.runtime.tensorrt.tensors import dtype_name


class LoadedEngine:
    """A deserialised engine. Create, use and close it with the CUDA context current."""

    def __init__(self, trt: TensorRT, gpu: Gpu, plan: Plan) -> None:
        self.trt, self.gpu = trt, gpu
        self.header = read_header(plan.engine)
        load_plugins(trt, plan.plugins)
        self._runtime = trt.create_runtime()
        if plan.dla_core is not None:
            require_dla_core(trt, plan.dla_core, self._runtime.num_DLA_cores)
            self._runtime.DLA_core = plan.dla_core
        started = time.perf_counter()
        with plan.engine.open("rb") as file:
            file.seek(self.header.offset)
            # Before 10.13 the binding asks for the buffer without the GIL, which only bytes survive.
            content = file.read()
        self.size = len(content)
        self.engine: Any = self._runtime.deserialize_cuda_engine(content) if self.size else None
        if self.engine is None:
            raise self._refusal(plan, self.header)
        self._config = self._cache = None
        self.warm = trt.is_rtx and self._attach_runtime_cache(plan)
        self.load_seconds = time.perf_counter() - started
        self.inputs, self.outputs = self._specs("INPUT"), self._specs("OUTPUT")
        self.shape_inputs = {
            index: spec
            for index, spec in enumerate(self.inputs)
            if self.engine.is_shape_inference_io(spec.name)
        }
        """The inputs that are shape tensors, by position. They stay on the host."""
        with trt.log.muted():  # 8.x warns of its own numbering of profiles after the first
            self.profiles = tuple(map(self._profile, range(self.engine.num_optimization_profiles)))
        self.specializes_lazily = trt.is_rtx and any(None in spec.shape for spec in self.inputs)

    def _refusal(self, plan: Plan, header: PlanHeader) -> PlanforgeError:
        found = (
            f"{self.trt} cannot load {plan.engine} on the {self.gpu.info.name}:{self.trt.log.take_errors()}"
        )
        if header.runtime is None:
            return InputError(
                f"{found}It does not start as an engine does. `planforge convert` makes one from ONNX."
            )
        if mismatch := header.why_incompatible(Fingerprint(self.trt.runtime, self.trt.version)):
            return PlanforgeError(f"{found}It was {mismatch}. Build it again for this device.")
        return PlanforgeError(f"{found}Check that it is whole, was built for this GPU, and has its plugins.")

    def _attach_runtime_cache(self, plan: Plan) -> bool:
        """Attach a runtime cache, even an empty one, for contexts to share. True if the plan's loaded."""
        self._config = config = self.engine.create_runtime_config()
        self._cache = cache = config.create_runtime_cache()
        warm = False
        if plan.runtime_cache:
            content = plan.runtime_cache.read_bytes() if plan.runtime_cache.is_file() else b""
            with self.trt.log.muted():
                warm = bool(content and cache.deserialize(content))
            if not warm:
                self._cache = cache = config.create_runtime_cache()
                self.trt.log.warn(
                    "The runtime cache is damaged or from another device. Compiling kernels afresh."
                )
        config.set_runtime_cache(cache)
        return warm

    def runtime_cache(self) -> bytes | None:
        return None if self._cache is None else bytes(self._cache.serialize())

    def specialize_eagerly(self) -> None:
        """Have TensorRT-RTX compile a new shape's kernels at once, and not in the background."""
        if self._config is not None:
            strategy = self.trt.api.DynamicShapesKernelSpecializationStrategy.EAGER
            self._config.dynamic_shapes_kernel_specialization_strategy = strategy
            self.specializes_lazily = False

    def require_plain_tensors(self) -> None:
        """Refuse inputs and outputs that are not linear arrays in GPU memory, as other tools can build."""
        for spec in self.inputs + self.outputs:
            place = self.engine.get_tensor_location(spec.name)
            with self.trt.log.muted():  # it warns that it answers for the first profile
                layout = self.engine.get_tensor_format(spec.name)
            if layout.name != "LINEAR" or (place.name != "DEVICE" and spec not in self.shape_inputs.values()):
                raise InputError(
                    f"Tensor {spec.name!r} is {layout.name} on the {place.name.lower()}, and only "
                    "LINEAR tensors on the device can be passed. Build without I/O formats."
                )

    def _specs(self, mode: str) -> tuple[TensorSpec, ...]:
        engine = self.engine
        return tuple(
            TensorSpec(
                name,
                dtype_name(engine.get_tensor_dtype(name)),
                tuple(size if size >= 0 else None for size in engine.get_tensor_shape(name)),
            )
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
            if engine.get_tensor_mode(name).name == mode
        )

    def _profile(self, index: int) -> Profile:
        def shapes(spec: TensorSpec) -> Any:
            if None not in spec.shape:
                return [spec.shape] * 3
            return self.engine.get_tensor_profile_shape(spec.name, index)

        profile = {spec.name: ShapeRange.of(shapes(spec)) for spec in self.inputs}
        for name in (spec.name for spec in self.shape_inputs.values()):
            values = ShapeRange.of(self.trt.shape_input_range(self.engine, index, name))
            if len(values.opt) == math.prod(profile[name].opt):  # 8.x gives only the first element's range
                profile[name] = replace(profile[name], values=values)
        return profile

    def opt_values(self, profile: int) -> dict[str, Shape]:
        """For each shape tensor, the values that a profile was tuned for."""
        found = {}
        for name in (spec.name for spec in self.shape_inputs.values()):
            if not (allowed := self.profiles[profile][name].values):
                raise InputError(
                    f"Input {name!r} decides shapes, and {self.trt} does not tell which values it takes. "
                    "Give `output_shapes` its `values`, or a benchmark samples that hold them."
                )
            found[name] = allowed.opt
        return found

    def create_context(self) -> Any:
        context = self.trt.create_context(self.engine, self._config)
        if context is None:
            raise PlanforgeError(
                f"{self.trt} cannot run the engine on the {self.gpu.info.name}:{self.trt.log.take_errors()}"
                "Check that the GPU has free memory and that the engine was built for it."
            )
        return context

    def layer_information(self) -> str:
        inspector = self.engine.create_engine_inspector()
        return str(inspector.get_engine_information(self.trt.api.LayerInformationFormat.JSON))

    def close(self) -> None:
        """Free TensorRT's objects in the order that it requires. Close the contexts first."""
        self._config = None
        self._cache = None
        self.engine = None
        self._runtime = None
