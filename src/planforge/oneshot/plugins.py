"""A model's plugins from a command's flags, and from what its custom ops are called."""

import re
from collections.abc import Sequence
from pathlib import Path

from planforge.graph.signature import Signature
from planforge.oneshot.scratch import Section, given
from planforge.sources.plugins import USUAL_FOLDERS, find_here


def plugin_sections(signature: Signature, libraries: Sequence[str], symbols: Sequence[str]) -> list[Section]:
    """With no library named, those in the usual folders that are named after one of the ops."""
    ops = [op.name for op in signature.custom_ops]
    paths = [find_here(library, Path.cwd()) for library in libraries] or _named_after(ops)
    return [given(library=str(path), register=list(symbols) or _registration(path, ops)) for path in paths]


def _named_after(ops: Sequence[str]) -> list[Path]:
    found = [path for folder in USUAL_FOLDERS for path in sorted(Path.cwd().glob(f"{folder}/*.so"))]
    matches = (next((path for path in found if _bare(op) in _bare(path.stem)), None) for op in ops)
    return list(dict.fromkeys(filter(None, matches)))


def _registration(library: Path, ops: Sequence[str]) -> list[str]:
    """Its symbols with a customary name: `register_volume`, `initVolumePlugin`, `registerMyPlugins`."""
    subjects = (*ops, library.name.removeprefix("lib").partition(".")[0])
    own = {verb + _bare(subject) for subject in subjects for verb in ("register", "init")}
    names = re.findall(rb"(?<=\0)(?:register|init)\w+(?=\0)", library.read_bytes(), re.IGNORECASE)
    return sorted(
        name
        for name in set(map(bytes.decode, names))
        if _bare(name) in own or re.fullmatch(r"register\w*plugins?", name, re.IGNORECASE)
    )


def _bare(name: str) -> str:
    """`Cost_Volume_TRT`, `CostVolumePlugin` and `cost-volume` are one name."""
    return re.sub(r"(plugins?|trt)+$", "", re.sub(r"[^a-z0-9]", "", name.lower()))
