"""SIGKILL at 100 seeded points. Nothing is lost or wrong, and the same command then finishes the job."""

import multiprocessing
import random
import shutil
import signal

import pytest

from planforge.runtime.files import sha256
from tests.faults import actions
from tests.support import models
from tests.support.projects import classifier_project

pytestmark = pytest.mark.slow

ENGINE = "net/fp16/desktop"
LAZILY_IMPORTED = [
    f"planforge.{name}"
    for name in (
        "graph.passes.prepare",
        "precision.search.fit",
        "accuracy.judge",
        "datasets.loader",
        "calibration.collect",
    )
]
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([__name__, "tests.support.warm.workers", *LAZILY_IMPORTED])


def run_until(action, folder, point, workers):
    """The exit code, and how many changes to files were reached."""
    counter = folder.path.with_name("counter")
    counter.write_bytes(b"")
    process = FORKS.Process(target=actions.until_killed, args=(action, folder, counter, point, workers))
    process.start()
    process.join()
    return process.exitcode, counter.stat().st_size


def killed_at_seeded_points(action, folder, count, workers):
    """Each time, put the folder back as it was, and kill the action somewhere else in it."""
    saved = shutil.copytree(folder.path, folder.path.with_name("saved"), symlinks=True)
    status, changes = run_until(action, folder, 0, workers)
    assert status == 0
    killed = 0
    for point in random.Random(8).sample(range(1, changes + 1), changes):
        shutil.rmtree(folder.path)
        shutil.copytree(saved, folder.path, symlinks=True)
        status, reached = run_until(action, folder, point, workers)
        if status == 0 and reached < point:  # how many digests are worth remembering depends on the clock
            continue
        assert (status, reached) == (-signal.SIGKILL, point)
        verified = folder.run("verify")
        assert verified.status == 0, (point, verified.stdout)
        yield point
        if (killed := killed + 1) == count:
            return
    pytest.fail(f"only {killed} of {count} kills")


def retrain(folder, seed):
    folder.write_model(models.classifier(seed=seed))
    actions.build(folder)
    return folder.statuses()[ENGINE].engine.outputs["engine"]


def live(folder):
    return sha256(folder.path / "deployed/net/current/net.engine")


def audit(folder):
    return [each["verdict"] for each in folder.run("audit", "--target", "desktop", "--json").json["files"]]


@pytest.fixture
def shipped(tmp_path):
    folder = classifier_project(tmp_path / "project", variants=["fp16"])
    folder.content["targets"]["desktop"] |= {"deploy_to": "deployed", "accept_simulated": True}
    folder.save()
    actions.build(folder)
    actions.release_and_deploy(folder)
    return folder


def test_a_killed_build_keeps_the_last_engine(shipped, warm_workers):
    old = live(shipped)
    shipped.write_model(models.classifier(seed=1))
    for point in killed_at_seeded_points(actions.build, shipped, 45, warm_workers):
        store = shipped.planner().store
        assert store.holds(old), point
        assert store.holds(shipped.statuses()[ENGINE].engine.outputs["engine"]), point
        actions.build(shipped)
        status = shipped.statuses()[ENGINE]
        assert (status.state, status.verdict, status.due) == ("fresh", "pass", []), point
        assert status.engine.outputs["engine"] != old


def test_a_killed_deployment_leaves_a_whole_release_live(shipped, warm_workers):
    old, new = live(shipped), retrain(shipped, 1)
    seen = set()
    for point in killed_at_seeded_points(actions.release_and_deploy, shipped, 35, warm_workers):
        seen.add(live(shipped))
        assert audit(shipped) == [{old: "stale", new: "current"}[live(shipped)]], point
        actions.release_and_deploy(shipped)
        assert live(shipped) == new, point
    assert seen == {old, new}


def test_a_killed_collection_keeps_all_that_is_needed(shipped, warm_workers):
    unneeded = [retrain(shipped, seed) for seed in range(1, 7)]
    current = retrain(shipped, 7)
    for point in killed_at_seeded_points(actions.gc, shipped, 20, warm_workers):
        assert shipped.statuses()[ENGINE].due == [], point
        actions.gc(shipped)
        store = shipped.planner().store
        assert [store.holds(each) for each in (live(shipped), current, unneeded[0])] == [True, True, False]
        assert store.makers(unneeded[0]), "its lineage outlives it"
