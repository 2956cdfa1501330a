import pytest

from planforge.resources.instance import open_instance
from tests.assets.viewer import TARGETS, Viewer
from tests.support import shipping
from tests.support.projects import classifier_project


@pytest.fixture(scope="session")
def _shown_once(tmp_path_factory):
    folder = classifier_project(tmp_path_factory.mktemp("shown"), ["int8"], TARGETS)
    folder.content["watch"] = {"enabled": False, "settle": 0}
    for size, (name, target) in enumerate(folder.content["targets"].items(), 1):  # so they share no engine
        target |= {"deploy_to": f"on_{name}", "accept_simulated": True, "workspace": f"{size}GiB"}
    folder.save()
    folder.build()
    with open_instance(folder.planner().store) as instance:
        Viewer(folder, instance).tick()
    return folder


@pytest.fixture
def ui(_shown_once, tmp_path, monkeypatch):
    """`net/int8`, built for two targets that it may be deployed to, in the instance of the command line."""
    folder = shipping.moved(_shown_once, tmp_path / "project")
    shipping.run_host_requests_here(monkeypatch, folder.planner().devices.require("desktop").device)
    with open_instance(folder.planner().store) as instance:
        yield Viewer(folder, instance)
