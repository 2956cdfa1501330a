"""A device's timing cache, through the pipeline on a stand-in whose cache has a line for each layer timed."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from planforge.planning.runner import Runner
from planforge.project.specs import engine_specs
from planforge.runtime.messages import Build, Job
from planforge.steps.engine import EngineFacts, EngineStep
from planforge.steps.timing_cache import cache_name, caches_read, offer_timing_cache
from planforge.store.manifest import Slot
from planforge.targets.worker import Worker
from tests.remote.team import succeeds
from tests.runtime.conftest import world  # noqa: F401
from tests.support import models
from tests.support.projects import Folder
from tests.support.standin.world import forget_runtime, on

pytestmark = on("10.3")
STEM, BACKBONE = "/stem/Conv", "/backbone/conv1/Conv"


@pytest.fixture
def project(world, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(Worker, "call", lambda worker, request, out: request.run(Job("tensorrt", 0, out)))
    content = {
        "targets": {name: {"runtime": "tensorrt"} for name in ("left", "right")},
        "models": {name: {"onnx": f"{name}.onnx", "variants": ["fp16", "fp32"]} for name in ("net", "boxes")},
    }
    folder = Folder(tmp_path / "project", content)
    folder.write_model(models.classifier())
    folder.write_model(models.detector(), "boxes.onnx")
    return folder


def build(project, model="net", variant="fp16", target="left"):
    """The engine alone."""
    planner = project.planner()
    planner.devices.refresh(target, afresh=True)
    specs = engine_specs(planner.project)
    (spec,) = (each for each in specs if (each.model, each.variant, each.target) == (model, variant, target))
    return Runner(planner).ensure(planner.step(EngineStep, spec))


def cache_file(project, engine):
    return project.planner().store.objects.path(engine.state["timing_cache"])


def timed(project, engine):
    """Which of the two models' first layers are in the cache that an engine left."""
    return {layer for layer in (STEM, BACKBONE) if layer in cache_file(project, engine).read_text()}


def is_warm(engine):
    return EngineFacts.of(engine).warm


def test_each_variant_and_model_starts_from_the_one_before(project):
    first, variant, model = build(project), build(project, variant="fp32"), build(project, "boxes")
    assert [is_warm(each) for each in (first, variant, model)] == [False, True, True]
    assert caches_read(variant) == [first.state["timing_cache"]]
    assert caches_read(model) == [variant.state["timing_cache"]]
    assert timed(project, model) == {STEM, BACKBONE}


def test_another_device_starts_cold(project, world):  # noqa: F811
    build(project)
    world.device.name = "Thor"
    forget_runtime()
    assert not is_warm(build(project, "boxes"))


@pytest.mark.parametrize(
    ("setting", "shares"),
    [
        ({"tf32": False}, False),
        ({"optimization_level": 1}, False),
        ({"hardware_compatibility": "ampere_plus"}, False),
        ({"optimization_level": 3, "tf32": True, "aux_streams": 0}, True),
    ],
    ids=str,
)
def test_settings_that_change_the_choice_of_kernels_have_a_cache_of_their_own(project, setting, shares):
    project.content["models"]["boxes"] |= setting
    project.save()
    build(project)
    assert is_warm(build(project, "boxes")) == shares


def test_a_runtime_cache_stays_with_its_engine(project):
    engine = build(project)
    on_rtx = engine.settings | {"device": engine.settings["device"] | {"runtime": "rtx"}}
    slots = (engine.slot, engine.slot._replace(variant="fp32"))
    assert len({cache_name(slot, on_rtx) for slot in slots}) == 2


def test_builds_side_by_side_lose_no_timings(project, monkeypatch):
    call, both = Worker.call, Barrier(2, timeout=60)

    def together(worker, request, out):
        reply = call(worker, request, out)
        if isinstance(request, Build):
            both.wait()
        return reply

    project.planner().store.create()
    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(Worker, "call", together)
        pair = list(pool.map(build, [project] * 2, ["net", "boxes"], ["fp16"] * 2, ["left", "right"]))
    shutil.rmtree(project.planner().store.heads.folder)  # which would lead to their caches too
    later = build(project, variant="fp32")
    assert set(caches_read(later)) == {engine.state["timing_cache"] for engine in pair}
    assert timed(project, later) == {STEM, BACKBONE}
    for digest in caches_read(later):
        (trace,) = succeeds(project, "lineage", digest, "--json").json["files"]
        assert len(trace["came_from"]) == len(trace["went_into"]) == 1


def test_builds_for_one_target_take_turns_so_that_only_one_is_cold(project):
    project.planner().store.create()
    with ThreadPoolExecutor() as pool:
        pair = list(pool.map(build, [project] * 2, ["net", "boxes"]))
    assert sorted(map(is_warm, pair)) == [False, True]


def test_revoking_an_engine_discards_the_cache_once_and_spares_other_engines(project):
    bad, other = build(project), build(project, "boxes")
    succeeds(project, "revoke", bad.outputs["engine"])
    assert build(project, "boxes").id == other.id
    cold = build(project, "boxes", "fp32")
    assert (is_warm(cold), timed(project, cold)) == (False, {BACKBONE})
    assert caches_read(build(project, variant="fp32")) == [cold.state["timing_cache"]]


def test_revoking_a_model_or_another_devices_engine_keeps_the_cache(project, world):  # noqa: F811
    elsewhere = build(project, "boxes")
    world.device.name = "Thor"
    forget_runtime()
    build(project)
    for file in (elsewhere.outputs["engine"], project.path / "net.onnx"):
        succeeds(project, "revoke", file)
    assert is_warm(build(project, "boxes", "fp32"))


def test_the_caches_of_an_older_store_are_combined(project):
    notes = project.planner().store.notes
    first = build(project)
    shutil.rmtree(notes("timing-caches").folder)
    shutil.rmtree(notes("heads").folder)
    assert not is_warm(build(project, "boxes"))
    assert build(project).id == first.id
    shutil.rmtree(notes("timing-caches").folder)
    assert timed(project, build(project, variant="fp32")) == {STEM, BACKBONE}


def test_an_offer_is_merged_once_and_a_foreign_one_is_refused_once(project):
    offered = cache_file(project, build(project, "boxes")).read_bytes()
    store = project.planner().store
    shutil.rmtree(store.root)
    store.create()
    offer_timing_cache(store, Slot("engine", "any", "fp16", "left"), offered)
    offer_timing_cache(store, Slot("engine", "other", "fp16", "left"), b"timings: of another GPU\n")
    first, second = build(project), build(project, variant="fp32")
    assert timed(project, first) == {STEM, BACKBONE}
    assert [len(caches_read(each)) for each in (first, second)] == [1, 1]
    assert [len(EngineFacts.of(each).warnings) for each in (first, second)] == [1, 0]


def test_a_build_that_times_nothing_new_stores_no_copy(project):
    first = build(project)
    project.write_model(models.classifier(seed=1))
    second = build(project)
    assert second.id != first.id
    assert second.state["timing_cache"] == first.state["timing_cache"]


def test_gc_keeps_the_cache_when_its_engines_go_and_frees_earlier_copies(project):
    earlier, last = build(project), build(project, variant="fp32")
    del project.content["models"]["net"]
    project.save()
    project.planner().devices.refresh("right")
    succeeds(project, "gc")
    assert not cache_file(project, earlier).exists()
    assert caches_read(build(project, "boxes")) == [last.state["timing_cache"]]


def test_verify_names_a_damaged_cache_and_the_next_build_starts_cold(project):
    (path := cache_file(project, build(project))).chmod(0o644)
    path.write_bytes(b"damaged")
    assert "it is a timing cache" in succeeds(project, "verify").stdout
    assert not is_warm(build(project, "boxes"))
    assert is_warm(build(project, variant="fp32"))


@pytest.fixture
def pair(project, tmp_path):
    """Two checkouts with one remote."""
    (tmp_path / "remote").mkdir()
    project.content["remote"] = "../remote"
    project.save()
    return project, project.copy(tmp_path / "second")


def test_a_fresh_checkout_combines_what_two_machines_pushed(pair, tmp_path):
    third = pair[0].copy(tmp_path / "third")
    build(pair[0]), build(pair[1], "boxes")
    for member in pair:
        succeeds(member, "push")
    assert timed(third, build(third, variant="fp32")) == {STEM, BACKBONE}
    assert len(caches_read(build(third, "boxes", "fp32"))) == 1


@pytest.mark.parametrize("pushed", [True, False])
def test_a_revocation_from_the_remote_discards_the_cache(pair, pushed):
    first, second = pair
    build(second, "boxes")
    bad = build(first)
    build(first, variant="fp32")  # its cache has the bad engine's tactics too
    if pushed:
        succeeds(first, "push")
    succeeds(first, "revoke", bad.outputs["engine"])
    cold = build(second, "boxes", "fp32")
    assert (is_warm(cold), timed(second, cold)) == (False, {BACKBONE})
    succeeds(second, "push")
    assert caches_read(build(first)) == [cold.state["timing_cache"]]
