"""The store, as a run writes to it."""

from datetime import UTC, datetime

import dagster as dg
from pydantic import AwareDatetime, PrivateAttr, TypeAdapter, ValidationError

from planforge.planning.runner import Runner
from planforge.planning.watcher import Watcher
from planforge.resources.project import ProjectResource
from planforge.resources.run_log import Context, RunLog
from planforge.runtime.errors import InputError
from planforge.runtime.progress import Reporter
from planforge.steps.core.step import Step
from planforge.store.manifest import Manifest

FORCE_TAG = "planforge/force"
"""On a run: make again the selected assets, unless they were made since the run, or this tag's time."""


class StoreResource(dg.ConfigurableResource["StoreResource"]):
    """Makes what is stale and reuses what is not."""

    project: dg.ResourceDependency[ProjectResource]
    terminal: dg.ResourceDependency[Watcher]

    _log: RunLog | None = PrivateAttr(default=None)
    _runner: Runner | None = PrivateAttr(default=None)

    def log(self, context: Context) -> RunLog:
        self._log = self._log or RunLog(context, self.terminal)
        self._log.context = context
        return self._log

    def reporter(self, context: Context, subject: str) -> Reporter:
        return self.log(context).reporter(subject)

    def ensure(self, context: Context, step: Step) -> Manifest:
        log = self.log(context)
        self._runner = self._runner or Runner(self.project.planner, log, context.run.run_id)
        return self._runner.ensure(step, _forced_since(context.run.tags.get(FORCE_TAG, ""), log.started))


def _forced_since(tag: str, started: str) -> str:
    try:
        wanted: bool | datetime = TypeAdapter(bool | AwareDatetime).validate_python(tag.strip() or False)
    except ValidationError:
        raise InputError(f"The run tag {FORCE_TAG} is {tag!r}. Set it to true or false.") from None
    if isinstance(wanted, bool):
        return started if wanted else ""
    return wanted.astimezone(UTC).isoformat(timespec="microseconds")
