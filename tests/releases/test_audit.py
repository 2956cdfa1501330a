import json
import os
import shutil

import pytest

from planforge.releases.ledger import Ledger
from planforge.runtime.errors import InputError
from planforge.runtime.files import sha256
from tests.support.projects import planforge
from tests.support.shipping import audit, flip_byte, live, release, ship, shippable, verdicts


def plan(*version):
    return b"ftrt" + bytes(20) + bytes(version) + bytes(100)


def test_the_lineage_is_whole_without_the_users_files(twice):
    onnx, images = (
        sha256(twice.path / "net.onnx"),
        {path.name: sha256(path) for path in (twice.path / "images").iterdir()},
    )
    (twice.path / "net.onnx").unlink()
    shutil.rmtree(twice.path / "images")
    (finding,) = audit(twice)
    lineage = finding.lineage
    assert (finding.verdict, lineage["onnx"]) == ("stale", onnx)
    assert "does not exist" in finding.reasons[0]
    samples = {each["name"]: each["sha256"] for each in lineage["calibration"]["samples"]}
    assert samples.items() < images.items()
    assert len(samples) + lineage["accuracy"]["samples"] == len(images)
    assert lineage["calibration"]["cache"] == sha256(live(twice) / "net.calibration.cache")
    assert lineage["calibration"]["preprocessing"] == lineage["preprocessing"] != {}
    assert lineage["tensorrt"] == f"rtx {finding.header['version']}"
    assert lineage["settings"]["precision"] == "int8"


def test_an_engine_that_was_never_released_has_its_verdict_too(built):
    engine = built.planner().store.objects.path(built.statuses()["net/fp16/desktop"].engine.outputs["engine"])
    (finding,) = audit(built, engine)
    assert (finding.verdict, finding.lineage["accuracy"]["verdict"]) == ("current", "pass")
    assert finding.lineage["latency"]["measurements"] is not None


def test_forcing_collecting_or_renaming_does_not_make_an_engine_stale(twice):
    twice.build(force=True)
    twice.run("gc")
    twice.content["models"] = {"renamed": twice.content["models"]["net"]}
    twice.save()
    (found,) = audit(twice)
    assert found.verdict == "current"
    assert "the project no longer releases net here; delete" in found.reasons[-1]


def test_changed_settings_and_dropped_variants_are_stale(twice):
    twice.content["targets"]["desktop"]["workspace"] = "1GiB"
    twice.save()
    assert audit(twice)[0].reasons == ["workspace changed from unset to 1073741824"]
    twice.content["models"]["net"]["variants"] = ["fp32"]
    twice.save()
    assert audit(twice)[0].reasons == ["the project no longer has net/int8/engine for desktop"]


@pytest.mark.parametrize(
    "where", ["target", "deployed", "deployed/net/current", "deployed/net/current/net.engine"]
)
def test_modified_and_missing_by_any_path(twice, where):
    paths = [] if where == "target" else [twice.path / where]
    assert verdicts(twice, *paths) == ["current"]
    (live(twice) / "net.engine").write_bytes(b"not even a header")
    assert verdicts(twice, *paths) == ["modified"]
    (live(twice) / "net.engine").unlink()
    assert verdicts(twice, *paths) == ["missing"]
    shutil.rmtree(twice.path / "deployed")
    assert set(verdicts(twice, *paths)) == {"missing"}


def test_current_switched_by_hand_is_modified(twice):
    first = Ledger(twice.planner().store).ids("net", "desktop")[0]
    live(twice).unlink()
    live(twice).symlink_to(f".releases/{first}")
    assert set(verdicts(twice)) == {"modified"}


def test_other_files_of_a_release_are_told_only_when_wrong(twice):
    flip_byte(live(twice) / "net.calibration.cache")
    assert verdicts(twice) == ["modified", "current"]


def test_strays_are_found_whatever_their_name(twice):
    folder = twice.path / "deployed"
    shutil.copyfile(live(twice) / "net.engine", folder / "a backup")
    (folder / "b.dat").write_bytes(plan(10, 3, 0, 30))
    (folder / "notes.txt").write_text("no engine")
    os.mkfifo(folder / "pipe.engine")
    (folder / "loop").symlink_to(folder)
    assert verdicts(twice, folder) == ["current", "unknown", "current"]
    assert verdicts(twice) == ["current", "incompatible", "current"]
    assert verdicts(twice, folder / "pipe.engine") == ["unknown"]


def test_a_plan_of_another_build_is_incompatible_naming_both(twice, host):
    shutil.rmtree(twice.path / "deployed" / "net")
    (twice.path / "deployed" / "old.engine").write_bytes(plan(8, 6, 1, 2))
    host(runtime="tensorrt", tensorrt="8.6.1.6")
    finding = audit(twice)[0]
    assert finding.verdict == "incompatible"
    assert "8.6.1.2" in finding.reasons[0]
    assert "8.6.1.6" in finding.reasons[0]


def test_a_plan_behind_an_ultralytics_prefix_is_recognised(built):
    prefix = json.dumps({"task": "detect"}).encode()
    (built.path / "out").mkdir()
    (built.path / "out" / "yolo").write_bytes(len(prefix).to_bytes(4, "little") + prefix + plan(10, 3, 0, 30))
    (finding,) = audit(built, built.path / "out")
    assert finding.verdict == "unknown"
    assert finding.header == {"runtime": "tensorrt", "version": "10.3.0.30", "metadata": {"task": "detect"}}


def test_a_mistyped_path_or_verdict_is_a_wrong_call(twice):
    with pytest.raises(InputError, match="no file or folder"):
        audit(twice, twice.path / "nothing.engine")
    assert twice.run("audit", "--fail-on", "stael").status == 2


def test_fail_on_chooses_the_exit_status(twice):
    flip_byte(live(twice) / "net.engine")
    statuses = [
        twice.run("audit", *flags).status
        for flags in ([], ["--fail-on", "none"], ["--fail-on", "stale,missing"])
    ]
    assert statuses == [1, 0, 0]


def test_no_damaged_record_lets_an_engine_pass_as_current(twice):
    store, made = twice.planner().store, release(twice)
    lineage = audit(twice)[0].lineage
    listing = store.manifest(lineage["manifests"]["statistics"]).datasets["calibration"]
    own = Ledger(store).published[made.id].record
    for record in (*lineage["manifests"].values(), lineage["accuracy"]["manifest"], listing, own):
        flip_byte(store.records.path(record))
        (finding,) = audit(twice)
        assert finding.verdict == "unknown"
        assert record in finding.reasons[0]
        flip_byte(store.records.path(record))


def test_an_edited_ledger_shows_until_it_is_accepted(twice):
    ledger = twice.path / ".planforge" / "ledger.jsonl"
    ledger.write_bytes(ledger.read_bytes().replace(b'"by":"', b'"by":"someone ', 1))
    for command in (["audit"], ["history", "net"], ["verify"], ["gc"]):
        output = twice.run(*command)
        assert (output.status, "was edited" in output.stdout + output.stderr) == (1, True)
    assert twice.run("verify", "--accept-edits").status == 0
    assert verdicts(twice) == ["current"]


@pytest.fixture
def signed(ready, tmp_path):
    for name in ("key", "other"):
        assert planforge("keygen", tmp_path / name).status == 0
    unsigned = release(ready)
    ship(shippable(ready, signing_key=str(tmp_path / "key")))
    assert release(ready).id != unsigned.id
    shutil.copytree(live(ready), tmp_path / "copy")
    shutil.rmtree(ready.path)

    def check(key="key.pub"):
        output = planforge("audit", tmp_path / "copy", "--key", tmp_path / key, "--json")
        return output.status, [each["verdict"] for each in output.json["files"]] if output.stdout else []

    return check


def test_a_signed_folder_is_checked_with_no_store(signed, tmp_path):
    assert signed() == (0, ["current"])
    assert signed("other.pub") == (1, ["unknown"])
    assert signed("key") == (2, [])
    assert (tmp_path / "key").stat().st_mode & 0o077 == 0
    for name in ("net.engine", "release.json", "provenance.json"):
        flip_byte(tmp_path / "copy" / name)
        assert "modified" in signed()[1]
        flip_byte(tmp_path / "copy" / name)
    (tmp_path / "copy" / "net.engine").rename(tmp_path / "copy" / "z.engine")
    assert signed() == (1, ["unknown", "missing"])


def test_a_changed_or_absent_envelope_vouches_for_nothing(signed, tmp_path):
    path = tmp_path / "copy" / "provenance.dsse.json"
    envelope = json.loads(path.read_text())
    path.write_text(json.dumps(envelope | {"payload": "e30="}))
    assert signed() == (1, ["modified"])
    path.unlink()
    assert signed() == (1, ["unknown"])


def test_a_key_can_have_a_passphrase_and_is_never_overwritten(ready, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANFORGE_KEY_PASSPHRASE", "open sesame")
    assert [planforge("keygen", tmp_path / "key").status for _ in range(2)] == [0, 2]
    assert release(shippable(ready, signing_key=str(tmp_path / "key"))).signed_by
    monkeypatch.delenv("PLANFORGE_KEY_PASSPHRASE")
    with pytest.raises(InputError, match="PLANFORGE_KEY_PASSPHRASE"):
        release(ready)


def test_a_foreign_files_name_and_metadata_stay_data(twice):
    prefix = b'{"a":NaN}'
    file = twice.path / "a\ncurrent: b.engine"
    file.write_bytes(len(prefix).to_bytes(4, "little") + prefix)
    assert "\ncurrent" not in twice.run("audit", file).stdout
    assert twice.run("audit", file, "--json").json["files"][0]["header"]["metadata"] == {"a": "NaN"}


def test_a_ledger_line_of_the_wrong_type_is_an_edit(twice):
    ledger = twice.path / ".planforge" / "ledger.jsonl"
    ledger.write_text(ledger.read_text().replace('"folder":"deployed"', '"folder":5'))
    output = twice.run("history", "net")
    assert (output.status, "was edited" in output.stderr) == (1, True)
