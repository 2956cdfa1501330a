"""What becomes of engines and copies as a source changes, goes down or goes away."""

import subprocess
import sys

import pytest

from planforge.planning.status import engine_statuses
from planforge.reports.table import update_table
from planforge.sources.urls import asking
from tests.support import models
from tests.support.projects import Folder, planforge_process, snapshot
from tests.support.shipping import ship
from tests.urls.projects import INT8, actions, assumptions, copied, hosted, keys, status


def retrain(folder, host, seed=1):
    folder.write_model(models.classifier(seed=seed))
    return host.put(folder.path / "net.onnx")


def test_a_new_model_makes_the_engine_stale_until_it_is_built(local, host):
    keys(hosted(local, host))
    assert (status(local)["ok"], assumptions(status(local))) == (True, [])
    url = retrain(local, host)
    engine = status(local)
    assert (engine["state"], engine["reasons"]) == (
        "stale",
        [f"{url} has changed; `planforge build` downloads it"],
    )
    assert local.run("status", "--check").status == 1
    for command in ("diff net", "deploy net", "deploy net --dry-run"):
        refused = local.run(*command.split())
        assert (refused.status > 0, f"{url} has changed" in refused.stderr) == (True, True)
    assert (actions(local), status(local)["ok"]) == ({"built"}, True)


def test_a_photo_that_comes_or_goes_is_noticed(local, host):
    before = keys(hosted(local, host))
    host.put(models.write_images(local.path / "more", 1, seed=9) / "0000.png", "images/new.png")
    assert status(local)["state"] == status(local, "--refresh")["state"] == "stale"
    host.remove("images/new.png")
    assert "has changed" in status(local)["reasons"][0]
    assert keys(local) == before


def test_only_what_changed_is_downloaded_and_status_downloads_and_writes_nothing(local, web):
    hosted(local, web)
    assert "has no copy here yet" in status(local)["reasons"][0]
    assert (web.downloads(), copied(local)) == ([], [])
    keys(local)
    assert len(web.downloads()) == 13
    web.put(local.path / "images/0001.png", "images/0000.png")
    (web.folder / "images/README.md").write_text("No sample.")
    stored = snapshot(local.path)
    assert (status(local)["state"], web.downloads(), snapshot(local.path)) == ("stale", [], stored)
    status(local, "--refresh")
    assert web.downloads() == ["images/0000.png"]


def test_a_copy_stands_in_for_a_source_that_is_down_and_all_say_so(local, host):
    keys(hosted(local, host))
    with host.down():
        engine, built, deployed = status(local), local.run("build"), local.run("deploy", "net")
    assert (engine["ok"], built.status, deployed.status) == (True, 0, 0)
    for said in (assumptions(engine)[0], built.stdout, deployed.stderr):
        assert f"{host.url}/net.onnx could not be read (" in said
        assert "is assumed to be current" in said
    assert assumptions(status(local)) == []


def test_a_source_that_never_answers_is_given_up_on(local, web, monkeypatch):
    keys(hosted(local, web))
    monkeypatch.setattr(asking, "LOOK_SECONDS", 0.05)
    with web.silent():
        assert "no answer within" in assumptions(status(local))[0]


def test_offline_status_asks_nothing_and_imports_no_fsspec(local, web):
    keys(hosted(local, web))
    web.downloads()
    done = planforge_process("status", "--offline", "-p", local.file, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (done.status, web.requests, "fsspec" in done.stderr) == (0, [], False)
    assert f"{web.url}/net.onnx was not asked" in done.stdout
    assert local.run("status", "--offline", "--refresh").status == 2


@pytest.mark.parametrize("command", ["status", "build"])
def test_a_project_without_urls_loads_nothing_for_them(local, command):
    update_table(local.planner())
    done = planforge_process(command, "-p", local.file, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.status, "planforge.planning.planner" in imported) == (0, True)
    assert not imported & {"fsspec", "aiohttp", "planforge.sources.urls.asking"}


def test_without_a_copy_only_the_engines_that_read_it_fail(local, host):
    net = local.content["models"]["net"]
    local.content["models"]["other"] = net | {"onnx": host.put(local.path / "net.onnx")}
    local.save()
    with host.down():
        results = local.build()
    failed = results["other/int8/desktop"]
    assert (results[INT8].action, failed.action, failed.exit_status) == ("reused", "failed", 1)
    assert "there is no copy of it here" in failed.failure.message


def test_a_file_that_is_gone_is_refused_like_a_local_one_and_nothing_is_lost(local, host):
    before = keys(hosted(local, host))
    host.remove("net.onnx")
    for command in ("status", "build"):
        refused = local.run(command)
        assert (refused.status, f"{host.url}/net.onnx does not exist" in refused.stderr) == (2, True)
    assert (local.run("gc").status, "net.onnx" in copied(local)) == (0, True)
    host.put(local.path / "net.onnx")
    assert (status(local)["ok"], keys(local)) == (True, before)


def test_a_mistake_is_remembered_offline_until_the_project_file_is_mended(local, web):
    keys(hosted(local, web))
    local.content["models"]["other"] = {"onnx": f"{web.url}/images"}
    local.save()
    assert "is a folder; name the file itself" in local.run("build").stderr
    with web.down():
        assert "name the file itself (as of the last try)" in local.run("status").stderr
        del local.content["models"]["other"]
        local.save()
        assert status(local)["ok"]


@pytest.mark.parametrize("command", ["gc", "verify", "report", "audit", "history net", "rollback net"])
def test_no_other_command_downloads_or_needs_a_copy(local, web, command, monkeypatch):
    monkeypatch.chdir(local.path)
    ship(local)
    by_path = local.run(*command.split())
    by_url = hosted(local, web).run(*command.split())
    assert (by_url.status, web.downloads()) == (by_path.status, []), by_url


def test_a_source_without_versions_is_compared_by_its_bytes(local, web):
    web.has_versions = False
    keys(hosted(local, web))
    assert "gives no checksum or date" in assumptions(status(local))[0]
    retrain(local, web)
    assert status(local, "--refresh")["reasons"] == ["the ONNX file changed"]


def test_a_download_that_is_cut_short_never_becomes_the_copy(local, web):
    before = keys(hosted(local, web))
    retrain(local, web)
    web.cuts_short = "net.onnx"
    assert "could not be read" in assumptions(status(local, "--refresh"))[0]
    assert keys(local) == before
    web.cuts_short = None
    assert status(local, "--refresh")["state"] == "stale"


def test_a_killed_download_leaves_the_last_copy_whole_and_gc_waits_for_the_kill(local, web):
    keys(hosted(local, web))
    models.write_images(web.folder / "images", 12, seed=3)
    web.stalls_on = "images/0011.png"
    command = [sys.executable, "-m", "planforge", "status", "--refresh", "-p", local.file]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            assert web.stalled.wait(120)
            assert local.run("gc", "--json").json["downloads"] == []
        finally:
            process.kill()
    assert [each.state for each in engine_statuses(local.planner())] == ["fresh"]
    (left,) = local.run("gc", "--dry-run", "--json").json["downloads"]
    assert left.endswith("/incoming")
    web.stalls_on = None
    assert actions(local) == {"built"}
    assert local.run("gc", "--json").json["downloads"] == []


def test_the_files_that_did_arrive_are_not_downloaded_again(local, web):
    local.write_model(models.classifier(), external=True)
    web.put(local.path / "net.onnx.data")
    web.cuts_short = "net.onnx.data"
    assert actions(hosted(local, web)) == {"failed"}
    web.cuts_short = None
    web.downloads()
    status(local, "--refresh")
    assert web.downloads() == ["net.onnx.data"]


def test_a_copy_that_lost_a_file_is_mended(local, web):
    before = keys(hosted(local, web))
    next(local.path.glob(".planforge/downloads/*/current/files/images/0003.png")).unlink()
    assert keys(local) == before


def test_a_store_that_was_copied_without_its_links_still_updates(local, web, tmp_path):
    keys(hosted(local, web))
    twin = local.copy(tmp_path / "twin")
    assert status(twin)["ok"]
    retrain(twin, web)
    assert status(twin, "--refresh")["reasons"] == ["the ONNX file changed"]


def test_gc_frees_the_copies_of_urls_that_left_the_project(local, web):
    before = keys(hosted(local, web))
    local.content["datasets"]["photos"] = "images"
    local.save()
    assert "and 1 downloads" in local.run("gc", "--dry-run").stdout
    assert len(copied(local)) == 13
    assert local.run("gc", "--json").json["bytes"] > sum(
        f.stat().st_size for f in local.path.glob("images/*")
    )
    assert (copied(local), keys(local)) == (["net.onnx"], before)


def test_a_fresh_checkout_pulls_what_was_built_from_urls(local, web, tmp_path):
    (tmp_path / "remote").mkdir()
    local.content["remote"] = str(tmp_path / "remote")
    hosted(local, web)
    url = retrain(local, web)
    assert (actions(local), local.run("push").status) == ({"built"}, 0)
    checkout = Folder(tmp_path / "checkout", local.content)
    assert (checkout.run("pull").status, checkout.run("status", "--check").status) == (0, 0)
    assert f"from {url}" in checkout.run("lineage", status(checkout)["path"]).stdout
