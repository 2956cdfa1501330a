"""Checkouts of one project that share a remote."""

import shutil
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from planforge.releases.ledger import Ledger
from planforge.remote.sync import pull_history, push_history
from tests.support.projects import Folder

ENGINE = "net/int8/desktop"


@dataclass
class Team:
    first: Folder
    remote: Path

    def checkout(self, name="second"):
        """The first member's files, without the store or what was deployed."""
        path = self.first.path.with_name(name)
        shutil.copytree(self.first.path, path, ignore=shutil.ignore_patterns(".planforge", "deployed"))
        return Folder(path, deepcopy(self.first.content))


@contextmanager
def unshared(folder):
    """Releases and deployments go to the remote at once. Those made in this block wait for a push."""
    remote = folder.content.pop("remote")
    folder.save()
    yield
    folder.content["remote"] = remote
    folder.save()


def succeeds(folder, *arguments):
    output = folder.run(*arguments)
    assert output.status == 0, output.stdout + output.stderr
    return output


def steps_of(folder):
    store = folder.planner().store
    return store.manifest_ids() | set(map(store.results.get, store.results.names()))


def made_by(folder, *others):
    """The kinds of the steps that ran in this store, given all the others that have pushed."""
    store, theirs = folder.planner().store, set().union(*map(steps_of, others))
    return {store.manifest(each).slot.kind for each in steps_of(folder) - theirs}


def engine_of(folder):
    return folder.statuses()[ENGINE].engine


def ledger_of(folder):
    return Ledger(folder.planner().store)


def push_entries(folder):
    push_history(folder.planner().project, folder.planner().store)


def pull_entries(folder):
    pull_history(folder.planner().project, folder.planner().store)


def revoke(folder, digit):
    planner = folder.planner()
    planner.store.create()
    planner.revocations.revoke(digit * 64, "bad", [])


def revoked(folder):
    return "".join(sorted(digest[0] for digest in folder.planner().revocations.by_digest))
