"""`report` and `bench`."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from planforge.cli import flags
from planforge.cli.flags import AsJson, ProjectPath, Verbose
from planforge.cli.terminal import Terminal, print_json, print_table, say
from planforge.oneshot.scratch import given, require_writable
from planforge.planning.planner import Planner
from planforge.project.loader import load_project
from planforge.reports.text import size
from planforge.runtime.errors import InputError
from planforge.runtime.files import expanded, sha256
from planforge.runtime.inference.release import find_plan
from planforge.runtime.messages import Benchmark, Measurement, Plugin, Shape
from planforge.sources.plugins import find_here


def report(
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("report"),
    project: ProjectPath = None,
    as_json: AsJson = False,
) -> None:
    """Write the benchmark table as benchmarks.csv, benchmarks.parquet and report.html. Nothing is built.

    Example: planforge report --out report
    """
    from planforge.reports.page import FILES, write_report
    from planforge.reports.table import read_table
    from planforge.reports.text import concerns

    planner = Planner(load_project(project))
    paths = [out.absolute() / name for name in FILES]
    require_writable(paths, ())
    with Terminal() as terminal:
        table = read_table(planner, terminal.reporter("report"))
        write_report(planner, table, out, terminal.reporter("report"))
    if as_json:
        print_json({"files": paths, "rows": table.current})
        return
    for row in table.current:
        if row.regression:
            say(f"{row.name} at {row.shapes}: {dict(concerns(row))['regression']}")
    for path in paths:
        say(str(path))


def bench(
    engine: Annotated[Path, typer.Argument(help="An engine file or a release folder.", show_default=False)],
    model: Annotated[str | None, typer.Option(help="Which engine of a release that has several.")] = None,
    shape: flags.Shapes = None,
    batch_size: Annotated[
        list[int] | None, typer.Option("--batch-size", min=1, help="Time this batch size. May be repeated.")
    ] = None,
    samples: Annotated[
        Path | None, typer.Option(help="A folder of images or .npz files. Default: generated data.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each shape.")] = Benchmark.seconds,
    warmup_seconds: Annotated[
        float, typer.Option(min=0, help="How long to run it first.")
    ] = Benchmark.warmup_seconds,
    plugin_lib: flags.PluginLibraries = None,
    register: Annotated[
        list[str] | None, typer.Option(help="The C function that registers the plugins, if one must.")
    ] = None,
    runtime: Annotated[str | None, typer.Option(help="tensorrt or rtx. Default: the engine's own.")] = None,
    device: flags.DeviceIndex = None,
    python: flags.Python = None,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Time any engine on this machine's GPU, with no project.

    Naming an input again with --shape starts another set of shapes. The default is each profile's best.

    Example: planforge bench detector.engine --batch-size 1 --batch-size 8
    """
    from planforge.reports.bench import bench

    if not math.isfinite(seconds + warmup_seconds):
        raise InputError("--seconds and --warmup-seconds must be finite. Give a number such as 3.")
    plan = find_plan(expanded(engine), model)
    further = [Plugin(find_here(library, Path.cwd()), tuple(register or ())) for library in plugin_lib or ()]
    request = Benchmark(
        replace(plan, plugins=(*plan.plugins, *further)),
        shapes=_sets_of_shapes(shape or ()),
        batch_sizes=tuple(batch_size or ()),
        seconds=seconds,
        warmup_seconds=warmup_seconds,
    )
    connection = given(runtime=runtime, device=device, python=python)
    with Terminal(verbose) as terminal:
        measurements = bench(request, connection, samples, terminal.reporter(plan.engine.name))
    facts = {"engine": plan.engine, "sha256": sha256(plan.engine), "bytes": plan.engine.stat().st_size}
    if as_json:
        timed = [asdict(each) | {"frames_per_second": each.frames_per_second} for each in measurements]
        print_json(facts | {"measurements": timed})
        return
    say(f"{plan.engine} ({size(plan.engine.stat().st_size)})")
    for each in measurements:
        print_measurement(each)


def print_measurement(timed: Measurement) -> None:
    shapes = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in timed.shapes.items())
    say(f"\n{shapes}: {timed.frames_per_second:,.1f} frames/s, {timed.throughput:,.1f} queries/s")
    spans = {"compute": asdict(timed.compute), "end to end": asdict(timed.end_to_end)}
    print_table(
        ["ms", *spans["compute"]],
        ([name, *(f"{value:.3f}" for value in span.values())] for name, span in spans.items()),
    )
    conditions = [
        timed.gpu,
        timed.sm_clock_mhz and f"SM at {timed.sm_clock_mhz} MHz",
        timed.memory_clock_mhz and f"memory at {timed.memory_clock_mhz} MHz",
        timed.power_mode and f"power mode {timed.power_mode}",
    ]
    say(f"{timed.iterations:,} queries, {timed.data} data; {timed.method}")
    say(", ".join(each for each in conditions if each))
    say(f"loads in {timed.load_seconds:.2f} s; {size(timed.device_memory)} of device memory")
    if timed.unstable:
        say("unstable: the compute time varied from run to run. Lock the clocks, and free the GPU.")
    print_table(["ms", "slowest layers"], ((f"{ms:.3f}", name) for name, ms in timed.slowest_layers.items()))


def _sets_of_shapes(values: Sequence[str]) -> tuple[dict[str, Shape], ...]:
    sets: list[dict[str, Shape]] = []
    for shapes in (flags.shapes_of([value]) for value in values):
        if not sets or sets[-1].keys() & shapes.keys():
            sets.append({})
        sets[-1] |= shapes
    return tuple(sets)
