"""A release's in-toto Statement, with SLSA provenance (both version 1)."""

from datetime import datetime, timedelta
from typing import Any

from planforge import __version__
from planforge.lineage.ancestry import Ancestry
from planforge.lineage.summary import Lineage, summarise
from planforge.releases.release import Member, Release
from planforge.store.store import Store

_BUILD_TYPE = "urn:planforge:build-type:release:v1"
_BUILDER = "urn:planforge:builder"


def member_lineage(ancestry: Ancestry, member: Member) -> Lineage:
    """A released engine's lineage, with the verdict and the latency that it was released on."""
    steps = map(ancestry.manifest, member.manifests.values())
    return summarise(ancestry, ancestry.manifest(member.engine_manifest), steps)


def statement_for(store: Store, release: Release) -> dict[str, Any]:
    ancestry = Ancestry(store)
    engines = {model: ancestry.manifest(member.engine_manifest) for model, member in release.models.items()}
    lines = {model: ancestry.line(engine) for model, engine in engines.items()}
    sources: dict[tuple[str, str], str | None] = {}
    for model, line in lines.items():
        for source in (source for step in line for source in ancestry.sources(step)):
            file = (f"{model}: {source.title}", source.sha256)
            sources[file] = source.origin or sources.get(file)
    started = min(
        datetime.fromisoformat(step.created) - timedelta(seconds=step.seconds)
        for line in lines.values()
        for step in line
    )
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [_resource(*file) for file in release.files.items()],
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {
                "buildType": _BUILD_TYPE,
                "externalParameters": {
                    "release": release.name,
                    "target": release.target,
                    "variants": {model: member.variant for model, member in release.models.items()},
                },
                "internalParameters": {
                    "lineage": {
                        member.engine: member_lineage(ancestry, member) for member in release.models.values()
                    }
                },
                "resolvedDependencies": [_resource(*file, origin) for file, origin in sources.items()],
            },
            "runDetails": {
                "builder": {"id": _BUILDER, "version": {"planforge": __version__}},
                "metadata": {
                    "invocationId": release.id,
                    "startedOn": _zulu(started),
                    "finishedOn": _zulu(datetime.fromisoformat(release.created)),
                },
                "byproducts": [
                    _resource(f"manifest of {step.slot}", step.id) for line in lines.values() for step in line
                ],
            },
        },
    }


def _resource(name: str, digest: str, uri: str | None = None) -> dict[str, Any]:
    return {"name": _as_utf8(name), "digest": {"sha256": digest}} | ({"uri": _as_utf8(uri)} if uri else {})


def _as_utf8(text: str) -> str:
    """A file name need not be UTF-8, and protobuf accepts nothing else."""
    return text.encode(errors="backslashreplace").decode()


def _zulu(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")
