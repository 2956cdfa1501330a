"""Connections, through a real OpenSSH server."""

import sys

import pytest

from planforge.runtime.errors import InputError, PlanforgeError, UnreachableError
from planforge.targets.ssh import RefusedError
from tests.targets.watching import assert_all_end

pytestmark = pytest.mark.needs("sshd")


def test_calls_share_one_connection_and_the_worker_ships_once(remote, sshd, stunts):
    worker = remote(ssh=f"{sshd.user}@device")
    worker.ask(stunts.Echo(1))
    first = sshd.bytes["up"]
    worker.ask(stunts.Echo(2))
    assert sshd.connections == 1
    assert sshd.bytes["up"] - first < first / 3


def test_a_damaged_copy_of_the_worker_is_shipped_again(remote, sshd, stunts):
    remote().ask(stunts.Echo(1))
    (copy,) = sshd.cache.glob("code/*/runtime/worker/main.py")
    copy.write_text("")
    assert remote().ask(stunts.Echo(2)) == 2


def test_a_banner_does_no_harm_and_a_tilde_is_the_devices_home(remote, sshd, stunts):
    (sshd.home / "python").write_text(f'#!/bin/sh\nprintf "Welcome\\n{{"\nexec {sys.executable} "$@"\n')
    (sshd.home / "python").chmod(0o755)
    assert remote(python="~/python", cache_dir="~/kept").ask(stunts.Echo(1)) == 1
    assert (sshd.home / "kept/code").is_dir()


def test_a_target_reaches_its_other_hosts_with_the_same_settings(remote, sshd, stunts):
    worker = remote(ssh="dead", env={"A": "1"}).on("robot01")
    assert worker.ask(stunts.Describe())["environment"]["A"] == "1"
    assert sshd.connections == 1


def test_an_unreachable_device_is_retried_and_then_explained(remote, stunts, heard):
    with pytest.raises(UnreachableError, match=r"orin \(dead\) after 2 tries: .*Connection refused"):
        remote(ssh="dead", retries=1).ask(stunts.Echo(1))
    assert len(heard.said("warning")) == 1


def test_a_changed_host_key_is_explained_and_not_retried(remote, sshd, stunts):
    trusted = sshd.known_hosts.read_text()
    sshd.change_host_key()
    with pytest.raises(RefusedError, match=r"host key of device has changed.*ssh-keygen -R"):
        remote().ask(stunts.Echo(1))
    assert (sshd.connections, sshd.known_hosts.read_text()) == (1, trusted)
    assert not sshd.cache.exists()


@pytest.mark.parametrize(
    ("emptied", "reason"), [("known_hosts", "is not known"), ("authorized_keys", "ssh-copy-id device")]
)
def test_an_unknown_key_is_explained_and_not_retried(remote, sshd, stunts, emptied, reason):
    getattr(sshd, emptied).write_text("")
    with pytest.raises(RefusedError, match=reason):
        remote().ask(stunts.Echo(1))
    assert sshd.connections == 1


def test_a_device_that_accepts_and_says_nothing_times_out(remote, sshd, stunts):
    sshd.freeze()
    with pytest.raises(UnreachableError, match="timed out"):
        remote(connect_timeout=1, retries=0).ask(stunts.Echo(1))


def test_when_the_cable_is_pulled_both_ends_give_up(remote, sshd, stunts, heard):
    heard.on_info = lambda _: sshd.freeze()
    with pytest.raises(UnreachableError):
        remote(silence_timeout=3, retries=0).ask(stunts.HoldTheGil())
    assert_all_end(heard.said("info")[0].split())


def test_a_dropped_connection_ends_the_job_which_then_runs_again(remote, sshd, stunts, heard):
    def cut_once(_):
        heard.on_info = lambda _: None
        sshd.cut()

    heard.on_info = cut_once
    assert remote().ask(stunts.HoldTheGil(1)) == "woke"
    first, _ = heard.said("info")
    assert_all_end(first.split())


def test_a_cache_that_cannot_be_written_is_explained(remote, stunts):
    with pytest.raises(PlanforgeError, match="Set the target's cache_dir"):
        remote(cache_dir=f"{__file__}/cache").ask(stunts.Echo(1))


def test_a_missing_ssh_config_is_refused(remote, stunts, tmp_path, monkeypatch):
    worker = remote()
    monkeypatch.setenv("PLANFORGE_SSH_CONFIG", str(tmp_path / "typo"))
    with pytest.raises(InputError, match="typo, which does not exist"):
        worker.ask(stunts.Echo(1))
