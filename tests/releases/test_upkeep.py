import os
import shutil
import threading
import time

from planforge.maintenance.gc import collect
from planforge.maintenance.verify import verify
from planforge.store import hashes
from tests.support import models
from tests.support.projects import snapshot
from tests.support.shipping import audit, back, flip_byte, live, only, retrain, verdicts


def gc(folder, dry_run=False):
    return collect(folder.planner().project, dry_run)


def test_gc_frees_what_is_superseded_and_keeps_lineage_and_rollback(twice):
    store = twice.planner().store
    records, before = set(store.records.digests()), snapshot(store.root)
    planned = gc(twice, dry_run=True)
    assert snapshot(store.root) == before
    assert gc(twice) == planned
    assert planned.objects
    assert not gc(twice).objects
    assert set(store.records.digests()) == records
    assert {result.action for result in twice.build().values()} == {"reused"}
    assert verify(twice.planner()).problems == []
    shutil.rmtree(
        next(path for path in live(twice).resolve().parent.iterdir() if path != live(twice).resolve())
    )
    assert back(twice)[0].result == "rolled_back"
    assert audit(twice)[0].lineage["calibration"]["samples"]


def test_gc_keeps_the_last_results_of_what_cannot_be_planned(built):
    (built.path / "net.onnx").unlink()
    shutil.rmtree(built.path / ".planforge" / "notes" / "devices")
    assert gc(built).objects == []


def test_gc_keeps_an_earlier_result_that_is_current_again(built):
    only(built, "fp32")
    retrain(built, seed=1)
    built.write_model(models.classifier())
    gc(built)
    assert built.states() == {"net/fp32/desktop": "fresh"}


def test_gc_clears_what_kills_left(built):
    root = built.path / ".planforge"
    (root / "tmp" / "step").mkdir()
    dead = [root / "tmp" / "step" / "file", root / "objects" / ".partial-1", root / "cache" / ".partial-2"]
    busy = root / "cache" / ".partial-3"
    for path in (*dead, busy):
        path.write_text("half")
    os.utime(dead[2], (0, 0))
    assert gc(built).bytes == 12
    assert [path.exists() for path in (*dead, busy)] == [False, False, False, True]


def test_gc_waits_for_a_step_under_way(built):
    store, collector = built.planner().store, threading.Thread(target=gc, args=[built])
    with store.scratch():
        unrecorded = store.objects.put_bytes(b"not in any manifest yet")
        collector.start()
        collector.join(0.5)
        assert store.holds(unrecorded)
    collector.join()
    assert not store.holds(unrecorded)


def test_verify_finds_silent_damage_and_the_next_build_heals_it(built, monkeypatch):
    engine = built.planner().store.objects.path(built.statuses()["net/fp32/desktop"].engine.outputs["engine"])
    monkeypatch.setattr(hashes, "_stamp", lambda status: f"{status.st_ino}")  # a failing disk moves no times
    monkeypatch.setattr(time, "time_ns", lambda: 1 << 62)
    built.build()
    flip_byte(engine)
    assert built.states()["net/fp32/desktop"] == "fresh"
    (problem,) = verify(built.planner()).problems
    assert (problem.path, problem.state) == (str(engine), "damaged")
    assert built.build()["net/fp32/desktop"].action == "built"
    assert verify(built.planner()).problems == []


def test_verify_names_what_is_lost(twice):
    store, lineage = twice.planner().store, audit(twice)[0].lineage
    lost = [store.objects.path(lineage["engine"]), store.records.path(lineage["manifests"]["prepared"])]
    for path in lost:
        path.unlink()
    output = twice.run("verify", "--json")
    assert output.status == 1
    assert [(each["path"], each["state"]) for each in output.json["problems"]] == [
        (str(path), "missing") for path in lost
    ]
    assert verdicts(twice) == ["unknown"]


def test_neither_makes_a_store(project):
    assert [project.run(command).status for command in ("gc", "verify")] == [0, 0]
    assert not (project.path / ".planforge").exists()
