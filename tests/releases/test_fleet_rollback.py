"""Which release a plain `rollback` undoes when hosts differ. A letter is a release, and the last is live."""

import pytest

from planforge.releases.catalogue import Place
from planforge.releases.deploy.rollout import _latest
from planforge.releases.ledger import Entry, Site
from planforge.runtime.errors import InputError


def sites(*stacks):
    return [Site(Place(f"robot{n}", "models"), "net", stack=list(stack)) for n, stack in enumerate(stacks)]


@pytest.mark.parametrize(
    ("stacks", "undone"),
    [
        (("AB", "AB"), "B"),
        (("ABC", "AB"), "C"),
        (("ZA", "ZAB"), "B"),
        (("ABA", "CB"), "A"),
        (("AB", ""), "B"),
        (("", ""), None),
    ],
    ids=["alike", "canary", "retry", "older canary", "new host", "nothing deployed"],
)
def test_the_hosts_that_are_one_ahead_go_back(stacks, undone):
    assert _latest(sites(*stacks)) == undone


@pytest.mark.parametrize("stacks", [("ABC", "A"), ("ZA", "B"), ("AB", "BA")])
def test_any_other_difference_is_the_users_to_settle(stacks):
    with pytest.raises(InputError, match="--host"):
        _latest(sites(*stacks))


def test_an_interrupted_canary_counts():
    canary, other = sites("AB", "AB")
    canary.add(Entry("deploy", "started", "net", "robots", "C"))
    assert _latest([canary, other]) == "C"
