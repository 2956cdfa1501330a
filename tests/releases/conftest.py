import pytest

from planforge.steps.rescore import RescoreStep
from tests.support import shipping
from tests.support.sshd import sshd  # noqa: F401


@pytest.fixture(scope="session")
def deployed_twice(_built_once, tmp_path_factory):
    folder = shipping.only(
        shipping.shippable(_built_once.copy(tmp_path_factory.mktemp("twice") / "p")), "int8"
    )
    shipping.ship(folder)
    shipping.retrain(folder, seed=1)
    shipping.ship(folder)
    return folder


@pytest.fixture
def host(_built_once, monkeypatch):
    """Requests run in this process. Call it to give the host another fingerprint."""
    device = _built_once.planner().devices.require("desktop").device

    def become(**fingerprint):
        shipping.run_host_requests_here(monkeypatch, device, **fingerprint)

    become()
    return become


@pytest.fixture
def ready(built, host):
    """Three engines that may be released."""
    return shipping.shippable(built)


@pytest.fixture
def twice(deployed_twice, host, tmp_path):
    """INT8 alone: deployed, retrained and deployed again, then moved to another folder."""
    return shipping.moved(deployed_twice, tmp_path / "twice")


@pytest.fixture
def runs(monkeypatch):
    """Each time that a live model is run."""
    found, real = [], RescoreStep.run
    monkeypatch.setattr(RescoreStep, "run", lambda step, context: found.append(step) or real(step, context))
    return found
