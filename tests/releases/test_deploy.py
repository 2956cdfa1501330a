import itertools
import os
import shutil
import time
from dataclasses import replace
from datetime import timedelta

import pytest

from planforge.releases.deploy.compatibility import interface_changes, why_unloadable
from planforge.releases.ledger import Ledger
from planforge.runtime.deploy.deployment import HostRelease, Inspect, Stage, Switch, TryLoading
from planforge.runtime.errors import InputError, PlanforgeError, UnreachableError
from planforge.runtime.files import sha256
from planforge.runtime.messages import BuilderOptions, Fingerprint, ShapeRange
from planforge.scheduling.agenda import due_deployments
from planforge.targets.worker import Worker
from tests.support.shipping import back, flip_byte, live, moved, release, retrain, ship, shippable, verdicts

ORIN = Fingerprint("tensorrt", "8.6.1.2", "12.2", "Orin", "8.7")


class Killed(BaseException):
    pass


def results(deliveries):
    return [each.result for each in deliveries]


def ids(folder):
    return Ledger(folder.planner().store).ids("net", "desktop")


def live_id(folder):
    return live(folder).resolve().name


def due(folder, later=timedelta()):
    now = time.time() + later.total_seconds()
    return [(each.name, each.target) for each in due_deployments(folder.planner(), now)]


def intercept(patch, kind, act):
    real = Worker.ask
    patch.setattr(
        Worker,
        "ask",
        lambda worker, request: act(request) if isinstance(request, kind) else real(worker, request),
    )


def raising(error):
    def act(request):
        raise error

    return act


def test_deploying_again_changes_nothing_but_mends_damage(twice):
    assert results(ship(twice)) == ["unchanged"]
    flip_byte(live(twice) / "net.engine")
    (live(twice) / "release.json").unlink()
    assert results(ship(twice)) == ["deployed"]
    assert verdicts(twice) == ["current"]


def test_rollback_walks_back_and_stops_at_the_first(twice):
    first, second = ids(twice)
    (delivery,) = back(twice)
    assert (delivery.result, delivery.previous, live_id(twice)) == ("rolled_back", second, first)
    (delivery,) = back(twice)
    assert (delivery.result, live_id(twice)) == ("failed", first)
    assert "no earlier release" in delivery.reason


def test_rollback_restores_bytes_that_the_host_lost_or_the_store_did(twice):
    first = release(twice, f"net@{ids(twice)[0]}")
    flip_byte(live(twice).resolve().with_name(first.id) / "net.calibration.cache")
    first.stored(twice.planner().store, "net.engine").unlink()
    assert results(back(twice)) == ["rolled_back"]
    assert {path.name: sha256(path) for path in live(twice).iterdir()} == first.files


def test_a_damaged_copy_never_goes_live(twice):
    first, second = release(twice, f"net@{ids(twice)[0]}"), live_id(twice)
    shutil.rmtree(live(twice).resolve().with_name(first.id))
    flip_byte(first.stored(twice.planner().store, "net.engine"))
    (delivery,) = back(twice)
    assert (delivery.result, live_id(twice)) == ("failed", second)
    assert "planforge verify" in delivery.reason


def test_rollback_is_refused_after_an_upgrade_of_the_host(twice, host):
    before = live_id(twice)
    host(tensorrt="9.9.0.1")
    (delivery,) = back(twice)
    assert (delivery.result, live_id(twice)) == ("failed", before)
    assert "9.9.0.1" in delivery.reason
    assert verdicts(twice) == ["incompatible"]


def test_a_revoked_release_cannot_be_rolled_back_to(twice):
    twice.run("revoke", f"net@{ids(twice)[0]}")
    (delivery,) = back(twice)
    assert delivery.result == "failed"
    assert "was revoked" in delivery.reason


def test_with_a_gpu_an_engine_that_does_not_load_never_goes_live(twice, host, monkeypatch):
    before = live_id(twice)
    host(gpu="RTX 4090", compute_capability="8.9")
    (delivery,) = back(twice)  # the real worker tries, and this machine may have no GPU
    if delivery.result == "rolled_back":
        pytest.skip("it loads here")
    assert "GPU" in delivery.reason
    assert live_id(twice) == before
    tried = []
    intercept(monkeypatch, TryLoading, tried.append)
    assert results(back(twice)) == ["rolled_back"]
    assert [each.models for each in tried] == [("net",)]


def test_changed_outputs_need_consent_both_ways(twice):
    retrain(twice, seed=2, classes=7)
    (delivery,) = ship(twice)
    assert delivery.result == "failed"
    assert "[1, 10]" in delivery.reason
    assert "--allow-io-change" in delivery.reason
    assert results(ship(twice, allow_io_change=True)) == ["deployed"]
    assert results(back(twice)) == ["failed"]
    assert results(back(twice, to=ids(twice)[0], allow_io_change=True)) == ["rolled_back"]
    assert live_id(twice) == ids(twice)[0]


def test_only_a_narrower_range_changes_the_interface(twice):
    made = release(twice)

    def taking(most):
        profile = {"x": ShapeRange((1,), (1,), (most,))}
        return replace(made, models={"net": replace(made.models["net"], profiles=(profile,))})

    assert not list(interface_changes(taking(4), taking(8)))
    assert list(interface_changes(taking(8), taking(4))) == ["net: it no longer takes x [1..8]"]


@pytest.mark.parametrize(
    ("device", "options", "loads"),
    [
        ({"cuda": "12.6", "gpu": "Orin Nano"}, {}, True),
        ({"tensorrt": "8.6.1.6"}, {}, False),
        ({"tensorrt": "10.3.0.30"}, {"version_compatible": True}, True),
        ({"runtime": "rtx"}, {}, False),
        ({"compute_capability": "8.9"}, {}, False),
        ({"compute_capability": "12.0"}, {"hardware_compatibility": "ampere_plus"}, True),
        ({"compute_capability": "7.2"}, {"hardware_compatibility": "ampere_plus"}, False),
        ({"gpu": None, "compute_capability": None}, {}, False),
    ],
)
def test_what_a_device_can_load(device, options, loads):
    assert loads != bool(list(why_unloadable(ORIN, BuilderOptions(**options), replace(ORIN, **device))))


def test_a_folder_of_the_users_own_is_left_alone(ready):
    live(ready).mkdir(parents=True)
    (live(ready) / "mine").write_text("kept")
    assert results(ship(ready)) == ["failed"]
    assert [path.name for path in live(ready).iterdir()] == ["mine"]


def test_hosts_keep_only_the_last_few(twice):
    shippable(twice, keep_releases=1)
    retrain(twice, seed=2)
    ship(twice)
    assert {path.name for path in live(twice).resolve().parent.iterdir()} == set(ids(twice)[1:])
    assert twice.run("gc").status == 0
    assert results(back(twice)) == ["rolled_back"]
    assert "Neither the host nor the store" in back(twice)[0].reason
    assert twice.run("verify").status == 0


@pytest.mark.parametrize(("release_id", "name"), [("..", "a"), ("0" * 12, "../a"), ("0" * 12, "/a")])
def test_names_cannot_leave_the_deployment_folder(tmp_path, release_id, name):
    source = tmp_path / "source"
    source.write_text("x")
    with pytest.raises(InputError):
        Stage(HostRelease(str(tmp_path / "site"), release_id, {name: sha256(source)}), {name: source}).run(
            None
        )
    assert list(tmp_path.iterdir()) == [source]


def test_a_host_must_have_its_own_plugin(tmp_path):
    library = tmp_path / "volume.so"
    library.write_text("built with this")
    request = Inspect(HostRelease(str(tmp_path / "site"), "0" * 12, {}), {str(library): sha256(library)})
    assert request.run(None).live is None
    library.write_text("another")
    with pytest.raises(PlanforgeError, match="not the one that the engine was built with"):
        request.run(None)


@pytest.mark.parametrize("action", ["deploy", "rollback"])
def test_a_kill_anywhere_leaves_a_whole_release_live_and_the_audit_true(twice, tmp_path, monkeypatch, action):
    first, second = ids(twice)
    shutil.rmtree(live(twice).resolve().with_name(first))
    act = back if action == "rollback" else lambda folder: ship(folder, f"net@{first}")
    seen = set()
    for point in itertools.count():
        folder, calls = moved(twice, tmp_path / str(point)), itertools.count()

        def sync(descriptor, calls=calls, point=point):
            if next(calls) == point:
                raise Killed

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", sync)
            try:
                act(folder)
                break
            except Killed:
                seen.add(live_id(folder))
        assert verdicts(folder) == ["current" if live_id(folder) == second else "stale"]
        act(folder)
        ledger = Ledger(folder.planner().store)
        assert (live_id(folder), ledger.sites[0].live, ledger.sites[0].pending, ledger.snapshot.damage) == (
            first,
            first,
            None,
            None,
        )
    assert seen == {first, second}


def test_a_connection_lost_after_the_switch_is_reconciled(twice, monkeypatch):
    def switch_then_drop(request):
        request.run(None)
        raise UnreachableError("gone")

    with monkeypatch.context() as patch:
        intercept(patch, Switch, switch_then_drop)
        assert results(back(twice)) == ["unreachable"]
    assert verdicts(twice) == ["stale"]
    assert results(ship(twice, by_hand=False)) == ["held"]


def test_unattended_deploys_need_opting_in_and_never_undo_a_rollback(twice):
    retrain(twice, seed=2)
    assert due(twice) == []
    shippable(twice, auto_deploy=True)
    assert due(twice) == [("net", "desktop")]
    assert results(ship(twice, by_hand=False)) == ["deployed"]
    assert due(twice) == []
    back(twice)
    assert (due(twice), results(ship(twice, by_hand=False))) == ([], ["held"])
    assert results(ship(twice)) == ["deployed"]
    assert not Ledger(twice.planner().store).sites[0].is_held
    ship(twice, f"net@{ids(twice)[0]}")
    assert due(twice) == []


def test_unattended_deploys_are_not_retried_for_ever(ready, monkeypatch):
    shippable(ready, auto_deploy=True)
    intercept(monkeypatch, Inspect, raising(UnreachableError("gone")))
    for minutes in (0, 0, 5, 60, 120, 240, 480, 960):
        assert due(ready, timedelta(minutes=minutes))
        assert not (minutes and due(ready, timedelta(minutes=minutes / 2)))
        assert results(ship(ready, by_hand=False)) == ["unreachable"]
    assert not due(ready, timedelta(days=200))


def test_a_refused_unattended_deploy_is_not_retried(ready, host):
    shippable(ready, auto_deploy=True)
    host(tensorrt="9.9.0.1")
    assert results(ship(ready, by_hand=False)) == ["failed"]
    assert not due(ready, timedelta(days=200))


def test_a_rollback_keeps_what_lies_before_it(twice):
    shippable(twice, keep_releases=2)
    retrain(twice, seed=2)
    ship(twice)
    assert results(back(twice)) == ["rolled_back"]
    assert {path.name for path in live(twice).resolve().parent.iterdir()} == set(ids(twice))


def test_a_rollback_to_an_id_can_be_repeated(twice):
    first = ids(twice)[0]
    assert [results(back(twice, first)) for _ in range(2)] == [["rolled_back"], ["unchanged"]]


def test_wrong_names_and_places_are_wrong_calls(twice):
    assert twice.run("rollback", "nope").status == 2
    assert twice.run("lineage", "~nobody9/x").status == 2
    output = shippable(twice, deploy_to=".planforge/tmp").run("deploy", "net")
    assert (output.status, "inside the store" in output.stderr) == (2, True)
