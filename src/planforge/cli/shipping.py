"""`release`, `history`, `diff`, `deploy`, `rollback`, `export` and `keygen`."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from planforge.api.project import Project
from planforge.api.ui import show_in_dagster
from planforge.cli import auditing
from planforge.cli.flags import AsJson, Hosts, Offline, ProjectPath, Target
from planforge.cli.terminal import Terminal, print_json, print_table, say, say_lines
from planforge.planning.planner import Planner
from planforge.project.loader import load_project
from planforge.releases.catalogue import Place, choose_target
from planforge.releases.export import formats
from planforge.runtime.errors import InputError
from planforge.runtime.files import expanded

if TYPE_CHECKING:
    from planforge.releases.deploy.rollout import Delivery
    from planforge.releases.release import Release

Name = Annotated[str, typer.Argument(metavar="NAME", help="A release of the project file, or a model.")]
Reference = Annotated[
    str, typer.Argument(metavar="NAME[@ID]", help="A release's name, and the start of an ID.")
]
AllowIoChange = Annotated[
    bool,
    typer.Option("--allow-io-change", help="Go on though inputs, outputs or classes differ from those live."),
]
ExportFormat = StrEnum("ExportFormat", list(formats.FORMATS))  # type: ignore[misc]
_FORMAT_HELP = " ".join(f"{name}: {each.description}." for name, each in formats.FORMATS.items())


def release(
    name: Name,
    project: ProjectPath = None,
    target: Target = None,
    offline: Offline = False,
    as_json: AsJson = False,
) -> None:
    """Release the fastest engines that are built and passed their gates.

    Example: planforge release detector --target orin
    """
    from planforge.releases.publish import publish

    planner, target = _open(project, target)
    with Terminal() as terminal:
        made = publish(planner, name, target, reporter=terminal.reporter(name), offline=offline)
    if as_json:
        print_json(made)
    else:
        _print_release(made)
    planner.sources.save()
    show_in_dagster(planner.project, terminal)


def history(name: Name, project: ProjectPath = None, target: Target = None, as_json: AsJson = False) -> None:
    """List a name's releases, and where they went.

    Example: planforge history detector --target orin
    """
    from planforge.releases.history import history

    planner, target = _open(project, target)
    with Terminal() as terminal:
        found = history(planner, name, target, terminal)
    if as_json:
        print_json(found)
    elif not found.releases:
        say(f"{name} has no release for {target} yet.")
    else:
        releases = [
            (
                each.id,
                _minute(each.created),
                each.by,
                ", ".join(map("/".join, each.variants.items())),
                ", ".join(each.live_at),
                "revoked" if each.revoked else None if each.in_store else "files not in this store",
            )
            for each in found.releases
        ]
        print_table(("release", "made (UTC)", "by", "engines", "live at", "note"), releases)
        say()
        events = [
            (
                _minute(each.time),
                each.by,
                each.event,
                each.release,
                Place(each.host, each.folder or ""),
                "interrupted" if each.outcome == "started" else each.outcome,
                each.reason and " ".join(each.reason.split()),
            )
            for each in found.deployments
        ]
        print_table(("when (UTC)", "who", "did", "release", "where", "outcome", "reason"), events)
    auditing.finish(found.problems)


def diff(
    name: Name,
    project: ProjectPath = None,
    target: Target = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what deploying would change: inputs, I/O, the task's metric, predictions and latency.

    Example: planforge diff detector --target orin --markdown
    """
    from planforge.reports.diff import as_markdown, sections

    if markdown and as_json:
        raise InputError("Give --markdown or --json, not both.")
    with Terminal() as terminal:
        found = Project(project, watcher=terminal).diff(name, target=target)
    if as_json:
        print_json(found)
    elif markdown:
        say(as_markdown(found))
    else:
        for index, section in enumerate(sections(found)):
            say_lines([""] * bool(index) + [section.title])
            if section.rows:
                print_table(section.rows[0], section.rows[1:])
            say_lines(f"- {point}" for point in section.points)


def deploy(
    reference: Reference,
    project: ProjectPath = None,
    target: Target = None,
    host: Hosts = None,
    allow_io_change: AllowIoChange = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Make every check, and change nothing.")] = False,
    offline: Offline = False,
    as_json: AsJson = False,
) -> None:
    """Make a release the live one on a target's hosts. With no ID, release what is built.

    Example: planforge deploy detector --target orin --host robot01
    """
    with Terminal() as terminal:
        report = Project(project, watcher=terminal).deploy(
            reference,
            target=target,
            host=host,
            allow_io_change=allow_io_change,
            dry_run=dry_run,
            offline=offline,
        )
    if as_json:
        print_json(report)
    else:
        _print_release(report.release)
        _print_deliveries(report.hosts)
    _finish(report.hosts)


def rollback(
    reference: Reference,
    project: ProjectPath = None,
    target: Target = None,
    host: Hosts = None,
    allow_io_change: AllowIoChange = False,
    offline: Offline = False,
    as_json: AsJson = False,
) -> None:
    """Take the latest release off its hosts, or go back to an earlier one by its ID. Only `deploy` undoes it.

    Example: planforge rollback detector --target orin
    """
    with Terminal() as terminal:
        report = Project(project, watcher=terminal).rollback(
            reference, target=target, host=host, allow_io_change=allow_io_change, offline=offline
        )
    if as_json:
        print_json(report)
    else:
        _print_deliveries(report.hosts)
    _finish(report.hosts)


def export(
    reference: Reference,
    out: Annotated[Path, typer.Option("--out", help="The folder to write to.")],
    project: ProjectPath = None,
    target: Target = None,
    kind: Annotated[
        ExportFormat, typer.Option("--format", case_sensitive=False, help=_FORMAT_HELP)
    ] = ExportFormat["folder"],
    tensorrt_version: Annotated[
        str | None, typer.Option(help="Of the TensorRT that will read a cache. Default: the target's.")
    ] = None,
    offline: Offline = False,
    as_json: AsJson = False,
) -> None:
    """Write a release out in the format that another tool reads.

    Example: planforge export detector --target orin --format triton --out model_repository
    """
    planner, target = _open(project, target)
    with Terminal() as terminal:
        folder, reporter = expanded(out).absolute(), terminal.reporter(reference)
        request = formats.ExportRequest(
            planner, reference, target, folder, reporter, tensorrt_version, offline
        )
        written = formats.export(kind.value, request)
    if as_json:
        print_json(written)
    else:
        say("\n".join([*map(str, written.files), *written.notes]))


def keygen(
    file: Annotated[Path, typer.Argument(help="The private key to write. FILE.pub gets the public one.")],
) -> None:
    """Make an Ed25519 key pair for `signing_key`. $PLANFORGE_KEY_PASSPHRASE, if set, encrypts it.

    Example: planforge keygen ~/.config/planforge/release.key
    """
    from planforge.releases.signing.envelopes import generate

    public = generate(expanded(file))
    say(f"Wrote {file}. Keep it secret, and name it in a target's `signing_key`.")
    say(f"Wrote {public}, for `planforge audit --key`.")


def _open(project: Path | None, target: str | None) -> tuple[Planner, str]:
    planner = Planner(load_project(project))
    return planner, choose_target(planner.project, target)


def _minute(time: str) -> str:
    return time[:16].replace("T", " ")


def _print_release(made: "Release") -> None:
    say(
        f"release {made} for {made.target}" + (f", signed by {made.signed_by[:12]}" if made.signed_by else "")
    )
    for model, member in made.models.items():
        latency = f", {member.latency.p50:.3g} ms" if member.latency else ""
        basis = member.check.basis
        say(f"  {model}/{member.variant} ({basis} accuracy{latency}): {member.chosen_because}")


def _print_deliveries(deliveries: Sequence["Delivery"]) -> None:
    rows = [
        (one.host, one.path, one.result.replace("_", " "), one.live, one.previous if one.switched else None)
        for one in deliveries
    ]
    print_table(("host", "path", "result", "live", "was"), rows)
    say_lines(dict.fromkeys(one.reason for one in deliveries if one.reason and not one.failed))


def _finish(deliveries: Sequence["Delivery"]) -> None:
    auditing.finish([f"{each.host or each.path}: {each.reason}" for each in deliveries if each.failed])
