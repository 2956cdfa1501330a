"""Writing a first project file for a model."""

import json
import os
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import jinja2

from planforge.datasets.formats import rows_in
from planforge.datasets.inputs import Input
from planforge.datasets.listing import ONLY_FILE, list_samples
from planforge.datasets.loader import Loader
from planforge.datasets.settings import DatasetSettings
from planforge.graph.io.files import load, read_signature
from planforge.graph.passes.prepare import prepare
from planforge.graph.passes.shapes import UnfitShapesError, fix_shapes
from planforge.graph.signature import Signature
from planforge.project import guesses
from planforge.project.model import InputSettings, Shapes
from planforge.project.profiles import Extent, model_inputs, resolve_profiles
from planforge.runtime.device import host
from planforge.runtime.errors import InputError
from planforge.runtime.files import write_atomically

_YAML_WORDS = {"null", "true", "false", "yes", "no", "on", "off"}


def write_project(path: Path, onnx: Path, images: Path | None) -> None:
    if path.exists():
        raise InputError(f"{path} already exists. Add the model to it, or name another file with --project.")
    signature = read_signature(onnx)
    extents = _fitting_extents(onnx, signature)
    sizes = guesses.picture_sizes(signature)
    if images:
        shapes = Shapes(
            profiles=(extents,), inputs={name: InputSettings(value=size) for name, size in sizes.items()}
        )
        inputs = model_inputs(signature, shapes, resolve_profiles(signature, shapes))
        _try_first_sample(images, inputs)
    is_jetson = host.l4t_release() is not None
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("planforge.project", "."), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["text"] = _as_yaml
    text = environment.get_template("planforge.yaml.jinja").render(
        name=name_for(onnx),
        onnx=_from(path.parent, onnx),
        images=images and _from(path.parent, images),
        runtime="tensorrt" if find_spec("tensorrt") or is_jetson else "rtx",
        python=is_jetson and not find_spec("tensorrt") and "/usr/bin/python3",
        pictures={
            spec.name: 1 if spec.name in signature.scaled_inputs else 255
            for spec in signature.inputs
            if guesses.is_picture(spec)
        },
        sizes=sizes,
        extents={name: list(sizes) for name, sizes in extents.items()},
        takes_tokens=guesses.takes_tokens(signature),
        custom_ops=", ".join(op.name for op in signature.custom_ops),
    )
    write_atomically(path, text.encode())


def _try_first_sample(folder: Path, inputs: tuple[Input, ...]) -> None:
    samples = list_samples("calibration", DatasetSettings(path=folder))
    if rows_in(samples[0].format.reader.shapes(samples[0].files[ONLY_FILE]), inputs, eager=False):
        samples = (replace(samples[0], row=0),)
    next(iter(Loader(samples, inputs)))


def _fitting_extents(onnx: Path, signature: Signature) -> dict[str, Extent]:
    """Guesses the dynamic dimensions' ranges, but pins a picture's side that can have only one size."""
    extents = guesses.guess_extents(signature)
    if not extents or not any(map(guesses.is_picture, signature.inputs)):
        return extents
    try:
        fix_shapes(prepare(load(onnx)), resolve_profiles(signature, Shapes(profiles=(extents,))))
    except UnfitShapesError as error:
        if not error.fitting:
            return extents
        for name, (spec, axis) in guesses.dynamic_axes(signature).items():
            size = error.fitting[spec.name][axis]
            if isinstance(size, int) and size not in extents[name]:
                extents[name] = (size, size, size)
    return extents


def name_for(onnx: Path) -> str:
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", onnx.stem).strip("_.-")[:64]
    return name if name and name != "datasets" else "model"


def _from(folder: Path, path: Path) -> str:
    """Relative, so that the project can move, unless the two have nothing in common."""
    folder, path = folder.resolve(), path.parent.resolve() / path.name
    return str(path) if os.path.commonpath([folder, path]) == path.anchor else os.path.relpath(path, folder)


def _as_yaml(text: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_/][\w./-]*", text) and text.lower() not in _YAML_WORDS
    return text if is_plain else json.dumps(text, ensure_ascii=False)
