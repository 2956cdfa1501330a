"""A project that is left to itself, and ways to see what Dagster then does."""

import json
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import dagster as dg

from planforge.runtime.messages import GpuAccess
from planforge.runtime.progress import SILENT
from planforge.runtime.worker.lock import FOLDER_VARIABLE, gpu_identity, gpu_turn
from tests.support import models
from tests.support.programs import free_port
from tests.support.projects import Folder
from tests.support.servers import Server, listens


def two_models(path, targets=("desktop", "laptop"), **keys):
    """`left` is built for every target and `right` for the first. Targets share no engine."""
    quick = {"variants": ["fp32"], "benchmark": {"seconds": 0.01}}
    content = {
        "targets": {name: {"runtime": "rtx", "workspace": f"{n}GiB"} for n, name in enumerate(targets, 1)},
        "models": {
            "left": {"onnx": "left.onnx", **quick},
            "right": {"onnx": "right.onnx", "targets": [targets[0]], **quick},
        },
        "watch": {"every": 1, "settle": 0},
        **keys,
    }
    folder = Folder(path, content)
    for seed, name in enumerate(content["models"]):
        replace_model(folder, name, seed)
    return folder


def replace_model(folder, name, seed):
    folder.write_model(models.classifier(size=8, seed=seed), "next.onnx")
    (folder.path / "next.onnx").replace(folder.path / f"{name}.onnx")


def logging_python(path: Path):
    """An interpreter that notes each worker's process id, and the queues of the machine that started it."""
    path.write_text(f'#!/bin/sh\necho "$$ $PLANFORGE_SERVES" >> "$0.log"\nexec "{sys.executable}" "$@"\n')
    path.chmod(0o755)
    return str(path)


def workers_started(python):
    return [
        (int(line.split()[0]), line.split()[1:]) for line in Path(f"{python}.log").read_text().splitlines()
    ]


@contextmanager
def gpu_taken(locks, monkeypatch):
    """While it is, a worker that uses these locks gets as far as building the engine, and waits."""
    with monkeypatch.context() as patch:
        patch.setenv(FOLDER_VARIABLE, str(locks))
        turn = gpu_turn(gpu_identity(0), GpuAccess.EXCLUSIVE, SILENT)
        turn.__enter__()
    try:
        yield
    finally:
        turn.__exit__(None, None, None)


class Ui(Server):
    """`planforge ui`: the web server and the real daemon."""

    def __init__(self, folder, home, settings):
        self.port = free_port()
        command = [sys.executable, "-m", "planforge", "ui", "-p", folder.file, "--port", self.port]
        home.mkdir(exist_ok=True)
        quick = {"dequeue_interval_seconds": 1}
        coordinator = {"module": "dagster", "class": "QueuedRunCoordinator", "config": quick}
        settings = {"telemetry": {"enabled": False}, "run_coordinator": coordinator, **settings}
        (home / "dagster.yaml").write_text(json.dumps(settings))
        self.instance = dg.DagsterInstance.from_config(str(home))
        super().__init__(command, home / "ui.log", {"DAGSTER_HOME": home})

    def __exit__(self, *_):
        super().__exit__()
        self.instance.dispose()

    def runs(self, target=None, status=None):
        """Oldest first."""
        tags = {"dagster/partition": target} if target else None
        return self.instance.get_runs(dg.RunsFilter(tags=tags, statuses=status and [status]), ascending=True)

    def materialised(self, runs):
        """Each asset and partition that these runs made rather than reused."""
        kind = dg.DagsterEventType.ASSET_MATERIALIZATION
        logs = (entry for run in runs for entry in self.instance.all_logs(run.run_id, kind))
        return {
            (made.asset_key.to_user_string(), made.partition)
            for made in (entry.asset_materialization for entry in logs)
            if "reused" in made.metadata and not made.metadata["reused"].value
        }

    def run_waiting_for_the_gpu(self, target):
        for run in self.runs(target, dg.DagsterRunStatus.STARTED):
            if any(
                "Waiting for the GPU" in entry.user_message for entry in self.instance.all_logs(run.run_id)
            ):
                return run
        return None

    def last_said(self, sensor):
        """The reason that a sensor's last finished tick gave for launching nothing, or its error."""
        for state in self.instance.all_instigator_state():
            if state.instigator_name == sensor:
                ticks = self.instance.get_ticks(state.instigator_origin_id, state.selector_id, limit=2)
                ended = (tick for tick in ticks if tick.end_timestamp)
                return next((str(tick.skip_reason or tick.error or "") for tick in ended), "")
        return ""

    def until_idle(self, folder):
        def is_idle():
            said, states = self.last_said("watch"), set(folder.states().values())
            ended = all(run.is_finished for run in self.runs())
            return said == "Nothing is stale." and states == {"fresh"} and ended

        self.until(is_idle, "all was built")

    def ask(self, query, **variables):
        """What the page in the browser does."""
        self.until(lambda: listens(self.port), "the web server listened")
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/graphql",
            json.dumps({"query": query, "variables": variables}).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            (answer,) = json.load(reply)["data"].values()
        return answer

    def cancel(self, run):
        answer = self.ask("mutation($id: String!) { terminateRun(runId: $id) { __typename } }", id=run.run_id)
        assert answer == {"__typename": "TerminateRunSuccess"}
        self.until(lambda: self.instance.get_run_by_id(run.run_id).is_finished, "the run ended")
        return self.instance.get_run_by_id(run.run_id).status
