"""Strong and weak typing, and the DLA, through the whole pipeline on stand-ins for TensorRT 8 to 11."""

import pytest

from planforge.runtime.device import host
from planforge.runtime.messages import Job
from planforge.targets.worker import Worker
from tests.runtime.conftest import world  # noqa: F401
from tests.support import models, oddities, shipping
from tests.support.projects import classifier_project
from tests.support.standin.world import on

ENGINE = "net/fp16/desktop"


@pytest.fixture
def project(world, tmp_path, monkeypatch):  # noqa: F811
    def call(worker, request, out):
        return request.run(Job("tensorrt", 0, out))

    monkeypatch.setattr(Worker, "call", call)
    folder = classifier_project(tmp_path / "project", ["fp16"])
    folder.content["models"]["net"]["benchmark"] = {"seconds": 0.001}
    return folder


def built(project, **settings):
    project.content["models"]["net"] |= settings
    project.save()
    return project.build()[ENGINE]


@pytest.mark.parametrize(
    ("world", "jetson", "typing"),
    [
        ("8.5", True, "weak"),
        ("10.3", False, "weak"),
        ("10.16", True, "weak"),
        ("10.16", False, "strong"),
        ("11.4", True, "strong"),
    ],
    indirect=["world"],
)
def test_auto_starts_with_the_route_that_is_known_to_work(project, world, monkeypatch, jetson, typing):  # noqa: F811
    monkeypatch.setattr(host, "l4t_release", lambda: "36.4.0" if jetson else None)
    result = built(project)
    assert (result.exit_status, result.status.engine.facts["typing"]) == (0, typing)
    assert world.network.strong == (typing == "strong")


@on("10.3")
def test_an_engine_that_was_built_strongly_typed_stays_fresh(project, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("planforge.steps.run.conversion.first_typing", lambda device: "strong")
        assert built(project).status.engine.facts["typing"] == "strong"
    assert built(project).action == "reused"
    assert built(project, typing="weak").status.engine.facts["typing"] == "weak"


@pytest.mark.parametrize(("world", "other"), [("10.3", "strong"), ("10.16", "weak")], indirect=["world"])
def test_a_failed_route_gives_way_to_the_other_and_that_is_on_record(project, world, other):  # noqa: F811
    world.failing_typings = [other == "weak"]
    assert built(project).exit_status == 0
    (entry,) = project.run("status", "--json").json["engines"]
    assert (entry["state"], entry["typing"]) == ("fresh", other)
    assert "Could not infer output types" in entry["warnings"][0]
    assert project.run("gc").status == 0
    (file,) = project.run("audit", entry["path"], "--json").json["files"]
    assert (file["verdict"], file["lineage"]["settings"]["typing"]) == ("current", other)
    assert entry["graph"].endswith(file["lineage"]["graph"])
    assert built(project).action == "reused"


@on("10.3")
def test_both_failures_are_told_and_a_chosen_typing_is_kept_to(project, world):  # noqa: F811
    world.failing_typings = [True, False]
    message = built(project).failure.message
    assert ("With weak typing" in message, "With strong typing" in message) == (True, True)
    world.failing_typings = [False]
    assert built(project, typing="weak").action == "failed"


@pytest.mark.parametrize(("world", "typing"), [("8.5", "strong"), ("11.4", "weak")], indirect=["world"])
def test_a_typing_that_the_target_lacks_is_refused(project, typing):
    assert "Use `typing: auto`" in built(project, typing=typing).failure.message


@on("10.3")
def test_a_scatter_with_the_default_reduction_parses(project):
    project.write_model(oddities.scatter())
    del project.content["models"]["net"]["calibration"]
    assert built(project).exit_status == 0


@on("8.5", "10.3", "11.4")
def test_a_dla_engine_runs_on_the_dla_or_is_not_made(project, world):  # noqa: F811
    world.dla_cores, world.dla_takes_layers = 2, False
    assert "put every layer on the GPU" in built(project, dla_core=0).failure.message
    world.dla_takes_layers = True
    assert built(project).exit_status == 0
    assert world.network.strong == (world.api.major == 11)


@on("10.3")
def test_one_that_an_earlier_planforge_built_on_the_gpu_is_not_released(project, world, monkeypatch):  # noqa: F811
    world.dla_cores, world.dla_takes_layers = 2, False
    monkeypatch.setattr("planforge.runtime.builder.build._require_dla", lambda *_: None)
    assert built(shipping.shippable(project), dla_core=0).exit_status == 0
    assert "put every layer on the GPU" in project.run("release", "net").stderr


@on("10.3")
def test_dynamic_shapes_are_refused_for_the_dla(project):
    project.write_model(models.classifier("batch"))
    project.content["models"]["net"] |= {"dla_core": 0, "profiles": [{"batch": [1, 1, 4]}]}
    project.save()
    assert "a DLA takes fixed shapes only" in project.run("build").stderr


@on("10.16")
def test_doctor_times_a_query(project, world, monkeypatch):  # noqa: F811
    monkeypatch.setattr("planforge.oneshot.doctor._PROVED", ["fp32"])
    assert "a query takes 2.000 ms" in project.run("doctor").stdout
