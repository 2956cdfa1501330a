import json
import subprocess
from dataclasses import replace

import pytest
from google.protobuf import json_format
from in_toto_attestation.predicates.provenance.v1.provenance_pb2 import Provenance
from in_toto_attestation.v1 import statement_pb2
from in_toto_attestation.v1.statement import Statement

from planforge.project.shipping import Destination
from planforge.releases import gates
from planforge.releases.draft import pick
from planforge.releases.gates import GateError
from planforge.releases.ledger import Ledger
from planforge.releases.release import Timing
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.files import sha256
from planforge.runtime.inference.release import find_plan
from planforge.steps.accuracy import AccuracyFacts
from planforge.steps.benchmark import BenchmarkStep
from planforge.store.blobs import DamagedRecordError
from planforge.store.documents import plain
from tests.reports.timings import measurement
from tests.support import models
from tests.support.shipping import audit, back, live, only, release, retrain, ship, verdicts

PASSED = {"verdict": "pass", "basis": "measured", "data": "validation", "reference": None, "failures": []}


def timing(p50, std=0.0, batch=1):
    return Timing({"x": (batch,)}, p50, p50, std)


def configure(folder, **settings):
    folder.content["releases"] = {"net": {"models": ["net"], **settings}}
    folder.save()


def demand_the_impossible(folder):
    folder.content["models"]["net"]["accuracy"] |= {"min_snr_db": 190, "fallback": "none"}
    folder.save()


def record_latency(folder, **milliseconds):
    """Benchmarks as a GPU would have left them."""
    store = folder.planner().store
    for variant, p50 in milliseconds.items():
        benchmark = folder.statuses()[f"net/{variant}/desktop"].current[BenchmarkStep]
        store.commit(replace(benchmark, facts={"measurements": [plain(measurement(p50))], "reason": None}))


@pytest.mark.parametrize(
    ("passed", "incumbent", "expected"),
    [
        ({"a": None, "b": None}, "b", "a"),
        ({"a": None, "b": timing(2), "c": timing(1)}, None, "c"),
        ({"a": timing(1.02), "b": timing(1)}, "a", "a"),
        ({"a": timing(1.2, std=0.3), "b": timing(1)}, "a", "a"),
        ({"a": timing(1.2), "b": timing(1)}, "a", "b"),
        ({"a": timing(1.02), "b": timing(1)}, "gone", "b"),
        ({"a": timing(5, batch=8), "b": timing(1)}, None, "a"),
    ],
)
def test_the_fastest_wins_unless_the_incumbent_is_within_noise(passed, incumbent, expected):
    assert pick(passed, incumbent)[0] == expected


def test_the_choice_follows_stored_benchmarks_and_the_last_release(ready):
    assert release(ready).models["net"].variant == "fp32"
    record_latency(ready, fp32=3, fp16=1, int8=2)
    assert release(ready).models["net"].variant == "fp16"
    record_latency(ready, int8=0.99)
    assert release(ready).models["net"].variant == "fp16"
    record_latency(ready, int8=0.5)
    assert release(ready).models["net"].variant == "int8"
    configure(ready, variant="fp32", max_slowdown=0.5)
    with pytest.raises(GateError, match=r"3 ms against the last release's 0\.5"):
        release(ready)
    configure(ready, max_latency_ms={"desktop": 0.4})
    with pytest.raises(GateError, match=r"int8: it takes 0\.5 ms"):
        release(ready)


def test_the_same_engines_give_the_same_release(ready):
    first = release(ready)
    record_latency(ready, fp32=1)
    assert release(ready) == first == release(ready, f"net@{first.id[:6]}")


def test_a_lost_last_release_stops_only_gates_that_need_it(ready):
    store, first = ready.planner().store, release(ready)
    store.records.path(Ledger(store).published[first.id].record).unlink()
    configure(ready, variant="fp16", max_snr_drop_db=500)
    with pytest.raises(DamagedRecordError):
        release(ready)
    configure(ready, variant="fp16")
    assert release(ready).id != first.id


def test_a_latency_gate_with_no_measurement_refuses(ready):
    configure(ready, max_latency_ms=1000)
    with pytest.raises(GateError, match="has not been measured"):
        release(ready)


def test_accuracy_may_not_regress_against_the_last_release(ready):
    release(ready)
    configure(ready, variant="int8", max_snr_drop_db=1)
    with pytest.raises(GateError, match="max_snr_drop_db"):
        release(ready)


@pytest.mark.parametrize(
    ("facts", "accepts", "objection"),
    [
        ({}, {}, None),
        ({"basis": "simulated"}, {}, "accept_simulated"),
        ({"data": "generated"}, {}, "accept_generated"),
        ({"data": "generated"}, {"accept_generated": True}, None),
        ({"data": "generated", "basis": "simulated"}, {"accept_simulated": True}, None),
        ({"data": "generated"}, {"accept_simulated": True, "accept_generated": False}, "accept_generated"),
        ({"verdict": None, "failures": ["not judged"]}, {"accept_simulated": True}, "not judged"),
    ],
)
def test_weak_evidence_must_be_accepted(facts, accepts, objection):
    found = list(gates.accuracy_objections(AccuracyFacts(**PASSED | facts), Destination(**accepts)))
    assert [objection in each for each in found] == ([True] if objection else [])


def test_simulated_accuracy_is_refused_by_default(built):
    output = built.run("release", "net")
    assert output.status == 1
    assert "accept_simulated: true" in output.stderr


def test_no_route_gets_past_a_failed_gate(ready):
    only(ready, "fp16").content["models"]["net"]["accuracy"]["fallback"] = "none"
    ready.save()
    ready.build()
    earlier = release(ready)
    demand_the_impossible(ready)
    assert ready.build()["net/fp16/desktop"].status.verdict == "fail"
    for reference in ("net", f"net@{earlier.id}"):
        for arguments in (("deploy", reference), ("export", reference, "--out", ready.path / "out")):
            output = ready.run(*arguments)
            assert (output.status, "failed its accuracy check" in output.stderr) == (1, True)
    assert not (ready.path / "deployed").exists()
    assert not (ready.path / "out").exists()


@pytest.mark.parametrize("on_new_samples", [False, True])
def test_a_gate_that_was_tried_and_taken_back_blocks_no_rollback(ready, on_new_samples):
    """A failure on other samples is news about the engine, so it stands."""
    net = only(ready, "fp32").content["models"]["net"]
    net["accuracy"]["fallback"] = "none"
    net["validation"] = {"dataset": "photos"}
    ready.save()
    ready.build()
    (first,) = ship(ready)
    gates = dict(net["accuracy"])
    demand_the_impossible(ready)
    models.write_images(ready.path / "images" / "new", int(on_new_samples), seed=7)
    assert ready.build()["net/fp32/desktop"].status.verdict == "fail"
    net["accuracy"] = gates
    ready.save()
    retrain(ready, seed=1)
    ship(ready)
    output = ready.run("rollback", "net")
    assert (output.status, live(ready).resolve().name == first.live) == (on_new_samples, not on_new_samples)


def test_what_is_stale_or_unbuilt_is_not_released(ready, project):
    ready.write_model(models.classifier(seed=5))
    with pytest.raises(GateError, match=r"fp32: it is stale \(the ONNX file changed"):
        release(ready)
    with pytest.raises(GateError, match="it is not built"):
        release(project)
    assert not (project.path / ".planforge").exists()


@pytest.mark.parametrize("reference", ["nett", "../net", "net@", "net@../..", "net@0000"])
def test_a_wrong_name_is_a_wrong_call(ready, reference):
    with pytest.raises(InputError):
        release(ready, reference)


def test_several_models_ship_as_one(ready):
    ready.content["models"]["twin"] = ready.content["models"]["net"]
    ready.content["releases"] = {"pair": {"models": ["net", "twin"], "variant": {"twin": "int8"}}}
    ready.save()
    ship(ready, "pair")
    folder = ready.path / "deployed" / "pair" / "current"
    assert sorted(path.name for path in folder.iterdir()) == [
        "net.engine",
        "provenance.json",
        "release.json",
        "twin.calibration.cache",
        "twin.engine",
    ]
    assert (
        sha256(find_plan(folder, "twin").engine)
        == ready.statuses()["net/int8/desktop"].engine.outputs["engine"]
    )
    with pytest.raises(InputError, match="no release 'net'"):
        release(ready, "net")


@pytest.mark.needs("cc")
def test_a_release_carries_its_plugins_and_names_those_of_the_host(ready, tmp_path):
    """The model has no op of theirs, so the libraries need only load."""
    carried, own = ready.path / "carried.so", tmp_path / "own.so"
    for library, symbol in ((carried, "register_volume"), (own, "other")):
        source = f"_Bool {symbol}(void) {{ return 1; }}"
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=source, text=True, check=True)
    only(ready, "fp32").content["models"]["net"]["plugins"] = [
        {"library": "carried.so", "register": "register_volume"},
        {"library": {"desktop": {"on_target": str(own)}}},
    ]
    ready.save()
    ready.build()
    assert ship(ready)[0].result == "deployed"
    first, second = find_plan(live(ready)).plugins
    assert (first.library.parent, sha256(first.library)) == (live(ready).resolve(), sha256(carried))
    assert (first.register, second.library) == (("register_volume",), own)
    exported = ready.run("export", "net", "--format", "triton", "--out", tmp_path / "repo")
    assert f"LD_PRELOAD={tmp_path}/repo/net/net.plugin0.so:{own}" in exported.stdout
    ready.run("revoke", own)
    assert verdicts(ready) == ["revoked"]
    assert str(own) in ready.statuses()["net/fp32/desktop"].failure.message


def test_a_release_says_how_to_call_its_engine(twice):
    member = json.loads((live(twice) / "release.json").read_text())["models"]["net"]
    (tensor,) = member["inputs"]
    assert (tensor["dtype"], tensor["shape"]) == ("float32", [1, 3, 32, 32])
    assert member["outputs"][0]["shape"] == [1, 10]
    assert (
        member["preprocessing"][tensor["name"]].items()
        >= {"color": "rgb", "scale": 255, "channels": "first"}.items()
    )


def test_in_toto_accepts_the_statement(twice):
    text = (live(twice) / "provenance.json").read_text()
    statement = Statement.copy_from_pb(json_format.Parse(text, statement_pb2.Statement()))
    statement.validate()
    provenance = json_format.ParseDict(json.loads(text)["predicate"], Provenance())
    assert {each.name: each.digest["sha256"] for each in statement.pb.subject} == {
        path.name: sha256(path) for path in live(twice).iterdir() if path.name != "provenance.json"
    }
    inputs = {each.digest["sha256"] for each in provenance.build_definition.resolved_dependencies}
    assert sha256(twice.path / "net.onnx") in inputs
    assert len(inputs & set(map(sha256, (twice.path / "images").iterdir()))) == len(inputs) - 1 > 5


@pytest.mark.parametrize("variant", ["int8", "renamed"])
@pytest.mark.parametrize(
    "gates",
    [{"min_cosine": 0.9999999}, {"outputs": {"logits": {"max_error": 1e-6}}}],
    ids=["cosine", "error"],
)
def test_an_earlier_release_is_held_to_todays_gates(twice, variant, gates):
    reference, net = f"net@{release(twice).id}", twice.content["models"]["net"]
    net["variants"] = {variant: {"precision": "int8", "accuracy": {"min_snr_db": 16}}}
    twice.save()
    assert release(twice, reference)
    net["variants"][variant]["accuracy"] = gates
    twice.save()
    with pytest.raises(PlanforgeError, match="misses today's accuracy gates: logits"):
        release(twice, reference)
    assert "misses today's accuracy gates" in back(twice)[0].reason
    (finding,) = audit(twice)
    assert (finding.verdict, "misses today's accuracy gates" in finding.reasons[-1]) == ("stale", True)
