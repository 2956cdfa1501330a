"""Whether an engine, however old, was built from today's inputs."""

from collections.abc import Sequence
from functools import cached_property

from planforge.lineage.ancestry import Ancestry
from planforge.planning.planner import Planner
from planforge.planning.reasons import differences
from planforge.project.specs import EngineSpec, engine_specs
from planforge.runtime.errors import PlanforgeError
from planforge.steps.core.step import Step
from planforge.steps.engine import EngineStep
from planforge.store.blobs import DamagedRecordError
from planforge.store.manifest import Manifest, Slot


class Freshness:
    def __init__(self, planner: Planner, ancestry: Ancestry) -> None:
        self._planner = planner
        self._ancestry = ancestry

    def why_stale(
        self, builds: Sequence[Manifest], target: str | None, own: Sequence[Slot] = ()
    ) -> list[str]:
        """Why an engine is stale. Empty if the project still asks for any of the `builds` that made it.

        A manifest keeps the names that it was first built under, so it is compared with every engine of the
        project, in case of a rename. The reasons are for the closest match: one of `own`, or the last
        build's.
        """
        named = [*own, *(build.slot for build in reversed(builds))]
        on_target = [slot._replace(target=target or slot.target) for slot in named]
        nearest = [self._specs[slot] for slot in on_target if slot in self._specs]
        others = [spec for spec in self._specs.values() if target in (None, spec.target)]
        if any(self._is_current(spec, build) for spec in (*nearest, *others) for build in builds):
            return []
        if not nearest:
            return [f"the project no longer has {on_target[0]}"]
        try:
            step = self._planner.step(EngineStep, nearest[0])
            return list(dict.fromkeys(differences(self._planner, step, builds[-1]))) or [
                "its inputs have changed"
            ]
        except PlanforgeError as error:
            return [f"today's inputs cannot be compared with it: {error}"]

    @cached_property
    def _specs(self) -> dict[Slot, EngineSpec]:
        specs = engine_specs(self._planner.project)
        return {Slot("engine", spec.model, spec.variant, spec.target): spec for spec in specs}

    def _is_current(self, spec: EngineSpec, build: Manifest) -> bool:
        try:
            return self._asks_for(self._planner.step(EngineStep, spec), build)
        except DamagedRecordError:
            raise
        except PlanforgeError:
            return False

    def _asks_for(self, step: Step, made: Manifest) -> bool:
        """Whether today's step has the key of `made`. A later `--force` or `gc` does not change that."""
        parents = self._ancestry.parents(made)
        return (
            made.needed == step.needs.keys()
            and step.asks_for(made, parents)
            and all(
                self._asks_for(need, parents[role]) or self._gave(need, parents[role])
                for role, need in step.needs.items()
            )
        )

    def _gave(self, step: Step, made: Manifest) -> bool:
        """Whether today's step has the same outputs as `made`, though its inputs differ."""
        result = self._planner.status(step).result
        return result is not None and result.outputs == made.outputs
