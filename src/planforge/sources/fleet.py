"""Which targets this machine may take itself for, when several machines share a project."""

import os
from collections.abc import Iterable

from planforge.project.schema import Project
from planforge.runtime.errors import InputError

SERVES_VARIABLE = "PLANFORGE_SERVES"


def within_reach(project: Project, target: str) -> bool:
    """In a fleet, a target without `ssh` is the machine that serves its queue, and no other."""
    served = os.environ.get(SERVES_VARIABLE, "").split(",")
    return not project.fleet or bool(project.targets[target].ssh) or target in served


def require_within_reach(project: Project, targets: Iterable[str]) -> None:
    if elsewhere := sorted({target for target in targets if not within_reach(project, target)}):
        raise InputError(
            f"This project has `fleet: true`, so only the machine that serves its queue can act as target "
            f"{', '.join(elsewhere)}. Launch the run from `planforge ui`, or choose others with --target. "
            f"On that machine itself, set {SERVES_VARIABLE}={elsewhere[0]}."
        )
