"""What programs are written against. A line of interface.txt may never go; add one for each new thing."""

import importlib.util
import inspect
import shlex
import tempfile
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest
import typer

import planforge
from planforge.api import results
from planforge.assets.definitions import load_definitions
from planforge.cli.main import app
from planforge.oneshot.record import Record
from planforge.project.schema import ProjectSettings, json_schema
from planforge.releases import diff
from planforge.releases.export.formats import FORMATS
from planforge.resources.fleet import TargetQueueLauncher
from planforge.resources.gpu import GpuResource
from planforge.resources.store import FORCE_TAG, OFFLINE_TAG
from planforge.runtime.messages import Latency, Measurement, Plugin
from tests.support.projects import planforge as run
from tests.support.projects import planforge_process

COMMANDS = typer.main.get_command(app).commands
DOCUMENTED = (load_definitions, GpuResource, Plugin, TargetQueueLauncher)
RESULTS = [
    each
    for module in (results, diff)
    for each in vars(module).values()
    if is_dataclass(each) and each.__module__ == module.__name__
]
EVERY_KIND_OF_DEFINITION = """
targets: {a: {deploy_to: here}, b: {}}
datasets: {photos: images}
models:
  net: {onnx: net.onnx, calibration: {dataset: photos}, variants: [int8]}
  my-net: {onnx: net.onnx, targets: [b]}
"""


def callables():
    documented = {f"{each.__module__}.{each.__name__}": each for each in DOCUMENTED}
    for name, found in ({name: getattr(planforge, name) for name in planforge.__all__} | documented).items():
        if inspect.isfunction(found):
            yield name, found
        else:
            yield name, None if issubclass(found, Exception | GpuResource | TargetQueueLauncher) else found
            members = (each for each in vars(found).items() if not each[0].startswith("model_"))
            yield from (
                (f"{name}.{key}", each) for key, each in members if key == "__call__" or key[0] != "_"
            )


def python_lines():
    for name, function in callables():
        yield f"python {name}"
        for place, each in enumerate(
            inspect.signature(function).parameters.values() if callable(function) else ()
        ):
            position = f" at {place}" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
            default = "" if each.default is each.empty else f" = {each.default!r}"
            yield f"python {name}({each.name}){position}{default.partition(' at 0x')[0]}"
    yield from (
        f"field {kind.__name__}.{each.name}"
        for kind in (Latency, Measurement, Record, *RESULTS)
        for each in fields(kind)
    )


def command_lines():
    for name, command in COMMANDS.items():
        yield f"command {name}"
        for parameter in command.params:
            yield from (
                f"command {name} {flag}{' (required)' * parameter.required}" for flag in parameter.opts
            )
    yield from (f"command export --format {kind}" for kind in FORMATS)


def key_lines():
    schema = json_schema(ProjectSettings)

    def keys(node, path):
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
        for name, child in node.get("properties", {}).items():
            yield f"key {'.'.join([*path, name])}"
            yield from keys(child, [*path, name])
        for child in (*node.get("anyOf", ()), *node.get("oneOf", ()), node.get("items")):
            yield from keys(child, path) if child else ()
        if isinstance(node.get("additionalProperties"), dict):
            yield from keys(node["additionalProperties"], [*path, "*"])

    return keys(schema, [])


def dagster_lines():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "planforge.yaml").write_text(EVERY_KIND_OF_DEFINITION)
        definitions = load_definitions(folder)
    graph = definitions.resolve_asset_graph()
    yield from (f"dagster asset {key.to_user_string()}" for key in graph.get_all_asset_keys())
    yield from (f"dagster check {key.to_user_string()}" for key in graph.asset_check_keys)
    for kind in ("job", "schedule", "sensor"):
        yield from (f"dagster {kind} {each.name}" for each in getattr(definitions, f"{kind}s"))
    yield from (f"dagster resource {name}" for name in definitions.resources)
    yield from (f"dagster tag {tag}" for tag in (FORCE_TAG, OFFLINE_TAG))
    # Importing it needs a fleet's DAGSTER_HOME.
    yield f"module {importlib.util.find_spec('planforge.resources.celery').name}"


def interface():
    return sorted({*python_lines(), *command_lines(), *key_lines(), *dagster_lines()})


def test_the_public_interface_is_the_one_on_record():
    assert interface() == Path(__file__).with_name("interface.txt").read_text().splitlines()


def test_status_and_build_keep_their_json_fields(built):
    always = {
        *(
            "model",
            "variant",
            "target",
            "runtime",
            "device_seen",
            "state",
            "reasons",
            "path",
            "sha256",
            "bytes",
        ),
        *(
            "precision",
            "graph",
            "calibration_cache",
            "build_seconds",
            "warnings",
            "accuracy",
            "latency_ms",
            "no_latency",
        ),
    }
    (status,), (build,) = (
        built.run(name, "--variant", "fp32", "--json").json["engines"] for name in ("status", "build")
    )
    assert status.keys() >= always
    assert build.keys() >= always | {"action"}
    assert status["accuracy"].keys() >= {
        "verdict",
        "basis",
        "data",
        "reference",
        "failures",
        "cosine",
        "snr_db",
    }


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example_that_parses(name):
    assert f"Example: planforge {name}" in " ".join(run(name, "--help").stdout.split())
    example = COMMANDS[name].help.partition("Example: planforge ")[2].partition(">")[0].splitlines()[0]
    COMMANDS[name].make_context(name, shlex.split(example)[1:])


def test_the_shell_can_complete_commands():
    words = {"_PLANFORGE_COMPLETE": "complete_bash", "COMP_WORDS": "planforge bu", "COMP_CWORD": "1"}
    assert planforge_process(env=words).stdout.split() == ["build"]
