"""Exporting a model repository for Triton Inference Server's TensorRT backend."""

from collections.abc import Iterator, Sequence

from planforge.releases.export.formats import Exported, ExportRequest
from planforge.releases.release import Member, Release
from planforge.runtime.deploy.deployment import inside
from planforge.runtime.errors import InputError
from planforge.runtime.files import write_atomically
from planforge.runtime.messages import TensorSpec

_TYPES = {
    "bool": "BOOL",
    "uint8": "UINT8",
    "int8": "INT8",
    "int32": "INT32",
    "int64": "INT64",
    "float16": "FP16",
    "bfloat16": "BF16",
    "float32": "FP32",
}


def write(request: ExportRequest) -> Exported:
    release = request.release()
    configs = {model: config(model, member) for model, member in release.models.items()}
    written, plugins = [], []
    for model, member in release.models.items():
        folder = inside(request.out, model)
        written.append(request.copy(release, member.engine, folder / "1" / "model.plan"))
        for plugin in member.plugins:
            if not plugin.on_target:
                written.append(request.copy(release, plugin.library, inside(folder, plugin.library)))
            plugins.append(plugin.library if plugin.on_target else str(written[-1]))
        write_atomically(folder / "config.pbtxt", configs[model].encode())
        written.append(folder / "config.pbtxt")
    return Exported(str(release), written, list(notes(release, plugins)))


def config(model: str, member: Member) -> str:
    batch = _max_batch_size(member)
    lines = [f"name: {_quoted(model)}", 'platform: "tensorrt_plan"', f"max_batch_size: {batch}"]
    for section, specs in (("input", member.inputs), ("output", member.outputs)):
        lines += [f"{section} {{ {_tensor(model, spec, bool(batch))} }}" for spec in specs]
    instance = []
    if len(member.profiles) > 1:  # Triton would use only the first
        instance.append(
            f"profile: [{', '.join(_quoted(str(index)) for index in range(len(member.profiles)))}]"
        )
    if member.dla_core is not None:
        instance.append(f"secondary_devices {{ kind: KIND_NVDLA device_id: {member.dla_core} }}")
    if instance:
        lines.append(f"instance_group {{ kind: KIND_GPU {' '.join(instance)} }}")
    return "\n".join(lines) + "\n"


def notes(release: Release, plugins: Sequence[str]) -> Iterator[str]:
    """What the server needs that no config.pbtxt can say."""
    if release.device.runtime == "rtx":
        yield "These are TensorRT-RTX engines. Triton's TensorRT backend needs `runtime: tensorrt`."
    else:
        yield f"Use a Triton release that has TensorRT {release.device.tensorrt}."
    if plugins:
        yield f"Start Triton with LD_PRELOAD={':'.join(plugins)}"
    symbols = [
        each for member in release.models.values() for plugin in member.plugins for each in plugin.register
    ]
    if symbols:
        yield f"Triton does not call {', '.join(symbols)}. The library must register its plugins as it loads."
    if any(member.builder.version_compatible for member in release.models.values()):
        yield "Start Triton with --backend-config=tensorrt,version-compatible=true"


def _max_batch_size(member: Member) -> int:
    """The largest batch, or 0 unless all inputs and outputs share a named first axis for Triton to split."""
    first = {spec.shape[0] if spec.shape else None for spec in (*member.inputs, *member.outputs)}
    if len(first) > 1 or not isinstance(next(iter(first)), str):
        return 0
    if all(any(each.min[0] > 1 for each in profile.values()) for profile in member.profiles):
        return 0
    return max(min(each.max[0] for each in profile.values()) for profile in member.profiles)


def _tensor(model: str, spec: TensorSpec, batched: bool) -> str:
    if spec.dtype not in _TYPES or not spec.shape:
        what = f"has type {spec.dtype}" if spec.shape else "is a scalar"
        raise InputError(
            f"{spec.name!r} of {model} {what}, which Triton cannot serve. "
            "Change the model, or use --format folder."
        )
    dims = [size if isinstance(size, int) else -1 for size in spec.shape[batched:]]
    shape = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"  # dims may not be empty
    return f"name: {_quoted(spec.name)} data_type: TYPE_{_TYPES[spec.dtype]} {shape}"


def _quoted(text: str) -> str:
    escaped = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in text.encode()
    )
    return f'"{"".join(escaped)}"'
