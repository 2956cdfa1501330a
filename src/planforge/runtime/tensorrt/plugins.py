"""Loading plugin libraries, and checking that a graph's custom ops have creators."""

from __future__ import annotations

import ctypes
import difflib
import threading
from typing import Iterable

from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.files import expanded, sha256
from planforge.runtime.messages import CustomOp, Plugin
from planforge.runtime.tensorrt.compat import TensorRT

_CREATOR_LISTS = ("getCreators", "getPluginCreators")  # what TensorRT looks for in a library
_loaded: dict[str, ctypes.CDLL] = {}
"""Libraries by SHA-256. None is registered twice, or unloaded: TensorRT's registry points into them."""
_loading = threading.Lock()


def load_plugins(trt: TensorRT, plugins: Iterable[Plugin]) -> None:
    for plugin in plugins:
        path = expanded(plugin.library)
        # A bare name that is no file here is left to the dynamic linker's search path.
        name, key = (str(path.resolve()), sha256(path)) if path.is_file() else (str(path), str(path))
        with _loading:
            if key not in _loaded:
                _loaded[key] = _load(trt, name, plugin.register)


def _load(trt: TensorRT, name: str, register: tuple[str, ...]) -> ctypes.CDLL:
    known = len(trt.creators())
    try:
        library = ctypes.CDLL(name, mode=ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise InputError(
            f"The plugin library {name} does not load: {error}. It must exist on the target, and be compiled "
            f"for its processor and for {trt}. Add the folders of what it links to LD_LIBRARY_PATH."
        ) from error
    if register:
        _call_register(library, name, register)
    elif len(trt.creators()) == known and any(hasattr(library, symbol) for symbol in _CREATOR_LISTS):
        trt.register_library(name)
    return library


def _call_register(library: ctypes.CDLL, name: str, candidates: tuple[str, ...]) -> None:
    symbol = next((symbol for symbol in candidates if hasattr(library, symbol)), None)
    if symbol is None:
        raise InputError(
            f'{name} exports none of: {", ".join(candidates)}. Declare the function `extern "C"`, '
            "or leave out `register` if the library registers itself."
        )
    function = getattr(library, symbol)
    function.restype = ctypes.c_bool
    if not function():
        raise PlanforgeError(
            f"{symbol}() in {name} returned false: its plugin is not registered. "
            "Check that no other library has registered a creator of the same name and version."
        )


def require_creators(trt: TensorRT, ops: Iterable[CustomOp], plugins: tuple[Plugin, ...]) -> None:
    missing = [op for op in ops if not trt.has_creator(op)]
    if not missing:
        return
    remedy = (
        "The plugin libraries loaded but did not register it. If one has a C function that does, name it "
        "in `register`; otherwise check the node's op type, plugin_version and plugin_namespace."
        if plugins
        else "Name the library that holds it under the model's `plugins`, or with --plugin_lib."
    )
    lines = "".join(f"\n  {_describe(op)}{_nearest(trt, op)}" for op in missing)
    raise InputError(f"{trt} has no plugin creator for:{lines}\n{remedy}")


def _describe(op: CustomOp) -> str:
    return f"{op.name} (version {op.version}, namespace {op.namespace!r})"


def _nearest(trt: TensorRT, op: CustomOp) -> str:
    registered = [CustomOp(c.name, c.plugin_version, c.plugin_namespace) for c in trt.creators()]
    names = difflib.get_close_matches(op.name, {other.name for other in registered}, n=1, cutoff=0.8)
    near = [_describe(other) for other in registered if other.name in names]
    return f"; it has {', '.join(near)}" if near else ""
