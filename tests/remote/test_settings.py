"""What `remote` may be, what becomes of a password in it, and that a project without it pays nothing."""

import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from planforge.project.loader import load_project
from planforge.remote.credentials import redacted
from planforge.remote.sync import RemoteError
from planforge.runtime.errors import InputError
from planforge.steps.core.step import with_ancestors
from tests.remote.team import ENGINE, made_by, pull_entries, revoke, revoked, succeeds
from tests.support.shipping import ship

PASSWORD = "hunter2%21"


def with_remote(folder, remote):
    folder.content["remote"] = remote
    folder.save()
    return folder


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("../remote/", "{top}/remote"),
        ("~/share", "{top}/home/share"),
        ("file:///mnt/team", "/mnt/team"),
        (" S3://team/Plans ", "s3://team/Plans"),
        ("sftp://me@nas:2222/plans", "sftp://me@nas:2222/plans"),
        (None, None),
    ],
)
def test_a_remote_is_a_url_or_a_folder(project, tmp_path, monkeypatch, written, meant):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert load_project(with_remote(project, written).file).remote == (meant and meant.format(top=tmp_path))


@pytest.mark.parametrize(
    ("written", "remedy"),
    [
        ("", "write a URL like"),
        ("s3://", "names no place"),
        ("nas:/plans", "neither a URL nor a folder"),
        ("\\\\nas\\plans", "backslash"),
        ("${REMOTE}", "variables are not expanded"),
        ("s3://$BUCKET/plans", "variables are not expanded"),
        (".planforge/shared", "is in the store"),
        ("s3://nas:9000/team", "AWS_ENDPOINT_URL"),
        (f"s3://key:{PASSWORD}/more@team/plans", "AWS_SECRET_ACCESS_KEY"),
        (f"ftp://me:{PASSWORD}/more@nas/plans", "fsspec's configuration"),
        (f"ftp:/me:{PASSWORD}@nas/plans", "neither a URL nor a folder"),
        ({"url": f"ftp://me:{PASSWORD}@nas/plans"}, "write a URL like"),
    ],
)
def test_a_mistake_gets_its_line_and_remedy_and_is_not_quoted(project, written, remedy):
    with pytest.raises(InputError, match=r"planforge.yaml:\d+: remote: ") as raised:
        load_project(with_remote(project, written).file)
    assert (remedy in str(raised.value), PASSWORD in str(raised.value)) == (True, False)


def test_an_unknown_protocol_is_named(team):
    output = with_remote(team.first, f"s4://me:{PASSWORD}@team/plans").run("push")
    assert (output.status, "s4://team/plans cannot be opened" in output.stderr) == (2, True)
    assert PASSWORD not in output.stderr


@pytest.mark.parametrize(("module", "remote"), [("fsspec", "../remote"), ("s3fs", "s3://team/plans")])
def test_without_the_extra_the_remedy_is_given_and_builds_go_on(team, module, remote):
    program = f"import sys; sys.modules[{module!r}] = None; from planforge.cli.main import main; main()"
    succeeds(team.first, "build")
    for command, status in (("push", 2), ("pull", 2), ("build", 0)):
        arguments = [sys.executable, "-c", program, command, "-p", with_remote(team.first, remote).file]
        done = subprocess.run(arguments, capture_output=True, text=True)
        assert (done.returncode, "pip install '.[remote]'" in done.stderr) == (status, True), done.stderr


class Vault(MemoryFileSystem):
    """Like FTP, it takes a password in its URL, and has one connection. Its errors quote the password."""

    protocol, cachable, is_open = "vault", False, True

    def __init__(self, **options):
        super().__init__(**options)
        self._connection = threading.Lock()

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.rpartition("@")[2].partition("?")[0].strip("/")

    def cat_file(self, path, *arguments, **options):
        if not self.is_open:
            raise PermissionError(f"me:{PASSWORD}@nas was refused, and so was 'hunter2!'")
        return super().cat_file(path, *arguments, **options)

    def put_file(self, *arguments, **options):
        assert self._connection.acquire(blocking=False), "two threads share the connection"
        super().put_file(*arguments, **options)
        self._connection.release()


def test_a_password_is_neither_printed_nor_stored(team, monkeypatch):
    monkeypatch.setattr(Vault, "store", {})
    monkeypatch.setattr(Vault, "pseudo_dirs", [""])
    fsspec.register_implementation("vault", Vault)
    with_remote(team.first, f"vault://me:{PASSWORD}@nas/plans?token=hunter2")
    second = team.checkout()
    outputs = [succeeds(team.first, "push"), succeeds(second, "pull", "--json"), succeeds(second, "build")]
    assert made_by(second, team.first) == {"baseline"}
    ship(team.first)
    outputs.append(succeeds(team.first, "push", "--json"))
    monkeypatch.setattr(Vault, "is_open", False)
    outputs += [team.checkout(name).run(name) for name in ("push", "pull", "build")]
    assert all("vault://nas/plans" in each.stderr for each in outputs[-3:])
    assert "hunter2" not in repr([outputs, second.planner().project])
    written = [path for path in team.remote.parent.rglob("*") if path.is_file()]
    assert {path.name for path in written if b"hunter2" in path.read_bytes()} == {"planforge.yaml"}
    assert not any(b"hunter2" in file.getvalue() for file in Vault.store.values())


def test_a_short_password_spoils_no_word_of_a_message():
    assert redacted("cannot parse 'a'", "ftp://me:a@nas/plans") == "cannot parse '***'"


@contextmanager
def served(folder, lists_folders):
    class Handler(SimpleHTTPRequestHandler):
        def list_directory(self, path):
            return super().list_directory(path) if lists_folders else self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{folder.name}"
        server.shutdown()


def test_a_web_server_is_a_read_only_remote(team):
    revoke(team.first, "a")
    succeeds(team.first, "push")
    with served(team.remote, lists_folders=True) as url:
        second = with_remote(team.checkout(), url)
        assert (second.build()[ENGINE].action, revoked(second)) == ("reused", "a")
        revoke(second, "b")
        assert "Not shared: 1 revocation. " in second.run("push").stderr


def test_one_that_lists_no_folders_does_not_pass_for_a_remote_without_revocations(team):
    succeeds(team.first, "push")
    with served(team.remote, lists_folders=False) as url, pytest.raises(RemoteError, match="does not list"):
        pull_entries(with_remote(team.checkout(), url))


def test_a_remote_changes_no_key(team):
    def keys(remote):
        planner = with_remote(team.first, remote).planner()
        steps = with_ancestors(*planner.engine_steps(team.first.statuses()[ENGINE].spec))
        return [planner.status(step).key for step in steps]

    assert all(keys(None))
    assert keys(None) == keys("../remote") == keys("s3://team/plans")


@pytest.mark.parametrize(("command", "remote"), [("status", None), ("build", None), ("status", "../remote")])
def test_status_and_an_idle_build_without_a_remote_import_nothing_of_it(team, command, remote):
    succeeds(with_remote(team.first, remote), "build")
    program = (
        "import atexit, sys; from planforge.cli.main import main;"
        "atexit.register(lambda: print({'fsspec', 'planforge.remote'} & set(sys.modules))); main()"
    )
    arguments = [sys.executable, "-c", program, command, "-p", team.first.file]
    assert subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.endswith("set()\n")
