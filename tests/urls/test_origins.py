"""URLs go on record and into messages. Their credentials do not."""

import base64
import json
import sys

import pytest

from planforge.locations import Url
from planforge.releases.release import ENVELOPE
from planforge.runtime.errors import InputError
from planforge.runtime.files import sha256
from tests.support import models
from tests.support.projects import planforge
from tests.urls.projects import assumptions, hosted, keys, status

SECRET = "sesame"


def test_origins_are_recorded_and_signed_without_credentials(local, web, monkeypatch):
    monkeypatch.chdir(local.path)
    local.write_model(models.classifier(seed=1))
    models.write_images("images", 12, seed=1)
    model, photos = web.put(local.path / "net.onnx"), web.put(local.path / "images")
    web.login = f"ada:{SECRET}"
    local.content["models"]["net"]["onnx"] = model.replace("://", f"://{web.login}@") + f"?token={SECRET}"
    local.content["datasets"]["photos"] = photos.replace("://", f"://{web.login}@")
    local.content["targets"]["desktop"]["signing_key"] = "release.key"
    local.save()
    engine = "deployed/net/current/net.engine"
    commands = ("keygen release.key", "build -v", "deploy net", f"lineage {engine}", f"audit {engine} --json")
    outputs = [planforge(*command.split()) for command in commands]
    assert [each.status for each in outputs] == [0] * len(commands), outputs
    assert f"the ONNX file, from {model}" in outputs[3].stdout
    assert json.dumps({sha256("net.onnx"): model}) in json.dumps(outputs[4].json)
    signed = local.path / "deployed/net/current" / ENVELOPE
    statement = json.loads(base64.b64decode(json.loads(signed.read_text())["payload"]))
    read = statement["predicate"]["buildDefinition"]["resolvedDependencies"]
    expected = {model: "net.onnx"} | {f"{photos}/{n:04}.png": f"images/{n:04}.png" for n in range(12)}
    assert len(read) == 10  # three photos are held out, to judge the engine
    assert [each["digest"]["sha256"] for each in read] == [sha256(expected[each["uri"]]) for each in read]
    web.login = "another:login"
    outputs += [planforge("status"), planforge("build"), planforge("report")]
    assert "access was denied" in outputs[-2].stdout
    assert SECRET not in repr(outputs)
    files = [path for path in local.path.rglob("*") if path.is_file() and path != local.file]
    assert [path for path in files if SECRET in str(path) or SECRET.encode() in path.read_bytes()] == []


def test_init_leaves_credentials_out_of_the_file_and_says_so(local, web, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    web.query = f"token={SECRET}"
    url = web.put(local.path / "net.onnx")
    written = planforge("init", f"{url}?{web.query}")
    assert f"warning: {url} is written here without its user, password or query" in written.stdout
    assert SECRET not in repr(written) + (tmp_path / "planforge.yaml").read_text()


def test_a_password_may_stay_in_netrc(local, web, tmp_path):
    web.login = f"ada:{SECRET}"
    assert "access was denied" in status(hosted(local, web))["reasons"][0]
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login ada password {SECRET}\n")
    assert status(local, "--refresh")["ok"]


def test_a_new_password_keeps_the_copy_and_a_new_query_does_not():
    def folder(text):
        return Url.parse(text).folder_name

    assert folder("https://a:one@host/net.onnx") == folder("https://a:two@host/net.onnx")
    assert folder("https://host/get?id=1") != folder("https://host/get?id=2")


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (
            " HTTPS://ada:open sesame@host:8443/a%20b/net.onnx?sig=sesame#top ",
            "https://host:8443/a%20b/net.onnx",
        ),
        ("sftp://ada:ses@me@host/data/", "sftp://host/data"),
        ("zip://images::https://ada:sesame@host/a.zip?sig=sesame", "zip://images::https://host/a.zip"),
        ("s3://team/net.onnx?versionId=3.x-y", "s3://team/net.onnx?versionId=3.x-y"),
        ("hf://team/detector@v1/onnx/model.onnx", "hf://team/detector@v1/onnx/model.onnx"),
    ],
)
def test_how_a_url_is_shown(written, shown):
    url = Url.parse(written)
    assert (str(url), SECRET in repr(url)) == (shown, False)
    assert url.redacted(f"cannot open '{url.in_full(url.name)}'").startswith(
        f"cannot open '{shown.split('?')[0]}"
    )


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ({"onnx": f"s3://key:{SECRET}@team/net.onnx"}, "set AWS_ACCESS_KEY_ID"),
        ({"onnx": f"https://ada:{SECRET}/x@host/net.onnx"}, "write / as %2F"),
        ({"onnx": f"https://host/a/../net.onnx?{SECRET}"}, "write the path in full"),
        ({"onnx": f"simplecache::s3://team/net.onnx?{SECRET}"}, "needs no `simplecache::`"),
        ({"onnx": [f"https://ada:{SECRET}/x@host/net.onnx"]}, "expected a path"),
        (
            {"calibration": {"cache": f"https://ada:{SECRET}@host/a.cache"}},
            "only a model and a dataset's files",
        ),
    ],
)
def test_a_mistaken_url_is_refused_without_being_quoted(local, setting, remedy):
    local.content["models"]["net"] |= setting
    local.save()
    with pytest.raises(InputError) as raised:
        local.planner()
    assert remedy in str(raised.value)
    assert SECRET not in str(raised.value)


def test_a_scheme_that_fsspec_lacks_is_a_wrong_input(local):
    local.content["models"]["net"]["onnx"] = f"s4://ada:{SECRET}@team/net.onnx"
    local.save()
    refused = local.run("build")
    assert (refused.status, "s4://team/net.onnx cannot be opened" in refused.stderr) == (2, True)


def test_without_the_extra_the_remedy_is_named(local, web, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fsspec", None)
        refused = hosted(local, web).run("build")
    assert (refused.status, "pip install '.[remote]'" in refused.stderr) == (2, True)
    keys(local)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    assert "pip install '.[remote]'" in assumptions(status(local))[0]
