import pytest

from planforge.sources.urls import asking, downloads
from tests.support.projects import classifier_project
from tests.support.s3 import s3, s3_server  # noqa: F401
from tests.support.shipping import shippable
from tests.urls.hosts import Cloud, Web


@pytest.fixture(autouse=True)
def _direct_and_patient(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    for module, limit in (
        (asking, "LOOK_SECONDS"),
        (asking, "UPDATE_SECONDS"),
        (downloads, "LISTING_SECONDS"),
    ):
        monkeypatch.setattr(module, limit, 120)


@pytest.fixture
def web(tmp_path):
    with Web(tmp_path / "served") as server:
        yield server


@pytest.fixture(params=["web", pytest.param("s3", marks=pytest.mark.needs("weed"))])
def host(request):
    found = request.getfixturevalue(request.param)
    return found if request.param == "web" else Cloud(found)


@pytest.fixture(scope="session")
def _built_by_path(tmp_path_factory):
    folder = shippable(classifier_project(tmp_path_factory.mktemp("by-path"), ["int8"]))
    assert {result.action for result in folder.build().values()} == {"built"}
    return folder


@pytest.fixture
def local(_built_by_path, tmp_path):
    """`net/int8`, built from files on this machine."""
    return _built_by_path.copy(tmp_path / "project")
