"""A small project in a folder, and the ways that tests drive it."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import yaml
from typer.testing import CliRunner

from planforge.cli.main import app
from planforge.planning.build import BuildSession
from planforge.planning.planner import Planner
from planforge.planning.runner import Runner
from planforge.planning.status import engine_statuses
from planforge.planning.watcher import NOBODY
from planforge.project.loader import load_project
from planforge.project.specs import Scope
from planforge.runtime.errors import PlanforgeError
from tests.support import models


@dataclass(frozen=True)
class Output:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def engines(self):
        return {
            "/".join((each["model"], each["variant"], each["target"])): each for each in self.json["engines"]
        }


def planforge(*arguments):
    """The command line in this process, which spares each call Dagster's import."""
    result = CliRunner().invoke(app, list(map(str, arguments)))
    if isinstance(result.exception, PlanforgeError):
        return Output(
            result.exception.exit_status, result.stdout, f"{result.stderr}error: {result.exception}"
        )
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    return Output(result.exit_code, result.stdout, result.stderr)


def planforge_process(*arguments, cwd=None, env=None):
    command = [sys.executable, "-m", "planforge", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env={**os.environ, **(env or {})}, capture_output=True, text=True)
    return Output(done.returncode, done.stdout, done.stderr)


class Folder:
    """Edit `content`, then `save`."""

    def __init__(self, path: Path, content):
        self.path = path
        self.file = path / "planforge.yaml"
        self.content = content
        path.mkdir(parents=True, exist_ok=True)
        self.save()

    def save(self):
        self.file.write_text(yaml.safe_dump(self.content, sort_keys=False))

    def write_model(self, model, name="net.onnx", external=False):
        models.write_model(model, self.path / name, external)

    def copy(self, path):
        shutil.copytree(self.path, path)
        return Folder(path, deepcopy(self.content))

    def planner(self):
        return Planner(load_project(self.file))

    def statuses(self):
        return {_name(status.spec): status for status in engine_statuses(self.planner())}

    def states(self):
        return {name: status.state for name, status in self.statuses().items()}

    def build(self, force=False, **scope):
        """Through the pipeline alone, without Dagster."""
        build = BuildSession(load_project(self.file), Scope(**scope), NOBODY, force)
        runner = Runner(build.planner, build)
        for step in (step for status in build.before for step in build.to_visit(status)):
            with suppress(PlanforgeError):
                runner.ensure(step, build.started if force else "")
        return {_name(result.status.spec): result for result in build.results()}

    def run(self, *arguments):
        return planforge(*arguments, "--project", self.file)


def snapshot(folder):
    """Every file's bytes, but for those that only save time or say when a device was last seen."""
    files = (path for path in folder.rglob("*") if path.is_file())
    kept = (path for path in files if not {"cache", "devices"} & set(path.relative_to(folder).parts))
    return {str(path.relative_to(folder)): path.read_bytes() for path in kept}


def _name(spec):
    return f"{spec.model}/{spec.variant}/{spec.target}"


def classifier_project(path, variants=("fp32", "fp16", "int8"), targets=("desktop",)):
    """The model `net`, calibrated on images/. Its weights are random, so top-1 is not held against it."""
    net = {
        "onnx": "net.onnx",
        "calibration": {"dataset": "photos"},
        "accuracy": {"min_top1_agreement": 0},
        "benchmark": {"seconds": 0.05},
        "variants": list(variants),
    }
    content = {
        "targets": {name: {"runtime": "rtx"} for name in targets},
        "datasets": {"photos": {"path": "images"}},
        "models": {"net": net},
    }
    folder = Folder(path, content)
    folder.write_model(models.classifier())
    models.write_images(path / "images", 12)
    return folder
