import shutil

import pytest

from tests.remote.places import FolderPlace, S3Place
from tests.remote.team import Team
from tests.support.projects import classifier_project
from tests.support.s3 import s3, s3_server  # noqa: F401
from tests.support.shipping import shippable


@pytest.fixture(scope="session")
def _first_built(tmp_path_factory):
    folder = shippable(classifier_project(tmp_path_factory.mktemp("first"), variants=("int8",)))
    assert {result.action for result in folder.build().values()} == {"built"}
    return folder


@pytest.fixture
def team(_first_built, tmp_path):
    """Its first member has built the project and pushed nothing. The remote is an empty folder."""
    first = _first_built.copy(tmp_path / "first")
    (tmp_path / "remote").mkdir()
    first.content["remote"] = "../remote"
    first.save()
    yield Team(first, tmp_path / "remote")
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture
def cloud(team, s3):  # noqa: F811
    """The same, with a bucket for its remote."""
    team.first.content["remote"] = f"{s3.url}/planforge"
    team.first.save()
    return team


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.needs("weed"))])
def place(request, team, monkeypatch):
    """Where `team` has its remote. A test that takes this runs against each kind."""
    if request.param == "folder":
        return FolderPlace(team.remote, monkeypatch)
    request.getfixturevalue("cloud")
    return S3Place(request.getfixturevalue("s3"), monkeypatch)
