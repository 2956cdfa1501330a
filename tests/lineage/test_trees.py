import pytest

from planforge.runtime.files import sha256
from planforge.steps.convert import ConvertStep
from tests.lineage.test_revocation import INT8, calibration_images, engine_file
from tests.support.shipping import flip_byte, ship, shippable


def traced(folder, reference):
    (trace,) = folder.run("lineage", reference, "--json").json["files"]
    return trace


def walk(nodes):
    return [each for node in nodes for each in (node, *walk(node["children"]))]


def variants(trace):
    return {engine["variant"]: [each["live"] for each in engine["deployed"]] for engine in trace["engines"]}


def test_which_deployed_engines_came_from_a_file(built):
    ship(shippable(built))
    used = calibration_images(built)
    assert variants(traced(built, built.path / "net.onnx")) == {"fp32": [True], "fp16": [], "int8": []}
    assert variants(traced(built, used[0])) == {"fp16": [], "int8": []}
    held_out = traced(built, min(set((built.path / "images").iterdir()) - set(used)))
    assert (held_out["engines"], {node["kind"] for node in held_out["went_into"]}) == ([], {"accuracy"})
    assert "deployment" in {
        node["kind"] for node in walk(traced(built, built.path / "net.onnx")["went_into"])
    }


def test_what_an_engine_came_from(built):
    nodes = walk(traced(built, f"sha256:{engine_file(built, INT8).name[:10]}")["came_from"])
    files = {node["sha256"] for node in nodes if node["kind"] in ("file", "sample")}
    assert files == set(map(sha256, [built.path / "net.onnx", *calibration_images(built)]))


def test_a_gap_in_the_records_is_told(built):
    flip_byte(built.planner().store.records.path(built.statuses()[INT8].current[ConvertStep].id))
    output = built.run("lineage", built.path / "net.onnx")
    assert (output.status, "missing or damaged" in output.stderr) == (1, True)


@pytest.mark.parametrize("reference", ["nothing.jpg", "0123456789", "../../x", "net@abc", "."])
def test_a_reference_to_nothing_revokes_nothing(built, reference):
    assert built.run("revoke", reference).status == 2
    assert not (built.path / ".planforge" / "revocations.jsonl").exists()
