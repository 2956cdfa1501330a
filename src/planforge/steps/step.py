"""A step: what it is to do, what it reads, and the key over both."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from planforge.sources.files import Selection
from planforge.steps.keys import canonical, keyed
from planforge.steps.orders import StepConfig
from planforge.store.documents import digest_of
from planforge.store.hashes import HashedFile
from planforge.store.manifest import Manifest, Slot


@dataclass(frozen=True, eq=False)
class Step:
    """Dicts are by role, and the roles are the same in the step's manifest."""

    slot: Slot
    order: StepConfig
    needs: Mapping[str, "Step"] = field(default_factory=dict)
    files: Mapping[str, HashedFile] = field(default_factory=dict)
    datasets: Mapping[str, Selection] = field(default_factory=dict)
    candidates: Mapping[str, "Step"] = field(default_factory=dict)
    """Steps that it may turn to as it runs. Those that it does are in its lineage, and none in its key."""

    @cached_property
    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = keyed(self.order)
        return settings

    @property
    def digests(self) -> dict[str, str]:
        return {role: file.sha256 for role, file in self.files.items()}

    def key(self, parents: Mapping[str, Manifest]) -> str:
        """Earlier steps count by what they made: one made again with the same result stales nothing."""
        return self._key(parents, self.settings)

    def asks_for(self, result: Manifest, parents: Mapping[str, Manifest]) -> bool:
        """Whether a result has this step's key, or would with its settings spelled another way."""
        same = canonical(result.settings) == canonical(self.settings)
        return same and self._key(parents, result.settings) == result.key

    def _key(self, parents: Mapping[str, Manifest], settings: dict[str, Any]) -> str:
        return digest_of(
            {
                "kind": self.slot.kind,
                "recipe": self.order.recipe,
                "settings": settings,
                "files": self.digests,
                "datasets": {role: selection.digest for role, selection in self.datasets.items()},
                "parents": {role: parents[role].outputs for role in self.needs},
            }
        )

    def sources(self) -> Iterator[HashedFile]:
        """The user's files that it reads itself."""
        yield from self.files.values()
        for selection in self.datasets.values():
            yield from selection.files.values()


def with_ancestors(*steps: Step) -> list[Step]:
    """Each step once, after those that it needs."""
    ordered: dict[Step, None] = {}

    def visit(step: Step) -> None:
        if step not in ordered:
            for need in step.needs.values():
                visit(need)
            ordered[step] = None

    for step in steps:
        visit(step)
    return list(ordered)
