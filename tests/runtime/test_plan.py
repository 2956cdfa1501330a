import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planforge.runtime.errors import InputError
from planforge.runtime.messages import Fingerprint
from planforge.runtime.tensorrt.header import PlanHeader, read_header

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture(scope="module")
def header_of(tmp_path_factory):
    path = tmp_path_factory.mktemp("plans") / "model.engine"

    def read(content):
        path.write_bytes(content)
        return read_header(path)

    return read


def plan(tag, *version):
    return tag + bytes(20) + bytes(version) + b"weights"


def prefixed(metadata, content):
    text = json.dumps(metadata).encode()
    return len(text).to_bytes(4, "little") + text + content


def test_a_plan_from_another_build_of_tensorrt_is_incompatible_naming_both(header_of):
    reason = header_of(plan(b"ftrt", 8, 6, 1, 2)).why_incompatible(Fingerprint("tensorrt", "8.6.1.6"))
    assert reason == "built by TensorRT 8.6.1.2, but the device has TensorRT 8.6.1.6"


@pytest.mark.parametrize(
    ("content", "runtime", "version", "loads"),
    [
        (plan(b"ftrt", 10, 3, 0, 30), "tensorrt", "10.3.0", True),
        (plan(b"ftrt", 10, 3, 0, 30), "tensorrt", "10.3.0.30", True),
        (plan(b"ftrt", 10, 3, 0, 30), "tensorrt", "10.16.0.72", False),
        (plan(b"ftrt", 10, 3, 0, 30), "rtx", "10.3.0.30", False),
        (plan(b"vtrt", 1, 7, 1, 116), "rtx", "1.7.1.116", True),
        (plan(b"ptrt", 9, 9, 9, 9), "tensorrt", "8.5.2.2", True),
        (plan(b"ptrt", 8, 6, 1, 6), "tensorrt", "8.6.1.6", False),
        (plan(b"ztrt", 12, 0, 0, 1), "tensorrt", "10.3.0", True),
    ],
)
def test_only_a_known_mismatch_is_called_incompatible(header_of, content, runtime, version, loads):
    assert (header_of(content).why_incompatible(Fingerprint(runtime, version)) is None) == loads


@pytest.mark.parametrize(("version", "loads"), [("10.3.0", True), ("10.16.1", True), ("10.2.0", False)])
def test_a_version_compatible_plan_loads_in_later_releases(header_of, version, loads):
    header = header_of(plan(b"ftrt", 10, 3, 0, 30))
    assert (
        header.why_incompatible(Fingerprint("tensorrt", version), version_compatible=True) is None
    ) == loads


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_header(tmp_path / "none.engine")


@seeded
@given(
    st.tuples(*[st.integers(0, 255)] * 4), st.dictionaries(st.text(), st.integers() | st.text(), max_size=3)
)
def test_a_plan_behind_an_ultralytics_prefix_reads_the_same(header_of, version, metadata):
    bare = plan(b"ftrt", *version)
    content, dotted = prefixed(metadata, bare), ".".join(map(str, version))
    assert header_of(bare) == PlanHeader("tensorrt", dotted)
    assert header_of(content) == PlanHeader("tensorrt", dotted, len(content) - len(bare), metadata)


@seeded
@given(
    st.binary(max_size=64) | st.builds(prefixed, st.lists(st.integers()), st.binary(max_size=40)),
    st.integers(0, 27),
)
def test_other_bytes_and_cut_plans_are_unknown_and_never_an_error(header_of, noise, length):
    assert header_of(noise).runtime is None or noise[1:4] == b"trt"
    assert header_of(plan(b"ftrt", 10, 3, 0, 30)[:length]) == PlanHeader()
