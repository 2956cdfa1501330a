"""The project file, as a run finds it."""

from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg
from pydantic import Field, PrivateAttr

from planforge.planning.planner import Planner
from planforge.project.loader import load_project


class ProjectResource(dg.ConfigurableResource["ProjectResource"]):
    """The project and its planner. The file is read when a run starts, so the whole run sees one version."""

    path: str = Field(description="The project file.")

    _planner: Planner | None = PrivateAttr(default=None)

    @property
    def planner(self) -> Planner:
        if self._planner is None:
            self._planner = Planner(load_project(self.path))
        return self._planner

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator["ProjectResource"]:
        with self.planner.store.running(context.run.run_id if context.run else "none"):
            try:
                yield self
            finally:
                self.planner.sources.save()
