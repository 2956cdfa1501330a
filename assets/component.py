"""A project as a component of a `dg` project."""

import dagster as dg
from pydantic import Field

from planforge.assets.definitions import lasting_definitions
from planforge.project.loader import FILE_NAME
from planforge.runtime.files import expanded


class PlanforgeComponent(dg.Component, dg.Model, dg.Resolvable):
    """TensorRT engines for every target of a planforge project, with their checks, releases and deployments.

    Example:

    .. code-block:: yaml

        type: planforge.PlanforgeComponent
        attributes:
          project: "{{ project_root }}/vision/planforge.yaml"
          key_prefix: vision
    """

    project: str = Field(FILE_NAME, description="The project file or its folder, relative to defs.yaml.")
    key_prefix: str | None = Field(None, description="Starts every asset key and every other name.")

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        return lasting_definitions(context.path / expanded(self.project), self.key_prefix)
