"""Pushes at once, a killed push, and a remote that is down, read-only or misnamed."""

import hashlib
import shutil
import signal
import socket
import threading

import pytest
from fsspec.implementations.local import LocalFileSystem

from planforge.remote import files
from planforge.remote.sync import RemoteError
from planforge.store.blobs import is_digest
from tests.remote import pusher
from tests.remote.places import S3Place
from tests.remote.team import (
    ENGINE,
    engine_of,
    ledger_of,
    made_by,
    pull_entries,
    push_entries,
    revoke,
    revoked,
    steps_of,
    succeeds,
    unshared,
)
from tests.support import models
from tests.support.projects import snapshot
from tests.support.shipping import release, retrain, ship


def assert_whole(place, may_be_empty=False):
    for name, data in place.contents().items():
        if name.startswith(("objects", "records", "journals")) and is_digest(digest := name.split("/")[-1]):
            assert (may_be_empty and not data) or hashlib.sha256(data).hexdigest() == digest


def test_two_machines_push_at_once(team, place):
    """Both have their own results for the same keys, and the second a newer model too."""
    second, third = team.checkout(), team.checkout("third")
    second.build()
    retrain(second, seed=1)
    for folder, digit in ((team.first, "a"), (second, "b")):
        with unshared(folder):
            ship(folder)
        revoke(folder, digit)
    pushes = [pusher.start(folder) for folder in (team.first, second)]
    for each in pushes:
        each.stdin.close()
    assert [each.wait() for each in pushes] == [0, 0]
    assert_whole(place)
    succeeds(third, "pull")
    assert revoked(third) == "ab"
    assert ledger_of(third).published.keys() == {release(team.first).id, release(second).id}
    for seed in (0, 1):
        third.write_model(models.classifier(seed=seed))
        assert third.build()[ENGINE].action == "reused"
    assert steps_of(third) == steps_of(team.first) | steps_of(second)
    succeeds(third, "verify")


def test_a_killed_push_harms_nobody_and_the_next_one_finishes(team, place):
    with unshared(team.first):
        ship(team.first)
    revoke(team.first, "a")
    for attempt in range(40):  # each gets a few files further
        process = pusher.start(team.first, killed_at=1 + 2 * attempt)
        process.communicate()
        assert_whole(place, may_be_empty=isinstance(place, S3Place))  # as SeaweedFS may leave a killed upload
        witness = team.checkout(f"witness{attempt}")
        succeeds(witness, "pull")
        succeeds(witness, "verify")
        for release_id in (ledger := ledger_of(witness)).published:
            assert all(map(ledger.store.holds, ledger.release(release_id).objects))
        if process.returncode != -signal.SIGKILL:
            break
    assert (process.returncode, attempt > 3) == (0, True)
    assert (revoked(witness), witness.build()[ENGINE].action) == ("a", "reused")
    assert (made_by(witness, team.first), len(ledger.entries)) == (set(), len(ledger_of(team.first).entries))
    succeeds(team.first, "verify")


def test_the_empty_files_of_killed_uploads_stop_nobody(team, place):
    with unshared(team.first):
        ship(team.first)
    engine = f"objects/{engine_of(team.first).outputs['engine']}"
    for name in ("remote.json", engine, f"journals/revocations/{'b' * 64}", f"journals/ledger/{'c' * 64}"):
        place.write(name, b"")
    revoke(team.first, "a")
    succeeds(team.first, "push")
    succeeds(second := team.checkout(), "pull")
    assert (revoked(second), second.build()[ENGINE].action) == ("a", "reused")
    assert place.read("remote.json")
    assert place.read(engine)


@pytest.mark.parametrize("trouble", ["down", "read_only"])
def test_a_push_that_fails_says_what_was_not_shared_and_loses_nothing(team, place, trouble):
    succeeds(team.first, "push")
    pushed = steps_of(team.first)
    retrain(team.first, seed=1)
    with unshared(team.first):
        release(team.first)
    revoke(team.first, "a")
    before = snapshot(team.first.path), place.contents()
    with getattr(place, trouble)():
        output = team.first.run("push")
    assert output.status == 1
    count = len(steps_of(team.first) - pushed)
    assert (
        f"Not shared: 1 revocation, 1 ledger entry, the results of {count} steps "
        "(among them net/int8/engine for desktop). Nothing is lost here"
    ) in output.stderr
    assert (snapshot(team.first.path), place.contents()) == before
    succeeds(team.first, "push")
    succeeds(second := team.checkout(), "pull")
    assert (revoked(second), engine_of(second)) == ("a", engine_of(team.first))


def test_a_read_only_remote_serves_builds_and_what_came_from_it_counts_as_shared(team, place):
    succeeds(team.first, "push")
    second = team.checkout()
    with place.read_only():
        assert second.build()[ENGINE].action == "reused"
        revoke(second, "a")
        assert "Not shared: 1 revocation. " in second.run("push").stderr
        with pytest.raises(RemoteError, match=r"cannot be written .* Not shared: 1 revocation\. "):
            push_entries(second)


def test_a_build_goes_on_without_a_remote_that_is_down_and_says_so_once(team, place):
    succeeds(team.first, "push")
    second = team.checkout()
    with place.down():
        output = succeeds(second, "build", "--json")
        pulled = second.run("pull")
    assert output.engines[ENGINE]["action"] == "built"
    assert output.stderr.count("Going on without the remote's results and its latest revocations") == 1
    assert "shared once you run `planforge push`" in output.stderr
    assert (pulled.status, "The remote" in pulled.stderr) == (1, True)


def test_a_remote_that_fails_in_the_middle_of_a_build_is_left_alone(team, monkeypatch):
    succeeds(team.first, "push")
    engine, download = engine_of(team.first).outputs["engine"], LocalFileSystem.get_file

    def drop_the_connection(self, source, path):
        download(self, source, path)
        if source.endswith(engine):
            raise ConnectionResetError("reset by peer")

    monkeypatch.setattr(LocalFileSystem, "get_file", drop_the_connection)
    second = team.checkout()
    assert "reset by peer" in succeeds(second, "build").stderr
    assert made_by(second, team.first) >= {"engine"}
    assert "prepared" not in made_by(second, team.first)
    succeeds(second, "verify")


@pytest.mark.needs("weed")
def test_a_server_that_never_answers_is_given_up(cloud, monkeypatch):
    monkeypatch.setattr(files, "PATIENCE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(RemoteError, match="did not answer"):
            pull_entries(cloud.first)


def test_a_slow_transfer_is_waited_for_while_the_remote_answers(team, monkeypatch):
    pinged, upload, ping = threading.Semaphore(0), LocalFileSystem.put_file, files.RemoteFiles._ping
    engine = engine_of(team.first).outputs["engine"]

    def slowly(self, source, path):
        for _ in range(3 * source.endswith(engine)):
            pinged.acquire()
        upload(self, source, path)

    monkeypatch.setattr(files, "_PING_SECONDS", 0.01)
    monkeypatch.setattr(files.RemoteFiles, "_ping", lambda self: (ping(self), pinged.release()))
    monkeypatch.setattr(LocalFileSystem, "put_file", slowly)
    succeeds(team.first, "push")
    assert (team.remote / "objects" / engine).exists()


@pytest.mark.needs("weed")
def test_wrong_keys_do_not_pass_for_an_empty_remote(cloud, s3):
    s3.sign_in("stranger")
    with pytest.raises(RemoteError, match=r"cannot be read .* your credentials"):
        pull_entries(cloud.first)


@pytest.mark.needs("weed")
def test_a_bucket_that_does_not_exist_is_not_created(cloud, s3):
    cloud.first.content["remote"] = f"{s3.url}-mistyped/planforge"
    cloud.first.save()
    for command in ("push", "pull"):
        output = cloud.first.run(command)
        assert (output.status, "has no bucket. Create it" in output.stderr) == (2, True)
    assert not s3.files.exists(f"{s3.url}-mistyped")


def test_a_share_that_is_not_mounted_does_not_pass_for_one_without_revocations(team):
    succeeds(team.first, "push")
    shutil.rmtree(team.remote)
    with pytest.raises(RemoteError, match="does not exist"):
        pull_entries(team.checkout())
    team.remote.mkdir()
    with pytest.raises(RemoteError, match="has been emptied"):
        pull_entries(team.first)
    assert "started a new remote" in succeeds(team.first, "push").stdout
    assert team.checkout("third").build()[ENGINE].action == "reused"


def test_another_store_is_no_remote(team):
    second = team.checkout()
    second.content["remote"] = str(team.first.path / ".planforge")
    second.save()
    output = second.run("push")
    assert (output.status, "is a store" in output.stderr) == (2, True)


@pytest.mark.parametrize("command", [["build"], ["pull"], ["deploy", "net", "--dry-run"]], ids=" ".join)
def test_a_remote_with_nothing_on_it_may_be_mistyped_so_its_readers_warn(team, command):
    assert succeeds(team.first, *command).stderr.count("Nothing has been pushed to") == 1
    succeeds(team.first, "push")
    assert "Nothing has been pushed" not in succeeds(team.first, *command).stderr
