"""Settings as they go into a step's key.

A field at its default is left out, so that adding one makes nothing stale. The fields that store format 1
began with are always written. No default may ever change.
"""

from dataclasses import MISSING, fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from planforge.accuracy.settings import AccuracySettings, ChannelGroup, OutputSettings
from planforge.datasets.inputs import Input
from planforge.datasets.settings import ImageSettings
from planforge.precision.formats import KeepFp32
from planforge.runtime.messages import BuilderOptions, CustomOp, Fingerprint

_GATES = "min_cosine min_snr_db max_error min_top1_agreement"
_ALWAYS_WRITTEN: dict[type, str] = {
    AccuracySettings: f"{_GATES} max_top1_drop allow_for_chance outputs fallback headroom_db",
    BuilderOptions: "workspace optimization_level tf32 aux_streams timing_iterations profiling_verbosity "
    "tactic_sources sparsity version_compatible hardware_compatibility dla_core gpu_fallback "
    "compute_capabilities",
    ChannelGroup: _GATES,
    CustomOp: "version namespace",
    Fingerprint: "cuda gpu compute_capability jetson l4t",
    ImageSettings: "color resize interpolation pad crop_fraction scale mean std",
    Input: "image",
    KeepFp32: "op_types names",
    OutputSettings: f"{_GATES} groups channel_axis unordered function min_score function_only",
}
_SCALARS = (str, int, float)
_SAME_AS_UNSET = {"tf32": True, "optimization_level": 3, "profiling_verbosity": "detailed"}


def keyed(value: Any) -> Any:
    """Settings as JSON values. Paths are left out: a file counts by its digest."""
    if value is None or isinstance(value, _SCALARS):  # most are, and the tests below are slow
        return value
    if isinstance(value, Input):
        value = replace(value, image=value.image or ImageSettings())
    if isinstance(value, BaseModel) or is_dataclass(value):
        kind: type = type(value)
        found = ((name, getattr(value, name), default) for name, default in _fields(kind))
        return {
            name: keyed(own) for name, own, default in found if own != default and not isinstance(own, Path)
        }
    if isinstance(value, dict):
        return {name: keyed(each) for name, each in value.items()}
    return [keyed(each) for each in value] if isinstance(value, tuple | list) else value


def canonical(settings: Any, name: str = "") -> Any:
    """Keyed settings in one spelling, to compare by. Keys themselves stay as they were first written."""
    if isinstance(settings, dict):
        return {key: canonical(value, key) for key, value in settings.items()}
    if not isinstance(settings, list):
        return None if name in _SAME_AS_UNSET and settings == _SAME_AS_UNSET[name] else settings
    if name in ("mean", "std") and all(each == settings[0] for each in settings):
        return settings[:1]
    return list(map(canonical, settings))


@cache
def _fields(kind: Any) -> list[tuple[str, Any]]:
    """Each keyed field, with the value at which it is left out."""
    if issubclass(kind, BaseModel):
        defaults = {
            name: field.get_default(call_default_factory=True)
            for name, field in kind.model_fields.items()
            if not field.exclude
        }
    else:
        defaults = {field.name: field.default for field in fields(kind) if field.compare}
    always = _ALWAYS_WRITTEN.get(kind, "").split()
    return [(name, MISSING if name in always else default) for name, default in defaults.items()]
