"""What gets killed. Each runs in a fork of a process that has already imported it all."""

import inspect
import os

from planforge.maintenance.gc import collect
from planforge.project.loader import load_project
from planforge.releases.deploy.rollout import DeployRequest, deploy
from planforge.releases.publish import publish
from tests.faults import tripwire


def build(folder):
    assert [result.exit_status for result in folder.build().values()] == [0]


def release_and_deploy(folder):
    planner = folder.planner()
    deliveries = deploy(planner, publish(planner, "net", "desktop"), DeployRequest("net", "desktop"))
    assert not any(delivery.failed for delivery in deliveries)


def gc(folder):
    collect(load_project(folder.file))


def until_killed(action, folder, counter, point, workers):
    arguments = str(counter), str(folder.path), point, os.getpid()
    tripwire.arm(*arguments)
    with workers.in_use(prelude=f"{inspect.getsource(tripwire)}\narm{arguments}"):
        action(folder)
