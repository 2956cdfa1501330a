"""`init`, `doctor`, `schema` and `ui`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from planforge.cli.flags import AsJson, ProjectPath, Targets, Verbose
from planforge.cli.terminal import Terminal, print_json, print_table, say, say_lines
from planforge.project.loader import load_project, project_path
from planforge.project.schema import ProjectSettings, json_schema

if TYPE_CHECKING:
    from planforge.oneshot.doctor import Diagnosis
    from planforge.scaffold.draft import ProjectDraft


def init(
    model: Annotated[str, typer.Argument(help="The ONNX file, by path or URL.", show_default=False)],
    images: Annotated[
        str | None,
        typer.Option(help="Pictures, arrays, sentences or a data.yaml to use. They add an INT8 variant."),
    ] = None,
    labels: Annotated[
        str | None,
        typer.Option(help="COCO JSON, a data.yaml, a CoNLL file, or a folder of YOLO files or masks."),
    ] = None,
    project: ProjectPath = None,
    as_json: AsJson = False,
) -> None:
    """Work out a model's task and preprocessing, and write a commented project file for it.

    Example: planforge init detector.onnx --images photos --labels labels.json
    """
    from planforge.scaffold.project import write_project

    path = project_path(project)
    with Terminal() as terminal:
        draft = write_project(path, model, images, labels, terminal.reporter("init"))
    if as_json:
        print_json(
            {
                "project": str(path),
                "findings": draft.findings,
                "trials": draft.scores,
                "warnings": draft.warnings,
            }
        )
    else:
        _print_draft(draft, path)


def doctor(
    project: ProjectPath = None,
    target: Targets = None,
    forget_gpu: Annotated[
        bool, typer.Option("--forget-gpu", help="Accept that a target which had a GPU has none now.")
    ] = False,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Show each target's GPU, TensorRT and CUDA, or this machine's, and prove them with tiny engines.

    Example: planforge doctor --target orin
    """
    from planforge.oneshot.doctor import diagnose

    loaded = load_project(project) if project or target or project_path().exists() else None
    with Terminal(verbose) as terminal:
        diagnoses = diagnose(loaded, target or [], terminal, forget_gpu)
    if as_json:
        print_json({"targets": diagnoses})
    else:
        for diagnosis in diagnoses:
            _print_diagnosis(diagnosis)
    raise typer.Exit(int(not all(diagnosis.ok for diagnosis in diagnoses)))


def schema() -> None:
    """Print the JSON Schema of the project file, for editors.

    Example: planforge schema > planforge.schema.json
    """
    print_json(json_schema(ProjectSettings))


def ui(
    project: ProjectPath = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port, on 127.0.0.1.")] = 3000,
) -> None:
    """Serve Dagster's UI on loopback, with the daemon that runs the schedule and the sensor.

    Example: planforge ui --port 3000
    """
    from planforge.assets.serving import serve

    loaded = load_project(project)
    say(f"The UI will be at http://127.0.0.1:{port}. Ctrl-C stops it.")
    raise typer.Exit(serve(loaded, port))


def _print_draft(draft: "ProjectDraft", path: Path) -> None:
    if draft.scores:
        say_lines([*draft.score_lines(), ""])
    if draft.findings:
        print_table(
            ["setting", "value", "how it is known"], [(f.subject, f.value, f.how) for f in draft.findings]
        )
        say()
    say_lines(f"warning: {warning}" for warning in draft.warnings)
    doubts = [finding.subject for finding in draft.findings if finding.assumed]
    check = f"Check what is assumed ({', '.join(doubts)}), then run" if doubts else "Now run"
    lacking = "head" if draft.task.asks_for_head else "decode" if draft.task.asks_for_decode else None
    first = f"Set its `{lacking}`, then run" if lacking else check
    say(f"Wrote {path}. {first} `planforge build`.")


def _print_diagnosis(diagnosis: "Diagnosis") -> None:
    rows: list[tuple[str, object]] = []
    if device := diagnosis.device:
        found = device.fingerprint
        rows += [
            ("TensorRT", f"{found.runtime} {found.tensorrt}, opset {device.abilities.max_opset} at most"),
            (
                "GPU",
                f"{found.gpu}, SM {found.compute_capability}"
                if found.gpu
                else f"none: {device.no_gpu_reason}",
            ),
            ("CUDA", found.cuda and f"{found.cuda}, through {device.cuda_binding or 'no binding'}"),
            ("Jetson", found.jetson and f"{found.jetson}, L4T {found.l4t}, power mode {device.power_mode}"),
            ("DLA cores", device.abilities.dla_cores),
            ("Python", device.python),
            ("precisions", ", ".join(device.abilities.precisions)),
        ]
    rows += [(f"{proof.precision} engine", proof.outcome) for proof in diagnosis.proofs]
    rows.append(("problem", diagnosis.problem))
    print_table(
        [diagnosis.target, "ok" if diagnosis.ok else "NOT OK"],
        [(f"  {name}", value) for name, value in rows if value],
    )
