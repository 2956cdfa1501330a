"""dagster-celery's run launcher, with a queue for each target. It needs the extra `fleet`."""

from dagster_celery.launcher import CeleryRunLauncher
from dagster_celery.tags import DAGSTER_CELERY_QUEUE_TAG, DAGSTER_CELERY_TASK_ID_TAG

from planforge.resources.internals import PARTITION_TAG, LaunchRunContext


class TargetQueueLauncher(CeleryRunLauncher):
    """Sends a run to the queue named after its target, whether a sensor or a person launched it."""

    def launch_run(self, context: LaunchRunContext) -> None:
        run = context.dagster_run
        if (target := run.tags.get(PARTITION_TAG)) and DAGSTER_CELERY_QUEUE_TAG not in run.tags:
            queue = {DAGSTER_CELERY_QUEUE_TAG: target}
            self._instance.add_run_tags(run.run_id, queue)
            run = run.with_tags({**run.tags, **queue})
        super().launch_run(context._replace(dagster_run=run))

    def terminate(self, run_id: str) -> bool:
        """Mark the run as cancelled. Celery only kills it, which would count as a failure to retry."""
        run = self._instance.get_run_by_id(run_id)
        if run is None or run.is_finished:
            return False
        self._instance.report_run_canceling(run)
        self._instance.report_run_canceled(run)
        return DAGSTER_CELERY_TASK_ID_TAG not in run.tags or super().terminate(run_id)
