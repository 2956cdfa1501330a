"""`convert` and `calibrate`, with the flags of the scripts that they replace."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from planforge.cli import flags
from planforge.cli.engines import print_candidates
from planforge.cli.flag_names import in_flags, naming_flags
from planforge.cli.flags import AsJson, Verbose
from planforge.cli.terminal import Terminal, complain, print_json, say
from planforge.oneshot.flags import SampleFlags, ShapeFlags
from planforge.oneshot.scratch import given
from planforge.precision.formats import FORMATS
from planforge.reports.text import size
from planforge.runtime.errors import InputError
from planforge.steps.auto.tune import CandidateFacts

if TYPE_CHECKING:
    from planforge.oneshot.record import Record

Size = Annotated[float | None, typer.Option(min=0, help="The builder's workspace.")]


def convert(
    model: Annotated[Path | None, typer.Argument(help="The ONNX file.", show_default=False)] = None,
    engine: Annotated[
        Path | None, typer.Argument(help="Default: the model's path, ending in .engine.", show_default=False)
    ] = None,
    onnx: Annotated[Path | None, typer.Option(help="The same as MODEL.")] = None,
    output: Annotated[Path | None, typer.Option(help="The same as ENGINE.")] = None,
    onnx_dir: Annotated[Path | None, typer.Option(help="Convert every model in this folder.")] = None,
    output_dir: Annotated[Path | None, typer.Option(help="Write <stem>.plan here.")] = None,
    precision: Annotated[
        str | None, typer.Option(help=f"One of {', '.join(FORMATS)}, or auto for the fastest. Default: fp16.")
    ] = None,
    tune_minutes: Annotated[
        float | None, typer.Option(min=0, help="With --precision auto, when to stop building. Default: 30.")
    ] = None,
    fp16: Annotated[bool, typer.Option("--fp16", help="The same as --precision fp16.")] = False,
    fp32: Annotated[bool, typer.Option("--fp32", help="The same as --precision fp32.")] = False,
    calibration_cache: Annotated[Path | None, typer.Option(help="Where INT8's ranges come from.")] = None,
    images_dir: Annotated[Path | None, typer.Option(help="Samples to calibrate and judge on.")] = None,
    num_samples: flags.NumSamples = 500,
    method: Annotated[
        str | None, typer.Option(help="entropy, minmax, percentile or mse. Default: entropy.")
    ] = None,
    input_size: flags.InputSize = None,
    color: flags.Color = None,
    resize: flags.Resize = None,
    scale: flags.Scale = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    value: flags.Values = None,
    no_check: Annotated[bool, typer.Option("--no-check", help="Skip the accuracy check.")] = False,
    typing: Annotated[str | None, typer.Option(help="strong or weak, on TensorRT 10. Default: auto.")] = None,
    opt_batch: Annotated[
        int | None, typer.Option(min=1, help="The batch size to tune for. Default: 1.")
    ] = None,
    max_batch: Annotated[int | None, typer.Option(min=1, help="Default: 32 for token ids, else 1.")] = None,
    opt_sequence: Annotated[
        int | None, typer.Option(min=1, help="The length to tune for. Default: 128.")
    ] = None,
    max_sequence: Annotated[int | None, typer.Option(min=1, help="Default: 512.")] = None,
    dim: Annotated[
        list[str] | None, typer.Option(help="A dimension's range, as in keypoints=1,512,2048.")
    ] = None,
    shape: flags.Shapes = None,
    workspace_mb: Size = None,
    workspace_gb: Size = None,
    workspace_gib: Size = None,
    optimization_level: Annotated[
        int | None, typer.Option(min=0, max=5, help="How long the builder searches.")
    ] = None,
    tactic_sources: flags.TacticSources = None,
    plugin_lib: flags.PluginLibraries = None,
    register: flags.Register = None,
    runtime: flags.Runtime = None,
    device: flags.DeviceIndex = None,
    python: flags.Python = None,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Build engines from ONNX files, with no project, and check their accuracy.

    Example: planforge convert detector.onnx detector.engine --workspace-gb 2
    """
    from planforge.oneshot.convert import Conversion, convert

    engines = _engines(
        flags.only("The model", model, onnx), flags.only("The engine", engine, output), onnx_dir, output_dir
    )
    sizes = (
        flags.bytes_of(workspace_mb, 20),
        flags.bytes_of(workspace_gb, 30),
        flags.bytes_of(workspace_gib, 30),
    )
    named = precision and precision.lower(), "fp16" if fp16 else None, "fp32" if fp32 else None
    conversion = Conversion(
        precision=flags.only("The precision", *named) or "fp16",
        shapes=ShapeFlags(
            opt_batch,
            max_batch,
            opt_sequence,
            max_sequence,
            flags.extents_of(dim),
            flags.shapes_of(shape),
            flags.values_of(value),
        ),
        target=given(
            runtime=runtime,
            device=device,
            python=python,
            workspace=flags.only("The workspace", *sizes),
            tactic_sources=flags.items_of(tactic_sources),
        ),
        variant=given(optimization_level=optimization_level, typing=typing, tune=given(minutes=tune_minutes)),
        plugins=tuple(plugin_lib or ()),
        register=tuple(register or ()),
        calibration_cache=calibration_cache,
        samples=SampleFlags(
            images_dir, num_samples, method, input_size, flags.image_of(color, resize, scale, mean, std)
        ),
        check=not no_check,
    )
    with naming_flags(), Terminal(verbose, in_flags) as terminal:
        records = convert(engines, conversion, terminal)
    if as_json:
        print_json({"engines": records})
    _conclude(records, quietly=as_json)


def calibrate(
    images_dir: Annotated[Path, typer.Option(help="A tree of images or arrays.", show_default=False)],
    onnx: Annotated[Path, typer.Option(help="The model.", show_default=False)],
    output: Annotated[Path, typer.Option(help="The cache file to write.", show_default=False)],
    input_size: Annotated[
        int | None, typer.Option(min=1, help="The pictures' side. Default: the model's own, else 1280.")
    ] = None,
    num_samples: flags.NumSamples = 500,
    method: Annotated[
        str, typer.Option(help="entropy, minmax, percentile, mse, or tensorrt for its own.")
    ] = "entropy",
    tensorrt_version: Annotated[
        str | None,
        typer.Option(help="Of the TensorRT that will read the cache. Default: this machine's, else 10.3.0."),
    ] = None,
    color: flags.Color = None,
    resize: flags.Resize = None,
    scale: flags.Scale = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    value: flags.Values = None,
    engine: Annotated[
        Path | None, typer.Option(help="Also build an INT8 engine from the cache, here.")
    ] = None,
    no_fp16: Annotated[
        bool, typer.Option("--no-fp16", help="Run in FP32 what the engine does not in INT8.")
    ] = False,
    softmax_fp32: Annotated[
        bool, typer.Option("--softmax-fp32", help="Hold the engine's Softmax in FP32.")
    ] = False,
    workspace_gb: Size = None,
    tactic_sources: flags.TacticSources = None,
    plugin_lib: flags.PluginLibraries = None,
    register: flags.Register = None,
    device: flags.DeviceIndex = None,
    python: flags.Python = None,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Write a TensorRT calibration cache from a folder of samples, with no project. It needs no GPU.

    Example: planforge calibrate --images-dir photos --onnx detector.onnx --output detector.cache
    """
    from planforge.oneshot.calibrate import calibrate
    from planforge.oneshot.convert import Conversion

    wanted = Conversion(
        samples=SampleFlags(
            images_dir, num_samples, method, input_size, flags.image_of(color, resize, scale, mean, std)
        ),
        shapes=ShapeFlags(values=flags.values_of(value)),
        target=given(
            device=device,
            python=python,
            workspace=flags.bytes_of(workspace_gb, 30),
            tactic_sources=flags.items_of(tactic_sources),
        ),
        variant={"fp16": not no_fp16, "keep_fp32": {"op_types": ["Softmax"] if softmax_fp32 else []}},
        plugins=tuple(plugin_lib or ()),
        register=tuple(register or ()),
    )
    if (no_fp16 or softmax_fp32) and not engine:
        complain(
            "note: ranges are measured in FP32, so --no-fp16 and --softmax-fp32 leave the cache as it is. "
            "They apply to the engine that --engine builds."
        )
    with naming_flags(), Terminal(verbose, in_flags) as terminal:
        result = calibrate(onnx, output, wanted, tensorrt_version, engine, terminal)
    if as_json:
        print_json(result)
    else:
        skipped = f", {len(result.skipped)} skipped" if result.skipped else ""
        say(
            f"Wrote {result.path}: {result.header}, {result.tensors} tensors, "
            f"{result.samples} samples{skipped}"
        )
    _conclude([result.engine] if result.engine else [], quietly=as_json)


def _engines(
    onnx: Path | None, engine: Path | None, onnx_dir: Path | None, output_dir: Path | None
) -> dict[Path, Path]:
    from planforge.oneshot.convert import engines_in

    if onnx and not onnx_dir and not (engine and output_dir):
        return {
            onnx: engine or (output_dir / f"{onnx.stem}.plan" if output_dir else onnx.with_suffix(".engine"))
        }
    if onnx_dir and not (onnx or engine):
        return engines_in(onnx_dir, output_dir or onnx_dir)
    raise InputError("Give either MODEL.onnx and ENGINE, or --onnx-dir and --output-dir.")


def _conclude(records: "list[Record]", quietly: bool) -> None:
    for record in records:
        accuracy = record.check
        judged = f"{accuracy.summary.removesuffix(')')} inputs)" if accuracy.verdict else "not judged"
        if not quietly and len(record.candidates) > 1:
            print_candidates(record.onnx, [CandidateFacts(**each) for each in record.candidates])
        if not quietly:
            say(
                f"Built {record.engine}: {record.precision.upper()}, {size(record.engine_bytes)}, "
                f"{record.runtime} {record.tensorrt}, in {record.build_seconds:.1f} s. Accuracy: {judged}"
            )
        if accuracy.verdict == "fail":
            failures = "; ".join(accuracy.failures)
            if record.failed:
                complain(f"error: {failures}. Choose a higher precision.")
            else:
                complain(f"warning: {failures}. Noise says little of INT8: judge it on --images-dir.")
    raise typer.Exit(int(any(record.failed for record in records)))
