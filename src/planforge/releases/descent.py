"""What a release rests on. One from a deploy folder may lack its lineage, and then its provenance tells."""

from planforge.lineage.revocations import Revocations
from planforge.releases.ledger import FOUND, Ledger
from planforge.releases.release import STATEMENT, Release
from planforge.store.store import Store

LEAVE_LINEAGE = "deploy it once more from the store that built it, which leaves its lineage there"


def lacks_lineage(store: Store, release: Release) -> bool:
    """Whether it never came with its records. The loss of the store's own is damage, and is not this."""
    if all(store.records.path(member.engine_manifest).exists() for member in release.models.values()):
        return False
    entry = Ledger(store).published.get(release.id)
    return entry is None or entry.reason == FOUND


def revoked(store: Store, revocations: Revocations, release: Release, model: str) -> list[str]:
    """A sentence for each revoked file that a model's engine is, or was made from."""
    if not lacks_lineage(store, release):
        return list(revocations.behind(store.manifest(release.models[model].engine_manifest)).values())
    if not revocations.by_digest:
        return []
    if STATEMENT not in release.files:
        return [f"it has neither lineage nor {STATEMENT}, so it may rest on something revoked"]
    build = store.records.get(release.files[STATEMENT])["predicate"]["buildDefinition"]
    titles = {each["digest"]["sha256"]: each["name"] for each in build["resolvedDependencies"]}
    titles |= {digest: name for name, digest in release.files.items()}
    return [each.about(titles[digest]) for digest, each in revocations.by_digest.items() if digest in titles]
