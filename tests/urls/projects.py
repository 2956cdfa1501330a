"""Moving a project's inputs to a host."""

from planforge.planning.status import engine_statuses
from planforge.steps.core.step import with_ancestors

INT8 = "net/int8/desktop"


def hosted(folder, host):
    """Every file that the project names goes to the host, and is named by its URL. The originals stay."""
    for section in (*folder.content["models"].values(), *folder.content.get("datasets", {}).values()):
        for key in section.keys() & {"onnx", "path", "labels", "tokenizer"}:
            section[key] = host.put(folder.path / section[key])
    folder.save()
    return folder


def keys(folder):
    """Each step's key, after all downloads. None of them may be due."""
    planner = folder.planner()
    planner.download(planner.project.models)
    statuses = engine_statuses(planner)
    assert [(status.state, status.reasons) for status in statuses] == [("fresh", [])] * len(statuses)
    steps = with_ancestors(*(step for status in statuses for step in status.steps))
    return {step.slot: planner.status(step).key for step in steps}


def actions(folder):
    return {result.action for result in folder.build().values()}


def status(folder, *flags):
    """Of a project with one engine."""
    output = folder.run("status", "--json", *flags)
    assert output.status == 0, output
    (engine,) = output.json["engines"]
    return engine


def assumptions(engine):
    return [note for note in engine["notes"] if "://" in note]


def copied(folder):
    return sorted(path.name for path in folder.path.glob(".planforge/downloads/*/current/files/**/*.*"))
