"""Which assets a project has, and which steps and deployments each of them shows."""

from collections.abc import Iterator, Sequence

from planforge.audit.latest import LatestAudits
from planforge.planning.planner import Planner
from planforge.project.specs import targets_of
from planforge.releases.ledger import Ledger, Site
from planforge.releases.sites import Sites
from planforge.steps.core.plans import ModelPlan
from planforge.steps.core.step import AssetKey, Step, VariantStep
from planforge.steps.registry import STEPS


def shown_steps(model: ModelPlan) -> Iterator[tuple[AssetKey, list[Step]]]:
    """Each asset or check of the registry that a model has, with its step for each partition."""
    for kind in STEPS.values():
        by_key: dict[AssetKey, dict[Step, None]] = {}
        for place in _places(model, kind) if kind.asset else ():
            step = kind.of(model, *place)
            if step.exists and (parts := kind.asset_key(step.slot)):
                by_key.setdefault(parts, {})[step] = None
        yield from ((parts, list(steps)) for parts, steps in by_key.items())


def targets_shown(step: Step) -> list[str]:
    """The partitions of a step's asset."""
    model, slot = step.model, step.slot
    return targets_of(model.project, model.name, slot.variant) if slot.target else []


def assets_of(step: Step) -> list[AssetKey]:
    """A step's own asset, then those of its state. A check has none."""
    if not (step.asset and not step.asset.check_of and (parts := step.asset_key(step.slot))):
        return []
    return [parts, *((*parts[:-1], role) for role in step.asset.state)]


def checks_of(step: Step) -> list[Step]:
    kinds = (kind for kind in STEPS.values() if kind.asset and kind.asset.check_of is STEPS[step.kind])
    return [kind.of(step.model, step.slot.variant, step.slot.target) for kind in kinds]


def assets_to_select(step: Step) -> list[AssetKey]:
    """The assets that a run selects for a step to run."""
    if step.asset and step.asset.check_of:
        return assets_of(step.asset.check_of.of(step.model, step.slot.variant, step.slot.target))
    return assets_of(step)


def deployments(planner: Planner) -> dict[str, list[str]]:
    """The targets of each release name's deployment."""
    sites = Sites(planner.project, Ledger(planner.store))
    found: dict[str, dict[str, None]] = {}
    for target in planner.project.targets:
        for site in sites_shown(planner, sites, target):
            found.setdefault(site.name, {})[target] = None
    return {name: list(targets) for name, targets in found.items()}


def sites_shown(planner: Planner, sites: Sites, target: str, name: str | None = None) -> list[Site]:
    """One that was left behind stays until an audit finds it gone."""
    audits = LatestAudits(planner.store)
    return [
        site for site in sites.of(target, name) if not (sites.left_behind(site) and audits.is_empty(site))
    ]


def _places(model: ModelPlan, kind: type[Step]) -> Sequence[tuple[str | None, str | None]]:
    """The variants and targets that may have such a step."""
    project, name = model.project, model.name
    own = [(each, target) for each in model.section.variants for target in targets_of(project, name, each)]
    shared = [(None, target) for target in targets_of(project, name)]
    return own if issubclass(kind, VariantStep) else [*shared, *own] or [(None, None)]
