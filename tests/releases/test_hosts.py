"""Deploying over a real OpenSSH server, and on a real GPU."""

import shutil

import numpy as np
import pytest

import planforge
from planforge.releases.catalogue import Place
from planforge.releases.history import history
from planforge.releases.ledger import Ledger
from tests.support.gpus import gpu_target  # noqa: F401
from tests.support.projects import classifier_project
from tests.support.shipping import back, flip_byte, live, moved, retrain, ship, shippable, verdicts


@pytest.mark.needs("sshd")
def test_a_canary_an_unreachable_host_and_a_move_to_another_target(built, sshd):
    section = sshd.section(retries=0, deploy_to="~/my models", accept_simulated=True)
    built.content["targets"] = {"desktop": section | {"hosts": ["dead", "robot"]}}
    built.save()
    built.build()
    engine = sshd.home / "my models" / "net" / "current" / "net.engine"

    (canary,) = ship(built, hosts=["robot"])
    assert (canary.host, canary.result, engine.is_file()) == ("robot", "deployed", True)
    built.content["releases"] = {"net": {"models": "net", "variant": "int8"}}
    built.save()
    dead, robot = ship(built)
    assert (dead.result, robot.result) == ("unreachable", "deployed")

    flip_byte(engine)
    output = built.run("audit", "--target", "desktop", "--json")
    assert output.status == 1
    assert [(each["host"], each["verdict"]) for each in output.json["files"]] == [
        ("dead", "unreachable"),
        ("robot", "modified"),
    ]
    assert built.run("audit", "--host", "nobody").status == 2

    built.content["targets"] = {"other": section | {"hosts": ["robot"]}}
    built.save()
    assert [each.result for each in back(built, target="other")] == ["rolled_back"]
    told = history(built.planner(), "net", "other").deployments
    assert [(each.event, each.target) for each in told] == [
        ("deploy", "desktop"),
        ("deploy", "desktop"),
        ("rollback", "other"),
    ]
    shutil.copyfile(engine, sshd.home / "copy")
    (file,) = built.run("audit", "~/copy", "--host", "robot", "--json").json["files"]
    assert (file["host"], file["lineage"]["variant"]) == ("robot", "fp32")


@pytest.mark.needs("sshd")
def test_undoing_a_canary_leaves_the_other_hosts_alone(deployed_twice, tmp_path, sshd, monkeypatch):
    path = Place.path  # one server plays both hosts, so each gets a folder of its own
    monkeypatch.setattr(
        Place, "path", lambda place, project, *names: path(place, project, place.host, *names)
    )
    twice = moved(deployed_twice, tmp_path / "twice")
    section = sshd.section(deploy_to="~/models", accept_simulated=True, hosts=["canary", "other"])
    twice.content["targets"]["desktop"] = section
    twice.save()
    for each in Ledger(twice.planner().store).ids("net", "desktop"):
        assert {delivery.result for delivery in ship(twice, f"net@{each}")} == {"deployed"}
    retrain(twice, seed=2)
    ship(twice, hosts=["canary"])
    assert [(delivery.result, delivery.live) for delivery in back(twice)] == [
        ("rolled_back", each),
        ("unchanged", each),
    ]
    assert {delivery.result for delivery in ship(twice, by_hand=False)} == {"held"}


def test_a_measured_release_loads_goes_live_and_runs(gpu_target, tmp_path):  # noqa: F811
    project = classifier_project(tmp_path, variants=("fp32", "fp16"))
    project.content["targets"]["desktop"] = dict(gpu_target.section)
    shippable(project, accept_simulated=False)
    for seed in (0, 1):
        retrain(project, seed)
        (delivery,) = ship(project)
        assert delivery.result == "deployed", delivery.reason
    (file,) = project.run("audit", "--json").json["files"]
    assert (file["verdict"], file["lineage"]["accuracy"]["basis"]) == ("current", "measured")
    assert file["lineage"]["latency"]["measurements"][0]["compute"]["p50"] > 0
    assert [each.result for each in back(project)] == ["rolled_back"]
    assert verdicts(project) == ["stale"]
    if gpu_target.name == "local":
        with planforge.Engine(live(project)) as engine:
            assert engine(np.ones((1, 3, 32, 32), np.float32))[0].shape == (1, 10)
