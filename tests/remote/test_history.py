"""The ledger and revocations between stores."""

import shutil

import pytest

from planforge.releases.catalogue import Place
from planforge.releases.gates import GateError
from planforge.releases.ledger import Entry
from planforge.remote.sync import RemoteError, fetch_objects
from planforge.store import journal, journals
from tests.promises.test_old_stores import unpack
from tests.remote.team import (
    ENGINE,
    Team,
    engine_of,
    ledger_of,
    pull_entries,
    push_entries,
    revoke,
    revoked,
    succeeds,
)
from tests.support.shipping import flip_byte, live, moved, release, ship, verdicts


def switch(folder, release_id, host="bench", where="/opt/engines"):
    folder.planner().store.create()
    ledger_of(folder).append(Entry("deploy", "done", "net", "desktop", release_id, host=host, folder=where))
    push_entries(folder)


def test_a_release_travels_with_its_lineage_and_its_files_come_when_asked_for(team, place):
    ship(team.first)
    made, second = release(team.first), team.checkout()
    push_entries(team.first)
    pull_entries(second)
    planner = second.planner()
    assert ledger_of(second).release(made.id) == made
    assert list(planner.store.objects.digests()) == []
    succeeds(second, "verify")
    assert succeeds(second, "gc", "--json").json["objects"] == []
    fetch_objects(planner.project, planner.store, [*made.objects, "0" * 64])
    assert all(made.stored(planner.store, name).exists() for name in made.files)
    succeeds(team.first, "push")
    succeeds(second, "pull")
    assert verdicts(second, live(team.first) / "net.engine") == ["current"]
    assert release(second) == made
    assert succeeds(second, "gc", "--json").json["objects"] == []


def test_a_revocation_binds_every_store(team, place):
    second = team.checkout()
    succeeds(team.first, "push")
    succeeds(second, "pull")
    made = release(team.first)
    succeeds(second, "revoke", engine_of(second).outputs["engine"], "--reason", "it hangs")
    push_entries(second)
    pull_entries(team.first)
    with pytest.raises(GateError, match="it hangs"):
        release(team.first, f"net@{made.id}")
    assert team.checkout("third").build()[ENGINE].action == "built"


def test_an_engine_is_built_again_though_the_store_that_revoked_it_never_knew_it(team):
    second = team.checkout()
    succeeds(second, "revoke", engine_of(team.first).outputs["engine"])
    push_entries(second)
    assert [team.first.build()[ENGINE].action for _ in range(2)] == ["built", "reused"]


def test_a_copied_store_goes_its_own_way_and_no_line_counts_twice(team, tmp_path):
    switch(team.first, "a")
    ledger_of(team.first).append(Entry("deploy", "done", "net", "desktop", "b", host="bench", folder="/x"))
    copy = moved(team.first, tmp_path / "copy")
    switch(team.first, "c")
    switch(copy, "d")
    for folder in (team.first, copy, team.checkout()):
        pull_entries(folder)
        assert [entry.release for entry in ledger_of(folder).entries] == ["a", "b", "c", "d"]
        assert ledger_of(folder).snapshot.damage is None


def test_sharing_leaves_the_stores_own_journal_as_it_is(team):
    switch(team.checkout(), "a")
    release(team.first)
    path = ledger_of(team.first).journal.path
    before = path.read_bytes()
    push_entries(team.first)
    pull_entries(team.first)
    assert (path.read_bytes(), len(ledger_of(team.first).entries)) == (before, 2)


def test_a_store_of_format_1_shares_its_history_and_its_journals_stay_as_they_are(team, place, tmp_path):
    old = unpack("format-1.tar.xz", tmp_path)

    def journals():
        return {path.name: path.read_bytes() for path in old.path.glob(".planforge/*.*") if path.is_file()}

    before = journals()
    assert before.keys() >= {"format.json", "ledger.jsonl", "ledger.seal", "revocations.jsonl"}
    old.content["remote"] = team.first.content["remote"]
    old.save()
    second = Team(old, team.remote).checkout()
    succeeds(old, "push")
    succeeds(second, "pull")
    assert [each.release for each in ledger_of(second).entries] == [
        each.release for each in ledger_of(old).entries
    ]
    assert verdicts(second, old.path / "second") == ["revoked"]
    revoke(second, "a")
    push_entries(second)
    succeeds(old, "pull")
    succeeds(old, "verify")
    assert ("a" * 64 in old.planner().revocations.by_digest, journals()) == (True, before)


def test_a_deployment_follows_the_one_it_saw_though_its_clock_is_behind(team, monkeypatch):
    second = team.checkout()
    with monkeypatch.context() as ahead:
        ahead.setattr(journal, "timestamp", lambda: "2100-01-01T00:00:00.000000+00:00")
        switch(team.first, "a")
    pull_entries(second)
    switch(second, "b")
    switch(second, "c")
    pull_entries(team.first)
    for folder in (team.first, second):
        assert ledger_of(folder).site(Place("bench", "/opt/engines"), "net").stack == ["a", "b", "c"]


def test_another_writers_own_folder_is_not_taken_for_this_ones(team, monkeypatch):
    second, far = team.checkout(), team.checkout("far")
    switch(second, "a", None, "deployed")
    switch(second, "b", None, "/opt/engines")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(journals.socket, "gethostname", lambda: "laptop")
        switch(far, "c", None, "/opt/engines")
    pull_entries(team.first)
    places = {site.live: site.place for site in ledger_of(team.first).sites}
    assert (bool(places["a"].host), places["a"].folder) == (True, str(second.path / "deployed"))
    assert places["b"] == Place(None, "/opt/engines")
    assert places["c"].host.startswith("laptop~")


def test_a_store_that_was_deleted_gets_its_history_back(team, place):
    ship(team.first)
    succeeds(team.first, "push")
    shutil.rmtree(team.first.path / ".planforge")
    succeeds(team.first, "pull")
    assert ledger_of(team.first).site(Place(None, "deployed"), "net").live == release(team.first).id
    assert verdicts(team.first) == ["current"]


def test_the_first_description_of_a_release_stands(team, tmp_path):
    copy = moved(team.first, tmp_path / "copy")
    first, second = release(team.first), release(copy, offline=True)
    assert (first.id, first != second) == (second.id, True)
    push_entries(team.first)
    pull_entries(copy)
    assert ledger_of(copy).release(first.id) == first


@pytest.mark.parametrize("harm", [flip_byte, lambda path: path.unlink()], ids=["damaged", "deleted"])
def test_a_push_restores_a_segment_of_another_writer(team, harm):
    second, third = team.checkout(), team.checkout("third")
    revoke(second, "a")
    push_entries(second)
    pull_entries(team.first)
    harm(*team.remote.glob("journals/revocations/*"))
    succeeds(team.first, "push")
    pull_entries(third)
    assert revoked(third) == "a"


def test_a_damaged_segment_on_the_remote_is_an_error_and_the_others_arrive(team):
    revoke(team.first, "a")
    push_entries(team.first)
    (damaged,) = team.remote.glob("journals/revocations/*")
    flip_byte(damaged)
    revoke(team.first, "b")
    push_entries(team.first)
    second = team.checkout()
    with pytest.raises(RemoteError, match=damaged.name):
        pull_entries(second)
    assert revoked(second) == "b"


@pytest.mark.parametrize("remedy", [["pull"], ["verify", "--accept-edits"]], ids=["pull", "accept"])
def test_an_edited_segment_in_the_store_stops_shipping(team, remedy):
    second = team.checkout()
    revoke(second, "a")
    push_entries(second)
    pull_entries(team.first)
    flip_byte(*team.first.path.glob(".planforge/journals/revocations/*"))
    assert "was edited" in team.first.planner().revocations.snapshot.damage
    assert "planforge pull" in team.first.run("verify").stdout
    succeeds(team.first, *remedy)
    succeeds(team.first, "verify")
    assert release(team.first)


def test_an_edited_journal_is_not_shared_but_the_rest_is(team):
    release(team.first, offline=True)
    revoke(team.first, "a")
    path = ledger_of(team.first).journal.path
    path.write_text(path.read_text().replace('"name":"net"', '"name":5'))
    output = team.first.run("push")
    assert (output.status, "was edited" in output.stderr, "not shared" in output.stderr) == (1, True, True)
    team.first.run("verify", "--accept-edits")
    succeeds(team.first, "push")
    second = team.checkout()
    succeeds(second, "pull")
    assert (revoked(second), ledger_of(second).entries, second.states()) == ("a", [], {ENGINE: "fresh"})


def test_a_later_planforges_fields_lose_no_revocation(team):
    team.first.planner().revocations.journal.append({"sha256": "a" * 64, "reason": "", "steps": [], "new": 1})
    push_entries(team.first)
    pull_entries(second := team.checkout())
    assert revoked(second) == "a"


def test_without_a_remote_there_is_nothing_to_do(team):
    del team.first.content["remote"]
    team.first.save()
    revoke(team.first, "a")
    push_entries(team.first)
    pull_entries(team.first)
    assert list(team.remote.iterdir()) == []
    for command in ("push", "pull"):
        output = team.first.run(command)
        assert (output.status, "Give it `remote:" in output.stderr) == (2, True)
