"""What gets killed. Each runs in a fork of a process that has already imported it all."""

import os
from pathlib import Path

from planforge.maintenance.gc import collect
from planforge.project.loader import load_project
from planforge.releases.deploy.rollout import DeployRequest, deploy
from planforge.releases.publish import publish
from tests.faults.hook import sitecustomize


def build(folder):
    assert [result.exit_status for result in folder.build().values()] == [0]


def release_and_deploy(folder):
    planner = folder.planner()
    deliveries = deploy(planner, publish(planner, "net", "desktop"), DeployRequest("net", "desktop"))
    assert not any(delivery.failed for delivery in deliveries)


def gc(folder):
    collect(load_project(folder.file))


def until_killed(action, folder, counter, point):
    hook = str(Path(sitecustomize.__file__).parent)
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [hook, os.environ.get("PYTHONPATH")])),
        FAULT_COUNTER=str(counter),
        FAULT_ROOT=str(folder.path),
        FAULT_AT=str(point),
        FAULT_VICTIM=str(os.getpid()),
    )
    sitecustomize.arm()
    action(folder)
