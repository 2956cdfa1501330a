import importlib
import shutil
from pathlib import Path

import pytest

import planforge.runtime
from planforge.targets import link
from planforge.targets.settings import Connection
from planforge.targets.worker import Worker
from tests.support.sshd import sshd  # noqa: F401
from tests.support.warm.workers import start_cold
from tests.targets.watching import Recorder


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANFORGE_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def _cold_workers(monkeypatch):
    """How a worker starts is among the things tested here."""
    start_cold(monkeypatch)


@pytest.fixture(scope="session")
def code_with_stunts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code") / "runtime"
    shutil.copytree(link.worker_code().folder, folder)
    shutil.copy(Path(__file__).with_name("stunts.py"), folder)
    return link.Code.read(folder)


@pytest.fixture
def stunts(code_with_stunts, monkeypatch):
    """The module of stunts, as a part of the runtime that workers get."""
    monkeypatch.setattr(planforge.runtime, "__path__", [str(code_with_stunts.folder)])
    monkeypatch.setattr(link, "worker_code", lambda: code_with_stunts)
    return importlib.import_module("planforge.runtime.stunts")


@pytest.fixture
def heard():
    return Recorder()


@pytest.fixture
def local(heard):
    return lambda **settings: Worker("desk", Connection(**{"runtime": "rtx", **settings}), heard)


@pytest.fixture
def remote(sshd, heard):  # noqa: F811
    return lambda **settings: Worker("orin", Connection(**sshd.section(**settings)), heard)


@pytest.fixture(params=["local", pytest.param("remote", marks=pytest.mark.needs("sshd"))])
def anywhere(request):
    """Makes a worker from settings, once on this machine and once over SSH."""
    return request.getfixturevalue(request.param)
