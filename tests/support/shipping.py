"""Shipping a test project's model `net` to the target `desktop`, without the command line."""

import shutil
from copy import deepcopy
from dataclasses import replace

from planforge.audit.scan import Audit
from planforge.releases.deploy.rollout import DeployRequest, deploy, roll_back
from planforge.releases.publish import resolve
from planforge.runtime.deploy.deployment import Inspect, Stage, Switch
from planforge.runtime.deploy.inventory import Scan
from planforge.runtime.deploy.recall import Recall
from planforge.runtime.messages import Probe
from planforge.targets.worker import Worker
from tests.support import models
from tests.support.projects import Folder


def shippable(folder, **target):
    folder.content["targets"]["desktop"] |= {"deploy_to": "deployed", "accept_simulated": True, **target}
    folder.save()
    return folder


def moved(folder, path):
    shutil.copytree(folder.path, path, symlinks=True)
    return Folder(path, deepcopy(folder.content))


def only(folder, variant):
    folder.content["models"]["net"]["variants"] = [variant]
    folder.save()
    return folder


def retrain(folder, seed, **model):
    folder.write_model(models.classifier(seed=seed, **model))
    assert {result.action for result in folder.build().values()} <= {"built", "reused"}


def release(folder, reference="net", target="desktop", offline=False):
    return resolve(folder.planner(), reference, target, offline=offline)


def ship(folder, reference="net", target="desktop", **request):
    made = release(folder, reference, target)
    return deploy(folder.planner(), made, DeployRequest(made.name, target, **request))


def back(folder, to=None, target="desktop", **request):
    return roll_back(folder.planner(), DeployRequest("net", target, **request), to)


def live(folder):
    return folder.path / "deployed" / "net" / "current"


def audit(folder, *paths, target=None):
    job = Audit(folder.planner())
    return job.files(list(map(str, paths)), target) if paths else job.target(target or "desktop")


def verdicts(folder, *paths, **options):
    return [finding.verdict for finding in audit(folder, *paths, **options)]


def flip_byte(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.chmod(0o644)
    path.write_bytes(data)


def run_host_requests_here(monkeypatch, device, **fingerprint):
    """Spare each request a process, and answer probes with `device`: hosts with GPUs cannot be had here."""
    real = Worker.ask

    def ask(worker, request):
        if isinstance(request, Probe):
            return replace(device, fingerprint=replace(device.fingerprint, **fingerprint))
        return (
            request.run(None)
            if isinstance(request, Inspect | Stage | Switch | Scan | Recall)
            else real(worker, request)
        )

    monkeypatch.setattr(Worker, "ask", ask)
