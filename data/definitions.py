"""The example project as a Dagster code location."""

from pathlib import Path

import dagster as dg

from planforge.assets.definitions import code_location


@dg.definitions
def defs() -> dg.Definitions:
    return code_location(Path(__file__).with_name("planforge.yaml"))
