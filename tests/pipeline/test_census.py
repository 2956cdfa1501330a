"""What is said of a built engine's layers."""

import json
from dataclasses import replace

import pytest

from planforge.assets.display.metadata import metadata_of
from planforge.precision.summary import Lift, Summary
from planforge.runtime.messages import Layer, Typing
from planforge.steps.census import Census, take_census
from tests.pipeline.test_typing import built, project  # noqa: F401
from tests.reports.test_report import report
from tests.reports.timings import tabulate
from tests.runtime.conftest import world  # noqa: F401
from tests.support.projects import planforge
from tests.support.standin import running
from tests.support.standin.world import on

SUMMARY = Summary("int8", "int8", {"int8": 1.0}, costs={"big": 0.6, "medium": 0.39, "small": 0.01})
WEAK = Typing(False, ("fp16", "int8"))


def conv(node, **fields):
    return Layer(node, "CaskConvolution", "fp32", (node,), **fields)


def test_reformats_are_counted_and_only_layers_that_compute_are_faulted():
    kinds = ("Reformat", "NoOp", "Shuffle", "Slice", "PointWiseV2", "CaskPooling")
    census = take_census([Layer(kind, kind, "fp32") for kind in kinds], SUMMARY, WEAK)
    assert census == Census(6, 1, ("PointWiseV2", "CaskPooling"))


@pytest.mark.parametrize(
    ("layer", "summary", "typing"),
    [
        (conv("big"), SUMMARY, replace(WEAK, fp32_nodes=("big",))),
        (conv("big"), replace(SUMMARY, lifted=(Lift("big", "Conv", "fp32", "searched", 0.6),)), WEAK),
        (conv("big"), replace(SUMMARY, effective="fp32"), WEAK),
        (conv("big"), SUMMARY, Typing(True)),
        (conv("big", reads_input=True), SUMMARY, WEAK),
        (Layer("silu", "PointWiseV2", "fp32"), SUMMARY, Typing(False, ("int8",))),
    ],
    ids=["pinned", "lifted", "an FP32 engine", "strongly typed", "reads an input", "floats are FP32"],
)
def test_fp32_that_was_asked_for_is_no_fault(layer, summary, typing):
    assert take_census([layer], summary, typing) == Census(1, 0, ())


def test_only_a_large_share_is_warned_of():
    assert take_census([conv("small")], SUMMARY, WEAK) == Census(1, 0, ("small",))
    lifted = replace(SUMMARY, lifted=(Lift("big", "Conv", "fp16", "searched", 0.6),))
    (warning,) = take_census([conv("small"), conv("big")], lifted, WEAK).warnings
    assert "61% of this INT8 engine's multiply-adds in FP32 unasked, most of all in big, small." in warning


def test_nothing_is_said_of_what_could_not_be_read():
    assert take_census([], SUMMARY, WEAK) == Census()
    assert take_census([Layer("big", "", None, ("big",))], SUMMARY, WEAK) == Census(layers=1)


@pytest.fixture
def inspected(monkeypatch):
    def layer(name, kind, reads):
        return {"Name": name, "LayerType": kind, "Inputs": [{"Name": reads, "Format/Datatype": "Float"}]}

    layers = [
        layer("/stem/Conv", "CaskConvolution", "images"),
        layer("/block/conv1/Conv", "CaskConvolution", "stem"),
        layer("copy", "Reformat", "block"),
    ]
    inspector = running.EngineInspector
    monkeypatch.setattr(running, "EngineInspector", lambda _: inspector(layers))


@on("8.5")
def test_the_figures_reach_the_table_the_report_and_dagster(project, inspected):  # noqa: F811
    engine = built(project).status.engine
    (row,) = (row for row in tabulate(project).rows if row.kind == "engine")
    assert (row.engine_layers, row.reformats, row.unasked_fp32_layers) == (3, 1, 1)
    *_, page = report(project)
    assert "layers: 3, reformats: 1, in FP32 unasked: 1" in page.read_text()
    shown = metadata_of(project.planner().store, engine)
    assert (shown["layers"], shown["reformats"]) == (3, 1)
    assert [record.data for record in shown["unasked_fp32"].records] == [{"layer": "/block/conv1/Conv"}]


@on("8.5")
def test_the_figures_reach_the_record_of_convert(project, inspected, monkeypatch):  # noqa: F811
    monkeypatch.chdir(project.path)
    output = planforge("convert", "net.onnx", "--runtime=tensorrt", "--no-check")
    record = json.loads((project.path / "net.json").read_text())
    assert (record["layers"], record["reformats"], record["unasked_fp32"]) == (3, 1, ["/block/conv1/Conv"])
    assert "in FP32 unasked" in output.stderr
