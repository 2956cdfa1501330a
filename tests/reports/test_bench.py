import numpy as np
import pytest

from planforge.runtime.messages import Benchmark, ReadProfiles, ShapeRange
from planforge.runtime.samples import read_samples
from planforge.targets.worker import Worker
from tests.reports.timings import measurement
from tests.support.gpus import gpu_target  # noqa: F401
from tests.support.projects import classifier_project, planforge, planforge_process


def engine_of(folder, engine="net/fp16/desktop"):
    made = folder.statuses()[engine].engine
    folder.planner().store.objects.copy_out(made.outputs["engine"], folder.path / "net.engine")
    return folder.path / "net.engine"


@pytest.fixture
def asked(monkeypatch):
    """Stands in for a worker that has a GPU, and keeps what it was sent."""
    calls = []

    def ask(worker, request):
        if isinstance(request, ReadProfiles):
            return ({"images": ShapeRange.of([[4, 3, 32, 32]] * 3)},)
        feeds = list(read_samples(request.samples)) if request.samples else []
        calls.append((worker.connection, request, feeds))
        return (measurement(0.5, batch=4, unstable=True),)

    monkeypatch.setattr(Worker, "ask", ask)
    return calls


def test_flags_become_the_request_and_the_header_chooses_the_runtime(built, asked):
    engine = engine_of(built)
    shapes = [word for shape in ("a=1x8", "b=1x2", "a=4x8") for word in ("--shape", shape)]
    output = planforge("bench", engine, *shapes, "--batch-size", 2, "--seconds", 1, "--device", 1, "--json")
    ((connection, request, _),) = asked
    assert (connection.runtime, connection.device) == ("rtx", 1)
    assert request == Benchmark(
        request.plan, ({"a": (1, 8), "b": (1, 2)}, {"a": (4, 8)}), seconds=1, batch_sizes=(2,)
    )
    assert request.plan.engine == engine.resolve()
    assert output.json["measurements"][0]["frames_per_second"] == 8000


def test_the_terminal_gets_latency_throughput_and_conditions(built, asked):
    printed = planforge("bench", engine_of(built)).stdout
    for expected in (
        "images 4x3x32x32: 8,000.0 frames/s",
        "p99",
        "SM at 1300 MHz",
        "unstable",
        "0.250  stem",
    ):
        assert expected in printed


def test_pictures_are_sized_for_the_engines_input(built, asked):
    assert planforge("bench", engine_of(built), "--samples", built.path / "images").status == 0
    assert [feed["images"].shape for feed in asked[-1][2]] == [(1, 3, 32, 32)] * 12


def test_archives_keep_their_types(built, asked, tmp_path):
    (tmp_path / "arrays").mkdir()
    np.savez(tmp_path / "arrays" / "one.npz", images=np.full((3, 32, 32), 7, np.uint8))
    assert planforge("bench", engine_of(built), "--samples", tmp_path / "arrays").status == 0
    (feed,) = asked[-1][2]
    np.testing.assert_array_equal(feed["images"], np.full((1, 3, 32, 32), 7, np.uint8), strict=True)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("net.onnx", [], "does not start as a TensorRT engine"),
        ("absent.engine", [], "no engine file or release folder"),
        ("images", [], "has no release.json"),
        ("net.engine", ["--runtime", "tvm"], "--runtime 'tvm'"),
        ("net.engine", ["--shape", "1x3"], "--shape"),
        ("net.engine", ["--seconds", "inf"], "must be finite"),
        ("net.engine", ["--plugin-lib", "absent.so"], "absent.so"),
        ("net.engine", ["--samples", "absent"], "absent"),
    ],
)
def test_bad_input_is_refused_before_a_worker_starts(built, asked, name, flags, message):
    engine_of(built)
    output = planforge("bench", built.path / name, *flags)
    assert (output.status, asked) == (2, [])
    assert message in output.stderr


def test_without_a_gpu_it_says_so(built):
    output = planforge_process("bench", engine_of(built), env={"CUDA_VISIBLE_DEVICES": ""})
    assert output.status == 1
    assert "It takes a GPU to time an engine" in output.stderr
    assert "Traceback" not in output.stderr


def test_an_engine_is_timed_on_a_gpu_and_the_table_holds_its_benchmark(gpu_target, tmp_path, monkeypatch):  # noqa: F811
    section = gpu_target.section
    if section.get("ssh") or section.get("command_prefix"):
        pytest.skip("`bench` times engines on this machine")
    folder = classifier_project(tmp_path / "project", variants=["fp32"])
    folder.content["targets"] = {"desktop": section}
    folder.save()
    assert folder.build()["net/fp32/desktop"].failure is None
    for name, value in section.get("env", {}).items():
        monkeypatch.setenv(name, str(value))
    flags = [word for key in ("python", "device") if key in section for word in (f"--{key}", section[key])]
    flags += ["--samples", folder.path / "images", "--batch-size", 1, "--seconds", 0.2, "--json"]
    output = planforge("bench", engine_of(folder, "net/fp32/desktop"), *flags)
    assert output.status == 0, output.stderr
    (timed,) = output.json["measurements"]
    assert (timed["shapes"], timed["data"]) == ({"images": [1, 3, 32, 32]}, "samples")
    assert 0 < timed["compute"]["p50"] <= timed["end_to_end"]["p50"]
    row = folder.run("report", "--out", tmp_path / "out", "--json").json["rows"][0]
    assert (row["status"], row["gpu"], row["batch_size"]) == ("measured", timed["gpu"], 1)
