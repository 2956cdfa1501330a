"""The Celery app of a build machine: `celery -A planforge.resources.celery worker -Q TARGET`."""

import os
from typing import Any

import dagster as dg
from celery import Celery, signals
from dagster_celery.launcher import CeleryRunLauncher
from dagster_celery.make_app import make_app
from dagster_celery.tasks import create_execute_job_task

from planforge.runtime.errors import InputError
from planforge.sources.devices import SERVES_VARIABLE


def _app() -> Celery:
    """Its broker is the launcher's, so that dagster.yaml is the one place that names it."""
    with dg.DagsterInstance.get() as instance:
        launcher = instance.run_launcher
        if not isinstance(launcher, CeleryRunLauncher):
            raise InputError(
                "$DAGSTER_HOME/dagster.yaml does not launch runs through Celery. Give it the `run_launcher` "
                "planforge.resources.fleet.TargetQueueLauncher."
            )
        made = make_app(launcher.app_args())  # type: ignore[no-untyped-call]
    # A process keeps the definitions that it has loaded, and the project file may have changed since.
    made.conf.update(worker_max_tasks_per_child=1, worker_prefetch_multiplier=1)
    create_execute_job_task(made)
    return made


def _serve_own_queues(instance: Any, **_: Any) -> None:
    os.environ[SERVES_VARIABLE] = ",".join(instance.app.amqp.queues.consume_from)


app = _app()
signals.celeryd_after_setup.connect(_serve_own_queues)
