"""What an asset's or a check's op works with: its project's resources, and making steps with them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import dagster as dg

from planforge.assets.display import events
from planforge.assets.display.events import Shown
from planforge.assets.display.readings import Reading, worst_last
from planforge.assets.layout import assets_of, checks_of
from planforge.assets.names import Namespace
from planforge.planning.planner import Planner
from planforge.resources.gpu import GpuResource
from planforge.resources.internals import refresh_provenance
from planforge.resources.store import Context, StoreResource
from planforge.runtime.errors import PlanforgeError
from planforge.sources.urls.uses import Use
from planforge.steps.core.step import DEVICE, AssetKey, Step, with_ancestors
from planforge.store.manifest import Manifest
from planforge.targets.devices import KnownDevice

STORE, GPU, MIRROR = "store", "gpu", "mirror"


class AssetRun:
    def __init__(self, names: Namespace, context: Context) -> None:
        self.names, self.context = names, context
        self.store: StoreResource = getattr(context.resources, names.name(STORE))
        self.gpu: GpuResource = getattr(context.resources, names.name(GPU))
        self.planner: Planner = self.store.project.planner
        self.id = context.run.run_id
        self.log = self.store.log(context)
        self.target = context.partition_key if context.has_partition_key else None

    def device(self, target: str) -> KnownDevice:
        """With a remote, a run goes on without a device that does not answer, unless it is only a probe."""
        reporter, devices = self.log.reporter(target), self.planner.devices
        try:
            return self.gpu.device(target, reporter)
        except PlanforgeError as error:
            if not self.planner.project.remote or self.context.run.asset_selection == {self.names.device}:
                raise
            if remote := self.store.runner(self.context, self.gpu).remote:
                remote.device(devices, target)
            if not devices.last_known(target):
                raise
            return devices.assume(target, str(error), reporter)

    def download(self, uses: Iterable[Use]) -> None:
        """Update the copies of URLs, once per run. A command has asked them along with the devices."""
        if not self.gpu.just_asked:
            downloads, uses = self.planner.sources.downloads, list(uses)
            downloads.refresh(uses, self.log.reporter)
            for note in downloads.notes(uses):
                self.context.log.warning(note)

    def source(self, asset: AssetKey, target: str | None = None) -> Shown:
        if asset[0] != "datasets":
            return events.of_source(self.planner, asset, target)
        # Its page reads the models. The run's planner must not yet, since `upstream` may still write them.
        self.planner.sources.save()
        return events.of_source(Planner(self.planner.project), asset, target)

    def make(self, step: Step) -> Manifest:
        """Make the op's own step, anew if the run is forced, and show what that took upstream."""
        runner, since = self.store.runner(self.context, self.gpu), self.store.forced_since(self.context)
        try:
            for need in step.needs.values():
                if need.shown_with is step:
                    runner.ensure(need, since)  # part of this asset, and so forced with it
            return self._ensure(step, since)
        finally:
            self._show_upstream(with_ancestors(step), but=step)

    def update(self, step: Step) -> Manifest:
        """Make a step of another asset if it is stale."""
        try:
            return self._ensure(step)
        finally:
            self._show_upstream(with_ancestors(step))

    def show(self, shown: Shown) -> None:
        """Record another asset's materialisation, unless its latest one says the same."""
        key = self.names.key(*shown.asset)
        if not shown.is_in(self.names, events.latest_record(self.context.instance, key, shown.target)):
            self.context.op_execution_context.log_event(shown.event(self.names))
            if isinstance(self.context, dg.AssetExecutionContext):
                refresh_provenance(self.context, [key])

    def _ensure(self, step: Step, since: str = "") -> Manifest:
        """With its checks, since an asset's page shows only what was known when it was materialised."""
        runner = self.store.runner(self.context, self.gpu)
        result = runner.ensure(step, since)
        for check in checks_of(step):
            with suppress(Exception):  # the runner raises it again, in the check's own op
                runner.ensure(check)
        return result

    def _show_upstream(self, steps: Sequence[Step], but: Step | None = None) -> None:
        """Each asset comes after those that it reads, or Dagster would take it for stale."""
        runner, reported = self.store.runner(self.context, self.gpu), self.log.reported
        self.planner.reassess()
        for step in steps:
            for asset in step.source_assets():
                if (place := (asset, step.slot.target if asset == DEVICE else None)) not in reported:
                    with suppress(PlanforgeError):
                        self.show(self.source(*place))
                        reported.add(place)
            result, assets = runner.result_of(step), assets_of(step)
            if result and assets and step is not but and (assets[0], step.slot.target) not in reported:
                reported.add((assets[0], step.slot.target))
                for shown in events.of_step(self.planner, step, result, self.id):
                    self.show(shown)


def asset_op(
    names: Namespace,
    name: str,
    specs: Sequence[dg.AssetSpec],
    body: Callable[[AssetRun], Sequence[Shown]],
    priority: int = 0,
) -> dg.AssetsDefinition:
    """The op makes all of its assets, whichever of them a run selects."""

    @dg.multi_asset(
        name=name,
        specs=specs,
        can_subset=len(specs) > 1,
        required_resource_keys=_resources(names),
        op_tags={"dagster/priority": priority},
    )
    def materialise(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult[None]]:
        with _plain_failures():
            made = body(run := AssetRun(names, context))
        for shown in made:
            run.log.reported.add((shown.asset, shown.target))
            if names.key(*shown.asset) in context.selected_asset_keys:
                yield shown.result(names)
            else:
                run.show(shown)

    return materialise


def check_op(
    names: Namespace, name: str, spec: dg.AssetCheckSpec, read: Callable[[AssetRun], Sequence[Reading]]
) -> dg.AssetsDefinition:
    """`read` gives each target's reading. A run with no partition, as from "Execute all", reports all."""

    @dg.multi_asset_check(name=name, specs=[spec], required_resource_keys=_resources(names))
    def check(context: dg.AssetCheckExecutionContext) -> Iterator[Any]:
        with _plain_failures():
            found = worst_last(read(run := AssetRun(names, context)))
        # An `AssetCheckResult` would do the rest, but raises in a run with no partition.
        yield from (dg.Output(None, each) for each in context.op_execution_context.selected_output_names)
        if run.target is None:
            yield replace(found[-1], target=None).evaluation(spec.key)
        for reading in found:
            if run.target in (None, reading.target):
                made = events.latest_record(context.instance, spec.asset_key, reading.target)
                yield reading.evaluation(spec.key, made)

    return check


def _resources(names: Namespace) -> set[str]:
    return {names.name(each) for each in (STORE, GPU, MIRROR)}


@contextmanager
def _plain_failures() -> Iterator[None]:
    """Fail with the message alone where it already says what to do."""
    try:
        yield
    except PlanforgeError as error:
        raise dg.Failure(str(error), allow_retries=False) from None
