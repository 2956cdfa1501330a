from planforge.assets.definitions import definitions_for
from planforge.assets.execution import launcher_for
from planforge.assets.jobs import table_launch
from planforge.assets.names import UNPREFIXED
from planforge.graph.session import Session
from planforge.planning.watcher import NOBODY
from planforge.reports.stored import table_is_due
from planforge.reports.table import read_table
from planforge.resources.instance import open_instance


def materialise(folder):
    with launcher_for(folder.planner(), NOBODY) as launcher:
        launcher.run([table_launch(UNPREFIXED)], {})
    with open_instance(folder.planner().store) as instance:
        return instance.get_latest_materialization_event(UNPREFIXED.table).asset_materialization


def test_the_table_is_unpartitioned_and_depends_on_every_benchmark(project):
    node = definitions_for(project.planner()).resolve_asset_graph().get(UNPREFIXED.table)
    assert node.partitions_def is None
    assert {key.to_user_string() for key in node.parent_keys} == {
        f"net/{variant}/benchmark" for variant in ("fp32", "fp16", "int8")
    }


def test_its_run_times_the_baseline_and_shows_the_table_and_the_plot(built):
    shown = materialise(built)
    table = read_table(built.planner())
    baseline = table.current[-1]
    assert (baseline.kind, baseline.status, baseline.target) == ("baseline", "measured", None)
    assert baseline.runtime.startswith("onnxruntime")
    assert "CPU" in baseline.method
    assert baseline.end_to_end_p50_ms > 0
    assert shown.tags["dagster/data_version"] == table.version
    assert len(shown.metadata["preview"].records) == 4
    assert "](data:image/png;base64," in shown.metadata["plot"].value
    assert not table_is_due(built.planner())


def test_a_baseline_that_fails_costs_only_its_own_row(built, monkeypatch):
    def run_out_of_memory(session, feed):
        raise MemoryError

    monkeypatch.setattr(Session, "run", run_out_of_memory)
    materialise(built)
    *engines, baseline = read_table(built.planner()).current
    assert [row.accuracy for row in engines] == ["pass"] * 3
    assert baseline.status == "failed"
    assert "MemoryError" in baseline.reason
    assert not table_is_due(built.planner())
