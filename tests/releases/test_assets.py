import time

import dagster as dg
import pytest

from planforge.assets.automation.ticks import deploy_request
from planforge.assets.definitions import definitions_for
from planforge.assets.names import UNPREFIXED
from planforge.resources.instance import open_instance
from planforge.scheduling.agenda import due_deployments
from tests.support.shipping import back, flip_byte, live, shippable, verdicts

RELEASE, DEPLOYMENT = dg.AssetKey(["net", "release"]), dg.AssetKey(["net", "deployment"])


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as opened:
        yield opened


def run(folder, instance, request):
    job = definitions_for(folder.planner()).resolve_job_def(request.job_name)
    return job.execute_in_process(
        instance=instance, partition_key=request.partition_key, tags=request.tags, raise_on_error=False
    )


def test_a_due_deployment_releases_deploys_and_audits(ready, instance):
    (due,) = due_deployments(shippable(ready, auto_deploy=True).planner(), time.time())
    result = run(ready, instance, deploy_request(ready.planner().project, UNPREFIXED, due))
    assert result.success
    checks = {check.check_name: check.passed for check in result.get_asset_check_evaluations()}
    assert checks == {"audit": True, "fresh": True}
    assert (
        instance.get_materialized_partitions(RELEASE)
        == instance.get_materialized_partitions(DEPLOYMENT)
        == {"desktop"}
    )
    assert verdicts(ready) == ["current"]


def test_the_assets_read_the_gates_themselves(ready, instance):
    definitions = definitions_for(shippable(ready, accept_simulated=False).planner())
    for asset in (RELEASE, DEPLOYMENT):
        job = definitions.resolve_implicit_job_def_def_for_assets([asset])
        result = job.execute_in_process(
            instance=instance, partition_key="desktop", asset_selection=[asset], raise_on_error=False
        )
        assert "accept_simulated" in result.get_step_failure_events()[0].step_failure_data.error.message
    assert not live(ready).exists()


def test_the_asset_leaves_a_rollback_alone(twice, instance):
    back(twice)
    assert run(twice, instance, dg.RunRequest(job_name="deploy__net", partition_key="desktop")).success
    assert verdicts(twice) == ["stale"]


def test_the_schedule_runs_only_the_audit(twice, instance):
    definitions = definitions_for(twice.planner())
    schedule = definitions.resolve_schedule_def("audit_on_desktop")
    context = dg.build_schedule_context(instance, repository_def=definitions.get_repository_def())
    (request,) = schedule.evaluate_tick(context).run_requests
    flip_byte(live(twice) / "net.engine")
    result = run(twice, instance, request.with_replaced_attrs(job_name=schedule.job_name))
    (check,) = result.get_asset_check_evaluations()
    assert (check.passed, check.description, check.partition) == (False, "here: modified", "desktop")
    assert not result.get_asset_materialization_events()
    checks = run(twice, instance, dg.RunRequest(job_name="audit")).get_asset_check_evaluations()
    assert [(check.partition, check.passed) for check in checks] == [(None, False), ("desktop", False)]


def test_the_command_line_shows_in_dagster_but_does_not_need_it(twice):
    assert twice.run("rollback", "net").status == 0
    with open_instance(twice.planner().store) as opened:
        shown = opened.get_latest_materialization_event(DEPLOYMENT).asset_materialization
    assert (shown.partition, shown.metadata["live"].value) == ("desktop", live(twice).resolve().name)
    (twice.path / ".planforge" / "dagster" / "dagster.yaml").write_text("storage: nonsense")
    output = twice.run("deploy", "net")
    assert (output.status, "will not show" in output.stderr) == (0, True)
    assert verdicts(twice) == ["current"]
