"""`audit`, `lineage` and `revoke`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from planforge.api.project import Project
from planforge.api.results import AuditReport
from planforge.api.ui import has_ui, show_in_dagster
from planforge.cli.flags import AsJson, Hosts, Offline, ProjectPath, Target
from planforge.cli.terminal import Terminal, complain, print_json, say, say_lines
from planforge.planning.planner import Planner
from planforge.project.loader import load_project
from planforge.releases.catalogue import Place
from planforge.runtime.errors import InputError
from planforge.steps.accuracy import AccuracyFacts
from planforge.steps.benchmark import BenchmarkFacts

if TYPE_CHECKING:
    from planforge.audit.findings import Finding
    from planforge.audit.tracing import Trace
    from planforge.lineage.summary import Lineage
    from planforge.lineage.trees import Node

Reference = Annotated[
    str,
    typer.Argument(
        metavar="REF", help="A file, a SHA-256 or its first 8 or more digits, or a release as NAME@ID."
    ),
]

_SAMPLES_SHOWN = 3


def audit(
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="[PATH]...", help="Engine files, or folders to search.")
    ] = None,
    project: ProjectPath = None,
    target: Target = None,
    host: Hosts = None,
    key: Annotated[
        list[Path] | None,
        typer.Option("--key", help="Check signed release folders with this public key, and no store."),
    ] = None,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(
            "--fail-on",
            help="The verdicts that exit 1, with commas, or none. Default: all but stale and current.",
        ),
    ] = None,
    offline: Offline = False,
    as_json: AsJson = False,
) -> None:
    """Say what each engine file is, and whether it should still be there. With no PATH: a whole target.

    Example: planforge audit --target orin
    """
    from planforge.audit.findings import failing

    verdicts = failing(fail_on or ())
    if key and (target or host or not paths):
        raise InputError(
            "--key checks release folders on this machine. Name them, without --target or --host."
        )
    if key:
        from planforge.audit.signed import audit_signed

        report = AuditReport(audit_signed(paths or (), key), [])
    else:
        with Terminal() as terminal:
            report = Project(project, watcher=terminal).audit(
                *paths or (), target=target, host=host, offline=offline
            )
    if as_json:
        print_json(report)
    else:
        say_lines([line for each in report.files for line in _told(each)] or ["There is no engine there."])
    for problem in report.problems:
        complain(f"error: {problem}")
    is_failing = any(each.verdict in verdicts for each in report.files)
    raise typer.Exit(int(is_failing or bool(verdicts and report.problems)))


def lineage(
    reference: Reference,
    project: ProjectPath = None,
    everything: Annotated[bool, typer.Option("--all", help="List every sample in the tree.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what a file came from, what it went into, and where that is deployed.

    Example: planforge lineage images/street/0042.jpg
    """
    from planforge.audit.tracing import Tracer

    tracer = Tracer(_caught_up(project).store)
    traces = [tracer.trace(digest) for digest in tracer.digests(reference)]
    if as_json:
        print_json({"files": traces, "problems": sorted(tracer.problems)})
    for trace in () if as_json else traces:
        _print_heading(trace)
        for title, nodes in (("came from", trace.came_from), ("went into", trace.went_into)):
            if nodes:
                say_lines([title, *_tree(nodes, "", everything)])
        _print_live(trace)
    finish(sorted(tracer.problems))


def revoke(
    reference: Reference,
    project: ProjectPath = None,
    reason: Annotated[str, typer.Option("--reason", help="Why, for those who meet it later.")] = "",
    as_json: AsJson = False,
) -> None:
    """Withdraw an input or an engine, and all that was made from it, for good. `lineage` shows what that is.

    Example: planforge revoke images/street/0042.jpg --reason "consent withdrawn"
    """
    from planforge.audit.tracing import Tracer
    from planforge.remote.sync import RemoteError, push_history

    planner = _caught_up(project)
    tracer = Tracer(planner.store)
    digests = tracer.digests(reference)
    for digest in digests:
        tracer.revoke(digest, reason)
    unshared = []
    try:
        push_history(planner.project, planner.store)
    except RemoteError as error:
        unshared = [f"{error} Until then, the revocation binds only this machine."]
    if has_ui(planner.project):
        show_in_dagster(planner.project, Terminal(), engines=True)
    traces = list(map(tracer.trace, digests))
    if as_json:
        print_json({"files": traces, "problems": sorted(tracer.problems)})
    for trace in () if as_json else traces:
        _print_heading(trace)
        for engine in trace.engines:
            say(f"  revokes {engine.model}/{engine.variant} for {engine.target} ({_short(engine.sha256)})")
        if not trace.engines:
            say("  No engine of this store was made from it.")
        if _print_live(trace):
            say("Those stay live until you deploy or roll back.")
    finish([*sorted(tracer.problems), *unshared])


def finish(errors: Sequence[str]) -> None:
    for error in errors:
        complain(f"error: {error}")
    raise typer.Exit(int(bool(errors)))


def _caught_up(project: Path | None) -> Planner:
    from planforge.releases.shared_history import catch_up_if_possible

    planner = Planner(load_project(project))
    catch_up_if_possible(planner, Terminal().reporter("remote"))
    return planner


def _told(finding: "Finding") -> Iterator[str]:
    yield f"{finding.verdict}: {Place(finding.host, finding.path)}"
    yield from (f"  - {reason}" for reason in finding.reasons)
    rows = [("release", finding.release), ("sha256", finding.sha256), *_lineage_rows(finding.lineage)]
    yield from (f"  {name:<14}{value}" for name, value in rows if value)


def _lineage_rows(known: "Lineage") -> Iterator[tuple[str, str | None]]:
    if not known:
        return
    yield "engine", f"{known['model']}/{known['variant']} for {known['target']}, {known['precision']}"
    yield "built", f"{known['created'][:19]}Z" + (f" in run {known['run']}" if known["run"] else "")
    yield "device", f"{known['tensorrt']}, {known['device']['jetson'] or known['device']['gpu'] or 'no GPU'}"
    yield "onnx", known["onnx"]
    if calibration := known["calibration"]:
        dataset = calibration["dataset"]
        samples = dataset and f"{len(calibration['samples'])} files of {dataset}"
        cache = calibration["cache"] and f"cache {_short(calibration['cache'])}"
        yield "calibration", _listed([samples, calibration["method"], cache])
    for name, image in (known["preprocessing"] or {}).items():
        shown = (f"{setting} {image[setting]}" for setting in ("scale", "mean", "std"))
        yield "preprocessing", f"{name}: {_listed([image['color'], image['resize'], *shown])}"
    yield "timing cache", _short(known["timing_cache"]["left"])
    if known["accuracy"]:
        check = AccuracyFacts.model_validate(known["accuracy"])
        cosine = f"cosine {check.cosine:.4f}" if check.cosine else None
        yield "accuracy", _listed([check.outcome, check.basis, f"{check.data} data", cosine])
        if check.task:
            yield "", check.task.evidence
            yield from (("note", note) for note in check.notes)
    if known["latency"]:
        timings = BenchmarkFacts.model_validate(known["latency"]).measurements
        yield "latency", _listed(f"{each.compute.p50:.3g} ms" for each in timings) or "not measured"


def _listed(parts: Iterable[str | None]) -> str:
    return ", ".join(filter(None, parts))


def _short(digest: str | None) -> str:
    return (digest or "")[:12]


def _print_heading(trace: "Trace") -> None:
    say(f"{trace.sha256}: {trace.what or 'this store has not seen it'}")
    if trace.revoked:
        say(f"  {trace.revoked.about('it')}")


def _print_live(trace: "Trace") -> bool:
    live = {
        f"{each.release} is live at {Place(each.host, each.folder)}": None
        for engine in trace.engines
        for each in engine.deployed
        if each.live
    }
    for line in live:
        say(line)
    return bool(live)


def _tree(nodes: Sequence["Node"], indent: str, everything: bool) -> Iterator[str]:
    folded = not everything and len(nodes) > _SAMPLES_SHOWN + 1 and nodes[0].kind == "sample"
    for node in nodes[:_SAMPLES_SHOWN] if folded else nodes:
        is_last = node is nodes[-1]
        yield f"{indent}{'`--' if is_last else '|--'} {node.title}  {_short(node.sha256)}".rstrip()
        yield from _tree(node.children, indent + ("    " if is_last else "|   "), everything)
    if folded:
        yield f"{indent}`-- and {len(nodes) - _SAMPLES_SHOWN} more (--all lists them)"
