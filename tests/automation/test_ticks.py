"""What a tick asks for. Runs are records in Dagster's database, and the pipeline builds in their place."""

import os
import shutil
import threading
import time
from dataclasses import replace
from uuid import uuid4

import dagster as dg
import pytest
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.remote_origin import (
    RegisteredCodeLocationOrigin,
    RemoteInstigatorOrigin,
    RemoteRepositoryOrigin,
)
from dagster._core.scheduler import instigation

from planforge.assets.automation import ticks
from planforge.assets.definitions import load_definitions
from planforge.planning.watcher import Failure
from planforge.reports.table import update_table
from planforge.sources.devices import Devices
from planforge.steps.prepare import PrepareStep
from planforge.targets import devices
from tests.automation.unattended import replace_model, two_models
from tests.support import models

STATUS = dg.DagsterRunStatus


class Daemon:
    """Evaluates ticks when told to."""

    def __init__(self, folder, instance):
        self.folder, self.instance, self.cursor = folder, instance, None
        self.load()

    def load(self):
        self.folder.save()
        self.repository = load_definitions(self.folder.file).get_repository_def()

    def sense(self, name="watch"):
        context = dg.build_sensor_context(self.instance, self.cursor, repository_def=self.repository)
        result = self.repository.get_sensor_def(name).evaluate_tick(context)
        self.cursor = result.cursor
        return result.run_requests or result.skip_message

    def schedule(self):
        self.record_tick("rebuild", instigation.TickStatus.SKIPPED)
        context = dg.build_schedule_context(self.instance, repository_def=self.repository)
        result = self.repository.get_schedule_def("rebuild").evaluate_tick(context)
        return result.run_requests or result.skip_message

    def record_tick(self, name, status):
        repository = RemoteRepositoryOrigin(RegisteredCodeLocationOrigin("planforge"), "__repository__")
        kind = InstigatorType.SCHEDULE if name == "rebuild" else InstigatorType.SENSOR
        declared = instigation.InstigatorStatus.DECLARED_IN_CODE
        data = instigation.ScheduleInstigatorData("0 6 * * *") if name == "rebuild" else None
        state = instigation.InstigatorState(RemoteInstigatorOrigin(repository, name), kind, declared, data)
        ids = {"instigator_origin_id": state.instigator_origin_id, "selector_id": state.selector_id}
        if not self.instance.get_instigator_state(*ids.values()):
            self.instance.add_instigator_state(state)
        tick = instigation.TickData(
            instigator_name=name, instigator_type=kind, status=status, timestamp=time.time(), **ids
        )
        self.instance.create_tick(tick)

    def record_run(self, request, status):
        run = dg.DagsterRun(request.job_name, str(uuid4()), tags=dict(request.tags), status=STATUS.STARTED)
        self.instance.add_run(run)
        if status == STATUS.FAILURE:
            self.instance.report_run_failed(run)
        elif status == STATUS.CANCELED:
            self.instance.report_run_canceled(run)
        return run


@pytest.fixture(scope="module")
def _current(tmp_path_factory):
    folder = two_models(tmp_path_factory.mktemp("current"))
    folder.build()
    update_table(folder.planner())
    return folder


@pytest.fixture
def folder(_current, tmp_path):
    return _current.copy(tmp_path / "project")


@pytest.fixture(scope="module")
def _empty_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    dg.DagsterInstance.from_config(str(home)).dispose()
    return home


@pytest.fixture
def daemon(folder, _empty_home, tmp_path):
    with dg.DagsterInstance.from_config(str(shutil.copytree(_empty_home, tmp_path / "home"))) as instance:
        yield Daemon(folder, instance)


@pytest.fixture
def later(monkeypatch):
    def advance(seconds):
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + seconds)

    return advance


def asked(requests):
    """Each run's target, with the models and other things that it is for."""
    assert not isinstance(requests, str), requests
    return [(each.partition_key, {asset.path[0] for asset in each.asset_selection}) for each in requests]


def test_nothing_that_builds_is_switched_on_unless_the_project_file_asks(daemon, folder):
    def switched_on():
        both = [*daemon.repository.schedule_defs, *daemon.repository.sensor_defs]
        return {each.name for each in both if each.default_status.name == "RUNNING"}

    del folder.content["watch"]
    daemon.load()
    replace_model(folder, "left", seed=5)
    assert switched_on() == {"follow_up"}
    assert daemon.sense("follow_up") == "The schedule has left nothing to finish."

    folder.content |= {"watch": True, "schedule": "0 6 * * *"}
    daemon.load()
    assert switched_on() == {"follow_up", "watch", "rebuild"}


def test_no_run_when_nothing_is_stale(daemon, folder):
    (folder.path / "left.onnx").touch()
    assert daemon.sense() == daemon.schedule() == "Nothing is stale."


def test_a_target_has_one_run_at_a_time_and_the_table_comes_last(daemon, folder):
    replace_model(folder, "left", seed=5)
    replace_model(folder, "right", seed=6)
    first = daemon.sense()
    assert asked(first) == [("desktop", {"device", "left"}), ("laptop", {"device", "left"})]

    run = daemon.record_run(first[0], STATUS.STARTED)
    folder.build(models=["left"])
    assert daemon.sense() == "target desktop has a run under way"

    daemon.instance.delete_run(run.run_id)
    assert asked(daemon.sense()) == [("desktop", {"right"})]
    folder.build()
    assert asked(daemon.sense()) == [(None, {"benchmark_table"})]


def test_a_broken_model_holds_up_no_other(daemon, folder):
    (folder.path / "left.onnx").write_bytes(b"half a model")
    replace_model(folder, "right", seed=6)
    assert asked(daemon.sense()) == [("desktop", {"right"})]


@pytest.mark.parametrize("transient", [False, True])
def test_a_failure_with_the_same_key_is_tried_again_only_if_it_may_pass(daemon, folder, transient):
    replace_model(folder, "right", seed=6)
    planner = folder.planner()
    step = PrepareStep.of(planner.model("right"))
    planner.failures.put(step.slot, step.key({}), Failure("it broke", transient=transient))
    update_table(folder.planner())
    if transient:
        assert asked(daemon.sense()) == [("desktop", {"right"})]
    else:
        assert daemon.sense() == "right/fp32 for desktop: it broke"
        replace_model(folder, "right", seed=7)
        assert asked(daemon.sense()) == [("desktop", {"right"})]


def test_runs_that_die_are_tried_again_ever_later_and_then_left(daemon, folder, later):
    replace_model(folder, "right", seed=6)
    update_table(folder.planner())
    for pause in (0, 0, 300, 3600):
        if pause:
            assert "is tried again in" in daemon.sense()
            later(pause + 1)
        (request,) = daemon.sense()
        daemon.record_run(request, STATUS.FAILURE)
    later(10**6)
    assert daemon.sense() == "right for desktop failed 4 times"

    replace_model(folder, "right", seed=7)
    assert asked(daemon.sense()) == [("desktop", {"right"})]


def test_after_a_run_dies_its_models_are_tried_one_at_a_time(daemon, folder):
    del folder.content["models"]["right"]["targets"], folder.content["targets"]["laptop"]
    daemon.load()
    replace_model(folder, "left", seed=5)
    replace_model(folder, "right", seed=6)
    for expected in ({"left", "right"}, {"left"}, {"right"}):
        requests = daemon.sense()
        assert asked(requests) == [("desktop", {"device", *expected})]
        daemon.record_run(requests[0], STATUS.FAILURE)


def test_a_cancelled_run_is_left_until_the_schedule_ticks(daemon, folder):
    replace_model(folder, "right", seed=6)
    update_table(folder.planner())
    daemon.record_run(daemon.sense()[0], STATUS.CANCELED)
    assert daemon.sense() == "right for desktop was cancelled"
    daemon.schedule()
    assert asked(daemon.sense()) == [("desktop", {"right"})]


def test_a_file_waits_until_it_has_settled_whatever_its_date(daemon, folder, later):
    folder.content["watch"]["settle"] = 1000
    daemon.load()
    replace_model(folder, "right", seed=6)
    os.utime(folder.path / "right.onnx", (0, 0))
    update_table(folder.planner())
    assert daemon.sense() == f"{folder.path / 'right.onnx'} may still be changing"
    later(1001)
    assert asked(daemon.sense()) == [("desktop", {"right"})]


def test_a_folder_that_is_being_filled_waits_though_the_samples_picked_are_old(daemon, folder, monkeypatch):
    images = models.write_images(folder.path / "images" / "deep", 4)
    folder.content["datasets"] = {"photos": {"path": "images", "samples": 1}}
    folder.content["models"]["right"]["validation"] = {"dataset": "photos"}
    folder.content["watch"]["settle"] = 1000
    daemon.load()
    update_table(folder.planner())
    quiet_since = time.time()
    while images.stat().st_ctime <= quiet_since:
        (images / f".{uuid4()}.png.partial").touch()
    monkeypatch.setattr(time, "time", lambda: quiet_since + 1000)
    assert daemon.sense() == f"{images} may still be changing"


def test_a_target_never_reached_gets_a_run_that_asks_it(daemon, folder):
    folder.content["targets"]["new"] = {"runtime": "rtx"}
    daemon.load()
    assert asked(daemon.sense()) == [("new", {"device"})]


def test_the_schedule_notices_an_upgrade_and_rebuilds_just_that_target(daemon, folder, monkeypatch):
    def upgraded_laptop(worker, files):
        note = probe(worker, files)
        if worker.name == "laptop":
            device = replace(
                note.known.device, fingerprint=replace(note.known.device.fingerprint, l4t="36.4")
            )
            note = replace(note, known=replace(note.known, device=device))
        return note

    probe = devices._probe
    monkeypatch.setattr(devices, "_probe", upgraded_laptop)
    monkeypatch.setattr(devices, "_still_holds", lambda note, worker: worker.name != "laptop")
    assert daemon.sense() == "Nothing is stale."
    assert asked(daemon.schedule()) == [("laptop", {"device", "left"})]


def test_a_device_that_hangs_holds_up_neither_the_tick_nor_other_targets(daemon, folder, monkeypatch):
    released, refresh = threading.Event(), Devices.refresh

    def hang_on_laptop(self, target, *arguments):
        return released.wait() if target == "laptop" else refresh(self, target, *arguments)

    folder.planner().store.notes("outages").put("laptop", "no sign of life")
    monkeypatch.setattr(Devices, "refresh", hang_on_laptop)
    monkeypatch.setattr(ticks, "_DEVICE_TIMEOUT", 0.5)
    replace_model(folder, "left", seed=5)
    try:
        assert asked(daemon.schedule()) == [("desktop", {"device", "left"}), ("laptop", {"device"})]
    finally:
        released.set()


def test_an_unreachable_device_gets_new_tries_with_each_tick_of_the_schedule(daemon, folder):
    folder.content["targets"]["laptop"]["python"] = "/nowhere/python"
    daemon.load()
    (request,) = daemon.schedule()
    for _ in range(4):
        daemon.record_run(request, STATUS.FAILURE)
    update_table(folder.planner())
    assert daemon.sense() == "device for laptop failed 4 times"
    assert asked(daemon.schedule()) == [("laptop", {"device"})]


def test_in_a_fleet_the_schedule_asks_each_machine_by_a_run(daemon, folder, later):
    folder.content["fleet"] = True
    daemon.load()
    later(3600)
    assert asked(daemon.schedule()) == [("desktop", {"device"}), ("laptop", {"device"})]


def test_follow_up_finishes_what_the_schedule_began_and_no_more(daemon, folder):
    folder.content |= {"schedule": "0 6 * * *", "watch": {"enabled": False, "settle": 0}}
    daemon.load()
    replace_model(folder, "right", seed=6)
    assert daemon.schedule() == "A sensor's next tick launches what is due."
    assert asked(daemon.sense("follow_up")) == [("desktop", {"right"})]
    folder.build()
    assert asked(daemon.sense("follow_up")) == [(None, {"benchmark_table"})]
    update_table(folder.planner())
    assert daemon.sense("follow_up") == "Nothing is stale."

    replace_model(folder, "right", seed=7)
    assert daemon.sense("follow_up") == "The schedule has left nothing to finish."


def test_only_a_target_that_opts_in_is_deployed_and_not_before_it_is_built(daemon, folder):
    for target, section in folder.content["targets"].items():
        section |= {"deploy_to": target, "accept_simulated": True, "auto_deploy": target == "desktop"}
    daemon.load()
    replace_model(folder, "right", seed=6)
    assert asked(daemon.sense()) == [("desktop", {"right"})]
    folder.build()
    update_table(folder.planner())
    (request,) = daemon.sense()
    assert (request.job_name, request.partition_key) == ("deploy__left", "desktop")

    daemon.record_run(request, STATUS.FAILURE)
    assert daemon.sense() == [request]


def test_two_ticks_at_once_do_not_both_launch(daemon, folder):
    replace_model(folder, "left", seed=5)
    daemon.record_tick("watch", instigation.TickStatus.STARTED)
    assert daemon.schedule().startswith("Another tick is under way")


def test_definitions_that_no_longer_fit_the_project_launch_nothing(daemon, folder):
    folder.content["models"]["third"] = "left.onnx"
    folder.save()
    assert daemon.sense() == "The project has changed, and is being loaded again."


def test_only_a_run_whose_process_is_gone_is_failed(daemon, folder):
    store = folder.planner().store
    request = dg.RunRequest(job_name="build")
    alive, dead, foreign = (daemon.record_run(request, STATUS.STARTED).run_id for _ in range(3))
    with store.running(alive):
        (store.root / "running" / dead).touch()
        daemon.sense("follow_up")
    found = [daemon.instance.get_run_by_id(run).status for run in (alive, dead, foreign)]
    assert found == [STATUS.STARTED, STATUS.FAILURE, STATUS.STARTED]
