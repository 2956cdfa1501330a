"""Building from what others have pushed."""

import hashlib
import json

import pytest

from planforge.remote.layout import pointer
from planforge.store.documents import encode, plain
from planforge.store.manifest import Slot
from tests.remote.team import ENGINE, engine_of, made_by, steps_of, succeeds
from tests.support.docs import blocks
from tests.support.shipping import retrain


def engine_name(folder):
    return f"objects/{engine_of(folder).outputs['engine']}"


def test_a_fresh_checkout_runs_no_step(team, place):
    succeeds(team.first, "build")  # with the table's baseline
    succeeds(team.first, "push")
    second = team.checkout()
    output = succeeds(second, "build", "--json")
    assert output.engines[ENGINE]["action"] == "reused"
    assert "net/int8/engine for desktop: taken from the remote" in output.stderr
    assert ("made in" in output.stderr, "warning" in output.stderr) == (False, False)
    assert steps_of(second) == steps_of(team.first)
    assert succeeds(second, "status", "--json").engines[ENGINE]["accuracy"]["verdict"] == "pass"
    succeeds(second, "verify")


def test_what_was_pushed_or_pulled_does_not_travel_again(team, place):
    first = succeeds(team.first, "push", "--json").json
    assert first["objects"] == len(place.names("objects")) > 0
    assert first["bytes"] == sum(len(place.read(name)) for name in place.names("objects"))
    assert "started a new remote" in first["notes"][0]
    second = team.checkout()
    assert "`planforge pull`" in succeeds(second, "status").stdout
    assert succeeds(second, "pull", "--json").json["objects"] > 0
    assert second.states() == {ENGINE: "fresh"}
    assert succeeds(team.first, "push").stdout.startswith("Pushed nothing new")
    assert succeeds(second, "push").stdout.startswith("Pushed nothing new")
    assert succeeds(second, "pull").stdout.startswith("Pulled nothing new")


def test_only_what_the_remote_lacks_is_made(team, place):
    succeeds(team.first, "push")
    second = team.checkout()
    second.content["models"]["net"]["benchmark"]["seconds"] = 0.02
    second.save()
    assert "is left for `planforge build`" in succeeds(second, "pull").stdout
    second.build()
    assert made_by(second, team.first) == {"benchmark"}


def test_lineage_travels(team, place):
    old = engine_of(team.first).outputs["engine"]
    retrain(team.first, seed=1)
    succeeds(team.first, "push")
    succeeds(second := team.checkout(), "pull")
    for digest in (old, engine_of(team.first).outputs["engine"]):
        ours, theirs = (succeeds(each, "lineage", digest, "--json").json for each in (team.first, second))
        assert ours["files"][0]["came_from"]
        assert theirs == ours
    assert not second.planner().store.holds(old), "an engine that the project no longer needs is not fetched"


def test_force_builds_though_the_remote_has_it_and_the_newest_is_taken(team):
    succeeds(team.first, "push")
    second, third = team.checkout(), team.checkout("third")
    assert second.build(force=True)[ENGINE].action == "built"
    succeeds(second, "push")
    own = engine_of(team.first)
    for folder in (team.first, third):
        assert folder.build()[ENGINE].action == "reused"
    assert (engine_of(team.first), engine_of(third)) == (own, engine_of(second))


def test_a_corrupt_engine_is_refused_and_built_instead(team, place):
    succeeds(team.first, "push")
    place.corrupt(name := engine_name(team.first))
    corrupt, second = place.read(name), team.checkout()
    output = succeeds(second, "build", "--json")
    assert output.engines[ENGINE]["action"] == "built"
    assert f"{name} is damaged" in output.stderr
    assert corrupt not in [path.read_bytes() for path in second.planner().store.objects.folder.iterdir()]
    succeeds(second, "verify")


@pytest.mark.parametrize("what", ["engine", "manifest"])
def test_pull_names_a_corrupt_file_and_its_remedy_works(team, place, what):
    succeeds(team.first, "push")
    engine = engine_of(team.first)
    name = f"records/{engine.id}" if what == "manifest" else engine_name(team.first)
    place.corrupt(name)
    second = team.checkout()
    output = second.run("pull")
    assert (output.status, f"{name} is damaged" in output.stderr) == (1, True)
    assert not (second.path / ".planforge" / name).exists()
    succeeds(second, "verify")
    place.delete(name)
    succeeds(team.first, "push")
    succeeds(second, "pull")
    assert engine_of(second) == engine


def test_a_store_that_met_a_corrupt_object_and_made_it_again_repairs_the_remote(team, place):
    succeeds(team.first, "push")
    prepared = team.first.planner().store.head(Slot("prepared", "net"))
    name = f"objects/{next(iter(prepared.outputs.values()))}"
    whole = place.read(name)
    place.corrupt(name)
    (second := team.checkout()).build()
    succeeds(second, "push")
    assert (made_by(second, team.first), place.read(name)) == ({"prepared"}, whole)


def test_a_push_replaces_an_object_that_was_cut_short(team, place):
    succeeds(team.first, "push")
    whole = place.read(name := engine_name(team.first))
    place.write(name, whole[:10])
    assert succeeds(team.first, "push", "--json").json["objects"] == 1
    assert place.read(name) == whole


def test_a_result_whose_object_was_deleted_is_made_again(team, place):
    succeeds(team.first, "push")
    place.delete(engine_name(team.first))
    output = succeeds(team.checkout(), "build", "--json")
    assert output.engines[ENGINE]["action"] == "built"
    assert "net/int8/engine for desktop could not be had" in output.stderr


@pytest.mark.parametrize(
    "change",
    [{"outputs": {"engine": "../../elsewhere"}}, {"later": 1}, {"facts": {}}, {"created": "yesterday"}],
    ids=lambda change: next(iter(change)),
)
def test_an_unreadable_manifest_is_passed_over_for_an_earlier_one(team, change):
    succeeds(team.first, "push")
    engine = engine_of(team.first)
    record = encode(plain(engine) | change)
    digest = hashlib.sha256(record).hexdigest()
    (team.remote / "records" / digest).write_bytes(record)
    (team.remote / "results" / pointer(engine.key, "21000101000000000000", digest)).touch()
    second = team.checkout()
    assert "is no manifest that this planforge reads" in succeeds(second, "build").stderr
    assert engine_of(second) == engine


def test_files_that_others_leave_on_the_remote_are_ignored(team, place):
    succeeds(team.first, "push")
    for folder in {name.rpartition("/")[0] for name in place.names()} | {"journals/revocations"}:
        place.write(f"{folder}/.DS_Store".lstrip("/"), b"?")
    succeeds(second := team.checkout(), "pull")
    assert second.states() == {ENGINE: "fresh"}


def test_a_damaged_object_in_the_store_is_not_shared(team, place):
    path = team.first.path / ".planforge" / (name := engine_name(team.first))
    path.chmod(0o644)
    path.write_bytes(b"rot")
    output = team.first.run("push")
    assert (output.status, f"{path} is missing or damaged, so it was not shared" in output.stderr) == (
        1,
        True,
    )
    assert f"{ENGINE.rpartition('/')[0]} for desktop has no current engine here" in output.stdout
    assert name not in place.names()


def test_a_remote_of_a_later_format_is_left_alone(team, place):
    place.write("remote.json", json.dumps({"format": 2}).encode())
    for command in ("push", "pull"):
        output = team.first.run(command)
        assert (output.status, "Upgrade planforge" in output.stderr) == (2, True)
    assert place.names() == {"remote.json"}


def test_the_manuals_commands(team):
    (block,) = blocks("remote-store.md", "sh", "Setting one up")
    for command in block.commands:
        succeeds(team.first, *command)
    (block,), second = blocks("remote-store.md", "sh", "On another machine"), team.checkout()
    for command in block.commands:
        succeeds(second, *command)
    assert engine_of(second) == engine_of(team.first)
